//! Many machines in one process. Each has the agent's own worker and node, but starts no command.

use std::path::{Path, PathBuf};

use futures::{StreamExt, TryStreamExt, stream};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use outrigger_machine::{Joining, Machine};
use outrigger_worker::Worker;
use serde::{Deserialize, Serialize};

const JOINING_AT_ONCE: usize = 4;

#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub dir: PathBuf,
    pub join_token: String,
    pub names: Vec<String>,
}

/// Until it is killed.
pub async fn run(plan: &Path) -> anyhow::Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let Plan { dir, join_token, names } = serde_json::from_slice(&std::fs::read(plan)?)?;
    let join = async |name: String| {
        let joining = || Ok(Joining { token: join_token.clone(), name: name.clone(), labels: Default::default() });
        let machine = Machine::open(&dir.join(&name), Default::default(), joining).await?;
        tokio::spawn(Worker::on(machine.clone()).commands(async |_| Ok(())).run(std::future::pending()));
        tokio::spawn(outrigger_agent::run_node(machine, Vec::new(), 1024, Default::default(), Default::default()));
        anyhow::Ok(())
    };
    stream::iter(names).map(Ok).try_for_each_concurrent(JOINING_AT_ONCE, join).await?;
    std::future::pending().await
}
