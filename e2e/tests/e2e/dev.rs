//! `outrigger dev`, and what every service has.

use std::{collections::BTreeSet, process::Command};

use futures::{StreamExt, stream};
use nix::sys::signal::Signal;
use outrigger_client::Kind;
use outrigger_e2e::{Process, SERVICES, Stack, is_alive, outrigger, processes_with, send, until};
use outrigger_identity::{PeerRole, tls};
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest,
};

use crate::manifest;

fn pids(stack: &Stack) -> BTreeSet<u32> {
    SERVICES.into_iter().chain(["agent", "postgres"]).map(|name| stack.pid(name)).collect()
}

#[tokio::test]
async fn ctrl_c_leaves_no_process_and_a_second_start_has_the_data() {
    let mut stack = Stack::start().await;
    let first = pids(&stack);
    assert!(first.len() == 6 && first.iter().all(|pid| is_alive(*pid)));
    stack.apply(&manifest("Object", "name: kept", "n: 1")).await.ok();
    let marker = stack.scratch("marker");
    let run = stack.detach(&[], &format!("echo before; sleep 600; : {marker}")).await;
    stack.spawn(&["logs", "-f", &run]).printed("before").await;

    stack.dev.stop(Signal::SIGINT).await.ok();
    assert!(!first.iter().any(|pid| is_alive(*pid)));
    assert_eq!(processes_with(&stack.scratch("")), [0; 0]);
    stack.cli(&["get", "runs"]).await.failed(1, "`outrigger dev` starts a local one");

    stack.start_again().await;
    assert_eq!(stack.get(Kind::Object, "kept").await.spec["n"], 1);
    assert_eq!(stack.cli(&["logs", &run]).await.ok(), "before\n");
    assert_eq!(stack.reaches(Kind::Run, &run, "Lost").await.status["reason"], "its worker was shut down");
    assert_eq!(stack.cli(&["run", "--", "echo", "again"]).await.ok(), "again\n");
}

#[tokio::test]
async fn a_killed_dev_takes_its_children_with_it() {
    let mut stack = Stack::start().await;
    let children = pids(&stack);
    stack.dev.stop(Signal::SIGKILL).await;
    until("the children have ended", async || !children.iter().any(|pid| is_alive(*pid))).await;
    stack.start_again().await;
    stack.cli(&["run", "--", "true"]).await.ok();
}

#[tokio::test]
async fn a_child_that_dies_is_started_again_and_work_goes_on() {
    let stack = Stack::start().await;
    for process in SERVICES.into_iter().chain(["agent", "postgres"]) {
        stack.restart(process, Signal::SIGKILL).await;
        until("a run works", async || {
            stack.cli(&["run", "--", "echo", process]).await.stdout == format!("{process}\n").as_bytes()
        })
        .await;
    }
}

#[tokio::test]
async fn the_demo_works_and_so_do_the_commands_that_it_prints() {
    let stack = Stack::start_with(&["--demo"], &[]).await;
    let printed = stack.dev.stdout();
    for shown in ["Linux", "Hello from a web server", "Queued", "Running", "Succeeded", "Ready"] {
        assert!(printed.contains(shown), "{shown} is not in {printed}");
    }
    let steps = printed.split_once("try:").unwrap().1.split_once("Logs are").unwrap().0;
    let pasted = Process::start(Command::new("sh").args(["-ec", steps])).finish().await.ok();
    assert!(
        pasted.contains("Linux") && pasted.contains("Online") && pasted.contains("Hello from a web server"),
        "{pasted}"
    );
}

#[tokio::test]
async fn a_directory_or_a_port_in_use_says_what_to_do() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    Process::start(outrigger().args(["dev", "--dir"]).arg(stack.path("")))
        .finish()
        .await
        .failed(1, "--dir DIR --free-ports");
    let config = stack.path("watch/config.toml");
    Process::start(outrigger().args(["serve", "watch", "--config"]).arg(config))
        .finish()
        .await
        .failed(1, "is in use; stop what listens there, or change admin.listen");
    // Whether this test or something else holds the port, it is in use.
    let _held = std::net::TcpListener::bind("127.0.0.1:7400");
    Process::start(outrigger().args(["dev", "--dir", &stack.scratch("other")]))
        .finish()
        .await
        .failed(1, "port 7400 is in use; stop what listens there, or run `outrigger dev --free-ports`");
}

#[tokio::test]
async fn another_stack_can_use_a_database_that_is_given_to_it() {
    let host = Stack::start_with(&["--no-agent"], &[]).await;
    let url = host.lend_postgres().await;
    let stack = Stack::start_with(&["--database-url", url.trim()], &[]).await;
    assert!(stack.state()["processes"].get("postgres").is_none());
    stack.cli(&["run", "--", "true"]).await.ok();
}

#[tokio::test]
async fn every_service_has_probes_metrics_health_and_reflection() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let status = stack.cli(&["status", "-o", "json"]).await.json();
    assert!(
        status["services"][0]["evidence"]["postgres"].as_str().unwrap().ends_with("writable primary, TLS"),
        "{status}"
    );
    assert_eq!(
        stack.cli(&["migrate"]).await.ok(),
        format!("the schema is at version {}\n", outrigger_db::SCHEMA_VERSION)
    );

    for role in PeerRole::SERVICES {
        let get = async |path| {
            send(http::Request::get(stack.fact(&format!("/processes/{role}/admin")) + path), "").await.unwrap()
        };
        assert_eq!((get("/livez").await.status.as_u16(), get("/readyz").await.status.as_u16()), (200, 200));
        let metrics = get("/metrics").await.text();
        assert!(
            metrics.contains("\noutrigger_ready 1\n")
                && metrics.lines().all(|line| line.starts_with('#') || line.starts_with("outrigger_")),
            "{metrics}"
        );

        let (address, config) = (
            stack.fact(&format!("/processes/{role}/grpc")),
            std::sync::Arc::new(tls::client(&stack.read("ca.pem"), role, None).unwrap()),
        );
        let channel = outrigger_dial::channel(&address, outrigger_dial::Route::Direct, move || config.clone()).unwrap();
        let health = HealthClient::new(channel.clone()).check(HealthCheckRequest::default()).await.unwrap();
        assert_eq!(health.get_ref().status(), ServingStatus::Serving);
        let list = ServerReflectionRequest {
            message_request: Some(MessageRequest::ListServices(String::new())),
            ..Default::default()
        };
        let mut replies = ServerReflectionClient::new(channel)
            .server_reflection_info(stream::iter([list]))
            .await
            .unwrap()
            .into_inner();
        assert!(format!("{:?}", replies.next().await).contains("outrigger.v1.ProbeService"));
        assert!(send(http::Request::get(format!("http://{address}/")), "").await.is_err(), "{role} speaks plain text");
    }
}
