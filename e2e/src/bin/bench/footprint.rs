//! The agent's size, and what idle processes cost.

use std::{
    fs,
    process::Command,
    time::{Duration, Instant},
};

use outrigger_e2e::{Process, SERVICES, Stack, figure};

use crate::report::Report;

const ROUND: Duration = Duration::from_secs(10);

/// In bytes. `Rss:` is all that is resident; `Pss:` counts a page that several processes share only once among them.
pub fn memory(pid: u32, label: &str) -> anyhow::Result<f64> {
    Ok(figure(&fs::read_to_string(format!("/proc/{pid}/smaps_rollup"))?, label)? * 1024.0)
}

/// Of a process and its threads.
pub fn cpu_seconds(pid: u32) -> anyhow::Result<f64> {
    let clock = nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(pid as i32))?;
    Ok(Duration::from(clock.now()?).as_secs_f64())
}

/// The share of one core, in percent, that each of these takes over some time.
pub async fn cpu_shares<const N: usize>(pids: [u32; N], time: Duration) -> anyhow::Result<[f64; N]> {
    let (mut shares, began) = ([0.0; N], Instant::now());
    let before = pids.map(cpu_seconds);
    tokio::time::sleep(time).await;
    for ((share, pid), before) in shares.iter_mut().zip(pids).zip(before) {
        *share = 100.0 * (cpu_seconds(pid)? - before?) / began.elapsed().as_secs_f64();
    }
    Ok(shares)
}

pub async fn measure(report: &mut Report, rounds: u32) -> anyhow::Result<()> {
    let program = std::env::current_exe()?.with_file_name("outrigger-agent");
    report.of("outrigger-agent, stripped", "MB").is(fs::metadata(&program)?.len() as f64 / 1e6).at_most(12.0);

    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let token = stack.write("token", stack.join_token("local").await);
    let mut agent = Process::start(Command::new(program).env_clear().args([
        "--dir",
        &stack.scratch("agent"),
        "--join-file",
        &token,
        &outrigger_e2e::run_as_itself(),
    ]));
    agent.printed("the node is connected").await;
    stack.cli(&["run", "--", "/bin/true"]).await.ok();

    let pids = SERVICES.map(|service| stack.pid(service));
    for _ in 0..rounds {
        let share = cpu_shares(pids, ROUND).await?.iter().sum();
        let sum = |pids: &[u32], label| pids.iter().map(|pid| memory(*pid, label)).sum::<anyhow::Result<f64>>();
        // `dev` runs the same program, so it holds a share of the services' pages.
        let together = sum(&pids, "Pss:")? + memory(stack.dev.pid(), "Pss:")?;
        report.of("An idle agent, resident", "MB").is(memory(agent.pid(), "Rss:")? / 1e6).at_most(15.0);
        report.of("Four idle services, with shared pages once", "MB").is(together / 1e6).at_most(100.0);
        report.of("Four idle services, with shared pages in each", "MB").is(sum(&pids, "Rss:")? / 1e6);
        report.of("Four idle services", "% of a core").is(share).at_most(1.0);
    }
    Ok(())
}
