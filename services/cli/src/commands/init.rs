//! `init`.

use std::{
    net::{IpAddr, Ipv4Addr},
    path::PathBuf,
};

use anyhow::{bail, ensure};
use clap::Args;
use outrigger_client::Endpoints;
use outrigger_identity::{PeerRole, files, join};
use outrigger_runtime::config;
use serde::Deserialize;

use crate::{
    deployment::{Deployment, OWN_FILES, OwnCertificates, Ports, Site, database_url, hosts_of, parse_host as host},
    output::print,
    server::Settings,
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
    /// An empty database, as its admin, whom only `migrate` connects as. If it holds a password, give it as the variable.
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
    /// Another name by which the services reach each other. --renew keeps those that were given before.
    #[arg(long = "host", value_name = "NAME", value_parser = host)]
    hosts: Vec<String>,
    #[command(flatten)]
    own: OwnCertificates,
    /// Only reissues the services' certificates, for a year, and copies the CA bundles and any certificates of your own to each. Running services pick them up.
    #[arg(long)]
    renew: bool,
    /// With --renew, also replaces owner.token, for when no owner's token is left. Control accepts it from its next start.
    #[arg(long, requires = "renew")]
    new_owner: bool,
    /// With --renew, drops the names of each earlier --host.
    #[arg(long, requires = "renew")]
    forget_hosts: bool,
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

impl Init {
    pub fn execute(self) -> anyhow::Result<()> {
        let (deployment, dir) = (Deployment(self.dir.clone()), self.dir.display().to_string());
        // An init that was interrupted can be repeated.
        match (deployment.is_whole(), self.renew) {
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
        let endpoints = match Settings::read(deployment)? {
            Some(settings) => settings.site(Ports::USUAL).endpoints(),
            None => Endpoints { control, worker_ingress, node_edge, watch, web, gateway },
        };
        let domain = hosts_of(PeerRole::Control, &endpoints).pop().unwrap_or_default();
        ensure!(
            domain == self.domain,
            "the deployment in {dir} is for {domain}, and its machines would not accept a certificate for {}",
            self.domain
        );
        let own = self.own.given()?;
        for (own, (service, _)) in own.iter().zip(OWN_FILES) {
            own.iter()
                .try_for_each(|own| own.check_is_for(&hosts_of(service, &endpoints).pop().unwrap_or_default()))?;
        }
        own.iter()
            .zip(OWN_FILES)
            .try_for_each(|(own, file)| own.iter().try_for_each(|own| own.copy_to(deployment, file)))?;
        let mut hosts = if self.forget_hosts { Vec::new() } else { deployment.added_hosts(&endpoints) };
        hosts.extend_from_slice(&self.hosts);
        deployment.issue_certificates(&endpoints, &hosts)?;
        deployment.create_release_key()?;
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
        let (own, database) = (self.own.given()?, database_url(&self.database_url)?);
        let site = Site {
            host: self.domain,
            shared_port: self.shared_port,
            listen: if self.shared_port.is_some() { Ipv4Addr::LOCALHOST } else { Ipv4Addr::UNSPECIFIED }.into(),
            ports: Ports::USUAL,
            https: [0, 1].map(|index| Some(if own[index].is_some() { OWN_FILES[index].1 } else { "tls.pem" })),
        };
        deployment.create_keys()?;
        deployment.issue_certificates(&site.endpoints(), &self.hosts)?;
        for (own, file) in own.iter().zip(OWN_FILES) {
            own.iter().try_for_each(|own| own.copy_to(deployment, file))?;
        }
        deployment.write_logins(&database)?;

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
            "Wrote the deployment to {dir}. Give each service only its own folder, and keep ca.key, release.key and database-*.url from all of them.\n\
             The first owner's token is in {dir}/owner.token. Next:\n\n  {}\n",
            steps.join("\n  ")
        ))?)
    }
}
