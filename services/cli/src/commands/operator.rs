//! `operator`.

use clap::{Args, Subcommand};
use outrigger_client::{Config, Kind, NewToken, Reason, Reference, Role, kinds::ClusterSpec};
use outrigger_model::names;
use outrigger_operator::manifests;
use serde_json::json;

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
    after_help = "Examples:\n  outrigger operator manifests --cluster berlin --image registry.example.com/outrigger/operator:0.1.0 | kubectl apply -f -\n  outrigger operator manifests --cluster berlin --rbac-only | kubectl apply -f -"
)]
pub struct Manifests {
    /// The operator's image. The default is a name that no registry can answer to, for an image that the nodes have already.
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new(), default_value = concat!("localhost/outrigger/operator:", env!("CARGO_PKG_VERSION")))]
    image: String,
    /// The image of the agent that plans and applies in the cluster. Build on it to add tofu.
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new(), default_value = concat!("localhost/outrigger/agent:", env!("CARGO_PKG_VERSION")))]
    agent_image: String,
    /// Only its role, for after a change of the Cluster's spec.mirror. It makes no token.
    #[arg(long, conflicts_with_all = ["image", "agent_image"])]
    rbac_only: bool,
    /// How to print. A table is YAML too.
    #[arg(short = 'o', long = "output", value_name = "FORMAT", default_value = "yaml", ignore_case = true)]
    format: Format,
}

impl Manifests {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let cluster = scope.cluster.as_ref().ok_or_else(|| Usage("name the cluster with --cluster".into()))?;
        let (client, namespace) = (scope.client()?, scope.namespace.as_deref().unwrap_or("outrigger-system"));
        names::check_name(cluster).and(names::check_namespace(namespace)).map_err(Usage)?;
        let spec: ClusterSpec = match client.get(&Reference::new(Kind::Cluster, cluster)).await {
            Err(error) if error.reason() == Some(Reason::NotFound) => ClusterSpec::default(),
            found => serde_json::from_value(found?.spec)?,
        };
        if spec.mirror.is_empty() {
            note(format_args!(
                "warning: cluster {cluster} has no spec.mirror, so the operator mirrors nothing; give it one, and then apply --rbac-only"
            ));
        }
        let items = if self.rbac_only {
            manifests::rbac(namespace, &spec)
        } else {
            let (server, mut new) = (client.who_am_i().await?, NewToken::new(Role::Operator));
            (new.name, new.cluster) = (format!("operator of {cluster}"), cluster.clone());
            let (token, secret) = client.create_token(new).await?;
            note(format_args!("The Secret holds the new token {}. Revoke the one that it replaces, if any.", token.id));
            let (config, mut join) = (
                Config::new(server.endpoints, server.ca_bundle, &secret).to_toml()?,
                outrigger_client::NewJoinToken::new(cluster),
            );
            join.ttl = Some(std::time::Duration::from_secs(24 * 3600));
            let join_token = &client.create_join_token(join).await?.1;
            manifests::all(
                namespace,
                &spec,
                &manifests::Joining {
                    cluster,
                    image: &self.image,
                    agent_image: &self.agent_image,
                    config: &config,
                    token_id: &token.id,
                    join_token,
                },
            )
        };
        Ok(print(match self.format {
            Format::Json => crate::output::json(&json!({"apiVersion": "v1", "kind": "List", "items": items}))?,
            _ => items.iter().map(yaml).collect::<anyhow::Result<Vec<_>>>()?.join("---\n"),
        })?)
    }
}
