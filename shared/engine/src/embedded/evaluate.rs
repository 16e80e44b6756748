//! From a module and its bindings to the resources and outputs that should be.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    panic::{AssertUnwindSafe, catch_unwind},
};

use anyhow::{Context as _, anyhow, bail};
use hcl::eval::{Context, Evaluate};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{
    Module, functions,
    module::{Declaration, Formula},
    resource::Resource,
    types::Type,
};
use crate::{Order, Outputs, diff::SENSITIVE};

#[derive(Default, Serialize, Deserialize)]
pub struct Desired {
    pub resources: Vec<Resource>,
    /// Sensitive ones are hidden already.
    pub outputs: Outputs,
}

#[derive(Default)]
struct Scope {
    /// By root, and then by name.
    values: HashMap<String, Map<String, Value>>,
    /// The addresses of variables and locals, and `ADDRESS.ATTRIBUTE` for resources.
    sensitive: HashSet<String>,
    /// The resources that have such an attribute.
    partly_sensitive: HashSet<String>,
}

impl Scope {
    fn is_sensitive(&self, formula: &Formula) -> bool {
        let is_own = |(address, attribute): &(String, Option<String>)| {
            self.sensitive.contains(address)
                || attribute.as_ref().map_or(self.partly_sensitive.contains(address), |name| {
                    self.sensitive.contains(&format!("{address}.{name}"))
                })
        };
        formula.functions.contains("sensitive") || formula.references.iter().any(is_own)
    }

    fn value(&self, formula: &Formula, each: Option<&Value>) -> anyhow::Result<Value> {
        let mut context: Context<'_> = functions::context(|name| formula.functions.contains(name));
        let mut roots = BTreeMap::from([("path", json!({"module": ".", "root": "."}))]);
        roots.extend(each.map(|each| ("each", each.clone())));
        for (root, name) in formula.references.iter().filter_map(|(address, _)| address.split_once('.')) {
            roots.entry(root).or_insert(json!({}))[name] =
                self.values.get(root).and_then(|values| values.get(name)).cloned().unwrap_or_default();
        }
        for (root, value) in roots {
            context.declare_var(root, hcl::to_value(value)?);
        }
        // The library panics on a number that is not finite.
        let Ok(outcome) = catch_unwind(AssertUnwindSafe(|| formula.expression.evaluate(&context))) else {
            bail!("{}: it divides by zero, or gives a number that is too large", formula.place);
        };
        match outcome {
            Ok(value) => Ok(serde_json::to_value(value)?),
            // The cause would quote the value.
            Err(_) if self.is_sensitive(formula) => {
                bail!("{}: it cannot be worked out, and has a sensitive value in it", formula.place)
            }
            Err(error) => bail!("{}: {}", formula.place, error.kind()),
        }
    }

    fn is_marked(&self, own: &Declaration) -> anyhow::Result<bool> {
        Ok(own.formulas.get("sensitive").map(|mark| self.value(mark, None)).transpose()? == Some(true.into()))
    }

    /// A binding, else `TF_VAR_NAME`, else the default.
    fn variable(&self, own: &Declaration, order: &Order) -> anyhow::Result<(Value, bool)> {
        let (name, variable) = (&own.name, format!("TF_VAR_{}", own.name));
        let r#type = own.formulas.get("type").map(|formula| formula.expression.to_string()).unwrap_or_default();
        let from_text = |text: String| {
            if ["", "string"].contains(&&*r#type) { Ok(text.into()) } else { serde_json::from_str(&text) }
        };
        let value = match (order.bindings.get(name), std::env::var(&variable), own.formulas.get("default")) {
            (Some(value), ..) => value.clone(),
            (_, Ok(text), _) => from_text(text).map_err(|_| anyhow!("{}: {variable} is not JSON", own.place))?,
            (.., Some(default)) => self.value(default, None)?,
            _ => bail!("{}: variable {name:?} has no binding", own.place),
        };
        let wanted = own.formulas.get("type").map_or(Some(Type::Any), |formula| Type::of(&formula.expression));
        let wanted = wanted.with_context(|| format!("{}: there is no type {type}", own.place))?;
        let value =
            wanted.convert(&value).with_context(|| format!("{}: variable {name:?} must be a {type}", own.place))?;
        Ok((value, self.is_marked(own)? || order.secrets.contains(&variable)))
    }

    /// Gives what references to it see.
    fn resource(&mut self, own: &Declaration, resources: &mut Vec<Resource>) -> anyhow::Result<Value> {
        let formulas = || own.formulas.iter().filter(|(key, _)| !["for_each", "depends_on"].contains(&key.as_str()));
        let sensitive: BTreeMap<_, _> =
            formulas().filter(|(_, formula)| self.is_sensitive(formula)).map(|(key, _)| (key.clone(), true)).collect();
        self.sensitive.extend(sensitive.keys().map(|key| format!("{}.{key}", own.address())));
        // With for_each, the name after its address is a key and no attribute.
        let marked =
            if own.formulas.contains_key("for_each") { &mut self.sensitive } else { &mut self.partly_sensitive };
        marked.extend((!sensitive.is_empty()).then(|| own.address()));
        let mut instance = |address: String, each: Option<&Value>| {
            let given = formulas()
                .map(|(key, formula)| Ok((key.clone(), self.value(formula, each)?)))
                .collect::<anyhow::Result<Map<_, _>>>()?;
            let resource = Resource::new(address, given, sensitive.clone()).with_context(|| own.place.clone())?;
            resources.push(resource.clone());
            anyhow::Ok(resource.attributes)
        };
        let Some(for_each) = own.formulas.get("for_each") else { return instance(own.address(), None) };
        let items: BTreeMap<_, _> = match self.value(for_each, None)? {
            _ if self.is_sensitive(for_each) => {
                bail!("{}: for_each cannot be sensitive, since its keys are shown", for_each.place)
            }
            Value::Object(fields) => fields.into_iter().collect(),
            Value::Array(items) if items.iter().all(Value::is_string) => {
                items.into_iter().map(|item| (item.as_str().unwrap_or_default().to_owned(), item)).collect()
            }
            _ => bail!("{}: for_each takes a map, or a set of strings", for_each.place),
        };
        let each = |(key, value): (String, Value)| {
            let attributes =
                instance(format!("{}[{}]", own.address(), json!(key)), Some(&json!({"key": key, "value": value})))?;
            Ok((key, attributes))
        };
        items.into_iter().map(each).collect::<anyhow::Result<Map<_, _>>>().map(Value::from)
    }
}

impl Module {
    pub fn evaluate(&self, order: &Order) -> anyhow::Result<Desired> {
        let (mut scope, mut desired) = (Scope::default(), Desired::default());
        for own in &self.0 {
            let (value, is_sensitive) = match (own.root.as_str(), own.formulas.get("value")) {
                ("var", _) => scope.variable(own, order)?,
                (_, Some(formula)) => {
                    (scope.value(formula, None)?, scope.is_sensitive(formula) || scope.is_marked(own)?)
                }
                (_, None) => (scope.resource(own, &mut desired.resources)?, false),
            };
            scope.sensitive.extend(is_sensitive.then(|| own.address()));
            if own.root == "output" {
                desired.outputs.insert(own.name.clone(), if is_sensitive { SENSITIVE.into() } else { value });
            } else {
                scope.values.entry(own.root.clone()).or_default().insert(own.name.clone(), value);
            }
        }
        Ok(desired)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::syntax::File;

    fn desired(text: &str) -> anyhow::Result<Desired> {
        let order =
            Order { bindings: [("n".into(), json!("3")), ("key".into(), json!("hunter2"))].into(), ..Order::default() };
        Module::read(&[File::parse("main.tf", text)?])?.evaluate(&order)
    }

    #[test]
    fn functions_give_what_terraforms_do() {
        for (expression, expected) in [
            (r#"[-1.46, var.n + 1, "a${var.n}"]"#, json!([-1.46, 4, "a3"])),
            (r#""%{ for x in range(var.n) }${x},%{ endfor }""#, json!("0,1,2,")),
            ("<<EOT\n%{ for x in range(var.n) ~}\n  - ${x}\n%{ endfor ~}\nEOT\n", json!("  - 0\n  - 1\n  - 2\n")),
            (r#"format("%s=%03d %q %v%%", "a", 7, "b", true)"#, json!("a=007 \"b\" true%")),
            (r#"join("-", sort(distinct(concat(["b", "a"], flatten([["b"], []])))))"#, json!("a-b")),
            (
                r#"[for key, value in merge({a = 1}, null, {a = 2, b = 3}) : "${upper(key)}${value}"]"#,
                json!(["A2", "B3"]),
            ),
            (
                r#"[lookup({a = 1}, "b", 5), length("né"), element(["x", "y"], 3), coalesce("", null, "c"), max([1, 9]...)]"#,
                json!([5, 2, "y", "c", 9]),
            ),
            (
                r#"[keys({b = 1, a = 2}), values({b = 1, a = 2}), range(1, 6, 2), zipmap(["k"], [1])]"#,
                json!([["a", "b"], [2, 1], [1, 3, 5], {"k": 1}]),
            ),
            (
                r#"[substr("hello", 1, -1), replace("a.b", ".", "/"), indent(2, "a\nb"), basename("/a/b"), dirname("/a/b")]"#,
                json!(["ello", "a/b", "a\n  b", "b", "/a"]),
            ),
            (
                r#"[jsonencode({b = 1, a = [true]}), base64decode(base64encode("é")), tonumber("1.5"), toset(["b", "a", "b"])]"#,
                json!(["{\"a\":[true],\"b\":1}", "é", 1.5, ["a", "b"]]),
            ),
        ] {
            let text = format!("variable \"n\" {{ type = number }}\noutput \"o\" {{\nvalue = {expression}\n}}");
            assert_eq!(desired(&text).unwrap().outputs["o"], expected, "{expression}");
        }
    }

    #[test]
    fn a_variable_takes_its_type_and_what_cannot_be_worked_out_has_its_line() {
        for (r#type, default, expected) in [
            ("set(string)", r#"["b", "a", "a", 1]"#, Ok(json!(["1", "a", "b"]))),
            (
                "map(object({a = string, b = optional(number, 5)}))",
                "{k = {a = 1}}",
                Ok(json!({"k": {"a": "1", "b": 5}})),
            ),
            ("tuple([bool, any])", r#"["true", {}]"#, Ok(json!([true, {}]))),
            ("list(number)", r#"["x"]"#, Err("line 1: variable \"v\" must be a list(number)")),
            ("strng", "{}", Err("line 1: there is no type strng")),
            ("number", "1 / 0", Err("line 3: it divides by zero")),
            ("number", "10000000000 * 10000000000", Err("a number that is too large")),
            ("string", "<<-EOT\n  %{ if true }a%{ endif }\n  EOT", Err("line 3: the embedded engine has no %{ }")),
        ] {
            let text =
                format!("variable \"v\" {{\ntype = {type}\ndefault = {default}\n}}\noutput \"o\" {{ value = var.v }}");
            match (desired(&text), expected) {
                (Err(error), Err(saying)) => assert!(error.to_string().contains(saying), "{error}"),
                (found, expected) => assert_eq!(found.unwrap().outputs["o"], expected.unwrap()),
            }
        }
    }

    #[test]
    fn no_way_to_name_an_instance_shows_its_sensitive_value() {
        for reference in ["file.x.a.content", "file.x[\"a\"].content", "file.x.a", "values(file.x)"] {
            let resource = "resource \"file\" \"x\" {\nfor_each = {a = 1}\npath = \"/a\"\ncontent = var.key\n}";
            let text =
                format!("variable \"key\" {{ sensitive = true }}\n{resource}\noutput \"o\" {{ value = {reference} }}");
            assert_eq!(desired(&text).unwrap().outputs["o"], SENSITIVE, "{reference}");
        }
    }

    #[test]
    fn resources_follow_their_references_and_sensitivity_follows_values() {
        let text = r#"
            output "paths" { value = [for one in file.each : one.path] }
            output "plain" { value = file.key.path }
            output "leak" { value = file.key.content }
            resource "file" "each" {
              for_each = toset(["b", "a"])
              path     = "${directory.root.path}/${each.key}"
              content  = each.value
            }
            resource "directory" "root" { path = local.root }
            resource "file" "key" {
              path    = "/key"
              content = local.line
            }
            locals {
              root = "/srv"
              line = "key=${var.key}"
            }
            variable "key" { sensitive = true }"#;
        let Desired { resources, outputs } = desired(text).unwrap();
        assert!(resources.iter().map(|it| &it.address).eq([
            "directory.root",
            "file.key",
            "file.each[\"a\"]",
            "file.each[\"b\"]"
        ]));
        assert_eq!(json!(outputs), json!({"paths": ["/srv/a", "/srv/b"], "plain": "/key", "leak": SENSITIVE}));
        let error = desired(&text.replace("\"key=${var.key}\"", "var.key + 1")).map(drop).unwrap_err().to_string();
        assert!(error.contains("line 17") && !error.contains("hunter2"), "{error}");
    }
}
