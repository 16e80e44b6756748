//! Promises that cross services, held with real processes. One binary, so that it links once.
#![allow(clippy::unwrap_used)]

mod access;
mod alerts;
mod approvals;
mod architectures;
mod authorisation;
mod backup;
mod boundaries;
mod campaign;
mod connections;
mod console;
mod crontabs;
mod custom_resources;
mod daemons;
mod databases;
mod deploy;
mod dev;
mod docs;
mod embedded;
mod exact_runs;
mod exposure;
mod fencing;
mod flags;
mod fuzzed;
mod gateway;
mod git;
mod history;
mod kubectl;
mod kubernetes;
mod layers;
mod lifecycle;
mod limits;
mod machines;
mod mirror;
mod models;
mod modules;
mod neighbours;
mod nodes;
mod offline;
mod origins;
mod parameters;
mod people;
mod placement;
mod protocols;
mod python_worker;
mod recovery;
mod released;
mod remediation;
mod replicas;
mod resources;
mod rest;
mod retention;
mod roles;
mod rollouts;
mod rotation;
mod run_states;
mod runs;
mod saved_files;
mod schedules;
mod scope;
mod secrets;
mod server;
mod silence;
mod slots;
mod ssh;
mod state_moves;
mod states;
mod survival;
mod telemetry;
mod terminal;
mod tofu;
mod trust;
mod tunnels;
mod unreadable;
mod upgrades;
mod watch;
mod watch_faults;
mod web_apps;
mod workflows;

/// One document of a manifest, with `metadata` and `spec` in YAML's flow style.
fn manifest(kind: &str, metadata: &str, spec: &str) -> String {
    format!("---\napiVersion: outrigger.dev/v1\nkind: {kind}\nmetadata: {{{metadata}}}\nspec: {{{spec}}}\n")
}

/// A script that waits until the test makes a file, and that file.
fn gated(stack: &outrigger_e2e::Stack, before: &str, after: &str) -> (String, String) {
    let gate = stack.scratch("gate");
    (format!("{before}; until [ -e {gate} ]; do sleep 0.05; done; {after}"), gate)
}

/// The whole lines of a file that jobs add to.
fn lines_of(file: &str) -> Vec<String> {
    let text = std::fs::read_to_string(file).unwrap_or_default();
    text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')).map(str::to_owned).collect()
}

/// Waits until such a file has so many lines more than now.
async fn grows(file: &str, by: usize) {
    let wanted = lines_of(file).len() + by;
    outrigger_e2e::until(&format!("{file} has {wanted} lines"), async || lines_of(file).len() >= wanted).await;
}

/// How many jobs ran at once at most, by a file to which each adds `+` as it begins and `-` as it ends.
fn most_at_once(ledger: &str) -> i32 {
    let mut running = 0;
    let count = |line: &str| {
        running += if line == "+" { 1 } else { -1 };
        running
    };
    std::fs::read_to_string(ledger).unwrap().lines().map(count).max().unwrap()
}
