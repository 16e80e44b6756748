//! Judges what watchers were sent, by what writers were told.

use std::collections::{BTreeMap, HashMap};

use outrigger_client::{Event, EventType};

/// An acknowledged write. Each key has one writer, and each write changes something.
#[derive(Clone, Debug)]
pub struct Write {
    pub revision: i64,
    pub cluster: String,
    pub name: String,
    /// Its `team` label and its spec. Absent if it was deleted.
    pub value: Option<(String, u64)>,
}

/// All that one watch gave, from its initial list on. Empty parts of its filter do not narrow.
#[derive(Clone, Debug)]
pub struct Watched {
    pub cluster: &'static str,
    pub team: &'static str,
    pub events: Vec<Event>,
}

/// A cluster, a name, what happened, and the spec afterwards.
type Change = (String, String, EventType, Option<u64>);

fn change(event: &Event) -> Option<Change> {
    let object = event.object.as_ref()?;
    let spec = object.spec.as_u64().filter(|_| event.r#type != EventType::Deleted);
    Some((event.cluster.clone()?, object.metadata.name.clone(), event.r#type, spec))
}

impl Watched {
    /// Its list if that was read at `start`, and then the changes of each revision.
    fn due(&self, writes: &[&Write], start: i64) -> BTreeMap<i64, Vec<Change>> {
        let (mut state, mut due) = (HashMap::new(), BTreeMap::<i64, Vec<Change>>::from([(start, Vec::new())]));
        for write in writes.iter().filter(|write| ["", &write.cluster].contains(&self.cluster)) {
            let now = write.value.as_ref().filter(|(team, _)| ["", team].contains(&self.team)).map(|(_, spec)| *spec);
            let r#type = match (state.insert((&write.cluster, &write.name), now).flatten(), now) {
                (None, None) => continue,
                (Some(_), Some(_)) if write.revision > start => EventType::Modified,
                (_, Some(_)) => EventType::Added,
                (Some(_), None) => EventType::Deleted,
            };
            let changes = due.entry(write.revision.max(start)).or_default();
            changes.retain(|(cluster, name, ..)| (cluster, name) != (&write.cluster, &write.name));
            changes.extend(
                (write.revision > start || now.is_some())
                    .then(|| (write.cluster.clone(), write.name.clone(), r#type, now)),
            );
        }
        due.retain(|_, changes| !changes.is_empty());
        due
    }

    fn check(&self, writes: &[&Write]) -> Result<(), String> {
        let start = self.events.iter().find(|event| event.initial_events_end).ok_or("its list never ended")?.revision;
        let (mut due, mut is_listing) = (self.due(writes, start), true);
        for event in &self.events {
            let (revision, earliest) = (event.revision, due.first_key_value().map(|(revision, _)| *revision));
            let Some(change) = change(event) else {
                if earliest.is_some_and(|earliest| earliest <= revision) {
                    return Err(format!("the bookmark at {revision} lies: {:?} had not come", due.first_key_value()));
                }
                is_listing = false;
                continue;
            };
            let own = due.get_mut(&revision).filter(|_| event.initial == is_listing);
            let Some((index, own)) = own.and_then(|own| Some((own.iter().position(|due| *due == change)?, own))) else {
                return Err(format!("{change:?} at {revision} came twice, or never happened"));
            };
            own.swap_remove(index);
            if own.is_empty() {
                due.remove(&revision);
            }
            if earliest != Some(revision) {
                return Err(format!("{change:?} at {revision} came out of order, or after a gap at {earliest:?}"));
            }
        }
        due.first_key_value().map_or(Ok(()), |missing| Err(format!("it ends with a gap: {missing:?}")))
    }
}

/// Writers cannot know the order within a revision, but the watchers must agree on it.
pub fn check_watches(writes: &[Write], watches: &[Watched]) -> Result<(), String> {
    let (mut writes, mut orders): (Vec<_>, _) = (writes.iter().collect(), HashMap::new());
    writes.sort_by_key(|write| write.revision);
    for (index, watched) in watches.iter().enumerate() {
        watched.check(&writes).map_err(|fault| format!("watch {index}: {fault}"))?;
        let changes: Vec<_> = watched
            .events
            .iter()
            .filter(|event| !event.initial)
            .filter_map(|event| Some((event.revision, change(event)?)))
            .collect();
        for revision in changes.chunk_by(|one, other| one.0 == other.0) {
            let keys: Vec<_> = revision
                .iter()
                .map(|(revision, (cluster, name, ..))| (*revision, cluster.clone(), name.clone()))
                .collect();
            for (earlier, later) in (0..keys.len()).flat_map(|later| (0..later).map(move |earlier| (earlier, later))) {
                orders.insert((keys[earlier].clone(), keys[later].clone()), index);
                if let Some(other) = orders.get(&(keys[later].clone(), keys[earlier].clone())) {
                    return Err(format!("watches {other} and {index} disagree on the order of revision {}", keys[0].0));
                }
            }
        }
    }
    Ok(())
}
