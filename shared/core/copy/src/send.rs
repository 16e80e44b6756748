//! The end that reads.

use std::{
    collections::HashMap,
    fs::{self, File, Metadata},
    io::{self, Read, Seek},
    os::unix::{
        ffi::{OsStrExt, OsStringExt},
        fs::OpenOptionsExt,
    },
    path::{Path, PathBuf},
};

use rustix::fs::OFlags;

use crate::{Attributes, Begin, Entry, EntryKind, Have, Source, Step, Wire, about, folder, hash, out_of_turn, path_of};

const DATA_BYTES: u64 = 256 * 1024;

fn entry(path: &Path, below: Vec<u8>, metadata: &Metadata) -> io::Result<Entry> {
    let (kind, link) = match metadata.file_type() {
        kind if kind.is_file() => (EntryKind::File, Vec::new()),
        kind if kind.is_dir() => (EntryKind::Directory, Vec::new()),
        kind if kind.is_symlink() => (EntryKind::Link, fs::read_link(path)?.into_os_string().into_vec()),
        _ => return Err(io::Error::other("it is a device, a pipe or a socket")),
    };
    Ok(Entry { path: below, kind: kind.into(), attributes: metadata.into(), link })
}

/// Gives the files, each with its place in the list. A link is followed only if it is the source itself.
fn list(wire: &mut impl Wire, source: &Source) -> io::Result<Vec<(u32, PathBuf)>> {
    let root = path_of(&source.path);
    let first = fs::metadata(root).and_then(|metadata| entry(root, Vec::new(), &metadata)).map_err(about(root))?;
    if first.kind() == EntryKind::Directory && !source.is_recursive {
        return Err(about(root)(io::Error::other("it is a directory; give -r to copy all of it")));
    }
    let (mut waiting, mut files, mut index) = (vec![(root.to_owned(), first)], Vec::new(), 0);
    while let Some((path, next)) = waiting.pop() {
        match next.kind() {
            EntryKind::File => files.push((index, path)),
            EntryKind::Link => {}
            EntryKind::Directory => {
                let children = fs::read_dir(&path).and_then(Iterator::collect::<io::Result<Vec<_>>>);
                let children = match children.map_err(about(&path)) {
                    Err(error) if index == 0 => return Err(error),
                    Err(error) => {
                        wire.send(Step::LeftOut(error.to_string()))?;
                        continue;
                    }
                    Ok(children) => children,
                };
                for child in children.iter().filter(|child| !folder::is_part(child.file_name().as_bytes())) {
                    let (path, below) = (child.path(), path_of(&next.path).join(child.file_name()));
                    match child.metadata().and_then(|it| entry(&path, below.into_os_string().into_vec(), &it)) {
                        Ok(entry) => waiting.push((path, entry)),
                        Err(error) => wire.send(Step::LeftOut(about(&path)(error).to_string()))?,
                    }
                }
            }
        }
        wire.send(Step::Entry(next))?;
        index += 1;
    }
    wire.send(Step::Listed(())).map(|()| files)
}

fn send_file(wire: &mut impl Wire, index: u32, path: &Path, have: Option<&Have>) -> io::Result<()> {
    // It may have become a pipe since it was listed.
    let mut file = File::options().read(true).custom_flags(OFlags::NONBLOCK.bits() as i32).open(path)?;
    let attributes = Attributes::from(&file.metadata()?);
    let mut hasher = hash(&file, have.map_or(0, |have| have.bytes.min(attributes.bytes)))?;
    match have.filter(|have| hasher.finalize() == have.digest[..]) {
        Some(have) if have.is_in_place && have.bytes == attributes.bytes => return wire.send(Step::Same(index)),
        Some(have) if !have.is_in_place => {}
        _ if hasher.count() == 0 => {}
        _ => _ = (file.rewind()?, hasher.reset()),
    }
    wire.send(Step::Begin(Begin { index, offset: hasher.count(), attributes }))?;

    // The files of /proc say that they are empty.
    let size = if attributes.bytes == 0 { u64::MAX } else { attributes.bytes };
    loop {
        let wanted = DATA_BYTES.min(size - hasher.count());
        let mut data = Vec::with_capacity(wanted as usize);
        if (&file).take(wanted).read_to_end(&mut data)? == 0 {
            break;
        }
        hasher.update(&data);
        wire.send(Step::Data(data.into()))?;
    }
    // A log that has only grown is sent as it was. Any other change may have mixed two versions.
    let after = Attributes { accessed_s: attributes.accessed_s, ..Attributes::from(&file.metadata()?) };
    let is_as_sent = |mut file: &File| {
        file.rewind()?;
        io::Result::Ok(after.bytes >= attributes.bytes && hash(file, hasher.count())?.finalize() == hasher.finalize())
    };
    if after != attributes && !is_as_sent(&file)? {
        return Err(io::Error::other("it changed while it was copied"));
    }
    wire.send(Step::End(hasher.finalize().as_bytes().into()))
}

pub fn send(wire: &mut impl Wire, source: &Source) -> io::Result<()> {
    let files = list(wire, source)?;
    let mut haves = HashMap::new();
    loop {
        match wire.next()? {
            Step::Have(have) if haves.len() < files.len() && have.digest.len() == blake3::OUT_LEN => {
                haves.insert(have.index, have)
            }
            Step::Ready(()) => break,
            _ => return Err(out_of_turn()),
        };
    }
    for (index, path) in files {
        // If it was the wire that failed, it fails again.
        if let Err(error) = send_file(wire, index, &path, haves.get(&index)) {
            wire.send(Step::LeftOut(about(&path)(error).to_string()))?;
        }
    }
    wire.send(Step::Sent(()))
}
