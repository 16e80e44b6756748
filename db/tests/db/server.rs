//! A PostgreSQL server for one test, since roles belong to a whole server.

use std::{
    os::unix::{fs::chown, process::CommandExt},
    path::PathBuf,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::{Pid, User, geteuid},
};
use outrigger_db::{Config, Db, Role, Target};
use outrigger_identity::PeerRole;
use outrigger_runtime::Lifecycle;
use tempfile::TempDir;
use tokio_postgres::Client;

pub struct Server {
    process: Child,
    dir: TempDir,
}

/// Debian keeps the server's programs off the `PATH`. PostgreSQL does not run as root.
fn program(name: &str, dir: &TempDir) -> Command {
    let debian = std::fs::read_dir("/usr/lib/postgresql")
        .into_iter()
        .flatten()
        .map(|entry| entry.unwrap().path().join("bin").join(name));
    let mut command = Command::new(debian.filter(|path| path.is_file()).max().unwrap_or(PathBuf::from(name)));
    if geteuid().is_root() {
        let user = User::from_name("nobody").unwrap().unwrap();
        chown(dir, Some(user.uid.as_raw()), None).unwrap();
        command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
    }
    command.current_dir(dir).args(["-D", "data"]).stdout(Stdio::null());
    command
}

impl Server {
    /// With the four roles, and no schema.
    pub async fn empty() -> Self {
        let dir = TempDir::with_prefix("outrigger-db-").unwrap();
        let made = program("initdb", &dir)
            .args(["--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"])
            .status();
        assert!(made.expect("PostgreSQL's initdb is installed").success());
        let settings = ["-c", "listen_addresses=", "-c", "fsync=off", "-k"];
        let process = program("postgres", &dir).args(settings).arg(dir.path()).stderr(Stdio::null()).spawn().unwrap();
        let server = Self { process, dir };
        let began = Instant::now();
        while server.target("postgres").connect().await.is_err() {
            assert!(began.elapsed() < Duration::from_secs(90), "PostgreSQL did not start");
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        outrigger_db::prepare(&server.target("postgres"), &[]).await.unwrap();
        server
    }

    pub async fn migrated() -> Self {
        let server = Self::empty().await;
        outrigger_db::migrate(&server.owner()).await.unwrap();
        server
    }

    fn url(&self, user: &str) -> String {
        format!("postgres://{user}@/postgres?host={}", self.dir.path().display())
    }

    fn target(&self, user: &str) -> Target {
        Target::parse(&self.url(user), None).unwrap()
    }

    pub fn owner(&self) -> Target {
        self.target(Role::Owner.name())
    }

    pub async fn sql(&self) -> (Client, impl Sized + use<>) {
        self.owner().connect().await.unwrap()
    }

    /// The rows of a query with one column of text.
    pub async fn texts(&self, sql: &str) -> Vec<String> {
        let (client, _connection) = self.sql().await;
        client.query(sql, &[]).await.unwrap().iter().map(|row| row.get(0)).collect()
    }

    /// A pool with control's role, and so with its grants.
    pub fn control(&self) -> Db {
        let lifecycle = Lifecycle::new(PeerRole::Control, &Default::default(), &Default::default()).unwrap();
        let config = Config { url: Some(self.url(Role::Control.name()).into()), ..Config::default() };
        Db::open(&lifecycle, Role::Control, &config).unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = kill(Pid::from_raw(self.process.id() as i32), Signal::SIGQUIT);
        let _ = self.process.wait();
    }
}
