//! Field selectors beyond the name, and what the fleet says of a kind that only some clusters mirror.

use outrigger_client::{Kind, Resource, Role};
use outrigger_e2e::{Stack, until};
use outrigger_proto::v1::{KindReport, KubernetesKind, ReportRequest, kind_report::State};
use serde_json::json;

use super::simulated::{Caller, Operator, with};

/// It adds a cluster that mirrors only pods and events.
pub async fn pods_and_events_are_selected_by_their_fields(stack: &Stack, owner: &Caller) {
    let kinds = [("Pod", "pods"), ("Event", "events")];
    let mirror = kinds.map(|(kind, _)| json!({"apiVersion": "v1", "kind": kind}));
    stack.client.apply(&[Resource::new(Kind::Cluster, "oslo", json!({"mirror": mirror}))]).await.unwrap();
    let oslo = Operator(stack.client_as(&stack.token(Role::Operator, "", "oslo").await));
    let reports = kinds.map(|(kind, plural)| KindReport {
        source: Some(KubernetesKind { api_version: "v1".into(), kind: kind.into() }),
        state: State::Synced.into(),
        served: json!({"version": "v1", "kind": kind, "plural": plural, "namespaced": true}).to_string(),
        ..KindReport::default()
    });
    oslo.0.report_mirror(ReportRequest { kinds: reports.into(), ..ReportRequest::default() }).await.unwrap();
    for (name, phase, spec) in [("up", "Running", json!({})), ("down", "Failed", json!({"nodeName": "n1.lan"}))] {
        let metadata = json!({"name": name, "namespace": "default"});
        oslo.write("pods.core", &[json!({"metadata": metadata, "spec": spec, "status": {"phase": phase}})]).await;
        oslo.write("events.core", &[json!({"metadata": metadata, "involvedObject": {"name": name}})]).await;
    }
    until("it has pods", async || owner.send("GET", "/api/v1/pods").await.status == 200).await;

    for (path, selector, expected) in [
        ("/api/v1/pods", "status.phase!=Running", &["default/oslo.down"][..]),
        ("/api/v1/pods", "status.phase=Running,spec.nodeName=", &["default/oslo.up"]),
        ("/api/v1/pods", "spec.nodeName=oslo.n1.lan", &["default/oslo.down"]),
        ("/api/v1/pods", "spec.nodeName=n1.lan", &["default/oslo.down"]),
        ("/api/v1/pods", "spec.nodeName=paris.n1.lan", &[]),
        ("/api/v1/events", "involvedObject.name=oslo.up", &["default/oslo.up"]),
        ("/api/v1/events", "involvedObject.name=paris.up", &[]),
    ] {
        assert_eq!(owner.names(&with(path, "fieldSelector", selector)).await, expected, "{selector}");
    }
    owner.refused("GET", "/api/v1/pods?watch=1&fieldSelector=status.phase=Failed", 400).await;

    for (query, named) in [("", "berlin, paris, rome"), ("?labelSelector=outrigger.dev/cluster=olso", "olso")] {
        let warning = owner.send("GET", &format!("/api/v1/pods{query}")).await.headers["warning"].clone();
        assert_eq!(warning, format!("299 - \"pods.core are not mirrored from {named}\""));
    }
    stack.cli(&["get", "pods"]).await.failed(0, "pods.core are not mirrored from berlin, paris, rome");
}
