//! The example worker, which shares no code with Outrigger.

use std::{env, fs, process::Command};

use nix::sys::signal::Signal;
use outrigger_client::Kind;
use outrigger_e2e::{Process, Stack};
use serde_json::json;

#[tokio::test]
async fn a_python_worker_joins_and_completes_runs_also_across_a_break() {
    let stack = Stack::start_with(&["--no-agent"], &[("WORKER_INGRESS__LIMITS__MESSAGE_BYTES", "1024")]).await;
    let mut python = Command::new(env::var_os("WORKER_PYTHON").expect("scripts/test sets WORKER_PYTHON"));
    python.args([
        "-B",
        concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/python-worker/main.py"),
        &stack.scratch("py"),
        "py",
    ]);
    let mut worker = Process::start(python.env_clear().env("OUTRIGGER_JOIN", stack.join_token("local").await));
    worker.printed("connected").await;
    let run = |handler, flags: &[&str]| stack.spawn(&[&["run", "--handler", handler], flags].concat());

    let input = json!({"text": "é".repeat(5000)}).to_string();
    assert_eq!(run("echo", &["--input", &input]).finish().await.ok(), format!("hello from attempt 1\n{input}\n"));
    stack.set_secret("word", "hunter2").await;
    assert_eq!(run("secret", &["--secret", "WORD=word", "--lossy"]).finish().await.ok(), "***7\n");
    run("secret", &["--secret", "WORD=word"]).finish().await.failed(1, "was masked");
    run("fail", &[]).finish().await.failed(1, "ended Failed: on purpose");

    let gate = stack.scratch("gate");
    let [mut cancelled, mut kept] = [(); 2].map(|()| run("wait", &["--input", &json!(gate).to_string()]));
    cancelled.printed("up").await;
    kept.printed("up").await;
    cancelled.stop(Signal::SIGINT).await.failed(1, "ended Cancelled: cancelled on request\n");
    stack.restart("worker-ingress", Signal::SIGKILL).await;
    fs::write(gate, "").unwrap();
    assert_eq!(kept.finish().await.ok(), "up\ndown\n");
    assert_eq!(stack.get(Kind::Machine, "py").await.status["worker"]["handlers"].as_array().unwrap().len(), 4);
}
