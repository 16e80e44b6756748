//! Who may start a workflow, answer it and read what it made; and what a machine that was taken over can reach.

use outrigger_client::Role;
use outrigger_e2e::{Stack, call, sha256_hex};
use outrigger_identity::PeerRole;
use outrigger_proto::v1::{
    BlobPart, Fence, GetBlobRequest, GetInputRequest, ListArtifactsResponse, ListInputsRequest, PutArtifactRequest,
};
use prost::Message;
use serde_json::json;

use super::{ended, latest, phases, start, step_is, workflow};
use crate::{
    manifest,
    roles::{ANA, binding, role},
};

#[tokio::test]
async fn starting_answering_and_reading_an_artifact_are_rights_of_their_own() {
    let stack = Stack::start().await;
    let steps = json!([{"name": "make", "script": r#"echo rows > "$OUTRIGGER_ARTIFACTS/dump""#}, {"name": "ask", "needs": ["make"], "approval": {}}]);
    let rules =
        "{verbs: [get, start], kinds: [workflows], names: [w]}, {verbs: [apply], kinds: [workflows], names: [own]},
                 {verbs: [get, logs], kinds: [runs], labels: {outrigger.dev/workflow: w}}";
    let job = manifest("Job", "name: wipe", "script: 'true'");
    let all = [
        workflow("w", steps.clone(), ""),
        workflow("v", steps.clone(), ""),
        job,
        role("r", rules),
        binding("r", "r", &format!("users: [{ANA}]")),
    ];
    stack.apply(&all.concat()).await.ok();
    let ana = stack.token_with(&["--user", ANA]).await;
    let [viewer, approver, editor] = [Role::Viewer, Role::Approver, Role::Editor].map(|role| stack.token(role, "", ""));
    let (viewer, approver, editor) = (viewer.await, approver.await, editor.await);

    stack.cli_as(&ana, "run workflow/v --detach").await.failed(1, "may not start");
    let run = stack.cli_as(&ana, "run workflow/w --detach").await.ok().trim().to_owned();
    step_is(&stack, &run, "ask", "Waiting").await;
    for token in [&ana, &viewer, &approver] {
        assert!(stack.cli_as(token, &format!("artifacts list {run}")).await.ok().contains("make/dump"));
        stack.cli_as(token, &format!("artifacts get {run} make/dump")).await.failed(1, "the verb get on artifacts");
    }
    assert_eq!(stack.cli_as(&editor, &format!("artifacts get {run} make/dump")).await.ok(), "rows\n");
    for token in [&ana, &viewer, &editor] {
        stack.cli_as(token, &format!("approve run/{run} --step ask")).await.failed(1, "may not approve");
    }
    stack.cli_as(&approver, &format!("reject run/{run} --comment later")).await.ok();
    assert_eq!(phases(&ended(&stack, &run).await), "Succeeded Failed = Failed");
    let audit = stack.cli(&["audit"]).await.ok();
    assert!(audit.contains("step ask: later") && audit.contains("read-artifact"), "{audit}");

    // The verb start covers a retry only while that runs what is stored. No retry keeps a rejection.
    stack.cli_as(&ana, &format!("retry {run} --failed --detach")).await.ok();
    step_is(&stack, &latest(&stack, "w").await.0, "ask", "Waiting").await;
    stack.apply(&workflow("w", json!([{"name": "make", "script": "true"}]), "")).await.ok();
    stack.cli_as(&ana, &format!("retry {run} --failed --detach")).await.failed(1, "may not run commands");

    for (steps, lacking) in [(steps, "run commands"), (json!([{"name": "a", "job": "wipe"}]), "start jobs/wipe")] {
        let file = stack.write("own.yaml", workflow("own", steps, ""));
        stack.cli_as(&ana, &format!("apply -f {file}")).await.failed(1, lacking);
    }
    let spec = json!({"script": "true", "step": {"run": run, "name": "x", "inputs": ["make"]}});
    stack.rest("POST /projects/default/runs", json!({"spec": spec})).await.problem(422, "INVALID");
    assert_eq!(
        stack
            .apply(&format!(
                "{}",
                json!({"apiVersion": "outrigger.dev/v1", "kind": "Run", "metadata": {"name": "forged"}, "spec": spec})
            ))
            .await
            .code,
        Some(1)
    );
}

#[tokio::test]
async fn an_agent_reads_no_artifact_that_none_of_its_attempts_names() {
    let stack = Stack::start().await;
    let _till = stack.agent("till", &[]).await;
    let make = |name: &str| json!({"name": name, "placement": {"machine": "local"}, "script": format!(r#"printf {name} > "$OUTRIGGER_ARTIFACTS/f""#)});
    let steps = json!([make("open"), make("closed"),
                       {"name": "use", "needs": ["open", "closed"], "inputs": ["open"], "placement": {"machine": "till"}, "script": "sleep 600"}]);
    stack.apply(&workflow("w", steps, "")).await.ok();
    let run = start(&stack, "w").await;
    step_is(&stack, &run, "use", "Running").await;
    let (sql, _connection) = stack.sql("database-owner.url").await;
    let lease = sql.query_one("SELECT run, token FROM outrigger.leases", &[]).await.unwrap();
    let (fence, digest) = (Some(Fence { run: lease.get(0), attempt: 1, token: lease.get(1) }), sha256_hex(b"closed"));
    let ask = async |machine: &str, method: &str, request: Vec<u8>| {
        let channel = stack.dial(PeerRole::Control, Some(&Stack::machine_keys(stack.scratch(machine))));
        call(channel, &format!("/outrigger.v1.BlobService/{method}"), None, &request)
            .await
            .map_err(|status| status.message().to_owned())
    };
    let input = |path: &str| GetInputRequest { fence, path: path.into(), offset: 0 }.encode_to_vec();
    let put = |path: &str, data: &'static str| {
        let part = Some(BlobPart { digest: digest.clone(), bytes: 6, offset: 0, data: data.into() });
        PutArtifactRequest { fence, path: path.into(), executable: false, part }.encode_to_vec()
    };

    assert!(ask("till", "GetInput", input("open/f")).await.unwrap().ends_with(b"open"));
    let listed = ask("till", "ListInputs", ListInputsRequest { fence, page_token: String::new() }.encode_to_vec())
        .await
        .unwrap();
    assert!(ListArtifactsResponse::decode(listed).unwrap().artifacts.iter().map(|it| &it.path).eq(["open/f"]));
    for (machine, method, request, why) in [
        ("till", "GetInput", input("closed/f"), "no such input"),
        ("till", "GetInput", input("open/../closed/f"), "not a path"),
        ("stack/agent", "GetInput", input("open/f"), "does not hold that attempt"),
        (
            "till",
            "GetBlob",
            GetBlobRequest { fence, digest: digest.clone(), offset: 0 }.encode_to_vec(),
            "does not hold that attempt",
        ),
        ("till", "PutArtifact", put("../closed/f", "closed"), "not a path"),
        ("till", "PutArtifact", put("guess", "wrong!"), "does not match its digest"),
    ] {
        let refusal = ask(machine, method, request).await.unwrap_err();
        assert!(refusal.contains(why), "{method}: {refusal}");
    }
    // To know a file's digest is not to have the file.
    ask("till", "PutArtifact", put("claimed", "")).await.unwrap();
    assert!(!stack.cli(&["artifacts", "list", &run]).await.ok().contains("use/"));
}
