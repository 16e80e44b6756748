//! Reading what `show -json` says of a plan. One change at a time is parsed, since a plan can be large.

use std::collections::{BTreeMap, BTreeSet};

use aho_corasick::AhoCorasick;
use anyhow::Context;
use outrigger_model::kinds::{Change, ChangeAction, Difference};
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use crate::{
    Planned,
    diff::{SENSITIVE, Side, differences, hide_values, sensitive_texts},
};

#[derive(Deserialize)]
pub struct Shown<'a> {
    #[serde(borrow, default)]
    resource_changes: Vec<&'a RawValue>,
    #[serde(borrow, default)]
    output_changes: BTreeMap<String, &'a RawValue>,
    #[serde(borrow, default)]
    configuration: Configuration<'a>,
    #[serde(borrow, default)]
    variables: BTreeMap<String, &'a RawValue>,
    /// The state after its refresh. Absent if nothing is left of it.
    #[serde(borrow, default)]
    prior_state: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
struct Configuration<'a> {
    #[serde(borrow, default)]
    root_module: BTreeMap<String, &'a RawValue>,
}

fn sides(change: &Value) -> [Side<'_>; 2] {
    [
        Side { value: &change["before"], sensitive: &change["before_sensitive"], unknown: &Value::Null },
        Side { value: &change["after"], sensitive: &change["after_sensitive"], unknown: &change["after_unknown"] },
    ]
}

fn change(address: &str, action: ChangeAction, change: &Value) -> Change {
    let mut attributes = Vec::new();
    if ![ChangeAction::Delete, ChangeAction::Forget].contains(&action) {
        let [before, after] = sides(change);
        differences("", before, after, &mut attributes);
    }
    Change::new(address, action, attributes)
}

/// What is planned counts, and not what has drifted: an edited file is a drift of kind delete, and a plan to create.
fn of_resource(resource: &Value) -> Option<Change> {
    let (planned, previous) = (&resource["change"], resource["previous_address"].as_str());
    let actions: Vec<_> = planned["actions"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    let action = match actions[..] {
        _ if resource["mode"] != "managed" => return None,
        ["no-op" | "update"] if !planned["importing"].is_null() => ChangeAction::Import,
        ["no-op" | "update"] if previous.is_some() => ChangeAction::Move,
        ["no-op"] => return None,
        ["update"] => ChangeAction::Update,
        ["create"] => ChangeAction::Create,
        ["delete"] => ChangeAction::Delete,
        _ if actions.contains(&"forget") => ChangeAction::Forget,
        // So one that this release does not know is critical too.
        _ => ChangeAction::Replace,
    };
    let address = resource["address"].as_str().unwrap_or_default();
    let mut own = change(address, action, planned);
    own.attributes
        .splice(..0, previous.map(|previous| Difference::new("address", Some(previous.into()), Some(address.into()))));
    Some(own)
}

impl<'a> Shown<'a> {
    pub fn parse(json: &'a str) -> anyhow::Result<Self> {
        serde_json::from_str(json).ok().context("the plan is not JSON")
    }

    pub fn has_no_module(&self) -> bool {
        self.configuration.root_module.is_empty()
    }

    /// Each with whether it is marked as sensitive.
    pub fn declared_variables(&self) -> BTreeMap<String, bool> {
        let variables = self.configuration.root_module.get("variables").map(|raw| serde_json::from_str(raw.get()));
        let variables: BTreeMap<String, Value> = variables.and_then(Result::ok).unwrap_or_default();
        variables.into_iter().map(|(name, own)| (name, own["sensitive"] == true)).collect()
    }

    /// The value that a variable has got, if that is a text.
    pub fn text_of(&self, variable: &str) -> Option<String> {
        Some(serde_json::from_str::<Value>(self.variables.get(variable)?.get()).ok()?["value"].as_str()?.to_owned())
    }

    /// Whether any resource of the state still exists.
    pub fn found_resources(&self) -> bool {
        let has_any = |state: Value| super::has_resources(&state["values"]["root_module"]);
        self.prior_state.is_some_and(|raw| serde_json::from_str(raw.get()).map_or(true, has_any))
    }

    pub fn planned(&self) -> anyhow::Result<Planned> {
        let parse = |raw: &RawValue| {
            serde_json::from_str::<Value>(raw.get()).ok().context("a change of the plan is nested too deep")
        };
        let (mut changes, mut exact, mut sensitive) = (Vec::new(), blake3::Hasher::new(), BTreeSet::new());
        for raw in &self.resource_changes {
            let resource = parse(raw)?;
            sides(&resource["change"]).into_iter().for_each(|side| sensitive_texts(side, false, &mut sensitive));
            if let Some(change) = of_resource(&resource) {
                exact.update(raw.get().as_bytes());
                changes.push(change);
            }
        }
        for (name, raw) in &self.output_changes {
            let output = parse(raw)?;
            if output["actions"] != json!(["no-op"]) {
                exact.update(name.as_bytes()).update(raw.get().as_bytes());
                changes.push(change(&format!("output.{name}"), ChangeAction::Output, &output));
            }
        }
        // A provider may copy a sensitive value into an attribute that has no mark.
        let sensitive = AhoCorasick::new(&sensitive)?;
        hide_values(&mut changes, SENSITIVE, |value| sensitive.is_match(value));
        Ok(Planned { changes, exact: exact.finalize().to_string(), ..Planned::default() })
    }
}
