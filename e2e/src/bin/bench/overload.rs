//! Ten times the load that can be served, from callers who never wait.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use anyhow::{bail, ensure};
use axum::{Router, body::Body};
use futures::{StreamExt, TryStreamExt, stream};
use http_body_util::BodyExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use outrigger_client::{Kind, Resource};
use outrigger_e2e::{Origin, Stack};
use serde_json::json;
use tokio::time::sleep;

use crate::{
    paced::Arrivals,
    report::Report,
    runs::{Ours, PER_CALL},
};

const PEER: &str = "its best";
const LASTS: Duration = Duration::from_secs(15);
const CAPACITY: usize = 8;

/// Makes calls at a rate, whatever becomes of them. Each says whether it was taken. Gives how many were, and were not.
async fn offer(a_second: f64, call: impl AsyncFn() -> anyhow::Result<bool>) -> anyhow::Result<[usize; 2]> {
    let arrivals =
        stream::unfold(Arrivals::a_second(a_second.ceil() as u32), async |mut all| Some((all.next().await, all)));
    let taken: Vec<_> = arrivals.take_until(sleep(LASTS)).map(|_| call()).buffer_unordered(2048).try_collect().await?;
    Ok([true, false].map(|wanted| taken.iter().filter(|is_taken| **is_taken == wanted).count()))
}

fn note(report: &mut Report, work: &str, best: f64, served: f64, [taken, refused]: [usize; 2]) -> anyhow::Result<()> {
    ensure!(refused > 0, "nothing was refused");
    report.of(format!("Overload, {work}, served"), "a second").beside(PEER, [best, served]).at_least(0.8);
    report
        .of(format!("Overload, {work}, offered"), "times its best")
        .is((taken + refused) as f64 / LASTS.as_secs_f64() / best);
    report.of(format!("Overload, {work}, refused"), "%").is(100.0 * refused as f64 / (taken + refused) as f64);
    Ok(())
}

async fn runs(report: &mut Report, work: &str, ours: &Ours, per_call: usize, best: f64) -> anyhow::Result<()> {
    let submit = async || match ours.submit(per_call).await {
        Err(error) if error.downcast_ref().and_then(outrigger_client::Error::retry_after).is_some() => Ok(false),
        submitted => submitted.map(|()| true),
    };
    let before = ours.handled();
    let (counts, handled) = tokio::join!(offer(10.0 * best / per_call as f64, submit), async {
        sleep(LASTS).await;
        ours.handled() - before
    });
    let counts = counts?.map(|calls| calls * per_call);
    ours.recorded(before + counts[0]).await?;
    ours.check(before + counts[0]).await?;
    note(report, work, best, handled as f64 / LASTS.as_secs_f64(), counts)
}

async fn gateway(report: &mut Report, rounds: u32) -> anyhow::Result<()> {
    let (stack, origin) =
        (Stack::start().await, Origin::serve(Router::new().fallback(|| sleep(Duration::from_millis(20)))).await);
    stack
        .client
        .apply(&[Resource::new(Kind::Provider, "slow", json!({"url": origin.url, "capacity": CAPACITY}))])
        .await?;
    stack.reaches(Kind::Provider, "slow", "Ready").await;
    let (client, head) =
        (Client::builder(TokioExecutor::new()).build_http(), stack.request("GET", "/p/slow/").body(())?.into_parts().0);
    let served = Cell::new(0.0);
    let call = async || {
        let (reply, body) = client.request(http::Request::from_parts(head.clone(), Body::empty())).await?.into_parts();
        body.collect().await?;
        match reply.status.as_u16() {
            200 => served.set(served.get() + 1.0),
            429 if reply.headers.contains_key("retry-after") => {}
            other => bail!("a request got {other}"),
        }
        Ok(reply.status == 200)
    };
    for _ in 0..rounds {
        let began = Instant::now();
        stream::repeat_with(call).take(2000).buffer_unordered(2 * CAPACITY).try_collect::<Vec<_>>().await?;
        let (best, began) = (served.take() / began.elapsed().as_secs_f64(), Instant::now());
        let counts = offer(10.0 * best, call).await?;
        note(report, "requests to a provider", best, served.take() / began.elapsed().as_secs_f64(), counts)?;
    }
    Ok(())
}

pub async fn measure(report: &mut Report, rounds: u32) -> anyhow::Result<()> {
    let ours = Ours::start().await?;
    ours.round(2000, PER_CALL, 4).await?;
    for _ in 0..rounds {
        runs(report, "runs that the database limits", &ours, PER_CALL, ours.round(30_000, PER_CALL, 4).await?).await?;
    }
    drop(ours);
    let ours = Ours::start_with(1000, 32, Duration::from_millis(100)).await?;
    for _ in 0..rounds {
        runs(report, "single runs that the slots limit", &ours, 1, ours.round(900, 1, 16).await?).await?;
    }
    drop(ours);
    gateway(report, rounds).await
}
