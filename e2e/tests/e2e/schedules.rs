//! Jobs that start by themselves.

use std::fs;

use nix::sys::signal::Signal;
use outrigger_client::{
    Kind,
    kinds::{Phase, RunStatus},
};
use outrigger_e2e::{Stack, eventually, signal, until};

use crate::{gated, manifest, most_at_once};

async fn every_second(stack: &Stack, name: &str, spec: &str, schedule: &str) {
    stack
        .apply(&manifest(
            "Job",
            &format!("name: {name}"),
            &format!("{spec}, schedule: {{cron: '* * * * * *', {schedule}}}"),
        ))
        .await
        .ok();
}

async fn runs_until(stack: &Stack, job: &str, enough: impl Fn(&[RunStatus]) -> bool) -> Vec<RunStatus> {
    eventually(&format!("job {job} has the runs that are waited for"), async || {
        let runs = stack.runs(&format!("outrigger.dev/job={job},!outrigger.dev/parent")).await;
        Some(runs.into_iter().map(|(_, status)| status).collect::<Vec<_>>()).filter(|runs| enough(runs))
    })
    .await
}

fn count(runs: &[RunStatus], phase: Phase) -> usize {
    runs.iter().filter(|run| run.phase == phase).count()
}

#[track_caller]
fn assert_one_for_each_second(runs: &[RunStatus]) {
    let seconds: Vec<_> = runs.iter().map(|run| run.scheduled_at.unwrap().as_second()).collect();
    assert_eq!(seconds, (seconds[0]..).take(runs.len()).collect::<Vec<_>>());
}

#[tokio::test]
async fn with_two_replicas_each_second_has_one_run_or_skip_also_when_either_is_killed() {
    let stack = Stack::start().await;
    let mut second = stack.second_control().await;
    let marks = stack.scratch("marks");
    let spec = format!("script: 'echo $OUTRIGGER_RUN >>{marks}'");
    every_second(&stack, "tick", &spec, "").await;
    runs_until(&stack, "tick", |runs| runs.len() >= 4).await;

    // The first stays dead until the second has been seen to go on alone.
    let (sql, _connection) = stack.sql("control/database.url").await;
    let stored = async || sql.query_one("SELECT count(*) FROM runs", &[]).await.unwrap().get::<_, i64>(0) as usize;
    signal(stack.dev.pid(), Signal::SIGSTOP);
    signal(stack.pid("control"), Signal::SIGKILL);
    let before = stored().await;
    until("the second replica goes on", async || stored().await >= before + 3).await;
    signal(stack.dev.pid(), Signal::SIGCONT);
    stack.ready().await;
    second.stop(Signal::SIGKILL).await;
    let before = stored().await;
    runs_until(&stack, "tick", |runs| count(&runs[before.min(runs.len())..], Phase::Succeeded) >= 2).await;

    every_second(&stack, "tick", &spec, "suspend: true").await;
    let runs = runs_until(&stack, "tick", |runs| runs.iter().all(|run| run.phase.is_final())).await;
    assert_one_for_each_second(&runs);
    assert_eq!(count(&runs, Phase::Succeeded) + count(&runs, Phase::Skipped), runs.len());
    assert_eq!(fs::read_to_string(marks).unwrap().lines().count(), count(&runs, Phase::Succeeded));
    assert!(stack.cli(&["get", "jobs"]).await.ok().contains("suspended"));
}

#[tokio::test]
async fn after_hundreds_of_missed_times_one_runs_the_others_are_skipped_and_the_schedule_goes_on() {
    let stack = Stack::start().await;
    every_second(&stack, "once", "command: ['true']", "missed: once, overlap: allow").await;
    runs_until(&stack, "once", |runs| !runs.is_empty()).await;
    // Rather than wait, the test moves the past ten minutes back while control is stopped.
    signal(stack.pid("control"), Signal::SIGSTOP);
    let (sql, _connection) = stack.sql("control/database.url").await;
    let outage = "SELECT next_revision('default'); UPDATE runs SET scheduled_at = scheduled_at - interval '10 minutes';
                  UPDATE schedules SET after = after - interval '10 minutes', due = due - interval '10 minutes', version = 0";
    sql.batch_execute(outage).await.unwrap();
    let before = sql.query_one("SELECT count(*) FROM runs", &[]).await.unwrap().get::<_, i64>(0) as usize;
    stack.restart("control", Signal::SIGKILL).await;

    let runs = runs_until(&stack, "once", |runs| count(&runs[before..], Phase::Succeeded) >= 3).await;
    assert_one_for_each_second(&runs);
    assert_eq!(count(&runs[before..before + 599], Phase::Skipped), 599);
    assert!(runs[before].reason.contains("control was away"));
}

#[tokio::test]
async fn a_time_that_meets_an_earlier_run_is_skipped_queued_or_takes_its_place() {
    let stack = Stack::start().await;
    let ledger = stack.scratch("ledger");
    let (script, gate) = gated(&stack, "true", "true");
    every_second(&stack, "skip", &format!("script: '{script}'"), "").await;
    every_second(
        &stack,
        "queue",
        &format!("script: 'echo + >>{ledger}; {script}; echo - >>{ledger}'"),
        "overlap: queue",
    )
    .await;
    every_second(&stack, "replace", &format!("script: '{script}'"), "overlap: replace").await;

    let skipping = runs_until(&stack, "skip", |runs| runs.len() >= 3 && runs[0].phase == Phase::Running).await;
    assert!(skipping[1..].iter().all(|run| run.phase == Phase::Skipped && run.reason.contains("had not ended")));
    let queued = runs_until(&stack, "queue", |runs| runs.len() >= 4).await;
    assert_eq!(count(&queued[1..], Phase::Queued), queued.len() - 1);
    let was_stopped = |run: &RunStatus| run.reason.starts_with("replaced by run") && !run.attempts.is_empty();
    let replaced = runs_until(&stack, "replace", |runs| runs.iter().filter(|run| was_stopped(run)).count() >= 2).await;
    let attempts: Vec<_> = replaced.iter().flat_map(|run| &run.attempts).collect();
    assert!(attempts.windows(2).all(|pair| pair[0].finished_at.is_some_and(|end| end <= pair[1].started_at)));

    fs::write(gate, "").unwrap();
    runs_until(&stack, "queue", |runs| count(&runs[..queued.len()], Phase::Succeeded) == queued.len()).await;
    assert_eq!(most_at_once(&ledger), 1);
}

#[tokio::test]
async fn releasing_a_queued_run_reads_none_of_those_behind_it() {
    const PILE: i64 = 3000;
    const RELEASED: i64 = 100;
    let stack = Stack::start().await;
    let (sql, _connection) = stack.sql("database-owner.url").await;
    let number = async |query: &str| sql.query_one(query, &[]).await.unwrap().get::<_, i64>(0);
    stack.cli(&["drain", "local"]).await.ok();
    every_second(&stack, "pile", "command: ['true']", "overlap: queue, missed: all").await;
    runs_until(&stack, "pile", |runs| !runs.is_empty()).await;
    let outage = format!(
        "SET search_path = outrigger; SELECT next_revision('default');
         UPDATE schedules SET after = after - interval '{PILE} seconds', due = now(), version = 0"
    );
    sql.batch_execute(&outage).await.unwrap();
    until("they have piled up", async || number("SELECT count(*) FROM runs").await > PILE).await;
    every_second(&stack, "pile", "command: ['true']", "overlap: queue, suspend: true").await;
    until("the late ones are marked", async || {
        number("SELECT count(*) FROM runs WHERE due < now() - interval '6 minutes' AND NOT late").await == 0
    })
    .await;

    let rows_read =
        "SELECT (seq_tup_read + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes WHERE relid = t.relid))::bigint
                     FROM pg_stat_user_tables t WHERE relname = 'owned_runs'";
    let before = number(rows_read).await;
    stack.cli(&["drain", "local", "--undo"]).await.ok();
    let succeeded = "SELECT count(*) FROM runs WHERE phase = 'Succeeded'";
    until("enough have run", async || number(succeeded).await >= RELEASED).await;
    let for_each = (number(rows_read).await - before) / number(succeeded).await;
    assert!((1..PILE / 5).contains(&for_each), "{for_each} rows were read for each run");
}

#[tokio::test]
async fn a_start_deadline_and_jitter_hold_and_a_broken_job_holds_up_no_other() {
    let stack = Stack::start().await;
    every_second(&stack, "broken", "command: ['true']", "").await;
    let (sql, _connection) = stack.sql("control/database.url").await;
    sql.batch_execute("UPDATE resources SET spec = replace(spec, '* * * * * *', 'never') WHERE name = 'broken'")
        .await
        .unwrap();
    every_second(&stack, "off", "command: ['true'], placement: {machine: absent}", "startDeadline: 1s, overlap: allow")
        .await;
    every_second(&stack, "fleet", "command: ['true'], rollout: {}", "overlap: queue").await;
    every_second(&stack, "spread", "command: ['true']", "jitter: 240h, overlap: allow").await;

    let off = runs_until(&stack, "off", |runs| runs.first().is_some_and(|run| run.phase.is_final())).await;
    assert_eq!((off[0].phase, off[0].reason.as_str()), (Phase::Skipped, "it had not started by its startDeadline"));
    let fleet = runs_until(&stack, "fleet", |runs| count(runs, Phase::Succeeded) >= 2).await;
    assert_eq!(fleet[0].rollout.unwrap().succeeded, 1);
    runs_until(&stack, "spread", |runs| runs.len() >= 3).await;
    let delays =
        "SELECT count(DISTINCT due - scheduled_at) >= 3 AND bool_and(due - scheduled_at BETWEEN '0' AND '240 hours')
                  FROM runs WHERE name LIKE 'spread-%'";
    assert!(sql.query_one(delays, &[]).await.unwrap().get::<_, bool>(0));
    until("the broken job says so", async || stack.get(Kind::Job, "broken").await.status["reason"].is_string()).await;
}

#[tokio::test]
async fn a_run_whose_deadline_passed_while_control_was_away_is_not_placed() {
    let stack = Stack::start().await;
    stack.cli(&["drain", "local"]).await.ok();
    every_second(&stack, "tick", "command: ['true']", "startDeadline: 1h").await;
    runs_until(&stack, "tick", |runs| !runs.is_empty()).await;
    // Placement gets to it before the loop that watches deadlines does.
    let (sql, _connection) = stack.sql("control/database.url").await;
    sql.batch_execute("UPDATE runs SET deadline = now() WHERE phase = 'Queued'").await.unwrap();
    stack.cli(&["drain", "local", "--undo"]).await.ok();
    let runs = runs_until(&stack, "tick", |runs| count(runs, Phase::Succeeded) >= 1).await;
    assert_eq!((runs[0].phase, runs[0].attempts.len()), (Phase::Skipped, 0));
}

#[tokio::test]
async fn a_run_from_before_the_schedule_counts_and_one_that_may_still_be_at_work_is_not_replaced() {
    let stack = Stack::start_with(&[], &[("CONTROL__RECOVERY__AWAY_AFTER", "0s")]).await;
    let mut branch = stack.agent("branch", &[]).await;
    let spec = "command: [sleep, '600'], placement: {cluster: berlin}";
    every_second(&stack, "sync", spec, "suspend: true").await;
    let by_hand = stack.cli(&["run", "job/sync", "--detach"]).await.ok();
    stack.reaches(Kind::Run, by_hand.trim(), "Running").await;
    every_second(&stack, "sync", spec, "").await;
    let runs = runs_until(&stack, "sync", |runs| runs.len() >= 3).await;
    assert_eq!(count(&runs, Phase::Skipped), runs.len() - 1);

    // For all that control knows, the machine is only cut off.
    let _other = stack.agent("other", &[]).await;
    branch.stop(Signal::SIGKILL).await;
    every_second(&stack, "sync", spec, "overlap: replace").await;
    let then = runs_until(&stack, "sync", |runs| runs[0].phase == Phase::Cancelled).await.len();
    let runs = runs_until(&stack, "sync", |runs| runs.len() >= then + 3).await;
    assert!(runs[1..].iter().all(|run| run.attempts.is_empty()));
    let _back = stack.spawn(&["agent", "--dir", &stack.scratch("branch")]);
    runs_until(&stack, "sync", |runs| runs[1..].iter().any(|run| !run.attempts.is_empty())).await;
}
