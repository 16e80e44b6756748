//! Kubernetes's own API at the gateway, with stock clients and real API servers.

mod clusters;
mod columns;
mod console;
mod edge;
pub mod fleet;
mod site;
mod upgrades;
