//! Putting a file in its place below a directory: whole or not at all, and never through a link.

use std::{
    fs::{DirBuilder, File},
    io::{self, Write},
    os::{fd::OwnedFd, unix::fs::DirBuilderExt},
    path::Path,
};

use anyhow::{Context, bail};
use outrigger_model::artifacts::check_path;
use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags},
    io::Errno,
};

/// A file on its way. If it is dropped before it is finished, nothing is left of it.
pub struct Landing {
    folder: OwnedFd,
    name: String,
    temporary: String,
    file: File,
}

/// Checks that a name is free, or is of the type that is wanted.
fn check(folder: &OwnedFd, name: &str, wanted: FileType) -> anyhow::Result<()> {
    match fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW).map(|found| FileType::from_raw_mode(found.st_mode)) {
        Err(Errno::NOENT) => Ok(()),
        Err(error) => Err(io::Error::from(error).into()),
        Ok(found) if found == wanted => Ok(()),
        Ok(FileType::Symlink) => bail!("{name:?} is a symbolic link, and nothing is written through one"),
        Ok(_) if wanted == FileType::Directory => bail!("{name:?} is there already, and is no directory"),
        Ok(_) => bail!("{name:?} is there already, and is no plain file"),
    }
}

impl Landing {
    /// `dir` is the user's own choice, so it may be a link itself.
    pub fn begin(dir: &Path, path: &str) -> anyhow::Result<Self> {
        check_path(path).map_err(anyhow::Error::msg)?;
        DirBuilder::new().recursive(true).mode(0o700).create(dir).context("cannot make its directory")?;
        let as_folder = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let mut folder = fs::open(dir, as_folder, Mode::empty()).map_err(io::Error::from)?;
        let (parents, name) = path.rsplit_once('/').unwrap_or(("", path));
        for parent in parents.split('/').filter(|parent| !parent.is_empty()) {
            check(&folder, parent, FileType::Directory)?;
            match fs::mkdirat(&folder, parent, Mode::RWXU) {
                Ok(()) | Err(Errno::EXIST) => {}
                Err(error) => return Err(io::Error::from(error).into()),
            }
            // A link that has come since the check is not followed either.
            folder =
                fs::openat(&folder, parent, as_folder | OFlags::NOFOLLOW, Mode::empty()).map_err(io::Error::from)?;
        }
        check(&folder, name, FileType::RegularFile)?;
        let temporary = format!(".outrigger-{}.tmp", outrigger_identity::random_hex::<8>());
        let as_new = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = fs::openat(&folder, temporary.as_str(), as_new, Mode::RUSR | Mode::WUSR).map_err(io::Error::from)?;
        Ok(Self { folder, name: name.to_owned(), temporary, file: file.into() })
    }

    pub fn write(&mut self, data: &[u8]) -> io::Result<()> {
        self.file.write_all(data)
    }

    /// Gives it its name, in place of any older file.
    pub fn finish(self, is_executable: bool) -> anyhow::Result<()> {
        let mode = if is_executable { Mode::RWXU } else { Mode::RUSR | Mode::WUSR };
        fs::fchmod(&self.file, mode).map_err(io::Error::from)?;
        // Some file systems tell of a full disk only now.
        self.file.sync_all()?;
        fs::renameat(&self.folder, self.temporary.as_str(), &self.folder, self.name.as_str())
            .map_err(io::Error::from)?;
        Ok(())
    }
}

impl Drop for Landing {
    fn drop(&mut self) {
        let _ = fs::unlinkat(&self.folder, self.temporary.as_str(), AtFlags::empty());
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn only_a_finished_file_takes_the_place_of_an_older_one() {
        let dir = tempfile::tempdir().unwrap();
        let with = |data: &[u8]| {
            let mut landing = Landing::begin(dir.path(), "a/b").unwrap();
            landing.write(data).unwrap();
            landing
        };
        with(b"old").finish(true).unwrap();
        drop(with(b"half"));
        let file = dir.path().join("a/b");
        assert_eq!(std::fs::read(&file).unwrap(), b"old");
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o700);
        assert_eq!(dir.path().join("a").read_dir().unwrap().count(), 1);
    }

    #[test]
    fn nothing_is_written_outside_the_directory() {
        let (dir, other) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        symlink(other.path(), dir.path().join("link")).unwrap();
        for path in ["link", "link/a", "link/a/b", "../a", "/a"] {
            assert!(Landing::begin(dir.path(), path).is_err(), "{path}");
        }
        assert_eq!(other.path().read_dir().unwrap().count(), 0);
    }
}
