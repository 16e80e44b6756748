//! The receiving half of one request: putting its frames in order, and deciding on its credit.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::atomic::{AtomicUsize, Ordering},
};

use outrigger_proto::v1::frame::Kind;

use crate::{Broken, INITIAL_WINDOW, MAX_DATA, Seen, Violation};

const MAX_WINDOW: usize = 4 * 1024 * 1024;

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
    window: usize,
    /// What the other side may still send.
    allowance: usize,
    /// Read, but not yet given back as credit.
    consumed: usize,
}

impl Default for Inbound {
    fn default() -> Self {
        Self {
            ready: VecDeque::new(),
            early: BTreeMap::new(),
            next: 0,
            seen_end: false,
            seen_cancel: false,
            ended: false,
            cancelled: None,
            window: INITIAL_WINDOW,
            allowance: INITIAL_WINDOW,
            consumed: 0,
        }
    }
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
    pub fn push(&mut self, sequence: u64, kind: Kind) -> Result<(), Violation> {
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
        if let Kind::Data(data) = &kind {
            if !(1..=MAX_DATA).contains(&data.len()) {
                return Err(Violation("data of no bytes, or of more than 64 KiB"));
            }
            self.allowance = self.allowance.checked_sub(data.len()).ok_or(Violation("more than its credit"))?;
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
    ///
    /// A window doubles while its reader keeps up, out of a `budget` that all requests of the session share.
    pub fn pop(&mut self, budget: &AtomicUsize) -> Option<(Kind, Option<u32>)> {
        let kind = self.ready.pop_front()?;
        if let Kind::Data(data) = &kind {
            self.consumed += data.len();
        }
        if self.ended || self.consumed < self.window / 2 {
            return Some((kind, None));
        }
        let mut credit = std::mem::take(&mut self.consumed);
        let keeps_up = self.window - self.allowance - credit <= self.window / 2;
        if keeps_up
            && self.window < MAX_WINDOW
            && budget.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(self.window)).is_ok()
        {
            credit += self.window;
            self.window *= 2;
        }
        self.allowance += credit;
        Some((kind, Some(credit as u32)))
    }

    /// What it has taken from the budget.
    pub fn growth(&self) -> usize {
        self.window - INITIAL_WINDOW
    }
}
