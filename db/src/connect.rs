//! Where the database is, and how far to trust the way there.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, path::PathBuf, process::Command, time::Duration};

use anyhow::{Context, anyhow, bail};
use outrigger_identity::{files, tls};
use outrigger_runtime::config::{self, File};
use rustls::RootCertStore;
use schemars::JsonSchema;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use tokio_postgres::{
    Client,
    config::{Host, SslMode},
};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::task::AbortOnDropHandle;

use crate::Result;

/// One misjudged plan makes a round take 80 ms with `jit`, not 2.
const SESSION_OPTIONS: &str = "-c search_path=outrigger -c jit=off -c idle_in_transaction_session_timeout=5min";

/// The `[database]` section.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Config {
    /// As the service's own role.
    #[schemars(with = "Option<String>")]
    pub url: Option<SecretString>,
    /// A file that holds it.
    pub url_file: Option<File>,
    /// The CAs that the server's certificate must come from. By default the URL's `sslrootcert`, else the system's.
    pub ca_file: Option<File>,
    /// The most connections.
    pub pool_size: usize,
    /// A database that takes longer to answer a trivial query counts as gone.
    pub probe_timeout: config::Duration,
    /// A call that takes longer, with its wait for a connection, is given up, and so is that connection.
    pub call_timeout: config::Duration,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            url: None,
            url_file: None,
            ca_file: None,
            pool_size: 16,
            probe_timeout: config::Duration::from_millis(1400),
            call_timeout: config::Duration::from_secs(60),
        }
    }
}

impl Config {
    /// `section` names these settings in an error.
    pub fn target(&self, section: &str) -> anyhow::Result<Target> {
        let key = format!("{section}.url");
        let url = config::secret(&key, self.url.as_ref().map(ExposeSecret::expose_secret), self.url_file.as_ref())?;
        Target::parse(&url, self.ca_file.as_ref().map(File::relative)).context(key)
    }
}

#[derive(Clone)]
pub struct Target {
    pub(crate) postgres: tokio_postgres::Config,
    pub(crate) tls: MakeRustlsConnect,
    ca_file: Option<PathBuf>,
}

impl Target {
    /// TLS is verified whenever it is used. It is used unless `sslmode=disable` says no, or the URL says nothing
    /// and the server is on this machine.
    pub fn parse(url: &str, mut ca_file: Option<PathBuf>) -> anyhow::Result<Self> {
        let (base, query) = url.split_once('?').unwrap_or((url, ""));
        let (mut mode, mut kept) = (None, Vec::new());
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            match url::form_urlencoded::parse(pair.as_bytes()).next() {
                Some((key, value)) if key == "sslmode" => mode = Some(value.into_owned()),
                Some((key, value)) if key == "sslrootcert" => {
                    ca_file = ca_file.or((value != "system").then(|| PathBuf::from(&*value)))
                }
                _ => kept.push(pair),
            }
        }
        let url = if kept.is_empty() { base.to_owned() } else { format!("{base}?{}", kept.join("&")) };
        let mut postgres: tokio_postgres::Config = url
            .parse()
            .map_err(|error| anyhow!("it is not a PostgreSQL URL: {}", outrigger_dial::root_cause(&error)))?;

        let is_local = |host: &Host| match host {
            Host::Tcp(host) => outrigger_dial::is_loopback(host),
            Host::Unix(_) => true,
        };
        let secure = match mode.as_deref() {
            Some("disable") => false,
            Some("require" | "verify-ca" | "verify-full") => true,
            None | Some("prefer" | "allow") => ca_file.is_some() || !postgres.get_hosts().iter().all(is_local),
            Some(other) => bail!("sslmode={other} is not disable, require or verify-full"),
        };
        let client = match &ca_file {
            Some(file) => tls::web_client_under(&files::read(file)?)?,
            None if secure => tls::web_client(tls::system_roots())?,
            None => tls::web_client(RootCertStore::empty().into())?,
        };

        let options = format!("{} {SESSION_OPTIONS}", postgres.get_options().unwrap_or_default());
        postgres
            .ssl_mode(if secure { SslMode::Require } else { SslMode::Disable })
            .options(options.trim())
            .application_name("outrigger")
            .connect_timeout(Duration::from_secs(5))
            .keepalives_idle(Duration::from_secs(30))
            .tcp_user_timeout(Duration::from_secs(30));
        Ok(Self { postgres, tls: MakeRustlsConnect::new(client), ca_file })
    }

    /// Has one of PostgreSQL's own programs connect as we would. Its command line gets no password.
    pub fn point(&self, command: &mut Command) {
        let Self { postgres, ca_file, .. } = self;
        let hosts = postgres.get_hosts().iter().map(|host| match host {
            Host::Tcp(name) => name.clone(),
            Host::Unix(dir) => dir.display().to_string(),
        });
        let ports = postgres.get_ports().iter().map(u16::to_string);
        for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"PG")) {
            command.env_remove(name);
        }
        let (user, password) = self.login();
        command.env("PGHOST", hosts.collect::<Vec<_>>().join(",")).env("PGPORT", ports.collect::<Vec<_>>().join(","));
        command
            .env("PGUSER", user)
            .env("PGDATABASE", postgres.get_dbname().unwrap_or(user))
            .env("PGCONNECT_TIMEOUT", "10");
        command.envs(password.map(|password| ("PGPASSWORD", OsStr::from_bytes(password))));
        if postgres.get_ssl_mode() == SslMode::Disable {
            command.env("PGSSLMODE", "disable");
        } else {
            let roots = ca_file.clone().or_else(|| openssl_probe::probe().cert_file);
            command.env("PGSSLMODE", "verify-full").envs(roots.map(|file| ("PGSSLROOTCERT", file)));
        }
    }

    /// The user and the password of the URL.
    pub(crate) fn login(&self) -> (&str, Option<&[u8]>) {
        (self.postgres.get_user().unwrap_or_default(), self.postgres.get_password())
    }

    /// A connection outside any pool, which lasts as long as the handle.
    pub async fn connect(&self) -> Result<(Client, AbortOnDropHandle<()>)> {
        let (client, connection) = self.postgres.connect(self.tls.clone()).await?;
        Ok((client, AbortOnDropHandle::new(tokio::spawn(async move { _ = connection.await }))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_local_server_or_a_plain_no_goes_without_tls() {
        for (url, expected) in [
            ("postgres://u@db.example.com/d", SslMode::Require),
            ("postgres://u@db.example.com/d?sslmode=prefer", SslMode::Require),
            ("postgres://u@db.example.com/d?sslmode=disable&connect_timeout=3", SslMode::Disable),
            ("postgres://u@127.0.0.1/d", SslMode::Disable),
            ("postgres://u@/d?host=/run/postgresql", SslMode::Disable),
            ("postgresql://u@localhost/d?sslmode=verify-full", SslMode::Require),
        ] {
            assert_eq!(Target::parse(url, None).unwrap().postgres.get_ssl_mode(), expected, "{url}");
        }
    }

    #[test]
    fn a_bad_url_is_not_quoted() {
        let error = Target::parse("postgres://u:hunter2@h:port/d", None).err().unwrap();
        assert!(!format!("{error:#}").contains("hunter2"));
    }
}
