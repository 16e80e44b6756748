//! A pod's volumes, laid out as the kubelet does it.

use std::{
    collections::BTreeMap,
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, chown, symlink},
    path::{Path, PathBuf},
};

use data_encoding::BASE64;
use nix::unistd::geteuid;
use serde_json::Value;

use super::{items, named, text};

type Files = BTreeMap<String, Vec<u8>>;

/// What volumes and variables are made from.
pub struct Sources {
    pub secrets: Vec<Value>,
    pub config_maps: Vec<Value>,
}

pub struct Volume {
    pub dir: PathBuf,
    pub spec: Value,
    pub files: Files,
    group: Option<u32>,
    generation: u32,
}

impl Volume {
    pub fn new(dir: PathBuf, spec: &Value, pod: &Value) -> Self {
        let group = pod["spec"]["securityContext"]["fsGroup"].as_u64().map(|group| group as u32);
        let volume = Self { dir, spec: spec.clone(), files: Files::new(), group, generation: 0 };
        fs::create_dir(&volume.dir).unwrap();
        volume.permit(&volume.dir, 0o777);
        volume
    }

    /// Only root can give files away. For anyone else they seem to be the pod's user's, so a wrong mode goes unnoticed.
    fn permit(&self, path: &Path, mode: u32) {
        if geteuid().is_root() {
            chown(path, Some(0), self.group).unwrap();
        }
        let for_group = if self.group.is_some() { 0o440 } else { 0 };
        fs::set_permissions(path, Permissions::from_mode(mode | for_group)).unwrap();
    }

    /// Brings it up to date, if what it is made from exists.
    pub fn refresh(&mut self, sources: &Sources) {
        let (secret, config_map) = (&self.spec["secret"], &self.spec["configMap"]);
        let (spec, source) = if secret.is_object() {
            (secret, named(&sources.secrets, text(&secret["secretName"])))
        } else if config_map.is_object() {
            (config_map, named(&sources.config_maps, text(&config_map["name"])))
        } else {
            return assert!(self.spec["emptyDir"].is_object(), "an unknown kind of volume: {}", self.spec);
        };
        let Some(data) = source.map(|source| &source["data"]) else {
            return assert!(self.generation > 0 || spec["optional"] == true, "there is nothing to mount for {spec}");
        };
        let decode = |value: &Value| match text(value).as_bytes() {
            encoded if secret.is_object() => BASE64.decode(encoded).unwrap(),
            plain => plain.to_vec(),
        };
        let files: Files = match items(&spec["items"]) {
            [] => data.as_object().unwrap().iter().map(|(key, value)| (key.clone(), decode(value))).collect(),
            some => some.iter().map(|item| (text(&item["path"]).into(), decode(&data[text(&item["key"])]))).collect(),
        };
        if files != self.files {
            self.replace(files, spec["defaultMode"].as_u64().unwrap() as u32);
        }
    }

    /// Every name is a link through `..data`, and one rename of that changes them all.
    fn replace(&mut self, files: Files, mode: u32) {
        let (old, new) = (format!("..{}", self.generation), format!("..{}", self.generation + 1));
        for (name, contents) in &files {
            let path = self.dir.join(&new).join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            path.ancestors().skip(1).take_while(|dir| *dir != self.dir).for_each(|dir| self.permit(dir, 0o755));
            fs::write(&path, contents).unwrap();
            self.permit(&path, mode);
        }
        symlink(new, self.dir.join("..data_tmp")).unwrap();
        fs::rename(self.dir.join("..data_tmp"), self.dir.join("..data")).unwrap();
        for top in files.keys().filter_map(|name| name.split('/').next()) {
            if !self.dir.join(top).is_symlink() {
                symlink(Path::new("..data").join(top), self.dir.join(top)).unwrap();
            }
        }
        let _ = fs::remove_dir_all(self.dir.join(old));
        (self.files, self.generation) = (files, self.generation + 1);
    }
}
