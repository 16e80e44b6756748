//! A daemon on every machine, which writes a ledger of its own there.

use futures::future::try_join_all;
use jiff::Timestamp;
use outrigger_client::{Client, Kind, Reference, Resource, kinds::DaemonStatus};
use serde_json::json;
use tokio::time::sleep;

use super::{POLL, Work, insist};

const NAME: &str = "pulse";

const SCRIPT: &str = r#"note() { echo "daemon $$ $1" >>LEDGER$OUTRIGGER_MACHINE; }
note begin
while :; do echo beat; note beat; sleep 0.3; done"#;

pub fn ledger_of(machine: &str) -> String {
    format!("daemon-of-{machine}")
}

/// It flows when it writes, and control says that it is ready.
async fn follow(work: &Work, client: &Client, machine: &str) -> anyhow::Result<()> {
    let (kind, ledger) = (format!("the daemon on {machine}"), ledger_of(machine));
    work.expect(&kind);
    while !work.is_over.get() {
        let began = Timestamp::now();
        work.grows(&ledger).await;
        let daemon = insist(async || client.get(&Reference::new(Kind::Daemon, NAME)).await).await?;
        if daemon.status_as::<DaemonStatus>()?.machines.iter().any(|on| on.name == machine && on.state == "Ready") {
            work.flowed(&kind, began);
        }
        sleep(POLL).await;
    }
    let lines = work.read_ledger(&ledger)?;
    work.history.borrow_mut().daemons.insert(machine.into(), lines);
    Ok(())
}

pub async fn work(work: &Work) -> anyhow::Result<()> {
    let (client, script) = (work.world.client()?, SCRIPT.replace("LEDGER", &work.file(&ledger_of(""))?));
    let spec = json!({"script": script, "placement": {"anywhere": true}, "update": {"minHealthy": "1s"}});
    insist(async || client.apply(&[Resource::new(Kind::Daemon, NAME, spec.clone())]).await).await?;
    try_join_all(work.world.sites.iter().map(|site| follow(work, &client, &site.name))).await.map(drop)
}
