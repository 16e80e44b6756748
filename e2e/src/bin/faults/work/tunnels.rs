//! Bodies of all sizes, through the gateway to an origin on each machine and back.

use std::{convert::Infallible, sync::Arc, time::Instant};

use axum::body::Body;
use bytes::Bytes;
use futures::{future::try_join_all, stream};
use http_body_util::BodyExt;
use jiff::Timestamp;
use outrigger_client::{Kind, NewToken, Resource, Role};
use outrigger_e2e::{Origin, pattern, send};
use parking_lot::Mutex;
use rand::RngExt;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::{CALLERS_PATIENCE, POLL, Work, at_gateway, insist, models};
use crate::{
    history::{Digest, Exchange, Served},
    world::{EDGE, SITES},
};

/// Each machine has one caller more than this.
pub const CAPACITY: usize = 2;
const LARGE: usize = 600_000;
pub const ORIGIN: &str = "http://127.0.0.1:8000";

/// With no length ahead, so that only a broken connection shows a body to be cut short.
fn in_chunks(bytes: Bytes) -> Body {
    let starts = (0..bytes.len()).step_by(20_000);
    Body::from_stream(stream::iter(
        starts.map(move |start| Ok::<_, Infallible>(bytes.slice(start..bytes.len().min(start + 20_000)))),
    ))
}

/// It serves the model too.
fn echo(site: usize, served: Arc<Mutex<Vec<Served>>>) -> axum::Router {
    models::server().fallback(async move |request: axum::extract::Request| {
        let (id, began) = (request.uri().path()[1..].parse().unwrap_or_default(), Instant::now());
        let index = {
            let mut served = served.lock();
            served.push(Served { id, site, received: None, held: (began, began) });
            served.len() - 1
        };
        let Ok(body) = request.into_body().collect().await.map(|body| body.to_bytes()) else {
            return Err(http::StatusCode::BAD_REQUEST);
        };
        served.lock()[index].received = Some(Digest::of(&body));
        sleep(4 * POLL).await;
        served.lock()[index].held.1 = Instant::now();
        Ok(in_chunks(body))
    })
}

async fn call(work: &Work, caller: usize, token: &str, bytes: &Bytes) -> anyhow::Result<()> {
    let (site, mut dice) = (&work.world.sites[caller % SITES].name, work.pace.dice(("tunnels", caller)));
    for id in (caller as u64 + 1..).step_by(100).take_while(|_| !work.is_over.get()) {
        let length = dice.random_range(1..if id % 2000 < 100 { LARGE } else { 2000 });
        let (body, began) = (bytes.slice(dice.random_range(..LARGE)..).slice(..length), Timestamp::now());
        let request = at_gateway("POST", &format!("/p/{site}/{id}"), token);
        let reply = timeout(CALLERS_PATIENCE, send(request, in_chunks(body.clone()))).await;
        let echoed =
            reply.ok().and_then(Result::ok).filter(|reply| reply.status == 200).map(|reply| Digest::of(&reply.body));
        work.history.borrow_mut().exchanges.push(Exchange { id, sent: Digest::of(&body), echoed });
        echoed.inspect(|_| work.flowed(&format!("the tunnel to {site}"), began));
        sleep(work.pace.pause(POLL)).await;
    }
    Ok(())
}

pub async fn work(work: &Work) -> anyhow::Result<()> {
    let (world, served, mut origins) = (&work.world, Arc::<Mutex<Vec<Served>>>::default(), Vec::new());
    world.sites.iter().for_each(|site| work.expect(&format!("the tunnel to {}", site.name)));
    let client = world.client()?;
    for (index, site) in world.sites.iter().enumerate() {
        origins.push(Origin::on(site.network.listen(8000).await?, echo(index, served.clone())));
        let spec = json!({"url": ORIGIN, "placement": {"machine": site.name}, "capacity": CAPACITY});
        insist(async || client.apply(&[Resource::new(Kind::Provider, &site.name, spec.clone())]).await).await?;
    }
    let (_, token) = insist(async || client.create_token(NewToken::new(Role::Caller)).await).await?;
    let bytes = pattern(2 * LARGE);
    try_join_all((0..SITES * (CAPACITY + 1)).map(|caller| call(work, caller, &token, &bytes))).await?;

    // The slot of a caller whose connection is silent comes back when its origin has answered.
    let (began, mut in_use) = (Instant::now(), f64::INFINITY);
    while in_use > 0.0 && began.elapsed() < work.pace.flow_within {
        sleep(POLL).await;
        in_use =
            world.metric(EDGE, 0, "gateway_slots_in_use").await + world.metric(EDGE, 1, "gateway_slots_in_use").await;
    }
    let mut history = work.history.borrow_mut();
    (history.served, history.slots_in_use) = (served.lock().clone(), in_use);
    Ok(())
}
