//! An attempt's folders: `inputs`, `artifacts`, and the file `output`. They belong to the job's user, in a folder that is the
//! agent's, so no job can put another in their place.

use std::{
    ffi::OsString,
    fs::{self, DirBuilder, File, Metadata, OpenOptions, Permissions},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, lchown},
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
};

use outrigger_copy::Folder;
use outrigger_model::{
    artifacts::{ARTIFACTS, INPUTS, MAX_ENTRIES, MAX_FILES, OUTPUT, check_own_path, check_path},
    names::quoted,
};
use outrigger_proto::v1::{Artifact, Assignment};
use rustix::fs::{Dir, OFlags};

use super::handle::is_leaving;
use crate::supervisor::User;

/// Dropping it deletes them, unless the agent leaves their job to the next.
pub struct Folders {
    path: PathBuf,
    /// Absent for the agent's own.
    user: Option<User>,
    is_settled: AtomicBool,
}

fn name(attempt: &Assignment) -> String {
    format!("{}.{}", attempt.run.replace(['/', '.'], "-"), attempt.fence.unwrap_or_default().attempt)
}

/// A job may leave folders that cannot be written to, as Go does.
fn remove(path: &Path) {
    if fs::remove_dir_all(path).is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied) {
        let _ = std::process::Command::new("chmod").args(["-R", "u+rwX"]).arg(path).output();
        fs::remove_dir_all(path)
            .unwrap_or_else(|error| tracing::warn!(%error, path = %path.display(), "a job's folder stays"));
    }
}

/// Deletes all in `all` but those of these attempts.
pub fn sweep<'a>(all: &Path, attempts: impl Iterator<Item = &'a Assignment>) {
    let kept: Vec<OsString> = attempts.map(|attempt| name(attempt).into()).collect();
    let left = fs::read_dir(all).into_iter().flatten().flatten().filter(|entry| !kept.contains(&entry.file_name()));
    let left: Vec<_> = left.map(|entry| entry.path()).collect();
    std::thread::spawn(move || left.iter().for_each(|path| remove(path)));
}

impl Folders {
    pub fn of(all: &Path, attempt: &Assignment, user: Option<User>) -> Self {
        Self { path: all.join(name(attempt)), user, is_settled: false.into() }
    }

    /// Their attempt's end can no longer be lost.
    pub fn settle(&self) {
        self.is_settled.store(true, Ordering::Relaxed);
    }

    /// Whether the job has surely left no artifact, as most do not.
    pub fn is_empty(&self) -> bool {
        fs::read_dir(self.of_artifacts()).is_ok_and(|mut entries| entries.next().is_none())
    }

    pub fn of_artifacts(&self) -> PathBuf {
        self.path.join("artifacts")
    }

    pub fn output_file(&self) -> PathBuf {
        self.path.join("output")
    }

    pub fn variables(&self) -> [(&'static str, PathBuf); 3] {
        [(ARTIFACTS, self.of_artifacts()), (INPUTS, self.path.join("inputs")), (OUTPUT, self.output_file())]
    }

    fn hand_over(&self, path: &Path) -> io::Result<()> {
        self.user.as_ref().map_or(Ok(()), |user| lchown(path, Some(user.uid), Some(user.gid)))
    }

    /// With `has_inputs`, that folder comes later.
    pub fn make(&self, has_inputs: bool) -> io::Result<()> {
        let mut private = DirBuilder::new();
        private.mode(0o700).recursive(true).create(&self.path)?;
        // The job's user may pass through this, the folder of all attempts and the agent's, and can read nothing else in them.
        for dir in self.path.ancestors().take(if self.user.is_some() { 3 } else { 0 }) {
            fs::set_permissions(dir, Permissions::from_mode(0o711))?;
        }
        OpenOptions::new().write(true).create_new(true).mode(0o600).open(self.output_file())?;
        self.hand_over(&self.output_file())?;
        for dir in
            ["artifacts", "inputs"].into_iter().take(if has_inputs { 1 } else { 2 }).map(|name| self.path.join(name))
        {
            private.create(&dir).and_then(|()| self.hand_over(&dir))?;
        }
        Ok(())
    }

    pub fn has_inputs(&self) -> bool {
        self.path.join("inputs").exists()
    }

    /// Opens an input's file, with what an earlier agent has fetched of it. Only the agent can reach it yet.
    pub fn input(&self, input: &Artifact) -> io::Result<File> {
        check_path(&input.path).map_err(io::Error::other)?;
        let coming = self.path.join("coming/inputs");
        let path = coming.join(&input.path);
        DirBuilder::new().mode(0o700).recursive(true).create(path.parent().unwrap_or(&coming))?;
        let mode = if input.executable { 0o700 } else { 0o600 };
        let file = OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(mode).open(&path)?;
        path.ancestors().take_while(|own| own.starts_with(&coming)).try_for_each(|own| self.hand_over(own))?;
        let disk = rustix::fs::fstatvfs(&file)?;
        let (needed, free) =
            (input.bytes.saturating_sub(file.metadata()?.len()), disk.f_bavail.saturating_mul(disk.f_frsize));
        // To fill a disk even for a moment would harm whatever else writes to it.
        if disk.f_blocks > 0 && needed > free {
            return Err(io::Error::other(format!("it needs {needed} more bytes, and its disk has {free} left")));
        }
        Ok(file)
    }

    /// Gives the job its inputs, once all are whole.
    pub fn complete_inputs(&self) -> io::Result<()> {
        let coming = self.path.join("coming/inputs");
        DirBuilder::new().mode(0o700).recursive(true).create(&coming)?;
        self.hand_over(&coming).and_then(|()| fs::rename(coming, self.path.join("inputs")))
    }

    /// The agent must not send what the job itself could not have read.
    fn may_read(&self, found: &Metadata) -> bool {
        self.user.as_ref().is_none_or(|User { uid, gid, groups }| {
            let is_in_group = *gid == found.gid() || groups.contains(&found.gid());
            *uid == found.uid() || found.mode() & (if is_in_group { 0o040 } else { 0o004 }) != 0
        })
    }

    /// Opens a file or a folder among the artifacts. It follows no link.
    pub fn open(&self, path: &str) -> io::Result<(File, Metadata)> {
        let wrong = |why: &str| io::Error::other(format!("{} {why}", quoted(path)));
        let whole = format!("artifacts/{path}");
        let (within, name) = whole.trim_end_matches('/').rsplit_once('/').unwrap_or(("", "artifacts"));
        let folder = Folder::open(&self.path)?.below(within.as_bytes())?;
        match folder.find(name.as_bytes())? {
            Some(found) if found.is_file() || found.is_dir() => {}
            Some(found) if found.is_symlink() => {
                return Err(wrong("is a link; copy what it points to, or pack it with tar"));
            }
            Some(_) => return Err(wrong("is neither a file nor a folder")),
            None => return Err(wrong("is gone")),
        }
        let file =
            folder.file(name.as_bytes(), OFlags::RDONLY).map_err(|error| wrong(&format!("cannot be read: {error}")))?;
        let found = file.metadata()?;
        if self.may_read(&found) { Ok((file, found)) } else { Err(wrong("cannot be read by the job's user")) }
    }

    /// The paths of the files that the job has left. One that cannot be an artifact is an error, and is never passed over.
    pub fn artifacts(&self) -> io::Result<Vec<String>> {
        let (mut files, mut unseen, mut entries) = (Vec::new(), vec![String::new()], 0);
        while let Some(path) = unseen.pop() {
            let (file, found) = self.open(&path)?;
            if !found.is_dir() {
                files.push(path);
                continue;
            }
            for entry in Dir::new(file)? {
                let name = entry?.file_name().to_owned().into_string();
                let name = name
                    .map_err(|error| io::Error::other(format!("the name {:?} is not UTF-8", error.into_cstring())))?;
                if name != "." && name != ".." {
                    let below = if path.is_empty() { name } else { format!("{path}/{name}") };
                    check_own_path(&below).map_err(io::Error::other)?;
                    unseen.push(below);
                    entries += 1;
                }
                if entries > MAX_ENTRIES {
                    break;
                }
            }
        }
        if files.len() > MAX_FILES || entries > MAX_ENTRIES {
            return Err(io::Error::other(format!(
                "there are more than the limit of {MAX_FILES} files; pack them with tar"
            )));
        }
        files.sort();
        Ok(files)
    }
}

impl Drop for Folders {
    fn drop(&mut self) {
        let path = std::mem::take(&mut self.path);
        match tokio::runtime::Handle::try_current() {
            _ if is_leaving() && !*self.is_settled.get_mut() => {}
            Ok(runtime) if !is_leaving() => drop(runtime.spawn_blocking(move || remove(&path))),
            _ => remove(&path),
        }
    }
}
