//! What the agent does by itself, under standing orders: it fires schedules, keeps daemons running and fetches upgrades.
//!
//! All of it has one thread, so that its waits for the disk hold up no tunnel and no lease. Its files are in `standing/`.

mod clock;
mod daemon;
mod facts;
mod fetch;
mod fired;
mod health;
mod journal;
mod link;
mod marks;
mod orders;
mod schedule;

use std::{
    cell::RefCell,
    collections::BTreeMap,
    io,
    path::PathBuf,
    rc::Rc,
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};

pub use daemon::DaemonTag;
pub use journal::Entry;
use outrigger_machine::Machine;
use outrigger_model::kinds::{RunSpec, with_unix_lines};
use outrigger_proto::v1::{Assignment, Command, assignment::Work};
use tokio::{
    sync::{Notify, watch},
    task::{JoinSet, LocalSet},
};
use tokio_util::sync::CancellationToken;

use self::{clock::Clock, journal::Journal, orders::Held};
use crate::{
    commands::{Accounts, PlacedRuns, Pool, Supervisor, Terms, adoption::Found, order},
    node::HealthyDaemons,
    ssh::Ssh,
    supervisor::Launch,
    upgrade::Upgrades,
};

/// At a start, how long control has to give newer orders before those on the disk are followed.
const FIRST_CONTACT: Duration = Duration::from_secs(10);

/// What the rest of the agent gives it.
pub struct Setup {
    pub machine: Machine,
    /// Absent if the agent is no worker. It then follows only upgrades.
    pub accounts: Option<Arc<Accounts>>,
    pub terms: Terms,
    pub placed: PlacedRuns,
    pub healthy: HealthyDaemons,
    pub upgrades: Arc<Upgrades>,
    pub ssh: Ssh,
    /// Its fired runs and its daemons are to stop. The thread ends when they have.
    pub stop: CancellationToken,
    /// The thread is to end at once, and leave them running.
    pub leave: CancellationToken,
}

struct Standing {
    setup: Setup,
    dir: PathBuf,
    pool: Pool,
    clock: Clock,
    orders: watch::Sender<Rc<Held>>,
    /// Why the last orders were refused, or cannot be kept.
    trouble: RefCell<String>,
    journal: RefCell<Journal>,
    daemons: RefCell<BTreeMap<String, Rc<RefCell<daemon::Slot>>>>,
    /// Control has been heard, or could not be.
    is_briefed: CancellationToken,
    /// The report has changed.
    has_news: Notify,
    /// The journal has something for control.
    has_records: Notify,
}

impl Standing {
    fn held(&self) -> Rc<Held> {
        self.orders.borrow().clone()
    }

    /// Starts a process as a spec describes it. `finish` adds what differs between a run, a daemon and a check.
    /// Gives its supervisor, and the user that it runs as.
    async fn launch(
        &self,
        (spec, secrets_of): (&RunSpec, &Held),
        own: &[(&str, String)],
        finish: impl FnOnce(Launch) -> Launch,
    ) -> Result<(Supervisor, String), String> {
        let (held, accounts) = (self.held(), self.setup.accounts.as_ref().ok_or("the agent is no worker")?);
        let account = accounts.choose(spec.user.as_deref().unwrap_or_default())?;
        let values = spec
            .secrets
            .iter()
            .map(|(variable, name)| Ok((variable.as_str(), secrets_of.secret(&self.setup.machine, name)?)));
        let values = values.collect::<Result<Vec<_>, String>>()?;
        let assignment = Assignment {
            work: Some(match &spec.script {
                Some(script) => Work::Script(with_unix_lines(script)),
                None => Work::Command(Command { argv: spec.command.clone() }),
            }),
            env: spec.env.clone(),
            working_dir: spec.working_dir.clone().unwrap_or_default(),
            ..Assignment::default()
        };
        let whereabouts =
            [("OUTRIGGER_MACHINE", held.orders.machine.clone()), ("OUTRIGGER_CLUSTER", held.orders.cluster.clone())];
        let secrets = values.iter().map(|(variable, value)| (*variable, &value[..])).collect();
        let launch = order::launch(&assignment, None, secrets, &[own, &whereabouts].concat(), account);
        Ok((self.pool.launch(&account.name, finish(launch), None).await?, account.name.clone()))
    }

    async fn run(self: Rc<Self>, found: Vec<Found>) {
        let mut background = JoinSet::new();
        background.spawn_local(link::run(self.clone()));
        let own = self.clone();
        background.spawn_local(async move {
            let _ = tokio::time::timeout(FIRST_CONTACT, own.is_briefed.cancelled()).await;
            own.is_briefed.cancel();
            match own.pool.dismiss_idle().await {}
        });
        let (daemons, fired) = found.into_iter().partition(|found| found.tag.daemon.is_some());
        let work = async { tokio::join!(schedule::run(&self, fired), daemon::run(&self, daemons)) };
        tokio::select! {
            _ = work => {}
            () = self.setup.leave.cancelled() => {}
            // One of these has panicked. The agent ends, and its next start adopts the jobs.
            _ = background.join_next() => crate::commands::leave_jobs(),
        }
    }
}

/// `found` are the fired runs and the daemons that an earlier agent left. `ended` is cancelled when the thread ends.
pub fn start(setup: Setup, found: Vec<Found>, ended: CancellationToken) -> io::Result<JoinHandle<()>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    thread::Builder::new().name("standing".into()).spawn(move || {
        let _ended = ended.drop_guard();
        let dir = setup.machine.dir().join("standing");
        let journal = Journal::open(&dir);
        let standing = Rc::new(Standing {
            pool: Pool::new(setup.terms.clone()),
            clock: Clock::open(dir.join("clock"), journal.latest_due()),
            orders: watch::Sender::default(),
            trouble: RefCell::default(),
            journal: journal.into(),
            daemons: RefCell::default(),
            is_briefed: CancellationToken::new(),
            has_news: Notify::new(),
            has_records: Notify::new(),
            dir,
            setup,
        });
        standing.load_orders();
        LocalSet::new().block_on(&runtime, standing.run(found));
        // A look at a disk that hangs must not hold up the exit.
        runtime.shutdown_background();
    })
}

/// Rewrites a small file where it is, so that it needs no room on a full disk. Its length must not change.
fn write_in_place(path: &std::path::Path, text: &str) -> io::Result<std::fs::File> {
    use std::os::unix::fs::{FileExt, OpenOptionsExt};
    let file = std::fs::File::options().write(true).create(true).truncate(false).mode(0o600).open(path)?;
    file.write_all_at(text.as_bytes(), 0).map(|()| file)
}
