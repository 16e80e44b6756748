//! `backup` and `restore`.

use std::{fs, os::unix::fs::symlink};

use nix::sys::signal::Signal;
use outrigger_client::Kind;
use outrigger_db::Target;
use outrigger_e2e::{Finished, Process, Stack, until};
use serde_json::Value;

use crate::manifest;

const PASSPHRASE: &str = "correct horse battery";

async fn with_passphrase(stack: &Stack, arguments: &[&str], passphrase: &str) -> Finished {
    Process::start(stack.command(arguments).env("OUTRIGGER_BACKUP_PASSPHRASE", passphrase)).finish().await
}

async fn stored(stack: &Stack) -> Vec<Value> {
    let mut items = Vec::new();
    for kind in ["objects", "jobs", "secrets", "clusters"] {
        items.push(stack.cli(&["get", kind, "-o", "json"]).await.json()["items"].clone());
    }
    items
}

#[tokio::test]
async fn a_restore_gives_back_resources_logs_and_secrets_and_never_repeats_a_run_that_was_in_flight() {
    let mut stack = Stack::start_with(&["--no-agent"], &[]).await;
    let _agent = stack.agent("m", &[]).await;
    let marks = stack.scratch("marks");
    let again = format!("command: [sh, -c, 'echo x >>{marks}; sleep 600'], retry: {{attempts: 3, onLost: true}}");
    let manifests = manifest("Object", "name: flag, cluster: berlin", r#"big: 1.10, text: "a\0b""#)
        + &manifest("Job", "name: hello", "command: [echo, hello]")
        + &manifest("Run", "name: running", &again)
        + &manifest("Run", "name: queued", "command: ['true'], placement: {machine: absent}");
    stack.apply(&manifests).await.ok();
    stack.set_secret("word", "s3cret-value").await;
    let done = stack.detach(&[], "seq 20000; echo apart >&2").await;
    let finished = stack.reaches(Kind::Run, &done, "Succeeded").await;
    until("the long run has begun", async || fs::exists(&marks).unwrap()).await;
    let (before, log) = (stored(&stack).await, stack.cli(&["logs", &done]).await);
    let cursor = stack.cli(&["get", "objects", "-o", "json"]).await.json()["cursor"].as_str().unwrap().to_owned();

    let file = stack.scratch("outrigger.backup");
    with_passphrase(&stack, &["backup", &file], PASSPHRASE).await.ok();
    let bytes = String::from_utf8_lossy(&fs::read(&file).unwrap()).into_owned();
    assert!(!bytes.contains("PRIVATE KEY") && !bytes.contains("PGDMP"));
    stack.apply(&manifest("Object", "name: later", "")).await.ok();
    let telling =
        stack.client.clone().on_watch_break(|error| eprintln!("the informer's watch is cut off by {error:?}"));
    let (informer, calls) = crate::watch_faults::informed(&telling);
    let running = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(informer.run()));
    assert!(informer.synced().await);
    let later = stack.client.page(&outrigger_client::Filter::new(Kind::Object), 1, None).await.unwrap().cursor;

    // The server burns down. Only its address is left, and another PostgreSQL.
    stack.dev.stop(Signal::SIGTERM).await.ok();
    let ports = stack.read("ports.json");
    fs::remove_dir_all(stack.path("")).unwrap();
    let other = Stack::start_with(&["--no-agent"], &[]).await;
    let (admin, _connection) = other.sql("database-superuser.url").await;
    admin.batch_execute("CREATE DATABASE app").await.unwrap();
    let (dir, app) = (
        stack.path("").display().to_string(),
        other.read("database-superuser.url").trim().replace("/postgres?", "/app?"),
    );
    let into_app = ["restore", &file, "--dir", &dir, "--database-url", &app];
    with_passphrase(&stack, &into_app, PASSPHRASE).await.failed(1, "is another Outrigger's");
    let (sql, _connection) = Target::parse(&app, None).unwrap().connect().await.unwrap();
    sql.batch_execute("CREATE TABLE public.orders ()").await.unwrap();
    with_passphrase(&stack, &into_app, PASSPHRASE).await.failed(1, "it has the table public.orders");
    assert!(!fs::exists(&dir).unwrap());

    let url = other.lend_postgres().await;
    let restore = ["restore", &file, "--dir", &dir, "--database-url", &url];
    symlink("/bin/false", stack.scratch("pg_restore")).unwrap();
    let mut broken = stack.command(&restore);
    broken.env("OUTRIGGER_BACKUP_PASSPHRASE", PASSPHRASE).env("PATH", stack.scratch(""));
    Process::start(&mut broken).finish().await.failed(1, "safe to run this again");
    stack.cli(&["migrate"]).await.failed(1, "did not finish");
    with_passphrase(&stack, &restore, PASSPHRASE).await.ok();
    // The test's clients keep the token from before.
    let (restored, _connection) = Target::parse(&url, None).unwrap().connect().await.unwrap();
    restored.batch_execute("UPDATE outrigger.tokens SET held = false").await.unwrap();
    fs::write(stack.path("ports.json"), ports).unwrap();
    stack.flags.extend(["--database-url".into(), url.clone()]);
    stack.start_again().await;

    assert_eq!(stored(&stack).await, before);
    assert_eq!(stack.get(Kind::Run, &done).await, finished);
    let restored = stack.cli(&["logs", &done]).await;
    assert_eq!((restored.ok(), restored.stderr.as_str()), (log.ok(), "apart\n"));
    for name in ["running", "queued"] {
        let status = stack.get(Kind::Run, name).await.status;
        assert_eq!((&status["phase"], &status["reason"]), (&"Lost".into(), &"Restored".into()), "{name}");
    }
    until("the informer has listed again", async || calls.lock().unwrap().len() >= 3 || running.is_finished()).await;
    assert!(!running.is_finished(), "the informer gave up: {:?}", running.await);
    assert_eq!(*calls.lock().unwrap(), ["list flag", "list later", "delete later"]);
    let revision = outrigger_db::feed::Cursor::decode(&later).unwrap().revision;
    for count in 0.. {
        let written = stack.client.apply(&[outrigger_client::Resource::new(Kind::Object, "again", count.into())]).await;
        if written.unwrap()[0].revision > revision {
            break;
        }
    }
    for cursor in [cursor, later] {
        stack.cli(&["watch", "objects", "--since", &cursor]).await.failed(1, "cursor");
    }

    stack.cli(&["restore", "confirm"]).await.ok();
    let check = ["run", "--secret", "WORD=word", "--", "sh", "-c", "test $WORD = s3cret-value"];
    stack.cli(&check).await.ok();
    assert_eq!(fs::read_to_string(&marks).unwrap(), "x\n");
    with_passphrase(&stack, &restore, PASSPHRASE).await.failed(1, "holds an Outrigger already");
    drop(stack);
}

#[tokio::test]
async fn a_file_that_cannot_be_restored_is_refused_before_anything_is_written() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let (file, dir) = (stack.scratch("whole"), stack.scratch("restored"));
    stack.cli(&["backup", &file]).await.failed(2, "--passphrase-file");
    with_passphrase(&stack, &["backup", &file], "short").await.failed(1, "8 characters");
    let saved = stack.write("passphrase", format!("\u{feff}{PASSPHRASE}\r\n"));
    stack.cli(&["backup", &file, "--passphrase-file", &saved]).await.ok();

    let whole = fs::read(&file).unwrap();
    for (file, passphrase, saying) in [
        (file.clone(), "another passphrase", "the passphrase is wrong"),
        (stack.write("cut", &whole[..whole.len() - 1]), PASSPHRASE, "damaged or cut short"),
        (stack.write("other", "text"), PASSPHRASE, "not a backup"),
    ] {
        with_passphrase(&stack, &["restore", &file, "--dir", &dir], passphrase).await.failed(1, saying);
        assert!(!fs::exists(&dir).unwrap());
    }
}
