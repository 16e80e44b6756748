//! A real Kubernetes control plane on loopback, with no node.

use std::{
    ffi::OsString,
    fs,
    net::{Ipv4Addr, TcpListener},
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
    path::PathBuf,
    process::{Command, Stdio},
    sync::Arc,
    time::Duration,
};

use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use nix::sys::signal::Signal;
use outrigger_identity::{authority::Authority, random, random_hex, tls};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::{TlsConnector, rustls::ClientConfig};
use tokio_util::{either::Either, task::AbortOnDropHandle};

use crate::{Finished, Process, Reply, in_time, signal, until};

/// kube-apiserver over an etcd of its own. Any number can run at once.
pub struct KubeApiServer {
    processes: Vec<Process>,
    /// The words before each command that put it in the server's network namespace, if it has one.
    enter: Vec<OsString>,
    port: u16,
    token: String,
    tls: TlsConnector,
    dir: TempDir,
    _claims: [UnixDatagram; 3],
}

/// A port below those of outgoing connections, claimed as `outrigger dev` claims its own.
fn free_port() -> (u16, UnixDatagram) {
    let claim = |port: u16| {
        let name = SocketAddr::from_abstract_name(format!("outrigger-port-{port}")).ok()?;
        let claim = UnixDatagram::bind_addr(&name).ok()?;
        TcpListener::bind((Ipv4Addr::LOCALHOST, port)).ok().map(|_| (port, claim))
    };
    (0..1000).find_map(|_| claim(10_000 + u16::from_le_bytes(random()) % 22_000)).expect("a free port")
}

impl KubeApiServer {
    /// The range that Services get their addresses from.
    pub const SERVICE_RANGE: &str = "10.96.0.0/16";

    pub async fn start() -> Self {
        Self::start_with(Vec::new()).await
    }

    /// In another network namespace. `enter` runs its further arguments there, as `nsenter` does.
    pub async fn start_in(enter: &Command) -> Self {
        Self::start_with([enter.get_program()].into_iter().chain(enter.get_args()).map(OsString::from).collect()).await
    }

    async fn start_with(enter: Vec<OsString>) -> Self {
        let dir = TempDir::with_prefix("outrigger-kube-").expect("a temporary directory");
        let [(port, first), (etcd_port, second), (peer_port, third)] = [(); 3].map(|()| free_port());
        let (ca, token) = (Authority::create("Kubernetes").expect("a CA"), random_hex::<24>());
        let issued = Authority::load(&ca.certificate, &ca.key)
            .and_then(|ca| ca.issue(None, &["127.0.0.1".into()], Duration::from_secs(86_400)))
            .expect("a certificate");
        let client = ClientConfig::builder_with_provider(tls::provider())
            .with_safe_default_protocol_versions()
            .expect("versions of TLS")
            .with_root_certificates(tls::roots(&ca.certificate).expect("a CA"))
            .with_no_client_auth();
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": format!("https://127.0.0.1:{port}"), "certificate-authority": "ca.pem"}}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        });
        let audit = json!({
            "apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"],
            "rules": [{"level": "Metadata", "userGroups": ["system:serviceaccounts"]}],
        });
        for (name, contents) in [
            ("audit.json", audit.to_string()),
            ("ca.pem", ca.certificate),
            ("tls.crt", issued.certificate),
            ("tls.key", issued.key),
            ("tokens.csv", format!("{token},admin,admin,system:masters\n")),
            ("kubeconfig", kubeconfig.to_string()),
        ] {
            fs::write(dir.path().join(name), contents).expect("a file");
        }

        let tls = Arc::new(client).into();
        let mut server = Self { processes: Vec::new(), enter, port, token, tls, dir, _claims: [first, second, third] };
        if !server.enter.is_empty() {
            server.launch("socat", &format!("UNIX-LISTEN:api.sock,fork TCP:127.0.0.1:{port},nodelay"));
        }
        let [etcd, peer] = [etcd_port, peer_port].map(|port| format!("http://127.0.0.1:{port}"));
        server.launch(
            "etcd",
            &format!(
                "--data-dir=etcd --listen-client-urls={etcd} --advertise-client-urls={etcd} --listen-peer-urls={peer}
                 --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}"
            ),
        );
        server.launch(
            "kube-apiserver",
            &format!(
                "--etcd-servers={etcd} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port}
                 --endpoint-reconciler-type=none --tls-cert-file=tls.crt --tls-private-key-file=tls.key
                 --token-auth-file=tokens.csv --authorization-mode=RBAC --allow-privileged
                 --audit-policy-file=audit.json --audit-log-path=audit.log
                 --service-account-key-file=tls.crt --service-account-signing-key-file=tls.key
                 --service-account-issuer=https://kubernetes.default.svc --service-cluster-ip-range={}",
                Self::SERVICE_RANGE
            ),
        );
        for path in ["/readyz", "/api/v1/namespaces/default/services/kubernetes"] {
            until("kube-apiserver is ready", async || {
                for process in &mut server.processes {
                    assert!(process.ended().is_none(), "{}", process.stderr());
                }
                server.send("GET", path, &Value::Null).await.is_ok_and(|reply| reply.status.is_success())
            })
            .await;
        }
        server
    }

    /// Adds kube-controller-manager, with only these controllers, such as `deployment-controller`.
    pub fn run_controllers(&mut self, controllers: &[&str]) {
        let flags = "--kubeconfig=kubeconfig --leader-elect=false --secure-port=0";
        self.launch("kube-controller-manager", &format!("{flags} --controllers={}", controllers.join(",")));
    }

    fn launch(&mut self, program: &str, flags: &str) {
        let mut command = self.command(program);
        self.processes.push(Process::start(command.current_dir(self.dir.path()).args(flags.split_whitespace())));
    }

    /// An administrator's.
    pub fn kubeconfig(&self) -> PathBuf {
        self.dir.path().join("kubeconfig")
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// Its own audit log, which has the requests of ServiceAccounts.
    pub fn audit_log(&self) -> Vec<Value> {
        let log = fs::read_to_string(self.dir.path().join("audit.log")).unwrap_or_default();
        log.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    /// A command that knows this cluster and no other, and runs in its network.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Self::tool_after(&self.enter, program);
        command.env("HOME", self.dir.path()).env("KUBECONFIG", self.kubeconfig());
        command
    }

    /// A command that knows no cluster. Its `PATH` starts with `outrigger`, and what `scripts/test` unpacked.
    pub fn tool(program: &str) -> Command {
        Self::tool_after(&[], program)
    }

    fn tool_after(enter: &[OsString], program: &str) -> Command {
        let outrigger = PathBuf::from(crate::outrigger().get_program());
        let built = outrigger.parent().expect("a directory");
        let inherited = std::env::var_os("PATH").unwrap_or_default();
        let own = [built.to_owned(), built.with_file_name("tools").join("bin")];
        let path: Vec<_> = own.into_iter().chain(std::env::split_paths(&inherited)).collect();
        assert!(path.iter().any(|dir| dir.join(program).is_file()), "{program} is missing; scripts/test installs it");
        let words = [enter, &[OsString::from(program)]].concat();
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        command.env_clear().env("PATH", std::env::join_paths(path).expect("a PATH")).stdin(Stdio::null());
        command
    }

    pub async fn kubectl(&self, arguments: &[&str]) -> Finished {
        Process::start(self.command("kubectl").args(arguments)).finish().await
    }

    /// One request, far cheaper than a kubectl. A PATCH is a JSON merge patch.
    pub async fn send(&self, method: &str, path: &str, body: &Value) -> anyhow::Result<Reply> {
        self.send_accepting("*/*", method, path, body).await
    }

    /// A collection as kubectl asks for it, with each whole object.
    pub async fn table(&self, path: &str) -> Value {
        let (accept, path) = ("application/json;as=Table;v=v1;g=meta.k8s.io", format!("{path}?includeObject=Object"));
        let reply = self.send_accepting(accept, "GET", &path, &Value::Null).await.expect("a reply");
        assert!(reply.status.is_success(), "GET {path}: {}", reply.text());
        serde_json::from_slice(&reply.body).expect("JSON")
    }

    async fn send_accepting(&self, accept: &str, method: &str, path: &str, body: &Value) -> anyhow::Result<Reply> {
        let request = http::Request::builder()
            .method(method)
            .uri(path)
            .header("host", "127.0.0.1")
            .header("accept", accept)
            .header("authorization", format!("Bearer {}", self.token))
            .header("content-type", if method == "PATCH" { "application/merge-patch+json" } else { "application/json" })
            .body(if body.is_null() { String::new() } else { body.to_string() })?;
        in_time("kube-apiserver's reply", async {
            let stream = if self.enter.is_empty() {
                let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).await?;
                stream.set_nodelay(true)?;
                Either::Left(stream)
            } else {
                Either::Right(UnixStream::connect(self.dir.path().join("api.sock")).await?)
            };
            let stream = self.tls.connect("127.0.0.1".try_into()?, stream).await?;
            let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
            let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
            let (parts, body) = sender.send_request(request).await?.into_parts();
            Ok(Reply { status: parts.status, headers: parts.headers, body: body.collect().await?.to_bytes() })
        })
        .await
    }

    /// The answer to a request that must succeed.
    pub async fn call(&self, method: &str, path: &str, body: &Value) -> Value {
        let reply = self.send(method, path, body).await.expect("a reply");
        assert!(reply.status.is_success(), "{method} {path}: {}", reply.text());
        serde_json::from_slice(&reply.body).expect("JSON")
    }

    /// The items of a collection, such as `/api/v1/pods`.
    pub async fn list(&self, path: &str) -> Vec<Value> {
        serde_json::from_value(self.call("GET", path, &Value::Null).await["items"].take()).expect("a list")
    }
}

impl Drop for KubeApiServer {
    /// A graceful stop waits up to a minute for open watches.
    fn drop(&mut self) {
        for process in &mut self.processes {
            if process.ended().is_none() {
                signal(process.pid(), Signal::SIGKILL);
            }
        }
    }
}
