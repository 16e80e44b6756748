//! What one token can make a service hold in memory, or in temporary files.

use axum::body::Body;
use futures::future::join_all;
use outrigger_client::{Kind, Reference, Role, kinds::RunStatus};
use outrigger_e2e::{Stack, until};
use outrigger_identity::PeerRole;
use outrigger_proto::v1::{self, PullStateRequest, architecture_service_client::ArchitectureServiceClient};
use serde_json::{Map, json};

use super::Capped;
use crate::{
    architectures::architecture,
    gateway::open,
    kubectl::fleet::simulated::{CONFIG_MAPS, Caller, Operator, failure},
    manifest,
};

/// Makes an architecture that only keeps states, and gives its reference.
pub async fn suspended(stack: &Stack) -> v1::Reference {
    stack.apply(&architecture("it", "locals {}", "engine: tofu, suspend: true")).await.ok();
    v1::Reference { name: "it".into(), ..v1::Reference::default() }
}

pub fn as_owner<T>(stack: &Stack, message: T) -> tonic::Request<T> {
    let mut request = tonic::Request::new(message);
    request.metadata_mut().insert("authorization", format!("Bearer {}", stack.fact("/token")).parse().unwrap());
    request
}

/// Starts a workflow with these fields, and gives why its last step failed.
pub async fn last_step_fails(stack: &Stack, spec: &str) -> String {
    stack.apply(&manifest("Workflow", "name: w", spec)).await.ok();
    let run = stack.cli(&["run", "workflow/w", "--detach"]).await.ok();
    let status: RunStatus = stack.reaches(Kind::Run, run.trim(), "Failed").await.status_as().unwrap();
    status.steps.last().unwrap().reason.clone()
}

#[tokio::test]
async fn neither_a_state_nor_its_pulls_nor_a_steps_variables_fill_controls_memory() {
    let stack = &Capped::start(&[], &[]).await;
    let (on_the_wire, it) = (suspended(stack).await, Reference::new(Kind::Architecture, "it"));
    // A list of either would be larger than the cap.
    let tofus = format!(r#"{{"version":4,"serial":1,"lineage":"a","resources":[{}{{}}]}}"#, "{},".repeat(1 << 23));
    let own = format!(r#"{{"serial":1,"resources":[],"outputs":{{"a":[{}0]}}}}"#, "0,".repeat(1 << 22));
    assert_eq!(stack.client.push_state(&it, tofus.into(), false).await.unwrap(), 1);
    let refusal = stack.client.push_state(&it, own.into(), false).await.unwrap_err();
    assert!(refusal.to_string().contains("not one of engine"), "{refusal}");

    // The state is larger than a stream's window, so a pull that is not read stays open.
    let pull = async |channel: tonic::transport::Channel| {
        let request = PullStateRequest { architecture: Some(on_the_wire.clone()), version: 1 };
        ArchitectureServiceClient::new(channel).pull_state(as_owner(stack, request)).await
    };
    let (channel, mut unread) = (stack.dial(PeerRole::Control, None), Vec::new());
    for _ in 0..32 {
        unread.push(pull(channel.clone()).await.unwrap());
    }
    let refusal = stack.client.pull_state(&it, Some(1)).await.map(drop).unwrap_err();
    assert!(refusal.retry_after().is_some() && refusal.to_string().contains("limit of 32 pulls"), "{refusal}");
    drop(unread);
    until("there is room for a pull", async || pull(channel.clone()).await.is_ok()).await;

    let variables: Map<_, _> = (0..6000).map(|number| (format!("V{number}"), json!("a.LONG"))).collect();
    let steps = json!([
        {"name": "a", "script": r#"printf 'LONG=%0120000d\n' 0 >> "$OUTRIGGER_OUTPUT""#},
        {"name": "b", "needs": ["a"], "envFrom": variables, "script": "true"},
    ]);
    let reason = last_step_fails(stack, &format!("steps: {steps}")).await;
    assert!(reason.contains("envFrom together are more than the limit of 256 KiB"), "{reason}");
}

#[tokio::test]
async fn a_token_that_does_not_read_its_lists_of_the_fleet_is_told_to_retry_and_holds_up_no_other() {
    let stack = &Capped::start(&["--no-agent"], &[]).await;
    let berlin = Operator::join(stack, &stack.client, "berlin").await;
    // Together they are more than the buffers on the way to a caller hold.
    let config_map = |number: usize| {
        let (metadata, data) = (json!({"name": format!("c{number}"), "namespace": "default"}), "x".repeat(256 << 10));
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"a": data}})
    };
    for some in (0..48).map(config_map).collect::<Vec<_>>().chunks(8) {
        berlin.write("configmaps.core", some).await;
    }
    let owner = Caller::of(stack, &stack.client).await;
    let viewer = Caller::of(stack, &stack.client_as(&stack.token(Role::Viewer, "", "").await)).await;
    let [page, watch, none] =
        ["limit=1", "watch=true", "labelSelector=none"].map(|query| format!("{CONFIG_MAPS}?{query}"));
    until("the fleet serves the kind", async || owner.send("GET", &page).await.status == 200).await;

    let paths = [CONFIG_MAPS, watch.as_str()];
    let unread =
        join_all(paths.repeat(8).into_iter().map(|path| open(owner.request("GET", path), Body::empty()))).await;
    for path in paths {
        let reply = owner.send("GET", path).await;
        assert!(failure(&reply.json(429), 429).contains("limit of 16 whole lists"));
        assert_eq!(reply.headers["retry-after"], "1");
    }
    owner.get(&page).await;
    viewer.get(&none).await;
    drop(unread);
    until("there is room for a list", async || owner.send("GET", &none).await.status == 200).await;
}
