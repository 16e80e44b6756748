//! A project's roles and bindings, and the rights that they come to.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use outrigger_db::{Db, access::Holding};
use outrigger_model::{
    Kind, Role,
    kinds::{RoleBindingSpec, RoleSpec},
    rights::{On, Reach, Rule, Subset},
};
use parking_lot::Mutex;

use super::{Target, Verb, roles};

#[derive(Default)]
pub struct Policy {
    pub roles: BTreeMap<String, RoleSpec>,
    pub bindings: Vec<RoleBindingSpec>,
}

impl Policy {
    pub async fn read(db: &Db, project: &str) -> outrigger_db::Result<Self> {
        let mut policy = Self::default();
        for stored in db.policy(project).await? {
            let read = match stored.kind == Kind::Role.as_str() {
                true => stored.parse_spec().map(|spec| _ = policy.roles.insert(stored.name.clone(), spec)),
                false => stored.parse_spec().map(|spec| policy.bindings.push(spec)),
            };
            // Roles only add, so passing one over gives nobody more. To fail would shut everyone out.
            if let Err(error) = read {
                tracing::error!(project, %error, "a role or a binding gives no rights");
            }
        }
        Ok(policy)
    }

    /// The names of those that are bound to a person, and exist.
    pub fn roles_of(&self, email: &str, groups: &[String]) -> Vec<String> {
        let bound = self.bindings.iter().filter(|binding| binding.binds(email, groups)).map(|binding| &binding.role);
        let exists = |role: &&String| role.parse::<Role>().is_ok() || self.roles.contains_key(*role);
        bound.filter(exists).cloned().collect::<BTreeSet<_>>().into_iter().collect()
    }

    pub fn rights(&self, roles: Vec<String>) -> Rights {
        Rights {
            built_in: roles.iter().filter_map(|role| role.parse().ok()).collect(),
            rules: roles.iter().filter_map(|role| self.roles.get(role)).flat_map(|role| role.rules.clone()).collect(),
            roles,
        }
    }
}

/// Keeps each project's policy for as long as its version stands. That comes with each token's lookup, so a change holds from its commit.
pub struct Policies {
    db: Db,
    known: Mutex<HashMap<String, (i64, Arc<Policy>)>>,
}

impl Policies {
    pub fn new(db: &Db) -> Self {
        Self { db: db.clone(), known: Mutex::default() }
    }

    pub async fn at(&self, project: &str, version: i64) -> outrigger_db::Result<Arc<Policy>> {
        if let Some((_, policy)) = self.known.lock().get(project).filter(|(known, _)| *known == version) {
            return Ok(policy.clone());
        }
        let policy = Arc::new(Policy::read(&self.db, project).await?);
        self.known.lock().insert(project.to_owned(), (version, policy.clone()));
        Ok(policy)
    }

    pub async fn rights(&self, project: &str, email: &str, holding: &Holding) -> outrigger_db::Result<Rights> {
        let own = vec![holding.role.clone()];
        if is_fixed(holding) {
            return Ok(Policy::default().rights(own));
        }
        let policy = self.at(project, holding.policy).await?;
        Ok(policy.rights(if holding.role.is_empty() { policy.roles_of(email, &holding.groups) } else { own }))
    }
}

/// Whether no role or binding can change what it may do.
pub fn is_fixed(holding: &Holding) -> bool {
    holding.role.parse::<Role>().is_ok()
}

/// All that some roles allow together.
#[derive(Clone, Debug)]
pub struct Rights {
    /// Their names.
    pub roles: Vec<String>,
    pub(super) built_in: Vec<Role>,
    pub(super) rules: Vec<Rule>,
}

/// What a lesser token of this role keeps.
fn lesser_verbs(role: Role) -> &'static [Verb] {
    if role == Role::Caller { &[Verb::Call] } else { &[Verb::Get, Verb::Logs] }
}

/// A service that is shown a token could read these with it.
fn is_for_services(on: &On) -> bool {
    !matches!(on, On::Artifacts | On::Audit | On::Recordings)
}

impl Rights {
    pub(super) fn has_built_in(&self, verb: Verb, target: Target) -> bool {
        self.built_in.iter().any(|role| roles::has(*role, verb, target))
    }

    /// What its rules give a verb on.
    pub(super) fn subsets(&self, verb: Verb, target: Target) -> impl Iterator<Item = Subset> {
        let gives = move |rule: &&Rule| match target {
            Target::AnyKind => rule.verbs.contains(&verb),
            Target::ModelNames => rule.gives(verb, On::Kind(Kind::Provider)),
            target => target.in_rules().is_some_and(|on| rule.gives(verb, on)),
        };
        self.rules.iter().filter(gives).map(move |rule| rule.subset(verb))
    }

    /// The part that a lesser token has: a viewer's, or a caller's.
    pub fn lesser(mut self, role: Role, has_target: bool) -> Self {
        let verbs = lesser_verbs(role);
        // An editor reaches a closed provider or a port only by a token that is held to that one.
        if has_target && self.has_built_in(Verb::Call, Target::ClosedProviders) {
            let kinds = [Kind::Provider, Kind::Machine].map(On::Kind).into();
            self.rules.push(Rule { verbs: vec![Verb::Call], kinds, ..Rule::default() });
        }
        self.built_in = self.has_built_in(verbs[0], Target::AnyKind).then_some(role).into_iter().collect();
        self.rules.retain_mut(|rule| {
            rule.verbs.retain(|verb| verbs.contains(verb));
            rule.kinds.retain(is_for_services);
            !rule.verbs.is_empty() && !rule.kinds.is_empty()
        });
        self
    }

    /// Whether it has no more than a lesser token of this role could, and so may be shown to the service that takes those.
    pub fn is_within(&self, role: Role) -> bool {
        let is_lesser = |rule: &Rule| {
            rule.verbs.iter().all(|verb| lesser_verbs(role).contains(verb)) && rule.kinds.iter().all(is_for_services)
        };
        self.built_in.iter().all(|own| *own == role) && self.rules.iter().all(is_lesser)
    }

    /// Of rights that are within a lesser role.
    pub fn into_reach(self) -> Reach {
        Reach { is_built_in: !self.built_in.is_empty(), rules: self.rules }
    }
}
