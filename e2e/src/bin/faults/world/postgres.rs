//! A primary and its synchronous standby, behind one address.

use std::{
    cell::{Cell, RefCell},
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::Context;
use nix::sys::signal::Signal;
use outrigger_db::Target;
use outrigger_e2e::{is_alive, until};
use outrigger_identity::{authority::Authority, files};
use tokio_postgres::Row;

use super::{
    FRONT, Relay,
    daemon::{Daemon, finish, signal_all},
};

const PORTS: [u16; 2] = [5433, 5434];
const SETTINGS: &str = "
listen_addresses = '127.0.0.1'
unix_socket_directories = ''
ssl = on
ssl_cert_file = '../postgres.pem'
ssl_key_file = '../postgres.pem'
max_connections = 600
autovacuum_naptime = 10s
synchronous_standby_names = '*'
wal_keep_size = 512MB
wal_retrieve_retry_interval = 200ms
recovery_init_sync_method = syncfs
";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Server {
    Primary,
    Standby,
}

pub struct Postgres {
    dir: PathBuf,
    servers: RefCell<Vec<Daemon>>,
    primary: Cell<usize>,
    pub relay: Relay,
}

/// One of PostgreSQL's programs, which refuse to run as root.
fn program(name: &str) -> Command {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let debian = versions.map(|version| version.path().join("bin").join(name)).filter(|path| path.is_file()).max();
    let mut command = Command::new("unshare");
    command.args(["--user", "--map-user=nobody"]).arg(debian.unwrap_or_else(|| name.into()));
    command
}

impl Postgres {
    /// A superuser's.
    pub fn url(deployment: &Path) -> String {
        format!(
            "postgres://postgres@{FRONT}:5432/postgres?sslmode=verify-full&sslrootcert={}/ca.pem",
            deployment.display()
        )
    }

    pub async fn start(dir: &Path, authority: &Authority) -> anyhow::Result<Self> {
        let issued = authority.issue(None, &[FRONT.into()], Duration::from_secs(86_400))?;
        files::write_private(&dir.join("postgres.pem"), issued.certificate + &issued.key)?;
        let relay = Relay::start(&format!("{FRONT}:5432")).await?;
        let postgres = Self { dir: dir.to_owned(), servers: RefCell::default(), primary: Cell::new(0), relay };
        let mut initdb = program("initdb");
        initdb
            .args(["--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"])
            .arg(postgres.data(0));
        finish(initdb).await?;
        fs::write(postgres.data(0).join("postgresql.auto.conf"), SETTINGS)?;
        for (index, port) in PORTS.into_iter().enumerate() {
            if index == 1 {
                postgres.copy_primary().await?;
            }
            let mut server = program("postgres");
            server.arg("-D").arg(postgres.data(index)).arg(format!("-p{port}"));
            postgres.servers.borrow_mut().push(Daemon::start(format!("postgres-{index}"), server, &dir.join("logs"))?);
        }
        postgres.relay.point_at(vec![format!("127.0.0.1:{}", PORTS[0])]);
        postgres.settled().await;
        Ok(postgres)
    }

    fn data(&self, index: usize) -> PathBuf {
        self.dir.join(format!("postgres-{index}"))
    }

    fn index(&self, server: Server) -> usize {
        self.primary.get() ^ usize::from(server == Server::Standby)
    }

    pub async fn query(&self, server: Server, sql: &str) -> anyhow::Result<Vec<Row>> {
        let url = format!("postgres://postgres@127.0.0.1:{}/postgres", PORTS[self.index(server)]);
        let (client, _connection) = Target::parse(&url, None)?.connect().await?;
        Ok(client.query(sql, &[]).await?)
    }

    /// Waits until it can commit, which takes both servers.
    pub async fn settled(&self) {
        let sql = "SELECT FROM pg_stat_replication WHERE (state, sync_state) = ('streaming', 'sync')";
        let follows = async || self.query(Server::Primary, sql).await.is_ok_and(|rows| !rows.is_empty());
        until("the standby follows the primary", follows).await;
    }

    async fn copy_primary(&self) -> anyhow::Result<()> {
        until("the primary answers", async || self.query(Server::Primary, "SELECT").await.is_ok()).await;
        let mut copy = program("pg_basebackup");
        copy.args([
            "--host=127.0.0.1",
            "--username=postgres",
            "--checkpoint=fast",
            "--write-recovery-conf",
            "--no-sync",
        ]);
        copy.arg(format!("--port={}", PORTS[self.primary.get()]))
            .arg("--pgdata")
            .arg(self.data(self.index(Server::Standby)));
        finish(copy).await.map(drop)
    }

    /// Signals all of a server's processes.
    pub fn signal(&self, server: Server, signal: Signal) {
        let daemon = &self.servers.borrow()[self.index(server)];
        daemon.signal(signal);
        signal_all(&daemon.children(), signal);
    }

    pub async fn kill(&self, server: Server) -> anyhow::Result<()> {
        self.signal(server, Signal::SIGSTOP);
        let children = self.servers.borrow()[self.index(server)].children();
        signal_all(&children, Signal::SIGKILL);
        self.servers.borrow_mut()[self.index(server)].kill()?;
        until("a server's processes have gone", async || !children.iter().copied().any(is_alive)).await;
        Ok(())
    }

    pub fn start_again(&self, server: Server) -> anyhow::Result<()> {
        self.servers.borrow_mut()[self.index(server)].start_again()
    }

    /// The server then ends all the others, and recovers by itself.
    pub async fn kill_a_backend(&self) -> anyhow::Result<()> {
        let sql = "SELECT pid FROM pg_stat_activity WHERE usename LIKE 'outrigger%' ORDER BY state_change DESC LIMIT 1";
        let pid: i32 = self.query(Server::Primary, sql).await?.first().context("no service is connected")?.get(0);
        signal_all(&[pid as u32], Signal::SIGKILL);
        until("the backend has gone", async || !Path::new(&format!("/proc/{pid}")).exists()).await;
        Ok(())
    }

    /// Loses the primary with its disk. The standby takes its place, and gets a standby of its own.
    pub async fn fail_over(&self) -> anyhow::Result<()> {
        self.kill(Server::Primary).await?;
        fs::remove_dir_all(self.data(self.primary.get()))?;
        self.primary.set(self.index(Server::Standby));
        // Callers meet it while it is still read only.
        self.relay.point_at(vec![format!("127.0.0.1:{}", PORTS[self.primary.get()])]);
        self.query(Server::Primary, "SELECT pg_promote()").await?;
        self.copy_primary().await?;
        self.start_again(Server::Standby)
    }

    pub fn check(&self) -> anyhow::Result<()> {
        self.servers.borrow_mut().iter_mut().try_for_each(Daemon::check)
    }
}
