//! Each release's database, agent directory, backup and receipts.

use std::{fs, path::Path, process::Command};

use futures::TryStreamExt;
use outrigger_client::{Filter, Kind, Reason};
use outrigger_db::Target;
use outrigger_e2e::{Process, Stack, in_time, outrigger, released};
use serde_json::Value;

use super::{lacks, releases, root};

/// However long ago it was stored.
const KEEP_ALL: [(&str, &str); 2] = [("CONTROL__RETENTION__RUNS", "3650d"), ("CONTROL__RETENTION__FEED", "3650d")];

fn seen(release: &Path) -> Value {
    serde_json::from_slice(&fs::read(release.join("seen.json")).unwrap()).unwrap()
}

#[tokio::test]
async fn a_released_database_and_agent_open_whole_and_go_on_where_they_were() {
    for release in releases() {
        let (file, seen) = (|name| release.join(name).display().to_string(), seen(&release));
        let server = Stack::start_with(&["--no-agent"], &[]).await;
        let (url, mut restore) = (server.lend_postgres().await, Command::new("pg_restore"));
        Target::parse(&url, None).unwrap().point(&mut restore);
        Process::start(restore.args(["--single-transaction", "--dbname=", &file("database.dump")])).finish().await.ok();
        let home = Stack::new_home();
        Process::start(Command::new("tar").args(["-xzf", &file("files.tar.gz"), "-C"]).arg(home.path()))
            .finish()
            .await
            .ok();
        let stack = Stack::start_in(home, &["--no-agent", "--database-url", &url], &KEEP_ALL).await;

        assert_eq!(lacks(&seen["stored"], &released::stored(&stack).await), None);
        let applied = stack.cli(&["apply", "-f", &file("manifests.yaml")]).await.ok();
        assert!(applied.lines().all(|line| line.ends_with("unchanged")), "{applied}");
        let mut events = stack.client.watch(&Filter::new(Kind::Object), seen["cursor"].as_str());
        assert_eq!(
            in_time("an event", events.try_next()).await.unwrap().unwrap().object.unwrap().metadata.name,
            "flag"
        );
        let [viewer, revoked] = ["viewer", "revoked"].map(|name| stack.client_as(seen[name].as_str().unwrap()));
        assert_eq!(viewer.who_am_i().await.unwrap().token.project, "other");
        assert_eq!(revoked.who_am_i().await.unwrap_err().reason(), Some(Reason::Unauthenticated));

        let control = stack.fact("/processes/control/grpc");
        let _agents = (
            stack.spawn(&["agent", "--dir", &stack.scratch("branch"), "--control", &control]),
            stack.agent("latecomer", &[]).await,
        );
        for (run, output) in [("spooled", "from the spool\n"), ("queued", "at last\n")] {
            stack.reaches(Kind::Run, run, "Succeeded").await;
            assert_eq!(stack.cli(&["logs", run]).await.ok(), output);
        }
        assert_eq!(stack.cli(&["run", "job/leap"]).await.ok(), "hello\n");

        stack.cli(&["reconcile", "motd", "--wait"]).await.ok();
        let (old, new) = (
            fs::read_to_string(file("receipts.jsonl")).unwrap(),
            stack.cli(&["receipts", "export", "motd"]).await.ok(),
        );
        let added = new.strip_prefix(old.trim_end().rsplit_once('\n').unwrap().0).expect("the chain goes on");
        assert!(added.contains("NoChanges") && !added.contains("Applied"), "{added}");
        stack.cli(&["receipts", "verify", &stack.write("export", &new), "--key", &file("receipts.key")]).await.ok();
    }
}

#[tokio::test]
async fn a_released_backup_is_restored() {
    for release in releases() {
        let (server, home) = (Stack::start_with(&["--no-agent"], &[]).await, Stack::new_home());
        let (url, mut restore) = (server.lend_postgres().await, outrigger());
        restore.arg("restore").arg(release.join("outrigger.backup.age")).arg("--dir").arg(home.path().join("stack"));
        restore.envs([("OUTRIGGER_DATABASE_URL", &*url), ("OUTRIGGER_BACKUP_PASSPHRASE", released::PASSPHRASE)]);
        Process::start(&mut restore).finish().await.ok();
        let stack = Stack::start_in(home, &["--no-agent", "--database-url", &url], &KEEP_ALL).await;
        let mut stored = released::stored(&stack).await;
        for run in ["Run/queued", "Run/spooled"] {
            assert_eq!(stored[run]["status"]["reason"], "Restored");
            stored[run]["metadata"]["revision"].take();
        }
        // A restore ticks each architecture at once, since its machine may have gone on. Here that machine is away.
        let mut seen = seen(&release);
        let motd = &mut seen["stored"]["Architecture/motd"];
        motd["metadata"].as_object_mut().unwrap().remove("revision");
        for field in ["phase", "lastTickAt", "receipts", "conditions"] {
            motd["status"].as_object_mut().unwrap().remove(field);
        }
        assert_eq!(lacks(&seen["stored"], &stored), None);
    }
}

#[tokio::test]
async fn released_receipts_verify_and_no_released_migration_has_changed() {
    for release in releases() {
        let verify = ["receipts", "verify", "receipts.jsonl", "--key", "receipts.key"];
        Process::start(outrigger().args(verify).current_dir(&release)).finish().await.ok();
        let mut sums = Command::new("sha256sum");
        Process::start(sums.arg("--check").arg(release.join("migrations.sha256")).current_dir(root()))
            .finish()
            .await
            .ok();
    }
}
