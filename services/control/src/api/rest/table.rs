//! Turns each handler into both a route and its part of the OpenAPI document, so that the two cannot differ.

use std::sync::{Arc, LazyLock};

use axum::{
    Router,
    extract::{Request, State},
    http::{Method, header::CONTENT_TYPE},
    response::IntoResponse,
    routing::{MethodFilter, get, on},
};
use outrigger_model::Kind;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{
    Api,
    call::Call,
    input::{self, Input},
    output::Output,
    problem::{Problem, Result},
    schemas::Schemas,
};

const BASE: &str = "/api/v1";

/// Adds a handler's parameters, body and replies to its operation.
type Describe = fn(&mut Schemas, Option<Kind>, &mut Value);

struct Operation {
    method: Method,
    path: String,
    id: String,
    summary: &'static str,
    tag: String,
    kind: Option<Kind>,
    describe: Describe,
}

#[derive(Default)]
pub struct Table {
    router: Router<Arc<Api>>,
    operations: Vec<Operation>,
    /// These three hold for the routes that are added next.
    prefix: String,
    tag: String,
    kind: Option<Kind>,
}

impl Table {
    pub fn under(&mut self, prefix: &str, tag: &str) {
        (self.prefix, self.tag, self.kind) = (format!("{BASE}{prefix}"), tag.to_owned(), None);
    }

    pub fn of_kind(&mut self, prefix: &str, kind: Kind) {
        self.under(&format!("{prefix}/{}", kind.plural()), kind.as_str());
        self.kind = Some(kind);
    }

    /// `route` is a method and the rest of a path.
    pub fn add<Q, I, O, F>(&mut self, route: &str, id: &str, summary: &'static str, handler: fn(Call, Q, I) -> F)
    where
        Q: DeserializeOwned + JsonSchema + Send + 'static,
        I: Input,
        O: Output + 'static,
        F: Future<Output = Result<O>> + Send + 'static,
    {
        let (method, rest) = route.split_once(' ').expect("a method and a path");
        let (method, path, kind) =
            (method.parse::<Method>().expect("a method"), format!("{}{rest}", self.prefix), self.kind);
        let serve = async move |State(api), request: Request| {
            let (mut parts, body) = request.into_parts();
            let call = Call::new(api, kind, &mut parts).await?;
            let query = input::query(parts.uri.query().unwrap_or_default())?;
            let input = I::read(&call, body).await?;
            handler(call, query, input).await.map(Output::into_response)
        };
        let filter = MethodFilter::try_from(method.clone()).expect("a common method");
        self.router = std::mem::take(&mut self.router).route(&path, on(filter, serve));
        let describe: Describe = |schemas, kind, operation| {
            schemas.add_parameters::<Q>(operation);
            I::describe(schemas, kind, operation);
            O::describe(schemas, kind, operation);
        };
        let (id, tag) = (id.replace("{Kind}", &self.tag), self.tag.clone());
        self.operations.push(Operation { method, path, id, summary, tag, kind, describe });
    }

    pub fn into_router(self) -> Router<Arc<Api>> {
        static DOCUMENT: LazyLock<String> = LazyLock::new(|| super::document().to_string());
        let document = async || ([(CONTENT_TYPE, "application/json")], DOCUMENT.as_str()).into_response();
        self.router.route(&format!("{BASE}/openapi.json"), get(document))
    }

    pub fn into_document(self) -> Value {
        let (mut schemas, mut paths) = (Schemas::new(), json!({}));
        let problem = json!({"application/problem+json": {"schema": schemas.given::<Problem>()}});
        for Operation { method, path, id, summary, tag, kind, describe } in self.operations {
            let names = path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
            let parameters: Vec<_> = names
                .map(|name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}}))
                .collect();
            let mut operation = json!({"operationId": id, "summary": summary, "tags": [tag], "parameters": parameters});
            describe(&mut schemas, kind, &mut operation);
            for (status, description) in [("4XX", "The request was refused"), ("5XX", "Outrigger cannot answer now")] {
                operation["responses"][status] = json!({"description": description, "content": problem});
            }
            paths[path][method.as_str().to_lowercase()] = operation;
        }
        json!({
            "openapi": "3.1.0",
            "info": {"title": "Outrigger", "version": "1"},
            "security": [{"token": []}],
            "paths": paths,
            "components": {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}, "schemas": schemas.finish()},
        })
    }
}
