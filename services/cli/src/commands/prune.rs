//! `prune`.

use std::{
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::ensure;
use clap::Args;
use outrigger_db::prune;
use outrigger_model::Duration;

use super::{migrate, search::moment};
use crate::output::print;

/// Deletes old audit entries and receipts, of all projects. No service may, so this connects to the database as `migrate` does.
///
/// The last receipt of each architecture stays, and what stays still verifies.
#[derive(Args)]
#[command(after_help = "Example:\n  outrigger prune --audit 400d --receipts 400d --dry-run")]
#[command(group = clap::ArgGroup::new("what").required(true).multiple(true))]
pub struct Prune {
    /// Deletes the audit entries from before then: a duration ago, a date or a time, of a day ago at least.
    #[arg(long, value_name = "T", group = "what", value_parser = Cutoff::parse)]
    audit: Option<Cutoff>,
    /// The same, for receipts.
    #[arg(long, value_name = "T", group = "what", value_parser = Cutoff::parse)]
    receipts: Option<Cutoff>,
    /// Counts them, and deletes nothing.
    #[arg(long)]
    dry_run: bool,
    /// As for `migrate` [default: migrate.toml beside the CLI's config]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(Clone, Copy)]
pub enum Cutoff {
    Ago(Duration),
    At(SystemTime),
}

/// For clap. Whoever writes 6m for six months must not lose all.
pub fn parse_age(text: &str) -> Result<Duration, String> {
    let age: Duration = text.parse()?;
    if age < Duration::from_secs(86_400) {
        Err("it must be 1d at least; m is minutes, and six months are 180d".into())
    } else {
        Ok(age)
    }
}

impl Cutoff {
    fn parse(text: &str) -> Result<Self, String> {
        if text.parse::<Duration>().is_ok() { parse_age(text).map(Self::Ago) } else { moment(text).map(Self::At) }
    }
}

/// Gives how many audit entries and receipts it deleted, or would.
pub async fn prune(config: Option<&Path>, cutoffs: [Option<Cutoff>; 2], dry_run: bool) -> anyhow::Result<[i64; 2]> {
    let owner = migrate::Config::load(config)?.owner()?;
    let now = prune::now(&owner).await?;
    let [audit, receipts] = cutoffs.map(|cutoff| match cutoff? {
        Cutoff::Ago(age) => Some(now - age.get()),
        Cutoff::At(time) => Some(time),
    });
    let latest = now - std::time::Duration::from_secs(86_400);
    ensure!(
        audit.max(receipts) <= Some(latest),
        "the time must be a day ago at least, by the database's clock; nothing was deleted"
    );
    let mut counts = [0, 0];
    if let Some(before) = audit {
        counts[0] = prune::audit(&owner, before, dry_run).await?;
    }
    if let Some(before) = receipts {
        counts[1] = prune::receipts(&owner, before, dry_run).await?;
    }
    Ok(counts)
}

impl Prune {
    pub async fn execute(self) -> anyhow::Result<()> {
        let config = self.config.or_else(migrate::usual_config);
        let [entries, receipts] = prune(config.as_deref(), [self.audit, self.receipts], self.dry_run).await?;
        let verb = if self.dry_run { "would delete" } else { "deleted" };
        Ok(print(format!("{verb} {entries} audit entries and {receipts} receipts\n"))?)
    }
}
