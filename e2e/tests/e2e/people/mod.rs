//! Signing in, against an identity provider that we did not write.

mod id_tokens;

use std::{env, path::Path, process::Command};

use axum::{Router, extract::Request};
use outrigger_e2e::{Browser, Origin, Process, Stack, eventually, outrigger, until};
use serde_json::json;

use crate::{
    gateway::provide,
    manifest,
    roles::{ANA, binding, helpdesk},
};

fn settings(issuer: &str) -> [(&str, &str); 3] {
    [
        ("CONTROL__OIDC__ISSUER", issuer),
        ("CONTROL__OIDC__CLIENT_ID", "outrigger"),
        ("CONTROL__OIDC__CLIENT_SECRET", "hunter2"),
    ]
}

async fn stack_with(issuer: &str, more: &[(&str, &str)]) -> Stack {
    Stack::start_with(&[], &[&settings(issuer), more].concat()).await
}

/// The provider's page has a button for each of its people. Only their group binds `cleo`, and nothing binds `dan`.
async fn start() -> (Stack, Browser, Process) {
    let python = env::var("WORKER_PYTHON").expect("scripts/test sets WORKER_PYTHON");
    let mut command = Command::new(Path::new(&python).with_file_name("oidc-provider-mock"));
    command.args(["--host", "127.0.0.1", "--port", "0"]);
    for (name, groups) in [("cleo", ["it-helpdesk"]), ("dan", ["sales"])] {
        let claims =
            json!({"sub": name, "email": format!("{name}@example.com"), "email_verified": true, "groups": groups});
        command.args(["--user-claims", &claims.to_string()]);
    }
    let mut provider = Process::start(&mut command);
    provider.printed("running on http://").await;
    let said = provider.stderr() + &provider.stdout();
    let issuer = said.split_whitespace().find(|word| word.starts_with("http://127.0.0.1:")).unwrap();
    let stack = stack_with(issuer, &[]).await;
    helpdesk(&stack).await;
    (stack, Browser::start().await, provider)
}

#[tokio::test]
async fn the_helpdesk_signs_in_to_the_console_sees_one_button_and_is_signed_out_by_an_owner() {
    let (stack, browser, _provider) = start().await;
    stack.apply(&manifest("Job", "name: other", "command: [id]")).await.ok();
    browser.open(&stack.fact("/web")).await;
    browser.click("Sign in with your account").await;
    browser.click("dan").await;
    browser.shows("[role=alert]", "dan@example.com has no role").await;

    browser.open(&(stack.fact("/web") + "/#/jobs?search=till")).await;
    browser.click("Sign in with your account").await;
    browser.click("cleo").await;
    browser.shows("td", "Restarts one till").await;
    assert_eq!(browser.evaluate("location.hash").await, "#/jobs?search=till");
    assert_eq!(browser.texts("aside nav a").await, ["Runs", "Jobs"]);
    browser.click("Jobs").await;
    until("one button shows", async || browser.texts("main button").await == ["Run now"]).await;
    browser.click("Run now").await;
    browser.fill("parameter:TILL", "4; reboot").await;
    browser.click("Run").await;
    browser.shows("dialog [role=alert]", "TILL").await;
    browser.fill("parameter:TILL", "till-4").await;
    browser.click("Run").await;
    browser.shows(".row", "restarted till-4 soft").await;
    browser.shows(".facts", "cleo@example.com").await;

    let people = stack.cli(&["people", "list"]).await.ok();
    assert!(people.lines().any(|line| line.starts_with("cleo@") && line.contains("it-helpdesk")), "{people}");
    assert!(!people.contains("dan@"));
    let of_dan = async || stack.cli(&["audit", "--actor", "dan@example.com"]).await.ok();
    until("the refusal is audited as theirs", async || of_dan().await.contains("sales")).await;
    stack.cli(&["people", "sign-out", "Cleo@example.com"]).await.ok();
    browser.shows("[role=alert]", "Your sign-in has ended").await;
    browser.had_no_errors().await;
}

#[tokio::test]
async fn whoever_opens_a_protected_app_signs_in_and_comes_back_to_that_page() {
    let (stack, browser, _provider) = start().await;
    let page = async |request: Request| {
        let has_credential = ["authorization", "cookie"].iter().any(|name| request.headers().contains_key(*name));
        axum::response::Html(format!("<h1>{} {has_credential}</h1>", request.uri()))
    };
    let origin = Origin::serve(Router::new().fallback(page)).await;
    let mut hosts = Vec::new();
    for name in ["wiki", "payroll"] {
        provide(&stack, name, &origin.url, "").await;
        let link = url::Url::parse(stack.cli(&["open", name]).await.ok().trim()).unwrap();
        hosts.push(link.origin().ascii_serialization());
    }
    browser.open(&format!("{}/pages/tills?page=2", hosts[0])).await;
    browser.click("cleo").await;
    browser.shows("h1", "/pages/tills?page=2 false").await;

    browser.open(&hosts[1]).await;
    browser.click("cleo").await;
    browser.shows("[role=alert]", "payroll is not open to you").await;
    assert_eq!(stack.client.people().await.unwrap().last().unwrap().sign_ins, 1);
    for (name, action) in [("wiki", "exchange"), ("payroll", "refused")] {
        let target = format!("provider/{name}");
        let entries = async || stack.cli(&["audit", "--target", &target, "--actor", "cleo@example.com"]).await.ok();
        until("the visit is audited", async || entries().await.contains(action)).await;
    }
    assert!(!stack.cli(&["audit"]).await.ok().contains("authentication failed"));

    stack.cli(&["people", "sign-out", "cleo@example.com"]).await.ok();
    until("it is sent to sign in again", async || {
        browser.open(&hosts[0]).await;
        browser.texts("button").await.iter().any(|text| text.trim() == "cleo")
    })
    .await;
}

#[tokio::test]
async fn a_terminal_signs_in_through_a_browser_elsewhere() {
    let (stack, browser, _provider) = start().await;
    let command = |line: &str| {
        let mut command = outrigger();
        Process::start(
            command
                .env("OUTRIGGER_CONFIG", stack.scratch("own/cli.toml"))
                .args(line.split(' '))
                .stdin(std::process::Stdio::null()),
        )
    };
    let login_as = async |name: &str| {
        let mut login = command(&format!("login {}", stack.fact("/web")));
        let url = eventually("it shows where to go", async || {
            login.stderr().split_whitespace().find(|word| word.contains("/auth/device/")).map(str::to_owned)
        })
        .await;
        browser.open(&url).await;
        browser.shows("strong", url.rsplit('/').next().unwrap()).await;
        browser.click("Continue").await;
        browser.click(name).await;
        (login.finish().await, url)
    };
    login_as("dan").await.0.failed(1, "dan@example.com has no role");
    let (login, url) = login_as("cleo").await;
    assert_eq!(login.ok(), "logged in to project default as cleo@example.com (helpdesk)\n");
    browser.shows("h1", "The terminal is signed in").await;
    browser.open(&url).await;
    browser.shows("[role=alert]", "was used").await;

    let own = command("whoami -o json").finish().await.json();
    let lasts = |field: &str| own["token"][field].as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_second();
    assert_eq!(lasts("expiresAt") - lasts("createdAt"), 12 * 3600);
    assert_eq!(command("run job/restart-till --param TILL=till-9").finish().await.ok(), "restarted till-9 soft\n");
    command("can-i get machines").finish().await.failed(1, "cleo@example.com");
    stack.apply(&binding("viewers", "viewer", "users: [CLEO@example.com]")).await.ok();
    command("can-i get machines").finish().await.ok();
    for said in ["cleo@example.com is signed out\n", "you are signed out already\n"] {
        assert_eq!(command("logout").finish().await.ok(), said);
    }
    assert_eq!(command("whoami").finish().await.code, Some(1));
}

#[tokio::test]
async fn tokens_work_while_the_provider_is_away_and_show_their_person_and_last_use() {
    let gone = Origin::serve(Router::new()).await;
    let stack = stack_with(&gone.url, &[]).await;
    let token = helpdesk(&stack).await;
    let reply = outrigger_e2e::send(http::Request::get(stack.fact("/web") + "/auth/start"), "").await.unwrap();
    assert!(reply.status == 503 && reply.text().contains("identity provider's configuration"), "{}", reply.text());

    let listed = async || {
        let all = stack.cli(&["token", "list", "-o", "json"]).await.json();
        all["items"].as_array().unwrap().iter().find(|token| token["user"] == ANA).unwrap().clone()
    };
    assert!(listed().await["lastUsedAt"].is_null());
    stack.cli_as(&token, "get jobs").await.ok();
    until("its use shows", async || listed().await["lastUsedAt"].is_string()).await;
    assert!(stack.cli(&["people", "sign-out", ANA, "--keep-tokens"]).await.stderr.contains("still act as them: 1"));
    stack.cli(&["people", "sign-out", ANA]).await.ok();
    assert_eq!(stack.cli_as(&token, "get jobs").await.code, Some(1));
}
