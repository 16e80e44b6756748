//! Operators, on real Kubernetes API servers.

use std::{fs, process::Command};

use data_encoding::BASE64;
use nix::sys::signal::Signal;
use outrigger_client::{Filter, Kind, Reason, Role};
use outrigger_e2e::{KubeApiServer, Process, Stack, eventually, outrigger, signal, until};
use outrigger_proto::v1::{ObjectChange, WriteRequest};
use serde_json::{Value, json};

use crate::manifest;

const DEPLOYMENTS: &str = "{apiVersion: apps/v1, kind: Deployment}";
const WIDGETS: &str = "/apis/example.com/v1/widgets";

pub async fn kubectl(api: &KubeApiServer, line: &str) -> String {
    api.kubectl(&line.split(' ').collect::<Vec<_>>()).await.ok()
}

async fn apply_manifests(stack: &Stack, api: &KubeApiServer, cluster: &str, flags: &[&str]) {
    let manifests = stack.cli(&[&["operator", "manifests", "--cluster", cluster], flags].concat()).await.ok();
    api.kubectl(&[
        "apply",
        "--validate=strict",
        "--warnings-as-errors",
        "-f",
        &stack.write("operator.yaml", manifests),
    ])
    .await
    .ok();
}

/// Gives the command of its pod, with only the Secret and the ServiceAccount that the manifests made.
pub async fn join(stack: &Stack, api: &KubeApiServer, cluster: &str, mirror: &str) -> Command {
    stack.apply(&manifest("Cluster", &format!("name: {cluster}"), &format!("mirror: [{mirror}]"))).await.ok();
    assert_eq!(stack.get(Kind::Cluster, cluster).await.phase(), if mirror.is_empty() { "" } else { "Pending" });
    let strict =
        json!({"metadata": {"name": "outrigger-system", "labels": {"pod-security.kubernetes.io/warn": "restricted"}}});
    api.call("POST", "/api/v1/namespaces", &strict).await;
    apply_manifests(stack, api, cluster, &[]).await;

    let secret = api.call("GET", "/api/v1/namespaces/outrigger-system/secrets/outrigger-operator", &Value::Null).await;
    let config = stack.write(
        &format!("{cluster}.toml"),
        BASE64.decode(secret["data"]["config.toml"].as_str().unwrap().as_bytes()).unwrap(),
    );
    let mut kubeconfig: Value = serde_json::from_slice(&fs::read(api.kubeconfig()).unwrap()).unwrap();
    kubeconfig["users"][0]["user"]["token"] =
        kubectl(api, "-n outrigger-system create token outrigger-operator").await.trim().into();
    let own = api.kubeconfig().with_file_name("operator");
    fs::write(&own, kubeconfig.to_string()).unwrap();
    let mut command =
        Command::new(std::path::Path::new(outrigger().get_program()).with_file_name("outrigger-operator"));
    command.env_clear().env("OUTRIGGER_CONFIG", config).env("KUBECONFIG", own);
    command
}

/// Each change of an object of the default namespace or of none, as its type, its cluster, its name and a field.
async fn shows(watch: &Process, pointer: &str, expected: &[&str]) {
    let lines = || {
        let events = watch.json_lines().into_iter().filter(|event| {
            event["object"].is_object() && event["object"]["metadata"]["namespace"] != "outrigger-system"
        });
        let words = |event: Value| {
            ["/type", "/cluster", "/object/metadata/name", pointer]
                .map(|pointer| event.pointer(pointer).unwrap().to_string())
                .join(" ")
        };
        events.map(|event| words(event).replace('"', "")).collect::<Vec<_>>()
    };
    until(&format!("the watch shows {expected:?}"), async || lines().len() >= expected.len()).await;
    assert_eq!(lines(), expected);
}

#[tokio::test]
async fn one_watch_shows_what_kubectl_does_in_two_clusters_also_while_an_operator_was_down() {
    let start = Stack::start_with(&["--no-agent"], &[("CONTROL__CLUSTERS__OFFLINE_AFTER", "6s")]);
    let (stack, berlin, paris) = tokio::join!(start, KubeApiServer::start(), KubeApiServer::start());
    kubectl(&berlin, "create deployment web --image=web").await;
    let (mut in_berlin, mut in_paris) =
        (join(&stack, &berlin, "berlin", DEPLOYMENTS).await, join(&stack, &paris, "paris", DEPLOYMENTS).await);
    let [mut operator, mut other] = [&mut in_berlin, &mut in_paris].map(Process::start);
    for cluster in ["berlin", "paris"] {
        stack.reaches(Kind::Cluster, cluster, "Ready").await;
    }

    let (mut watch, mut expected) =
        (stack.spawn(&["watch", "deployments.apps", "-o", "json"]), vec!["ADDED berlin web 1"]);
    watch.printed("initialEventsEnd").await;
    for (api, line, event) in [
        (&paris, "create deployment web --image=web --replicas=2", "ADDED paris web 2"),
        (&berlin, "scale deployment web --replicas=3", "MODIFIED berlin web 3"),
        (&berlin, "create deployment steady --image=web", "ADDED berlin steady 1"),
        (&berlin, "create deployment reborn --image=web", "ADDED berlin reborn 1"),
        (&paris, "label deployment web tier=front", "MODIFIED paris web 2"),
    ] {
        kubectl(api, line).await;
        expected.push(event);
        shows(&watch, "/object/spec/replicas", &expected).await;
    }
    let found =
        stack.cli(&["get", "Deployment.apps", "-l", "tier=front", "-o", "json"]).await.json()["items"][0].clone();
    assert_eq!([&found["metadata"]["cluster"], &found["kubernetes"]["apiVersion"]], ["paris", "apps/v1"]);
    assert_eq!(found["metadata"]["uid"], kubectl(&paris, "get deployment web -o jsonpath={.metadata.uid}").await);
    assert!(!watch.stdout().contains("managedFields"));

    operator.stop(Signal::SIGKILL).await;
    for line in ["delete deployment web reborn", "create deployment reborn --image=web --replicas=5"] {
        kubectl(&berlin, line).await;
    }
    let synced_at = async |phase| {
        stack.reaches(Kind::Cluster, "berlin", phase).await.status["lastSyncedAt"].as_str().unwrap().to_owned()
    };
    let last = synced_at("Offline").await;
    watch.printed("warning: cluster berlin is offline").await;
    // Its manifests, applied in the wrong cluster, take nothing over, even while it is away.
    let mut astray = Command::new(in_berlin.get_program());
    astray.env("OUTRIGGER_CONFIG", stack.scratch("berlin.toml")).env("KUBECONFIG", paris.kubeconfig());
    Process::start(astray.arg("--kubectl=developers")).finish().await.failed(1, "outrigger token revoke");
    assert_eq!(synced_at("Offline").await, last);
    // One that starts and one that runs both wait for a token that a restore has held.
    let (sql, _connection) = stack.sql("database-superuser.url").await;
    sql.batch_execute("UPDATE outrigger.tokens SET held = true WHERE role = 'operator'").await.unwrap();
    let mut operator = Process::start(&mut in_berlin);
    for waiting in [&mut operator, &mut other] {
        waiting.printed("keeps trying: this token is held").await;
    }
    stack.cli(&["restore", "confirm"]).await.ok();
    assert_ne!(synced_at("Ready").await, last);
    assert!(other.ended().is_none(), "{}", other.stderr());
    expected.extend(["DELETED berlin reborn 1", "ADDED berlin reborn 5", "DELETED berlin web 3"]);
    shows(&watch, "/object/spec/replicas", &expected).await;

    // An operator's calls name no cluster, so with all that it holds it changes only its own.
    let thief =
        outrigger_client::Client::new(outrigger_client::Config::read(stack.scratch("berlin.toml")).unwrap()).unwrap();
    let erase = || WriteRequest {
        kind: "deployments.apps".into(),
        changes: vec![ObjectChange { namespace: "default".into(), name: "web".into(), json: String::new() }],
        fence: 0,
    };
    thief.write_mirror(erase()).await.unwrap();
    // A write from before the last comparison is refused, however late it comes.
    for fence in [1, 2] {
        thief.mirror_digests("deployments.apps", fence).await.unwrap();
    }
    let late = thief.write_mirror(WriteRequest { fence: 1, ..erase() }).await;
    assert_eq!(late.unwrap_err().reason(), Some(Reason::Refused));
    thief.write_mirror(WriteRequest { fence: 2, ..erase() }).await.unwrap();
    let theirs = Filter::new("deployments.apps".parse().unwrap()).cluster("paris").named("web");
    assert_eq!(thief.delete(&theirs).await.unwrap_err().reason(), Some(Reason::NotFound));
    assert_eq!(
        thief.apply(&[stack.get(Kind::Cluster, "paris").await]).await.unwrap_err().reason(),
        Some(Reason::Forbidden)
    );
    let editor = stack.client_as(&stack.token(Role::Editor, "", "paris").await);
    assert_eq!(editor.write_mirror(erase()).await.unwrap_err().reason(), Some(Reason::Forbidden));
    stack.cli(&["get", "deployments.apps", "web", "--cluster", "paris"]).await.ok();
    for change in ["delete deployments.apps web", "label deployments.apps web a=b"] {
        stack.cli(&change.split(' ').collect::<Vec<_>>()).await.failed(1, "read-only here");
    }
    stack.apply(&found.to_string()).await.failed(1, "read-only here");

    let confined = stack.client_as(&stack.token(Role::Viewer, "", "berlin").await);
    let own = crate::watch::changes(&mut confined.watch(&Filter::new(Kind::Cluster), None), 2).await;
    assert!(own.iter().all(|event| event.object.as_ref().unwrap().metadata.name == "berlin"));

    stack.cli(&["delete", "cluster", "paris"]).await.ok();
    other.finish().await.failed(1, "needs a token");
    expected.push("DELETED paris web 2");
    shows(&watch, "/object/spec/replicas", &expected).await;

    // Once the old token is revoked, another cluster can have the name.
    let old = stack.get(Kind::Cluster, "berlin").await.status;
    stack.cli(&["token", "revoke", old["operatorToken"].as_str().unwrap()]).await.ok();
    let _successor = Process::start(astray.env("OUTRIGGER_TOKEN", stack.token(Role::Operator, "", "berlin").await));
    let uid = kubectl(&paris, "get namespace kube-system -o jsonpath={.metadata.uid}").await;
    assert_ne!(old["kubernetesUid"], uid);
    until("it has taken over", async || stack.get(Kind::Cluster, "berlin").await.status["kubernetesUid"] == uid).await;
}

#[tokio::test]
async fn custom_kinds_are_mirrored_but_no_secrets_data_and_the_status_names_what_is_not() {
    let (stack, api) = tokio::join!(
        Stack::start_with(&["--no-agent"], &[("CONTROL__CLUSTERS__OFFLINE_AFTER", "12s")]),
        KubeApiServer::start()
    );
    let kinds = "{apiVersion: v1, kind: secret}, {apiVersion: example.com/v1, kind: Widget}";
    let mut operator = Process::start(&mut join(&stack, &api, "berlin", kinds).await);
    let states_are = async |expected: &[&str]| {
        eventually(&format!("the kinds are {expected:?}"), async || {
            let status = stack.get(Kind::Cluster, "berlin").await.status;
            status["kinds"].as_array()?.iter().map(|kind| &kind["state"]).eq(expected).then_some(status)
        })
        .await
    };
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "password"}, "stringData": {"key": "hunter2hunter"}});
    api.kubectl(&["apply", "-f", &stack.write("secret.json", secret.to_string())]).await.ok();
    stack
        .apply(&manifest("Cluster", "name: berlin", &format!("mirror: [{kinds}, {{apiVersion: v1, kind: Namespace}}]")))
        .await
        .ok();
    assert_eq!(states_are(&["Synced", "NotServed", "Forbidden"]).await["phase"], "Degraded");
    until("the Secret is mirrored", async || stack.cli(&["get", "secrets.core", "password"]).await.code == Some(0))
        .await;
    let secrets = stack.cli(&["get", "secrets.core", "-o", "json"]).await.ok();
    assert!(
        secrets.contains("Opaque")
            && ["hunter2", "aHVudGVyMmh1", "config.toml"].iter().all(|text| !secrets.contains(text)),
        "{secrets}"
    );

    let schema = |padding: Value| {
        let spec = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true, "properties": {"more": {"type": "array", "items": {"type": "object", "properties": {"padding": padding}}}}});
        json!([{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}}}])
    };
    let names = json!({"plural": "widgets", "kind": "Widget"});
    let definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
    let definition = json!({"metadata": {"name": "widgets.example.com"}, "spec": {"group": "example.com", "scope": "Cluster", "names": names, "versions": schema(json!({"type": "string"}))}});
    api.call("POST", definitions, &definition).await;
    apply_manifests(&stack, &api, "berlin", &["--rbac-only"]).await;
    assert_eq!(states_are(&["Synced"; 3]).await["phase"], "Ready");
    stack.cli(&["get", "namespaces", "kube-system"]).await.ok();

    let mut watch = stack.spawn(&["watch", "widgets.example.com", "-o", "json"]);
    watch.printed("initialEventsEnd").await;
    let widget = |name: &str, spec: Value| json!({"apiVersion": "example.com/v1", "kind": "Widget", "metadata": {"name": name}, "spec": spec});
    for name in ["gone", "kept"] {
        api.call("POST", WIDGETS, &widget(name, json!({"size": 1}))).await;
    }
    let mut expected = vec!["ADDED berlin gone 1", "ADDED berlin kept 1"];
    shows(&watch, "/object/spec/size", &expected).await;

    // A new schema ends the operator's watch, and Kubernetes forgets what came before it, so the next watch gets 410.
    // etcd would refuse an object as large as this one becomes, but a default is added when it is read.
    api.call(
        "POST",
        WIDGETS,
        &widget("huge", json!({"size": 2, "text": "x".repeat(1_000_000), "more": [{}, {}, {}, {}]})),
    )
    .await;
    expected.push("ADDED berlin huge 2");
    shows(&watch, "/object/spec/size", &expected).await;
    signal(operator.pid(), Signal::SIGSTOP);
    let versions = schema(json!({"type": "string", "default": "y".repeat(700_000)}));
    let mut witness =
        Process::start(api.command("kubectl").args(["get", "--raw", &format!("{WIDGETS}?watch=1&resourceVersion=0")]));
    witness.printed("kept").await;
    api.call("PATCH", &format!("{definitions}/widgets.example.com"), &json!({"spec": {"versions": versions}})).await;
    witness.finish().await;
    kubectl(&api, "create namespace later").await;
    let size = async || api.send("GET", &format!("{WIDGETS}/huge"), &Value::Null).await.unwrap().body.len();
    until("the default is in use", async || size().await > 3_200_000).await;
    api.call("DELETE", &format!("{WIDGETS}/gone"), &Value::Null).await;
    signal(operator.pid(), Signal::SIGCONT);
    let reason = async || stack.get(Kind::Cluster, "berlin").await.status["reason"].to_string();
    until("it is named", async || reason().await.contains("huge") && reason().await.contains("limit of 3 MiB")).await;
    let left = stack.cli(&["get", "widgets.example.com", "-o", "json"]).await.json();
    let left: Vec<_> = left["items"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| json!([it["metadata"]["name"], it["status"]["stub"]]))
        .collect();
    assert_eq!(left, [json!(["huge", true]), json!(["kept", null])]);
    assert!(
        watch.stdout().matches("MODIFIED").count() <= 1 && operator.stderr().contains("Syncing"),
        "{}",
        operator.stderr()
    );

    stack
        .apply(&manifest("Cluster", "name: berlin", "mirror: [{apiVersion: example.com/v2, kind: Widget}]"))
        .await
        .ok();
    assert!(states_are(&["Failed"]).await["reason"].to_string().contains("has it as example.com/v1"));
    stack.cli(&["get", "widgets.example.com", "kept"]).await.ok();
    stack.apply(&manifest("Cluster", "name: berlin", "mirror: [{apiVersion: v1, kind: Namespace}]")).await.ok();
    until("a kind that is dropped is deleted", async || watch.stdout().matches("DELETED").count() == 3).await;
    assert_eq!(states_are(&["Synced"]).await["phase"], "Ready");
    stack.cli(&["get", "widgets.example.com"]).await.failed(0, "No cluster mirrors widgets.example.com");

    let token = stack.client.tokens().await.unwrap().into_iter().find(|token| token.role == "operator").unwrap();
    stack.cli(&["token", "revoke", &token.id]).await.ok();
    operator.finish().await.failed(1, "needs a token with the role operator");
}

#[tokio::test]
async fn a_large_object_is_mirrored_whole_and_one_that_cannot_be_stays_as_a_stub() {
    let (stack, api) = tokio::join!(Stack::start_with(&["--no-agent"], &[]), KubeApiServer::start());
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let versions = json!([{"name": "v1", "served": true, "storage": true, "schema": schema}]);
    let spec = json!({"group": "example.com", "scope": "Cluster", "names": {"plural": "widgets", "kind": "Widget"}, "versions": versions});
    let definition = json!({"metadata": {"name": "widgets.example.com"}, "spec": spec});
    api.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &definition).await;
    kubectl(&api, "wait --for=condition=Established crd --all").await;
    for (name, depth) in [("deep", 130), ("plain", 1)] {
        let head = format!(r#""apiVersion": "example.com/v1", "kind": "Widget", "metadata": {{"name": "{name}"}}"#);
        let widget = format!(r#"{{{head}, "spec": {}1{}}}"#, r#"{"a": "#.repeat(depth), "}".repeat(depth));
        kubectl(&api, &format!("create -f {}", stack.write("widget.json", widget))).await;
    }
    // Each of these takes six bytes in JSON.
    for (name, text) in [("quotes", "\""), ("controls", "\u{1}")] {
        kubectl(
            &api,
            &format!("create configmap {name} --from-file=text={}", stack.write("text", text.repeat(1_000_000))),
        )
        .await;
    }
    let kinds = "{apiVersion: v1, kind: ConfigMap}, {apiVersion: example.com/v1, kind: Widget}";
    let _operator = Process::start(&mut join(&stack, &api, "berlin", kinds).await);

    let copy = async |kind, name| {
        let found =
            async || Some(stack.cli(&["get", kind, name, "-o", "json"]).await).filter(|get| get.code == Some(0));
        eventually(&format!("{name} is mirrored"), found).await.ok()
    };
    assert!(copy("configmaps", "quotes").await.contains(&"\\\"".repeat(1_000_000)));
    assert!(!copy("widgets.example.com", "plain").await.contains("stub"));
    assert!(copy("widgets.example.com", "deep").await.contains("only this stub is mirrored: it is nested deeper"));
    assert!(copy("configmaps", "controls").await.contains("more than the limit of 3 MiB"));
}
