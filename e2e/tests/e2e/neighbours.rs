//! One caller, job or project cannot stall the others, and an outage names its cause.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use axum::{Router, routing::get};
use futures::{TryStreamExt, future::join_all};
use http::StatusCode;
use outrigger_client::{Kind, NewRun, Role};
use outrigger_e2e::{Origin, Stack, eventually, in_time, send, until};
use serde_json::{Value, json};

use crate::{
    alerts::{ALLOW, Inbox},
    gateway::provide,
    manifest,
};

#[tokio::test]
async fn a_revoked_key_that_is_tried_again_and_again_shuts_out_no_good_one() {
    let (stack, origin) = (Stack::start().await, Origin::serve(Router::new().fallback(get("served"))).await);
    provide(&stack, "web", &origin.url, "").await;
    let made = stack.cli(&["token", "create", "--role", "caller", "-o", "json"]).await.json();
    stack.cli(&["token", "revoke", made["id"].as_str().unwrap()]).await.ok();
    let (caller, viewer) = (stack.token(Role::Caller, "", "").await, stack.token(Role::Viewer, "", "").await);
    let statuses = async |at_gateway: &str, at_api: &str| {
        let gateway = http::Request::get(stack.fact("/gateway") + "/p/web/")
            .header("authorization", format!("Bearer {at_gateway}"));
        [send(gateway, "").await.unwrap().status, send(stack.rest_as(at_api, "GET jobs"), "").await.unwrap().status]
    };
    let revoked = made["token"].as_str().unwrap();
    until("it is throttled", async || {
        join_all([(); 20].map(|()| statuses(revoked, revoked))).await.contains(&[StatusCode::TOO_MANY_REQUESTS; 2])
    })
    .await;
    assert_eq!(statuses(&caller, &viewer).await, [200, 200]);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_followers_of_a_log_share_one_reader_and_a_token_has_only_so_many() {
    const FOLLOWERS: usize = 300;
    let stack = Stack::start_with(&[], &[("CONTROL__LIMITS__STREAMS_PER_TOKEN", "300")]).await;
    let run = stack.detach(&[], "echo up; sleep 600").await;
    let viewer = stack.token(Role::Viewer, "", "").await;
    let clients = [(); 6].map(|()| stack.client_as(&viewer));
    let mut followers: Vec<_> = clients.iter().cycle().take(FOLLOWERS).map(|client| client.logs(&run, true)).collect();
    for follower in &mut followers {
        in_time("output", follower.try_next()).await.unwrap();
    }
    let route = format!("GET runs/{run}/logs");
    assert_eq!(send(stack.rest_as(&viewer, &route), "").await.unwrap().status, 429);
    assert_eq!(stack.rest(&route, Value::Null).await.text(), "up\n");

    // Each read waits at this lock, so the waiters show how many there are.
    let ((locker, _first), (sql, _second)) =
        (stack.sql("database-owner.url").await, stack.sql("database-superuser.url").await);
    locker.batch_execute("BEGIN; LOCK outrigger.logs").await.unwrap();
    let waiting = "SELECT count(*), coalesce(bool_or(query_start < now() - interval '2 seconds'), false) FROM pg_stat_activity
                   WHERE usename = 'outrigger_control' AND wait_event_type = 'Lock' AND query LIKE '%through - octet_length%'";
    let row = eventually("each has been due to poll", async || {
        sql.query_one(waiting, &[]).await.ok().filter(|row| row.get(1))
    })
    .await;
    assert_eq!(row.get::<_, i64>(0), 1);
    stack.apply(&manifest("Object", "name: written", "")).await.ok();
}

/// Makes so many alerts in the default project, for a webhook at this URL.
async fn flood(stack: &Stack, url: &str, alerts: usize) {
    let rule = format!("events: [Failed], targets: [{{kind: webhook, url: '{url}'}}]");
    stack.apply(&manifest("AlertRule", "name: flood", &rule)).await.ok();
    let jobs = (0..alerts).map(|number| manifest("Job", &format!("name: j{number}"), "command: ['false']"));
    stack.apply(&jobs.collect::<String>()).await.ok();
    stack
        .client
        .submit_all((0..alerts).map(|number| NewRun::of_job(format!("j{number}"), &json!({}))).collect())
        .await
        .unwrap();
    let (sql, _connection) = stack.sql("control/database.url").await;
    until("all wait to be sent", async || {
        sql.query_one("SELECT count(*) FROM outbox", &[]).await.unwrap().get::<_, i64>(0) == alerts as i64
    })
    .await;
}

#[tokio::test]
async fn a_target_that_hangs_takes_only_a_few_turns() {
    let (stack, inbox, open) = (Stack::start_with(&[], &[ALLOW]).await, Inbox::start().await, Arc::new(()));
    let weak = Arc::downgrade(&open);
    let hang = async move || {
        let _open = weak.upgrade();
        std::future::pending::<()>().await
    };
    let hanging = Origin::serve(Router::new().fallback(hang)).await;
    flood(&stack, &hanging.url, 60).await;
    stack.apply(&inbox.rule("other", "selector: {team: other}, events: [Failed]")).await.ok();
    stack.cli(&["run", "--label", "team=other", "--", "false"]).await.failed(1, "");
    inbox.at("/other", 1).await;
    // Four that have just been given up may still be closing.
    assert!((1..=8).contains(&(Arc::strong_count(&open) - 1)), "{} are open", Arc::strong_count(&open) - 1);
}

#[tokio::test]
async fn a_target_that_asks_for_a_pause_gets_one_from_all_its_alerts() {
    let (stack, inbox, posts) =
        (Stack::start_with(&[], &[ALLOW]).await, Inbox::start().await, Arc::new(AtomicUsize::new(0)));
    let count = posts.clone();
    let refuse = async move || {
        count.fetch_add(1, SeqCst);
        (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "600")])
    };
    let busy = Origin::serve(Router::new().fallback(refuse)).await;
    flood(&stack, &busy.url, 40).await;
    stack.apply(&inbox.rule("other", "selector: {team: other}, events: [Failed]")).await.ok();
    stack.cli(&["run", "--label", "team=other", "--", "false"]).await.failed(1, "");
    inbox.at("/other", 1).await;
    assert!((1..=4).contains(&posts.load(SeqCst)), "{posts:?} posts");
}

#[tokio::test]
async fn past_a_projects_budget_its_oldest_logs_go_and_say_so() {
    let stack = Stack::start_with(&[], &[("CONTROL__LIMITS__PROJECT_LOG_BYTES", "250000")]).await;
    let mut runs = Vec::new();
    for _ in 0..3 {
        runs.push(stack.detach(&[], "head -c 100000 /dev/zero").await);
        stack.reaches(Kind::Run, runs.last().unwrap(), "Succeeded").await;
    }
    until("the oldest is gone", async || stack.cli(&["logs", &runs[0]]).await.stdout.is_empty()).await;
    stack.cli(&["logs", &runs[0]]).await.failed(1, "passed their budget");
    assert_eq!(stack.get(Kind::Run, &runs[0]).await.status["stdout"], "Removed");
    assert_eq!(stack.cli(&["logs", &runs[1]]).await.ok().len(), 100_000);
}

#[tokio::test]
async fn a_full_disk_shows_in_status_and_in_the_logs() {
    let stack = Stack::start().await;
    let (sql, _connection) = stack.sql("database-owner.url").await;
    let full = "
        CREATE FUNCTION outrigger.no_room() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN RAISE disk_full USING MESSAGE = 'could not extend file: No space left on device'; END $$;
        CREATE TRIGGER no_room BEFORE INSERT ON outrigger.logs FOR EACH ROW EXECUTE FUNCTION outrigger.no_room()";
    sql.batch_execute(full).await.unwrap();
    let run = stack.detach(&[], "echo kept").await;
    let status = eventually("status names the cause", async || {
        Some(stack.cli(&["status"]).await)
            .filter(|status| String::from_utf8_lossy(&status.stdout).contains("No space left on device"))
    })
    .await;
    assert_eq!(status.code, Some(1));
    assert!(stack.read("logs/worker-ingress.log").contains("No space left on device"));
    sql.batch_execute("DROP TRIGGER no_room ON outrigger.logs").await.unwrap();
    assert_eq!(stack.cli(&["logs", "-f", &run]).await.ok(), "kept\n");
}
