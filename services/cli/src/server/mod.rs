//! `server`: a production Outrigger on one machine and one port.

mod agents;
mod database;
mod environment;
mod install;
mod report;
mod router;
mod settings;
mod upkeep;
mod users;

use std::{fs::File, net::TcpListener, path::Path};

use anyhow::{bail, ensure};
use clap::{Args, Subcommand};
use outrigger_agent::doctor::Finding;
use outrigger_client::Endpoints;
use outrigger_identity::{PeerRole, files};
pub use router::Route;
pub use settings::Settings;

use self::{settings::Flags, users::Users};
use crate::{
    deployment::{Deployment, OWN_FILES, PUT_IT_BACK},
    output::note,
    stack::{self, PortChoice, Stack},
};

const LOCK: &str = "server.lock";
const USER_CONFIG: &str = "# Your own settings go below this line, and override those that `outrigger server` writes.\n\
                           include = \"server.toml\"\n";

/// Runs a production server on one port: the four services and, unless given a database, a private PostgreSQL.
///
/// The first start makes the keys and the database. Flags are remembered, so later starts need only --dir. Started as a
/// newer program, it backs up, migrates and goes on.
#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
#[command(after_help = "Example:\n  sudo outrigger server --domain outrigger.example.com --acme-email ops@example.com")]
pub struct Server {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Subcommand)]
enum Action {
    Install(Box<install::Install>),
}

/// Keeps a server out of its directory.
fn lock(dir: &Path) -> anyhow::Result<File> {
    match stack::lock(dir, LOCK)? {
        Some(lock) => Ok(lock),
        None => bail!(
            "`outrigger server` is running in {} already; stop it first, or, if systemd runs it, change it with `outrigger server install`",
            dir.display()
        ),
    }
}

/// Keeps a server out of its directory during a restore. Unless `make`, it leaves one alone that no server has run in.
pub fn lock_for_restore(dir: &Path, make: bool) -> anyhow::Result<Option<File>> {
    if !make && !dir.join(LOCK).exists() {
        return Ok(None);
    }
    let lock = stack::lock(dir, LOCK)?;
    ensure!(
        lock.is_some(),
        "`outrigger server` is running in {}, so nothing was restored; stop it first, under systemd with `systemctl stop outrigger-server`",
        dir.display()
    );
    Ok(lock)
}

/// What to tell someone whose server does not answer, if `dir` is that of a server.
pub fn why_it_is_down(dir: &Path) -> Option<String> {
    let deployment = Deployment(dir.to_owned());
    let settings = Settings::read(&deployment).ok()??;
    let logs = deployment.path("logs");
    let errors = PeerRole::SERVICES.map(|service| stack::last_error(&logs.join(format!("{service}.log"))));
    let (start, output) = match settings.has_users {
        true => ("`systemctl start outrigger-server`".into(), "`journalctl -u outrigger-server` and "),
        false => (format!("`outrigger server --dir {}`", dir.display()), ""),
    };
    Some(match errors.into_iter().flatten().next() {
        Some(error) => format!("the server does not start: {error}"),
        None => format!("the server does not answer; start it with {start}, and see {output}{}", logs.display()),
    })
}

/// The same for the server that the CLI uses.
pub fn why_the_usual_is_down() -> Option<String> {
    why_it_is_down(outrigger_client::Config::find()?.parent()?)
}

/// A server is about to write every config anew, and perhaps to change who may read what.
fn check_is_ours(deployment @ Deployment(dir): &Deployment) -> anyhow::Result<()> {
    let mut entries = std::fs::read_dir(dir).into_iter().flatten().flatten();
    let is_ours = [LOCK, Settings::FILE].iter().any(|name| dir.join(name).exists());
    ensure!(
        is_ours || entries.all(|entry| entry.file_name() == "lost+found" || entry.file_name() == environment::FILE),
        "{} holds files that are not a server's, and was left as it is; give an empty --dir",
        dir.display()
    );
    // It would start on a new and empty database, under whatever name it was given.
    ensure!(
        !deployment.is_whole() || deployment.path(Settings::FILE).exists(),
        "{} is missing, though this server has run; {PUT_IT_BACK}. With no backup, remove cli.toml beside it, and give \
         every flag of the first start again",
        deployment.path(Settings::FILE).display()
    );
    Ok(())
}

/// A server whose flags have been checked, and that holds its directory and its port.
struct Claimed<'a> {
    flags: &'a Flags,
    /// Those of the last start that worked.
    before: Option<Settings>,
    settings: Settings,
    users: Users,
    stack: Stack,
    port: TcpListener,
    _lock: File,
}

impl<'a> Claimed<'a> {
    /// `with_users` gives each service a user of its own from now on.
    fn new(flags: &'a Flags, with_users: bool) -> anyhow::Result<Self> {
        if let Some(clock) = Finding::of_early_clock() {
            bail!(clock.detail);
        }
        let deployment = flags.deployment()?;
        check_is_ours(&deployment)?;
        let before = Settings::read(&deployment)?;
        let mut settings = flags.over(before.clone())?;
        settings.has_users |= with_users;
        let lock = lock(&deployment.0)?;
        let port = router::bind(settings.listen)?;
        let users = Users::new(&deployment, settings.has_users)?;
        Ok(Self {
            flags,
            before,
            settings,
            users,
            stack: Stack::new(deployment, PortChoice::FreeButProbes)?,
            port,
            _lock: lock,
        })
    }

    /// All that comes before the services start. The flags are remembered only once the database has taken them.
    async fn prepare(&self) -> anyhow::Result<()> {
        let (Self { settings, stack, .. }, deployment) = (self, &self.stack.deployment);
        deployment.create_keys()?;
        let mut remembered = settings.clone();
        remembered.program = self.prepare_database().await?;
        remembered.write(deployment)?;

        let site = settings.site(stack.ports.services);
        deployment.issue_certificates(&site.endpoints(), &[])?;
        for (own, file) in self.flags.own.given()?.iter().zip(OWN_FILES) {
            own.iter().try_for_each(|own| own.copy_to(deployment, file))?;
        }
        deployment.write_services(&site, "server.toml", |service| settings.sections_of(service))?;
        for service in PeerRole::SERVICES {
            files::read_or_create(&deployment.of(service, "config.toml"), || USER_CONFIG.into())?;
        }
        // The CLI on this machine works whether or not DNS does.
        let [control, worker_ingress, node_edge, watch] = site.ports.grpc.map(|port| format!("127.0.0.1:{port}"));
        deployment.write_cli_config(&Endpoints { control, worker_ingress, node_edge, watch, ..site.endpoints() })?;
        agents::bundle(deployment)?;
        self.users.make_folders(deployment)?;
        stack::check_listeners(deployment, &site)
    }

    async fn serve(&self) -> anyhow::Result<()> {
        let Self { settings, stack, users, .. } = self;
        self.prepare().await?;
        note("Starting the services.");
        router::start(stack, settings, &self.port, users.of("router")?.as_ref())?;
        for service in PeerRole::SERVICES {
            stack.start_service(service, users.of(service.as_str())?.as_ref())?;
        }
        stack.ready().await?;
        stack.children.keep_alive();
        install::tell_systemd_it_is_ready();
        let report = async {
            let mut report = report::Report::new(&stack.deployment, settings, stack.ports.services);
            report.first().await?;
            report.follow().await
        };
        tokio::select! {
            result = report => result,
            never = upkeep::prune(stack, settings) => match never {},
            never = upkeep::run(stack, settings, users) => match never {},
        }
    }
}

impl Server {
    /// Takes on the variables of its directory's `environment`. The process must have no other thread yet.
    pub fn with_environment(mut self) -> anyhow::Result<Self> {
        let flags = match &mut self.action {
            Some(Action::Install(install)) => &mut install.flags,
            None => &mut self.flags,
        };
        flags.load_environment()?;
        Ok(self)
    }

    pub async fn execute(self) -> anyhow::Result<()> {
        if let Some(Action::Install(install)) = self.action {
            return install.execute().await;
        }
        let server = Claimed::new(&self.flags, false)?;
        server.stack.run(server.serve()).await?;
        note(format_args!("Stopped. The data stays in {}.", server.stack.deployment.0.display()));
        Ok(())
    }
}
