//! kubectl, kube-rs and the official Python client, on the mirrors of two real API servers.

use std::{env, process::Command};

use kube::runtime::watcher;
use nix::sys::signal::Signal;
use outrigger_client::{Filter, Kind};
use outrigger_e2e::{Finished, KubeApiServer, Process, Stack, signal, until};
use serde_json::{Value, json};

use super::{
    followers::{Change, Follower},
    simulated::Caller,
};
use crate::mirror::{join, kubectl};

const DEPLOYMENTS: &str = "/apis/apps/v1/namespaces/default/deployments";
const DEPLOYMENT: &str = "{apiVersion: apps/v1, kind: Deployment}";
const OTHER_KINDS: &str =
    "{apiVersion: v1, kind: ConfigMap}, {apiVersion: v1, kind: Pod}, {apiVersion: example.com/v1, kind: Widget}";

struct Fleet {
    stack: Stack,
    berlin: KubeApiServer,
    paris: KubeApiServer,
    kubeconfig: String,
}

/// All that was done to the clusters' Deployments.
#[derive(Default)]
struct History {
    rounds: u32,
    done: Vec<Change>,
}

fn name_in(round: u32) -> String {
    format!("d{round:02}")
}

impl Fleet {
    fn clusters(&self) -> [(&'static str, &KubeApiServer); 2] {
        [("berlin", &self.berlin), ("paris", &self.paris)]
    }

    fn command(&self, program: &str) -> Command {
        let mut command = self.berlin.command(program);
        command.env("KUBECONFIG", &self.kubeconfig);
        command
    }

    fn spawn_kubectl(&self, line: &str) -> Process {
        Process::start(self.command("kubectl").args(["--context", "fleet"]).args(line.split(' ')))
    }

    async fn kubectl(&self, line: &str) -> Finished {
        self.spawn_kubectl(line).finish().await
    }

    /// In each cluster, deletes one Deployment, scales another and makes a third. An operator may merge two changes of
    /// one object, so no object gets two in a round.
    async fn change(&self, history: &mut History) {
        let round = history.rounds;
        history.rounds += 1;
        for (cluster, api) in self.clusters() {
            if let Some(name) = round.checked_sub(2).map(name_in) {
                api.call("DELETE", &format!("{DEPLOYMENTS}/{name}"), &Value::Null).await;
                history.done.push(Change { event: "DELETED", cluster, name, replicas: 2 });
            }
            if let Some(name) = round.checked_sub(1).map(name_in) {
                api.call("PATCH", &format!("{DEPLOYMENTS}/{name}"), &json!({"spec": {"replicas": 2}})).await;
                history.done.push(Change { event: "MODIFIED", cluster, name, replicas: 2 });
            }
            let (name, labels) = (name_in(round), json!({"app": "web"}));
            let pod =
                json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "web", "image": "web"}]}});
            let spec = json!({"selector": {"matchLabels": labels}, "template": pod});
            api.call("POST", DEPLOYMENTS, &json!({"metadata": {"name": name}, "spec": spec})).await;
            let event = if round == 0 { "LISTED" } else { "ADDED" };
            history.done.push(Change { event, cluster, name, replicas: 1 });
        }
    }

    /// Waits until control has the last round, and nothing that it deleted.
    async fn mirrored(&self, history: &History) {
        let in_default = Filter::new("deployments.apps".parse().unwrap()).namespace("default");
        let expected: Vec<_> = (history.rounds.saturating_sub(2)..history.rounds)
            .map(|round| (name_in(round), json!(if round + 1 == history.rounds { 1 } else { 2 })))
            .collect();
        for (cluster, _) in self.clusters() {
            let filter = in_default.clone().cluster(cluster);
            until("the changes are mirrored", async || {
                let found = self.stack.client.list(&filter).await.unwrap().items;
                found.iter().map(|it| (it.metadata.name.clone(), it.spec["replicas"].clone())).eq(expected.clone())
            })
            .await;
        }
    }

    async fn change_and_mirror(&self, history: &mut History) {
        self.change(history).await;
        self.mirrored(history).await;
    }

    /// It is stopped first, so that it surely dies with changes that it has not passed on.
    async fn kill_among_changes(&self, service: &str, history: &mut History) {
        self.change_and_mirror(history).await;
        signal(self.stack.pid(service), Signal::SIGSTOP);
        self.change_and_mirror(history).await;
        tokio::join!(self.stack.restart(service, Signal::SIGKILL), self.change_and_mirror(history));
        self.change_and_mirror(history).await;
    }
}

async fn all_have_seen(followers: &mut [Follower], history: &History) {
    for follower in followers {
        follower.has_seen(&history.done).await;
    }
}

async fn make_other_kinds(api: &KubeApiServer) {
    let version = json!({
        "name": "v1", "served": true, "storage": true,
        "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}},
        "additionalPrinterColumns": [
            {"name": "Size", "type": "integer", "jsonPath": ".spec.size"},
            {"name": "Colour", "type": "string", "jsonPath": ".spec.colour", "priority": 1},
        ],
    });
    let names = json!({"plural": "widgets", "kind": "Widget", "shortNames": ["wg"]});
    let spec = json!({"group": "example.com", "scope": "Cluster", "names": names, "versions": [version]});
    let definition = json!({"metadata": {"name": "widgets.example.com"}, "spec": spec});
    api.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &definition).await;
    for line in [
        "create serviceaccount default",
        "run web --image=web",
        "create configmap settings --from-literal=a=b",
        "wait --for=condition=Established crd --all",
    ] {
        kubectl(api, line).await;
    }
    let widget = json!({
        "apiVersion": "example.com/v1", "kind": "Widget", "metadata": {"name": "big"},
        "spec": {"size": 7, "colour": "red"},
    });
    api.call("POST", "/apis/example.com/v1/widgets", &widget).await;
}

#[tokio::test]
async fn stock_clients_read_two_clusters_as_one_and_miss_nothing_when_watch_an_operator_or_the_edge_is_killed() {
    let (stack, berlin, paris) =
        tokio::join!(Stack::start_with(&["--no-agent"], &[]), KubeApiServer::start(), KubeApiServer::start());
    make_other_kinds(&berlin).await;
    let mut in_berlin = join(&stack, &berlin, "berlin", &format!("{DEPLOYMENT}, {OTHER_KINDS}")).await;
    let mut in_paris = join(&stack, &paris, "paris", DEPLOYMENT).await;
    let kubeconfig = stack.write("kubeconfig", stack.cli(&["kubeconfig"]).await.ok());
    let (fleet, mut history) = (Fleet { stack, berlin, paris, kubeconfig }, History::default());
    let [_berlin_operator, mut paris_operator] = [&mut in_berlin, &mut in_paris].map(Process::start);
    fleet.change_and_mirror(&mut history).await;
    for (cluster, _) in fleet.clusters() {
        fleet.stack.reaches(Kind::Cluster, cluster, "Ready").await;
    }

    a_custom_kind_has_its_short_name_and_columns(&fleet).await;
    an_object_has_the_shape_that_its_cluster_gives_it(&fleet).await;
    a_write_is_told_which_context_to_use(&fleet).await;

    let mut python = fleet.command(&env::var("WORKER_PYTHON").expect("scripts/test sets WORKER_PYTHON"));
    python.args(["-B", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/kubectl/fleet/follow.py")]);
    let mut followers = vec![
        Follower::Python(Process::start(&mut python)),
        Follower::kube_rs(&fleet.kubeconfig, watcher::Config::default().page_size(1)).await,
        Follower::kube_rs(&fleet.kubeconfig, watcher::Config::default().streaming_lists()).await,
        Follower::Kubectl(fleet.spawn_kubectl("get deployments -A -w")),
    ];
    all_have_seen(&mut followers, &history).await;
    fleet.change_and_mirror(&mut history).await;
    all_have_seen(&mut followers, &history).await;

    fleet.kill_among_changes("watch", &mut history).await;
    all_have_seen(&mut followers, &history).await;

    paris_operator.stop(Signal::SIGKILL).await;
    fleet.change(&mut history).await;
    let _paris_operator = Process::start(&mut in_paris);
    fleet.mirrored(&history).await;
    fleet.change_and_mirror(&mut history).await;
    all_have_seen(&mut followers, &history).await;

    // kubectl ends with its connection, as it does at any API server.
    followers.retain(|follower| !matches!(follower, Follower::Kubectl(_)));
    fleet.kill_among_changes("node-edge", &mut history).await;
    all_have_seen(&mut followers, &history).await;
}

async fn a_custom_kind_has_its_short_name_and_columns(fleet: &Fleet) {
    let owner = Caller::of(&fleet.stack, &fleet.stack.client).await;
    // kubectl keeps what it first discovers.
    for path in ["/apis/example.com/v1/widgets", "/apis/apps/v1/deployments", "/api/v1/configmaps", "/api/v1/pods"] {
        until("the fleet serves a kind", async || owner.send("GET", path).await.status == 200).await;
    }
    for (line, expected) in [
        ("get wg", "NAME CLUSTER SIZE berlin.big berlin 7"),
        ("get widget berlin.big -o wide", "NAME CLUSTER SIZE COLOUR berlin.big berlin 7 red"),
    ] {
        assert_eq!(fleet.kubectl(line).await.ok().split_whitespace().collect::<Vec<_>>().join(" "), expected);
    }
}

async fn an_object_has_the_shape_that_its_cluster_gives_it(fleet: &Fleet) {
    for (kind, name) in [("configmap", "settings"), ("deployment", "d00"), ("widget", "big")] {
        let mut own = fleet.berlin.kubectl(&["get", kind, name, "-o", "json"]).await.json();
        let copy = fleet.kubectl(&format!("get {kind} berlin.{name} -o json")).await.json();
        own["metadata"]["name"] = format!("berlin.{name}").into();
        own["metadata"]["labels"]["outrigger.dev/cluster"] = "berlin".into();
        own["metadata"]["resourceVersion"] = copy["metadata"]["resourceVersion"].clone();
        assert_eq!(copy, own);
    }
}

async fn a_write_is_told_which_context_to_use(fleet: &Fleet) {
    let apply = |name: &str| {
        let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"a": "c"}});
        format!("apply -f {}", fleet.stack.write(&format!("{name}.json"), object.to_string()))
    };
    for (line, advice) in [
        ("delete deployment paris.d00", "--context paris"),
        ("scale deployment paris.d00 --replicas=3", "--context paris"),
        ("logs berlin.web", "--context berlin"),
        (apply("berlin.settings").as_str(), "--context berlin"),
        ("create configmap new", "--context"),
    ] {
        let refused = fleet.kubectl(line).await;
        refused.failed(1, "the fleet is a copy");
        refused.failed(1, advice);
    }
    // It first asks whether there is one, by a name that the fleet cannot have.
    fleet.kubectl(&apply("new")).await.failed(1, "--context");
}
