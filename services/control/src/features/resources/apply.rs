//! An apply, from its manifests to what is stored: it keeps edits, settles placements, and asks each kind.

use outrigger_db::apply::{Declared, Mode};
use outrigger_proto::{Reason, v1};
use tonic::Status;

use super::{Draft, Request, Resources, draft::drafts, kinds::behaviour_of, merge::merge};
use crate::{
    authz::{Subject, Target, Verb, allows},
    features::placement::Choices,
};

/// How often an apply is tried on a resource that keeps changing.
const TRIES: usize = 10;

fn declared(resource: &v1::Resource) -> Declared {
    let labels = resource.metadata.as_ref().map(|metadata| metadata.labels.clone()).unwrap_or_default();
    Declared { labels, spec: resource.spec.clone() }
}

impl Resources {
    pub async fn apply(
        &self,
        subject: &Subject,
        project: &str,
        resources: &[v1::Resource],
        mode: Mode,
        dry_run: bool,
    ) -> Result<Vec<v1::Applied>, Status> {
        let request = Request { context: &self.context, subject, project };
        let may_merge = |draft: &Draft| mode == Mode::Put && draft.item.revision == 0 && draft.item.run.is_none();
        let mut tries = 1;
        loop {
            let mut drafts = drafts(&request, resources, mode)?;
            let merges = drafts.iter().any(may_merge);
            // Free-form resources come at a high rate and are seldom edited, so they are read only after a conflict.
            if drafts.iter().any(|draft| may_merge(draft) && (tries > 1 || !draft.item.kind.is_free_form())) {
                drafts = keep_edits(&request, resources, drafts).await?;
            }
            let mut choices = Choices::new(&self.context.db, project);
            for (index, (draft, resource)) in drafts.iter_mut().zip(resources).enumerate() {
                if draft.pin(&self.context, &mut choices, &format!("resources[{index}].")).await? {
                    draft.item.applied.get_or_insert_with(|| declared(resource));
                }
            }
            admit_together(&request, &mut drafts).await?;
            let has_read_status =
                drafts.iter().any(|draft| draft.item.new_status.as_ref().is_some_and(|new| new.seen.is_some()));
            match self.store(subject, project, drafts, dry_run).await {
                Err(status)
                    if (merges || has_read_status)
                        && tries < TRIES
                        && Reason::of(&status) == Some(Reason::Conflict) =>
                {
                    tries += 1
                }
                stored => return stored,
            }
        }
    }
}

/// Asks each kind once, in the order in which the call first has them.
async fn admit_together(request: &Request<'_>, drafts: &mut [Draft]) -> Result<(), Status> {
    let mut asked = Vec::new();
    for index in 0..drafts.len() {
        let kind = drafts[index].item.kind;
        if !asked.contains(&kind) {
            asked.push(kind);
            behaviour_of(kind).map_err(Status::internal)?.admit_together(request, drafts).await?;
        }
    }
    Ok(())
}

/// Gives the drafts with the edits that were made since the last apply merged in.
async fn keep_edits(
    request: &Request<'_>,
    resources: &[v1::Resource],
    plain: Vec<Draft>,
) -> Result<Vec<Draft>, Status> {
    let items: Vec<_> = plain.iter().map(|draft| &draft.item).collect();
    let mut edited = request.context.db.edited(request.project, &items).await?;
    // The database refuses a resource of another cluster, and nothing of it may show in an error before that.
    edited.retain(|(index, stored, _)| {
        items[*index].revision == 0
            && allows(request.subject, Verb::Apply, Target::Kind(items[*index].kind).within(&stored.scope))
    });
    if edited.is_empty() {
        return Ok(plain);
    }
    let mut merged = resources.to_vec();
    for (index, stored, last) in &edited {
        let Declared { labels, spec } = merge(items[*index].kind, stored, last, &declared(&resources[*index]))?;
        let metadata = merged[*index].metadata.get_or_insert_default();
        metadata.labels = labels;
        metadata.revision = stored.revision;
        merged[*index].spec = spec;
    }
    let mut kept = drafts(request, &merged, Mode::Put)?;
    for (index, stored, _) in edited {
        let item = &mut kept[index].item;
        if (&items[index].labels, &items[index].spec) != (&item.labels, &item.spec) {
            item.applied = Some(declared(&resources[index]));
        }
        // A migration may have written the same spec in another order.
        if item.kind.canonical_spec(&stored.spec).is_ok_and(|spec| spec == item.spec) {
            item.spec = stored.spec;
        }
    }
    Ok(kept)
}
