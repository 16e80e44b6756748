//! A rollout's next step.

use std::time::Duration;

use outrigger_db::{
    owned_runs::Move,
    rollouts::{Child, Presence},
};
use outrigger_model::kinds::{Offline, Phase, Progress, Rollout};

use outrigger_orders::due_times::PAST_DEADLINE;

pub struct Situation<'a> {
    pub rollout: &'a Rollout,
    /// Why it was cancelled.
    pub stop: Option<&'a str>,
    pub past_deadline: bool,
    /// A machine that has been offline for less than this may only be reconnecting.
    pub away_after: Duration,
}

impl Situation<'_> {
    /// Counts the children that have ended into `progress`. Those that are released must come first, and all be there.
    pub fn moves(&self, progress: &mut Progress, children: &[Child]) -> Vec<(i64, Move)> {
        let (ended, open): (Vec<_>, Vec<_>) = children.iter().partition(|child| child.phase.is_final());
        for child in &ended {
            *match child.phase {
                Phase::Succeeded => &mut progress.succeeded,
                Phase::Cancelled => &mut progress.cancelled,
                Phase::Skipped => &mut progress.skipped,
                _ => &mut progress.failed,
            } += 1;
        }
        let mut moves: Vec<_> = ended.iter().map(|child| (child.run, Move::Forget)).collect();
        let (mut failures, mut under_way) = (progress.failed, open.iter().filter(|child| !child.held).count());
        for child in open {
            let has_room = self.rollout.max_parallel.is_none_or(|most| under_way < most as usize);
            let Some(next) = self.next(child, failures, has_room) else { continue };
            under_way += usize::from(next == Move::Release);
            failures += u32::from(matches!(next, Move::End(Phase::Failed, _)));
            moves.push((child.run, next));
        }
        moves
    }

    fn next(&self, child: &Child, failures: u32, has_room: bool) -> Option<Move> {
        if let Some(why) = self.stop {
            return (!child.stopping).then(|| Move::Stop(format!("its rollout was {why}")));
        }
        if child.phase != Phase::Queued {
            return None;
        }
        if !child.has_started && self.rollout.max_failures.is_some_and(|most| failures >= most.max(1)) {
            return Some(Move::End(Phase::Skipped, "its rollout had reached maxFailures".into()));
        }
        if !child.has_started && self.past_deadline {
            return Some(Move::End(Phase::Skipped, PAST_DEADLINE.into()));
        }
        if child.held && !has_room {
            return None;
        }
        let why = match child.machine {
            Presence::Online => return child.held.then_some(Move::Release),
            Presence::OfflineFor(time) if time < self.away_after => return None,
            Presence::OfflineFor(_) => "its machine is offline",
            Presence::Drained => "its machine is drained",
            Presence::Unable => "its machine cannot do this work",
            Presence::Gone => "its machine was revoked",
        };
        match self.rollout.offline.unwrap_or_default() {
            // It gives up its turn, so that it holds up no other.
            Offline::Wait if !matches!(child.machine, Presence::Gone | Presence::Unable) => {
                (!child.held && !child.offered).then_some(Move::Hold)
            }
            Offline::Skip | Offline::Wait if !child.has_started => Some(Move::End(Phase::Skipped, why.into())),
            _ => Some(Move::End(Phase::Failed, why.into())),
        }
    }

    /// How the parent ends, if all its children have.
    pub fn end(&self, progress: &Progress) -> Option<(Phase, Option<String>)> {
        let Progress { total, succeeded, failed, cancelled, skipped, .. } = *progress;
        let counts = [(failed, "failed"), (cancelled, "cancelled"), (skipped, "skipped")];
        let counts =
            counts.iter().filter(|(count, _)| *count > 0).map(|(count, how)| format!("{count} of {total} {how}"));
        let summary = Some(counts.collect::<Vec<_>>().join(", ")).filter(|text| !text.is_empty());
        (progress.ended() == total).then(|| match self.stop {
            Some(why) => (Phase::Cancelled, Some(why.into())),
            None if total == 0 => (Phase::Failed, Some("no machine matches its placement and can do its work".into())),
            None if failed + cancelled > 0 => (Phase::Failed, summary),
            None if succeeded == 0 => (Phase::Skipped, summary),
            None if skipped > 0 && self.rollout.offline != Some(Offline::Skip) => (
                Phase::Failed,
                Some(format!("{skipped} of {total} skipped; --offline skip, or offline: skip, accepts that")),
            ),
            None => (Phase::Succeeded, summary),
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::Index, test_runner::RngSeed};
    use serde_json::{from_value, json};

    use super::*;

    #[derive(Clone, Debug)]
    enum Happening {
        Step,
        Start(Index),
        End(Index, Phase),
        Machine(Index, Presence),
        Cancel,
    }

    fn happening() -> impl Strategy<Value = Happening> {
        let offline = |seconds| Presence::OfflineFor(Duration::from_secs(seconds));
        let presences =
            vec![Presence::Online, offline(1), offline(60), Presence::Drained, Presence::Unable, Presence::Gone];
        // Queued is an attempt that will be made again.
        let phases = vec![Phase::Succeeded, Phase::Failed, Phase::Lost, Phase::Queued];
        prop_oneof![
            30 => Just(Happening::Step),
            40 => any::<Index>().prop_map(Happening::Start),
            40 => (any::<Index>(), prop::sample::select(phases)).prop_map(|(at, phase)| Happening::End(at, phase)),
            15 => (any::<Index>(), prop::sample::select(presences)).prop_map(|(at, presence)| Happening::Machine(at, presence)),
            1 => Just(Happening::Cancel),
        ]
    }

    /// Does what the database does.
    fn step(situation: &Situation<'_>, progress: &mut Progress, children: &mut Vec<Child>) -> usize {
        children.sort_by_key(|child| (child.held, child.run));
        let moves = situation.moves(progress, children);
        let halted = situation.stop.is_some()
            || situation.rollout.max_failures.is_some_and(|most| progress.failed >= most.max(1));
        for (run, action) in &moves {
            let at = children.iter().position(|child| child.run == *run).unwrap();
            let child = &mut children[at];
            assert!(*action != Move::Release || child.has_started || !halted, "it went on");
            match action {
                Move::Forget => _ = children.remove(at),
                Move::Release | Move::Hold => child.held = *action == Move::Hold,
                Move::Stop(_) if child.phase == Phase::Running => child.stopping = true,
                Move::Stop(_) => (child.phase, child.held) = (Phase::Cancelled, false),
                Move::End(phase, _) => (child.phase, child.held) = (*phase, false),
                Move::MarkLate | Move::Delete => panic!("a rollout made the move {action:?}"),
            }
        }
        moves.len()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_rollout_keeps_its_bounds_and_ends_whatever_happens(
            (total, parallel, failures) in (1..8_u32, 1..4_usize, prop::option::of(0..3_u32)),
            offline in prop::sample::select(&["skip", "wait", "fail"][..]),
            happenings in prop::collection::vec(happening(), 0..80),
        ) {
            let rollout = from_value(json!({"maxParallel": parallel, "maxFailures": failures, "offline": offline})).unwrap();
            let mut situation = Situation { rollout: &rollout, stop: None, past_deadline: false, away_after: Duration::from_secs(10) };
            let mut progress: Progress = from_value(json!({"total": total})).unwrap();
            let child = Child { run: 0, held: true, phase: Phase::Queued, has_started: false, offered: false, stopping: false, machine: Presence::Online };
            let mut children: Vec<_> = (0..total.into()).map(|run| Child { run, ..child.clone() }).collect();
            for happening in happenings {
                let count = children.len();
                match happening {
                    Happening::Step => _ = step(&situation, &mut progress, &mut children),
                    Happening::Cancel => situation.stop = Some("cancelled"),
                    _ if count == 0 => {}
                    Happening::Machine(at, presence) => children[at.index(count)].machine = presence,
                    Happening::Start(at) => match &mut children[at.index(count)] {
                        child @ Child { held: false, phase: Phase::Queued, .. } => (child.phase, child.has_started) = (Phase::Running, true),
                        _ => continue,
                    },
                    Happening::End(at, phase) => match &mut children[at.index(count)] {
                        child @ Child { phase: Phase::Running, stopping: false, .. } => child.phase = phase,
                        _ => continue,
                    },
                }
                prop_assert!(children.iter().filter(|child| !child.held && !child.phase.is_final()).count() <= parallel);
                prop_assert_eq!(situation.end(&progress).is_some(), children.is_empty());
            }
            // Once the machines are back and finish their work, it ends, and never steps on the spot.
            for _ in 0..2 * total + 2 {
                for child in &mut children {
                    child.machine = Presence::Online;
                    if !child.held && !child.phase.is_final() {
                        child.phase = Phase::Succeeded;
                    }
                }
                prop_assert_eq!(children.is_empty(), step(&situation, &mut progress, &mut children) == 0);
            }
            let (phase, _) = situation.end(&progress).unwrap();
            prop_assert!(phase != Phase::Succeeded || (progress.failed, situation.stop) == (0, None));
            prop_assert!(phase != Phase::Succeeded || progress.skipped == 0 || offline == "skip");
        }
    }
}
