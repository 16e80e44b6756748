//! What takes someone who may approve, beside `approve` itself: a destroy, and loosening what holds a plan.

use outrigger_db::{Db, architectures::Ask, resources::Stored};
use outrigger_model::{
    Action, Kind,
    kinds::{ArchitecturePhase, ArchitectureRef, ArchitectureSpec, ArchitectureStatus, Class},
};
use outrigger_proto::{Reason, v1};
use tonic::Status;

use super::surroundings::{Key, Surroundings};
use crate::{Control, auth::Principal, resources::admit::Admitted};

const CLASSES: [Class; 3] = [Class::Cosmetic, Class::Functional, Class::Critical];

/// For each class, whether a plan of it would wait. Under a policy that is missing, none is applied.
async fn holds(around: &mut Surroundings<'_>, spec: &str, own: &ArchitectureRef) -> Result<[bool; 3], Status> {
    let spec: ArchitectureSpec = serde_json::from_str(spec).unwrap_or_default();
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

pub async fn check_apply(db: &Db, principal: &Principal, project: &str, admitted: &[Admitted]) -> Result<(), Status> {
    let items = admitted
        .iter()
        .map(|one| &one.item)
        .filter(|item| matches!(item.kind, Kind::Architecture | Kind::RemediationPolicy));
    let changes: Vec<(Key, _)> = items.map(|item| (super::admit::key(item), Some(item.spec.clone()))).collect();
    if changes.is_empty() || principal.role().allows(Action::Approve) {
        return Ok(());
    }
    let (mut before, mut after) = (Surroundings::new(db, project), Surroundings::new(db, project));
    after.specs.extend(changes);
    for stored in db.undecided_architectures(project).await? {
        let own = reference(&stored);
        let key = (Kind::Architecture, own.cluster.clone(), own.namespace.clone(), own.name.clone());
        let spec = after.specs.get(&key).cloned().flatten().unwrap_or_else(|| stored.spec.clone());
        let (held, holds) = (holds(&mut before, &stored.spec, &own).await?, holds(&mut after, &spec, &own).await?);
        if principal.may_change(&own.cluster).is_ok() && held.into_iter().zip(holds).any(|(held, holds)| held && !holds)
        {
            return Err(refusal(&own, "loosen its policy"));
        }
    }
    Ok(())
}

pub async fn check_delete(db: &Db, principal: &Principal, project: &str, policy: &Stored) -> Result<(), Status> {
    if principal.role().allows(Action::Approve) {
        return Ok(());
    }
    let is_user = |stored: &Stored| {
        let spec: ArchitectureSpec = serde_json::from_str(&stored.spec).unwrap_or_default();
        (&stored.cluster, &stored.namespace, spec.remediation_policy_ref.as_ref())
            == (&policy.cluster, &policy.namespace, Some(&policy.name))
    };
    let user = db.undecided_architectures(project).await?.into_iter().find(is_user);
    user.map_or(Ok(()), |user| Err(refusal(&reference(&user), "delete its policy")))
}

impl Control {
    pub(crate) async fn delete_architecture(
        &self,
        principal: &Principal,
        project: &str,
        found: Stored,
    ) -> Result<v1::Resource, Status> {
        let approved = principal.role().allows(Action::Approve).then_some(found.generation);
        self.db.ask_architecture(project, found.uid, Ask::Delete(approved), &principal.actor()).await?;
        Ok(found.into_wire(project))
    }

    /// An approver may delete nothing, but approves a destroy by deleting what someone else has deleted already.
    pub(crate) async fn second_delete(
        &self,
        principal: &Principal,
        reference: &Option<v1::Reference>,
    ) -> Result<Option<v1::Resource>, Status> {
        let is_architecture =
            reference.as_ref().is_some_and(|reference| reference.kind.parse() == Ok(Kind::Architecture));
        if !is_architecture
            || principal.role().allows(Action::WriteInCluster)
            || !principal.role().allows(Action::Approve)
        {
            return Ok(None);
        }
        let (filter, found) = self.resolve(principal, Action::Approve, reference.clone()).await?;
        if serde_json::from_str::<ArchitectureStatus>(&found.status).unwrap_or_default().phase
            != ArchitecturePhase::Finalizing
        {
            return Ok(None);
        }
        self.delete_architecture(principal, &filter.project, found).await.map(Some)
    }
}
