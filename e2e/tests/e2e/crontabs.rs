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
        let file = stack.write("site", text);
        offline(&[&["import", "crontab", &file, "--tz", "europe/berlin"], flags].concat()).await
    };
    let flags = ["--system", "--machine", "local", "--partial"];
    let refused = import(SYSTEM, &flags[..3]).await;
    refused.failed(1, "site:10: \"61 ");
    assert!(refused.stdout.is_empty());
    let imported = import(SYSTEM, &flags).await;
    let warnings: Vec<_> = imported.stderr.lines().map(|line| line.split_once("site:").unwrap().1).collect();
    assert_eq!(warnings.len(), 3, "{warnings:?}");
    for (warning, expected) in warnings.iter().zip([
        "3: MAILTO",
        "7: as in cron, its command ends at the first %",
        "10: this line is left out: \"61 ",
    ]) {
        assert!(warning.starts_with(expected), "{warning}");
    }
    let saved = format!("\u{feff}{}", SYSTEM.trim_end().replace('\n', "\r\n\r\n"));
    assert_eq!(import(&saved, &flags).await.ok(), imported.ok());
    import(SYSTEM, &["--anywhere", "--partial"]).await.failed(0, "give --system");
    import("not a crontab", &["--anywhere"]).await.failed(1, "site:1: it is neither");

    // Here the jobs run as whoever runs the tests.
    let applied = stack.apply(&imported.ok().replace("  user: root\n", "")).await.ok();
    let jobs: Vec<_> = applied.lines().map(|line| line.split(' ').next().unwrap()).collect();
    assert!(jobs[0].starts_with("job/local-site-printf-"), "{jobs:?}");
    assert_eq!(stack.cli(&["run", jobs[0]]).await.ok(), "good morning, bash\n");
    assert_eq!(stack.cli(&["run", jobs[1]]).await.ok(), "two\none\n");
    for (job, cron, zone) in [
        (jobs[2], "@reboot", "Europe/Berlin"),
        (jobs[3], "2 * * * *", "Europe/Berlin"),
        (jobs[4], "@daily", "Asia/Tokyo"),
    ] {
        let spec = stack.get(Kind::Job, &job["job/".len()..]).await.spec;
        assert_eq!(
            json!([spec["user"], spec["schedule"]["cron"], spec["schedule"]["timeZone"], spec["schedule"]["firedBy"]]),
            json!(["keeper", cron, zone, "machine"])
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
            .args(["import", "crontab", "-", "--name", "bob", "--anywhere", "-o", "json"])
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
    assert!(job["metadata"]["name"].as_str().unwrap().starts_with("bob-backup-") && job["spec"]["user"] == "bob");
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

async fn import(lines: &[&str], flags: &[&str]) -> Finished {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("tasks").display().to_string();
    std::fs::write(&file, lines.join("\n")).unwrap();
    offline(&[&["import", "crontab", &file, "--tz", "UTC", "-o", "json"], flags].concat()).await
}

#[tokio::test]
async fn a_jobs_name_does_not_depend_on_where_its_line_stands() {
    let lines = ["@daily python3 -m a", "@daily python3 -m b", "@daily python3 -m c"];
    let jobs = async |lines| import(lines, &["--machine", "m"]).await.json()["items"].as_array().unwrap().clone();
    assert_eq!(jobs(&lines).await[1..], jobs(&lines[1..]).await);
}

#[tokio::test]
async fn imported_jobs_roam_only_on_purpose() {
    import(&["@daily true"], &[]).await.failed(2, "--machine");
    let job = &import(&["@daily true"], &["--anywhere"]).await.json()["items"][0];
    assert_eq!(job["spec"]["placement"], json!({"anywhere": true}));
}

#[tokio::test]
async fn when_clocks_change_a_rule_with_a_star_follows_elapsed_time_and_any_other_is_fixed() {
    // In Helsinki the hour from 03:00 comes twice in October, and not at all in March.
    for (rule, after, expected) in [
        ("*/30 0-5 * * *", "2027-10-31T02:45:00+03:00", "03:00+03 03:30+03 03:00+02 03:30+02 04:00+02"),
        ("0 1-23/2 * * *", "2027-10-31T00:30:00+03:00", "01:00+03 03:00+03 05:00+02 07:00+02 09:00+02"),
        ("0 1-23/2 * * *", "2027-03-28T00:30:00+02:00", "01:00+02 04:00+03 05:00+03 07:00+03 09:00+03"),
    ] {
        let times =
            offline(&["schedule", "preview", rule, "--tz", "Europe/Helsinki", "--after", after, "-n", "5"]).await.ok();
        let times: Vec<_> = times.lines().map(|time| [&time[11..16], &time[19..22]].concat()).collect();
        assert_eq!(times.join(" "), expected, "{rule}");
    }
}

#[tokio::test]
async fn importing_a_crontab_again_never_runs_a_task_twice() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let apply = async |lines: &[&str], flags: &[&str]| {
        let jobs = stack.write("jobs.json", import(lines, &["--machine", "m"]).await.ok());
        stack.cli(&[&["apply", "-f", &jobs], flags].concat()).await
    };
    let count = async || stack.cli(&["get", "jobs", "-o", "json"]).await.json()["items"].as_array().unwrap().len();
    apply(&["0 2 * * * backup", "@daily other"], &[]).await.ok();
    apply(&["0 3 * * * backup"], &[]).await.failed(0, "goes on; --prune deletes it");
    let twice = ["0 3 * * * backup", "0 15 * * * backup"];
    apply(&twice, &[]).await.failed(1, "would run the task of job");
    assert_eq!(count().await, 2);
    apply(&twice, &["--prune"]).await.ok();
    assert_eq!(count().await, 2);

    let edited = ["0 3 * * * backup --all"];
    apply(&edited, &[]).await.failed(1, "--keep-leftovers");
    assert_eq!(count().await, 2);
    apply(&edited, &["--keep-leftovers"]).await.ok();
    assert_eq!(count().await, 3);

    // Another crontab has jobs of its own, even with the same file name, machine and line.
    let other = stack.write("other.json", import(&edited, &["--machine", "m", "--name", "other"]).await.ok());
    stack.cli(&["apply", "-f", &other, "--prune"]).await.ok();
    assert_eq!(count().await, 4);
}
