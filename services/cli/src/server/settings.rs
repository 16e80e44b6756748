//! A server's flags, and `server.json`, which remembers them.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::PathBuf,
};

use anyhow::{Context, bail};
use clap::Args;
use outrigger_client::Config;
use outrigger_identity::{PeerRole, files};
use outrigger_runtime::config::Network;
use serde::{Deserialize, Serialize};

use crate::{
    Usage,
    deployment::{Deployment, OwnCertificate, OwnCertificates, Ports, Site, parse_host},
};

const HTTPS: u16 = 443;
const EVERY_ADDRESS: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);

#[derive(Args)]
pub struct Flags {
    /// The name by which machines and users reach the server. It, and every name below it, must point here.
    #[arg(long, value_parser = parse_domain)]
    domain: Option<String>,
    /// Where it keeps its data, keys and logs [default: /var/lib/outrigger-server for root, else ~/.local/share/outrigger/server]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Where it listens: ADDRESS:PORT, or either alone [default: port 443 of every address]
    #[arg(long, value_name = "ADDRESS", value_parser = parse_listen)]
    listen: Option<SocketAddr>,
    /// The port that the world dials, if something forwards that to --listen.
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    public_port: Option<u16>,
    /// The ports that providers may have as their publicPort, such as 5432,20000-20099, or none [default: none]
    #[arg(long, value_name = "PORTS", value_parser = parse_ports)]
    provider_ports: Option<String>,
    /// An empty database, as its admin, rather than a private PostgreSQL. If it holds a password, give it as the variable.
    #[arg(long, value_name = "URL", env = "OUTRIGGER_DATABASE_URL", hide_env_values = true)]
    pub(super) database_url: Option<String>,
    /// Gets certificates that browsers trust from Let's Encrypt, and accepts its terms.
    #[arg(long, value_name = "E", value_parser = parse_email)]
    acme_email: Option<String>,
    /// Gets them from this CA instead.
    #[arg(long, value_name = "URL", value_parser = parse_directory)]
    acme_directory: Option<String>,
    /// Forgets those two flags, and orders no more.
    #[arg(long, conflicts_with_all = ["acme_email", "acme_directory"])]
    no_acme: bool,
    #[command(flatten)]
    pub(super) own: OwnCertificates,
    /// The addresses or networks of load balancers that name each caller by the PROXY protocol, or none.
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',', value_parser = parse_proxy)]
    proxies: Vec<String>,
    /// Deletes audit entries that are older than this, such as 400d [default: forever]
    #[arg(long, value_name = "D", value_parser = parse_keep)]
    keep_audit: Option<Keep>,
    /// The same, for receipts. What stays still verifies.
    #[arg(long, value_name = "D", value_parser = parse_keep)]
    keep_receipts: Option<Keep>,
    /// Upgrades without the backup that a newer program makes first.
    #[arg(long)]
    pub(super) skip_backup: bool,
}

/// Nothing is for ever.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Keep(pub Option<outrigger_model::Duration>);

fn parse_keep(text: &str) -> Result<Keep, String> {
    if text == "forever" { Ok(Keep(None)) } else { crate::commands::prune::parse_age(text).map(|age| Keep(Some(age))) }
}

fn parse_domain(text: &str) -> Result<String, &'static str> {
    if text.parse::<IpAddr>().is_ok() {
        return Err("the services share one port by their names, so this must be a name and not an address");
    }
    let domain = parse_host(text)?;
    parse_host(&format!("worker-ingress.{domain}")).map(|_| domain).map_err(|_| "it leaves no room for names below it")
}

fn parse_listen(text: &str) -> Result<SocketAddr, &'static str> {
    let port = || Some(SocketAddr::new(EVERY_ADDRESS, text.trim_start_matches(':').parse().ok()?));
    let address = || Some(SocketAddr::new(outrigger_dial::bare(text).parse().ok()?, HTTPS));
    let found = text.parse().ok().or_else(address).or_else(port).filter(|found| found.port() != 0);
    found.ok_or("write it like 0.0.0.0:443, or give a port alone")
}

fn parse_email(text: &str) -> Result<String, &'static str> {
    let is_plain = !text.contains(|letter: char| !letter.is_ascii_graphic() || ",?".contains(letter));
    let is_valid =
        is_plain && text.split_once('@').is_some_and(|(user, host)| !user.is_empty() && parse_host(host).is_ok());
    is_valid.then(|| text.to_owned()).ok_or("give one address, like ops@example.com")
}

fn parse_directory(text: &str) -> Result<String, &'static str> {
    let is_valid = text.parse::<http::Uri>().is_ok_and(|url| url.scheme_str() == Some("https"));
    is_valid.then(|| text.to_owned()).ok_or("give a URL that starts with https://")
}

fn parse_ports(text: &str) -> Result<String, String> {
    if text == "none" { Ok(String::new()) } else { outrigger_node_edge::parse_ports(text).map(|_| text.into()) }
}

fn parse_proxy(text: &str) -> Result<String, String> {
    if text == "none" { Ok(text.into()) } else { Network::try_from(text.to_owned()).map(|it| it.0.to_string()) }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Settings {
    pub domain: String,
    pub listen: SocketAddr,
    public_port: Option<u16>,
    #[serde(default)]
    provider_ports: String,
    acme_email: Option<String>,
    acme_directory: Option<String>,
    /// Where the web's and the gateway's came from, so that a renewed one is copied again.
    pub own_certificates: [Option<OwnCertificate>; 2],
    proxies: Vec<String>,
    /// For the audit log, and for receipts.
    #[serde(default)]
    pub keep: [Keep; 2],
    /// If not, its login is in the deployment's files.
    pub has_private_database: bool,
    /// Each service runs as a user of its own.
    pub has_users: bool,
    /// The SHA-256 of the program that last migrated the database.
    pub program: String,
}

impl Flags {
    pub fn deployment(&self) -> std::io::Result<Deployment> {
        let mut usual = Config::server_dirs();
        let usual = usual.swap_remove(if nix::unistd::geteuid().is_root() { usual.len() - 1 } else { 0 });
        std::path::absolute(self.dir.as_ref().unwrap_or(&usual)).map(Deployment)
    }

    /// The flags were parsed before the file was read, and its variables must not move the directory.
    pub(super) fn load_environment(&mut self) -> std::io::Result<()> {
        let Deployment(dir) = self.deployment()?;
        super::environment::load(&dir)?;
        self.dir = Some(dir);
        self.database_url = self.database_url.take().or_else(|| std::env::var("OUTRIGGER_DATABASE_URL").ok());
        Ok(())
    }

    /// These flags, and for the others what was remembered.
    pub fn over(&self, before: Option<Settings>) -> anyhow::Result<Settings> {
        let mut settings = before.unwrap_or(Settings {
            domain: String::new(),
            listen: SocketAddr::new(EVERY_ADDRESS, HTTPS),
            public_port: None,
            provider_ports: String::new(),
            acme_email: None,
            acme_directory: None,
            own_certificates: [None, None],
            proxies: Vec::new(),
            keep: Default::default(),
            has_private_database: true,
            has_users: false,
            program: String::new(),
        });
        settings.domain = self.domain.clone().unwrap_or(settings.domain);
        if settings.domain.is_empty() {
            let dir = self.deployment()?.0;
            bail!(Usage(format!("there is no server in {} yet; give its name with --domain", dir.display())));
        }
        settings.listen = self.listen.unwrap_or(settings.listen);
        settings.public_port = self.public_port.or(settings.public_port);
        settings.provider_ports = self.provider_ports.clone().unwrap_or(settings.provider_ports);
        settings.acme_email = self.acme_email.clone().or(settings.acme_email).filter(|_| !self.no_acme);
        settings.acme_directory = self.acme_directory.clone().or(settings.acme_directory).filter(|_| !self.no_acme);
        if settings.acme_email.is_some() && settings.acme_directory.is_none() && settings.port() != HTTPS {
            let why = "Let's Encrypt checks a name only on port 443; listen there, or forward that port here and give --public-port 443";
            bail!(Usage(why.into()));
        }
        let hosts = settings.hosts();
        for ((own, kept), host) in self.own.given()?.into_iter().zip(&mut settings.own_certificates).zip(hosts) {
            own.iter().try_for_each(|own| own.check_is_for(&host))?;
            *kept = own.or(kept.take());
        }
        if !self.proxies.is_empty() {
            settings.proxies = self.proxies.iter().filter(|proxy| *proxy != "none").cloned().collect();
        }
        settings.keep = [self.keep_audit.unwrap_or(settings.keep[0]), self.keep_receipts.unwrap_or(settings.keep[1])];
        settings.has_private_database &= self.database_url.is_none();
        Ok(settings)
    }
}

impl Settings {
    pub const FILE: &str = "server.json";

    /// The names of the web and of the gateway.
    pub fn hosts(&self) -> [String; 2] {
        [self.domain.clone(), format!("gateway.{}", self.domain)]
    }

    /// Gives nothing if no server has run there.
    pub fn read(deployment: &Deployment) -> anyhow::Result<Option<Self>> {
        let file = deployment.path(Self::FILE);
        match files::read(&file) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
            text => serde_json::from_str(&text?).with_context(|| file.display().to_string()),
        }
    }

    pub fn write(&self, deployment: &Deployment) -> anyhow::Result<()> {
        Ok(files::write_private(&deployment.path(Self::FILE), serde_json::to_string_pretty(self)? + "\n")?)
    }

    /// The one that the world dials.
    pub fn port(&self) -> u16 {
        self.public_port.unwrap_or(self.listen.port())
    }

    pub fn uses_acme(&self) -> bool {
        self.acme_email.is_some() || self.acme_directory.is_some()
    }

    pub fn acme_directory(&self) -> Option<&str> {
        self.uses_acme().then(|| self.acme_directory.as_deref().unwrap_or(outrigger_control::LETS_ENCRYPT))
    }

    pub fn site(&self, ports: Ports) -> Site {
        let (host, listen) = (self.domain.clone(), Ipv4Addr::LOCALHOST.into());
        Site { host, shared_port: Some(self.port()), listen, ports, https: [Some("tls.pem"); 2] }
    }

    /// What a server adds to the config that `init` would write for a service.
    pub fn sections_of(&self, service: PeerRole) -> String {
        let proxies = toml::Value::from(self.proxies.clone());
        let mut text = format!("\n[connections]\nhandoff_dir = \"../sockets/{service}\"\nproxies = {proxies}\n");
        if service == PeerRole::NodeEdge {
            text += &crate::deployment::provider_ports(&self.provider_ports, self.listen.ip());
        }
        if service == PeerRole::Control {
            text += "\n[releases]\nbundled_dir = \"agents\"\n";
            text += if self.uses_acme() { "\n[acme]\n" } else { "" };
            for (key, value) in [("email", &self.acme_email), ("directory", &self.acme_directory)] {
                text.extend(value.as_deref().map(|value| format!("{key} = {}\n", toml::Value::from(value))));
            }
        }
        text
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_address_or_a_port_may_stand_alone() {
        for (text, expected) in [
            ("8443", "[::]:8443"),
            (":8443", "[::]:8443"),
            ("::1", "[::1]:443"),
            ("[::1]", "[::1]:443"),
            ("192.0.2.1", "192.0.2.1:443"),
            ("0.0.0.0:1", "0.0.0.0:1"),
            ("0.0.0.0:0", ""),
            ("example.com:443", ""),
        ] {
            assert_eq!(super::parse_listen(text).map(|it| it.to_string()).unwrap_or_default(), expected);
        }
    }
}
