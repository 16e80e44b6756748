//! An attempt's output, from when it is written until it is stored. In order: in reports, in the spool, and fresh.

use std::{collections::VecDeque, io, path::Path};

use bytes::{Bytes, BytesMut};
use outrigger_proto::{
    time::{is_same_chunk, now_ms},
    v1::{End, Fence, Output, Stream, end::Stdout},
};

use crate::spool::Spool;

/// Small writes are joined up to this.
const JOINED_BYTES: usize = 32 * 1024;

#[derive(Default)]
pub struct Backlog {
    /// Output that has been in a report, or is next.
    unacked: VecDeque<Output>,
    /// How much of that the present session has sent.
    sent: usize,
    spool: Option<Spool>,
    fresh: VecDeque<Gathering>,
    fresh_bytes: usize,
    /// The offset of the next byte.
    written: u64,
    /// The limit, once the output has passed it; and whether stdout lost any by that.
    cut_at: Option<u64>,
    is_stdout_cut: bool,
    /// Of a spool that has been deleted.
    was_damaged: bool,
    /// Bytes that have been dropped or have left `fresh`, and so make room for more.
    freed: usize,
}

/// A chunk of output that more may still join.
pub struct Gathering {
    pub offset: u64,
    pub stream: Stream,
    pub written_ms: i64,
    pub data: BytesMut,
}

impl Gathering {
    pub fn is_continued_by(&self, stream: Stream, written_ms: i64) -> bool {
        self.stream == stream && is_same_chunk(self.written_ms, written_ms)
    }

    fn with(&self, data: Bytes) -> Output {
        Output { fence: None, offset: self.offset, stream: self.stream.into(), written_ms: self.written_ms, data }
    }

    pub fn to_output(&self) -> Output {
        self.with(Bytes::copy_from_slice(&self.data))
    }
}

pub fn add_reason(end: &mut End, more: &str) {
    end.reason.extend([if end.reason.is_empty() { "" } else { "; " }, more]);
}

/// What the output says where it is cut.
pub fn cut_mark(limit: u64) -> String {
    format!("\n[outrigger: the output is cut here, at its limit of {limit} bytes; the job goes on]\n")
}

pub fn cut_reason(limit: u64) -> String {
    format!("its output was cut at the limit of {limit} bytes")
}

impl Backlog {
    pub fn recovered(spool: Spool) -> Self {
        Self { written: spool.recovered_through, spool: Some(spool), ..Self::default() }
    }

    /// Keeps stdout and stderr up to `limit` bytes, if that is not 0, and marks where it cut them.
    pub fn write(&mut self, stream: Stream, data: &[u8], limit: u64) {
        let room = if limit == 0 || matches!(stream, Stream::Result | Stream::Sealed) {
            u64::MAX
        } else {
            limit.saturating_sub(self.written)
        };
        let kept = &data[..room.min(data.len() as u64) as usize];
        self.push(stream, now_ms(), kept);
        self.freed += data.len() - kept.len();
        self.is_stdout_cut |= kept.len() < data.len() && stream == Stream::Stdout;
        if kept.len() < data.len() && self.cut_at.replace(limit).is_none() {
            self.push(Stream::Stderr, now_ms(), cut_mark(limit).as_bytes());
        }
    }

    /// For output that has its offset already. After a restart, some may be here, and what came before it may be stored.
    pub fn place(&mut self, chunk: &Output) {
        let (offset, data) = (chunk.offset, &chunk.data);
        let known = self.written.saturating_sub(offset).min(data.len() as u64) as usize;
        self.written = self.written.max(offset);
        self.freed += known;
        self.push(chunk.stream(), chunk.written_ms, &data[known..]);
    }

    /// All output before this offset is stored, or is in the spool.
    pub fn safe_through(&self) -> u64 {
        let unacked = self.unacked.front().filter(|_| self.spool.is_none()).map(|chunk| chunk.offset);
        unacked.or(self.fresh.front().map(|chunk| chunk.offset)).unwrap_or(self.written)
    }

    pub fn has_spooled_end(&self) -> bool {
        self.spool.as_ref().is_some_and(|spool| spool.has_end)
    }

    fn push(&mut self, stream: Stream, written_ms: i64, data: &[u8]) {
        match self.fresh.back_mut() {
            _ if data.is_empty() => {}
            Some(last) if last.is_continued_by(stream, written_ms) && last.data.len() < JOINED_BYTES => {
                last.data.extend_from_slice(data)
            }
            _ => self.fresh.push_back(Gathering { offset: self.written, stream, written_ms, data: data.into() }),
        }
        self.written += data.len() as u64;
        self.fresh_bytes += data.len();
    }

    pub fn fresh_bytes(&self) -> usize {
        self.fresh_bytes
    }

    /// About how much is yet to be put into a report.
    pub fn unsent_bytes(&self) -> u64 {
        self.fresh_bytes as u64 + self.spool.as_ref().map_or(0, Spool::unread_bytes)
    }

    /// Has an end say that the output passed its limit, if it did.
    pub fn note_cut(&self, end: &mut End) {
        if let Some(limit) = self.cut_at {
            add_reason(end, &cut_reason(limit));
        }
        if self.is_stdout_cut {
            end.set_stdout(Stdout::Cut);
        }
    }

    /// The same for damage, which is known only once all has been read.
    pub fn note_damage(&self, end: &mut End) {
        if self.was_damaged || self.spool.as_ref().is_some_and(|spool| spool.is_damaged) {
            add_reason(end, "part of its output is lost, since its spool on the machine was damaged");
            end.set_stdout(Stdout::Cut);
        }
    }

    pub fn take_freed(&mut self) -> usize {
        std::mem::take(&mut self.freed)
    }

    /// Puts all that is not stored on the disk, and the end if there is one. If that fails, it stays in memory.
    pub fn spill(&mut self, dir: &Path, fence: Fence, end: Option<&End>) -> io::Result<()> {
        match &mut self.spool {
            Some(_) => {}
            None if self.unacked.is_empty() && self.fresh.is_empty() && end.is_none() => return Ok(()),
            none => *none = Some(Spool::create(dir, fence, self.unacked.iter().cloned())?),
        }
        self.spool_fresh()?;
        self.spool.as_mut().filter(|spool| !spool.has_end).zip(end).map_or(Ok(()), |(spool, end)| spool.finish(end))
    }

    fn spool_fresh(&mut self) -> io::Result<()> {
        if let Some(spool) = self.spool.as_mut().filter(|_| !self.fresh.is_empty()) {
            spool.add(self.fresh.iter().map(Gathering::to_output))?;
            self.fresh.clear();
            self.freed += std::mem::take(&mut self.fresh_bytes);
        }
        Ok(())
    }

    /// Whether this session has more to send.
    pub fn has_more(&mut self) -> bool {
        if self.sent == self.unacked.len() {
            // What is in flight may be nowhere but in the spool, so that stays in use until the link has caught up.
            if !self.unacked.is_empty() && self.spool.as_ref().is_some_and(|spool| spool.unread_bytes() == 0) {
                let _ = self.spool_fresh();
            }
            let next = self.spool.as_mut().and_then(Spool::next_chunk).or_else(|| self.next_fresh());
            self.unacked.extend(next);
        }
        self.sent < self.unacked.len()
    }

    fn next_fresh(&mut self) -> Option<Output> {
        let mut next = self.fresh.pop_front()?;
        let data = std::mem::take(&mut next.data);
        // The link has caught up. A spool that went on from here would lack this chunk.
        self.delete_spool();
        (self.fresh_bytes, self.freed) = (self.fresh_bytes - data.len(), self.freed + data.len());
        Some(next.with(data.freeze()))
    }

    /// The next chunk for this session, of `room` bytes at most. There must be more.
    pub fn next_chunk(&mut self, room: usize) -> Output {
        let next = &mut self.unacked[self.sent];
        if next.data.len() > room {
            let rest = Output { offset: next.offset + room as u64, data: next.data.split_off(room), ..*next };
            self.unacked.insert(self.sent + 1, rest);
        }
        self.sent += 1;
        self.unacked[self.sent - 1].clone()
    }

    /// The oldest chunk that was sent is stored.
    pub fn acknowledge(&mut self) {
        self.sent -= usize::from(self.unacked.pop_front().is_some());
    }

    /// For a new session.
    pub fn rewind(&mut self) {
        self.sent = 0;
    }

    pub fn delete_spool(&mut self) {
        self.was_damaged |= self.spool.take().inspect(Spool::delete).is_some_and(|spool| spool.is_damaged);
    }
}
