//! Workflows: their steps, and the values that those hand on.

mod artifacts;
mod console;
mod lifetime;
mod rights;
mod sites;

use std::fs;

use outrigger_client::{Kind, kinds::RunStatus};
use outrigger_e2e::{Stack, eventually};
use outrigger_worker::{Context, Worker};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use crate::{lines_of, manifest, most_at_once};

/// `more` is further fields of its spec, in YAML's flow style.
fn workflow(name: &str, steps: Value, more: &str) -> String {
    manifest("Workflow", &format!("name: {name}"), &format!("steps: {steps}, {more}"))
}

async fn start(stack: &Stack, name: &str) -> String {
    stack.cli(&["run", &format!("workflow/{name}"), "--detach"]).await.ok().trim().to_owned()
}

async fn status(stack: &Stack, run: &str) -> RunStatus {
    stack.get(Kind::Run, run).await.status_as().unwrap()
}

fn phases(status: &RunStatus) -> String {
    let steps: Vec<_> = status.steps.iter().map(|step| step.phase.to_string()).collect();
    format!("{} = {}", steps.join(" "), status.phase)
}

async fn ended(stack: &Stack, run: &str) -> RunStatus {
    eventually("the workflow ends", async || Some(status(stack, run).await).filter(|it| it.phase.is_final())).await
}

/// Waits until a step is in a phase, and gives its run.
async fn step_is(stack: &Stack, run: &str, step: &str, phase: &str) -> String {
    let found = async || {
        let status = status(stack, run).await;
        let found = status.steps.iter().find(|it| it.name == step && it.phase.to_string() == phase);
        assert!(found.is_some() || !status.phase.is_final(), "{status:?}");
        found.map(|it| it.run.clone())
    };
    eventually(&format!("step {step} is {phase}"), found).await
}

async fn latest(stack: &Stack, name: &str) -> (String, RunStatus) {
    let (run, status) =
        stack.runs(&format!("outrigger.dev/workflow={name},!outrigger.dev/parent")).await.pop().unwrap();
    (run.metadata.name, status)
}

#[tokio::test]
async fn values_reach_steps_items_machines_and_jobs_as_text() {
    let stack = Stack::start().await;
    let (_till, ledger) = (stack.agent("till", &[]).await, stack.scratch("ledger"));
    let hostile = r#"$(touch pwned) `id` "a" 'b' \n"#;
    let first =
        r#"printf 'TEXT=%s\nLIST<<END\n[\n"a b", 1.10, "$(id)"\n]\nEND\nNONE=[]\n' "$WORD" >> "$OUTRIGGER_OUTPUT""#;
    let each = format!(
        r#"echo + >> {ledger}; printf '%s\n' "$OUTRIGGER_ITEM"; printf 'SEEN=%s\n' "$OUTRIGGER_ITEM" >> "$OUTRIGGER_OUTPUT"
           : > "$OUTRIGGER_ARTIFACTS/empty"; echo - >> {ledger}"#
    );
    let all = r#"echo "AT=$OUTRIGGER_MACHINE" >> "$OUTRIGGER_OUTPUT"; echo x > "$OUTRIGGER_ARTIFACTS/f""#;
    let steps = json!([
        {"name": "first", "script": first},
        {"name": "each", "needs": ["first"], "forEach": "first.LIST", "maxParallel": 1, "script": each},
        {"name": "none", "needs": ["first"], "forEach": "first.NONE", "script": "exit 1"},
        {"name": "all", "rollout": {}, "script": all},
        {"name": "job", "needs": ["first"], "job": "say", "with": {"B": 2}, "envFrom": {"A": "first.TEXT", "C": "parameters.WORD"}},
        {"name": "last", "needs": ["each", "none", "all"], "envFrom": {"SEEN": "each.SEEN", "AT": "all.AT", "NONE": "none.X"},
         "script": r#"printf '%s\n' "$SEEN $AT $NONE"; cd "$OUTRIGGER_INPUTS"; find . -type f | sort | xargs"#},
    ]);
    let job = r#"parameters: {A: {}, B: {type: integer}, C: {}, WORD: {default: own}}, script: 'printf "%s\n" "$A/$B/$C/$WORD"'"#;
    stack
        .apply(&[workflow("w", steps, "parameters: {WORD: {}}"), manifest("Job", "name: say", job)].concat())
        .await
        .ok();

    let shown = stack.cli(&["run", "workflow/w", "--param", &format!("WORD={hostile}")]).await.ok();
    let mut lines: Vec<_> = shown.lines().filter(|line| line.contains(" | ")).collect();
    lines.sort_by_key(|line| line.split(' ').next());
    let expected = [
        "each[0] | a b",
        "each[1] | 1.10",
        "each[2] | $(id)",
        &format!("job | {hostile}/2/{hostile}/{hostile}"),
        r#"last | ["a b","1.10","$(id)"] ["local","till"] []"#,
        "last | ./all/local/f ./all/till/f ./each/0/empty ./each/1/empty ./each/2/empty",
    ];
    assert_eq!((lines, most_at_once(&ledger)), (expected.to_vec(), 1));
    let (run, _) = latest(&stack, "w").await;
    assert!(stack.cli(&["logs", &run, "--outputs"]).await.ok().contains("each[1].SEEN=1.10\n"));
    assert_eq!(stack.cli(&["logs", &run]).await.ok().lines().count(), expected.len());
    for step in ["first", "each", "all"] {
        let runs = stack.runs(&format!("outrigger.dev/step={step}")).await;
        let (part, _) = runs.iter().find(|(part, _)| part.spec["rollout"].is_null()).unwrap();
        stack.cli(&["delete", "run", &part.metadata.name]).await.ok();
        stack.cli(&["logs", &run]).await.failed(1, &format!("output of step {step} is gone"));
    }
    stack.cli(&["logs", "--lossy", &run]).await.ok();
    stack.cli(&["run", "workflow/w"]).await.failed(1, "WORD");
    stack.cli(&["delete", "job", "say"]).await.failed(1, "step job of workflow w runs job say");
}

#[tokio::test]
async fn a_value_that_is_missing_or_cannot_be_used_fails_the_step_by_name() {
    let stack = Stack::start().await;
    stack.set_secret("word", "hush-hush").await;
    let writes = r#"printf 'DAY=1\nMANY=[%s]\nLONG=%0131072d\n' "$(seq -s, 10001)" 0 >> "$OUTRIGGER_OUTPUT""#;
    let needing =
        |name: &str, field: &str, value: Value| json!({"name": name, "needs": ["a"], field: value, "script": "true"});
    let steps = json!([
        {"name": "a", "script": writes},
        needing("typo", "envFrom", json!({"X": "a.DYA"})),
        needing("scalar", "forEach", json!("a.DAY")),
        needing("many", "forEach", json!("a.MANY")),
        needing("long", "envFrom", json!({"X": "a.LONG"})),
        {"name": "stray", "script": r#"printf 'A=1\n2\n' >> "$OUTRIGGER_OUTPUT""#},
        {"name": "leak", "secrets": {"W": "word"}, "script": r#"echo "URL=pg://$W@db" >> "$OUTRIGGER_OUTPUT""#},
        {"name": "spelled", "secrets": {"W": "word"}, "script": r#"printf '%s\n' 'L=["hush\u002dhush"]' >> "$OUTRIGGER_OUTPUT""#},
        {"name": "named", "secrets": {"W": "word"}, "script": r#"cd "$OUTRIGGER_ARTIFACTS"; mkdir d; touch "d/$W"; ln -s x "$W""#},
        {"name": "after", "needs": ["typo"], "when": "failure", "envFrom": {"X": "typo.X"}, "script": "true"},
        {"name": "masked", "needs": ["handled"], "envFrom": {"X": "handled.W"}, "script": "true"},
        {"name": "handled", "handler": "tell", "secrets": {"W": "word"}, "placement": {"machine": "teller"}},
    ]);
    stack.apply(&workflow("w", steps, "")).await.ok();
    let worker = Worker::join(stack.scratch("teller"), &stack.join_token("local").await, "teller").await.unwrap();
    let worker = worker.handler("tell", async |_: Context| Ok(json!({"W": "pg://hush-hush@db"})));
    let _worker = AbortOnDropHandle::new(tokio::spawn(worker.run(std::future::pending())));
    stack.cli(&["run", "workflow/w"]).await.failed(1, "a.DYA");
    let (run, status) = latest(&stack, "w").await;
    let reasons = [
        "the output a.DYA is missing: step a did not write it; it wrote DAY",
        "a.DAY is not a JSON list",
        "a.MANY has 10001 items, which is more than the limit of 10000",
        "a.LONG cannot be a variable",
        "line 2 is not NAME=VALUE",
        "URL holds a secret's value",
        "L holds a secret's value",
        "the name of one holds a secret's value",
        "the output typo.X is missing: step typo did not run",
        "the output handled.W has a secret masked in it",
    ];
    for (step, reason) in status.steps[1..].iter().zip(reasons) {
        assert!(step.phase.to_string() == "Failed" && step.reason.contains(reason), "{step:?}");
    }
    for arguments in [&["logs", &run, "--outputs"][..], &["artifacts", "list", &run], &["describe", "run", &run]] {
        let shown = stack.cli(arguments).await.ok();
        assert!(!shown.contains("hush-hush") && !shown.contains("spelled.L"), "{shown}");
    }

    let circle = json!([{"name": "a", "needs": ["b"], "script": "x"}, {"name": "b", "needs": ["a"], "script": "x"}]);
    stack.apply(&workflow("v", circle, "")).await.failed(1, "a → b → a");
    stack.apply(&workflow("v", json!([{"name": "a", "job": "gone"}]), "")).await.failed(1, "no job named gone");
    let unused = workflow("v", json!([{"name": "a", "job": "j"}]), "parameters: {MOED: {}}");
    stack
        .apply(&(unused + &manifest("Job", "name: j", "script: x, parameters: {MODE: {default: a}}")))
        .await
        .failed(1, "no step gets it");
    let file =
        stack.write("v.yaml", workflow("v", json!([{"name": "a", "script": "x"}, {"name": "b", "approval": {}}]), ""));
    stack.cli(&["apply", "-f", &file, "--cluster", "berlin"]).await.ok();
    assert_eq!(stack.get(Kind::Workflow, "v").await.spec["steps"][0]["placement"]["cluster"], "berlin");
    // The step with a secret was tied to the only machine, and is not given to another without a word.
    assert_eq!(stack.get(Kind::Workflow, "w").await.spec["steps"][6]["placement"]["machine"], "local");
}

#[tokio::test]
async fn a_retry_keeps_the_steps_items_and_machines_that_succeeded_and_the_job_as_it_was() {
    let stack = Stack::start().await;
    let (_till, ledger, mended) = (stack.agent("till", &[]).await, stack.scratch("ledger"), stack.scratch("mended"));
    let note = format!(r#"echo "$OUTRIGGER_STEP$OUTRIGGER_ITEM" >> {ledger}"#);
    let make = r#"echo "N=$OUTRIGGER_ITEM" >> "$OUTRIGGER_OUTPUT"; echo "$OUTRIGGER_ITEM" > "$OUTRIGGER_ARTIFACTS/n""#;
    let mut steps = json!([
        {"name": "list", "script": format!(r#"{note}; echo "L=[1,2,3]" >> "$OUTRIGGER_OUTPUT""#)},
        {"name": "ask", "needs": ["list"], "approval": {}},
        {"name": "each", "needs": ["ask"], "forEach": "list.L", "script": format!("{note}; {make}; [ $OUTRIGGER_ITEM != 2 ] || [ -e {mended} ]")},
        {"name": "all", "rollout": {}, "script": format!("echo $OUTRIGGER_MACHINE >> {ledger}; [ $OUTRIGGER_MACHINE = local ] || [ -e {mended} ]")},
        {"name": "sum", "needs": ["each", "all"], "job": "sum", "envFrom": {"N": "each.N"}},
        {"name": "stop", "script": format!("{note}; {make}")},
        {"name": "tidy", "needs": ["sum", "stop"], "when": "always", "script": note},
    ]);
    let job = |script: &str| manifest("Job", "name: sum", &format!("parameters: {{N: {{}}}}, script: '{script}'"));
    stack
        .apply(&[workflow("w", steps.clone(), ""), job(r#"echo $N $(cat "$OUTRIGGER_INPUTS"/each/*/n)"#)].concat())
        .await
        .ok();
    let run = start(&stack, "w").await;
    step_is(&stack, &run, "ask", "Waiting").await;
    stack.apply(&job("echo changed")).await.ok();
    stack.cli(&["approve", &format!("run/{run}")]).await.ok();
    let first = ended(&stack, &run).await;
    assert_eq!(phases(&first), "Succeeded Succeeded Failed Failed Skipped Succeeded Succeeded = Failed");
    assert!(first.reason.starts_with("step each failed: 1 of 3 did not succeed; item 1 ended Failed"), "{first:?}");
    stack.cli(&["retry", &first.steps[0].run]).await.failed(1, "is a step of a workflow");
    stack.cli(&["retry", &run, "--failed"]).await.failed(1, "step tidy has run, and may have taken back");
    steps[6]["undoes"] = json!(["stop"]);
    stack.apply(&workflow("w", steps, "")).await.ok();

    fs::write(&mended, "").unwrap();
    fs::write(&ledger, "").unwrap();
    let retried = stack.cli(&["retry", &run, "--failed"]).await;
    assert!(retried.stderr.contains("job sum has changed since") && !retried.stderr.contains("workflow w has changed"));
    assert!(retried.ok().contains("sum | [\"1\",\"2\",\"3\"] 1 2 3\n"));
    let mut again = lines_of(&ledger);
    again.sort();
    assert_eq!(again, ["each2", "stop", "tidy", "till"]);
    stack.cli(&["retry", &run, "--failed"]).await.failed(1, "has been retried as run");
    stack.cli(&["delete", "run", &run]).await.ok();
    assert_eq!(stack.cli(&["artifacts", "get", &latest(&stack, "w").await.0, "each/0/n"]).await.ok(), "1\n");
}
