//! Projects, tokens, and the audit log.

use std::{fs::File, time::Instant};

use axum::{Router, routing::get};
use futures::{StreamExt, TryStreamExt};
use nix::sys::signal::Signal;
use outrigger_client::{Filter, Kind, NewRun, Reason, Role, kinds::RunSpec};
use outrigger_e2e::{Origin, Process, Stack, in_time, outrigger, send, until};
use outrigger_identity::{join, token::Token};
use serde_json::Value;

use crate::{gateway::provide, manifest};

async fn gateway(stack: &Stack, path: &str, token: &str) -> u16 {
    send(http::Request::get(stack.fact("/gateway") + path).header("authorization", format!("Bearer {token}")), "")
        .await
        .unwrap()
        .status
        .as_u16()
}

#[tokio::test]
async fn projects_share_nothing() {
    let stack = Stack::start().await;
    stack.apply(&manifest("Project", "name: shop", "")).await.ok();
    let token = stack.cli(&["token", "create", "--project", "shop", "--role", "owner"]).await.ok();
    let shop = async |arguments: &[&str]| {
        Process::start(stack.command(arguments).env("OUTRIGGER_TOKEN", token.trim())).finish().await
    };
    stack.client.set_secret("password", b"default's").await.unwrap();
    let theirs = stack.detach(&[], "true").await;

    shop(&["logs", &theirs]).await.failed(1, "there is no run");
    shop(&["run", "--secret", "P=password", "--", "true"]).await.failed(1, "secret password has no value");
    shop(&["apply", "-f", &stack.write("p.yaml", manifest("Project", "name: third", ""))])
        .await
        .failed(1, "only an owner of the default project");
    stack.cli(&["get", "runs", "--project", "shop"]).await.failed(1, "belongs to project default");
    let run = shop(&["run", "--detach", "--machine", "local", "--", "true"]).await.ok();
    assert_eq!(
        shop(&["get", "run", run.trim(), "-o", "json"]).await.json()["status"]["reason"],
        "no machine is named local"
    );

    let join = stack.write("shop.token", shop(&["join-token", "create", "--cluster", "local"]).await.ok());
    let _agent = stack.spawn(&["agent", "--dir", &stack.scratch("shop"), "--name", "local", "--join-file", &join]);
    shop(&["wait", "run", run.trim(), "--for", "phase=Succeeded"]).await.ok();
    let origin = Origin::serve(Router::new().fallback(get("shop"))).await;
    shop(&[
        "apply",
        "-f",
        &stack.write("web.yaml", manifest("Provider", "name: web", &format!("url: '{}'", origin.url))),
    ])
    .await
    .ok();
    shop(&["wait", "provider", "web", "--for", "phase=Ready"]).await.ok();
    let caller = stack.token(Role::Caller, "shop", "").await;
    assert_eq!(
        [
            gateway(&stack, "/p/web--shop/", &caller).await,
            gateway(&stack, "/p/web--shop/", &stack.fact("/gatewayToken")).await
        ],
        [200, 404]
    );

    stack.cli(&["delete", "project", "shop"]).await.failed(1, "still has resources");
    for target in [&format!("run/{}", run.trim()), "provider/web", "machine/local", "cluster/local"] {
        shop(&["delete", target]).await.ok();
    }
    stack.cli(&["delete", "project", "shop"]).await.ok();
    shop(&["get", "runs"]).await.failed(1, "authentication failed");
}

#[tokio::test]
async fn a_token_with_a_cluster_stays_in_it() {
    let stack = Stack::start().await;
    let _agent = stack.agent("berlin-1", &[]).await;
    stack.client.set_secret("password", b"hunter2").await.unwrap();
    let jobs = [("name: anywhere", ""), ("name: here", "placement: {cluster: berlin}, secrets: {P: password}")];
    stack
        .apply(&jobs.map(|(metadata, spec)| manifest("Job", metadata, &format!("script: 'true', {spec}"))).concat())
        .await
        .ok();
    let token = stack.token(Role::Editor, "", "berlin").await;
    let editor = async |arguments: &[&str]| {
        Process::start(stack.command(arguments).env("OUTRIGGER_TOKEN", &token)).finish().await
    };

    editor(&["run", "--cluster", "berlin", "--", "true"]).await.ok();
    editor(&["run", "job/here"]).await.ok();
    editor(&["run", "--machine", "local", "--", "true"]).await.failed(1, "only what is in cluster berlin");
    editor(&["run", "job/here", "--env", "ENV=/tmp/mine"]).await.failed(1, "may not name secrets");
    let takeover =
        stack.write("job.yaml", manifest("Job", "name: anywhere", "script: a, placement: {cluster: berlin}"));
    editor(&["apply", "-f", &takeover]).await.failed(1, "only what is in cluster berlin");
    editor(&["get", "machine", "local"]).await.failed(1, "there is no machine");
    editor(&["watch", "machines", "--cluster", "local"]).await.failed(1, "only cluster berlin");
}

#[tokio::test]
async fn a_token_ends_when_it_expires_or_is_revoked_and_takes_its_lesser_ones_along() {
    let stack = Stack::start().await;
    let origin = Origin::serve(Router::new().fallback(get("hello"))).await;
    provide(&stack, "web", &origin.url, "").await;
    let made = Instant::now();
    let brief = stack.cli(&["token", "create", "--role", "caller", "--ttl", "3s"]).await.ok();
    assert!(gateway(&stack, "/p/web/", brief.trim()).await == 200 || made.elapsed().as_secs() >= 3);
    until("it has expired", async || gateway(&stack, "/p/web/", brief.trim()).await == 401).await;

    let made = stack.cli(&["token", "create", "--role", "Editor", "--name", "ci", "-o", "json"]).await.json();
    let editor = stack.client_as(made["token"].as_str().unwrap());
    let (lesser, _) = editor.exchange_token(Role::Caller).await.unwrap();
    assert_eq!(gateway(&stack, "/p/web/", &lesser).await, 200);
    let mut events = editor.watch(&Filter::new(Kind::Object), None);
    events.try_next().await.unwrap();

    stack.cli(&["token", "revoke", made["id"].as_str().unwrap()]).await.ok();
    assert_eq!(editor.who_am_i().await.unwrap_err().reason(), Some(Reason::Unauthenticated));
    assert_eq!(
        in_time("the watch's end", events.try_for_each(async |_| Ok(()))).await.unwrap_err().reason(),
        Some(Reason::Unauthenticated)
    );
    until("the gateway refuses it", async || gateway(&stack, "/p/web/", &lesser).await == 401).await;
    assert!(
        stack.cli(&["token", "list"]).await.ok().lines().any(|line| line.contains(" ci ") && line.contains("revoked"))
    );
}

#[tokio::test]
async fn failed_authentication_tells_nothing_and_is_limited() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let (real, revoked) = (stack.fact("/token"), stack.token(Role::Owner, "", "").await);
    stack.client.revoke_token(Token::parse(&revoked).unwrap().id()).await.unwrap();
    let began = Instant::now();
    for wrong in ["nonsense", Token::generate().expose(), &format!("{}{}", &real[..21], "0".repeat(64)), &revoked] {
        assert_eq!(stack.client_as(wrong).who_am_i().await.unwrap_err().to_string(), "authentication failed");
    }
    let guesser = stack.client_as("guess");
    let failures = futures::stream::repeat(()).then(|()| guesser.who_am_i()).take(2000).take_while(|answer| {
        std::future::ready(answer.as_ref().unwrap_err().reason() != Some(Reason::TooManyRequests))
    });
    let failures = 4 + failures.count().await;
    assert!(failures == 300 || began.elapsed().as_secs() >= 60, "{failures}");
    stack.client.submit(NewRun::new(&RunSpec::command(["true"]))).await.unwrap();
    until("the gateway limits it too", async || {
        futures::future::join_all((0..50).map(|_| gateway(&stack, "/p/web/", "guess"))).await.contains(&429)
    })
    .await;
}

#[tokio::test]
async fn login_saves_a_config_that_works_and_trusts_only_the_given_ca() {
    let stack = Stack::start().await;
    let token = stack.write("token", format!("\u{feff}{}\r\n", stack.token(Role::Editor, "", "").await));
    let user = async |arguments: &[&str]| {
        Process::start(
            outrigger()
                .env("XDG_CONFIG_HOME", stack.scratch("config"))
                .args(arguments)
                .stdin(File::open(&token).unwrap()),
        )
        .finish()
        .await
    };
    user(&["login", &stack.fact("/web"), "--ca-sha256", &"0".repeat(64)])
        .await
        .failed(1, "does not have the expected SHA-256");
    // With no pin, the CA is not asked of a proxy: one that refuses connections fails only the next fetch.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let proxy = format!("http://{}", closed.local_addr().unwrap());
    Process::start(outrigger().args(["login", &stack.fact("/web")]).env("HTTPS_PROXY", proxy))
        .finish()
        .await
        .failed(1, "/.well-known/outrigger.json: the proxy");
    user(&["get", "runs"]).await.failed(1, "outrigger login URL");
    let hash = join::fingerprint(&stack.read("ca.pem")).unwrap();
    assert_eq!(
        user(&["login", &stack.fact("/web"), "--ca-sha256", &hash]).await.ok(),
        "logged in to project default as editor\n"
    );
    let run = user(&["run", "-n", "--detach", "--", "true"]).await.ok();
    user(&["wait", "run", run.trim(), "--for", "phase=Succeeded"]).await.ok();
}

#[tokio::test]
async fn the_audit_log_has_changes_refusals_deliveries_and_controls_own_steps() {
    let stack = Stack::start().await;
    let viewer = stack.cli(&["token", "create", "--role", "viewer", "--name", "wall"]).await.ok();
    stack.apply(&manifest("Object", "name: a", "")).await.ok();
    stack.client.set_secret("password", b"hunter2").await.unwrap();
    stack.cli(&["run", "--secret", "P=password", "--", "true"]).await.ok();
    Process::start(stack.command(&["delete", "object", "a"]).env("OUTRIGGER_TOKEN", viewer.trim()))
        .finish()
        .await
        .failed(1, "may not");
    stack.cli(&["delete", "object", "a"]).await.ok();
    stack.restart("control", Signal::SIGTERM).await;
    assert_eq!(gateway(&stack, "/p/web/", "guess").await, 401);

    let line = |entry: &Value| {
        format!("{} {} {} {} {}", entry["actor"], entry["action"], entry["targets"], entry["refused"], entry["detail"])
            .replace('"', "")
    };
    let log = async || {
        stack.cli(&["audit", "-o", "json"]).await.json()["items"]
            .as_array()
            .unwrap()
            .iter()
            .map(line)
            .collect::<Vec<_>>()
    };
    until("the edge's refusal is there", async || {
        log().await.iter().any(|line| line.contains("unknown gateway [] true at node-edge: authentication failed"))
    })
    .await;
    let log = log().await;
    assert!(
        log.iter()
            .any(|line| line
                .contains("(wall) ResourceService/Delete [object/a] true a token with the role viewer may not")),
        "{log:#?}"
    );
    let mut rest = log.iter();
    for expected in [
        "schema-ready [] false version",
        "recovered [] false 0 leases settled",
        " active ",
        "join [machine/local]",
        "machine/local enrol",
        "(first owner) apply [object/local/default/a]",
        "(first owner) set [secret/password]",
        "(first owner) apply [run/r-",
        "control deliver [secret/password] false to attempt 1 of run/r-",
        "(first owner) delete [object/local/default/a]",
        " stopped ",
        " active ",
    ] {
        assert!(rest.any(|line| line.contains(expected)), "{expected} is not in order in {log:#?}");
    }
}

#[tokio::test]
async fn a_token_that_has_just_submitted_is_refused_once_it_is_revoked_even_if_no_word_of_that_comes() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let (sql, _connection) = stack.sql("database-superuser.url").await;
    for is_told in [true, false] {
        let secret = stack.token(Role::Editor, "", "").await;
        let id = Token::parse(&secret).unwrap().id().to_owned();
        let is_refused = async |secret: &str| {
            let submitted = stack.client_as(secret).submit(NewRun::new(&RunSpec::command(["true"]))).await;
            submitted.is_err_and(|error| error.reason() == Some(Reason::Unauthenticated))
        };
        assert!(!is_refused(&secret).await);
        assert!(is_refused(&format!("otg_{id}_{}", "0".repeat(64))).await);
        if is_told {
            stack.client.revoke_token(&id).await.unwrap();
            assert!(is_refused(&secret).await);
        } else {
            sql.execute("UPDATE tokens SET revoked_at = now() WHERE id = $1", &[&id]).await.unwrap();
            until("it is refused", async || is_refused(&secret).await).await;
        }
    }
}
