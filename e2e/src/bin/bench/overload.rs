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
use outrigger_e2e::{Origin, Stack, in_time};
use serde_json::json;
use tokio::{sync::Notify, time::sleep};

use crate::{
    paced::Arrivals,
    report::Report,
    runs::{Ours, PER_CALL},
};

const PEER: &str = "its best";
const LASTS: Duration = Duration::from_secs(15);
/// A vacuum or a checkpoint can fill a shorter time.
const LASTS_AT_THE_DATABASE: Duration = Duration::from_secs(30);
const CAPACITY: usize = 8;

/// Makes calls at a rate until `end`, whatever becomes of them. Each says whether it was taken. Gives how many a
/// second there were, and how many were and were not taken.
async fn offer(
    a_second: f64,
    end: impl Future,
    call: impl AsyncFn() -> anyhow::Result<bool>,
) -> anyhow::Result<(f64, [usize; 2])> {
    let (began, last) = (Instant::now(), Cell::new(Duration::ZERO));
    let arrivals =
        stream::unfold(Arrivals::a_second(a_second.ceil() as u32), async |mut all| Some((all.next().await, all)));
    let calls = arrivals.take_until(end).inspect(|_| last.set(began.elapsed())).map(|_| call());
    let taken: Vec<_> = calls.buffer_unordered(2048).try_collect().await?;
    let counts = [true, false].map(|wanted| taken.iter().filter(|is_taken| **is_taken == wanted).count());
    Ok((taken.len() as f64 / last.get().as_secs_f64(), counts))
}

fn note(report: &mut Report, work: &str, rates: [f64; 3], [taken, refused]: [usize; 2]) -> anyhow::Result<()> {
    let [best, offered, served] = rates;
    ensure!(refused > 0, "nothing was refused");
    report.of(format!("Overload, {work}, served"), "a second").beside(PEER, [best, served]).at_least(0.8);
    report.of(format!("Overload, {work}, offered"), "times its best").is(offered / best);
    report.of(format!("Overload, {work}, refused"), "%").is(100.0 * refused as f64 / (taken + refused) as f64);
    Ok(())
}

/// Runs, and the callers who get the best rate out of them.
struct Load {
    work: &'static str,
    per_call: usize,
    callers: usize,
    burst: usize,
    lasts: Duration,
}

impl Load {
    async fn best(&self, ours: &Ours) -> anyhow::Result<f64> {
        let (mut runs, mut seconds) = (0.0, 0.0);
        while seconds < self.lasts.as_secs_f64() {
            runs += self.burst as f64;
            seconds += self.burst as f64 / ours.round(self.burst, self.per_call, self.callers).await?;
        }
        Ok(runs / seconds)
    }

    /// Gives the rates that were offered, served until the queue was full, and served from then on. Until then, more
    /// runs are stored than are run.
    async fn overload(&self, ours: &Ours, a_second: f64) -> anyhow::Result<([f64; 3], [usize; 2])> {
        let (is_full, served, before) = (Notify::new(), Cell::new([0.0; 2]), ours.handled());
        let submit = async || match ours.submit(self.per_call).await {
            Err(error) if error.downcast_ref().and_then(outrigger_client::Error::retry_after).is_some() => {
                error.to_string().contains("the queue is full").then(|| is_full.notify_one());
                Ok(false)
            }
            submitted => submitted.map(|()| true),
        };
        let measured = async {
            let filling = rate(ours, in_time("the queue to fill", is_full.notified())).await;
            served.set([filling, rate(ours, sleep(self.lasts)).await]);
        };
        let (calls, counts) = offer(a_second / self.per_call as f64, measured, submit).await?;
        let ([filling, full], goal) = (served.get(), before + counts[0] * self.per_call);
        ours.recorded(goal).await?;
        ours.check(goal).await?;
        Ok(([calls * self.per_call as f64, filling, full], counts))
    }

    /// The machine's speed drifts and the tables grow, so an overload is set beside the best before it and after it.
    async fn measure(&self, report: &mut Report, ours: Ours, rounds: u32) -> anyhow::Result<()> {
        let mut before = self.best(&ours).await?;
        for _ in 0..rounds {
            let ([offered, filling, full], counts) = self.overload(&ours, 10.0 * before).await?;
            let after = self.best(&ours).await?;
            let best = f64::midpoint(std::mem::replace(&mut before, after), after);
            let until_full = format!("Overload, {}, served until the queue is full", self.work);
            report.of(until_full, "a second").beside(PEER, [best, filling]);
            note(report, self.work, [best, offered, full], counts)?;
        }
        Ok(())
    }
}

async fn rate(ours: &Ours, during: impl Future) -> f64 {
    let (before, began) = (ours.handled(), Instant::now());
    during.await;
    (ours.handled() - before) as f64 / began.elapsed().as_secs_f64()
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
        let (offered, counts) = offer(10.0 * best, sleep(LASTS), call).await?;
        note(report, "requests to a provider", [best, offered, served.take() / began.elapsed().as_secs_f64()], counts)?;
    }
    Ok(())
}

pub async fn measure(report: &mut Report, rounds: u32) -> anyhow::Result<()> {
    let ours = Ours::start().await?;
    ours.round(2000, PER_CALL, 4).await?;
    let work = "runs that the database limits";
    let load = Load { work, per_call: PER_CALL, callers: 4, burst: 30_000, lasts: LASTS_AT_THE_DATABASE };
    load.measure(report, ours, rounds).await?;
    let ours = Ours::start_with(1000, 32, Duration::from_millis(100)).await?;
    let load = Load { work: "single runs that the slots limit", per_call: 1, callers: 16, burst: 900, lasts: LASTS };
    load.measure(report, ours, rounds).await?;
    gateway(report, rounds).await
}
