//! The output of a fired run, a daemon or a terminal, in a file until control has it.
//!
//! The file is a row of `DaemonChunk` messages, each after its length and its CRC-32, as four bytes each with the least
//! significant first. For a run, a chunk's `start` is its attempt.

use std::{
    collections::VecDeque,
    fs::{self, File},
    io::{self, BufReader, Read, Seek, SeekFrom},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::PathBuf,
};

use bytes::Buf;
use outrigger_identity::files;
use outrigger_proto::v1::{DaemonChunk, LogChunk, Output};
use prost::Message;

/// More than any record.
const MAX_RECORD_BYTES: u32 = 128 * 1024;
/// Chunks are joined up to this for control.
const JOINED_BYTES: usize = 32 * 1024;

/// A `start`, and an offset in it.
pub type Position = (i64, u64);

pub fn end_of(chunk: &DaemonChunk) -> Position {
    (chunk.start, chunk.offset.saturating_add(chunk.data.len() as u64))
}

/// For a run.
pub fn of_attempt(DaemonChunk { start, offset, stream, data, written_ms }: DaemonChunk) -> LogChunk {
    LogChunk { attempt: start as u32, offset, stream, data, written_ms }
}

pub struct Log {
    path: PathBuf,
    /// Where the file's last sound record ends.
    pub bytes: u64,
    /// What a full disk did not take.
    unwritten: VecDeque<DaemonChunk>,
    pub end: Position,
    /// Control has all before this.
    pub sent: Position,
    /// No record before this place in the file has anything unsent.
    cursor: u64,
}

fn record(chunk: &DaemonChunk) -> Vec<u8> {
    let body = chunk.encode_to_vec();
    [&(body.len() as u32).to_le_bytes()[..], &crc32fast::hash(&body).to_le_bytes(), &body].concat()
}

impl Log {
    /// What follows damage, such as a write that a power cut tore, is dropped.
    pub fn open(path: PathBuf) -> Self {
        let mut log = Self { path, bytes: u64::MAX, unwritten: VecDeque::new(), end: (0, 0), sent: (0, 0), cursor: 0 };
        (log.end, log.bytes) = log.records(0).last().map_or(((0, 0), 0), |(chunk, after)| (end_of(&chunk), after));
        let _ = File::options().write(true).open(&log.path).and_then(|file| file.set_len(log.bytes));
        log
    }

    /// Each with where it ends in the file.
    fn records(&self, mut at: u64) -> impl Iterator<Item = (DaemonChunk, u64)> + use<> {
        let file = (at < self.bytes).then(|| File::open(&self.path).ok()).flatten();
        let mut file = file.filter(|mut file| file.seek(SeekFrom::Start(at)).is_ok()).map(BufReader::new);
        std::iter::from_fn(move || {
            let (file, mut head) = (file.as_mut()?, [0; 8]);
            file.read_exact(&mut head).ok()?;
            let (length, sum) = ((&head[..4]).get_u32_le(), (&head[4..]).get_u32_le());
            let mut body = vec![0; Some(length).filter(|length| (1..=MAX_RECORD_BYTES).contains(length))? as usize];
            file.read_exact(&mut body).ok().filter(|()| crc32fast::hash(&body) == sum)?;
            at += 8 + u64::from(length);
            Some((DaemonChunk::decode(&*body).ok()?, at))
        })
    }

    /// Passes over what it has already.
    pub fn append(&mut self, start: i64, output: Vec<Output>) {
        for Output { mut offset, stream, mut data, written_ms, .. } in output {
            let known = if start == self.end.0 { self.end.1.saturating_sub(offset).min(data.len() as u64) } else { 0 };
            data.advance(known as usize);
            offset += known;
            let chunk = DaemonChunk { start, offset, stream, data, written_ms };
            if !chunk.data.is_empty() && end_of(&chunk) > self.end {
                self.end = end_of(&chunk);
                self.unwritten.push_back(chunk);
            }
        }
        let _ = self.flush();
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.unwritten.is_empty() {
            return Ok(());
        }
        let file = File::options().write(true).create(true).truncate(false).mode(0o600).open(&self.path)?;
        while let Some(record) = self.unwritten.front().map(record) {
            file.write_all_at(&record, self.bytes).inspect_err(|_| _ = file.set_len(self.bytes))?;
            self.bytes += record.len() as u64;
            self.unwritten.pop_front();
        }
        Ok(())
    }

    /// Says whether all that control lacks would now survive a loss of power.
    pub fn sync(&mut self) -> bool {
        self.flush().is_ok() && (self.bytes == 0 || File::open(&self.path).and_then(|file| file.sync_data()).is_ok())
    }

    /// The offset in `start` before which a supervisor need keep nothing.
    pub fn safe_through(&self, start: i64) -> u64 {
        let (of, offset) = self.unwritten.front().map_or(self.end, |chunk| (chunk.start, chunk.offset));
        if of == start { offset } else { 0 }
    }

    pub fn has_unsent(&self) -> bool {
        self.sent < self.end
    }

    /// About `most` bytes of what control lacks, and the position that it has once it has those.
    pub fn unsent(&mut self, most: usize) -> (Vec<DaemonChunk>, Position) {
        let (mut chunks, mut bytes) = (Vec::<DaemonChunk>::new(), 0);
        let written = self.records(self.cursor).map(|(chunk, after)| (chunk, Some(after)));
        for (chunk, after) in written.chain(self.unwritten.iter().map(|chunk| (chunk.clone(), None))) {
            if end_of(&chunk) <= self.sent {
                self.cursor = after.unwrap_or(self.cursor);
                continue;
            }
            if bytes >= most {
                let through = chunks.last().map_or(self.sent, end_of);
                return (chunks, through);
            }
            bytes += chunk.data.len() + 32;
            let continues = |last: &&mut DaemonChunk| {
                end_of(last) == (chunk.start, chunk.offset)
                    && last.stream == chunk.stream
                    && outrigger_proto::time::is_same_chunk(last.written_ms, chunk.written_ms)
                    && last.data.len() < JOINED_BYTES
            };
            match chunks.last_mut().filter(continues) {
                Some(last) => last.data = [&last.data[..], &chunk.data].concat().into(),
                None => chunks.push(chunk),
            }
        }
        (chunks, self.end)
    }

    pub fn note_sent(&mut self, through: Position) {
        self.sent = self.sent.max(through);
        while self.unwritten.pop_front_if(|chunk| end_of(chunk) <= through).is_some() {}
    }

    /// What it takes, on the disk and in memory.
    pub fn size(&self) -> u64 {
        self.bytes + self.unwritten.iter().map(|chunk| chunk.data.len() as u64 + 64).sum::<u64>()
    }

    /// Empties the file if control has all of it.
    pub fn forget_sent(&mut self) {
        let truncate = || File::options().write(true).truncate(true).open(&self.path);
        if self.bytes > 0 && !self.has_unsent() && truncate().is_ok() {
            (self.bytes, self.cursor) = (0, 0);
        }
    }

    /// Drops the oldest once it holds twice `kept` bytes.
    pub fn trim(&mut self, kept: u64) {
        let mut waiting = self.size() - self.bytes;
        while let Some(dropped) = self.unwritten.pop_front_if(|_| waiting > kept) {
            waiting -= dropped.data.len() as u64 + 64;
        }
        if self.bytes >= 2 * kept {
            let last = self.records(0).filter(|(_, after)| *after > self.bytes - kept);
            let last: Vec<u8> = last.flat_map(|(chunk, _)| record(&chunk)).collect();
            let is_kept = files::write_private(&self.path, &last).inspect_err(|_| self.delete()).is_ok();
            (self.bytes, self.cursor) = (if is_kept { last.len() as u64 } else { 0 }, 0);
        }
    }

    pub fn delete(&self) {
        let _ = fs::remove_file(&self.path);
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn output(whole: &[u8], from: usize) -> Vec<Output> {
        vec![Output { offset: from as u64, stream: 1, data: whole[from..].to_vec().into(), ..Output::default() }]
    }

    #[test]
    fn a_trimmed_log_keeps_its_last_and_a_torn_one_its_first() {
        let dir = tempfile::tempdir().unwrap();
        let mut log = Log::open(dir.path().join("log"));
        for start in 1..=100 {
            log.append(start, output(&[b'x'; 100], 0));
            log.trim(1000);
        }
        assert!(log.bytes < 2000 && log.unsent(usize::MAX).0.len() >= 9 && log.end == (100, 100));
        File::options().write(true).open(&log.path).unwrap().set_len(log.bytes - 1).unwrap();
        assert_eq!(Log::open(log.path).end, (99, 100));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn control_gets_every_byte_through_restarts_and_with_no_disk(
            steps in prop::collection::vec((0..3_u8, 1..300_usize), 0..40),
            has_disk: bool,
        ) {
            let dir = tempfile::tempdir().unwrap();
            let path = dir.path().join(if has_disk { "log" } else { "missing/log" });
            let (mut log, mut written, mut safe, mut stored) = (Log::open(path.clone()), Vec::new(), 0, Vec::<u8>::new());
            for (step, size) in steps.into_iter().chain([(2, usize::MAX)]) {
                match step {
                    0 => written.extend(vec![written.len() as u8; size]),
                    1 => log = Log::open(path.clone()),
                    _ => {
                        let (chunks, through) = log.unsent(size);
                        for chunk in chunks {
                            prop_assert!(chunk.offset as usize <= stored.len());
                            stored.extend(chunk.data.iter().skip(stored.len() - chunk.offset as usize));
                        }
                        log.note_sent(through);
                    }
                }
                log.append(1, output(&written, safe));
                safe = safe.max(log.safe_through(1) as usize);
            }
            prop_assert_eq!(stored, written);
        }
    }
}
