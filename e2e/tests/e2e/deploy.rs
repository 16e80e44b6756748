//! A deployment that `init` wrote, and machines on networks that let little out.

use std::{
    fs,
    process::Command,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{Router, routing::get};
use outrigger_client::Kind;
use outrigger_e2e::{Finished, Origin, Process, SERVICES, Stack, outrigger, run_as_itself, until};
use outrigger_identity::authority::Authority;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use crate::manifest;

/// An address of the loopback network on which the ports of the `host` stack are free.
const ADDRESS: &str = "127.0.0.3";

struct Deployed {
    _services: [Process; 4],
    /// What `init` said to log in with.
    login: Vec<String>,
    /// Only for its PostgreSQL, and for its claim on some ports.
    host: Stack,
}

fn user(host: &Stack, arguments: &[&str]) -> Command {
    let token = fs::read_to_string(host.scratch("deployment/owner.token")).unwrap_or_default();
    let url = host.read("database-superuser.url").replace("/postgres?", "/second?");
    let mut command = outrigger();
    command.current_dir(host.scratch("")).args(arguments).env("XDG_CONFIG_HOME", host.scratch("config"));
    command.env("OUTRIGGER_DATABASE_URL", url.trim()).env("OUTRIGGER_TOKEN", token.trim());
    command
}

async fn finish(mut command: Command) -> Finished {
    Process::start(&mut command).finish().await
}

/// Tests may listen only on loopback, and on ports that no one else has.
fn moved(host: &Stack, text: &str) -> String {
    let ports = &serde_json::from_str::<serde_json::Value>(&host.read("ports.json")).unwrap()[0];
    let pairs =
        (0..4).flat_map(|index| [(7400 + index, &ports["grpc"][index]), (7490 + index, &ports["admin"][index])]);
    let text = text.replace("0.0.0.0:", "127.0.0.1:").replace("127.0.0.1:", &format!("{ADDRESS}:"));
    let pairs = pairs.chain([(7480, &ports["web"]), (7481, &ports["gateway"])]);
    pairs.fold(text, |text, (usual, free)| text.replace(&format!(":{usual}"), &format!(":{free}")))
}

async fn deploy(host: Stack, flags: &[&str]) -> Deployed {
    host.lend_postgres().await;
    let printed = finish(user(&host, &[&["init"], flags].concat())).await.ok();
    finish(user(&host, &["migrate", "--config", "deployment/migrate.toml"])).await.ok();
    let mut services = SERVICES.map(|service| {
        let config = host.scratch(&format!("deployment/{service}/config.toml"));
        fs::write(&config, moved(&host, &fs::read_to_string(&config).unwrap())).unwrap();
        Process::start(outrigger().args(["serve", service, "--config", &config]))
    });
    for service in &mut services {
        service.printed("admitting requests").await;
    }
    let login = moved(&host, &printed)
        .lines()
        .find_map(|line| Some(line.trim().strip_prefix("outrigger login")?.split_once(" <")?.0.to_owned()))
        .unwrap();
    Deployed {
        _services: services,
        login: format!("login {login}").split_whitespace().map(str::to_owned).collect(),
        host,
    }
}

#[tokio::test]
async fn init_writes_a_deployment_that_serves_and_never_overwrites_one() {
    let Deployed { host, login, .. } =
        &deploy(Stack::start_with(&["--no-agent"], &[]).await, &["--domain", ADDRESS]).await;
    let run = async |arguments: &[&str]| finish(user(host, arguments)).await;
    run(&["init", "--domain", ADDRESS]).await.failed(1, "holds a deployment already");
    run(&["init", "--domain", "other.example", "--renew"]).await.failed(1, "is for 127.0.0.3");
    run(&login.iter().map(String::as_str).collect::<Vec<_>>()).await.ok();
    let token = run(&["join-token", "create", "--cluster", "berlin"]).await.ok();
    let _agent = Process::start(
        user(host, &["agent", "--dir", "agent", "--name", "first", &run_as_itself()]).env("OUTRIGGER_JOIN", token),
    );
    assert_eq!(run(&["run", "--", "echo", "served"]).await.ok(), "served\n");
}

/// A CONNECT proxy that wants a password, and takes every name to `target`. Gives its URL, and what it was asked for.
async fn proxy(target: String) -> (String, Arc<Mutex<Vec<String>>>, JoinSet<()>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (url, asked, mut server) = (
        format!("http://user:pw@{}", listener.local_addr().unwrap()),
        Arc::new(Mutex::new(Vec::new())),
        JoinSet::new(),
    );
    let log = asked.clone();
    server.spawn(async move {
        let mut connections = JoinSet::new();
        while let Ok((stream, _)) = listener.accept().await {
            let (target, log) = (target.clone(), log.clone());
            connections.spawn(async move {
                let (mut stream, mut head) = (BufReader::new(stream), String::new());
                while !head.ends_with("\r\n\r\n") && stream.read_line(&mut head).await? > 0 {}
                if !head.contains("Basic dXNlcjpwdw==") {
                    return stream.write_all(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n").await;
                }
                log.lock().unwrap().push(head.split(' ').nth(1).unwrap().to_owned());
                let mut onward = TcpStream::connect(target).await?;
                stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
                tokio::io::copy_bidirectional(&mut stream, &mut onward).await.map(drop)
            });
        }
    });
    (url, asked, server)
}

#[tokio::test]
async fn everything_works_through_one_port_and_a_connect_proxy_with_the_users_own_certificate() {
    let host = Stack::start_with(&["--no-agent"], &[]).await;
    let ca = Authority::create("public").unwrap();
    let names = ["outrigger.test".into(), "gateway.outrigger.test".into()];
    let own =
        Authority::load(&ca.certificate, &ca.key).unwrap().issue(None, &names, Duration::from_secs(3600)).unwrap();
    let [public, certificate, key] =
        [("public.pem", &ca.certificate), ("own.crt", &own.certificate), ("own.key", &own.key)]
            .map(|(name, pem)| host.write(name, pem));
    let port = serde_json::from_str::<serde_json::Value>(&host.read("ports.json")).unwrap()[1].to_string();
    let site = ["init", "--domain", "outrigger.test", "--shared-port", &port, "--host", ADDRESS];
    finish(user(&host, &[&site[..], &["--web-cert", &public, "--web-key", &key]].concat()))
        .await
        .failed(1, "the certificate and its key");
    let flags = [
        &site[1..],
        &["--web-cert", &certificate, "--web-key", &key, "--gateway-cert", &certificate, "--gateway-key", &key],
    ]
    .concat();
    let Deployed { host, login, .. } = &deploy(host, &flags).await;

    let config =
        host.write("router.conf", moved(host, &fs::read_to_string(host.scratch("deployment/router.conf")).unwrap()));
    let globals = format!("daemon off; master_process off; pid {};", host.scratch("router.pid"));
    let mut router = Process::start(Command::new("nginx").args(["-e", "stderr", "-g", &globals, "-c", &config]));
    let address = format!("{ADDRESS}:{port}");
    until("the router listens", async || {
        TcpStream::connect(&address).await.is_ok() || router.ended().is_some_and(|_| panic!("{}", router.stderr()))
    })
    .await;
    // These names exist only at the proxy, so nothing can get to the router without it.
    let (proxy, asked, _server) = proxy(address).await;
    let behind = |arguments: &[&str]| {
        let mut command = user(host, arguments);
        command.env("HTTPS_PROXY", &proxy);
        command
    };

    let mut login = behind(&login.iter().map(String::as_str).collect::<Vec<_>>());
    let refused = Process::start(login.env("HTTPS_PROXY", proxy.replace("pw", "hunter2"))).finish().await;
    assert!(
        refused.stderr.contains("proxy authorization required") && !refused.stderr.contains("hunter2"),
        "{}",
        refused.stderr
    );
    Process::start(login.env("HTTPS_PROXY", &proxy)).finish().await.ok();
    let token = host.write("token", finish(behind(&["join-token", "create", "--cluster", "berlin"])).await.ok());
    let _agent = Process::start(&mut behind(&[
        "agent",
        "--dir",
        "agent",
        "--name",
        "first",
        "--join-file",
        &token,
        &run_as_itself(),
    ]));
    assert_eq!(finish(behind(&["run", "--", "echo", "routed"])).await.ok(), "routed\n");

    let origin = Origin::serve(Router::new().fallback(get("tunnelled"))).await;
    let provider =
        host.write("provider.yaml", manifest("Provider", "name: web", &format!("url: '{}', public: true", origin.url)));
    finish(behind(&["apply", "-f", &provider])).await.ok();
    finish(behind(&["wait", "provider", "web", "--for", "phase=Ready"])).await.ok();
    let mut curl = Command::new("curl");
    curl.args([
        "-sS",
        "--cacert",
        &public,
        "--proxy",
        &proxy,
        &format!("https://gateway.outrigger.test:{port}/p/web/"),
    ]);
    assert_eq!(finish(curl).await.ok(), "tunnelled");
    let mut asked = asked.lock().unwrap().clone();
    asked.retain(|target| !target.starts_with("watch."));
    asked.sort();
    asked.dedup();
    assert_eq!(
        asked,
        ["control.", "gateway.", "node-edge.", "", "worker-ingress."]
            .map(|name| format!("{name}outrigger.test:{port}"))
    );
}

#[tokio::test]
async fn install_joins_and_writes_a_unit_whose_command_runs_the_agent() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let (token, dir, unit) =
        (stack.join_token("berlin").await, stack.scratch("the agent"), stack.scratch("agent.service"));
    let mut install = stack.command(&[
        "agent",
        "install",
        "--dir",
        &dir,
        "--name",
        "m",
        "--slots",
        "7",
        "--roles",
        "worker",
        "--allow",
        "[::1]:*",
        "--unit",
        &unit,
        "--no-start",
    ]);
    install.env("OUTRIGGER_JOIN", &token).env("HTTPS_PROXY", "http://user:hunter2@proxy.invalid:1");
    finish(install).await.ok();
    let first = fs::read_to_string(&unit).unwrap();
    stack.cli(&["agent", "install", "--dir", &dir, "--unit", &unit, "--no-start"]).await.ok();
    assert_eq!(fs::read_to_string(&unit).unwrap(), first, "installing again has changed the agent's flags");
    let unit = fs::read_to_string(unit).unwrap();
    assert!(unit.contains("\nOOMPolicy=continue\n"), "a job that is killed for its memory would stop them all");
    assert!(
        !unit.contains("otj_")
            && !unit.contains("hunter2")
            && fs::read_to_string(format!("{dir}/environment")).unwrap().contains("hunter2"),
        "{unit}"
    );

    let words = shlex::split(unit.lines().find_map(|line| line.strip_prefix("ExecStart=")).unwrap()).unwrap();
    let _agent = Process::start(Command::new(&words[0]).args(&words[1..]));
    assert_eq!(stack.reaches(Kind::Machine, "m", "Online").await.status["worker"]["slots"], 7);
}
