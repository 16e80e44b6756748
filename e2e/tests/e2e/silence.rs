//! Connections that go silent without closing.

use std::{fs, path::Path};

use futures::future::join_all;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use outrigger_client::{Kind, Reference};
use outrigger_e2e::{Stack, eventually, signal, until};

use crate::{
    architectures::{architecture, settles},
    gated,
};

#[tokio::test]
async fn one_timeout_rids_a_pool_of_all_its_silent_connections() {
    const IDLE: usize = 60;
    let settings = [("CONTROL__DATABASE__CALL_TIMEOUT", "3s"), ("CONTROL__DATABASE__POOL_SIZE", "80")];
    let stack = Stack::start_with(&["--no-agent"], &settings).await;
    let project = Reference::new(Kind::Project, "default");
    let failures = async || {
        let mut failures = 0;
        until("a read succeeds", async || stack.client.get(&project).await.inspect_err(|_| failures += 1).is_ok())
            .await;
        failures
    };
    let ((locker, _first), (sql, _second)) =
        (stack.sql("database-owner.url").await, stack.sql("database-superuser.url").await);
    locker.batch_execute("BEGIN; LOCK resources").await.unwrap();
    let fill_the_pool = async {
        let waiting =
            "SELECT pid FROM pg_stat_activity WHERE usename = 'outrigger_control' AND wait_event_type = 'Lock'";
        let all = async || sql.query(waiting, &[]).await.ok().filter(|backends| backends.len() >= IDLE);
        let backends = eventually("each read has a connection", all).await;
        locker.batch_execute("COMMIT").await.unwrap();
        backends
    };
    let (_, backends) = tokio::join!(join_all((0..IDLE).map(|_| failures())), fill_the_pool);

    let send = |signal| backends.iter().for_each(|row| _ = kill(Pid::from_raw(row.get(0)), signal));
    send(Signal::SIGSTOP);
    let failures = failures().await;
    send(Signal::SIGCONT);
    assert!(failures <= 2, "{failures} reads failed");
}

#[tokio::test]
async fn a_service_that_dials_a_silent_database_gives_up_after_its_call_timeout() {
    let stack = Stack::start_with(&["--no-agent"], &[("CONTROL__DATABASE__CALL_TIMEOUT", "3s")]).await;
    let (sql, _connection) = stack.sql("database-superuser.url").await;
    // The kernel still accepts connections for it.
    signal(stack.pid("postgres"), Signal::SIGSTOP);
    let end_all = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'outrigger_control'";
    sql.batch_execute(end_all).await.unwrap();
    let gave_up = |after| stack.read("logs/control.log").contains(&format!("did not answer within {after}"));
    until("control gives up", async || gave_up("3s") || gave_up("10s")).await;
    signal(stack.pid("postgres"), Signal::SIGCONT);
    assert!(gave_up("3s"));
    stack.ready().await;
}

#[tokio::test]
async fn an_architecture_is_not_put_off_for_a_query_that_got_no_answer() {
    let stack = Stack::start_with(&[], &[("CONTROL__DATABASE__CALL_TIMEOUT", "3s")]).await;
    let begun = stack.scratch("begun");
    let (script, gate) = gated(&stack, &format!("touch {begun}"), "true");
    stack
        .apply(&architecture("slow", &format!("resource \"command\" \"a\" {{ apply = \"{script}\" }}"), ""))
        .await
        .ok();
    until("it is being applied", async || Path::new(&begun).exists()).await;

    // The step that takes the machine's reply reads the architecture's key.
    let (locker, _connection) = stack.sql("database-owner.url").await;
    locker.batch_execute("BEGIN; LOCK secrets").await.unwrap();
    fs::write(gate, "").unwrap();
    let says = |text| stack.read("logs/control.log").contains(text);
    until("the step gives up", async || says("a round of architectures failed") || says("a step failed")).await;
    locker.batch_execute("COMMIT").await.unwrap();
    assert!(!says("a step failed"), "it was put off as a broken one is");
    settles(&stack, "slow", "Applied").await;
}

#[tokio::test]
async fn an_agent_gives_up_a_silent_connection_after_its_own_timeout() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let (patient, mut hasty) = (
        stack.agent("patient", &["--connection-timeout=1h"]).await,
        stack.agent("hasty", &["--connection-timeout=4s"]).await,
    );
    let send = |with| ["worker-ingress", "node-edge"].into_iter().for_each(|service| signal(stack.pid(service), with));
    send(Signal::SIGSTOP);
    hasty.printed("the worker is not connected").await;
    hasty.printed("the node is not connected").await;
    let said = patient.stderr();
    send(Signal::SIGCONT);
    assert!(!said.contains("not connected"), "{said}");
    stack.cli(&["run", "--machine", "hasty", "--", "true"]).await.ok();
}
