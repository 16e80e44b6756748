//! Running commands.

use futures::TryStreamExt;
use nix::sys::signal::Signal;
use outrigger_client::{Filter, Kind, LogEvent, NewRun, kinds::RunSpec};
use outrigger_e2e::{Stack, in_time, pattern, processes_with, sha256_hex, until};
use outrigger_worker::{Context, Failure, Worker};
use serde_json::json;

use crate::manifest;

#[tokio::test]
async fn a_command_gives_its_output_byte_for_byte_and_its_exit_code() {
    let stack = Stack::start().await;
    let contents = pattern(5_000_000);
    let file = stack.write("data", &contents);
    assert_eq!(
        stack.cli(&["run", "--", "sha256sum", &file]).await.ok(),
        format!("{}  {file}\n", sha256_hex(&contents))
    );
    assert!(stack.cli(&["run", "--", "cat", &file]).await.stdout == contents);

    let run = stack.detach(&[], "echo out; echo err >&2; exit 7").await;
    assert_eq!(stack.reaches(Kind::Run, &run, "Failed").await.status["exitCode"], 7);
    let logs = stack.cli(&["logs", &run]).await;
    assert_eq!((logs.ok(), &*logs.stderr), ("out\n".to_owned(), "err\n"));
    let direct = stack.cli(&["run", "--", "sh", "-c", "echo out; echo err >&2; exit 7"]).await;
    direct.failed(7, "err\n");
    assert_eq!(direct.stdout, b"out\n");
}

#[tokio::test]
async fn five_megabytes_with_no_newline_are_kept_and_output_past_the_limit_is_cut_and_marked() {
    let stack = crate::limits::Capped::start(&[], &[("CONTROL__LIMITS__LOG_BYTES", "5000001")]).await;
    let print = |bytes: u32| format!("head -c {bytes} /dev/zero | tr '\\0' x");
    assert!(stack.cli(&["run", "--", "sh", "-c", &print(5_000_000)]).await.ok() == "x".repeat(5_000_000));
    let cut = stack.cli(&["run", "--", "sh", "-c", &format!("{}; exit 3", print(20_000_000))]).await;
    cut.failed(3, "the output is cut here, at its limit of 5000001 bytes");
    assert!(cut.stdout == "x".repeat(5_000_001).as_bytes());
}

#[tokio::test]
async fn finished_runs_and_their_logs_are_removed_in_time_and_no_other() {
    let stack = Stack::start_with(&[], &[("CONTROL__RETENTION__RUNS", "1s")]).await;
    let running = stack.detach(&[], "echo kept; sleep 600").await;
    stack.detach(&[], "head -c 300000 /dev/zero").await;
    stack.cli(&["run", "--all", "--detach", "--", "echo", "gone"]).await.ok();
    until("only the open run is left", async || {
        stack.client.list(&Filter::new(Kind::Run)).await.unwrap().items.len() == 1
    })
    .await;
    assert_eq!(stack.cli(&["logs", &running]).await.ok(), "kept\n");
    let (sql, _connection) = stack.sql("control/database.url").await;
    assert_eq!(sql.query_one("SELECT count(*) FROM logs", &[]).await.unwrap().get::<_, i64>(0), 1);
}

#[tokio::test]
async fn a_timeout_sends_sigterm_and_then_sigkill_to_every_descendant() {
    let stack = Stack::start().await;
    let marker = stack.scratch("marker");
    // Each has left the job's session, and lost its parent.
    let daemon =
        |trap: &str| format!("(setsid sh -c 'trap \"{trap}\" TERM; echo up; while :; do sleep 1; done; : {marker}' &)");
    let script = format!("{}; {}; sleep 600", daemon("echo tidy; exit"), daemon(""));
    let run = stack.cli(&["run", "--timeout", "3s", "--", "sh", "-c", &script]).await;
    run.failed(1, "ended TimedOut");
    assert_eq!((&*run.stdout, processes_with(&marker)), (&b"up\nup\ntidy\n"[..], vec![]));
}

#[tokio::test]
async fn one_job_leaves_nothing_behind_for_the_next() {
    let stack = Stack::start().await;
    let run = async |script: &str| stack.cli(&["run", "--env", "A=b", "--", "bash", "-c", script]).await;
    run("dd oflag=nonblock if=/dev/null status=none; kill 0").await.failed(143, "SIGTERM");
    assert_eq!(run("head -c 3000000 /dev/zero >/dev/stdout; head -c 3000000 /dev/zero").await.ok().len(), 6_000_000);
    run("kill -HUP $$").await.failed(129, "SIGHUP");
}

#[tokio::test]
async fn what_a_handler_returns_is_its_result_and_retry_runs_it_again() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let worker = Worker::join(stack.scratch("w"), &stack.join_token("local").await, "w").await.unwrap();
    let worker =
        worker.handler("repeat", async |context: Context| Ok("é".repeat(context.input().as_u64().unwrap() as usize)));
    let _worker = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(worker.run(std::future::pending())));
    let call = async |count: &str| stack.cli(&["run", "--handler", "repeat", "--input", count, "--key", count]).await;
    assert!(call("400000").await.json() == "é".repeat(400_000));
    call("600000").await.failed(1, "more than the limit of 1 MiB");

    let first = stack.cli(&["run", "--handler", "repeat", "--input", "2", "--detach"]).await.ok();
    stack.reaches(Kind::Run, first.trim(), "Succeeded").await;
    assert_eq!(stack.cli(&["retry", first.trim()]).await.json(), "éé");
    stack.cli(&["retry", first.trim(), "--failed"]).await.failed(1, "leave out --failed");
}

#[tokio::test]
async fn a_run_that_cannot_start_or_is_killed_says_why() {
    let stack = Stack::start().await;
    stack.cli(&["run", "--", "no-such-program"]).await.failed(127, "Failed: command not found: no-such-program");
    stack
        .cli(&["run", "--working-dir", "/no/such", "--", "true"])
        .await
        .failed(126, "the working directory /no/such does not exist");
    stack.cli(&["run", "--", "sh", "-c", "kill -KILL $$"]).await.failed(137, "killed by signal SIGKILL");
    stack.cli(&["run", "--timeout", "200ms", "--", "sleep", "600"]).await.failed(1, "ended TimedOut");
    stack.cli(&["run", "job/none"]).await.failed(1, "there is no job named \"none\"");
}

#[tokio::test]
async fn a_child_that_holds_the_pipe_does_not_hold_the_run() {
    let stack = Stack::start().await;
    let marker = stack.scratch("marker");
    let script = format!("sh -c 'sleep 300; : {marker}' & echo started");
    assert_eq!(stack.cli(&["run", "--", "sh", "-c", &script]).await.ok(), "started\n");
    until("the child is gone", async || processes_with(&marker).is_empty()).await;
}

#[tokio::test]
async fn the_children_of_a_shell_get_to_finish() {
    let stack = Stack::start().await;
    for _ in 0..10 {
        assert_eq!(stack.cli(&["run", "--", "bash", "-c", "exec > >(tee /dev/null); echo a"]).await.ok(), "a\n");
    }
    // The child takes longer over SIGTERM than what a command merely leaves behind may live.
    let script = r#"sh -c 'trap "sleep 3; echo tidy; exit" TERM; echo up; while :; do sleep 0.1; done'; true"#;
    let mut run = stack.spawn(&["run", "--", "sh", "-c", script]);
    run.printed("up").await;
    assert_eq!(run.stop(Signal::SIGINT).await.stdout, b"up\ntidy\n");
}

#[tokio::test]
async fn a_run_whose_reader_has_gone_is_cancelled() {
    let stack = Stack::start().await;
    let command = stack.command(&["run", "--", "sh", "-c", "while echo y; do sleep 0.05; done"]);
    let mut cli = tokio::process::Command::from(command).stdout(std::process::Stdio::piped()).spawn().unwrap();
    drop(cli.stdout.take());
    assert_eq!(in_time("its exit", cli.wait()).await.unwrap().code(), Some(141));
    stack.reaches(Kind::Run, &stack.runs("").await[0].0.metadata.name, "Cancelled").await;
}

#[tokio::test]
async fn a_run_that_waits_says_why_and_holds_up_no_other() {
    let stack = Stack::start().await;
    let mut waiting = stack.spawn(&["run", "--cluster", "berlin", "--on", "gpu=true", "--", "echo", "placed"]);
    waiting.printed("is still queued: no worker in cluster berlin has gpu=true (1 is online)").await;
    assert!(stack.cli(&["get", "runs"]).await.ok().contains("no worker in cluster berlin has gpu=true"));
    stack.cli(&["run", "--", "true"]).await.ok();
    let _agent = stack.agent("gpu-box", &["--label", "gpu=true"]).await;
    assert_eq!(waiting.finish().await.ok(), "placed\n");
}

#[tokio::test]
async fn a_cancelled_run_ends_and_leaves_no_child_process() {
    let stack = Stack::start().await;
    let queued = stack.detach(&["--machine", "away"], "true").await;
    stack.cli(&["delete", "run", &queued]).await.failed(1, "cancel it first");
    assert_eq!(stack.cli(&["cancel", &queued]).await.ok(), format!("run/{queued} cancelled\n"));
    stack.cli(&["wait", "run", &queued, "--for", "phase=Succeeded"]).await.failed(1, "ended Cancelled, not Succeeded");
    stack.cli(&["delete", "run", &queued]).await.ok();

    let marker = stack.scratch("marker");
    let mut running =
        stack.spawn(&["run", "--", "sh", "-c", &format!("sh -c 'echo up; sleep 300; : {marker}' & wait")]);
    running.printed("up").await;
    running.stop(Signal::SIGINT).await.failed(1, "ended Cancelled");
    until("the child is gone", async || processes_with(&marker).is_empty()).await;
}

#[tokio::test]
async fn a_job_gives_its_runs_its_spec_and_labels_and_a_key_gives_one_run() {
    let stack = Stack::start().await;
    let spec = r#"script: "echo $A $B $OUTRIGGER_ATTEMPT $PWD; test $OUTRIGGER_ATTEMPT = 2", env: {A: a, B: b}, workingDir: /tmp, retry: {attempts: 3, backoff: 0s}"#;
    stack.apply(&manifest("Job", "name: twice, labels: {team: ops}", spec)).await.ok();
    for _ in 0..2 {
        assert_eq!(stack.cli(&["run", "job/twice", "--env", "B=flag", "--key", "once"]).await.ok(), "a flag 2 /tmp\n");
    }
    let runs = stack.cli(&["get", "runs", "-l", "outrigger.dev/job=twice,team=ops", "-o", "json"]).await.json();
    let [run] = &runs["items"].as_array().unwrap()[..] else { panic!("{runs}") };
    let attempts: Vec<_> = run["status"]["attempts"]
        .as_array()
        .unwrap()
        .iter()
        .map(|attempt| (&attempt["phase"], &attempt["exitCode"]))
        .collect();
    assert_eq!(attempts, [(&json!("Failed"), &json!(1)), (&json!("Succeeded"), &json!(0))]);
}

#[tokio::test]
async fn handlers_of_two_workers_finish_each_of_many_runs_once() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let (calls, mut called) = tokio::sync::mpsc::unbounded_channel();
    let mut workers = tokio::task::JoinSet::new();
    for name in ["one", "two"] {
        let calls = calls.clone();
        let worker = Worker::join(stack.scratch(name), &stack.join_token("local").await, name).await.unwrap().slots(50);
        let worker = worker.handler("count", move |context: Context| {
            std::future::ready(calls.send(context.input()).map_err(Failure::from))
        });
        workers.spawn(
            worker
                .handler("panic", async |_| -> Result<(), Failure> { panic!("on purpose") })
                .run(std::future::pending()),
        );
    }

    // One spec is larger than a reply of the ingress, and travels in parts.
    let inputs: Vec<_> = (0..1500).map(|number| json!(number)).chain([json!("x".repeat(262_100))]).collect();
    stack
        .client
        .submit_all(inputs.iter().map(|input| NewRun::new(&RunSpec::handler("count", input.clone()))).collect())
        .await
        .unwrap();
    until("all have succeeded", async || {
        stack.client.list(&Filter::new(Kind::Run)).await.unwrap().items.iter().all(|run| run.phase() == "Succeeded")
    })
    .await;
    let mut seen: Vec<_> = std::iter::from_fn(|| called.try_recv().ok()).collect();
    seen.sort_by_key(|input| input.as_u64().unwrap_or(u64::MAX));
    assert!(seen == inputs);

    let run = stack.client.submit(NewRun::new(&RunSpec::handler("panic", json!(null)))).await.unwrap();
    let events: Vec<_> = in_time("its end", stack.client.logs(&run.name, true).try_collect()).await.unwrap();
    assert!(
        matches!(events.last(), Some(LogEvent::Ended(run)) if run.status["reason"] == "the handler panicked"),
        "{events:?}"
    );
}

#[tokio::test]
async fn the_time_to_end_what_a_command_left_behind_is_not_part_of_its_timeout() {
    let script = "trap '' TERM; sleep 300 & echo started";
    assert_eq!(Stack::start().await.cli(&["run", "--timeout", "8s", "--", "sh", "-c", script]).await.ok(), "started\n");
}
