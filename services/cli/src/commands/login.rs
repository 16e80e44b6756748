//! `login` and `logout`.

use std::{
    env,
    io::{self, IsTerminal},
    path::PathBuf,
};

use anyhow::{Context, bail};
use clap::Args;
use outrigger_client::{Client, Config, Endpoints, Reason};
use outrigger_dial::{Route, fetch, is_loopback};
use outrigger_identity::{files, join, tls};
use url::Url;

use super::{context::Contexts, secret::read_hidden};
use crate::{
    Scope,
    output::{note, plain, print},
};

/// Signs in to a server, saves that as a context, named by --context or for its project, and makes it the current one.
///
/// A token comes from OUTRIGGER_TOKEN, else from stdin. With none, and if the server has an identity provider, you sign in through a browser on this or another device.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  outrigger login https://outrigger.example.com\n  outrigger login https://outrigger.example.com:7480 --ca-sha256 HASH < owner.token"
)]
pub struct Login {
    /// The server's web address.
    url: Url,
    /// The SHA-256 of the server's CA, as `server` or `init` prints it. It is needed unless the server is on this machine, or has a public certificate.
    #[arg(long, value_name = "HASH")]
    ca_sha256: Option<String>,
    /// The server's CA itself, in place of its hash.
    #[arg(long, value_name = "FILE", conflicts_with = "ca_sha256")]
    ca: Option<PathBuf>,
    /// Asks for a token, though the server has an identity provider.
    #[arg(long)]
    with_token: bool,
}

impl Login {
    /// The CA that the token may be sent under. Whoever could choose it would get the token.
    async fn trusted_ca(&self) -> anyhow::Result<String> {
        if let Some(file) = &self.ca {
            return Ok(files::read(file)?);
        }
        // Loopback vouches for a CA only if no proxy stands between.
        let on_trust = self.ca_sha256.is_none() && is_loopback(self.url.host_str().unwrap_or_default());
        let route = if on_trust { Route::Direct } else { Route::Environment };
        let served = fetch(self.url.as_str(), "/ca.pem", route, tls::client_for_pinned_content()?).await?;
        if let Some(hash) = &self.ca_sha256 {
            let hash = hash.trim().replace(':', "");
            // The rest of the bundle comes again, under the one CA that the hash vouches for.
            return Ok(join::pinned(&served, &hash)?);
        }
        if on_trust {
            return Ok(served);
        }
        if self.url.scheme() == "https"
            && let Ok(served) = fetch(self.url.as_str(), "/ca.pem", route, tls::web_client(tls::system_roots())?).await
        {
            return Ok(served);
        }
        bail!(
            "nothing vouches for the CA of {}; give --ca-sha256 with the hash that `outrigger server` or `init` printed, or --ca FILE",
            self.url
        )
    }

    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let ca = self.trusted_ca().await?;
        // It need not be trusted: whatever answers there must show control's certificate.
        let discovery = fetch(
            self.url.as_str(),
            "/.well-known/outrigger.json",
            Route::Environment,
            tls::client_for_pinned_content()?,
        )
        .await?;
        let discovery: serde_json::Value = serde_json::from_str(&discovery).unwrap_or_default();
        let control = discovery["control"]
            .as_str()
            .with_context(|| format!("{} is not the web address of an Outrigger", self.url))?
            .to_owned();

        let has_provider = discovery["signIn"].is_string() && !self.with_token;
        let token = match env::var("OUTRIGGER_TOKEN") {
            Ok(token) if !token.is_empty() => token,
            _ if has_provider && io::stdin().is_terminal() => String::new(),
            _ => outrigger_text::decode(&read_hidden("Token: ")?)?.into_owned(),
        };
        let mut config = Config::new(Endpoints { watch: control.clone(), control, ..Endpoints::default() }, ca, &token);
        if has_provider && token.trim().is_empty() {
            let client = Client::new(config.clone())?.in_project(scope.project.clone().unwrap_or_default());
            config = config
                .with_token(&in_a_browser(&client).await.map_err(|error| anyhow::anyhow!("cannot log in: {error}"))?);
        }
        let known =
            Client::new(config.clone())?.who_am_i().await.map_err(|error| anyhow::anyhow!("cannot log in: {error}"))?;
        (config.endpoints, config.ca) = (known.endpoints, known.ca_bundle);

        scope.check_project(&known.token.project)?;

        let contexts = Contexts::find();
        contexts.keep_current().await?;
        let name = contexts.save(&config, scope.context.as_deref(), Some(&known.token))?;
        config.write(&contexts.current)?;
        note(format_args!("Saved in {}, as context {name}.", contexts.current.display()));
        let roles = known.roles.join(", ");
        let who = if known.token.user.is_empty() { roles } else { format!("{} ({roles})", known.token.user) };
        Ok(print(format!("logged in to project {} as {}\n", known.token.project, plain(&who)))?)
    }
}

async fn in_a_browser(client: &Client) -> outrigger_client::Result<String> {
    let begun = client.begin_sign_in().await?;
    note(format_args!(
        "Open this in a browser, on any device, and check that it shows the code {}:\n\n  {}\n",
        begun.user_code, begun.url
    ));
    client.finish_sign_in(&begun).await
}

/// Ends the sign-in that `login` began in a browser.
#[derive(Args)]
#[command(after_help = "Example:\n  outrigger logout")]
pub struct Logout;

impl Logout {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let client = scope.client()?;
        let own = match client.who_am_i().await {
            Err(error) if error.reason() == Some(Reason::Unauthenticated) => {
                return Ok(print("you are signed out already\n")?);
            }
            known => known?.token,
        };
        if !own.sign_in {
            bail!("this is a token and no sign-in; `outrigger token revoke {}` ends it for all who have it", own.id);
        }
        client.revoke_token(&own.id).await?;
        Ok(print(format!("{} is signed out\n", plain(&own.user)))?)
    }
}
