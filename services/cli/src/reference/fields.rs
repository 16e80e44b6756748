//! Settings and kinds, from their JSON Schemas.

use outrigger_model::Kind;
use schemars::{JsonSchema, generate::SchemaSettings};
use serde_json::Value;

use super::{code, table};
use crate::output::columns::text;

struct Field {
    path: String,
    schema: Value,
    is_required: bool,
    /// That of what holds it.
    context: String,
    has_parts: bool,
}

/// An optional field's schema is "this, or null".
fn without_null(schema: &Value) -> &Value {
    if schema["anyOf"][1]["type"] == "null" { &schema["anyOf"][0] } else { schema }
}

fn fields(schema: &Value, prefix: &str) -> Vec<Field> {
    let mut all = Vec::new();
    for (name, own) in schema["properties"].as_object().into_iter().flatten() {
        let (path, inner) = (format!("{prefix}{name}"), without_null(own));
        let parts = match &inner["items"] {
            Value::Null => fields(inner, &format!("{path}.")),
            items => fields(items, &format!("{path}[].")),
        };
        let is_required = schema["required"].as_array().is_some_and(|names| names.contains(&name.as_str().into()));
        let is_alone =
            prefix != "spec." && schema["properties"].as_object().is_some_and(|all| all.len() == 1) || name == "listen";
        let context = if is_alone { text(&schema["description"]) } else { String::new() };
        all.push(Field { path, schema: own.clone(), is_required, context, has_parts: !parts.is_empty() });
        all.extend(parts);
    }
    all
}

fn type_of(schema: &Value) -> String {
    let schema = without_null(schema);
    let options = schema["oneOf"].as_array().or(schema["anyOf"].as_array()).into_iter().flatten().map(type_of);
    let values = schema["enum"].as_array().into_iter().flatten().chain(schema.get("const")).filter_map(Value::as_str);
    let choices: Vec<_> = values.map(code).chain(options).collect();
    match schema["type"].as_str().or(schema["type"][0].as_str()) {
        _ if !choices.is_empty() => choices.join(", "),
        Some("array") if schema["items"].is_object() => format!("list of {}", type_of(&schema["items"])),
        Some("object") if schema["properties"].is_null() => "map".into(),
        Some(name) => name.replace("array", "list"),
        None => "any".into(),
    }
}

impl Field {
    fn meaning(&self) -> String {
        [&self.schema, without_null(&self.schema)]
            .iter()
            .find_map(|it| it["description"].as_str())
            .unwrap_or(&self.context)
            .into()
    }

    fn default(&self) -> String {
        match &self.schema["default"] {
            _ if self.is_required => "required".into(),
            Value::Object(_) | Value::Array(_) => String::new(),
            value => code(&text(value)),
        }
    }
}

pub fn kinds() -> String {
    let mut page = String::new();
    for kind in Kind::ALL {
        let (spec, status) = (kind.spec_schema().to_value(), kind.status_schema().to_value());
        let key = if kind.is_namespaced() { " It has a cluster and a namespace in its key." } else { "" };
        page += &format!("\n## {kind}\n\n{}{key}\n", text(&spec["description"]));
        let rows = fields(&spec, "spec.").into_iter().chain(fields(&status, "status.")).map(|field| {
            let default = if field.path.starts_with("spec") { field.default() } else { String::new() };
            vec![code(&field.path), type_of(&field.schema), default, field.meaning()]
        });
        let rows: Vec<_> = rows.collect();
        if !rows.is_empty() {
            page += &table(&["Field", "Type", "Default", "Means"], rows);
        }
    }
    page
}

fn rows<C: JsonSchema>(defaults: &str) -> anyhow::Result<Vec<Vec<String>>> {
    let schema =
        SchemaSettings::default().with(|it| it.inline_subschemas = true).into_generator().into_root_schema_for::<C>();
    let defaults: Value = toml::from_str(defaults)?;
    let leaves = fields(schema.as_value(), "").into_iter().filter(|field| !field.has_parts);
    let row = |field: Field| {
        let given = defaults.pointer(&format!("/{}", field.path.replace('.', "/")));
        vec![code(&field.path), given.map_or_else(|| field.default(), |value| code(&text(value))), field.meaning()]
    };
    Ok(leaves.map(row).collect())
}

pub fn settings() -> anyhow::Result<String> {
    use outrigger_control::Config as Control;
    use outrigger_node_edge::Config as Edge;
    use outrigger_watch::Config as Watch;
    use outrigger_worker_ingress::Config as Ingress;
    let services = [
        ("control", rows::<Control>(&Control::defaults())?),
        ("worker-ingress", rows::<Ingress>(&Ingress::defaults())?),
        ("node-edge", rows::<Edge>(&Edge::defaults())?),
        ("watch", rows::<Watch>(&Watch::defaults())?),
    ];
    let is_common = |row: &Vec<String>| services.iter().all(|(_, rows)| rows.contains(row));
    let section = |name: &str, rows: &[Vec<String>], common: bool| {
        let rows = rows.iter().filter(|row| is_common(row) == common).cloned();
        format!("\n## {name}\n{}", table(&["Key", "Default", "Means"], rows))
    };
    let own: String = services.iter().map(|(name, rows)| section(name, rows, false)).collect();
    Ok(format!(
        "\n[configuration.md](../configuration.md) says how to set them.\n{}{own}",
        section("Every service", &services[0].1, true)
    ))
}
