//! The receiving half of one request: putting its frames in order.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::atomic::AtomicUsize,
    time::Instant,
};

use outrigger_proto::v1::frame::Kind;

use crate::{Broken, MAX_DATA, Seen, Violation, window::Window};

const COPIED_BYTES: usize = 4096;

#[derive(Default)]
pub struct Inbound {
    /// In order, and not yet read. A cancel is never among them.
    ready: VecDeque<Kind>,
    /// Those that overtook an earlier one on another tunnel.
    early: BTreeMap<u64, Kind>,
    next: u64,
    seen_end: bool,
    seen_cancel: bool,
    /// The end has arrived, with all before it.
    pub ended: bool,
    pub cancelled: Option<Broken>,
    pub window: Window,
}

pub fn is_end(kind: &Kind) -> bool {
    match kind {
        Kind::RequestHead(head) => head.end,
        Kind::ResponseHead(head) => head.end,
        other => matches!(other, Kind::End(_)),
    }
}

impl Inbound {
    /// Only data may come more than once, and credit bounds that. So nothing here grows without limit.
    pub fn push(&mut self, sequence: u64, mut kind: Kind) -> Result<(), Violation> {
        let is_head = matches!(kind, Kind::RequestHead(_) | Kind::ResponseHead(_));
        let is_cancel = matches!(kind, Kind::Cancel(_) | Kind::Refusal(_));
        if sequence > 0 && matches!(kind, Kind::Refusal(_)) {
            return Err(Violation("a refusal after a head"));
        }
        if sequence < self.next || self.early.contains_key(&sequence) {
            return Err(Violation("a frame twice"));
        }
        if !is_cancel && is_head != (sequence == 0) {
            return Err(Violation("a head that was not first, or a body without one"));
        }
        if (is_end(&kind) && std::mem::replace(&mut self.seen_end, true))
            || (is_cancel && std::mem::replace(&mut self.seen_cancel, true))
        {
            return Err(Violation("two ends"));
        }
        if let Kind::Data(data) = &mut kind {
            if !(1..=MAX_DATA).contains(&data.len()) {
                return Err(Violation("data of no bytes, or of more than 64 KiB"));
            }
            self.window.arrive(data.len(), Instant::now())?;
            // It is a slice of the buffer that its frame came in, which credit does not count.
            if data.len() < COPIED_BYTES {
                *data = bytes::Bytes::copy_from_slice(data);
            }
        }

        let mut due = if sequence == self.next { Some(kind) } else { self.early.insert(sequence, kind) };
        while let Some(kind) = due {
            match kind {
                Kind::Cancel(reason) => self.cancelled = Some(Broken::new(&reason)),
                Kind::Refusal(refusal) => {
                    self.cancelled =
                        Some(Broken::new(&refusal.reason).seen(if refusal.busy { Seen::NotYet } else { Seen::Never }));
                }
                _ if self.ended || self.cancelled.is_some() => return Err(Violation("data after the end")),
                kind => {
                    self.ended = is_end(&kind);
                    self.ready.push_back(kind);
                }
            }
            self.next += 1;
            due = self.early.remove(&self.next);
        }
        Ok(())
    }

    /// The next frame, and any credit to send now that it is read.
    pub fn pop(&mut self, budget: &AtomicUsize) -> Option<(Kind, Option<u32>)> {
        let kind = self.ready.pop_front()?;
        let credit = match &kind {
            Kind::Data(data) if !self.ended => self.window.consume(data.len(), budget, Instant::now()),
            _ => None,
        };
        Some((kind, credit))
    }
}
