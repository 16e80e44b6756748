use proptest::{prelude::*, sample::Index, test_runner::RngSeed};
use serde_json::{Value, from_value, json};

use super::*;

/// Does what the driver and the database do. Each `forEach` has three items.
struct World {
    workflow: WorkflowRun,
    graph: Graph,
    statuses: Vec<StepStatus>,
    runs: Vec<StepRun>,
    /// Each step, with its item.
    started: Vec<(usize, Option<usize>)>,
    stop: Option<&'static str>,
    timed_out: Option<Duration>,
    end: Option<Phase>,
}

impl World {
    fn new(steps: Value) -> Self {
        let workflow: WorkflowRun = from_value(json!({"steps": steps})).unwrap();
        let statuses = workflow.steps.iter().map(|step| StepStatus::pending(&step.name)).collect();
        let graph = Graph::of(&workflow.steps).unwrap();
        Self {
            workflow,
            graph,
            statuses,
            runs: Vec::new(),
            started: Vec::new(),
            stop: None,
            timed_out: None,
            end: None,
        }
    }

    fn look(&mut self) {
        let Self { workflow, graph, statuses, runs, started, .. } = self;
        let situation =
            Situation { workflow, graph, stop: self.stop, timed_out: self.timed_out, now: SystemTime::UNIX_EPOCH };
        let before = statuses.clone();
        let Decision { moves, starts } = situation.decide(statuses, runs);
        assert!(before.iter().zip(&*statuses).all(|(before, now)| !before.phase.is_final() || before == now));
        for (run, next) in moves {
            let at = runs.iter().position(|own| own.run == run).unwrap();
            match next {
                Move::Forget => drop(runs.remove(at)),
                Move::Stop(_) if runs[at].phase == Phase::Running => runs[at].stopping = true,
                Move::Stop(_) => runs[at].phase = Phase::Cancelled,
                other => panic!("a workflow made the move {other:?}"),
            }
        }
        for Start { step, next, room } in starts {
            let own = &workflow.steps[step];
            assert!(graph.ancestors[step].iter().all(|before| statuses[*before].phase.is_final()), "it started early");
            assert!(own.when == When::Always || self.stop.is_none(), "it started after a cancel");
            assert!(
                own.when != When::Success
                    || graph.needs[step].iter().all(|need| statuses[*need].phase == StepPhase::Succeeded)
            );
            let items: Vec<_> =
                if own.for_each.is_some() { (next..3).take(room).map(Some).collect() } else { vec![None] };
            statuses[step].phase = StepPhase::Running;
            if own.for_each.is_some() {
                statuses[step].items.get_or_insert_default().total = 3;
            }
            for item in items {
                assert!(!started.contains(&(step, item)), "it ran twice");
                started.push((step, item));
                runs.push(StepRun { run: started.len() as i64, step, item, ..StepRun::default() });
            }
            assert!(runs.iter().filter(|run| run.step == step).count() <= own.max_parallel());
        }
        self.end = situation.end(statuses).map(|(phase, _)| phase);
        assert!(self.end.is_none() || runs.is_empty(), "it left a run behind");
    }

    /// Each run that has not been stopped ends as `how` says of its step.
    fn finish(&mut self, how: impl Fn(&str) -> Phase) -> String {
        for _ in 0..100 {
            self.look();
            for run in self.runs.iter_mut().filter(|run| !run.phase.is_final()) {
                run.phase = if run.stopping { Phase::Cancelled } else { how(&self.workflow.steps[run.step].name) };
            }
        }
        let phases: Vec<_> = self.statuses.iter().map(|status| status.phase.to_string()).collect();
        format!("{} = {}", phases.join(" "), self.end.expect("it never ends"))
    }
}

fn backup() -> World {
    World::new(json!([
        {"name": "dump"},
        {"name": "store", "needs": ["dump"]},
        {"name": "tell", "needs": ["store"], "when": "failure"},
        {"name": "tidy", "needs": ["store"], "when": "always"},
        {"name": "announce", "needs": ["tidy"]},
    ]))
}

#[test]
fn a_failure_reaches_its_handlers_through_skipped_steps_and_no_cleaning_up_hides_it() {
    for (failing, expected) in [
        ("", "Succeeded Succeeded Skipped Succeeded Succeeded = Succeeded"),
        ("dump", "Failed Skipped Succeeded Succeeded Skipped = Failed"),
        ("tidy", "Succeeded Succeeded Skipped Failed Skipped = Failed"),
    ] {
        assert_eq!(backup().finish(|name| if name == failing { Phase::Failed } else { Phase::Succeeded }), expected);
    }
}

#[test]
fn a_timeout_is_a_failure_also_between_two_steps_and_a_cancel_is_none() {
    for (stop, timed_out, dump, expected) in [
        (Some("cancelled"), None, Phase::Running, "Cancelled Skipped Skipped Succeeded Skipped = Cancelled"),
        (None, Some(Duration::from_secs(1)), Phase::Running, "TimedOut Skipped Succeeded Succeeded Skipped = TimedOut"),
        (
            None,
            Some(Duration::from_secs(1)),
            Phase::Succeeded,
            "Succeeded TimedOut Succeeded Succeeded Skipped = TimedOut",
        ),
    ] {
        let mut world = backup();
        world.look();
        (world.runs[0].phase, world.stop, world.timed_out) = (dump, stop, timed_out);
        assert_eq!(world.finish(|_| Phase::Succeeded), expected);
    }
}

#[test]
fn a_retry_builds_on_no_work_that_a_step_which_always_runs_may_have_taken_back() {
    for (undoes, items, failing, is_in_doubt) in [
        (json!(null), None, "copy", true),
        (json!(null), Some("a.L"), "stop", true),
        (json!(null), None, "stop", false),
        (json!(null), None, "start", false),
        (json!([]), None, "copy", false),
        (json!(["stop"]), None, "copy", false),
    ] {
        let mut world = World::new(json!([
            {"name": "stop", "forEach": items},
            {"name": "copy", "needs": ["stop"]},
            {"name": "start", "needs": ["copy"], "when": "always", "undoes": undoes},
        ]));
        world.finish(|name| if name == failing { Phase::Failed } else { Phase::Succeeded });
        let World { mut workflow, graph, mut statuses, started, .. } = world;
        for (step, _) in started {
            statuses[step].run = "run".into();
        }
        workflow.undone = undone(&workflow, &statuses);
        let next = kept_by_retry(&workflow, &graph, &statuses);
        assert_eq!(doubt(&workflow, &graph, &statuses, &next).is_some(), is_in_doubt, "{undoes} {failing}");
    }
}

#[derive(Clone, Debug)]
enum Happening {
    Look,
    Becomes(Index, Phase),
    Cancel,
    Timeout,
}

fn happening() -> impl Strategy<Value = Happening> {
    let phases = vec![Phase::Running, Phase::Succeeded, Phase::Succeeded, Phase::Failed, Phase::Lost, Phase::Cancelled];
    prop_oneof![
        30 => Just(Happening::Look),
        30 => (any::<Index>(), prop::sample::select(phases)).prop_map(|(at, phase)| Happening::Becomes(at, phase)),
        1 => Just(Happening::Cancel),
        1 => Just(Happening::Timeout),
    ]
}

/// The list is in reverse, so that each step needs some that come later in it.
fn steps() -> impl Strategy<Value = Value> {
    let when = prop::sample::select(&["success", "success", "failure", "always"][..]);
    prop::collection::vec((any::<u8>(), when, prop::option::of(1..4_u32)), 1..8).prop_map(|all| {
        let step = |(index, (bits, when, parallel)): (usize, (u8, &str, Option<u32>))| {
            let needs: Vec<_> = (0..index).filter(|at| bits >> at & 1 == 1).map(|at| at.to_string()).collect();
            let when = if needs.is_empty() && when == "failure" { "success" } else { when };
            json!({"name": index.to_string(), "needs": needs, "when": when, "forEach": parallel.map(|_| "a.L"), "maxParallel": parallel})
        };
        all.into_iter().enumerate().rev().map(step).collect()
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 512, ..ProptestConfig::default() })]

    #[test]
    fn no_step_runs_twice_or_early_none_is_lost_and_a_retry_completes_it(
        steps in steps(),
        happenings in prop::collection::vec(happening(), 0..60),
    ) {
        let mut world = World::new(steps.clone());
        for happening in happenings {
            match happening {
                _ if world.end.is_some() => break,
                Happening::Look => world.look(),
                Happening::Cancel => world.stop = Some("cancelled"),
                Happening::Timeout => world.timed_out = Some(Duration::from_secs(1)),
                Happening::Becomes(at, phase) => {
                    let mut open: Vec<_> = world.runs.iter_mut().filter(|run| !run.phase.is_final()).collect();
                    if let count @ 1.. = open.len() {
                        open[at.index(count)].phase = phase;
                    }
                }
            }
        }
        world.finish(|_| Phase::Succeeded);
        for (index, (step, status)) in world.workflow.steps.iter().zip(&world.statuses).enumerate() {
            let runs = world.started.iter().filter(|(own, _)| *own == index).count();
            if step.when == When::Always || status.phase == StepPhase::Succeeded {
                prop_assert_eq!(runs, if step.for_each.is_some() { 3 } else { 1 });
            }
            prop_assert!(status.items.is_none_or(|items| items.ended() == items.total));
            prop_assert!(world.end != Some(Phase::Succeeded) || !status.phase.went_wrong());
        }

        let mut again = World::new(steps.clone());
        again.statuses = kept_by_retry(&world.workflow, &world.graph, &world.statuses);
        prop_assert_eq!(again.finish(|_| Phase::Succeeded), World::new(steps).finish(|_| Phase::Succeeded));
        for (step, _) in again.started {
            let is_due = |at: &usize| world.statuses[*at].phase != StepPhase::Succeeded;
            prop_assert!(is_due(&step) || world.graph.ancestors[step].iter().any(is_due), "a success was run again");
        }
    }
}
