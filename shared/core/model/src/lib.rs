//! Each kind of resource, defined once. This crate is not public, except for what `outrigger-client` re-exports.

#[doc(hidden)]
pub mod artifacts;
pub mod columns;
#[doc(hidden)]
pub mod copies;
pub mod cron;
pub mod duration;
pub mod kinds;
#[doc(hidden)]
pub mod kubernetes;
pub mod mirrored;
pub mod moment;
pub mod names;
pub mod rights;
pub mod selector;
#[doc(hidden)]
pub mod ssh;
pub mod stamps;
pub mod views;

mod capability;
mod invalid;
mod kind;
mod resource;
mod role;
mod spec;

pub use capability::Capability;

pub use duration::Duration;
pub use invalid::{Invalid, nearest, unknown_name};
pub use kinds::Kind;
pub use mirrored::MirroredKind;
pub use names::Labels;
pub use resource::{API_VERSION, Metadata, Resource};
pub use role::Role;
pub use selector::Selector;
pub use spec::{Registered, Scope, Spec, parse_json, parse_spec};

/// The project, cluster and namespace of a resource that names none.
pub const DEFAULT_PROJECT: &str = "default";
/// See [`DEFAULT_PROJECT`].
pub const DEFAULT_CLUSTER: &str = "local";
/// See [`DEFAULT_PROJECT`].
pub const DEFAULT_NAMESPACE: &str = "default";
