//! What a command leaves for later steps and for people: artifacts, which are files, and outputs, which are values.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Duration, kinds::is_default, names::quoted};

pub const ARTIFACTS: &str = "OUTRIGGER_ARTIFACTS";
pub const INPUTS: &str = "OUTRIGGER_INPUTS";
pub const OUTPUT: &str = "OUTRIGGER_OUTPUT";
pub const VARIABLES: [&str; 3] = [ARTIFACTS, INPUTS, OUTPUT];
pub const ITEM: &str = "OUTRIGGER_ITEM";

/// Of one attempt.
pub const MAX_FILES: usize = 1000;
/// The same, with its folders.
pub const MAX_ENTRIES: usize = 10 * MAX_FILES;
/// Of one attempt's file of outputs, and of their JSON.
pub const MAX_OUTPUT_BYTES: usize = 1024 * 1024;
const MAX_PATH_BYTES: usize = 1024;
const MAX_NAME_BYTES: usize = 255;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[non_exhaustive]
pub struct Artifacts {
    /// How long they are kept after the run, or its workflow, has ended. By default as long as the run.
    #[serde(skip_serializing_if = "is_default")]
    pub keep: Option<Duration>,
}

/// Whoever writes a file by such a path checks it first, so none leads out of its folder.
pub fn check_path(path: &str) -> Result<(), String> {
    let is_name = |name: &str| !matches!(name, "" | "." | "..") && name.len() <= MAX_NAME_BYTES;
    let why = match path {
        _ if path.contains(char::is_control) => "has a line break or another control character",
        _ if !path.split('/').all(is_name) => "is not a path within its folder",
        _ => return Ok(()),
    };
    Err(format!("{} {why}", quoted(path)))
}

/// For a path as a command wrote it, to which a step's name may yet be added.
pub fn check_own_path(path: &str) -> Result<(), String> {
    if path.len() > MAX_PATH_BYTES {
        return Err(format!("{} is longer than the limit of {MAX_PATH_BYTES} bytes", quoted(path)));
    }
    check_path(path)
}

pub fn is_identifier(name: &str) -> bool {
    (1..=128).contains(&name.len())
        && !name.starts_with(|first: char| first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

/// Reads lines of `NAME=VALUE`, and `NAME<<END` with the lines up to `END`. Of two with one name, the later counts.
/// An error has no value in it, since that may be a secret.
pub fn parse_outputs(text: &str) -> Result<BTreeMap<String, String>, String> {
    let (mut values, mut lines) = (BTreeMap::new(), (1..).zip(text.lines()));
    while let Some((number, line)) = lines.find(|(_, line)| !line.trim().is_empty()) {
        let named = |mark| line.split_once(mark).filter(|(name, _)| is_identifier(name));
        let (name, value) = match (named("="), named("<<")) {
            (Some((name, value)), _) => (name, value.to_owned()),
            (_, Some((name, end))) if !end.trim().is_empty() => {
                let mut within = Vec::new();
                loop {
                    match lines.next() {
                        Some((_, line)) if line.trim_end() == end.trim() => break (name, within.join("\n")),
                        Some((_, line)) => within.push(line),
                        None => return Err(format!("the value that begins on line {number} has no end")),
                    }
                }
            }
            _ => return Err(format!("line {number} is not NAME=VALUE; for a value of several lines, write NAME<<END")),
        };
        values.insert(name.to_owned(), value);
    }
    Ok(values)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn outputs_are_text_and_a_stray_line_is_an_error() {
        for (text, expected) in [
            ("A=1\r\n\r\nB=$(id) 'x' a=b <<c\nA=2", Ok(vec![("A", "2"), ("B", "$(id) 'x' a=b <<c")])),
            ("L<<EOF\n[\n\nX=1\n]\nEOF \nE=\n", Ok(vec![("E", ""), ("L", "[\n\nX=1\n]")])),
            ("L=[\n  1\n]", Err("line 2")),
            ("L<<EOF\n1", Err("line 1 has no end")),
            ("A = 1", Err("line 1")),
        ] {
            match (parse_outputs(text), expected) {
                (Ok(found), Ok(all)) => {
                    assert!(found.iter().map(|(name, value)| (&**name, &**value)).eq(all), "{text}")
                }
                (Err(why), Err(part)) => assert!(why.contains(part), "{why}"),
                (found, _) => panic!("{text:?} gave {found:?}"),
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_lines_come_back_as_they_were_written(values in prop::collection::btree_map("[A-C_]{1,2}", "[a=<$ \n]{0,12}", 0..4)) {
            let text: String = values.iter().map(|(name, value)| format!("{name}<<END\n{value}\nEND\n")).collect();
            prop_assert_eq!(parse_outputs(&text), Ok(values));
        }

        #[test]
        fn no_path_that_passes_leaves_its_folder(path in "[a./\0]{0,7}") {
            let is_within = std::path::Path::new(&path).components().all(|part| matches!(part, std::path::Component::Normal(_)));
            prop_assert!(check_path(&path).is_err() || (is_within && !path.is_empty()));
        }
    }
}
