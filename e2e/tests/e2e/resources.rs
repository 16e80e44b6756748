//! The resource API, through the CLI.

use outrigger_client::{Filter, Kind, Resource};
use outrigger_e2e::Stack;
use serde_json::{Value, json};

use crate::manifest;

async fn names(stack: &Stack, arguments: &[&str]) -> Vec<String> {
    let list = stack.cli(&[&["get", "-o", "json"], arguments].concat()).await.json();
    list["items"].as_array().unwrap().iter().map(|item| item["metadata"]["name"].as_str().unwrap().to_owned()).collect()
}

#[tokio::test]
async fn a_wrong_manifest_names_its_place_and_nothing_of_the_call_is_stored() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let good = manifest("Object", "name: good", "");
    stack
        .apply(&(good.clone() + &manifest("Job", "name: bad", "comand: [ls]")))
        .await
        .failed(1, "manifest.yaml:10: spec.comand: unknown field \"comand\"; did you mean \"command\"?");
    // Only the server can know these.
    stack
        .apply(&(good.clone() + &manifest("Object", "name: b, project: other", "")))
        .await
        .failed(1, "manifest.yaml:9: metadata.project: this token belongs");
    stack
        .apply(&(good.clone() + &manifest("Machine", "name: none", "")))
        .await
        .failed(1, "manifest.yaml:9: metadata.name: no such machine has joined");
    stack.apply(&good.repeat(2)).await.failed(1, "manifest.yaml:9: metadata.name: this Object is given twice");
    assert_eq!(
        stack.cli(&["apply", "--dry-run", "-f", &stack.write("good.yaml", &good)]).await.ok(),
        "object/good created (dry run)\n"
    );
    assert_eq!(names(&stack, &["objects"]).await, [""; 0]);
    assert_eq!(names(&stack, &["clusters"]).await, [""; 0]);

    let error = stack.client.apply(&[Resource::new(Kind::Provider, "p", json!({"ulr": "x"}))]).await.unwrap_err();
    assert_eq!(
        error.fields(),
        [("resources[0].spec.ulr".to_owned(), "unknown field \"ulr\"; did you mean \"url\"?".to_owned())]
    );
}

#[tokio::test]
async fn what_get_prints_can_be_applied_again_unless_it_is_stale() {
    let stack = Stack::start().await;
    let examples = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples");
    assert!(stack.cli(&["apply", "-f", examples]).await.ok().lines().all(|line| line.ends_with(" created")));
    stack.cli(&["run", "job/hello"]).await.ok();
    stack.reaches(Kind::Provider, "files", "Ready").await;
    let rule = "selector: {a: b}, events: [Failed], targets: [{kind: email, address: ops@example.com}]";
    let more = [
        manifest("AlertRule", "name: rule", rule),
        manifest("Module", "name: module", "source: {url: /srv/repo, rev: main, path: .}"),
        manifest("Role", "name: role", "rules: [{verbs: [get], kinds: [jobs], names: [hello]}]"),
        manifest("RoleBinding", "name: binding", "role: role, users: [ana@example.com]"),
        manifest("Model", "name: model", "targets: [{model: m}]"),
        manifest("Workflow", "name: workflow", "steps: [{name: a, job: hello}, {name: b, needs: [a], approval: {}}]"),
        manifest("Gate", "name: gate", "schema: {required: [dir]}"),
        manifest("RemediationPolicy", "name: policy", "cosmetic: NoOp"),
        manifest("Dependency", "name: dependency", "from: {name: app}, to: {name: vpc}"),
        manifest("Daemon", "name: daemon", "command: [a], placement: {machine: none}, health: {command: [b]}"),
        manifest("Upgrade", "name: upgrade", "version: 9.9.9, placement: {machine: none}"),
    ];
    crate::upgrades::release_other(&stack, "9.9.9", "").await;
    stack.apply(&more.concat()).await.ok();
    crate::architectures::status_where(&stack, "motd", |status| status.receipts == 2).await;
    outrigger_e2e::until("its status has settled", async || {
        stack.get(Kind::Job, "nightly").await.status["nextDueAt"].is_string()
    })
    .await;
    stack.reaches(Kind::Upgrade, "upgrade", "Failed").await;
    outrigger_e2e::until("and this", async || stack.get(Kind::Model, "model").await.status["reason"] != "").await;
    outrigger_e2e::until("so has this", async || stack.get(Kind::Daemon, "daemon").await.status["reason"].is_string())
        .await;
    let awkward = json!({"text": "a\0b\n 'é' ", "no": "no", "number": "1e3", "big": u64::MAX, "small": -1.5e-7, "none": null, "empty": {}, "lines": "a\r\n\tb\n\n"});
    stack.client.apply(&[Resource::new(Kind::Object, "system:awkward", awkward.clone())]).await.unwrap();
    assert_eq!(stack.get(Kind::Object, "system:awkward").await.spec, awkward);

    for kind in Kind::ALL.iter().filter(|kind| kind.as_str() != "Secret") {
        for format in ["yaml", "json"] {
            let applied = stack.apply(&stack.cli(&["get", kind.plural(), "-o", format]).await.ok()).await.ok();
            assert!(applied.lines().all(|line| line.ends_with(" unchanged")), "{applied}");
        }
    }

    let before = stack.cli(&["get", "job", "hello", "-o", "yaml"]).await.ok();
    assert_eq!(stack.apply(&before.replace("Hello", "Goodbye")).await.ok(), "job/hello configured\n");
    stack.apply(&before).await.failed(1, "metadata.revision: conflict");
    assert_eq!(stack.get(Kind::Job, "hello").await.metadata.generation, 2);
    assert!(stack.cli(&["describe", "JOBS/hello"]).await.ok().contains("Goodbye"));

    stack.apply(&manifest("Run", "name: fixed", "command: [\"true\"]")).await.ok();
    stack.apply(&manifest("Run", "name: fixed", "command: [\"false\"]")).await.failed(1, "a run's spec never changes");
}

#[tokio::test]
async fn objects_are_found_by_cluster_namespace_and_selector() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let objects = [
        "name: a, cluster: berlin, labels: {team: web}",
        "name: a, cluster: paris, labels: {team: db}",
        "name: b, namespace: other",
    ];
    stack.apply(&objects.map(|metadata| manifest("Object", metadata, "")).concat()).await.ok();
    assert_eq!(names(&stack, &["clusters"]).await, ["berlin", "local", "paris"]);
    for (arguments, expected) in [
        (&["objects"][..], &["a", "b", "a"][..]),
        (&["objects", "--cluster", "paris"], &["a"]),
        (&["objects", "--namespace", "other"], &["b"]),
        (&["objects", "-l", "team in (web,db)"], &["a", "a"]),
        (&["objects", "-l", "team!=web"], &["b", "a"]),
        (&["objects", "-l", "!team"], &["b"]),
    ] {
        assert_eq!(names(&stack, arguments).await, expected, "{arguments:?}");
    }
    stack.cli(&["delete", "object", "a"]).await.failed(1, "in several places (berlin/default, paris/default)");
    stack.cli(&["delete", "cluster", "paris"]).await.failed(1, "still has machines or objects");
    stack.cli(&["delete", "object", "a", "--cluster", "paris"]).await.ok();
    assert_eq!(stack.cli(&["get", "object", "a", "-o", "json"]).await.json()["metadata"]["cluster"], "berlin");
    stack.cli(&["get", "object", "c"]).await.failed(1, "there is no object named \"c\"");
}

#[tokio::test]
async fn pages_give_each_resource_once_and_fit_in_a_message() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    for (kind, spec) in
        [(Kind::Object, json!({"filler": "x".repeat(200_000)})), (Kind::Run, json!({"command": ["true"]}))]
    {
        let all: Vec<_> = (0..30).map(|number| Resource::new(kind, format!("n{number:02}"), spec.clone())).collect();
        stack.client.apply(&all).await.unwrap();
        for size in [7, 1000] {
            let (mut found, mut next) = (Vec::new(), Some(String::new()));
            while let Some(after) = next {
                let page = stack.client.page(&Filter::new(kind), size, Some(&after)).await.unwrap();
                assert!(page.items.len() <= size as usize);
                found.extend(page.items.into_iter().map(|item| item.metadata.name));
                next = page.next;
            }
            if kind == Kind::Run {
                found.reverse();
            }
            assert_eq!(found, all.iter().map(|resource| &*resource.metadata.name).collect::<Vec<_>>());
        }
    }
}

#[tokio::test]
async fn of_writers_that_race_on_one_revision_exactly_one_wins() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    stack.client.apply(&[Resource::new(Kind::Object, "shared", Value::Null)]).await.unwrap();
    let base = stack.get(Kind::Object, "shared").await;
    let write = async |number: u32| {
        let mut shared = base.clone();
        shared.spec = json!(number);
        stack
            .client
            .apply(&[Resource::new(Kind::Object, format!("own-{number}"), Value::Null), shared])
            .await
            .ok()
            .map(|_| number)
    };
    let winners: Vec<_> = futures::future::join_all((0..20).map(write)).await.into_iter().flatten().collect();
    let [winner] = winners[..] else { panic!("{winners:?} won") };
    assert_eq!(names(&stack, &["objects"]).await, [format!("own-{winner}"), "shared".into()]);
}
