//! The calls about an architecture: ticking now, deciding on a plan, its receipts and its state.

use std::collections::BTreeSet;

use outrigger_db::{architectures::Ask, resources};
use outrigger_model::{
    Action, Kind,
    kinds::{ArchitectureRef, ArchitectureSpec, ArchitectureStatus},
    names::quoted,
};
use outrigger_proto::{
    Reason,
    v1::{architecture_service_server::ArchitectureService, *},
};
use outrigger_receipts::{Link, Signed, hash};
use outrigger_runtime::grpc::Replies;
use tonic::{Request, Response, Status};

use crate::{Control, auth::Principal, resources::filter_for};

fn of_architecture(reference: Option<Reference>) -> Reference {
    Reference { kind: Kind::Architecture.to_string(), ..reference.unwrap_or_default() }
}

impl Control {
    /// The one place where this name has receipts, or else an architecture. That may have been deleted.
    async fn place(
        &self,
        principal: &Principal,
        action: Action,
        reference: Option<Reference>,
    ) -> Result<(resources::Filter, ArchitectureRef), Status> {
        let Reference { project, kind, name, cluster, namespace } = of_architecture(reference);
        let filter = filter_for(
            principal,
            principal.may(action, &project)?,
            Filter { kind, cluster, namespace, ..Filter::default() },
        )?;
        let none =
            || Reason::NotFound.status(format!("there is no architecture {}, and there never was", quoted(&name)));
        Kind::Architecture.check_name(&name).map_err(|_| none())?;
        let mut chains = self.db.chains(&filter, &name).await?;
        if chains.is_empty() {
            let found = self.db.find(&filter, &name).await?;
            chains.extend(found.iter().map(|own| ArchitectureRef::new(&own.cluster, &own.namespace, &own.name)));
        }
        if chains.len() > 1 {
            let places: Vec<_> = chains.iter().map(ToString::to_string).collect();
            return Err(Reason::Ambiguous.status(format!(
                "there are several ({}); name one with --cluster and --namespace",
                places.join(", ")
            )));
        }
        Ok((filter, chains.pop().ok_or_else(none)?))
    }

    async fn decide(
        &self,
        principal: &Principal,
        reference: Option<Reference>,
        approves: bool,
        plan: &str,
    ) -> Result<(), Status> {
        let (filter, found) = self.resolve(principal, Action::Approve, Some(of_architecture(reference))).await?;
        let plan = plan.trim().to_ascii_lowercase().replace('\0', "");
        let ask = if approves { Ask::Approve(&plan) } else { Ask::Reject(&plan) };
        if self.db.ask_architecture(&filter.project, found.uid, ask, &principal.actor()).await? {
            return Ok(());
        }
        let status = serde_json::from_str::<ArchitectureStatus>(&found.status).unwrap_or_default();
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
}

#[tonic::async_trait]
impl ArchitectureService for Control {
    async fn reconcile(&self, request: Request<ReconcileRequest>) -> Result<Response<ReconcileResponse>, Status> {
        let principal = self.auth.of(&request).await?;
        let (filter, found) = self
            .resolve(&principal, Action::WriteInCluster, Some(of_architecture(request.into_inner().architecture)))
            .await?;
        if serde_json::from_str::<ArchitectureSpec>(&found.spec).is_ok_and(|spec| spec.suspend) {
            return Err(Reason::Refused.status(format!("architecture {} is suspended", found.name)));
        }
        let time = Some(self.db.now().await?.into());
        self.db.ask_architecture(&filter.project, found.uid, Ask::Reconcile, &principal.actor()).await?;
        Ok(Response::new(ReconcileResponse { time }))
    }

    async fn approve(&self, request: Request<ApproveRequest>) -> Result<Response<ApproveResponse>, Status> {
        let (principal, ApproveRequest { architecture, plan }) = (self.auth.of(&request).await?, request.into_inner());
        self.decide(&principal, architecture, true, &plan).await.map(|()| Response::new(ApproveResponse {}))
    }

    async fn reject(&self, request: Request<RejectRequest>) -> Result<Response<RejectResponse>, Status> {
        let (principal, RejectRequest { architecture, plan }) = (self.auth.of(&request).await?, request.into_inner());
        self.decide(&principal, architecture, false, &plan).await.map(|()| Response::new(RejectResponse {}))
    }

    type ExportReceiptsStream = Replies<ExportReceiptsResponse>;

    async fn export_receipts(
        &self,
        request: Request<ExportReceiptsRequest>,
    ) -> Result<Response<Self::ExportReceiptsStream>, Status> {
        let principal = self.auth.of(&request).await?;
        let ExportReceiptsRequest { architecture, after } = request.into_inner();
        let (filter, own) = self.place(&principal, Action::Read, architecture).await?;
        let (db, signer) = (self.db.clone(), self.keys.signer.get());
        Ok(Response::new(Box::pin(async_stream::try_stream! {
            let mut head = Link { architecture: format!("{}/{own}", filter.project), sequence: 1, ..Link::default() };
            // The head needs the hash of the last receipt, so that of number `after` is read too.
            let mut skipped = after.min(1) as usize;
            head.sequence = after.clamp(1, i64::MAX as u64);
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
        })))
    }

    async fn list_states(&self, request: Request<ListStatesRequest>) -> Result<Response<ListStatesResponse>, Status> {
        let principal = self.auth.of(&request).await?;
        let (filter, own) = self.place(&principal, Action::Read, request.into_inner().architecture).await?;
        Ok(Response::new(ListStatesResponse { versions: self.list_versions(&filter, &own).await? }))
    }

    type PullStateStream = Replies<PullStateResponse>;

    async fn pull_state(&self, request: Request<PullStateRequest>) -> Result<Response<Self::PullStateStream>, Status> {
        let (principal, PullStateRequest { architecture, version }) =
            (self.auth.of(&request).await?, request.into_inner());
        let (filter, own) = self.place(&principal, Action::Administer, architecture).await?;
        self.pull(&principal, &filter, &own, version).await.map(Response::new)
    }

    async fn upload_state(
        &self,
        request: Request<UploadStateRequest>,
    ) -> Result<Response<UploadStateResponse>, Status> {
        let (principal, UploadStateRequest { architecture, part }) =
            (self.auth.of(&request).await?, request.into_inner());
        let target = self.push_target(&principal, architecture.unwrap_or_default()).await?;
        let stored = self.blobs(&target.project).await?.put(part.unwrap_or_default()).await?;
        Ok(Response::new(UploadStateResponse { stored }))
    }

    async fn push_state(&self, request: Request<PushStateRequest>) -> Result<Response<PushStateResponse>, Status> {
        let (principal, PushStateRequest { architecture, digest, force }) =
            (self.auth.of(&request).await?, request.into_inner());
        let version = self.push(&principal, architecture.unwrap_or_default(), &digest, force).await? as u64;
        Ok(Response::new(PushStateResponse { version }))
    }

    async fn receipt_keys(
        &self,
        request: Request<ReceiptKeysRequest>,
    ) -> Result<Response<ReceiptKeysResponse>, Status> {
        self.auth.of(&request).await?.may(Action::Read, "")?;
        let keys: BTreeSet<_> = self
            .db
            .receipt_keys()
            .await?
            .into_iter()
            .map(Into::into)
            .chain(self.keys.signer.get().public_keys())
            .collect();
        Ok(Response::new(ReceiptKeysResponse { keys: keys.into_iter().collect() }))
    }
}
