//! Secrets, and what else a job is and is not given.

use std::{fs::File, os::unix::fs::PermissionsExt, process::Command};

use outrigger_client::Kind;
use outrigger_e2e::{Process, Stack, outrigger, processes_with, sha256_hex};
use outrigger_identity::random_hex;

use crate::manifest;

#[tokio::test]
async fn a_secret_reaches_its_run_and_is_nowhere_else() {
    let debug = ["CONTROL", "WORKER_INGRESS", "NODE_EDGE", "WATCH"].map(|service| format!("{service}__LOG__LEVEL"));
    let stack = Stack::start_with(&[], &debug.each_ref().map(|name| (name.as_str(), "debug"))).await;
    let mut watches =
        Kind::ALL.iter().map(|kind| stack.spawn(&["watch", kind.plural(), "-o", "json"])).collect::<Vec<_>>();
    for watch in &mut watches {
        watch.printed("initialEventsEnd").await;
    }
    let (value, input) = (random_hex::<20>(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&input, format!("{value}\n")).unwrap();
    assert_eq!(
        Process::start(stack.command(&["secret", "set", "key"]).stdin(File::open(&input).unwrap())).finish().await.ok(),
        "secret/key created\n"
    );

    // The first half of the value is written before the gate, and the rest after it.
    let gate = stack.scratch("gate");
    let script = format!(
        r#"printf %s "$KEY" | sha256sum; echo "$KEY" >&2; printf 'half %.20s' "$KEY"; until [ -e {gate} ]; do sleep 0.05; done; echo "${{KEY#{}}}""#,
        "?".repeat(20)
    );
    let mut run = stack.spawn(&["run", "--lossy", "--secret", "KEY=key", "--", "sh", "-c", &script]);
    run.printed("half ").await;
    assert_eq!(processes_with(&value), [0; 0]);
    std::fs::write(gate, "").unwrap();
    let run = run.finish().await;
    assert_eq!(run.ok(), format!("{}  -\nhalf ***\n", sha256_hex(value.as_bytes())));
    assert!(run.stderr.ends_with("***\n"));

    let url = stack.read("database-superuser.url");
    stack.sql("database-superuser.url").await.0.batch_execute("CHECKPOINT").await.unwrap();
    let dump = Process::start(Command::new("pg_dump").arg(url.trim())).finish().await.ok();
    assert!(dump.contains("COPY outrigger.secrets") && dump.contains(&data_encoding::HEXLOWER.encode(b"***")));
    stack.write("dump", dump);
    watches[Kind::ALL.iter().position(|kind| *kind == Kind::Run).unwrap()].printed("Succeeded").await;
    stack.write("events", watches.iter().map(Process::stdout).collect::<String>());
    stack.write("reads", stack.cli(&["get", "secrets", "-o", "yaml"]).await.ok() + &stack.cli(&["audit"]).await.ok());

    let search = async |text: &str| {
        Process::start(Command::new("grep").args(["-rlaF", text, &stack.scratch("")])).finish().await
    };
    assert!(
        search("KEY=key\n\"KEY\":\"key\"").await.ok().contains("postgres/data"),
        "the search must be able to find something"
    );
    for form in [
        value.clone(),
        data_encoding::HEXLOWER.encode(value.as_bytes()),
        data_encoding::BASE64_NOPAD.encode(&value.as_bytes()[..39]),
    ] {
        assert_eq!(String::from_utf8_lossy(&search(&form).await.stdout), "");
    }
}

#[tokio::test]
async fn secrets_past_their_limits_or_without_a_value_are_refused() {
    let stack = crate::limits::Capped::start(&[], &[]).await;
    stack.client.set_secret("large", &[b'x'; 16 * 1024]).await.unwrap();
    assert!(
        stack
            .client
            .set_secret("larger", &[b'x'; 16 * 1024 + 1])
            .await
            .unwrap_err()
            .to_string()
            .contains("limit of 16 KiB")
    );
    let spec = |count, name: &str| {
        format!(
            "script: 'true', secrets: {{{}}}",
            (0..count).map(|number| format!("S{number}: {name}")).collect::<Vec<_>>().join(", ")
        )
    };
    stack.apply(&manifest("Job", "name: many", &spec(65, "large"))).await.failed(1, "limit of 64");
    stack
        .apply(&(manifest("Job", "name: most", &spec(4, "large")) + &manifest("Job", "name: more", &spec(5, "large"))))
        .await
        .ok();
    stack.cli(&["run", "job/more"]).await.failed(1, "limit of 64 KiB in all");

    // More than the agent has slots: a run that cannot start must give its slot back.
    stack
        .apply(
            &(0..9).map(|number| manifest("Run", &format!("name: r{number}"), &spec(1, "missing"))).collect::<String>(),
        )
        .await
        .ok();
    assert!(
        stack.reaches(Kind::Run, "r8", "Failed").await.status["reason"]
            .as_str()
            .unwrap()
            .contains("secret missing has no value")
    );
    stack.cli(&["run", "job/most"]).await.ok();
    stack.cli(&["delete", "secret", "large"]).await.ok();
    stack.cli(&["run", "job/most"]).await.failed(1, "secret large has no value");
}

#[tokio::test]
async fn a_job_gets_a_clean_environment_and_a_user_who_cannot_read_the_agents_key() {
    let stack = Stack::start_with(&[], &[("PRIVATE", "of the agent")]).await;
    assert!(stack.read("logs/agent.log").contains("jobs are trusted as the agent is"));
    let environment = stack.cli(&["run", "--env", "OWN=1", "--", "env"]).await.ok();
    let names: Vec<_> = environment
        .lines()
        .map(|line| line.split('=').next().unwrap())
        .filter(|name| !["LANG", "LC_ALL", "TZ"].contains(name))
        .collect();
    assert_eq!(
        names,
        [
            "HOME",
            "LOGNAME",
            "OUTRIGGER_ARTIFACTS",
            "OUTRIGGER_ATTEMPT",
            "OUTRIGGER_CLUSTER",
            "OUTRIGGER_INPUTS",
            "OUTRIGGER_MACHINE",
            "OUTRIGGER_OUTPUT",
            "OUTRIGGER_RUN",
            "OWN",
            "PATH",
            "USER"
        ]
    );

    if !nix::unistd::geteuid().is_root() {
        assert!(std::env::var_os("CI").is_none(), "CI must run as root, to test --run-as");
        return stack
            .cli(&["agent", "--dir", &stack.scratch("x"), "--run-as", "nobody"])
            .await
            .failed(1, "only an agent that runs as root");
    }
    // So that it is the agent's own care, and not the test's, that keeps the user out.
    std::fs::set_permissions(stack.scratch(""), std::fs::Permissions::from_mode(0o755)).unwrap();
    let mut agent = stack.agent("guarded", &["--run-as", "nobody", "--run-as", "daemon"]).await;
    assert!(!agent.stderr().contains("jobs are trusted"));
    let run = async |flags: &[&str], script: &str| {
        stack.cli(&[&["run", "--machine", "guarded"], flags, &["--", "sh", "-c", script]].concat()).await
    };
    assert_eq!(run(&[], "id -un; id -G | grep -cw 0; echo $USER").await.ok(), "nobody\n0\nnobody\n");
    run(&[], &format!("cat {}", stack.scratch("guarded/machine.key"))).await.failed(1, "Permission denied");
    run(&[], "cat /proc/$PPID/environ").await.failed(1, "Permission denied");
    run(&["--working-dir", &stack.scratch("guarded")], "true").await.failed(126, "Permission denied");
    run(&["--user", "root"], "true").await.failed(126, "--run-as does not name that user");
    stack
        .apply(&manifest("Job", "name: script", "script: id -un, user: daemon, placement: {machine: guarded}"))
        .await
        .ok();
    assert_eq!(stack.cli(&["run", "job/script"]).await.ok(), "daemon\n");

    // What one user's step leaves belongs to the next one's user, and neither can look into another attempt.
    let steps = r#"steps: [
        {name: a, user: daemon, placement: {machine: guarded}, script: 'mkdir $OUTRIGGER_ARTIFACTS/d; id -un > $OUTRIGGER_ARTIFACTS/d/f'},
        {name: b, needs: [a], placement: {machine: guarded},
         script: 'cd $OUTRIGGER_INPUTS; echo A=1 >> $OUTRIGGER_OUTPUT; ! ls ../.. && echo $(cat a/d/f; stat -c %U a/d a/d/f)'}]"#;
    stack.apply(&manifest("Workflow", "name: users", steps)).await.ok();
    assert_eq!(stack.cli(&["run", "workflow/users"]).await.ok(), "b | daemon nobody nobody\n");

    agent.stop(nix::sys::signal::Signal::SIGTERM).await.ok();
    std::fs::set_permissions(stack.scratch("guarded/machine.key"), std::fs::Permissions::from_mode(0o644)).unwrap();
    Process::start(outrigger().args(["agent", "--dir", &stack.scratch("guarded"), "--run-as", "nobody"]))
        .finish()
        .await
        .failed(1, "machine.key is open to nobody");
}
