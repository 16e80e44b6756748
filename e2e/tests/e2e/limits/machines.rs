//! One machine gets only its share of control.

use futures::future::join_all;
use nix::sys::signal::Signal;
use outrigger_client::{Kind, Resource};
use outrigger_e2e::{Stack, call, eventually, in_time, until};
use outrigger_identity::PeerRole::Control;
use outrigger_proto::v1::{
    AppendDaemonLogRequest, BeginSessionRequest, DaemonChunk, DaemonReport, End, FiredAttempt, FiredRun,
    FollowOrdersRequest, MachineReport, RecordFiredRequest, RecordSessionsRequest, ReportMachineRequest, SessionNews,
    SshReport, begin_session_request, ssh_service_client::SshServiceClient,
    standing_service_client::StandingServiceClient,
};
use prost::{Message, encoding};
use russh::keys::{PrivateKey, ssh_key::private::Ed25519Keypair};
use serde_json::json;

use super::Capped;
use crate::offline::{job, stands};

const REPORT: &str = "/outrigger.v1.StandingService/ReportMachine";
const FIRED: &str = "/outrigger.v1.StandingService/RecordFired";
const LOG: &str = "/outrigger.v1.StandingService/AppendDaemonLog";
const SESSIONS: &str = "/outrigger.v1.SshService/RecordSessions";

fn reporting(report: MachineReport) -> ReportMachineRequest {
    ReportMachineRequest { report: Some(report), facts: "{}".into(), usage: "{}".into(), clock_ms: 0 }
}

#[tokio::test]
async fn a_machines_calls_its_report_and_its_orders_are_bounded() {
    let stack = &Capped::start(&["--no-agent"], &[]).await;
    stack.agent("loud", &[]).await.stop(Signal::SIGTERM).await.ok();
    let keys = Stack::machine_keys(stack.scratch("loud"));
    let dial = || stack.dial(Control, Some(&keys));

    // Each two bytes are one daemon of a report.
    let mut crowded = Vec::new();
    encoding::bytes::encode(1, &[0x3a_u8, 0].repeat(1_000_000), &mut crowded);
    let log = |data: Vec<u8>| {
        let chunks = vec![DaemonChunk { data: data.into(), ..DaemonChunk::default() }];
        AppendDaemonLogRequest { daemon_uid: String::new(), chunks }.encode_to_vec()
    };
    let facts = format!("{{{}}}", " ".repeat(32 * 1024));
    for (path, message, saying) in [
        (REPORT, crowded, "more than 100000 items"),
        (LOG, log(vec![0; 2_200_000]), "limit of 2 MiB"),
        (REPORT, ReportMachineRequest { facts, ..reporting(MachineReport::default()) }.encode_to_vec(), "32 KiB"),
        (FIRED, RecordFiredRequest { runs: vec![FiredRun::default(); 257] }.encode_to_vec(), "256 runs"),
        (
            SESSIONS,
            RecordSessionsRequest { sessions: vec![SessionNews::default(); 1025] }.encode_to_vec(),
            "1024 sessions",
        ),
    ] {
        let refusal = call(dial(), path, None, &message).await.unwrap_err();
        assert!(refusal.message().contains(saying), "{path}: {refusal}");
    }
    // Output may look like a message with many items.
    call(dial(), LOG, None, &log([0x3a, 0].repeat(500_000))).await.unwrap();

    // While the database holds up one call that is large once decoded, there is no room for more of them.
    let (sql, _connection) = stack.sql("database-owner.url").await;
    sql.batch_execute("BEGIN; LOCK standing").await.unwrap();
    let run = FiredRun { attempts: vec![FiredAttempt::default(); 99_000], ..FiredRun::default() };
    let heavy = RecordFiredRequest { runs: vec![run] }.encode_to_vec();
    let calls = (0..3).map(|_| Box::pin(call(dial(), FIRED, None, &heavy)));
    let (first, _, others) = futures::future::select_all(calls).await;
    assert!(first.unwrap_err().message().contains("limit of 32 MiB"));
    sql.batch_execute("COMMIT").await.unwrap();
    assert!(join_all(others).await.iter().any(Result::is_ok));

    let mut control = StandingServiceClient::new(dial());
    let words = vec!["word".to_owned(); 20_000];
    let report = MachineReport {
        jobs: words.clone(),
        earlier_jobs: words.clone(),
        daemons: vec![DaemonReport { name: "word".into(), ..DaemonReport::default() }; 20_000],
        ssh: Some(SshReport { users: words, ..SshReport::default() }),
        ..MachineReport::default()
    };
    control.report_machine(reporting(report)).await.unwrap();
    let stored: i32 = sql.query_one("SELECT max(octet_length(report)) FROM standing", &[]).await.unwrap().get(0);
    assert!(stored < 8192, "{stored} bytes");

    let follow = async || control.clone().follow_orders(FollowOrdersRequest {}).await;
    let mut streams = Vec::new();
    for _ in 0..4 {
        streams.push(eventually("a stream of orders", async || follow().await.ok()).await);
    }
    assert!(follow().await.unwrap_err().message().contains("limit of 4 streams"));
    drop(streams);
    until("there is room for another", async || follow().await.is_ok()).await;

    let spec = json!({"script": "x".repeat(250 * 1024), "placement": {"machine": "loud"}});
    let daemons: Vec<_> = (0..17).map(|n| Resource::new(Kind::Daemon, format!("d{n:02}"), spec.clone())).collect();
    stack.client.apply(&daemons).await.unwrap();
    for (name, is_left_out) in [("d15", false), ("d16", true)] {
        let on = stack.get(Kind::Daemon, name).await.status["machines"][0].to_string();
        assert_eq!(on.contains("limit of 8 MiB"), is_left_out, "{on}");
    }
}

#[tokio::test]
async fn a_machine_has_only_so_many_runs_and_sessions_open() {
    let stack = &Capped::start(&["--no-agent"], &[]).await;
    let mut agent = stack.agent("loud", &[]).await;
    stack.apply(&job("yearly", "loud", "true", "cron: '@yearly'", "")).await.ok();
    stands(stack, "yearly", "Current").await;
    let version = stack.get(Kind::Job, "yearly").await.status["machines"][0]["version"].as_str().unwrap().to_owned();
    let key = PrivateKey::from(Ed25519Keypair::from_seed(&[7; 32])).public_key().to_openssh().unwrap();
    let certificate = stack.client.grant_ssh("loud", "", &key, false).await.unwrap().certificate;
    agent.stop(Signal::SIGTERM).await.ok();
    let channel = stack.dial(Control, Some(&Stack::machine_keys(stack.scratch("loud"))));

    let mut control = StandingServiceClient::new(channel.clone());
    for batch in 0..5 {
        let fired =
            |n: i64| FiredRun { version: version.clone(), due_ms: 1000 * (256 * batch + n), ..FiredRun::default() };
        let answer = control.record_fired(RecordFiredRequest { runs: (1..=256).map(fired).collect() }).await.unwrap();
        assert!(answer.get_ref().refusals.iter().all(String::is_empty));
    }
    let (sql, _connection) = stack.sql("database-owner.url").await;
    let open = "SELECT count(*), extract(epoch FROM min(scheduled_at))::bigint FROM runs WHERE phase = 'Running'";
    let open = sql.query_one(open, &[]).await.unwrap();
    assert_eq!((open.get::<_, i64>(0), open.get::<_, i64>(1)), (1088, 1280 - 1088 + 1));

    // Far more calls come at once than a machine has turns, and they wait.
    let kind = begin_session_request::Kind::Command.into();
    let request = BeginSessionRequest { certificate, kind, ..BeginSessionRequest::default() };
    let begin = async || SshServiceClient::new(channel.clone()).begin_session(request.clone()).await;
    let begun = in_time("the sessions to begin", join_all((0..512).map(|_| begin()))).await;
    let mut runs: Vec<_> = begun.into_iter().map(|answer| answer.unwrap().into_inner().run).collect();
    assert!(begin().await.unwrap_err().message().contains("limit of 512 sessions"));
    let sessions = vec![SessionNews { run: runs.remove(0), end: Some(End::default()), ..SessionNews::default() }];
    SshServiceClient::new(channel.clone()).record_sessions(RecordSessionsRequest { sessions }).await.unwrap();
    begin().await.unwrap();
}
