//! Uses an installation, and stores what it then holds in the given directory. `tests/e2e/released` opens that again.

use std::{fs, path::PathBuf, process::Command};

use anyhow::Context;
use nix::sys::signal::Signal;
use outrigger_client::{Filter, Kind, Role};
use outrigger_db::Target;
use outrigger_e2e::{Process, Stack, released, signal, until};
use serde_json::json;

/// What `dev` does not write anew at each start, and the agent's directory.
const KEPT: &str = "stack/ca.pem stack/ca.key stack/owner.token stack/control/api.pepper stack/control/signing.key \
    stack/control/secret.key stack/control/machines-ca.pem stack/control/machines-ca.key stack/control/first-owner \
    stack/worker-ingress/worker.pepper branch";

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let dir = PathBuf::from(std::env::args_os().nth(1).context("run scripts/freeze")?);
    let (stack, file) = (Stack::start_with(&["--no-agent"], &[]).await, |name| dir.join(name).display().to_string());
    let mut agent = stack.agent("branch", &["--label", "gpu=true"]).await;
    let cursor = stack.client.page(&Filter::new(Kind::Object), 1, None).await?.cursor;
    stack.set_secret("word", "s3cret-value").await;
    fs::write(file("manifests.yaml"), include_str!("manifests.yaml"))?;
    stack.cli(&["apply", "-f", &file("manifests.yaml")]).await.ok();
    stack.cli(&["run", "job/leap"]).await.ok();
    stack.cli(&["run", "job/everywhere"]).await.ok();
    stack.cli(&["run", "--", "sh", "-c", "seq 300; printf 'apart \\377' >&2; exit 3"]).await.failed(3, "apart");
    let has_settled = async || stack.get(Kind::Architecture, "motd").await.status["receipts"] == 2;
    until("the architecture is applied and checked", has_settled).await;

    fs::write(file("receipts.key"), stack.cli(&["receipts", "key"]).await.ok())?;
    fs::write(file("receipts.jsonl"), stack.cli(&["receipts", "export", "motd"]).await.ok())?;
    let (viewer, revoked) = (stack.token(Role::Viewer, "other", "").await, stack.token(Role::Editor, "", "").await);
    stack.client.revoke_token(&stack.client_as(&revoked).who_am_i().await?.token.id).await?;

    // This run ends while the ingress is away, so that only the agent's spool has its result.
    let gate = stack.scratch("gate");
    let spec = json!({"script": format!("until [ -e {gate} ]; do sleep 0.05; done; echo from the spool"), "lostAfter": "3650d"});
    stack.client.apply(&[outrigger_client::Resource::new(Kind::Run, "spooled", spec)]).await?;
    stack.reaches(Kind::Run, "spooled", "Running").await;
    let seen =
        json!({"cursor": cursor, "viewer": viewer, "revoked": revoked, "stored": released::stored(&stack).await});
    fs::write(file("seen.json"), format!("{seen:#}\n"))?;
    let mut backup = stack.command(&["backup", &file("outrigger.backup.age")]);
    Process::start(backup.env("OUTRIGGER_BACKUP_PASSPHRASE", released::PASSPHRASE)).finish().await.ok();

    signal(stack.pid("worker-ingress"), Signal::SIGSTOP);
    fs::write(&gate, "")?;
    until("the end is spooled", async || fs::read_dir(stack.scratch("branch/spool")).is_ok_and(|all| all.count() > 0))
        .await;
    agent.stop(Signal::SIGTERM).await.ok();
    let mut dump = Command::new("pg_dump");
    Target::parse(stack.read("database-superuser.url").trim(), None)?.point(&mut dump);
    Process::start(dump.args(["--format=custom", "--schema=outrigger", "--file", &file("database.dump")]))
        .finish()
        .await
        .ok();
    let mut tar = Command::new("tar");
    tar.args(["--owner=0", "--group=0", "-czf", &file("files.tar.gz"), "-C", &stack.scratch("")])
        .args(KEPT.split_whitespace());
    Process::start(&mut tar).finish().await.ok();
    signal(stack.pid("worker-ingress"), Signal::SIGCONT);
    Ok(())
}
