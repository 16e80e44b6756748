//! One past each limit on a count or a size.

use outrigger_client::{Kind, Reason, Resource};
use outrigger_e2e::{Origin, Stack};
use outrigger_identity::PeerRole;
use outrigger_proto::v1::{BlobPart, UploadStateRequest, architecture_service_client::ArchitectureServiceClient};
use serde_json::{Map, Value, json};

use super::{
    Capped,
    held_data::{as_owner, last_step_fails, suspended},
};
use crate::kubectl::fleet::simulated::Caller;

#[tokio::test]
async fn what_is_one_past_a_limit_is_refused_with_an_error_that_names_it() {
    // A terminal begins to sign in without a call to the identity provider, so one only has to be named.
    let issuer = Origin::serve(axum::Router::new()).await;
    let settings = [
        ("CONTROL__OIDC__ISSUER", issuer.url.as_str()),
        ("CONTROL__OIDC__CLIENT_ID", "outrigger"),
        ("CONTROL__OIDC__CLIENT_SECRET", "hunter2"),
    ];
    let stack = &Capped::start(&[], &settings).await;
    specs_and_projects(stack).await;
    uploads(stack).await;

    for _ in 0..32 {
        stack.client.begin_sign_in().await.unwrap();
    }
    let refusal = stack.client.begin_sign_in().await.map(drop).unwrap_err();
    assert!(refusal.retry_after().is_some() && refusal.to_string().contains("too many sign-ins"), "{refusal}");

    let path = format!("/version?{}", "x".repeat(16 * 1024));
    let refusal = Caller::of(stack, &stack.client).await.refused("GET", &path, 400).await;
    assert!(refusal.contains("limit of 16384 bytes"), "{refusal}");

    let parameters = json!({"LIST": {"default": json!(vec![0; 1400]).to_string()}});
    let steps = json!([{"name": "each", "forEach": "parameters.LIST", "script": "#".repeat(200_000)}]);
    let reason = last_step_fails(stack, &format!("parameters: {parameters}, steps: {steps}")).await;
    assert!(reason.contains("limit of 256 MiB"), "{reason}");
}

fn names(count: usize) -> Vec<String> {
    (0..count).map(|number| format!("n{number}")).collect()
}

async fn specs_and_projects(stack: &Stack) {
    let list = |count: usize, item: fn(String) -> Value| names(count).into_iter().map(item).collect::<Value>();
    let many = |count: usize, kind: Kind, spec: Value| -> Vec<Resource> {
        names(count).into_iter().map(|name| Resource::new(kind, name, spec.clone())).collect()
    };
    let one = |kind: Kind, spec: Value| many(1, kind, spec);
    let steps = list(257, |name| json!({"name": name, "script": "true"}));
    let parameters: Map<_, _> = names(65).into_iter().map(|name| (name.to_uppercase(), json!({}))).collect();
    let choices = json!({"A": {"choices": names(1025)}});
    let rule = json!({"verbs": ["get"], "kinds": ["jobs"]});
    let named = json!({"verbs": ["get"], "kinds": ["jobs"], "names": names(257)});
    let hosts = list(17, |name| json!(format!("{name}.example.com")));
    let models = list(17, |name| json!({"model": format!("m-{name}")}));
    let hooks = list(17, |name| json!({"kind": "slack", "webhookSecretRef": name}));
    let mut policy = many(2049, Kind::Role, json!({"rules": [rule]}));
    policy.extend(many(2048, Kind::RoleBinding, json!({"role": "viewer", "groups": ["a"]})));
    for (resources, saying) in [
        (one(Kind::Workflow, json!({"steps": steps})), "from 1 to 256"),
        (one(Kind::Job, json!({"script": "true", "parameters": parameters})), "65 are more than the limit of 64"),
        (one(Kind::Job, json!({"script": "true", "parameters": choices})), "from 1 to 1,024"),
        (one(Kind::Role, json!({"rules": vec![&rule; 65]})), "65 rules are more than the limit of 64"),
        (one(Kind::Role, json!({"rules": [named]})), "257 are more than the limit of 256"),
        (one(Kind::RoleBinding, json!({"role": "viewer", "groups": names(1025)})), "limit of 1024"),
        (one(Kind::Provider, json!({"url": "http://origin.invalid", "hosts": hosts})), "16 at most"),
        (one(Kind::Model, json!({"targets": models})), "from 1 to 16"),
        (one(Kind::AlertRule, json!({"events": ["Failed"], "targets": hooks})), "1 to 16 targets"),
        (policy, "4096 roles and bindings"),
        (many(1025, Kind::Model, json!({"targets": [{"model": "m"}]})), "1024 Models"),
    ] {
        let refusal = stack.client.apply(&resources).await.map(drop).expect_err(saying);
        assert!(
            refusal.reason() == Some(Reason::Invalid) && refusal.to_string().contains(saying),
            "{saying}: {refusal}"
        );
    }
}

/// An upload counts from when its size is declared, so nothing has to be sent.
async fn uploads(stack: &Stack) {
    const LARGEST: u64 = 256 << 20;
    let architecture = suspended(stack).await;
    let client = ArchitectureServiceClient::new(stack.dial(PeerRole::Control, None));
    let declare = async |number: u32, bytes: u64| {
        let part = BlobPart { digest: format!("{number:064x}"), bytes, ..BlobPart::default() };
        let request = UploadStateRequest { architecture: Some(architecture.clone()), part: Some(part) };
        let answer = client.clone().upload_state(as_owner(stack, request)).await;
        answer.map(drop).map_err(|status| status.message().to_owned())
    };
    assert!(declare(0, LARGEST + 1).await.unwrap_err().contains("to 256 MiB"));
    for number in 0..15 {
        declare(number, LARGEST).await.unwrap();
    }
    // This leaves room for two of the smallest.
    declare(15, LARGEST - (128 << 10)).await.unwrap();
    assert!(declare(16, LARGEST).await.unwrap_err().contains("4 GiB"));
    declare(17, 1).await.unwrap();
    declare(18, 1).await.unwrap();
    assert!(declare(19, 1).await.unwrap_err().contains("64 KiB at least"));
    // One that has begun can go on.
    declare(0, LARGEST).await.unwrap();
}
