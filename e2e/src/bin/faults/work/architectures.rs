//! Architectures whose spec changes all the time, and of whose plans only some are approved.

use anyhow::Context;
use futures::{TryStreamExt, future::try_join_all};
use jiff::Timestamp;
use outrigger_client::{
    Client, Kind, Reason, Reference, Resource,
    kinds::{ArchitecturePhase, ArchitectureStatus},
};
use serde_json::json;
use tokio::time::sleep;

use super::{POLL, Work, insist};
use crate::history::Architecture;

const ARCHITECTURES: usize = 2;
const SOURCE: &str = r#"
variable "about" {}
resource "command" "note" {
  apply = "for word in begin beat end; do sleep 0.1; echo $OUTRIGGER_RUN 1 $word ${var.about} >>LEDGER; done"
}"#;

struct Keeper<'a> {
    work: &'a Work,
    client: Client,
    machine: &'a str,
    own: Reference,
    record: Architecture,
}

impl Keeper<'_> {
    /// Until that version is applied or, if it is not to be approved, planned.
    async fn change_to(&mut self, version: u64, is_approved: bool) -> anyhow::Result<()> {
        let Self { work, client, own, record, machine } = self;
        let about = format!("{} {version}", record.name);
        let spec = json!({
            "source": {"inline": SOURCE.replace("LEDGER", &work.ledger()?)},
            "bindings": {"about": about},
            "placement": {"machine": machine},
            "remediationPolicyRef": "ask",
        });
        let (wanted, mut asked, mut decided) =
            (Resource::new(Kind::Architecture, &record.name, spec), Timestamp::now(), None);
        insist(async || client.apply(std::slice::from_ref(&wanted)).await).await.context("an architecture")?;
        loop {
            sleep(2 * POLL).await;
            let stored = insist(async || client.get(own).await).await?;
            if stored.spec["bindings"] != wanted.spec["bindings"] {
                // An earlier try, which was given up, has arrived after all.
                insist(async || client.apply(std::slice::from_ref(&wanted)).await).await?;
                continue;
            }
            let status: ArchitectureStatus = stored.status_as()?;
            let is_applied =
                status.phase == ArchitecturePhase::Applied && status.observed_generation == stored.metadata.generation;
            let is_own = |after: &str| after.contains(&format!("{about} >>"));
            let plan = status.pending_plan.filter(|plan| {
                plan.changes
                    .iter()
                    .flat_map(|change| &change.attributes)
                    .any(|it| it.after.as_deref().is_some_and(is_own))
            });
            // After an approval the plan stays until the next tick has ended.
            let plan = plan.filter(|_| decided != Some(status.receipts));
            if is_applied || plan.is_some() {
                work.flowed(&record.name, asked);
            }
            match plan {
                Some(plan) if is_approved => {
                    (asked, decided) = (Timestamp::now(), Some(status.receipts));
                    let approve = async || {
                        record.approvals.push(version);
                        client.approve(own, &plan.id).await
                    };
                    match insist(approve).await {
                        Err(error) if matches!(error.reason(), Some(Reason::Refused | Reason::Conflict)) => {}
                        approved => approved.context("an approval")?,
                    }
                }
                None if !is_applied => {}
                _ => return Ok(()),
            }
        }
    }

    async fn export(&mut self) -> anyhow::Result<()> {
        let lines = insist(async || self.client.receipts(&self.own).await?.try_collect().await).await?;
        self.record.exports.push(lines);
        Ok(())
    }

    async fn keep(mut self) -> anyhow::Result<Architecture> {
        for version in (1..).take_while(|_| !self.work.is_over.get()) {
            self.change_to(version, version % 3 != 2).await?;
            if version.is_power_of_two() {
                self.export().await?;
            }
        }
        self.export().await?;
        Ok(self.record)
    }
}

pub async fn work(work: &Work) -> anyhow::Result<()> {
    let mut keepers = Vec::new();
    for site in &work.world.sites[..ARCHITECTURES] {
        let record = Architecture { name: format!("on-{}", site.name), ..Architecture::default() };
        let own = Reference::new(Kind::Architecture, &record.name);
        work.expect(&record.name);
        keepers.push(Keeper { work, client: work.world.client()?, machine: &site.name, own, record }.keep());
    }
    let (client, policy) =
        (work.world.client()?, json!({"functional": "RequireApproval", "critical": "RequireApproval"}));
    insist(async || client.apply(&[Resource::new(Kind::RemediationPolicy, "ask", policy.clone())]).await).await?;
    let (architectures, keys) = (try_join_all(keepers).await?, insist(async || client.receipt_keys().await).await?);
    let mut history = work.history.borrow_mut();
    (history.architectures, history.receipt_keys) = (architectures, keys);
    Ok(())
}
