//! Providers on their own hosts: browsers, HTTP/2 and TLS.

use std::{process::Command, time::Duration};

use axum::{Router, body::Body, extract::Request, routing::get};
use http_body_util::BodyExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use nix::sys::signal::Signal;
use outrigger_client::Kind;
use outrigger_e2e::{Impostor, Origin, Process, Stack, send, signal, until};
use outrigger_identity::authority::Authority;

use crate::{gateway::provide, manifest};

async fn describe(request: Request) -> String {
    format!("{} {:?}", request.uri(), request.headers())
}

#[tokio::test]
async fn a_link_signs_a_browser_in_once_to_one_provider() {
    let (stack, origin) = (Stack::start().await, Origin::serve(Router::new().fallback(describe)).await);
    for name in ["app", "other"] {
        provide(&stack, name, &origin.url, "hostHeader: preserve").await;
    }
    let (link, jar) = (stack.cli(&["open", "app"]).await.ok(), stack.scratch("cookies"));
    let curl = async |arguments: &[&str]| {
        Process::start(Command::new("curl").args(["-sSi", "--noproxy", "*", "-b", &jar, "-c", &jar]).args(arguments))
            .finish()
            .await
            .ok()
    };
    let home = link.split("/.outrigger").next().unwrap();
    assert!(home.starts_with("http://app.localhost:") && curl(&[home]).await.starts_with("HTTP/1.1 401"));
    assert!(curl(&[&link.trim().replace("app.", "other.")]).await.starts_with("HTTP/1.1 401"));
    assert!(curl(&["-L", link.trim()]).await.contains("HTTP/1.1 200"));
    assert!(curl(&[link.trim()]).await.contains("this link was used already"));

    let page = curl(&["-b", "theirs=1", "-H", "authorization: Basic origin", &format!("{home}/p/other/")]).await;
    let passed = ["/p/other/ {", "\"cookie\": \"theirs=1\"", "Basic origin", "\"host\": \"app.localhost:"];
    assert!(
        passed.iter().all(|part| page.contains(part)) && !page.contains("otg_") && !page.contains("sandbox"),
        "{page}"
    );
    assert!(curl(&["-d", "", "-H", &format!("origin: {home}"), home]).await.starts_with("HTTP/1.1 200"));
    assert!(
        curl(&["-d", "", "-H", &format!("origin: {}", home.replace("app.", "other.")), home])
            .await
            .starts_with("HTTP/1.1 403")
    );
    let cookie =
        format!("outrigger_session={}", std::fs::read_to_string(&jar).unwrap().split_whitespace().last().unwrap());
    assert!(curl(&["-b", &cookie, &home.replace("app.", "other.")]).await.starts_with("HTTP/1.1 403"));
    assert!(curl(&["-b", &cookie, &(stack.fact("/gateway") + "/p/app/")]).await.starts_with("HTTP/1.1 401"));
}

#[tokio::test]
async fn trailers_pass_both_ways_over_http2() {
    let (stack, echo) = (Stack::start().await, async |body: Body| ([("trailer", "x-sum")], body));
    let origin = Origin::serve(Router::new().fallback(echo)).await;
    provide(&stack, "echo", &origin.url, "").await;
    let trailers = http::HeaderMap::from_iter([("x-sum".parse().unwrap(), 7.into())]);
    let body = Body::from_stream(futures::stream::iter([std::io::Result::Ok("data")]))
        .with_trailers(std::future::ready(Some(Ok(trailers.clone()))));
    let request =
        stack.request("POST", "/p/echo/").header("te", "trailers").header("trailer", "x-sum").body(body).unwrap();
    let reply = Client::builder(TokioExecutor::new()).http2_only(true).build_http().request(request).await.unwrap();
    let reply = reply.into_body().collect().await.unwrap();
    assert_eq!((reply.trailers().cloned(), reply.to_bytes()), (Some(trailers), "data".into()));

    let hops = async |count: u32| {
        send(stack.request("OPTIONS", "/p/echo/").header("max-forwards", count), "").await.unwrap().text()
    };
    assert_eq!([hops(0).await, hops(1).await], ["Max-Forwards ends at the gateway\n", ""]);
}

#[tokio::test]
async fn callers_and_origins_may_speak_tls_and_an_origins_certificate_is_checked() {
    let (ca, home) = (Authority::create("origins").unwrap(), tempfile::tempdir().unwrap());
    let names = ["127.0.0.1".to_owned(), "*.apps.localhost".to_owned()];
    let own =
        Authority::load(&ca.certificate, &ca.key).unwrap().issue(None, &names, Duration::from_secs(3600)).unwrap();
    let pem = home.path().join("gateway.pem").display().to_string();
    std::fs::write(&pem, format!("{}{}", own.certificate, own.key)).unwrap();
    let settings = [("CERTIFICATE", &*pem), ("KEY", &pem), ("DOMAIN", "apps.localhost")]
        .map(|(key, value)| (format!("NODE_EDGE__GATEWAY__{key}"), value));
    let stack = Stack::start_with(&[], &settings.each_ref().map(|(key, value)| (key.as_str(), *value))).await;
    let mut origin = Impostor::bind().await;
    origin.serve_web(&own, Router::new().fallback(describe));
    let url = format!("https://{}", origin.address);
    provide(&stack, "trusted", &url, &format!("ca: {:?}", ca.certificate)).await;
    provide(&stack, "unknown", &url, "").await;

    let (ca_file, header) =
        (stack.write("origins.pem", &ca.certificate), format!("@{}", stack.path("gateway.header").display()));
    let curl = async |version: &str, provider: &str| {
        let url = stack.fact("/gateway").replace("http://127.0.0.1", &format!("https://{provider}.apps.localhost"));
        let mut curl = Command::new("curl");
        curl.args([
            "-sSi",
            "--noproxy",
            "*",
            version,
            "--cacert",
            &ca_file,
            "-H",
            &header,
            "-H",
            "cookie: a=1",
            "-H",
            "cookie: b=2",
            &url,
        ]);
        Process::start(&mut curl).finish().await.ok()
    };
    for (version, start) in [("--http2", "HTTP/2 200"), ("--http1.1", "HTTP/1.1 200")] {
        let page = curl(version, "trusted").await;
        assert!(
            page.starts_with(start) && page.contains("\"x-forwarded-proto\": \"https\"") && page.contains("a=1; b=2"),
            "{page}"
        );
    }
    let refusal = curl("--http2", "unknown").await;
    assert!(refusal.starts_with("HTTP/2 502") && refusal.contains("certificate"), "{refusal}");
}

#[tokio::test]
async fn the_edge_serves_while_control_and_postgres_are_away() {
    let (stack, origin) = (Stack::start().await, Origin::serve(Router::new().fallback(get("served"))).await);
    provide(&stack, "web", &origin.url, "").await;
    let serves = async || send(stack.request("GET", "/p/web/"), "").await.unwrap().text() == "served";
    assert!(serves().await);
    let unseen = stack.token(outrigger_client::Role::Caller, "", "").await;

    let configs = ["control/config.toml", "postgres/data/postgresql.conf"]
        .map(|name| (stack.path(name), stack.scratch(&name.replace('/', "-"))));
    configs.iter().for_each(|(config, aside)| std::fs::rename(config, aside).unwrap());
    let pids = ["control", "postgres"].map(|name| stack.pid(name));
    signal(pids[0], Signal::SIGKILL);
    signal(pids[1], Signal::SIGQUIT);
    until("both are gone", async || !pids.into_iter().any(outrigger_e2e::is_alive)).await;
    assert!(serves().await);
    let request =
        http::Request::get(stack.fact("/gateway") + "/p/web/").header("authorization", format!("Bearer {unseen}"));
    assert_eq!(send(request, "").await.unwrap().status, 503);

    configs.iter().for_each(|(config, aside)| std::fs::rename(aside, config).unwrap());
    stack.ready().await;
    until("usage has caught up", async || {
        stack.client.usage("token", None).await.is_ok_and(|totals| totals.iter().any(|total| total.requests == 2))
    })
    .await;
    stack.apply(&manifest("Provider", "name: web", "url: 'http://127.0.0.1:1', placement: {machine: none}")).await.ok();
    stack.reaches(Kind::Provider, "web", "Pending").await;
}
