//! An attempt's file of what could not be reported yet. It outlives the worker's process.
//!
//! It is a row of `Report` messages, each after its length as four bytes, least significant first. The first has the
//! attempt's fence as a renewal; each other has one chunk of output, or the end.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use bytes::Bytes;
use outrigger_identity::files;
use outrigger_proto::v1::{End, Fence, Output, Report};
use prost::Message;

/// More than any record. A greater length is damage.
const MAX_RECORD_BYTES: u32 = 1024 * 1024;

/// The file is open only while it is used, so that a worker with many slots needs no more descriptors.
pub struct Spool {
    path: PathBuf,
    /// Where the first record that has not been read begins, and where the last whole one ends.
    read: u64,
    written: u64,
    pub has_end: bool,
}

fn record_at(file: &File, at: u64) -> io::Result<(Report, u64)> {
    let mut length = [0; 4];
    file.read_exact_at(&mut length, at)?;
    let length = Some(u32::from_le_bytes(length)).filter(|length| (1..=MAX_RECORD_BYTES).contains(length));
    let mut bytes = vec![0; length.ok_or(io::ErrorKind::InvalidData)? as usize];
    file.read_exact_at(&mut bytes, at + 4)?;
    let next = at + 4 + bytes.len() as u64;
    Ok((Report::decode(Bytes::from(bytes))?, next))
}

fn of_output(chunk: Output) -> Report {
    Report { output: vec![chunk], ..Report::default() }
}

impl Spool {
    /// `in_memory` is output that is read again only after a restart.
    pub fn create(dir: &Path, fence: Fence, in_memory: impl Iterator<Item = Output>) -> io::Result<Self> {
        files::create_private_dir(dir)?;
        let path = dir.join(format!("{}-{}", fence.run, fence.token));
        File::options().write(true).create(true).truncate(true).mode(0o600).open(&path)?;
        let mut spool = Self { path, read: 0, written: 0, has_end: false };
        let first = Report { renewals: vec![fence], ..Report::default() };
        if let Err(error) = spool.append([first].into_iter().chain(in_memory.map(of_output))) {
            spool.delete();
            return Err(error);
        }
        spool.read = spool.written;
        Ok(spool)
    }

    /// What an earlier process left, each up to its last whole record.
    pub fn recover(dir: &Path) -> Vec<(Fence, Self, Option<End>)> {
        let open = |path: PathBuf| {
            let (file, mut spool) = (File::open(&path).ok()?, Self { path, read: 0, written: 0, has_end: false });
            let (mut fence, mut end) = (None, None);
            while let Ok((mut record, next)) = record_at(&file, spool.written) {
                (fence, end, spool.written) = (fence.or(record.renewals.pop()), record.ends.pop(), next);
            }
            spool.has_end = end.is_some();
            if fence.is_none() {
                spool.delete();
            }
            Some((fence?, spool, end))
        };
        fs::read_dir(dir).into_iter().flatten().filter_map(|entry| open(entry.ok()?.path())).collect()
    }

    /// All of them or none.
    fn append(&mut self, records: impl Iterator<Item = Report>) -> io::Result<File> {
        let mut bytes = Vec::new();
        for record in records {
            bytes.extend((record.encoded_len() as u32).to_le_bytes());
            record.encode(&mut bytes)?;
        }
        let file = File::options().write(true).open(&self.path)?;
        file.write_all_at(&bytes, self.written).inspect_err(|_| _ = file.set_len(self.written))?;
        self.written += bytes.len() as u64;
        Ok(file)
    }

    pub fn add(&mut self, chunks: impl Iterator<Item = Output>) -> io::Result<()> {
        self.append(chunks.map(of_output)).map(drop)
    }

    /// With this the file is made to survive a loss of power.
    pub fn finish(&mut self, end: &End) -> io::Result<()> {
        let file = self.append([Report { ends: vec![end.clone()], ..Report::default() }].into_iter())?;
        self.has_end = true;
        file.sync_data()?;
        self.path.parent().map_or(Ok(()), |dir| File::open(dir)?.sync_all())
    }

    pub fn next_chunk(&mut self) -> Option<Output> {
        while self.read < self.written {
            let found = File::open(&self.path).and_then(|file| record_at(&file, self.read));
            let (mut record, next) = found.unwrap_or_else(|error| {
                tracing::error!(file = %self.path.display(), %error, "output is lost, since its spool cannot be read");
                (Report::default(), self.written)
            });
            self.read = next;
            if let Some(chunk) = record.output.pop() {
                return Some(chunk);
            }
        }
        None
    }

    pub fn delete(&self) {
        let _ = fs::remove_file(&self.path);
    }
}
