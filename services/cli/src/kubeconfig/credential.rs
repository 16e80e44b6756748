//! The exec plugin: how a kubeconfig calls it, and what it answers.

use std::{
    env,
    net::SocketAddr,
    path::Path,
    time::{Duration, SystemTime},
};

use anyhow::{Context, anyhow, ensure};
use clap::Args;
use jiff::Timestamp;
use outrigger_client::{Config, Reason};
use serde_json::{Value, json};

use crate::{
    Scope,
    commands::context::Contexts,
    output::{lasting_program, print},
};

const API_VERSION: &str = "client.authentication.k8s.io/v1";
const TOKEN_VARIABLE: &str = "OUTRIGGER_TOKEN";
/// A client asks for a new token this long before the old one ends.
const MARGIN: Duration = Duration::from_secs(60);
const ADVICE: &str =
    "switch back with `outrigger context use`, or make a new kubeconfig; one made with --context keeps to that context";

/// What a kubeconfig pins, so that it means the same in any shell, and after any later login.
pub struct Plugin {
    program: String,
    config_file: String,
    arguments: Vec<String>,
    pub project: String,
    /// It was made with a token from the environment, and must not fall back on the saved login.
    pub needs_variable: bool,
}

fn as_text(path: &Path) -> anyhow::Result<String> {
    let path = std::path::absolute(path)?;
    Ok(path.to_str().with_context(|| format!("a kubeconfig cannot name {}", path.display()))?.to_owned())
}

impl Plugin {
    pub fn new(scope: &Scope, config: &Config, project: &str) -> anyhow::Result<Self> {
        // A context is found from the file of the current one, and takes no token from the environment.
        let config_file = config.path.clone().filter(|_| scope.context.is_none());
        let needs_variable = scope.context.is_none() && env::var(TOKEN_VARIABLE).is_ok();
        let mut arguments = vec![
            "kubectl-credential".to_owned(),
            format!("--control={}", config.endpoints.control),
            format!("--gateway={}", config.endpoints.gateway),
            format!("--project={project}"),
        ];
        arguments.extend(scope.context.as_ref().map(|name| format!("--context={name}")));
        arguments.extend(needs_variable.then(|| "--token-from-env".to_owned()));
        Ok(Self {
            program: as_text(&lasting_program()?)?,
            config_file: as_text(&config_file.unwrap_or_else(|| Contexts::find().current))?,
            arguments,
            project: project.to_owned(),
            needs_variable,
        })
    }

    /// A kubeconfig's `exec`, for tokens that are held to this target.
    pub fn entry(&self, target: &str) -> Value {
        let arguments: Vec<_> = self.arguments.iter().map(String::as_str).chain([target]).collect();
        json!({
            "apiVersion": API_VERSION, "interactiveMode": "Never", "command": self.program, "args": arguments,
            "env": [{"name": "OUTRIGGER_CONFIG", "value": self.config_file}],
        })
    }
}

/// Kubeconfigs that were printed earlier call this, so its arguments never change.
#[derive(Args)]
pub struct Credential {
    #[arg(long)]
    control: String,
    #[arg(long)]
    gateway: String,
    #[arg(long)]
    token_from_env: bool,
    target: String,
}

/// On a server's own machine, control has whichever port of loopback was free, and that changes with a restore. There the
/// gateway's address alone tells one server from another.
fn is_same_control(pinned: &str, current: &str) -> bool {
    let is_local = |address: &str| address.parse::<SocketAddr>().is_ok_and(|address| address.ip().is_loopback());
    pinned == current || (is_local(pinned) && is_local(current))
}

/// For a token that the server no longer takes.
fn how_to_sign_in(scope: &Scope, config: &Config) -> String {
    if scope.context.is_none() && env::var(TOKEN_VARIABLE).is_ok() {
        return format!("give {TOKEN_VARIABLE} a new token, or run `outrigger login` and make a new kubeconfig");
    }
    let url = if config.endpoints.web.is_empty() { "URL" } else { config.endpoints.web.as_str() };
    let context = scope.context.as_ref().map(|name| format!(" --context {name}")).unwrap_or_default();
    let advice = format!("run `outrigger login {url}{context}`");
    match Contexts::find().current {
        file if file == Config::user_path() => advice,
        file => format!("{advice} with OUTRIGGER_CONFIG={}", file.display()),
    }
}

impl Credential {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        ensure!(
            !self.token_from_env || env::var(TOKEN_VARIABLE).is_ok(),
            "this kubeconfig was made with {TOKEN_VARIABLE}, which is not set now; set it, or make a new kubeconfig"
        );
        let client = scope.client()?;
        let config = client.config();
        let (control, gateway) = (&config.endpoints.control, &config.endpoints.gateway);
        for (what, pinned, current, is_same) in [
            ("server", &self.control, control, is_same_control(&self.control, control)),
            ("gateway", &self.gateway, gateway, self.gateway == *gateway),
        ] {
            ensure!(is_same, "this kubeconfig is for the {what} {pinned}, and the login for {current}; {ADVICE}");
        }
        let explain = |error: outrigger_client::Error| match error.reason() {
            Some(Reason::Unauthenticated) => anyhow!("{error}; {}", how_to_sign_in(scope, config)),
            _ => anyhow::Error::from(error),
        };
        // Another project may have a cluster of the same name.
        let current = client.who_am_i().await.map_err(explain)?.token.project;
        let pinned = scope.project.as_ref().unwrap_or(&current);
        ensure!(*pinned == current, "this kubeconfig is for project {pinned}, and the login for {current}; {ADVICE}");

        let asked_at = SystemTime::now();
        let (token, ttl) = client.token_for(&self.target).await.map_err(explain)?;
        let renew_at = Timestamp::try_from(asked_at + (ttl - MARGIN.min(ttl / 4)))?;
        let status = json!({"token": token, "expirationTimestamp": format!("{renew_at:.0}")});
        Ok(print(crate::output::json(
            &json!({"apiVersion": API_VERSION, "kind": "ExecCredential", "status": status}),
        )?)?)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_port_of_loopback_may_change() {
        for (pinned, current, is_same) in [
            ("127.0.0.1:10001", "127.0.0.1:20002", true),
            ("control.a.test:443", "control.a.test:443", true),
            ("control.a.test:443", "control.b.test:443", false),
            ("127.0.0.1:10001", "control.a.test:443", false),
            ("192.0.2.1:1", "192.0.2.1:2", false),
        ] {
            assert_eq!(super::is_same_control(pinned, current), is_same, "{pinned} and {current}");
        }
    }
}
