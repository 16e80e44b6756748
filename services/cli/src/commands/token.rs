//! `token` and `revoke`.

use clap::{Args, Subcommand};
use outrigger_client::NewToken;
use outrigger_model::{
    Duration,
    views::{self, Budget, Items, Rate},
};

use super::handover::{Made, or_revoke};
use crate::{
    Scope,
    output::{Output, age, listing, note, print, timestamp},
};

const DAY_MS: u64 = 86_400_000;

/// Makes, lists and revokes API tokens.
#[derive(Subcommand)]
#[command(after_help = "Example:\n  outrigger token create --role editor --name ci --ttl 90d")]
pub enum Token {
    /// Prints a new token, once. With --cluster it sees and changes only that cluster.
    #[command(
        after_help = "Examples:\n  outrigger token create --role viewer --name dashboard\n  outrigger token create --role caller --model smollm2 --rate 60/m --budget 5000000/30d\n  outrigger token create --role owner --project shop"
    )]
    Create {
        /// viewer, approver, editor, owner, caller, operator, or the name of a Role.
        #[arg(long, required_unless_present = "user")]
        role: Option<String>,
        /// A person whom it acts as. With no --role, it has the roles that are bound to this address.
        #[arg(long, value_name = "EMAIL")]
        user: Option<String>,
        /// For people, and for the audit log.
        #[arg(long)]
        name: Option<String>,
        /// How long it lasts [default: until it is revoked]
        #[arg(long, value_name = "D")]
        ttl: Option<Duration>,
        /// For a caller's: a model that it may use. It then works only under /v1/. [default: all]
        #[arg(long = "model", value_name = "M")]
        models: Vec<String>,
        /// For a caller's: a provider that it may use, or machine/NAME:PORT. [default: every provider but the tcp:// and udp:// ones]
        #[arg(long = "provider", value_name = "P")]
        providers: Vec<String>,
        /// For a caller's: how many requests it may make, as in 60/m, 5/s or 1000/24h [default: no limit]
        #[arg(long, value_name = "N/PERIOD")]
        rate: Option<Rate>,
        /// For a caller's: how many input and output tokens it may use, as in 5000000/30d [default: no limit]
        #[arg(long, value_name = "N/PERIOD")]
        budget: Option<Budget>,
        #[command(flatten)]
        output: Output,
    },
    /// Lists the project's tokens.
    #[command(after_help = "Example:\n  outrigger token list")]
    List {
        #[command(flatten)]
        output: Output,
    },
    /// Revokes a token, and the lesser ones that it was traded for.
    #[command(after_help = "Example:\n  outrigger token revoke 3f9c1a7be02d4c55")]
    Revoke {
        /// As `list` shows it.
        id: String,
    },
}

fn row(token: &outrigger_client::Token) -> [String; 11] {
    let expires = match (token.revoked_at, timestamp(token.expires_at)) {
        (Some(_), _) => "revoked".to_owned(),
        (None, Some(at)) if at < jiff::Timestamp::now() => "expired".to_owned(),
        _ if token.held => "held".to_owned(),
        (None, Some(at)) => format!("in {}", age(at)),
        (None, None) => "never".to_owned(),
    };
    let created = timestamp(token.created_at).map(age).unwrap_or_default();
    let used = timestamp(token.last_used_at).map_or("never".into(), age);
    let limits = token.limits.clone().unwrap_or_default();
    let period = match limits.budget_period_ms {
        millis if millis.is_multiple_of(DAY_MS) => format!("{}d", millis / DAY_MS),
        millis => Duration::from_millis(millis).to_string(),
    };
    let spent = if limits.budget == 0 { String::new() } else { format!("{}/{}/{period}", token.spent, limits.budget) };
    let only = [limits.providers, limits.models].concat().join(",");
    [
        &token.id,
        &token.name,
        &token.role,
        &token.cluster,
        &expires,
        &created,
        &token.pepper,
        &only,
        &token.user,
        &used,
        &spent,
    ]
    .map(|cell| if cell.is_empty() { "-".into() } else { cell.clone() })
}

impl Token {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let client = scope.client()?;
        match self {
            Self::Create { role, user, name, ttl, models, providers, rate, budget, output } => {
                let mut new = NewToken::of_role(role.unwrap_or_default());
                (new.providers, new.user) = (providers, user.unwrap_or_default());
                (new.models, new.rate) = (models, rate.map(|Rate { count, period }| (count, period.get())));
                new.budget = budget.map(|Budget { tokens, period }| (tokens, period.get()));
                (new.name, new.cluster, new.ttl) =
                    (name.unwrap_or_default(), scope.cluster.clone().unwrap_or_default(), ttl.map(Duration::get));
                let (token, secret) = client.create_token(new).await?;
                let data = views::Token { token: Some(secret.clone()), ..token.into() };
                let printed = output.print(&data, || format!("{secret}\n"));
                or_revoke(&client, &[Made::Token(data.id.clone())], printed).await?;
                note(format_args!("Token {} is not shown again.", data.id));
                Ok(())
            }
            Self::List { output } => {
                let mut tokens = client.tokens().await?;
                tokens.retain(|token| scope.cluster.as_ref().is_none_or(|cluster| *cluster == token.cluster));
                let table = || {
                    listing(
                        "tokens",
                        "ID NAME ROLE CLUSTER EXPIRES AGE PEPPER ONLY USER LAST-USED SPENT/BUDGET",
                        tokens.iter().map(row),
                    )
                };
                output.print(&Items::<views::Token>::from_iter(tokens.clone()), table)
            }
            Self::Revoke { id } => {
                client.revoke_token(&id).await?;
                Ok(print(format!("token/{id} revoked\n"))?)
            }
        }
    }
}

/// Ends a machine's streams, and refuses it from now on. Its runs are lost, and its agent stops their jobs.
#[derive(Args)]
#[command(after_help = "Example:\n  outrigger revoke berlin-1")]
pub struct Revoke {
    /// The machine's name.
    #[arg(value_parser = super::name_of(outrigger_client::Kind::Machine))]
    machine: String,
}

impl Revoke {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let machine = &self.machine;
        scope.client_for(outrigger_client::Kind::Machine, machine).await?.revoke_machine(machine).await?;
        Ok(print(format!("machine/{machine} revoked\n"))?)
    }
}
