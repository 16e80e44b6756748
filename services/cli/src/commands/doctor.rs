//! `doctor`.

use std::path::PathBuf;

use anyhow::{Context, bail};
use clap::Args;
use outrigger_agent::doctor::{Finding, Server, USUAL_DIR, Verdict, clock_of, examine, examine_machine};
use outrigger_client::{Client, Config, Endpoints, Reason, ServiceState};
use outrigger_db::SCHEMA_VERSION;
use outrigger_identity::{PeerRole, files};
use outrigger_model::views::Service;
use serde_json::json;

use super::migrate;
use crate::{
    Exit, Scope,
    deployment::{Deployment, Ports},
    output::{Output, listing},
    server::Settings,
};

/// Checks DNS, ports, certificates, clock, database and proxy, and says what to mend. It exits 1 if a check fails.
///
/// It checks the server that the CLI is signed in to, else the one that this machine's agent has joined. On the server
/// itself it also checks the database.
#[derive(Args)]
#[command(after_help = "Examples:\n  outrigger doctor\n  sudo outrigger doctor --dir /var/lib/outrigger")]
pub struct Doctor {
    /// The directory of a server, of a deployment or of an agent.
    #[arg(long, conflicts_with = "context")]
    dir: Option<PathBuf>,
    /// For a machine that has not joined: a file that holds a join token, which is not used up.
    #[arg(long, value_name = "FILE", conflicts_with_all = ["dir", "context"])]
    join_file: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
}

pub fn server_at(ca: String, endpoints: &Endpoints) -> Server {
    let Endpoints { control, worker_ingress, node_edge, watch, web, gateway } = endpoints.clone();
    let services = PeerRole::SERVICES.into_iter().zip([control, worker_ingress, node_edge, watch]);
    let sites = [web, gateway].into_iter().filter(|url| !url.is_empty());
    Server::new(ca, services.filter(|(_, address)| !address.is_empty()).collect(), sites.collect())
}

async fn database(deployment: &Deployment) -> Vec<Finding> {
    let failed = |error| vec![Verdict::Failed.of("database", format!("{error:#}"))];
    ask_database(deployment).await.unwrap_or_else(failed)
}

async fn ask_database(deployment: &Deployment) -> anyhow::Result<Vec<Finding>> {
    let owner = migrate::Config::load(Some(&deployment.path("migrate.toml")))?.owner()?;
    let ((version, clock), schema) = (owner.examine().await?, outrigger_db::progress(&owner).await?.schema);
    let found = format!("PostgreSQL {version} has schema {schema}");
    let database = match schema < SCHEMA_VERSION {
        true => {
            Verdict::Failed.of("database", format!("{found}; run `outrigger migrate`, or restart `outrigger server`"))
        }
        false => Verdict::Ok.of("database", found),
    };
    Ok(vec![database, Finding::of_clock("the database's", clock)])
}

async fn services(client: &Client) -> Vec<Finding> {
    let services: Vec<_> = match client.status().await {
        Ok(services) => services.into_iter().map(Service::from).collect(),
        Err(error) if error.reason() == Some(Reason::Held) => {
            return vec![Verdict::Failed.of("restore", error.to_string())];
        }
        Err(error) => {
            return vec![Verdict::Warning.of("services", format!("this token cannot ask for their state: {error}"))];
        }
    };
    if services.iter().all(|service| service.state == "stopped") {
        return vec![Verdict::Failed.of("services", "none answers; start the server, and see its logs")];
    }
    let mut findings = Vec::new();
    for Service { name, state, reason, evidence, .. } in &services {
        findings.extend(
            (*state != "ready").then(|| Verdict::Failed.of("services", format!("{name} is {state}: {reason}"))),
        );
        let troubles =
            evidence.iter().filter(|(_, it)| it.starts_with("failed: ") || it.contains("the new file is bad"));
        findings.extend(troubles.map(|(what, why)| Verdict::Failed.of("certificates", format!("{what}: {why}"))));
        findings.extend(evidence.get("restore").map(|held| Verdict::Failed.of("restore", held.clone())));
    }
    if findings.iter().all(|finding| finding.check != "services") {
        findings.insert(0, Verdict::Ok.of("services", "all four are ready"));
    }
    findings
}

async fn of_client(client: Client) -> anyhow::Result<Vec<Finding>> {
    let config = client.config();
    let deployment = Deployment(config.path.clone().unwrap_or_default().with_file_name(""));
    let settings = Settings::read(&deployment)?;
    // All else would fail because of this, and be blamed for it.
    if let Some(why) = crate::server::why_it_is_down(&deployment.0)
        && client.status().await.is_ok_and(|services| services[0].state() == ServiceState::Stopped)
    {
        let mut findings = vec![Verdict::Failed.of("services", why)];
        if settings.is_some_and(|settings| !settings.has_private_database) {
            findings.extend(database(&deployment).await);
        }
        return Ok(findings);
    }
    // A server's own CLI goes through loopback, but it is the world's way in that matters.
    let endpoints = settings.as_ref().map_or(config.endpoints.clone(), |it| it.site(Ports::USUAL).endpoints());
    let mut findings = examine(&server_at(config.ca.clone(), &endpoints)).await;
    let is_server = deployment.path("migrate.toml").exists();
    if is_server || findings.iter().all(|finding| finding.result != Verdict::Failed) {
        findings.extend(services(&client).await);
    }
    if is_server {
        findings.extend(database(&deployment).await);
    }
    if let Some(directory) = settings.and_then(|settings| settings.acme_directory()?.parse().ok()) {
        findings.extend(clock_of("the CA's", &directory).await.ok());
    }
    Ok(findings)
}

impl Doctor {
    async fn findings(&self, scope: &Scope) -> anyhow::Result<Vec<Finding>> {
        match (&self.join_file, &self.dir) {
            (Some(file), _) => Ok(examine(&Server::of_join_token(&files::read(file)?)?).await),
            (None, Some(dir)) => match examine_machine(dir).await? {
                Some(findings) => Ok(findings),
                None if dir.join("cli.toml").exists() => of_client(Client::new(Config::read(dir.join("cli.toml"))?)?).await,
                None => bail!("{} holds neither a server nor an agent that has joined", dir.display()),
            },
            (None, None) if scope.context.is_some() || Config::find().is_some() => of_client(scope.client()?).await,
            (None, None) => examine_machine(USUAL_DIR.as_ref()).await?.context(
                "there is no server or agent here to check; give --dir or --join-file, or sign in with `outrigger login`",
            ),
        }
    }

    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let findings = self.findings(scope).await?;
        let row = |finding: &Finding| [finding.check.into(), finding.result.to_string(), finding.detail.clone()];
        self.output.print(&json!({"checks": findings}), || {
            listing("checks", "CHECK RESULT DETAIL", findings.iter().map(row))
        })?;
        if findings.iter().any(|finding| finding.result == Verdict::Failed) { Err(Exit(1).into()) } else { Ok(()) }
    }
}
