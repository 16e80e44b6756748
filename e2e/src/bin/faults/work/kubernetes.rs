//! ConfigMaps that are written through the gateway's API of one cluster, and watched through that of the fleet.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
};

use anyhow::{Context, bail, ensure};
use http::StatusCode;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::TokioExecutor;
use jiff::Timestamp;
use outrigger_client::{Client, NewToken, Role};
use outrigger_e2e::send;
use outrigger_model::kubernetes::{FLEET, USER_PREFIX, target};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use super::{CALLERS_PATIENCE, POLL, Work, at_gateway, insist};
use crate::{
    history::{ConfigMap, FleetEvent, KubeWrite, Review, Stage},
    world::cluster::{CLUSTER, NAMESPACE},
};

const KUBECTL: &str = "kubectl";
const FLEET_WATCH: &str = "the watch of the fleet";
const FLEET_PATH: &str = "/k8s/fleet/api/v1/configmaps";
const REVIEWS: &str = "/apis/authentication.k8s.io/v1/selfsubjectreviews";
/// So many ConfigMaps are made before the first of them is deleted.
const KEPT: usize = 3;

/// A lesser token, which is traded anew when half its time is over.
struct Credential {
    client: Client,
    target: String,
    secret: String,
    renew_at: Instant,
}

impl Credential {
    fn new(client: Client, target: String) -> Self {
        Self { client, target, secret: String::new(), renew_at: Instant::now() }
    }

    async fn request(&mut self, method: &str, path: &str) -> anyhow::Result<http::request::Builder> {
        if Instant::now() >= self.renew_at {
            let (secret, ttl) = insist(async || self.client.token_for(&self.target).await).await?;
            (self.secret, self.renew_at) = (secret, Instant::now() + ttl / 2);
        }
        Ok(at_gateway(method, path, &self.secret))
    }
}

struct Caller {
    token_id: String,
    credential: Credential,
}

struct Kubernetes<'a> {
    work: &'a Work,
    /// When each write began, by the name of its ConfigMap and the stage that it gives that.
    begun: RefCell<BTreeMap<(String, Stage), Timestamp>>,
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

/// No fault takes a right away, and kubectl does not try again after such an answer.
fn ensure_allowed(status: StatusCode, body: &[u8]) -> anyhow::Result<()> {
    let is_refused = [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN].contains(&status);
    ensure!(!is_refused, "an owner's request to Kubernetes got {status}: {}", String::from_utf8_lossy(body));
    Ok(())
}

/// With its name in the cluster. Nothing, if it is one of Kubernetes's own.
fn config_map(object: &Value) -> anyhow::Result<Option<(String, ConfigMap)>> {
    let metadata = &object["metadata"];
    if metadata["namespace"] != NAMESPACE {
        return Ok(None);
    }
    let stage = serde_json::from_value(object["data"]["stage"].clone()).with_context(|| format!("{object}"))?;
    let name = text(&metadata["name"]).replacen(&format!("{CLUSTER}."), "", 1);
    Ok(Some((name, ConfigMap { uid: text(&metadata["uid"]), stage })))
}

fn config_maps(items: &[Value]) -> anyhow::Result<BTreeMap<String, ConfigMap>> {
    items.iter().filter_map(|item| config_map(item).transpose()).collect()
}

impl Kubernetes<'_> {
    /// Gives the body of a reply that says success.
    async fn call(&self, request: http::request::Builder, body: String) -> anyhow::Result<Option<Value>> {
        match timeout(CALLERS_PATIENCE, send(request, body)).await {
            Ok(Ok(reply)) if reply.status.is_success() => return Ok(Some(serde_json::from_slice(&reply.body)?)),
            Ok(Ok(reply)) => {
                ensure_allowed(reply.status, &reply.body)?;
                self.work.log_failure(KUBECTL, &reply.text())?;
            }
            failed => self.work.log_failure(KUBECTL, &format!("{failed:?}"))?,
        }
        Ok(None)
    }

    /// It is sent once, so no two have the same method and path, and a row of the audit log can stand for only one.
    async fn write(&self, caller: &mut Caller, number: usize, stage: Stage) -> anyhow::Result<()> {
        let write = KubeWrite { name: format!("map-{number}"), stage, token_id: caller.token_id.clone() };
        let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": write.name}, "data": {"stage": stage}});
        let (query, content_type, body) = match stage {
            Stage::Created => ("?fieldManager=faults", "application/apply-patch+yaml", object.to_string()),
            Stage::Updated => ("", "application/json", object.to_string()),
            Stage::Deleted => ("", "application/json", String::new()),
        };
        let path = format!("/k8s/clusters/{CLUSTER}{}{query}", write.path());
        let request = caller.credential.request(stage.method(), &path).await?.header("content-type", content_type);
        let began = Timestamp::now();
        self.begun.borrow_mut().insert((write.name.clone(), stage), began);
        let is_acknowledged = self.call(request, body).await?.is_some();
        if is_acknowledged {
            self.work.flowed(KUBECTL, began);
        }
        self.work.history.borrow_mut().kubernetes.writes.push((write, is_acknowledged));
        sleep(self.work.pace.pause(2 * POLL)).await;
        Ok(())
    }

    /// Asks the cluster who the caller is.
    async fn review(&self, caller: &mut Caller) -> anyhow::Result<()> {
        let request = caller.credential.request("POST", &format!("/k8s/clusters/{CLUSTER}{REVIEWS}")).await?;
        let body = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"});
        if let Some(answer) = self.call(request.header("content-type", "application/json"), body.to_string()).await? {
            let seen = &answer["status"]["userInfo"];
            let groups: BTreeSet<_> = seen["groups"].as_array().into_iter().flatten().map(text).collect();
            let caller = format!("{USER_PREFIX}token/{}", caller.token_id);
            let review = Review { caller, user: text(&seen["username"]), groups };
            self.work.history.borrow_mut().kubernetes.reviews.push(review);
        }
        Ok(())
    }

    /// Two callers take turns, so that one could be taken for the other.
    async fn drive(&self) -> anyhow::Result<()> {
        let (Work { world, cluster, pace, history, is_over, .. }, mut callers) = (self.work, Vec::new());
        let client = world.client()?;
        for _ in 0..2 {
            let (token, secret) = insist(async || client.create_token(NewToken::new(Role::Owner)).await).await?;
            let own = Client::new(client.config().clone().with_token(&secret))?;
            callers.push(Caller { token_id: token.id, credential: Credential::new(own, target(CLUSTER)) });
        }
        for number in (0_usize..).take_while(|_| !is_over.get()) {
            let caller = &mut callers[number % 2];
            self.write(caller, number, Stage::Created).await?;
            self.write(caller, number, Stage::Updated).await?;
            if let Some(old) = number.checked_sub(KEPT) {
                self.write(caller, old, Stage::Deleted).await?;
            }
            self.review(caller).await?;
        }

        let (began, path) = (Instant::now(), format!("/api/v1/namespaces/{NAMESPACE}/configmaps"));
        loop {
            sleep(4 * POLL).await;
            let held = config_maps(&cluster.api.list(&path).await)?;
            let seen = &mut history.borrow_mut().kubernetes;
            seen.held = held;
            if seen.fleet_state() == seen.held || began.elapsed() > pace.flow_within {
                return Ok(());
            }
        }
    }

    /// Gives the resourceVersion to watch from.
    async fn list(&self, credential: &mut Credential) -> anyhow::Result<String> {
        loop {
            if let Some(list) = self.call(credential.request("GET", FLEET_PATH).await?, String::new()).await? {
                let listed = config_maps(list["items"].as_array().context("the fleet's list has no items")?)?;
                self.work.history.borrow_mut().kubernetes.fleet.push(FleetEvent::Listed(listed));
                return Ok(text(&list["metadata"]["resourceVersion"]));
            }
            sleep(4 * POLL).await;
        }
    }

    async fn open(&self, credential: &mut Credential, version: &str) -> anyhow::Result<Option<Incoming>> {
        let path = format!("{FLEET_PATH}?watch=true&allowWatchBookmarks=true&resourceVersion={version}");
        let request = credential.request("GET", &path).await?.body(String::new())?;
        let http = hyper_util::client::legacy::Client::builder(TokioExecutor::new()).build_http();
        match timeout(CALLERS_PATIENCE, http.request(request)).await {
            Ok(Ok(reply)) if reply.status() == StatusCode::OK => return Ok(Some(reply.into_body())),
            Ok(Ok(reply)) => {
                ensure_allowed(reply.status(), b"it was the watch of the fleet")?;
                self.work.log_failure(FLEET_WATCH, reply.status().as_str())?;
            }
            failed => self.work.log_failure(FLEET_WATCH, &format!("{failed:?}"))?,
        }
        Ok(None)
    }

    fn note(&self, kind: &str, object: &Value) -> anyhow::Result<()> {
        let Some((name, map)) = config_map(object)? else { return Ok(()) };
        let (stage, event) = match kind {
            "ADDED" => (map.stage, FleetEvent::Added(name.clone(), map)),
            "MODIFIED" => (map.stage, FleetEvent::Modified(name.clone(), map)),
            "DELETED" => (Stage::Deleted, FleetEvent::Deleted(name.clone())),
            _ => bail!("the watch of the fleet gave an event of the type {kind:?}"),
        };
        if let Some(began) = self.begun.borrow().get(&(name, stage)) {
            self.work.flowed(FLEET_WATCH, *began);
        }
        self.work.history.borrow_mut().kubernetes.fleet.push(event);
        Ok(())
    }

    /// Reads until it ends, breaks or is silent. Gives the resourceVersion to go on from, unless that has expired.
    async fn follow(&self, mut events: Incoming, mut version: String) -> anyhow::Result<Option<String>> {
        let mut unread = Vec::<u8>::new();
        while let Ok(Some(Ok(frame))) = timeout(CALLERS_PATIENCE, events.frame()).await {
            unread.extend_from_slice(&frame.into_data().unwrap_or_default());
            while let Some(end) = unread.iter().position(|byte| *byte == b'\n') {
                let line: Vec<u8> = unread.drain(..=end).collect();
                let event: Value = serde_json::from_slice(&line).context("an event of the fleet")?;
                let object = &event["object"];
                match event["type"].as_str().unwrap_or_default() {
                    "ERROR" => {
                        self.work.log_failure(FLEET_WATCH, &object.to_string())?;
                        return Ok((object["code"] != 410).then_some(version));
                    }
                    "BOOKMARK" => {}
                    kind => self.note(kind, object)?,
                }
                version = text(&object["metadata"]["resourceVersion"]);
            }
        }
        Ok(Some(version))
    }

    /// As an informer does, it lists again only after a 410.
    async fn watch(&self) -> anyhow::Result<Infallible> {
        let mut credential = Credential::new(self.work.world.client()?, FLEET.into());
        let mut version = self.list(&mut credential).await?;
        loop {
            if let Some(events) = self.open(&mut credential, &version).await? {
                version = match self.follow(events, version).await? {
                    Some(version) => version,
                    None => self.list(&mut credential).await?,
                };
            }
            sleep(4 * POLL).await;
        }
    }
}

pub async fn work(work: &Work) -> anyhow::Result<()> {
    work.expect(KUBECTL);
    work.expect(FLEET_WATCH);
    let kubernetes = Kubernetes { work, begun: RefCell::default() };
    tokio::select! {
        ended = kubernetes.drive() => ended?,
        Err(error) = kubernetes.watch() => return Err(error),
    }
    let audit = work.audit_of(target(CLUSTER), "kubectl").await?;
    work.history.borrow_mut().kubernetes.audit = audit;
    Ok(())
}
