//! Control's settings.

use std::{num::NonZeroU32, path::Path};

use anyhow::{Context, ensure};
use outrigger_proto::v1::Endpoints;
use outrigger_runtime::config::{self, Duration, File, Listen, Log, Stop, Tls, WebListen};
use schemars::JsonSchema;
use serde::Deserialize;

pub const LETS_ENCRYPT: &str = "https://acme-v02.api.letsencrypt.org/directory";

const DEFAULTS: &str = "
web.listen = '0.0.0.0:7480'
machines = {certificate_ttl = '24h', report_interval = '30s'}
recovery = {grace = '30s', replica_timeout = '20s', away_after = '10s', offer_timeout = '15s'}
retention = {feed = '24h', runs = '30d'}
limits.log_bytes = 67108864
limits.recording_bytes = 1073741824
limits.project_log_bytes = 5368709120
limits.artifact_bytes = 10737418240
limits.project_artifact_bytes = 68719476736
limits.queued_runs = 100000
limits.project_queued_runs = 1000000
limits.resources = 100000
limits.objects = 10000000
limits.audited_reads = 50000
limits.streams_per_token = 1024
clusters.offline_after = '1m'
alerts = {allow_private = false, offline_after = '1m', disk_full_percent = 95}
";

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub(crate) grpc: Listen,
    /// `/livez`, `/readyz` and `/metrics`, with no authentication.
    pub(crate) admin: Listen,
    /// The console, the REST API and `/ca.pem`.
    pub(crate) web: WebListen,
    pub(crate) tls: Tls,
    #[serde(default)]
    pub(crate) database: outrigger_db::Config,
    pub(crate) keys: KeyFiles,
    pub(crate) advertise: Advertise,
    #[serde(default)]
    pub(crate) peers: Peers,
    pub(crate) machines: Machines,
    pub(crate) clusters: Clusters,
    pub(crate) recovery: Recovery,
    pub(crate) retention: Retention,
    pub(crate) limits: Limits,
    pub(crate) alerts: Alerts,
    pub(crate) acme: Option<Acme>,
    pub(crate) oidc: Option<Oidc>,
    pub(crate) s3: Option<S3>,
    #[serde(default)]
    pub(crate) releases: Releases,
    #[serde(default)]
    pub(crate) log: Log,
    #[serde(default)]
    pub stop: Stop,
    #[serde(default)]
    pub(crate) connections: config::Connections,
}

impl Config {
    /// As TOML.
    pub fn defaults() -> String {
        config::service_defaults(0) + DEFAULTS
    }

    pub fn load(file: Option<&Path>) -> anyhow::Result<Self> {
        let config: Self = config::load("control", &Self::defaults(), file)?;
        ensure!((1..=1 << 40).contains(&config.limits.log_bytes), "limits.log_bytes must be from 1 byte to 1 TiB");
        ensure!(
            (1..=1 << 40).contains(&config.limits.recording_bytes),
            "limits.recording_bytes must be from 1 byte to 1 TiB"
        );
        ensure!(
            (1..=1 << 60).contains(&config.limits.project_log_bytes),
            "limits.project_log_bytes must be from 1 byte to 1 EiB"
        );
        ensure!(
            config.limits.artifact_bytes.max(config.limits.project_artifact_bytes) <= 1 << 60,
            "limits.artifact_bytes and limits.project_artifact_bytes must be 1 EiB at most"
        );
        ensure!(config.limits.streams_per_token >= 1, "limits.streams_per_token must be 1 at least");
        let Limits { queued_runs, project_queued_runs, resources, objects, .. } = config.limits;
        let counts = [
            ("queued_runs", queued_runs),
            ("project_queued_runs", project_queued_runs),
            ("resources", resources),
            ("objects", objects),
        ];
        for (name, count) in counts {
            ensure!((1..=1 << 40).contains(&count), "limits.{name} must be from 1 to 2^40");
        }
        ensure!(config.recovery.offer_timeout >= Duration::from_secs(1), "recovery.offer_timeout must be 1s at least");
        ensure!(
            config.machines.report_interval >= Duration::from_secs(1),
            "machines.report_interval must be 1s at least"
        );
        ensure!((1..=100).contains(&config.alerts.disk_full_percent), "alerts.disk_full_percent must be from 1 to 100");
        ensure!(config.clusters.offline_after >= Duration::from_secs(1), "clusters.offline_after must be 1s at least");
        Ok(config)
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KeyFiles {
    /// The peppers of tokens' digests. security.md says how to rotate each of these keys.
    pub api_pepper_file: File,
    /// Signs work, configs and receipts.
    pub signing_key_file: File,
    /// Encrypts stored secrets.
    pub secret_key_file: File,
    /// Signs machines' certificates.
    pub machines_ca_key_file: File,
    /// The digest of the first owner's token, which control stores if it has never seen that token.
    pub first_owner_file: Option<File>,
}

/// Where the world reaches the services.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Advertise {
    /// Where machines and users reach it: `HOST:PORT`.
    pub control: String,
    /// The same.
    pub worker_ingress: String,
    /// The same.
    pub node_edge: String,
    /// The same.
    pub watch: String,
    /// A URL.
    pub web: String,
    /// A URL.
    pub gateway: String,
}

impl Advertise {
    pub fn endpoints(&self) -> anyhow::Result<Endpoints> {
        let address = |key: &str, value: &String| {
            outrigger_dial::parse_address(value).map(|_| value.clone()).context(format!("advertise.{key}"))
        };
        let url = |key: &str, value: &str| {
            ensure!(
                value.starts_with("http://") || value.starts_with("https://"),
                "advertise.{key} must start with https:// or http://"
            );
            Ok(value.trim_end_matches('/').to_owned())
        };
        Ok(Endpoints {
            control: address("control", &self.control)?,
            worker_ingress: address("worker_ingress", &self.worker_ingress)?,
            node_edge: address("node_edge", &self.node_edge)?,
            watch: address("watch", &self.watch)?,
            web: url("web", &self.web)?,
            gateway: url("gateway", &self.gateway)?,
        })
    }
}

/// Where control reaches the other services, if not where the world does.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Peers {
    /// Where control reaches it, if not as advertised.
    pub worker_ingress: Option<String>,
    /// The same.
    pub node_edge: Option<String>,
    /// The same.
    pub watch: Option<String>,
}

/// With this section, control orders certificates for the web, the gateway and providers' hosts, and accepts the CA's terms.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Acme {
    /// The CA's ACME directory. By default Let's Encrypt's.
    pub directory: Option<String>,
    /// Where the CA can reach you.
    pub email: Option<String>,
    /// The CAs that the directory's own certificate must come from. By default the system's.
    pub ca_file: Option<File>,
}

/// With this section, people sign in through an OpenID Connect provider. Its redirect URI is `advertise.web` and `/auth/callback`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Oidc {
    /// Exactly as the provider gives it, such as `https://accounts.google.com`.
    pub issuer: String,
    pub client_id: String,
    /// Unless the client is a public one.
    #[schemars(with = "Option<String>")]
    pub client_secret: Option<secrecy::SecretString>,
    /// A file that holds it.
    pub client_secret_file: Option<File>,
    /// The claim that has a person's groups: `groups` by default. A dot leads into an object, as in `realm_access.roles`.
    pub groups_claim: Option<String>,
    /// Beside `openid`. By default `email` and `profile`, and `groups` if the provider lists it.
    pub scopes: Option<Vec<String>>,
    /// How long a sign-in lasts: 12h by default.
    pub sign_in_ttl: Option<Duration>,
    /// For a provider that sends no `email_verified`, and whose users cannot choose their own address.
    #[serde(default)]
    pub trust_email: bool,
    /// The CAs that the provider's certificate must come from. By default the system's.
    pub ca_file: Option<File>,
}

/// With this section, new artifacts are stored in an S3 bucket, encrypted. Without it they are in PostgreSQL.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct S3 {
    pub bucket: String,
    /// A URL, for a service other than Amazon's.
    pub endpoint: Option<String>,
    /// `us-east-1` by default.
    pub region: Option<String>,
    /// The folder in the bucket: `outrigger` by default.
    pub prefix: Option<String>,
    pub access_key_id: String,
    #[schemars(with = "Option<String>")]
    pub secret_access_key: Option<secrecy::SecretString>,
    /// A file that holds it.
    pub secret_access_key_file: Option<File>,
    /// The CAs that the endpoint's certificate must come from. By default the system's.
    pub ca_file: Option<File>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Releases {
    /// A folder of signed agent programs, which control adds when it starts. `outrigger server` sets this.
    pub bundled_dir: Option<File>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Machines {
    /// A machine renews after a third of it.
    pub certificate_ttl: Duration,
    /// How often each agent tells its load, its memory and its disks: 1s at least.
    pub report_interval: Duration,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Clusters {
    /// A cluster whose operator has been silent for this long is Offline.
    pub offline_after: Duration,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Recovery {
    /// After control's or the database's outage, how long workers have to return before anything is called lost.
    pub grace: Duration,
    /// The machines of an ingress or an edge that has been silent for this long count as offline.
    pub replica_timeout: Duration,
    /// A rollout takes a machine that has been offline for less than this to be reconnecting.
    pub away_after: Duration,
    /// A run that its worker has not started this long after it was offered is queued again.
    pub offer_timeout: Duration,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Retention {
    /// How long a cursor lasts.
    pub feed: Duration,
    /// How long a run and its logs are kept after it ends.
    pub runs: Duration,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Limits {
    /// How much of each attempt's output is kept.
    pub log_bytes: u64,
    /// A terminal over ssh is ended once its recording has this many bytes.
    pub recording_bytes: u64,
    /// How much output each project keeps. Past that, the output of its oldest runs that have ended is removed.
    pub project_log_bytes: u64,
    /// Of the artifacts of one attempt. One that leaves more fails.
    pub artifact_bytes: u64,
    /// Of all a project's artifacts. An attempt that would pass it fails.
    pub project_artifact_bytes: u64,
    /// How many logs and artifacts one token may read at once, at each replica.
    pub streams_per_token: u32,
    /// While this many runs of one project and priority wait for the same machines, more of those are refused.
    pub queued_runs: u64,
    /// How many runs of one project may wait in all. One token or person may have started half of them.
    pub project_queued_runs: u64,
    /// Of one kind in a project, but for runs and Objects. Each KiB of a resource counts as one more.
    pub resources: u64,
    /// The same, of a project's Objects, and of each cluster's mirror.
    pub objects: u64,
    /// How often in an hour one token may get a lesser token, read an artifact or a state, or write through kubectl, at each replica.
    pub audited_reads: NonZeroU32,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Alerts {
    /// Whether a target may be on loopback or in a private network.
    pub allow_private: bool,
    /// How long a machine must be offline for MachineOffline.
    pub offline_after: Duration,
    /// How full a disk must be for DiskFull, from 1 to 100. What only root may use counts as used.
    pub disk_full_percent: u32,
    pub smtp: Option<Smtp>,
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Smtp {
    /// `smtps://USER:PASSWORD@HOST`; for STARTTLS, `smtp://USER:PASSWORD@HOST:587?tls=required`; with no TLS, `smtp://HOST`.
    pub url: Option<String>,
    /// A file that holds it.
    pub url_file: Option<File>,
    /// Such as `Outrigger <alerts@example.com>`.
    pub from: String,
}

/// The URL may hold a password.
impl std::fmt::Debug for Smtp {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Smtp").finish_non_exhaustive()
    }
}
