//! `kubeconfig`, and the exec plugin that Kubernetes's clients call by it.

mod contexts;
mod credential;
mod server;

use clap::Args;
use outrigger_client::Kind;
use outrigger_model::{
    kubernetes::{self, FLEET},
    names,
};
use serde_json::{Value, json};

pub use credential::Credential;
use credential::Plugin;
use server::Server;

use crate::{
    Scope, Usage,
    commands::name_of,
    output::{note, print, yaml},
};

/// Prints a kubeconfig with a context for each cluster, and the read-only context fleet for all that they mirror.
/// It holds no secret: kubectl gets a short-lived token from this program. --namespace is that of its contexts.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  outrigger kubeconfig > outrigger.yaml\n  kubectl --kubeconfig outrigger.yaml --context fleet get deployments -A\n  outrigger kubeconfig berlin --namespace shop > berlin.yaml"
)]
pub struct Kubeconfig {
    /// The clusters [default: those that you may use kubectl on]
    #[arg(value_name = "CLUSTER", value_parser = name_of(Kind::Cluster))]
    clusters: Vec<String>,
    /// Put this before each context's name, so that it hides none of another kubeconfig that you use beside it.
    #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    prefix: Option<String>,
}

/// One of the APIs that the gateway serves.
struct Api {
    context: String,
    /// What its tokens are held to.
    target: String,
    path: String,
}

impl Api {
    fn fleet() -> Self {
        Self { context: FLEET.into(), target: FLEET.into(), path: format!("/k8s/{FLEET}") }
    }

    fn cluster(name: &str) -> Self {
        let target = kubernetes::target(name);
        let context = if name == FLEET { target.clone() } else { name.to_owned() };
        Self { context, target, path: format!("/k8s/clusters/{name}") }
    }
}

fn document(apis: &[Api], current: &str, namespace: Option<&str>, server: &Server, plugin: &Plugin) -> Value {
    let (mut clusters, mut users, mut contexts) = (Vec::new(), Vec::new(), Vec::new());
    for api in apis {
        // kubectl merges files by these names, and must never pair our user with another file's cluster.
        let name = format!("outrigger/{}/{}/{}", server.address(), plugin.project, api.target);
        let mut context = json!({"cluster": name, "user": name});
        if let Some(namespace) = namespace {
            context["namespace"] = namespace.into();
        }
        clusters.push(json!({"name": name, "cluster": server.entry(&api.path)}));
        users.push(json!({"name": name, "user": {"exec": plugin.entry(&api.target)}}));
        contexts.push(json!({"name": api.context, "context": context}));
    }
    json!({
        "apiVersion": "v1", "kind": "Config", "current-context": current,
        "contexts": contexts, "clusters": clusters, "users": users,
    })
}

impl Kubeconfig {
    pub async fn execute(mut self, scope: &Scope) -> anyhow::Result<()> {
        self.clusters.sort();
        self.clusters.dedup();
        self.clusters.iter().try_for_each(|name| names::check_name(name)).map_err(Usage)?;
        scope.namespace.as_deref().map_or(Ok(()), names::check_namespace).map_err(Usage)?;
        let client = scope.client()?;
        let identity = client.who_am_i().await?;
        scope.check_project(&identity.token.project)?;

        let clusters = match &self.clusters[..] {
            [] => contexts::reachable(&client, &identity).await?,
            named => contexts::check_named(&client, &identity, named).await.map(|()| named.to_vec())?,
        };
        let mut apis: Vec<_> = clusters.iter().map(|name| Api::cluster(name)).collect();
        let has_fleet = contexts::may_read_fleet(&client, &identity).await?;
        apis.extend(has_fleet.then(Api::fleet));
        apis.iter_mut().for_each(|api| api.context.insert_str(0, self.prefix.as_deref().unwrap_or_default()));
        let current = match &apis[..] {
            [] => anyhow::bail!(
                "there is no context to give you: that takes the verb kubectl on a cluster, or get on a mirrored kind"
            ),
            [first, ..] if self.clusters.len() == 1 || apis.len() == 1 => first.context.as_str(),
            [.., fleet] if has_fleet => fleet.context.as_str(),
            _ => {
                note("No context is current; choose one with kubectl's --context.");
                ""
            }
        };

        let server = Server::find(&client).await?;
        let plugin = Plugin::new(scope, client.config(), &identity.token.project)?;
        if plugin.needs_variable {
            note("The token of OUTRIGGER_TOKEN is not in this kubeconfig; set that variable wherever it is used.");
        }
        Ok(print(yaml(&document(&apis, current, scope.namespace.as_deref(), &server, &plugin))?)?)
    }
}

#[cfg(test)]
mod tests {
    use super::Api;

    #[test]
    fn a_cluster_named_fleet_does_not_take_the_context_of_the_fleet() {
        let [fleet, named, other] = [Api::fleet(), Api::cluster("fleet"), Api::cluster("berlin")];
        assert_eq!([fleet.context, named.context, other.context], ["fleet", "cluster/fleet", "berlin"]);
        assert_eq!([fleet.path, named.path], ["/k8s/fleet", "/k8s/clusters/fleet"]);
    }
}
