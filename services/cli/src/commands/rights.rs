//! What a token's rights reach. A list leaves out what is hidden without a word, so only they tell whether it is whole.

use outrigger_client::{Kind, Labels, Right};

/// Whether they give this verb on every resource of a kind that has these labels, whatever its name.
pub fn reach_all(rights: &[Right], verb: &str, kind: Kind, labels: &Labels) -> bool {
    rights.iter().filter(|right| right.verb == verb && right.on == kind.plural()).any(|right| {
        let mut by_labels = right.only.iter().filter(|subset| subset.names.is_empty());
        right.only.is_empty()
            || by_labels.any(|subset| subset.labels.iter().all(|(key, value)| labels.get(key) == Some(value)))
    })
}

#[cfg(test)]
mod tests {
    use outrigger_proto::v1::Subset;

    use super::*;

    #[test]
    fn a_rule_reaches_all_only_by_labels_that_are_asked_for() {
        let till = Labels::from([("role".to_owned(), "till".to_owned())]);
        let reaches = |only: Vec<Subset>, labels: &Labels| {
            let right = Right { verb: "get".into(), on: "machines".into(), only, ..Right::default() };
            reach_all(&[right], "get", Kind::Machine, labels)
        };
        let tills = Subset { labels: till.clone(), ..Subset::default() };
        assert!(reaches(Vec::new(), &Labels::new()));
        assert!(reaches(vec![tills.clone()], &till));
        assert!(!reaches(vec![tills.clone()], &Labels::new()));
        assert!(!reaches(vec![Subset { names: vec!["a".into()], ..tills }], &till));
        assert!(!reach_all(&[], "get", Kind::Machine, &till));
    }
}
