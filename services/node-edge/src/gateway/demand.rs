//! What a request to a model may come to, by its body.

use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::meter::BYTES_A_TOKEN;

/// For a reply whose request gives no limit.
const USUAL_OUTPUT: u64 = 1024;
/// A picture or a sound in base64 counts as this much text.
const MEDIUM_BYTES: usize = 4096;
const OUTPUT_LIMITS: [&str; 4] = ["max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"];

#[derive(Clone, Copy, Debug, Default)]
pub struct Demand {
    /// The prompt's tokens, by its size.
    pub input: u32,
    /// The most that all its replies may have.
    pub output: u64,
    /// The origin would answer at once, and write later.
    pub is_background: bool,
}

fn estimate(body: &[u8]) -> u32 {
    let (mut bytes, mut start) = (0, 0);
    for end in memchr::memchr_iter(b'"', body).chain([body.len()]) {
        let part = &body[start..end];
        let is_medium = part.len() > MEDIUM_BYTES && memchr::memchr(b' ', part).is_none() && part.is_ascii();
        (bytes, start) = (bytes + if is_medium { MEDIUM_BYTES } else { part.len() }, end);
    }
    bytes.div_ceil(BYTES_A_TOKEN) as u32
}

/// A list of numbers is one prompt, in tokens.
fn count_prompts(prompt: &str) -> Option<u64> {
    prompt.strip_prefix('[')?.trim_start().strip_prefix(['"', '['])?;
    serde_json::from_str::<Vec<IgnoredAny>>(prompt).ok().map(|prompts| prompts.len() as u64)
}

impl Demand {
    /// Of a field that is given twice or in another case, and of a number in quotes, it takes the most that an origin could.
    pub fn of(body: &[u8], fields: &[(String, &RawValue)]) -> Self {
        let values = |names: &'static [&str]| {
            let is_named = |key: &str| names.iter().any(|name| key.eq_ignore_ascii_case(name));
            fields.iter().filter(move |(key, _)| is_named(key)).map(|(_, value)| value.get())
        };
        let most = |names| {
            let numbers = values(names).filter_map(|value| value.trim_matches('"').parse::<f64>().ok());
            numbers.filter(|number| *number >= 1.0).map(|number| u64::from(number as u32)).max()
        };
        let replies =
            most(&["n", "best_of"]).unwrap_or(1) * values(&["prompt"]).filter_map(count_prompts).max().unwrap_or(1);
        Self {
            input: estimate(body),
            output: most(&OUTPUT_LIMITS).unwrap_or(USUAL_OUTPUT).saturating_mul(replies).min(u32::MAX.into()),
            is_background: values(&["background"]).any(|value| !["null", "false"].contains(&value)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{super::prompt::fields_of, *};

    fn demand(body: &str) -> Demand {
        Demand::of(body.as_bytes(), &fields_of(body.as_bytes()).unwrap())
    }

    #[test]
    fn a_picture_is_not_estimated_as_text() {
        let sized = |text: &str| demand(&format!(r#"{{"model":"m","input":"{}"}}"#, text.repeat(100_000))).input;
        assert!((1000..1100).contains(&sized("QUJD")) && (100_000..100_100).contains(&sized("the ")));
    }

    #[test]
    fn each_reply_that_is_asked_for_counts_with_its_limit() {
        for (body, output) in [
            (r#"{"max_tokens": -1}"#, 1024),
            (r#"{"max_tokens": 5000.0, "max_tokens": 1}"#, 5000),
            (r#"{"MAX_TOKENS": "5000", "n": null}"#, 5000),
            (r#"{"max_tokens": 100, "n": 3, "prompt": [ "a", "b"]}"#, 600),
            (r#"{"n_predict": 100, "prompt": [1, 2]}"#, 100),
            (r#"{"max_tokens": 1e400, "n": 1e400, "prompt": [[1], [2]]}"#, u32::MAX.into()),
        ] {
            assert_eq!(demand(body).output, output, "{body}");
        }
    }
}
