//! Nobody can grant a right that they lack: not by a role, a binding or a label.

use std::collections::BTreeSet;

use outrigger_model::{
    Kind, Labels, Role,
    names::{JOB_LABEL, WORKFLOW_LABEL},
    rights::{On, Rule, Subset},
};

use super::{Policy, Rights, Target, Verb};

/// Each alone, or one that stands for all if there are none.
fn each(all: &BTreeSet<String>) -> impl Iterator<Item = Option<&str>> + Clone {
    all.iter().map(|one| Some(one.as_str())).chain(all.is_empty().then_some(None))
}

impl Rights {
    fn has_all_of(&self, verb: Verb, on: On, wanted: &Subset) -> bool {
        let has_built_in = match on {
            // Every built-in role that has a verb on Outrigger's own kinds has it on the mirrored ones too.
            On::Every => Kind::ALL.iter().all(|kind| {
                let every = Rule { verbs: vec![verb], kinds: vec![On::Every], ..Rule::default() };
                !every.gives(verb, On::Kind(*kind)) || self.has_built_in(verb, Target::Kind(*kind))
            }),
            // A caller has no closed provider, and a rule gives those too.
            On::Kind(Kind::Provider) if verb == Verb::Call => self.has_built_in(verb, Target::ClosedProviders),
            on => self.has_built_in(verb, on.into()),
        };
        let own: Vec<_> = self.rules.iter().filter(|rule| rule.gives(verb, on)).map(|rule| rule.subset(verb)).collect();
        let has = |name| each(&wanted.users).all(|user| own.iter().any(|own| own.has_all(name, &wanted.labels, user)));
        has_built_in || each(&wanted.names).all(has)
    }

    /// The first right of a rule that these lack, in words.
    pub fn lacks_of_rule(&self, rule: &Rule) -> Option<String> {
        let pairs = rule.verbs.iter().flat_map(|verb| rule.kinds.iter().map(move |on| (*verb, *on)));
        let (verb, on) =
            { pairs }.find(|(verb, on)| verb.goes_with(*on) && !self.has_all_of(*verb, *on, &rule.subset(*verb)))?;
        Some(super::in_words(verb, &on.to_string(), &rule.subset(verb)))
    }

    /// A built-in role has more than rules can say, so only the holder of one as great can give it.
    pub fn includes(&self, role: Role) -> bool {
        let is_as_great = |own: &Role| {
            *own == role
                || matches!(
                    (own, role),
                    (Role::Owner, _) | (Role::Editor, Role::Viewer | Role::Caller) | (Role::Approver, Role::Viewer)
                )
        };
        self.built_in.iter().any(is_as_great)
    }

    /// A right that new labels would give some role on a resource, and that these lack on it now. With the role's name.
    pub fn lacks_for_labels<'a>(
        &self,
        policy: &'a Policy,
        kind: Kind,
        name: &str,
        labels: [&Labels; 2],
    ) -> Option<(&'a str, String)> {
        // The runs of a job or a workflow get its labels.
        let label = if kind == Kind::Job { JOB_LABEL } else { WORKFLOW_LABEL };
        let of_runs =
            labels.map(|labels| labels.clone().into_iter().chain([(label.into(), name.into())]).collect::<Labels>());
        let runs = matches!(kind, Kind::Job | Kind::Workflow).then_some((Kind::Run, None, of_runs.each_ref()));
        for (kind, name, [before, after]) in [(kind, Some(name), labels)].into_iter().chain(runs) {
            for (role, rule) in
                policy.roles.iter().flat_map(|(role, spec)| spec.rules.iter().map(move |rule| (role, rule)))
            {
                let covers = |labels| rule.subset(Verb::Get).has_all(name, labels, None);
                if covers(before) || !covers(after) {
                    continue;
                }
                for verb in rule.verbs.iter().copied().filter(|verb| rule.gives(*verb, On::Kind(kind))) {
                    let names = name.into_iter().map(str::to_owned).collect();
                    if !self.has_all_of(
                        verb,
                        On::Kind(kind),
                        &Subset { names, labels: before.clone(), ..rule.subset(verb) },
                    ) {
                        let what = name.map_or("its runs".into(), |name| format!("{}/{name}", kind.plural()));
                        return Some((
                            role,
                            super::in_words(
                                verb,
                                &what,
                                &Subset { users: rule.subset(verb).users, ..Subset::default() },
                            ),
                        ));
                    }
                }
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::subsequence, test_runner::RngSeed};

    use super::*;

    const VERBS: [Verb; 6] = [Verb::Get, Verb::Apply, Verb::Start, Verb::Run, Verb::Call, Verb::Approve];
    const KINDS: [Kind; 5] = [Kind::Job, Kind::Machine, Kind::Provider, Kind::Architecture, Kind::Role];

    fn words(all: &'static [&'static str]) -> impl Strategy<Value = BTreeSet<String>> {
        subsequence(all, 0..=all.len()).prop_map(|some| some.into_iter().map(str::to_owned).collect())
    }

    fn rule() -> impl Strategy<Value = Rule> {
        let kinds = subsequence([&KINDS.map(On::Kind)[..], &[On::Every]].concat(), 1..=3);
        (subsequence(&VERBS, 1..=4), kinds, words(&["a", "b"]), words(&["x", "y"]), words(&["u"])).prop_map(
            |(verbs, kinds, names, labels, users)| Rule {
                verbs,
                kinds,
                names,
                labels: labels.into_iter().map(|key| (key, "1".into())).collect(),
                users,
                ..Rule::default()
            },
        )
    }

    /// Everything of a small world that they may do.
    fn all_allowed(rights: &Rights) -> BTreeSet<String> {
        let mut allowed = BTreeSet::new();
        for (verb, kind) in VERBS.into_iter().flat_map(|verb| KINDS.map(|kind| (verb, kind))) {
            for (name, user) in ["a", "b", "c"].into_iter().flat_map(|name| ["u", "v"].map(|user| (name, user))) {
                for keys in [&[][..], &["x"], &["y"], &["x", "y"]] {
                    let labels = keys.iter().map(|key| (key.to_string(), "1".into())).collect();
                    let by_rule =
                        rights.subsets(verb, Target::Kind(kind)).any(|it| it.has_all(Some(name), &labels, Some(user)));
                    if by_rule || rights.has_built_in(verb, Target::Kind(kind)) {
                        allowed.insert(format!("{verb} {kind} {name} {keys:?} {user}"));
                    }
                }
            }
        }
        allowed
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(24), ..ProptestConfig::default() })]

        #[test]
        fn a_rule_that_may_be_granted_adds_nothing_to_the_granters_own_rights(
            built_in in subsequence(&[Role::Viewer, Role::Approver, Role::Editor, Role::Caller], 0..=1),
            rules in prop::collection::vec(rule(), 0..6),
            wanted in prop::collection::vec(rule(), 24),
        ) {
            let mut rights = Rights { roles: Vec::new(), built_in, rules };
            let before = all_allowed(&rights);
            prop_assert!(rights.rules.iter().all(|own| rights.lacks_of_rule(own).is_none()));
            for rule in wanted {
                if rights.lacks_of_rule(&rule).is_none() {
                    rights.rules.push(rule);
                }
            }
            prop_assert_eq!(all_allowed(&rights), before);
        }
    }
}
