//! A PostgreSQL as people have it: on the network, with passwords, and with an admin who is no superuser.

use std::{
    fs,
    io::Write,
    os::unix::{
        fs::{PermissionsExt, chown},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::LazyLock,
};

use nix::{
    sys::signal::Signal,
    unistd::{User, geteuid},
};
use outrigger_db::Target;
use outrigger_identity::{
    authority::{Authority, SERVICE_LIFETIME},
    files::{create_private_dir, write_private},
    random_hex,
};
use tempfile::TempDir;

use crate::{Process, own_address, signal, until};

const PORT: u16 = 15432;
const POOLER_PORT: u16 = 16432;

pub struct Postgres {
    pub address: String,
    pooler: Option<Process>,
    server: Process,
    dir: TempDir,
}

/// Neither PostgreSQL nor PgBouncer runs as root.
fn unprivileged(program: impl AsRef<Path>, dir: &Path) -> Command {
    let mut command = Command::new(program.as_ref());
    if let Some(user) = User::from_name("nobody").expect("users can be read").filter(|_| geteuid().is_root()) {
        for path in fs::read_dir(dir).expect("a directory").flatten().map(|entry| entry.path()).chain([dir.into()]) {
            chown(path, Some(user.uid.as_raw()), None).expect("root can give files away");
        }
        command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
    }
    command.current_dir(dir);
    command
}

/// In `E2E_POSTGRES_BIN`, else where Debian has its newest, else on the `PATH`.
fn program(name: &str) -> PathBuf {
    let debian = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten().map(|it| it.path().join("bin"));
    let dir = std::env::var_os("E2E_POSTGRES_BIN").map(PathBuf::from);
    dir.or(debian.filter(|dir| dir.join(name).exists()).max()).unwrap_or_default().join(name)
}

/// Puts into a stack's `postgres/` what `dev` would make there with initdb, which takes a quarter of a start's CPU.
pub(crate) fn copy_empty_cluster(into: &Path) {
    static PACKED: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let dir = TempDir::with_prefix("outrigger-postgres-").expect("a directory");
        write_private(&dir.path().join("password"), random_hex::<24>()).expect("a file");
        let flags = "-D data -U postgres --auth scram-sha-256 --pwfile password --encoding UTF8 --locale C --no-sync";
        let made = unprivileged(program("initdb"), dir.path()).args(flags.split(' ')).output().expect("initdb");
        assert!(made.status.success(), "{made:?}");
        Command::new("tar").args(["-c", "password", "data"]).current_dir(&dir).output().expect("tar").stdout
    });
    create_private_dir(into).expect("a directory");
    let mut tar = Command::new("tar");
    let mut tar = tar.args(["-x", "--no-same-owner"]).current_dir(into).stdin(Stdio::piped()).spawn().expect("tar");
    tar.stdin.take().expect("a pipe").write_all(&PACKED).expect("tar reads it all");
    assert!(tar.wait().expect("tar ends").success());
}

impl Postgres {
    /// It has a database `outrigger`, whose owner `admin` has only CREATEROLE and CREATEDB. Its certificate is for
    /// `db.example`, from the CA in `ca.pem`. `rules` go before the usual ones in `pg_hba.conf`.
    pub async fn start(rules: &str) -> Self {
        let (dir, address) = (TempDir::with_prefix("outrigger-postgres-").expect("a directory"), own_address());
        let write = |name: &str, text: String| {
            fs::write(dir.path().join(name), text).expect("a file");
            fs::set_permissions(dir.path().join(name), fs::Permissions::from_mode(0o600)).expect("its mode");
        };
        let ca = Authority::create("database").expect("a CA");
        let issued = Authority::load(&ca.certificate, &ca.key)
            .and_then(|ca| ca.issue(None, &["db.example".into()], SERVICE_LIFETIME));
        let issued = issued.expect("a certificate");
        write("tls.pem", issued.certificate + &issued.key);
        write("ca.pem", ca.certificate);
        write("ca.key", ca.key);
        write("password", "super".into());
        write("hba", format!("{rules}\nhost all all all scram-sha-256\n"));
        let flags = "-D data -U postgres --pwfile password --encoding UTF8 --locale C --no-sync";
        Process::start(unprivileged(program("initdb"), dir.path()).args(flags.split(' '))).finish().await.ok();
        let settings = format!(
            "-D data -h {address} -p {PORT} -F -N 200 --unix_socket_directories= --hba_file=hba --ssl=on \
             --ssl_cert_file=../tls.pem --ssl_key_file=../tls.pem --ssl_ca_file=../ca.pem"
        );
        let mut server =
            Process::start(unprivileged(program("postgres"), dir.path()).args(settings.split_whitespace()));
        server.printed("ready to accept connections").await;
        let postgres = Self { address, pooler: None, server, dir };
        postgres.run("CREATE ROLE admin LOGIN CREATEROLE CREATEDB PASSWORD 'admins-own'").await;
        postgres.run("CREATE DATABASE outrigger OWNER admin").await;
        postgres
    }

    pub fn path(&self, name: &str) -> String {
        self.dir.path().join(name).display().to_string()
    }

    /// The admin's, through the pooler if there is one.
    pub fn url(&self) -> String {
        let port = if self.pooler.is_some() { POOLER_PORT } else { PORT };
        format!("postgres://admin:admins-own@{}:{port}/outrigger", self.address)
    }

    /// Runs a statement as the superuser, whom Outrigger is never given.
    pub async fn run(&self, sql: &str) {
        let target = Target::parse(&format!("postgres://postgres:super@{}:{PORT}/postgres", self.address), None);
        let (client, _connection) = target.expect("a URL").connect().await.expect("a connection");
        client.batch_execute(sql).await.unwrap_or_else(|error| panic!("{sql}: {error:?}"));
    }

    /// Puts a PgBouncer with this `pool_mode` before it, in place of any other.
    pub async fn pool(&mut self, mode: &str) {
        self.pooler = None;
        let address = &self.address;
        let config = format!(
            "[databases]\n* = host={address} port={PORT}\n[pgbouncer]\nlisten_addr = {address}\nlisten_port = {POOLER_PORT}\n\
             unix_socket_dir =\nauth_type = scram-sha-256\nauth_file = users\nauth_user = postgres\npool_mode = {mode}\n"
        );
        fs::write(self.path("pgbouncer.ini"), config).expect("a file");
        fs::write(self.path("users"), "\"postgres\" \"super\"\n").expect("a file");
        self.pooler = Some(Process::start(unprivileged("pgbouncer", self.dir.path()).arg("pgbouncer.ini")));
        let address = (address.as_str(), POOLER_PORT);
        until("PgBouncer listens", async || std::net::TcpStream::connect(address).is_ok()).await;
    }

    /// The one that `E2E_DATABASE` asks each stack to use: `managed`, or `pooled` for the same behind PgBouncer.
    pub(crate) async fn asked_for() -> Option<Self> {
        let kind = std::env::var("E2E_DATABASE").ok()?;
        assert!(["managed", "pooled"].contains(&&*kind), "E2E_DATABASE is neither managed nor pooled");
        let mut postgres = Self::start("").await;
        if kind == "pooled" {
            postgres.pool("session").await;
        }
        Some(postgres)
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        // SIGTERM would wait for every client.
        signal(self.server.pid(), Signal::SIGQUIT);
    }
}
