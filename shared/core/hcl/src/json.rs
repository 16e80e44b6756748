//! Values as JSON, with every digit of their numbers.

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::{
    Error, Number, Result, Value,
    value::{Fields, composed},
};

/// Also those that have one name.
struct Members<'a>(Vec<(String, &'a RawValue)>);

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(object: D) -> std::result::Result<Self, D::Error> {
        object.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut object: A) -> std::result::Result<Self, A::Error> {
        while let Some(member) = object.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}

/// OpenTofu reads some of what is not quite JSON.
fn not_json(error: serde_json::Error) -> Error {
    Error { message: format!("it is not JSON, at its line {}", error.line()), ..Error::unsupported("") }
}

fn read(raw: &RawValue) -> Result<Value> {
    let text = raw.get();
    Ok(match text.as_bytes().first() {
        Some(b'n') => Value::NULL,
        Some(b't' | b'f') => Value::Bool(text == "true"),
        Some(b'"') => Value::string(serde_json::from_str::<String>(text).map_err(not_json)?),
        Some(b'[') => {
            let items: Vec<&RawValue> = serde_json::from_str(text).map_err(not_json)?;
            Value::Tuple(items.into_iter().map(read).collect::<Result<_>>()?)
        }
        Some(b'{') => {
            let mut fields = Fields::new();
            for (name, field) in serde_json::from_str::<Members<'_>>(text).map_err(not_json)?.0 {
                if fields.insert(composed(&name), read(field)?).is_some() {
                    return Err(Error::unsupported("rule for a JSON object that has a name twice"));
                }
            }
            Value::Object(fields.into())
        }
        _ => Value::Number(Number::parse(text)?),
    })
}

/// With Go's escapes for HTML.
pub fn quoted(text: &str) -> String {
    let escape = |letter: char| match letter {
        '<' | '>' | '&' | '\u{2028}' | '\u{2029}' => format!("\\u{:04x}", u32::from(letter)),
        _ => letter.to_string(),
    };
    serde_json::Value::from(text).to_string().chars().map(escape).collect()
}

impl Value {
    pub fn from_json(text: &str) -> Result<Self> {
        // This bounds its depth, which reading it raw does not.
        serde_json::from_str::<serde_json::Value>(text).map_err(not_json)?;
        read(serde_json::from_str(text).map_err(not_json)?)
    }

    pub fn to_json(&self) -> String {
        match self {
            Self::Null(_) => "null".into(),
            Self::Bool(holds) => holds.to_string(),
            Self::Number(number) => number.to_string(),
            Self::String(text) => quoted(text),
            Self::Tuple(items) | Self::List(_, items) | Self::Set(_, items) => {
                format!("[{}]", items.iter().map(Self::to_json).collect::<Vec<_>>().join(","))
            }
            Self::Object(fields) | Self::Map(_, fields) => {
                let each = fields.iter().map(|(name, field)| format!("{}:{}", quoted(name), field.to_json()));
                format!("{{{}}}", each.collect::<Vec<_>>().join(","))
            }
        }
    }
}
