use outrigger_model::kinds::{Class, Plan};
use outrigger_orders::{
    Seen,
    state::{Position, Version},
};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use serde_json::{from_value, json};

use super::*;
use crate::features::architectures::custody::Host;

fn on(machine: &str) -> Result<Choice, Fault> {
    Ok(Choice { host: Host { uid: machine.into(), name: machine.into() }, matches: true })
}

fn advance(facts: &Facts, state: &mut State) -> Effects {
    super::advance(facts, state, &mut Additions::default())
}

fn facts(remedy: &str) -> Facts {
    Facts {
        name: "a".into(),
        spec: ArchitectureSpec::default(),
        declared: String::new(),
        is_usable: Ok(()),
        deleter: None,
        orphan: None,
        rival: None,
        run: None,
        apply_id: "1".into(),
        generation: 1,
        now: Timestamp::UNIX_EPOCH,
        is_deleting: false,
        verdict: None,
        news: News::Running,
        blocked: None,
        machine: on("m"),
        policy: Ok(from_value(json!({"cosmetic": remedy, "functional": remedy, "critical": remedy})).unwrap()),
    }
}

fn reply(source: &str, plan: &str, changed: &str) -> News {
    let mut shown = Plan::default();
    shown.class = Some(if changed == "tags" { Class::Cosmetic } else { Class::Functional });
    let reply = Reply {
        source_hash: source.into(),
        plan_hash: plan.into(),
        fingerprint: changed.into(),
        changes_shown: (!changed.is_empty()).then_some(shown),
        is_complete: Some(true),
        ..Reply::default()
    };
    News::Ended { has_started: true, reason: String::new(), reply: Some(Box::new(reply)) }
}

/// One whole tick at its time. Gives its outcome, and the seconds to the next.
fn tick(facts: &mut Facts, state: &mut State, source: &str, changed: &str) -> (String, i64) {
    facts.now = facts.now.max(state.memory.next_tick);
    loop {
        facts.news = reply(source, "p", changed);
        let effects = advance(facts, state);
        if let Some(receipt) = effects.receipt {
            return (receipt.outcome, effects.due.as_second() - facts.now.as_second());
        }
    }
}

#[test]
fn each_action_treats_drift_and_a_change_of_the_spec_as_it_should() {
    for (remedy, source, changed, expected) in [
        ("NoOp", "old", "size", ("LeftStanding", Phase::Applied)),
        ("NoOp", "new", "size", ("LeftStanding", Phase::Planned)),
        ("NoOp", "new", "tags", ("Applied", Phase::Applied)),
        ("Alert", "old", "tags", ("LeftStanding", Phase::Drifted)),
        ("Alert", "new", "tags", ("Applied", Phase::Applied)),
        ("AutoCorrect", "old", "size", ("Applied", Phase::Applied)),
        ("RequireApproval", "old", "size", ("Held", Phase::Drifted)),
        ("Escalate", "new", "tags", ("Held", Phase::Planned)),
    ] {
        let (mut facts, mut state) = (facts(remedy), State::default());
        assert_eq!(tick(&mut facts, &mut state, "old", ""), ("NoChanges".into(), 300));
        let (outcome, _) = tick(&mut facts, &mut state, source, changed);
        assert_eq!((&*outcome, state.status.phase), expected, "{remedy} {source} {changed}");
        assert_eq!(state.status.last_applied_at.is_some(), outcome == "Applied");
    }
}

#[test]
fn errors_back_off_and_futile_corrections_fall_back_to_the_interval() {
    let (mut facts, mut state) = (facts("AutoCorrect"), State::default());
    assert_eq!([(); 8].map(|()| tick(&mut facts, &mut state, "", "").1), [1, 2, 4, 8, 16, 32, 60, 60]);
    let beats = BEATS.map(|beat| state.status.condition(&format!("Beat.{beat}")).unwrap().status.clone());
    assert_eq!(beats, ["False", "Unknown", "Unknown", "Unknown", "Unknown", "True", "Unknown"]);

    assert_eq!([(); 6].map(|()| tick(&mut facts, &mut state, "s", "size").1), [10, 10, 10, 10, 300, 300]);
    assert!(state.status.condition("NotConverging").is_some());
    tick(&mut facts, &mut state, "s", "");
    assert!(state.status.condition("NotConverging").is_none());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), ..ProptestConfig::default() })]

    /// The world has one resource, which an apply makes if its state lacks it. A machine's disk outlasts a lost reply.
    #[test]
    fn nothing_is_made_twice_and_no_other_machine_plans_while_control_is_behind(steps in vec(0..8u8, 0..120)) {
        let (mut facts, mut state, mut made) = (facts("AutoCorrect"), State::default(), 0);
        facts.spec.engine = Engine::Tofu;
        let full = Version { digest: "d".into(), position: Position { lineage: "l".into(), serial: 1 }, has_resources: true, ..Version::default() };
        let (mut machine, mut is_on_disk, mut was_cut) = (0, false, false);
        for step in steps {
            facts.now = after(facts.now, Duration::from_secs(400));
            let Some(tick) = state.memory.tick.clone() else {
                if step == 0 {
                    (machine, is_on_disk, was_cut) = (machine + 1, false, false);
                    state.lose_host();
                }
                facts.machine = on(&machine.to_string());
                advance(&facts, &mut state);
                continue;
            };
            prop_assert!(state.custody.behind.as_ref().is_none_or(|behind| behind.host == tick.host));
            if tick.is_applying {
                (made, is_on_disk, was_cut) = (made + 1, step != 1, step == 1);
            } else if tick.awaited.is_none() {
                is_on_disk = state.custody.head.is_some();
            }
            let News::Ended { reply: Some(mut said), .. } = reply("s", "p", if is_on_disk { "" } else { "size" }) else { unreachable!() };
            said.seen = Some(if is_on_disk { Seen::of(&full) } else { Seen::default() });
            (said.is_complete, said.written) = (Some(!was_cut), Some(full.clone()).filter(|_| is_on_disk));
            facts.news = News::Ended { has_started: true, reason: String::new(), reply: Some(said).filter(|_| step > 2) };
            advance(&facts, &mut state);
            prop_assert!(made <= 1);
        }
    }

    #[test]
    fn only_the_plan_that_was_approved_is_applied_and_only_once_and_each_tick_leaves_one_receipt(steps in vec((0..8u8, "[ab]"), 0..80)) {
        let (mut facts, mut state, mut approved, mut open) = (facts("RequireApproval"), State::default(), None, 0);
        for (step, plan) in steps {
            facts.news = News::Running;
            match step {
                0 => (facts.generation, state.is_asked) = (facts.generation + 1, true),
                1 | 2 if state.pending.as_ref() == Some(&plan) => {
                    let by = "someone".into();
                    facts.verdict = Some(if step == 1 { Verdict::Approved { by } } else { Verdict::Rejected { by } });
                    state.is_asked = true;
                    approved = Some(plan).filter(|_| step == 1);
                }
                3 => facts.news = News::Ended { has_started: true, reason: "lost".into(), reply: None },
                4 => facts.now = after(facts.now, Duration::from_secs(400)),
                _ => facts.news = reply("s", &plan, "size"),
            }
            let (pending, was_idle) = (state.pending.clone(), state.memory.tick.is_none());
            let effects = advance(&facts, &mut state);
            facts.verdict.take_if(|_| state.pending != pending || pending.is_none());
            if let Some(tick) = state.memory.tick.as_ref().filter(|tick| tick.is_applying && effects.starts) {
                prop_assert_eq!((Some(tick.record.plan_hash.clone()), tick.record.generation), (approved.take(), facts.generation));
            }
            open += i32::from(was_idle && effects.starts) - i32::from(effects.receipt.is_some());
            prop_assert_eq!(open, i32::from(state.memory.tick.is_some()));
            prop_assert!(effects.due >= facts.now);
        }
    }
}
