//! Routing by prefix, beside sglang-router and beside the gateway's own "fewest in flight".

use std::{
    collections::{BTreeMap, HashMap},
    hash::{DefaultHasher, Hasher},
    process::Command,
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use axum::{Json, Router, routing::post};
use outrigger_e2e::{Origin, Process, Stack, send, until};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{
    conversations::{Caller, Load, MODEL, peer},
    free_port,
    report::{Report, percentile},
};

const FEWEST: &str = "fewest in flight";
const SGLANG: &str = "sglang-router";
/// 16 tokens, as vLLM's blocks have.
const BLOCK_BYTES: usize = 80;
/// 200,000 tokens: a third of what all conversations come to.
const BLOCKS: usize = 12_500;

/// An origin's prefix cache, which drops the block that was used longest ago, and of one prompt the last first.
#[derive(Default)]
struct Cache {
    used_at: HashMap<u64, u64>,
    by_age: BTreeMap<u64, u64>,
    clock: u64,
    requests: usize,
    read: usize,
    cached: usize,
}

impl Cache {
    /// Gives how many blocks it had to work out.
    fn read(&mut self, prompt: &str) -> usize {
        let mut hasher = DefaultHasher::new();
        let link = |block| {
            hasher.write(block);
            hasher.finish()
        };
        let blocks: Vec<_> = prompt.as_bytes().chunks_exact(BLOCK_BYTES).map(link).collect();
        let cached = blocks.iter().take_while(|block| self.used_at.contains_key(block)).count();
        for block in blocks.iter().rev() {
            self.clock += 1;
            self.used_at.insert(*block, self.clock).map(|before| self.by_age.remove(&before));
            self.by_age.insert(self.clock, *block);
        }
        while self.by_age.len() > BLOCKS {
            self.by_age.pop_first().map(|(_, block)| self.used_at.remove(&block));
        }
        (self.requests, self.read, self.cached) = (self.requests + 1, self.read + blocks.len(), self.cached + cached);
        blocks.len() - cached
    }
}

/// It takes 40 ms, and 0.25 ms more for each block that is not cached.
async fn origin(cache: Arc<Mutex<Cache>>) -> Origin {
    let chat = async move |Json(request): Json<Value>| {
        let texts = request["messages"].as_array().into_iter().flatten().filter_map(|it| it["content"].as_str());
        let missed = cache.lock().read(&texts.collect::<String>());
        tokio::time::sleep(Duration::from_micros(40_000 + 250 * missed as u64)).await;
        Json(json!({"choices": [{"index": 0, "message": {"role": "assistant", "content": "Yes"}}]}))
    };
    // What sglang-router asks a worker about itself.
    let about = Json(json!({"model_path": MODEL, "served_model_name": MODEL, "data": [{"id": MODEL}]}));
    Origin::serve(Router::new().route("/v1/chat/completions", post(chat)).fallback(about)).await
}

/// One that routes by the fewest in flight, and one with the default settings.
async fn stacks() -> [Stack; 2] {
    [Stack::start_with(&[], &[("NODE_EDGE__GATEWAY__PREFIX_ROUTING", "false")]).await, Stack::start().await]
}

async fn sglang_router(origins: &[String]) -> anyhow::Result<(Caller, Process)> {
    let (port, mut command) = (free_port()?, peer("sglang-router"));
    let flags = format!(
        "launch --policy cache_aware --host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {} \
         --log-level warn --worker-urls",
        free_port()?
    );
    let (router, url) =
        (Process::start(command.args(flags.split(' ')).args(origins)), format!("http://127.0.0.1:{port}"));
    let healthy = async || {
        let workers = send(http::Request::get(format!("{url}/workers")), "").await;
        workers.map_or(0, |reply| reply.text().matches(r#""is_healthy":true"#).count())
    };
    until("sglang-router has its workers", async || healthy().await == origins.len()).await;
    Ok((Caller::new(&url, "none").once_served().await, router))
}

pub async fn simulated(report: &mut Report, rounds: u32) -> anyhow::Result<()> {
    let load = Load { conversations: 160, turns: 10, at_once: 32, system: 300, document: 2000, turn: 100 };
    let (caches, stacks) = (<[Arc<Mutex<Cache>>; 4]>::default(), stacks().await);
    let origins = futures::future::join_all(caches.clone().map(origin)).await;
    let urls: Vec<_> = origins.iter().map(|origin| origin.url.clone()).collect();
    let (by_load, by_prefix) =
        (Caller::through(&stacks[0], &urls, &[]).await?, Caller::through(&stacks[1], &urls, &[]).await?);
    let (sglang, _router) = sglang_router(&urls).await?;
    for round in 0..rounds {
        let turn = async |caller| {
            caches.iter().for_each(|cache| *cache.lock() = Cache::default());
            let requests = load.run(caller, round.into()).await?.len();
            let each = |of: fn(&Cache) -> usize| caches.iter().map(move |cache| of(&cache.lock()) as f64);
            let share = each(|cache| cache.cached).sum::<f64>() / each(|cache| cache.read).sum::<f64>();
            let busiest = each(|cache| cache.requests).fold(0.0, f64::max);
            anyhow::Ok((100.0 * share, busiest * caches.len() as f64 / requests as f64))
        };
        let (fewest, theirs, ours) = (turn(&by_load).await?, turn(&sglang).await?, turn(&by_prefix).await?);
        report.of("Cached prompt tokens, beside routing by load", "%").beside(FEWEST, [fewest.0, ours.0]).at_least(2.0);
        report.of("Cached prompt tokens, beside a router", "%").beside(SGLANG, [theirs.0, ours.0]).at_least(0.95);
        report.of("The busiest origin's requests", "times the mean").is(ours.1).at_most(1.5);
        report.of("The same under sglang-router", "times the mean").is(theirs.1);
    }
    Ok(())
}

pub async fn with_llama(report: &mut Report, rounds: u32) -> anyhow::Result<()> {
    // On a CPU, llama.cpp can take as long over 30 tokens as over 400, so a short prompt would show nothing.
    let load = Load { conversations: 8, turns: 5, at_once: 2, system: 20, document: 1600, turn: 16 };
    let model = std::env::var("LLAMA_MODEL").context("scripts/bench sets LLAMA_MODEL")?;
    let (mut urls, mut servers) = (Vec::new(), Vec::new());
    for _ in 0..2 {
        // Its five slots are all the cache that it has.
        let port = free_port()?;
        let flags = format!("--host 127.0.0.1 --port {port} --threads 1 --parallel 5 --ctx-size 10240 --cache-ram 0");
        servers.push(Process::start(Command::new("llama-server").args(["--model", &model]).args(flags.split(' '))));
        urls.push(format!("http://127.0.0.1:{port}"));
        Caller::new(&urls[urls.len() - 1], "none").once_served().await;
    }
    let stacks = stacks().await;
    let (by_load, by_prefix) =
        (Caller::through(&stacks[0], &urls, &[]).await?, Caller::through(&stacks[1], &urls, &[]).await?);
    for round in 0..u64::from(rounds) {
        // The servers go on running, so each side has texts of its own.
        let times = [load.run(&by_load, 2 * round).await?, load.run(&by_prefix, 2 * round + 1).await?];
        let means = times.each_ref().map(|times| times.iter().sum::<f64>() / times.len() as f64);
        report.of("First token on two llama-servers, mean", "ms").beside(FEWEST, means);
        report.of("First token on two llama-servers, p50", "ms").beside(FEWEST, times.map(|it| percentile(&it, 50)));
    }
    Ok(())
}
