//! The body of a request to a model. No error quotes any of it but the names of fields.

use std::{fmt, ops::Range};

use bytes::Bytes;
use serde::{
    Deserializer,
    de::{Error, MapAccess, Visitor},
};
use serde_json::{Map, Value, value::RawValue};

use super::demand::Demand;

pub const MAX_FIELDS: usize = 1024;
const MAX_OPTIONS_BYTES: usize = 64 * 1024;
/// In the order in which a model reads them.
const TEXTS: [&str; 6] = ["tools", "system", "instructions", "messages", "input", "prompt"];

/// A body with a gap for the name of its model.
#[derive(Clone, Debug, Default)]
pub struct Template {
    pub before: Bytes,
    pub after: Bytes,
    pub is_json: bool,
}

impl Template {
    fn around(body: &Bytes, model: Range<usize>) -> Self {
        Self { before: body.slice(..model.start), after: body.slice(model.end..), is_json: true }
    }

    pub fn with(&self, model: &str) -> [Bytes; 3] {
        let name = if self.is_json { Value::from(model).to_string() } else { model.to_owned() };
        [self.before.clone(), name.into(), self.after.clone()]
    }
}

#[derive(Debug, Default)]
pub struct Prompt {
    pub model: String,
    /// To send on.
    pub body: Template,
    /// The caller's own, if `body` asks for usage and that does not.
    pub plain: Option<Template>,
    /// What the model is to read, as JSON.
    pub texts: Vec<Bytes>,
    pub demand: Demand,
    pub previous_response: Option<String>,
}

struct Fields;

impl<'a> Visitor<'a> for Fields {
    type Value = Vec<(String, &'a RawValue)>;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<Self::Value, M::Error> {
        let mut fields = Vec::new();
        while let Some(field) = map.next_entry()? {
            if fields.len() == MAX_FIELDS {
                return Err(M::Error::custom("it has more than 1024 fields"));
            }
            fields.push(field);
        }
        Ok(fields)
    }
}

/// Without a BOM, and in UTF-8.
pub fn as_text(body: Bytes) -> Bytes {
    match outrigger_text::decode(&body) {
        Ok(std::borrow::Cow::Borrowed(text)) => body.slice_ref(text.as_bytes()),
        Ok(std::borrow::Cow::Owned(text)) => text.into(),
        Err(_) => body.clone(),
    }
}

pub fn fields_of(body: &[u8]) -> Result<Vec<(String, &RawValue)>, String> {
    if !body.trim_ascii_start().starts_with(b"{") {
        return Err("the body must be a JSON object".into());
    }
    let mut reader = serde_json::Deserializer::from_slice(body);
    let fields = reader.deserialize_map(Fields).and_then(|fields| reader.end().map(|()| fields));
    fields.map_err(|error| format!("the body cannot be read as JSON: {error}"))
}

/// The same fields, with these `stream_options`.
fn with_options(fields: &[(String, &RawValue)], options: Map<String, Value>) -> Template {
    let others = fields.iter().filter(|(key, _)| key != "model" && key != "stream_options");
    let mut after = format!(",\"stream_options\":{}", Value::Object(options));
    others.for_each(|(key, value)| after.extend([",", &Value::from(&**key).to_string(), ":", value.get()]));
    Template { before: r#"{"model":"#.into(), after: (after + "}").into(), is_json: true }
}

impl Prompt {
    /// `has_options` says that the route reports a stream's usage only if `stream_options` asks for it.
    pub fn parse(body: Bytes, has_options: bool) -> Result<Self, String> {
        let body = as_text(body);
        let fields = fields_of(&body)?;
        // Origins differ in which of two they take, and some ignore letter case. Either would get past a token's limits.
        let field = |name: &str| match fields
            .iter()
            .filter(|(key, _)| key.eq_ignore_ascii_case(name))
            .collect::<Vec<_>>()[..]
        {
            [] => Ok("null"),
            [(key, value)] if key == name => Ok(value.get()),
            _ => Err(format!("give {name} once, in lower case")),
        };
        let model = serde_json::from_str(field("model")?).map_err(|_| "the body needs a model, as a string")?;
        // An origin that took 1 for true would stream without reporting usage.
        let is_stream =
            serde_json::from_str::<Option<bool>>(field("stream")?).map_err(|_| "stream must be true or false")?;
        let name = field("model")?;
        let start = name.as_ptr().addr() - body.as_ptr().addr();
        let value = |name: &str| fields.iter().rfind(|(key, _)| key == name).map(|(_, value)| value.get());
        let mut prompt = Self {
            model,
            body: Template::around(&body, start..start + name.len()),
            plain: None,
            texts: TEXTS.into_iter().filter_map(value).map(|text| body.slice_ref(text.as_bytes())).collect(),
            demand: Demand::of(&body, &fields),
            previous_response: value("previous_response_id").and_then(|id| serde_json::from_str(id).ok()),
        };
        if has_options && is_stream == Some(true) {
            let options = Some(field("stream_options")?).filter(|options| options.len() <= MAX_OPTIONS_BYTES);
            let options = options.and_then(|options| serde_json::from_str::<Option<Map<_, _>>>(options).ok());
            let mut options = options.ok_or("stream_options must be a small object")?.unwrap_or_default();
            if options.insert("include_usage".into(), true.into()) != Some(Value::Bool(true)) {
                prompt.plain = Some(std::mem::replace(&mut prompt.body, with_options(&fields, options)));
            }
        }
        Ok(prompt)
    }

    /// Whether a model has answered in this conversation before.
    pub fn goes_on(&self) -> bool {
        self.texts.iter().any(|text| memchr::memmem::find(text, b"\"assistant\"").is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(body: &str) -> Result<Prompt, String> {
        Prompt::parse(Bytes::copy_from_slice(body.as_bytes()), true)
    }

    #[test]
    fn only_a_stream_that_does_not_ask_for_usage_is_rewritten() {
        for same in [
            r#"{ "model": "m", "n": 1e400 }"#,
            r#"{"model":"m","stream":true,"stream_options":{"include_usage":true}}"#,
        ] {
            let prompt = parse(&format!("\u{feff}{same}")).unwrap();
            assert_eq!(
                (&*prompt.model, &*prompt.body.with("m").concat(), prompt.plain.is_some()),
                ("m", same.as_bytes(), false)
            );
        }
        let prompt =
            parse(r#"{"stream_options":{"x":1},"model":"m","seed":12345678901234567890123,"stream":true}"#).unwrap();
        let expected = r#"{"model":"a\"b","stream_options":{"x":1,"include_usage":true},"seed":12345678901234567890123,"stream":true}"#;
        assert_eq!((&*prompt.body.with("a\"b").concat(), prompt.plain.is_some()), (expected.as_bytes(), true));
    }

    #[test]
    fn a_model_that_an_origin_could_read_otherwise_is_refused_and_no_error_quotes_the_prompt() {
        for body in [
            r#"{"model":"a","model":"secret"}"#,
            r#"{"model":"a","MODEL":"secret"}"#,
            r#"{"model":"a","mod\u0065l":"secret"}"#,
            r#"{"model":"a"} {"model":"secret"}"#,
            r#"{"model":["secret"]}"#,
            r#"{"model":"secret","stream":1}"#,
            r#"{"prompt":"secret""#,
            r#""secret""#,
        ] {
            assert!(!parse(body).unwrap_err().contains("secret"), "{body}");
        }
    }
}
