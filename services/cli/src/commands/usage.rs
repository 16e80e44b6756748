//! `usage`.

use clap::{Args, ValueEnum};
use outrigger_client::UsageTotal;
use outrigger_model::{
    Duration,
    views::{self, Items},
};

use crate::{
    Scope,
    output::{Output, listing},
};

/// Shows what callers have used through the gateway: requests, tokens, errors, and the mean time to a first token.
#[derive(Args)]
#[command(after_help = "Examples:\n  outrigger usage\n  outrigger usage --by model --since 24h")]
pub struct Usage {
    /// What to sum by.
    #[arg(long, value_enum, default_value_t = By::Token, ignore_case = true)]
    by: By,
    /// Only from the start of the hour that this long ago falls in [default: all that is kept]
    #[arg(long, value_name = "D")]
    since: Option<Duration>,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum By {
    Token,
    Model,
    Provider,
}

impl Usage {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let (by, headings) = match self.by {
            By::Token => ("token", "TOKEN NAME"),
            By::Model => ("model", "MODEL"),
            By::Provider => ("provider", "PROVIDER"),
        };
        let totals = scope.client()?.usage(by, self.since.map(Duration::get)).await?;
        let items = totals.iter().map(|total| views::Usage::new(by, total.clone())).collect();
        let row = |total: &UsageTotal| {
            let names = [&total.key, &total.name].map(|name| if name.is_empty() { "-".into() } else { name.clone() });
            let counts =
                [total.requests, total.input_tokens, total.output_tokens, total.errors].map(|count| count.to_string());
            let first =
                total.first_token_us.checked_div(total.streams).map_or("-".into(), |us| format!("{}ms", us / 1000));
            names.into_iter().take(headings.split(' ').count()).chain(counts).chain([first]).collect::<Vec<_>>()
        };
        let table = || {
            listing(
                "requests",
                &format!("{headings} REQUESTS INPUT-TOKENS OUTPUT-TOKENS ERRORS FIRST-TOKEN"),
                totals.iter().map(row),
            )
        };
        self.output.print(&Items { items }, table)
    }
}
