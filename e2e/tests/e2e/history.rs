//! What ran, who started it, and what changed.

use jiff::{Timestamp, ToSpan};
use outrigger_client::Kind;
use outrigger_e2e::{Stack, until};
use serde_json::Value;

use crate::{
    console::signed_in,
    gated, manifest,
    roles::{ANA, binding},
};

async fn lines(stack: &Stack, line: &str) -> Vec<String> {
    stack.cli(&line.split(' ').collect::<Vec<_>>()).await.ok().lines().skip(1).map(str::to_owned).collect()
}

async fn names(stack: &Stack, flags: &str) -> Vec<String> {
    let rows = lines(stack, &format!("get runs {flags}")).await;
    rows.iter().map(|row| row.split(' ').next().unwrap().to_owned()).collect()
}

#[tokio::test]
async fn what_failed_on_a_machine_on_a_day_who_started_it_and_with_what_is_one_command_or_three_clicks() {
    let stack = Stack::start().await;
    let _agent = stack.agent("berlin-1", &[]).await;
    let job = manifest("Job", "name: ends", "script: 'exit $CODE', parameters: {CODE: {type: integer}}");
    stack.apply(&(job + &binding("ana", "editor", &format!("users: [{ANA}]")))).await.ok();
    let token = stack.token_with(&["--user", ANA]).await;
    let (sql, _connection) = stack.sql("database-superuser.url").await;
    let mut runs = Vec::new();
    for (machine, code, days) in
        [("berlin-1", 1, 4), ("berlin-1", 7, 3), ("berlin-1", 0, 3), ("local", 1, 3), ("berlin-1", 1, 2)]
    {
        let name =
            stack.cli_as(&token, &format!("run job/ends --detach --machine {machine} --param CODE={code}")).await.ok();
        stack.reaches(Kind::Run, name.trim(), if code == 0 { "Succeeded" } else { "Failed" }).await;
        let age = "UPDATE runs SET created_at = date_trunc('day', now(), 'UTC') + make_interval(hours => 12 - 24 * $2) WHERE name = $1";
        sql.execute(age, &[&name.trim(), &days]).await.unwrap();
        runs.push(name.trim().to_owned());
    }
    let [before, it, fine, there, after] = std::array::from_fn(|index| &*runs[index]);
    let noon = stack.get(Kind::Run, it).await.metadata.created_at.unwrap();
    let [day, next] = [noon, noon + 24.hours()].map(|at| at.to_zoned_datetime(jiff::tz::TimeZone::system()).date());

    let rows = lines(&stack, &format!("get runs --machine berlin-1 --phase Failed --since {day} --until {next}")).await;
    assert!(rows.len() == 1 && [it, ANA, "job/ends CODE=7"].iter().all(|part| rows[0].contains(part)), "{rows:?}");
    assert_eq!(names(&stack, "--job ends --phase Succeeded,Queued").await, [fine]);
    assert_eq!(names(&stack, "--since 1h").await, [""; 0]);
    assert_eq!(names(&stack, "--until 1h --machine local").await, [there]);
    for (flags, saying) in
        [("--phase Faild", "Failed"), ("--since tuesdy", "tuesdy"), ("--since 1h --until 2h", "since")]
    {
        let refused = stack.cli(&format!("get runs {flags}").split(' ').collect::<Vec<_>>()).await;
        assert!(refused.code != Some(0) && refused.stderr.contains(saying), "{flags}: {}", refused.stderr);
    }
    stack.cli(&["get", "jobs", "--since", "1h"]).await.failed(2, "runs");
    let query =
        format!("machine=berlin-1&phase=Failed,Lost&job=ends&since={}&until={}", noon - 1.hour(), noon + 1.hour());
    let found = stack.rest(&format!("GET runs?{query}"), Value::Null).await.json(200)["items"].take();
    assert_eq!(
        (found.as_array().unwrap().len(), &found[0]["status"]["overrides"]["placement"]["machine"]),
        (1, &"berlin-1".into())
    );

    let browser = signed_in(&stack).await;
    for link in ["Machines", "berlin-1", "What failed"] {
        browser.click(link).await;
    }
    until("the failures show", async || browser.texts("td[data-name=Run]").await == [after, it, before]).await;
    browser.shows("td", "CODE=7").await;
    browser.shows("td", ANA).await;
    browser.evaluate(&format!("location.hash += '&from={day}&to={day}'")).await;
    until("one day's show", async || browser.texts("td[data-name=Run]").await == [it]).await;
    browser.had_no_errors().await;
}

#[tokio::test]
async fn the_audit_log_has_each_command_and_change_with_no_secret_and_outlives_the_run() {
    let stack = Stack::start().await;
    stack.apply(&binding("ana", "editor", &format!("users: [{ANA}]"))).await.ok();
    let token = stack.token_with(&["--user", ANA]).await;
    stack.set_secret("key", "hunter2").await;
    stack.cli_as(&token, "run --secret KEY=key --env WORD=hunter3 -- echo the-command").await.ok();
    let gone = names(&stack, "--limit 1").await.remove(0);
    stack.cli_as(&token, &format!("delete run {gone}")).await.ok();
    for (script, word) in [("one", "hunter4"), ("two", "hunter5")] {
        stack.apply(&manifest("Job", "name: j", &format!("script: echo {script}, env: {{WORD: {word}}}"))).await.ok();
    }

    let of_run = lines(&stack, &format!("audit --target run/{gone} --actor {ANA}")).await;
    let placed = of_run.iter().find(|row| row.contains("machine/local")).unwrap_or_else(|| panic!("{of_run:#?}"));
    assert!(placed.contains("echo the-command") && of_run.last().unwrap().contains(" delete "), "{of_run:#?}");
    assert!(lines(&stack, "audit --target machine/local --since 1h").await.concat().contains("echo the-command"));
    let of_job = lines(&stack, "audit --target jobs/j").await;
    assert!(of_job[1].contains(r#"spec.script = "echo two", was "echo one"; spec.env.WORD changed"#), "{of_job:#?}");
    assert_eq!(lines(&stack, "audit --target job/j --actor ana@example.com").await, [""; 0]);
    assert_eq!(lines(&stack, "audit --until 1h").await, [""; 0]);
    stack.cli(&["audit", "--target", "jbo/j"]).await.failed(1, "Job");
    assert!(!stack.cli(&["audit", "-o", "json"]).await.ok().contains("hunter"));
}

#[tokio::test]
async fn each_line_of_a_log_has_the_time_at_which_it_was_written() {
    let stack = Stack::start().await;
    let (script, gate) = gated(&stack, "echo one", "echo two");
    let (began, run) = (Timestamp::now(), stack.detach(&[], &script).await);
    until("the first is stored", async || stack.cli(&["logs", &run]).await.ok() == "one\n").await;
    let between = Timestamp::now();
    std::fs::write(gate, "").unwrap();
    let log = stack.cli(&["logs", "--follow", "--timestamps", &run]).await.ok();
    let read =
        |line: &str| line.split_once(' ').map(|(time, text)| (time.parse::<Timestamp>().unwrap(), text.to_owned()));
    let [(first, one), (second, two)] = log.lines().filter_map(read).collect::<Vec<_>>().try_into().unwrap();
    assert_eq!([one, two], ["one", "two"]);
    assert!([began, first, between, second, Timestamp::now()].map(Timestamp::as_millisecond).is_sorted(), "{log}");
}

#[tokio::test]
async fn cancel_takes_the_filters_and_spares_what_they_do_not_match() {
    let stack = Stack::start().await;
    let mut runs = Vec::new();
    for flags in [
        ["--machine", "away", "--label", "a=b"],
        ["--machine", "away", "--label", "a=c"],
        ["--machine", "other", "--label", "a=b"],
    ] {
        runs.push(stack.detach(&flags, "true").await);
    }
    let viewer = stack.token_with(&["--role", "viewer"]).await;
    assert!(stack.cli_as(&viewer, "cancel --machine other --dry-run").await.ok().contains("would go on"));
    stack.cli(&["cancel", "--job", "slw"]).await.failed(1, "no job named");
    stack.cli(&["get", "runs", "--machine", "awya"]).await.failed(0, "no machine named");
    stack.cli(&["cancel"]).await.failed(2, "give either");
    stack.cli(&["cancel", "-l", ""]).await.failed(2, "");
    assert_eq!(stack.cli(&["cancel", "--machine", "away", "--dry-run"]).await.ok().lines().count(), 2);
    assert_eq!(
        stack.cli(&["cancel", "--machine", "away", "-l", "a=b"]).await.ok(),
        format!("run/{} cancelled\n", runs[0])
    );
    assert_eq!(names(&stack, "--phase Queued").await, [&*runs[2], &runs[1]]);
}

#[tokio::test]
async fn the_console_asks_before_a_rollout_combines_its_output_and_folds_its_children_away() {
    let stack = Stack::start().await;
    let _agents =
        (stack.agent("a", &["--label", "role=till"]).await, stack.agent("b", &["--label", "role=till"]).await);
    let browser = signed_in(&stack).await;
    browser.click("Runs").await;
    browser.click("Run a script").await;
    browser.fill("script", "echo from $OUTRIGGER_MACHINE").await;
    browser.fill("labels", "role=till").await;
    browser.evaluate("document.querySelector('[name=where]').selectedIndex = 1").await;
    browser.click("Run").await;
    browser.shows("dialog .note", "This runs on 2 machines: a, b.").await;
    assert_eq!(stack.runs("").await.len(), 0);
    browser.click("Run").await;
    browser.shows(".row", "from a").await;
    browser.shows(".row", "from b").await;
    browser.click("Runs").await;
    browser.shows("td", "2 in a rollout").await;
    assert_eq!((browser.texts("td[data-name=Run]").await.len(), stack.runs("").await.len()), (1, 3));

    browser.click("People").await;
    for button in ["New role", "Apply", "New binding", "Apply"] {
        browser.click(button).await;
    }
    browser.shows("td", "it-helpdesk").await;
    browser.shows("td", "named restart-till").await;
    browser.had_no_errors().await;
}
