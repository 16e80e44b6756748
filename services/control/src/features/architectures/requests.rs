//! What people ask of an architecture: a tick now, a decision on its plan, and its receipts.

use std::{collections::BTreeSet, time::SystemTime};

use bytes::Bytes;
use outrigger_db::{architectures::Ask, resources};
use outrigger_model::{
    Kind,
    kinds::{ArchitectureRef, ArchitectureSpec, ArchitectureStatus},
    names::quoted,
};
use outrigger_proto::{
    Reason,
    v1::{ExportReceiptsResponse, Filter, Reference},
};
use outrigger_receipts::{Link, Signed, hash};
use outrigger_runtime::grpc::Replies;
use tonic::Status;

use crate::{
    authz::{Subject, Verb},
    features::{
        context::Context,
        resources::{filter_for, resolve},
    },
};

pub(super) fn of_architecture(reference: Option<Reference>) -> Reference {
    Reference { kind: Kind::Architecture.to_string(), ..reference.unwrap_or_default() }
}

pub struct Architectures {
    pub(super) context: Context,
    /// A push has a whole state in memory, so pushes take turns.
    pub(super) pushing: tokio::sync::Mutex<()>,
    pub(super) pulls: outrigger_runtime::StreamLimit,
}

impl Architectures {
    pub fn new(context: &Context) -> Self {
        Self { context: context.clone(), pushing: Default::default(), pulls: super::states::pull_limit() }
    }

    /// The one cluster and namespace in which this name has receipts, or else an architecture. It may have been deleted.
    pub(super) async fn place(
        &self,
        subject: &Subject,
        reference: Option<Reference>,
    ) -> Result<(resources::Filter, ArchitectureRef), Status> {
        let Reference { project, kind, name, cluster, namespace } = of_architecture(reference);
        let filter = filter_for(subject, Verb::Get, Filter { project, kind, cluster, namespace, ..Filter::default() })?;
        let none =
            || Reason::NotFound.status(format!("there is no architecture {}, and there never was", quoted(&name)));
        Kind::Architecture.check_name(&name).map_err(|_| none())?;
        // Receipts outlive the labels that a rule may go by, so under such a rule only what exists is found.
        let is_by_name = filter.allows(&name, &Default::default());
        let mut chains = if is_by_name { self.context.db.chains(&filter, &name).await? } else { Vec::new() };
        if chains.is_empty() {
            let found = self.context.db.find(&filter, &name).await?;
            chains.extend(found.iter().map(|own| ArchitectureRef::new(&own.cluster, &own.namespace, &own.name)));
        }
        if chains.len() > 1 {
            let places: Vec<_> = chains.iter().map(ToString::to_string).collect();
            return Err(Reason::Ambiguous.status(format!(
                "there are several ({}); name one with --cluster and --namespace",
                places.join(", ")
            )));
        }
        let own =
            chains.pop().ok_or_else(|| if is_by_name { none() } else { crate::store::missing(&filter, &name) })?;
        Ok((filter, own))
    }

    pub async fn decide(
        &self,
        subject: &Subject,
        reference: Option<Reference>,
        approves: bool,
        plan: &str,
    ) -> Result<(), Status> {
        let (filter, found) = resolve(&self.context.db, subject, Verb::Approve, of_architecture(reference)).await?;
        let plan = plan.trim().to_ascii_lowercase().replace('\0', "");
        let ask = if approves { Ask::Approve(&plan) } else { Ask::Reject(&plan) };
        if self.context.db.ask_architecture(&filter.project, found.uid, ask, &subject.actor()).await? {
            return Ok(());
        }
        let status = found.parse_status::<ArchitectureStatus>()?;
        let waiting = status.pending_plan.as_ref().or(status.rejected_plan());
        Err(Reason::Refused.status(match waiting {
            Some(other) => format!(
                "plan {} does not wait, but plan {} does; read it with `outrigger plan {}`",
                quoted(&plan),
                other.id,
                found.name
            ),
            None => format!("no plan of architecture {} waits for approval", found.name),
        }))
    }

    /// Requests a tick, and gives the time of the request by the database's clock.
    pub async fn reconcile(&self, subject: &Subject, reference: Option<Reference>) -> Result<SystemTime, Status> {
        let (filter, found) = resolve(&self.context.db, subject, Verb::Apply, of_architecture(reference)).await?;
        if found.parse_spec::<ArchitectureSpec>()?.suspend {
            return Err(Reason::Refused.status(format!("architecture {} is suspended", found.name)));
        }
        let time = self.context.db.now().await?;
        self.context.db.ask_architecture(&filter.project, found.uid, Ask::Reconcile, &subject.actor()).await?;
        Ok(time)
    }

    /// The keys that have signed receipts, and those that will.
    pub async fn receipt_keys(&self) -> Result<BTreeSet<Bytes>, Status> {
        Ok(self
            .context
            .db
            .receipt_keys()
            .await?
            .into_iter()
            .map(Into::into)
            .chain(self.context.keys.signer.get().public_keys())
            .collect())
    }

    pub async fn export_receipts(
        &self,
        subject: &Subject,
        reference: Option<Reference>,
        after: u64,
    ) -> Result<Replies<ExportReceiptsResponse>, Status> {
        let (filter, own) = self.place(subject, reference).await?;
        let (db, signer) = (self.context.db.clone(), self.context.keys.signer.get());
        Ok(Box::pin(async_stream::try_stream! {
            let mut head = Link { architecture: format!("{}/{own}", filter.project), sequence: 1, ..Link::default() };
            // The head needs the hash of the last receipt, so that of number `after` is read too.
            let mut skipped = after.min(1) as usize;
            head.sequence = after.clamp(1, i64::MAX as u64);
            let first = db.first_receipt(&filter.project, &own).await?;
            if head.sequence < first {
                let kept = db.receipts(&filter.project, &own, first - 1).await?;
                let previous = kept.first().map(|(body, _)| outrigger_db::parse_stored::<Link>(body, || "a receipt".into())).transpose()?;
                let time = db.now().await?.try_into().unwrap_or_default();
                (head.sequence, head.previous, skipped) = (first, previous.unwrap_or_default().previous, 0);
                // Whoever has all before the cut goes on as if there were none.
                if after + 1 < first {
                    yield ExportReceiptsResponse { lines: vec![Signed::start(&signer, &Link { time, ..head.clone() }).line()] };
                }
            }
            loop {
                let page = db.receipts(&filter.project, &own, head.sequence - 1).await?;
                let Some((last, _)) = page.last() else { break };
                (head.sequence, head.previous) = (head.sequence + page.len() as u64, hash(last));
                yield ExportReceiptsResponse { lines: page.into_iter().skip(std::mem::take(&mut skipped)).map(|(body, signature)| Signed { body, signature }.line()).collect() };
            }
            if skipped > 0 {
                Err(Reason::NotFound.status(format!("it has no receipt number {after}")))?;
            }
            head.time = db.now().await?.try_into().unwrap_or_default();
            yield ExportReceiptsResponse { lines: vec![Signed::new(&signer, &head, None).line()] };
        }))
    }
}
