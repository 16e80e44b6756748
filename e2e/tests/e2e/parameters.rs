//! A job's parameters.

use outrigger_client::Kind;
use outrigger_e2e::Stack;
use serde_json::json;

use crate::manifest;

#[tokio::test]
async fn values_are_checked_before_anything_starts_and_reach_the_job_as_text() {
    let stack = Stack::start().await;
    let parameters = "TILL: {pattern: 'till-[0-9]+'}, MODE: {choices: [soft, hard], default: soft},
        COUNT: {type: integer, default: 1}, FORCE: {type: boolean, default: false}, NOTE: {default: none}";
    let spec = format!(r#"script: 'echo "$TILL $MODE $COUNT $FORCE $NOTE"', parameters: {{{parameters}}}"#);
    stack.apply(&manifest("Job", "name: j", &spec)).await.ok();
    let run = async |values: &[&str]| {
        let flags = values.iter().flat_map(|value| ["--param", value]);
        stack.cli(&["run", "job/j"].into_iter().chain(flags).collect::<Vec<_>>()).await
    };
    for (values, saying) in [
        (&[][..], "TILL"),
        (&["TIL=till-1"], "TILL"),
        (&["TILL="], "TILL"),
        (&["TILL=till-1; id"], "till-[0-9]+"),
        (&["TILL=till-1\n"], "till-[0-9]+"),
        (&["TILL=till-1", "TILL=till-2"], "TILL"),
        (&["TILL=till-1", "MODE=sfot"], "soft"),
        (&["TILL=till-1", "COUNT=1.5"], "COUNT"),
        (&["TILL=till-1", "FORCE=maybe"], "FORCE"),
        (&["TILL=till-1", "PATH=/tmp"], "unknown parameter"),
    ] {
        let refused = run(values).await;
        assert!(refused.code != Some(0) && refused.stderr.contains(saying), "{values:?}: {}", refused.stderr);
    }
    stack.cli(&["run", "job/j", "--param", "TILL=till-1", "--env", "TILL=x"]).await.failed(1, "that is a parameter");
    assert_eq!(stack.runs("").await.len(), 0);

    assert_eq!(run(&["TILL=till-1", "NOTE=$(id) `id` é=\"'"]).await.ok(), "till-1 soft 1 false $(id) `id` é=\"'\n");
    let given = json!({"parameters": {"TILL": "till-2", "COUNT": 3, "FORCE": true}});
    let name = stack.rest("POST jobs/j/start", given).await.json(201)["metadata"]["name"].as_str().unwrap().to_owned();
    let ended = stack.reaches(Kind::Run, &name, "Succeeded").await;
    let all = json!({"TILL": "till-2", "MODE": "soft", "COUNT": "3", "FORCE": "true", "NOTE": "none"});
    assert_eq!(ended.status["parameters"], all);
    assert_eq!(stack.cli(&["retry", &name]).await.ok(), "till-2 soft 3 true none\n");
    assert_eq!(stack.runs("").await.pop().unwrap().0.status["parameters"], all);
}

#[tokio::test]
async fn a_schedule_gives_each_parameter_its_default_and_needs_one() {
    let stack = Stack::start().await;
    let job = |name: &str, parameter: &str, more: &str| {
        let spec = format!(
            "script: 'echo $MODE', parameters: {{MODE: {{{parameter}}}}}, schedule: {{cron: '* * * * * *', {more}}},
            placement: {{machine: local}}"
        );
        manifest("Job", &format!("name: {name}"), &spec)
    };
    stack.apply(&job("a", "", "")).await.failed(1, "default");
    stack.apply(&job("a", "choices: [a], default: b", "")).await.failed(1, "MODE");
    stack.apply(&job("a", "pattern: '(', default: a", "")).await.failed(1, "pattern");
    stack.apply(&job("a", "default: a, choices: ", "")).await.failed(1, "is empty");
    stack.apply(&(job("a", "default: soft", "") + &job("b", "default: soft", "firedBy: machine"))).await.ok();
    for job in ["a", "b"] {
        let selector = format!("outrigger.dev/job={job}");
        let found =
            async || stack.runs(&selector).await.into_iter().map(|(run, _)| run).find(|run| run.phase() == "Succeeded");
        let run = outrigger_e2e::eventually("it has run", found).await;
        assert_eq!(stack.cli(&["logs", &run.metadata.name]).await.ok(), "soft\n");
        assert_eq!(
            (&run.status["startedBy"], &run.status["parameters"]),
            (&json!("schedule"), &json!({"MODE": "soft"}))
        );
    }
}
