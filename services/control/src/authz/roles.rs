//! The six built-in roles, as data. A role has the rights of all its rules, and no others.

use outrigger_model::{Kind, Role};

use super::{Target, Verb, Verb::*};

enum On {
    Kinds(fn(Kind) -> bool),
    One(Target),
}

/// These verbs, on this.
type Rule = (&'static [Verb], On);

const fn kind(kind: Kind) -> On {
    On::One(Target::Kind(kind))
}

const READ: &[Rule] = &[
    (&[Get], On::Kinds(|_| true)),
    (&[Logs], kind(Kind::Run)),
    (&[Logs], kind(Kind::Daemon)),
    (&[Get], On::One(Target::Releases)),
    (&[Get], On::One(Target::Status)),
    (&[Get], On::One(Target::Usage)),
];

const APPROVE: &[Rule] =
    &[(&[Approve], On::Kinds(|kind| matches!(kind, Kind::Architecture | Kind::Workflow | Kind::Run)))];

const CALL: &[Rule] = &[(&[Call], kind(Kind::Provider))];

const EDIT: &[Rule] = &[
    (
        &[Apply, Delete],
        On::Kinds(|kind| !matches!(kind, Kind::Project | Kind::Upgrade | Kind::Role | Kind::RoleBinding)),
    ),
    (&[Start], kind(Kind::Job)),
    (&[Start], kind(Kind::Workflow)),
    (&[Get], On::One(Target::Artifacts)),
    (&[Run, Ssh, Call], kind(Kind::Machine)),
    (&[Cancel], kind(Kind::Run)),
    (&[Use], kind(Kind::Secret)),
    (&[Call], On::One(Target::ClosedProviders)),
    (&[Apply], On::One(Target::ModelNames)),
    (&[Apply], On::One(Target::States)),
];

const ADMINISTER: &[Rule] = &[
    (&[Apply, Delete], kind(Kind::Project)),
    (&[Apply, Delete], kind(Kind::Upgrade)),
    (&[Apply, Delete], On::One(Target::Releases)),
    (&[Apply, Delete], kind(Kind::Role)),
    (&[Apply, Delete], kind(Kind::RoleBinding)),
    (&[Expose], kind(Kind::Provider)),
    (&[Kubectl], kind(Kind::Cluster)),
    (&[Revoke], kind(Kind::Machine)),
    (&[Get, Apply, Revoke], On::One(Target::Tokens)),
    (&[Get, Apply, Revoke], On::One(Target::JoinTokens)),
    (&[Get], On::One(Target::Audit)),
    (&[Get, Delete], On::One(Target::Recordings)),
    (&[Get, Force], On::One(Target::States)),
];

const OPERATE: &[Rule] =
    &[(&[Apply, Delete], On::Kinds(Kind::is_namespaced)), (&[Get, Apply], On::One(Target::Mirror))];

const ROLES: &[(Role, &[&[Rule]])] = &[
    (Role::Viewer, &[READ]),
    (Role::Approver, &[READ, APPROVE]),
    (Role::Editor, &[READ, CALL, EDIT]),
    (Role::Owner, &[READ, CALL, EDIT, APPROVE, ADMINISTER]),
    (Role::Caller, &[CALL]),
    (Role::Operator, &[READ, OPERATE]),
];

impl On {
    fn covers(&self, target: Target) -> bool {
        match (self, target) {
            (Self::Kinds(_) | Self::One(Target::Kind(_)), Target::AnyKind) => true,
            (Self::Kinds(covers), Target::Kind(kind)) => covers(kind),
            (Self::Kinds(_), _) => false,
            (Self::One(own), _) => *own == target,
        }
    }
}

pub fn has(role: Role, verb: Verb, target: Target) -> bool {
    let mut rules =
        ROLES.iter().filter(|(own, _)| *own == role).flat_map(|(_, groups)| groups.iter().copied().flatten());
    rules.any(|(verbs, on)| verbs.contains(&verb) && on.covers(target))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_right_is_held_by_exactly_these_roles() {
        let of = Target::Kind;
        for (verb, target, expected) in [
            (Get, of(Kind::Secret), "viewer approver editor owner operator"),
            (Get, of("pods".parse().unwrap()), "viewer approver editor owner operator"),
            (Apply, Target::AnyKind, "editor owner operator"),
            (Apply, of(Kind::Object), "editor owner operator"),
            (Apply, of(Kind::Job), "editor owner"),
            (Delete, of(Kind::Project), "owner"),
            (Apply, of(Kind::Upgrade), "owner"),
            (Run, of(Kind::Machine), "editor owner"),
            (Start, of(Kind::Job), "editor owner"),
            (Apply, of(Kind::RoleBinding), "owner"),
            (Delete, of(Kind::Role), "owner"),
            (Approve, of(Kind::Architecture), "approver owner"),
            (Approve, of(Kind::Workflow), "approver owner"),
            (Get, Target::Artifacts, "editor owner"),
            (Approve, of(Kind::Job), ""),
            (Call, of(Kind::Provider), "editor owner caller"),
            (Call, Target::ClosedProviders, "editor owner"),
            (Expose, of(Kind::Provider), "owner"),
            (Revoke, of(Kind::Machine), "owner"),
            (Apply, Target::States, "editor owner"),
            (Get, Target::States, "owner"),
            (Get, Target::Tokens, "owner"),
            (Get, Target::Audit, "owner"),
            (Get, Target::Recordings, "owner"),
            (Ssh, of(Kind::Machine), "editor owner"),
            (Apply, Target::Mirror, "operator"),
        ] {
            let holders: Vec<_> =
                Role::ALL.into_iter().filter(|role| has(*role, verb, target)).map(Role::as_str).collect();
            assert_eq!(holders.join(" "), expected, "{verb} {target:?}");
        }
    }
}
