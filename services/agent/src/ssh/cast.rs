//! A terminal's output as asciicast v2: a header, and then a line of JSON for each event.

use std::time::Instant;

use encoding_rs::{Decoder, UTF_8};
use serde_json::json;

use super::terminal::{Size, Terminal};

pub struct Cast {
    began: Instant,
    /// A read may end in the middle of a letter.
    decoder: Decoder,
}

impl Cast {
    /// With its first line.
    pub fn begin(Terminal { name, size, .. }: &Terminal) -> (Self, String) {
        let now = jiff::Timestamp::now().as_second();
        let header =
            json!({"version": 2, "width": size.columns, "height": size.rows, "timestamp": now, "env": {"TERM": name}});
        (Self { began: Instant::now(), decoder: UTF_8.new_decoder_without_bom_handling() }, format!("{header}\n"))
    }

    fn event(&self, code: &str, data: &str) -> String {
        format!("[{:.3}, \"{code}\", {}]\n", self.began.elapsed().as_secs_f64(), json!(data))
    }

    pub fn output(&mut self, bytes: &[u8]) -> String {
        let mut text = String::with_capacity(self.decoder.max_utf8_buffer_length(bytes.len()).unwrap_or_default());
        let _ = self.decoder.decode_to_string(bytes, &mut text, false);
        self.event("o", &text)
    }

    pub fn resize(&self, size: Size) -> String {
        self.event("r", &format!("{}x{}", size.columns, size.rows))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(25), ..ProptestConfig::default() })]

        #[test]
        fn text_is_whole_however_the_reads_cut_it(text in prop::collection::vec(any::<char>(), 0..40), step in 1..8_usize) {
            let text: String = text.into_iter().collect();
            let (mut cast, _) = Cast::begin(&Terminal::new("xterm", Size::new(0, 0), &[]));
            let lines: String = text.as_bytes().chunks(step).map(|bytes| cast.output(bytes)).collect();
            let events = lines.lines().map(|line| serde_json::from_str::<(f64, String, String)>(line).unwrap().2);
            prop_assert_eq!(events.collect::<String>(), text);
        }
    }
}
