//! `whoami`, `can-i` and `people`.

use clap::{Args, Subcommand};
use outrigger_client::{Question, Reason};
use outrigger_model::{
    kubernetes,
    rights::{Subset, Verb},
    views::{self, Items},
};

use crate::{
    Exit, Scope, Usage,
    output::{Output, age, listing, note, plain, print, table, timestamp},
};

/// Shows whom the server takes you for, and what you may do.
#[derive(Args)]
#[command(after_help = "Example:\n  outrigger whoami")]
pub struct Whoami {
    #[command(flatten)]
    output: Output,
}

/// For kubectl, a subset's users are groups of the cluster.
fn which(verb: &str, subset: &Subset) -> String {
    if verb.parse() != Ok(Verb::Kubectl) {
        return subset.to_string();
    }
    let clusters = Subset { users: Default::default(), ..subset.clone() }.to_string();
    let clusters = if clusters.is_empty() { "all" } else { clusters.as_str() };
    let groups: Vec<_> = subset.users.iter().map(String::as_str).filter(|it| *it != kubernetes::EVERYONE).collect();
    if groups.is_empty() { clusters.to_owned() } else { format!("{clusters} in groups {}", groups.join(",")) }
}

/// One row for each kind and each part of it, with its verbs.
fn rights_table(rights: &[views::Right]) -> String {
    let mut rows = Vec::<[String; 3]>::new();
    for right in rights {
        let mut parts: Vec<_> = right.only.iter().map(|subset| which(&right.verb, subset)).collect();
        parts.extend(parts.is_empty().then(|| "all".into()));
        for which in parts {
            match rows.iter_mut().find(|[_, on, own]| *on == right.on && *own == which) {
                Some([verbs, ..]) => *verbs += &format!(",{}", right.verb),
                None => rows.push([right.verb.clone(), right.on.clone(), which]),
            }
        }
    }
    listing("rights", "VERBS KIND WHICH", rows)
}

impl Whoami {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let known = scope.client()?.who_am_i().await?;
        scope.check_project(&known.token.project)?;
        let own = views::Identity {
            token: known.token.into(),
            gateway: known.endpoints.gateway,
            roles: known.roles,
            groups: known.groups,
            projects: known.projects,
            rights: known.rights.into_iter().map(Into::into).collect(),
        };
        let token = &own.token;
        let facts = [
            ("User:", token.user.clone()),
            ("Groups:", own.groups.join(", ")),
            ("Token:", if token.sign_in { String::new() } else { format!("{} {}", token.id, token.name) }),
            ("Project:", token.project.clone()),
            ("Cluster:", token.cluster.clone()),
            ("Roles:", if own.roles.is_empty() { "none".into() } else { own.roles.join(", ") }),
            ("Expires:", token.expires_at.map_or("never".into(), |at| format!("{:.0}, in {}", at.0, age(at.0)))),
            ("Projects:", if own.projects.len() > 1 { own.projects.join(", ") } else { String::new() }),
        ];
        let facts =
            facts.into_iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| [name.to_owned(), value]);
        self.output.print(&own, || format!("{}\n{}", table(facts), rights_table(&own.rights)))
    }
}

/// Prints yes and exits 0 if you may do something. Otherwise it prints no, says why, and exits 1.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  outrigger can-i start job/backup\n  outrigger can-i run machine/till-4 --user kiosk"
)]
pub struct CanI {
    /// get, logs, start, run, cancel, apply, delete, approve, call, use, ssh, kubectl or expose.
    verb: String,
    /// KIND/NAME; or KIND, which asks about all of them; or audit, status, usage or tokens.
    #[arg(value_name = "KIND/NAME")]
    target: String,
    /// For run and ssh: the user of the machine [default: every one]
    #[arg(long)]
    user: Option<String>,
}

impl CanI {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let (on, name) = self.target.split_once('/').unwrap_or((&self.target, ""));
        if self.target.ends_with('/') {
            return Err(Usage("the name is empty; give one, or leave the slash out".into()).into());
        }
        let mut question = Question::default();
        (question.verb, question.on, question.name, question.user) =
            (self.verb, on.into(), name.into(), self.user.unwrap_or_default());
        (question.cluster, question.namespace) =
            (scope.cluster.clone().unwrap_or_default(), scope.namespace.clone().unwrap_or_default());
        match scope.client()?.why_not(question).await {
            Ok(None) => Ok(print("yes\n")?),
            Ok(Some(why)) => {
                print("no\n")?;
                note(why);
                Err(Exit(1).into())
            }
            // A question that is wrong must not pass for a no.
            Err(error) if error.reason() == Some(Reason::Invalid) => Err(Usage(error.to_string()).into()),
            Err(error) => Err(error.into()),
        }
    }
}

/// Lists the people who sign in, and signs one out.
#[derive(Subcommand)]
#[command(after_help = "Example:\n  outrigger people list")]
pub enum People {
    /// Lists those who have signed in within 30 days, or whom a token acts as.
    #[command(after_help = "Example:\n  outrigger people list")]
    List {
        #[command(flatten)]
        output: Output,
    },
    /// Ends all of a person's sign-ins at once, and revokes the tokens that act as them. For an owner of the default project it covers every project, unless --project names one.
    #[command(after_help = "Example:\n  outrigger people sign-out ana@example.com")]
    SignOut {
        /// Their email address.
        email: String,
        /// Leaves the tokens that act as them working.
        #[arg(long)]
        keep_tokens: bool,
    },
}

fn row(person: &outrigger_client::Person) -> [String; 6] {
    let seen = timestamp(person.last_seen_at).map(age).unwrap_or_default();
    [
        person.email.clone(),
        person.roles.join(","),
        person.sign_ins.to_string(),
        person.tokens.to_string(),
        seen,
        person.groups.join(","),
    ]
    .map(|cell| if cell.is_empty() { "-".into() } else { cell })
}

impl People {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let client = scope.client()?;
        match self {
            Self::List { output } => {
                let people = client.people().await?;
                let table =
                    || listing("people", "EMAIL ROLES SIGN-INS TOKENS LAST-SEEN GROUPS", people.iter().map(row));
                output.print(&Items::<views::Person>::from_iter(people.clone()), table)
            }
            Self::SignOut { email, keep_tokens } => {
                let ended = client.sign_out(&email, keep_tokens).await?;
                print(format!(
                    "{}: {} sign-ins ended, {} tokens revoked\n",
                    plain(&email),
                    ended.sign_ins,
                    ended.tokens
                ))?;
                if ended.tokens_left > 0 {
                    note(format_args!("Tokens that still act as them: {}", ended.tokens_left));
                }
                Ok(())
            }
        }
    }
}
