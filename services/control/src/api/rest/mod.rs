//! The REST API. Each route only translates: it calls control's own gRPC methods, so it has their checks and their audit.

mod access;
mod actions;
mod call;
mod columns;
mod input;
mod output;
mod overview;
mod people;
mod problem;
mod releases;
mod resources;
mod routes;
mod runs;
mod schemas;
mod steps;
mod table;
mod watch;

use std::sync::Arc;

use outrigger_runtime::{Admission, grpc::LocalChannel};
pub use problem::{Problem, method_not_allowed, no_route};
use tonic::transport::Channel;

/// What the routes share.
pub struct Api {
    pub local: LocalChannel,
    pub watch: Channel,
    pub admission: Admission,
}

pub fn router(api: Api) -> axum::Router {
    routes::all().into_router().with_state(Arc::new(api))
}

/// The OpenAPI document.
pub fn document() -> serde_json::Value {
    routes::all().into_document()
}
