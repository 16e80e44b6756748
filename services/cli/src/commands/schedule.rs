//! `schedule preview`.

use anyhow::anyhow;
use clap::Subcommand;
use jiff::{Timestamp, civil::DateTime, tz::TimeZone};
use outrigger_model::cron::{self, Rule};
use serde_json::json;

use crate::{Usage, output::Output};

/// Works with cron rules. It needs no server.
#[derive(Subcommand)]
#[command(after_help = "Example:\n  outrigger schedule preview @daily")]
pub enum Schedule {
    /// Prints a rule's next due times, one a line.
    #[command(
        after_help = "Example:\n  outrigger schedule preview '30 2 * * *' --tz Europe/Berlin --after 2027-03-27 -n 3"
    )]
    Preview {
        /// Five fields as in crontab(5), six with the seconds first, or a name such as @daily.
        rule: String,
        /// The rule's time zone.
        #[arg(long, value_name = "ZONE", default_value = "UTC", value_parser = cron::zone)]
        tz: TimeZone,
        /// An RFC 3339 time, or a date or a time in the rule's zone [default: now]
        #[arg(long, value_name = "TIME")]
        after: Option<String>,
        /// How many.
        #[arg(short = 'n', value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..=100_000))]
        count: u32,
        #[command(flatten)]
        output: Output,
    },
}

impl Schedule {
    pub fn execute(self) -> anyhow::Result<()> {
        let Self::Preview { rule, tz, after, count, output } = self;
        let read = |text: &str| {
            let time = text.parse().or_else(|_| tz.to_timestamp(text.parse::<DateTime>()?));
            time.map_err(|_| Usage(format!("--after {text:?} is not a time; write it like 2027-03-27T12:00:00Z")))
        };
        let after = after.as_deref().map_or_else(|| Ok(Timestamp::now()), read)?;
        let rule = Rule::parse(&rule, tz.clone()).map_err(|why| anyhow!(why))?;
        let show = |time: Timestamp| match tz.to_offset(time) {
            offset if offset.is_zero() => time.to_string(),
            offset => time.display_with_offset(offset).to_string(),
        };
        let times: Vec<_> = rule.after(after).take(count as usize).map(show).collect();
        output.print(&json!({"items": times}), || times.iter().flat_map(|time| [time, "\n"]).collect())
    }
}
