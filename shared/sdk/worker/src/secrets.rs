//! An attempt's secrets: opening them, and keeping their values out of what it reports.

use std::collections::{BTreeMap, BTreeSet};

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use bytes::Bytes;
use outrigger_identity::sealing::{self, SealingKey};
use outrigger_proto::v1::{self, Assignment, Stream};
use parking_lot::Mutex;
use prost::Message;
use serde_json::Value;

const MASK: &[u8] = b"***";
const SHORTEST_LINE: usize = 6;

/// They are only ever in memory.
#[derive(Default)]
pub struct Secrets {
    /// By the name of the variable.
    pub values: BTreeMap<String, Bytes>,
    patterns: BTreeSet<Bytes>,
    finder: Option<AhoCorasick>,
    /// Of stdout and of stderr.
    tails: Mutex<[Tail; 2]>,
}

/// The end of a stream, held back because a value may begin in it.
#[derive(Default)]
struct Tail {
    bytes: Vec<u8>,
    /// How many of those a mask that was written already stands for.
    masked: usize,
    /// Whether the stream has had a mask.
    was_changed: bool,
}

impl Secrets {
    pub fn open(key: &SealingKey, assignment: &Assignment) -> Result<Self, String> {
        if assignment.sealed_secrets.is_empty() {
            return Ok(Self::default());
        }
        let opened =
            key.open(&assignment.sealed_secrets, &sealing::context(assignment)).map_err(|error| error.to_string());
        let secrets =
            opened.and_then(|bytes| v1::Secrets::decode(Bytes::from(bytes)).map_err(|error| error.to_string()));
        secrets
            .and_then(|secrets| Self::new(secrets.values))
            .map_err(|why| format!("its secrets cannot be opened: {why}"))
    }

    pub fn new(values: BTreeMap<String, Bytes>) -> Result<Self, String> {
        // A shell drops the white space at a value's ends, so it is looked for without that.
        let trimmed = values.values().map(|value| {
            Some(value.slice_ref(value.trim_ascii())).filter(|trimmed| !trimmed.is_empty()).unwrap_or(value.clone())
        });
        // It also joins a value's lines, so each is looked for on its own, unless it is too short to be told from other text.
        let lines = values
            .values()
            .flat_map(|value| value.split(|byte| *byte == b'\n').map(|line| value.slice_ref(line.trim_ascii())));
        let patterns: BTreeSet<_> =
            trimmed.filter(|value| !value.is_empty()).chain(lines.filter(|line| line.len() >= SHORTEST_LINE)).collect();
        let finder = AhoCorasick::builder()
            .kind(Some(AhoCorasickKind::ContiguousNFA))
            .build(&patterns)
            .map_err(|error| error.to_string())?;
        Ok(Self { values, patterns, finder: Some(finder), tails: Mutex::default() })
    }

    /// What may be reported of a stream, now that `data` has been written to it. With `last`, nothing is held back.
    pub fn mask(&self, stream: Stream, data: Bytes, last: bool) -> Bytes {
        let Some(finder) = &self.finder else { return data };
        self.pass(finder, &mut self.tails.lock()[usize::from(stream == Stream::Stderr)], &data, last).into()
    }

    pub fn has_masked_stdout(&self) -> bool {
        self.tails.lock()[0].was_changed
    }

    pub fn mask_text(&self, text: String) -> String {
        let Some(finder) = &self.finder else { return text };
        String::from_utf8_lossy(&self.pass(finder, &mut Tail::default(), text.as_bytes(), true)).into_owned()
    }

    /// Strings are masked before they are encoded, since JSON may spell a value differently.
    pub fn mask_json(&self, value: &mut Value) {
        match value {
            _ if self.finder.is_none() => {}
            Value::String(text) => *text = self.mask_text(std::mem::take(text)),
            Value::Array(items) => items.iter_mut().for_each(|item| self.mask_json(item)),
            Value::Object(fields) => {
                fields.values_mut().for_each(|field| self.mask_json(field));
                *fields = std::mem::take(fields).into_iter().map(|(key, field)| (self.mask_text(key), field)).collect();
            }
            other => {
                let masked = self.mask_text(other.to_string());
                if masked.contains('*') {
                    *other = masked.into();
                }
            }
        }
    }

    fn pass(&self, finder: &AhoCorasick, tail: &mut Tail, data: &[u8], last: bool) -> Vec<u8> {
        tail.bytes.extend_from_slice(data);
        let bytes = &tail.bytes;
        let may_begin = |pattern: &Bytes| {
            (bytes.len().saturating_sub(pattern.len() - 1)..bytes.len())
                .find(|start| pattern.starts_with(&bytes[*start..]))
        };
        let hold = self.patterns.iter().filter(|_| !last).filter_map(may_begin).min().unwrap_or(bytes.len());

        // Values that overlap get one mask, so that no part of either shows.
        let mut found: Vec<_> = finder
            .find_overlapping_iter(bytes)
            .map(|found| (found.start(), found.end()))
            .filter(|(start, _)| *start < hold)
            .collect();
        found.sort_unstable();
        let (mut output, mut done) = (Vec::with_capacity(hold), tail.masked);
        for (start, end) in found {
            if start >= done {
                output.extend_from_slice(&bytes[done..start]);
                output.extend_from_slice(MASK);
                tail.was_changed = true;
            }
            done = done.max(end);
        }
        output.extend_from_slice(&bytes[done.min(hold)..hold]);
        tail.bytes.drain(..hold);
        tail.masked = done.saturating_sub(hold);
        output
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn secrets<S: AsRef<str>>(values: &[S]) -> Secrets {
        Secrets::new(
            values
                .iter()
                .enumerate()
                .map(|(name, value)| (name.to_string(), value.as_ref().to_owned().into()))
                .collect(),
        )
        .unwrap()
    }

    #[test]
    fn only_what_may_become_a_value_is_held_back() {
        let secrets = secrets(&["hunter2\n"]);
        let write = |data: &'static str, last| secrets.mask(Stream::Stdout, data.into(), last);
        assert_eq!(write("is it hun", false), "is it ");
        assert_eq!(secrets.mask(Stream::Stderr, "ter2".into(), false), "ter2");
        assert_eq!(write("ter2? hunt", false), "***? ");
        assert_eq!(write("", true), "hunt");
    }

    #[test]
    fn the_lines_of_a_value_are_masked_when_they_come_apart() {
        let secrets = secrets(&["{\r\n  first line\r\n  second line\r\n}\n"]);
        assert_eq!(secrets.mask_text("{ first line second line }".into()), "{ *** *** }");
    }

    #[test]
    fn a_result_is_masked_and_stays_json() {
        let mut result = serde_json::json!({"a\"b": ["is a\"b", 123_456, 7]});
        secrets(&["a\"b", "3456"]).mask_json(&mut result);
        assert_eq!(result, serde_json::json!({"***": ["is ***", "12***", 7]}));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_value_shows_however_the_writes_are_cut(values in prop::collection::vec("[ab]{2,5}", 1..4), writes in prop::collection::vec("[abc]{0,4}", 0..12)) {
            let secrets = secrets(&values);
            let mut output: Vec<u8> = writes.iter().flat_map(|write| secrets.mask(Stream::Stdout, write.clone().into(), false)).collect();
            output.extend(secrets.mask(Stream::Stdout, Bytes::new(), true));
            let (output, whole) = (String::from_utf8(output).unwrap(), writes.concat());
            prop_assert_eq!(&output, &secrets.mask_text(whole.clone()));
            // What is left is exactly the bytes that are in no value.
            let in_value = |at: usize| values.iter().any(|value| (at.saturating_sub(value.len() - 1)..=at).any(|start| whole[start..].starts_with(value)));
            prop_assert_eq!(output.replace('*', ""), whole.char_indices().filter(|(at, _)| !in_value(*at)).map(|(_, c)| c).collect::<String>());
        }
    }
}
