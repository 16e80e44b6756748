//! An operator that has no cluster, and a caller of the fleet that speaks plain HTTP.

use axum::body::Body;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use outrigger_client::{Client, Kind, NewToken, Resource, Role};
use outrigger_e2e::{Reply, Stack, in_time, send};
use outrigger_proto::v1::{KindReport, KubernetesKind, ObjectChange, ReportRequest, WriteRequest, kind_report::State};
use serde_json::{Value, json};

pub const DEPLOYMENTS: &str = "/apis/apps/v1/deployments";
pub const CONFIG_MAPS: &str = "/api/v1/configmaps";
pub const NODES: &str = "/api/v1/nodes";

/// Each with its apiVersion, its name in Outrigger, and what discovery says of it.
fn kinds() -> [(&'static str, &'static str, Value); 3] {
    let served = |group: &str, kind: &str, short_name: &str| {
        let plural = kind.to_lowercase() + "s";
        json!({
            "group": group, "version": "v1", "kind": kind, "plural": plural,
            "namespaced": kind != "Node", "shortNames": [short_name],
        })
    };
    [
        ("apps/v1", "deployments.apps", served("apps", "Deployment", "deploy")),
        ("v1", "configmaps.core", served("", "ConfigMap", "cm")),
        ("v1", "nodes.core", served("", "Node", "no")),
    ]
}

/// `key` is `NAMESPACE/NAME`.
pub fn deployment(key: &str, tier: &str) -> Value {
    let (namespace, name) = key.split_once('/').unwrap();
    json!({
        "apiVersion": "apps/v1", "kind": "Deployment",
        "metadata": {"name": name, "namespace": namespace, "labels": {"tier": tier}},
        "spec": {"replicas": 3}, "status": {"readyReplicas": 2},
    })
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

/// An object's `NAMESPACE/NAME`.
pub fn key(object: &Value) -> String {
    format!("{}/{}", text(&object["metadata"]["namespace"]), text(&object["metadata"]["name"]))
}

/// Of an object or a list.
pub fn version(object: &Value) -> String {
    let version = text(&object["metadata"]["resourceVersion"]);
    assert!(!version.is_empty() && version.bytes().all(|byte| byte.is_ascii_digit()), "{object}");
    version
}

/// Checks that this is an error as Kubernetes's clients read it, and gives its message.
#[track_caller]
pub fn failure(status: &Value, code: u16) -> String {
    let head = json!([status["kind"], status["apiVersion"], status["status"], status["code"]]);
    assert_eq!(head, json!(["Status", "v1", "Failure", code]), "{status}");
    assert!(!text(&status["reason"]).is_empty() && !text(&status["message"]).is_empty(), "{status}");
    text(&status["message"])
}

/// A path with one parameter, whose value is escaped.
pub fn with(path: &str, name: &str, value: &str) -> String {
    let value: String = url::form_urlencoded::byte_serialize(value.as_bytes()).collect();
    format!("{path}{}{name}={value}", if path.contains('?') { '&' } else { '?' })
}

pub struct Operator(pub Client);

impl Operator {
    /// Makes its cluster in the project of `owner`, and reports it as in sync.
    pub async fn join(stack: &Stack, owner: &Client, cluster: &str) -> Self {
        let mirror = kinds().map(|(api_version, _, served)| json!({"apiVersion": api_version, "kind": served["kind"]}));
        owner.apply(&[Resource::new(Kind::Cluster, cluster, json!({"mirror": mirror}))]).await.unwrap();
        let mut new = NewToken::new(Role::Operator);
        new.cluster = cluster.into();
        let operator = Self(stack.client_as(&owner.create_token(new).await.unwrap().1));
        operator.report(State::Synced).await;
        operator
    }

    pub async fn report(&self, state: State) {
        let kinds = kinds().map(|(api_version, name, served)| KindReport {
            source: Some(KubernetesKind { api_version: api_version.into(), kind: text(&served["kind"]) }),
            kind: name.into(),
            state: state.into(),
            served: served.to_string(),
            ..KindReport::default()
        });
        self.0.report_mirror(ReportRequest { kinds: kinds.into(), ..ReportRequest::default() }).await.unwrap();
    }

    /// All in one revision.
    pub async fn write(&self, kind: &str, objects: &[Value]) {
        let change = |object: &Value| ObjectChange {
            namespace: text(&object["metadata"]["namespace"]),
            name: text(&object["metadata"]["name"]),
            json: object.to_string(),
        };
        self.store(kind, objects.iter().map(change).collect()).await;
    }

    /// Of the default namespace.
    pub async fn delete_deployments(&self, names: &[&str]) {
        let change =
            |name: &&str| ObjectChange { namespace: "default".into(), name: (*name).into(), json: String::new() };
        self.store("deployments.apps", names.iter().map(change).collect()).await;
    }

    async fn store(&self, kind: &str, changes: Vec<ObjectChange>) {
        let refusals = self.0.write_mirror(WriteRequest { kind: kind.into(), changes, fence: 0 }).await.unwrap();
        assert_eq!(refusals.concat(), "");
    }
}

pub struct Caller {
    pub token: String,
    url: String,
}

impl Caller {
    /// With the token for the fleet that this client is given.
    pub async fn of(stack: &Stack, client: &Client) -> Self {
        Self::with_token(stack, client.token_for("fleet").await.unwrap().0)
    }

    pub fn with_token(stack: &Stack, token: String) -> Self {
        Self { token, url: stack.fact("/gateway") + "/k8s/fleet" }
    }

    pub fn request(&self, method: &str, path: &str) -> http::request::Builder {
        let request = http::Request::builder().method(method).uri(format!("{}{path}", self.url));
        if self.token.is_empty() { request } else { request.header("authorization", format!("Bearer {}", self.token)) }
    }

    pub async fn send(&self, method: &str, path: &str) -> Reply {
        send(self.request(method, path), "").await.unwrap()
    }

    pub async fn get(&self, path: &str) -> Value {
        self.send("GET", path).await.json(200)
    }

    /// The keys of a list's items, sorted.
    pub async fn names(&self, path: &str) -> Vec<String> {
        let mut names: Vec<_> = self.get(path).await["items"].as_array().unwrap().iter().map(key).collect();
        names.sort();
        names
    }

    /// The message of the Status that a request must get.
    pub async fn refused(&self, method: &str, path: &str, code: u16) -> String {
        let reply = self.send(method, path).await;
        assert_eq!(reply.status, code, "{method} {path}: {}", reply.text());
        assert!(reply.headers["content-type"].to_str().unwrap().starts_with("application/json"), "{method} {path}");
        failure(&reply.json(code), code)
    }

    /// The resourceVersion of this moment.
    pub async fn now(&self) -> String {
        version(&self.get(DEPLOYMENTS).await)
    }

    /// Of Deployments.
    pub async fn watch(&self, query: &str) -> Events {
        let request = self.request("GET", &format!("{DEPLOYMENTS}?watch=true&{query}"));
        Events { body: crate::gateway::open(request, Body::empty()).await, unread: Vec::new() }
    }

    pub async fn watch_from_now(&self) -> Events {
        self.watch(&format!("resourceVersion={}", self.now().await)).await
    }
}

pub struct Events {
    body: Incoming,
    unread: Vec<u8>,
}

/// An event's type, and its object's key.
pub fn summary(event: &Value) -> String {
    format!("{} {}", text(&event["type"]), key(&event["object"]))
}

impl Events {
    /// Gives nothing once the watch has ended in good order.
    pub async fn next_event(&mut self) -> Option<Value> {
        loop {
            if let Some(end) = self.unread.iter().position(|byte| *byte == b'\n') {
                let line: Vec<_> = self.unread.drain(..=end).collect();
                return Some(serde_json::from_slice(&line).unwrap());
            }
            let Some(frame) = in_time("an event", self.body.frame()).await else {
                assert!(self.unread.is_empty(), "the watch ended within an event");
                return None;
            };
            self.unread.extend_from_slice(&frame.unwrap().into_data().unwrap_or_default());
        }
    }

    /// Checks that these come next, as [`summary`] writes them, and gives them.
    pub async fn expect(&mut self, expected: &[&str]) -> Vec<Value> {
        let mut events = Vec::new();
        for expected in expected {
            let event = self.next_event().await.unwrap_or_else(|| panic!("the watch ended before {expected}"));
            assert_eq!(summary(&event), *expected, "{event}");
            events.push(event);
        }
        events
    }

    /// Checks that all that is left is an error with this code.
    pub async fn fails(&mut self, code: u16) {
        let event = self.next_event().await.expect("an error");
        assert_eq!(event["type"], "ERROR", "{event}");
        failure(&event["object"], code);
        assert_eq!(self.next_event().await, None);
    }
}
