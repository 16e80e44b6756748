//! Architectures that are declared with kubectl, on a real Kubernetes API server.

use std::{fs, path::Path};

use outrigger_client::Kind;
use outrigger_e2e::{KubeApiServer, Process, Stack, until};
use serde_json::{Value, json};

use crate::{
    architectures::{architecture, file, held, status_where},
    manifest,
    mirror::{join, kubectl},
};

#[tokio::test]
async fn kubectl_applies_one_waits_for_it_and_deletes_it_and_idle_it_ticks_only_at_its_interval() {
    let (stack, api) = tokio::join!(Stack::start_with(&["--no-agent"], &[]), KubeApiServer::start());
    let _operator = Process::start(&mut join(&stack, &api, "berlin", "").await);
    let _agent = stack.agent("pod", &[]).await;
    kubectl(&api, "wait --for=condition=Established crd --all").await;
    let odd = stack.write("odd.yaml", manifest("RemediationPolicy", "name: odd", "cosmetic: Shrug"));
    api.kubectl(&["apply", "-f", &odd]).await.failed(1, "Unsupported value");
    // As the CRD of a later release might.
    let path = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/cosmetic/enum/-";
    let patch = json!([{"op": "add", "path": path, "value": "Shrug"}]);
    kubectl(&api, &format!("patch crd remediationpolicies.outrigger.dev --type=json -p {patch}")).await;
    until("the new CRD is served", async || api.kubectl(&["apply", "-f", &odd]).await.stdout.ends_with(b"created\n"))
        .await;

    let path = stack.scratch("motd");
    let declare = async |content: &str| {
        let fields = "deletionPolicy: Destroy, interval: 3s, remediationPolicyRef: odd";
        let all = architecture("motd", &file("f", &path, content), fields);
        kubectl(&api, &format!("apply -f {}", stack.write("motd.yaml", all))).await;
        kubectl(&api, "wait --for=condition=Ready --timeout=90s architecture/motd remediationpolicy/odd").await;
        assert_eq!(fs::read_to_string(&path).unwrap(), content);
    };
    declare("hello").await;
    declare("again").await;
    assert!(kubectl(&api, "get architectures").await.contains("Applied"));
    assert!(kubectl(&api, "get remediationpolicy odd -o yaml").await.contains("counts as Alert"));
    assert_eq!(stack.get(Kind::RemediationPolicy, "odd").await.spec["cosmetic"], "Alert");

    let seen = status_where(&stack, "motd", |_| true).await.receipts;
    kubectl(&api, "annotate architecture motd note=idle").await;
    status_where(&stack, "motd", |status| status.receipts >= seen + 3).await;
    let export = stack.cli(&["receipts", "export", "motd", "--cluster", "berlin"]).await.ok();
    let time =
        |line: &str| line.parse::<Value>().unwrap()["time"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    let times: Vec<_> = export.lines().skip(seen as usize - 1).take(4).map(time).collect();
    assert!(times.windows(2).all(|pair| pair[1].duration_since(pair[0]).as_secs() >= 3), "{times:?}");

    kubectl(&api, "delete architecture motd --wait=false").await;
    stack.cli(&["approve", "motd", "--cluster", "berlin", "--plan", &held(&stack, "motd").await]).await.ok();
    kubectl(&api, "delete architecture motd --ignore-not-found --timeout=90s").await;
    assert!(!Path::new(&path).exists());
    stack.cli(&["get", "architecture", "motd", "--cluster", "berlin"]).await.failed(1, "motd");
}

#[tokio::test]
async fn a_label_and_a_finalizer_that_is_forced_off_both_reach_outrigger() {
    let (stack, api) = tokio::join!(Stack::start_with(&["--no-agent"], &[]), KubeApiServer::start());
    let _operator = Process::start(&mut join(&stack, &api, "berlin", "").await);
    let (mut agent, path) = (stack.agent("pod", &[]).await, stack.scratch("motd"));
    kubectl(&api, "wait --for=condition=Established crd --all").await;
    let motd = architecture("motd", &file("f", &path, "hello"), "deletionPolicy: Destroy");
    kubectl(&api, &format!("apply -f {}", stack.write("motd.yaml", motd))).await;
    kubectl(&api, "wait --for=condition=Ready --timeout=90s architecture/motd").await;
    let found = async || stack.cli(&["get", "architectures", "-l", "team=ops"]).await.ok().contains("motd");
    kubectl(&api, "label architecture motd team=ops").await;
    until("it has the label", async || found().await).await;

    agent.stop(nix::sys::signal::Signal::SIGTERM).await;
    kubectl(&api, "delete architecture motd --wait=false").await;
    stack.reaches(Kind::Architecture, "motd", "Finalizing").await;
    kubectl(&api, r#"patch architecture motd --type=merge -p {"metadata":{"finalizers":null}}"#).await;
    until("it is gone", async || !found().await).await;
    assert!(Path::new(&path).exists());
}
