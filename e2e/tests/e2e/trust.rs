//! Secrets and traffic go only where someone chose.

use std::{process::Command, sync::Arc};

use axum::{Router, body::Body, routing::get};
use http_body_util::BodyExt;
use nix::sys::signal::Signal;
use outrigger_client::{Kind, Role};
use outrigger_e2e::{Origin, Process, Stack, in_time, outrigger, send};
use serde_json::json;

use crate::{
    architectures::architecture,
    gateway::{endless, open, provide},
    manifest,
    origins::{RawOrigin, upgrade},
};

fn as_caller(stack: &Stack, token: &str, path: &str) -> http::request::Builder {
    http::Request::get(stack.fact("/gateway") + path).header("authorization", format!("Bearer {}", token.trim()))
}

#[tokio::test]
async fn the_join_token_decides_a_machines_labels() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let join = |token: &str, label: &str| {
        stack.spawn(&["agent", "--dir", &stack.scratch("m"), "--name", "m", "--join", token.trim(), "--label", label])
    };
    join(&stack.join_token("guests").await, "role=db").finish().await.failed(1, "does not allow the label role=db");

    let create = ["join-token", "create", "--cluster", "guests", "--label", "role=guest", "--allow-label", "floor"];
    let token = stack.cli(&create).await.ok();
    join(&token, "role=db").finish().await.failed(1, "does not allow the label role=db");
    let _agent = join(&token, "floor=2");
    let labels = stack.reaches(Kind::Machine, "m", "Online").await.metadata.labels;
    assert_eq!(json!(labels), json!({"role": "guest", "floor": "2"}));
}

#[tokio::test]
async fn a_secret_or_a_provider_needs_a_placement_once_there_is_a_choice() {
    let stack = Stack::start().await;
    stack.set_secret("pw", "s3cret-value").await;
    let both = |name: &str, more: &str| {
        let name = format!("name: {name}");
        [
            manifest("Job", &name, &format!("command: ['true'], secrets: {{P: pw}}, {more}")),
            manifest("Provider", &name, &format!("url: 'tcp://127.0.0.1:5432', {more}")),
        ]
    };
    stack.apply(&both("early", "").concat()).await.ok();
    let _guest = stack.agent("guest", &[]).await;

    let run = async |flags: &[&str]| stack.cli(&[&["run", "--secret", "P=pw"], flags, &["--", "true"]].concat()).await;
    run(&[]).await.failed(1, "it could go to guest, local");
    run(&["--anywhere"]).await.ok();
    for late in both("late", "") {
        stack.apply(&late).await.failed(1, "it could go to guest, local");
    }
    stack.apply(&both("late", "placement: {anywhere: true}").concat()).await.ok();

    stack.apply(&both("early", "").concat()).await.ok();
    for kind in [Kind::Job, Kind::Provider] {
        assert_eq!(stack.get(kind, "early").await.spec["placement"], json!({"machine": "local"}));
    }

    // As 0.1.0 stored it. It was served from any machine, and still is after a change.
    let (sql, _connection) = stack.sql("database-owner.url").await;
    let unplace =
        "UPDATE resources SET spec = (spec::jsonb - 'placement')::text WHERE (kind, name) = ('Provider', 'late')";
    sql.execute(unplace, &[]).await.unwrap();
    stack.apply(&both("late", "capacity: 2")[1]).await.ok();
    assert_eq!(stack.get(Kind::Provider, "late").await.spec, json!({"url": "tcp://127.0.0.1:5432", "capacity": 2}));
    outrigger_e2e::until("both machines serve it", async || {
        let status = stack.get(Kind::Provider, "late").await.status;
        status["placement"]["anywhere"] == true && status["nodes"] == 2
    })
    .await;
}

#[tokio::test]
async fn what_was_applied_before_any_machine_stays_with_the_first() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    stack.apply(&manifest("Provider", "name: db", "url: 'tcp://127.0.0.1:5432'")).await.ok();
    let _first = stack.agent("first", &[]).await;
    stack.reaches(Kind::Provider, "db", "Ready").await;
    let _guest = stack.agent("guest", &[]).await;
    assert_eq!(stack.get(Kind::Provider, "db").await.spec["placement"], json!({"machine": "first"}));
}

#[tokio::test]
async fn an_agent_that_runs_as_root_must_name_its_jobs_user() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let mut agent = Command::new("unshare");
    agent.arg("--map-root-user").arg(outrigger().get_program()).args(["agent", "--dir", &stack.scratch("m")]);
    Process::start(agent.env("OUTRIGGER_JOIN", stack.join_token("berlin").await))
        .finish()
        .await
        .failed(1, "--run-as USER");
    assert_eq!(stack.cli(&["get", "machines", "-o", "json"]).await.json()["items"], json!([]));
}

#[tokio::test]
async fn a_tcp_provider_or_a_port_is_open_only_to_a_token_that_names_it() {
    let (stack, origin) = (Stack::start().await, RawOrigin::answering("").await);
    let (address, port) = (&origin.url["http://".len()..], origin.url.rsplit(':').next().unwrap());
    provide(&stack, "db", &format!("tcp://{address}"), "").await;
    provide(&stack, "web", &origin.url, "").await;
    let create =
        async |flags: &[&str]| stack.cli(&[&["token", "create", "--role", "caller"], flags].concat()).await.ok();
    let forward = async |token: &str, target: &str| {
        Process::start(stack.command(&["forward", target, "--stdio"]).env("OUTRIGGER_TOKEN", token.trim()))
            .finish()
            .await
    };
    let (app, machine) = (create(&[]).await, format!("machine/local:{port}"));
    forward(&app, "db").await.failed(1, "--provider db");
    forward(&app, &machine).await.failed(1, "--provider machine/local");
    assert!(upgrade(&stack, "/p/db/", "outrigger-tcp").await.0.starts_with("HTTP/1.1 403"));

    let named = create(&["--provider", "db", "--provider", &machine]).await;
    for token in [&named, &stack.fact("/token")] {
        forward(token, "db").await.ok();
        forward(token, &machine).await.ok();
    }
    assert_eq!(send(as_caller(&stack, &named, "/p/web/"), "").await.unwrap().status, 403);
}

#[tokio::test]
async fn a_stream_ends_with_its_token() {
    let (stack, alive) = (Stack::start().await, Arc::new(()));
    let silent = async || Body::from_stream(futures::stream::pending::<std::io::Result<String>>());
    let routes = Router::new().route("/silent", get(silent)).route("/loud", get(async move || endless(&alive)));
    let origin = Origin::serve(routes).await;
    provide(&stack, "events", &origin.url, "").await;
    for (path, is_revoked) in [("/p/events/silent", true), ("/p/events/loud", true), ("/p/events/silent", false)] {
        let ttl = if is_revoked { "1h" } else { "4s" };
        let made = stack.cli(&["token", "create", "--role", "caller", "--ttl", ttl, "-o", "json"]).await.json();
        let mut stream = open(as_caller(&stack, made["token"].as_str().unwrap(), path), Body::empty()).await;
        if is_revoked {
            stack.cli(&["token", "revoke", made["id"].as_str().unwrap()]).await.ok();
        }
        in_time("the cut", async { while stream.frame().await.unwrap().is_ok() {} }).await;
    }
}

#[tokio::test]
async fn a_restore_brings_back_no_token_and_no_machine_that_was_revoked() {
    let mut old = Stack::start_with(&["--no-agent"], &[]).await;
    let mut tokens = Vec::new();
    for name in ["kept", "revoked"] {
        tokens.push(old.cli(&["token", "create", "--role", "viewer", "-o", "json"]).await.json());
        old.agent(name, &[]).await.stop(Signal::SIGTERM).await;
    }
    let (file, passphrase) = (old.scratch("backup"), old.write("passphrase", "correct horse battery"));
    old.cli(&["backup", &file, "--passphrase-file", &passphrase]).await.ok();
    let revoke = async |stack: &Stack| {
        stack.cli(&["token", "revoke", tokens[1]["id"].as_str().unwrap()]).await.ok();
        stack.cli(&["revoke", "revoked"]).await.ok();
    };
    revoke(&old).await;
    let work = async |stack: &Stack| {
        let each =
            tokens.iter().map(async |made| stack.client_as(made["token"].as_str().unwrap()).who_am_i().await.is_ok());
        futures::future::join_all(each).await
    };

    let from = ["--revocations-from".to_owned(), old.read("database-owner.url")];
    for flags in [&[][..], &from] {
        let (server, home) = (Stack::start_with(&["--no-agent"], &[]).await, Stack::new_home());
        let (url, mut restore) = (server.lend_postgres().await, outrigger());
        restore.args(["restore", &file, "--passphrase-file", &passphrase, "--database-url", &url]).args(flags);
        Process::start(restore.arg("--dir").arg(home.path().join("stack"))).finish().await.ok();
        let stack = Stack::start_in(home, &["--no-agent", "--database-url", &url], &[]).await;
        let control = stack.fact("/processes/control/grpc");
        let agent = |name| stack.spawn(&["agent", "--dir", &old.scratch(name), "--control", &control]);
        let mut kept = agent("kept");
        if flags.is_empty() {
            assert_eq!(work(&stack).await, [false, false]);
            kept.printed("held since a restore").await;
            revoke(&stack).await;
            stack.cli(&["restore", "confirm"]).await.ok();
            // Here the services have moved, which it would take a minute to ask about.
            kept.stop(Signal::SIGTERM).await;
            kept = agent("kept");
        }
        assert_eq!(work(&stack).await, [true, false]);
        kept.printed("the worker is connected").await;
        assert_eq!(stack.get(Kind::Machine, "revoked").await.phase(), "Revoked");
    }
    old.dev.stop(Signal::SIGTERM).await.ok();
}

#[tokio::test]
async fn a_new_project_shows_nothing_of_a_deleted_one_of_its_name() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let project = manifest("Project", "name: shop", "");
    stack.apply(&project).await.ok();
    let old_owner = stack.token(Role::Owner, "shop", "").await;
    let as_owner = async |token: &str, line: &str| {
        Process::start(stack.command(&line.split(' ').collect::<Vec<_>>()).env("OUTRIGGER_TOKEN", token)).finish().await
    };
    let shop = async |line: &str| as_owner(&old_owner, line).await;
    let join = shop("join-token create --cluster local").await.ok();
    let _agent = stack.spawn(&["agent", "--dir", &stack.scratch("m"), "--name", "m", "--join", join.trim()]);
    let cursor = shop("get objects -o json").await.json()["cursor"].as_str().unwrap().to_owned();
    let all = architecture("old-site", "locals {}", "") + &manifest("Object", "name: old-object", "");
    shop(&format!("apply -f {}", stack.write("shop.yaml", all))).await.ok();
    shop("wait architecture old-site --for phase=Applied").await.ok();
    for what in ["architecture old-site", "object old-object", "machine m", "cluster local"] {
        shop(&format!("delete {what}")).await.ok();
    }
    for run in shop("get runs -o json").await.json()["items"].as_array().unwrap() {
        shop(&format!("delete run {}", run["metadata"]["name"].as_str().unwrap())).await.ok();
    }
    stack.cli(&["delete", "project", "shop"]).await.ok();
    stack.apply(&project).await.ok();

    let new_owner = stack.token(Role::Owner, "shop", "").await;
    let shop = async |line: &str| as_owner(&new_owner, line).await;
    assert_eq!(shop("token list -o json").await.json()["items"].as_array().unwrap().len(), 1);
    shop("receipts export old-site").await.failed(1, "old-site");
    shop(&format!("watch objects --since {cursor}")).await.failed(1, "cursor");
    assert!(!shop("audit").await.ok().contains("old-"));
    assert!(stack.client_as(&old_owner).who_am_i().await.is_err());
}

#[tokio::test]
async fn one_providers_cookie_never_reaches_another() {
    let stack = Stack::start().await;
    let cookies = async |headers: http::HeaderMap| format!("{:?}", headers.get("cookie"));
    let routes = Router::new().route("/login", get([("set-cookie", "session=a; Path=/")])).fallback(cookies);
    let origin = Origin::serve(routes).await;
    let jar = stack.scratch("jar");
    let curl = async |path: &str| {
        let mut curl = Command::new("curl");
        curl.args(["-sS", "--noproxy", "*", "-b", &jar, "-c", &jar, &(stack.fact("/gateway") + path)]);
        Process::start(&mut curl).finish().await.ok()
    };
    for name in ["a", "b"] {
        provide(&stack, name, &origin.url, "public: true").await;
    }
    curl("/p/a/login").await;
    assert_eq!([curl("/p/a/").await, curl("/p/b/").await], ["Some(\"session=a\")", "None"]);
}

#[tokio::test]
async fn no_command_takes_over_the_database_of_another_deployment() {
    let host = Stack::start_with(&["--no-agent"], &[]).await;
    let url = host.lend_postgres().await;
    let live = Stack::start_with(&["--no-agent", "--database-url", &url], &[]).await;
    let with_url = async |arguments: &[&str]| {
        Process::start(outrigger().args(arguments).env("OUTRIGGER_DATABASE_URL", &url).current_dir(host.scratch("")))
            .finish()
            .await
    };
    let owners = async || {
        let mut tokens = live.cli(&["token", "list", "-o", "json"]).await.json();
        // Listing them is a use of one.
        tokens["items"].as_array_mut().unwrap().iter_mut().for_each(|token| _ = token["lastUsedAt"].take());
        tokens
    };
    let before = owners().await;

    with_url(&["dev", "--free-ports", "--dir", "other"]).await.failed(1, "belongs to another Outrigger deployment");
    with_url(&["init", "--domain", "localhost"]).await.ok();
    with_url(&["migrate", "--config", "deployment/migrate.toml"]).await.failed(1, "belongs to another");
    with_url(&["dev", "--free-ports", "--dir", "deployment"]).await.failed(1, "that `init` or `server` wrote");
    live.restart("control", Signal::SIGTERM).await;
    assert_eq!(owners().await, before);
}

#[tokio::test]
async fn a_token_with_a_cluster_cannot_take_the_requests_for_a_model() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let editor = stack.client_as(&stack.token(Role::Editor, "", "berlin").await);
    let mut spec = json!({"url": "http://127.0.0.1:9", "placement": {"cluster": "berlin"}});
    let apply = async |spec| editor.apply(&[outrigger_client::Resource::new(Kind::Provider, "own", spec)]).await;
    apply(spec.clone()).await.unwrap();
    spec["models"] = "auto".into();
    assert!(apply(spec).await.unwrap_err().to_string().contains("may not give a provider models"));
}
