//! Where the server is, and who the client is.

use std::{
    env,
    path::{Path, PathBuf},
};

use outrigger_identity::files;
use outrigger_proto::v1::Endpoints;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// A server and a token.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The client itself needs `control` and `watch`.
    pub endpoints: Endpoints,
    /// The CAs of the services, in PEM.
    pub ca: String,
    /// The file that it was read from.
    pub path: Option<PathBuf>,
    /// A connection that has answered nothing for this long counts as dead: 1s to 1h, and 30s by default.
    pub connection_timeout: std::time::Duration,
    token: SecretString,
}

/// Paths are relative to the file.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    control: String,
    watch: String,
    #[serde(default)]
    worker_ingress: String,
    #[serde(default)]
    node_edge: String,
    #[serde(default)]
    web: String,
    #[serde(default)]
    gateway: String,
    token: Option<String>,
    token_file: Option<PathBuf>,
    ca: Option<String>,
    ca_file: Option<PathBuf>,
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn user_dir(name: &str, default: &str) -> PathBuf {
    variable(name).unwrap_or_else(|| env::home_dir().unwrap_or_default().join(default)).join("outrigger")
}

impl Config {
    /// For a program that has these from elsewhere.
    pub fn new(endpoints: Endpoints, ca: impl Into<String>, token: &str) -> Self {
        Self {
            endpoints,
            ca: ca.into(),
            path: None,
            connection_timeout: outrigger_dial::Timeouts::USUAL,
            token: outrigger_text::unmarked(token).trim().into(),
        }
    }

    /// The same server, as another token.
    pub fn with_token(self, token: &str) -> Self {
        Self {
            path: self.path,
            connection_timeout: self.connection_timeout,
            ..Self::new(self.endpoints, self.ca, token)
        }
    }

    /// Whether both have the same server and the same token.
    pub fn is_same_login(&self, other: &Self) -> bool {
        self.endpoints.control == other.endpoints.control && self.token() == other.token()
    }

    pub(crate) fn token(&self) -> &str {
        self.token.expose_secret()
    }

    /// The user's own config file, whether or not it exists.
    pub fn user_path() -> PathBuf {
        user_dir("XDG_CONFIG_HOME", ".config").join("cli.toml")
    }

    /// The directory of the default dev stack, whether or not it exists.
    pub fn dev_dir() -> PathBuf {
        user_dir("XDG_DATA_HOME", ".local/share").join("dev")
    }

    /// The usual directories of `outrigger server`: that of a user's own, and then root's.
    pub fn server_dirs() -> Vec<PathBuf> {
        vec![user_dir("XDG_DATA_HOME", ".local/share").join("server"), "/var/lib/outrigger-server".into()]
    }

    /// The file that `OUTRIGGER_CONFIG` names, else the user's own, else that of the default dev stack, else that of a
    /// server on this machine.
    pub fn find() -> Option<PathBuf> {
        let of_stacks = [Self::dev_dir()].into_iter().chain(Self::server_dirs()).map(|dir| dir.join("cli.toml"));
        variable("OUTRIGGER_CONFIG")
            .or_else(|| [Self::user_path()].into_iter().chain(of_stacks).find(|path| path.exists()))
    }

    /// Reads the file that [`Config::find`] gives. `OUTRIGGER_TOKEN` overrides its token.
    pub fn load() -> Result<Self> {
        let nothing = "there is no Outrigger to talk to; start one with `outrigger dev`, or sign in to one with `outrigger login URL`";
        // A script that failed to set one must not go on with the default, which may be an owner of another server.
        let is_empty = |name: &&str| env::var(name).is_ok_and(|value| value.trim().is_empty());
        if let Some(name) = ["OUTRIGGER_TOKEN", "OUTRIGGER_CONFIG"].into_iter().find(is_empty) {
            return Err(Error::config(format!("{name} is empty; give it a value, or unset it")));
        }
        Self::parse(&Self::find().ok_or_else(|| Error::config(nothing))?, env::var("OUTRIGGER_TOKEN").ok())
    }

    /// Reads one file.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        Self::parse(path.as_ref(), None)
    }

    fn parse(path: &Path, token: Option<String>) -> Result<Self> {
        let text = files::read(path).map_err(Error::config)?;
        // The whole error would quote the line, which may be the token's.
        let file: File = toml::from_str(&text).map_err(|error| {
            let line = text[..error.span().map_or(0, |span| span.start)].matches('\n').count() + 1;
            Error::config(format!("{}:{line}: {}", path.display(), error.message()))
        })?;
        let either = |key: &str, value: Option<String>, file: Option<PathBuf>| match (value, file) {
            (Some(value), _) => Ok(value),
            (None, Some(file)) => files::read(&path.with_file_name("").join(file)).map_err(Error::config),
            (None, None) => Err(Error::config(format!("{}: give {key} or {key}_file", path.display()))),
        };
        let File { control, watch, worker_ingress, node_edge, web, gateway, .. } = file;
        let endpoints = Endpoints { control, worker_ingress, node_edge, watch, web, gateway };
        let config = Self::new(
            endpoints,
            either("ca", file.ca, file.ca_file)?,
            &either("token", token.or(file.token), file.token_file)?,
        );
        Ok(Self { path: Some(path.to_owned()), ..config })
    }

    /// Writes it, with its token, to a file that only its owner can read.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        files::write_private(path.as_ref(), self.to_toml()?).map_err(Error::config)
    }

    /// The text of such a file, with its token.
    pub fn to_toml(&self) -> Result<String> {
        let Endpoints { control, worker_ingress, node_edge, watch, web, gateway } = self.endpoints.clone();
        let (token, ca) = (Some(self.token().to_owned()), Some(self.ca.clone()));
        let file = File {
            control,
            watch,
            worker_ingress,
            node_edge,
            web,
            gateway,
            token,
            token_file: None,
            ca,
            ca_file: None,
        };
        toml::to_string(&file).map_err(Error::config)
    }
}
