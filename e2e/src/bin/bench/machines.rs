//! A large fleet on one ingress and two edges.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use anyhow::ensure;
use nix::sys::signal::Signal;
use outrigger_client::{Client, Config, Endpoints, NewJoinToken};
use outrigger_e2e::{Process, Stack, signal};

use crate::{
    footprint::{cpu_shares, memory},
    free_port,
    report::Report,
    runs::check_succeeded,
    simulated::Plan,
};

/// Each machine has four files open.
const PER_PROCESS: usize = 2500;
const LONGEST_STALL: Duration = Duration::from_secs(900);

/// Gives the seconds until nothing is left. It waits for as long as less is left, however slow the machine, and looks
/// seldom, since the fleet needs the CPU.
async fn seconds_until(what: &str, mut left: impl AsyncFnMut() -> anyhow::Result<usize>) -> anyhow::Result<f64> {
    let began = Instant::now();
    let (mut least, mut since) = (usize::MAX, began);
    loop {
        match left().await? {
            0 => return Ok(began.elapsed().as_secs_f64()),
            left if left < least => (least, since) = (left, Instant::now()),
            left => ensure!(since.elapsed() < LONGEST_STALL, "gave up waiting until {what}, with {left} left"),
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

async fn replica(stack: &Stack, service: &str, settings: &[(&str, &str)]) -> Process {
    let mut command = stack.command(&["serve", service, "--config"]);
    let prefix = format!("OUTRIGGER_{}", service.to_uppercase().replace('-', "_"));
    let settings = [&[("ADMIN__LISTEN", "127.0.0.1:0")], settings].concat();
    command.envs(settings.into_iter().map(|(key, value)| (format!("{prefix}__{key}"), value)));
    let mut process = Process::start(command.arg(stack.path(&format!("{service}/config.toml"))));
    process.printed("admitting requests").await;
    process
}

pub async fn measure(report: &mut Report, count: usize) -> anyhow::Result<()> {
    // Two edges, so that one can be killed. A second control advertises the
    // second edge to the half of the machines that join there.
    let [control, edge] = [free_port()?, free_port()?].map(|port| format!("127.0.0.1:{port}"));
    let stack = Stack::start_with(&["--no-agent"], &[("NODE_EDGE__PEERS__ADDRESS", &edge)]).await;
    let (any, first_edge) = ("127.0.0.1:0", stack.fact("/processes/node-edge/grpc"));
    let settings = [("GRPC__LISTEN", &*edge), ("GATEWAY__LISTEN", any), ("PEERS__ADDRESS", &first_edge)];
    let second_edge = replica(&stack, "node-edge", &settings).await;
    let advertised = [("ADVERTISE__CONTROL", &*control), ("ADVERTISE__NODE_EDGE", &edge)];
    let settings = [[("GRPC__LISTEN", &*control), ("WEB__LISTEN", any)], advertised].concat();
    let _second_control = replica(&stack, "control", &settings).await;
    let endpoints = Endpoints { control: control.clone(), ..stack.client.config().endpoints.clone() };
    let clients =
        [stack.client.clone(), Client::new(Config::new(endpoints, stack.read("ca.pem"), &stack.fact("/token")))?];

    let pids = [stack.pid("worker-ingress"), stack.pid("node-edge"), second_edge.pid(), stack.pid("control")];
    let resident = || pids.iter().map(|pid| memory(*pid, "Rss:")).collect::<anyhow::Result<Vec<_>>>();
    let (before, names) = (resident()?, (0..count).map(|index| format!("m{index}")).collect::<Vec<_>>());
    let mut fleet = Vec::new();
    for (index, names) in names.chunks(PER_PROCESS.min(count / 2)).enumerate() {
        let mut token = NewJoinToken::new("fleet");
        token.uses = names.len() as u32;
        let (_, join_token) = clients[index % 2].create_join_token(token).await?;
        let plan = Plan { dir: stack.scratch("fleet").into(), join_token, names: names.into() };
        let plan = stack.write(&format!("plan-{index}.json"), serde_json::to_vec(&plan)?);
        fleet.push(Process::start(Command::new(std::env::current_exe()?).env_clear().args(["--simulate", &plan])));
    }

    let (sql, _connection) = stack.sql("database-superuser.url").await;
    let number = async |query: &str| anyhow::Ok(sql.query_one(query, &[]).await?.get::<_, i64>(0) as usize);
    let online = "SELECT count(*) FROM machines WHERE session IS NOT NULL AND node_replica IS NOT NULL";
    let (began, mut early) = (Instant::now(), None);
    let joined = seconds_until("all are online", async || {
        for process in &mut fleet {
            ensure!(process.ended().is_none(), "simulated machines failed: {}", process.stderr());
        }
        let now = number(online).await?;
        if now * 10 >= count {
            early.get_or_insert(began.elapsed().as_secs_f64() / now as f64);
        }
        Ok(count - now)
    });
    let joined = joined.await?;
    report.of(format!("{count} machines join and come online"), "s").is(joined);
    let each = [early.unwrap_or_default(), joined / count as f64].map(|seconds| seconds * 1e3);
    report.of("Each machine's join", "ms").beside("the first tenth", each).at_most(1.5);

    // Two heartbeats of each node.
    let [ingress, first, second, control] = cpu_shares(pids, Duration::from_secs(60)).await?;
    ensure!(number(online).await? == count, "some idle machines went offline");
    let each: Vec<_> =
        resident()?.iter().zip(before).map(|(now, before)| (now - before) / count as f64 / 1e3).collect();
    report.of("Memory for each machine in the ingress", "KB").is(each[0]).at_most(200.0);
    report.of("Memory for each machine in the edge", "KB").is(each[1] + each[2]).at_most(200.0);
    report.of("Memory for each machine in control", "KB").is(each[3]);
    report
        .of("The ingress, both edges and one control, holding them", "% of a core")
        .is(ingress + first + second + control);

    let mut rollout = stack.spawn(&["run", "--all", "--", "/bin/true"]);
    let took = seconds_until("the rollout ends", async || {
        let done = number("SELECT count(*) FROM runs WHERE parent IS NOT NULL AND finished_at IS NOT NULL").await?;
        Ok(if rollout.ended().is_some() { 0 } else { 1 + count - done })
    });
    let took = took.await?;
    rollout.finish().await.ok();
    check_succeeded(&sql, count).await?;
    report.of("One `run --all` over them", "s").is(took);

    // A node's generation grows with each connection.
    sql.batch_execute("CREATE TEMPORARY TABLE before AS SELECT uid, node_generation FROM machines").await?;
    let moved = stack.metric("node-edge", "node_sessions").await as usize;
    ensure!(moved > 0, "the first edge holds no node");
    let back = format!("{online} AND (uid, node_generation) NOT IN (TABLE before)");
    signal(pids[1], Signal::SIGKILL);
    let took = seconds_until("all are back", async || {
        Ok(moved.saturating_sub(number(&back).await?).max(count - number(online).await?))
    });
    report.of(format!("The {moved} nodes of a killed edge are online again"), "s").is(took.await?);
    Ok(())
}
