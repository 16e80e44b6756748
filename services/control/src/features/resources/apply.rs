//! An apply, from its manifests to what is stored: it keeps edits, and settles placements.

use outrigger_db::writes::{Declared, Mode};
use outrigger_model::Kind;
use outrigger_proto::{Reason, v1};
use tonic::Status;

use super::{
    admit::{self, Admitted},
    merge::merge,
};
use crate::{Control, auth::Principal, placement::choice::Choices};

/// How often an apply is merged with a resource that keeps changing.
const TRIES: usize = 10;

fn declared(resource: &v1::Resource) -> Declared {
    let labels = resource.metadata.as_ref().map(|metadata| metadata.labels.clone()).unwrap_or_default();
    Declared { labels, spec: resource.spec.clone() }
}

impl Control {
    pub(super) async fn apply_all(
        &self,
        principal: &Principal,
        project: &str,
        resources: &[v1::Resource],
        mode: Mode,
        dry_run: bool,
    ) -> Result<Vec<v1::Applied>, Status> {
        let may_merge = |one: &Admitted| mode == Mode::Put && one.item.revision == 0 && one.item.kind != Kind::Run;
        let mut tries = 1;
        loop {
            let mut admitted = admit::resources(principal, project, resources, mode, &self.alerts)?;
            let merges = admitted.iter().any(may_merge);
            // Objects come at a high rate and are seldom edited, so they are read only once the database has said so.
            if admitted.iter().any(|one| may_merge(one) && (tries > 1 || one.item.kind != Kind::Object)) {
                admitted = self.keep_edits(principal, project, resources, admitted).await?;
            }
            let mut choices = Choices::new(&self.db, project);
            for (index, (one, resource)) in admitted.iter_mut().zip(resources).enumerate() {
                choices.settle(one, &format!("resources[{index}].")).await?;
                if one.was_pinned {
                    one.item.applied.get_or_insert_with(|| declared(resource));
                }
            }
            crate::architectures::admit::check(&self.db, project, principal.cluster(), &admitted).await?;
            crate::architectures::decisions::check_apply(&self.db, principal, project, &admitted).await?;
            match self.store(principal, project, admitted, dry_run).await {
                Err(status) if merges && tries < TRIES && Reason::of(&status) == Some(Reason::Conflict) => tries += 1,
                stored => return stored,
            }
        }
    }

    async fn keep_edits(
        &self,
        principal: &Principal,
        project: &str,
        resources: &[v1::Resource],
        admitted: Vec<Admitted>,
    ) -> Result<Vec<Admitted>, Status> {
        let mut edited = self.db.edited(project, &admitted.iter().map(|one| &one.item).collect::<Vec<_>>()).await?;
        // The database refuses one of another cluster, and nothing of it may show in an error before that.
        edited.retain(|(index, stored, _)| {
            admitted[*index].item.revision == 0 && principal.may_change(&stored.scope).is_ok()
        });
        if edited.is_empty() {
            return Ok(admitted);
        }
        let mut merged = resources.to_vec();
        for (index, stored, last) in &edited {
            let Declared { labels, spec } =
                merge(admitted[*index].item.kind, stored, last, &declared(&resources[*index]));
            let metadata = merged[*index].metadata.get_or_insert_default();
            (metadata.labels, metadata.revision) = (labels, stored.revision);
            merged[*index].spec = spec;
        }
        let mut kept = admit::resources(principal, project, &merged, Mode::Put, &self.alerts)?;
        for (index, stored, _) in edited {
            let (plain, item) = (&admitted[index].item, &mut kept[index].item);
            if (&plain.labels, &plain.spec) != (&item.labels, &item.spec) {
                item.applied = Some(declared(&resources[index]));
            }
            // A migration may have written the same spec in another order.
            if item.kind.canonical_spec(&stored.spec).is_ok_and(|spec| spec == item.spec) {
                item.spec = stored.spec;
            }
        }
        Ok(kept)
    }
}
