//! The flags that every command can be given. Each is honoured or refused, and never dropped.

use clap::{ArgMatches, Args, parser::ValueSource};
use outrigger_client::{Client, Config, Filter, Kind, Reason, Reference};
use outrigger_model::{DEFAULT_CLUSTER, DEFAULT_NAMESPACE};

use crate::{Usage, commands::context::Contexts};

#[derive(Args)]
#[command(next_help_heading = "Scope")]
pub struct Scope {
    /// The project [default: the token's own]
    #[arg(long, global = true)]
    pub project: Option<String>,
    /// The cluster [default: all, for reading; local, for writing]
    #[arg(long, global = true)]
    pub cluster: Option<String>,
    /// The namespace, for kinds that have one [default: all, for reading; default, for writing]
    #[arg(long, global = true)]
    pub namespace: Option<String>,
    /// The server and token to use, as `context list` names them [default: the current one]
    #[arg(long, global = true, value_name = "NAME", value_parser = outrigger_agent::parse_name)]
    pub context: Option<String>,
    /// The command's own span.
    #[arg(skip)]
    pub traceparent: String,
}

/// kubectl's short flags, for the commands that read. They cannot be global, since `-n` means another thing to `run`.
#[derive(Args)]
pub struct Namespaces {
    // It has the id of the global flag, so clap gives both the same value.
    /// Only those of this namespace [default: all]
    #[arg(short = 'n', long)]
    namespace: Option<String>,
    /// Those of all namespaces, as is the default.
    #[arg(short = 'A', long)]
    all_namespaces: bool,
}

impl Namespaces {
    pub fn check(&self) -> Result<(), Usage> {
        if self.all_namespaces && self.namespace.is_some() {
            return Err(Usage("give --namespace or --all-namespaces, not both".into()));
        }
        Ok(())
    }
}

/// Which of them a command honours. One that is not listed takes none.
fn honoured(command: &str) -> &'static [&'static str] {
    match command {
        "apply" | "get" | "describe" | "delete" | "label" | "wait" | "watch" | "plan" | "approve" | "reject"
        | "reconcile" | "receipts export" | "state pull" | "state push" | "state list" | "operator manifests"
        | "can-i" | "diff" => &["context", "project", "cluster", "namespace"],
        "run" | "ssh" | "cp" | "replay" | "logs" | "cancel" | "retry" | "ping" | "refresh" | "drain" | "revoke"
        | "top" | "rename" | "upgrade" | "restart" | "token create" | "token list" | "join-token create"
        | "join-token list" | "artifacts list" | "artifacts get" => &["context", "project", "cluster"],
        "alert test" | "secret set" | "token revoke" | "join-token revoke" | "forward" | "open" | "usage" | "audit"
        | "status" | "receipts key" | "restore confirm" | "login" | "whoami" | "people list" | "people sign-out" => {
            &["context", "project"]
        }
        "ssh-config" | "ssh-helper" | "doctor" | "logout" | "release add" | "release list" | "release delete" => {
            &["context"]
        }
        "kubeconfig" => &["context", "project", "namespace"],
        "kubectl-credential" => &["context", "project"],
        "import crontab" => &["project", "cluster"],
        "operator run" => &["cluster"],
        _ => &[],
    }
}

/// An unset variable in a script must not widen what a command does.
fn refuse_empty(command: &clap::Command, matches: &ArgMatches) -> Result<(), Usage> {
    // What follows `--` is another program's.
    for argument in command.get_arguments().filter(|argument| !argument.is_last_set()) {
        let id = argument.get_id().as_str();
        let mut values = matches.get_raw(id).into_iter().flatten();
        if matches.value_source(id) == Some(ValueSource::CommandLine)
            && values.any(|value| value.as_encoded_bytes().trim_ascii().is_empty())
        {
            let name = argument.get_long().map_or_else(|| format!("the {id}"), |long| format!("--{long}"));
            return Err(Usage(format!("{name} is empty; give it a value, or leave it out")));
        }
    }
    Ok(())
}

impl Scope {
    /// Refuses an empty value of any argument, and a flag of these that the command would not honour.
    pub fn check(&self, mut command: &clap::Command, mut matches: &ArgMatches) -> Result<(), Usage> {
        let mut path = Vec::new();
        refuse_empty(command, matches)?;
        while let Some((name, inner)) = matches.subcommand()
            && let Some(subcommand) = command.find_subcommand(name)
        {
            (command, matches) = (subcommand, inner);
            refuse_empty(command, matches)?;
            path.push(name);
        }
        let path = path.join(" ");
        let flags = [
            ("project", &self.project),
            ("cluster", &self.cluster),
            ("namespace", &self.namespace),
            ("context", &self.context),
        ];
        match flags.iter().find(|(name, value)| value.is_some() && !honoured(&path).contains(name)) {
            Some((name, _)) => Err(Usage(format!("`outrigger {path}` does not take --{name}; leave it out"))),
            None => Ok(()),
        }
    }

    pub fn client(&self) -> anyhow::Result<Client> {
        let config = match &self.context {
            Some(name) => Contexts::find().read(name)?,
            None => Config::load()?,
        };
        Ok(Client::new(config)?.in_project(self.project.clone().unwrap_or_default()).in_trace(&self.traceparent))
    }

    /// For calls that name no project, and so always mean the token's own.
    pub async fn client_of_own_project(&self) -> anyhow::Result<Client> {
        let client = self.client()?;
        if self.project.is_some() {
            self.check_project(&client.who_am_i().await?.token.project)?;
        }
        Ok(client)
    }

    pub fn check_project(&self, own: &str) -> anyhow::Result<()> {
        match &self.project {
            Some(named) if named != own => anyhow::bail!("this token belongs to project {own}, not {named:?}"),
            _ => Ok(()),
        }
    }

    /// For calls that name a resource and no cluster: it must be in the one that was given.
    pub async fn client_for(&self, kind: Kind, name: &str) -> anyhow::Result<Client> {
        let client = self.client()?;
        if self.cluster.is_some() {
            client.get(&self.filter(kind).named(name)).await?;
        }
        Ok(client)
    }

    pub fn filter(&self, kind: Kind) -> Filter {
        Filter::new(kind)
            .cluster(self.cluster.clone().unwrap_or_default())
            .namespace(self.namespace.clone().unwrap_or_default())
    }

    /// A write means one place, as in `apply`, and never finds its target in another.
    pub async fn to_write(&self, client: &Client, kind: Kind, name: &str) -> anyhow::Result<Reference> {
        if !kind.is_namespaced() || matches!(kind, Kind::Mirrored(_)) {
            return Ok(self.filter(kind).named(name));
        }
        let cluster = match &self.cluster {
            Some(cluster) => cluster.clone(),
            None => Some(client.who_am_i().await?.token.cluster)
                .filter(|own| !own.is_empty())
                .unwrap_or(DEFAULT_CLUSTER.into()),
        };
        let namespace = self.namespace.as_deref().unwrap_or(DEFAULT_NAMESPACE);
        let reference = Filter::new(kind).cluster(&cluster).namespace(namespace).named(name);
        if !client.get(&reference).await.is_err_and(|error| error.reason() == Some(Reason::NotFound)) {
            return Ok(reference);
        }
        let elsewhere = match client.get(&Reference::new(kind, name)).await {
            Ok(found) if found.metadata.namespace == DEFAULT_NAMESPACE => {
                format!("; there is one with --cluster {}", found.metadata.cluster)
            }
            Ok(found) => {
                format!(
                    "; there is one with --cluster {} --namespace {}",
                    found.metadata.cluster, found.metadata.namespace
                )
            }
            Err(error) if error.reason() == Some(Reason::Ambiguous) => format!("; {error}"),
            Err(_) => String::new(),
        };
        anyhow::bail!(
            "there is no {} named {name:?} in cluster {cluster}, namespace {namespace}{elsewhere}",
            kind.singular()
        )
    }
}
