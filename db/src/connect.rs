//! Where the database is, and how far to trust the way there.

use std::{path::PathBuf, process::Command, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use outrigger_identity::{
    authority::KeyedCertificate,
    files,
    tls::{self, Trust},
};
use outrigger_runtime::config::{self, File};
use rand::seq::SliceRandom;
use schemars::JsonSchema;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use tokio_postgres::{AsyncMessage, Client, Notification, SimpleQueryMessage, config::SslMode, error::SqlState};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    DatabaseUrl, Error, Result,
    url::{PASSED_ON, Server},
};

/// These are statements, since PgBouncer drops the options of a startup packet. One misjudged plan makes a round take
/// 80 ms with `jit`, not 2. The functions lock what they read, and count on seeing what committed while they waited.
const SET_UP: &str = "SET search_path = outrigger; SET jit = off; SET idle_in_transaction_session_timeout = '5min';
    SET default_transaction_isolation = 'read committed'; SET standard_conforming_strings = on;
    SELECT pg_is_in_recovery(), current_setting('transaction_read_only')::boolean";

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

/// libpq's `sslmode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::EnumString, strum::Display)]
#[strum(serialize_all = "kebab-case")]
enum Security {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

/// libpq's `target_session_attrs`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::Display)]
#[strum(serialize_all = "kebab-case")]
enum Wanted {
    Any,
    ReadWrite,
    ReadOnly,
    Primary,
    Standby,
    PreferStandby,
}

impl Wanted {
    fn takes(self, is_standby: bool, is_read_only: bool) -> bool {
        match self {
            Self::Any => true,
            Self::ReadWrite => !is_read_only,
            Self::ReadOnly => is_read_only,
            Self::Primary => !is_standby,
            Self::Standby | Self::PreferStandby => is_standby,
        }
    }
}

#[derive(Clone)]
pub struct Target {
    url: DatabaseUrl,
    /// All but the server and its TLS.
    common: tokio_postgres::Config,
    servers: Vec<Server>,
    security: Security,
    wanted: Wanted,
    tls: MakeRustlsConnect,
    ca_file: Option<PathBuf>,
}

/// A connection outside any pool, which lasts as long as the handle.
pub(crate) type Connected = (Client, AbortOnDropHandle<()>);

fn is_socket(server: &Server) -> bool {
    server.host.starts_with('/')
}

fn security(url: &DatabaseUrl, has_ca: bool) -> anyhow::Result<Security> {
    let is_local = |server: &Server| {
        is_socket(server)
            || server.address.map_or_else(|| outrigger_dial::is_loopback(&server.host), |it| it.is_loopback())
    };
    let is_system = url.get("sslrootcert") == Some("system");
    let given = url.get("sslmode").map(str::parse).transpose();
    Ok(match given.ok().context("sslmode is not disable, allow, prefer, require, verify-ca or verify-full")? {
        None if !has_ca && !is_system && url.servers()?.iter().all(is_local) => Security::Disable,
        None => Security::VerifyFull,
        Some(mode) if is_system && mode < Security::VerifyFull => bail!("sslrootcert=system needs sslmode=verify-full"),
        // Anyone can have a certificate from one of the system's CAs, so only the name says anything.
        Some(Security::VerifyCa) if !has_ca => Security::VerifyFull,
        Some(Security::Require) if has_ca => Security::VerifyCa,
        Some(mode) => mode,
    })
}

impl Target {
    /// Each `sslmode` means what it does to libpq. With none, TLS is verified in full, unless the server is on this machine.
    pub fn parse(url: &str, ca_file: Option<PathBuf>) -> anyhow::Result<Self> {
        let url: DatabaseUrl = url.parse()?;
        let ca_file = ca_file.or(url.get("sslrootcert").filter(|file| *file != "system").map(PathBuf::from));
        let security = security(&url, ca_file.is_some())?;
        let wanted = url.get("target_session_attrs").unwrap_or("any").parse().ok();
        let wanted = wanted
            .context("target_session_attrs is not any, read-write, read-only, primary, standby or prefer-standby")?;
        ensure!(url.get("gssencmode") != Some("require"), "gssencmode=require is not supported; use TLS");

        let bundle =
            ca_file.as_ref().filter(|_| security != Security::Disable).map(|it| files::read(it)).transpose()?;
        let trust = match (&bundle, security) {
            (Some(bundle), _) => Trust::Under { bundle, checks_name: security == Security::VerifyFull },
            (None, Security::VerifyFull) => Trust::System,
            (None, _) => Trust::Anyone,
        };
        let own = url.get("sslcert").map(|certificate| {
            let key = files::read(url.get("sslkey").unwrap_or(certificate).as_ref())?;
            anyhow::Ok(KeyedCertificate { certificate: files::read(certificate.as_ref())?, key })
        });
        let mut client = tls::foreign_client(trust, own.transpose()?.as_ref())?;
        // A server that is spoken to in TLS from the first byte requires it.
        client.alpn_protocols = vec![b"postgresql".to_vec()];

        let mut settings = "application_name=outrigger connect_timeout=5 keepalives_idle=30".to_owned();
        let renamed = [("keepalives_count", "keepalives_retries")];
        for (key, name) in PASSED_ON.map(|key| (key, key)).into_iter().chain(renamed) {
            settings
                .extend(url.get(key).map(|it| format!(" {name}='{}'", it.replace('\\', r"\\").replace('\'', r"\'"))));
        }
        let mut common: tokio_postgres::Config =
            settings.parse().map_err(|error| anyhow!(outrigger_dial::root_cause(&error)))?;
        let silence = url.get("tcp_user_timeout").map_or(Ok(30_000), str::parse);
        common.tcp_user_timeout(Duration::from_millis(silence.context("tcp_user_timeout")?));
        Ok(Self {
            servers: url.servers()?,
            url,
            common,
            security,
            wanted,
            tls: MakeRustlsConnect::new(client),
            ca_file,
        })
    }

    /// Has one of PostgreSQL's own programs connect as we would. Its command line gets no password.
    pub fn point(&self, command: &mut Command) {
        for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"PG")) {
            command.env_remove(name);
        }
        let variables = [
            ("PGHOST", "host"),
            ("PGHOSTADDR", "hostaddr"),
            ("PGPORT", "port"),
            ("PGUSER", "user"),
            ("PGPASSWORD", "password"),
            ("PGOPTIONS", "options"),
            ("PGSSLCERT", "sslcert"),
            ("PGSSLKEY", "sslcert"),
            ("PGSSLKEY", "sslkey"),
            ("PGTARGETSESSIONATTRS", "target_session_attrs"),
        ];
        command.envs(variables.into_iter().filter_map(|(variable, key)| Some((variable, self.url.get(key)?))));
        command.env("PGDATABASE", self.url.get("dbname").unwrap_or(self.login().0)).env("PGCONNECT_TIMEOUT", "10");
        let system = || openssl_probe::probe().cert_file.filter(|_| self.security == Security::VerifyFull);
        let roots = self.ca_file.clone().or_else(system);
        command.env("PGSSLMODE", self.security.to_string()).envs(roots.map(|file| ("PGSSLROOTCERT", file)));
    }

    /// The user and the password of the URL.
    pub(crate) fn login(&self) -> (&str, Option<&[u8]>) {
        (self.common.get_user().unwrap_or_default(), self.common.get_password())
    }

    /// How the way to the server is protected, for the evidence. `is_encrypted` is the server's own word.
    pub(crate) fn protection(&self, is_encrypted: bool) -> &'static str {
        match self.security {
            _ if self.servers.iter().all(is_socket) => "no TLS",
            Security::VerifyFull => "TLS",
            Security::VerifyCa => "TLS, with the server's name not checked",
            Security::Allow | Security::Prefer if !is_encrypted => "no TLS",
            Security::Disable => "no TLS",
            _ => "TLS, with the server not verified",
        }
    }

    pub async fn connect(&self) -> Result<Connected> {
        self.connect_hearing(|_| {}).await
    }

    /// Tries each server in turn, and gives the first that is as the URL wants.
    pub(crate) async fn connect_hearing(
        &self,
        hear: impl Fn(Notification) + Clone + Send + 'static,
    ) -> Result<Connected> {
        let (mut servers, mut failures, mut second_best) = (self.servers.clone(), Vec::new(), None);
        if self.url.get("load_balance_hosts") == Some("random") {
            servers.shuffle(&mut rand::rng());
        }
        for server in &servers {
            // The library's own timeout ends with the TCP handshake, and a frozen server completes that.
            let limit = self.common.get_connect_timeout().filter(|_| servers.len() > 1).map_or(Duration::MAX, |it| *it);
            let failure = match tokio::time::timeout(limit, self.open(server, hear.clone())).await {
                Ok(Ok((connected, [is_standby, is_read_only]))) => {
                    if self.wanted.takes(is_standby, is_read_only) {
                        return Ok(connected);
                    }
                    second_best = second_best.or(Some(connected).filter(|_| self.wanted == Wanted::PreferStandby));
                    Error::Unavailable(format!("it is not as target_session_attrs={} asks", self.wanted))
                }
                Ok(Err(error)) => error.into(),
                Err(_) => Error::Unavailable("it did not answer".into()),
            };
            match failure {
                Error::Unavailable(why) if servers.len() > 1 => {
                    failures.push(format!("{}:{}: {why}", server.host, server.port));
                }
                failure if servers.len() == 1 && second_best.is_none() => return Err(failure),
                failure => failures.push(failure.to_string()),
            }
        }
        second_best.ok_or_else(|| Error::Unavailable(failures.join("; ")))
    }

    /// Also says whether the server is a standby, and whether it is read only.
    async fn open(
        &self,
        server: &Server,
        hear: impl Fn(Notification) + Send + 'static,
    ) -> Result<(Connected, [bool; 2]), tokio_postgres::Error> {
        let (first, second) = match self.security {
            _ if is_socket(server) => (SslMode::Disable, None),
            Security::Disable => (SslMode::Disable, None),
            Security::Allow => (SslMode::Disable, Some(SslMode::Require)),
            Security::Prefer => (SslMode::Prefer, Some(SslMode::Disable)),
            _ => (SslMode::Require, None),
        };
        let mut config = self.common.clone();
        config.host(&server.host).port(server.port);
        if let Some(address) = server.address {
            config.hostaddr(address);
        }
        let mut attempt = async |mode| config.ssl_mode(mode).connect(self.tls.clone()).await;
        let may_be_of_tls = |error: &tokio_postgres::Error| {
            error.code() == Some(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION) || error.to_string().contains("TLS")
        };
        let (client, mut connection) = match (attempt(first).await, second) {
            (Err(error), Some(mode)) if may_be_of_tls(&error) => attempt(mode).await.map_err(|_| error)?,
            (result, _) => result?,
        };
        let driver = AbortOnDropHandle::new(tokio::spawn(async move {
            while let Some(Ok(message)) = std::future::poll_fn(|context| connection.poll_message(context)).await {
                if let AsyncMessage::Notification(notification) = message {
                    hear(notification);
                }
            }
        }));
        let state = first_row(&client, SET_UP).await?;
        Ok(((client, driver), [0, 1].map(|column| state.get(column).is_some_and(|value| value == "t"))))
    }

    /// Refuses a pooler that does not give each client a session of its own. Such a one lends the next transaction
    /// whichever session is free, which may be the one that `client` has just used.
    pub(crate) async fn check_sessions(&self, client: &Client) -> Result<()> {
        const WHO: &str = "SELECT pg_backend_pid(), pg_postmaster_start_time()";
        let (other, _connection) = self.connect().await?;
        let before = first_row(client, WHO).await?;
        let others = first_row(&other, &format!("BEGIN; {WHO}")).await;
        let after = first_row(client, WHO).await?;
        let _ = other.batch_execute("ROLLBACK").await;
        let is_shared = match others {
            Err(error) if error.as_db_error().is_some_and(|it| it.message().contains("pooling mode")) => true,
            others => others? == before || after != before,
        };
        let why = "it is behind a pooler in transaction or statement mode, and Outrigger needs sessions of its own; \
                   set PgBouncer's pool_mode = session, or connect to PostgreSQL itself";
        if is_shared { Err(Error::Unfit(why.into())) } else { Ok(()) }
    }
}

/// With no prepared statement, which a pooler could lose.
async fn first_row(client: &Client, sql: &str) -> Result<Vec<String>, tokio_postgres::Error> {
    let cells = client.simple_query(sql).await?.into_iter().find_map(|message| match message {
        SimpleQueryMessage::Row(row) => Some((0..row.len()).filter_map(|at| row.get(at)).map(Into::into).collect()),
        _ => None,
    });
    Ok(cells.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::{Security::*, *};

    #[test]
    fn a_url_that_names_no_mode_is_verified_unless_its_server_is_local() {
        for (url, has_ca, expected) in [
            ("postgres://u@db.example.com/d", false, VerifyFull),
            ("postgres://u@localhost,db.example.com/d", false, VerifyFull),
            ("host=localhost hostaddr=192.0.2.1", false, VerifyFull),
            ("postgres://u@127.0.0.1/d", false, Disable),
            ("postgres://u@127.0.0.1/d", true, VerifyFull),
            ("postgres:///d?host=/run/postgresql", false, Disable),
            ("host=localhost sslmode=require", false, Require),
            ("host=localhost sslmode=require", true, VerifyCa),
            ("host=localhost sslmode=verify-ca", false, VerifyFull),
            ("host=localhost sslrootcert=system", false, VerifyFull),
        ] {
            assert_eq!(security(&url.parse().unwrap(), has_ca).unwrap(), expected, "{url}");
        }
    }
}
