//! `open`.

use anyhow::Context;
use clap::Args;
use outrigger_client::Kind;
use outrigger_identity::PeerRole;
use outrigger_model::names::{gateway_domain, provider_label};
use serde_json::json;

use crate::{
    Scope,
    output::{Output, note},
};

/// Prints a one-time link that signs a browser in to a provider, on that provider's own host.
#[derive(Args)]
#[command(after_help = "Example:\n  xdg-open \"$(outrigger open grafana)\"")]
pub struct Open {
    /// The provider's name.
    #[arg(value_parser = super::name_of(Kind::Provider))]
    provider: String,
    #[command(flatten)]
    output: Output,
}

impl Open {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let (client, name) = (scope.client_of_own_project().await?, self.provider);
        let mut url = super::gateway(&client)?;
        let domain = gateway_domain(url.host_str().unwrap_or_default());
        let domain =
            domain.context("a browser needs a host for each provider, and the gateway has only an IP address")?;
        let label = provider_label(&client.who_am_i().await?.token.project, &name);
        let (code, ttl) = client.token_for(&format!("link/{name}")).await?;
        // Where all share one port, the services have names below the domain too.
        let is_shared = url.host_str() != Some(domain);
        let label = label.filter(|label| !is_shared || PeerRole::SERVICES.iter().all(|role| role.as_str() != label));
        let label =
            label.with_context(|| format!("{name} cannot be a host of its own; give the provider another name"))?;
        url.set_host(Some(&format!("{label}.{domain}")))?;
        let url = url.join(&format!("/.outrigger/open?code={code}"))?.to_string();
        self.output.print(&json!({"url": url}), || format!("{url}\n"))?;
        note(format_args!("It works once, within {} minutes.", ttl.as_secs().div_ceil(60)));
        Ok(())
    }
}
