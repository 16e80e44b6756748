//! From a module and its bindings to the resources and outputs that should be.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::{Context as _, anyhow, bail, ensure};
use outrigger_hcl::{Constraint, Value, parse_expression};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    Module,
    inputs::Variables,
    module::{Declaration, Formula},
    resource::Resource,
};
use crate::{Order, Outputs, diff::SENSITIVE, exposed, overridden};

#[derive(Default, Serialize, Deserialize)]
pub struct Desired {
    pub resources: Vec<Resource>,
    /// Sensitive ones are hidden already.
    pub outputs: Outputs,
}

#[derive(Default)]
struct Scope {
    /// By address.
    values: HashMap<String, Value>,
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
        formula.is_marked || formula.references.iter().any(is_own)
    }

    fn value(&self, formula: &Formula, each: Option<&Value>) -> anyhow::Result<Value> {
        let mut roots = BTreeMap::<&str, Vec<_>>::new();
        roots.insert("path", ["module", "root"].map(|name| (name.to_owned(), Value::string("."))).into());
        for (address, _) in &formula.references {
            if let Some(((root, name), value)) = address.split_once('.').zip(self.values.get(address)) {
                roots.entry(root).or_default().push((name.to_owned(), value.clone()));
            }
        }
        let roots = roots.into_iter().map(|(root, fields)| (root.to_owned(), Value::object(fields)));
        let scope =
            outrigger_hcl::Scope::new(roots.chain(each.map(|each| ("each".to_owned(), each.clone()))).collect());
        formula.expression.evaluate(&scope).map_err(|error| anyhow!("{}, {error}", formula.file))
    }

    fn is_marked(&self, own: &Declaration) -> anyhow::Result<bool> {
        let Some(mark) = own.formulas.get("sensitive") else { return Ok(false) };
        self.value(mark, None)?.holds().with_context(|| mark.place.clone())
    }

    /// A binding, else a `.tfvars` file, else `TF_VAR_NAME`, else the default.
    fn variable(&self, own: &Declaration, order: &Order, from_files: &Variables) -> anyhow::Result<(Value, bool)> {
        let (name, variable) = (&own.name, format!("TF_VAR_{}", own.name));
        let constraint = |formula: &Formula| {
            Constraint::of(&formula.expression).map_err(|error| anyhow!("{}, {error}", formula.file))
        };
        let (wanted, is_marked) = (own.formulas.get("type").map(constraint).transpose()?, self.is_marked(own)?);
        ensure!(!(is_marked && order.exposes(name)), "{}: {}", own.place, exposed(name));
        let is_given = order.bindings.contains_key(name) || from_files.contains_key(name);
        ensure!(!(is_given && order.secrets.contains(&variable)), "{}: {}", own.place, overridden(name));
        let from_text = |text: String| match wanted.as_ref().is_none_or(|wanted| wanted.r#type.is_primitive()) {
            true => Ok(Value::string(text)),
            false => parse_expression(&text)?.evaluate(&Default::default()),
        };
        let value = match (
            order.bindings.get(name),
            from_files.get(name),
            std::env::var(&variable),
            own.formulas.get("default"),
        ) {
            (Some(bound), ..) => Value::from_json(&bound.to_string())?,
            (_, Some(value), ..) => value.clone(),
            // The cause could name a part of a secret.
            (.., Ok(text), _) => {
                from_text(text).map_err(|_| anyhow!("{}: {variable} is not a value in HCL", own.place))?
            }
            (.., Some(default)) => self.value(default, None)?,
            _ => bail!("{}: variable {name:?} has no binding", own.place),
        };
        let value = wanted.map_or(Ok(value.clone()), |wanted| wanted.convert(&value));
        let value =
            value.map_err(|error| anyhow!("{}: variable {name:?} is not of its type: {}", own.place, error.message))?;
        Ok((value, is_marked || order.secrets.contains(&variable)))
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
                .collect::<anyhow::Result<BTreeMap<_, _>>>()?;
            let resource = Resource::new(address, given, sensitive.clone()).with_context(|| own.place.clone())?;
            resources.push(resource.clone());
            anyhow::Ok(Value::from_json(&resource.attributes.to_string())?)
        };
        let Some(for_each) = own.formulas.get("for_each") else { return instance(own.address(), None) };
        ensure!(
            !self.is_sensitive(for_each),
            "{}: for_each cannot be sensitive, since its keys are shown",
            for_each.place
        );
        let all = self.value(for_each, None)?;
        let named =
            |item: &Value| if let Value::String(name) = item { Some((name.to_string(), item.clone())) } else { None };
        let items = all.fields().cloned().or_else(|| all.items()?.iter().map(named).collect());
        let items = items.with_context(|| format!("{}: for_each takes a map, or a set of strings", for_each.place))?;
        let each = |(key, value): (String, Value)| {
            let each = Value::object([("key".to_owned(), Value::string(&key)), ("value".to_owned(), value)]);
            Ok((key.clone(), instance(format!("{}[{}]", own.address(), json!(key)), Some(&each))?))
        };
        items.into_iter().map(each).collect::<anyhow::Result<Vec<_>>>().map(Value::object)
    }
}

pub fn desired(module: &Module, order: &Order, from_files: &Variables) -> anyhow::Result<Desired> {
    let (mut scope, mut desired) = (Scope::default(), Desired::default());
    for own in &module.0 {
        let (value, is_sensitive) = match (own.root.as_str(), own.formulas.get("value")) {
            ("var", _) => scope.variable(own, order, from_files)?,
            (_, Some(formula)) => (scope.value(formula, None)?, scope.is_sensitive(formula) || scope.is_marked(own)?),
            (_, None) => (scope.resource(own, &mut desired.resources)?, false),
        };
        scope.sensitive.extend(is_sensitive.then(|| own.address()));
        if own.root == "output" {
            let shown = if is_sensitive { Ok(SENSITIVE.into()) } else { serde_json::from_str(&value.to_json()) };
            desired.outputs.insert(own.name.clone(), shown.with_context(|| own.place.clone())?);
        } else {
            scope.values.insert(own.address(), value);
        }
    }
    Ok(desired)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::syntax::File;

    fn desired(text: &str) -> anyhow::Result<Desired> {
        let order = Order { bindings: [("n".into(), json!("3"))].into(), ..Order::default() };
        let from_files = [("n".into(), Value::string("0")), ("key".into(), Value::string("hunter2"))].into();
        super::desired(&Module::read(&[File::parse("main.tf", text)?])?, &order, &from_files)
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
            ("list(number)", r#"["x"]"#, Err("line 1: variable \"v\" is not of its type: a number is needed")),
            ("strng", "{}", Err("line 2: there is no type strng")),
            ("number", "1 / 0", Err("line 3: it divides by zero")),
            ("string", "10000000000 * 10000000000", Ok(json!("100000000000000000000"))),
            ("string", "<<-EOT\n  a\n  ${null}\n  EOT", Err("line 5: a string is needed, but this is null")),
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
