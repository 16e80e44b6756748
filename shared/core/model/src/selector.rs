//! Label selectors, in Kubernetes's syntax.

use std::{fmt, str::FromStr};

use crate::{
    Labels,
    names::{check_label_key, check_label_value, quoted},
};

const MAX_BYTES: usize = 4096;

/// Requirements that must all hold. The empty selector matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selector(Vec<Requirement>);

/// That a label is there, with one of some values if any are given; or, negated, the opposite.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Requirement {
    pub key: String,
    pub values: Option<Vec<String>>,
    pub negated: bool,
}

impl Selector {
    pub fn requirements(&self) -> &[Requirement] {
        &self.0
    }

    pub fn require(&mut self, key: &str, value: &str) {
        self.0.push(Requirement { key: key.to_owned(), values: Some(vec![value.to_owned()]), negated: false });
    }

    /// What it requires of one label.
    #[doc(hidden)]
    pub fn about(&self, key: &str) -> Self {
        Self(self.0.iter().filter(|it| it.key == key).cloned().collect())
    }

    /// Whether it matches nothing that has this label.
    #[doc(hidden)]
    pub fn forbids(&self, key: &str) -> bool {
        self.0.iter().any(|it| it.key == key && it.negated && it.values.is_none())
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|Requirement { key, values, negated }| {
            let found =
                labels.get(key).is_some_and(|value| values.as_ref().is_none_or(|values| values.contains(value)));
            found != *negated
        })
    }
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.len() > MAX_BYTES {
            return Err(format!("the selector is longer than the limit of {MAX_BYTES} bytes"));
        }
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        let mut in_set = false;
        let terms = text.split(|c| {
            in_set = (in_set || c == '(') && c != ')';
            c == ',' && !in_set
        });
        let requirements = terms.map(|term| requirement(term.trim())).collect::<Result<_, _>>();
        requirements.map(Self).map_err(|cause| format!("selector {}: {cause}", quoted(text)))
    }
}

fn requirement(term: &str) -> Result<Requirement, String> {
    let (key, values, negated) = if let Some((head, set)) = term.split_once('(') {
        let set = set.strip_suffix(')').ok_or("a \"(\" needs a \")\" at the end of its term")?;
        match head.split_whitespace().collect::<Vec<_>>()[..] {
            [key, operator @ ("in" | "notin")] => (key, Some(set.split(',').collect()), operator == "notin"),
            _ => return Err("write a set as KEY in (A,B) or KEY notin (A,B)".into()),
        }
    } else if let Some((key, value)) = term.split_once("!=") {
        (key, Some(vec![value]), true)
    } else if let Some((key, value)) = term.split_once("==").or_else(|| term.split_once('=')) {
        (key, Some(vec![value]), false)
    } else if let Some(key) = term.strip_prefix('!') {
        (key, None, true)
    } else {
        (term, None, false)
    };
    let key = key.trim();
    check_label_key(key)?;
    let values = values.map(|values| values.iter().map(|value| value.trim().to_owned()).collect::<Vec<_>>());
    values.iter().flatten().try_for_each(|value| check_label_value(value))?;
    Ok(Requirement { key: key.to_owned(), values, negated })
}

impl fmt::Display for Selector {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let terms = self.0.iter().map(|Requirement { key, values, negated }| match (values, negated) {
            (None, false) => key.clone(),
            (None, true) => format!("!{key}"),
            (Some(values), false) => format!("{key} in ({})", values.join(",")),
            (Some(values), true) => format!("{key} notin ({})", values.join(",")),
        });
        out.write_str(&terms.collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn selectors_match_as_in_kubernetes() {
        let labels = Labels::from([("team".into(), "web".into()), ("empty".into(), String::new())]);
        for (text, expected) in [
            ("", true),
            ("team=web", true),
            ("team == web , empty=", true),
            ("team!=web", false),
            ("tier!=web", true),
            ("team in (db, web),!tier", true),
            ("team notin (db,web)", false),
            ("tier notin (a)", true),
            ("team", true),
            ("tier", false),
            ("!team", false),
        ] {
            assert_eq!(text.parse::<Selector>().unwrap().matches(&labels), expected, "{text}");
        }
    }

    #[test]
    fn a_malformed_selector_is_refused() {
        for text in ["=a", "a=b,", "a in (b", "a on (b)", "a=b=c", "!a=b", "a b", "a in (b) c"] {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn whatever_parses_prints_as_itself(text in "((a|b|é|!|=|,| in | notin |\\(|\\)| ){1,3}|a=b,|a in \\(a,b\\)){0,4}") {
            if let Ok(selector) = text.parse::<Selector>() {
                prop_assert_eq!(selector.to_string().parse(), Ok(selector));
            }
        }
    }
}
