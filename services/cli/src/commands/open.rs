//! `open`.

use clap::Args;
use outrigger_client::Kind;
use outrigger_model::names::open_url;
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
        let (gateway, project) = (super::gateway(&client)?, client.who_am_i().await?.token.project);
        let (code, ttl) = client.token_for(&format!("link/{name}")).await?;
        let url = format!("{}?code={code}", open_url(gateway, &project, &name).map_err(anyhow::Error::msg)?);
        self.output.print(&json!({"url": url}), || format!("{url}\n"))?;
        note(format_args!("It works once, within {} minutes.", ttl.as_secs().div_ceil(60)));
        Ok(())
    }
}
