//! `import crontab`.

pub mod crontab;

use std::{
    collections::{BTreeMap, HashMap},
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
use clap::{Args, Subcommand};
use jiff::tz::TimeZone;
use outrigger_agent::parse_name;
use outrigger_identity::sha256;
use outrigger_model::{API_VERSION, Kind, cron};
use serde_json::{Value, json};

use self::crontab::{Entry, Line};
use crate::{
    Scope,
    commands::manifests::read_bytes,
    output::{Format, note, plain, print, yaml},
};

/// What cron itself reads, and a job does not.
const NOT_CARRIED: [(&str, &str); 4] = [
    ("MAILTO", "output is not mailed; it is in `outrigger logs`, and an AlertRule can mail failures"),
    ("MAILFROM", "output is not mailed; control's alerts.smtp.from is the sender of alerts"),
    ("RANDOM_DELAY", "it delays nothing; give the jobs schedule.jitter"),
    ("START_HOURS_RANGE", "it limits nothing; put the hours in the rule"),
];
const CUT: &str = r"as in cron, its command ends at the first %, and the rest is its input; for a percent sign, as in date +\%F, write \%";
const DETACHERS: [&str; 4] = ["nohup", "setsid", "screen", "tmux"];
/// Leaves room in a name for a hash and a number.
const NAME_BYTES: usize = 48;
const MAX_LINES: usize = 10_000;

/// Turns what other programs run into manifests. It needs no server.
#[derive(Subcommand)]
#[command(after_help = "Example:\n  crontab -l | outrigger import crontab - --machine berlin-1")]
pub enum Import {
    Crontab(Crontab),
}

/// Prints a Job for each entry of a crontab. If a line cannot be imported, it names that, prints no job and exits 1.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  crontab -l | outrigger import crontab - --machine berlin-1 --user $USER > jobs.yaml\n  outrigger import crontab /etc/crontab --system --machine berlin-1 --tz Europe/Berlin"
)]
pub struct Crontab {
    /// The crontab, or - for stdin.
    file: PathBuf,
    /// What tells it from the other crontabs of this machine and user. `apply --prune` deletes the earlier jobs of that name [default: the file's name]
    #[arg(long, value_name = "NAME", value_parser = parse_name, required_if_eq_all = [("file", "-"), ("anywhere", "true")])]
    name: Option<String>,
    /// The machine that the jobs are to run on.
    #[arg(long, value_name = "NAME", value_parser = parse_name, required_unless_present = "anywhere")]
    machine: Option<String>,
    /// Lets each run go to any machine, in place of --machine. The server then fires them.
    #[arg(long, conflicts_with = "machine")]
    anywhere: bool,
    /// Has the server fire them, as for a machine whose agent is too old to.
    #[arg(long)]
    fired_by_server: bool,
    /// Each entry names a user, as in /etc/crontab and /etc/cron.d.
    #[arg(long)]
    system: bool,
    /// Whose crontab it is. The agent's --run-as must name that user. [default: the agent's first]
    #[arg(long, value_name = "NAME", conflicts_with = "system")]
    user: Option<String>,
    /// The zone that cron ran in [default: this computer's]
    #[arg(long, value_name = "ZONE", value_parser = cron::zone)]
    tz: Option<TimeZone>,
    /// Leaves out the lines that cannot be imported, with a warning. `apply --prune` would delete the jobs that they had.
    #[arg(long)]
    partial: bool,
    /// How to print. A table is YAML too.
    #[arg(short = 'o', long = "output", value_name = "FORMAT", default_value = "yaml", ignore_case = true)]
    format: Format,
}

/// The jobs of one crontab share its value, so that `apply` can tell which of them a later import no longer has.
pub const LABEL: &str = "outrigger.dev/crontab";

impl Crontab {
    /// A file's folder has no part in it, since a checkout may be anywhere.
    fn name(&self) -> String {
        self.name.clone().unwrap_or_else(|| self.file.file_name().unwrap_or_default().to_string_lossy().into_owned())
    }

    fn origin(&self, scope: &Scope) -> String {
        let parts = json!([self.machine, self.user, self.name(), scope.cluster.as_ref().filter(|_| self.anywhere)]);
        data_encoding::HEXLOWER.encode(&sha256(parts.to_string().as_bytes())[..6])
    }

    /// From the machine, the user, the crontab's name, the program and a hash of the command, so that it stays when lines move or go,
    /// and when its own time changes. `is_repeated` says that another entry has its command: their rules then tell them apart.
    fn job_name(
        &self,
        origin: &str,
        entry: &Entry<'_>,
        is_repeated: bool,
        taken: &mut HashMap<String, usize>,
    ) -> String {
        let stem = |path: &Path| path.file_stem().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
        let parts = [
            self.machine.clone().unwrap_or_default(),
            self.user.clone().unwrap_or_default().to_ascii_lowercase(),
            stem(self.name().as_ref()),
            stem(entry.program().unwrap_or("job".into()).as_ref()),
        ]
        .join("-");
        let mut words: Vec<_> =
            parts.split(|letter: char| !letter.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
        words.dedup();
        let name = if words.is_empty() { "job".into() } else { words.join("-") };
        let rule = if is_repeated { &entry.rule } else { "" };
        let [a, b, c, ..] = sha256([origin, entry.command, entry.user.unwrap_or_default(), rule].concat().as_bytes());
        let name = format!("{}-{a:02x}{b:02x}{c:02x}", name[..name.len().min(NAME_BYTES)].trim_end_matches('-'));
        let mut numbered = name.clone();
        while taken.contains_key(&numbered) {
            numbered = format!("{name}-{}", taken.entry(name.clone()).and_modify(|last| *last += 1).or_default());
        }
        taken.insert(numbered.clone(), 1);
        numbered
    }

    fn spec(&self, scope: &Scope, entry: &Entry<'_>, variables: &BTreeMap<&str, &str>) -> Result<Value, String> {
        let fired_by = if self.anywhere || self.fired_by_server { "server" } else { "machine" };
        if entry.rule.eq_ignore_ascii_case("@reboot") && fired_by == "server" {
            return Err("only a machine can fire @reboot; give --machine, and no --fired-by-server".into());
        }
        let own_zone = self.tz.clone().unwrap_or_else(TimeZone::system);
        let zone = variables.get("CRON_TZ").copied().filter(|zone| !zone.is_empty()).or(own_zone.iana_name());
        let zone = zone.ok_or("this computer's time zone has no name; give --tz")?;
        let spec = json!({
            "command": entry.argv(variables),
            "env": variables,
            "user": entry.user.or(self.user.as_deref()),
            "workingDir": variables.get("HOME"),
            "placement": {"machine": self.machine, "cluster": scope.cluster, "anywhere": self.anywhere},
            // cron never minds an earlier run, and never makes up for a time at which its machine was off.
            "schedule": {"cron": entry.rule, "timeZone": zone, "overlap": "allow", "missed": "skip", "startDeadline": "15m", "firedBy": fired_by},
        });
        let canonical = Kind::Job.canonical_spec(&spec.to_string()).map_err(|invalid| invalid.message)?;
        serde_json::from_str(&canonical).map_err(|error| error.to_string())
    }

    /// What about an entry may not be as its author meant.
    fn doubt(&self, entry: &Entry<'_>) -> Option<&'static str> {
        if !self.system && entry.command.split_whitespace().next() == Some("root") {
            Some("its command starts with \"root\"; if that is a user, give --system")
        } else if entry.user.is_some_and(|user| user.contains(['/', '='])) {
            Some("its user looks like a command; if this is a user's crontab, leave out --system")
        } else if entry.command.ends_with('&') || entry.command.split_whitespace().any(|word| DETACHERS.contains(&word))
        {
            Some("what it leaves running is ended 2 seconds after it; to keep a program running, make it a Daemon")
        } else {
            entry.command.contains(r"\\").then_some(r"\\ became \, as in Debian's cron; cronie would have kept both")
        }
    }
}

impl Import {
    pub fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let Self::Crontab(import) = self;
        let file = if import.file == Path::new("-") { "stdin".into() } else { import.file.display().to_string() };
        let bytes = read_bytes(&import.file).context(file.clone())?;
        // A comment may be in any encoding. An entry that is not text cannot be imported.
        let text = outrigger_text::lossy(&bytes);
        let origin = import.origin(scope);
        let mut uses = HashMap::<_, usize>::new();
        for (_, line) in crontab::read(&text, import.system).take(MAX_LINES) {
            if let Ok(Line::Entry(entry)) = line {
                *uses.entry((entry.user, entry.command)).or_default() += 1;
            }
        }
        let (mut variables, mut taken, mut jobs, mut left_out) = (BTreeMap::new(), HashMap::new(), Vec::new(), 0);
        for (number, line) in crontab::read(&text, import.system) {
            let warn = |why: &str| note(format_args!("warning: {}", plain(&format!("{file}:{number}: {why}"))));
            let imported = line.and_then(|line| {
                match &line {
                    Line::Variable(name, value) => {
                        if let Some((_, why)) = NOT_CARRIED.iter().find(|(known, _)| known == name && !value.is_empty())
                        {
                            warn(&format!("{name} is only a variable now: {why}"));
                        }
                        variables.insert(*name, *value);
                    }
                    Line::Entry(entry) => {
                        let spec = import.spec(scope, entry, &variables)?;
                        if entry.is_cut() {
                            warn(CUT);
                        }
                        import.doubt(entry).inspect(|doubt| warn(doubt));
                        let is_repeated = uses.get(&(entry.user, entry.command)) > Some(&1);
                        let mut metadata = json!({"name": import.job_name(&origin, entry, is_repeated, &mut taken)});
                        scope.project.iter().for_each(|project| metadata["project"] = json!(project));
                        metadata["labels"] = json!({LABEL: origin});
                        jobs.push(
                            json!({"apiVersion": API_VERSION, "kind": "Job", "metadata": metadata, "spec": spec}),
                        );
                    }
                }

                Ok(())
            });
            anyhow::ensure!(number <= MAX_LINES, "{file} has more than the limit of {MAX_LINES} lines");
            if let Err(why) = imported {
                left_out += 1;
                if import.partial {
                    warn(&format!("this line is left out: {why}"));
                } else {
                    note(format_args!("error: {}", plain(&format!("{file}:{number}: {why}"))));
                }
            }
        }
        if jobs.is_empty() && left_out > 0 {
            bail!("no line of {file} could be imported");
        } else if left_out > 0 && !import.partial {
            bail!("not every line of {file} can be imported, so no job is printed; --partial leaves those lines out");
        } else if jobs.is_empty() {
            note(format_args!("warning: {file} has no entries"));
        }
        if !jobs.is_empty() && !import.system && import.user.is_none() {
            note("warning: the jobs name no user, so they run as the agent's first, in that user's home; give --user");
        }
        Ok(print(match import.format {
            Format::Json => crate::output::json(&json!({"items": jobs}))?,
            _ => jobs.iter().map(yaml).collect::<anyhow::Result<Vec<_>>>()?.join("---\n"),
        })?)
    }
}
