//! Promises that cross services, held with real processes. One binary, so that it links once.
#![allow(clippy::unwrap_used)]

mod access;
mod authorisation;
mod backup;
mod boundaries;
mod deploy;
mod dev;
mod gateway;
mod kubernetes;
mod lifecycle;
mod machines;
mod resources;
mod rotation;
mod runs;
mod secrets;
mod telemetry;
mod watch;

/// One document of a manifest, with `metadata` and `spec` in YAML's flow style.
fn manifest(kind: &str, metadata: &str, spec: &str) -> String {
    format!("---\napiVersion: outrigger.dev/v1\nkind: {kind}\nmetadata: {{{metadata}}}\nspec: {{{spec}}}\n")
}
