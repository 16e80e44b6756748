//! What placement knows, and what it decides from that: which lanes have runs, and which sessions have room.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap, HashSet},
    sync::Arc,
    time::SystemTime,
};

use bytes::Bytes;
use outrigger_db::{
    machines::Worker,
    queue::{Claim, Offer},
};
use outrigger_identity::sha256;
use outrigger_model::{
    Capability,
    kinds::{Concurrency, Placement, RunSpec, Work, to_json},
};
use outrigger_proto::internal::v1::Want;
use uuid::Uuid;

const RUNS_PER_ROUND: usize = 512;
const MAX_EMPTIED: usize = 16_384;

/// What the runs of one lane need. A lane that no worker fits holds up no other.
#[derive(Debug)]
pub struct Need {
    pub lane: Uuid,
    project: String,
    priority: i32,
    placement: Placement,
    work: Work,
    capabilities: Vec<Capability>,
    concurrency: Option<Concurrency>,
}

impl Need {
    pub fn of(project: &str, spec: &RunSpec) -> Self {
        let mut key = to_json(&(project, spec.priority, &spec.placement, spec.work(), &spec.concurrency));
        key.extend(spec.capabilities().iter().map(|capability| format!(" {capability}")));
        let hash = sha256(key.as_bytes());
        Self::in_lane(Uuid::from_bytes(std::array::from_fn(|index| hash[index])), project, spec)
    }

    /// For a run that has its lane already, perhaps from another release.
    pub fn in_lane(lane: Uuid, project: &str, spec: &RunSpec) -> Self {
        Self {
            lane,
            project: project.to_owned(),
            priority: spec.priority,
            placement: spec.placement.clone(),
            work: spec.work(),
            capabilities: spec.capabilities(),
            concurrency: spec.concurrency.clone(),
        }
    }

    fn fits(&self, worker: &Worker) -> bool {
        !worker.site.drained
            && worker.project == self.project
            && worker.status.can(&self.work)
            && worker.status.lacks(&self.capabilities).is_none()
            && self.placement.matches(&worker.site)
    }

    fn claim(&self, sessions: Vec<i64>) -> Claim {
        let (key, key_limit) = self.concurrency.as_ref().map(|it| (it.key.clone(), i64::from(it.limit))).unzip();
        Claim {
            lane: self.lane,
            sessions,
            project: self.project.clone(),
            key,
            key_limit: key_limit.unwrap_or_default(),
        }
    }
}

/// A lane that may have runs.
struct Lane {
    need: Arc<Need>,
    /// No later than its first run's.
    due: SystemTime,
    /// Where its live rows begin, if a claim or a survey has shown that. A run that returns to its old place asks for a survey.
    floor: Option<SystemTime>,
    /// The earliest of the runs that came since the last claim ended. The one under way may not see them.
    unseen: Option<SystemTime>,
    /// A guess at how many it has.
    expected: usize,
    /// Counts arrivals, so that a lane is not taken for empty when one came during the claim.
    arrivals: u64,
}

struct Seat {
    stream: u64,
    credit: u32,
    challenge: Bytes,
    /// Absent until it is loaded.
    worker: Option<Arc<Worker>>,
}

#[derive(Default)]
pub struct Board {
    lanes: HashMap<Uuid, Lane>,
    /// The floors of lanes that ran empty. A new run's own time would be no floor, since a retry may have come due before it.
    emptied: HashMap<Uuid, SystemTime>,
    seats: HashMap<i64, Seat>,
    /// Has every seat that is not loaded, so that no round must look at the others.
    unloaded: HashSet<i64>,
}

#[derive(Default)]
pub struct Plan {
    pub claims: Vec<Claim>,
    /// For each claim, where its live rows begin. Runs with a key keep a strict order, so their lanes have none.
    pub floors: Vec<Option<SystemTime>>,
    /// Each session of the claims, with the revision of its Machine.
    pub chosen: Vec<(i64, i64)>,
    /// For each claim.
    arrivals: Vec<u64>,
}

/// Offers for one session.
pub struct Delivery {
    pub stream: u64,
    pub session: i64,
    pub challenge: Bytes,
    pub worker: Arc<Worker>,
    pub offers: Vec<Offer>,
}

impl Board {
    pub fn queued(&mut self, need: Arc<Need>, due: SystemTime) {
        let floor = self.emptied.remove(&need.lane);
        let lane =
            self.lanes.entry(need.lane).or_insert(Lane { need, due, floor, unseen: None, expected: 0, arrivals: 0 });
        lane.unseen = Some(lane.unseen.map_or(due, |unseen| unseen.min(due)));
        lane.floor = lane.floor.map(|floor| floor.min(due));
        lane.expected += 1;
        lane.arrivals += 1;
    }

    /// A survey has found a lane's first run.
    pub fn begins_at(&mut self, lane: Uuid, due: SystemTime) {
        self.lanes.entry(lane).and_modify(|lane| (lane.due, lane.floor) = (due, Some(due)));
    }

    pub fn lanes(&self) -> Vec<Uuid> {
        self.lanes.keys().copied().collect()
    }

    pub fn want(&mut self, stream: u64, want: Want) {
        if want.closed {
            self.seats.remove(&want.session);
            return;
        }
        let seat =
            self.seats.entry(want.session).or_insert(Seat { stream, credit: 0, challenge: Bytes::new(), worker: None });
        self.unloaded.extend(seat.worker.is_none().then_some(want.session));
        // Credit that came on an earlier stream has been asked for again.
        let kept = if seat.stream == stream { seat.credit } else { 0 };
        // The copy lets go of the buffer that the message came in.
        (seat.stream, seat.credit, seat.challenge) =
            (stream, kept.saturating_add(want.credit), Bytes::copy_from_slice(&want.challenge));
    }

    pub fn detach(&mut self, stream: u64) {
        self.seats.retain(|_, seat| seat.stream != stream);
    }

    /// `(session, the revision that we have)` for those that are not loaded, or for all.
    pub fn sessions_to_load(&mut self, all: bool) -> Vec<(i64, i64)> {
        self.unloaded.retain(|session| self.seats.get(session).is_some_and(|seat| seat.worker.is_none()));
        if !all {
            return self.unloaded.iter().map(|session| (*session, 0)).collect();
        }
        self.seats.iter().map(|(session, seat)| (*session, seat.worker.as_ref().map_or(0, |it| it.revision))).collect()
    }

    pub fn loaded(&mut self, workers: Vec<(i64, Option<Worker>)>) {
        for (session, worker) in workers {
            match worker {
                Some(worker) => _ = self.seats.entry(session).and_modify(|seat| seat.worker = Some(Arc::new(worker))),
                None => _ = self.seats.remove(&session),
            }
        }
    }

    /// Its Machine cannot be read, so it fits no run. It is read again whenever all sessions are.
    pub fn unreadable(&mut self, session: i64) {
        self.loaded(vec![(session, Some(Worker::default()))]);
    }

    pub fn stale(&mut self, sessions: &[i64]) {
        self.unloaded.extend(sessions);
        for session in sessions {
            self.seats.entry(*session).and_modify(|seat| seat.worker = None);
        }
    }

    /// Gives lanes their turn by priority and then by age, and each run to the fitting session with the most room.
    pub fn plan(&self) -> Plan {
        let mut plan = Plan::default();
        if self.lanes.is_empty() {
            return plan;
        }
        let with_room = self.seats.iter().filter(|(_, seat)| seat.credit > 0);
        let mut free: Vec<(i64, u32, &Worker)> =
            with_room.filter_map(|(session, seat)| Some((*session, seat.credit, seat.worker.as_deref()?))).collect();
        if free.is_empty() {
            return plan;
        }
        free.sort_by_key(|(_, _, worker)| &worker.project);
        let mut room: Vec<u32> = free.iter().map(|(_, credit, _)| *credit).collect();
        // A rollout makes a lane for each machine, and each must not look at every session.
        let mut by_name = None;
        // The lanes of one project cost the others nothing: not a look at their sessions, nor their share of a round.
        let mut projects = HashMap::new();
        for (index, (_, _, worker)) in free.iter().enumerate() {
            projects.entry(worker.project.as_str()).or_insert((index..index, RUNS_PER_ROUND)).0.end = index + 1;
        }
        let mut lanes: Vec<_> = self.lanes.values().filter(|lane| projects.contains_key(&*lane.need.project)).collect();
        lanes.sort_unstable_by_key(|lane| (Reverse(lane.need.priority), lane.due));

        for Lane { need, floor, expected, arrivals, .. } in lanes {
            let Some((own, left @ 1..)) = projects.get_mut(&*need.project) else { continue };
            let candidates = match &need.placement.machine {
                None => own.clone(),
                Some(name) => {
                    let index = |(index, (_, _, worker)): (usize, &(i64, u32, &'_ Worker))| {
                        (format!("{}/{}", worker.project, worker.site.name), index)
                    };
                    let by_name =
                        by_name.get_or_insert_with(|| free.iter().enumerate().map(index).collect::<HashMap<_, _>>());
                    by_name.get(&format!("{}/{name}", need.project)).map_or(0..0, |index| *index..index + 1)
                }
            };
            let fitting = candidates.filter(|index| room[*index] > 0 && need.fits(free[*index].2));
            let mut roomiest: BinaryHeap<_> = fitting.map(|index| (room[index], Reverse(index))).collect();
            let mut sessions = Vec::new();
            // One more than expected, so that a short answer shows the lane to be empty.
            while sessions.len() < (*left).min(expected + 1)
                && let Some((_, Reverse(index))) = roomiest.pop()
            {
                sessions.push(free[index].0);
                room[index] -= 1;
                roomiest.extend((room[index] > 0).then_some((room[index], Reverse(index))));
            }
            if sessions.is_empty() {
                continue;
            }
            *left -= sessions.len();
            plan.claims.push(need.claim(sessions));
            plan.floors.push(floor.filter(|_| need.concurrency.is_none()));
            plan.arrivals.push(*arrivals);
            // This lane may hold more than we expect, so the lanes below it must leave its sessions for the next round.
            roomiest.into_iter().for_each(|(_, Reverse(index))| room[index] = 0);
        }
        let used: HashSet<_> = plan.claims.iter().flat_map(|claim| &claim.sessions).collect();
        plan.chosen = free
            .iter()
            .filter(|(session, ..)| used.contains(session))
            .map(|(session, _, worker)| (*session, worker.revision))
            .collect();
        plan
    }

    /// For assignments that are being sent. An offer that never is costs no credit.
    pub fn spend(&mut self, session: i64, assignments: u32) {
        self.seats.entry(session).and_modify(|seat| seat.credit = seat.credit.saturating_sub(assignments));
    }

    /// Takes in what the database gave for a plan.
    pub fn placed(&mut self, plan: &Plan, offers: Vec<Offer>) -> Vec<Delivery> {
        let mut taken: HashMap<Uuid, (usize, SystemTime)> = HashMap::new();
        let mut by_session: HashMap<i64, Vec<Offer>> = HashMap::new();
        for offer in offers {
            let (count, due) = taken.entry(offer.lane).or_insert((0, offer.due));
            (*count, *due) = (*count + 1, offer.due.max(*due));
            by_session.entry(offer.session).or_default().push(offer);
        }
        for (claim, arrivals) in plan.claims.iter().zip(&plan.arrivals) {
            let Some(lane) = self.lanes.get_mut(&claim.lane) else { continue };
            let (count, due) = taken.get(&claim.lane).copied().unwrap_or((0, lane.due));
            let unseen = lane.unseen.take().filter(|_| lane.arrivals > *arrivals);
            (lane.due, lane.floor) =
                (due, if count > 0 { Some(unseen.map_or(due, |it| it.min(due))) } else { lane.floor });
            lane.expected = if count == claim.sessions.len() {
                lane.expected.saturating_sub(count).max(2 * count)
            } else {
                (lane.arrivals - arrivals) as usize
            };
            if lane.expected == 0 {
                if self.emptied.len() >= MAX_EMPTIED {
                    self.emptied.clear();
                }
                self.emptied.extend(lane.floor.map(|floor| (claim.lane, floor)));
                self.lanes.remove(&claim.lane);
            }
        }
        let deliveries = by_session.into_iter().filter_map(|(session, offers)| {
            let seat = self.seats.get(&session)?;
            Some(Delivery {
                stream: seat.stream,
                session,
                challenge: seat.challenge.clone(),
                worker: seat.worker.clone()?,
                offers,
            })
        });
        deliveries.collect()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use outrigger_model::kinds::Site;
    use serde_json::{Value, from_value, json};

    use super::*;

    /// Sessions 1, 2, … on machines m1, m2, … of project p, with these many free slots.
    fn board(credits: &[u32]) -> Board {
        let mut board = Board::default();
        for (session, credit) in (1..).zip(credits) {
            board.want(1, Want { session, credit: *credit, ..Want::default() });
            let site = Site { name: format!("m{session}"), ..Site::default() };
            let worker = Worker {
                project: "p".into(),
                site,
                status: from_value(json!({"commands": true})).unwrap(),
                ..Worker::default()
            };
            board.loaded(vec![(session, Some(worker))]);
        }
        board
    }

    fn queue(board: &mut Board, project: &str, spec: Value, count: usize, second: u64) -> Uuid {
        let need = Arc::new(Need::of(project, &from_value(spec).unwrap()));
        (0..count).for_each(|_| board.queued(need.clone(), SystemTime::UNIX_EPOCH + Duration::from_secs(second)));
        need.lane
    }

    fn claims(board: &Board) -> Vec<(Uuid, Vec<i64>)> {
        board.plan().claims.into_iter().map(|claim| (claim.lane, claim.sessions)).collect()
    }

    #[test]
    fn runs_spread_by_free_slots() {
        let mut board = board(&[2, 6]);
        queue(&mut board, "p", json!({}), 5, 0);
        let sessions = &board.plan().claims[0].sessions;
        assert_eq!((&sessions[..4], sessions.iter().filter(|session| **session == 1).count()), (&[2; 4][..], 1));
    }

    #[test]
    fn a_higher_priority_goes_first_and_then_the_older() {
        let mut board = board(&[1]);
        let older = queue(&mut board, "p", json!({"placement": {"machine": "m1"}}), 1, 1);
        queue(&mut board, "p", json!({}), 1, 2);
        assert_eq!(claims(&board), [(older, vec![1])]);
        let urgent = queue(&mut board, "p", json!({"priority": 1}), 1, 3);
        assert_eq!(claims(&board), [(urgent, vec![1])]);
    }

    #[test]
    fn a_lane_that_fits_no_worker_holds_up_no_other() {
        let mut board = board(&[1]);
        queue(&mut board, "other-project", json!({"priority": 9}), 1, 0);
        queue(&mut board, "p", json!({"priority": 9, "handler": "h"}), 1, 0);
        queue(&mut board, "p", json!({"priority": 9, "placement": {"machine": "away"}}), 1, 0);
        let lane = queue(&mut board, "p", json!({}), 1, 5);
        assert_eq!(claims(&board), [(lane, vec![1])]);
    }

    #[test]
    fn urgent_runs_of_one_project_leave_another_its_turn() {
        let mut board = board(&[4096, 1]);
        let status = from_value(json!({"commands": true})).unwrap();
        board.loaded(vec![(2, Some(Worker { project: "q".into(), status, ..Worker::default() }))]);
        let urgent = queue(&mut board, "p", json!({"priority": 9}), 4096, 0);
        let other = queue(&mut board, "q", json!({}), 1, 5);
        assert_eq!(claims(&board), [(urgent, vec![1; RUNS_PER_ROUND]), (other, vec![2])]);
    }

    #[test]
    fn a_run_goes_only_to_a_worker_that_has_declared_what_it_needs() {
        let mut board = board(&[4, 1]);
        let handler = "outrigger.dev/embedded.v2";
        for (session, capabilities) in [(1, json!(["something-newer"])), (2, json!(["architecture-states"]))] {
            let status = from_value(json!({"handlers": [handler], "capabilities": capabilities})).unwrap();
            board.loaded(vec![(session, Some(Worker { project: "p".into(), status, ..Worker::default() }))]);
        }
        let lane = queue(&mut board, "p", json!({"handler": handler}), 3, 0);
        assert_eq!(claims(&board), [(lane, vec![2])]);
    }

    #[test]
    fn a_claim_begins_where_the_last_one_ended_until_an_older_run_is_known() {
        let (mut board, at) = (board(&[1]), |second| SystemTime::UNIX_EPOCH + Duration::from_secs(second));
        let lane = queue(&mut board, "p", json!({}), 3, 5);
        let plan = board.plan();
        assert_eq!(plan.floors, [None]);
        let (run, spec, fence) = Default::default();
        board.placed(
            &plan,
            vec![Offer { session: 1, lane, due: at(7), fence, run, spec, traceparent: None, job: None }],
        );
        assert_eq!(board.plan().floors, [Some(at(7))]);
        // It runs empty, and a retry that is due at 8 must not be passed by a new run.
        board.placed(&board.plan(), Vec::new());
        assert!(board.lanes().is_empty());
        queue(&mut board, "p", json!({}), 1, 9);
        assert_eq!(board.plan().floors, [Some(at(7))]);
        queue(&mut board, "p", json!({}), 1, 6);
        assert_eq!(board.plan().floors, [Some(at(6))]);
        // A run that commits during a claim may be older than one that the claim took, so the oldest since the last claim counts.
        let (plan, (run, spec, fence)) = (board.plan(), Default::default());
        queue(&mut board, "p", json!({}), 1, 8);
        board.placed(
            &plan,
            vec![Offer { session: 1, lane, due: at(9), fence, run, spec, traceparent: None, job: None }],
        );
        assert_eq!(board.plan().floors, [Some(at(6))]);
        board.begins_at(lane, at(2));
        assert_eq!(board.plan().floors, [Some(at(2))]);
        let keyed = queue(&mut board, "p", json!({"priority": 1, "concurrency": {"key": "k"}}), 1, 9);
        board.begins_at(keyed, at(9));
        assert_eq!(board.plan().floors, [None]);
    }

    #[test]
    fn an_empty_lane_is_forgotten_unless_a_run_came_during_the_claim() {
        let mut board = board(&[4]);
        let lane = queue(&mut board, "p", json!({}), 1, 0);
        let plan = board.plan();
        queue(&mut board, "p", json!({}), 1, 1);
        board.placed(&plan, Vec::new());
        assert_eq!(board.lanes(), [lane]);
        let plan = board.plan();
        board.placed(&plan, Vec::new());
        assert!(board.lanes().is_empty());
    }
}
