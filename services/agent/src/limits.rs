//! The agent's open files. Tunnels can use any number, and must not take those that jobs need.

use std::sync::LazyLock;

use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};

/// For the agent's own connections, keys and spools.
const OWN_FILES: u64 = 128;
/// The links of two supervisors, one of which holds a job that has ended, and more while one starts.
const FILES_OF_A_SLOT: u64 = 8;

/// The soft limit that the agent was started with, and the one that it has raised that to.
static LIMITS: LazyLock<(u64, u64)> = LazyLock::new(|| {
    let (soft, hard) = getrlimit(RLIMIT_NOFILE).unwrap_or((1024, 1024));
    (soft, if setrlimit(RLIMIT_NOFILE, hard, hard).is_ok() { hard } else { soft })
});

/// What jobs get: programs that use `select` break on a higher one.
pub fn inherited() -> u64 {
    LIMITS.0
}

/// Raises the limit, and gives how many connections to origins that leaves room for beside so many slots.
pub fn for_tunnels(slots: u32) -> usize {
    let limit = LIMITS.1.min(1 << 24);
    limit.saturating_sub(OWN_FILES + FILES_OF_A_SLOT * u64::from(slots)).max(limit / 8) as usize
}

/// In a supervisor, for its job.
pub fn lower_to(soft: u64) -> nix::Result<()> {
    let (_, hard) = getrlimit(RLIMIT_NOFILE)?;
    setrlimit(RLIMIT_NOFILE, soft.min(hard), hard)
}
