//! A service as a process: its arguments, its signals and its exit code.

use std::{path::PathBuf, process::ExitCode};

use anyhow::Context;
use clap::Parser;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use outrigger_identity::PeerRole;
use tokio::signal::unix::{SignalKind, signal};

use crate::{Lifecycle, config, run};

/// glibc's gives each freed buffer back to the kernel, which costs a large body a third of its speed in page faults.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// As much as a main thread has. Reading YAML as deep as its limit can take more than a thread's usual 2 MiB.
const STACK_BYTES: usize = 8 * 1024 * 1024;

/// Runs one of Outrigger's services.
#[derive(Clone, Debug, Parser)]
#[command(version)]
pub struct Arguments {
    /// The service's settings, in TOML. Variables such as OUTRIGGER_CONTROL__DATABASE__URL override them.
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
}

impl Arguments {
    pub fn from_command_line() -> Self {
        Self::parse()
    }
}

/// Reports how a service ended.
pub fn exit(result: anyhow::Result<()>) -> ExitCode {
    result.map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// Each machine holds a connection or several, and the usual soft limit is 1,024 files.
pub fn allow_all_files() -> nix::Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)
}

/// [`run`], as the whole of a process: with its logs, its threads and its signals.
pub fn run_main(
    role: PeerRole,
    log: &config::Log,
    stop: &config::Stop,
    connections: &config::Connections,
    start: impl AsyncFnOnce(&Lifecycle) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let _telemetry = outrigger_telemetry::start(format!("outrigger-{role}").leak(), Some(log))?;
    allow_all_files()?;
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().thread_stack_size(STACK_BYTES).build();
    runtime.context("cannot start threads")?.block_on(async {
        let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let shutdown = async {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
        };
        run(Lifecycle::new(role, stop, connections)?, start, shutdown).await
    })
}
