//! An attempt's file of what could not be reported yet. It outlives the worker's process.
//!
//! Its name is `RUN-TOKEN-ATTEMPT`. It is a row of `Report` messages, each after its length as four bytes, least significant
//! first. The first has the attempt's fence as a renewal; each other has one chunk of output, or the end. Each closes with
//! field 15, a `fixed32` CRC-32 of its bytes before that. A file of 0.1.0 is named `RUN-TOKEN`, and has no checksums.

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
const CHECKSUM_TAG: u8 = 15 << 3 | 5;
const CHECKSUM_BYTES: usize = 5;

/// The file is open only while it is used, so that a worker with many slots needs no more descriptors.
pub struct Spool {
    path: PathBuf,
    has_checksums: bool,
    /// Where the first record that has not been read begins, and where the last whole one ends.
    read: u64,
    written: u64,
    /// Where the output ends that an earlier process left in it.
    pub recovered_through: u64,
    pub has_end: bool,
    /// Some of what was written to it could not be read back.
    pub is_damaged: bool,
}

fn checksum(bytes: &[u8]) -> [u8; CHECKSUM_BYTES] {
    let [a, b, c, d] = crc32fast::hash(bytes).to_le_bytes();
    [CHECKSUM_TAG, a, b, c, d]
}

fn of_output(chunk: Output) -> Report {
    Report { output: vec![chunk], ..Report::default() }
}

fn fence_in_name(path: &Path) -> Option<Fence> {
    let (run, rest) = path.file_name()?.to_str()?.split_once('-')?;
    let (token, attempt) = rest.rsplit_once('-')?;
    Some(Fence { run: run.parse().ok()?, token: token.parse().ok()?, attempt: attempt.parse().ok()? })
}

impl Spool {
    fn at(path: PathBuf) -> Self {
        let has_checksums = fence_in_name(&path).is_some();
        Self { path, has_checksums, read: 0, written: 0, recovered_through: 0, has_end: false, is_damaged: false }
    }

    /// `in_memory` is output that is read again only after a restart.
    pub fn create(dir: &Path, fence: Fence, in_memory: impl Iterator<Item = Output>) -> io::Result<Self> {
        files::create_private_dir(dir)?;
        let mut spool = Self::at(dir.join(format!("{}-{}-{}", fence.run, fence.token, fence.attempt)));
        File::options().write(true).create(true).truncate(true).mode(0o600).open(&spool.path)?;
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
            let (file, mut fence, mut end) = (File::open(&path).ok()?, fence_in_name(&path), None);
            let (mut spool, length) = (Self::at(path), file.metadata().ok()?.len());
            while let Some((mut record, next)) = spool.next_record(&file, spool.written, length) {
                if let Some(chunk) = record.output.last() {
                    spool.recovered_through = chunk.offset.saturating_add(chunk.data.len() as u64);
                }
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

    fn record_at(&self, file: &File, at: u64) -> Option<(Report, u64)> {
        let mut length = [0; 4];
        file.read_exact_at(&mut length, at).ok()?;
        let length = Some(u32::from_le_bytes(length)).filter(|length| (1..=MAX_RECORD_BYTES).contains(length))?;
        let mut bytes = vec![0; length as usize];
        file.read_exact_at(&mut bytes, at + 4).ok()?;
        let is_sound = bytes.split_last_chunk().is_some_and(|(record, sum)| checksum(record) == *sum);
        let record = Report::decode(Bytes::from(bytes)).ok().filter(|_| is_sound || !self.has_checksums)?;
        Some((record, at + 4 + u64::from(length)))
    }

    /// The first sound record from `at` on, and where it ends. Only a checksum can find one after damage.
    fn next_record(&mut self, file: &File, at: u64, end: u64) -> Option<(Report, u64)> {
        if at >= end {
            return None;
        }
        self.record_at(file, at).or_else(|| {
            self.note_damage();
            (at + 1..end).take_while(|_| self.has_checksums).find_map(|at| self.record_at(file, at))
        })
    }

    fn note_damage(&mut self) {
        if !std::mem::replace(&mut self.is_damaged, true) {
            tracing::error!(file = %self.path.display(), "a spool is damaged, and part of its attempt's output is lost");
        }
    }

    /// All of them or none.
    fn append(&mut self, records: impl Iterator<Item = Report>) -> io::Result<File> {
        let mut bytes = Vec::new();
        for record in records {
            bytes.extend(((record.encoded_len() + CHECKSUM_BYTES) as u32).to_le_bytes());
            let start = bytes.len();
            record.encode(&mut bytes)?;
            bytes.extend(checksum(&bytes[start..]));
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

    pub fn unread_bytes(&self) -> u64 {
        self.written - self.read
    }

    pub fn next_chunk(&mut self) -> Option<Output> {
        while self.read < self.written {
            let file = File::open(&self.path).inspect_err(|_| self.note_damage()).ok();
            let found = file.and_then(|file| self.next_record(&file, self.read, self.written));
            let (mut record, next) = found.unwrap_or((Report::default(), self.written));
            self.read = next.min(self.written);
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
