//! What takes someone who may approve, beside `approve` itself: a destroy, and loosening what holds a plan.

use outrigger_db::{Db, Stored, architectures::Ask, resources::Filter};
use outrigger_model::{
    Kind,
    kinds::{ArchitecturePhase, ArchitectureRef, ArchitectureSpec, ArchitectureStatus, Class},
};
use outrigger_proto::{Reason, v1};
use tonic::Status;

use super::{
    requests::Architectures,
    surroundings::{Key, Surroundings},
};
use crate::{
    authz::{Subject, Target, Verb, allows},
    features::resources::{Draft, Request, resolve},
};

const ARCHITECTURES: Target = Target::Kind(Kind::Architecture);

pub fn may_approve(subject: &Subject, architecture: &Stored) -> bool {
    allows(subject, Verb::Approve, ARCHITECTURES.of("").one(&architecture.name, &architecture.labels.0))
}

const CLASSES: [Class; 3] = [Class::Cosmetic, Class::Functional, Class::Critical];

/// For each class, whether a plan of it would wait. Under a policy that is missing, none is applied.
async fn holds(around: &mut Surroundings<'_>, spec: &str, own: &ArchitectureRef) -> Result<[bool; 3], Status> {
    let spec: ArchitectureSpec = outrigger_db::parse_stored(spec, || format!("the spec of architecture {own}"))?;
    let policy = around.policy(&spec, own).await?;
    Ok(CLASSES.map(|class| policy.as_ref().map_or(true, |(policy, _)| policy.remedy(class).holds())))
}

fn refusal(own: &ArchitectureRef, what: &str) -> Status {
    Reason::Forbidden.status(format!(
        "a plan of architecture {own} is held or rejected, so only someone who may approve it can {what}"
    ))
}

fn reference(stored: &Stored) -> ArchitectureRef {
    ArchitectureRef::new(&stored.cluster, &stored.namespace, &stored.name)
}

pub async fn check_apply(request: &Request<'_>, drafts: &[Draft]) -> Result<(), Status> {
    let Request { context, subject, project } = *request;
    let db = &context.db;
    let items = drafts
        .iter()
        .map(|one| &one.item)
        .filter(|item| matches!(item.kind, Kind::Architecture | Kind::RemediationPolicy));
    let changes: Vec<(Key, _)> = items.map(|item| (super::admit::key(item), Some(item.spec.clone()))).collect();
    if allows(subject, Verb::Approve, ARCHITECTURES.of("")) {
        return Ok(());
    }
    let (mut before, mut after) = (Surroundings::new(db, project), Surroundings::new(db, project));
    after.specs.extend(changes);
    for stored in db.undecided_architectures(project).await? {
        let own = reference(&stored);
        if may_approve(subject, &stored) || !["", &own.cluster].contains(&subject.cluster()) {
            continue;
        }
        let key = (Kind::Architecture, own.cluster.clone(), own.namespace.clone(), own.name.clone());
        let spec = after.specs.get(&key).cloned().flatten().unwrap_or_else(|| stored.spec.clone());
        let (held, holds) = (holds(&mut before, &stored.spec, &own).await?, holds(&mut after, &spec, &own).await?);
        if held.into_iter().zip(holds).any(|(held, holds)| held && !holds) {
            return Err(refusal(&own, "loosen its policy"));
        }
    }
    Ok(())
}

pub async fn check_delete(request: &Request<'_>, policy: &Stored) -> Result<(), Status> {
    for stored in request.context.db.undecided_architectures(request.project).await? {
        let is_beside = (&stored.cluster, &stored.namespace) == (&policy.cluster, &policy.namespace);
        if is_beside
            && !may_approve(request.subject, &stored)
            && stored.parse_spec::<ArchitectureSpec>()?.remediation_policy_ref.as_ref() == Some(&policy.name)
        {
            return Err(refusal(&reference(&stored), "delete its policy"));
        }
    }
    Ok(())
}

/// Marks an architecture as being deleted. If the subject may approve, that also approves destroying this generation.
pub async fn request_deletion(db: &Db, subject: &Subject, project: &str, found: Stored) -> Result<Stored, Status> {
    let approved = may_approve(subject, &found).then_some(found.generation);
    db.ask_architecture(project, found.uid, Ask::Delete(approved), &subject.actor()).await?;
    Ok(found)
}

impl Architectures {
    /// Marks one as being deleted, for a subject that may delete it, and approves nothing. Gives nothing for another kind.
    pub async fn withdraw(
        &self,
        subject: &Subject,
        filter: &Filter,
        found: &Stored,
    ) -> Result<Option<v1::Resource>, Status> {
        if filter.kind != Kind::Architecture {
            return Ok(None);
        }
        self.context.db.ask_architecture(&filter.project, found.uid, Ask::Delete(None), &subject.actor()).await?;
        Ok(Some(found.clone().into_wire(&filter.project)))
    }

    /// An approver may delete nothing, but approves a destroy by deleting what someone else has deleted already.
    /// Gives nothing if this delete is not such a one.
    pub async fn approve_destroy(
        &self,
        subject: &Subject,
        reference: &v1::Reference,
    ) -> Result<Option<v1::Resource>, Status> {
        if reference.kind.parse() != Ok(Kind::Architecture)
            || !allows(subject, Verb::Approve, ARCHITECTURES.of("").some())
            || allows(subject, Verb::Delete, ARCHITECTURES.of(""))
        {
            return Ok(None);
        }
        let db = &self.context.db;
        let Ok((filter, found)) = resolve(db, subject, Verb::Approve, reference.clone()).await else { return Ok(None) };
        if found.parse_status::<ArchitectureStatus>()?.phase != ArchitecturePhase::Finalizing {
            return Ok(None);
        }
        Ok(Some(request_deletion(db, subject, &filter.project, found).await?.into_wire(&filter.project)))
    }
}
