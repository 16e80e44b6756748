//! The schema, its functions and the queries, against a real PostgreSQL and with no service running.
#![allow(clippy::unwrap_used)]

mod apply;
mod owned_runs;
mod schema;
mod server;
