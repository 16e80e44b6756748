//! A worker with one handler.
//!
//! ```sh
//! export OUTRIGGER_JOIN=$(outrigger join-token create --cluster local)
//! cargo run -p outrigger-worker --example word_count -- /tmp/counter &
//! outrigger run --handler word-count --input '{"text": "to be or not to be"}'
//! ```

use std::{collections::BTreeMap, env};

use outrigger_worker::{Context, Failure, Worker};

async fn word_count(context: Context) -> Result<BTreeMap<String, u32>, Failure> {
    let input = context.input();
    let text = input["text"].as_str().ok_or_else(|| Failure::new("the input has no text"))?;
    context.stderr(format!("counting {} bytes\n", text.len())).await;
    let mut counts = BTreeMap::new();
    for word in text.split_whitespace() {
        *counts.entry(word.to_lowercase()).or_default() += 1;
    }
    Ok(counts)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let dir = env::args().nth(1).ok_or("give a directory for the worker's keys")?;
    let worker = Worker::join(dir, &env::var("OUTRIGGER_JOIN").unwrap_or_default(), "counter").await?;
    worker.slots(8).handler("word-count", word_count).run(async { _ = tokio::signal::ctrl_c().await }).await;
    Ok(())
}
