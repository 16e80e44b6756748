//! A limit on something that only the database can count.
//!
//! It is counted only when this replica has used up its share of the room that was left at the last count.

use std::{
    collections::HashMap,
    hash::Hash,
    time::{Duration, Instant},
};

use outrigger_db::Result;
use parking_lot::Mutex;

/// So many replicas keep to the limit together.
const SHARES: u64 = 4;
const MAX_KEYS: usize = 65_536;

/// How long what is full goes uncounted: long enough that counting takes a twentieth of the time. A count that was
/// merely held up must not let a queue run dry, so it is never longer than 30,000 runs a second would need.
fn rest(used: u64, counting_took: Duration) -> Duration {
    (20 * counting_took).min(Duration::from_micros(used * 100 / 3)).max(Duration::from_millis(100))
}

/// Each key has the whole limit.
pub struct Quota<K> {
    pub limit: u64,
    rooms: Mutex<HashMap<K, Room>>,
    counting: tokio::sync::Mutex<()>,
}

#[derive(Clone, Copy)]
struct Room {
    /// How much more this replica takes without counting.
    share: u64,
    full_until: Option<Instant>,
}

impl<K: Clone + Eq + Hash> Quota<K> {
    pub fn new(limit: u64) -> Self {
        Self { limit, rooms: Mutex::default(), counting: Default::default() }
    }

    /// Whether there is room, or nothing if it must be counted first.
    fn take_from_share(&self, key: &K, amount: u64) -> Option<bool> {
        let mut rooms = self.rooms.lock();
        if rooms.len() >= MAX_KEYS {
            rooms.clear();
        }
        // One that is new here gets little, so that a restart does not let what is full grow by much.
        let room = rooms.entry(key.clone()).or_insert(Room { share: self.limit / 100, full_until: None });
        if room.share > 0 {
            room.share = room.share.saturating_sub(amount);
            return Some(true);
        }
        room.full_until.filter(|until| Instant::now() < *until).map(|_| false)
    }

    pub fn has_seen(&self, key: &K) -> bool {
        self.rooms.lock().contains_key(key)
    }

    pub fn is_known_full(&self, key: &K) -> bool {
        self.rooms.lock().get(key).is_some_and(|room| room.share == 0 && room.full_until > Some(Instant::now()))
    }

    /// Takes the whole amount if there is any room. `used` is awaited only if a count is due.
    pub async fn take(&self, key: K, amount: u64, used: impl Future<Output = Result<u64>>) -> Result<bool> {
        if let Some(has_room) = self.take_from_share(&key, amount) {
            return Ok(has_room);
        }
        let _turn = self.counting.lock().await;
        if let Some(has_room) = self.take_from_share(&key, amount) {
            return Ok(has_room);
        }
        let began = Instant::now();
        let used = used.await?;
        let room = self.limit.saturating_sub(used);
        // Counting for each last place would cost more than what is stored does.
        let rest = (room < self.limit.div_ceil(10)).then(|| rest(used, began.elapsed()));
        let share = if rest.is_some() { room } else { room.div_ceil(SHARES) };
        let counted = Room { share: share.saturating_sub(amount), full_until: rest.map(|rest| Instant::now() + rest) };
        self.rooms.lock().insert(key, counted);
        Ok(room > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_queue_rests_in_step_with_its_count_but_not_until_it_is_empty() {
        let rests = [(90_000, 120), (90_000, 10_000), (900, 10_000), (90_000, 1)]
            .map(|(waiting, took)| rest(waiting, Duration::from_millis(took)).as_millis());
        assert_eq!(rests, [2400, 3000, 100, 100]);
    }
}
