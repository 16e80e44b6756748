//! What whoever starts a job or a workflow may choose.

use std::collections::BTreeMap;

use regex_lite::{Regex, RegexBuilder};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::is_default;
use crate::{Invalid, columns::text, names::quoted, unknown_name};

const MAX_PARAMETERS: usize = 64;
const MAX_VALUE_BYTES: usize = 4096;
const MAX_PATTERN_BYTES: usize = 1024;

/// By name, each as the text that its variable gets.
pub type ParameterValues = BTreeMap<String, String>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ParameterType {
    #[default]
    String,
    Integer,
    Boolean,
}

/// It reaches the job as the variable of its name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[non_exhaustive]
pub struct Parameter {
    /// The console's form shows it.
    #[serde(skip_serializing_if = "is_default")]
    pub description: String,
    #[serde(skip_serializing_if = "is_default")]
    pub r#type: ParameterType,
    /// A regular expression that the whole value must match.
    #[serde(skip_serializing_if = "is_default")]
    pub pattern: Option<String>,
    /// The only values that it may have.
    #[serde(skip_serializing_if = "is_default")]
    pub choices: Option<Vec<Value>>,
    /// Without one, it must be given.
    #[serde(skip_serializing_if = "is_default")]
    pub default: Value,
}

/// A pattern with no anchors would let `till-1; reboot` pass for `till-[0-9]+`.
fn whole(pattern: &str) -> Result<Regex, String> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(format!("it is longer than the limit of {MAX_PATTERN_BYTES} bytes"));
    }
    let build = |pattern: &str| RegexBuilder::new(pattern).size_limit(256 * 1024).build();
    // By itself first, so that a stray bracket cannot reach out of the group.
    build(pattern).and_then(|_| build(&format!(r"\A(?:{pattern})\z"))).map_err(|error| error.to_string())
}

/// Not public: YAML reads 1.10 as 1.1, so only whole numbers stand without quotes.
#[doc(hidden)]
pub fn scalar(value: &Value) -> Result<String, String> {
    if value.is_string() || value.is_boolean() || value.is_i64() {
        Ok(text(value))
    } else {
        Err("give text in quotes, a whole number, true or false".into())
    }
}

impl Parameter {
    fn typed(&self, given: &str) -> Result<String, String> {
        if given.len() > MAX_VALUE_BYTES {
            return Err(format!("it is longer than the limit of {MAX_VALUE_BYTES} bytes"));
        }
        let wrong = |what: &str| format!("{} {what}", quoted(given));
        let value = match self.r#type {
            // A shell's arithmetic would read 010 as eight.
            ParameterType::Integer => given.parse::<i64>().map_err(|_| wrong("is not a whole number"))?.to_string(),
            ParameterType::Boolean => {
                given.to_ascii_lowercase().parse::<bool>().map_err(|_| wrong("is neither true nor false"))?.to_string()
            }
            ParameterType::String => given.to_owned(),
        };
        match &self.pattern {
            Some(pattern) if !whole(pattern)?.is_match(&value) => Err(wrong(&format!("does not match {pattern}"))),
            _ if value.contains('\0') => Err(wrong("has a zero byte")),
            None if value.contains(char::is_control) => Err(wrong("has a line break or another control character")),
            _ => Ok(value),
        }
    }

    /// The text that its variable gets.
    pub(super) fn accept(&self, given: &str) -> Result<String, String> {
        let value = self.typed(given)?;
        let Some(choices) = &self.choices else {
            // It is more likely an unset variable in a script than a choice.
            let is_slip = value.trim().is_empty() && self.pattern.is_none() && self.default != *given;
            return if is_slip { Err("it is empty".into()) } else { Ok(value) };
        };
        let choices: Vec<_> = choices.iter().filter_map(|choice| self.typed(&text(choice)).ok()).collect();
        if choices.contains(&value) {
            return Ok(value);
        }
        Err(format!("{} is not one of {}", quoted(given), choices.join(", ")))
    }

    fn check(&self, path: &str) -> Result<(), Invalid> {
        let at = |field: &'static str| move |why| Invalid::new(format!("{path}.{field}"), why);
        self.pattern.as_deref().map(whole).transpose().map_err(at("pattern"))?;
        if self.choices.as_ref().is_some_and(|choices| !(1..=1024).contains(&choices.len())) {
            return Err(at("choices")("give from 1 to 1,024, or leave it out".into()));
        }
        if self.choices.is_some() && self.pattern.is_some() {
            return Err(at("pattern")("give choices or a pattern, not both".into()));
        }
        let mut choices = self.choices.iter().flatten();
        choices.try_for_each(|choice| self.typed(&scalar(choice)?).map(drop)).map_err(at("choices"))?;
        self.by_default().transpose().map(drop).map_err(at("default"))
    }

    fn by_default(&self) -> Option<Result<String, String>> {
        (!self.default.is_null()).then(|| self.accept(&scalar(&self.default)?))
    }
}

/// Not public: those of one job or workflow.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct Parameters<'a> {
    pub(super) declared: &'a BTreeMap<String, Parameter>,
    pub(super) of: &'static str,
}

/// For a variable that Outrigger sets for a user.
pub(super) fn check_variable(name: &str) -> Result<(), String> {
    if !crate::artifacts::is_identifier(name) {
        Err("a name is a variable's: letters, digits and \"_\", and no digit first".into())
    } else if name.starts_with("OUTRIGGER_") {
        Err("names that start with OUTRIGGER_ are Outrigger's own".into())
    } else {
        Ok(())
    }
}

impl Parameters<'_> {
    /// The values of a run that is given none.
    pub fn defaults(self) -> ParameterValues {
        self.declared.iter().filter_map(|(name, it)| Some((name.clone(), it.by_default()?.ok()?))).collect()
    }

    pub fn find(&self, name: &str) -> Result<&Parameter, String> {
        self.declared.get(name).ok_or_else(|| match &self.declared.keys().map(String::as_str).collect::<Vec<_>>()[..] {
            [] => format!("this {} has none, so not {} either", self.of, quoted(name)),
            known => unknown_name("parameter", name, known),
        })
    }

    /// Checks what was given, and adds the defaults.
    pub fn values(self, given: &ParameterValues) -> Result<ParameterValues, Invalid> {
        let mut values = self.defaults();
        for (name, value) in given {
            let value = self.find(name).map_err(Invalid::at("parameters"))?.accept(value);
            values.insert(name.clone(), value.map_err(Invalid::at(&format!("parameters.{name}")))?);
        }
        match self.declared.keys().find(|name| !values.contains_key(*name)) {
            Some(name) => Err(Invalid::new(format!("parameters.{name}"), "it has no default, so it must be given")),
            None => Ok(values),
        }
    }

    /// `setter` says what else sets a variable.
    pub(super) fn check(self, is_scheduled: bool, setter: impl Fn(&str) -> Option<String>) -> Result<(), Invalid> {
        if self.declared.len() > MAX_PARAMETERS {
            let why = format!("{} are more than the limit of {MAX_PARAMETERS}", self.declared.len());
            return Err(Invalid::new("spec.parameters", why));
        }
        for (name, parameter) in self.declared {
            let path = format!("spec.parameters.{name}");
            check_variable(name).map_err(Invalid::at(&path))?;
            if let Some(setter) = setter(name) {
                return Err(Invalid::new(path, format!("{setter} sets this variable too")));
            }
            if is_scheduled && parameter.default.is_null() {
                return Err(Invalid::new(path, format!("the {} has a schedule, so this needs a default", self.of)));
            }
            parameter.check(&path)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{kinds::JobSpec, parse_spec};

    fn job(parameter: &Value) -> Result<JobSpec, Invalid> {
        parse_spec(&json!({"script": "true", "parameters": {"TILL": parameter}}).to_string())
    }

    #[test]
    fn a_value_is_checked_whole_and_reaches_the_job_in_one_spelling() {
        for (parameter, given, expected) in [
            (json!({"pattern": "till-[0-9]+"}), "till-12", Some("till-12")),
            (json!({"pattern": "till-[0-9]+"}), "till-1; reboot", None),
            (json!({"pattern": "^till-[0-9]+$"}), "till-1\n", None),
            (json!({"pattern": "(?m)^a$"}), "a\nb", None),
            (json!({"pattern": "a|b"}), "ab", None),
            (json!({"pattern": "[^x]*"}), "two\nlines", Some("two\nlines")),
            (json!({"pattern": "[^x]*"}), "\0", None),
            (json!({}), "$(id) 'é'", Some("$(id) 'é'")),
            (json!({}), "a\r", None),
            (json!({}), "", None),
            (json!({"default": ""}), "", Some("")),
            (json!({"default": "x"}), " ", None),
            (json!({"type": "integer"}), "010", Some("10")),
            (json!({"type": "integer"}), "1e3", None),
            (json!({"type": "integer", "choices": [1, 2]}), "+2", Some("2")),
            (json!({"type": "boolean"}), "TRUE", Some("true")),
            (json!({"type": "boolean"}), "no", None),
            (json!({"choices": ["soft", "hard"]}), "Hard", None),
        ] {
            let values = job(&parameter).unwrap().parameters().values(&[("TILL".into(), given.into())].into());
            assert_eq!(values.ok().map(|it| it["TILL"].clone()).as_deref(), expected, "{parameter} {given:?}");
        }
    }

    #[test]
    fn a_parameter_that_could_not_work_is_refused() {
        for (parameter, field) in [
            (json!({"pattern": "a)|(.*"}), "pattern"),
            (json!({"pattern": "(a{999}){999}"}), "pattern"),
            (json!({"choices": []}), "choices"),
            (json!({"choices": [1.1]}), "choices"),
            (json!({"type": "integer", "choices": ["one"]}), "choices"),
            (json!({"choices": ["a"], "default": "b"}), "default"),
            (json!({"type": "boolean", "default": "maybe"}), "default"),
        ] {
            assert_eq!(job(&parameter).unwrap_err().field, format!("spec.parameters.TILL.{field}"), "{parameter}");
        }
    }
}
