//! The files that runs leave.

use std::{fs, os::unix::fs::PermissionsExt};

use nix::sys::signal::Signal;
use outrigger_client::Kind;
use outrigger_e2e::{Process, Proxy, Stack, pattern, sha256_hex, until};
use serde_json::json;

use super::{ended, phases, start, step_is, workflow};
use crate::manifest;

#[tokio::test]
async fn a_job_keeps_the_files_of_its_last_attempt_and_fails_for_one_that_cannot_be_kept() {
    let limits = [("CONTROL__LIMITS__ARTIFACT_BYTES", "100000"), ("CONTROL__LIMITS__PROJECT_ARTIFACT_BYTES", "150000")];
    let stack = crate::limits::Capped::start(&[], &limits).await;
    let script = r#"cd "$OUTRIGGER_ARTIFACTS"; mkdir d; echo $OUTRIGGER_ATTEMPT > "d/try $OUTRIGGER_ATTEMPT é"; chmod +x d/*; exit 3"#;
    stack
        .apply(&manifest(
            "Job",
            "name: j",
            &format!("retry: {{attempts: 2, backoff: 1ms}}, script: {script:?}").replace("\\u{e9}", "é"),
        ))
        .await
        .ok();
    let run = stack.cli(&["run", "job/j", "--detach"]).await.ok().trim().to_owned();
    stack.reaches(Kind::Run, &run, "Failed").await;
    let listed = stack.cli(&["artifacts", "list", &run, "-o", "json"]).await.json();
    assert_eq!(
        listed["items"],
        json!([{"path": "d/try 2 é", "bytes": 2, "digest": sha256_hex(b"2\n"), "executable": true, "expired": false}])
    );
    stack.cli(&["artifacts", "get", &run, "--to", &stack.scratch("out")]).await.ok();
    assert_eq!(fs::metadata(stack.scratch("out/d/try 2 é")).unwrap().permissions().mode() & 0o777, 0o700);

    // Neither a name from the server nor a link that is there already leads out of the folder.
    fs::create_dir_all(stack.scratch("linked")).unwrap();
    std::os::unix::fs::symlink(stack.scratch(""), stack.scratch("linked/d")).unwrap();
    assert_eq!(stack.cli(&["artifacts", "get", &run, "--to", &stack.scratch("linked")]).await.code, Some(1));
    let (sql, _connection) = stack.sql("database-owner.url").await;
    sql.execute("UPDATE outrigger.artifacts SET path = '../try 2 é'", &[]).await.unwrap();
    stack
        .cli(&["artifacts", "get", &run, "--to", &stack.scratch("out")])
        .await
        .failed(1, "not a path within its folder");
    assert!(!fs::exists(stack.scratch("try 2 é")).unwrap());

    let leaving =
        async |script: &str| stack.cli(&["run", "--", "sh", "-c", &format!("cd $OUTRIGGER_ARTIFACTS; {script}")]).await;
    for (script, why) in [
        ("ln -s /etc/passwd users", "\"users\" is a link"),
        ("mkfifo pipe", "neither a file nor a folder"),
        ("touch \"$(printf 'a\\nb')\"", "control character"),
        ("touch $(seq 1001)", "more than the limit of 1000 files"),
        ("head -c 100001 /dev/zero > big", "limits.artifact_bytes"),
    ] {
        leaving(script).await.failed(1, why);
    }
    leaving("head -c 100000 /dev/zero > big").await.ok();
    leaving("head -c 100000 /dev/zero > big").await.failed(1, "limits.project_artifact_bytes");
    let fired = crate::offline::job("f", "local", "date > $OUTRIGGER_ARTIFACTS/d", "cron: '@daily'", "");
    stack.apply(&fired).await.failed(1, "has no artifacts");
}

#[tokio::test]
async fn artifacts_go_with_their_run_unless_keep_says_otherwise() {
    let stack = Stack::start_with(&[], &[("CONTROL__RETENTION__RUNS", "1s")]).await;
    let step = |name: &str, artifacts: serde_json::Value| json!({"name": name, "artifacts": artifacts, "script": r#"echo x > "$OUTRIGGER_ARTIFACTS/f""#});
    let kept = json!([step("brief", json!({"keep": "0s"})), step("long", json!({"keep": "1h"})), {"name": "ask", "needs": ["brief", "long"], "approval": {}},
                      {"name": "use", "needs": ["ask"], "inputs": ["brief"], "script": r#"cat "$OUTRIGGER_INPUTS/brief/f""#}]);
    stack
        .apply(&[workflow("kept", kept, ""), workflow("usual", json!([step("usual", json!({}))]), "")].concat())
        .await
        .ok();
    let run = start(&stack, "kept").await;
    step_is(&stack, &run, "ask", "Waiting").await;
    let (usual, (sql, _connection)) = (start(&stack, "usual").await, stack.sql("database-owner.url").await);
    let blobs = async || sql.query_one("SELECT count(*) FROM outrigger.blobs", &[]).await.unwrap().get::<_, i64>(0);
    until("the other has gone", async || {
        stack.cli(&["get", "run", &usual]).await.code == Some(1) && blobs().await == 2
    })
    .await;

    stack.cli(&["approve", &run]).await.ok();
    assert_eq!(phases(&ended(&stack, &run).await), "Succeeded Succeeded Succeeded Succeeded = Succeeded");
    until("one has expired, and the steps' runs have gone", async || {
        blobs().await == 1 && stack.runs("").await.len() == 1
    })
    .await;
    stack.cli(&["artifacts", "get", &run, "brief/f"]).await.failed(1, "expired");
    assert_eq!(stack.cli(&["artifacts", "get", &run, "long/f"]).await.ok(), "x\n");
}

#[tokio::test]
async fn a_transfer_goes_on_where_a_cut_link_or_a_killed_agent_left_it() {
    const BYTES: usize = 24 << 20;
    let (stack, link) = (Stack::start_with(&["--no-agent"], &[]).await, Proxy::start());
    let (token, data) = (stack.join_token("berlin").await, pattern(BYTES));
    let boot = || {
        let mut command = stack.command(&["agent", "--name=till", "--dir", &stack.scratch("till")]);
        Process::start(command.env("OUTRIGGER_JOIN", &token).env("HTTPS_PROXY", format!("http://{}", link.address)))
    };
    let (mut agent, file) = (boot(), stack.write("data", &data));
    let steps = json!([
        {"name": "make", "script": format!(r#"cp {file} "$OUTRIGGER_ARTIFACTS""#)},
        {"name": "use", "needs": ["make"], "script": format!(r#"cmp {file} "$OUTRIGGER_INPUTS/make/data""#)},
    ]);
    stack.apply(&workflow("w", steps, "")).await.ok();
    let run = start(&stack, "w").await;
    let passed = || link.carried() + link.brought();
    for (sixths, kills) in [(2, false), (4, true), (8, false), (9, true)] {
        until("it is under way", async || passed() > BYTES / 6 * sixths).await;
        link.cut(true);
        until("it is cut off", async || stack.get(Kind::Machine, "till").await.status["worker"]["state"] != "Online")
            .await;
        if kills {
            agent.stop(Signal::SIGKILL).await;
            agent = boot();
        }
        link.cut(false);
    }
    assert_eq!(phases(&ended(&stack, &run).await), "Succeeded Succeeded = Succeeded");
    assert!(passed() < 2 * BYTES + (7 << 20), "{} bytes passed", passed());
}
