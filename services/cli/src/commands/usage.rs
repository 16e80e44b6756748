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

impl By {
    /// What a row is called. One with no key sums the requests that had none.
    fn label(self, key: &str) -> &str {
        match self {
            _ if !key.is_empty() => key,
            Self::Token => "(public)",
            Self::Model => "(no model)",
            Self::Provider => "(no provider)",
        }
    }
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
            let names = [self.by.label(&total.key), if total.name.is_empty() { "-" } else { total.name.as_str() }]
                .map(str::to_owned);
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

#[cfg(test)]
mod tests {
    use super::By;

    #[test]
    fn a_row_with_no_key_says_what_it_sums() {
        assert_eq!(
            [By::Token, By::Model, By::Provider].map(|by| by.label("")),
            ["(public)", "(no model)", "(no provider)"]
        );
        assert_eq!(By::Model.label("llama"), "llama");
    }
}
