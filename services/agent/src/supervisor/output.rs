//! A job's output, from its pipes until an agent says that it is safe. It is masked and cut here, so its offsets are the
//! same for every agent.

use std::collections::VecDeque;

use bytes::Bytes;
use outrigger_model::{
    artifacts::{MAX_OUTPUT_BYTES, parse_outputs},
    kinds::to_json,
};
use outrigger_proto::{
    time::now_ms,
    v1::{End, Output, Stream, end::Stdout},
};
use outrigger_worker::{Gathering, Secrets, add_reason, cut_mark, cut_reason};
use serde_json::Value;

/// Past this the pipes are not read, and the job waits.
const HELD_BYTES: usize = 4 * 1024 * 1024;
/// What a chunk costs beside its data.
const CHUNK_BYTES: usize = 64;
const PART_BYTES: usize = 64 * 1024;
const SHORTEST_IN_A_NAME: usize = 8;
const MESSAGE_BYTES: usize = 256 * 1024;

#[derive(Default)]
pub struct Held {
    secrets: Secrets,
    limit: u64,
    chunks: VecDeque<Gathering>,
    bytes: usize,
    /// How many of the chunks the present agent has had.
    sent: usize,
    written: u64,
    is_cut: bool,
    is_stdout_cut: bool,
}

impl Held {
    pub fn new(secrets: Secrets, limit: u64) -> Self {
        Self { secrets, limit: if limit == 0 { u64::MAX } else { limit }, ..Self::default() }
    }

    pub fn has_room(&self) -> bool {
        self.bytes < HELD_BYTES
    }

    pub fn write(&mut self, stream: Stream, data: &[u8], is_last: bool) {
        let data = self.secrets.mask(stream, Bytes::copy_from_slice(data), is_last);
        let kept = self.limit.saturating_sub(self.written).min(data.len() as u64) as usize;
        data[..kept].chunks(PART_BYTES).for_each(|part| self.push(stream, part));
        self.is_stdout_cut |= kept < data.len() && stream == Stream::Stdout;
        if kept < data.len() && !std::mem::replace(&mut self.is_cut, true) {
            self.push(Stream::Stderr, cut_mark(self.limit).as_bytes());
        }
    }

    fn push(&mut self, stream: Stream, data: &[u8]) {
        let (is_unsent, written_ms) = (self.sent < self.chunks.len(), now_ms());
        match self.chunks.back_mut() {
            Some(last)
                if is_unsent
                    && last.is_continued_by(stream, written_ms)
                    && last.data.len() + data.len() <= PART_BYTES =>
            {
                last.data.extend_from_slice(data)
            }
            _ => {
                self.chunks.push_back(Gathering { offset: self.written, stream, written_ms, data: data.into() });
                self.bytes += CHUNK_BYTES;
            }
        }
        self.bytes += data.len();
        self.written += data.len() as u64;
    }

    /// Once the pipes are empty. The end says what became of the output.
    pub fn finish(&mut self, end: &mut End, remark: Option<String>) {
        self.write(Stream::Stdout, &[], true);
        self.write(Stream::Stderr, &[], true);
        if let Some(remark) = remark {
            self.write(Stream::Stderr, format!("[outrigger: {remark}]\n").as_bytes(), true);
            add_reason(end, &remark);
        }
        end.reason = self.secrets.mask_text(std::mem::take(&mut end.reason));
        if self.is_cut {
            add_reason(end, &cut_reason(self.limit));
        }
        end.set_stdout(match self.secrets.has_masked_stdout() {
            _ if self.is_stdout_cut => Stdout::Cut,
            true => Stdout::Masked,
            false => Stdout::Whole,
        });
    }

    /// Adds what a step wrote to its file of outputs. Whoever may read logs sees them, and with `***` in it a value would be wrong.
    pub fn add_outputs(&mut self, text: &str) -> Result<(), String> {
        let values = parse_outputs(text)?;
        // Within JSON, as in a list for forEach, a value may be spelled another way.
        let has_secret = |text: &String| {
            let mut json: Value = serde_json::from_str(text).unwrap_or_default();
            let plain = json.clone();
            self.secrets.mask_json(&mut json);
            json != plain || self.secrets.mask_text(text.clone()) != *text
        };
        if let Some((name, _)) = values.iter().find(|(name, value)| has_secret(name) || has_secret(value)) {
            let name = self.secrets.mask_text(name.clone());
            return Err(format!("{name} holds a secret's value; let the step that needs it name the secret"));
        }
        let json = to_json(&values);
        if json.len() > MAX_OUTPUT_BYTES {
            return Err("as JSON it is larger than the limit of 1 MiB; use an artifact".into());
        }
        json.as_bytes()
            .chunks(PART_BYTES)
            .filter(|_| !values.is_empty())
            .for_each(|part| self.push(Stream::Outputs, part));
        Ok(())
    }

    pub fn has_secrets(&self) -> bool {
        !self.secrets.values.is_empty()
    }

    /// Whether a name has a secret's value in it. One that is as short as a word may be there by chance.
    pub fn names_secret(&self, name: &[u8]) -> bool {
        let values = self.secrets.values.values().map(|value| value.trim_ascii());
        values
            .filter(|value| value.len() >= SHORTEST_IN_A_NAME)
            .any(|value| memchr::memmem::find(name, value).is_some())
    }

    /// As much as suits one message.
    pub fn unsent(&mut self) -> Vec<Output> {
        let (mut output, mut bytes) = (Vec::new(), 0);
        while let Some(chunk) = self.chunks.get(self.sent).filter(|_| bytes < MESSAGE_BYTES) {
            output.push(chunk.to_output());
            bytes += chunk.data.len() + CHUNK_BYTES;
            self.sent += 1;
        }
        output
    }

    pub fn is_all_sent(&self) -> bool {
        self.sent == self.chunks.len()
    }

    /// For another agent.
    pub fn rewind(&mut self) {
        self.sent = 0;
    }

    pub fn forget_before(&mut self, safe: u64) {
        while let Some(Gathering { data, .. }) =
            self.chunks.pop_front_if(|chunk| chunk.offset + chunk.data.len() as u64 <= safe)
        {
            self.bytes -= data.len() + CHUNK_BYTES;
            self.sent = self.sent.saturating_sub(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::supervisor::SAFE_STEP_BYTES;

    #[test]
    fn the_smallest_writes_cannot_fill_it_before_the_agent_says_that_any_is_safe() {
        let mut held = Held::new(Secrets::default(), 0);
        for _ in 0..SAFE_STEP_BYTES {
            held.write(Stream::Stdout, b"x", false);
            held.unsent();
        }
        assert!(held.has_room());
    }

    #[test]
    fn another_agent_gets_what_is_not_safe_masked_and_at_the_same_offsets() {
        let mut held = Held::new(Secrets::new([("A".into(), "hunter2".into())].into()).unwrap(), 0);
        for data in ["safe ", "hun", "ter2 more"] {
            held.write(Stream::Stdout, data.as_bytes(), false);
            held.unsent();
        }
        held.forget_before(6);
        held.rewind();
        let again: Vec<_> = held.unsent().into_iter().map(|chunk| (chunk.offset, chunk.data)).collect();
        assert_eq!(again, [(5, "*** more".into())]);
    }
}
