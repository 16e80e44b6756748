//! May this subject do this verb to this resource? Every check in control is answered by [`decide`].

mod roles;
mod subject;

use outrigger_db::resources::Filter;
use outrigger_model::{DEFAULT_PROJECT, Kind, Role, names::quoted};
use outrigger_proto::{Reason, v1::Right};
use strum::IntoEnumIterator;
pub use subject::{Authenticator, Subject};
use tonic::Status;

/// The names are in `whoami`, so they never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumIter)]
#[strum(serialize_all = "lowercase")]
pub enum Verb {
    /// Also list and watch.
    Get,
    Logs,
    /// Create or change.
    Apply,
    Delete,
    Run,
    Cancel,
    /// Also reject.
    Approve,
    /// Send requests through the gateway.
    Call,
    /// Name a secret in work, which can then read it.
    Use,
    Revoke,
    /// Replace a state though that fails its checks.
    Force,
}

/// What a verb is done to. The names are in `whoami`, so they never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Target {
    /// Some kind or other. This refuses a call early, before its kinds are known.
    AnyKind,
    Kind(Kind),
    Audit,
    /// `tcp://` providers and machines' ports, when the token does not name them.
    ClosedProviders,
    JoinTokens,
    /// A cluster's copies of Kubernetes objects.
    Mirror,
    /// The names under which providers serve models.
    Models,
    /// The agent programs that the server hands out.
    Releases,
    /// Architectures' states.
    States,
    Tokens,
    Usage,
}

#[derive(Clone, Copy)]
pub struct Resource<'a> {
    target: Target,
    /// Empty for the subject's own.
    project: &'a str,
    /// The cluster that it is confined to, which is empty if it belongs to the whole project.
    /// If this is absent, the caller looks only at what is [`visible`].
    cluster: Option<&'a str>,
}

impl Target {
    const BESIDE_KINDS: [Self; 9] = [
        Self::Audit,
        Self::ClosedProviders,
        Self::JoinTokens,
        Self::Mirror,
        Self::Models,
        Self::Releases,
        Self::States,
        Self::Tokens,
        Self::Usage,
    ];

    /// In the project that a request names.
    pub fn of(self, project: &str) -> Resource<'_> {
        Resource { target: self, project, cluster: None }
    }

    /// In the subject's project, and confined to this cluster, or to none if it is empty.
    pub fn within(self, cluster: &str) -> Resource<'_> {
        Resource { target: self, project: "", cluster: Some(cluster) }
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
    let Resource { target, project, cluster } = resource;
    let project = if project.is_empty() { subject.project() } else { project };
    let has_rule = roles::has(subject.role(), verb, target);

    // The default project's owners make projects, and manage the tokens of all.
    let spans_projects = has_rule && subject.project() == DEFAULT_PROJECT && subject.cluster().is_empty();
    match target {
        Target::Tokens if spans_projects => return Ok(project),
        Target::Kind(Kind::Project) | Target::Releases if verb != Verb::Get && !spans_projects => {
            return Err(Denial::Deployment);
        }
        _ => {}
    }

    // Secrets belong to the whole project, and whoever can name one in a run can read it.
    let is_of_whole_project =
        verb == Verb::Use || matches!(target, Target::Audit | Target::Models | Target::Tokens | Target::Usage);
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

/// For a right that changes what happens, and refuses nothing.
pub fn allows(subject: &Subject, verb: Verb, resource: Resource<'_>) -> bool {
    decide(subject, verb, resource).is_ok()
}

/// Gives the project that the resource is in, or a refusal that says what is missing.
pub fn authorise<'a>(subject: &'a Subject, verb: Verb, resource: Resource<'a>) -> Result<&'a str, Status> {
    decide(subject, verb, resource).map_err(|denial| {
        let role = subject.role();
        let lacks = |what| format!("a token with the role {role} may not {what}");
        Reason::Forbidden.status(match (denial, verb, resource.target) {
            (Denial::OtherProject, ..) => {
                format!("this token belongs to project {}, not {}", subject.project(), quoted(resource.project))
            }
            (Denial::Deployment, ..) => "only an owner of the default project may do this".into(),
            (_, Verb::Use, _) => {
                "a token with a cluster may not name secrets; it may start a stored job that does, unchanged".into()
            }
            (_, _, Target::Mirror) => "only a cluster's own operator may keep its mirror".into(),
            (Denial::Cluster, _, Target::Usage) => "usage is of the whole project, and this token has a cluster".into(),
            (Denial::Cluster, _, Target::Models) => {
                "a token with a cluster may not give a provider models, whose names belong to the whole project".into()
            }
            (Denial::Cluster, ..) => return out_of_cluster(subject),
            (Denial::Role, Verb::Approve, _) => lacks("decide on a plan; it takes an approver or an owner"),
            (Denial::Role, _, target) if !roles::has(Role::Editor, verb, target) => lacks("do this; it takes an owner"),
            (Denial::Role, Verb::Get | Verb::Logs, _) => lacks("read"),
            (Denial::Role, Verb::Call, _) => lacks("use providers"),
            (Denial::Role, ..) => lacks("change this"),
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

/// The resources of a kind that are in the subject's project and, if it has one, its cluster.
pub fn visible(subject: &Subject, kind: Kind) -> Filter {
    Filter { confined_to: subject.cluster().to_owned(), ..Filter::all(subject.project(), kind) }
}

/// Authorises a verb on a kind, and gives the resources that it may be done to.
pub fn filter(subject: &Subject, verb: Verb, kind: Kind, project: &str) -> Result<Filter, Status> {
    authorise(subject, verb, Target::Kind(kind).of(project)).map(|_| visible(subject, kind))
}

/// All that a subject may do, for clients that show only that.
pub fn rights(subject: &Subject) -> Vec<Right> {
    let mut rights = Vec::new();
    for target in Kind::ALL.iter().copied().map(Target::Kind).chain(Target::BESIDE_KINDS) {
        let on = if let Target::Kind(kind) = &target { kind.plural() } else { target.into() };
        for verb in Verb::iter().filter(|verb| allows(subject, *verb, target.of(""))) {
            rights.push(Right {
                verb: verb.to_string(),
                on: on.to_owned(),
                whole_project: allows(subject, verb, target.within("")),
            });
        }
    }
    rights
}
