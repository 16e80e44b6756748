//! exec, attach and port-forward. There is no real kubelet: `stand-ins/kubelet.py` answers with its input in capitals.

use std::{
    fs::File,
    process::{Command, Stdio},
};

use outrigger_e2e::{Process, Stack, in_time};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::site::{Person, Site};

const BEGUN: &str = "the stand-in has begun";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Upgrade {
    WebSocket,
    Spdy,
}

/// Starts the stand-in, and gives the cluster a node with a running pod, `web`.
pub async fn kubelet(site: &Site) -> Process {
    let (script, port) = (concat!(env!("CARGO_MANIFEST_DIR"), "/stand-ins/kubelet.py"), 9250);
    let arguments = [script.to_owned(), site.file("tls.crt"), site.file("tls.key"), port.to_string()];
    let mut kubelet = Process::start(site.api.command("python3").args(arguments));
    let addresses = json!([{"type": "InternalIP", "address": "127.0.0.1"}]);
    let node = json!({"addresses": addresses, "daemonEndpoints": {"kubeletEndpoint": {"Port": port}}});
    let pod = json!({"nodeName": "node", "containers": [{"name": "web", "image": "web", "stdin": true}]});
    for (method, path, body) in [
        ("POST", "nodes", json!({"metadata": {"name": "node"}, "status": node})),
        ("POST", "namespaces/default/serviceaccounts", json!({"metadata": {"name": "default"}})),
        ("POST", "namespaces/default/pods", json!({"metadata": {"name": "web"}, "spec": pod})),
        ("PATCH", "namespaces/default/pods/web/status", json!({"status": {"phase": "Running"}})),
    ] {
        site.api.call(method, &format!("/api/v1/{path}"), &body).await;
    }
    kubelet.printed("listening").await;
    kubelet
}

impl Upgrade {
    pub const BOTH: [Self; 2] = [Self::WebSocket, Self::Spdy];

    /// It logs the headers of its requests.
    fn kubectl(self, ana: &Person<'_>, site: &Site, line: &str) -> Command {
        let mut command = ana.kubectl_command(site, &format!("-v=7 {line}"));
        for switch in ["KUBECTL_REMOTE_COMMAND_WEBSOCKETS", "KUBECTL_PORT_FORWARD_WEBSOCKETS"] {
            command.env(switch, (self == Self::WebSocket).to_string());
        }
        command
    }

    /// When a WebSocket is refused, kubectl falls back on SPDY and says nothing.
    #[track_caller]
    fn was_the_only_one_in(self, log: &str) {
        let asked = ["Sec-Websocket-Protocol:", "X-Stream-Protocol-Version:"].map(|header| log.contains(header));
        assert_eq!(asked, Self::BOTH.map(|upgrade| upgrade == self), "{log}");
    }

    /// Each carries more than a stream's first credit, both ways.
    pub async fn reaches_the_kubelet(self, stack: &Stack, ana: &Person<'_>, site: &Site) {
        let input: String = (0..20_000).map(|number| format!("line {number}\n")).collect();
        let (file, output) = (stack.write("input", &input), input.to_uppercase().into_bytes());
        for (line, code) in [("exec -i web -- exit 7", 7), ("attach -i web", 0)] {
            let mut command = self.kubectl(ana, site, line);
            let ended = Process::start(command.stdin(File::open(&file).unwrap())).finish().await;
            ended.failed(code, BEGUN);
            assert!(ended.stdout == output, "{line} over {self:?} gave {} bytes", ended.stdout.len());
            self.was_the_only_one_in(&ended.stderr);
        }

        let mut forward = Process::start(&mut self.kubectl(ana, site, "port-forward --address=127.0.0.1 pod/web :80"));
        forward.printed(" -> 80").await;
        let address = forward.stdout().split(' ').nth(2).unwrap().to_owned();
        let (mut from, mut to) = TcpStream::connect(address).await.unwrap().into_split();
        let mut answer = vec![0; output.len()];
        let both = async { tokio::try_join!(to.write_all(input.as_bytes()), from.read_exact(&mut answer)) };
        in_time("the port's answer", both).await.unwrap();
        assert!(answer == output, "a port over {self:?} gave other bytes");
        self.was_the_only_one_in(&forward.stderr());
    }

    /// An exec whose input stays open, so that it never ends by itself.
    pub async fn endless_exec(self, ana: &Person<'_>, site: &Site) -> Process {
        let mut exec = Process::start(self.kubectl(ana, site, "exec -i web -- cat").stdin(Stdio::piped()));
        exec.printed(BEGUN).await;
        exec
    }
}
