//! A `resourceVersion`: a place in the feed, as a decimal number that grows with time.
//!
//! It is the revision, four digits for the change in that, and six that come from the revision's random tag.

use std::fmt;

use outrigger_db::{Db, feed::Cursor};
use outrigger_model::names::quoted;
use outrigger_proto::Reason;
use tonic::Status;

/// After all of a revision. One write makes at most 2,001 changes.
const WHOLE: u32 = 9999;
/// In the middle of the objects that a watch begins with.
const UNFINISHED: u32 = 9998;
/// That of a stored object, whose revision's tag is not known.
const UNCHECKED: u32 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version {
    revision: i64,
    position: u32,
    check: u32,
}

fn check_of(tag: i64) -> u32 {
    1 + tag.rem_euclid(999_999) as u32
}

impl From<Cursor> for Version {
    fn from(Cursor { revision, position, tag }: Cursor) -> Self {
        Self { revision, position: position.min(WHOLE), check: check_of(tag) }
    }
}

impl Version {
    /// Of an object that was last written at this revision. A watch from it repeats that revision.
    pub fn of_object(revision: i64) -> Self {
        Self { revision, position: 0, check: UNCHECKED }
    }

    /// The same, for one from which a watch must not go on: it would lack the objects that were yet to be sent.
    pub fn unfinished(revision: i64) -> Self {
        Self { position: UNFINISHED, ..Self::of_object(revision) }
    }

    pub fn parse(text: &str) -> Result<Self, Status> {
        let number = text.parse::<u128>().ok().filter(|_| text.bytes().all(|byte| byte.is_ascii_digit()));
        let number = number.ok_or_else(|| Reason::Invalid.status(format!("{} is no resourceVersion", quoted(text))))?;
        let revision = (number / 10_000_000_000).try_into().unwrap_or(i64::MAX);
        Ok(Self { revision, position: (number / 1_000_000 % 10_000) as u32, check: (number % 1_000_000) as u32 })
    }

    fn cursor_with(self, tag: i64) -> Option<Cursor> {
        let position = if self.position == WHOLE { u32::MAX } else { self.position };
        let is_good = self.position != UNFINISHED && [UNCHECKED, check_of(tag)].contains(&self.check);
        is_good.then_some(Cursor { revision: self.revision, position, tag })
    }

    pub async fn cursor(self, db: &Db, project: &str) -> Result<Cursor, Status> {
        let cursor = db.feed_tag(project, self.revision).await?.and_then(|tag| self.cursor_with(tag));
        cursor.ok_or_else(|| {
            Reason::CursorExpired.status("the resourceVersion is too old, or is not this fleet's; list again")
        })
    }
}

impl fmt::Display for Version {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}{:04}{:06}", self.revision, self.position, self.check)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn cursor() -> impl Strategy<Value = Cursor> {
        (prop_oneof![1..4i64, 1..i64::MAX / 2], prop_oneof![0..=2001u32, Just(u32::MAX)], any::<i64>())
            .prop_map(|(revision, position, tag)| Cursor { revision, position, tag })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(29), ..ProptestConfig::default() })]

        #[test]
        fn a_version_reads_back_only_in_its_own_history_and_sorts_as_a_number(one in cursor(), other in cursor()) {
            let [text, other_text] = [one, other].map(|cursor| Version::from(cursor).to_string());
            let read = Version::parse(&text).unwrap();
            prop_assert_eq!(read.cursor_with(one.tag), Some(one));
            prop_assert_eq!(read.cursor_with(one.tag ^ 1), None);
            prop_assert_eq!(Version::unfinished(one.revision).cursor_with(one.tag), None);
            if (one.revision, one.position) < (other.revision, other.position) {
                prop_assert!(text.parse::<u128>().unwrap() < other_text.parse().unwrap());
            }
        }
    }
}
