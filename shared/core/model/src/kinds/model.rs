//! Model: a name that callers ask for, and the models that stand behind it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::ProviderPhase;
use crate::{
    Invalid, Scope, Spec,
    columns::*,
    names::{self, quoted},
};

const MAX_TARGETS: usize = 16;

/// A name that callers ask for. It goes before a provider's model of the same name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ModelSpec {
    /// In order: the next is used when one fails or has no node.
    pub targets: Vec<ModelTarget>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ModelTarget {
    /// A model of some provider, or another Model.
    pub model: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct ModelStatus {
    /// Ready while some node serves one of its targets.
    pub phase: ProviderPhase,
    /// The first such target.
    pub serving: String,
    /// Names the targets that no node serves.
    pub reason: String,
}

/// Where a name leads.
#[doc(hidden)]
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Resolved {
    /// The names that are no Models, each once, in the order in which they are tried.
    pub models: Vec<String>,
    /// A way from the name back to itself, if there is one.
    pub circle: Option<Vec<String>>,
}

impl ModelSpec {
    /// Not public: follows a name through the Models that `find` gives.
    #[doc(hidden)]
    pub fn resolve<'a>(name: &'a str, find: impl Fn(&str) -> Option<&'a Self>) -> Resolved {
        let (mut resolved, mut seen) = (Resolved::default(), std::collections::HashSet::new());
        let (mut waiting, mut way) = (vec![(name, 0)], Vec::new());
        while let Some((next, depth)) = waiting.pop() {
            way.truncate(depth);
            way.push(next);
            if depth > 0 && next == name {
                resolved.circle.get_or_insert_with(|| way.iter().map(|name| name.to_string()).collect());
            } else if seen.insert(next) {
                match find(next) {
                    Some(spec) => waiting.extend(spec.targets.iter().rev().map(|it| (&*it.model, depth + 1))),
                    None => resolved.models.push(next.to_owned()),
                }
            }
        }
        resolved
    }
}

impl Spec for ModelSpec {
    type Status = ModelStatus;

    const PLURAL: &str = "models";
    const SCOPE: Scope = Scope::Project;
    const IS_FREE_FORM: bool = false;
    const PHASES: &[&str] = <ProviderPhase as strum::VariantNames>::VARIANTS;
    const COLUMNS: &[Column] = &[
        NAME,
        PHASE,
        Column::new("TARGETS", |it| joined(&it.spec["targets"], |it| &it["model"])),
        Column::new("SERVING", |it| text(&it.status["serving"])),
        AGE,
        REASON,
    ];

    fn check(&self) -> Result<(), Invalid> {
        if !(1..=MAX_TARGETS).contains(&self.targets.len()) {
            return Err(Invalid::new(
                "spec.targets",
                format!("give from 1 to {MAX_TARGETS}, like [{{model: llama3.2}}]"),
            ));
        }
        for (index, target @ ModelTarget { model }) in self.targets.iter().enumerate() {
            let field = format!("spec.targets[{index}].model");
            names::check_models(std::slice::from_ref(model)).map_err(Invalid::at(&field))?;
            if self.targets[..index].contains(target) {
                return Err(Invalid::new(field, format!("{} is given twice", quoted(model))));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn a_name_leads_to_each_model_once_and_in_order_even_through_a_circle() {
        let spec =
            |names: &str| ModelSpec { targets: names.split(' ').map(|it| ModelTarget { model: it.into() }).collect() };
        let all = HashMap::from(
            [("chat", "big x small"), ("big", "y x"), ("a", "b x"), ("b", "y a"), ("c", "c"), ("d", "a")]
                .map(|(name, targets)| (name, spec(targets))),
        );
        for (name, models, circle) in
            [("chat", "y x small", ""), ("x", "x", ""), ("a", "y x", "a b a"), ("c", "", "c c"), ("d", "y x", "")]
        {
            let found = ModelSpec::resolve(name, |name| all.get(name));
            assert_eq!((&*found.models.join(" "), &*found.circle.unwrap_or_default().join(" ")), (models, circle));
        }
    }
}
