//! gRPC, HTTP/2, unix sockets, UDP, public ports and git, with their own clients.

use std::{io::Write, process::Command};

use axum::{Router, extract::Request};
use outrigger_client::Kind;
use outrigger_e2e::{Finished, Impostor, Origin, Process, Stack, own_address, send, until};
use tokio::net::TcpStream;

use crate::{gateway::provide, manifest, origins::self_signed};

async fn run(program: &str, arguments: &[&str]) -> Finished {
    Process::start(Command::new(program).args(arguments)).finish().await
}

#[tokio::test]
async fn grpcurl_streams_both_ways() {
    let reflection = tonic_reflection::server::Builder::configure()
        .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET);
    let services = tonic::service::Routes::new(reflection.build_v1().unwrap());
    let services = services.add_service(tonic_health::server::health_reporter().1);
    let (stack, origin) = (Stack::start().await, Origin::serve(services.into_axum_router()).await);
    provide(&stack, "api", &origin.url.replace("http", "h2c"), "").await;
    let grpcurl = |token: &str, data: &str, method: &str| {
        let mut grpcurl = Command::new("grpcurl");
        grpcurl.args([
            "-plaintext",
            "-authority",
            "api.localhost",
            "-expand-headers",
            "-H",
            "authorization: Bearer ${T}",
        ]);
        grpcurl.args(["-d", data, &stack.fact("/gateway")["http://".len()..], method]).env("T", token);
        grpcurl
    };
    let (token, check) = (stack.fact("/gatewayToken"), "grpc.health.v1.Health/Check");

    // Each answer comes while the requests go on.
    let (questions, mut asks) = std::io::pipe().unwrap();
    let mut both = Process::start(
        grpcurl(&token, "@", "grpc.reflection.v1.ServerReflection/ServerReflectionInfo").stdin(questions),
    );
    for host in ["first", "second"] {
        writeln!(asks, r#"{{"host": "{host}", "listServices": ""}}"#).unwrap();
        both.printed(&format!(r#""validHost": "{host}""#)).await;
    }
    drop(asks);
    assert_eq!(both.finish().await.ok().matches("grpc.health.v1.Health").count(), 2);

    assert!(Process::start(&mut grpcurl(&token, "{}", check)).finish().await.ok().contains("SERVING"));
    Process::start(&mut grpcurl(&token, r#"{"service": "none"}"#, check)).finish().await.failed(69, "NotFound");
    Process::start(&mut grpcurl("wrong", "{}", check)).finish().await.failed(1, "Unauthenticated");
}

#[tokio::test]
async fn https_negotiates_http2_and_a_unix_socket_must_be_allowed() {
    let stack = Stack::start().await;
    let router =
        Router::new().fallback(async |request: Request| format!("{:?} {}", request.version(), request.uri().path()));
    let (keys, mut tls) = (self_signed(&stack, "own").await, Impostor::bind().await);
    tls.serve_web(&keys, router.clone());
    let url = format!("https://{}", tls.address.replace("127.0.0.1", "localhost"));
    provide(&stack, "tls", &url, &format!("ca: {:?}", keys.certificate)).await;
    let get = async |path| send(stack.request("GET", path), "").await.unwrap().text();
    assert_eq!(get("/p/tls/a").await, "HTTP/2.0 /a");

    let origin = Origin::at_socket(&stack.scratch("app.sock"), move |_| router.clone());
    let _agent = stack.agent("allows", &["--allow", &origin.url]).await;
    provide(&stack, "socket", &origin.url, "placement: {machine: allows}").await;
    assert_eq!(get("/p/socket/b").await, "HTTP/1.1 /b");
    for (name, url, machine) in
        [("by-default", &*origin.url, "local"), ("beside", &(origin.url.clone() + "2"), "allows")]
    {
        let spec = format!("url: '{url}', placement: {{machine: {machine}}}");
        stack.apply(&manifest("Provider", &format!("name: {name}"), &spec)).await.ok();
        until("it is refused", async || stack.get(Kind::Provider, name).await.status.to_string().contains("--allow"))
            .await;
        assert_eq!(send(stack.request("GET", &format!("/p/{name}/")), "").await.unwrap().status, 503);
    }
}

#[tokio::test]
async fn dig_resolves_through_a_udp_provider_and_psql_connects_to_a_public_port() {
    let (edge, office) = (own_address(), own_address());
    let stack = Stack::start_with(&[], &[("NODE_EDGE__PROVIDER_PORTS__ADDRESS", &edge)]).await;
    let flags = format!(
        "--no-daemon --conf-file=/dev/null --no-resolv --no-hosts --bind-interfaces --listen-address={office} --port=15353 \
         --edns-packet-max=4096 --address=/printer.office/192.0.2.7 --txt-record=long.office{}",
        format!(",{}", "x".repeat(200)).repeat(4)
    );
    let mut dnsmasq = Process::start(Command::new("dnsmasq").args(flags.split(' ')));
    dnsmasq.printed("started").await;
    provide(&stack, "dns", &format!("udp://{office}:15353"), "publicPort: 15353").await;
    let mut forward = stack.spawn(&["forward", "dns", "0"]);
    forward.printed("(UDP)").await;
    let said = forward.stdout() + &forward.stderr();
    let local = said.split_once("127.0.0.1:").unwrap().1.split(' ').next().unwrap();
    for (host, port) in [("127.0.0.1", local), (&edge, "15353")] {
        let dig = async |name, kind| {
            run(
                "dig",
                &["-r", "+short", "+notcp", "+ignore", "+timeout=30", &format!("@{host}"), "-p", port, name, kind],
            )
            .await
            .ok()
        };
        assert_eq!(dig("printer.office", "A").await, "192.0.2.7\n");
        assert_eq!(dig("long.office", "TXT").await.matches('x').count(), 800);
    }

    assert_eq!(stack.metric("node-edge", "gateway_slots_in_use").await, 0.0, "a drain would wait for these flows");

    let mut database = url::Url::parse(stack.read("database-superuser.url").trim()).unwrap();
    let origin = format!("tcp://127.0.0.1:{}", database.port().unwrap());
    provide(&stack, "db", &origin, "publicPort: 15353").await;
    database.set_host(Some(&edge)).unwrap();
    database.set_port(Some(15_353)).unwrap();
    database.set_query(None);
    assert_eq!(run("psql", &["-XAt", "-c", "SELECT 6 * 7", database.as_str()]).await.ok(), "42\n");

    let open = TcpStream::connect((&*edge, 15_353)).await.unwrap();
    provide(&stack, "db", &origin, "").await;
    until("the port is closed", async || TcpStream::connect((&*edge, 15_353)).await.is_err()).await;
    until("its connection has ended", async || {
        open.try_read(&mut [0]).map_or_else(|error| error.kind() != std::io::ErrorKind::WouldBlock, |read| read == 0)
    })
    .await;
}

#[tokio::test]
async fn git_clones_with_a_token_as_its_password() {
    let stack = Stack::start().await;
    let (repository, clone) = (stack.scratch("repository"), stack.scratch("clone"));
    let script = "git init -q $0 && cd $0 && echo kept >file && git add file && \
        git -c user.name=Test -c user.email=test@example.com commit -qm First && git update-server-info";
    run("sh", &["-c", script, &repository]).await.ok();
    let file = async move |request: Request| {
        assert!(!request.headers().contains_key("authorization"));
        std::fs::read(format!("{repository}/.git{}", request.uri().path())).map_err(|_| http::StatusCode::NOT_FOUND)
    };
    let origin = Origin::serve(Router::new().fallback(file)).await;
    provide(&stack, "git", &origin.url, "").await;
    let git = async |token: &str| {
        let helper = "credential.helper=!f() { echo username=any; echo password=$T; }; f";
        let mut git = Command::new("git");
        git.args(["-c", helper, "-c", "http.proxy=", "clone", &(stack.fact("/gateway") + "/p/git/"), &clone]);
        Process::start(git.env("T", token)).finish().await
    };
    git("wrong").await.failed(128, "Authentication failed");
    git(&stack.fact("/gatewayToken")).await.ok();
    assert_eq!(std::fs::read_to_string(clone + "/file").unwrap(), "kept\n");
}
