//! Changing the agent's program. The one that was installed is never touched: at each start it hands over to the one that
//! the last upgrade left in `programs/`. The process keeps its pid throughout, so whatever started it sees no change.

mod state;
pub mod trial;

use std::{
    env,
    fs::{self, Permissions},
    io,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
};

use outrigger_identity::{files, sha256_hex};
use outrigger_machine::{Machine, version};
use outrigger_proto::v1::{OrderedUpgrade, Program, UpgradeReport, upgrade_report};
use parking_lot::Mutex;
use semver::Version;
use tokio_util::sync::CancellationToken;

use self::state::{Fetched, Last, State, Trial};

/// These two variables, and the line, pass between programs of different releases.
const ROLE: &str = "OUTRIGGER_AGENT_ROLE";
const INSTALLED: &str = "OUTRIGGER_AGENT_INSTALLED";
/// What a program on trial says on stdout.
const CONNECTED: &str = "connected";

#[derive(Clone, Copy, PartialEq, Eq, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Role {
    /// Someone else has started it.
    Installed,
    /// It is to be the agent.
    Chosen,
    /// It is the old program, and tries the new one.
    Keeper,
    OnTrial,
}

impl Role {
    pub fn own() -> Self {
        env::var(ROLE).ok().and_then(|role| role.parse().ok()).unwrap_or(Self::Installed)
    }
}

fn installed_version() -> String {
    env::var(INSTALLED).unwrap_or(version().into())
}

/// With this process's own arguments, but for the first `words` of them.
fn command(program: &Path, words: usize, role: Role) -> Command {
    let mut command = Command::new(program);
    command.args(env::args_os().skip(1 + words)).env(ROLE, <&str>::from(role)).env(INSTALLED, installed_version());
    command
}

fn become_program(program: &Path, words: usize, role: Role) -> io::Error {
    command(program, words, role).exec()
}

pub fn become_self(role: Role) -> io::Error {
    command("/proc/self/exe".as_ref(), 0, role).arg0(env::args_os().next().unwrap_or_default()).exec()
}

/// For the installed program, at its start. It returns only if that is to be the agent itself.
pub fn hand_over(dir: &Path, words: &[&str]) {
    let mut state = State::read(dir);
    if Machine::is_running_in(dir) || (state.current.is_none() && state.trial.is_none()) {
        return;
    }
    let mut has_changed = state.trial.is_some();
    if let Some(Trial { id, .. }) = state.trial.take() {
        state.last =
            Some(Last { id, failure: Some("the machine or its agent stopped while it tried the new program".into()) });
    }
    let is_older = |current: &Fetched| Version::parse(&current.version).ok() <= Version::parse(version()).ok();
    let is_damaged =
        |current: &Fetched| fs::read(current.path(dir)).map_or(true, |file| sha256_hex(&file) != current.digest);
    if state.current.take_if(|current| state.installed != version() && is_older(current)).is_some() {
        tracing::info!("the installed program has been upgraded, and is the agent again");
        has_changed = true;
    } else if let Some(damaged) = state.current.take_if(|current| is_damaged(current)) {
        tracing::error!(file = %damaged.path(dir).display(), "the upgraded program is damaged, so the installed one is the agent");
        has_changed = true;
    }
    if has_changed {
        state.tidy(dir, None);
        state.write(dir).unwrap_or_else(|error| tracing::error!(%error, "cannot record which program is the agent"));
    }
    if let Some(current) = &state.current {
        let error = become_program(&current.path(dir), words.len(), Role::Chosen);
        tracing::error!(%error, "the upgraded program cannot be started, so the installed one is the agent");
    }
}

/// A running agent's part.
pub struct Upgrades {
    dir: PathBuf,
    /// Of the program that runs, which its version does not tell from another build.
    pub digest: String,
    report: Mutex<Option<UpgradeReport>>,
    /// The program that has been stored, and is to be tried.
    next: Mutex<Option<Trial>>,
    /// Control knows of that trial, so the agent is to leave.
    pub is_due: CancellationToken,
}

impl Upgrades {
    pub fn open(dir: &Path) -> Self {
        let report = |id, state: upgrade_report::State, reason| UpgradeReport { id, state: state.into(), reason };
        let report = match State::read(dir) {
            State { trial: Some(Trial { id, .. }), .. } if Role::own() == Role::OnTrial => {
                Some(report(id, upgrade_report::State::Trying, String::new()))
            }
            // A full disk has kept its end from being recorded.
            State { trial: Some(Trial { id, .. }), .. } => {
                Some(report(id, upgrade_report::State::RolledBack, "the new program was not confirmed".into()))
            }
            State { last, .. } => last.map(|Last { id, failure }| match failure {
                Some(why) => report(id, upgrade_report::State::RolledBack, why),
                None => report(id, upgrade_report::State::Done, String::new()),
            }),
        };
        let digest = files::digest(Path::new("/proc/self/exe")).unwrap_or_default();
        Self {
            dir: dir.to_owned(),
            digest,
            report: report.into(),
            next: Mutex::default(),
            is_due: CancellationToken::new(),
        }
    }

    pub fn report(&self) -> Option<UpgradeReport> {
        self.report.lock().clone()
    }

    /// Each is tried once, and none during a trial.
    pub fn may_begin(&self, id: &str) -> bool {
        self.report().is_none_or(|report| match report.state() {
            upgrade_report::State::Fetching => true,
            upgrade_report::State::Trying => false,
            _ => report.id != id,
        })
    }

    pub fn note(&self, id: &str, state: upgrade_report::State, reason: String) {
        *self.report.lock() = Some(UpgradeReport { id: id.into(), state: state.into(), reason });
    }

    /// For a program that has been checked.
    pub fn store(&self, order: &OrderedUpgrade, program: &Program, file: &[u8]) -> Result<(), String> {
        let program = Fetched { version: program.version.clone(), digest: program.digest.clone() };
        let path = program.path(&self.dir);
        files::create_private_dir(&state::programs(&self.dir))
            .and_then(|()| files::write_private(&path, file))
            // A job's user runs it too, for a plan.
            .and_then(|()| fs::set_permissions(&path, Permissions::from_mode(0o755)))
            .map_err(|error| format!("the program cannot be stored: {error}"))?;
        *self.next.lock() =
            Some(Trial { id: order.id.clone(), program, timeout_ms: order.timeout_ms, services: Vec::new() });
        self.note(&order.id, upgrade_report::State::Trying, String::new());
        Ok(())
    }

    /// Control has had this report.
    pub fn note_reported(&self, report: Option<&UpgradeReport>) {
        if report.is_some_and(|report| report.state() == upgrade_report::State::Trying) && self.next.lock().is_some() {
            self.is_due.cancel();
        }
    }

    /// For an agent that has left. It becomes the keeper; or itself again, if the disk takes no note of the trial.
    pub fn begin_trial(&self, machine: &Machine) -> io::Error {
        let services = machine.reached().borrow().iter().map(ToString::to_string).collect();
        let trial = self.next.lock().take().map(|trial| Trial { services, ..trial });
        let state = State { trial, installed: installed_version(), ..State::read(&self.dir) };
        let noted = state.write(&self.dir).inspect_err(|error| tracing::error!(%error, "the upgrade cannot begin"));
        become_self(if noted.is_ok() { Role::Keeper } else { Role::Chosen })
    }
}

/// For a program on trial: tells its keeper once it has reached what the old program had.
pub async fn tell_when_connected(machine: Machine) {
    let Some(trial) = State::read(machine.dir()).trial.filter(|_| Role::own() == Role::OnTrial) else { return };
    let has_all = |reached: &Vec<_>| {
        trial.services.iter().all(|service| reached.iter().map(ToString::to_string).any(|it| it == *service))
    };
    if machine.reached().wait_for(has_all).await.is_ok() {
        let _ = io::Write::write_all(&mut io::stdout(), format!("{CONNECTED}\n").as_bytes());
    }
}
