//! What control does. A feature reaches another only through that one's `mod.rs`, and never in a circle.

pub mod access;
pub mod activation;
pub mod alerts;
pub mod architectures;
pub mod census;
pub mod certificates;
pub mod context;
pub mod daemons;
pub mod jobs;
pub mod machines;
pub mod mirror;
pub mod nodes;
pub mod objects;
pub mod placement;
pub mod projects;
pub mod providers;
pub mod recovery;
pub mod releases;
pub mod resources;
pub mod retention;
pub mod rollouts;
pub mod runs;
pub mod secrets;
pub mod standing;
pub mod system;
pub mod upgrades;
