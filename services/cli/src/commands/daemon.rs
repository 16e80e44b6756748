//! `restart`, and `logs` of a daemon.

use std::time::Duration;

use clap::Args;
use outrigger_client::{Client, DaemonChunk, Kind, kinds::DaemonStatus};
use outrigger_proto::v1::Stream;

use super::{Target, edit::edit};
use crate::{
    Scope, Usage,
    output::{note, print, relay::Relay},
};

const POLL: Duration = Duration::from_millis(500);
/// Past this many, one must be named.
const MAX_MACHINES: usize = 50;

/// Restarts a daemon machine by machine, as an update does. It also tries again a version that was rolled back.
#[derive(Args)]
#[command(after_help = "Example:\n  outrigger restart daemon/llama")]
pub struct Restart {
    #[command(flatten)]
    target: Target,
}

impl Restart {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let (Kind::Daemon, name) = self.target.one()? else {
            return Err(Usage("only a daemon can be restarted; for a run there is `outrigger retry`".into()).into());
        };
        let now = jiff::Timestamp::now().to_string();
        edit(&scope.client()?, &scope.filter(Kind::Daemon).named(name), |daemon| {
            daemon.spec["restartedAt"] = now.clone().into()
        })
        .await?;
        Ok(print(format!("daemon/{name} is restarting\n"))?)
    }
}

/// One machine's log.
struct Reader {
    machine: String,
    last: Option<DaemonChunk>,
    /// Of stdout and of stderr: a line that has not ended, where lines get their machine's name.
    partial: [Vec<u8>; 2],
    /// Of the same two, if lines get their time.
    stamps: Option<[outrigger_model::stamps::Stamps; 2]>,
}

impl Reader {
    fn pass(&mut self, relays: &mut [Relay; 2], is_named: bool, stream: usize, data: &[u8]) -> std::io::Result<()> {
        if !is_named {
            return relays[stream].pass(data);
        }
        for part in data.split_inclusive(|byte| *byte == b'\n') {
            let line = &mut self.partial[stream];
            line.extend_from_slice(part);
            if line.ends_with(b"\n") || line.len() > 64 * 1024 {
                line.extend((!line.ends_with(b"\n")).then_some(b'\n'));
                relays[stream].pass(&[self.machine.as_bytes(), b": ", &std::mem::take(line)].concat())?;
            }
        }
        Ok(())
    }

    async fn catch_up(
        &mut self,
        client: &Client,
        daemon: &str,
        relays: &mut [Relay; 2],
        is_named: bool,
    ) -> anyhow::Result<()> {
        for chunk in client.daemon_log(daemon, &self.machine, self.last.as_ref()).await? {
            let expected = self
                .last
                .as_ref()
                .filter(|last| last.start == chunk.start)
                .map_or(0, |last| last.offset + last.data.len() as u64);
            if chunk.offset > expected {
                let mark = format!("[outrigger: {} bytes of the log are not kept here]\n", chunk.offset - expected);
                self.pass(relays, is_named, 1, mark.as_bytes())?;
            }
            let stream = usize::from(chunk.stream() == Stream::Stderr);
            let stamped = self.stamps.as_mut().map(|stamps| stamps[stream].add(chunk.written_ms, &chunk.data));
            self.pass(relays, is_named, stream, stamped.as_deref().unwrap_or(&chunk.data))?;
            self.last = Some(chunk);
        }
        Ok(())
    }
}

/// With no `machine`, it shows all that the daemon has, with each line after its machine's name if there are several.
pub async fn logs(
    scope: &Scope,
    daemon: &str,
    machine: Option<String>,
    follow: bool,
    has_times: bool,
) -> anyhow::Result<()> {
    let client = scope.client()?;
    let status: DaemonStatus = client.get(&scope.filter(Kind::Daemon).named(daemon)).await?.status_as()?;
    let all: Vec<_> = status.machines.into_iter().map(|on| on.name).collect();
    machine
        .iter()
        .filter(|name| !all.contains(name))
        .for_each(|name| note(format_args!("warning: daemon {daemon} is not on machine {name}")));
    let machines = machine.map_or(all, |one| vec![one]);
    anyhow::ensure!(!machines.is_empty(), "daemon {daemon} is on no machine");
    anyhow::ensure!(
        machines.len() <= MAX_MACHINES,
        "daemon {daemon} is on {} machines; name one with --machine",
        machines.len()
    );

    let (is_named, mut relays) = (machines.len() > 1, [Relay::stdout(), Relay::stderr()]);
    let mut readers: Vec<_> = machines
        .into_iter()
        .map(|machine| Reader {
            machine,
            last: None,
            partial: Default::default(),
            stamps: has_times.then(Default::default),
        })
        .collect();
    loop {
        for reader in &mut readers {
            match reader.catch_up(&client, daemon, &mut relays, is_named).await {
                Err(error) if follow && error.downcast_ref().is_some_and(outrigger_client::Error::is_unreachable) => {}
                read => read?,
            }
            for stream in (0..2).filter(|stream| !follow && !reader.partial[*stream].is_empty()).collect::<Vec<_>>() {
                reader.pass(&mut relays, is_named, stream, b"\n")?;
            }
        }
        if !follow {
            return Ok(());
        }
        tokio::time::sleep(POLL).await;
    }
}
