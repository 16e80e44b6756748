//! All four jobs at once, as careful callers would do them, and whether each still flows.

mod architectures;
mod daemons;
mod runs;
pub mod tunnels;
mod watches;
mod workflows;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use anyhow::{Context, bail};
use jiff::Timestamp;
use outrigger_client::{Kind, Reference};
use outrigger_e2e::{PATIENCE, until};
use rand::{SeedableRng, rngs::StdRng};
use tokio::time::{Instant, sleep};

use crate::{
    history::{FullDisk, History, Kill, Line, Victim},
    world::World,
};

const POLL: Duration = Duration::from_millis(50);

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

impl Work {
    pub async fn start(world: World, pace: Pace) -> anyhow::Result<Self> {
        let client = world.client()?;
        for site in &world.sites {
            let machine = Reference::new(Kind::Machine, &site.name);
            let is_online =
                async || client.get(&machine).await.is_ok_and(|it| it.status["worker"]["state"] == "Online");
            until("a machine is online", is_online).await;
        }
        Ok(Self { world, pace, history: RefCell::default(), flows: RefCell::default(), is_over: Cell::new(false) })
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
            self.world.check()?;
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
                workflows::work(self)
            )
            .map(drop)
        };
        tokio::select! {
            ended = work => ended?,
            failed = faults => return failed,
        }
        self.world.check()?;
        self.world.daemons().try_for_each(|daemon| daemon.borrow().check_log())?;
        Ok(History { ledger: self.read_ledger("ledger")?, ..self.history.take() })
    }
}
