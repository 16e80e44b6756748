//! `approve` and `reject`, of an architecture's plan or of a workflow's step.

use clap::Args;
use outrigger_client::Kind;

use crate::{
    Scope, Usage,
    output::{plain, print},
};

#[derive(Args)]
pub struct Decision {
    /// The architecture's name, or run/NAME for a workflow's run.
    #[arg(value_parser = super::name_of(Kind::Architecture))]
    name: String,
    /// Of an architecture: the id that `outrigger plan` shows.
    #[arg(long, value_name = "ID")]
    plan: Option<String>,
    /// Of a run: the step that waits. It may be left out if the workflow has only one approval.
    #[arg(long, value_name = "NAME")]
    step: Option<String>,
    /// Of a run: why. It is kept with the step.
    #[arg(long, value_name = "TEXT")]
    comment: Option<String>,
}

impl Decision {
    pub async fn execute(self, scope: &Scope, approves: bool) -> anyhow::Result<()> {
        let wrong = |why: &str| -> anyhow::Result<()> { Err(Usage(why.into()).into()) };
        let (name, outcome) = (&self.name, if approves { "approved" } else { "rejected" });
        let run = name.split_once('/').filter(|(kind, _)| kind.parse() == Ok(Kind::Run)).map(|(_, run)| run);
        match (run, self.plan.as_deref()) {
            (Some(_), Some(_)) => wrong("--plan is only for an architecture; for a run, give --step"),
            (Some(""), None) => wrong("name the run, as in run/backup-7f3k"),
            (Some(_), None) if scope.namespace.is_some() => wrong("a run has no namespace; leave --namespace out"),
            (Some(run), None) => {
                let client = scope.client_for(Kind::Run, run).await?;
                let (step, comment) = (self.step.as_deref(), self.comment.as_deref().unwrap_or_default());
                let step = match approves {
                    true => client.approve_step(run, step, comment).await?,
                    false => client.reject_step(run, step, comment).await?,
                };
                Ok(print(format!("run/{run}: step {} {outcome}\n", plain(&step)))?)
            }
            (None, _) if self.step.is_some() || self.comment.is_some() => {
                wrong("--step and --comment are only for a workflow's run, which is written run/NAME")
            }
            (None, None) => wrong("give an architecture with --plan ID, or a workflow's run as run/NAME"),
            (None, Some(plan)) => {
                let (client, reference) = (scope.client()?, scope.filter(Kind::Architecture).named(name));
                match approves {
                    true => client.approve(&reference, plan).await?,
                    false => client.reject(&reference, plan).await?,
                };
                Ok(print(format!("architecture/{name}: plan {} {outcome}\n", plan.trim()))?)
            }
        }
    }
}
