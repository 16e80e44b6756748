//! Finding what an origin says of its reply, in JSON of any size that streams past, and never in what a model wrote.

/// Longer than any key that counts, and than a model's name.
const MAX_WORD: usize = 257;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Key {
    /// OpenAI's and Anthropic's `usage`, and SGLang's `meta_info`.
    Usage,
    /// What an event wraps a whole reply in. In Ollama's own API, `response` is text.
    Wrapper,
    Text,
    FinishReason,
    Error,
    Id,
    Model,
    /// In a usage.
    Count(Count),
    /// At the top, as Ollama and llama.cpp have them in their own APIs.
    TopCount(Count),
    #[default]
    Other,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Count {
    Input,
    /// Anthropic's API leaves these two out of its input.
    CacheRead,
    CacheWritten,
    Output,
    /// All that some rerankers give.
    Total,
}

impl Key {
    fn of(word: &[u8]) -> Self {
        match word {
            b"usage" | b"meta_info" => Self::Usage,
            b"response" | b"message" => Self::Wrapper,
            b"content" | b"text" | b"delta" | b"arguments" | b"partial_json" => Self::Text,
            b"reasoning" | b"reasoning_content" | b"thinking" => Self::Text,
            b"finish_reason" => Self::FinishReason,
            b"error" => Self::Error,
            b"id" => Self::Id,
            b"model" => Self::Model,
            b"prompt_tokens" | b"input_tokens" => Self::Count(Count::Input),
            b"cache_read_input_tokens" => Self::Count(Count::CacheRead),
            b"cache_creation_input_tokens" => Self::Count(Count::CacheWritten),
            b"completion_tokens" | b"output_tokens" => Self::Count(Count::Output),
            b"total_tokens" => Self::Count(Count::Total),
            b"prompt_eval_count" | b"tokens_evaluated" => Self::TopCount(Count::Input),
            b"eval_count" | b"tokens_predicted" => Self::TopCount(Count::Output),
            _ => Self::Other,
        }
    }
}

/// Each is the highest that was given, since a stream may give running totals.
#[derive(Clone, Copy, Default)]
pub struct Counts([u32; 5]);

impl Counts {
    pub fn input(&self) -> u32 {
        let [input, read, written, output, total] = self.0;
        Some(input.saturating_add(read).saturating_add(written))
            .filter(|sum| *sum > 0)
            .unwrap_or(total.saturating_sub(output))
    }

    pub fn output(&self) -> u32 {
        self.0[Count::Output as usize]
    }

    pub fn raise(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(own, other)| *own = other.max(*own));
    }
}

/// What one document has had so far.
#[derive(Default)]
pub struct Found {
    /// Of a list of replies, the sums.
    pub counts: Option<Counts>,
    pub text_bytes: usize,
    pub has_finish_reason: bool,
    /// The reply has an `error` that is an object or some text.
    pub has_error: bool,
    pub id: Option<Vec<u8>>,
    pub model: Option<Vec<u8>>,
}

#[derive(Default)]
pub struct Scanner {
    pub found: Found,
    /// A list around the whole does not count.
    depth: usize,
    in_string: bool,
    is_escaped: bool,
    /// The start of the last string.
    word: Vec<u8>,
    /// The current key at the first two depths.
    keys: [Key; 2],
    /// The key whose value comes next, at any depth.
    field: Key,
    number: Option<u32>,
}

impl Scanner {
    fn is_in_reply(&self) -> bool {
        self.depth == 1 || (self.depth == 2 && self.keys[0] == Key::Wrapper)
    }

    fn end_number(&mut self, number: u32) {
        let count = match (std::mem::take(&mut self.field), self.depth, self.keys) {
            (Key::TopCount(count), 1, _) | (Key::Count(count), 2, [Key::Usage, _]) => count,
            (Key::Count(count), 3, [Key::Wrapper, Key::Usage]) => count,
            _ => return,
        };
        let sum = &mut self.found.counts.get_or_insert_default().0[count as usize];
        *sum = sum.saturating_add(number);
    }

    fn step_in_string(&mut self, byte: u8) {
        self.in_string = self.is_escaped || byte != b'"';
        self.is_escaped = !self.is_escaped && byte == b'\\';
        if self.in_string && self.word.len() < MAX_WORD {
            self.word.push(byte);
        }
        match self.field {
            Key::Text | Key::Wrapper if self.in_string => self.found.text_bytes += 1,
            Key::FinishReason if self.in_string => self.found.has_finish_reason = true,
            Key::Error if self.in_string && self.is_in_reply() => self.found.has_error = true,
            Key::Id if !self.in_string && self.is_in_reply() => self.found.id = Some(self.word.clone()),
            Key::Model if !self.in_string && self.is_in_reply() => self.found.model = Some(self.word.clone()),
            _ => {}
        }
    }

    pub fn step(&mut self, byte: u8) {
        if self.in_string {
            return self.step_in_string(byte);
        } else if byte.is_ascii_digit() {
            if matches!(self.field, Key::Count(_) | Key::TopCount(_)) {
                self.number = Some(self.number.unwrap_or(0).saturating_mul(10).saturating_add((byte - b'0').into()));
            }
            return;
        } else if let Some(number) = self.number.take() {
            self.end_number(number);
        }
        match byte {
            b'"' => {
                self.in_string = true;
                self.word.clear();
            }
            b':' => {
                self.field = Key::of(&self.word);
                if (1..=2).contains(&self.depth) {
                    self.keys[self.depth - 1] = self.field;
                }
            }
            b',' | b'-' => self.field = Key::Other,
            b'[' if self.depth == 0 => {}
            b'{' | b'[' => {
                self.found.has_error |= byte == b'{' && self.field == Key::Error && self.is_in_reply();
                self.field = Key::Other;
                self.keys.get_mut(self.depth).into_iter().for_each(|key| *key = Key::Other);
                self.depth += 1;
            }
            b'}' | b']' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }
}
