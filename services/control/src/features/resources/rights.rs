//! The rights that an apply takes beyond its verb, so that none gives more than its author has.

use outrigger_db::{
    Db, Stored,
    apply::{Before, Seen},
    resources::Filter,
};
use outrigger_model::{Kind, Labels, kinds::Placement};
use outrigger_proto::Reason;
use tonic::Status;

use super::{Draft, Request};
use crate::authz::{Policy, Subject, Target, Verb, allows, authorise, is_built_in};

#[derive(Clone)]
pub enum Power {
    /// This verb on every machine that a placement could choose, as this user or else as any.
    OnMachines(Verb, Placement, Option<String>),
    /// This verb on a whole kind.
    OnAll(Verb, Kind),
    /// To start the job of this name.
    ToStart(String),
}

impl Power {
    pub fn to_run(placement: &Placement, user: &Option<String>) -> Self {
        Self::OnMachines(Verb::Run, placement.clone(), user.clone())
    }

    pub async fn authorise(&self, db: &Db, subject: &Subject) -> Result<(), Status> {
        let machines = Target::Kind(Kind::Machine).of("");
        match self {
            Self::OnAll(verb, kind) => authorise(subject, *verb, Target::Kind(*kind).of("")).map(drop),
            Self::ToStart(name) => {
                let job = db.find(&Filter::all(subject.project(), Kind::Job), name).await?.pop();
                let (cluster, labels) = job.map(|job| (job.scope, job.labels.0)).unwrap_or_default();
                authorise(subject, Verb::Start, Target::Kind(Kind::Job).within(&cluster).one(name, &labels)).map(drop)
            }
            Self::OnMachines(verb, ..) if allows(subject, *verb, machines) => Ok(()),
            Self::OnMachines(verb, placement, user) => {
                let mut labels = Labels::new();
                if let Some(name) = &placement.machine {
                    let found = db.find(&Filter::all(subject.project(), Kind::Machine), name).await?.pop();
                    labels.extend(found.into_iter().flat_map(|machine| machine.labels.0));
                }
                labels.extend(placement.labels.clone());
                authorise(subject, *verb, machines.these(placement.machine.as_deref(), &labels, user.as_deref()))
                    .map(drop)
            }
        }
    }
}

pub fn authorise_secrets(subject: &Subject, names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<(), Status> {
    let (secrets, labels) = (Target::Kind(Kind::Secret).of(""), Labels::new());
    names.into_iter().try_for_each(|name| authorise(subject, Verb::Use, secrets.one(name.as_ref(), &labels)).map(drop))
}

impl Draft {
    /// Whether the subject's right to it comes from rules, and so depends on what is stored.
    pub fn is_by_rule(&self, subject: &Subject) -> bool {
        !is_built_in(subject, Verb::Apply, Target::Kind(self.item.kind))
    }
}

/// The right to change what is stored, which may have other labels than its draft.
pub fn authorise_stored(subject: &Subject, draft: &Draft, stored: &Stored) -> Result<(), Status> {
    authorise(subject, Verb::Apply, Target::Kind(draft.item.kind).of("").one(&stored.name, &stored.labels.0)).map(drop)
}

/// Checks drafts as they are to be stored, against what they replace.
pub async fn check(request: &Request<'_>, drafts: &mut [Draft], before: &[Option<Before>]) -> Result<(), Status> {
    let Request { context, subject, project } = *request;
    let mut policy = None;
    for (draft, stored) in drafts.iter_mut().zip(before.iter().map(|before| before.as_ref().map(|it| &it.stored))) {
        if draft.is_by_rule(subject) {
            let seen = stored.map(|stored| Seen { generation: stored.generation, labels: stored.labels.0.clone() });
            draft.item.seen = Some(seen.unwrap_or_default());
            for power in draft.powers.iter().filter(|_| stored.is_none_or(|stored| stored.spec != draft.item.spec)) {
                power.authorise(&context.db, subject).await.map_err(|status| {
                    let what = format!("{} {}", draft.item.kind.singular(), draft.item.name);
                    Reason::of(&status)
                        .unwrap_or(Reason::Internal)
                        .status(format!("{what} needs a further right: {}", status.message()))
                })?;
            }
        }
        let Some(stored) = stored.filter(|stored| stored.labels.0 != draft.item.labels) else { continue };
        let policy = match &mut policy {
            Some(policy) => &*policy,
            unread => unread.insert(Policy::read(&context.db, project).await?),
        };
        let labels = [&stored.labels.0, &draft.item.labels];
        if let Some((role, right)) = subject.rights().lacks_for_labels(policy, draft.item.kind, &stored.name, labels) {
            let who = subject.description();
            return Err(Reason::Forbidden
                .status(format!("these labels would let the role {role} {right}, and {who} may not do that")));
        }
    }
    Ok(())
}
