//! Every command honours `--project`, `--cluster` and `--namespace`, or refuses them. One with no case here fails the test.

use std::{collections::BTreeSet, fs::File};

use outrigger_client::Kind;
use outrigger_e2e::{Process, Stack, eventually, outrigger, send, until};

use crate::{
    alerts::{ALLOW, Inbox},
    architectures::{architecture, file, held, settles},
    gateway::provide,
    manifest,
};

/// There is nothing in the project, the cluster or the namespace of this name.
const ELSEWHERE: &str = "elsewhere";

/// A command, its arguments, and what it prints when it has acted on what the test made. One with nothing to print
/// has no project to act on, and is only ever given a flag. Those that end something come last.
const CASES: &[(&str, &str, &str)] = &[
    ("dev", "--dir /dev/null/dir", ""),
    ("schedule preview", "@daily", ""),
    ("receipts verify", "/dev/null --key /dev/null", ""),
    ("context list", "", ""),
    ("context use", "none", ""),
    ("context delete", "none", ""),
    ("agent", "--dir /dev/null/dir", ""),
    ("agent install", "--dir /dev/null/dir", ""),
    ("agent enrol", "--dir /dev/null/dir", ""),
    ("agent doctor", "--dir /dev/null/dir", ""),
    ("server", "--domain localhost --dir /dev/null/dir", ""),
    ("server install", "--domain localhost --dir /dev/null/dir", ""),
    ("doctor", "", ""),
    ("release add", "/dev/null", ""),
    ("release list", "", ""),
    ("release delete", "0123456789ab", ""),
    ("init", "--domain localhost --dir /dev/null/dir", ""),
    ("migrate", "", ""),
    ("prune", "--audit 1d", ""),
    ("logout", "", ""),
    ("backup", "/dev/null/file", ""),
    ("restore", "/dev/null/file", ""),
    ("serve", "control", ""),
    ("completions", "bash", ""),
    ("operator run", "", ""),
    ("run", "-n -- echo it-ran", "it-ran"),
    ("logs", "done", "was-done"),
    ("retry", "-n done", "was-done"),
    ("artifacts list", "done", "left"),
    ("artifacts get", "done left", "was-left"),
    ("apply", "-f {object}", "object/there"),
    ("diff", "-f {object} -f {folder}", "passed over"),
    ("get", "objects", "there "),
    ("describe", "object there", "Created:"),
    ("label", "object there a=b", "labelled"),
    ("wait", "architecture site --for phase=Applied --timeout 2s", "Applied"),
    ("watch", "objects -o json", "\"there\""),
    ("import crontab", "{crontab} --anywhere --tz UTC", "kind: Job"),
    ("alert test", "rule", "delivered"),
    ("secret set", "word", "secret/word"),
    ("token create", "--role viewer -o json", "otg_"),
    ("token list", "", "caller"),
    ("whoami", "", "Roles:"),
    ("can-i", "get object/there", "yes"),
    ("people list", "", "ana@example.com"),
    ("join-token create", "-o json {cluster}", "otj_"),
    ("join-token list", "", "berlin"),
    ("forward", "web 0", "127.0.0.1:"),
    ("open", "web", "http://web."),
    ("ssh", "local -n echo logged-in", "logged-in"),
    ("ssh-config", "", "ProxyCommand"),
    ("cp", "--all {crontab} :{copy}", "Succeeded"),
    ("replay", "{session}", "was-shown"),
    ("usage", "--by provider", "web"),
    ("ping", "local", " ms"),
    ("top", "machines", "local"),
    ("restart", "daemon/kept", "restart"),
    ("upgrade", "--to {version}", "1 of 1 machines"),
    ("refresh", "local", "local"),
    ("plan", "waits", "to delete"),
    ("reconcile", "site", "site"),
    ("receipts export", "site", "\"receipt\""),
    ("state list", "waits", "current"),
    ("state pull", "waits", "lineage"),
    ("state push", "kept {state}", "is now version"),
    ("receipts key", "", "\n"),
    ("login", "{web} --context other", "logged in"),
    ("audit", "", "create"),
    ("operator manifests", "{cluster}", "kind: Deployment"),
    ("kubeconfig", "", "/k8s/fleet"),
    ("status", "", "control"),
    ("restore confirm", "", "Confirmed"),
    ("cancel", "queued", "cancelled"),
    ("reject", "refused --plan {refused}", "rejected"),
    ("approve", "waits --plan {waits}", "approved"),
    ("people sign-out", "ana@example.com", "1 tokens revoked"),
    ("token revoke", "{token}", "revoked"),
    ("join-token revoke", "{join-token}", "revoked"),
    ("delete", "object there", "deleted"),
    ("drain", "local", "drained"),
    ("rename", "machine local moved --force", "moved"),
    ("revoke", "moved", "revoked"),
];

/// Those of the generated reference that do something themselves.
async fn commands() -> BTreeSet<String> {
    let page = Process::start(outrigger().args(["reference", "cli"])).finish().await.ok();
    let all: Vec<_> = page.lines().filter_map(|line| line.strip_prefix("## outrigger ")).collect();
    let is_group = |name: &str| all.iter().any(|other| other.starts_with(&format!("{name} ")));
    all.iter()
        .filter(|name| !is_group(name) || CASES.iter().any(|(own, ..)| own == *name))
        .map(|name| name.to_string())
        .collect()
}

/// Makes what the cases name, and gives the values of their `{words}`.
async fn prepare(stack: &Stack, inbox: &Inbox) -> Vec<(&'static str, String)> {
    let object = stack.write("object.yaml", manifest("Object", "name: there, cluster: local, namespace: default", ""));
    stack.cli(&["apply", "-f", &object]).await.ok();
    let all = manifest("Run", "name: done", "script: echo was-done; echo was-left > $OUTRIGGER_ARTIFACTS/left")
        + &manifest("Run", "name: queued", "command: ['true'], placement: {cluster: berlin}")
        + &manifest("Daemon", "name: kept", "command: [sleep, '600'], placement: {cluster: local}")
        + &architecture("site", "locals {}", "")
        + &architecture("kept", "locals {}", "engine: tofu, suspend: true")
        + &inbox.rule("rule", "events: [MachineOffline]");
    stack.apply(&all).await.ok();
    stack.reaches(Kind::Run, "done", "Succeeded").await;
    settles(stack, "site", "Applied").await;
    let mut words = vec![("{object}", object), ("{web}", stack.fact("/web"))];
    for word in ["{waits}", "{refused}"] {
        let name = word.trim_matches(['{', '}']);
        stack.apply(&architecture(name, &file("f", &stack.scratch(name), "text"), "")).await.ok();
        settles(stack, name, "Applied").await;
        stack.apply(&architecture(name, "locals {}", "")).await.ok();
        words.push((word, held(stack, name).await));
    }
    provide(stack, "web", &inbox.server.url, "").await;
    send(stack.request("POST", "/p/web/"), "{}").await.unwrap();
    until("it is counted", async || !stack.client.usage("provider", None).await.unwrap().is_empty()).await;
    let id = async |line: &str| {
        stack.cli(&line.split(' ').collect::<Vec<_>>()).await.json()["id"].as_str().unwrap().to_owned()
    };
    words.push(("{token}", id("token create --role viewer -o json").await));
    id("token create --role viewer --user ana@example.com -o json").await;
    words.push(("{join-token}", id("join-token create --cluster berlin -o json").await));
    words.push(("{state}", stack.write("state", r#"{"version": 4, "serial": 1, "lineage": "l"}"#)));
    crate::upgrades::release_foreign(stack, env!("CARGO_PKG_VERSION")).await;
    words.push(("{version}", env!("CARGO_PKG_VERSION").into()));
    // With no difference `diff` prints nothing, so its sign is the warning about a subfolder.
    std::fs::create_dir_all(stack.scratch("folder/below")).unwrap();
    stack.write("folder/below/empty.yaml", "");
    words.push(("{folder}", stack.scratch("folder")));
    words.push(("{crontab}", stack.write("crontab", "@daily true")));
    words.push(("{copy}", stack.scratch("copy")));
    words.push(("{session}", crate::ssh::run_of(&stack.cli(&["ssh", "-tt", "local", "echo was-shown"]).await.stderr)));
    words
}

#[tokio::test]
async fn every_command_honours_or_refuses_each_flag_of_scope() {
    let (stack, inbox) = (Stack::start_with(&[], &[ALLOW]).await, Inbox::start().await);
    let (words, input) = (prepare(&stack, &inbox).await, stack.write("input", stack.fact("/token")));
    // Gives all that it printed, and its exit code if it has ended.
    let call = async |line: String, sign: &str| {
        let line = words.iter().fold(line, |line, (word, value)| line.replace(word, value));
        let mut command = stack.command(&line.split_whitespace().collect::<Vec<_>>());
        let mut process = Process::start(command.stdin(File::open(&input).unwrap()));
        eventually(&format!("{line} says something"), async || {
            let (ended, printed) = (process.ended(), process.stdout() + &process.stderr());
            let is_lasting = printed.contains("initialEventsEnd")
                || printed.contains("is still queued")
                || (line.starts_with("forward") && printed.contains(sign));
            (ended.is_some() || is_lasting).then(|| (printed, ended.and_then(|status| status.code())))
        })
        .await
    };

    let mut dropped = Vec::new();
    for (command, arguments, sign) in CASES {
        for flag in ["--project", "--cluster", "--namespace"] {
            let arguments = arguments.replace("{cluster}", if flag == "--cluster" { "" } else { "--cluster berlin" });
            let (printed, code) = call(format!("{command} {flag} {ELSEWHERE} {arguments}"), sign).await;
            let is_refused = code == Some(2) && printed.contains(flag);
            // The operator's is in its config, and its own tests show that another is refused.
            let is_honoured = match (*command, *sign) {
                ("operator run", _) => flag == "--cluster",
                // An owner may anywhere. `roles` has a case in which the place decides.
                ("can-i", _) if flag != "--project" => code == Some(0),
                (_, "") => false,
                _ => code.is_some_and(|code| code != 0) || printed.contains(ELSEWHERE) || !printed.contains(sign),
            };
            if !is_refused && !is_honoured {
                dropped.push(format!("{command} {flag}"));
            }
        }
        // Without a flag it must work, or its failures above would show nothing.
        if !sign.is_empty() && dropped.is_empty() {
            let (printed, code) =
                call(format!("{command} {}", arguments.replace("{cluster}", "--cluster berlin")), sign).await;
            assert!(printed.contains(sign) && code.is_none_or(|code| code == 0), "{command}: {printed}");
        }
    }
    assert_eq!(dropped, [""; 0]);
    assert_eq!(CASES.iter().map(|(command, ..)| command.to_string()).collect::<BTreeSet<_>>(), commands().await);
}
