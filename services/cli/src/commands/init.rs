//! `init`.

use std::{
    net::{IpAddr, Ipv4Addr},
    path::PathBuf,
};

use anyhow::{bail, ensure};
use clap::Args;
use outrigger_identity::{PeerRole, files, join};

use crate::{
    deployment::{Deployment, Ports, Site, database_url},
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

impl Init {
    pub fn execute(self) -> anyhow::Result<()> {
        let deployment = Deployment(self.dir);
        let dir = deployment.0.display().to_string();
        let quoted = shlex::try_quote(&dir)?;
        // It is written last, so an init that was interrupted can be repeated.
        let exists = deployment.path("cli.toml").exists();
        if self.renew {
            ensure!(exists, "there is no deployment in {dir} to renew; give its --dir");
            let known =
                outrigger_client::Config::read(deployment.path("cli.toml")).map(|config| config.endpoints.control);
            if let Ok(address) = known.as_ref().map(|address| address.rsplit_once(':').map_or("", |(host, _)| host))
                && address != self.domain
            {
                bail!(
                    "the deployment in {dir} is for {address}, and its machines would not accept a certificate for {}",
                    self.domain
                );
            }
            deployment.issue_certificates(&self.domain)?;
            if self.new_owner {
                deployment.create_owner()?;
                print(format!(
                    "A new owner's token is in {dir}/owner.token. Give control its new first-owner file, and restart it.\n"
                ))?;
            }
            return Ok(print(format!(
                "Reissued the certificates in {dir}. Unless a service reads its folder there, copy it its three .pem files.\n"
            ))?);
        }
        ensure!(
            !exists,
            "{dir} holds a deployment already; give --renew to reissue its certificates, or another --dir"
        );

        let site = Site {
            host: self.domain,
            listen: IpAddr::V4(Ipv4Addr::UNSPECIFIED),
            ports: Ports::USUAL,
            https: true,
            database: database_url(&self.database_url)?,
        };
        deployment.create_keys()?;
        deployment.issue_certificates(&site.host)?;
        deployment.write_configs(&site)?;
        let hash = join::fingerprint(&files::read(&deployment.path("ca.pem"))?)?;
        let serve: String = PeerRole::SERVICES
            .iter()
            .map(|service| format!("  outrigger serve {service} --config {quoted}/{service}/config.toml &\n"))
            .collect();
        Ok(print(format!(
            "Wrote the deployment to {dir}. Give each service only its own folder, and keep ca.key and database-*.url from all of them.\n\
             The first owner's token is in {dir}/owner.token. Next:\n\n  \
             outrigger migrate --config {quoted}/migrate.toml\n{serve}  \
             outrigger login {} --ca-sha256 {hash} < {quoted}/owner.token\n",
            site.endpoints().web
        ))?)
    }
}
