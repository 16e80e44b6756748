//! Certificates, peppers and keys change under a running stack.

use std::{
    cell::Cell,
    time::{Duration, Instant, SystemTime},
};

use axum::{Router, body::Body, routing::get};
use futures::{StreamExt, TryStreamExt};
use http_body_util::BodyExt;
use nix::sys::signal::Signal;
use outrigger_client::{Filter, Kind, LogEvent, NewRun, kinds::RunSpec};
use outrigger_e2e::{Origin, SERVICES, Stack, in_time, send, until};
use outrigger_identity::{PeerRole, authority::Authority, expiry, files::write_private, random_hex, tls};

use crate::gateway::{endless, open, provide};

async fn evidence(stack: &Stack, service: &str, name: &str) -> String {
    stack.readyz(service).await.unwrap()["evidence"][name].as_str().unwrap().to_owned()
}

/// Replaces a file, and waits until its service has reloaded it.
async fn replace(stack: &Stack, service: &str, setting: &str, file: &str, contents: &str) {
    let before = evidence(stack, service, setting).await;
    write_private(&stack.path(&format!("{service}/{file}")), contents).unwrap();
    until("it is reloaded", async || evidence(stack, service, setting).await != before).await;
}

async fn renew(stack: &Stack) {
    let generations = async || futures::future::join_all(SERVICES.map(|service| evidence(stack, service, "tls"))).await;
    let before = generations().await;
    stack.cli(&["init", "--domain", "127.0.0.1", "--renew", "--dir", &stack.scratch("stack")]).await.ok();
    until("all have reloaded", async || {
        generations().await.iter().zip(&before).all(|(now, before)| now != before && !now.contains("bad"))
    })
    .await;
}

/// Waits until the agent has renewed since now, and so knows what control knows.
async fn agent_renewed(stack: &Stack) {
    for _ in 0..2 {
        let before = stack.read("agent/machine.json");
        until("the agent renews", async || stack.read("agent/machine.json") != before).await;
    }
}

#[tokio::test]
async fn certificates_peppers_and_keys_rotate_under_load_with_no_failed_call() {
    let stack = Stack::start_with(&[], &[("CONTROL__MACHINES__CERTIFICATE_TTL", "3s")]).await;
    let origin = Origin::serve(Router::new().fallback(get("hello"))).await;
    provide(&stack, "web", &origin.url, "").await;
    stack.client.set_secret("key", b"value").await.unwrap();
    let mut spec = RunSpec::command(["sh", "-c", "test $KEY = value"]);
    spec.secrets.insert("KEY".into(), "key".into());
    // Clients get the new CA first, as they must.
    let (old_ca, new_ca) = (stack.read("ca.pem"), Authority::create("next").unwrap());
    write_private(&stack.path("ca.pem"), format!("{old_ca}{}", new_ca.certificate)).unwrap();

    let (done, rounds) = (Cell::new(false), Cell::new(0));
    // Each round makes new connections to control, watch and the gateway, and has a run go through the ingress.
    let round = async || {
        let client = stack.client_as(&stack.fact("/token"));
        let run = client.submit(NewRun::new(&spec)).await.unwrap();
        let events: Vec<_> = in_time("a run", client.logs(&run.name, true).try_collect()).await.unwrap();
        assert!(
            matches!(events.last(), Some(LogEvent::Ended(run)) if run.phase() == "Succeeded")
                && !events.iter().any(|event| matches!(event, LogEvent::Interrupted(_))),
            "{events:?}"
        );
        client.watch(&Filter::new(Kind::Machine), None).next().await.unwrap().unwrap();
        // A token moves to a new pepper only when it is used.
        stack.client_as(stack.fact("/console").split_once("#token=").unwrap().1).status().await.unwrap();
        assert_eq!(send(stack.request("GET", "/p/web/"), "").await.unwrap().text(), "hello");
        rounds.set(rounds.get() + 1);
    };
    let load = async || {
        while !done.get() {
            round().await;
        }
    };
    let (sql, _connection) = stack.sql("database-owner.url").await;
    let rotate = async {
        renew(&stack).await;
        agent_renewed(&stack).await;
        write_private(&stack.path("ca.key"), &new_ca.key).unwrap();
        renew(&stack).await;

        let (bundle, machines_ca) = (stack.path("control/machines-ca.pem"), Authority::create("next").unwrap());
        write_private(&bundle, stack.read("control/machines-ca.pem") + &machines_ca.certificate).unwrap();
        renew(&stack).await;
        write_private(&stack.path("control/machines-ca.key"), &machines_ca.key).unwrap();
        until("the agent has a certificate of the new CA", async || {
            let chain = tls::certificates(&Stack::machine_keys(stack.path("agent")).certificate).unwrap();
            tls::issuer(&chain, &machines_ca.certificate).is_ok()
        })
        .await;
        write_private(&bundle, &machines_ca.certificate).unwrap();
        renew(&stack).await;

        for (service, setting, file, users) in [
            ("control", "api_pepper", "api.pepper", "SELECT pepper FROM tokens WHERE parent IS NULL"),
            ("worker-ingress", "worker_pepper", "worker.pepper", "SELECT pepper FROM machines"),
            ("control", "secret_key", "secret.key", "SELECT key FROM secrets"),
            ("control", "signing_key", "signing.key", ""),
        ] {
            let (old, new) = (stack.read(&format!("{service}/{file}")), random_hex::<32>() + "\n");
            let in_use =
                async || sql.query(users, &[]).await.unwrap().iter().map(|row| row.get(0)).collect::<Vec<String>>();
            let before = in_use().await;
            replace(&stack, service, setting, file, &format!("{old}{new}")).await;
            agent_renewed(&stack).await;
            replace(&stack, service, setting, file, &format!("{new}{old}")).await;
            until("nothing is under the old one", async || in_use().await.iter().all(|id| !before.contains(id))).await;
            // A lesser token that was made under the old pepper lives for one round here.
            let seen = rounds.get();
            until("the load has moved on", async || rounds.get() > seen + 8).await;
            replace(&stack, service, setting, file, &new).await;
        }
        done.set(true);
    };
    tokio::join!(load(), load(), rotate);
    assert!(!stack.read("logs/agent.log").contains("not connected"), "{}", stack.read("logs/agent.log"));

    // With every old key gone, all that connects anew still can.
    write_private(&stack.path("ca.pem"), &new_ca.certificate).unwrap();
    renew(&stack).await;
    stack.restart("agent", Signal::SIGTERM).await;
    until("the node is back", async || send(stack.request("GET", "/p/web/"), "").await.unwrap().status == 200).await;
    round().await;
}

#[tokio::test]
async fn an_owner_who_dropped_a_pepper_too_soon_gets_a_new_token() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    replace(&stack, "control", "api_pepper", "api.pepper", &random_hex::<32>()).await;
    stack.cli(&["get", "runs"]).await.failed(1, "authentication failed");
    stack
        .cli(&["init", "--domain", "127.0.0.1", "--renew", "--new-owner", "--dir", &stack.scratch("stack")])
        .await
        .ok();
    stack.restart("control", Signal::SIGTERM).await;
    stack.cli(&["token", "list"]).await.ok();
}

#[tokio::test]
async fn a_bad_new_file_keeps_the_old_one_and_says_so() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let (good, other) = (stack.read("control/tls.pem"), stack.read("watch/tls.pem"));
    for (setting, file, contents, saying) in [
        ("tls", "tls.pem", "damaged", "not a certificate"),
        ("tls", "tls.pem", &*other, "is not that of control"),
        ("api_pepper", "api.pepper", "abcd", "line 1 is not 32 bytes"),
    ] {
        replace(&stack, "control", setting, file, contents).await;
        let evidence = evidence(&stack, "control", setting).await;
        assert!(
            evidence.starts_with("generation 1, kept")
                && evidence.contains(saying)
                && stack.read("logs/control.log").contains(saying),
            "{evidence}"
        );
        stack.cli(&["get", "runs"]).await.ok();
    }
    replace(&stack, "control", "tls", "tls.pem", &format!("\u{feff}{}", good.replace('\n', "\r\n"))).await;
    assert_eq!(evidence(&stack, "control", "tls").await, "generation 2");
}

#[tokio::test]
async fn a_machine_renews_its_certificate_after_it_has_expired() {
    let stack = Stack::start_with(&["--no-agent"], &[("CONTROL__MACHINES__CERTIFICATE_TTL", "3s")]).await;
    stack.agent("away", &[]).await.stop(Signal::SIGTERM).await.ok();
    let old = Stack::machine_keys(stack.scratch("away"));
    let expires = expiry(&tls::certificates(&old.certificate).unwrap()[0]).unwrap();
    until("it has expired", async || SystemTime::now() > expires + Duration::from_secs(1)).await;
    let refused = outrigger_e2e::call(
        stack.dial(PeerRole::WorkerIngress, Some(&old)),
        "/outrigger.v1.ProbeService/Probe",
        None,
        &[],
    )
    .await;
    assert!(outrigger_dial::is_transport(&refused.unwrap_err()));

    let _agent = stack.spawn(&["agent", "--dir", &stack.scratch("away")]);
    stack.cli(&["run", "--machine", "away", "--", "true"]).await.ok();
}

#[tokio::test(flavor = "multi_thread")]
async fn revoking_a_machine_ends_its_live_streams_within_two_seconds() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let mut agent = stack.agent("stolen", &[]).await;
    let origin = Origin::serve(Router::new().fallback(get(async || endless(&Default::default())))).await;
    provide(&stack, "web", &origin.url, "").await;
    let run = stack.detach(&[], "sleep 600").await;
    stack.reaches(Kind::Run, &run, "Running").await;
    let download = open(stack.request("GET", "/p/web/"), Body::empty()).await;

    stack.cli(&["revoke", "stolen"]).await.ok();
    let revoked = Instant::now();
    agent.printed("the worker is not connected").await;
    agent.printed("the node is not connected").await;
    assert!(revoked.elapsed() < Duration::from_secs(2), "{:?}", revoked.elapsed());
    assert!(in_time("the break", download.collect()).await.is_err());
    assert_eq!(stack.reaches(Kind::Run, &run, "Lost").await.status["reason"], "machine stolen was revoked");

    agent.printed("has revoked it").await;
    let keys = Stack::machine_keys(stack.scratch("stolen"));
    let credential = std::fs::read_to_string(stack.scratch("stolen/worker.credential")).unwrap();
    for (service, path) in [
        (PeerRole::WorkerIngress, "/outrigger.v1.WorkerService/Session"),
        (PeerRole::NodeEdge, "/outrigger.v1.NodeService/Session"),
    ] {
        let answer = outrigger_e2e::call(stack.dial(service, Some(&keys)), path, Some(credential.trim()), &[]).await;
        assert_eq!(answer.unwrap_err().code(), tonic::Code::Unauthenticated);
    }
}
