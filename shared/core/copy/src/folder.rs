//! Writing below one open directory. No symbolic link is ever followed, so nothing that a sender names can lead out of it.

use std::{
    fs::{File, Metadata, TryLockError},
    io,
    os::unix::fs::MetadataExt,
    path::Path,
    time::{Duration, Instant},
};

use rustix::{
    fs::{self, AtFlags, Mode, OFlags, Timespec, Timestamps},
    io::Errno,
};

use crate::Attributes;

const PART_PREFIX: &str = ".outrigger-";
const PART_SUFFIX: &str = ".part";
const PART_DIGITS: usize = 24;
/// A machine takes a minute to notice that the client of an earlier try has gone.
const LOCK_PATIENCE: Duration = Duration::from_secs(120);

/// What is on its way to `name` waits beside it, under this name.
pub fn part_name(name: &[u8]) -> Vec<u8> {
    format!("{PART_PREFIX}{}{PART_SUFFIX}", &blake3::hash(name).to_hex()[..PART_DIGITS]).into()
}

pub fn is_part(name: &[u8]) -> bool {
    let digest = name.strip_prefix(PART_PREFIX.as_bytes()).and_then(|rest| rest.strip_suffix(PART_SUFFIX.as_bytes()));
    digest.is_some_and(|digest| digest.len() == PART_DIGITS && digest.iter().all(u8::is_ascii_hexdigit))
}

pub fn is_name(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..") && !name.contains(&b'/') && !name.contains(&0)
}

/// All up to the last name of a path, and that name. Unlike `Path`, it keeps a last `.`.
pub fn split(path: &[u8]) -> (&[u8], &[u8]) {
    let end = path.iter().rposition(|byte| *byte != b'/').map_or(0, |last| last + 1);
    let start = path[..end].iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1);
    (&path[..start], &path[start..end])
}

pub fn times(attributes: &Attributes) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: attributes.accessed_s, tv_nsec: 0 },
        last_modification: Timespec {
            tv_sec: attributes.modified_s,
            tv_nsec: (attributes.modified_ns % 1_000_000_000).into(),
        },
    }
}

/// Its owner is not the source's, so a file does not keep the bits that make it run as that.
pub fn set_attributes(file: &File, attributes: &Attributes) -> io::Result<()> {
    let kept = if file.metadata()?.is_dir() { 0o3777 } else { 0o777 };
    fs::fchmod(file, Mode::from_raw_mode(attributes.mode & kept))?;
    Ok(fs::futimens(file, &times(attributes))?)
}

pub struct Folder(pub File);

impl Folder {
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self(fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?.into()))
    }

    pub fn file(&self, name: &[u8], flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Ok(fs::openat(&self.0, name, flags, Mode::RUSR | Mode::WUSR)?.into())
    }

    /// The directory at a path below this one.
    pub fn below(&self, path: &[u8]) -> io::Result<Self> {
        let mut names = path.split(|byte| *byte == b'/').filter(|name| !name.is_empty());
        names.try_fold(Self(self.0.try_clone()?), |folder, name| folder.file(name, OFlags::DIRECTORY).map(Self))
    }

    pub fn find(&self, name: &[u8]) -> io::Result<Option<Metadata>> {
        match self.file(name, OFlags::PATH) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            found => found?.metadata().map(Some),
        }
    }

    /// It is private until it gets its own mode.
    pub fn make(&self, name: &[u8]) -> io::Result<()> {
        match fs::mkdirat(&self.0, name, Mode::RWXU) {
            Err(Errno::EXIST) if self.find(name)?.is_some_and(|found| found.is_dir()) => Ok(()),
            Err(Errno::EXIST) if self.find(name)?.is_some_and(|found| found.is_symlink()) => {
                Err(io::Error::other("it is a link, and nothing is written through one"))
            }
            Err(Errno::EXIST) => Err(io::Error::other("it is there already, and is no directory")),
            made => Ok(made?),
        }
    }

    pub fn remove(&self, name: &[u8]) {
        let _ = fs::unlinkat(&self.0, name, AtFlags::empty());
    }

    pub fn rename(&self, from: &[u8], to: &[u8]) -> io::Result<()> {
        Ok(fs::renameat(&self.0, from, &self.0, to)?)
    }

    /// One that may be written to and not read cannot be synced.
    pub fn sync(&self) -> io::Result<()> {
        self.file(b".", OFlags::DIRECTORY).map_or(Ok(()), |dir| dir.sync_all())
    }

    /// Opens or makes a part, and keeps other copies out of it for as long as it is open.
    pub fn lock(&self, part: &[u8], is_dir: bool) -> io::Result<File> {
        let began = Instant::now();
        loop {
            let was_there = self.find(part)?.is_some();
            let file = match is_dir {
                true => self.make(part).and_then(|()| self.file(part, OFlags::DIRECTORY))?,
                false if was_there => self.file(part, OFlags::RDWR)?,
                false => match self.file(part, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL) {
                    Err(error) if error.kind() == io::ErrorKind::AlreadyExists => continue,
                    Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                        return Err(io::Error::new(
                            error.kind(),
                            format!("no file can be made in its directory: {error}"),
                        ));
                    }
                    made => made?,
                },
            };
            let own = file.metadata()?;
            // In a directory such as /tmp, someone else could have put it there, to read or to change what comes.
            let is_ours =
                own.uid() == rustix::process::geteuid().as_raw() && (is_dir || (own.is_file() && own.nlink() <= 1));
            if (was_there || is_dir) && !is_ours {
                return Err(io::Error::other(format!("{} beside it belongs to another user", part.escape_ascii())));
            }
            match file.try_lock() {
                // The copy that had it may have just moved it into place.
                Ok(()) if self.find(part)?.is_some_and(|now| now.ino() == own.ino()) => return Ok(file),
                Err(TryLockError::Error(error)) => return Err(error),
                _ if began.elapsed() > LOCK_PATIENCE => return Err(io::Error::other("another copy is writing it")),
                _ => std::thread::sleep(Duration::from_millis(50)),
            }
        }
    }
}
