//! Alerts: reading them off each project's feed, and sending them through the outbox.

mod address;
mod architectures;
mod events;
mod format;
mod outbox;
mod rule;
mod send;

use std::time::Duration;

pub use architectures::AboutArchitecture;
use outrigger_db::{
    Db, Result,
    alerts::{Notice, Reading},
    feed::Read,
    resources::Filter,
};
use outrigger_model::{
    Kind,
    kinds::{AlertRuleSpec, to_json},
};
use outrigger_runtime::Pace;
pub use rule::test_rule;
pub use send::{Sender, check_target};

use self::{events::Happening, format::digest};
use crate::features::context::Context;

const POLL: Duration = Duration::from_secs(1);

fn start(context: &Context) -> anyhow::Result<()> {
    outbox::start(&context.lifecycle, &context.db, Sender::new(&context.config.alerts, &context.secrets)?);
    context.every("alerts", POLL, &[], round);
    Ok(())
}

async fn round(Context { db, uptime, config, .. }: Context) -> Result<Pace> {
    // After an outage of our own, machines have as long to return as after one of theirs.
    let offline_after = Some(config.alerts.offline_after.get()).filter(|after| uptime.active_for() >= *after);
    let mut more = false;
    for reading in db.alert_readings().await? {
        match raise(&db, &reading, offline_after).await {
            Ok(behind) => more |= behind,
            Err(error) => tracing::warn!(project = reading.project, %error, "alerts could not be raised"),
        }
    }
    Ok(Pace::again_if(more))
}

/// Says whether the feed has more.
async fn raise(db: &Db, reading: &Reading, offline_after: Option<Duration>) -> Result<bool> {
    let project = &reading.project;
    let (changes, through, more) = match db.read_feed(project, Kind::Run, reading.cursor).await? {
        Read::Changes { changes, through, more, .. } => (changes, through, more),
        Read::Expired | Read::Foreign => {
            tracing::warn!(project, "the feed no longer leads on from where alerts were read, so some may be missed");
            (Vec::new(), db.head(project).await?, false)
        }
    };
    let machines = db.machines_with_news(project, offline_after).await?;
    let conditions = db.conditions_with_news(project).await?;
    if through == reading.cursor && machines.is_empty() && conditions.is_empty() {
        return Ok(false);
    }
    let of_runs = changes.into_iter().map(|(_, change)| Happening::of_run(change));
    let of_machines = machines.into_iter().map(|machine| Ok(vec![Happening::of_machine(machine)?]));
    let readable = of_runs.chain(of_machines).filter_map(|happening| {
        // The feed never changes, so waiting for this one would hold up every later alert for good.
        happening.inspect_err(|error| tracing::error!(project, %error, "an alert may be missed")).ok()
    });
    let of_conditions = conditions.into_iter().map(Happening::of_condition);
    let happenings: Vec<_> = readable.flatten().flat_map(Happening::with_its_machine).chain(of_conditions).collect();

    let subjects: Vec<_> = happenings.iter().filter(|it| it.lasts).map(|it| it.alert.subject.as_str()).collect();
    let mut troubles = db.troubles(project, &subjects).await?;
    let news: Vec<_> = happenings.into_iter().filter_map(|happening| happening.judge(&mut troubles)).collect();
    let rules = if news.is_empty() { Vec::new() } else { db.list_all(&Filter::all(project, Kind::AlertRule)).await? };

    let mut notices = Vec::new();
    for rule in rules {
        let spec = rule.parse_spec::<AlertRuleSpec>();
        let Ok(spec) = spec.inspect_err(|error| tracing::error!(project, %error, "a rule gets no alerts")) else {
            continue;
        };
        for alert in news.iter().filter(|news| news.concerns(&spec)).map(|news| news.alert.under(project, &rule)) {
            notices.extend(spec.targets.iter().map(|target| Notice {
                rule: rule.name.clone(),
                lane: digest(&[project, &alert.subject, &to_json(target)]),
                alert: outbox::queued(&alert, target, &spec.targets),
                target: to_json(target),
            }));
        }
    }
    db.raise_alerts(reading, through, &troubles, &notices).await?;
    Ok(more)
}
