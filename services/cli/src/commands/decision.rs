//! `approve` and `reject`, of an architecture's plan or of a workflow's step.

use clap::Args;
use outrigger_client::{Kind, Reason};

use crate::{
    Scope, Usage,
    output::{note, plain, print},
};

#[derive(Args)]
pub struct Decision {
    /// The name of an architecture, with --plan; or else of a workflow's run.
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
        let outcome = if approves { "approved" } else { "rejected" };
        let is_bare_run = !self.name.contains('/') && self.plan.is_none() && scope.namespace.is_none();
        let named = |wanted: Kind| {
            self.name.split_once('/').filter(|(kind, _)| kind.parse() == Ok(wanted)).map(|(_, name)| name)
        };
        let name = named(Kind::Architecture).unwrap_or(self.name.as_str());
        let run = named(Kind::Run).or(is_bare_run.then_some(name));
        match (run, self.plan.as_deref()) {
            (Some(_), Some(_)) => wrong("--plan is only for an architecture; for a run, give --step"),
            (Some(""), None) => wrong("name the run, as in run/backup-7f3k"),
            (Some(_), None) if scope.namespace.is_some() => wrong("a run has no namespace; leave --namespace out"),
            (Some(run), None) => {
                let client = scope.client_for(Kind::Run, run).await?;
                let (step, comment) = (self.step.as_deref(), self.comment.as_deref().unwrap_or_default());
                let decided = match approves {
                    true => client.approve_step(run, step, comment).await,
                    false => client.reject_step(run, step, comment).await,
                };
                let step = decided.inspect_err(|error| {
                    if is_bare_run && error.reason() == Some(Reason::NotFound) {
                        note("For an architecture, give --plan ID, as `outrigger plan` shows it.");
                    }
                })?;
                Ok(print(format!("run/{run}: step {} {outcome}\n", plain(&step)))?)
            }
            (None, _) if self.step.is_some() || self.comment.is_some() => {
                wrong("--step and --comment are only for a workflow's run")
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
