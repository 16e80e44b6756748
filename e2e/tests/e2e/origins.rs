//! A header that the gateway sets replaces the one that came, and an origin works as it really is.

use std::{convert::Infallible, process::Command};

use axum::{
    Router,
    body::Body,
    extract::Request,
    response::IntoResponse,
    routing::{get, post},
};
use futures::{StreamExt, stream};
use http::{HeaderMap, StatusCode, Uri};
use http_body_util::BodyExt;
use outrigger_e2e::{Impostor, Origin, Process, Stack, eventually, in_time, send, until};
use outrigger_identity::authority::KeyedCertificate;
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_util::task::AbortOnDropHandle;

use crate::gateway::{open, provide};

const TEXT: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"a\"}}]}\n\n";
const FINISH: &str = "data: {\"choices\":[{\"delta\":{},\"finish_reason\":\"stop\"}]}\n\n";

/// It answers each connection's first head with fixed bytes and then that head, and echoes the rest.
pub struct RawOrigin {
    pub url: String,
    _server: AbortOnDropHandle<()>,
}

async fn read_head(stream: &mut BufReader<TcpStream>) -> std::io::Result<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") && stream.read_line(&mut head).await? > 0 {}
    Ok(head)
}

impl RawOrigin {
    pub async fn answering(reply: &'static str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let server = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                connections.spawn(async move {
                    let mut stream = BufReader::new(stream);
                    let head = read_head(&mut stream).await?;
                    stream.write_all([reply, &head].concat().as_bytes()).await?;
                    let (mut from, mut to) = tokio::io::split(stream);
                    tokio::io::copy(&mut from, &mut to).await
                });
            }
        });
        Self { url, _server: AbortOnDropHandle::new(server) }
    }
}

/// Asks the gateway for an upgrade, and gives the head of its reply and the connection.
pub async fn upgrade(stack: &Stack, path: &str, protocol: &str) -> (String, BufReader<TcpStream>) {
    let mut stream = BufReader::new(TcpStream::connect(&stack.fact("/gateway")["http://".len()..]).await.unwrap());
    let token = stack.fact("/gatewayToken");
    let request = format!(
        "GET {path} HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {token}\r\nconnection: Upgrade\r\nupgrade: {protocol}\r\n\r\n"
    );
    stream.write_all(request.as_bytes()).await.unwrap();
    (in_time("a reply", read_head(&mut stream)).await.unwrap(), stream)
}

#[tokio::test]
async fn a_redirect_has_one_location_and_it_leads_through_the_gateway() {
    let stack = Stack::start().await;
    let redirect = async |uri: Uri, headers: HeaderMap| {
        let location = uri.query().unwrap().replace("HOST", headers["host"].to_str().unwrap());
        (StatusCode::FOUND, [("location", location)])
    };
    let origin = Origin::serve(Router::new().fallback(redirect)).await;
    provide(&stack, "root", &origin.url, "").await;
    provide(&stack, "app", &format!("{}/app", origin.url), "").await;
    for (name, location) in [("root", "http://HOST/login"), ("app", "http://HOST/app/login"), ("app", "/app/login")] {
        let reply = send(stack.request("GET", &format!("/p/{name}/?{location}")), "").await.unwrap();
        assert_eq!(reply.headers.get_all("location").iter().collect::<Vec<_>>(), [&format!("/p/{name}/login")]);
    }
}

#[tokio::test]
async fn a_caller_cannot_add_to_the_headers_that_the_gateway_sets() {
    let stack = Stack::start().await;
    let origin = Origin::serve(Router::new().fallback(async |headers: HeaderMap| format!("{headers:?}"))).await;
    stack.set_secret("key", "the-origins-key").await;
    provide(&stack, "web", &origin.url, "upstreamTokenSecretRef: key, public: true").await;
    let claims = ["authorization", "x-api-key", "x-real-ip", "x_forwarded_for", "x-forwarded-for", "forwarded"];
    let request = http::Request::get(stack.fact("/gateway") + "/p/web/").header("anthropic-version", "2023-06-01");
    let seen =
        send(claims.iter().fold(request, |request, name| request.header(*name, "forged")), "").await.unwrap().text();
    assert!(seen.contains("Bearer the-origins-key") && !seen.contains("forged"), "{seen}");
}

/// As most guides make one: it says that it is a CA, and has its name only as the common name.
pub async fn self_signed(stack: &Stack, name: &str) -> KeyedCertificate {
    let (certificate, key) = (stack.scratch(&format!("{name}.crt")), stack.scratch(&format!("{name}.key")));
    let mut openssl = Command::new("openssl");
    openssl.args(["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]);
    Process::start(openssl.args(["-out", &certificate, "-keyout", &key])).finish().await.ok();
    let [certificate, key] = [certificate, key].map(|file| std::fs::read_to_string(file).unwrap());
    KeyedCertificate { certificate, key }
}

#[tokio::test]
async fn a_self_signed_certificate_is_trusted_when_it_is_given_as_its_own_ca() {
    let stack = Stack::start().await;
    let (own, other) = (self_signed(&stack, "own").await, self_signed(&stack, "other").await);
    let mut origin = Impostor::bind().await;
    origin.serve_web(&own, Router::new().fallback(get("served")));
    let by_address = format!("https://{}", origin.address);
    let url = by_address.replace("127.0.0.1", "localhost");
    for (name, url, ca, status) in
        [("own", &url, &own, 200), ("other", &url, &other, 502), ("misnamed", &by_address, &own, 502)]
    {
        provide(&stack, name, url, &format!("ca: {:?}", ca.certificate)).await;
        let reply = send(stack.request("GET", &format!("/p/{name}/")), "").await.unwrap();
        assert_eq!(reply.status, status, "{name}: {}", reply.text());
    }

    let (admin, _connection) = stack.sql("database-superuser.url").await;
    std::fs::write(stack.path("postgres/tls.pem"), own.certificate + &own.key).unwrap();
    admin.batch_execute("SELECT pg_reload_conf()").await.unwrap();
    let server = stack.read("database-superuser.url").split('?').next().unwrap().replace("127.0.0.1", "localhost");
    let connects = async |ca: &str| {
        let url = format!("{server}?sslmode=verify-full&sslrootcert={}", stack.scratch(ca));
        outrigger_db::Target::parse(&url, None).unwrap().connect().await.is_ok()
    };
    until("PostgreSQL is trusted by its own certificate", async || connects("own.crt").await).await;
    assert!(!connects("other.crt").await);
}

#[tokio::test]
async fn an_origin_that_refuses_stream_options_still_streams() {
    let stack = Stack::start().await;
    let strict = async |body: String| match body.contains("stream_options") {
        true => (StatusCode::UNPROCESSABLE_ENTITY, "extra inputs are not permitted").into_response(),
        false => ([("content-type", "text/event-stream")], TEXT).into_response(),
    };
    let origin = Origin::serve(Router::new().fallback(post(strict))).await;
    provide(&stack, "strict", &origin.url, "models: [m]").await;
    let ask = async |body: serde_json::Value| {
        send(stack.request("POST", "/v1/chat/completions"), body.to_string()).await.unwrap()
    };
    assert_eq!(ask(json!({"model": "m", "stream": true})).await.text(), TEXT);
    assert_eq!(ask(json!({"model": "m", "stream": true, "stream_options": {"include_usage": true}})).await.status, 422);
}

#[tokio::test]
async fn a_model_origins_url_may_end_in_any_version() {
    let stack = Stack::start().await;
    let models = get(json!({"data": [{"id": "m"}]}).to_string());
    let origin =
        Origin::serve(Router::new().route("/api/v3/models", models).fallback(async |uri: Uri| uri.to_string())).await;
    provide(&stack, "named", &format!("{}/v3", origin.url), "models: [named]").await;
    let path = async |model: &str| {
        send(stack.request("POST", "/v1/chat/completions"), json!({"model": model}).to_string()).await.unwrap().text()
    };
    assert_eq!(path("named").await, "/v3/chat/completions");
    provide(&stack, "found", &format!("{}/api/v3/", origin.url), "models: auto").await;
    assert_eq!(path("m").await, "/api/v3/chat/completions");
}

#[tokio::test]
async fn any_upgrade_passes() {
    let stack = Stack::start().await;
    let origin = RawOrigin::answering("HTTP/1.1 101 OK\r\nconnection: upgrade\r\nupgrade: SPDY/3.1\r\n\r\n").await;
    provide(&stack, "kube", &origin.url, "").await;
    let (head, mut stream) = upgrade(&stack, "/p/kube/exec", "SPDY/3.1").await;
    assert!(head.starts_with("HTTP/1.1 101") && head.matches("upgrade: SPDY/3.1").count() == 1, "{head}");
    assert!(read_head(&mut stream).await.unwrap().contains("upgrade: SPDY/3.1"));
    stream.write_all(b"x").await.unwrap();
    assert_eq!(in_time("the echo", stream.read_u8()).await.unwrap(), b'x');
}

#[tokio::test]
async fn a_stray_line_in_a_replys_head_is_skipped() {
    let stack = Stack::start().await;
    let origin =
        RawOrigin::answering("HTTP/1.1 200 OK\r\nCamera is ready\r\ncontent-length: 3\r\nconnection: close\r\n\r\n")
            .await;
    provide(&stack, "camera", &origin.url, "").await;
    assert_eq!(send(stack.request("GET", "/p/camera/"), "").await.unwrap().text(), "GET");
}

#[tokio::test]
async fn a_page_of_any_origin_may_call_the_model_routes_with_a_token_and_no_cookie() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let preflight = http::Request::options(stack.fact("/gateway") + "/v1/chat/completions")
        .header("origin", "https://app.example")
        .header("access-control-request-method", "POST")
        .header("access-control-request-headers", "authorization,content-type");
    let allowed = send(preflight, "").await.unwrap();
    assert_eq!(allowed.status, 204);
    assert_eq!(allowed.headers["access-control-allow-headers"], "authorization,content-type");
    for reply in [allowed, send(stack.request("GET", "/v1/models"), "").await.unwrap()] {
        assert_eq!(reply.headers["access-control-allow-origin"], "*");
        assert!(!reply.headers.contains_key("access-control-allow-credentials"));
    }
}

#[tokio::test]
async fn a_caller_who_leaves_at_the_finish_reason_is_counted_for_what_it_was_sent() {
    let stack = Stack::start().await;
    let complete = async |_: Request| {
        let events = stream::iter([TEXT, TEXT, TEXT, FINISH].map(Ok::<_, Infallible>)).chain(stream::pending());
        ([("content-type", "text/event-stream")], Body::from_stream(events))
    };
    let origin = Origin::serve(Router::new().fallback(post(complete))).await;
    provide(&stack, "llm", &origin.url, "models: [m]").await;
    let prompt = json!({"model": "m", "stream": true}).to_string();
    let mut reply = open(stack.request("POST", "/v1/chat/completions"), prompt.into()).await;
    while !String::from_utf8_lossy(reply.frame().await.unwrap().unwrap().data_ref().unwrap()).contains("stop") {}
    drop(reply);
    let total = eventually("it is counted", async || stack.client.usage("model", None).await.unwrap().pop()).await;
    assert!(total.output_tokens == 3 && total.input_tokens > 0, "{total:?}");
}

#[tokio::test]
async fn every_connection_of_an_idle_forward_is_kept_alive() {
    let (stack, origin) = (Stack::start().await, RawOrigin::answering("").await);
    provide(&stack, "db", &origin.url.replace("http:", "tcp:"), "").await;
    let mut forward = stack.spawn(&["forward", "db", "0"]);
    forward.printed("127.0.0.1:").await;
    let printed = forward.stdout() + &forward.stderr();
    let port: String = printed.split("127.0.0.1:").nth(1).unwrap().chars().take_while(char::is_ascii_digit).collect();
    let mut local = BufReader::new(TcpStream::connect(format!("127.0.0.1:{port}")).await.unwrap());
    local.write_all(b"\r\n\r\n").await.unwrap();
    in_time("the echo", read_head(&mut local)).await.unwrap();

    let (gateway, origin) = (stack.fact("/gateway").replace("http://", ""), origin.url.replace("http://", ""));
    for end in [["dst", &gateway], ["src", &gateway], ["dst", &origin]] {
        until(&format!("{end:?} has a keepalive of 30 s"), async || {
            let listed = Process::start(Command::new("ss").args(["-Htno", "state", "established"]).args(end))
                .finish()
                .await
                .ok();
            listed
                .split_once("timer:(keepalive,")
                .and_then(|(_, rest)| rest.split_once("sec")?.0.parse().ok())
                .is_some_and(|left: u32| left <= 30)
        })
        .await;
    }
}
