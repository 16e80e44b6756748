//! All four jobs at once, as careful callers would do them, and whether each still flows.

mod architectures;
mod daemons;
mod kubernetes;
mod models;
mod runs;
mod ssh;
pub mod tunnels;
mod watches;
mod workflows;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    fs::File,
    hash::{DefaultHasher, Hash, Hasher},
    io::Write,
    time::Duration,
};

use anyhow::{Context, bail};
use jiff::Timestamp;
use outrigger_client::{AuditEntry, AuditSearch, Kind, Reference};
use outrigger_e2e::{PATIENCE, until};
use rand::{SeedableRng, rngs::StdRng};
use tokio::time::{Instant, sleep};

use crate::{
    history::{FullDisk, History, Kill, Line, Victim},
    world::{GATEWAY, World, cluster::Cluster},
};

const POLL: Duration = Duration::from_millis(50);
/// A caller cannot tell a silent gateway from a slow origin, so it needs a limit of its own.
const CALLERS_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy)]
pub struct Pace {
    pub seed: u64,
    pub rate: u32,
    pub flow_within: Duration,
}

impl Pace {
    /// A pause that is this long at 50 runs a second. All work follows the rate of the runs.
    fn pause(self, usual: Duration) -> Duration {
        usual * 50 / self.rate
    }

    /// Each purpose has dice of its own, so that its throws do not depend on when the others throw.
    pub fn dice(self, purpose: impl Hash) -> StdRng {
        let mut hasher = DefaultHasher::new();
        (self.seed, purpose).hash(&mut hasher);
        StdRng::seed_from_u64(hasher.finish())
    }
}

pub struct Work {
    pub world: World,
    pub cluster: Cluster,
    pace: Pace,
    history: RefCell<History>,
    /// For each kind of work, when the latest piece began that has been done.
    flows: RefCell<BTreeMap<String, Timestamp>>,
    is_over: Cell<bool>,
}

/// Sends a call again until it has an answer.
pub async fn insist<T>(mut call: impl AsyncFnMut() -> outrigger_client::Result<T>) -> outrigger_client::Result<T> {
    loop {
        match call().await {
            Err(error) if error.is_transient() => sleep(2 * POLL).await,
            answer => return answer,
        }
    }
}

fn at_gateway(method: &str, path: &str, token: &str) -> http::request::Builder {
    let request = http::Request::builder().method(method).uri(format!("{GATEWAY}{path}"));
    request.header("authorization", format!("Bearer {token}"))
}

impl Work {
    pub async fn start(world: World, pace: Pace) -> anyhow::Result<Self> {
        let client = world.client()?;
        for site in &world.sites {
            let machine = Reference::new(Kind::Machine, &site.name);
            let is_online =
                async || client.get(&machine).await.is_ok_and(|it| it.status["worker"]["state"] == "Online");
            until("a machine is online", is_online).await;
        }
        let cluster = Cluster::start(&world).await?;
        Ok(Self {
            world,
            cluster,
            pace,
            history: RefCell::default(),
            flows: RefCell::default(),
            is_over: Cell::new(false),
        })
    }

    /// A file beside the ledger, as a shell reads it.
    fn file(&self, name: &str) -> anyhow::Result<String> {
        Ok(shlex::try_quote(&self.world.dir.join(name).to_string_lossy())?.into_owned())
    }

    /// The file that the jobs write.
    fn ledger(&self) -> anyhow::Result<String> {
        self.file("ledger")
    }

    async fn grows(&self, file: &str) {
        let size = || std::fs::metadata(self.world.dir.join(file)).map_or(0, |file| file.len());
        let before = size();
        while size() == before {
            sleep(POLL).await;
        }
    }

    /// Waits until a machine's daemon runs, and it has fired its job.
    pub async fn goes_on_by_itself(&self, machine: &str) {
        self.grows(&daemons::ledger_of(machine)).await;
        self.grows(&runs::marks_of(machine)).await;
    }

    fn read_ledger(&self, file: &str) -> anyhow::Result<Vec<Line>> {
        let read = |line: &str| {
            let words: Vec<_> = line.split(' ').collect();
            let applies =
                words.get(3).map(|name| name.to_string()).zip(words.get(4).and_then(|version| version.parse().ok()));
            Some(Line {
                run: words[0].into(),
                attempt: words.get(1)?.parse().ok()?,
                word: words.get(2)?.to_string(),
                applies,
            })
        };
        let ledger = std::fs::read_to_string(self.world.dir.join(file))?;
        ledger.lines().map(|line| read(line).with_context(|| format!("the ledger has {line:?}"))).collect()
    }

    /// The entries of the audit log that have this target and action, and are no refusals.
    async fn audit_of(&self, target: String, action: &str) -> anyhow::Result<Vec<AuditEntry>> {
        let (client, mut search, mut entries) =
            (self.world.client()?, AuditSearch::default(), Vec::<AuditEntry>::new());
        search.target = target;
        loop {
            let before = entries.last().map(|entry| entry.id);
            let page = insist(async || client.search_audit(&search, before, 1000).await).await?;
            if page.is_empty() {
                entries.retain(|entry| entry.action == action && !entry.refused);
                return Ok(entries);
            }
            entries.extend(page);
        }
    }

    /// For whoever has to find out why a kind of work did not flow.
    fn log_failure(&self, kind: &str, why: &str) -> anyhow::Result<()> {
        let mut log = File::options().create(true).append(true).open(self.world.dir.join("logs/callers.log"))?;
        Ok(writeln!(log, "{:.3} {kind}: {}", Timestamp::now(), why.trim())?)
    }

    /// Fails if a process has ended that no fault killed.
    fn check_processes(&self) -> anyhow::Result<()> {
        self.world.check()?;
        self.cluster.operator.borrow_mut().check()
    }

    pub fn note_kill(&self, machine: &str, victim: Victim) {
        self.history.borrow_mut().kills.push(Kill { machine: machine.to_owned(), at: Timestamp::now(), victim });
    }

    /// It was full until now.
    pub fn note_full_disk(&self, machine: &str, from: Timestamp) {
        self.history.borrow_mut().full_disks.push(FullDisk { machine: machine.to_owned(), from, to: Timestamp::now() });
    }

    /// From now on, work does not flow unless this kind does.
    fn expect(&self, kind: &str) {
        self.flowed(kind, Timestamp::MIN);
    }

    fn flowed(&self, kind: &str, began: Timestamp) {
        self.flows
            .borrow_mut()
            .entry(kind.to_owned())
            .and_modify(|latest| *latest = began.max(*latest))
            .or_insert(began);
    }

    async fn flows_within(&self, limit: Duration) -> anyhow::Result<Duration> {
        let (since, began, mut last) = (Timestamp::now(), Instant::now(), String::new());
        loop {
            sleep(POLL).await;
            self.check_processes()?;
            let flows = self.flows.borrow();
            let stalled: Vec<_> = flows.iter().filter(|(_, latest)| **latest < since).map(|(kind, _)| kind).collect();
            if began.elapsed() > limit {
                bail!("at {:.3}, these had not flowed for {limit:?}: {stalled:?}", Timestamp::now());
            } else if stalled.is_empty() {
                println!("  all flows after {:.1?}{last}", began.elapsed());
                return Ok(began.elapsed());
            }
            last = format!("; the last were {stalled:?}");
        }
    }

    /// How long it takes until a piece of each kind of work that begins after now has been done.
    pub async fn flows_again(&self) -> anyhow::Result<Duration> {
        self.flows_within(self.pace.flow_within).await
    }

    pub async fn has_submitted(&self, runs: usize) {
        while self.history.borrow().submitted.len() < runs {
            sleep(POLL).await;
        }
    }

    /// Works until `faults` has ended, and then lets all work come to its end.
    pub async fn during(&self, faults: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<History> {
        let faults = async {
            self.flows_within(PATIENCE).await?;
            faults.await?;
            self.is_over.set(true);
            sleep(PATIENCE).await;
            let history = self.history.borrow();
            let open = history
                .changes
                .iter()
                .filter_map(|(run, all)| Some((run, &all.last()?.1)))
                .filter(|(_, status)| !status.phase.is_final());
            bail!("the work did not come to its end; these runs are open: {:?}", open.take(5).collect::<Vec<_>>())
        };
        let work = async {
            tokio::try_join!(
                runs::work(self),
                tunnels::work(self),
                watches::work(self),
                architectures::work(self),
                daemons::work(self),
                workflows::work(self),
                kubernetes::work(self),
                ssh::work(self),
                models::work(self)
            )
            .map(drop)
        };
        tokio::select! {
            ended = work => ended?,
            failed = faults => return failed,
        }
        self.check_processes()?;
        self.world.daemons().chain([&self.cluster.operator]).try_for_each(|daemon| daemon.borrow().check_log())?;
        Ok(History { ledger: self.read_ledger("ledger")?, ..self.history.take() })
    }
}
