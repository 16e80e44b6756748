//! May this subject do this verb to this resource? Every check in control is answered by [`decide`].

mod escalation;
mod policy;
mod recent;
mod roles;
mod subject;

use std::collections::BTreeSet;

use outrigger_db::resources::{Allowed, Filter};
pub use outrigger_model::rights::Verb;
use outrigger_model::{
    DEFAULT_PROJECT, Kind, Labels, Role,
    kubernetes::EVERYONE,
    names::quoted,
    rights::{On, Subset},
};
use outrigger_proto::{Reason, v1};
pub use policy::{Policies, Policy, Rights};
use strum::IntoEnumIterator;
pub use subject::{Authenticator, Subject};
use tonic::Status;

/// What a verb is done to. The names are in `whoami`, so they never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Target {
    /// Some kind or other. This refuses a call early, before its kinds are known.
    AnyKind,
    Kind(Kind),
    /// Their content. Their names go with a run's logs.
    Artifacts,
    Audit,
    /// `tcp://` providers and machines' ports, when the token does not name them.
    ClosedProviders,
    JoinTokens,
    /// A cluster's copies of Kubernetes objects.
    Mirror,
    /// The names under which providers serve models.
    ModelNames,
    /// Of terminals. Deleting a session's run deletes its recording.
    Recordings,
    /// The agent programs that the server hands out.
    Releases,
    /// Architectures' states.
    States,
    /// The state of the services.
    Status,
    /// Also people's sign-ins.
    Tokens,
    Usage,
}

#[derive(Clone, Copy)]
pub struct Resource<'a> {
    target: Target,
    /// Empty for the subject's own.
    project: &'a str,
    /// The cluster that it is confined to, which is empty if it belongs to the whole project.
    /// If this is absent, the caller looks only at what a [`filter`] leaves.
    cluster: Option<&'a str>,
    which: Which<'a>,
}

/// Which of the target's resources a rule must cover.
#[derive(Clone, Copy)]
enum Which<'a> {
    All,
    /// Any will do, since the caller goes on to look only at those that it covers.
    Some,
    /// All that have these labels, and this name if one is given; as this user of the machine, or else as any.
    These {
        name: Option<&'a str>,
        labels: &'a Labels,
        user: Option<&'a str>,
    },
}

impl<'a> Resource<'a> {
    /// For an early refusal. The right to each resource must still be checked.
    pub fn some(self) -> Self {
        Self { which: Which::Some, ..self }
    }

    pub fn one(self, name: &'a str, labels: &'a Labels) -> Self {
        self.these(Some(name), labels, None)
    }

    pub fn these(self, name: Option<&'a str>, labels: &'a Labels, user: Option<&'a str>) -> Self {
        Self { which: Which::These { name, labels, user }, ..self }
    }
}

impl From<On> for Target {
    fn from(on: On) -> Self {
        match on {
            On::Every => Self::AnyKind,
            On::Kind(kind) => Self::Kind(kind),
            On::Artifacts => Self::Artifacts,
            On::Audit => Self::Audit,
            On::Recordings => Self::Recordings,
            On::Status => Self::Status,
            On::Usage => Self::Usage,
        }
    }
}

impl Target {
    const BESIDE_KINDS: [Self; 12] = [
        Self::Artifacts,
        Self::Audit,
        Self::ClosedProviders,
        Self::JoinTokens,
        Self::Mirror,
        Self::ModelNames,
        Self::Recordings,
        Self::Releases,
        Self::States,
        Self::Status,
        Self::Tokens,
        Self::Usage,
    ];

    /// All of them, in the project that a request names.
    pub fn of(self, project: &str) -> Resource<'_> {
        Resource { target: self, project, cluster: None, which: Which::All }
    }

    /// In the subject's project, and confined to this cluster, or to none if it is empty.
    pub fn within(self, cluster: &str) -> Resource<'_> {
        Resource { cluster: Some(cluster), ..self.of("") }
    }

    /// As `whoami` names it.
    pub fn name(&self) -> &str {
        match self {
            Self::Kind(kind) => kind.plural(),
            Self::AnyKind => "anything",
            other => other.into(),
        }
    }

    /// Reads such a name.
    pub fn parse(text: &str) -> Result<Self, String> {
        let beside = Self::BESIDE_KINDS.into_iter().find(|target| target.name().eq_ignore_ascii_case(text));
        beside.map_or_else(|| text.parse().map(Self::Kind), Ok)
    }

    /// What only built-in roles have is in no rule.
    fn in_rules(self) -> Option<On> {
        match self {
            Self::Kind(kind) => Some(On::Kind(kind)),
            other => [On::Artifacts, On::Audit, On::Recordings, On::Status, On::Usage]
                .into_iter()
                .find(|on| other == (*on).into()),
        }
    }

    /// Whether anyone could have this verb on it.
    pub fn takes(self, verb: Verb) -> bool {
        Role::ALL.into_iter().any(|role| roles::has(role, verb, self))
    }
}

enum Denial {
    OtherProject,
    Role,
    Cluster,
    /// It takes an owner of the default project.
    Deployment,
}

/// Gives the project that the resource is in.
fn decide<'a>(subject: &'a Subject, verb: Verb, resource: Resource<'a>) -> Result<&'a str, Denial> {
    let Resource { target, project, cluster, which } = resource;
    let project = if project.is_empty() { subject.project() } else { project };
    let covers = |mut subset: Subset| {
        // Groups say what may be done in a cluster, and not which clusters can be reached.
        subset.users.retain(|_| verb != Verb::Kubectl);
        match which {
            Which::All => subset == Subset::default(),
            Which::Some => true,
            Which::These { name, labels, user } => subset.has_all(name, labels, user),
        }
    };
    let is_built_in = is_built_in(subject, verb, target);
    let has_rule = is_built_in || subject.rights().subsets(verb, target).any(covers);

    // The default project's owners make projects, and manage the tokens of all.
    let spans_projects = is_built_in && subject.project() == DEFAULT_PROJECT && subject.cluster().is_empty();
    match target {
        Target::Tokens if spans_projects => return Ok(project),
        Target::Kind(Kind::Project) | Target::Releases if verb != Verb::Get && !spans_projects => {
            return Err(Denial::Deployment);
        }
        _ => {}
    }

    // Secrets belong to the whole project, and whoever can name one in a run can read it.
    let is_of_whole_project =
        verb == Verb::Use || matches!(target, Target::Audit | Target::ModelNames | Target::Tokens | Target::Usage);
    let cluster = if is_of_whole_project { Some("") } else { cluster };
    if project != subject.project() {
        Err(Denial::OtherProject)
    } else if !has_rule {
        Err(Denial::Role)
    } else if !subject.cluster().is_empty() && cluster.is_some_and(|cluster| cluster != subject.cluster()) {
        Err(Denial::Cluster)
    } else {
        Ok(project)
    }
}

/// Whether a built-in role gives it. Such a right holds for the whole kind, and for all that one of that kind can be made to do.
pub fn is_built_in(subject: &Subject, verb: Verb, target: Target) -> bool {
    subject.rights().has_built_in(verb, target)
}

/// The Kubernetes groups that a subject's rules give it in one cluster.
pub fn kubernetes_groups(subject: &Subject, cluster: &str, labels: &Labels) -> BTreeSet<String> {
    let subsets = subject.rights().subsets(Verb::Kubectl, Target::Kind(Kind::Cluster));
    subsets.filter(|it| it.has(cluster, labels)).flat_map(|it| it.users).filter(|group| group != EVERYONE).collect()
}

/// For a right that changes what happens, and refuses nothing.
pub fn allows(subject: &Subject, verb: Verb, resource: Resource<'_>) -> bool {
    decide(subject, verb, resource).is_ok()
}

fn phrase(verb: Verb) -> String {
    match verb {
        Verb::Logs => "read the logs of".into(),
        Verb::Run => "run commands on".into(),
        Verb::Ssh => "ssh to".into(),
        Verb::Kubectl => "use kubectl on".into(),
        verb => verb.to_string(),
    }
}

/// As in "run commands on machines with role=till".
fn in_words(verb: Verb, what: &str, subset: &Subset) -> String {
    format!("{} {what} {subset}", phrase(verb)).trim_end().to_owned()
}

/// Names the right that is missing, and what the subject has of it.
fn lacks(subject: &Subject, verb: Verb, Resource { target, which, .. }: Resource<'_>) -> String {
    let (name, own) = (target.name(), subject.rights().subsets(verb, target).take(4).collect::<Vec<_>>());
    let wanted = match which {
        Which::These { name: one, labels, user } => {
            let what = one.map_or(name.to_owned(), |one| format!("{name}/{one}"));
            let labels = if one.is_none() { labels.clone() } else { Labels::new() };
            in_words(
                verb,
                &what,
                &Subset { labels, users: user.into_iter().map(str::to_owned).collect(), ..Subset::default() },
            )
        }
        _ if own.is_empty() => in_words(verb, name, &Subset::default()),
        _ => in_words(verb, &format!("all {name}"), &Subset::default()),
    };
    let advice = match &own.iter().map(Subset::to_string).collect::<Vec<_>>()[..] {
        [] if target.in_rules().is_some_and(|on| verb.goes_with(on)) => {
            format!("; that takes the verb {verb} on {name}")
        }
        [] if target.takes(verb) && !roles::has(Role::Editor, verb, target) => "; it takes an owner".into(),
        [] => String::new(),
        own => format!(
            "; it has the verb {verb} only on those {}{}",
            own.join(", or ").chars().take(400).collect::<String>(),
            if verb == Verb::Run { ", so the work must say that it is for those" } else { "" }
        ),
    };
    format!("{} may not {wanted}{advice}", subject.description())
}

/// Gives the project that the resource is in, or a refusal that says what is missing.
pub fn authorise<'a>(subject: &'a Subject, verb: Verb, resource: Resource<'a>) -> Result<&'a str, Status> {
    decide(subject, verb, resource).map_err(|denial| {
        Reason::Forbidden.status(match (denial, verb, resource.target) {
            (Denial::OtherProject, ..) => {
                format!("this token belongs to project {}, not {}", subject.project(), quoted(resource.project))
            }
            (Denial::Deployment, ..) => "only an owner of the default project may do this".into(),
            (_, _, Target::Mirror) => "only a cluster's own operator may keep its mirror".into(),
            (Denial::Role, ..) => lacks(subject, verb, resource),
            (Denial::Cluster, Verb::Use, _) => {
                "a token with a cluster may not name secrets; it may start a stored job that does, unchanged".into()
            }
            (Denial::Cluster, _, Target::Usage) => "usage is of the whole project, and this token has a cluster".into(),
            (Denial::Cluster, _, Target::ModelNames) => {
                "a token with a cluster may not give a provider models, whose names belong to the whole project".into()
            }
            (Denial::Cluster, ..) => return out_of_cluster(subject),
        })
    })
}

/// The database compares a stored resource's cluster itself, in the commit. This is the refusal for that too.
pub fn out_of_cluster(subject: &Subject) -> Status {
    Reason::Forbidden.status(format!(
        "this token may change only what is in cluster {0}, or has placement.cluster {0}, as `--cluster {0}` gives it",
        subject.cluster()
    ))
}

/// Authorises a verb on a kind, and gives the resources that it may be done to.
pub fn filter(subject: &Subject, verb: Verb, kind: Kind, project: &str) -> Result<Filter, Status> {
    let project = authorise(subject, verb, Target::Kind(kind).of(project).some())?;
    let allowed = (!allows(subject, verb, Target::Kind(kind).of(""))).then(|| Allowed {
        subsets: subject.rights().subsets(verb, Target::Kind(kind)).collect(),
        refusal: format!("{} may not {}", subject.description(), phrase(verb)),
        hides: verb == Verb::Get,
    });
    Ok(Filter { confined_to: subject.cluster().to_owned(), allowed, ..Filter::all(project, kind) })
}

/// All that a subject may do, for clients that show only that.
pub fn rights(subject: &Subject) -> Vec<v1::Right> {
    let named = subject.rights().rules.iter().flat_map(|rule| &rule.kinds).filter_map(|on| match on {
        On::Kind(kind @ Kind::Mirrored(_)) => Some(*kind),
        _ => None,
    });
    let kinds = Kind::ALL.iter().copied().chain(named.collect::<BTreeSet<_>>());
    let wire = |Subset { names, labels, users }| v1::Subset {
        names: names.into_iter().collect(),
        labels,
        users: users.into_iter().collect(),
    };
    let mut rights = Vec::new();
    for target in kinds.map(Target::Kind).chain(Target::BESIDE_KINDS) {
        for verb in Verb::iter().filter(|verb| allows(subject, *verb, target.of("").some())) {
            let has_groups = verb == Verb::Kubectl && !is_built_in(subject, verb, target);
            let is_partial = has_groups || !allows(subject, verb, target.of(""));
            rights.push(v1::Right {
                verb: verb.to_string(),
                on: target.name().to_owned(),
                whole_project: allows(subject, verb, target.within("").some()),
                only: subject.rights().subsets(verb, target).filter(|_| is_partial).map(wire).collect(),
            });
        }
    }
    rights
}
