//! Each node's config: what goes into it, its sealed tokens, and its signature.

use std::time::SystemTime;

use outrigger_db::{Result, Stored, audit::NewEntry, resources::Filter};
use outrigger_identity::sealing;
use outrigger_model::{
    Capability, Kind,
    kinds::{HostHeader, MachineSpec, Models, ProviderSpec},
};
use outrigger_proto::v1::{HealthCheck, NodeConfig, Origin, Signed};
use prost::Message;
use uuid::Uuid;

use super::Nodes;

/// A config travels in one message, on the stream that an edge has for all its nodes.
const MAX_ORIGIN_BYTES: usize = 3 * 1024 * 1024;
const SEALED_TOKEN_BYTES: usize = 17 * 1024;

/// A project's providers, as they were at one time.
pub struct Catalogue {
    project: String,
    issued_at: i64,
    providers: Vec<(Uuid, ProviderSpec, Origin)>,
}

fn origin(provider: String, spec: &ProviderSpec, token_revision: i64) -> Origin {
    Origin {
        provider,
        url: spec.url.clone(),
        preserve_host: spec.host_header == HostHeader::Preserve,
        capacity: spec.capacity.unwrap_or_default(),
        health: spec.health.as_ref().map(|health| HealthCheck {
            path: health.path.clone().unwrap_or_default(),
            interval_ms: health.interval.millis(),
            timeout_ms: health.timeout.millis(),
        }),
        discover_models: spec.models == Models::Auto,
        token_revision,
        ca: spec.ca.clone().unwrap_or_default(),
        daemon: spec.daemon.clone().unwrap_or_default(),
        needs: spec.needs().map(|capability| capability.to_string()).unwrap_or_default(),
        ..Origin::default()
    }
}

impl Catalogue {
    /// Whether they give the same configs.
    pub fn has_providers_of(&self, other: &Self) -> bool {
        self.providers == other.providers
    }

    /// A machine's config, with no time and no token, so that it is equal to the last unless something has changed.
    pub fn draft(&self, machine: Stored) -> Result<NodeConfig> {
        let node = machine.parse_spec::<MachineSpec>()?.node;
        let (uid, (site, status)) = (machine.uid, machine.into_machine()?);
        let placed = self.providers.iter().filter(|(_, spec, _)| spec.is_placed_on(&site));
        let mut bytes = 0;
        let fitted = |origin: &Origin| {
            bytes += origin.encoded_len() + if origin.token_revision == 0 { 0 } else { SEALED_TOKEN_BYTES };
            let error = match status.worker.lacks(&[Capability::StandingOrders]) {
                _ if bytes > MAX_ORIGIN_BYTES => {
                    "this machine's providers are more than the limit of 3 MiB together".into()
                }
                // Its node would send the requests to whatever else listens there.
                Some(_) if !origin.daemon.is_empty() => "its agent is too old to run daemons, or has no worker".into(),
                // Control does not know what a node can do, so the node that can is the one to ignore this.
                _ if !origin.needs.is_empty() => {
                    return Origin { error: Capability::AnyOrigin.missing_on(&site.name), ..origin.clone() };
                }
                _ => return origin.clone(),
            };
            Origin { provider: origin.provider.clone(), url: "http://localhost".into(), error, ..Origin::default() }
        };
        Ok(NodeConfig {
            machine_uid: uid.to_string(),
            issued_at: 0,
            origins: placed
                .map(|(.., origin)| origin)
                .take(outrigger_model::names::MAX_PROVIDERS_OF_A_NODE)
                .map(fitted)
                .collect(),
            heartbeat_ms: node.heartbeat.map_or(0, |heartbeat| heartbeat.interval.millis()),
            heartbeat_wait_ms: node.heartbeat.map_or(0, |heartbeat| heartbeat.wait.millis()),
            connection_window: node.connection_window.unwrap_or_default(),
        })
    }
}

impl Nodes {
    /// Read it before the machines, so that a later config never holds an earlier state.
    pub async fn catalogue(&self, project: &str) -> Result<Catalogue> {
        let issued_at =
            self.db.now().await?.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros() as i64;
        let mut providers = Vec::new();
        for provider in self.db.list_all(&Filter::all(project, Kind::Provider)).await? {
            // Its status says that it cannot be read, and it must not take the project's other providers down with it.
            let Ok(spec) = provider.parse_spec::<ProviderSpec>() else { continue };
            let spec = spec.resolved(&provider.status);
            let token_revision = match &spec.upstream_token_secret_ref {
                Some(secret) => self
                    .db
                    .find(&Filter::all(project, Kind::Secret), secret)
                    .await?
                    .pop()
                    .map_or(-1, |found| found.revision),
                None => 0,
            };
            let origin = origin(provider.name, &spec, token_revision);
            providers.push((provider.uid, spec, origin));
        }
        Ok(Catalogue { project: project.to_owned(), issued_at, providers })
    }

    /// A secret is audited before it is sent.
    pub async fn issue(&self, catalogue: &Catalogue, machine: &Stored, mut draft: NodeConfig) -> Result<Signed> {
        let mut delivered = Vec::new();
        for origin in draft.origins.iter_mut().filter(|origin| origin.token_revision != 0) {
            let spec = catalogue.providers.iter().find(|(.., known)| known.provider == origin.provider);
            let secret = spec.and_then(|(_, spec, _)| spec.upstream_token_secret_ref.as_deref()).unwrap_or_default();
            let (value, key) =
                (self.secrets.text(&catalogue.project, secret).await?, self.db.sealing_key(machine.uid).await?);
            let seal = |value: String| sealing::seal(&key, value.as_bytes(), &format!("provider/{}", origin.provider));
            match value.and_then(|value| seal(value).map_err(|error| error.to_string())) {
                Ok(sealed) => {
                    origin.sealed_token = sealed.into();
                    delivered.push(format!("secret/{secret}"));
                }
                Err(why) => (origin.error, origin.needs) = (why, String::new()),
            }
        }
        if !delivered.is_empty() {
            let entry = NewEntry {
                project: catalogue.project.clone(),
                actor: "control".into(),
                action: "deliver".into(),
                targets: delivered,
                refused: false,
                detail: format!("to the node of machine/{}", machine.name),
            };
            self.db.audit(&[entry]).await?;
        }
        Ok(self.keys.signer.get().sign(&NodeConfig { issued_at: catalogue.issued_at, ..draft }))
    }
}
