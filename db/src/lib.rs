//! Outrigger's PostgreSQL: the schema, the roles and their grants, the pool, and every query. This crate is not public.

pub mod access;
pub mod alerts;
pub mod architectures;
pub mod audit;
pub mod blobs;
pub mod cancellation;
pub mod census;
pub mod feed;
pub mod logs;
pub mod machines;
pub mod mirror;
pub mod queue;
pub mod reports;
pub mod resources;
pub mod restore;
pub mod retention;
pub mod rollouts;
pub mod schedules;
pub mod secrets;
pub mod sessions;
pub mod states;
pub mod usage;
pub mod writes;

mod batch;
mod connect;
mod error;
mod evidence;
mod grants;
mod hints;
mod migrate;
mod overview;
mod ownership;
mod pool;
mod readiness;

pub use batch::Batcher;
pub use connect::{Config, Target};
pub use error::{Error, Result};
pub use grants::Role;
pub use hints::{Hint, Hints, Subscription};
pub use migrate::{SCHEMA_VERSION, migrate, prepare};
pub use ownership::{KeyIds, check_free};
pub use pool::Db;
pub use postgres_types::Json;
pub use readiness::Gate;
