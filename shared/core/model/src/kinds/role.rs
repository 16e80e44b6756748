//! Role and RoleBinding: what may be done, and by whom.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::is_default;
use crate::{
    Invalid, Resource, Role, Scope, Spec,
    columns::*,
    names,
    rights::{Rule, Verb},
};

const MAX_RULES: usize = 64;
const MAX_BOUND: usize = 1024;

/// Rights that a token or a person can be given. Rules only add.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct RoleSpec {
    #[serde(default, skip_serializing_if = "is_default")]
    pub description: String,
    pub rules: Vec<Rule>,
}

fn rules_cell(role: &Resource) -> String {
    let line = |json: &Value| {
        let which = Rule::deserialize(json).map(|rule| rule.subset(Verb::Run).to_string()).unwrap_or_default();
        let [verbs, kinds] = ["verbs", "kinds"].map(|field| joined(&json[field], |word| word));
        let line = format!("{verbs} {kinds} {which}").trim_end().to_owned();
        match joined(&json["kubernetesGroups"], |group| group) {
            groups if groups.is_empty() => line,
            groups => format!("{line} in groups {groups}"),
        }
    };
    role.spec["rules"].as_array().into_iter().flatten().map(line).collect::<Vec<_>>().join("; ")
}

impl Spec for RoleSpec {
    type Status = Value;

    const PLURAL: &str = "roles";
    const SCOPE: Scope = Scope::Project;
    const IS_FREE_FORM: bool = false;
    const PHASES: &[&str] = &[];
    const COLUMNS: &[Column] = &[NAME, AGE, Column::new("RULES", rules_cell)];

    fn check(&self) -> Result<(), Invalid> {
        if self.rules.len() > MAX_RULES {
            let why = format!("{} rules are more than the limit of {MAX_RULES}", self.rules.len());
            return Err(Invalid::new("spec.rules", why));
        }
        self.rules.iter().enumerate().try_for_each(|(index, rule)| rule.check(&format!("spec.rules[{index}]")))
    }
}

/// Gives a role to people who sign in.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct RoleBindingSpec {
    /// A Role, or viewer, approver, editor, owner or caller.
    pub role: String,
    /// As the identity provider spells them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub groups: BTreeSet<String>,
    /// Email addresses, in any letter case.
    #[serde(default, skip_serializing_if = "is_default")]
    pub users: BTreeSet<String>,
}

impl RoleBindingSpec {
    pub fn binds(&self, email: &str, groups: &[String]) -> bool {
        self.users.iter().any(|user| user.eq_ignore_ascii_case(email))
            || groups.iter().any(|group| self.groups.contains(group))
    }
}

impl Spec for RoleBindingSpec {
    type Status = Value;

    const PLURAL: &str = "rolebindings";
    const SCOPE: Scope = Scope::Project;
    const IS_FREE_FORM: bool = false;
    const PHASES: &[&str] = &[];
    const COLUMNS: &[Column] = &[
        NAME,
        Column::new("ROLE", |it| text(&it.spec["role"])),
        AGE,
        Column::new("GROUPS", |it| shortened(joined(&it.spec["groups"], |group| group))),
        Column::new("USERS", |it| shortened(joined(&it.spec["users"], |user| user))),
    ];

    fn check(&self) -> Result<(), Invalid> {
        names::check_name(&self.role).map_err(Invalid::at("spec.role"))?;
        if self.role.parse() == Ok(Role::Operator) {
            return Err(Invalid::new("spec.role", "operator is only for a cluster's token"));
        }
        if self.groups.len() + self.users.len() > MAX_BOUND {
            return Err(Invalid::new("spec", format!("its groups and users are more than the limit of {MAX_BOUND}")));
        }
        self.users.iter().try_for_each(|user| names::check_email(user)).map_err(Invalid::at("spec.users"))?;
        self.groups.iter().try_for_each(|group| names::check_group(group)).map_err(Invalid::at("spec.groups"))
    }
}
