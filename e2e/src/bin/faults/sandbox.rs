//! Runs this program again in namespaces of its own. No packet leaves them, and no process or mount outlives them.

use anyhow::{Context, bail};
use nix::unistd::geteuid;
use tempfile::TempDir;
use tokio::process::Command;

/// Gives the seed's directory. That is kept if it fails.
pub async fn run(seed: u64) -> anyhow::Result<TempDir> {
    let dir = TempDir::with_prefix(format!("outrigger-faults-{seed}-"))?;
    let mut bwrap = Command::new("bwrap");
    bwrap.args(
        "--dev-bind / / --proc /proc --tmpfs /dev/shm --unshare-net --unshare-pid --die-with-parent --cap-add ALL"
            .split(' '),
    );
    if !geteuid().is_root() {
        bwrap.args("--unshare-user --uid 0 --gid 0".split(' '));
    }
    bwrap
        .env("PATH", std::env::var("PATH")? + ":/usr/sbin")
        .arg(std::env::current_exe()?)
        .args(std::env::args_os().skip(1));
    bwrap.arg(format!("--seed={seed}")).arg("--inside").arg(dir.path());
    if !bwrap.kill_on_drop(true).status().await.context("cannot start bwrap")?.success() {
        bail!("seed {seed} failed; its logs are in {}", dir.keep().display());
    }
    Ok(dir)
}
