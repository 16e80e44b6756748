//! Applying, reading and deleting resources. All that differs from kind to kind is in that kind's [`Behaviour`].

mod apply;
mod behaviour;
mod changes;
mod draft;
mod kinds;
mod merge;
mod pinning;
mod preview;
mod read;
mod rights;
mod sets;
mod warnings;

use std::{collections::HashMap, sync::Arc};

pub use apply::Options;
pub use behaviour::{Behaviour, Confinement, Creation, Request};
pub use draft::{Draft, invalid_at, of_kind, within_limit};
pub use kinds::secrets_of;
use outrigger_db::{
    Batcher, Stored,
    apply::{Apply, Item, Mode, Outcome},
    quotas::{Weighed, resource_weight},
    resources::Filter,
};
use outrigger_model::{Kind, names::quoted};
use outrigger_proto::{
    Reason,
    v1::{self, Reference, applied},
};
pub use read::{filter_for, get, list, present, resolve};
pub use rights::{Power, authorise_secrets};
use tonic::Status;
pub use warnings::some_of;

use self::kinds::{BEHAVIOURS, behaviour_of};
use crate::{
    authz::{self, Subject, Target, Verb, authorise},
    features::{
        context::Context,
        placement::{Backlog, Placer},
    },
};

/// The most that one call may hold.
pub const MAX_REQUEST_BYTES: usize = 16 * 1024 * 1024;

pub struct Resources {
    context: Context,
    writer: Batcher<Apply>,
    placer: Arc<Placer>,
    pub backlog: Backlog,
}

impl Resources {
    /// Also starts every kind's loops.
    pub fn start(context: &Context, placer: Arc<Placer>) -> anyhow::Result<Arc<Self>> {
        BEHAVIOURS.iter().try_for_each(|behaviour| behaviour.start(context))?;
        pinning::start(context);
        Ok(Arc::new(Self {
            context: context.clone(),
            writer: Batcher::new(&context.db),
            placer,
            backlog: Backlog::new(&context.db, &context.config.limits),
        }))
    }

    /// The resource that a reference names, if the subject may delete it and it is a member of `set`, unless that is empty.
    pub async fn deletable(
        &self,
        subject: &Subject,
        reference: Reference,
        set: &str,
    ) -> Result<(Filter, Stored), Status> {
        let (filter, found) = resolve(&self.context.db, subject, Verb::Delete, reference).await?;
        behaviour_of(filter.kind).map_err(|why| Reason::Refused.status(why))?;
        authorise(
            subject,
            Verb::Delete,
            Target::Kind(filter.kind).within(&found.scope).one(&found.name, &found.labels.0),
        )?;
        if !set.is_empty() {
            sets::check_member(&self.context.db, &filter, set, &found).await?;
        }
        Ok((filter, found))
    }

    /// Deletes what [`Self::deletable`] gave.
    pub async fn delete(&self, subject: &Subject, filter: &Filter, found: Stored) -> Result<v1::Resource, Status> {
        let behaviour = behaviour_of(filter.kind).map_err(Status::internal)?;
        let request = Request { context: &self.context, subject, project: &filter.project };
        Ok(behaviour.delete(&request, found).await?.into_wire(&filter.project))
    }

    async fn admit_to_space(&self, project: &str, items: &[Item]) -> Result<(), Status> {
        let mut kinds = HashMap::<_, Vec<_>>::new();
        for Item { kind, cluster, namespace, name, spec, labels, .. } in items.iter().filter(|item| item.run.is_none())
        {
            let weight = resource_weight(spec.len(), labels);
            kinds.entry(*kind).or_default().push(Weighed { cluster, namespace, name, weight });
        }
        for (kind, resources) in kinds {
            self.context.space.admit(project, kind, &resources).await?;
        }
        Ok(())
    }

    /// Stores drafts, all or none, and gives what became of each.
    pub async fn store(
        &self,
        subject: &Subject,
        project: &str,
        drafts: Vec<Draft>,
        dry_run: bool,
    ) -> Result<Vec<v1::Applied>, Status> {
        let (items, needs): (Vec<_>, Vec<_>) = drafts.into_iter().map(|Draft { item, need, .. }| (item, need)).unzip();
        self.admit_to_space(project, &items).await?;
        if !dry_run {
            self.backlog.admit(project, subject.starter(), &items).await?;
        }
        let references = items.iter().map(|item| Reference {
            project: project.to_owned(),
            kind: item.kind.to_string(),
            name: item.name.clone(),
            cluster: item.cluster.clone(),
            namespace: item.namespace.clone(),
        });
        let references: Vec<_> = references.collect();
        let call = Apply {
            actor: subject.actor(),
            confined_to: subject.cluster().to_owned(),
            traceparent: subject.traceparent.clone(),
            items,
        };
        let applied = if dry_run {
            self.context.db.dry_run(project, call).await?
        } else {
            self.writer.call(project, call).await?
        };

        let results = references.into_iter().zip(&applied.outcomes).enumerate();
        let results = results
            .map(|(index, (reference, &(outcome, revision)))| result(subject, index, reference, outcome, revision));
        let results = results.collect::<Result<Vec<_>, _>>()?;
        if !dry_run {
            let created =
                needs.into_iter().zip(&results).filter(|(_, result)| result.outcome() == applied::Outcome::Created);
            self.placer.queued(created.filter_map(|(need, _)| need), applied.at);
        }
        Ok(results)
    }
}

/// Tells the caller what the database has made of one item.
fn result(
    subject: &Subject,
    index: usize,
    reference: Reference,
    outcome: Outcome,
    revision: i64,
) -> Result<v1::Applied, Status> {
    let refuse = |reason: Reason, field: &str, why: &str| {
        let message = format!("{} {}: {why}", reference.kind.to_lowercase(), quoted(&reference.name));
        Err(reason.with_fields(message, [(format!("resources[{index}].{field}"), why.to_owned())]))
    };
    let outcome = match outcome {
        Outcome::Created => applied::Outcome::Created,
        Outcome::Updated => applied::Outcome::Updated,
        Outcome::Unchanged => applied::Outcome::Unchanged,
        Outcome::Conflict | Outcome::Stale => {
            let why = format!(
                "conflict: it has changed, and its revision is now {revision}; get it again, or leave the revision out"
            );
            return refuse(Reason::Conflict, "metadata.revision", &why);
        }
        Outcome::Missing => {
            let why = match reference.kind.parse::<Kind>().and_then(behaviour_of).map(|behaviour| behaviour.creation())
            {
                Ok(Creation::Elsewhere { missing, .. }) => missing,
                _ => "it does not exist, or no longer does",
            };
            return refuse(Reason::NotFound, "metadata.name", why);
        }
        Outcome::Immutable => {
            return refuse(Reason::Refused, "spec", "a run's spec never changes; give the new run another name");
        }
        Outcome::Forbidden => return Err(authz::out_of_cluster(subject)),
    };
    Ok(v1::Applied { reference: Some(reference), outcome: outcome.into(), revision, before: None, after: None })
}
