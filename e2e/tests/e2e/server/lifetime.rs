//! A server's later starts: remembered flags, slips that would lose the fleet, an upgrade and the way back.

use std::{fs, io::Write, process::Command};

use nix::sys::signal::Signal;
use outrigger_e2e::{Finished, Postgres, outrigger, processes_with};

use super::{Site, finish};

#[tokio::test]
async fn a_newer_program_backs_up_and_goes_on_and_no_slip_loses_the_fleet() {
    let site = Site::on(32_102);
    let dir = site.path("server");
    site.write("notes", "");
    finish(outrigger().args(["server", "--domain", "a.localhost", "--dir", &site.path("")]))
        .await
        .failed(1, "not a server's");
    let mut early = Command::new("faketime");
    early.arg("2001-01-01").arg(outrigger().get_program()).args(site.server().get_args());
    finish(&mut early).await.failed(1, "this machine's clock says Mon, 01 Jan 2001");

    let mut server = Site::start(&mut site.server()).await;
    let _agent = site.agent().await;
    site.cli(&["run", "--", "echo", "before"]).await.ok();
    // Before it asks for a passphrase, or opens the file.
    site.cli(&["restore", "absent.backup", "--dir", &dir]).await.failed(1, "so nothing was restored; stop it first");
    let caller = site.cli(&["token", "create", "--role", "caller"]).await.ok();
    let owner = fs::read_to_string(site.path("server/owner.token")).unwrap();
    server.stop(Signal::SIGTERM).await.ok();
    assert_eq!(processes_with(&dir), [0_u32; 0]);

    let down = site.cli(&["doctor"]).await;
    let report = String::from_utf8_lossy(&down.stdout);
    assert!(report.lines().count() == 2 && report.contains("start it with `outrigger server --dir"), "{report}");

    let again = |flags: &[&str]| {
        let mut command = outrigger();
        command.args(["server", "--dir", &dir]).args(flags);
        command
    };
    finish(&mut again(&["--domain", "other.localhost"])).await.failed(1, "would lose it, so nothing was changed");
    for lost in ["ca.pem", "control/secret.key", "server.json"] {
        fs::rename(site.path(&format!("server/{lost}")), site.path("lost")).unwrap();
        finish(&mut site.server()).await.failed(1, &format!("{lost} is missing"));
        fs::rename(site.path("lost"), site.path(&format!("server/{lost}"))).unwrap();
    }
    let empty = Postgres::start("").await;
    finish(again(&[]).env("OUTRIGGER_DATABASE_URL", empty.url())).await.failed(1, "that database is empty");
    finish(again(&[]).env("OUTRIGGER_WATCH__GRPC__LISTEN", "127.0.0.1:32191"))
        .await
        .failed(1, "grpc.listen of watch is 127.0.0.1:32191, but");

    // A child that another test forks meanwhile would hold the file open, so a shell writes it.
    let (newer, own) = (site.path("outrigger"), outrigger().get_program().display().to_string());
    finish(Command::new("sh").args(["-ec", &format!("cp {own} {newer}; echo >> {newer}")])).await.ok();
    let config = fs::File::options().append(true).open(site.path("server/control/config.toml"));
    config.unwrap().write_all(b"[limits]\nlog_bytes = 4\n[admin]\nlisten = '127.0.0.1:32190'\n").unwrap();
    site.write("server/control/web.pem", "damaged");
    let mut server = Site::start(Command::new(&newer).args(again(&[]).get_args())).await;
    site.cli(&["run", "--", "echo", "too long"]).await.failed(1, "cut");
    assert!(site.cli(&["status"]).await.ok().contains("own certificate: failed: web.pem"));
    // It came with no agent, so it hands out itself.
    assert_eq!(site.cli(&["release", "list", "-o", "json"]).await.json()["items"].as_array().unwrap().len(), 2);
    server.stop(Signal::SIGTERM).await.ok();

    let backups = fs::read_dir(site.path("server/backups")).unwrap().map(|entry| entry.unwrap().path());
    let backup = backups.min().unwrap().display().to_string();
    fs::rename(site.path("server/postgres"), site.path("postgres")).unwrap();
    finish(&mut again(&[])).await.failed(1, "is missing, though this server has run");
    let passphrase = site.path("server/backups/passphrase");
    finish(outrigger().args(["restore", &backup, "--dir", &dir, "--passphrase-file", &passphrase])).await.ok();
    Site::start(&mut again(&[])).await.stop(Signal::SIGKILL).await;
    let _server = Site::start(&mut again(&[])).await;
    let (advice, bearer) = ("`outrigger restore confirm`", format!("Authorization: Bearer {}", caller.trim()));
    let said = |finished: Finished| String::from_utf8_lossy(&finished.stdout).into_owned() + &finished.stderr;
    for command in ["status", "doctor"] {
        let with_held = finish(site.command(&[command]).env("OUTRIGGER_TOKEN", &owner)).await;
        for text in [said(site.cli(&[command]).await), said(with_held)] {
            assert!(text.contains(advice) && !text.contains("outrigger login"), "{text}");
        }
    }
    let call = ["--no-fail", "-H", &bearer, &site.url("gateway.", "/v1/models")];
    let refusal = site.curl("server/ca.pem", &call).await.ok();
    assert!(refusal.contains(advice), "{refusal}");
    site.cli(&["restore", "confirm"]).await.ok();
    assert!(!said(site.cli(&["status"]).await).contains(advice));
    assert_eq!(site.cli(&["get", "runs", "-o", "json"]).await.json()["items"].as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn it_prunes_the_audit_log_when_told_to_and_remembers_that() {
    let site = Site::on(32_119);
    let mut server = Site::start(&mut site.server()).await;
    let url = fs::read_to_string(site.path("server/database-owner.url")).unwrap();
    let sql = async |statement: &str| {
        let (sql, _connection) = outrigger_db::Target::parse(url.trim(), None).unwrap().connect().await.unwrap();
        sql.execute(statement, &[]).await.unwrap()
    };
    for flags in [&["--keep-audit", "400d"][..], &[]] {
        sql("DELETE FROM audit WHERE action = 'planted'").await;
        sql("INSERT INTO audit (project, at, actor, action) SELECT 'default', now() - make_interval(days => age), '', 'planted'
             FROM unnest(ARRAY[399, 401]) age").await;
        server.stop(Signal::SIGTERM).await.ok();
        server = Site::start(site.server().args(flags)).await;
        outrigger_e2e::until("it is pruned", async || sql("SELECT FROM audit WHERE action = 'planted'").await == 1)
            .await;
    }
}
