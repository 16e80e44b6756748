//! `outrigger server`: everything through one port, as curl and a real agent see it.

mod acme;
mod lifetime;

use std::{fs, net::TcpListener, process::Command};

use axum::{Router, http::HeaderMap, routing::get};
use outrigger_e2e::{Finished, Origin, Process, outrigger, own_address, run_as_itself, sha256_hex, until};
use outrigger_identity::authority::{Authority, SERVICE_LIFETIME};
use tempfile::TempDir;

use crate::manifest;

/// Every name below `localhost` is loopback.
const DOMAIN: &str = "fleet.localhost";

struct Site {
    port: u16,
    home: TempDir,
}

async fn finish(command: &mut Command) -> Finished {
    Process::start(command).finish().await
}

impl Site {
    /// Each test gives its own port, which is above those that stacks choose and below those that the kernel does.
    fn on(port: u16) -> Self {
        Self { port, home: TempDir::with_prefix("outrigger-server-").unwrap() }
    }

    fn path(&self, name: &str) -> String {
        self.home.path().join(name).display().to_string()
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        fs::write(self.path(name), contents).unwrap();
        self.path(name)
    }

    fn url(&self, prefix: &str, path: &str) -> String {
        format!("https://{prefix}{DOMAIN}:{}{path}", self.port)
    }

    /// With the flags of a first start.
    fn server(&self) -> Command {
        let mut command = outrigger();
        command.args(["server", "--dir", &self.path("server"), "--domain", DOMAIN]);
        command.arg(format!("--listen=127.0.0.1:{}", self.port));
        command
    }

    async fn start(command: &mut Command) -> Process {
        let mut server = Process::start(command);
        server.printed("Outrigger is ready").await;
        server
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = outrigger();
        command.env("OUTRIGGER_CONFIG", self.path("server/cli.toml")).args(arguments);
        command
    }

    async fn cli(&self, arguments: &[&str]) -> Finished {
        finish(&mut self.command(arguments)).await
    }

    async fn agent(&self) -> Process {
        let token = self.write("join", self.cli(&["join-token", "create", "--cluster", "berlin"]).await.ok());
        let flags = ["agent", "--dir", &self.path("agent"), "--name", "first", "--join-file", &token, &run_as_itself()];
        let mut agent = Process::start(outrigger().args(flags));
        agent.printed("the node is connected").await;
        agent
    }

    /// A public provider, which answers with the caller's address.
    async fn provider(&self, name: &str) -> Origin {
        let caller = async |headers: HeaderMap| headers["x-forwarded-for"].to_str().unwrap().to_owned();
        let origin = Origin::serve(Router::new().route("/", get(caller))).await;
        let spec = format!("url: '{}', public: true, placement: {{machine: first}}", origin.url);
        self.cli(&["apply", "-f", &self.write("provider.yaml", manifest("Provider", &format!("name: {name}"), &spec))])
            .await
            .ok();
        origin
    }

    async fn curl(&self, ca: &str, arguments: &[&str]) -> Finished {
        finish(Command::new("curl").args(["-4fsS", "--noproxy", "*", "--cacert", &self.path(ca)]).args(arguments)).await
    }
}

#[tokio::test]
async fn one_port_serves_all_and_each_service_sees_the_real_caller() {
    let (site, [caller, balancer]) = (Site::on(32_101), [own_address(), own_address()]);
    let held = TcpListener::bind(("127.0.0.1", site.port)).unwrap();
    finish(&mut site.server()).await.failed(1, "port 32101 is in use; stop what listens there");
    drop(held);
    let _server = Site::start(site.server().args(["--proxies", &balancer])).await;
    finish(&mut site.server()).await.failed(1, "is running in");

    let (_agent, _origin) = (site.agent().await, site.provider("app").await);
    let mut login = outrigger();
    let hash = outrigger_identity::join::fingerprint(&fs::read_to_string(site.path("server/ca.pem")).unwrap()).unwrap();
    login.args(["login", &site.url("", ""), "--ca-sha256", &hash]).env("XDG_CONFIG_HOME", site.path("config"));
    finish(login.stdin(fs::File::open(site.path("server/owner.token")).unwrap())).await.ok();
    let remote =
        |arguments: &[&str]| Process::start(outrigger().args(arguments).env("XDG_CONFIG_HOME", site.path("config")));
    assert_eq!(remote(&["run", "--", "echo", "served"]).finish().await.ok(), "served\n");
    remote(&["watch", "machines"]).printed("first").await;

    let (app, ca) = (site.url("app.", "/"), "server/ca.pem");
    until("the provider is served", async || site.curl(ca, &[&app]).await.code == Some(0)).await;
    assert_eq!(site.curl(ca, &["--interface", &caller, &app]).await.ok(), caller);
    assert!(site.curl(ca, &["--interface", &caller, "--haproxy-protocol", &app]).await.code != Some(0));
    // nginx connects from the balancer's address, and names its own caller.
    let front = own_address();
    let config = format!(
        "include /etc/nginx/modules-enabled/*.conf; daemon off; master_process off; pid {}; events {{}}
         stream {{ server {{ listen {front}:32100; proxy_bind {balancer}; proxy_protocol on; proxy_pass 127.0.0.1:{}; }} }}",
        site.path("nginx.pid"),
        site.port
    );
    let _nginx = Process::start(Command::new("nginx").args(["-e", "stderr", "-c", &site.write("nginx.conf", config)]));
    let through = ["--interface", &caller, "--connect-to", &format!("::{front}:32100"), &app];
    until("nginx listens", async || site.curl(ca, &through).await.code != Some(7)).await;
    assert_eq!(site.curl(ca, &through).await.ok(), caller);
    site.curl(ca, &[&app.replace("https", "http")]).await.failed(22, "400");

    let report = site.cli(&["doctor"]).await.ok();
    assert!(report.contains("all four are ready") && report.contains("browsers will warn"), "{report}");
    let mut late = Command::new("faketime");
    let late =
        finish(late.args(["-f", "-3d"]).arg(outrigger().get_program()).args(["doctor", "--dir", &site.path("agent")]))
            .await;
    assert!(
        late.code == Some(1) && String::from_utf8_lossy(&late.stdout).contains("s behind the server's"),
        "{late:?}"
    );

    hands_out_its_agent(&site).await;
    shows_a_certificate_of_ones_own(&site).await;
}

async fn hands_out_its_agent(site: &Site) {
    let line = site.cli(&["join-token", "create", "--cluster", "berlin", "--print-command"]).await.ok();
    let digest =
        site.cli(&["release", "list", "-o", "json"]).await.json()["items"][0]["digest"].as_str().unwrap().to_owned();
    assert!(line.starts_with("echo otj_") && line.contains(&digest) && line.lines().count() == 1, "{line}");
    let mut program = site.curl("server/ca.pem", &[&site.url("", &format!("/agent/{digest}"))]).await.stdout;
    assert_eq!(sha256_hex(&program), digest);

    // The same agent, as it would be for the other architecture.
    program[18] ^= 62 ^ 183;
    let (file, stranger) = (site.write("other-agent", &program), site.write("stranger.key", "01".repeat(32)));
    site.cli(&["release", "add", &file, "--key", &stranger]).await.failed(1, "release key did not sign it");
    let uploaded = site.url("", &format!("/agent/{}", sha256_hex(&program)));
    site.curl("server/ca.pem", &[&uploaded]).await.failed(22, "404");
    site.cli(&["release", "add", &stranger]).await.failed(1, "not a Linux program");
    assert!(site.cli(&["release", "add", &file]).await.ok().contains("added"));
    let line = site.cli(&["join-token", "create", "--cluster", "berlin", "--print-command"]).await.ok();
    assert!(line.contains("x86_64) d=") && line.contains("aarch64) d="), "{line}");
    site.cli(&["release", "delete", &sha256_hex(&program)[..12]]).await.ok();
    site.curl("server/ca.pem", &[&uploaded]).await.failed(22, "404");
}

async fn shows_a_certificate_of_ones_own(site: &Site) {
    let ca = Authority::create("own").unwrap();
    let names = [DOMAIN.into(), format!("*.{DOMAIN}")];
    let own = Authority::load(&ca.certificate, &ca.key).unwrap().issue(None, &names, SERVICE_LIFETIME).unwrap();
    site.write("own-ca.pem", ca.certificate);
    let (certificate, key) = (site.write("own.pem", own.certificate), site.write("own.key", own.key));
    let flags = ["--web-cert", &certificate, "--web-key", &key, "--gateway-cert", &certificate, "--gateway-key", &key];
    site.cli(&[&["init", "--renew", "--domain", DOMAIN, "--dir", &site.path("server")], &flags[..]].concat())
        .await
        .ok();
    for (prefix, other) in [("", "app."), ("app.", "")] {
        let url = site.url(prefix, "/");
        until("it is shown", async || site.curl("own-ca.pem", &[&url]).await.code == Some(0)).await;
        // As a browser does, which reuses a connection for every name of its certificate.
        site.curl("own-ca.pem", &["--http2", "-H", &format!("Host: {other}{DOMAIN}"), &url]).await.failed(22, "421");
    }
    assert_eq!(site.cli(&["run", "--", "echo", "still"]).await.ok(), "still\n");
}
