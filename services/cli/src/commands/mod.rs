//! The commands that talk to a server.

pub mod apply;
pub mod describe;
pub mod get;
pub mod join_token;
pub mod migrate;
pub mod run;
pub mod status;
pub mod watch;

use clap::Args;
use outrigger_client::Kind;

use crate::Usage;

/// `KIND`, `KIND NAME` or `KIND/NAME`.
#[derive(Args)]
pub struct Target {
    /// Run, Job, Machine, Provider, Object, Cluster or Project, in any letter case, singular or plural. Or KIND/NAME.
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
