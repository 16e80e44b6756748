//! OpenAI's and Anthropic's own packages, on each route.

use std::process::Command;

use outrigger_e2e::{Process, Stack};

use super::usage_of;
use crate::gateway::provide;

fn python(script: &str) -> Command {
    let mut python = Command::new(std::env::var_os("WORKER_PYTHON").expect("scripts/test sets WORKER_PYTHON"));
    python.env_clear().args(["-Bu", &format!("{}/openai/{script}", env!("CARGO_MANIFEST_DIR"))]);
    python
}

#[tokio::test]
async fn the_official_packages_use_each_route_with_a_token_that_is_held_to_one_model() {
    let (stack, mut origin) = (Stack::start().await, Process::start(&mut python("origin.py")));
    origin.printed("\n").await;
    provide(&stack, "llm", origin.stdout().trim(), "models: auto").await;
    let mut client = python("routes.py");
    client.env("GATEWAY", stack.fact("/gateway"));
    client.env("TOKEN", stack.token_with(&["--role", "caller", "--model", "mine"]).await);
    client.env("SMALL_BUDGET", stack.token_with(&["--role", "caller", "--budget", "1/d"]).await);
    let counted = Process::start(&mut client).finish().await.json();

    let usage = usage_of(&stack, "mine:latest", counted["requests"].as_u64().unwrap() as u32).await;
    assert_eq!([&usage["inputTokens"], &usage["outputTokens"]], [&counted["input"], &counted["output"]]);
}
