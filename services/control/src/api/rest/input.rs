//! What a route takes: a query, and a body.

use std::time::Duration;

use axum::{
    body::{Body, HttpBody},
    http::StatusCode,
};
use bytes::Bytes;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use outrigger_model::{Invalid, Kind, names::quoted, parse_json};
use outrigger_proto::{
    retry_later,
    v1::{ApplyRequest, WhoAmIRequest},
};
use schemars::JsonSchema;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::{
    call::Call,
    problem::{Problem, Result},
    schemas::{Schemas, add_parameter},
};

const MAX_BODY_BYTES: usize = 2 * 1024 * 1024;
/// Of the manifests that are on their way in, or wait to be read.
const ALL_MANIFESTS_BYTES: usize = 128 * 1024 * 1024;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);

/// The query of a route that takes none.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NoQuery {}

pub fn query<Q: DeserializeOwned>(text: &str) -> Result<Q> {
    let pairs = url::form_urlencoded::parse(text.as_bytes());
    // An unset variable in a script must not widen what is asked for. A loop over pages starts with an empty token.
    if let Some((name, _)) = { pairs }.find(|(name, value)| value.trim().is_empty() && name != "pageToken") {
        return Err(Problem::malformed(format!("{} is empty; give it a value, or leave it out", quoted(&name))));
    }
    serde_path_to_error::deserialize(serde_urlencoded::Deserializer::new(pairs))
        .map_err(|error| Problem::malformed(format!("the query cannot be read: {error}")))
}

/// A time or a duration ago, as the CLI takes them. One with no offset is in UTC.
#[derive(Default, serde::Deserialize, schemars::JsonSchema)]
#[serde(try_from = "String")]
#[schemars(inline)]
pub struct Moment(#[schemars(with = "String")] pub Option<outrigger_proto::time::Timestamp>);

impl TryFrom<String> for Moment {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let now = jiff::Timestamp::now().to_zoned_datetime(jiff::tz::TimeZone::UTC);
        outrigger_model::moment::parse(&text, &now).map(|time| Self(Some(outrigger_model::moment::to_wire(time))))
    }
}

pub trait Input: Sized + Send + 'static {
    fn read(call: &Call, body: Body) -> impl Future<Output = Result<Self>> + Send;
    fn describe(schemas: &mut Schemas, kind: Option<Kind>, operation: &mut Value);
}

/// Only for a caller whose token is good, so that a stranger can make it hold nothing.
async fn bytes(call: &Call, body: Body, limit: usize) -> Result<Bytes> {
    call.access().who_am_i(WhoAmIRequest {}).await?;
    let too_large = || {
        let detail = format!("the body is larger than the limit of {} MiB", limit >> 20);
        Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "TOO_LARGE", detail)
    };
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large());
    }
    match tokio::time::timeout(BODY_TIMEOUT, Limited::new(body, limit).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large()),
        Ok(Err(_)) => Err(Problem::malformed("the body broke off")),
        Err(_) => Err(Problem::new(StatusCode::REQUEST_TIMEOUT, "TIMEOUT", "the body did not come within a minute")),
    }
}

fn text(body: &[u8]) -> Result<std::borrow::Cow<'_, str>> {
    outrigger_text::decode(body).map_err(|error| Problem::malformed(format!("the body cannot be read: {error}")))
}

fn json<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(|error| Problem::malformed(format!("the body is not JSON: {error}")))
}

/// An empty body is an empty object.
async fn object(call: &Call, body: Body) -> Result<Value> {
    let body = bytes(call, body, MAX_BODY_BYTES).await?;
    let value: Value = if body.is_empty() { json!({}) } else { json(&text(&body)?)? };
    if value.is_object() { Ok(value) } else { Err(Invalid::new("body", "expected an object").into()) }
}

fn takes(operation: &mut Value, media_type: &str, schema: Value) {
    operation["requestBody"]["content"][media_type]["schema"] = schema;
}

/// No body.
impl Input for () {
    async fn read(_: &Call, _: Body) -> Result<Self> {
        Ok(())
    }

    fn describe(_: &mut Schemas, _: Option<Kind>, _: &mut Value) {}
}

pub struct Json<T>(pub T);

impl<T: DeserializeOwned + JsonSchema + Send + 'static> Input for Json<T> {
    async fn read(call: &Call, body: Body) -> Result<Self> {
        Ok(Self(parse_json(&object(call, body).await?.to_string(), "")?))
    }

    fn describe(schemas: &mut Schemas, _: Option<Kind>, operation: &mut Value) {
        takes(operation, "application/json", schemas.taken::<T>());
    }
}

/// A resource of the route's kind, not yet checked.
pub struct Manifest(pub Value);

impl Input for Manifest {
    async fn read(call: &Call, body: Body) -> Result<Self> {
        object(call, body).await.map(Self)
    }

    fn describe(schemas: &mut Schemas, kind: Option<Kind>, operation: &mut Value) {
        takes(operation, "application/json", kind.map(|kind| schemas.manifest(kind)).unwrap_or_default());
    }
}

/// RFC 7396.
pub struct MergePatch(pub Value);

impl Input for MergePatch {
    async fn read(call: &Call, body: Body) -> Result<Self> {
        object(call, body).await.map(Self)
    }

    fn describe(_: &mut Schemas, _: Option<Kind>, operation: &mut Value) {
        let parts = json!({"metadata": {"type": "object"}, "spec": {}});
        takes(operation, "application/merge-patch+json", json!({"type": "object", "properties": parts}));
    }
}

/// What `outrigger apply` reads.
pub struct Manifests(pub Vec<outrigger_manifest::Document>);

impl Input for Manifests {
    async fn read(call: &Call, body: Body) -> Result<Self> {
        // Reading so much is work, which only those who may write can ask for.
        let nothing = ApplyRequest { project: call.project.clone(), dry_run: true, ..ApplyRequest::default() };
        call.resources().apply(nothing).await?;
        static BUDGET: Semaphore = Semaphore::const_new(ALL_MANIFESTS_BYTES);
        let limit = outrigger_manifest::MAX_FILE_BYTES;
        let share = BUDGET
            .try_acquire_many(body.size_hint().upper().unwrap_or(u64::MAX).min(limit as u64) as u32)
            .map_err(|_| retry_later("too many manifests are being read", Duration::from_secs(1)))?;
        let (body, is_json) = (bytes(call, body, limit).await?, call.header("content-type")?.contains("json"));
        // A tree takes many times the memory of its text.
        static READERS: Semaphore = Semaphore::const_new(1);
        let turn = READERS.acquire().await;
        let read = move || {
            let _held = (turn, share);
            let text = text(&body)?;
            if is_json {
                json::<serde::de::IgnoredAny>(&text)?;
            }
            outrigger_manifest::read("", &text).map(Self).map_err(|errors| {
                let is_syntax = errors.iter().any(|error| error.field.is_none());
                if is_syntax { Problem::malformed("") } else { Invalid::new("", "").into() }.at_lines(errors)
            })
        };
        tokio::task::spawn_blocking(read).await.map_err(|_| tonic::Status::internal("the manifests cannot be read"))?
    }

    fn describe(schemas: &mut Schemas, _: Option<Kind>, operation: &mut Value) {
        let one = schemas.resource(None);
        takes(operation, "application/json", json!({"anyOf": [one, {"type": "array", "items": one}]}));
        takes(operation, "application/yaml", json!({"description": "Any number of documents"}));
    }
}

/// The body as it is.
impl Input for Bytes {
    async fn read(call: &Call, body: Body) -> Result<Self> {
        bytes(call, body, MAX_BODY_BYTES).await
    }

    fn describe(_: &mut Schemas, _: Option<Kind>, operation: &mut Value) {
        takes(operation, "text/plain", json!({"type": "string"}));
    }
}

/// A body, and the `Idempotency-Key` that came with it. That is empty if none did.
pub struct Keyed<I>(pub String, pub I);

impl<I: Input> Input for Keyed<I> {
    async fn read(call: &Call, body: Body) -> Result<Self> {
        Ok(Self(call.header("idempotency-key")?.to_owned(), I::read(call, body).await?))
    }

    fn describe(schemas: &mut Schemas, kind: Option<Kind>, operation: &mut Value) {
        let description = "A request that is sent again with the same key makes nothing new, and gets 200.";
        add_parameter(
            operation,
            json!({"name": "Idempotency-Key", "in": "header", "description": description, "schema": {"type": "string"}}),
        );
        I::describe(schemas, kind, operation);
    }
}
