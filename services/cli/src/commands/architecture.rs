//! `plan` and `reconcile`.

use anyhow::bail;
use clap::Args;
use jiff::Timestamp;
use outrigger_client::{
    Client, Kind, Reference, Resource,
    kinds::{self, ArchitectureStatus, ChangeAction},
};

use crate::{
    Exit, Scope,
    output::{Output, note, plain, print, style},
};

#[derive(Args)]
pub struct Named {
    /// The architecture's name.
    #[arg(value_parser = super::name_of(Kind::Architecture))]
    pub name: String,
}

impl Named {
    pub fn reference(&self, scope: &Scope) -> Reference {
        scope.filter(Kind::Architecture).named(&self.name)
    }
}

/// Shows the plan that waits for approval, or else the drift that is left standing. Sensitive values are hidden.
#[derive(Args)]
#[command(after_help = "Example:\n  outrigger plan motd")]
pub struct Plan {
    #[command(flatten)]
    architecture: Named,
    #[command(flatten)]
    output: Output,
}

fn diff(plan: &kinds::Plan) -> String {
    let mut lines: Vec<_> = plan.changes.iter().flat_map(kinds::Change::lines).collect();
    let shown = plan.changes.iter().filter(|change| change.action != ChangeAction::Output).count();
    let left_out = (plan.counts.total() as usize).saturating_sub(shown);
    lines.extend((left_out > 0).then(|| format!("… and {left_out} more, which are no graver")));
    let class = plan.class.map(|class| format!(" is {class:?}").to_lowercase()).unwrap_or_default();
    lines.push(format!("Plan {}{class}: {}.", plan.id, plan.counts));
    lines.extend((!plan.caution.is_empty()).then(|| format!("! Caution: {}.", plan.caution)));
    let has_colour = style::has_colour(&std::io::stdout());
    let paint = |line: String| match line.trim_start().split(' ').next() {
        Some("+") if has_colour => style::paint(style::GOOD, &line),
        Some("~" | "<=" | "->" | "!") if has_colour => style::paint(style::WARNING, &line),
        Some("-" | "-/+" | ".") if has_colour => style::paint(style::BAD, &line),
        _ => line,
    };
    lines.iter().map(|line| paint(plain(line)) + "\n").collect()
}

impl Plan {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let (name, found) = (&self.architecture.name, scope.client()?.get(&self.architecture.reference(scope)).await?);
        let status: ArchitectureStatus = found.status_as()?;
        let plan = status.pending_plan.as_ref().or(status.drift.as_ref());
        self.output.print(&plan, || plan.map(diff).unwrap_or_default())?;
        match (&status.pending_plan, status.rejected_plan()) {
            (Some(plan), _) => {
                note(format_args!("To apply it: outrigger approve {name} --plan {}", plan.id));
            }
            (_, Some(plan)) => {
                note(format_args!(
                    "It was rejected. To apply it after all: outrigger approve {name} --plan {}",
                    plan.id
                ));
            }
            _ => note(plain(
                format!("No plan of {name} waits for approval. It is {}. {}", found.phase(), status.reason).trim(),
            )),
        }
        Ok(())
    }
}

/// Has an architecture tick at once.
#[derive(Args)]
#[command(after_help = "Example:\n  outrigger reconcile motd --wait")]
pub struct Reconcile {
    #[command(flatten)]
    architecture: Named,
    /// Returns only once that tick has ended, and exits 1 if that failed, or left its plan unapplied. Drift that a policy of NoOp accepts is no failure.
    #[arg(long)]
    wait: bool,
}

fn status(found: &Resource) -> ArchitectureStatus {
    found.status_as().unwrap_or_default()
}

fn failure(status: &ArchitectureStatus) -> Option<&kinds::Condition> {
    status.conditions.iter().find(|condition| condition.r#type.starts_with("Beat.") && condition.status == "False")
}

/// Waits until it is as wanted, or until it is gone. A tick that has failed since `before` is an error.
async fn follow(
    client: &Client,
    reference: &Reference,
    before: &Resource,
    is_wanted: impl Fn(&Resource) -> bool,
) -> anyhow::Result<Option<Resource>> {
    let _spinner = style::spinner("Waiting for its tick");
    let is_same = |found: &Resource| found.metadata.uid == before.metadata.uid;
    let last = client.wait(reference, |found| found.is_none_or(|found| !is_same(found) || is_wanted(found))).await?;
    let last = last.filter(is_same);
    let ticked = last.as_ref().map(status).filter(|now| now.last_tick_at != status(before).last_tick_at);
    match ticked.as_ref().and_then(failure) {
        Some(beat) => bail!(
            "a tick of architecture {} failed, and it keeps trying: {}",
            before.metadata.name,
            plain(&beat.message)
        ),
        None => Ok(last),
    }
}

/// After a delete. It is an error if it fails, or waits for a person or for another architecture.
pub async fn wait_until_gone(client: &Client, reference: &Reference, before: &Resource) -> anyhow::Result<()> {
    let (name, ticked_at) = (&before.metadata.name, status(before).last_tick_at);
    let is_stuck = |found: &Resource| {
        let now = &status(found);
        let (word, has_ticked) =
            (now.condition("Ready").map_or("", |ready| &ready.reason), now.last_tick_at != ticked_at);
        now.phase == kinds::ArchitecturePhase::Finalizing
            && (["Blocked", "Suspended"].contains(&word)
                || has_ticked
                    && (["PlanPending", "Rejected"].contains(&word)
                        || failure(now).is_some_and(|beat| beat.reason == word)))
    };
    match follow(client, reference, before, is_stuck).await?.as_ref().map(status) {
        Some(ArchitectureStatus { reason, pending_plan: Some(plan), .. }) => bail!(
            "architecture {name} is not deleted yet: {}\nRead the plan with `outrigger plan {name}`. To destroy: outrigger approve {name} --plan {}",
            plain(&reason),
            plan.id
        ),
        Some(stuck) => bail!("architecture {name} is not deleted yet: {}", plain(&stuck.reason)),
        None => Ok(()),
    }
}

fn is_suspended(found: &Resource) -> bool {
    found.spec["suspend"] == true
}

/// Why the tick that has just ended left its plan unapplied, if it did. Drift under NoOp is accepted, so the phase is Applied.
fn unapplied(name: &str, status: &ArchitectureStatus) -> Option<String> {
    let has_plan = status.pending_plan.is_some() || status.drift.is_some();
    (has_plan && status.phase != kinds::ArchitecturePhase::Applied)
        .then(|| format!("{}. Read it with `outrigger plan {name}`", status.reason))
}

fn nothing_applied(why: &str) -> anyhow::Result<()> {
    note(plain(&format!("Nothing was applied: {why}.")));
    Err(Exit(1).into())
}

impl Reconcile {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let (client, reference, name) = (scope.client()?, self.architecture.reference(scope), &self.architecture.name);
        let before = client.get(&reference).await?;
        let suspended = format!("architecture {name} is suspended; apply it with `suspend: false`");
        if self.wait && is_suspended(&before) {
            return nothing_applied(&suspended);
        }
        let asked_at = Timestamp::try_from(client.reconcile_timed(&reference).await?)?;
        if !self.wait {
            return Ok(print(format!("architecture/{name} ticks now\n"))?);
        }
        let was = status(&before);
        // A plan that has been decided on is shown as waiting until the next tick.
        let may_be_stale =
            was.condition("Ready").is_some_and(|ready| ready.reason == "PlanPending" && ready.message == was.reason);
        if !was.reason.is_empty() && !may_be_stale {
            note(plain(&format!("Waiting for a tick. It is {}: {}", before.phase(), was.reason)));
        }
        let has_ticked = |found: &Resource| status(found).last_tick_began_at >= Some(asked_at);
        // Control observes a spec only between ticks, so none is in flight.
        let will_not_tick =
            |found: &Resource| is_suspended(found) && status(found).observed_generation == found.metadata.generation;
        let after = follow(&client, &reference, &before, |found| has_ticked(found) || will_not_tick(found)).await?;
        // Whoever stops reading must still learn of a failure.
        let printed = print(format!("architecture/{name} is {}\n", after.as_ref().map_or("gone", Resource::phase)));
        let why = match &after {
            Some(found) if has_ticked(found) => unapplied(name, &status(found)),
            Some(_) => Some(suspended),
            None if was.phase == kinds::ArchitecturePhase::Finalizing => None,
            None => Some(format!("architecture {name} was deleted meanwhile")),
        };
        match why {
            Some(why) => nothing_applied(&why),
            None => Ok(printed?),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    #[test]
    fn a_plan_that_is_left_is_a_failure_unless_it_is_accepted_drift() {
        for (status, is_failure) in [
            (json!({"phase": "Applied"}), false),
            (json!({"phase": "Applied", "drift": {}}), false),
            (json!({"phase": "Planned", "pendingPlan": {}}), true),
            (json!({"phase": "Planned", "drift": {}}), true),
            (json!({"phase": "Drifted", "drift": {}}), true),
            (json!({"phase": "Finalizing", "drift": {}}), true),
        ] {
            assert_eq!(super::unapplied("a", &from_value(status.clone()).unwrap()).is_some(), is_failure, "{status}");
        }
    }
}
