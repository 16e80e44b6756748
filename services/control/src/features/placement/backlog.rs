//! The limit on the runs that wait in one lane. Without it, callers who are quicker than the machines would fill the
//! database, and their writes would take its time from the runs.
//!
//! A lane is counted only when this replica has used up its share of the room that was left at the last count.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use outrigger_db::{Db, apply::Item};
use outrigger_proto::retry_later;
use parking_lot::Mutex;
use tonic::Status;
use uuid::Uuid;

/// So many replicas keep to the limit together.
const SHARES: u64 = 4;
const RETRY_AFTER: Duration = Duration::from_secs(1);
const MAX_LANES: usize = 65_536;

/// How long a full lane goes uncounted: long enough that counting takes a twentieth of the time. A count that was
/// merely held up must not let the lane run dry, so it is never longer than 30,000 runs a second would need.
fn rest(waiting: u64, counting_took: Duration) -> Duration {
    (20 * counting_took).min(Duration::from_micros(waiting * 100 / 3)).max(Duration::from_millis(100))
}

pub struct Backlog {
    db: Db,
    limit: u64,
    lanes: Mutex<HashMap<Uuid, Lane>>,
    counting: tokio::sync::Mutex<()>,
}

#[derive(Clone, Copy)]
struct Lane {
    /// How many more runs this replica takes without counting.
    share: u64,
    full_until: Option<Instant>,
}

impl Backlog {
    pub fn new(db: &Db, limit: u64) -> Self {
        Self { db: db.clone(), limit, lanes: Mutex::default(), counting: Default::default() }
    }

    /// Whether the runs may be queued, or nothing if the lane must be counted first.
    fn take(&self, lane: Uuid, runs: u64) -> Option<bool> {
        let mut lanes = self.lanes.lock();
        if lanes.len() >= MAX_LANES {
            lanes.clear();
        }
        // One that is new here gets little, so that a restart does not let a full lane grow by much.
        let lane = lanes.entry(lane).or_insert(Lane { share: self.limit / 100, full_until: None });
        if lane.share > 0 {
            lane.share = lane.share.saturating_sub(runs);
            return Some(true);
        }
        lane.full_until.filter(|until| Instant::now() < *until).map(|_| false)
    }

    async fn has_room(&self, lane: Uuid, runs: u64) -> Result<bool, Status> {
        if let Some(has_room) = self.take(lane, runs) {
            return Ok(has_room);
        }
        let _turn = self.counting.lock().await;
        if let Some(has_room) = self.take(lane, runs) {
            return Ok(has_room);
        }
        let began = Instant::now();
        let waiting = self.db.queued_in(lane, self.limit).await?;
        let room = self.limit - waiting;
        // Counting for each last place would cost more than the runs do.
        let rest = (room < self.limit.div_ceil(10)).then(|| rest(waiting, began.elapsed()));
        let share = if rest.is_some() { room } else { room.div_ceil(SHARES) };
        let counted = Lane { share: share.saturating_sub(runs), full_until: rest.map(|rest| Instant::now() + rest) };
        self.lanes.lock().insert(lane, counted);
        Ok(room > 0)
    }

    fn refusal(&self) -> Status {
        let why = format!("the queue is full: its limit is {} runs that wait for the same machines", self.limit);
        retry_later(why, RETRY_AFTER)
    }

    /// Judges a call by its first run, so that under overload a refusal costs little.
    pub fn refuse_early(&self, lane: Uuid) -> Result<(), Status> {
        if self.take(lane, 0) == Some(false) { Err(self.refusal()) } else { Ok(()) }
    }

    /// A call is taken whole while there is any room, or if it only repeats runs that are stored.
    pub async fn admit(&self, project: &str, items: &[Item]) -> Result<(), Status> {
        let mut lanes = HashMap::<_, Vec<_>>::new();
        for item in items {
            item.run.and_then(|run| run.lane).inspect(|lane| lanes.entry(*lane).or_default().push(item.name.as_str()));
        }
        for (lane, runs) in lanes {
            if !self.has_room(lane, runs.len() as u64).await? && !self.db.has_runs(project, &runs).await? {
                return Err(self.refusal());
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_lane_rests_in_step_with_its_count_but_not_until_it_is_empty() {
        let rests = [(90_000, 120), (90_000, 10_000), (900, 10_000), (90_000, 1)]
            .map(|(waiting, took)| rest(waiting, Duration::from_millis(took)).as_millis());
        assert_eq!(rests, [2400, 3000, 100, 100]);
    }
}
