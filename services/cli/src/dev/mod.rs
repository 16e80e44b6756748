//! `dev`: a whole Outrigger on this machine, as separate processes.

mod demo;

use std::{ffi::OsString, fs, net::Ipv4Addr, path::PathBuf, time::Duration};

use anyhow::{Context, anyhow, bail};
use clap::Args;
use outrigger_client::{
    Client, Config, Kind, NewJoinToken, NewToken, Reason, Reference, Role, ServiceState,
    kinds::{MachineStatus, SideState},
};
use outrigger_identity::{
    PeerRole,
    files::{self, write_private},
};
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    commands::migrate::migrate,
    deployment::{self, Deployment, Site},
    output::{note, own_command, print, quoted_path},
    stack::{self, PortChoice, START_TIMEOUT, Stack, until},
};

const AGENT: &str = "local";

/// Starts a private PostgreSQL, the four services and one agent, on loopback. The data is kept across restarts.
#[derive(Args)]
#[command(after_help = "Examples:\n  outrigger dev --demo\n  outrigger dev --dir /tmp/second --free-ports")]
pub struct Dev {
    /// Where it keeps its data, keys and logs [default: ~/.local/share/outrigger/dev]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Uses ports that are free, rather than 7400 and up.
    #[arg(long)]
    free_ports: bool,
    /// Starts no agent.
    #[arg(long)]
    no_agent: bool,
    /// Uses this database, as its admin, rather than a private PostgreSQL. It makes four roles there.
    #[arg(long, value_name = "URL", env = "OUTRIGGER_DATABASE_URL", hide_env_values = true)]
    database_url: Option<String>,
    /// Also shows a run, a tunnelled request and their events.
    #[arg(long, conflicts_with = "no_agent")]
    demo: bool,
}

/// `dev.json`, which is there only while all is running.
struct StateFile(PathBuf);

impl Drop for StateFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

impl Dev {
    pub async fn execute(self) -> anyhow::Result<()> {
        let mut hangup = signal(SignalKind::hangup())?;
        let dir = std::path::absolute(self.dir.clone().unwrap_or_else(Config::dev_dir))?;
        let Some(_lock) = stack::lock(&dir, "dev.lock")? else {
            bail!(
                "`outrigger dev` is running in {} already; use that one, or start a second with --dir DIR --free-ports",
                dir.display()
            );
        };
        let deployment = Deployment(dir);
        // Its configs are about to be written anew, for loopback.
        if let Ok(config) = Config::read(deployment.path("cli.toml"))
            && !config.endpoints.web.starts_with("http://")
        {
            bail!(
                "{} holds a deployment that `init` or `server` wrote, and was left as it is; give another --dir",
                deployment.0.display()
            );
        }
        drop(StateFile(deployment.path("dev.json")));
        let stack = Stack::new(deployment, if self.free_ports { PortChoice::Free } else { PortChoice::Usual })?;
        let work = async {
            tokio::select! {
                result = self.run(&stack) => result,
                _ = hangup.recv() => Ok(()),
            }
        };
        stack.run(work).await?;
        note(format_args!("Stopped. The data stays in {}.", stack.deployment.0.display()));
        Ok(())
    }

    async fn run(&self, stack: &Stack) -> anyhow::Result<()> {
        let Stack { deployment, children, .. } = stack;
        let file = StateFile(deployment.path("dev.json"));
        let started = tokio::time::timeout(START_TIMEOUT, self.start(stack)).await;
        let (client, mut state) = started.map_err(|_| {
            anyhow!("it was not ready within {START_TIMEOUT:?}; see the logs in {}", deployment.path("logs").display())
        })??;
        let _origin = if self.demo { Some(demo::show(&client, deployment).await.context("the demo")?) } else { None };
        let mut pids = children.keep_alive();
        let mut first = true;
        loop {
            for (name, pid) in pids.borrow_and_update().iter() {
                state["processes"][name]["pid"] = json!(pid);
            }
            write_private(&file.0, serde_json::to_string_pretty(&state)? + "\n")?;
            if std::mem::take(&mut first) {
                // The stack goes on whether or not anyone reads this.
                let _ = print(self.next_steps(deployment, &client, state["console"].as_str().unwrap_or_default())?);
            }
            pids.changed().await?;
        }
    }

    /// Gives an owner's client, and `dev.json` but for its pids.
    async fn start(&self, stack: &Stack) -> anyhow::Result<(Client, Value)> {
        let (Stack { deployment, ports, .. }, host) = (stack, Ipv4Addr::LOCALHOST);
        deployment.create_keys()?;

        let database = match &self.database_url {
            Some(url) => deployment::database_url(url)?,
            None => stack.start_postgres(None).await?,
        };
        let site = Site {
            host: host.to_string(),
            shared_port: None,
            listen: host.into(),
            ports: ports.services,
            https: [None; 2],
        };
        deployment.write_logins(&database)?;
        deployment.issue_certificates(&site.endpoints(), &[])?;
        deployment.write_services(&site, "config.toml", |service| match service {
            PeerRole::NodeEdge => deployment::provider_ports("1024-65535", site.listen),
            _ => String::new(),
        })?;
        deployment.write_cli_config(&site.endpoints())?;
        stack::check_listeners(deployment, &site)?;
        migrate(Some(&deployment.path("migrate.toml"))).await.context("cannot migrate the database")?;

        note("Starting the services.");
        let (mut processes, probes) = (json!({}), stack::probe_addresses(deployment, site.ports));
        for (index, service) in PeerRole::SERVICES.into_iter().enumerate() {
            stack.start_service(service, None)?;
            let mut process = json!({"pid": 0, "grpc": format!("{host}:{}", site.ports.grpc[index]), "admin": format!("http://{}", probes[index])});
            if let Ok(url) = files::read(&deployment.of(service, "database.url")) {
                process["database"] = json!(url.trim());
            }
            processes[service.as_str()] = process;
        }
        let client = Client::new(Config::read(deployment.path("cli.toml"))?)?;
        let ready = until(async || match client.status().await {
            Ok(services) => services
                .iter()
                .all(|service| service.state() == ServiceState::Ready && !service.evidence.is_empty())
                .then_some(Ok(())),
            Err(error) => Some(Err(error)),
        });
        ready.await.with_context(|| {
            format!(
                "the token in {} does not work; put an owner's token there",
                deployment.path("owner.token").display()
            )
        })?;
        if !self.no_agent {
            start_agent(stack, &client).await?;
        }

        let endpoints = site.endpoints();
        // The link is printed, and may stay in a browser's history.
        let mut for_a_browser = NewToken::new(Role::Owner);
        for_a_browser.ttl = Some(Duration::from_secs(7 * 86_400));
        let state = json!({
            "config": deployment.path("cli.toml"),
            "token": files::read(&deployment.path("owner.token"))?.trim(),
            "gatewayToken": gateway_token(deployment, &client).await?,
            "console": format!("{}/#token={}", endpoints.web, kept_token(deployment, &client, "console", for_a_browser).await?),
            "ca": deployment.path("ca.pem"),
            "web": endpoints.web,
            "gateway": endpoints.gateway,
            "processes": processes,
        });
        Ok((client, state))
    }

    /// Commands that work when they are pasted into another terminal.
    fn next_steps(&self, deployment: &Deployment, client: &Client, console: &str) -> anyhow::Result<String> {
        let (outrigger, mut steps) = (own_command()?, Vec::from_iter(deployment.export_step()?));
        let commands: &[_] = if self.no_agent {
            &["status", "join-token create --cluster local"]
        } else {
            &["run -- uname -a", "get machines", "get runs"]
        };
        steps.extend(commands.iter().map(|command| format!("{outrigger} {command}")));
        if self.demo {
            steps.push(format!(
                "curl -H @{} {}/p/demo/",
                quoted_path(&deployment.path("gateway.header"))?,
                client.config().endpoints.gateway
            ));
        }
        Ok(format!(
            "\nOutrigger is ready. This link signs in to its console:\n\n  {console}\n\nIn another terminal, try:\n\n  {}\n\nLogs are in {}. Ctrl-C stops it all.\n",
            steps.join("\n  "),
            deployment.path("logs").display()
        ))
    }
}

async fn start_agent(Stack { deployment, children, .. }: &Stack, client: &Client) -> anyhow::Result<()> {
    let (dir, token_file, machine) =
        (deployment.path("agent"), deployment.path("agent.join"), Reference::new(Kind::Machine, AGENT));
    let known = match client.get(&machine).await {
        Err(error) if error.reason() == Some(Reason::NotFound) => None,
        found => Some(found?),
    };
    let mut arguments: Vec<OsString> = vec![
        "agent".into(),
        "--dir".into(),
        dir.clone().into(),
        "--control".into(),
        client.config().endpoints.control.clone().into(),
        format!("--jobs-end-with={}", std::process::id()).into(),
    ];
    if nix::unistd::geteuid().is_root() {
        arguments.extend(["--run-as".into(), "root".into()]);
    }
    // If the machine was revoked or deleted, or its directory was, it joins anew.
    if !dir.join("machine.json").exists() || known.as_ref().is_none_or(|known| known.phase() == "Revoked") {
        if known.is_some() {
            client.delete(&machine).await?;
        }
        let _ = fs::remove_dir_all(&dir);
        // It is to get what was placed on the earlier machine, if there was one.
        let plain = || NewJoinToken::new(outrigger_model::DEFAULT_CLUSTER);
        let mut replacing = plain();
        replacing.replaces = Some(AGENT.into());
        let (_, token) = match client.create_join_token(replacing).await {
            Err(error) if error.reason() == Some(Reason::NotFound) => client.create_join_token(plain()).await?,
            made => made?,
        };
        write_private(&token_file, token)?;
        arguments.extend(["--name".into(), AGENT.into(), "--join-file".into(), token_file.clone().into()]);
    }

    // SIGTERM would leave its jobs running for the next agent.
    let command = ["--".into(), stack::OWN_PROGRAM.into()].into_iter().chain(arguments).collect();
    children.start("agent", command, nix::sys::signal::Signal::SIGINT, None)?;
    let is_online = |status: MachineStatus| {
        if status.held {
            note(format_args!("Machine {AGENT} is held since a restore, until you run `outrigger restore confirm`."));
            return true;
        }
        // After a crash the database still shows the sessions of before.
        let changed = known
            .as_ref()
            .and_then(|known| known.status_as::<MachineStatus>().ok())
            .is_none_or(|before| before.worker.since != status.worker.since && before.node.since != status.node.since);
        changed && status.worker.state == SideState::Online && status.node.state == SideState::Online
    };

    client.wait(&machine, |found| found.and_then(|found| found.status_as().ok()).is_some_and(is_online)).await?;
    let _ = fs::remove_file(token_file);
    Ok(())
}

async fn gateway_token(deployment: &Deployment, client: &Client) -> anyhow::Result<String> {
    kept_token(deployment, client, "gateway", NewToken::new(Role::Caller)).await
}

/// A token that is kept in `NAME.header` for as long as it works.
async fn kept_token(deployment: &Deployment, client: &Client, name: &str, mut new: NewToken) -> anyhow::Result<String> {
    const PREFIX: &str = "Authorization: Bearer ";
    let file = deployment.path(&format!("{name}.header"));
    if let Some(token) = files::read(&file).unwrap_or_default().trim().strip_prefix(PREFIX)
        && Client::new(client.config().clone().with_token(token))?.who_am_i().await.is_ok()
    {
        return Ok(token.to_owned());
    }
    new.name = format!("dev {name}");
    let (_, token) = client.create_token(new).await?;
    write_private(&file, format!("{PREFIX}{token}\n"))?;
    Ok(token)
}
