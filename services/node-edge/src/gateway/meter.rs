//! Finding the tokens that an origin reports, in a reply that streams past. It keeps nothing else of it.

use bytes::{Bytes, BytesMut};
use serde::{Deserialize, de::IgnoredAny};

use crate::records::Tokens;

/// The most that `usage` may be, and the most of an event that is held back to see whether it has nothing else.
const MAX_HELD: usize = 16 * 1024;
/// For a prompt whose tokens the origin never reports.
const BYTES_A_TOKEN: usize = 4;

#[derive(Default)]
pub struct Meter {
    hides_usage: bool,
    is_events: bool,
    scanner: Scanner,
    /// The last that were reported, since some origins give a running total.
    reported: Option<Tokens>,
    prompt_bytes: usize,
    /// How many events have had some of the model's text. Origins send about one token in each.
    pieces: u32,
    has_finished: bool,
    /// Whether the event that is being read has had usage.
    has_usage: bool,
    held: BytesMut,
}

impl Meter {
    pub fn new(hides_usage: bool) -> Self {
        Self { hides_usage, ..Self::default() }
    }

    pub fn of_prompt(self, prompt_bytes: usize) -> Self {
        Self { prompt_bytes, ..self }
    }

    /// Whether the model has finished, and the origin's usage is still to come.
    pub fn awaits_usage(&self) -> bool {
        self.has_finished && self.reported.is_none()
    }

    /// Says whether the reply may get shorter.
    pub fn begin(&mut self, is_events: bool) -> bool {
        self.is_events = is_events;
        self.hides_usage &= is_events;
        self.hides_usage
    }

    /// What the origin reported. For a stream that has had none of that, an estimate of what the caller was sent.
    pub fn tokens(&self) -> Tokens {
        let input = if self.pieces == 0 { 0 } else { self.prompt_bytes.div_ceil(BYTES_A_TOKEN) as u32 };
        self.reported.unwrap_or(Tokens { input, output: self.pieces })
    }

    /// Gives what to send on now.
    pub fn pass(&mut self, data: Bytes) -> Bytes {
        let mut passed = BytesMut::new();
        for line in data.split_inclusive(|byte| *byte == b'\n') {
            if let Some(tokens) = line.iter().filter_map(|byte| self.scanner.step(*byte)).last() {
                (self.reported, self.has_usage) = (Some(tokens), true);
            }
            if self.is_events && line.ends_with(b"\n") {
                let Scanner { has_text, has_finish_reason, .. } = std::mem::take(&mut self.scanner);
                self.pieces = self.pieces.saturating_add(has_text.into());
                self.has_finished |= has_finish_reason;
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

/// Finds `usage` and `response.usage` in JSON of any size, and never in what a model wrote.
#[derive(Default)]
struct Scanner {
    depth: usize,
    in_string: bool,
    is_escaped: bool,
    /// The start of the last string.
    word: Vec<u8>,
    /// The current key at the first two depths.
    keys: [Key; 2],
    /// The key whose value comes next, at any depth.
    field: Key,
    has_text: bool,
    has_finish_reason: bool,
    /// The depth at which `usage` began, and its text so far.
    usage: Option<(usize, Vec<u8>)>,
}

#[derive(Clone, Copy, Default)]
enum Key {
    Usage,
    Response,
    /// Of what the model wrote.
    Text,
    FinishReason,
    #[default]
    Other,
}

impl Scanner {
    fn step(&mut self, byte: u8) -> Option<Tokens> {
        self.usage.take_if(|(_, text)| {
            text.push(byte);
            text.len() > MAX_HELD
        });
        if self.in_string {
            self.in_string = self.is_escaped || byte != b'"';
            self.is_escaped = !self.is_escaped && byte == b'\\';
            if self.in_string && self.word.len() <= "reasoning_content".len() {
                self.word.push(byte);
                self.has_text |= matches!(self.field, Key::Text);
                self.has_finish_reason |= matches!(self.field, Key::FinishReason);
            }
            return None;
        }
        match byte {
            b'"' => {
                self.in_string = true;
                self.word.clear();
            }
            b':' => {
                self.field = match &self.word[..] {
                    b"usage" => Key::Usage,
                    b"response" => Key::Response,
                    b"content" | b"text" | b"delta" | b"arguments" | b"reasoning" | b"reasoning_content" => Key::Text,
                    b"finish_reason" => Key::FinishReason,
                    _ => Key::Other,
                };
                if (1..=2).contains(&self.depth) {
                    self.keys[self.depth - 1] = self.field;
                }
            }
            b',' => self.field = Key::Other,
            b'{' | b'[' => {
                self.field = Key::Other;
                if let (b'{', 1, [Key::Usage, _]) | (b'{', 2, [Key::Response, Key::Usage]) =
                    (byte, self.depth, self.keys)
                {
                    self.usage = Some((self.depth, vec![byte]));
                }
                self.keys.get_mut(self.depth).into_iter().for_each(|key| *key = Key::Other);
                self.depth += 1;
            }
            b'}' | b']' => {
                self.depth = self.depth.saturating_sub(1);
                return tokens(&self.usage.take_if(|(depth, _)| *depth == self.depth)?.1);
            }
            _ => {}
        }
        None
    }
}

fn tokens(usage: &[u8]) -> Option<Tokens> {
    #[derive(Deserialize)]
    struct Usage {
        prompt_tokens: Option<u32>,
        completion_tokens: Option<u32>,
        input_tokens: Option<u32>,
        output_tokens: Option<u32>,
    }
    let usage: Usage = serde_json::from_slice(usage).ok()?;
    Some(Tokens {
        input: usage.prompt_tokens.or(usage.input_tokens).unwrap_or_default(),
        output: usage.completion_tokens.or(usage.output_tokens).unwrap_or_default(),
    })
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::json;

    use super::*;

    fn read(reply: &str, piece: usize, is_events: bool, hides: bool) -> (String, Tokens) {
        let (mut meter, mut passed) = (Meter::new(hides), Vec::new());
        meter.begin(is_events);
        reply.as_bytes().chunks(piece).for_each(|piece| passed.extend(meter.pass(Bytes::copy_from_slice(piece))));
        passed.extend(meter.rest());
        (String::from_utf8(passed).unwrap(), meter.tokens())
    }

    #[test]
    fn a_stream_with_no_usage_is_counted_by_what_was_sent() {
        let mut meter = Meter::new(true).of_prompt(40);
        meter.begin(true);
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

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), ..ProptestConfig::default() })]

        #[test]
        fn usage_is_found_however_the_reply_is_cut_and_whatever_the_model_wrote(
            text in r#"(["\\{}\[\]:\né]|"usage":\{"prompt_tokens":9\}){0,20}"#,
            (input, output, piece) in (any::<u32>(), any::<u32>(), 1..90usize),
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
