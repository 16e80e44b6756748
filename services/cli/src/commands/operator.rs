//! `operator`.

use std::collections::BTreeSet;

use anyhow::{Context, ensure};
use clap::{Args, Subcommand};
use outrigger_client::{
    Client, Config, Filter, Kind, Labels, NewToken, Reason, Reference, Role,
    kinds::{ClusterSpec, RoleSpec},
};
use outrigger_model::{
    kubernetes::{MAX_GROUPS, check_group},
    names,
    rights::{On, Verb},
};
use outrigger_operator::manifests;
use serde_json::json;

use super::handover::{Made, or_revoke};
use crate::{
    Scope, Usage,
    output::{Format, note, print, yaml},
};

/// Joins a Kubernetes cluster, whose objects are then mirrored, and to which architectures can then be applied.
#[derive(Subcommand)]
#[command(after_help = "Example:\n  outrigger operator manifests --cluster berlin | kubectl apply -f -")]
pub enum Operator {
    Manifests(Manifests),
    Run(outrigger_operator::Arguments),
}

/// Prints all that the cluster which --cluster names needs in order to join, with a new token. --namespace is where it goes.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  outrigger operator manifests --cluster berlin --image registry.example.com/outrigger/operator:0.2.0 | kubectl apply -f -\n  outrigger operator manifests --cluster berlin --kubectl developers,admins | kubectl apply -f -\n  outrigger operator manifests --cluster berlin --rbac-only | kubectl apply -f -"
)]
pub struct Manifests {
    /// The operator's image. The default is a name that no registry can answer to, for an image that the nodes have already.
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new(), default_value = concat!("localhost/outrigger/operator:", env!("CARGO_PKG_VERSION")))]
    image: String,
    /// The image of the agent that plans and applies in the cluster. Build on it to add tofu.
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new(), default_value = concat!("localhost/outrigger/agent:", env!("CARGO_PKG_VERSION")))]
    agent_image: String,
    /// Turns kubectl on, for callers in these Kubernetes groups at most. With no value, they are the kubernetesGroups of the Roles that cover the cluster. Where kubectl is on, this or --no-kubectl is needed.
    #[arg(long, value_name = "GROUP,…", num_args = 0..=1, value_delimiter = ',', value_parser = group)]
    kubectl: Option<Vec<String>>,
    /// Turns kubectl off where it is on.
    #[arg(long, conflicts_with = "kubectl")]
    no_kubectl: bool,
    /// Only its role, for after a change of the Cluster's spec.mirror. It makes no token, and leaves kubectl as it is.
    #[arg(long, conflicts_with_all = ["image", "agent_image", "kubectl", "no_kubectl"])]
    rbac_only: bool,
    /// How to print. A table is YAML too.
    #[arg(short = 'o', long = "output", value_name = "FORMAT", default_value = "yaml", ignore_case = true)]
    format: Format,
}

fn group(text: &str) -> Result<String, String> {
    check_group(text).map(|()| text.to_owned())
}

/// The groups that the project's Roles give in a cluster.
async fn groups_of_roles(client: &Client, cluster: &str, labels: &Labels) -> anyhow::Result<BTreeSet<String>> {
    let roles = client.list(&Filter::new(Kind::Role)).await;
    let mut all = BTreeSet::new();
    for role in roles.context("cannot read the Roles; name the groups, as in --kubectl developers")?.items {
        let spec: RoleSpec = serde_json::from_value(role.spec)?;
        let rules = spec.rules.into_iter().filter(|rule| {
            rule.gives(Verb::Kubectl, On::Kind(Kind::Cluster)) && rule.subset(Verb::Kubectl).has(cluster, labels)
        });
        let groups: BTreeSet<String> = rules.flat_map(|rule| rule.kubernetes_groups).collect();
        if !groups.is_empty() {
            let listed = groups.iter().map(String::as_str).collect::<Vec<_>>().join(", ");
            note(format_args!("Role {} gives these groups for kubectl: {listed}", role.metadata.name));
        }
        all.extend(groups);
    }
    ensure!(
        !all.is_empty(),
        "no Role gives kubernetesGroups in cluster {cluster}; name the groups, as in --kubectl developers, or first apply a Role with a rule like {{verbs: [kubectl], kinds: [clusters], kubernetesGroups: [developers]}}"
    );
    Ok(all)
}

impl Manifests {
    /// Empty if kubectl is to be off.
    async fn groups(&self, client: &Client, cluster: &str, labels: &Labels) -> anyhow::Result<Vec<String>> {
        let groups: BTreeSet<String> = match self.kubectl.as_deref() {
            None => BTreeSet::new(),
            Some([]) => groups_of_roles(client, cluster, labels).await?,
            Some(named) => named.iter().cloned().collect(),
        };
        if groups.len() > MAX_GROUPS {
            let count = groups.len();
            return Err(Usage(format!("--kubectl: {count} groups are more than the limit of {MAX_GROUPS}")).into());
        }
        if groups.contains("system:masters") {
            note("warning: Kubernetes checks nothing for the group system:masters, and no binding can take that back");
        }
        Ok(groups.into_iter().collect())
    }

    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let mut made = Vec::new();
        let printed = self.print(scope, &mut made).await;
        if made.is_empty() { printed } else { or_revoke(&scope.client()?, &made, printed).await }
    }

    /// Notes in `made` each token that it makes.
    async fn print(self, scope: &Scope, made: &mut Vec<Made>) -> anyhow::Result<()> {
        let cluster = scope.cluster.as_ref().ok_or_else(|| Usage("name the cluster with --cluster".into()))?;
        let (client, namespace) = (scope.client()?, scope.namespace.as_deref().unwrap_or("outrigger-system"));
        names::check_name(cluster).and(names::check_namespace(namespace)).map_err(Usage)?;
        let stored = match client.get(&Reference::new(Kind::Cluster, cluster)).await {
            Err(error) if error.reason() == Some(Reason::NotFound) && !self.rbac_only => None,
            found => Some(found?),
        };
        let has_kubectl = stored.as_ref().is_some_and(|stored| stored.status["kubectl"].is_object());
        let (spec, labels): (ClusterSpec, Labels) = match stored {
            Some(stored) => (serde_json::from_value(stored.spec)?, stored.metadata.labels),
            None => Default::default(),
        };
        if spec.mirror.is_empty() {
            note(format_args!(
                "warning: cluster {cluster} has no spec.mirror, so the operator mirrors nothing; give it one, and then apply --rbac-only"
            ));
        }
        let items = if self.rbac_only {
            manifests::rbac(namespace, &spec)
        } else {
            let kubectl_groups = self.groups(&client, cluster, &labels).await?;
            ensure!(
                !has_kubectl || self.no_kubectl || !kubectl_groups.is_empty(),
                "kubectl is on in cluster {cluster}; give --kubectl to keep it, or --no-kubectl to turn it off"
            );
            let (server, mut new) = (client.who_am_i().await?, NewToken::new(Role::Operator));
            (new.name, new.cluster) = (format!("operator of {cluster}"), cluster.clone());
            let (token, secret) = client.create_token(new).await?;
            made.push(Made::Token(token.id.clone()));
            note(format_args!("The Secret holds the new token {}. Revoke the one that it replaces, if any.", token.id));
            let (config, mut join) = (
                Config::new(server.endpoints, server.ca_bundle, &secret).to_toml()?,
                outrigger_client::NewJoinToken::new(cluster),
            );
            join.ttl = Some(std::time::Duration::from_secs(24 * 3600));
            let (joining, join_token) = client.create_join_token(join).await?;
            made.push(Made::JoinToken(joining.id));
            manifests::all(
                namespace,
                &spec,
                &manifests::Joining {
                    cluster,
                    image: &self.image,
                    agent_image: &self.agent_image,
                    config: &config,
                    token_id: &token.id,
                    join_token: &join_token,
                    kubectl_groups: &kubectl_groups,
                },
            )
        };
        Ok(print(match self.format {
            Format::Json => crate::output::json(&json!({"apiVersion": "v1", "kind": "List", "items": items}))?,
            _ => items.iter().map(yaml).collect::<anyhow::Result<Vec<_>>>()?.join("---\n"),
        })?)
    }
}
