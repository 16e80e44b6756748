//! The same methods and routes, walked by a narrow role.

use outrigger_client::{Filter, Kind};
use outrigger_e2e::{Origin, Stack, call, send, status_of, until};
use serde_json::{Value, json};
use tonic::Code;

use super::{Needs, Route, cases, routes};
use crate::{
    gateway::provide,
    manifest,
    roles::{HELPDESK, helpdesk},
};

/// All that the role may not see has this word in it.
const FOREIGN: &str = "payroll";

/// What anyone could have changed.
async fn stored(stack: &Stack) -> Vec<(String, Value)> {
    let mut all = Vec::new();
    for kind in Kind::ALL {
        let items = stack.client.list(&Filter::new(*kind)).await.unwrap().items;
        all.extend(
            items.into_iter().map(|it| (it.metadata.uid, json!([it.metadata.name, it.metadata.labels, it.spec]))),
        );
    }
    all.extend(
        stack.client.tokens().await.unwrap().into_iter().map(|token| (token.id, json!(token.revoked_at.is_some()))),
    );
    all
}

#[tokio::test]
async fn the_helpdesk_starts_its_job_and_reads_its_log_and_can_do_and_see_nothing_else() {
    let stack = Stack::start().await;
    let (token, _agent) = (helpdesk(&stack).await, stack.agent("other", &[]).await);
    let origin = Origin::serve(axum::Router::new().fallback(async || "a page")).await;
    provide(&stack, "wiki", &origin.url, "placement: {machine: local}").await;
    provide(&stack, FOREIGN, &origin.url, "placement: {machine: local}").await;
    let mut watches = ["jobs", "runs"].map(|kind| stack.spawn_as(&token, &["watch", kind, "-o", "json"]));
    for watch in &mut watches {
        watch.printed("initialEventsEnd").await;
    }

    let cases = cases(&stack, "").await;
    let routes = routes(&stack, &cases).await;
    for Route { route, body, .. } in &routes {
        if let Some(path) = route.strip_prefix("PATCH ") {
            let mut body = body.clone();
            body["metadata"]["labels"] = json!({"mark": FOREIGN});
            let made = stack.rest(&format!("PUT {path}"), body).await;
            assert!(made.status.is_success() || path.ends_with("projects/x"), "{path}: {}", made.text());
        }
    }
    stack.apply(&manifest("Job", &format!("name: {FOREIGN}"), &format!("command: [echo, {FOREIGN}]"))).await.ok();
    stack.cli(&["run", &format!("job/{FOREIGN}")]).await.ok();
    stack.apply(&manifest("Run", &format!("name: {FOREIGN}"), &format!("command: [echo, {FOREIGN}]"))).await.ok();
    stack.reaches(Kind::Run, FOREIGN, "Succeeded").await;
    stack.cli(&["run", "job/x"]).await.ok();

    let said = stack.cli_as(&token, "run job/restart-till --param TILL=till-4").await.ok();
    assert_eq!(said, "restarted till-4 soft\n");
    let own = stack.runs("outrigger.dev/job=restart-till").await.remove(0).0.metadata.name;
    assert_eq!(stack.cli_as(&token, &format!("logs {own}")).await.ok(), said);
    let before = stored(&stack).await;

    for (line, saying) in [
        ("run -- id", "may not run"),
        ("run job/payroll", "may not start jobs/payroll"),
        ("run job/restart-till --param TILL=till-4 --env PATH=/tmp", "no other override"),
        ("run job/restart-till --param TILL=till-4 --machine other", "no other override"),
        ("run job/restart-till --param TILL=till-4 --label a=b", "no other override"),
        (&format!("retry {own}"), "may not run"),
        (&format!("cancel {own}"), "may not cancel"),
        ("logs payroll", "no run named"),
        ("ssh local id", "may not ssh"),
        ("cp local:/etc/passwd .", "may not ssh"),
        ("forward machine/local:22 0", "may not call"),
    ] {
        let refused = stack.cli_as(&token, line).await;
        assert!(refused.code != Some(0) && refused.stderr.contains(saying), "{line}: {}", refused.stderr);
    }
    for (method, service, needs) in &cases {
        let request = match needs {
            Needs::Token(_, request) | Needs::OwnToken(_, request) => &request[..],
            Needs::Certificate(_) => &[],
            _ => continue,
        };
        let answer = call(stack.dial(*service, None), &format!("/outrigger.{method}"), Some(&token), request).await;
        let text = answer.as_ref().map_or_else(ToString::to_string, |reply| String::from_utf8_lossy(reply).into());
        assert!(!text.contains(FOREIGN), "{method}: {text}");
        let code = answer.map_or_else(|status| status.code(), |_| Code::Ok);
        let expected = match method.split_once('/').unwrap().1 {
            "WhoAmI" | "CanI" | "ExchangeToken" | "List" | "RunHistory" | "JobResults" => Code::Ok,
            "Logs" | "ListOutputs" | "ListArtifacts" | "GrantSsh" => Code::NotFound,
            // Watch is never shown a token that can do more than read.
            "Watch" => Code::Unauthenticated,
            _ if matches!(needs, Needs::Certificate(_)) => Code::Unauthenticated,
            _ => Code::PermissionDenied,
        };
        assert_eq!(code, expected, "{method}: {text}");
    }
    for Route { id, route, body, .. } in &routes {
        let request = stack.rest_as(&token, route).header("content-type", "application/json");
        if id == "watchChanges" {
            assert_eq!(status_of(request, "").await, 200);
            continue;
        }
        let reply = send(request, body.to_string()).await.unwrap();
        let expected = match &**id {
            "whoAmI" | "canI" | "listJob" | "listRun" | "getRunHistory" | "getJobResults" => 200,
            "getRun" | "getLogs" => 404,
            // It reads first.
            "patchRun" => 404,
            _ => 403,
        };
        assert_eq!(reply.status, expected, "{id} {route}: {}", reply.text());
        assert!(!reply.text().contains(FOREIGN), "{route}: {}", reply.text());
    }
    assert_eq!(stored(&stack).await, before);

    let get = async |route: &str| send(stack.rest_as(&token, &format!("GET {route}")), "").await.unwrap();
    let names = async |route: &str| {
        let items = get(route).await.json(200)["items"].as_array().unwrap().clone();
        items.iter().map(|item| item["metadata"]["name"].as_str().unwrap().to_owned()).collect::<Vec<_>>()
    };
    assert_eq!((names("jobs").await, names("runs").await), (vec![HELPDESK.to_owned()], vec![own.clone()]));
    assert_eq!(names("runs?job=payroll").await, [""; 0]);
    let results = get("overview/jobs?names=payroll,x,restart-till").await.json(200);
    let counts = results["items"].as_array().unwrap().iter().filter(|job| job["runs"] != json!([]));
    assert_eq!(counts.map(|job| &job["job"]).collect::<Vec<_>>(), [HELPDESK]);
    let periods = get("overview/runs").await.json(200)["periods"].as_array().unwrap().clone();
    assert_eq!(periods.iter().filter_map(|period| period["runs"].as_u64()).sum::<u64>(), 1);
    for kind in Kind::ALL.iter().filter(|kind| !matches!(kind, Kind::Job | Kind::Run)) {
        stack.cli_as(&token, &format!("watch {}", kind.plural())).await.failed(1, "may not get");
    }

    let lesser = stack.client_as(&token).exchange_token(outrigger_client::Role::Caller).await.unwrap().0;
    for (provider, status) in [("wiki", 200), (FOREIGN, 403)] {
        let request = http::Request::get(format!("{}/p/{provider}/", stack.fact("/gateway")));
        assert_eq!(status_of(request.header("authorization", format!("Bearer {lesser}")), "").await, status);
    }

    // What follows these two has passed all that came before them.
    stack.cli(&["label", "job", HELPDESK, "last=yes"]).await.ok();
    stack.cli(&["run", "job/restart-till", "--param", "TILL=till-5", "--label", "last=yes"]).await.ok();
    for watch in &watches {
        until("the last change is seen", async || watch.stdout().contains(r#""last":"yes""#)).await;
        let seen = watch.json_lines().into_iter().filter(|event| event["object"]["spec"].is_object());
        assert!({ seen }.all(|event| event["object"].to_string().contains(HELPDESK)), "{}", watch.stdout());
        assert!(!watch.stdout().contains(FOREIGN));
    }
}
