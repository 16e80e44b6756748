//! The end that writes. A file, and a directory that is new, gets its name only when it is whole.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    io::{self, Seek, SeekFrom, Write},
    num::NonZeroU64,
    os::unix::{ffi::OsStringExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use rustix::fs::{Advice, AtFlags, OFlags};

use crate::{
    Attributes, Begin, Entry, EntryKind, Have, Step, Target, Wire, about,
    folder::{Folder, is_name, is_part, part_name, set_attributes, split, times},
    hash, out_of_turn, path_of, replace,
};

const MAX_ENTRIES: usize = 1_000_000;
const MAX_LIST_BYTES: usize = 256 * 1024 * 1024;
/// The disk is told to begin on each stretch of this size, so that little is left for the last sync.
const STRETCH_BYTES: u64 = 8 * 1024 * 1024;

fn is_sound(entry: &Entry, is_first: bool, is_recursive: bool) -> bool {
    let is_below = || entry.path.split(|byte| *byte == b'/').all(|name| is_name(name) && !is_part(name));
    match EntryKind::try_from(entry.kind) {
        Ok(EntryKind::File) if is_first => entry.path.is_empty(),
        Ok(EntryKind::Directory) if is_first => entry.path.is_empty() && is_recursive,
        Ok(_) => !is_first && is_below(),
        Err(_) => false,
    }
}

pub fn read_list(wire: &mut impl Wire, target: &Target) -> io::Result<Vec<Entry>> {
    let (mut entries, mut bytes) = (Vec::<Entry>::new(), 0);
    loop {
        let takes_more = entries.first().is_none_or(|root| root.kind() == EntryKind::Directory);
        match wire.next()? {
            Step::Entry(entry) if takes_more && is_sound(&entry, entries.is_empty(), target.is_recursive) => {
                bytes += entry.path.len() + entry.link.len();
                entries.push(entry);
            }
            Step::Entry(_) => {
                return Err(io::Error::other("the other end has listed something that was not asked for"));
            }
            Step::LeftOut(_) => {}
            Step::Listed(()) if !entries.is_empty() => return Ok(entries),
            _ => return Err(out_of_turn()),
        }
        if entries.len() > MAX_ENTRIES || bytes > MAX_LIST_BYTES {
            return Err(io::Error::other("one copy may have a million files at most, with 256 MiB of names"));
        }
    }
}

/// The path that the source gets.
fn place(target: &Target, is_file: bool) -> io::Result<Vec<u8>> {
    let (path, name) = (path_of(&target.path), if target.name.is_empty() { b"." } else { &target.name[..] });
    // Another user could have put it there, to have any file of ours written.
    let owners = [0, rustix::process::geteuid().as_raw()];
    let is_foreign_link = path.symlink_metadata().is_ok_and(|it| it.is_symlink() && !owners.contains(&it.uid()));
    let placed = match path {
        _ if target.is_placed => path.to_owned(),
        _ if path.is_dir() => path.join(path_of(name)),
        _ if is_file && target.path.ends_with(b"/") => return Err(io::Error::other("there is no such directory")),
        _ if path.is_symlink() && target.follows_link && !is_foreign_link => path.canonicalize()?,
        _ if path.is_symlink() => {
            let leads_to = path.read_link()?;
            return Err(io::Error::other(format!(
                "it is a link to {}; name that, or remove the link",
                leads_to.display()
            )));
        }
        _ => path.to_owned(),
    };
    Ok(placed.into_os_string().into_vec())
}

/// Removes what an earlier try has left in a new directory, and the source no longer has.
fn prune(dir: &Path, entries: &[Entry]) -> io::Result<()> {
    let kinds: HashMap<_, _> = entries.iter().map(|entry| (path_of(&entry.path), entry.kind())).collect();
    let part = |entry: &Entry| path_of(split(&entry.path).0).join(path_of(&part_name(split(&entry.path).1)));
    let parts: HashSet<_> = entries.iter().filter(|entry| entry.kind() == EntryKind::File).map(part).collect();
    let mut waiting = vec![PathBuf::new()];
    while let Some(below) = waiting.pop() {
        for child in fs::read_dir(dir.join(&below))?.collect::<io::Result<Vec<_>>>()? {
            let (path, found) = (below.join(child.file_name()), child.file_type()?);
            match kinds.get(&*path) {
                Some(EntryKind::Directory) if found.is_dir() => waiting.push(path),
                _ if found.is_dir() => fs::remove_dir_all(child.path())?,
                Some(EntryKind::File) if found.is_file() => {}
                _ if found.is_file() && parts.contains(&path) => {}
                _ => fs::remove_file(child.path())?,
            }
        }
    }
    Ok(())
}

struct Receiver<'a> {
    entries: &'a [Entry],
    /// For errors.
    placed: &'a Path,
    /// The directory that the source goes to, and the name that it has there for now.
    parent: &'a Folder,
    root: &'a [u8],
    /// It all goes to a new directory, which nobody sees yet.
    is_hidden: bool,
    /// By its place in the list, the digest so far of each file that an earlier try began. That part is locked.
    begun: HashMap<u32, (File, Box<blake3::Hasher>)>,
    /// The files of which the sender was told that they are in place.
    in_place: HashSet<u32>,
}

impl Receiver<'_> {
    /// Acts on an entry's directory and name. An error then names its path.
    fn at<T>(&self, entry: &Entry, act: impl FnOnce(&Folder, &[u8]) -> io::Result<T>) -> io::Result<T> {
        if entry.path.is_empty() {
            return act(self.parent, self.root).map_err(about(self.placed));
        }
        let (dirs, name) = split(&entry.path);
        let folder = self.parent.below(&[self.root, b"/", dirs].concat());
        folder.and_then(|folder| act(&folder, name)).map_err(about(&self.placed.join(path_of(&entry.path))))
    }

    fn file(&self, index: u32) -> io::Result<&Entry> {
        self.entries.get(index as usize).filter(|entry| entry.kind() == EntryKind::File).ok_or_else(out_of_turn)
    }

    fn survey(&mut self, index: u32, entry: &Entry) -> io::Result<Option<Have>> {
        let found = self.at(entry, |folder, name| {
            let found = folder.find(name)?;
            match entry.kind() {
                EntryKind::Directory => {
                    folder.make(name)?;
                    // A later try cannot tell it from one that was there, so it gets its mode now.
                    if found.is_none() && !self.is_hidden {
                        let mode = entry.attributes.mode | 0o700;
                        set_attributes(&folder.below(name)?.0, &Attributes { mode, ..entry.attributes })?;
                    }
                    return Ok(None);
                }
                _ if found.as_ref().is_some_and(|found| !found.is_file() && !found.is_symlink()) => {
                    return Err(io::Error::other("it is there already, and is no regular file"));
                }
                EntryKind::Link if found.as_ref().is_some_and(|found| found.is_file()) => {
                    return Err(io::Error::other("it is a file here, and a link in the source; remove it first"));
                }
                EntryKind::Link => return Ok(None),
                EntryKind::File => {}
            }
            found.iter().filter(|old| old.is_file()).try_for_each(|old| replace::check_writable(folder, name, old))?;
            let part = part_name(name);
            if folder.find(&part)?.is_some_and(|part| part.is_file()) {
                return folder.lock(&part, false).map(|file| Some((file, false)));
            }
            let Attributes { bytes, modified_s, .. } = entry.attributes;
            let looks_alike =
                bytes > 0 && found.is_some_and(|it| it.is_file() && (it.len(), it.mtime()) == (bytes, modified_s));
            Ok(looks_alike.then(|| folder.file(name, OFlags::RDONLY).ok()).flatten().map(|file| (file, true)))
        })?;
        let Some((file, is_in_place)) = found else { return Ok(None) };
        let hasher = self.at(entry, |_, _| hash(&file, u64::MAX))?;
        let have = Have { index, bytes: hasher.count(), digest: hasher.finalize().as_bytes().into(), is_in_place };
        match is_in_place {
            true => _ = self.in_place.insert(index),
            false => _ = self.begun.insert(index, (file, hasher)),
        }
        Ok(Some(have))
    }

    fn take_file(&mut self, wire: &mut impl Wire, Begin { index, offset, attributes }: Begin) -> io::Result<()> {
        let begun = self.begun.remove(&index);
        let mut cut = None;
        self.at(self.file(index)?, |folder, name| {
            let part = part_name(name);
            let (mut file, mut hasher) = match begun {
                Some((file, hasher)) => (file, if hasher.count() == offset { hasher } else { Box::default() }),
                None => (folder.lock(&part, false)?, Box::default()),
            };
            // Says whether the part is to stay, or has been moved into place.
            let mut fill = || {
                make_room(&mut file, hasher.count(), attributes.bytes)?;
                let digest = loop {
                    match wire.next() {
                        Ok(Step::Data(data)) => append(&mut file, &mut hasher, &data)?,
                        Ok(Step::End(digest)) => break digest,
                        Ok(Step::LeftOut(_)) => return Ok(false),
                        Ok(_) => return Err(out_of_turn()),
                        Err(error) => {
                            cut = Some(error);
                            return Ok(true);
                        }
                    }
                };
                if hasher.finalize() != digest[..] {
                    return Err(io::Error::other("what has arrived does not have the source's digest"));
                }
                match folder.find(name)?.filter(|old| old.is_file() && !self.is_hidden) {
                    Some(old) => replace::inherit(&file, folder, name, &old)
                        .and_then(|()| set_attributes(&file, &replace::narrowed(&attributes, &old)))?,
                    None => set_attributes(&file, &attributes)?,
                }
                if !self.is_hidden {
                    file.sync_all()?;
                }
                folder.rename(&part, name).map(|()| true)
            };
            let filled = fill();
            if !matches!(filled, Ok(true)) {
                folder.remove(&part);
            }
            filled.map(drop)
        })?;
        cut.map_or(Ok(()), Err)
    }

    /// What is in a directory comes before it, since writing there changes its time, and its mode may forbid that.
    fn finish(&self) -> io::Result<()> {
        self.entries.iter().rev().try_for_each(|entry| {
            self.at(entry, |folder, name| match entry.kind() {
                EntryKind::File => Ok(()),
                EntryKind::Link => {
                    let part = part_name(name);
                    folder.remove(&part);
                    rustix::fs::symlinkat(&entry.link[..], &folder.0, &part[..])?;
                    rustix::fs::utimensat(&folder.0, &part[..], &times(&entry.attributes), AtFlags::SYMLINK_NOFOLLOW)?;
                    folder.rename(&part, name)
                }
                EntryKind::Directory => {
                    let dir = folder.below(name)?.0;
                    // One that only takes the source's contents stays as it is, and so does another user's.
                    let user = rustix::process::geteuid();
                    let old = dir.metadata()?;
                    if is_name(name) && (user.is_root() || old.uid() == user.as_raw()) {
                        let merged = replace::merged(&entry.attributes, &old);
                        set_attributes(&dir, if self.is_hidden { &entry.attributes } else { &merged })?;
                    }
                    if self.is_hidden { Ok(()) } else { dir.sync_all() }
                }
            })
        })
    }

    fn run(&mut self, wire: &mut impl Wire) -> io::Result<()> {
        let unbegun = |error: io::Error| io::Error::new(error.kind(), format!("{error}; no file was copied"));
        for (index, entry) in (0..).zip(self.entries) {
            self.survey(index, entry).map_err(unbegun)?.map_or(Ok(()), |have| wire.send(Step::Have(have)))?;
        }
        wire.send(Step::Ready(()))?;
        loop {
            match wire.next()? {
                Step::Begin(begin) => self.take_file(wire, begin)?,
                Step::Same(index) if self.in_place.contains(&index) => {
                    let entry = self.file(index)?;
                    self.at(entry, |folder, name| {
                        let file = folder.file(name, OFlags::RDONLY)?;
                        let old = file.metadata()?;
                        let new = replace::narrowed(&entry.attributes, &old);
                        if (old.mode() ^ new.mode) & 0o777 == 0 { Ok(()) } else { set_attributes(&file, &new) }
                    })?;
                }
                Step::LeftOut(_) => {}
                Step::Sent(()) => return self.finish(),
                _ => return Err(out_of_turn()),
            }
        }
    }
}

/// Cuts a part to what is kept of it. To fill a disk even for a moment would harm whatever else writes to it.
fn make_room(file: &mut File, kept: u64, size: u64) -> io::Result<()> {
    file.set_len(kept)?;
    file.seek(SeekFrom::Start(kept))?;
    let disk = rustix::fs::fstatvfs(file)?;
    let (needed, free) = (size.saturating_sub(kept), disk.f_bavail.saturating_mul(disk.f_frsize));
    // The blocks that are kept for root are what lets it mend a full disk.
    let free = if rustix::process::geteuid().is_root() { disk.f_bfree.saturating_mul(disk.f_frsize) } else { free };
    if disk.f_blocks > 0 && needed > free {
        return Err(io::Error::other(format!("it needs {needed} more bytes, and its disk has {free} left")));
    }
    Ok(())
}

fn append(file: &mut File, hasher: &mut blake3::Hasher, data: &[u8]) -> io::Result<()> {
    let stretch = hasher.count() / STRETCH_BYTES;
    file.write_all(data)?;
    if hasher.update(data).count() / STRETCH_BYTES > stretch {
        let _ = rustix::fs::fadvise(file, stretch * STRETCH_BYTES, NonZeroU64::new(STRETCH_BYTES), Advice::DontNeed);
    }
    Ok(())
}

pub fn receive(wire: &mut impl Wire, target: &Target) -> io::Result<()> {
    let entries = read_list(wire, target)?;
    let is_file = entries[0].kind() == EntryKind::File;
    let placed = place(target, is_file).map_err(about(path_of(&target.path)))?;
    wire.send(Step::Placed(placed.clone()))?;
    let ((dir, name), placed) = (split(&placed), path_of(&placed));
    let dir = path_of(if dir.is_empty() { b"." } else { dir });
    let (parent, part) = (Folder::open(dir).map_err(about(dir))?, part_name(name));

    let mut hidden = None;
    if !is_file && parent.find(name).map_err(about(placed))?.is_none() {
        hidden = Some(parent.lock(&part, true).map_err(about(placed))?);
        prune(&dir.join(path_of(&part)), &entries).map_err(about(placed))?;
    }
    let (root, is_hidden) = (if hidden.is_some() { &part } else { name }, hidden.is_some());
    let (begun, in_place) = Default::default();
    let mut received =
        Receiver { entries: &entries, placed, parent: &parent, root, is_hidden, begun, in_place }.run(wire);
    if let Some(hidden) = hidden {
        let publish = || rustix::fs::syncfs(&hidden).map_err(Into::into).and_then(|()| parent.rename(&part, name));
        received = received.and_then(|()| publish().map_err(about(placed)));
        // A try that was cut is resumed. One that failed must not keep a full disk full.
        let is_cut =
            |error: &io::Error| matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::BrokenPipe);
        if received.as_ref().is_err_and(|error| !is_cut(error)) {
            let _ = fs::remove_dir_all(dir.join(path_of(&part)));
        }
    }
    received.and_then(|()| parent.sync())?;
    wire.send(Step::Done(()))
}
