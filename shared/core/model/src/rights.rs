//! The rules of a Role. Control, the edge and watch all judge by these.

use std::{collections::BTreeSet, fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::VariantNames;

use crate::{Invalid, Kind, Labels, kinds::is_default, kubernetes, names, unknown_name};

const MAX_NAMES: usize = 256;

/// The names are in manifests and in `whoami`, so they never change.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::EnumIter,
    strum::VariantNames,
)]
#[serde(try_from = "String", rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive, parse_err_ty = String, parse_err_fn = unknown_verb)]
pub enum Verb {
    /// Also list and watch.
    Get,
    Logs,
    /// A job or a workflow as it is stored, with parameters.
    Start,
    /// Any command, on machines.
    Run,
    Cancel,
    /// Create or change.
    Apply,
    Delete,
    /// Also reject.
    Approve,
    /// Send requests through the gateway.
    Call,
    /// Name a secret in work, which can then read it.
    Use,
    Ssh,
    Kubectl,
    /// Make a provider public, or give it a host.
    Expose,
    /// This and the next are only an owner's.
    Revoke,
    /// Replace a state though that fails its checks.
    Force,
}

/// Those that a rule may have.
const RULE_VERBS: &[&str] = Verb::VARIANTS.split_at(Verb::Revoke as usize).0;

fn unknown_verb(text: &str) -> String {
    match &*text.to_ascii_lowercase() {
        "list" | "watch" => format!("unknown verb {text:?}; get covers lists and watches"),
        "create" | "update" | "patch" => format!("unknown verb {text:?}; apply covers every write but delete"),
        _ => unknown_name("verb", text, RULE_VERBS),
    }
}

impl TryFrom<String> for Verb {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl Verb {
    /// Whether a rule can give it on this.
    pub fn goes_with(self, on: On) -> bool {
        let kind = match on {
            On::Kind(kind) => kind,
            On::Every => return !matches!(self, Self::Revoke | Self::Force),
            On::Artifacts | On::Audit | On::Recordings | On::Status | On::Usage => return self == Self::Get,
        };
        match self {
            Self::Get => true,
            Self::Logs => matches!(kind, Kind::Run | Kind::Daemon),
            Self::Start => matches!(kind, Kind::Job | Kind::Workflow),
            Self::Run | Self::Ssh => kind == Kind::Machine,
            Self::Cancel => kind == Kind::Run,
            // Deleting a machine revokes it.
            Self::Delete if kind == Kind::Machine => false,
            Self::Apply | Self::Delete => !matches!(kind, Kind::Project | Kind::Upgrade | Kind::Mirrored(_)),
            Self::Approve => matches!(kind, Kind::Architecture | Kind::Workflow | Kind::Run),
            Self::Call => matches!(kind, Kind::Provider | Kind::Machine),
            Self::Expose => kind == Kind::Provider,
            Self::Use => kind == Kind::Secret,
            Self::Kubectl => kind == Kind::Cluster,
            Self::Revoke | Self::Force => false,
        }
    }

    /// Whether it is done as a user of a machine.
    pub fn has_user(self) -> bool {
        matches!(self, Self::Run | Self::Ssh)
    }
}

/// An item of a rule's `kinds`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[allow(clippy::large_enum_variant, reason = "nearly all are kinds")]
pub enum On {
    /// Every kind. It gives no change of roles and bindings.
    Every,
    Kind(Kind),
    /// Of the runs that the subject may get.
    Artifacts,
    Audit,
    /// Of terminals, over ssh.
    Recordings,
    Status,
    Usage,
}

impl FromStr for On {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match &*text.to_ascii_lowercase() {
            "*" => Ok(Self::Every),
            "artifacts" => Ok(Self::Artifacts),
            "audit" => Ok(Self::Audit),
            "recordings" => Ok(Self::Recordings),
            "status" => Ok(Self::Status),
            "usage" => Ok(Self::Usage),
            _ => text.parse().map(Self::Kind),
        }
    }
}

impl fmt::Display for On {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Every => "*",
            Self::Kind(kind) => kind.plural(),
            Self::Artifacts => "artifacts",
            Self::Audit => "audit",
            Self::Recordings => "recordings",
            Self::Status => "status",
            Self::Usage => "usage",
        })
    }
}

impl TryFrom<String> for On {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<On> for String {
    fn from(on: On) -> Self {
        on.to_string()
    }
}

/// Some of a kind's resources. A part that is empty does not narrow.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Subset {
    pub names: BTreeSet<String>,
    pub labels: Labels,
    /// For `run` and `ssh`: the users of the machine. For `kubectl`: the groups of the cluster.
    pub users: BTreeSet<String>,
}

impl Subset {
    pub fn has_name(&self, name: &str) -> bool {
        self.names.is_empty() || self.names.contains(name)
    }

    fn has_labels(&self, labels: &Labels) -> bool {
        self.labels.iter().all(|(key, value)| labels.get(key) == Some(value))
    }

    pub fn has(&self, name: &str, labels: &Labels) -> bool {
        self.has_name(name) && self.has_labels(labels)
    }

    /// Whether it has every resource with these labels, and with this name and as this user if those are given.
    pub fn has_all(&self, name: Option<&str>, labels: &Labels, user: Option<&str>) -> bool {
        let has =
            |own: &BTreeSet<String>, one: Option<&str>| own.is_empty() || one.is_some_and(|one| own.contains(one));
        has(&self.names, name) && has(&self.users, user) && self.has_labels(labels)
    }
}

impl fmt::Display for Subset {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let listed = |word: &str, all: Vec<String>| (!all.is_empty()).then(|| format!("{word} {}", all.join(",")));
        let parts = [
            listed("named", self.names.iter().cloned().collect()),
            listed("with", self.labels.iter().map(|(key, value)| format!("{key}={value}")).collect()),
            listed("as", self.users.iter().cloned().collect()),
        ];
        out.write_str(&parts.into_iter().flatten().collect::<Vec<_>>().join(" "))
    }
}

/// A template that came out empty must not pass for a part that was left out, which would mean all.
fn given<'de, D: serde::Deserializer<'de>, T: Deserialize<'de> + Default + PartialEq>(field: D) -> Result<T, D::Error> {
    let value = Option::<T>::deserialize(field)?.filter(|value| !is_default(value));
    value.ok_or_else(|| serde::de::Error::custom("it is empty; give it a value, or leave it out for all"))
}

/// Each verb, on each kind that it goes with. With `names` and `labels`, a resource must match both.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Rule {
    /// get, logs, start, run, cancel, apply, delete, approve, call, use, ssh, kubectl or expose.
    #[schemars(with = "Vec<String>")]
    pub verbs: Vec<Verb>,
    /// Such as jobs or deployments.apps; `*` for all of those; or artifacts, audit, recordings, status or usage.
    #[schemars(with = "Vec<String>")]
    pub kinds: Vec<On>,
    /// Only those with one of these names.
    #[serde(default, deserialize_with = "given", skip_serializing_if = "is_default")]
    pub names: BTreeSet<String>,
    /// Only those with all of these labels.
    #[serde(default, deserialize_with = "given", skip_serializing_if = "is_default")]
    pub labels: Labels,
    /// For run and ssh: only as these users of the machine.
    #[serde(default, deserialize_with = "given", skip_serializing_if = "is_default")]
    pub users: BTreeSet<String>,
    /// For kubectl: the groups that the caller is in there. The cluster's own RBAC says what they may do.
    #[serde(default, skip_serializing_if = "is_default")]
    pub kubernetes_groups: BTreeSet<String>,
}

impl Rule {
    /// [`On::Every`] asks whether it gives the verb on every kind.
    pub fn gives(&self, verb: Verb, on: On) -> bool {
        let is_among_every = match on {
            On::Kind(Kind::Role | Kind::RoleBinding) => verb == Verb::Get,
            on => matches!(on, On::Kind(_)),
        };
        self.verbs.contains(&verb)
            && verb.goes_with(on)
            && (self.kinds.contains(&on) || (is_among_every && self.kinds.contains(&On::Every)))
    }

    /// The resources that it gives this verb on.
    pub fn subset(&self, verb: Verb) -> Subset {
        let users = match verb {
            // With that one it is never empty, which would mean all.
            Verb::Kubectl => self.kubernetes_groups.iter().cloned().chain([kubernetes::EVERYONE.into()]).collect(),
            _ if verb.has_user() => self.users.clone(),
            _ => BTreeSet::new(),
        };
        Subset { names: self.names.clone(), labels: self.labels.clone(), users }
    }

    /// Refuses a part that would do nothing, since its writer meant something by it.
    pub(crate) fn check(&self, path: &str) -> Result<(), Invalid> {
        let wrong = |field: &str, why: String| Err(Invalid::new(format!("{path}.{field}"), why));
        let listed = |all: &mut dyn Iterator<Item = String>| all.collect::<Vec<_>>().join(", ");
        for (field, count) in [("verbs", self.verbs.len()), ("kinds", self.kinds.len())] {
            if !(1..=64).contains(&count) {
                return wrong(field, "give from 1 to 64".into());
            }
        }
        if let Some(verb) = self.verbs.iter().find(|verb| !self.kinds.iter().any(|on| verb.goes_with(*on))) {
            let kinds = Kind::ALL.iter().map(|kind| On::Kind(*kind)).filter(|on| verb.goes_with(*on));
            return match listed(&mut kinds.map(String::from)) {
                none if none.is_empty() => wrong("verbs", format!("only the built-in owner may {verb}")),
                kinds => wrong("verbs", format!("{verb} goes with none of its kinds; it is for {kinds}")),
            };
        }
        if let Some(on) = self.kinds.iter().find(|on| !self.verbs.iter().any(|verb| verb.goes_with(**on))) {
            let verbs = <Verb as strum::IntoEnumIterator>::iter().filter(|verb| verb.goes_with(*on));
            let verbs = listed(&mut verbs.map(|verb| verb.to_string()));
            return wrong("kinds", format!("none of its verbs goes with {on}, which take {verbs}"));
        }
        for (field, all) in [("names", &self.names), ("users", &self.users)] {
            if all.len() > MAX_NAMES {
                return wrong(field, format!("{} are more than the limit of {MAX_NAMES}", all.len()));
            }
            if let Some(name) = all.iter().find(|name| name.contains(['*', '?'])) {
                return wrong(field, format!("{} is a pattern; give whole names, or labels", names::quoted(name)));
            }
            let check = |name: &String| match self.kinds[..] {
                [On::Kind(kind)] if field == "names" => kind.check_name(name),
                _ => names::check_object_name(name),
            };
            all.iter().try_for_each(check).or_else(|why| wrong(field, why))?;
        }
        names::check_labels(&format!("{path}.labels"), &self.labels)?;
        if !self.users.is_empty() && !self.verbs.iter().any(|verb| verb.has_user()) {
            return wrong("users", "these are users of a machine, for run and ssh; a RoleBinding names people".into());
        }
        match self.kubernetes_groups.len() {
            1.. if !self.verbs.contains(&Verb::Kubectl) => {
                return wrong("kubernetesGroups", "these go with the verb kubectl".into());
            }
            count if count > kubernetes::MAX_GROUPS => {
                let why = format!("{count} are more than the limit of {}", kubernetes::MAX_GROUPS);
                return wrong("kubernetesGroups", why);
            }
            _ => {}
        }
        let groups = self.kubernetes_groups.iter().try_for_each(|group| kubernetes::check_group(group));
        groups.or_else(|why| wrong("kubernetesGroups", why))?;
        if !self.labels.is_empty() && self.verbs.contains(&Verb::Use) {
            return wrong("labels", "use takes secrets by their names".into());
        }
        match self
            .kinds
            .iter()
            .find(|on| matches!(on, On::Artifacts | On::Audit | On::Recordings | On::Status | On::Usage))
        {
            Some(on) if !(self.names.is_empty() && self.labels.is_empty()) => {
                wrong("kinds", format!("{on} is given whole, so it needs a rule with no names and no labels"))
            }
            _ => Ok(()),
        }
    }
}

/// What a token may read at watch, or call at the gateway.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reach {
    /// It has the built-in role that the service takes.
    pub is_built_in: bool,
    pub rules: Vec<Rule>,
}

impl Reach {
    /// What its rules give a verb on.
    pub fn subsets(&self, verb: Verb, kind: Kind) -> impl Iterator<Item = Subset> {
        self.rules.iter().filter(move |rule| rule.gives(verb, On::Kind(kind))).map(move |rule| rule.subset(verb))
    }
}
