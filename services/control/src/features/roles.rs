//! The kinds Role and RoleBinding. `authz` judges by them.

use outrigger_db::{Db, Stored, hooks::Hook, resources::Filter};
use outrigger_model::{
    Invalid, Kind, Metadata, Role,
    kinds::{RoleBindingSpec, RoleSpec},
    unknown_name,
};
use outrigger_proto::Reason;
use serde_json::{Value, json};
use tonic::Status;

use crate::{
    authz::{Policy, Subject},
    features::{
        context::Context,
        resources::{Behaviour, Confinement, Creation, Draft, Power, Request, invalid_at, of_kind},
    },
};

const HOOK: &str = "on_policy_changed";
/// Of roles and bindings together. Each replica keeps them in memory.
const MAX_IN_PROJECT: usize = 4096;

/// Says why a name is no role, if it is none.
pub fn check_exists(policy: &Policy, role: &str) -> Result<(), String> {
    let known: Vec<_> =
        Role::ALL.map(Role::as_str).into_iter().chain(policy.roles.keys().map(String::as_str)).collect();
    if known.contains(&role) { Ok(()) } else { Err(unknown_name("role", role, &known)) }
}

fn check_grant(subject: &Subject, name: &str, role: &RoleSpec) -> Result<(), Status> {
    match role.rules.iter().find_map(|rule| subject.rights().lacks_of_rule(rule)) {
        Some(right) => Err(refusal(subject, &format!("role {name} would let its holders {right}"))),
        None => Ok(()),
    }
}

fn refusal(subject: &Subject, what: &str) -> Status {
    Reason::Forbidden.status(format!("{what}, and {} cannot grant a right that it lacks", subject.description()))
}

/// The policy with the roles of this call in it.
async fn policy_after(request: &Request<'_>, drafts: &[Draft]) -> Result<Policy, Status> {
    let mut policy = Policy::read(&request.context.db, request.project).await?;
    let new =
        drafts.iter().filter(|it| matches!(it.item.kind, Kind::Role | Kind::RoleBinding) && it.old_labels.is_none());
    if policy.roles.len() + policy.bindings.len() + new.count() > MAX_IN_PROJECT {
        return Err(Reason::Invalid.status(format!("a project may have {MAX_IN_PROJECT} roles and bindings at most")));
    }
    policy
        .roles
        .extend(of_kind(drafts, Kind::Role)?.into_iter().map(|(_, draft, spec)| (draft.item.name.clone(), spec)));
    Ok(policy)
}

async fn check_roles(request: &Request<'_>, drafts: &[Draft]) -> Result<(), Status> {
    policy_after(request, drafts).await?;
    of_kind(drafts, Kind::Role)?
        .iter()
        .try_for_each(|(_, draft, spec)| check_grant(request.subject, &draft.item.name, spec))
}

/// A binding's role must exist, or whoever made one of that name later would fill it.
async fn check_bindings(request: &Request<'_>, drafts: &[Draft]) -> Result<(), Status> {
    let (policy, subject) = (policy_after(request, drafts).await?, request.subject);
    for (index, _, RoleBindingSpec { role, .. }) in of_kind(drafts, Kind::RoleBinding)? {
        check_exists(&policy, &role).map_err(|why| invalid_at(index, Invalid::new("spec.role", why)))?;
        match policy.roles.get(&role) {
            Some(spec) => check_grant(subject, &role, spec)?,
            None if role.parse().is_ok_and(|role| subject.rights().includes(role)) => {}
            None => return Err(refusal(subject, &format!("this binds the built-in role {role}"))),
        }
    }
    Ok(())
}

/// Whoever still had it would get the rights of the next role of that name.
async fn check_unused(request: &Request<'_>, role: &str) -> Result<(), Status> {
    let db = &request.context.db;
    let bindings =
        Policy::read(db, request.project).await?.bindings.iter().filter(|binding| binding.role == role).count();
    match (bindings, db.tokens_with_role(request.project, role).await?) {
        (0, 0) => Ok(()),
        (bindings, tokens) => Err(Reason::Refused.status(format!(
            "role {role} is in use (bindings: {bindings}, tokens: {tokens}); delete or revoke those first, or take its rights away with `rules: []`"
        ))),
    }
}

async fn delete(request: &Request<'_>, found: Stored) -> Result<Stored, Status> {
    let deleted = request.delete(&found, Some(Hook::new(HOOK))).await?;
    request.context.db.tokens_revoked();
    Ok(deleted)
}

#[tonic::async_trait]
impl Behaviour for RoleSpec {
    const CREATION: Creation = Creation::ByApply;

    fn confinement(&self, _: &Metadata) -> Confinement {
        Confinement::Project
    }

    fn secrets(&self) -> Vec<&str> {
        Vec::new()
    }

    fn powers(&self) -> Vec<Power> {
        Vec::new()
    }

    fn first_status(&self) -> Value {
        json!({})
    }

    fn admit(&self, _: &Context, draft: &mut Draft) -> Result<(), Invalid> {
        if draft.item.name.parse::<Role>().is_ok() {
            return Err(Invalid::new(
                "metadata.name",
                format!("{} is a built-in role; give this one another name", draft.item.name),
            ));
        }
        draft.item.hook = Some(Hook::new(HOOK));
        Ok(())
    }

    async fn admit_together(request: &Request<'_>, drafts: &mut [Draft]) -> Result<(), Status> {
        check_roles(request, drafts).await
    }

    async fn delete(request: &Request<'_>, found: Stored) -> Result<Stored, Status> {
        check_unused(request, &found.name).await?;
        delete(request, found).await
    }

    async fn complete(_: &Db, _: &Filter, _: &mut [Stored]) -> outrigger_db::Result<()> {
        Ok(())
    }

    fn start(_: &Context) -> anyhow::Result<()> {
        Ok(())
    }
}

#[tonic::async_trait]
impl Behaviour for RoleBindingSpec {
    const CREATION: Creation = Creation::ByApply;

    fn confinement(&self, _: &Metadata) -> Confinement {
        Confinement::Project
    }

    fn secrets(&self) -> Vec<&str> {
        Vec::new()
    }

    fn powers(&self) -> Vec<Power> {
        Vec::new()
    }

    fn first_status(&self) -> Value {
        json!({})
    }

    fn admit(&self, _: &Context, draft: &mut Draft) -> Result<(), Invalid> {
        draft.item.hook = Some(Hook::new(HOOK));
        Ok(())
    }

    async fn admit_together(request: &Request<'_>, drafts: &mut [Draft]) -> Result<(), Status> {
        check_bindings(request, drafts).await
    }

    async fn delete(request: &Request<'_>, found: Stored) -> Result<Stored, Status> {
        delete(request, found).await
    }

    async fn complete(_: &Db, _: &Filter, _: &mut [Stored]) -> outrigger_db::Result<()> {
        Ok(())
    }

    fn start(_: &Context) -> anyhow::Result<()> {
        Ok(())
    }
}
