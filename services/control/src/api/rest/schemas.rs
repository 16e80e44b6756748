//! The JSON Schemas of the OpenAPI document.

use outrigger_model::{API_VERSION, Kind, Metadata, Resource};
use schemars::{JsonSchema, SchemaGenerator, generate::SchemaSettings};
use serde_json::{Map, Value, json};

pub struct Schemas {
    taken: SchemaGenerator,
    given: SchemaGenerator,
    kinds: Map<String, Value>,
}

fn reference(name: &str) -> Value {
    json!({"$ref": format!("#/components/schemas/{name}")})
}

/// A later release may add fields to any reply, so no client may be told that there are no others.
fn leave_open(schema: &mut Value) {
    match schema {
        Value::Object(fields) => {
            fields.retain(|name, value| name != "additionalProperties" || *value != false);
            fields.values_mut().for_each(leave_open);
        }
        Value::Array(items) => items.iter_mut().for_each(leave_open),
        _ => {}
    }
}

pub fn add_parameter(operation: &mut Value, parameter: Value) {
    if let Some(parameters) = operation["parameters"].as_array_mut() {
        parameters.push(parameter);
    }
}

impl Schemas {
    pub fn new() -> Self {
        let settings = SchemaSettings::draft2020_12().with(|it| it.definitions_path = "/components/schemas".into());
        Self {
            taken: settings.clone().into_generator(),
            given: settings.for_serialize().into_generator(),
            kinds: Map::new(),
        }
    }

    /// Of a request's body.
    pub fn taken<T: JsonSchema>(&mut self) -> Value {
        self.taken.subschema_for::<T>().to_value()
    }

    /// Of a reply's body.
    pub fn given<T: JsonSchema>(&mut self) -> Value {
        self.given.subschema_for::<T>().to_value()
    }

    /// Adds each field of `Q` as a parameter of the query.
    pub fn add_parameters<Q: JsonSchema>(&mut self, operation: &mut Value) {
        let query = Q::json_schema(&mut self.taken).to_value();
        for (name, schema) in query["properties"].as_object().into_iter().flatten() {
            let mut schema = schema.clone();
            let description =
                schema.as_object_mut().and_then(|schema| schema.remove("description")).unwrap_or("".into());
            let is_required = query["required"].as_array().is_some_and(|names| names.contains(&json!(name)));
            add_parameter(
                operation,
                json!({"name": name, "in": "query", "description": description, "required": is_required, "schema": schema}),
            );
        }
    }

    /// Of a resource as it is given.
    pub fn resource(&mut self, kind: Option<Kind>) -> Value {
        let Some(kind) = kind else { return self.given::<Resource>() };
        let properties = json!({
            "apiVersion": {"const": API_VERSION},
            "kind": {"const": kind.as_str()},
            "metadata": self.given::<Metadata>(),
            "spec": self.spec(kind),
            "status": kind.status_schema(),
        });
        let required = ["apiVersion", "kind", "metadata", "spec", "status"];
        self.kinds.insert(kind.to_string(), json!({"type": "object", "required": required, "properties": properties}));
        reference(kind.as_str())
    }

    /// Of a resource as it is taken. The path may say the rest.
    pub fn manifest(&mut self, kind: Kind) -> Value {
        let metadata = json!({
            "name": {"type": "string"},
            "labels": {"type": "object", "additionalProperties": {"type": "string"}},
            "revision": {"type": "integer", "description": "If given, it must be the current one."},
        });
        let properties = json!({"metadata": {"type": "object", "properties": metadata}, "spec": self.spec(kind)});
        self.kinds.insert(format!("{kind}Manifest"), json!({"type": "object", "properties": properties}));
        reference(&format!("{kind}Manifest"))
    }

    fn spec(&mut self, kind: Kind) -> Value {
        self.kinds.entry(format!("{kind}Spec")).or_insert_with(|| kind.spec_schema().to_value());
        reference(&format!("{kind}Spec"))
    }

    pub fn finish(mut self) -> Value {
        self.kinds.extend([self.taken, self.given].iter_mut().flat_map(|generator| generator.take_definitions(true)));
        self.kinds.sort_keys();
        let mut all = self.kinds.into();
        leave_open(&mut all);
        all
    }
}
