//! How grave a plan is.

use outrigger_model::kinds::{Change, ChangeAction, Class, Plan, to_json};

/// A plan is part of a status, which each tick writes to the feed.
const MAX_SHOWN_BYTES: usize = 48 * 1024;
const MAX_ATTRIBUTES: usize = 50;

/// `tags.team`, `tags_all`, or `metadata.0.labels.app`. Labels anywhere else may be a selector.
fn is_cosmetic(path: &str) -> bool {
    let first = path.split('.').find(|part| !["metadata", "0"].contains(part)).unwrap_or_default();
    ["tags", "tags_all", "labels", "effective_labels", "terraform_labels", "annotations", "effective_annotations"]
        .contains(&first)
}

fn class(change: &Change) -> Option<Class> {
    Some(match change.action {
        ChangeAction::Output => return None,
        ChangeAction::Update
            if !change.attributes.is_empty() && change.attributes.iter().all(|it| is_cosmetic(&it.path)) =>
        {
            Class::Cosmetic
        }
        ChangeAction::Create | ChangeAction::Update | ChangeAction::Move => Class::Functional,
        // One that changes what it takes over would lose what was there.
        ChangeAction::Import if change.attributes.is_empty() => Class::Functional,
        _ => Class::Critical,
    })
}

/// What stays the same while the same things drift, whatever their values.
pub fn fingerprint(changes: &[Change]) -> String {
    let shape: Vec<_> = changes
        .iter()
        .map(|change| (&change.address, change.action, change.attributes.iter().map(|it| &it.path).collect::<Vec<_>>()))
        .collect();
    blake3::hash(to_json(&shape).as_bytes()).to_string()
}

/// It has no id yet.
pub fn plan(mut changes: Vec<Change>) -> Plan {
    let mut plan = Plan::default();
    plan.class = changes.iter().filter_map(class).max();
    for change in &changes {
        match change.action {
            ChangeAction::Create => plan.counts.create += 1,
            ChangeAction::Update => plan.counts.update += 1,
            ChangeAction::Replace => plan.counts.replace += 1,
            ChangeAction::Delete => plan.counts.delete += 1,
            ChangeAction::Forget => plan.counts.forget += 1,
            ChangeAction::Import => plan.counts.import += 1,
            ChangeAction::Move => plan.counts.r#move += 1,
            _ => {}
        }
    }
    changes.sort_by_key(|change| std::cmp::Reverse(class(change)));
    let mut bytes = 0;
    for mut change in changes {
        change.attributes.truncate(MAX_ATTRIBUTES);
        // The first half of the room is for details, so that many more changes can at least be named.
        if bytes + to_json(&change).len() > MAX_SHOWN_BYTES / 2 {
            change.attributes.clear();
        }
        bytes += to_json(&change).len();
        plan.changes.extend(Some(change).filter(|_| bytes <= MAX_SHOWN_BYTES));
    }
    plan
}

#[cfg(test)]
mod tests {
    use outrigger_model::kinds::Difference;

    use super::*;

    fn change(action: ChangeAction, paths: &str) -> Change {
        let attributes = paths.split_whitespace().map(|path| Difference::new(path, None, None));
        Change::new("a", action, attributes.collect())
    }

    #[test]
    fn a_plan_has_the_class_of_its_worst_change() {
        use ChangeAction::*;
        for (changes, expected) in [
            (&[(Output, "")][..], None),
            (&[(Update, "tags.a metadata.0.annotations.b"), (Output, "")], Some(Class::Cosmetic)),
            (&[(Update, "tags.a size")], Some(Class::Functional)),
            (&[(Update, "spec.0.selector.0.labels.app")], Some(Class::Functional)),
            (&[(Update, "tags"), (Create, "tags")], Some(Class::Functional)),
            (&[(Create, ""), (Replace, "tags")], Some(Class::Critical)),
            (&[(Delete, "")], Some(Class::Critical)),
            (&[(Forget, "")], Some(Class::Critical)),
            (&[(Import, ""), (Move, "")], Some(Class::Functional)),
            (&[(Import, "tags")], Some(Class::Critical)),
        ] {
            assert_eq!(
                plan(changes.iter().map(|(action, paths)| change(*action, paths)).collect()).class,
                expected,
                "{changes:?}"
            );
        }
    }
}
