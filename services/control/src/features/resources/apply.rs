//! An apply, from its manifests to what is stored: it keeps edits, settles placements, and asks each kind.

use std::sync::Arc;

use outrigger_db::apply::{Before, Declared, MAX_STORED_BYTES, Mode, Note};
use outrigger_proto::{Reason, v1};
use tonic::Status;

use super::{
    Draft, Request, Resources, changes, draft::drafts, kinds::behaviour_of, merge::merge, preview, rights, sets,
    warnings::placement_warnings,
};
use crate::{
    authz::{Subject, Target, Verb, allows},
    features::placement::Choices,
};

/// How often an apply is tried on a resource that keeps changing.
const TRIES: usize = 10;

/// How an apply is made. The fields are those of `ApplyRequest`.
#[derive(Clone, Copy)]
pub struct Options<'a> {
    pub mode: Mode,
    pub dry_run: bool,
    /// Empty for none.
    pub set: &'a str,
    pub find_absent: bool,
    pub preview: bool,
    pub take_over: bool,
}

impl Options<'_> {
    fn check(&self, resources: &[v1::Resource]) -> Result<(), Status> {
        let has_set = !self.set.is_empty();
        if has_set {
            sets::check_name(self.set)?;
        }
        let faults = [
            (has_set && self.mode != Mode::Put, "a set cannot go with only creating, only updating or replacing"),
            (self.find_absent && !has_set, "finding absent members needs a set"),
            (self.find_absent && resources.is_empty(), "with no resource, every member of the set would be pruned"),
            (self.preview && !self.dry_run, "a preview needs a dry run"),
        ];
        faults.into_iter().find(|(is_so, _)| *is_so).map_or(Ok(()), |(_, why)| Err(Reason::Invalid.status(why)))
    }
}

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
        options: Options<'_>,
    ) -> Result<v1::ApplyResponse, Status> {
        options.check(resources)?;
        let Options { mode, dry_run, set, .. } = options;
        let request = Request { context: &self.context, subject, project };
        let may_merge = |draft: &Draft| mode == Mode::Put && draft.item.revision == 0 && draft.item.run.is_none();
        let mut tries = 1;
        loop {
            let mut drafts = drafts(&request, resources, mode)?;
            let merges = drafts.iter().any(may_merge);
            let before = read_stored(&request, &drafts, tries > 1 && merges).await?;
            if merges {
                drafts = keep_edits(&request, resources, drafts, &before)?;
            }
            rights::check(&request, &mut drafts, &before).await?;
            let mut choices = Choices::new(&self.context.db, project);
            for (index, (draft, resource)) in drafts.iter_mut().zip(resources).enumerate() {
                before[index].iter().for_each(|before| draft.keep_roaming(before));
                if draft.pin(&self.context, &mut choices, &format!("resources[{index}].")).await? {
                    draft.item.applied.get_or_insert_with(|| declared(resource));
                }
            }
            drafts.iter_mut().zip(&before).for_each(|(draft, before)| annotate(subject, draft, before.as_ref()));
            admit_together(&request, &mut drafts).await?;
            if !set.is_empty() {
                if !options.take_over {
                    sets::check_none_is_anothers(&request, set, &drafts).await?;
                }
                drafts.iter_mut().for_each(|draft| draft.item.set = Some(set.to_owned()));
            }
            let absent = if options.find_absent { sets::absent(&request, set, &drafts).await? } else { Vec::new() };
            let warnings = placement_warnings(&request, &drafts).await?;
            let would_be: Vec<_> = drafts.iter().filter(|_| options.preview).map(preview::would_be).collect();
            let has_read = |draft: &Draft| {
                draft.item.seen.is_some() || draft.item.new_status.as_ref().is_some_and(|new| new.seen.is_some())
            };
            let has_read_status = drafts.iter().any(has_read);
            match self.store(subject, project, drafts, dry_run).await {
                Err(status)
                    if (merges || has_read_status)
                        && tries < TRIES
                        && Reason::of(&status) == Some(Reason::Conflict) =>
                {
                    tries += 1
                }
                stored => {
                    let mut results = stored?;
                    preview::add(&request, &mut results, would_be).await?;
                    return Ok(v1::ApplyResponse { results, absent, set: set.to_owned(), warnings });
                }
            }
        }
    }
}

/// Free-form resources and runs come at a high rate and are seldom edited, so unless a rule gives the right to them, they are
/// read only after a conflict.
async fn read_stored(
    request: &Request<'_>,
    drafts: &[Draft],
    after_conflict: bool,
) -> Result<Vec<Option<Before>>, Status> {
    let is_wanted = |draft: &Draft| {
        draft.is_by_rule(request.subject) || !(draft.item.kind.is_free_form() || draft.item.run.is_some())
    };
    let (items, wanted): (Vec<_>, Vec<_>) = drafts.iter().map(|draft| (&draft.item, is_wanted(draft))).unzip();
    if !after_conflict && !wanted.contains(&true) {
        return Ok(vec![None; drafts.len()]);
    }
    let mut found = request.context.db.stored(request.project, &items, &wanted).await?.ok_or_else(|| {
        let limit = MAX_STORED_BYTES >> 20;
        Reason::Invalid.status(format!(
            "the specs that this would replace are more than the limit of {limit} MiB; apply fewer at once"
        ))
    })?;
    for (draft, before) in drafts.iter().zip(&mut found) {
        // The database refuses a resource of another cluster, and nothing of it may show in an error before that.
        before.take_if(|it| {
            !allows(request.subject, Verb::Apply, Target::Kind(draft.item.kind).within(&it.stored.scope).some())
        });
        before.iter().try_for_each(|before| rights::authorise_stored(request.subject, draft, &before.stored))?;
    }
    Ok(found)
}

fn annotate(subject: &Subject, draft: &mut Draft, before: Option<&Before>) {
    let stored = before.map(|before| &before.stored);
    draft.old_labels = stored.map(|stored| stored.labels.0.clone());
    if let (Some(note), Some(_)) = (&mut draft.item.note, draft.item.run) {
        Arc::make_mut(note).started_by = Some(subject.starter());
    } else if !draft.item.kind.is_free_form() {
        draft.item.note = Some(Arc::new(Note { detail: changes::describe(stored, &draft.item), ..Note::default() }));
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
fn keep_edits(
    request: &Request<'_>,
    resources: &[v1::Resource],
    plain: Vec<Draft>,
    before: &[Option<Before>],
) -> Result<Vec<Draft>, Status> {
    let items: Vec<_> = plain.iter().map(|draft| &draft.item).collect();
    let edited = before.iter().enumerate().filter(|(index, _)| items[*index].revision == 0);
    let edited: Vec<_> =
        edited.filter_map(|(index, it)| Some((index, &it.as_ref()?.stored, it.as_ref()?.applied.as_ref()?))).collect();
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
            item.spec.clone_from(&stored.spec);
        }
    }
    Ok(kept)
}
