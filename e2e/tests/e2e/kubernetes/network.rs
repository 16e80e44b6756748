//! A network of namespaces around one router. None of them has a way to this machine's own network.

use std::process::{Command, Stdio};

use nix::unistd::geteuid;
use outrigger_e2e::{KubeApiServer, Process};
use serde_json::Value;

use super::{
    items,
    policy::{Peer, open_ports},
    text,
};

/// The router's address, which is the load balancer's too.
pub const BALANCER: &str = "203.0.113.1";

/// A network namespace, which lasts as long as the process that holds it.
pub struct Host {
    holder: Process,
    pub address: String,
}

impl Host {
    async fn hold(mut unshare: Command, address: String) -> Self {
        // cat ends with its pipe, so also when the test is killed.
        unshare.args(["--net", "sh", "-c", "echo holding; exec cat"]).stdin(Stdio::piped());
        let mut holder = Process::start(&mut unshare);
        holder.printed("holding").await;
        Self { holder, address }
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.env_clear().env("PATH", std::env::var("PATH").unwrap() + ":/usr/sbin").stdin(Stdio::null());
        command.args(["--target", &self.holder.pid().to_string(), "--net"]);
        if !geteuid().is_root() {
            command.args(["--user", "--preserve-credentials"]);
        }
        command.arg(program);
        command
    }

    async fn configure(&self, script: &str) {
        Process::start(self.command("sh").args(["-ec", script])).finish().await.ok();
    }

    pub async fn connects(&self, address: &str, port: u16) -> bool {
        let connect = format!(": </dev/tcp/{address}/{port}");
        Process::start(self.command("bash").args(["-c", &connect])).finish().await.code == Some(0)
    }
}

pub struct Network {
    pub router: Host,
    hosts: u8,
    rules: String,
}

impl Network {
    pub async fn new() -> Self {
        let mut unshare = Command::new("unshare");
        unshare.args((!geteuid().is_root()).then_some("--map-root-user"));
        let router = Host::hold(unshare, BALANCER.into()).await;
        // With the Services' range as its own, the router refuses a connection to one that has no endpoint.
        let script = format!(
            "ip link set lo up; ip route add local {} dev lo; echo 1 >/proc/sys/net/ipv4/ip_forward
             nft 'add table cluster
                  add chain cluster services {{ type nat hook prerouting priority -100; }}
                  add chain cluster policies {{ type filter hook forward priority 0; policy drop; }}'",
            KubeApiServer::SERVICE_RANGE
        );
        router.configure(&script).await;
        Self { router, hosts: 0, rules: String::new() }
    }

    pub async fn attach(&mut self) -> Host {
        self.hosts += 1;
        let host = Host::hold(self.router.command("unshare"), format!("10.244.0.{}", self.hosts)).await;
        let (link, address, pid) = (format!("host{}", self.hosts), &host.address, host.holder.pid());
        let outer = format!(
            "ip link add {link} type veth peer name eth0 netns {pid}; ip address add {BALANCER} dev {link}
             ip link set {link} up; ip route add {address} dev {link}"
        );
        self.router.configure(&outer).await;
        let inner = format!(
            "ip link set lo up; ip address add {address} dev eth0; ip link set eth0 up
             ip route add default via {BALANCER} dev eth0 onlink"
        );
        host.configure(&inner).await;
        host
    }

    /// Does the work of kube-proxy, a load balancer and a network plugin.
    pub async fn route(&mut self, services: &[Value], slices: &[Value], policies: &[Value], peers: &[(&Host, Peer)]) {
        let mut rules = vec!["flush table cluster".to_owned()];
        let mut add = |chain: &str, rule: String| rules.push(format!("add rule cluster {chain} {rule}"));
        for service in services.iter().filter(|service| service["spec"]["clusterIP"] != "None") {
            let spec = &service["spec"];
            let front = if spec["type"] == "LoadBalancer" { BALANCER } else { text(&spec["clusterIP"]) };
            for port in items(&spec["ports"]) {
                let backends = backends(service, port, slices);
                for (index, backend) in backends.iter().enumerate() {
                    let turn = format!("numgen inc mod {} 0", backends.len() - index);
                    add("services", format!("ip daddr {front} tcp dport {} {turn} dnat to {backend}", port["port"]));
                }
            }
        }
        add("policies", "ct direction reply accept".into());
        for (source, from) in peers {
            for (target, to) in peers {
                for port in open_ports(policies, from, to) {
                    let ends = format!("ip saddr {} ip daddr {}", source.address, target.address);
                    add("policies", format!("{ends} tcp dport {port} accept"));
                }
            }
        }
        add("policies", "reject with tcp reset".into());

        let rules = rules.join("\n");
        if rules != self.rules {
            self.router.configure(&format!("nft -f - <<END\n{rules}\nEND")).await;
            self.rules = rules;
        }
    }
}

/// The ready endpoints of one port of a Service, as `ADDRESS:PORT`.
pub fn backends(service: &Value, port: &Value, slices: &[Value]) -> Vec<String> {
    let own = |slice: &&Value| slice["metadata"]["labels"]["kubernetes.io/service-name"] == service["metadata"]["name"];
    let mut backends = Vec::new();
    for slice in slices.iter().filter(own) {
        let Some(target) = items(&slice["ports"]).iter().find(|target| target["name"] == port["name"]) else {
            continue;
        };
        let ready = items(&slice["endpoints"]).iter().filter(|endpoint| endpoint["conditions"]["ready"] == true);
        backends.extend(ready.map(|endpoint| format!("{}:{}", text(&endpoint["addresses"][0]), target["port"])));
    }
    backends
}
