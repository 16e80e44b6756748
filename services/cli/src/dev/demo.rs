//! `dev --demo`: a run, a tunnelled request, and their events.

use std::net::Ipv4Addr;

use anyhow::{Context, ensure};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use http::{Request, Response};
use http_body_util::{BodyExt, Empty, Full};
use hyper_util::{
    client::legacy,
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
    service::TowerToHyperService,
};
use outrigger_client::{Client, Event, Filter, Kind, LogEvent, NewRun, Reason, Reference, Resource, kinds::RunSpec};
use serde_json::json;
use tokio::{net::TcpListener, task::JoinSet};

use super::{AGENT, gateway_token, until};
use crate::{commands::watch, deployment::Deployment, output::print};

const PROVIDER: &str = "demo";
const GREETING: &str = "Hello from a web server that only the agent dials.\n";

/// Gives the demo's web server, which lasts as long as the result.
pub async fn show(client: &Client, deployment: &Deployment) -> anyhow::Result<JoinSet<()>> {
    let cursor = client.page(&Filter::new(Kind::Run), 1, None).await?.cursor;

    print("\nA run:\n  $ outrigger run -- uname -a\n  ")?;
    let mut spec = RunSpec::command(["uname", "-a"]);
    spec.placement.machine = Some(AGENT.into());
    let run = client.submit(NewRun::new(&spec)).await?.name;
    let mut logs = client.logs(&run, true);
    while let Some(event) = logs.try_next().await? {
        if let LogEvent::Stdout(data) = event {
            print(data)?;
        }
    }

    let (url, server) = serve().await?;
    let provider = Reference::new(Kind::Provider, PROVIDER);
    match client.delete(&provider).await {
        Err(error) if error.reason() != Some(Reason::NotFound) => return Err(error.into()),
        _ => {}
    }
    client
        .apply(&[Resource::new(Kind::Provider, PROVIDER, json!({"url": url, "placement": {"machine": AGENT}}))])
        .await?;
    client.wait(&provider, |found| found.is_some_and(|found| found.phase() == "Ready")).await?;
    let (address, token) =
        (format!("{}/p/{PROVIDER}/", client.config().endpoints.gateway), gateway_token(deployment, client).await?);
    // After a restart the node may have the last demo's URL for a moment longer.
    let reply =
        tokio::time::timeout(std::time::Duration::from_secs(20), until(async || get(&address, &token).await.ok()))
            .await;
    print(format!(
        "\nA request through the tunnel:\n  GET {address}\n  {}",
        reply.context("the gateway did not reach the demo's server")?
    ))?;

    print(format!("\nTheir events:\n  {}", watch::headings()))?;
    for (kind, last) in [(Kind::Run, "Succeeded"), (Kind::Provider, "Ready")] {
        let is_ours = |event: &Event| {
            event.object.as_ref().is_some_and(|object| [&*run, PROVIDER].contains(&&*object.metadata.name))
        };
        let mut events = client
            .watch(&Filter::new(kind), Some(&cursor))
            .try_filter(|event| std::future::ready(is_ours(event)))
            .boxed();
        while let Some(event) = events.try_next().await? {
            print(format!("  {}", watch::row(&event)))?;
            let phase = event.object.as_ref().map_or("", Resource::phase);
            ensure!(phase != "Failed", "its run failed; see `outrigger describe run {run}`");
            if phase == last && event.r#type != outrigger_client::EventType::Deleted {
                break;
            }
        }
    }
    Ok(server)
}

async fn serve() -> std::io::Result<(String, JoinSet<()>)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let (url, mut server) = (format!("http://{}", listener.local_addr()?), JoinSet::new());
    server.spawn(async move {
        let (router, mut connections) =
            (axum::Router::new().fallback(async || Response::new(Full::<Bytes>::from(GREETING))), JoinSet::new());
        while let Ok((stream, _)) = listener.accept().await {
            let service = TowerToHyperService::new(router.clone());
            while connections.try_join_next().is_some() {}
            connections.spawn(async move {
                _ = auto::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), service).await
            });
        }
    });
    Ok((url, server))
}

async fn get(address: &str, token: &str) -> anyhow::Result<String> {
    let request =
        Request::get(address).header("authorization", format!("Bearer {token}")).body(Empty::<Bytes>::new())?;
    let response = legacy::Client::builder(TokioExecutor::new()).build_http().request(request).await?;
    ensure!(response.status().is_success(), "the answer was {}", response.status());
    Ok(String::from_utf8_lossy(&response.into_body().collect().await?.to_bytes()).into_owned())
}
