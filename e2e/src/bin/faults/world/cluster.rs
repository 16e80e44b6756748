//! A Kubernetes cluster: a real API server, and an operator with a network of its own and the rights of its manifests.

use std::{cell::RefCell, fs};

use anyhow::Context;
use data_encoding::BASE64;
use outrigger_client::{Kind, Resource};
use outrigger_e2e::{KubeApiServer, outrigger};
use serde_json::{Value, json};

use super::{
    CONNECTION_TIMEOUT, Relay, World,
    daemon::{Daemon, finish},
    network::Network,
};
use crate::work::insist;

pub const CLUSTER: &str = "lisbon";
/// The only group that the operator lets callers of kubectl be in.
pub const GROUP: &str = "writers";
/// That group may write ConfigMaps here.
pub const NAMESPACE: &str = "default";

pub struct Cluster {
    pub api: KubeApiServer,
    pub operator: RefCell<Daemon>,
    pub network: Network,
}

async fn let_group_write(api: &KubeApiServer) {
    let group = "rbac.authorization.k8s.io";
    let path = |plural: &str| format!("/apis/{group}/v1/namespaces/{NAMESPACE}/{plural}");
    let rule = json!({"apiGroups": [""], "resources": ["configmaps"], "verbs": ["*"]});
    api.call("POST", &path("roles"), &json!({"metadata": {"name": GROUP}, "rules": [rule]})).await;
    let binding = json!({
        "metadata": {"name": GROUP},
        "roleRef": {"apiGroup": group, "kind": "Role", "name": GROUP},
        "subjects": [{"apiGroup": group, "kind": "Group", "name": GROUP}],
    });
    api.call("POST", &path("rolebindings"), &binding).await;
}

/// Applies the operator's manifests, and gives the config that they hold for it.
async fn join(world: &World, api: &KubeApiServer) -> anyhow::Result<Vec<u8>> {
    let (client, spec) = (world.client()?, json!({"mirror": [{"apiVersion": "v1", "kind": "ConfigMap"}]}));
    insist(async || client.apply(&[Resource::new(Kind::Cluster, CLUSTER, spec.clone())]).await).await?;
    let (mut manifests, file) = (world.cli(), world.dir.join("operator.yaml"));
    manifests.args(["operator", "manifests", "--cluster", CLUSTER, "--kubectl", GROUP]);
    fs::write(&file, finish(manifests).await?)?;
    api.kubectl(&["apply", "-f", &file.to_string_lossy()]).await.ok();
    let secret = api.call("GET", "/api/v1/namespaces/outrigger-system/secrets/outrigger-operator", &Value::Null).await;
    let config = secret["data"]["config.toml"].as_str().context("the operator's Secret has no config")?;
    Ok(BASE64.decode(config.as_bytes())?)
}

impl Cluster {
    pub async fn start(world: &World) -> anyhow::Result<Self> {
        let (api, config) = (KubeApiServer::start().await, world.dir.join("operator.toml"));
        let_group_write(&api).await;
        fs::write(&config, join(world, &api).await?)?;

        let mut kubeconfig: Value = serde_json::from_slice(&fs::read(api.kubeconfig())?)?;
        let create = ["-n", "outrigger-system", "create", "token", "outrigger-operator", "--duration=48h"];
        kubeconfig["users"][0]["user"]["token"] = api.kubectl(&create).await.ok().trim().into();
        let own_kubeconfig = api.kubeconfig().with_file_name("operator");
        fs::write(&own_kubeconfig, kubeconfig.to_string())?;

        // The API server is on the operator's loopback too, so a partition parts the operator only from Outrigger.
        let port = api.port();
        let network = Network::start("operator", "10.0.2.1".into()).await?;
        Relay::on(network.listen(port).await?).point_at(vec![format!("127.0.0.1:{port}")]);

        let mut operator = network.command();
        operator.arg(outrigger().get_program()).args(["operator", "run", "--kubectl", GROUP]);
        operator.args(["--connection-timeout", CONNECTION_TIMEOUT]);
        operator.env("OUTRIGGER_CONFIG", config).env("KUBECONFIG", own_kubeconfig);
        let operator = Daemon::start("operator".into(), operator, &world.dir.join("logs"))?.into();
        Ok(Self { api, operator, network })
    }
}
