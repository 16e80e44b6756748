//! Files and settings as people really have them.

use outrigger_client::Kind;
use outrigger_e2e::{Process, Proxy, Stack};
use serde_json::json;

use crate::{manifest, slots::closed_port};

fn as_powershell_saves(text: &str) -> Vec<u8> {
    format!("\u{feff}{}\r\n", text.replace('\n', "\r\n")).encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[tokio::test]
async fn a_manifest_and_a_token_in_utf16_are_read() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let job = stack.write("job.yaml", as_powershell_saves(&manifest("Job", "name: greet", "command: [echo, grüß]")));
    stack.cli(&["apply", "-f", &job]).await.ok();
    let token = stack.write("token.txt", as_powershell_saves(&stack.join_token("berlin").await));
    let _agent = stack.spawn(&["agent", "--dir", &stack.scratch("m"), "--name", "m", "--join-file", &token]);
    assert_eq!(stack.cli(&["run", "job/greet"]).await.ok(), "grüß\n");
}

#[tokio::test]
async fn switches_and_numbers_are_read_however_they_are_spelled_and_a_no_break_space_is_named() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let job = |fields: &str| manifest("Job", "name: a", &format!("command: ['true'], {fields}"));
    stack.apply(&job("priority: '1200', schedule: {cron: '@daily', suspend: yes}")).await.ok();
    let clean = job("priority: 1200, schedule: {cron: '@daily', suspend: true}");
    assert_eq!(stack.apply(&clean).await.ok(), "job/a unchanged\n");
    stack.apply(&clean.replace("kind: ", "kind:\u{a0}")).await.failed(1, "manifest.yaml:3: there is a no-break");
}

#[tokio::test]
async fn proxies_are_chosen_as_curl_chooses_them() {
    let (stack, socks, (_socket, closed)) =
        (Stack::start_with(&["--no-agent"], &[]).await, Proxy::start(), closed_port());
    let get = async |variables: &[(&str, &str)]| {
        Process::start(stack.command(&["get", "jobs"]).envs(variables.iter().copied())).finish().await
    };
    get(&[("HTTPS_PROXY", &closed), ("NO_PROXY", "*")]).await.ok();
    get(&[("HTTPS_PROXY", &closed)]).await.failed(1, "the proxy");
    get(&[("ALL_PROXY", &format!("socks5://{}", socks.address))]).await.ok();
    assert!(socks.carried() > 0);
    get(&[("ALL_PROXY", &format!("socks4://{}", socks.address))]).await.failed(1, "ALL_PROXY can name only");
}

#[tokio::test]
async fn json_output_has_no_raw_control_character() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let spec = json!({"text": "a\u{9b}2Jb\u{7f}"});
    stack.client.apply(&[outrigger_client::Resource::new(Kind::Object, "a", spec.clone())]).await.unwrap();
    let mut watch = stack.spawn(&["watch", "objects", "-o", "json"]);
    watch.printed("initialEventsEnd").await;
    let [json, yaml] = ["json", "yaml"].map(async |format| stack.cli(&["get", "object", "a", "-o", format]).await);
    let json = json.await;
    assert_eq!(json.json()["spec"], spec);
    for printed in [json.ok(), yaml.await.ok(), watch.stdout()] {
        assert!(!printed.contains(['\u{9b}', '\u{7f}']), "{printed:?}");
    }
}
