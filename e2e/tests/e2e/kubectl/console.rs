//! Clusters and their mirrors in REST, and in the console, in Chromium. The test reports and writes as their operators.

use std::time::Duration;

use outrigger_client::{Client, Kind, Role};
use outrigger_e2e::{Browser, Stack, until};
use outrigger_proto::v1::{KindReport, KubernetesKind, ObjectChange, ReportRequest, WriteRequest, kind_report::State};
use serde_json::{Value, json};

use crate::{console::signed_in, manifest, roles::role};

const MARKUP: &str = "<img src=x onerror=alert(1)>";
const DEPLOYMENTS: &str = "deployments.apps";
const WIDGETS: &str = "widgets.example.com";
const NONE: Value = Value::Null;

fn report(widgets: State, kubectl_groups: &[&str]) -> ReportRequest {
    let kind = |group: &str, kind: &str, state: State, columns: Value| {
        let plural = format!("{}s", kind.to_lowercase());
        let served = json!({"group": group, "version": "v1", "kind": kind, "plural": plural, "columns": columns});
        KindReport {
            source: Some(KubernetesKind { api_version: format!("{group}/v1"), kind: kind.into() }),
            kind: format!("{plural}.{group}"),
            state: state.into(),
            reason: if state == State::Synced { String::new() } else { format!("no {MARKUP}") },
            served: served.to_string(),
            ..KindReport::default()
        }
    };
    let columns = json!([{"name": "Colour", "type": "string", "jsonPath": ".spec.colour"}]);
    let mut deployments = kind("apps", "Deployment", State::Synced, json!([]));
    if widgets != State::Synced {
        deployments.refused = vec!["shop/huge: it is too large".into()];
    }
    ReportRequest {
        version: "1.2.3".into(),
        kinds: vec![deployments, kind("example.com", "Widget", widgets, columns)],
        kubectl_groups: kubectl_groups.iter().map(|group| (*group).to_owned()).collect(),
        ..ReportRequest::default()
    }
}

fn deployment(namespace: &str, name: &str, app: &str) -> Value {
    let metadata = json!({"name": name, "namespace": namespace, "labels": {"app": app}});
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": {"replicas": 3}, "status": {"readyReplicas": 2}})
}

fn widget(name: &str) -> Value {
    let metadata = json!({"name": name, "labels": {"note": MARKUP}});
    json!({"apiVersion": "example.com/v1", "kind": "Widget", "metadata": metadata, "spec": {"colour": MARKUP}, "size": 7})
}

async fn write(operator: &Client, kind: &str, objects: &[Value]) {
    let change = |object: &Value| {
        let [namespace, name] =
            ["namespace", "name"].map(|key| object["metadata"][key].as_str().unwrap_or_default().to_owned());
        ObjectChange { namespace, name, json: object.to_string() }
    };
    let request = WriteRequest { kind: kind.into(), changes: objects.iter().map(change).collect(), fence: 0 };
    assert_eq!(operator.write_mirror(request).await.unwrap().concat(), "");
}

async fn operator_of(stack: &Stack, cluster: &str) -> Client {
    let mirror = "mirror: [{apiVersion: apps/v1, kind: Deployment}, {apiVersion: example.com/v1, kind: Widget}]";
    stack.apply(&manifest("Cluster", &format!("name: {cluster}"), mirror)).await.ok();
    stack.client_as(&stack.token(Role::Operator, "", cluster).await)
}

/// Waits until a column of the page's tables holds exactly these.
async fn lists(browser: &Browser, column: &str, expected: &[&str]) {
    let cells = format!("td[data-name='{column}']");
    until(&format!("{column} lists {expected:?}"), async || browser.texts(&cells).await == expected).await;
}

async fn check_rest(stack: &Stack) {
    let page = stack.rest("GET widgets.example.com?nameContains=IMG&table=true", NONE).await.json(200);
    assert_eq!(page["items"].as_array().unwrap().len(), 1);
    assert_eq!([&page["table"]["columns"][0]["name"], &page["table"]["rows"][0][0]], ["Colour", MARKUP]);
    // A part of a name is no pattern.
    let page = stack.rest("GET deployments.apps?nameContains=%25", NONE).await.json(200);
    assert_eq!([&page["items"], &page["table"]], [&json!([]), &NONE]);
    for route in
        ["GET clusters/paris/widgets.example.com/web-widget", "GET clusters/paris/namespaces/shop/deployments.apps/web"]
    {
        assert_eq!(stack.rest(route, NONE).await.json(200)["metadata"]["cluster"], "paris");
    }
    for (route, saying) in [
        ("GET runs?nameContains=a", "runs cannot"),
        ("GET jobs?nameContains=a%00", "no NUL"),
        (format!("GET jobs?nameContains={}", "a".repeat(254)).as_str(), "253 bytes"),
        ("GET jobs?table=true", "mirrored kinds"),
        ("GET pods?watch=true&nameContains=a", "a watch takes no"),
    ] {
        let problem = stack.rest(route, NONE).await.problem(400, "MALFORMED");
        assert!(problem["detail"].as_str().unwrap().contains(saying), "{problem}");
    }
}

async fn check_console(stack: &Stack) {
    let browser = signed_in(stack).await;
    let open = async |address: &str| browser.open(&format!("{}/#{address}", stack.fact("/web"))).await;
    browser.click("Clusters").await;
    browser.shows("td[data-name=kubectl]", "developers").await;
    browser.click("berlin").await;
    browser.shows(".command", "outrigger kubeconfig berlin").await;
    open("/clusters?name=ERL").await;
    lists(&browser, "Cluster", &["berlin"]).await;
    open("/clusters?phase=Degraded").await;
    lists(&browser, "Cluster", &["paris"]).await;
    browser.click("paris").await;
    browser.shows("td[data-name=State]", &format!("Forbidden no {MARKUP}")).await;
    browser.shows(".refused", "shop/huge").await;
    browser.shows(".command", "--cluster paris --image IMAGE --kubectl GROUP").await;
    browser.click("Search its objects").await;
    lists(&browser, "Name", &["web", "web-widget"]).await;
    lists(&browser, "Mirror", &["Current", "Old"]).await;

    open("/kubernetes?name=WEB").await;
    lists(&browser, "Cluster", &["berlin", "paris", "paris"]).await;
    lists(&browser, "Ready ", &["2/3", "2/3"]).await;
    browser.fill("selector", "app=front").await;
    browser.click("Filter").await;
    lists(&browser, "Namespace", &["default"]).await;
    assert_eq!(browser.evaluate("location.hash").await, "#/kubernetes?name=WEB&selector=app%3Dfront");
    open("/kubernetes?selector=a%3D%3D%3Db").await;
    browser.shows(".empty", "No object matches").await;
    open("/kubernetes?namespace=batch").await;
    browser.click("More").await;
    browser.click("Next page").await;
    lists(&browser, "Name", &["task-100"]).await;

    open("/kubernetes?kind=widgets.example.com&cluster=berlin&wide=wide").await;
    lists(&browser, "Colour ", &[MARKUP]).await;
    lists(&browser, "Labels", &[&format!("note={MARKUP}")]).await;
    browser.click(MARKUP).await;
    browser.shows("h1", MARKUP).await;
    assert_eq!(serde_json::from_str::<Value>(&browser.texts("pre.whole").await[0]).unwrap(), widget(MARKUP));
    assert!(browser.texts("main img").await.is_empty());

    stack.reaches(Kind::Cluster, "rome", "Offline").await;
    open("/kubernetes?cluster=rome").await;
    browser.shows("td[data-name=Mirror]", "Old").await;
    browser.click("ledger").await;
    browser.shows(".heading", "the cluster is offline").await;

    let narrow = role("shop", "{verbs: [get], kinds: [deployments.apps], labels: {app: shop}}");
    stack.apply(&(narrow + &role("sites", "{verbs: [get], kinds: [clusters], names: [berlin]}"))).await.ok();
    open(&format!("token={}", stack.token_with(&["--role", "shop"]).await)).await;
    lists(&browser, "Mirror", &["Unknown"]).await;
    assert_eq!(browser.texts("aside nav a").await, ["Kubernetes"]);
    browser.click("web").await;
    browser.shows("pre.whole", "readyReplicas").await;
    assert!(browser.texts("[role=alert]").await.is_empty());

    open(&format!("token={}", stack.token_with(&["--role", "sites"]).await)).await;
    lists(&browser, "Cluster", &["berlin"]).await;
    assert_eq!(browser.texts("aside nav a").await, ["Clusters"]);
    browser.click("berlin").await;
    browser.shows(".how", "Your roles do not give kubectl").await;
    assert!(browser.texts("main button, main .button, [role=alert]").await.is_empty());
    browser.had_no_errors().await;
}

#[tokio::test]
async fn the_console_shows_clusters_searches_their_mirrors_and_marks_what_is_old() {
    let stack = Stack::start_with(&["--no-agent"], &[("CONTROL__CLUSTERS__OFFLINE_AFTER", "6s")]).await;
    let berlin = operator_of(&stack, "berlin").await;
    let paris = operator_of(&stack, "paris").await;
    let rome = operator_of(&stack, "rome").await;
    rome.report_mirror(report(State::Synced, &[])).await.unwrap();
    write(&rome, DEPLOYMENTS, &[deployment("default", "ledger", "books")]).await;
    let many: Vec<_> = (0..101).map(|index| deployment("batch", &format!("task-{index:03}"), "task")).collect();
    write(&berlin, DEPLOYMENTS, &many).await;
    write(&berlin, DEPLOYMENTS, &[deployment("default", "web", "front")]).await;
    write(&berlin, WIDGETS, &[widget(MARKUP)]).await;
    write(&paris, DEPLOYMENTS, &[deployment("shop", "web", "shop")]).await;
    write(&paris, WIDGETS, &[widget("web-widget")]).await;

    // Rome's operator says no more.
    let others_report = async || {
        berlin.report_mirror(report(State::Synced, &["developers"])).await.unwrap();
        paris.report_mirror(report(State::Forbidden, &[])).await.unwrap();
    };
    others_report().await;
    let reporting = async {
        let mut ticks = tokio::time::interval(Duration::from_millis(500));
        loop {
            ticks.tick().await;
            others_report().await;
        }
    };
    let checks = async {
        check_rest(&stack).await;
        check_console(&stack).await;
    };
    tokio::select! {
        () = checks => {}
        () = reporting => {}
    }
}
