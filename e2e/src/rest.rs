//! Calling the REST API.

use serde_json::Value;

use crate::{Reply, Stack, send};

impl Stack {
    /// `route` is a method and a path. One that does not begin with a slash is the default project's.
    pub fn rest_as(&self, token: &str, route: &str) -> http::request::Builder {
        let (method, path) = route.split_once(' ').expect("a method and a path");
        let base = if path.starts_with('/') { "/api/v1" } else { "/api/v1/projects/default/" };
        let request = http::Request::builder().method(method).uri(format!("{}{base}{path}", self.fact("/web")));
        if token.is_empty() { request } else { request.header("authorization", format!("Bearer {token}")) }
    }

    /// As the owner. A body of null is none.
    pub async fn rest(&self, route: &str, body: Value) -> Reply {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        send(self.rest_as(&self.fact("/token"), route).header("content-type", "application/json"), body)
            .await
            .expect("a reply")
    }
}

impl Reply {
    /// Its body, given that it has this status.
    #[track_caller]
    pub fn json(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.text());
        serde_json::from_slice(&self.body).expect("JSON")
    }

    /// Its body, given that it is a problem with this status and code.
    #[track_caller]
    pub fn problem(&self, status: u16, code: &str) -> Value {
        let problem = self.json(status);
        assert_eq!(self.headers["content-type"], "application/problem+json");
        assert_eq!(problem["code"], code, "{problem}");
        problem
    }
}
