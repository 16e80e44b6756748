//! Chat requests, and conversations that grow by a turn at a time.

use std::{cell::RefCell, collections::VecDeque, process::Command, time::Instant};

use anyhow::ensure;
use bytes::Bytes;
use http::Request;
use http_body_util::{BodyExt, Full};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use outrigger_client::{Kind, Resource};
use outrigger_e2e::{Stack, until};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use serde_json::{Value, json};

use crate::paced::millis;

pub const MODEL: &str = "m";
/// Each is one token, and five bytes with its space.
const WORDS: [&str; 16] = [
    "boat", "wind", "rope", "wave", "sail", "deck", "fish", "tide", "salt", "star", "crew", "port", "rain", "wood",
    "moon", "sand",
];

/// One way to the model, on connections that are kept.
pub struct Caller {
    url: String,
    authorization: String,
    client: Client<HttpConnector, Full<Bytes>>,
}

impl Caller {
    pub fn new(base: &str, token: &str) -> Self {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        let (url, authorization) = (format!("{base}/v1/chat/completions"), format!("Bearer {token}"));
        Self { url, authorization, client: Client::builder(TokioExecutor::new()).build(connector) }
    }

    /// Through a stack's gateway, to these origins.
    pub async fn through(stack: &Stack, origins: &[String], flags: &[&str]) -> anyhow::Result<Self> {
        let provider =
            |(at, url)| Resource::new(Kind::Provider, format!("gpu-{at}"), json!({"url": url, "models": [MODEL]}));
        let providers: Vec<_> = origins.iter().enumerate().map(provider).collect();
        stack.client.apply(&providers).await?;
        for provider in &providers {
            stack.reaches(Kind::Provider, &provider.metadata.name, "Ready").await;
        }
        let token = stack.token_with(&[&["--role", "caller"], flags].concat()).await;
        Ok(Self::new(&stack.fact("/gateway"), &token).once_served().await)
    }

    pub async fn once_served(self) -> Self {
        let hello = json!({"model": MODEL, "messages": [say("user", "Hello")], "max_tokens": 1});
        until("it serves the model", async || self.ask(&hello).await.is_ok()).await;
        self
    }

    pub async fn ask(&self, body: &Value) -> anyhow::Result<Bytes> {
        let request = Request::post(&self.url).header("authorization", &self.authorization);
        let request = request.header("content-type", "application/json").body(body.to_string().into())?;
        let (head, body) = self.client.request(request).await?.into_parts();
        let body = body.collect().await?.to_bytes();
        ensure!(head.status == 200, "{}: {}", head.status, String::from_utf8_lossy(&body));
        Ok(body)
    }
}

/// A program of the peers' Python environment, which is to fetch nothing.
pub fn peer(program: &str) -> Command {
    let mut command = Command::new(program);
    command.envs([("HF_HUB_OFFLINE", "1"), ("LITELLM_LOCAL_MODEL_COST_MAP", "True"), ("NO_PROXY", "*")]);
    command
}

pub fn say(role: &str, text: &str) -> Value {
    json!({"role": role, "content": text})
}

/// Its sizes are in words.
pub struct Load {
    pub conversations: usize,
    pub turns: usize,
    pub at_once: usize,
    /// All conversations have the same.
    pub system: usize,
    /// What each begins with.
    pub document: usize,
    /// Of each answer, and each further question.
    pub turn: usize,
}

impl Load {
    /// The conversations take their turns in a random order, as people do. Gives each request's time in ms.
    pub async fn run(&self, caller: &Caller, seed: u64) -> anyhow::Result<Vec<f64>> {
        let random = RefCell::new(StdRng::seed_from_u64(seed));
        let text = |role, words| {
            let words: Vec<_> = (0..words).filter_map(|_| WORDS.choose(&mut random.borrow_mut()).copied()).collect();
            say(role, &words.join(" "))
        };
        let system = text("system", self.system);
        let begin = |_| vec![system.clone(), text("user", self.document)];
        let waiting = RefCell::new((0..self.conversations).map(begin).collect::<VecDeque<_>>());
        let next = || {
            let mut waiting = waiting.borrow_mut();
            let among = waiting.len().div_ceil(2).max(1);
            waiting.remove(random.borrow_mut().random_range(..among))
        };
        let person = async |_| {
            let mut times = Vec::new();
            while let Some(mut messages) = next() {
                let began = Instant::now();
                caller.ask(&json!({"model": MODEL, "messages": messages, "max_tokens": 1})).await?;
                times.push(millis(began.elapsed()));
                if messages.len() < 2 * self.turns {
                    messages.extend([text("assistant", self.turn), text("user", self.turn)]);
                    waiting.borrow_mut().push_back(messages);
                }
            }
            anyhow::Ok(times)
        };
        let times = futures::future::try_join_all((0..self.at_once).map(person)).await?.concat();
        ensure!(times.len() == self.conversations * self.turns, "only {} requests were made", times.len());
        Ok(times)
    }
}
