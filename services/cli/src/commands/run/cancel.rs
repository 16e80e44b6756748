//! `cancel`.

use clap::Args;
use outrigger_client::{
    Client, Kind, Question, Reason,
    kinds::{Phase, RunStatus},
};

use crate::{
    Exit, Scope, Usage,
    commands::{
        name_of,
        search::{self, RunFlags},
        selector,
    },
    output::{note, print},
};

/// Cancels a run, or all that match and have not ended. A running command gets SIGTERM, and SIGKILL 10 seconds later.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  outrigger cancel \"$(outrigger run --detach -- sleep 600)\"\n  outrigger cancel --job backup --phase Queued --dry-run"
)]
pub struct Cancel {
    /// The run's name.
    #[arg(value_parser = name_of(Kind::Run))]
    run: Option<String>,
    /// Only those whose labels match, like team=web.
    #[arg(short = 'l', long, value_parser = selector)]
    selector: Option<String>,
    /// Prints the runs that match, and cancels none.
    #[arg(long, conflicts_with = "run")]
    dry_run: bool,
    #[command(flatten)]
    runs: RunFlags,
}

async fn cancel(client: &Client, run: &str) -> outrigger_client::Result<String> {
    let outcome = match client.cancel(run).await?.status_as::<RunStatus>()?.phase {
        Phase::Cancelled => "cancelled".to_owned(),
        Phase::Running => "is being stopped".to_owned(),
        phase => format!("had already ended {phase}"),
    };
    Ok(format!("run/{run} {outcome}\n"))
}

async fn foretell(client: &Client, run: &str) -> outrigger_client::Result<String> {
    let mut question = Question::default();
    (question.verb, question.on, question.name) = ("cancel".into(), "runs".into(), run.into());
    let outcome = client.why_not(question).await?.map_or("be cancelled".into(), |why| format!("go on: {why}"));
    Ok(format!("run/{run} would {outcome}\n"))
}

impl Cancel {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        match (&self.run, self.runs.narrow() || self.selector.is_some()) {
            (Some(run), false) => Ok(print(cancel(&scope.client_for(Kind::Run, run).await?, run).await?)?),
            (None, true) => self.cancel_matching(scope).await,
            _ => Err(Usage(
                "give either a run's name, or any of -l, --job, --workflow, --machine, --phase, --since and --until"
                    .into(),
            )
            .into()),
        }
    }

    async fn cancel_matching(&self, scope: &Scope) -> anyhow::Result<()> {
        let (client, mut wanted) = (scope.client()?, self.runs.search());
        if let Some(phase) = wanted.phases.iter().find(|phase| phase.is_final()) {
            return Err(Usage(format!("a run that is {phase} has ended; --phase can be Queued or Running")).into());
        } else if wanted.phases.is_empty() {
            wanted.phases = vec![Phase::Queued, Phase::Running];
        }
        let filter = scope.filter(Kind::Run).selector(self.runs.selector(self.selector.as_deref()));
        let (mut runs, ..) = search::list(&client, &filter, &wanted, usize::MAX).await?;
        if runs.is_empty() {
            self.runs.unknown_name(&client).await.map_or(Ok(()), Err)?;
            note("No run that has not ended matches.");
        }
        // Otherwise each that is stopped would give its slot to one that is about to be.
        runs.sort_by_key(|run| run.phase() != Phase::Queued.as_str());
        let mut has_failed = false;
        for name in runs.iter().map(|run| &run.metadata.name) {
            let outcome = if self.dry_run { foretell(&client, name).await } else { cancel(&client, name).await };
            match outcome {
                // Whoever reads the output may have had enough, and the rest must be cancelled all the same.
                Ok(line) => _ = print(line),
                Err(error) if error.reason() == Some(Reason::NotFound) => {}
                Err(error) if error.reason() == Some(Reason::Forbidden) => {
                    note(format_args!("error: run/{name}: {error}"));
                    has_failed = true;
                }
                Err(error) => return Err(error.into()),
            }
        }
        if has_failed { Err(Exit(1).into()) } else { Ok(()) }
    }
}
