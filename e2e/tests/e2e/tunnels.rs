//! The connections that carry a node's requests: on a link that loses packets, and when one of them falls silent.

use std::{collections::BTreeMap, process::Command};

use axum::{Router, body::Body, routing::post};
use futures::future::join_all;
use outrigger_client::Kind;
use outrigger_e2e::{LossyLink, Origin, Process, Stack, eventually, in_own_network, in_time, pattern, send, until};

use crate::gateway::provide;

/// Runs this test again in a network of its own, and says whether it did.
async fn ran_apart() -> bool {
    let name = std::thread::current().name().unwrap().to_owned();
    let Some(mut inside) = in_own_network(["--exact", &name, "--nocapture"]) else { return false };
    assert!(Process::start(&mut inside).finish().await.ok().contains("1 passed"));
    true
}

/// An agent beyond the link, whose origin echoes.
struct Far {
    link: LossyLink,
    _running: (Origin, Process),
    stack: Stack,
}

impl Far {
    async fn start(may_choose_bbr: bool, flags: &[&str]) -> Self {
        let (link, stack) = (LossyLink::start().await, Stack::start_with(&["--no-agent"], &[]).await);
        link.allow_bbr(may_choose_bbr).await;
        link.lose(0);
        let echo = |_| Router::new().fallback(post(async |body: Body| body));
        let origin = Origin::at_socket(&stack.scratch("echo.sock"), echo);
        let (dir, token) = (stack.scratch("far"), stack.write("far.token", stack.join_token("far").await));
        let common = ["agent", "--dir", &dir, "--name", "far", "--join-file", &token, "--allow", &origin.url];
        let mut agent = Process::start(&mut link.far(&stack.command(&[&common, flags].concat())));
        agent.printed("the node is connected").await;
        provide(&stack, "echo", &origin.url, "placement: {machine: far}").await;
        Self { link, _running: (origin, agent), stack }
    }

    async fn echo(&self, count: usize, bytes: usize) {
        let one = async |_| {
            let reply = send(self.stack.request("POST", "/p/echo/"), pattern(bytes)).await.unwrap();
            assert!(reply.body == pattern(bytes), "{} with {} bytes", reply.status, reply.body.len());
        };
        join_all((0..count).map(one)).await;
    }

    /// What `ss` says of each connection between the node and the edge, by the node's address.
    async fn connections(&self, at_node: bool) -> BTreeMap<String, String> {
        let edge = self.stack.fact("/processes/node-edge/grpc");
        let mut ss = Command::new("ss");
        ss.args(["-HOtin", "state", "established", if at_node { "dst" } else { "src" }, &edge]);
        let lines = Process::start(&mut if at_node { self.link.far(&ss) } else { ss }).finish().await.ok();
        let node = |line: &str| line.split_whitespace().nth(if at_node { 2 } else { 3 }).unwrap().to_owned();
        lines
            .lines()
            .map(|line| (node(line), line.to_owned()))
            .filter(|it| at_node || it.0.starts_with("10."))
            .collect()
    }

    async fn count(&self) -> usize {
        self.connections(false).await.len()
    }

    async fn all_use(&self, congestion_control: &str) {
        for at_node in [false, true] {
            let all = self.connections(at_node).await;
            let uses = |line: &String| line.split_whitespace().any(|word| word == congestion_control);
            assert!(!all.is_empty() && all.values().all(uses), "{all:?}");
        }
    }

    async fn events(&self) -> Vec<serde_json::Value> {
        let events = async || self.stack.get(Kind::Machine, "far").await.status["node"]["events"].as_array().cloned();
        eventually("it has events", events).await
    }
}

#[tokio::test]
async fn a_long_path_gets_bbr_at_both_ends_and_loss_under_load_asks_for_more_tunnels() {
    if ran_apart().await {
        return;
    }
    let far = Far::start(true, &[]).await;
    assert_eq!(far.count().await, 1);
    far.echo(1, 2000).await;
    until("it has a tunnel of each class", async || far.count().await == 3).await;
    far.all_use("bbr").await;

    far.link.lose(3);
    until("requests have spread", async || {
        far.echo(16, 2000).await;
        far.count().await >= 8
    })
    .await;
    far.echo(2, 3_000_000).await;
    assert_eq!(far.events().await.len(), 1);
}

#[tokio::test]
async fn where_bbr_may_not_be_chosen_large_bodies_arrive_whole_over_several_connections() {
    if ran_apart().await {
        return;
    }
    let far = Far::start(false, &[]).await;
    far.link.lose(1);
    let sent_much =
        |line: &&String| outrigger_e2e::figure(&line.replace(':', ": "), "bytes_acked:").is_ok_and(|it| it > 200e3);
    until("three connections have carried a part", async || {
        far.echo(2, 1_500_000).await;
        far.connections(true).await.values().filter(sent_much).count() >= 3
    })
    .await;
    far.all_use("cubic").await;
    assert_eq!(far.events().await.len(), 1);
}

#[tokio::test]
async fn a_quiet_tunnel_is_kept_and_one_that_a_nat_has_forgotten_ends_its_session() {
    if ran_apart().await {
        return;
    }
    let far = Far::start(true, &["--connection-timeout", "6s"]).await;
    let session = far.connections(false).await;
    far.echo(1, 2000).await;
    until("it has a tunnel of each class", async || far.count().await == 3).await;
    // This is the quiet, and it is longer than the timeout.
    tokio::time::sleep(std::time::Duration::from_secs(8)).await;
    assert_eq!(far.events().await.len(), 1);

    let tunnels = far.connections(false).await.into_keys().filter(|address| !session.contains_key(address));
    let ports: Vec<_> = tunnels.map(|address| address.rsplit_once(':').unwrap().1.to_owned()).collect();
    let rule = format!(
        "add chain link forget {{ type filter hook output priority 0; tcp dport {{ {} }} drop; }}",
        ports.join(", ")
    );
    Process::start(Command::new("nft").arg(rule)).finish().await.ok();
    let lost = in_time("an answer", send(far.stack.request("POST", "/p/echo/"), "x")).await.unwrap();
    assert_eq!(lost.status, 502);
    until("it serves again", async || send(far.stack.request("POST", "/p/echo/"), "x").await.unwrap().status == 200)
        .await;
}
