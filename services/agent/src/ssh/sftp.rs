//! SFTP, version 3, with the extensions that OpenSSH's clients use. It runs in a process of the session's user.
//!
//! Names stay bytes throughout. `russh-sftp` makes text of them, so two names that are not UTF-8 would become one file.

use std::{
    collections::HashMap,
    ffi::OsStr,
    fs::{self, DirBuilder, File, Metadata, Permissions, ReadDir},
    io::{self, Read, Write},
    os::{
        fd::AsRawFd,
        unix::{
            ffi::OsStrExt,
            fs::{DirBuilderExt, FileExt, MetadataExt, PermissionsExt, chown, symlink},
        },
    },
    path::{Path, PathBuf},
};

use bytes::{Buf, BufMut};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, Timespec, Timestamps};

const MAX_PACKET_BYTES: usize = 256 * 1024;
const MAX_DATA_BYTES: usize = MAX_PACKET_BYTES - 1024;
const MAX_HANDLES: usize = 512;
const NAMES_PER_REPLY: usize = 100;
const EXTENSIONS: [(&str, &str); 6] = [
    ("posix-rename@openssh.com", "1"),
    ("hardlink@openssh.com", "1"),
    ("fsync@openssh.com", "1"),
    ("limits@openssh.com", "1"),
    ("expand-path@openssh.com", "1"),
    ("statvfs@openssh.com", "2"),
];

/// The types of packets, as in draft-ietf-secsh-filexfer-02.
mod kind {
    pub const INIT: u8 = 1;
    pub const VERSION: u8 = 2;
    pub const OPEN: u8 = 3;
    pub const CLOSE: u8 = 4;
    pub const READ: u8 = 5;
    pub const WRITE: u8 = 6;
    pub const LSTAT: u8 = 7;
    pub const FSTAT: u8 = 8;
    pub const SETSTAT: u8 = 9;
    pub const FSETSTAT: u8 = 10;
    pub const OPENDIR: u8 = 11;
    pub const READDIR: u8 = 12;
    pub const REMOVE: u8 = 13;
    pub const MKDIR: u8 = 14;
    pub const RMDIR: u8 = 15;
    pub const REALPATH: u8 = 16;
    pub const STAT: u8 = 17;
    pub const RENAME: u8 = 18;
    pub const READLINK: u8 = 19;
    pub const SYMLINK: u8 = 20;
    pub const STATUS: u8 = 101;
    pub const HANDLE: u8 = 102;
    pub const DATA: u8 = 103;
    pub const NAME: u8 = 104;
    pub const ATTRS: u8 = 105;
    pub const EXTENDED: u8 = 200;
    pub const EXTENDED_REPLY: u8 = 201;
}

/// The rest of a request.
pub struct Fields<'a>(pub &'a [u8]);

fn malformed<E>(_: E) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the request is malformed")
}

pub struct Attributes {
    pub size: Option<u64>,
    pub owner: Option<(u32, u32)>,
    pub mode: Option<u32>,
    pub times: Option<(u32, u32)>,
}

impl<'a> Fields<'a> {
    pub fn u32(&mut self) -> io::Result<u32> {
        self.0.try_get_u32().map_err(malformed)
    }

    pub fn u64(&mut self) -> io::Result<u64> {
        self.0.try_get_u64().map_err(malformed)
    }

    pub fn bytes(&mut self) -> io::Result<&'a [u8]> {
        let length = self.u32()? as usize;
        self.0.split_off(..length).ok_or(()).map_err(malformed)
    }

    pub fn path(&mut self) -> io::Result<&'a Path> {
        self.bytes().map(|path| OsStr::from_bytes(if path.is_empty() { b"." } else { path }).as_ref())
    }

    pub fn handle(&mut self) -> io::Result<u32> {
        self.bytes()?.try_into().map(u32::from_be_bytes).map_err(malformed)
    }

    pub fn attributes(&mut self) -> io::Result<Attributes> {
        let flags = self.u32()?;
        Ok(Attributes {
            size: (flags & 1 != 0).then(|| self.u64()).transpose()?,
            owner: (flags & 2 != 0).then(|| io::Result::Ok((self.u32()?, self.u32()?))).transpose()?,
            mode: (flags & 4 != 0).then(|| self.u32()).transpose()?.map(|mode| mode & 0o7777),
            times: (flags & 8 != 0).then(|| io::Result::Ok((self.u32()?, self.u32()?))).transpose()?,
        })
    }
}

impl Attributes {
    fn apply(&self, path: &Path, open: Option<&File>) -> io::Result<()> {
        match (self.size, open) {
            (Some(size), Some(file)) => file.set_len(size)?,
            (Some(size), None) => File::options().write(true).open(path)?.set_len(size)?,
            (None, _) => {}
        }
        self.owner.map_or(Ok(()), |(uid, gid)| chown(path, Some(uid), Some(gid)))?;
        self.mode.map_or(Ok(()), |mode| fs::set_permissions(path, Permissions::from_mode(mode)))?;
        let Some(times) = self.times else { return Ok(()) };
        let [last_access, last_modification] =
            [times.0, times.1].map(|time| Timespec { tv_sec: time.into(), tv_nsec: 0 });
        Ok(rustix::fs::utimensat(CWD, path, &Timestamps { last_access, last_modification }, AtFlags::empty())?)
    }
}

fn put_bytes(reply: &mut Vec<u8>, bytes: impl AsRef<[u8]>) {
    reply.put_u32(bytes.as_ref().len() as u32);
    reply.put_slice(bytes.as_ref());
}

fn put_attributes(reply: &mut Vec<u8>, it: &Metadata) -> u8 {
    reply.put_u32(0b1111);
    reply.put_u64(it.len());
    let [accessed, modified] = [it.atime(), it.mtime()].map(|time| time.clamp(0, u32::MAX.into()) as u32);
    [it.uid(), it.gid(), it.mode(), accessed, modified].into_iter().for_each(|field| reply.put_u32(field));
    kind::ATTRS
}

fn put_path(reply: &mut Vec<u8>, path: PathBuf) -> u8 {
    reply.put_u32(1);
    (0..2).for_each(|_| put_bytes(reply, path.as_os_str().as_bytes()));
    reply.put_u32(0);
    kind::NAME
}

fn put_status(reply: &mut Vec<u8>, code: u32, message: &str) -> u8 {
    reply.put_u32(code);
    [message, "en"].into_iter().for_each(|text| put_bytes(reply, text));
    kind::STATUS
}

/// As `ls -ln` has it.
fn long_name(name: &[u8], it: &Metadata) -> Vec<u8> {
    let kind = char::from(b"?pc?d?b?-?l?s???"[(it.mode() >> 12 & 15) as usize]);
    let rights: String = "rwxrwxrwx"
        .chars()
        .zip((0..9).rev())
        .map(|(letter, bit)| if it.mode() >> bit & 1 == 1 { letter } else { '-' })
        .collect();
    let time = jiff::Timestamp::from_second(it.mtime()).unwrap_or_default();
    let time = time.strftime(if jiff::Timestamp::now().duration_since(time).as_hours() < 24 * 182 {
        "%b %e %H:%M"
    } else {
        "%b %e  %Y"
    });
    [
        format!("{kind}{rights} {:>4} {:<8} {:<8} {:>8} {time} ", it.nlink(), it.uid(), it.gid(), it.len()).as_bytes(),
        name,
    ]
    .concat()
}

/// Its last name need not exist, since clients ask for the path of what they are about to make.
fn real_path(path: &Path) -> io::Result<PathBuf> {
    path.canonicalize().or_else(|error| {
        let whole = std::path::absolute(path)?;
        let (parent, name) = whole.parent().zip(whole.file_name()).ok_or(error)?;
        Ok(parent.canonicalize()?.join(name))
    })
}

#[derive(Default)]
struct Server {
    files: HashMap<u32, File>,
    dirs: HashMap<u32, ReadDir>,
    last_handle: u32,
}

fn no_handle() -> io::Error {
    io::Error::other("there is no such handle")
}

impl Server {
    fn new_handle(&mut self, reply: &mut Vec<u8>) -> io::Result<u32> {
        if self.files.len() + self.dirs.len() >= MAX_HANDLES {
            return Err(io::Error::other("too many files are open"));
        }
        self.last_handle = self.last_handle.wrapping_add(1);
        put_bytes(reply, self.last_handle.to_be_bytes());
        Ok(self.last_handle)
    }

    fn file(&self, fields: &mut Fields<'_>) -> io::Result<&File> {
        self.files.get(&fields.handle()?).ok_or_else(no_handle)
    }

    fn open(&mut self, fields: &mut Fields<'_>, reply: &mut Vec<u8>) -> io::Result<u8> {
        let (path, wanted, attributes) = (fields.path()?, fields.u32()?, fields.attributes()?);
        let access = [OFlags::RDONLY, OFlags::RDONLY, OFlags::WRONLY, OFlags::RDWR][wanted as usize & 3];
        let others = [OFlags::APPEND, OFlags::CREATE, OFlags::TRUNC, OFlags::EXCL].into_iter().zip(2..);
        let flags =
            others.filter(|(_, bit)| wanted >> bit & 1 == 1).fold(access | OFlags::NOCTTY, |all, (flag, _)| all | flag);
        let handle = self.new_handle(reply)?;
        self.files.insert(
            handle,
            rustix::fs::open(path, flags, Mode::from_raw_mode(attributes.mode.unwrap_or(0o666)))?.into(),
        );
        Ok(kind::HANDLE)
    }

    fn read(&self, fields: &mut Fields<'_>, reply: &mut Vec<u8>) -> io::Result<u8> {
        let (file, offset, start) = (self.file(fields)?, fields.u64()?, reply.len() + 4);
        reply.resize(start + MAX_DATA_BYTES.min(fields.u32()? as usize), 0);
        let bytes = Some(file.read_at(&mut reply[start..], offset)?)
            .filter(|bytes| *bytes > 0)
            .ok_or(io::ErrorKind::UnexpectedEof)?;
        reply.truncate(start + bytes);
        reply[start - 4..start].copy_from_slice(&(bytes as u32).to_be_bytes());
        Ok(kind::DATA)
    }

    fn read_dir(&mut self, fields: &mut Fields<'_>, reply: &mut Vec<u8>) -> io::Result<u8> {
        let entries = self.dirs.get_mut(&fields.handle()?).ok_or_else(no_handle)?;
        let found = entries.map(|entry| entry.and_then(|entry| Ok((entry.file_name(), entry.metadata()?))));
        // One may have been removed since it was listed.
        let found = found.filter(|found| !found.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound));
        let found = found.take(NAMES_PER_REPLY).collect::<io::Result<Vec<_>>>()?;
        reply.put_u32(Some(found.len() as u32).filter(|count| *count > 0).ok_or(io::ErrorKind::UnexpectedEof)?);
        for (name, metadata) in found {
            put_bytes(reply, name.as_bytes());
            put_bytes(reply, long_name(name.as_bytes(), &metadata));
            put_attributes(reply, &metadata);
        }
        Ok(kind::NAME)
    }

    fn extended(&self, fields: &mut Fields<'_>, reply: &mut Vec<u8>) -> io::Result<u8> {
        let mut numbers = |all: &[u64]| {
            all.iter().for_each(|number| reply.put_u64(*number));
            Ok(kind::EXTENDED_REPLY)
        };
        match fields.bytes()?.strip_suffix(b"@openssh.com").unwrap_or_default() {
            b"posix-rename" => fs::rename(fields.path()?, fields.path()?)?,
            b"hardlink" => fs::hard_link(fields.path()?, fields.path()?)?,
            b"fsync" => self.file(fields)?.sync_all()?,
            b"limits" => {
                return numbers(&[MAX_PACKET_BYTES, MAX_DATA_BYTES, MAX_DATA_BYTES, MAX_HANDLES].map(|it| it as u64));
            }
            b"statvfs" => {
                let it = rustix::fs::statvfs(fields.path()?)?;
                let (blocks, files) = (
                    [it.f_bsize, it.f_frsize, it.f_blocks, it.f_bfree, it.f_bavail],
                    [it.f_files, it.f_ffree, it.f_favail],
                );
                return numbers(&[&blocks[..], &files, &[it.f_fsid, it.f_flag.bits() & 3, it.f_namemax]].concat());
            }
            b"expand-path" => {
                let path = fields.path()?;
                let path = path.strip_prefix("~").map_or(path.into(), |below| Path::new(".").join(below));
                return Ok(put_path(reply, real_path(&path)?));
            }
            _ => return Err(io::ErrorKind::Unsupported.into()),
        }
        Ok(put_status(reply, 0, "Success"))
    }

    /// Adds to the reply, and gives its type.
    fn answer(&mut self, request: u8, fields: &mut Fields<'_>, reply: &mut Vec<u8>) -> io::Result<u8> {
        match request {
            kind::OPEN => return self.open(fields, reply),
            kind::READ => return self.read(fields, reply),
            kind::READDIR => return self.read_dir(fields, reply),
            kind::EXTENDED => return self.extended(fields, reply),
            kind::LSTAT => return Ok(put_attributes(reply, &fields.path()?.symlink_metadata()?)),
            kind::STAT => return Ok(put_attributes(reply, &fields.path()?.metadata()?)),
            kind::FSTAT => return Ok(put_attributes(reply, &self.file(fields)?.metadata()?)),
            kind::REALPATH => return Ok(put_path(reply, real_path(fields.path()?)?)),
            kind::READLINK => return Ok(put_path(reply, fields.path()?.read_link()?)),
            kind::OPENDIR => {
                let handle = self.new_handle(reply)?;
                self.dirs.insert(handle, fields.path()?.read_dir()?);
                return Ok(kind::HANDLE);
            }
            kind::CLOSE => match fields.handle()? {
                // A network file system may tell of a failed write only here.
                handle if let Some(file) = self.files.remove(&handle) => nix::unistd::close(file)?,
                handle => _ = self.dirs.remove(&handle).ok_or_else(no_handle)?,
            },
            kind::WRITE => {
                let (file, offset) = (self.file(fields)?, fields.u64()?);
                match (fields.bytes()?, file.metadata()?.is_file()) {
                    (data, true) => file.write_all_at(data, offset)?,
                    (data, false) => { file }.write_all(data)?,
                }
            }
            kind::SETSTAT => {
                let path = fields.path()?;
                fields.attributes()?.apply(path, None)?;
            }
            kind::FSETSTAT => {
                let file = self.file(fields)?;
                fields.attributes()?.apply(format!("/proc/self/fd/{}", file.as_raw_fd()).as_ref(), Some(file))?;
            }
            kind::REMOVE => fs::remove_file(fields.path()?)?,
            kind::RMDIR => fs::remove_dir(fields.path()?)?,
            kind::MKDIR => {
                let path = fields.path()?;
                DirBuilder::new().mode(fields.attributes()?.mode.unwrap_or(0o777)).create(path)?;
            }
            kind::RENAME => match (fields.path()?, fields.path()?) {
                (_, to) if to.symlink_metadata().is_ok() => return Err(io::ErrorKind::AlreadyExists.into()),
                (from, to) => fs::rename(from, to)?,
            },
            // The draft has these two the other way round, and every client follows OpenSSH.
            kind::SYMLINK => symlink(fields.path()?, fields.path()?)?,
            _ => return Err(io::ErrorKind::Unsupported.into()),
        }
        Ok(put_status(reply, 0, "Success"))
    }
}

fn status_of(error: &io::Error) -> u32 {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => 1,
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => 2,
        io::ErrorKind::PermissionDenied => 3,
        io::ErrorKind::InvalidData => 5,
        io::ErrorKind::Unsupported => 8,
        _ => 4,
    }
}

pub fn serve(mut input: impl Read, mut output: impl Write) -> io::Result<()> {
    // A reply begins with its length, its type and the id of its request.
    const HEAD: usize = 9;
    let (mut server, mut request, mut reply) = (Server::default(), Vec::new(), Vec::new());
    loop {
        let mut length = [0; 4];
        if input.read_exact(&mut length).is_err() {
            return Ok(());
        }
        let length = Some(u32::from_be_bytes(length) as usize).filter(|length| (5..=MAX_PACKET_BYTES).contains(length));
        request.resize(length.ok_or(()).map_err(malformed)?, 0);
        input.read_exact(&mut request)?;
        reply.clear();
        reply.put_bytes(0, 5);
        if request[0] == kind::INIT {
            reply.put_u32(3);
            EXTENSIONS.iter().flat_map(|(name, version)| [name, version]).for_each(|text| put_bytes(&mut reply, text));
            reply[4] = kind::VERSION;
        } else {
            reply.put_slice(&request[1..5]);
            reply[4] = server.answer(request[0], &mut Fields(&request[5..]), &mut reply).unwrap_or_else(|error| {
                reply.truncate(HEAD);
                put_status(&mut reply, status_of(&error), &error.to_string())
            });
        }
        let length = reply.len() as u32 - 4;
        reply[..4].copy_from_slice(&length.to_be_bytes());
        output.write_all(&reply)?;
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(25), ..ProptestConfig::default() })]

        /// Each names the same file twice, or a handle, and then has any bytes. So none can touch anything else.
        #[test]
        fn every_request_gets_one_reply_with_its_id(
            requests in prop::collection::vec((3..=21_u8, any::<bool>(), prop::collection::vec(0..16_u8, 0..24)), 1..24),
        ) {
            let dir = tempfile::tempdir().unwrap();
            let (mut input, mut output) = (Vec::new(), Vec::new());
            for (id, (kind, by_handle, rest)) in (0_u32..).zip(&requests) {
                let mut body = [&[*kind][..], &id.to_be_bytes()].concat();
                let takes_handle = [kind::CLOSE, kind::READ, kind::FSTAT, kind::READDIR].contains(kind);
                for _ in 0..if [kind::RENAME, kind::SYMLINK].contains(kind) { 2 } else { 1 } {
                    match takes_handle && *by_handle {
                        true => put_bytes(&mut body, 1_u32.to_be_bytes()),
                        false => put_bytes(&mut body, dir.path().join("file").as_os_str().as_bytes()),
                    }
                }
                body.extend(rest);
                put_bytes(&mut input, body);
            }
            serve(&input[..], &mut output).unwrap();
            let mut replies = Fields(&output);
            for id in 0..requests.len() as u32 {
                prop_assert_eq!(&replies.bytes().unwrap()[1..5], id.to_be_bytes());
            }
            prop_assert!(replies.0.is_empty());
        }
    }
}
