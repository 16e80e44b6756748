//! Exit 0 means that it happened, everywhere that was asked, and that stdout is what the successful attempt wrote.

use std::{
    fs::{self, File},
    io::Write,
    process::Command,
};

use nix::sys::signal::Signal;
use outrigger_client::Kind;
use outrigger_e2e::{Browser, Process, Stack, until};
use serde_json::{Value, json};

use crate::{gated, manifest};

#[tokio::test]
async fn output_that_was_cut_is_a_failure_and_the_status_says_so() {
    let stack = Stack::start_with(&[], &[("CONTROL__LIMITS__LOG_BYTES", "100000")]).await;
    let zeros = async |flags: &[&str], bytes| {
        stack.cli(&[&["run"], flags, &["--", "head", "-c", bytes, "/dev/zero"]].concat()).await
    };
    zeros(&[], "100001").await.failed(1, "was cut");
    assert_eq!(zeros(&[], "100000").await.ok().len(), 100_000);
    assert_eq!(zeros(&["--lossy"], "100001").await.ok().len(), 100_000);
    zeros(&["--all"], "100001").await.failed(1, "was cut");
    let runs = stack.cli(&["get", "runs", "-o", "json"]).await.json();
    let [.., whole, cut] = &runs["items"].as_array().unwrap()[..] else { panic!("{runs}") };
    assert_eq!([&whole["status"]["stdout"], &cut["status"]["stdout"]], ["Whole", "Cut"]);
    let cut = cut["metadata"]["name"].as_str().unwrap();
    stack.cli(&["logs", cut]).await.failed(1, "was cut");
    assert_eq!(stack.cli(&["logs", "--lossy", cut]).await.ok().len(), 100_000);
}

#[tokio::test]
async fn a_dump_of_a_real_database_restores_whole_or_fails_with_the_cause() {
    let stack = Stack::start().await;
    let _agent = stack.agent("db", &[]).await;
    let (admin, _connection) = stack.sql("database-superuser.url").await;
    for statement in ["CREATE ROLE app LOGIN", "CREATE DATABASE shop OWNER app", "CREATE DATABASE copy OWNER app"] {
        admin.batch_execute(statement).await.unwrap();
    }
    let port = url::Url::parse(stack.read("database-superuser.url").trim()).unwrap().port().unwrap().to_string();
    let login = ["-h", "127.0.0.1", "-p", &port, "-U", "app"];
    let set_password = async |password: &str| {
        admin.batch_execute(&format!("ALTER ROLE app PASSWORD '{password}'")).await.unwrap();
        stack.set_secret("pw", password).await;
    };
    let dump = async |format| {
        let run = ["run", "--machine", "db", "--secret", "PGPASSWORD=pw", "--", "pg_dump", format, "shop"];
        stack.cli(&[&run[..], &login].concat()).await
    };
    let client = async |program: &str, arguments: &[&str]| {
        Process::start(Command::new(program).env("PGPASSWORD", "in-no-table").args(login).args(arguments))
            .finish()
            .await
            .ok()
    };

    set_password("in-no-table").await;
    let fill = "CREATE TABLE orders AS SELECT i, md5(i::text) FROM generate_series(1, 50000) i";
    client("psql", &["shop", "-c", fill]).await;
    let whole = dump("-Fc").await;
    whole.ok();
    client("pg_restore", &["-d", "copy", &stack.write("shop.dump", whole.stdout)]).await;
    let sum = async |database| {
        client("psql", &[database, "-Atc", "SELECT md5(string_agg(md5, '' ORDER BY i)) FROM orders"]).await
    };
    assert_eq!(sum("copy").await, sum("shop").await);

    set_password("orders").await;
    for format in ["-Fc", "-Fp"] {
        dump(format).await.failed(1, "was masked");
    }
}

#[tokio::test]
async fn masked_output_is_accepted_only_at_a_terminal_or_when_asked_for() {
    let stack = Stack::start().await;
    stack.set_secret("pw", "orders").await;
    let run = async |flags: &[&str], script| {
        stack.cli(&[&["run", "--secret", "P=pw"], flags, &["--", "sh", "-c", script]].concat()).await
    };
    run(&[], "echo orders").await.failed(1, "--lossy");
    assert_eq!(run(&["--lossy"], "echo orders").await.ok(), "***\n");
    let detached = run(&["--detach"], "echo orders").await.ok();
    stack.cli(&["logs", "-f", detached.trim()]).await.failed(1, "was masked");
    assert_eq!(run(&[], "echo '***'; echo orders >&2").await.ok(), "***\n");
    let line = format!("{} run --secret P=pw -- echo orders", stack.command(&[]).get_program().display());
    let mut terminal = Command::new("script");
    terminal.args(["-qec", &line, "/dev/null"]).env("OUTRIGGER_CONFIG", stack.path("cli.toml"));
    assert!(Process::start(terminal.stdin(std::process::Stdio::null())).finish().await.ok().contains("***"));
}

#[tokio::test]
async fn only_the_successful_attempt_reaches_stdout() {
    let script = "echo attempt $OUTRIGGER_ATTEMPT; test $OUTRIGGER_ATTEMPT = 2";
    let run = Stack::start().await.cli(&["run", "--attempts", "3", "--", "sh", "-c", script]).await;
    assert_eq!(run.ok(), "attempt 2\n");
    assert!(run.stderr.contains("attempt 1\n"), "{}", run.stderr);
}

#[tokio::test]
async fn data_on_stdin_is_never_dropped_in_silence() {
    let stack = Stack::start().await;
    let (config, input) = (stack.write("app.conf", "old"), stack.write("input", "new"));
    let tee = async |flags: &[&str]| {
        let mut run = stack.command(&[&["run"], flags, &["--", "tee", &config]].concat());
        Process::start(run.stdin(File::open(&input).unwrap())).finish().await
    };
    tee(&[]).await.failed(2, "-n");
    assert_eq!((fs::read_to_string(&config).unwrap(), stack.runs("").await.len()), ("old".into(), 0));
    tee(&["-n"]).await.ok();

    let (script, gate) = gated(&stack, "echo up", "true");
    let (reader, mut writer) = std::io::pipe().unwrap();
    let start =
        || Process::start(stack.command(&["run", "--", "sh", "-c", &script]).stdin(reader.try_clone().unwrap()));
    fs::write(&gate, "").unwrap();
    start().finish().await.ok();
    fs::remove_file(&gate).unwrap();
    let mut late = start();
    late.printed("up").await;
    writer.write_all(b"new").unwrap();
    fs::write(&gate, "").unwrap();
    late.finish().await.failed(1, "data came on stdin");
}

#[tokio::test]
async fn a_key_with_another_command_is_refused() {
    let stack = Stack::start().await;
    let echo = async |word| stack.cli(&["run", "--key", "K", "--", "echo", word]).await;
    assert_eq!([echo("v1").await.ok(), echo("v1").await.ok()], ["v1\n"; 2]);
    echo("v2").await.failed(1, "whose spec differs");

    stack.apply(&manifest("Job", "name: a", "command: ['true']")).await.ok();
    let start = async |variable| stack.cli(&["run", "job/a", "--key", "K", "--env", variable]).await;
    start("V=1").await.ok();
    start("V=2").await.failed(1, "whose spec differs");
}

#[tokio::test]
async fn a_rollout_that_skipped_a_machine_is_no_success() {
    let stack = Stack::start_with(&[], &[("CONTROL__RECOVERY__AWAY_AFTER", "0s")]).await;
    stack.agent("off", &[]).await.stop(Signal::SIGTERM).await;
    stack.reaches(Kind::Machine, "off", "Offline").await;
    // One has joined and never connected, and the other is no worker.
    outrigger_worker::Worker::join(stack.scratch("new"), &stack.join_token("local").await, "new").await.unwrap();
    let (dir, token) = (stack.scratch("node"), stack.join_token("local").await);
    let _node = stack.spawn(&["agent", "--dir", &dir, "--name", "node", "--join", &token, "--roles", "node"]);
    stack.reaches(Kind::Machine, "node", "Online").await;
    stack.cli(&["run", "--all", "--", "true"]).await.failed(1, "ended Failed: 2 of 3 skipped");
    stack.apply(&manifest("Job", "name: fleet", "command: ['true'], rollout: {offline: skip}")).await.ok();
    stack.cli(&["run", "job/fleet"]).await.ok();
    let typo = manifest("Run", "name: typo", "command: ['true'], rollout: {machines: [local, lokal]}");
    stack.apply(&typo).await.ok();
    assert_eq!(stack.reaches(Kind::Run, "typo", "Failed").await.status["rollout"]["skipped"], 1);

    let browser = Browser::start().await;
    browser.open(&stack.fact("/console")).await;
    browser.click("Runs").await;
    browser.shows(".badge.warn", "Partial").await;
    browser.click("Jobs").await;
    until("the job's result is partial", async || browser.texts(".results .warn").await.len() == 1).await;
    browser.had_no_errors().await;
}

#[tokio::test]
async fn what_a_command_left_running_is_named_in_its_reason_and_its_log() {
    let stack = Stack::start().await;
    let run = stack.detach(&[], "sleep 600 &").await;
    let reason = stack.reaches(Kind::Run, &run, "Succeeded").await.status["reason"].to_string();
    assert!(reason.contains("was killed: sleep (pid"), "{reason}");
    stack.cli(&["logs", &run]).await.failed(0, "was killed: sleep (pid");
}

#[tokio::test]
async fn a_script_that_windows_saved_runs_as_a_clean_one() {
    let stack = Stack::start().await;
    for script in ["cd /usr\r\npwd\r\n", "\u{feff}#!/bin/sh\r\ncd /usr\r\npwd\r"] {
        let run = stack.rest("POST runs", json!({"spec": {"script": script}})).await.json(201);
        assert_eq!(stack.cli(&["logs", "-f", run["metadata"]["name"].as_str().unwrap()]).await.ok(), "/usr\n");
    }
}

#[tokio::test]
async fn deleting_a_job_cancels_its_runs_that_wait() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    for (name, more) in [("plain", ""), ("timed", ", schedule: {cron: '* * * * * *', overlap: queue}")] {
        stack.apply(&manifest("Job", &format!("name: {name}"), &format!("command: ['true']{more}"))).await.ok();
        stack.cli(&["run", "--detach", &format!("job/{name}")]).await.ok();
    }
    until("several wait", async || stack.runs("outrigger.dev/job=timed").await.len() >= 3).await;
    for job in ["plain", "timed"] {
        stack.cli(&["delete", "job", job]).await.ok();
    }
    for (run, status) in stack.runs("").await {
        assert_eq!((run.phase(), &*status.reason), ("Cancelled", "its job was deleted"));
    }
}

#[tokio::test]
async fn sigterm_cancels_the_run_as_ctrl_c_does() {
    let stack = Stack::start().await;
    let mut run = stack.spawn(&["run", "--", "sh", "-c", "echo up; sleep 600"]);
    run.printed("up").await;
    run.stop(Signal::SIGTERM).await.failed(1, "ended Cancelled");
}

#[tokio::test]
async fn an_attempt_that_was_never_made_is_not_found() {
    let stack = Stack::start().await;
    let run = stack.detach(&[], "echo once").await;
    stack.reaches(Kind::Run, &run, "Succeeded").await;
    assert_eq!(stack.rest(&format!("GET runs/{run}/logs?attempt=1"), Value::Null).await.text(), "once\n");
    for query in ["attempt=9", "attempt=2&follow=true"] {
        stack.rest(&format!("GET runs/{run}/logs?{query}"), Value::Null).await.problem(404, "NOT_FOUND");
    }
}

#[tokio::test]
async fn lists_of_tokens_have_every_page() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let count = async |noun| stack.cli(&[noun, "list", "-o", "json"]).await.json()["items"].as_array().unwrap().len();
    let before = count("token").await;
    let many = "
        INSERT INTO tokens (id, project, name, role, cluster, pepper, digest)
        SELECT lpad(to_hex(i), 16, '0'), 'default', '', 'viewer', '', '', '' FROM generate_series(1, 10001) i;
        INSERT INTO join_tokens (id, project, cluster, pepper, digest, uses_left, expires_at)
        SELECT lpad(to_hex(i), 16, '0'), 'default', 'a', '', '', 1, now() + '1 day' FROM generate_series(1, 10001) i";
    stack.sql("control/database.url").await.0.batch_execute(many).await.unwrap();
    assert_eq!([count("token").await - before, count("join-token").await], [10_001; 2]);
    assert_eq!(
        stack.rest("GET tokens", Value::Null).await.json(200)["items"].as_array().unwrap().len(),
        before + 10_001
    );
}
