//! `run`, and the commands for a run that exists.

mod cancel;
mod children;
mod exact;
mod existing;
mod follow;
mod lines;
mod rollout;
mod stdin;
pub mod steps;
mod surprises;
mod workflow;

pub use cancel::Cancel;
use clap::Args;
pub use existing::{Logs, Retry};
use outrigger_agent::parse_label;
use outrigger_client::{Kind, NewRun};
use outrigger_model::{Duration, kinds::ParameterValues, parse_spec};
use serde_json::{Value, json};

use self::follow::Attendance;
use crate::{Scope, Usage};

/// Runs a command, a stored job or a workflow, streams its output, and exits with its code. Ctrl-C or SIGTERM cancels it.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  outrigger run -- uname -a\n  outrigger run --on gpu=true --timeout 10m -- nvidia-smi\n  outrigger run --all --max-parallel 5 -- df -h /\n  outrigger run job/restart-till --param TILL=till-4\n  outrigger run workflow/backup"
)]
pub struct Run {
    /// A stored job to start, in place of a command; or workflow/NAME.
    #[arg(value_name = "job/NAME", required_unless_present_any = ["command", "handler"])]
    job: Option<String>,
    /// A value for one of the parameters of the job or workflow.
    #[arg(long = "param", value_name = "K=V", value_parser = pair, requires = "job")]
    parameters: Vec<(String, String)>,
    /// A function of a worker of your own to call, in place of a command.
    #[arg(long, value_name = "NAME", conflicts_with_all = ["job", "command"])]
    handler: Option<String>,
    /// What the handler is given.
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Value>(text))]
    input: Option<Value>,
    /// Runs it on every machine that matches. Each line of output carries its machine's name.
    #[arg(long)]
    all: bool,
    /// With --all: on how many machines it may be under way at once [default: all]
    #[arg(long, value_name = "N")]
    max_parallel: Option<u32>,
    /// With --all: once this many have failed, no other starts [default: no limit]
    #[arg(long, value_name = "N")]
    max_failures: Option<u32>,
    /// With --all: what becomes of a machine that is offline or drained. Unless skip is given, one that is skipped makes it exit 1. [default: skip]
    #[arg(long, value_parser = ["skip", "wait", "fail"], ignore_case = true)]
    offline: Option<String>,
    /// Higher runs first [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    priority: Option<i32>,
    /// The machine to run on.
    #[arg(long, value_name = "NAME")]
    machine: Option<String>,
    /// A label that the machine must have.
    #[arg(long, value_name = "K=V", value_parser = parse_label)]
    on: Vec<(String, String)>,
    /// Any machine will do. A run that names a secret needs this, or another choice, once there are several.
    #[arg(long, conflicts_with_all = ["machine", "on"])]
    anywhere: bool,
    /// A variable to set.
    #[arg(long, value_name = "K=V", value_parser = pair)]
    env: Vec<(String, String)>,
    /// A variable to set to the value of a secret. The output shows *** in place of that.
    #[arg(long = "secret", value_name = "VAR=NAME", value_parser = pair)]
    secrets: Vec<(String, String)>,
    /// The user to run as, whom the agent's --run-as must name.
    #[arg(long)]
    user: Option<String>,
    /// A label to give the run.
    #[arg(long = "label", value_name = "K=V", value_parser = parse_label)]
    labels: Vec<(String, String)>,
    /// The directory to run in [default: the home of the job's user]
    #[arg(long, value_name = "DIR")]
    working_dir: Option<String>,
    /// How long each attempt may take, like 90s or 1h30m.
    #[arg(long, value_name = "D")]
    timeout: Option<Duration>,
    /// How many attempts to make at most.
    #[arg(long, value_name = "N")]
    attempts: Option<u32>,
    /// The same key gives the same run, and starts no second one. With another command it is refused.
    #[arg(long)]
    key: Option<String>,
    #[command(flatten)]
    attendance: Attendance,
    /// The program and its arguments. No shell reads them.
    #[arg(last = true, value_name = "CMD")]
    command: Vec<String>,
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned())).ok_or("write it as KEY=VALUE")
}

impl Run {
    /// What the flags say, as a spec or as a patch for a job's.
    fn patch(&self, scope: &Scope) -> Value {
        let mut spec = json!({});
        let mut set = |path: &[&str], value: Value| {
            if !value.is_null() {
                *path.iter().fold(&mut spec, |parent, key| &mut parent[*key]) = value;
            }
        };
        set(&["placement", "machine"], json!(self.machine));
        set(&["placement", "cluster"], json!(scope.cluster));
        self.on.iter().for_each(|(key, value)| set(&["placement", "labels", key], json!(value)));
        self.env.iter().for_each(|(key, value)| set(&["env", key], json!(value)));
        self.secrets.iter().for_each(|(key, value)| set(&["secrets", key], json!(value)));
        set(&["handler"], json!(self.handler));
        set(&["input"], json!(self.input));
        set(&["rollout"], json!(self.all.then(|| json!({}))));
        set(&["rollout", "maxParallel"], json!(self.max_parallel));
        set(&["rollout", "maxFailures"], json!(self.max_failures));
        set(&["rollout", "offline"], json!(self.offline.as_deref().map(str::to_lowercase)));
        set(&["priority"], json!(self.priority));
        set(&["user"], json!(self.user));
        set(&["workingDir"], json!(self.working_dir));
        set(&["timeout"], json!(self.timeout));
        set(&["retry", "attempts"], json!(self.attempts));
        if self.anywhere {
            // In a patch, null takes away what the job chose.
            spec["placement"] = json!({"anywhere": true, "cluster": scope.cluster, "machine": null});
            if self.job.is_some() {
                spec["placement"]["labels"] = Value::Null;
            }
        }
        spec
    }

    /// The first flag that would change a spec.
    fn overriding_flag(&self, scope: &Scope) -> Option<&'static str> {
        let flags = [
            ("input", self.input.is_some()),
            ("all", self.all),
            ("max-parallel", self.max_parallel.is_some()),
            ("max-failures", self.max_failures.is_some()),
            ("offline", self.offline.is_some()),
            ("priority", self.priority.is_some()),
            ("machine", self.machine.is_some()),
            ("cluster", scope.cluster.is_some()),
            ("on", !self.on.is_empty()),
            ("anywhere", self.anywhere),
            ("env", !self.env.is_empty()),
            ("secret", !self.secrets.is_empty()),
            ("user", self.user.is_some()),
            ("working-dir", self.working_dir.is_some()),
            ("timeout", self.timeout.is_some()),
            ("attempts", self.attempts.is_some()),
        ];
        flags.into_iter().find_map(|(flag, is_given)| is_given.then_some(flag))
    }

    fn submission(&self, scope: &Scope) -> Result<NewRun, Usage> {
        if let Some((key, _)) =
            self.on.iter().find(|(key, value)| self.on.iter().any(|other| other.0 == *key && other.1 != *value))
        {
            return Err(Usage(format!("--on gives {key} two values, and a machine must have all that it gives")));
        }
        let parameters: ParameterValues = self.parameters.iter().cloned().collect();
        if let Some((name, _)) = self.parameters.iter().find(|(name, value)| parameters[name] != *value) {
            return Err(Usage(format!("--param gives {name} two values")));
        }
        let mut spec = self.patch(scope);
        let stored = self.job.as_deref().map(|given| {
            let (kind, name) = given.split_once('/').filter(|(_, name)| self.command.is_empty() && !name.is_empty())?;
            Some((kind.parse::<Kind>().ok()?, name))
        });
        let run = match stored {
            None if !self.all && spec.get("rollout").is_some() => {
                return Err(Usage("--max-parallel, --max-failures and --offline go with --all".into()));
            }
            None => {
                spec["command"] = json!(self.command);
                NewRun::new(&parse_spec(&spec.to_string()).map_err(|invalid| Usage(invalid.to_string()))?)
            }
            Some(Some((Kind::Job, job))) => NewRun::of_job(job, &spec),
            Some(Some((Kind::Workflow, name))) => match self.overriding_flag(scope) {
                Some(flag) => {
                    return Err(Usage(format!(
                        "a workflow runs as it is stored, so it takes no --{flag}; give it values with --param"
                    )));
                }
                None => NewRun::of_workflow(name),
            },
            Some(_) => {
                return Err(Usage(
                    "give job/NAME, workflow/NAME, or a command after \"--\", as in `outrigger run -- uname -a`".into(),
                ));
            }
        };
        let run = run.parameters(parameters).followed(self.attendance.follows());
        Ok(run.labels(self.labels.iter().cloned().collect()).key(self.key.clone().unwrap_or_default()))
    }

    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let (submission, client) = (self.submission(scope)?, scope.client()?);
        self.attendance.attend(&client, client.submit(submission)).await
    }
}
