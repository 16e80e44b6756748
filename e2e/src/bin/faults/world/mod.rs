//! One installation: two replicas of each service, PostgreSQL with a standby, and some machines.

pub mod cluster;
pub mod daemon;
pub mod network;
pub mod postgres;
pub mod site;

mod relay;

use std::{
    cell::RefCell,
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use daemon::{Daemon, finish, shell};
use outrigger_client::{Client, Config, NewJoinToken};
use outrigger_e2e::{SERVICES, outrigger, until};
use outrigger_identity::{Peer, authority::Authority, files};
use postgres::Postgres;
pub use relay::Relay;
pub use site::Site;

use crate::work::insist;

/// Where machines and users reach it.
pub const FRONT: &str = "10.0.0.1";
/// The harness takes the TLS off it.
pub const GATEWAY: &str = "http://10.0.0.1:7481";
pub const REPLICAS: [&str; 2] = ["127.0.0.11", "127.0.0.12"];
pub const SITES: usize = 3;
pub const CERTIFICATE_TTL: Duration = Duration::from_secs(6);
const CONNECTION_TIMEOUT: &str = "3s";
/// It covers connecting. A debug build beside other tests cannot fill its pool in 3 seconds, and would never stop trying.
const CALL_TIMEOUT: &str = if cfg!(debug_assertions) { "12s" } else { "3s" };

/// Short heartbeats, leases and backoffs, as variables without their `OUTRIGGER_`.
const SETTINGS: &[(&str, &str)] = &[
    ("CONTROL__RECOVERY__GRACE", "3s"),
    ("CONTROL__RECOVERY__REPLICA_TIMEOUT", "4s"),
    ("CONTROL__RECOVERY__OFFER_TIMEOUT", "2s"),
    // A machine whose clock has jumped ahead refuses ssh until it has reported that clock.
    ("CONTROL__MACHINES__REPORT_INTERVAL", "3s"),
    ("NODE_EDGE__HEARTBEAT__INTERVAL", "1s"),
    ("NODE_EDGE__HEARTBEAT__WAIT", "3s"),
    ("WATCH__BOOKMARKS__INTERVAL", "500ms"),
    ("CONTROL__DATABASE__CALL_TIMEOUT", CALL_TIMEOUT),
    ("WORKER_INGRESS__DATABASE__CALL_TIMEOUT", CALL_TIMEOUT),
    ("WATCH__DATABASE__CALL_TIMEOUT", CALL_TIMEOUT),
];

pub const CONTROL: usize = 0;
pub const INGRESS: usize = 1;
pub const EDGE: usize = 2;
pub const WATCH: usize = 3;

/// A place where connections pass. A service is an index of [`SERVICES`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    /// From machines and users.
    Outer(usize),
    /// From the other services.
    Inner(usize),
    Gateway,
    Database,
}

pub struct World {
    pub dir: PathBuf,
    pub postgres: Postgres,
    pub services: Vec<[RefCell<Daemon>; 2]>,
    pub sites: Vec<Site>,
    relays: Vec<(Link, Relay)>,
    config: Config,
}

fn authority(deployment: &Path) -> anyhow::Result<Authority> {
    Ok(Authority::load(&files::read(&deployment.join("ca.pem"))?, &files::read(&deployment.join("ca.key"))?)?)
}

async fn init(deployment: &Path, flags: &[&str]) -> anyhow::Result<()> {
    let mut init = outrigger();
    init.args(["init", "--domain", FRONT, "--database-url", &Postgres::url(deployment), "--dir"])
        .arg(deployment)
        .args(flags);
    finish(init).await.map(drop)
}

fn start_replica(dir: &Path, service: &str, replica: usize, more: &[(&str, &str)]) -> anyhow::Result<RefCell<Daemon>> {
    let (own, host) = (dir.join("deployment").join(service), REPLICAS[replica]);
    let config = fs::read_to_string(own.join("config.toml"))?
        .replace("listen = \"0.0.0.0:", &format!("listen = \"{host}:"))
        .replace("listen = \"127.0.0.1:", &format!("listen = \"{host}:"))
        .replace("7481\"\ncertificate = \"tls.pem\"\nkey = \"tls.pem\"", "7481\"");
    let file = own.join(format!("{replica}.toml"));
    fs::write(&file, format!("{config}\n[connections]\ntimeout = '{CONNECTION_TIMEOUT}'\n"))?;
    let mut serve = outrigger();
    serve.args(["serve", service, "--config"]).arg(file);
    serve.envs(SETTINGS.iter().chain(more).map(|(name, value)| (format!("OUTRIGGER_{name}"), value)));
    serve.env("OUTRIGGER_NODE_EDGE__PEERS__ADDRESS", REPLICAS.map(|host| format!("{host}:7402")).join(","));
    serve.env("OUTRIGGER_CONTROL__MACHINES__CERTIFICATE_TTL", format!("{}s", CERTIFICATE_TTL.as_secs()));
    Ok(Daemon::start(format!("{service}-{replica}"), serve, &dir.join("logs"))?.into())
}

async fn start_relays() -> anyhow::Result<Vec<(Link, Relay)>> {
    let mut relays = Vec::new();
    for (service, port) in (0..SERVICES.len()).zip(7400..) {
        let mut fronts =
            vec![(Some(Link::Outer(service)), FRONT, port), (Some(Link::Inner(service)), "127.0.0.1", port)];
        match SERVICES[service] {
            "control" => fronts.push((None, FRONT, 7480)),
            "node-edge" => fronts.push((Some(Link::Gateway), FRONT, 7481)),
            _ => {}
        }
        let mut own = Vec::new();
        for (link, host, port) in fronts {
            let relay = Relay::start(&format!("{host}:{port}")).await?;
            relays.extend(link.map(|link| (link, relay.clone())));
            own.push((relay, port));
        }
        tokio::spawn(Relay::follow(own, REPLICAS, port + 90));
    }
    Ok(relays)
}

impl World {
    /// It must be in a sandbox, whose end stops it.
    pub async fn start(dir: &Path, more_settings: &[(&str, &str)]) -> anyhow::Result<Self> {
        let deployment = dir.join("deployment");
        fs::create_dir(dir.join("logs"))?;
        shell(&format!("ip address add {FRONT} dev lo")).await?;
        init(&deployment, &[]).await?;
        let postgres = Postgres::start(dir, &authority(&deployment)?).await?;
        let mut migrate = outrigger();
        migrate.args(["migrate", "--config"]).arg(deployment.join("migrate.toml"));
        finish(migrate).await?;

        let (mut relays, mut services) = (start_relays().await?, Vec::new());
        for service in SERVICES {
            let start = |replica| start_replica(dir, service, replica, more_settings);
            services.push([start(0)?, start(1)?]);
        }
        until("every replica is ready", async || relays.iter().all(|(_, relay)| relay.backends() == 2)).await;
        relays.push((Link::Database, postgres.relay.clone()));

        let mut config = Config::read(deployment.join("cli.toml"))?;
        config.connection_timeout = Duration::from_secs(3);
        config.endpoints.gateway = GATEWAY.into();
        config.write(dir.join("cli.toml"))?;
        let mut world = Self { dir: dir.to_owned(), postgres, services, sites: Vec::new(), relays, config };
        for number in 0..SITES {
            let client = world.client()?;
            let (_, token) = insist(async || client.create_join_token(NewJoinToken::new("local")).await).await?;
            world.sites.push(Site::start(dir, number, &token).await?);
        }
        Ok(world)
    }

    /// An owner's, with connections of its own.
    pub fn client(&self) -> anyhow::Result<Client> {
        Ok(Client::new(self.config.clone())?)
    }

    /// The program, as that owner.
    pub fn cli(&self) -> Command {
        let mut command = outrigger();
        command.env("OUTRIGGER_CONFIG", self.dir.join("cli.toml"));
        command
    }

    pub fn relay(&self, link: Link) -> &Relay {
        self.relays.iter().find(|(known, _)| *known == link).map(|(_, relay)| relay).expect("each link has a relay")
    }

    /// The services and the agents.
    pub fn daemons(&self) -> impl Iterator<Item = &RefCell<Daemon>> {
        self.services.iter().flatten().chain(self.sites.iter().map(|site| &site.agent))
    }

    /// Fails if a process has ended that no fault killed.
    pub fn check(&self) -> anyhow::Result<()> {
        self.daemons().try_for_each(|daemon| daemon.borrow_mut().check()).and(self.postgres.check())
    }

    /// One with no labels.
    pub async fn metric(&self, service: usize, replica: usize, name: &str) -> f64 {
        outrigger_e2e::metric(&format!("http://{}:{}", REPLICAS[replica], 7490 + service), name).await
    }

    pub fn issue_certificate(&self, service: usize, lifetime: Duration) -> anyhow::Result<()> {
        let (deployment, name) = (self.dir.join("deployment"), SERVICES[service]);
        let file = deployment.join(name).join("tls.pem");
        let peer = Peer::claimed_by(&outrigger_identity::tls::certificates(&files::read(&file)?)?[0]);
        let issued = authority(&deployment)?.issue(peer, &[FRONT, "127.0.0.1", name].map(String::from), lifetime)?;
        Ok(files::write_private(&file, issued.certificate + &issued.key)?)
    }

    pub async fn renew_certificates(&self) -> anyhow::Result<()> {
        init(&self.dir.join("deployment"), &["--renew"]).await
    }
}
