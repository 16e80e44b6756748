//! A whole Outrigger, started with one call.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use nix::sys::signal::Signal;
use outrigger_client::{Client, Config, Filter, Kind, NewJoinToken, Reference, Resource, kinds::RunStatus};
use outrigger_db::Target;
use serde_json::Value;
use tempfile::TempDir;

use crate::{Finished, Postgres, Process, eventually, in_time, outrigger, run_as_itself, send, signal, until};

pub const SERVICES: [&str; 4] = ["control", "worker-ingress", "node-edge", "watch"];

/// `outrigger dev`, in a directory of its own. That is kept if the test fails.
pub struct Stack {
    pub dev: Process,
    pub client: Client,
    /// Those of `dev`.
    pub flags: Vec<String>,
    home: TempDir,
    pub(crate) settings: Vec<(String, String)>,
    _database: Option<Postgres>,
}

async fn launch(home: &Path, flags: &[String], settings: &[(String, String)]) -> (Process, Client) {
    let dir = home.join("stack");
    let mut dev = Process::start(
        outrigger().args(["dev", "--free-ports", "--dir"]).arg(&dir).args(flags).envs(settings.iter().cloned()),
    );
    dev.printed("Outrigger is ready").await;
    (dev, Client::new(Config::read(dir.join("cli.toml")).expect("dev's config")).expect("a client"))
}

/// One with no labels, from the admin listener at this URL.
pub async fn metric(admin: &str, name: &str) -> f64 {
    let metrics = send(http::Request::get(format!("{admin}/metrics")), "").await.expect("metrics").text();
    let value = |line: &str| line.strip_prefix("outrigger_")?.strip_prefix(name)?.strip_prefix(' ')?.parse().ok();
    metrics.lines().find_map(value).unwrap_or_else(|| panic!("{admin} has no metric {name}"))
}

impl Stack {
    pub async fn start() -> Self {
        Self::start_with(&[], &[]).await
    }

    /// `settings` are variables without their `OUTRIGGER_`, such as `CONTROL__RECOVERY__GRACE`, or `OTEL_*` and `MIMALLOC_*` ones.
    pub async fn start_with(flags: &[&str], settings: &[(&str, &str)]) -> Self {
        let home = Self::new_home();
        if !flags.iter().any(|flag| flag.starts_with("--database-url")) {
            crate::postgres::copy_empty_cluster(&home.path().join("stack/postgres"));
        }
        Self::start_in(home, flags, settings).await
    }

    pub fn new_home() -> TempDir {
        TempDir::with_prefix("outrigger-e2e-").expect("a temporary directory")
    }

    /// With what the test has put in `stack/` there.
    pub async fn start_in(home: TempDir, flags: &[&str], settings: &[(&str, &str)]) -> Self {
        let flags: Vec<_> = flags.iter().map(|flag| (*flag).to_owned()).collect();
        let is_foreign = |name: &str| ["OTEL_", "MIMALLOC_", "TOKIO_"].iter().any(|prefix| name.starts_with(prefix));
        let variable = |name: &str| if is_foreign(name) { name.into() } else { format!("OUTRIGGER_{name}") };
        let mut settings: Vec<_> = settings.iter().map(|(name, value)| (variable(name), (*value).to_owned())).collect();
        let database = Postgres::asked_for().await;
        settings.extend(database.as_ref().map(|database| (variable("DATABASE_URL"), database.url())));
        let (dev, client) = launch(home.path(), &flags, &settings).await;
        Self { dev, client, home, flags, settings, _database: database }
    }

    /// After `dev` has ended.
    pub async fn start_again(&mut self) {
        (self.dev, self.client) = launch(self.home.path(), &self.flags, &self.settings).await;
    }

    /// A path in the stack's directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join("stack").join(name)
    }

    /// A path beside it, for the test's own files.
    pub fn scratch(&self, name: &str) -> String {
        self.home.path().join(name).display().to_string()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        let path = self.scratch(name);
        fs::write(&path, contents).expect("a scratch file");
        path
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    /// `dev.json`, as it is now.
    pub fn state(&self) -> Value {
        serde_json::from_str(&self.read("dev.json")).expect("dev.json is JSON")
    }

    /// A string of `dev.json`, by its JSON pointer.
    pub fn fact(&self, pointer: &str) -> String {
        self.state()
            .pointer(pointer)
            .and_then(Value::as_str)
            .unwrap_or_else(|| panic!("dev.json has no {pointer}"))
            .to_owned()
    }

    pub fn pid(&self, process: &str) -> u32 {
        self.state()["processes"][process]["pid"].as_u64().expect("a pid") as u32
    }

    /// Signals one of `dev`'s children, and waits until it has been replaced and all is ready again.
    pub async fn restart(&self, process: &str, with: Signal) {
        let old = self.pid(process);
        signal(old, with);
        until("dev starts it again", async || self.pid(process) != old).await;
        self.ready().await;
    }

    /// A service's `/readyz`, if it answers.
    pub async fn readyz(&self, service: &str) -> Option<Value> {
        let request = http::Request::get(self.fact(&format!("/processes/{service}/admin")) + "/readyz");
        serde_json::from_slice(&send(request, "").await.ok()?.body).ok()
    }

    /// The value of one of a service's metrics that has no labels.
    pub async fn metric(&self, service: &str, name: &str) -> f64 {
        metric(&self.fact(&format!("/processes/{service}/admin")), name).await
    }

    pub async fn ready(&self) {
        for service in SERVICES {
            until("a service is ready", async || {
                self.readyz(service).await.is_some_and(|answer| answer["ready"] == true)
            })
            .await;
        }
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = outrigger();
        command.env("OUTRIGGER_CONFIG", self.path("cli.toml")).args(arguments);
        if arguments.first() == Some(&"agent") && !arguments.contains(&"--run-as") {
            command.arg(run_as_itself());
        }
        command
    }

    pub fn spawn(&self, arguments: &[&str]) -> Process {
        Process::start(&mut self.command(arguments))
    }

    pub async fn cli(&self, arguments: &[&str]) -> Finished {
        self.spawn(arguments).finish().await
    }

    pub async fn apply(&self, manifest: &str) -> Finished {
        self.cli(&["apply", "-f", &self.write("manifest.yaml", manifest)]).await
    }

    /// Starts a shell script as a run, and gives its name.
    pub async fn detach(&self, flags: &[&str], script: &str) -> String {
        self.cli(&[&["run", "--detach"], flags, &["--", "sh", "-c", script]].concat()).await.ok().trim().to_owned()
    }

    pub async fn get(&self, kind: Kind, name: &str) -> Resource {
        self.client.get(&Reference::new(kind, name)).await.unwrap_or_else(|error| panic!("{kind} {name}: {error}"))
    }

    /// The runs that a selector matches, oldest first.
    pub async fn runs(&self, selector: &str) -> Vec<(Resource, RunStatus)> {
        let runs = self.client.list(&Filter::new(Kind::Run).selector(selector)).await.expect("a list").items;
        runs.into_iter().rev().map(|run| (run.clone(), run.status_as().expect("a status"))).collect()
    }

    /// For one more replica of control, which only does its background work.
    pub fn second_control_command(&self) -> Command {
        let mut command = self.command(&["serve", "control", "--config"]);
        command.arg(self.path("control/config.toml")).envs(self.settings.iter().cloned());
        command
            .envs(["GRPC", "ADMIN", "WEB"].map(|name| (format!("OUTRIGGER_CONTROL__{name}__LISTEN"), "127.0.0.1:0")));
        command
    }

    pub async fn second_control(&self) -> Process {
        let mut control = Process::start(&mut self.second_control_command());
        control.printed("admitting requests").await;
        control
    }

    pub async fn set_secret(&self, name: &str, value: &str) {
        let value = fs::File::open(self.write("secret", value)).expect("a file");
        Process::start(self.command(&["secret", "set", name]).stdin(value)).finish().await.ok();
    }

    /// Waits until a resource is in a phase.
    pub async fn reaches(&self, kind: Kind, name: &str, phase: &str) -> Resource {
        let found =
            async || self.client.get(&Reference::new(kind, name)).await.ok().filter(|found| found.phase() == phase);
        eventually(&format!("{kind} {name} is {phase}"), found).await
    }

    pub async fn join_token(&self, cluster: &str) -> String {
        self.client.create_join_token(NewJoinToken::new(cluster)).await.expect("a join token").1
    }

    /// Starts another agent, in cluster berlin, and waits until both its sides are online. Its join token allows its labels.
    pub async fn agent(&self, name: &str, flags: &[&str]) -> Process {
        let labels = flags.windows(2).filter(|pair| pair[0] == "--label").filter_map(|pair| pair[1].split('=').next());
        let mut new = NewJoinToken::new("berlin");
        new.allowed_labels = labels.map(str::to_owned).collect();
        let token =
            self.write(&format!("{name}.token"), self.client.create_join_token(new).await.expect("a join token").1);
        let mut agent = self
            .spawn(&[&["agent", "--dir", &self.scratch(name), "--name", name, "--join-file", &token], flags].concat());
        agent.printed("the worker is connected").await;
        agent.printed("the node is connected").await;
        let online = |found: Option<&Resource>| {
            found.is_some_and(|found| ["worker", "node"].iter().all(|side| found.status[side]["state"] == "Online"))
        };
        in_time("the agent to be online", self.client.wait(&Reference::new(Kind::Machine, name), online))
            .await
            .expect("a machine");
        agent
    }

    /// A request to the gateway, with a caller's token.
    pub fn request(&self, method: &str, path: &str) -> http::request::Builder {
        http::Request::builder()
            .method(method)
            .uri(self.fact("/gateway") + path)
            .header("authorization", format!("Bearer {}", self.fact("/gatewayToken")))
    }

    /// Gives up its PostgreSQL server to another Outrigger, and gives a superuser's URL for an empty database there.
    pub async fn lend_postgres(&self) -> String {
        let (sql, _connection) = self.sql("database-superuser.url").await;
        for statement in ["CREATE DATABASE second", "ALTER DATABASE postgres OWNER TO postgres"] {
            sql.batch_execute(statement).await.expect("a superuser");
        }
        self.read("database-superuser.url").trim().replace("/postgres?", "/second?")
    }

    /// A connection with the URL in a file of the stack, such as `control/database.url`.
    pub async fn sql(&self, url_file: &str) -> (tokio_postgres::Client, impl Sized + use<>) {
        Target::parse(self.read(url_file).trim(), None).expect("a URL").connect().await.expect("a connection")
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.home.disable_cleanup(true);
            eprintln!("The stack's files are kept in {}. dev said:\n{}", self.home.path().display(), self.dev.stderr());
        }
        self.dev.terminate();
    }
}
