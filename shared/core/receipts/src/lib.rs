//! Receipts: writing one, and verifying an export. `docs/architectures.md` gives the format. This crate is not public.

use std::io::{BufRead, Read};

use data_encoding::{HEXLOWER, HEXLOWER_PERMISSIVE};
use jiff::Timestamp;
use outrigger_identity::signing::{Signer, is_signed};
use outrigger_model::kinds::{Class, Counts, to_json};
use serde::{Deserialize, Serialize};

const DOMAIN: &str = "outrigger.v1.Receipt";
const SIGNATURE: &str = ",\"signature\":\"";
const MAX_LINE_BYTES: u64 = 1024 * 1024;

/// Whose chain it is, and where in that a line stands.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    /// `PROJECT/CLUSTER/NAMESPACE/NAME`.
    pub architecture: String,
    /// From 1.
    pub sequence: u64,
    pub time: Timestamp,
    /// The hash of the receipt before it. Empty for the first.
    pub previous: String,
}

/// What one tick did.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Record {
    pub uid: String,
    pub generation: i64,
    pub machine: String,
    pub source_hash: String,
    pub commit: String,
    pub plan_hash: String,
    pub changes: Counts,
    pub class: Option<Class>,
    pub decision: String,
    pub approved_by: String,
    pub rejected_by: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub pushed_by: String,
    pub outcome: String,
    /// In control's own words: it never holds what a program printed.
    pub reason: String,
}

#[derive(Serialize)]
struct Line<'a> {
    r#type: &'a str,
    #[serde(flatten)]
    link: &'a Link,
    #[serde(flatten)]
    record: Option<&'a Record>,
}

/// The bytes that were signed, and their signature.
pub struct Signed {
    pub body: String,
    pub signature: Vec<u8>,
}

impl Signed {
    /// With no record it is the head of an export, which stands where the next receipt would.
    pub fn new(signer: &Signer, link: &Link, record: Option<&Record>) -> Self {
        Self::of(signer, &Line { r#type: if record.is_some() { "receipt" } else { "head" }, link, record })
    }

    /// Begins the export of a chain that was pruned. `link` has the number and the `previous` of the first receipt that is kept.
    pub fn start(signer: &Signer, link: &Link) -> Self {
        Self::of(signer, &Line { r#type: "start", link, record: None })
    }

    fn of(signer: &Signer, line: &Line<'_>) -> Self {
        let body = to_json(line);
        Self { signature: signer.sign_bytes(DOMAIN, body.as_bytes()), body }
    }

    pub fn line(&self) -> String {
        format!(
            "{}{SIGNATURE}{}\"}}",
            self.body.strip_suffix('}').unwrap_or_default(),
            HEXLOWER.encode(&self.signature)
        )
    }

    fn parse(line: &str) -> Option<Self> {
        let (start, signature) = line.strip_suffix("\"}")?.rsplit_once(SIGNATURE)?;
        Some(Self { body: format!("{start}}}"), signature: HEXLOWER.decode(signature.as_bytes()).ok()? })
    }
}

pub fn hash(body: &str) -> String {
    blake3::hash(body.as_bytes()).to_string()
}

/// Reads public keys in hex, one a line.
pub fn keys(text: &str) -> Result<Vec<Vec<u8>>, String> {
    let key = |word: &str| HEXLOWER_PERMISSIVE.decode(word.as_bytes()).ok().filter(|key| key.len() == 32);
    let keys: Option<Vec<_>> = text.split_whitespace().map(key).collect();
    keys.filter(|keys| !keys.is_empty())
        .ok_or_else(|| "it is not what `outrigger receipts key` prints: a key in 64 hex digits on each line".into())
}

/// An export that is whole and signed.
#[derive(Debug)]
pub struct Verified {
    /// The number of its first receipt. Those before it were pruned.
    pub first: u64,
    pub head: Link,
}

pub fn verify(mut export: impl BufRead, keys: &[Vec<u8>]) -> Result<Verified, String> {
    #[derive(Deserialize)]
    struct Known {
        r#type: String,
        #[serde(flatten)]
        link: Link,
    }
    let (mut last, mut previous, mut has_head) = (None::<Link>, String::new(), false);
    let (mut first, mut due) = (1, 1);
    for number in 1.. {
        let (mut line, wrong) = (String::new(), |why: &str| format!("line {number}: {why}"));
        if export.by_ref().take(MAX_LINE_BYTES).read_line(&mut line).map_err(|error| wrong(&error.to_string()))? == 0 {
            break;
        }
        let line = line.trim();
        if line.is_empty() {
            continue;
        }
        let Signed { body, signature } =
            Signed::parse(line).ok_or_else(|| wrong("it does not end with a signature"))?;
        if !is_signed(DOMAIN, body.as_bytes(), &signature, keys) {
            return Err(wrong("its signature is wrong: it was changed, or another key signed it"));
        }
        let Known { r#type, link } = serde_json::from_str(&body).map_err(|error| wrong(&error.to_string()))?;
        if r#type == "start" && last.is_none() {
            (first, due, previous) = (link.sequence, link.sequence, link.previous.clone());
            last = Some(link);
            continue;
        } else if r#type == "start" {
            return Err(wrong("a start can only be the first line"));
        } else if has_head {
            return Err(wrong("it comes after the head"));
        } else if last.is_some_and(|last| last.architecture != link.architecture) {
            return Err(wrong("it is of another architecture"));
        } else if link.sequence != due {
            return Err(wrong(&format!("it has the sequence number {}, where {due} is due", link.sequence)));
        } else if link.previous != previous {
            return Err(wrong("it does not follow from the receipt before it"));
        }
        due += 1;
        (last, previous, has_head) = (Some(link), hash(&body), r#type == "head");
    }
    let head = last.filter(|_| has_head).ok_or("it does not end with a signed head, so it was cut short")?;
    Ok(Verified { first, head })
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::Index, test_runner::RngSeed};

    use super::*;

    fn export(seed: char, reason: &str) -> (Vec<String>, Vec<Vec<u8>>) {
        let (signer, mut previous) = (Signer::parse(&seed.to_string().repeat(64)).unwrap(), String::new());
        let record = Record { reason: reason.into(), ..Record::default() };
        let line = |sequence| {
            let link = Link { sequence, previous: std::mem::take(&mut previous), ..Link::default() };
            let signed = Signed::new(&signer, &link, Some(&record).filter(|_| sequence < 4));
            previous = hash(&signed.body);
            signed.line()
        };
        ((1..=4).map(line).collect(), signer.public_keys().into_iter().map(Into::into).collect())
    }

    #[test]
    fn a_pruned_chain_verifies_only_from_its_signed_start() {
        let ((whole, keys), signer) = (export('1', ""), Signer::parse(&"1".repeat(64)).unwrap());
        let start = Signed::start(&signer, &serde_json::from_str(&whole[1]).unwrap()).line();
        let first = |lines: &[&[String]]| verify(lines.concat().join("\n").as_bytes(), &keys).ok().map(|it| it.first);
        let start = &[start][..];
        assert_eq!(first(&[start, &whole[1..]]), Some(2));
        for wrong in [
            &[&whole[1..]][..],
            &[start, &whole[2..]],
            &[start, start, &whole[1..]],
            &[&whole[..1], start, &whole[1..]],
            &[start],
        ] {
            assert_eq!(first(wrong), None);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), ..ProptestConfig::default() })]

        #[test]
        fn only_a_whole_and_unchanged_export_verifies(reason in r#"(,"signature":"|[}"\né]){0,4}"#, (line, other) in (0..4usize, 0..4usize), byte: Index) {
            let (whole, keys) = export('1', &reason);
            let verifies = |lines: &[String]| verify(lines.join("\r\n\r\n").as_bytes(), &keys).is_ok();
            let with = |change: &dyn Fn(&mut Vec<String>)| {
                let mut lines = whole.clone();
                change(&mut lines);
                verifies(&lines) == (lines == whole)
            };
            prop_assert!(verifies(&whole) && serde_json::from_str::<serde_json::Value>(&whole[line]).is_ok());
            prop_assert!(with(&|lines| drop(lines.remove(line))) && with(&|lines| lines.truncate(line)) && with(&|lines| lines.swap(line, other)));
            prop_assert!(with(&|lines| lines.insert(other, whole[line].clone())));
            // Under another key, and from another history under the same.
            prop_assert!(with(&|lines| lines[line] = export('2', &reason).0.remove(line)) && with(&|lines| lines[line] = export('1', "fork").0.remove(line)));
            let mut bytes = whole.join("\n").into_bytes();
            *byte.get_mut(&mut bytes) ^= 1;
            prop_assert!(verify(&bytes[..], &keys).is_err());
        }
    }
}
