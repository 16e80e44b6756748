//! The private PostgreSQL of a stack.

use std::{
    ffi::OsString,
    fs,
    os::unix::fs::{MetadataExt, lchown},
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use nix::{sys::signal::Signal, unistd::geteuid};
use outrigger_agent::users::{self, User};
use outrigger_db::{DatabaseUrl, Target};
use outrigger_identity::{authority::SERVICE_LIFETIME, files, random_hex};

use super::{
    children::Children,
    exec::{OPENED, as_user},
    until,
};
use crate::{deployment::Deployment, output::note};

pub struct Postgres<'a> {
    deployment: &'a Deployment,
    programs: PathBuf,
    dir: PathBuf,
    /// Whom root runs it as, since it refuses to run as root.
    user: Option<User>,
}

/// Debian keeps the server's programs off the `PATH`, in a directory for each version. Data can be opened only by
/// the version that made it, so that one comes first; else the newest.
fn programs(version: Option<&str>) -> Option<PathBuf> {
    let entries = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let mut debian: Vec<_> = entries
        .filter_map(|entry| Some((entry.file_name().to_str()?.parse::<u32>().ok()?, entry.path().join("bin"))))
        .collect();
    debian.sort();
    let same = version.map(|version| Path::new("/usr/lib/postgresql").join(version.trim()).join("bin"));
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut candidates =
        same.into_iter().chain(std::env::split_paths(&path)).chain(debian.into_iter().rev().map(|(_, dir)| dir));
    candidates.find(|dir| dir.join("initdb").is_file() && dir.join("postgres").is_file())
}

impl<'a> Postgres<'a> {
    pub fn find(deployment: &'a Deployment, user: Option<User>) -> anyhow::Result<Self> {
        let dir = deployment.path("postgres");
        let programs = programs(files::read(&dir.join("data/PG_VERSION")).ok().as_deref());
        let programs = programs.context("PostgreSQL's initdb was not found; install PostgreSQL 15 or later (`apt-get install postgresql`), or give --database-url")?;
        let usual = || ["postgres", "nobody"].into_iter().find_map(|name| users::find(name).ok().flatten());
        let user = user.or_else(usual).filter(|_| geteuid().is_root());
        ensure!(
            user.is_some() || !geteuid().is_root(),
            "PostgreSQL does not run as root, and there is no user postgres or nobody"
        );
        Ok(Self { deployment, programs, dir, user })
    }

    /// Gives its user all that is in `path`, which may be another's from an earlier start. A directory changes hands
    /// after what is in it, so one that is its user's already need not be read.
    fn hand_over(&self, path: &Path) -> std::io::Result<()> {
        let (Some(user), found) = (&self.user, path.symlink_metadata()?) else { return Ok(()) };
        if found.is_dir() && (found.uid() != user.uid.as_raw() || path == self.dir) {
            fs::read_dir(path)?.try_for_each(|entry| self.hand_over(&entry?.path()))?;
        }
        lchown(path, Some(user.uid.as_raw()), Some(user.gid.as_raw()))
    }

    /// Its directory, as its own processes name it.
    fn seen(&self, name: &str) -> OsString {
        if self.user.is_some() { Path::new(OPENED) } else { &self.dir }.join(name).into()
    }

    fn arguments(&self, program: &str, arguments: impl IntoIterator<Item = OsString>) -> Vec<OsString> {
        let mut all: Vec<OsString> = Vec::new();
        if self.user.is_some() {
            all.extend(["--open".into(), self.dir.clone().into()].into_iter().chain(as_user(self.user.as_ref())));
        }
        all.extend(["--".into(), self.programs.join(program).into()]);
        all.extend(arguments);
        all
    }

    /// Under another name until it is whole, so that an interrupted start leaves nothing half made.
    async fn create(&self, children: &Children) -> anyhow::Result<()> {
        note("Making a database.");
        let _ = fs::remove_dir_all(self.dir.join("new"));
        let fixed =
            ["--username=postgres", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C", "--no-instructions"]
                .map(OsString::from);
        let paths = ["--pgdata".into(), self.seen("new"), "--pwfile".into(), self.seen("password")];
        let mut initdb = tokio::process::Command::from(
            children.command("postgres", &self.arguments("initdb", fixed.into_iter().chain(paths)))?,
        );
        let status = initdb.status().await?;
        if !status.success() {
            return Err(children.failure("postgres", status));
        }
        Ok(fs::rename(self.dir.join("new"), self.dir.join("data"))?)
    }

    /// Gives a superuser's URL, once the server answers.
    pub async fn start(self, port: u16, children: &Children) -> anyhow::Result<DatabaseUrl> {
        files::create_private_dir(&self.dir)?;
        let password = files::read_or_create(&self.dir.join("password"), random_hex::<24>)?;
        // It reads its certificate only when it starts, and a server may run for years.
        let (hosts, lifetime) = (["127.0.0.1".into(), "localhost".into()], 10 * SERVICE_LIFETIME);
        let issued = self.deployment.authority()?.issue(None, &hosts, lifetime)?;
        files::write_private(&self.dir.join("tls.pem"), issued.certificate + &issued.key)?;
        self.hand_over(&self.dir).map_err(files::naming(&self.dir))?;
        if !self.dir.join("data").exists() {
            self.create(children).await?;
        }

        // After a kill, the last one may still be stopping.
        let last = files::read(&self.dir.join("data/postmaster.pid")).unwrap_or_default();
        let its_dir = Path::new("/proc").join(last.lines().next().unwrap_or("none")).join("cwd");
        let own_dir = self.dir.join("data").canonicalize()?;
        let has_ended = until(async || fs::read_link(&its_dir).map_or(true, |dir| dir != own_dir).then_some(()));
        let _ = tokio::time::timeout(super::START_TIMEOUT, has_ended).await;

        let port_setting = format!("port={port}");
        let settings = [
            &*port_setting,
            "listen_addresses=127.0.0.1",
            "unix_socket_directories=",
            "ssl=on",
            "ssl_cert_file=../tls.pem",
            "ssl_key_file=../tls.pem",
            "max_connections=200",
        ];
        let arguments = ["-D".into(), self.seen("data")]
            .into_iter()
            .chain(settings.into_iter().flat_map(|setting| ["-c".into(), setting.into()]));
        // SIGINT is its fast shutdown. SIGTERM would wait for every client.
        children.start("postgres", self.arguments("postgres", arguments), Signal::SIGINT, None)?;

        let mut url: DatabaseUrl =
            format!("postgres://postgres:{password}@127.0.0.1:{port}/postgres?sslmode=verify-full").parse()?;
        url.set("sslrootcert", self.deployment.path("ca.pem").to_string_lossy());
        let target = Target::parse(&url.expose(), None)?;
        until(async || target.connect().await.ok().map(drop)).await;
        Ok(url)
    }
}
