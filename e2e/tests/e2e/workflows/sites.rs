//! The example of the docs, between two machines that can reach nothing but the server. `ARTIFACT_MIB` sets the size of a
//! further artifact.

use std::{fs, process::Command};

use outrigger_e2e::{Process, Proxy, SERVICES, Stack, outrigger, own_address, run_as_itself, until};

use super::{ended, phases, start, step_is};
use crate::kubernetes::network::{Host, Network};

const MAX_GROWTH_KB: u64 = 100_000;

/// Passes connections from one socat address to another. Its children end with it.
fn relay(mut command: Command, listen: &str, to: &str) -> Process {
    Process::start(command.args(["-b", "262144", &format!("{listen},fork"), to]))
}

fn memory_kb(pid: u32, field: &str) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix(field)?.trim().strip_suffix(" kB")?.parse().ok())
}

/// Lets a namespace reach one address of this machine's loopback, through a socket file.
async fn open(host: &Host, socket: String, address: &str) -> [Process; 2] {
    let port = address.rsplit(':').next().unwrap();
    let relays = [
        relay(Command::new("socat"), &format!("UNIX-LISTEN:{socket}"), &format!("TCP:{address}")),
        relay(host.command("socat"), &format!("TCP-LISTEN:{port},bind=127.0.0.1"), &format!("UNIX:{socket}")),
    ];
    until("the relay listens", async || {
        fs::exists(&socket).unwrap() && host.connects("127.0.0.1", port.parse().unwrap()).await
    })
    .await;
    relays
}

/// A network namespace with only loopback, and one way out: the proxy that leads to the server.
async fn site(stack: &Stack, link: &Proxy, name: &str) -> (Process, [Process; 2], Host) {
    let host = Network::new().await.router;
    let relays = open(&host, stack.scratch(&format!("{name}.sock")), &link.address.to_string()).await;
    let mut command = host.command(outrigger().get_program().to_str().unwrap());
    command.args(["agent", "--name", name, &run_as_itself(), "--dir", &stack.scratch(name)]);
    let mut agent = Process::start(
        command
            .env("HTTPS_PROXY", format!("http://{}", link.address))
            .env("OUTRIGGER_JOIN", stack.join_token(name).await),
    );
    agent.printed("the worker is connected").await;
    (agent, relays, host)
}

/// Gives the run, and how many bytes of artifacts PostgreSQL then has.
async fn back_up(stack: &Stack) -> (String, i64) {
    let mib: u64 = std::env::var("ARTIFACT_MIB").map_or(128, |mib| mib.parse().unwrap());
    let link = Proxy::start();
    let sites = [site(stack, &link, "db-1").await, site(stack, &link, "vault").await];
    let (vault, url) = (stack.scratch("backups"), stack.read("database-superuser.url"));
    let _database = open(&sites[0].2, stack.scratch("db.sock"), url.split(['@', '/']).nth(3).unwrap()).await;
    fs::create_dir(&vault).unwrap();
    let large = format!(r#"head -c {mib}M /dev/urandom | tee "$OUTRIGGER_ARTIFACTS/large" | cksum > {vault}/sent"#);
    let example = include_str!("../../../../examples/workflows/backup.yaml")
        .replace("pg_dump app", &format!("{large}; pg_dump '{}' -t outrigger.migrations", url.trim()))
        .replace("script: cp", &format!(r#"script: cksum < "$OUTRIGGER_INPUTS/dump/large" > {vault}/came; cp"#))
        .replace("\"/backups", &format!("\"{vault}"));
    stack.apply(&example).await.ok();

    let pids: Vec<_> =
        SERVICES.iter().map(|name| stack.pid(name)).chain(sites.iter().map(|site| site.0.pid())).collect();
    let before: Vec<_> = pids.iter().map(|pid| memory_kb(*pid, "VmRSS:").unwrap()).collect();
    let run = start(stack, "backup").await;
    step_is(stack, &run, "check", "Waiting").await;
    stack.cli(&["approve", &format!("run/{run}"), "--step", "check"]).await.ok();
    assert_eq!(phases(&ended(stack, &run).await), "Succeeded Succeeded Succeeded Skipped = Succeeded");

    let (mut getting, mut most) = (stack.spawn(&["artifacts", "get", &run, "dump/large", "--to", &vault]), 0);
    until("the CLI has it", async || {
        most = most.max(memory_kb(getting.pid(), "RssAnon:").unwrap_or_default());
        getting.ended().is_some()
    })
    .await;
    getting.finish().await.ok();
    let check = "cmp sent came && cksum < dump/large | cmp - sent && zcat *.sql.gz | grep -q 'CREATE TABLE outrigger.migrations'";
    Process::start(Command::new("sh").args(["-c", check]).current_dir(&vault)).finish().await.ok();
    let grown: Vec<_> = pids
        .iter()
        .zip(before)
        .map(|(pid, before)| memory_kb(*pid, "VmHWM:").unwrap().saturating_sub(before))
        .chain([most])
        .collect();
    println!("with {mib} MiB, the four services, the two agents and the CLI grew by {grown:?} kB");
    assert!(grown.iter().all(|grown| *grown < MAX_GROWTH_KB));
    let (sql, _connection) = stack.sql("database-owner.url").await;
    (run, sql.query_one("SELECT sum(octet_length(data)) FROM outrigger.blob_parts", &[]).await.unwrap().get(0))
}

#[tokio::test]
async fn the_backup_of_the_docs_passes_through_postgresql_in_constant_memory() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    assert!(back_up(&stack).await.1 > 100 << 20);
}

#[tokio::test]
async fn the_backup_of_the_docs_passes_through_s3_and_leaves_it_with_its_run() {
    let (home, host, address) = (Stack::new_home(), Network::new().await.router, own_address());
    let (dir, socket) = (home.path().join("s3"), home.path().join("s3.sock").display().to_string());
    fs::create_dir(&dir).unwrap();
    let keys = r#"{"identities": [{"name": "o", "credentials": [{"accessKey": "id", "secretKey": "key"}], "actions": ["Admin", "Read", "Write", "List"]}]}"#;
    fs::write(dir.join("keys.json"), keys).unwrap();
    let mut weed = host.command("weed");
    weed.args("server -ip=127.0.0.1 -dir=. -s3 -s3.config=keys.json -master.telemetry=false -volume.max=32 -master.volumeSizeLimitMB=256".split(' '));
    weed.args(["-s3.localSocket=own.sock", "-filer.localSocket=filer.sock"]);
    let _server = [
        Process::start(weed.current_dir(&dir)),
        relay(host.command("socat"), &format!("UNIX-LISTEN:{socket}"), "TCP:127.0.0.1:8333"),
        relay(Command::new("socat"), &format!("TCP-LISTEN:8333,reuseaddr,bind={address}"), &format!("UNIX:{socket}")),
    ];
    let endpoint = format!("http://{address}:8333");
    let settings =
        [("BUCKET", "artifacts"), ("ENDPOINT", &endpoint), ("ACCESS_KEY_ID", "id"), ("SECRET_ACCESS_KEY", "key")];
    let settings = settings.map(|(name, value)| (format!("CONTROL__S3__{name}"), value));
    let stack =
        Stack::start_in(home, &["--no-agent"], &settings.each_ref().map(|(name, value)| (name.as_str(), *value))).await;
    let s3 = async |method: &str| {
        let mut curl = Command::new("curl");
        curl.args(["-fsS", "--noproxy", "*", "--aws-sigv4", "aws:amz:us-east-1:s3", "-u", "id:key", "-X", method]);
        curl.args(["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD", &format!("{endpoint}/artifacts")]);
        Process::start(&mut curl).finish().await
    };
    until("the bucket is made", async || s3("PUT").await.code == Some(0)).await;

    let (run, in_postgresql) = back_up(&stack).await;
    assert!(in_postgresql < 1 << 20);
    let is_empty = async || !s3("GET").await.ok().contains("<Key>");
    assert!(!is_empty().await);
    stack.cli(&["delete", "run", &run]).await.ok();
    until("the bucket is empty", is_empty).await;
}
