//! The latest changes of one kind, in memory, each filed under the clusters that it concerns.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use outrigger_db::feed::Cursor;

use crate::event::Entry;

/// What one watcher takes at a time, and so about all that a slow one keeps in memory.
const STEP_BYTES: usize = 1024 * 1024;
/// The lane of those who watch all clusters.
const ALL: &str = "";

/// Some changes that follow a cursor.
pub struct Changes {
    pub entries: Vec<Arc<Entry>>,
    /// There is no other up to here.
    pub through: Cursor,
    pub more: bool,
}

impl Changes {
    /// For a watcher that has listed all up to here.
    pub fn none_through(through: Cursor) -> Self {
        Self { entries: Vec::new(), through, more: true }
    }
}

/// Every change of one cluster after `floor`. So the watcher of a quiet cluster never falls behind a busy one.
struct Lane {
    floor: Cursor,
    entries: VecDeque<Arc<Entry>>,
}

pub struct Recent {
    /// Where it began.
    origin: Cursor,
    pub through: Cursor,
    lanes: HashMap<String, Lane>,
    bytes: usize,
    most_bytes: usize,
}

pub fn lanes_of(entry: &Entry) -> impl Iterator<Item = &str> {
    entry.clusters().filter(|cluster| *cluster != ALL).chain([ALL])
}

impl Recent {
    pub fn new(origin: Cursor, most_bytes: usize) -> Self {
        Self { origin, through: origin, lanes: HashMap::new(), bytes: 0, most_bytes }
    }

    pub fn append(&mut self, entries: &[Arc<Entry>], through: Cursor) {
        self.through = through;
        for entry in entries {
            self.bytes += entry.size();
            for name in lanes_of(entry) {
                let lane = self
                    .lanes
                    .entry(name.to_owned())
                    .or_insert_with(|| Lane { floor: self.origin, entries: VecDeque::new() });
                lane.entries.push_back(entry.clone());
            }
        }
        while self.bytes > self.most_bytes
            && let Some(oldest) = self.lanes.get(ALL).and_then(|lane| lane.entries.front()).cloned()
        {
            self.bytes -= oldest.size();
            for name in lanes_of(&oldest) {
                let Some(lane) = self.lanes.get_mut(name) else { continue };
                lane.floor = oldest.cursor;
                lane.entries.pop_front();
                lane.entries.shrink_to(4 * lane.entries.len());
            }
        }
    }

    /// For one cluster, or for all if that is empty. Absent if only the database has it.
    pub fn after(&self, cluster: &str, cursor: Cursor) -> Option<Changes> {
        let (through, empty) = (self.through.max(cursor), Lane { floor: self.origin, entries: VecDeque::new() });
        let lane = Some(self.lanes.get(cluster).unwrap_or(&empty)).filter(|lane| lane.floor <= cursor)?;
        let (start, mut bytes) = (lane.entries.partition_point(|entry| entry.cursor <= cursor), 0);
        let fits = |entry: &&Arc<Entry>| {
            bytes += entry.size();
            bytes - entry.size() < STEP_BYTES
        };
        let entries: Vec<_> = lane.entries.range(start..).take_while(fits).cloned().collect();
        let more = start + entries.len() < lane.entries.len();
        Some(Changes { through: entries.last().filter(|_| more).map_or(through, |last| last.cursor), entries, more })
    }
}

#[cfg(test)]
mod tests {
    use outrigger_db::{Stored, feed::Change};
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    fn entry(revision: usize, location: &str, previous: &str, bytes: usize) -> Arc<Entry> {
        let [kind, cluster, namespace, name, status, scope] = Default::default();
        let (uid, labels, generation, created_at) = (Default::default(), Default::default(), 0, std::time::UNIX_EPOCH);
        let (spec, location) = ("x".repeat(bytes), location.to_owned());
        let previous_location = Some(previous.to_owned()).filter(|previous| *previous != location);
        let resource = Stored {
            kind,
            cluster,
            namespace,
            name,
            uid,
            labels,
            generation,
            revision: 0,
            created_at,
            spec,
            status,
            location,
            scope,
        };
        let change = Change { op: "MODIFIED".into(), resource, previous_labels: None, previous_location };
        Arc::new(Entry::new((Cursor::after(revision as i64, 0), change)))
    }

    #[test]
    fn a_busy_cluster_costs_the_watcher_of_a_quiet_one_nothing() {
        let mut recent = Recent::new(Cursor::after(0, 0), 16 << 20);
        let busy: Vec<_> = (1..=20).map(|revision| entry(revision, "busy", "busy", 1 << 20)).collect();
        recent.append(&busy, Cursor::after(20, 0));
        let step = recent.after("quiet", Cursor::after(0, 0)).unwrap();
        assert!(
            step.entries.is_empty()
                && step.through.revision == 20
                && recent.after("busy", Cursor::after(0, 0)).is_none()
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), cases: 64, ..ProptestConfig::default() })]

        #[test]
        fn memory_gives_all_of_a_clusters_changes_or_none(
            changes in vec(("[ab]?", "[ab]?", 0..900_000usize), 0..40),
            (cluster, from, most) in ("[abc]?", 0..40i64, 1usize << 16..1 << 25),
        ) {
            let entries: Vec<_> = (1..).zip(&changes).map(|(revision, (now, before, bytes))| entry(revision, now, before, *bytes)).collect();
            let (mut recent, mut cursor, mut got) = (Recent::new(Cursor::after(0, 0), most), Cursor::after(from, 0), Vec::new());
            entries.chunks(3).for_each(|chunk| recent.append(chunk, chunk[chunk.len() - 1].cursor));
            let own = entries.iter().filter(|entry| entry.cursor > cursor && lanes_of(entry).any(|name| name == cluster));
            let expected: Vec<_> = own.map(|entry| entry.cursor).collect();
            prop_assert!(recent.bytes <= most);
            while let Some(step) = recent.after(&cluster, cursor) {
                got.extend(step.entries.iter().map(|entry| entry.cursor));
                cursor = step.through;
                if !step.more {
                    prop_assert_eq!(&got, &expected);
                    return Ok(());
                }
            }
            prop_assert!(got.is_empty() && !expected.is_empty());
        }
    }
}
