//! Alerts, delivered on loopback.

use std::{
    fs,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU16, Ordering},
    },
    time::Duration,
};

use axum::Router;
use data_encoding::BASE64;
use http::{HeaderMap, StatusCode, Uri};
use nix::sys::signal::Signal;
use outrigger_e2e::{Origin, Stack, eventually, until};
use ring::hmac;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
};
use tokio_util::task::AbortOnDropHandle;

use crate::manifest;

pub const ALLOW: (&str, &str) = ("CONTROL__ALERTS__ALLOW_PRIVATE", "true");

#[derive(Clone)]
pub struct Received {
    path: String,
    headers: HeaderMap,
    text: String,
    pub json: Value,
}

pub struct Inbox {
    pub server: Origin,
    requests: Arc<Mutex<Vec<Received>>>,
    status: Arc<AtomicU16>,
}

impl Inbox {
    pub async fn start() -> Self {
        let (requests, status) = (Arc::new(Mutex::new(Vec::new())), Arc::new(AtomicU16::new(200)));
        let (log, answer) = (requests.clone(), status.clone());
        let keep = async move |uri: Uri, headers: HeaderMap, text: String| {
            let status = StatusCode::from_u16(answer.load(Ordering::SeqCst)).unwrap();
            log.lock().unwrap().push(Received { path: uri.to_string(), headers, json: text.parse().unwrap(), text });
            status
        };
        Self { server: Origin::serve(Router::new().fallback(keep)).await, requests, status }
    }

    pub fn so_far(&self, path: &str) -> Vec<Received> {
        self.requests.lock().unwrap().iter().filter(|request| request.path == path).cloned().collect()
    }

    pub async fn at(&self, path: &str, count: usize) -> Vec<Received> {
        eventually(&format!("{path} has {count} alerts"), async || {
            Some(self.so_far(path)).filter(|all| all.len() >= count)
        })
        .await
    }

    pub fn rule(&self, name: &str, fields: &str) -> String {
        manifest(
            "AlertRule",
            &format!("name: {name}"),
            &format!("{fields}, targets: [{{kind: webhook, url: '{}/{name}'}}]", self.server.url),
        )
    }
}

/// Gives its URL, and each conversation as text. It refuses the first few senders, and takes a while over each message.
async fn mail_server(
    mut refusals: u32,
    accepts_after: Duration,
) -> (String, Arc<Mutex<Vec<String>>>, AbortOnDropHandle<()>) {
    let (listener, mails) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::new(Mutex::new(Vec::new())));
    let (url, log) = (format!("smtp://{}", listener.local_addr().unwrap()), mails.clone());
    let server = tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            let (reader, mut writer) = stream.split();
            let (mut lines, mut said, mut in_data) = (BufReader::new(reader).lines(), String::new(), false);
            writer.write_all(b"220 ready\r\n").await.unwrap();
            while let Ok(Some(line)) = lines.next_line().await {
                said += &format!("{line}\n");
                in_data = line == "DATA" || (in_data && line != ".");
                if line == "." {
                    tokio::time::sleep(accepts_after).await;
                }
                let reply = if line.starts_with("MAIL") && refusals > 0 {
                    refusals -= 1;
                    "535 authentication failed\r\n"
                } else if line == "DATA" {
                    "354 go on\r\n"
                } else if in_data {
                    ""
                } else {
                    "250 ok\r\n"
                };
                let _ = writer.write_all(reply.as_bytes()).await;
            }
            log.lock().unwrap().push(said);
        }
    });
    (url, mails, AbortOnDropHandle::new(server))
}

pub fn field(requests: &[Received], pointer: &str) -> Value {
    requests.iter().map(|request| request.json.pointer(pointer).cloned().unwrap_or_default()).collect()
}

#[tokio::test]
async fn a_failure_and_its_recovery_reach_all_five_targets_each_in_its_own_format() {
    let (inbox, (smtp, mails, _server)) = (Inbox::start().await, mail_server(0, Duration::ZERO).await);
    let settings = [
        ALLOW,
        ("CONTROL__ALERTS__SMTP__URL", &smtp),
        ("CONTROL__ALERTS__SMTP__FROM", "Outrigger <alerts@example.com>"),
    ];
    let (stack, url) = (Stack::start_with(&[], &settings).await, &inbox.server.url);
    let _second = stack.second_control().await;
    for (name, value) in
        [("slack", &*format!("{url}/slack/hunter2\n")), ("pd", "routing"), ("hook", "whsec_a2V5"), ("ntfy", "tk_1")]
    {
        stack.set_secret(name, value).await;
    }
    let targets = format!(
        "{{kind: NTFY, topic: ops, url: '{url}/ntfy', tokenSecretRef: ntfy}}, {{kind: slack, webhookSecretRef: slack}}, \
         {{kind: pagerduty, serviceKeySecretRef: pd, url: '{url}/pd'}}, {{kind: email, address: ops@example.com}}, \
         {{kind: webhook, url: '{url}/hook', secretRef: hook}}"
    );
    let rule = format!("selector: {{outrigger.dev/job: backup}}, events: [failed, Recovered], targets: [{targets}]");
    stack
        .apply(&(manifest("AlertRule", "name: backups", &rule) + &manifest("Job", "name: backup", "command: ['true']")))
        .await
        .ok();

    stack.cli(&["run", "--", "false"]).await.failed(1, "");
    stack.cli(&["run", "job/backup"]).await.ok();
    stack.cli(&["run", "job/backup", "--working-dir", "/<!channel>\r\nBcc: x@example.com"]).await.failed(126, "");
    stack.cli(&["run", "job/backup"]).await.ok();

    let hook = inbox.at("/hook", 2).await;
    assert_eq!(field(&hook, "/summary"), json!(["Job backup failed on local", "Job backup has recovered on local"]));
    let [id, time, signature] =
        ["id", "timestamp", "signature"].map(|name| hook[0].headers[format!("webhook-{name}")].to_str().unwrap());
    let signed =
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, b"key"), format!("{id}.{time}.{}", hook[0].text).as_bytes());
    assert_eq!(signature, format!("v1,{}", BASE64.encode(signed.as_ref())));

    let pd = inbox.at("/pd", 2).await;
    assert_eq!(
        (field(&pd, "/event_action"), field(&pd, "/routing_key")),
        (json!(["trigger", "resolve"]), json!(["routing", "routing"]))
    );
    assert_eq!(
        (&pd[0].json["dedup_key"], &pd[0].json["payload"]["source"]),
        (&pd[1].json["dedup_key"], &json!("local"))
    );
    let ntfy = inbox.at("/ntfy", 2).await;
    assert_eq!(
        (&ntfy[0].json["topic"], ntfy[0].headers["authorization"].to_str().unwrap()),
        (&json!("ops"), "Bearer tk_1")
    );
    assert!(inbox.at("/slack/hunter2", 2).await[0].json["text"].as_str().unwrap().contains("/&lt;!channel&gt;  Bcc"));
    let mail = eventually("a mail has come", async || mails.lock().unwrap().first().cloned()).await;
    assert!(
        mail.contains("RCPT TO:<ops@example.com>\nDATA") && mail.contains("\nSubject: Job backup failed on local\n"),
        "{mail}"
    );
    assert!(!mail.contains("\nBcc"), "{mail}");

    assert_eq!(stack.cli(&["alert", "test", "backups"]).await.ok().matches("delivered").count(), 5);
    assert_eq!(field(&inbox.so_far("/hook"), "/event"), json!(["Failed", "Recovered", "Test"]));
    inbox.status.store(404, Ordering::SeqCst);
    let refused = stack.cli(&["alert", "test", "backups"]).await;
    let table = String::from_utf8(refused.stdout).unwrap();
    assert_eq!(
        (refused.code, table.matches("failed: it answered 404").count(), table.contains("hunter2")),
        (Some(1), 4, false)
    );
}

#[tokio::test]
async fn an_alert_is_tried_again_across_a_restart_under_one_key_and_its_recovery_waits_for_it() {
    let (inbox, stack) = (Inbox::start().await, Stack::start_with(&[], &[ALLOW]).await);
    let mended = stack.scratch("mended");
    let job = manifest("Job", "name: backup", &format!("command: [test, -e, {mended}]"));
    stack.apply(&(inbox.rule("all", "events: [Failed, Recovered]") + &job)).await.ok();
    inbox.status.store(503, Ordering::SeqCst);
    stack.cli(&["run", "job/backup"]).await.failed(1, "");
    fs::write(mended, "").unwrap();
    stack.cli(&["run", "job/backup"]).await.ok();
    inbox.at("/all", 2).await;
    stack.restart("control", Signal::SIGKILL).await;
    inbox.status.store(200, Ordering::SeqCst);

    until("the recovery has come", async || inbox.so_far("/all").last().unwrap().json["event"] == "Recovered").await;
    let mut tries = inbox.so_far("/all");
    let recovery = tries.pop().unwrap();
    assert!(
        tries.len() >= 3
            && tries
                .iter()
                .all(|it| it.text == tries[0].text && it.headers["webhook-id"] == tries[0].headers["webhook-id"])
    );
    assert_ne!(recovery.headers["webhook-id"], tries[0].headers["webhook-id"]);
}

#[tokio::test]
async fn a_machine_that_is_off_is_told_of_once_and_so_is_each_job_that_misses_its_time_on_it() {
    let inbox = Inbox::start().await;
    let settings = [ALLOW, ("CONTROL__ALERTS__OFFLINE_AFTER", "1s"), ("CONTROL__RECOVERY__AWAY_AFTER", "0s")];
    let stack = Stack::start_with(&[], &settings).await;
    stack.agent("branch", &["--label", "site=berlin"]).await.stop(Signal::SIGTERM).await;
    let mut manifests = inbox.rule("machines", "selector: {site: berlin}, events: [MachineOffline, Recovered]");
    for (name, spec) in [
        ("tied", "placement: {machine: branch}, schedule: {cron: '* * * * * *'}"),
        ("fleet", "placement: {cluster: berlin}, rollout: {}, schedule: {cron: '* * * * * *', overlap: allow}"),
        (
            "waiting",
            "placement: {cluster: berlin}, rollout: {offline: wait}, schedule: {cron: '* * * * * *', overlap: allow}",
        ),
        ("patient", "placement: {machine: branch}, schedule: {cron: '* * * * * *', overlap: allow}"),
    ] {
        manifests +=
            &inbox.rule(name, &format!("selector: {{outrigger.dev/job: {name}}}, events: [Missed, Recovered]"));
        manifests += &manifest("Job", &format!("name: {name}"), &format!("command: ['true'], {spec}"));
    }
    stack.apply(&manifests).await.ok();
    until("each has missed several", async || stack.runs("outrigger.dev/job=patient").await.len() >= 4).await;
    assert!(inbox.so_far("/patient").is_empty());
    // As if five minutes had passed.
    stack.sql("control/database.url").await.0.batch_execute("UPDATE owned_runs SET check_at = now()").await.unwrap();
    for path in ["/machines", "/tied", "/fleet", "/waiting", "/patient"] {
        inbox.at(path, 1).await;
    }

    let _back = stack.spawn(&["agent", "--dir", &stack.scratch("branch")]);
    assert_eq!(field(&inbox.at("/machines", 2).await, "/event"), json!(["MachineOffline", "Recovered"]));
    for job in ["tied", "fleet", "patient"] {
        let expected = ["missed its time", "has recovered"].map(|how| format!("Job {job} {how} on branch"));
        assert_eq!(field(&inbox.at(&format!("/{job}"), 2).await[..2], "/summary"), json!(expected));
    }
}

#[tokio::test]
async fn a_private_target_is_refused_unless_control_allows_it() {
    let (inbox, stack) = (Inbox::start().await, Stack::start_with(&["--no-agent"], &[]).await);
    let rule = inbox.rule("near", "events: [Failed]");
    stack.apply(&rule).await.failed(1, "spec.targets[0].url: its address is private");
    stack.apply(&rule.replace("127.0.0.1", "localhost")).await.ok();
    let refused = stack.cli(&["alert", "test", "near", "-o", "json"]).await;
    assert!(refused.code == Some(1) && String::from_utf8(refused.stdout).unwrap().contains("alerts.allow_private"));
    assert!(inbox.so_far("/near").is_empty());
}

#[tokio::test]
async fn an_alert_follows_its_corrected_target_and_a_retried_child_recovers() {
    let (inbox, stack) = (Inbox::start().await, Stack::start_with(&[], &[ALLOW]).await);
    let (rule, cure) = (inbox.rule("hook", "events: [Failed, Recovered]"), stack.scratch("cure"));
    inbox.status.store(503, Ordering::SeqCst);
    let job = manifest("Job", "name: fleet", &format!("command: [cat, {cure}], rollout: {{}}"));
    stack.apply(&(rule.replace("/hook", "/typo") + &job)).await.ok();
    stack.cli(&["run", "job/fleet"]).await.failed(1, "");
    inbox.at("/typo", 1).await;
    stack.apply(&rule).await.ok();
    inbox.at("/hook", 1).await;
    inbox.status.store(200, Ordering::SeqCst);

    fs::write(cure, "").unwrap();
    stack.cli(&["retry", &stack.runs("outrigger.dev/parent").await[0].0.metadata.name]).await.ok();
    let recovery = async || inbox.so_far("/hook").into_iter().find(|alert| alert.json["event"] == "Recovered");
    assert_eq!(eventually("it recovers", recovery).await.json["subject"], "job/fleet/local");
}

#[tokio::test]
async fn mail_is_tried_again_after_a_refused_login_and_sent_once_to_a_slow_server() {
    let (smtp, mails, _server) = mail_server(1, Duration::from_secs(12)).await;
    let settings = [("CONTROL__ALERTS__SMTP__URL", &*smtp), ("CONTROL__ALERTS__SMTP__FROM", "alerts@example.com")];
    let stack = Stack::start_with(&[], &settings).await;
    let rule = "events: [Failed], targets: [{kind: email, address: ops@example.com}]";
    stack.apply(&manifest("AlertRule", "name: mail", rule)).await.ok();
    stack.cli(&["run", "--", "false"]).await.failed(1, "");
    until("it is tried again", async || mails.lock().unwrap().len() >= 2).await;
    let (sql, _connection) = stack.sql("control/database.url").await;
    until("nothing is left to send", async || sql.query("SELECT FROM outbox", &[]).await.unwrap().is_empty()).await;
    let said = mails.lock().unwrap().concat();
    assert!(said.starts_with("EHLO example.com\n") && said.matches("Subject:").count() == 1, "{said}");
}
