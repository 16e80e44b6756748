//! Counting the tokens of a reply that streams past. It keeps nothing else of it.

use bytes::{Bytes, BytesMut};
use serde::{Deserialize, de::IgnoredAny};

use super::scanner::{Counts, Found, Scanner};
use crate::records::Tokens;

/// The most of an event that is held back, to see whether it has nothing but usage.
const MAX_HELD: usize = 16 * 1024;
/// For text whose tokens the origin never reports.
pub const BYTES_A_TOKEN: usize = 4;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Format {
    #[default]
    Whole,
    /// Each line is a document.
    Lines,
    /// Sound or a picture.
    Opaque,
}

#[derive(Default)]
pub struct Meter {
    hides_usage: bool,
    format: Format,
    scanner: Scanner,
    /// What the lines so far have had.
    reported: Option<Counts>,
    id: Option<Vec<u8>>,
    model: Option<Vec<u8>>,
    /// Of the prompt, by its size.
    estimate: u32,
    /// The estimate does not count for a whole reply that has no text.
    is_doubtful: bool,
    has_begun: bool,
    has_error: bool,
    /// How many lines have had some of the model's text since the last report. Origins send about one token in each.
    pieces: u32,
    has_text: bool,
    has_finished: bool,
    /// Whether the event that is being read has had usage.
    has_usage: bool,
    held: BytesMut,
}

impl Meter {
    /// `estimate` is the prompt's tokens, in case the origin does not say.
    pub fn new(hides_usage: bool, estimate: u32) -> Self {
        Self { hides_usage, estimate, ..Self::default() }
    }

    /// For a path that may reach no model at all.
    pub fn only_if_model_wrote(self) -> Self {
        Self { is_doubtful: true, ..self }
    }

    /// Whether the model has finished, and the origin's usage is still to come.
    pub fn awaits_usage(&self) -> bool {
        self.has_finished && (self.reported.is_none() || self.pieces > 0)
    }

    pub fn has_streamed_text(&self) -> bool {
        self.has_text
    }

    /// Whether the origin has sent an error, after a status that said none.
    pub fn has_error(&self) -> bool {
        self.has_error || self.scanner.found.has_error
    }

    pub fn id(&self) -> Option<String> {
        self.id.as_ref().or(self.scanner.found.id.as_ref()).and_then(|id| String::from_utf8(id.clone()).ok())
    }

    pub fn model(&self) -> Option<String> {
        self.model.as_ref().or(self.scanner.found.model.as_ref()).and_then(|name| String::from_utf8(name.clone()).ok())
    }

    /// Takes the reply's `Content-Type`, and says whether the reply may get shorter.
    pub fn begin(&mut self, kind: &str) -> bool {
        let kind = kind.to_ascii_lowercase();
        self.has_begun = true;
        let is = |starts: &[&str]| starts.iter().any(|start| kind.starts_with(start));
        if is(&["text/event-stream", "application/x-ndjson"]) {
            self.format = Format::Lines;
        } else if is(&["audio/", "image/", "video/"]) {
            self.format = Format::Opaque;
        }
        self.hides_usage &= is(&["text/event-stream"]);
        self.hides_usage
    }

    /// What the origin reported, and an estimate of what it has not.
    pub fn tokens(&self) -> Tokens {
        let (mut counts, last) = (self.reported.unwrap_or_default(), &self.scanner.found);
        last.counts.into_iter().for_each(|last| counts.raise(last));
        let unreported = match self.format {
            _ if last.counts.is_some_and(|counts| counts.input() > 0 || counts.output() > 0) => 0,
            Format::Lines => self.pieces,
            _ if last.has_error => 0,
            _ => last.text_bytes.div_ceil(BYTES_A_TOKEN).try_into().unwrap_or(u32::MAX),
        };
        let output = counts.output().saturating_add(unreported);
        let has_read_none = self.has_error() || (self.is_doubtful && self.has_begun && self.format != Format::Lines);
        let estimate = if has_read_none && output == 0 { 0 } else { self.estimate };
        Tokens { input: Some(counts.input()).filter(|input| *input > 0).unwrap_or(estimate), output }
    }

    fn end_line(&mut self) {
        let Found { counts, text_bytes, has_finish_reason, has_error, id, model } =
            std::mem::take(&mut self.scanner).found;
        let has_text = text_bytes > 0 && !has_error;
        self.has_text |= has_text;
        self.has_error |= has_error;
        self.has_finished |= has_finish_reason;
        self.pieces = self.pieces.saturating_add(has_text.into());
        if let Some(counts) = counts {
            self.reported.get_or_insert_default().raise(counts);
            (self.pieces, self.has_usage) = (if counts.output() > 0 { 0 } else { self.pieces }, true);
        }
        (self.id, self.model) = (self.id.take().or(id), self.model.take().or(model));
    }

    /// Gives what to send on now.
    pub fn pass(&mut self, data: Bytes) -> Bytes {
        if self.format == Format::Opaque {
            return data;
        }
        let mut passed = BytesMut::new();
        for line in data.split_inclusive(|byte| *byte == b'\n') {
            line.iter().for_each(|byte| self.scanner.step(*byte));
            if self.format == Format::Lines && line.ends_with(b"\n") {
                self.end_line();
            }
            if !self.hides_usage {
                continue;
            }
            self.held.extend_from_slice(line);
            let is_whole = self.held.ends_with(b"\n\n") || self.held.ends_with(b"\n\r\n");
            if is_whole || self.held.len() > MAX_HELD {
                let event = self.held.split();
                if !(std::mem::take(&mut self.has_usage) && is_whole && has_no_choice(&event)) {
                    passed.unsplit(event);
                }
            }
        }
        if self.hides_usage { passed.freeze() } else { data }
    }

    /// What is left when the reply has ended.
    pub fn rest(&mut self) -> Bytes {
        self.held.split().freeze()
    }
}

fn has_no_choice(event: &[u8]) -> bool {
    #[derive(Deserialize)]
    struct Chunk {
        choices: Option<Vec<IgnoredAny>>,
        error: Option<IgnoredAny>,
    }
    let data = event.split(|byte| *byte == b'\n').find_map(|line| line.strip_prefix(b"data:"));
    let chunk = data.and_then(|data| serde_json::from_slice::<Chunk>(data).ok());
    chunk.is_some_and(|chunk| chunk.choices.unwrap_or_default().is_empty() && chunk.error.is_none())
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::json;

    use super::*;

    const EVENTS: &str = "text/event-stream";

    fn read(reply: &str, piece: usize, is_events: bool, hides: bool) -> (String, Tokens) {
        let (mut meter, mut passed) = (Meter::new(hides, 0), Vec::new());
        meter.begin(if is_events { EVENTS } else { "application/json" });
        reply.as_bytes().chunks(piece).for_each(|piece| passed.extend(meter.pass(Bytes::copy_from_slice(piece))));
        passed.extend(meter.rest());
        (String::from_utf8(passed).unwrap(), meter.tokens())
    }

    #[test]
    fn a_stream_with_no_usage_is_counted_by_what_was_sent() {
        let mut meter = Meter::new(true, 10);
        meter.begin(EVENTS);
        for (delta, reason) in [
            (json!({"role": "assistant", "content": ""}), None),
            (json!({"content": "a"}), None),
            (json!({"content": "b"}), Some("stop")),
        ] {
            assert!(!meter.awaits_usage());
            meter.pass(format!("data: {}\n\n", json!({"choices": [{"delta": delta, "finish_reason": reason}]})).into());
        }
        assert_eq!((meter.tokens(), meter.awaits_usage()), (Tokens { input: 10, output: 2 }, true));
    }

    #[test]
    fn each_servers_own_way_to_report_is_read() {
        let start = r#"data: {"type":"message_start","message":{"usage":{"input_tokens":2,"cache_read_input_tokens":5,"output_tokens":1}}}"#;
        let text = r#"data: {"type":"content_block_delta","delta":{"type":"text_delta","text":"a"}}"#;
        let end = r#"data: {"type":"message_delta","delta":{"stop_reason":"end_turn"},"usage":{"output_tokens":9}}"#;
        for (kind, reply, input, output) in [
            (EVENTS, &*[start, text, end, ""].join("\n\n"), 7, 9),
            (EVENTS, &[start, text, text, ""].join("\n\n"), 7, 3),
            ("application/x-ndjson", "{\"response\":\"a\"}\n{\"prompt_eval_count\":7,\"eval_count\":9}", 7, 9),
            ("application/x-ndjson", "{\"message\":{\"content\":\"a\"}}\n{\"response\":\"b\"}\n", 100, 2),
            ("application/json", r#"{"content":"a","tokens_predicted":9,"tokens_evaluated":7}"#, 7, 9),
            (
                "application/json",
                r#"[{"meta_info":{"prompt_tokens":3,"completion_tokens":4}},{"meta_info":{"prompt_tokens":4,"completion_tokens":5}}]"#,
                7,
                9,
            ),
            ("application/json", r#"{"results":[{"index":0}],"usage":{"total_tokens":7}}"#, 7, 0),
            (
                "application/json",
                r#"{"usage":{"prompt_tokens":-1,"completion_tokens":null},"text":"12345678"}"#,
                100,
                2,
            ),
            ("application/json", r#"{"usage":{"prompt_tokens":0,"completion_tokens":0},"text":"12345678"}"#, 100, 2),
            ("application/json", r#"{"error":null,"text":"1234","choices":[{"error":{}}]}"#, 100, 1),
            ("application/json", r#"{"error":{"message":"out of memory"}}"#, 0, 0),
            (EVENTS, "data: {\"error\":{\"message\":\"out of memory\"}}\n\n", 0, 0),
            ("audio/wav", r#"{"usage":{"prompt_tokens":7}}"#, 100, 0),
        ] {
            let mut meter = Meter::new(false, 100);
            meter.begin(kind);
            meter.pass(Bytes::copy_from_slice(reply.as_bytes()));
            assert_eq!(meter.tokens(), Tokens { input, output }, "{reply}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), ..ProptestConfig::default() })]

        #[test]
        fn usage_is_found_however_the_reply_is_cut_and_whatever_the_model_wrote(
            text in r#"(["\\{}\[\]:\né]|"usage":\{"prompt_tokens":9\}){0,20}"#,
            (input, output, piece) in (1..u32::MAX, 1..u32::MAX, 1..90usize),
            end in "\n\n|\r\n\r\n",
        ) {
            let (tokens, decoy) = (Tokens { input, output }, json!({"text": text, "usage": {"prompt_tokens": 7}}));
            let usage = json!({"prompt_tokens": input, "details": {"cached": 1}, "completion_tokens": output});

            let whole = format!("{:#}", json!({"before": decoy, "usage": usage, "choices": [decoy]}));
            prop_assert_eq!(read(&whole, piece, false, true), (whole.clone(), tokens));

            let content = format!(": \"ping{end}data: {}{end}", json!({"choices": [decoy], "usage": null}));
            let stream = format!("{content}data: {}{end}data: [DONE]", json!({"choices": [], "usage": usage}));
            prop_assert_eq!(read(&stream, piece, true, false), (stream.clone(), tokens));
            prop_assert_eq!(read(&stream, piece, true, true), (format!("{content}data: [DONE]"), tokens));

            let beside_text = format!("data: {}{end}", json!({"choices": [decoy], "usage": usage}));
            prop_assert_eq!(read(&beside_text, piece, true, true), (beside_text.clone(), tokens));

            let completed = json!({"response": {"usage": {"input_tokens": input, "output_tokens": output}, "output": [decoy]}});
            prop_assert_eq!(read(&format!("event: response.completed\ndata: {completed}{end}"), piece, true, false).1, tokens);
        }
    }
}
