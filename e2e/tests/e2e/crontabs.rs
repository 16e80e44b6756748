//! `import crontab` and `schedule preview`.

use outrigger_client::Kind;
use outrigger_e2e::{Finished, Process, Stack, outrigger};
use serde_json::json;

const SYSTEM: &str = "\
# Housekeeping
SHELL=/bin/bash
MAILTO=admin
GREETING = \"good morning\"

47 6\t* * 7\troot\tcd / && printf '\\%s, \\%s\\n' \"$GREETING\" ${BASH_VERSION:+bash}
5-55/10 * * * * root MODE=1 tac%one%two
@reboot         keeper warm-up
2 * * * *       keeper /usr/sbin/scan --all
61 * * * *      root never
CRON_TZ=Asia/Tokyo
@daily          keeper /usr/sbin/scan
";

async fn offline(arguments: &[&str]) -> Finished {
    Process::start(outrigger().args(arguments)).finish().await
}

#[tokio::test]
async fn an_imported_crontab_runs_as_cron_would_run_it_and_what_cannot_carry_over_is_named_by_line() {
    let stack = Stack::start().await;
    let import = async |text: &str, flags: &[&str]| {
        offline(&[&["import", "crontab", &stack.write("site", text), "--tz", "europe/berlin"], flags].concat()).await
    };
    let flags = ["--system", "--machine", "local"];
    let imported = import(SYSTEM, &flags).await;
    let warnings: Vec<_> = imported.stderr.lines().map(|line| line.split_once("site:").unwrap().1).collect();
    assert_eq!(warnings.len(), 3, "{warnings:?}");
    for (warning, expected) in
        warnings.iter().zip(["3: MAILTO", "8: this line is left out: @reboot", "10: this line is left out: \"61 "])
    {
        assert!(warning.starts_with(expected), "{warning}");
    }
    let saved = format!("\u{feff}{}", SYSTEM.trim_end().replace('\n', "\r\n\r\n"));
    assert_eq!(import(&saved, &flags).await.ok(), imported.ok());
    import(SYSTEM, &[]).await.failed(0, "give --system");
    import(SYSTEM, &["--system"]).await.failed(0, "the jobs name no machine");
    import("not a crontab", &[]).await.failed(1, "site:1: this line is left out");

    // Here the jobs run as whoever runs the tests.
    stack.apply(&imported.ok().replace("  user: root\n", "")).await.ok();
    assert_eq!(stack.cli(&["run", "job/local-site-printf"]).await.ok(), "good morning, bash\n");
    assert_eq!(stack.cli(&["run", "job/local-site-tac"]).await.ok(), "two\none\n");
    for (name, cron, zone) in
        [("local-site-scan", "2 * * * *", "Europe/Berlin"), ("local-site-scan-2", "@daily", "Asia/Tokyo")]
    {
        let spec = stack.get(Kind::Job, name).await.spec;
        assert_eq!(
            json!([spec["user"], spec["schedule"]["cron"], spec["schedule"]["timeZone"]]),
            json!(["keeper", cron, zone])
        );
    }
}

#[tokio::test]
async fn two_users_crontabs_keep_their_jobs_apart_and_a_zone_is_never_guessed() {
    let import = async |line: &str, zone: &str, flags: &[&str]| {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, line).unwrap();
        let mut command = outrigger();
        command
            .args(["import", "crontab", "-", "-o", "json"])
            .args(flags)
            .env("TZ", zone)
            .stdin(file.reopen().unwrap());
        Process::start(&mut command).finish().await
    };
    let (alices, bobs) =
        (import("@daily /alice/backup.sh", "UTC", &[]).await, import("@daily /bob/backup.sh", "UTC", &[]).await);
    assert_ne!(alices.json()["items"][0]["metadata"], bobs.json()["items"][0]["metadata"]);
    bobs.failed(0, "the jobs name no user");
    let job = &import("@daily /bob/backup.sh", "UTC", &["--user", "bob"]).await.json()["items"][0];
    assert_eq!([&job["metadata"]["name"], &job["spec"]["user"]], ["bob-backup", "bob"]);
    import("@daily true", "CET-1CEST,M3.5.0,M10.5.0/3", &[]).await.failed(1, "give --tz");
}

#[tokio::test]
async fn preview_prints_due_times_with_no_server() {
    let preview = async |rule, flags: &[&str]| offline(&[&["schedule", "preview", rule], flags].concat()).await;
    let spring = preview("30 2 * * *", &["--tz", "Europe/Berlin", "--after", "2027-03-27", "-n", "2"]).await;
    assert_eq!(spring.ok(), "2027-03-27T02:30:00+01:00\n2027-03-28T03:00:00+02:00\n");
    assert_eq!(
        preview("57 0 * * 0", &["--after", "2027-01-01T00:00:00+09:00", "-n", "1"]).await.ok(),
        "2027-01-03T00:57:00Z\n"
    );
    preview("0 25 * * *", &[]).await.failed(1, "\"0 25 * * *\": hour 25 is not in 0-23");
    preview("@daily", &["--tz", "Berlin"]).await.failed(2, "is not a time zone");
}
