//! Which seat has seen how much of a prompt. Only salted hashes of its chunks are kept.

use std::{
    collections::HashMap,
    hash::{BuildHasher, Hasher, RandomState},
};

use bytes::Bytes;
use parking_lot::Mutex;

use super::generations::Generations;
use crate::slots::SeatId;

const CHUNK_BYTES: usize = 256;
/// The first MiB of a prompt tells it from others.
const MAX_CHUNKS: usize = 4096;
/// In each of two generations: 100 MB of prompts, in less than 5 MB.
const CHUNKS: usize = 400_000;
/// So many requests for each seat count as recent.
const RECENT: f32 = 64.0;
/// A count is taken to be above the mean by its share of the mean, or of this.
const LEAST_MEAN: f32 = 8.0;
/// Less than any real difference. It breaks ties, or all new prompts would go to one seat.
const JITTER: f32 = 1e-4;

/// The hash of a prompt up to the end of each chunk.
pub struct Chain(Vec<u64>);

struct State {
    seen: Generations<u64, ()>,
    /// The requests that each seat has served lately.
    recent: Generations<u64, f32>,
}

pub struct Prefixes {
    salt: RandomState,
    state: Mutex<State>,
}

impl Default for Prefixes {
    fn default() -> Self {
        let state = State { seen: Generations::new(CHUNKS), recent: Generations::new(CHUNKS / 8) };
        Self { salt: RandomState::new(), state: Mutex::new(state) }
    }
}

impl Prefixes {
    pub fn chain(&self, texts: &[Bytes]) -> Chain {
        let mut hasher = self.salt.build_hasher();
        let link = |chunk: &[u8]| {
            hasher.write(chunk);
            hasher.finish()
        };
        Chain(texts.iter().flat_map(|text| text.chunks(CHUNK_BYTES)).take(MAX_CHUNKS).map(link).collect())
    }

    /// The share of the prompt that each seat has seen. A conversation that only begins has at most a common start there,
    /// which another seat soon has too. So it avoids the seats that have lately had more than their part.
    pub fn affinities(&self, chain: &Chain, goes_on: bool, model: &str, seats: &[SeatId]) -> HashMap<SeatId, f32> {
        let keys: Vec<_> = seats.iter().map(|seat| self.salt.hash_one((seat, model))).collect();
        let state = self.state.lock();
        let recent = |key: &u64| state.recent.get(key).copied().unwrap_or_default();
        let mean = keys.iter().map(recent).sum::<f32>() / keys.len() as f32;
        let affinity = |key: &u64| {
            let seen = chain.0.partition_point(|link| state.seen.get(&(link ^ key)).is_some());
            let excess = if goes_on { 0.0 } else { (recent(key) - mean).max(0.0) / mean.max(LEAST_MEAN) };
            seen as f32 / chain.0.len().max(1) as f32 - 3.0 * excess + JITTER * rand::random::<f32>()
        };
        seats.iter().cloned().zip(keys.iter().map(affinity)).collect()
    }

    /// One of these seats has served it.
    pub fn note(&self, chain: &Chain, model: &str, seats: &[SeatId], chosen: &SeatId) {
        let key_of = |seat| self.salt.hash_one((seat, model));
        let (key, decay) = (key_of(chosen), 1.0 - 1.0 / (RECENT * seats.len() as f32));
        let mut state = self.state.lock();
        state.seen.extend(chain.0.iter().map(|link| (link ^ key, ())));
        let count = |own| (own, state.recent.get(&own).map_or(0.0, |count| count * decay) + f32::from(own == key));
        let counts: Vec<_> = seats.iter().map(key_of).map(count).collect();
        state.recent.extend(counts.into_iter());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conversations_stay_where_they_began_and_a_common_start_does_not_pile_them_up() {
        let prefixes = Prefixes::default();
        let seats = [1, 2, 3, 4].map(|it| SeatId { machine: uuid::Uuid::from_u128(it), provider: "p".into() });
        let ask = |text: &str, goes_on| {
            let chain = prefixes.chain(&[Bytes::copy_from_slice(text.as_bytes())]);
            let affinities = prefixes.affinities(&chain, goes_on, "m", &seats);
            let chosen =
                (0..4).max_by(|one, other| affinities[&seats[*one]].total_cmp(&affinities[&seats[*other]])).unwrap();
            prefixes.note(&chain, "m", &seats, &seats[chosen]);
            chosen
        };
        let mut conversations = [0; 4];
        for number in 0..200 {
            let mut text = "system ".repeat(1000) + &format!("{number} ").repeat(300);
            let first = ask(&text, false);
            for _ in 0..3 {
                text += &"answer ".repeat(50);
                assert_eq!(ask(&text, true), first);
            }
            conversations[first] += 1;
        }
        assert!(conversations.iter().all(|count| (40..=60).contains(count)), "{conversations:?}");
    }

    #[test]
    fn what_was_not_seen_for_long_is_forgotten() {
        let mut seen = Generations::new(4);
        (0..3).for_each(|round| seen.extend([(0, ()), (round + 1, ())].into_iter()));
        assert_eq!([0, 1, 3].map(|key| seen.get(&key).is_some()), [true, true, true]);
        (3..9).for_each(|round| seen.extend([(0, ()), (round + 1, ())].into_iter()));
        assert_eq!([0, 1, 9].map(|key| seen.get(&key).is_some()), [true, false, true]);
    }
}
