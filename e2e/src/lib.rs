//! What the black-box tests and the benchmarks share: real processes, started as a user starts them.

pub mod released;

mod browser;
mod history;
mod kube;
mod lossy;
mod origin;
mod pair;
mod peers;
mod postgres;
mod process;
mod proxy;
mod rest;
mod stack;

use std::time::{Duration, Instant};

pub use browser::Browser;
pub use history::{Watched, Write, check_watches};
pub use kube::KubeApiServer;
pub use lossy::{LossyLink, in_own_network};
pub use origin::{Origin, Reply, pattern, send, sha256_hex, status_of};
pub use pair::Pair;
pub use peers::{Impostor, call};
pub use postgres::Postgres;
pub use process::{Finished, Process, is_alive, outrigger, processes_with, run_as_itself, signal};
pub use proxy::Proxy;
pub use stack::{SERVICES, Stack, metric};

/// How long anything may take before a test gives up. It is generous, since no test measures time with it, and
/// one that needs a core for a minute shares it with several others.
pub const PATIENCE: Duration = Duration::from_secs(300);

/// An address of the loopback network that no other test has, so that a server can use fixed ports on it.
pub fn own_address() -> String {
    let [second, third, fourth] = [(); 3].map(|()| rand::random_range(1..255));
    format!("127.{second}.{third}.{fourth}")
}

/// The number that follows `label` in a program's report.
pub fn figure(report: &str, label: &str) -> anyhow::Result<f64> {
    let found = report.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok());
    found.ok_or_else(|| anyhow::anyhow!("there is no {label:?} in:\n{report}"))
}

/// Waits until `found` gives something. The longer that takes to ask, as when it starts a program, the less often it is
/// asked, which leaves the CPU to what is waited for.
pub async fn eventually<T>(what: &str, mut found: impl AsyncFnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        let asked = Instant::now();
        if let Some(found) = found().await {
            return found;
        }
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        let pause = (asked.elapsed() * 4).min(began.elapsed() / 2);
        tokio::time::sleep(pause.clamp(Duration::from_millis(25), Duration::from_millis(500))).await;
    }
}

/// Waits until a condition holds.
pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    eventually(what, async || holds().await.then_some(())).await;
}

/// Fails, rather than hangs, if `work` never ends.
pub async fn in_time<T>(what: &str, work: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, work).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}
