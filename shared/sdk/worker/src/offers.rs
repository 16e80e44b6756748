//! Which batches of work a session believes. The ingress only carries them, and is not trusted.

use std::{
    collections::{HashSet, VecDeque},
    time::Duration,
};

use bytes::Bytes;
use outrigger_identity::random;
use outrigger_proto::v1::Batch;

pub const CHALLENGE_INTERVAL: Duration = Duration::from_secs(20);
/// A batch is stale once its challenge is this old. That needs no clock but the worker's own.
const CHALLENGE_LIFETIME: Duration = Duration::from_secs(60);

struct Challenge {
    bytes: Bytes,
    made: Duration,
    /// The ids of the batches that answered it.
    seen: HashSet<Vec<u8>>,
}

pub struct Offers {
    machine_uid: String,
    /// The newest last.
    challenges: VecDeque<Challenge>,
}

impl Offers {
    pub fn new(machine_uid: String) -> Self {
        Self { machine_uid, challenges: VecDeque::new() }
    }

    /// The challenge to send now.
    pub fn challenge(&mut self, now: Duration) -> Bytes {
        if let Some(newest) = self.challenges.back().filter(|newest| now < newest.made + CHALLENGE_INTERVAL) {
            return newest.bytes.clone();
        }
        self.challenges.retain(|challenge| now < challenge.made + CHALLENGE_LIFETIME);
        let bytes = Bytes::from_owner(random::<16>());
        self.challenges.push_back(Challenge { bytes: bytes.clone(), made: now, seen: HashSet::new() });
        bytes
    }

    /// For a batch whose signature is good.
    pub fn admit(&mut self, batch: &Batch, now: Duration) -> Result<(), &'static str> {
        if batch.machine_uid != self.machine_uid {
            return Err("it is for another machine");
        }
        let fresh = self
            .challenges
            .iter_mut()
            .find(|challenge| challenge.bytes == batch.challenge && now < challenge.made + CHALLENGE_LIFETIME);
        if fresh.ok_or("it is stale")?.seen.insert(batch.id.to_vec()) { Ok(()) } else { Err("it was seen before") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_counts_once_for_this_machine_and_only_while_fresh() {
        let (mut offers, at) = (Offers::new("m".into()), Duration::from_secs);
        let batch = Batch {
            id: "1".into(),
            machine_uid: "m".into(),
            challenge: offers.challenge(at(0)),
            assignments: Vec::new(),
        };
        assert_eq!(
            offers.admit(&Batch { machine_uid: "other".into(), ..batch.clone() }, at(1)),
            Err("it is for another machine")
        );
        assert_ne!(offers.challenge(at(25)), batch.challenge);
        assert_eq!(offers.admit(&batch, at(30)), Ok(()));
        assert_eq!(offers.admit(&batch, at(31)), Err("it was seen before"));
        assert_eq!(offers.admit(&Batch { id: "2".into(), ..batch.clone() }, at(60)), Err("it is stale"));
        assert_eq!(Offers::new("m".into()).admit(&batch, at(1)), Err("it is stale"));
    }
}
