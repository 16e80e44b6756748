//! The console, in Chromium.

use std::fs;

use nix::sys::signal::Signal;
use outrigger_client::{Kind, Role};
use outrigger_e2e::{Browser, Stack, until};
use serde_json::json;

use crate::{
    alerts::{ALLOW, Inbox},
    architectures::{architecture, file, held, settles},
    gated, manifest,
};

const MARKUP: &str = "<img src=x onerror=alert(1)>";

pub async fn signed_in(stack: &Stack) -> Browser {
    let browser = Browser::start().await;
    browser.open(&stack.fact("/console")).await;
    browser.shows("h1", "Overview").await;
    browser
}

#[tokio::test]
async fn a_user_signs_in_writes_a_job_runs_it_reads_its_log_as_it_comes_and_cancels_another() {
    let (stack, browser) = (Stack::start().await, Browser::start().await);
    browser.open(&stack.fact("/web")).await;
    browser.fill("token", "wrong").await;
    browser.click("Sign in").await;
    browser.shows("[role=alert]", "token").await;
    browser.fill("token", &stack.fact("/token")).await;
    browser.click("Sign in").await;

    browser.click("Jobs").await;
    browser.shows(".empty", "No jobs yet").await;
    browser.click("New job").await;
    browser.fill("manifest", &manifest("Job", "name: greet", "comand: [true]")).await;
    browser.click("Check").await;
    browser.shows("dialog [role=alert]", "Line 5: spec.comand").await;
    let (script, gate) =
        gated(&stack, &format!(r"printf '\033[31mred\033[0m \033]0;title\007{MARKUP}\n'"), "echo last");
    browser.fill("manifest", &manifest("Job", "name: greet", &format!("script: {}", json!(script)))).await;
    browser.click("Check").await;
    browser.shows("dialog .note", "Job greet will be created").await;
    stack.cli(&["get", "job", "greet"]).await.failed(1, "no job named");
    browser.click("Apply").await;

    browser.click("Run now").await;
    browser.shows(".row", "red").await;
    assert_eq!(browser.texts(".row").await, [format!("red {MARKUP}")]);
    assert_eq!(browser.evaluate("document.querySelector('.row span').style.color").await, "var(--red)");
    fs::write(&gate, "").unwrap();
    browser.shows(".row", "last").await;
    browser.shows(".title", "Succeeded").await;

    fs::remove_file(gate).unwrap();
    browser.click("Retry").await;
    browser.shows(".title", "Running").await;
    browser.click("Cancel run").await;
    browser.click("Cancel run").await;
    browser.shows(".title", "Cancelled").await;
    stack.reaches(Kind::Run, &browser.texts("h1").await[0], "Cancelled").await;

    browser.click("greet").await;
    browser.click("Edit").await;
    browser.shows("dialog", "Edit job greet").await;
    browser.click("Check").await;
    browser.shows("dialog .note", "stays as it is").await;
    stack.apply(&manifest("Job", "name: greet", "command: [theirs]")).await.ok();
    browser.click("Apply").await;
    browser.shows("dialog [role=alert]", "Someone has changed it").await;
    browser.click("Close").await;

    browser.click("Jobs").await;
    browser.click("New job").await;
    browser.fill("manifest", &manifest("Job", "name: greet", "command: [mine]")).await;
    browser.click("Apply").await;
    browser.shows("dialog [role=alert]", "Job greet exists already").await;
    assert_eq!(stack.get(Kind::Job, "greet").await.spec["command"], json!(["theirs"]));
    browser.had_no_errors().await;
}

#[tokio::test]
async fn a_viewer_has_no_button_that_changes_anything_and_an_approver_approves_a_plan() {
    let stack = Stack::start().await;
    let path = stack.scratch("motd");
    stack.apply(&architecture("motd", &file("f", &path, MARKUP), "")).await.ok();
    settles(&stack, "motd", "Applied").await;
    let others = [
        manifest("Job", "name: job", "command: ['true'], schedule: {cron: '@yearly'}"),
        manifest("Provider", "name: web", "url: 'http://127.0.0.1:9'"),
        manifest("Daemon", "name: kept", "command: [sleep, '600'], placement: {anywhere: true}"),
        manifest("AlertRule", "name: rule", "events: [DiskFull], targets: [{kind: slack, webhookSecretRef: none}]"),
    ];
    stack.apply(&(architecture("motd", &file("g", &stack.scratch("other"), "new"), "") + &others.concat())).await.ok();
    stack.set_secret("key", "value").await;
    held(&stack, "motd").await;
    let run = stack.detach(&[], "sleep 600").await;

    let browser = Browser::start().await;
    let open = async |address: String| browser.open(&format!("{}/#{address}", stack.fact("/web"))).await;
    open(format!("token={}", stack.token(Role::Viewer, "", "").await)).await;
    browser.shows(".attention", "a critical plan waits").await;
    assert_eq!(browser.evaluate("location.hash").await, "#/");
    assert_eq!(
        browser.texts("aside nav a").await.join(" "),
        "Overview Runs Jobs Workflows Daemons Machines Clusters Kubernetes Sessions Providers Architectures Alerts People Secrets"
    );
    let pages = [
        "Runs",
        &format!("runs/{run}"),
        "Jobs",
        "jobs/job",
        "Daemons",
        "daemons/kept",
        "Alerts",
        "People",
        "Machines",
        "machines/local",
        "Clusters",
        "clusters/local",
        "Kubernetes",
        "Providers",
        "providers/web",
        "Secrets",
        "Architectures",
        "architectures/local/default/motd",
    ];
    for page in pages {
        open(format!("/{}", page.to_lowercase())).await;
        browser.shows("h1", page.rsplit('/').next().unwrap()).await;
        let mut buttons = browser.texts("main button:not([hidden]), main [role=alert]").await;
        buttons.retain(|text| !["Filter", "Copy", "Download", "Times", "Attempt 1"].contains(&text.as_str()));
        assert_eq!(buttons, [""; 0], "{page}");
    }

    open(format!("token={}", stack.token(Role::Approver, "", "").await)).await;
    browser.shows(".who", "approver").await;
    open("/architectures/local/default/motd".into()).await;
    browser.shows(".diff .removed", &path).await;
    assert_eq!(fs::read_to_string(&path).unwrap(), MARKUP);
    browser.click("Approve").await;
    browser.shows("td", "approved by").await;
    assert!(!fs::exists(path).unwrap());
    until("the plan is gone", async || browser.texts(".diff").await.is_empty()).await;
    browser.had_no_errors().await;
}

#[tokio::test]
async fn a_machine_is_added_drained_and_seen_to_go_offline_with_no_reload_even_after_control_restarts() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let browser = signed_in(&stack).await;
    browser.evaluate("window.sameLoad = true").await;
    browser.click("Machines").await;
    browser.shows(".empty", "An owner can add one").await;
    browser.click("Add a machine").await;
    browser.fill("cluster", "berlin").await;
    browser.fill("labels", "role=db, floor=2").await;
    browser.fill("user", &outrigger_e2e::run_as_itself().replace("--run-as=", "")).await;
    browser.click("Make the command").await;
    browser.shows("dialog pre", "outrigger agent").await;
    let pasted = browser.texts("dialog pre").await[0].replace("\noutrigger agent", "\nexec \"$0\" agent --name box");
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", &pasted]).arg(outrigger_e2e::outrigger().get_program()).env_clear();
    let mut agent = outrigger_e2e::Process::start(
        shell.env("PATH", "/usr/bin:/bin").env("HOME", stack.scratch("")).current_dir(stack.scratch("")),
    );
    browser.click("Done").await;
    browser.shows("td", "Online").await;

    browser.click("Drain").await;
    browser.shows("td", "Drained").await;
    assert_eq!(stack.get(Kind::Machine, "box").await.spec["drained"], true);
    stack.restart("control", Signal::SIGKILL).await;
    stack.cli(&["label", "machine", "box", "rack=7"]).await.ok();
    browser.shows("td", "rack=7").await;
    agent.stop(Signal::SIGKILL).await;
    browser.shows("td", "Offline").await;
    assert_eq!(browser.evaluate("window.sameLoad").await, true);
    browser.had_no_errors().await;
}

#[tokio::test]
async fn an_owner_keeps_a_daemon_tests_an_alert_rule_and_finds_renames_and_deletes_a_machine() {
    let (stack, inbox) = (Stack::start_with(&[], &[ALLOW]).await, Inbox::start().await);
    let (browser, _agent) = (signed_in(&stack).await, stack.agent("till", &[]).await);
    browser.click("Daemons").await;
    browser.click("New daemon").await;
    let script = json!(format!("echo '{MARKUP}' on $OUTRIGGER_MACHINE; exec sleep 600"));
    let spec = format!("script: {script}, placement: {{machine: local}}, update: {{minHealthy: 1s}}");
    browser.fill("manifest", &manifest("Daemon", "name: kept", &spec)).await;
    browser.click("Apply").await;
    browser.click("kept").await;
    browser.shows(".title", "Ready").await;
    browser.click("Restart").await;
    browser.click("Restart").await;
    until("both starts show", async || {
        browser.texts(".row").await.iter().filter(|row| **row == format!("{MARKUP} on local")).count() == 2
    })
    .await;

    browser.click("Alerts").await;
    browser.click("New alert rule").await;
    browser.fill("manifest", &inbox.rule("rule", "events: [DaemonDown]")).await;
    browser.click("Apply").await;
    browser.click("Test").await;
    browser.click("Send").await;
    browser.shows("dialog", "Delivered").await;
    browser.click("Done").await;
    assert_eq!(inbox.so_far("/rule").len(), 1);

    browser.click("Machines").await;
    browser.shows("td", std::env::consts::ARCH).await;
    browser.fill("search", &format!("TIL {}", env!("CARGO_PKG_VERSION"))).await;
    browser.click("Filter").await;
    until("one is found", async || browser.texts("td[data-name=Machine]").await == ["till"]).await;
    browser.click("till").await;
    browser.shows(".facts", fs::read_to_string("/proc/sys/kernel/osrelease").unwrap().trim()).await;
    browser.shows(".facts", "Load average").await;
    browser.click("Rename").await;
    browser.fill("name", "front").await;
    browser.click("Rename").await;
    browser.shows("h1", "front").await;
    for button in ["Revoke", "Revoke", "Delete", "Delete"] {
        browser.click(button).await;
    }
    until("it is gone", async || browser.texts("td[data-name=Machine]").await == ["local"]).await;
    browser.had_no_errors().await;
}

#[tokio::test]
async fn a_long_log_is_drawn_a_screen_at_a_time_and_searched_whole() {
    let stack = Stack::start().await;
    let (browser, run) = (signed_in(&stack).await, stack.detach(&[], "seq 200000").await);
    browser.open(&format!("{}/#/runs/{run}", stack.fact("/web"))).await;
    browser.shows(".row", "200000").await;
    assert!(browser.texts(".row").await.len() < 100);
    browser.fill("search", "12345").await;
    browser.shows(".found", "1 of 12").await;
    browser.click("↑").await;
    browser.shows(".row.current", "123459").await;

    // However the text is cut, it gives the rows that cutting it plainly does.
    let differs = r#"{
        const { Lines } = await import("/console/log-lines.js");
        let seed = 1;
        const below = (bound) => (seed = (seed * 48271) % 2147483647) % bound;
        for (let round = 0; round < 30; round++) {
            const all = Array.from({ length: below(400) }, (_, index) => `${index}`.padEnd([0, 80, 1999, 2000, 2001, 6000][below(6)], "x"));
            const [text, lines] = [all.join("\n") + (round % 2 && all.length ? "\n" : ""), new Lines()];
            for (let at = 0; at < text.length; ) lines.append(text.slice(at, (at += 1 + below([3, 3000, 200000][below(3)]))));
            const rows = all.flatMap((line) => line.match(/.{1,2000}/g));
            const from = below(rows.length + 1);
            const got = [lines.length, lines.slice(from, from + 90).map((row) => row[0].text), [...lines.find("1", from)].flat()];
            const holding = rows.flatMap((row, index) => (index >= from && row.includes("1") ? [index] : []));
            if (JSON.stringify(got) !== JSON.stringify([rows.length, rows.slice(from, from + 90), holding])) return round;
        }
        return "never";
    }"#;
    assert_eq!(browser.evaluate(differs).await, "never");
    browser.had_no_errors().await;
}
