//! What a route gives.

use std::convert::Infallible;

use axum::{
    body::Body,
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures::{StreamExt, stream::BoxStream};
use outrigger_model::{Kind, Resource, views::Event};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};
use tonic::Status;

pub use super::input::Json;
use super::{
    columns::KubectlTable,
    schemas::{Schemas, add_parameter},
};

pub trait Output {
    fn into_response(self) -> Response;
    fn describe(schemas: &mut Schemas, kind: Option<Kind>, operation: &mut Value);
}

fn gives(operation: &mut Value, status: StatusCode, media_type: &str, schema: Value) {
    let response = &mut operation["responses"][status.as_str()];
    response["description"] = json!(status.canonical_reason());
    response["content"][media_type]["schema"] = schema;
}

/// It is done, and there is nothing to say.
impl Output for () {
    fn into_response(self) -> Response {
        StatusCode::NO_CONTENT.into_response()
    }

    fn describe(_: &mut Schemas, _: Option<Kind>, operation: &mut Value) {
        operation["responses"]["204"]["description"] = json!("No Content");
    }
}

impl<T: Serialize + JsonSchema> Output for Json<T> {
    fn into_response(self) -> Response {
        axum::Json(self.0).into_response()
    }

    fn describe(schemas: &mut Schemas, _: Option<Kind>, operation: &mut Value) {
        gives(operation, StatusCode::OK, "application/json", schemas.given::<T>());
    }
}

/// One of the route's kind.
impl Output for Resource {
    fn into_response(self) -> Response {
        axum::Json(self).into_response()
    }

    fn describe(schemas: &mut Schemas, kind: Option<Kind>, operation: &mut Value) {
        gives(operation, StatusCode::OK, "application/json", schemas.resource(kind));
    }
}

/// A Run, whatever the route's kind.
pub struct Run(pub Resource);

impl Output for Run {
    fn into_response(self) -> Response {
        Output::into_response(self.0)
    }

    fn describe(schemas: &mut Schemas, _: Option<Kind>, operation: &mut Value) {
        Resource::describe(schemas, Some(Kind::Run), operation);
    }
}

/// A resource in the form that `Accept` asks for.
pub enum Rendered {
    Json(Box<Resource>),
    Yaml(String),
}

impl Output for Rendered {
    fn into_response(self) -> Response {
        match self {
            Self::Json(resource) => Output::into_response(*resource),
            Self::Yaml(text) => ([(CONTENT_TYPE, "application/yaml")], text).into_response(),
        }
    }

    fn describe(schemas: &mut Schemas, kind: Option<Kind>, operation: &mut Value) {
        Resource::describe(schemas, kind, operation);
        gives(operation, StatusCode::OK, "application/yaml", schemas.resource(kind));
    }
}

/// 201 if it is new, and else 200.
pub struct Made<O> {
    pub is_new: bool,
    pub output: O,
}

impl<O: Output> Output for Made<O> {
    fn into_response(self) -> Response {
        (if self.is_new { StatusCode::CREATED } else { StatusCode::OK }, self.output.into_response()).into_response()
    }

    fn describe(schemas: &mut Schemas, kind: Option<Kind>, operation: &mut Value) {
        O::describe(schemas, kind, operation);
        operation["responses"]["201"] =
            json!({"description": "Created", "content": operation["responses"]["200"]["content"]});
    }
}

/// Server-sent events, each in its wire form.
pub struct Events(pub BoxStream<'static, String>);

impl Output for Events {
    fn into_response(self) -> Response {
        // nginx would hold events back without the second.
        let headers = [("content-type", "text/event-stream"), ("x-accel-buffering", "no")];
        (headers, Body::from_stream(self.0.map(Ok::<_, Infallible>))).into_response()
    }

    fn describe(_: &mut Schemas, _: Option<Kind>, operation: &mut Value) {
        gives(operation, StatusCode::OK, "text/event-stream", json!({"type": "string"}));
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Page {
    pub items: Vec<Resource>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub table: Option<KubectlTable>,
    pub cursor: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub next_page_token: String,
}

pub enum Listed {
    Page(Page),
    Watch(Events),
}

impl Output for Listed {
    fn into_response(self) -> Response {
        match self {
            Self::Page(page) => axum::Json(page).into_response(),
            Self::Watch(events) => events.into_response(),
        }
    }

    fn describe(schemas: &mut Schemas, kind: Option<Kind>, operation: &mut Value) {
        let mut properties = json!({
            "items": {"type": "array", "items": schemas.resource(kind)},
            "cursor": {"type": "string", "description": "A watch from here misses no later change."},
            "nextPageToken": {"type": "string", "description": "Absent on the last page."},
        });
        if kind.is_none() {
            properties["table"] = schemas.given::<KubectlTable>();
        }
        let page = json!({"type": "object", "required": ["items", "cursor"], "properties": properties});
        gives(operation, StatusCode::OK, "application/json", page);
        let events = json!({"type": "string", "description": "The data of each is an Event.", "x-event": schemas.given::<Event>()});
        gives(operation, StatusCode::OK, "text/event-stream", events);
        let description = "For a watch: a cursor, which wins over `since`.";
        add_parameter(
            operation,
            json!({"name": "Last-Event-ID", "in": "header", "description": description, "schema": {"type": "string"}}),
        );
    }
}

/// Text that comes in pieces. After an error the body breaks off, so that a part is never taken for the whole.
pub struct Text(pub BoxStream<'static, Result<Bytes, Status>>);

impl Output for Text {
    fn into_response(self) -> Response {
        let headers = [("content-type", "text/plain; charset=utf-8"), ("x-accel-buffering", "no")];
        (headers, Body::from_stream(self.0)).into_response()
    }

    fn describe(_: &mut Schemas, _: Option<Kind>, operation: &mut Value) {
        gives(operation, StatusCode::OK, "text/plain", json!({"type": "string"}));
    }
}

/// A user's file. No browser shows it, so it cannot act as a page of the console.
pub struct File {
    pub bytes: u64,
    pub parts: BoxStream<'static, Result<Bytes, Status>>,
}

impl Output for File {
    fn into_response(self) -> Response {
        let headers = [
            ("content-type", "application/octet-stream"),
            ("content-disposition", "attachment"),
            ("x-accel-buffering", "no"),
        ];
        (headers, [("content-length", self.bytes.to_string())], Body::from_stream(self.parts)).into_response()
    }

    fn describe(_: &mut Schemas, _: Option<Kind>, operation: &mut Value) {
        gives(operation, StatusCode::OK, "application/octet-stream", json!({"type": "string", "format": "binary"}));
    }
}
