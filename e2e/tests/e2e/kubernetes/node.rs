//! What a cluster's one node would do with the pods that the real controllers make.

use std::{collections::BTreeMap, time::Duration};

use outrigger_e2e::{Finished, KubeApiServer, Process, until};
use serde_json::{Value, json};

use super::{
    POLICIES,
    network::{Host, Network, backends},
    pod::Pod,
    policy::Peer,
    text,
    volume::Sources,
};

const CORE: &str = "/api/v1/namespaces/outrigger";
/// How often it asks the API, which keeps it from taking a whole core.
const PACE: Duration = Duration::from_millis(200);

pub struct Node {
    pub pods: BTreeMap<String, Pod>,
    /// Outside the cluster, as `db.example.com`.
    pub database: Host,
    /// Where the user and the machine are.
    pub outside: Host,
    pub network: Network,
    pub api: KubeApiServer,
}

impl Node {
    pub async fn start() -> Self {
        let mut api = KubeApiServer::start().await;
        let controllers = ["deployment", "replicaset", "job", "endpointslice", "serviceaccount"];
        api.run_controllers(&controllers);
        api.call("POST", "/api/v1/nodes", &json!({"metadata": {"name": "node"}})).await;
        let mut network = Network::new().await;
        Self { pods: BTreeMap::new(), database: network.attach().await, outside: network.attach().await, network, api }
    }

    /// The node works only while something waits for it.
    pub async fn until(&mut self, what: &str, mut holds: impl AsyncFnMut(&Self) -> bool) {
        until(what, async || {
            self.sync().await;
            tokio::time::sleep(PACE).await;
            holds(self).await
        })
        .await;
    }

    pub async fn finish(&mut self, mut process: Process) -> Finished {
        self.until("a command ends", async |_| process.ended().is_some()).await;
        process.finish().await
    }

    /// It stands in for the cluster's DNS.
    fn hosts_file(&self, services: &[Value], slices: &[Value]) -> String {
        let lines = |service: &Value| {
            let (address, name) = (&service["spec"]["clusterIP"], text(&service["metadata"]["name"]));
            let addresses = match text(address) {
                "None" => backends(service, &service["spec"]["ports"][0], slices),
                address => vec![address.to_owned()],
            };
            let names = format!("{name}.outrigger.svc.cluster.local {name}.outrigger.svc {name}.outrigger {name}");
            addresses
                .iter()
                .map(|address| format!("{} {names}\n", address.split(':').next().unwrap()))
                .collect::<String>()
        };
        services.iter().map(lines).collect::<String>() + &format!("{} db.example.com\n", self.database.address)
    }

    async fn sync(&mut self) {
        let api = &self.api;
        let list = async |kind| api.list(&format!("{CORE}/{kind}")).await;
        // Pods come first, so that the other lists hold all that was made before them.
        let (pods, services) = (list("pods").await, list("services").await);
        let sources = Sources { secrets: list("secrets").await, config_maps: list("configmaps").await };
        let slices = api.list("/apis/discovery.k8s.io/v1/namespaces/outrigger/endpointslices").await;

        for object in pods {
            let name = text(&object["metadata"]["name"]).to_owned();
            if let Some(pod) = self.pods.get_mut(&name) {
                pod.object = object;
            } else if object["spec"]["nodeName"].is_null() {
                let binding = json!({"metadata": {"name": name}, "target": {"name": "node"}});
                api.call("POST", &format!("{CORE}/pods/{name}/binding"), &binding).await;
                let pod = Pod::new(object, self.network.attach().await);
                self.pods.insert(name, pod);
            }
        }

        let mut peers = vec![(&self.database, Peer::other(None, &[5432])), (&self.outside, Peer::other(None, &[]))];
        peers.extend(self.pods.values().map(|pod| (&pod.host, Peer::of(&pod.object))));
        self.network.route(&services, &slices, &api.list(POLICIES).await, &peers).await;

        let (hosts_file, mut ended) = (self.hosts_file(&services, &slices), Vec::new());
        for (name, pod) in &mut self.pods {
            pod.resolve_by(&hosts_file);
            let Some(status) = pod.advance(&sources, &self.network.router).await else { continue };
            let path = format!("{CORE}/pods/{name}");
            api.call("PATCH", &format!("{path}/status"), &json!({"status": status})).await;
            if status["phase"] == "Succeeded" {
                ended.push(name.clone());
                if pod.object["metadata"]["deletionTimestamp"].is_string() {
                    api.call("DELETE", &path, &json!({"gracePeriodSeconds": 0})).await;
                }
            }
        }
        self.pods.retain(|name, _| !ended.contains(name));
    }
}
