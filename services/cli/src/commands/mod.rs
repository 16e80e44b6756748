//! The commands, but for `dev`, `server` and those that are a service or the agent.

pub mod alert;
pub mod apply;
pub mod architecture;
pub mod artifacts;
pub mod audit;
pub mod context;
pub mod daemon;
pub mod decision;
pub mod delete;
pub mod describe;
pub mod diff;
pub mod doctor;
pub mod edit;
pub mod forward;
pub mod get;
mod handover;
pub mod init;
pub mod join_token;
mod leftovers;
pub mod login;
pub mod machine;
pub mod manifests;
pub mod migrate;
pub mod mirrored;
pub mod node;
pub mod open;
pub mod operator;
mod patience;
pub mod people;
pub mod prune;
pub mod receipts;
pub mod release;
mod removal;
pub mod rights;
pub mod run;
pub mod schedule;
mod search;
pub mod secret;
pub mod state;
pub mod status;
pub mod token;
pub mod upgrade;
pub mod usage;
pub mod watch;

use clap::Args;
use outrigger_client::Kind;

use crate::Usage;

/// `KIND`, `KIND NAME` or `KIND/NAME`.
#[derive(Args)]
pub struct Target {
    /// Such as Run, Job, Workflow, Daemon, Machine, Provider, Object, Cluster or Architecture, in any letter case, singular or plural; or a mirrored kind, such as deployments, po or certificates.cert-manager.io. Or KIND/NAME.
    kind: String,
    /// The resource's name.
    name: Option<String>,
}

impl Target {
    fn parse(&self) -> Result<(Kind, Option<&str>), Usage> {
        let (kind, name) = match (self.kind.split_once('/'), &self.name) {
            (Some((kind, name)), None) => (kind, Some(name)),
            (Some(_), Some(_)) => return Err(Usage("give KIND NAME or KIND/NAME, not both".into())),
            (None, name) => (&*self.kind, name.as_deref()),
        };
        Ok((kind.parse().map_err(Usage)?, name))
    }

    fn one(&self) -> Result<(Kind, &str), Usage> {
        let (kind, name) = self.parse()?;
        Ok((
            kind,
            name.ok_or_else(|| {
                Usage(format!("name the {}; `outrigger get {}` lists them", kind.singular(), kind.plural()))
            })?,
        ))
    }
}

/// For clap: a selector is checked before any server is asked.
fn selector(text: &str) -> Result<String, String> {
    text.parse::<outrigger_model::Selector>().map(|_| text.to_owned())
}

/// For clap: takes `NAME` or `KIND/NAME`.
pub fn name_of(kind: Kind) -> impl Fn(&str) -> Result<String, std::convert::Infallible> + Clone {
    move |text| {
        Ok(text.split_once('/').filter(|(given, _)| given.parse() == Ok(kind)).map_or(text, |(_, name)| name).into())
    }
}

pub fn gateway(client: &outrigger_client::Client) -> anyhow::Result<url::Url> {
    let url = client.config().endpoints.gateway.parse();
    url.map_err(|_| anyhow::anyhow!("the config has no URL of the gateway; `outrigger login` learns it"))
}
