//! `init`.

use std::{
    net::{IpAddr, Ipv4Addr},
    path::PathBuf,
};

use anyhow::{Context, bail, ensure};
use clap::Args;
use outrigger_client::Endpoints;
use outrigger_identity::{PeerRole, authority::KeyedCertificate, files, join, tls};
use outrigger_runtime::config;
use serde::Deserialize;

use crate::{
    deployment::{Deployment, Ports, Site, database_url, hosts_of},
    output::print,
};

/// Writes a deployment's keys and configs, with one folder for each service.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  outrigger init --domain outrigger.example.com\n  outrigger init --domain outrigger.example.com --renew"
)]
pub struct Init {
    /// The name, or the IPv4 address, by which machines and users reach the server.
    #[arg(long, value_parser = host)]
    domain: String,
    /// Where to write.
    #[arg(long, default_value = "deployment")]
    dir: PathBuf,
    /// An empty database, as a superuser, whom only `migrate` connects as. If it holds a password, give it as the variable.
    #[arg(
        long,
        value_name = "URL",
        env = "OUTRIGGER_DATABASE_URL",
        hide_env_values = true,
        default_value = "postgres://postgres@127.0.0.1:5432/outrigger"
    )]
    database_url: String,
    /// Puts all on this one port, each under a name of its own below the domain, and writes an nginx config that routes them.
    #[arg(long, value_name = "PORT", conflicts_with = "renew", value_parser = clap::value_parser!(u16).range(1..))]
    shared_port: Option<u16>,
    /// Another name by which the services reach each other.
    #[arg(long = "host", value_name = "NAME", value_parser = host)]
    hosts: Vec<String>,
    /// Your own certificate for the web, in PEM, with its chain.
    #[arg(long, value_name = "FILE", requires = "web_key", conflicts_with = "renew")]
    web_cert: Option<PathBuf>,
    /// Its key.
    #[arg(long, value_name = "FILE", requires = "web_cert")]
    web_key: Option<PathBuf>,
    /// Your own certificate for the gateway.
    #[arg(long, value_name = "FILE", requires = "gateway_key", conflicts_with = "renew")]
    gateway_cert: Option<PathBuf>,
    /// Its key.
    #[arg(long, value_name = "FILE", requires = "gateway_cert")]
    gateway_key: Option<PathBuf>,
    /// Only reissues the services' certificates, for a year, and copies the CA bundles to each. Running services pick them up.
    #[arg(long)]
    renew: bool,
    /// With --renew, also replaces owner.token, for when no owner's token is left. Control accepts it from its next start.
    #[arg(long, requires = "renew")]
    new_owner: bool,
}

fn host(text: &str) -> Result<String, &'static str> {
    let host = text.trim_end_matches('.').to_ascii_lowercase();
    let is_valid = rustls::pki_types::ServerName::try_from(&*host).is_ok() && !host.contains(':');
    if is_valid {
        Ok(host)
    } else {
        Err("give a host's name alone, like outrigger.example.com, with no scheme and no port")
    }
}

/// The addresses in a deployment's `cli.toml`.
#[derive(Deserialize)]
struct Advertised {
    control: String,
    worker_ingress: String,
    node_edge: String,
    watch: String,
    web: String,
    gateway: String,
}

/// A certificate of the user's own with its key, once it is known to work.
fn own_certificate(certificate: Option<&PathBuf>, key: Option<&PathBuf>) -> anyhow::Result<Option<String>> {
    let Some((certificate_file, key_file)) = certificate.zip(key) else { return Ok(None) };
    let own = KeyedCertificate { certificate: files::read(certificate_file)?, key: files::read(key_file)? };
    tls::web_server(&own).with_context(|| format!("{} and {}", certificate_file.display(), key_file.display()))?;
    Ok(Some([own.certificate, own.key].join("\n")))
}

impl Init {
    pub fn execute(self) -> anyhow::Result<()> {
        let (deployment, dir) = (Deployment(self.dir.clone()), self.dir.display().to_string());
        // It is written last, so an init that was interrupted can be repeated.
        match (deployment.path("cli.toml").exists(), self.renew) {
            (false, false) => self.create(&deployment, &dir),
            (true, true) => self.reissue(&deployment, &dir),
            (false, true) => bail!("there is no deployment in {dir} to renew; give its --dir"),
            (true, false) => {
                bail!("{dir} holds a deployment already; give --renew to reissue its certificates, or another --dir")
            }
        }
    }

    fn reissue(self, deployment: &Deployment, dir: &str) -> anyhow::Result<()> {
        let Advertised { control, worker_ingress, node_edge, watch, web, gateway } =
            config::load("init", "", Some(&deployment.path("cli.toml")))?;
        let endpoints = Endpoints { control, worker_ingress, node_edge, watch, web, gateway };
        let domain = hosts_of(PeerRole::Control, &endpoints).pop().unwrap_or_default();
        ensure!(
            domain == self.domain,
            "the deployment in {dir} is for {domain}, and its machines would not accept a certificate for {}",
            self.domain
        );
        deployment.issue_certificates(&endpoints, &self.hosts)?;
        if self.new_owner {
            deployment.create_owner()?;
            print(format!(
                "A new owner's token is in {dir}/owner.token. Give control its new first-owner file, and restart it.\n"
            ))?;
        }
        Ok(print(
            "Reissued the certificates. Copy each service the .pem files of its folder, unless it reads them there.\n",
        )?)
    }

    fn create(self, deployment: &Deployment, dir: &str) -> anyhow::Result<()> {
        ensure!(
            self.shared_port.is_none() || self.domain.parse::<IpAddr>().is_err(),
            "--shared-port tells the services apart by name, so --domain must be one"
        );
        let own = [
            (PeerRole::Control, "web.pem", own_certificate(self.web_cert.as_ref(), self.web_key.as_ref())?),
            (
                PeerRole::NodeEdge,
                "gateway.pem",
                own_certificate(self.gateway_cert.as_ref(), self.gateway_key.as_ref())?,
            ),
        ];
        let site = Site {
            host: self.domain,
            shared_port: self.shared_port,
            listen: if self.shared_port.is_some() { Ipv4Addr::LOCALHOST } else { Ipv4Addr::UNSPECIFIED }.into(),
            ports: Ports::USUAL,
            https: own.each_ref().map(|(_, file, pem)| Some(if pem.is_some() { *file } else { "tls.pem" })),
            database: database_url(&self.database_url)?,
        };
        deployment.create_keys()?;
        deployment.issue_certificates(&site.endpoints(), &self.hosts)?;
        for (service, file, pem) in own {
            pem.map_or(Ok(()), |pem| files::write_private(&deployment.of(service, file), pem))?;
        }

        let quoted = shlex::try_quote(dir)?;
        let mut steps = vec![format!("outrigger migrate --config {quoted}/migrate.toml")];
        steps.extend(
            PeerRole::SERVICES
                .map(|service| format!("outrigger serve {service} --config {quoted}/{service}/config.toml &")),
        );
        if let Some(router) = site.router() {
            let file = std::path::absolute(deployment.path("router.conf"))?;
            files::write_private(&file, router)?;
            steps.push(format!("nginx -c {}", shlex::try_quote(&file.to_string_lossy())?));
        }
        let hash = join::fingerprint(&files::read(&deployment.path("ca.pem"))?)?;
        steps.push(format!("outrigger login {} --ca-sha256 {hash} < {quoted}/owner.token", site.endpoints().web));
        deployment.write_configs(&site)?;
        Ok(print(format!(
            "Wrote the deployment to {dir}. Give each service only its own folder, and keep ca.key and database-*.url from all of them.\n\
             The first owner's token is in {dir}/owner.token. Next:\n\n  {}\n",
            steps.join("\n  ")
        ))?)
    }
}
