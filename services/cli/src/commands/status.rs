//! `status`.

use clap::Args;
use outrigger_model::views::Service;
use serde_json::json;

use crate::{
    Exit, Scope,
    output::{Output, listing, note},
};

/// Shows each service as ready, unavailable or stopped, with its evidence. It exits 1 unless all are ready.
#[derive(Args)]
#[command(after_help = "Example:\n  outrigger status -o json")]
pub struct Status {
    #[command(flatten)]
    output: Output,
}

fn rows(service: &Service) -> impl Iterator<Item = [String; 3]> {
    let mut lead = [service.name.clone(), service.state.to_owned()];
    let evidence = service.evidence.iter().map(|(name, value)| format!("{name}: {value}"));
    let reason = service.evidence.is_empty().then(|| service.reason.clone());
    reason.into_iter().chain(evidence).map(move |line| {
        let [name, state] = std::mem::take(&mut lead);
        [name, state, line]
    })
}

impl Status {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let services: Vec<_> =
            scope.client_of_own_project().await?.status().await?.into_iter().map(Service::from).collect();
        self.output.print(&json!({"services": services}), || {
            listing("services", "SERVICE STATE EVIDENCE", services.iter().flat_map(rows))
        })?;
        if services.iter().all(|service| service.state == "stopped") {
            let usual = || "No service answers. `outrigger dev` starts a local stack.".into();
            note(crate::server::why_the_usual_is_down().unwrap_or_else(usual));
        }
        if services.iter().all(|service| service.state == "ready") { Ok(()) } else { Err(Exit(1).into()) }
    }
}
