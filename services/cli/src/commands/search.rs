//! The flags that choose runs, and times.

use std::time::SystemTime;

use clap::Args;
use outrigger_client::{Client, Filter, Kind, Reason, Reference, Resource, RunSearch, kinds::Phase};
use outrigger_model::names::{STEP_LABEL, WORKFLOW_LABEL, check_name};

use super::name_of;

const PAGE: usize = 1000;

/// For clap: a time with no offset is this machine's.
pub fn moment(text: &str) -> Result<SystemTime, String> {
    let now = jiff::Timestamp::now().to_zoned_datetime(jiff::tz::TimeZone::system());
    outrigger_model::moment::parse(text, &now)?.try_into().map_err(|_| "that time is out of range".into())
}

/// For clap: the name becomes part of a selector, so it must be only a name.
fn workflow(text: &str) -> Result<String, String> {
    let Ok(name) = name_of(Kind::Workflow)(text);
    check_name(&name)?;
    Ok(name)
}

#[derive(Args)]
#[command(next_help_heading = "Runs")]
pub struct RunFlags {
    /// Only those that were due, or asked for, from then: a duration ago such as 2h or 7d, yesterday, a date or a time.
    #[arg(long, value_name = "T", value_parser = moment)]
    since: Option<SystemTime>,
    /// The same, before then. A date means the start of that day.
    #[arg(long, value_name = "T", value_parser = moment)]
    until: Option<SystemTime>,
    /// Only those in one of these phases, such as Failed,TimedOut,Lost.
    #[arg(long = "phase", value_name = "P", value_delimiter = ',')]
    phases: Vec<Phase>,
    /// Only those that are on this machine, ended on it, or are placed on it by name.
    #[arg(long, value_name = "M", value_parser = name_of(Kind::Machine))]
    machine: Option<String>,
    /// Only this job's.
    #[arg(long, value_name = "J", value_parser = name_of(Kind::Job))]
    job: Option<String>,
    /// Only this workflow's, without the runs of their steps.
    #[arg(long, value_name = "W", value_parser = workflow, conflicts_with_all = ["job", "machine"])]
    workflow: Option<String>,
}

impl RunFlags {
    pub fn search(&self) -> RunSearch {
        let mut search = RunSearch::default();
        (search.since, search.until, search.phases) = (self.since, self.until, self.phases.clone());
        (search.machine, search.job) = (self.machine.clone().unwrap_or_default(), self.job.clone().unwrap_or_default());
        search
    }

    /// The selector that was given, with what these flags add to it.
    pub fn selector(&self, given: Option<&str>) -> String {
        let own = self.workflow.as_ref().map(|name| format!("{WORKFLOW_LABEL}={name},!{STEP_LABEL}"));
        given.into_iter().chain(own.as_deref()).collect::<Vec<_>>().join(",")
    }

    pub fn narrow(&self) -> bool {
        self.search() != RunSearch::default() || self.workflow.is_some()
    }

    /// For a search that found nothing: the job, workflow or machine that it names, if there is no such one.
    pub async fn unknown_name(&self, client: &Client) -> Option<outrigger_client::Error> {
        for (kind, name) in [(Kind::Job, &self.job), (Kind::Workflow, &self.workflow), (Kind::Machine, &self.machine)] {
            if let Some(name) = name
                && let Err(error) = client.get(&Reference::new(kind, name)).await
                && error.reason() == Some(Reason::NotFound)
            {
                return Some(error);
            }
        }
        None
    }
}

/// Up to `limit` resources, with the cursor of the first page and whether there are more.
pub async fn list(
    client: &Client,
    filter: &Filter,
    search: &RunSearch,
    limit: usize,
) -> anyhow::Result<(Vec<Resource>, String, bool)> {
    let mut all = client.search(filter, search, limit.min(PAGE) as u32, None).await?;
    while let Some(after) = all.next.as_ref().filter(|_| all.items.len() < limit) {
        let page = client.search(filter, search, (limit - all.items.len()).min(PAGE) as u32, Some(after)).await?;
        all.items.extend(page.items);
        all.next = page.next;
    }
    Ok((all.items, all.cursor, all.next.is_some()))
}
