//! Asking a daemon whether it is well.

use std::{io, sync::Arc};

use http::{Request, Uri};
use outrigger_identity::tls;
use outrigger_model::kinds::{DaemonHealth, DaemonSpec};
use outrigger_proto::v1::end;
use tokio::net::TcpStream;

use super::{Standing, orders::Held};
use crate::supervisor::Launch;

/// Of a check's output, only the last line of this much is shown.
const OUTPUT_BYTES: u64 = 1024;

async fn get(url: &str) -> io::Result<()> {
    let uri: Uri = url.parse().map_err(io::Error::other)?;
    let stream =
        TcpStream::connect((outrigger_dial::bare(uri.host().unwrap_or_default()), uri.port_u16().unwrap_or(80)))
            .await?;
    let request = Request::get(uri).body(String::new()).map_err(io::Error::other)?;
    // The URL is `http://`, so this is not used.
    let tls = Arc::new(tls::client_for_pinned_content().map_err(io::Error::other)?);
    let status = outrigger_dial::exchange(stream, request, tls, async |response| Ok(response.status())).await?;
    let is_well = status.is_success() || status.is_redirection();
    is_well.then_some(()).ok_or_else(|| io::Error::other(format!("the answer was {status}")))
}

impl Standing {
    async fn run_check(
        &self,
        name: &str,
        (daemon, held): (&DaemonSpec, &Held),
        command: &[String],
    ) -> Result<(), String> {
        let mut spec = daemon.process();
        (spec.command, spec.script) = (command.to_vec(), None);
        let own = [("OUTRIGGER_DAEMON", name.to_owned())];
        let (mut supervisor, user) =
            self.launch((&spec, held), &own, |launch| Launch { output_limit: OUTPUT_BYTES, ..launch }).await?;
        let mut said = Vec::new();
        let outcome = loop {
            let news = supervisor.reports.next().await;
            said.extend(news.output.into_iter().filter(|it| it.offset < OUTPUT_BYTES).flat_map(|it| it.data));
            if let Some(outcome) = news.outcome {
                break outcome;
            }
        };
        self.pool.release(&user, supervisor, outcome.left_nothing);
        let said = String::from_utf8_lossy(&said);
        let said = said.trim().lines().last().map(|line| format!(", saying {line:.200}")).unwrap_or_default();
        (outcome.end.outcome() == end::Outcome::Succeeded).then_some(()).ok_or(outcome.end.reason + &said)
    }

    pub(super) async fn check_health(
        &self,
        name: &str,
        daemon: (&DaemonSpec, &Held),
        health: &DaemonHealth,
    ) -> Result<(), String> {
        let check = async {
            match &health.url {
                Some(url) => get(url).await.map_err(|error| error.to_string()),
                None => self.run_check(name, daemon, &health.command).await,
            }
        };
        let checked = tokio::time::timeout(health.timeout.get(), check).await;
        checked
            .unwrap_or_else(|_| Err(format!("no answer within {}", health.timeout)))
            .map_err(|why| format!("its health check failed: {why}"))
    }
}
