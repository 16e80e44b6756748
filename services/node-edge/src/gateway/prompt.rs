//! The body of a request to a model. No error quotes any of it but the names of fields.

use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;

use bytes::{Bytes, BytesMut};
use http::StatusCode;
use http_body::Body;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde::{
    Deserializer, Serializer,
    de::{Error, MapAccess, Visitor},
};
use serde_json::{Map, Value, value::RawValue};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::reply::Refusal;

const MAX_BODY: usize = 32 * 1024 * 1024;
/// What a replica holds of all bodies together, and of one token's.
const ALL_BODIES: usize = 512 * 1024 * 1024;
const ONE_TOKENS: usize = ALL_BODIES / 4;
const MAX_FIELDS: usize = 1024;
const MAX_OPTIONS_BYTES: usize = 64 * 1024;
const IDLE: Duration = Duration::from_secs(30);

/// For the bodies that are read before they are sent on, in bytes.
pub struct Memory {
    all: Arc<Semaphore>,
    by_token: Mutex<HashMap<String, Weak<Semaphore>>>,
}

/// A body's part of both budgets.
pub type Held = [OwnedSemaphorePermit; 2];

impl Default for Memory {
    fn default() -> Self {
        Self { all: Arc::new(Semaphore::new(ALL_BODIES)), by_token: Mutex::default() }
    }
}

impl Memory {
    fn share(&self, token: &str) -> Arc<Semaphore> {
        let mut shares = self.by_token.lock();
        shares.get(token).and_then(Weak::upgrade).unwrap_or_else(|| {
            let share = Arc::new(Semaphore::new(ONE_TOKENS));
            shares.retain(|_, share| share.strong_count() > 0);
            shares.insert(token.to_owned(), Arc::downgrade(&share));
            share
        })
    }
}

/// Memory is taken as bytes arrive, so that a caller cannot hold any with a mere `Content-Length`.
pub async fn read(mut body: Incoming, memory: &Memory, token: &str) -> Result<(Bytes, Held), Refusal> {
    let budgets = [memory.share(token), memory.all.clone()];
    let take = |bytes: usize| match budgets.clone().map(|budget| budget.try_acquire_many_owned(bytes as u32)) {
        [Ok(own), Ok(all)] => Ok([own, all]),
        _ => Err(Refusal::too_many("the gateway holds too many large requests", Duration::ZERO)),
    };
    let (mut whole, mut taken, began) = (BytesMut::new(), take(0)?, std::time::Instant::now());
    loop {
        if whole.len() as u64 + body.size_hint().lower().min(u32::MAX.into()) > MAX_BODY as u64 {
            return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "the body is larger than the limit of 32 MiB"));
        }
        if began.elapsed() > 10 * IDLE {
            return Err(Refusal::new(StatusCode::REQUEST_TIMEOUT, "the body did not come within 5 minutes"));
        }
        let frame = tokio::time::timeout(IDLE, body.frame()).await;
        let Some(frame) =
            frame.map_err(|_| Refusal::new(StatusCode::REQUEST_TIMEOUT, "no more of the body came for 30s"))?
        else {
            return Ok((whole.freeze(), taken));
        };
        let frame =
            frame.map_err(|error| Refusal::new(StatusCode::BAD_REQUEST, format!("the body broke off: {error}")))?;
        let data = frame.into_data().unwrap_or_default();
        taken.iter_mut().zip(take(data.len())?).for_each(|(held, more)| held.merge(more));
        whole.extend_from_slice(&data);
    }
}

#[derive(Debug)]
pub struct Prompt {
    pub model: String,
    /// To send on.
    pub body: Bytes,
    /// The caller's own, if `body` asks for usage and that does not.
    pub plain: Option<Bytes>,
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

impl Prompt {
    /// `has_options` says that the route reports a stream's usage only if `stream_options` asks for it.
    pub fn parse(body: Bytes, has_options: bool) -> Result<Self, String> {
        let body = match outrigger_text::decode(&body) {
            Ok(std::borrow::Cow::Borrowed(text)) => body.slice_ref(text.as_bytes()),
            Ok(std::borrow::Cow::Owned(text)) => text.into(),
            Err(_) => body.clone(),
        };
        if !body.trim_ascii_start().starts_with(b"{") {
            return Err("the body must be a JSON object".into());
        }
        let mut reader = serde_json::Deserializer::from_slice(&body);
        let fields = reader.deserialize_map(Fields).and_then(|fields| reader.end().map(|()| fields));
        let fields = fields.map_err(|error| format!("the body cannot be read as JSON: {error}"))?;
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
        if !has_options || is_stream != Some(true) {
            return Ok(Self { model, body: body.clone(), plain: None });
        }
        let options = Some(field("stream_options")?).filter(|options| options.len() <= MAX_OPTIONS_BYTES);
        let options = options.and_then(|options| serde_json::from_str::<Option<Map<_, _>>>(options).ok());
        let mut options = options.ok_or("stream_options must be a small object")?.unwrap_or_default();
        if options.insert("include_usage".into(), true.into()) == Some(Value::Bool(true)) {
            return Ok(Self { model, body: body.clone(), plain: None });
        }
        let options = serde_json::value::to_raw_value(&options).map_err(|error| error.to_string())?;
        let others =
            fields.iter().filter(|(key, _)| key != "stream_options").map(|(key, value)| (key.as_str(), *value));
        let mut asking = serde_json::Serializer::new(Vec::with_capacity(body.len() + 64));
        asking.collect_map(others.chain([("stream_options", &*options)])).map_err(|error| error.to_string())?;
        Ok(Self { model, body: asking.into_inner().into(), plain: Some(body.clone()) })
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
            assert_eq!((&*prompt.model, &*prompt.body, prompt.plain.is_some()), ("m", same.as_bytes(), false));
        }
        let prompt =
            parse(r#"{"stream_options":{"x":1},"model":"m","seed":12345678901234567890123,"stream":true}"#).unwrap();
        let expected = r#"{"model":"m","seed":12345678901234567890123,"stream":true,"stream_options":{"x":1,"include_usage":true}}"#;
        assert_eq!((&*prompt.body, prompt.plain.is_some()), (expected.as_bytes(), true));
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
