//! `join-token`.

use clap::Subcommand;
use outrigger_client::NewJoinToken;
use outrigger_model::{
    Duration,
    views::{self, Items},
};

use super::handover::{Made, or_revoke};
use crate::{
    Scope, Usage,
    output::{Output, age, listing, note, print, timestamp},
};

/// Makes, lists and revokes the tokens that machines join with.
#[derive(Subcommand)]
#[command(after_help = "Example:\n  outrigger join-token create --cluster berlin > token.txt")]
pub enum JoinToken {
    /// Prints one string with all that a machine needs to join a cluster. --cluster has no default here, and is needed unless --replace is given.
    #[command(
        after_help = "Example:\n  outrigger join-token create --cluster berlin --label role=till --allow-label floor --ttl 24h --uses 40 > token.txt"
    )]
    Create {
        /// How long it can be used.
        #[arg(long, value_name = "D", default_value = "1h")]
        ttl: Duration,
        /// How many machines can join with it.
        #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
        uses: u32,
        /// A label that its machines get.
        #[arg(long = "label", value_name = "K=V", value_parser = outrigger_agent::parse_label)]
        labels: Vec<(String, String)>,
        /// The key of a label that its machines may set themselves. A join with any other is refused.
        #[arg(long = "allow-label", value_name = "K")]
        allowed_labels: Vec<String>,
        /// For a machine that has been installed anew: its one machine takes this one's name, cluster and labels, and this one is then revoked. Of a deleted machine it takes the name.
        #[arg(long, value_name = "MACHINE", value_parser = outrigger_agent::parse_name)]
        replace: Option<String>,
        /// Prints a line to paste on a new machine. It fetches the agent from this server, checks it, joins and installs.
        #[arg(long)]
        print_command: bool,
        #[command(flatten)]
        output: Output,
    },
    /// Lists the join tokens that can still be used.
    #[command(after_help = "Example:\n  outrigger join-token list")]
    List {
        #[command(flatten)]
        output: Output,
    },
    /// Revokes a join token. Machines that have joined with it stay.
    #[command(after_help = "Example:\n  outrigger join-token revoke 3f9c1a7be02d4c55")]
    Revoke {
        /// As `list` shows it.
        id: String,
    },
}

impl JoinToken {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        match self {
            Self::Create { ttl, uses, labels, allowed_labels, replace, print_command, output } => {
                if scope.cluster.is_none() && replace.is_none() {
                    return Err(Usage("name the machines' cluster with --cluster".into()).into());
                }
                let mut new = NewJoinToken::new(scope.cluster.clone().unwrap_or_default());
                new.replaces = replace;
                (new.ttl, new.uses) = (Some(ttl.get()), uses);
                (new.labels, new.allowed_labels) = (labels.into_iter().collect(), allowed_labels);
                let client = scope.client()?;
                if print_command && !client.releases().await?.iter().any(|release| release.is_handed_out) {
                    anyhow::bail!("the server has no agent to hand out; add one with `outrigger release add FILE`");
                }
                let replaced = new.replaces.clone();
                let made = client.invite(new).await?;
                if let Some(name) = replaced {
                    note(format_args!(
                        "If the old agent of {name} is only cut off, it goes on with its jobs and daemons until it hears of this."
                    ));
                }
                let (shown, next) = match print_command {
                    true => {
                        (made.command.clone(), "Paste the line on the machine; flags of `agent enrol` may follow it.")
                    }
                    false => (made.secret.clone(), "On the machine: sudo outrigger-agent enrol < FILE"),
                };
                let data = views::JoinToken::from(made);
                let printed = output.print(&data, || format!("{shown}\n"));
                or_revoke(&client, &[Made::JoinToken(data.id.clone())], printed).await?;
                note(format_args!("Join token {} lasts {ttl}. {next}", data.id));
                Ok(())
            }
            Self::List { output } => {
                let mut tokens = scope.client()?.join_tokens().await?;
                tokens.retain(|token| scope.cluster.as_ref().is_none_or(|cluster| *cluster == token.cluster));
                let row = |token: &outrigger_client::JoinToken| {
                    let given = token.labels.iter().map(|(key, value)| format!("{key}={value}"));
                    let replaced =
                        (!token.replaces.is_empty()).then(|| format!("(those of machine {})", token.replaces));
                    let labels: Vec<_> = given
                        .chain(token.allowed_labels.iter().map(|key| format!("{key}=*")))
                        .chain(replaced)
                        .collect();
                    [
                        token.id.clone(),
                        token.cluster.clone(),
                        token.uses_left.to_string(),
                        if token.held {
                            "held".into()
                        } else {
                            timestamp(token.expires_at).map(age).unwrap_or_default()
                        },
                        if labels.is_empty() { "-".into() } else { labels.join(",") },
                    ]
                };
                output.print(&Items::<views::JoinToken>::from_iter(tokens.clone()), || {
                    listing("join tokens", "ID CLUSTER USES EXPIRES-IN LABELS", tokens.iter().map(row))
                })
            }
            Self::Revoke { id } => {
                scope.client()?.revoke_join_token(&id).await?;
                Ok(print(format!("join-token/{id} revoked\n"))?)
            }
        }
    }
}
