//! What a server tells whoever started it: what to do next, and what is in the way.

use std::{net::SocketAddr, time::Duration};

use outrigger_identity::{files, join};

use super::Settings;
use crate::{
    commands::doctor::server_at,
    deployment::{Deployment, Ports},
    output::{note, own_command, print},
    stack::{probe_addresses, readyz, until},
};

/// It waits this long for its first certificates, so that the link it prints opens with no warning.
const FIRST_ORDERS: Duration = Duration::from_secs(45);
const PERIOD: Duration = Duration::from_secs(5);

pub struct Report<'a> {
    deployment: &'a Deployment,
    settings: &'a Settings,
    ports: Ports,
    control_probes: SocketAddr,
    /// Why the CA gives no certificate, as it was last said.
    refusal: Option<String>,
}

impl<'a> Report<'a> {
    pub fn new(deployment: &'a Deployment, settings: &'a Settings, ports: Ports) -> Self {
        Self { deployment, settings, ports, control_probes: probe_addresses(deployment, ports)[0], refusal: None }
    }

    /// The names of the web and the gateway that control orders, each with its state.
    async fn orders(&self) -> Option<Vec<(String, String)>> {
        let answer = readyz(self.control_probes).await?;
        let order = |(key, state): (&String, &serde_json::Value)| {
            Some((key.strip_prefix("acme ")?.into(), state.as_str()?.into()))
        };
        Some(answer["evidence"].as_object()?.iter().filter_map(order).collect())
    }

    async fn first_refusal(&self) -> Option<Option<String>> {
        let refusal = |(name, state): (String, String)| {
            let (why, _) = state.strip_prefix("failed: ")?.rsplit_once(" (next try")?;
            Some(format!("no new certificate for {name}: {why}. It keeps trying, and `outrigger status` says when."))
        };
        Some(self.orders().await?.into_iter().find_map(refusal))
    }

    pub async fn first(&mut self) -> anyhow::Result<()> {
        let (Self { deployment, settings, .. }, endpoints) = (&*self, self.settings.site(self.ports).endpoints());
        let ca = files::read(&deployment.path("ca.pem"))?;
        let own = crate::deployment::OWN_FILES
            .iter()
            .filter(|(service, file)| deployment.of(*service, file).exists())
            .count();
        let is_settled = async || {
            let states: Vec<_> = self.orders().await?.into_iter().map(|(_, state)| state).collect();
            let has_failed = states.iter().any(|state| state.starts_with("failed"));
            (has_failed || states.iter().filter(|state| *state != "ordering").count() + own >= 2).then_some(())
        };
        if settings.uses_acme() {
            let _ = tokio::time::timeout(FIRST_ORDERS, until(is_settled)).await;
        }

        let (outrigger, mut steps) = (own_command()?, Vec::from_iter(deployment.export_step()?));
        steps.push(format!("{outrigger} join-token create --cluster NAME --print-command"));
        let (web, token) = (&endpoints.web, deployment.path("owner.token"));
        // The server goes on whether or not anyone reads this.
        let _ = print(format!(
            "\nOutrigger is ready at {web}. The token in {} signs in there.\n\n\
             To add a machine, run this here, as the same user, and paste what it prints there:\n\n  {}\n\n\
             To use the CLI elsewhere, give it that token:\n\n  outrigger login {web} --ca-sha256 {}\n\nLogs are in {}.\n",
            token.display(),
            steps.join("\n  "),
            join::fingerprint(&ca)?,
            deployment.path("logs").display()
        ));
        if !token.exists() {
            let (domain, dir) = (&settings.domain, deployment.0.display());
            note(format_args!(
                "warning: {} is gone; if no owner's token is left, run `outrigger init --domain {domain} --dir {dir} --renew --new-owner`, and restart",
                token.display()
            ));
        }
        if !settings.uses_acme() && own == 0 {
            note("Browsers will warn of its own CA. --acme-email gets certificates that they trust.");
        }

        // Some networks do not lead a server back to its own public address, so this stops nothing.
        let unreachable = server_at(ca, &endpoints).first_failure().await;
        self.refusal = self.first_refusal().await.flatten();
        let unreachable = unreachable.map(|why| format!("machines may not reach this server: {why}"));
        unreachable.or(self.refusal.clone()).inspect(|why| note(format_args!("warning: {why}")));
        Ok(())
    }

    /// Says when the CA begins or ceases to refuse.
    pub async fn follow(&mut self) -> anyhow::Result<()> {
        loop {
            tokio::time::sleep(PERIOD).await;
            match self.first_refusal().await {
                Some(refusal) if refusal.is_some() != self.refusal.is_some() => {
                    note(
                        refusal
                            .as_ref()
                            .map_or("The CA gives certificates now.".into(), |why| format!("warning: {why}")),
                    );
                    self.refusal = refusal;
                }
                _ => {}
            }
        }
    }
}
