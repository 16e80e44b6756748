//! Files, directories, symlinks and commands: how each is on the machine, and making it so.

use std::{
    collections::BTreeMap,
    fs::{self, Metadata, Permissions},
    io::{self, ErrorKind, Write},
    os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, bail, ensure};
use nix::unistd::{Group, User};
use outrigger_orders::module::attributes;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{GIT_SECRET, diff::SENSITIVE, program};

/// A file that is longer than this, and than it should be, is not read.
const MAX_READ: u64 = 1024 * 1024;
/// The attribute that says that something else is at a resource's path.
pub const OTHER_KIND: &str = "in_its_place";
const MAPS: [&str; 4] = ["tags", "labels", "annotations", "environment"];

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Resource {
    pub address: String,
    /// Strings, and maps of strings.
    pub attributes: Value,
    pub sensitive: BTreeMap<String, bool>,
    /// Its making began, and is not known to have ended well.
    pub is_unfinished: bool,
    /// Where its path led when it was made, through the links on the way.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub real_path: Option<PathBuf>,
}

fn absent<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        result => result.map(Some),
    }
}

fn resolve(path: &Path) -> Option<PathBuf> {
    path.ancestors().skip(1).find_map(|dir| Some(dir.canonicalize().ok()?.join(path.strip_prefix(dir).ok()?)))
}

impl Resource {
    pub fn new(
        address: String,
        given: BTreeMap<String, outrigger_hcl::Value>,
        sensitive: BTreeMap<String, bool>,
    ) -> anyhow::Result<Self> {
        let mut own = Map::new();
        for (key, value) in given.into_iter().filter(|(_, value)| !value.is_null()) {
            let text = |value: &outrigger_hcl::Value| value.text().ok().map(|text| Value::from(&*text));
            let value = match (key.as_str(), value.fields()) {
                (key, Some(map)) if MAPS.contains(&key) => map
                    .iter()
                    .map(|(name, value)| Some((name.clone(), text(value)?)))
                    .collect::<Option<Map<_, _>>>()
                    .map(Value::from),
                (key, _) if MAPS.contains(&key) => None,
                ("mode", _) => value
                    .text()
                    .ok()
                    .and_then(|mode| u32::from_str_radix(&mode, 8).ok())
                    .filter(|mode| *mode <= 0o7777)
                    .map(|mode| format!("{mode:04o}").into()),
                ("path", _) => {
                    text(&value).filter(|path| path.as_str().is_some_and(|path| Path::new(path).file_name().is_some()))
                }
                _ => text(&value),
            };
            let form = if MAPS.contains(&&*key) {
                "a map of strings"
            } else if key == "mode" {
                "like \"0644\""
            } else {
                "a string, and as a path end in a name"
            };
            own.insert(key.clone(), value.with_context(|| format!("the {key} of {address} must be {form}"))?);
        }
        let required = attributes(address.split('.').next().unwrap_or_default()).unwrap_or_default().0;
        required
            .iter()
            .try_for_each(|key| own.get(*key).map(drop).with_context(|| format!("the {key} of {address} is null")))?;
        if sensitive.contains_key("content") {
            own.entry("mode").or_insert("0600".into());
        }
        // So that it means the same from any folder. This also drops a last slash.
        if let Some(Value::String(path)) = own.get_mut("path") {
            *path = std::path::absolute(&*path)?.components().collect::<PathBuf>().display().to_string();
        }
        Ok(Self { address, attributes: own.into(), sensitive, is_unfinished: false, real_path: None })
    }

    pub fn r#type(&self) -> &str {
        self.address.split('.').next().unwrap_or_default()
    }

    fn get(&self, key: &str) -> Option<&str> {
        self.attributes[key].as_str()
    }

    pub fn path(&self) -> Option<&Path> {
        self.get("path").map(Path::new)
    }

    /// Where its path leads now, as far as its folders exist.
    pub fn resolved(&self) -> Option<PathBuf> {
        resolve(self.path()?)
    }

    /// Whether what it has made is still there, though its path now leads somewhere else.
    pub fn is_left_behind(&self) -> bool {
        let made = self.real_path.as_deref().filter(|made| !self.is_unfinished && made.symlink_metadata().is_ok());
        made.is_some_and(|made| resolve(made) != self.resolved())
    }

    /// Whether what is at the path of `new` is what this has made.
    pub fn is_at(&self, new: &Self) -> bool {
        !self.is_unfinished && (self.real_path.is_none() || self.real_path == new.real_path)
    }

    /// Whether writing it over what is at its path would keep all that.
    pub fn loses_nothing(&self) -> anyhow::Result<bool> {
        let Some(actual) = self.observe(self)? else { return Ok(true) };
        Ok(["content", "target", OTHER_KIND].iter().all(|key| actual[key] == self.attributes[key]))
    }

    /// Whether its own mode, or that of a directory above it, keeps some users of the machine from reading it.
    pub fn is_private(&self) -> bool {
        let lacks = |path: &Path, bit: u32| !path.symlink_metadata().is_ok_and(|found| found.mode() & bit != 0);
        self.resolved().is_none_or(|path| lacks(&path, 0o004) || path.ancestors().skip(1).any(|dir| lacks(dir, 0o001)))
    }

    fn mode(&self) -> Option<u32> {
        u32::from_str_radix(self.get("mode")?, 8).ok()
    }

    /// A name that is not known yet may be made by an earlier resource.
    fn ids(&self) -> [Option<Option<u32>>; 2] {
        let user = |name: &str| name.parse().ok().or_else(|| Some(User::from_name(name).ok()??.uid.as_raw()));
        let group = |name: &str| name.parse().ok().or_else(|| Some(Group::from_name(name).ok()??.gid.as_raw()));
        [self.get("owner").map(user), self.get("group").map(group)]
    }

    fn shell(&self, key: &str) -> Option<Command> {
        let mut shell = Command::new("/bin/sh");
        // In a variable, since its text may hold a secret and a command line is public.
        shell
            .env_remove(GIT_SECRET)
            .env("OUTRIGGER_COMMAND", self.get(key)?)
            .args(["-c", "eval \"$OUTRIGGER_COMMAND\""]);
        shell.envs(
            self.attributes["environment"]
                .as_object()
                .into_iter()
                .flatten()
                .filter_map(|(name, value)| Some((name, value.as_str()?))),
        );
        shell.current_dir(self.get("working_dir").unwrap_or("."));
        Some(shell)
    }

    /// What a command with a sensitive value prints may have that value in it.
    fn run(&self, mut command: Command, what: &str) -> anyhow::Result<()> {
        program::ensure_not_stopped()?;
        if self.sensitive.is_empty() {
            return program::run(&mut command, what);
        }
        let status = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status()?;
        program::check(status, what, &format!("{status}; its output is hidden, since it has a sensitive value"))
    }

    /// Absent if it has no check.
    fn passes_check(&self) -> Option<bool> {
        Some(self.run(self.shell("check")?, "its check").is_ok())
    }

    fn shown_path(&self) -> &str {
        self.get("path").filter(|_| !self.sensitive.contains_key("path")).unwrap_or(SENSITIVE)
    }

    fn is_own_type(&self, found: &Metadata) -> bool {
        match self.r#type() {
            "file" => found.is_file(),
            "directory" => found.is_dir(),
            _ => found.is_symlink(),
        }
    }

    /// Whether anything is at its path.
    pub fn is_taken(&self) -> bool {
        self.path().is_some_and(|path| path.symlink_metadata().is_ok())
    }

    /// A command with no check cannot tell whether it has run.
    pub fn leaves_no_trace(&self) -> bool {
        self.path().is_none() && self.get("check").is_none()
    }

    /// Its attributes as they are on the machine, given how it was last made. Absent if it is not there.
    pub fn observe(&self, old: &Self) -> anyhow::Result<Option<Value>> {
        let mut actual = old.attributes.clone();
        let Some(path) = self.path() else {
            if self.passes_check() == Some(false) {
                actual["check"] = "(it fails)".into();
            }
            return Ok(Some(actual).filter(|_| !old.is_unfinished));
        };
        if old.path() != self.path() {
            return Ok(Some(actual));
        }
        let Some(found) = absent(path.symlink_metadata())? else { return Ok(None) };
        if !self.is_own_type(&found) {
            actual[OTHER_KIND] = format!("something that is no {}", self.r#type()).into();
            return Ok(Some(actual));
        }
        if let Some(content) = self.get("content") {
            let is_long = found.len() > MAX_READ.max(content.len() as u64);
            let text = if is_long { None } else { String::from_utf8(fs::read(path)?).ok() };
            actual["content"] = text.unwrap_or_else(|| format!("({} other bytes)", found.len())).into();
        } else if found.is_symlink() {
            actual["target"] = fs::read_link(path)?.display().to_string().into();
        }
        // What it does not declare stays as it is.
        if let Some(fields) = actual.as_object_mut() {
            fields.retain(|key, _| !["mode", "owner", "group"].contains(&&**key) || self.get(key).is_some());
        }
        if self.mode().is_some() {
            actual["mode"] = format!("{:04o}", found.mode() & 0o7777).into();
        }
        for ((key, id), wanted) in [("owner", found.uid()), ("group", found.gid())].into_iter().zip(self.ids()) {
            if let Some(wanted) = wanted {
                actual[key] = if wanted == Some(id) { self.attributes[key].clone() } else { id.to_string().into() };
            }
        }
        Ok(Some(actual))
    }

    /// What it does not say stays as `found` has it.
    fn set_rights(&self, path: &Path, found: Option<&Metadata>, usual_mode: Option<u32>) -> anyhow::Result<()> {
        let [uid, gid] = self.ids();
        ensure!(uid != Some(None) && gid != Some(None), "its owner or its group is not known on this machine");
        if let Some(found) = found {
            // Only root can give a file away.
            let _ = lchown(path, Some(found.uid()), Some(found.gid()));
        }
        lchown(path, uid.flatten(), gid.flatten()).context("cannot set its owner")?;
        let mode = usual_mode.map(|usual| self.mode().or(found.map(|found| found.mode() & 0o7777)).unwrap_or(usual));
        Ok(mode.map_or(Ok(()), |mode| fs::set_permissions(path, Permissions::from_mode(mode)))?)
    }

    /// A file or a link is made beside its path and then renamed, so that nobody sees half of one.
    pub fn make(&self, old: Option<&Self>) -> anyhow::Result<()> {
        let Some((path, parent)) = self.path().and_then(|path| Some((path, path.parent()?))) else {
            let was_run = old.is_some_and(|old| {
                !old.is_unfinished
                    && ["apply", "environment", "working_dir"]
                        .iter()
                        .all(|key| old.attributes[key] == self.attributes[key])
            });
            let apply = self.shell("apply").filter(|_| !self.passes_check().unwrap_or(was_run));
            return apply.map_or(Ok(()), |apply| self.run(apply, "its apply"));
        };
        let write = || {
            fs::create_dir_all(parent)?;
            let found = absent(path.symlink_metadata())?;
            if found.as_ref().is_some_and(|found| found.is_dir() != (self.r#type() == "directory")) {
                bail!("something of another kind is in its place");
            }
            let (found, beside) =
                (found.filter(|found| self.is_own_type(found)), tempfile::Builder::new().prefix(".outrigger-").clone());
            if let Some(content) = self.get("content") {
                let mut file = beside.tempfile_in(parent)?;
                file.write_all(content.as_bytes())?;
                self.set_rights(file.path(), found.as_ref(), Some(0o644))?;
                file.as_file().sync_all()?;
                file.persist(path)?;
            } else if let Some(target) = self.get("target") {
                let link = beside.make_in(parent, |link| symlink(target, link))?;
                self.set_rights(link.path(), None, None)?;
                link.persist(path)?;
            } else {
                found.as_ref().map_or_else(|| outrigger_identity::files::create_private_dir(path), |_| Ok(()))?;
                self.set_rights(path, found.as_ref(), Some(0o755))?;
            }
            Ok(fs::File::open(parent)?.sync_all()?)
        };
        write().with_context(|| format!("cannot make {}", self.shown_path()))
    }

    /// A directory with other things in it is left, and so is whatever has taken its place. Says whether it is gone.
    pub fn remove(&self) -> anyhow::Result<bool> {
        let Some(path) = self.real_path.as_deref().or(self.path()) else {
            return self.shell("destroy").map_or(Ok(()), |destroy| self.run(destroy, "its destroy")).map(|()| true);
        };
        if self.is_unfinished && !self.loses_nothing()? {
            return Ok(false);
        }
        let removed = match path.symlink_metadata() {
            Ok(found) if !self.is_own_type(&found) => return Ok(false),
            Ok(found) if found.is_dir() => fs::remove_dir(path),
            Ok(_) => fs::remove_file(path),
            Err(error) => Err(error),
        };
        match removed.as_ref().map_err(io::Error::kind) {
            Ok(()) | Err(ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(true),
            Err(ErrorKind::DirectoryNotEmpty) => Ok(false),
            Err(_) => removed.map(|()| false).with_context(|| format!("cannot remove {}", self.shown_path())),
        }
    }
}
