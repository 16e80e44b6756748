//! ssh, cp and recordings.

mod bulk;
mod copies;
mod edge;
mod recordings;
mod rights;
mod stock;

use std::{
    fs::{self, File},
    process::{Command, Stdio},
};

use nix::sys::signal::Signal;
use outrigger_client::Kind;
use outrigger_e2e::{
    Origin, Process, Proxy, Stack, in_time, is_alive, outrigger, own_address, run_as_itself, send, signal, until,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

/// The run that a terminal's first line names.
pub fn run_of(said: &str) -> String {
    let (_, rest) = said.split_once("is recorded, as run ").unwrap_or_else(|| panic!("no run is named in {said:?}"));
    rest.split_whitespace().next().unwrap().into()
}

/// Starts an agent that dials through a proxy, by a command that ends in the program.
async fn agent_behind(stack: &Stack, mut command: Command, name: &str, proxy: &str) -> Process {
    command.args(["agent", "--name", name, &run_as_itself(), "--dir", &stack.scratch(name)]);
    command.env("OUTRIGGER_JOIN", stack.join_token("berlin").await).env("HTTPS_PROXY", format!("http://{proxy}"));
    let agent = Process::start(&mut command);
    takes_ssh(stack, name).await;
    agent
}

async fn linked_agent(stack: &Stack, name: &str) -> (Process, Proxy) {
    let link = Proxy::start();
    (agent_behind(stack, outrigger(), name, &link.address.to_string()).await, link)
}

async fn takes_ssh(stack: &Stack, machine: &str) {
    until("one can log in", async || stack.cli(&["ssh", machine, "true"]).await.code == Some(0)).await;
}

/// A shell in which `outrigger` is the stack's, and `$CONFIG` is a file with what `ssh-config` prints.
fn shell(stack: &Stack, script: &str) -> Command {
    let built = std::path::Path::new(outrigger().get_program()).parent().unwrap().display().to_string();
    let mut command = Command::new("bash");
    let config = r#"[ -e "$CONFIG" ] || outrigger ssh-config >"$CONFIG""#;
    command.args(["-euo", "pipefail", "-c", &format!("{config}\n{script}")]).current_dir(stack.scratch(""));
    command.env_clear().env("PATH", format!("{built}:{}", std::env::var("PATH").unwrap())).stdin(Stdio::null());
    command.env("HOME", stack.scratch("")).env("LANG", "C.UTF-8").env("CONFIG", stack.scratch("ssh_config"));
    command.env("OUTRIGGER_CONFIG", stack.path("cli.toml"));
    command
}

async fn sh(stack: &Stack, script: &str) -> outrigger_e2e::Finished {
    Process::start(&mut shell(stack, script)).finish().await
}

/// A session that goes on, with the pid of its process.
async fn lasting(mut ssh: Command) -> (Process, u32) {
    let mut client = Process::start(ssh.arg("trap '' HUP; echo $$ goes on; exec sleep 3000").stdin(Stdio::piped()));
    client.printed("goes on").await;
    let pid = client.stdout().split(' ').next().unwrap().parse().unwrap();
    (client, pid)
}

#[tokio::test]
async fn a_command_has_its_own_streams_and_exit_code_and_only_the_audit_log_has_its_text() {
    let stack = Stack::start().await;
    let mut ssh = stack.command(&["ssh", "local", "tr a-z A-Z; echo private-word >&2;", "exit", "7"]);
    let done = Process::start(ssh.stdin(File::open(stack.write("in", "piped")).unwrap())).finish().await;
    assert_eq!((done.code, &*done.stdout, &*done.stderr), (Some(7), &b"PIPED"[..], "private-word\n"));
    let (run, _) = stack.runs("outrigger.dev/ssh=command").await.remove(0);
    let run = stack.reaches(Kind::Run, &run.metadata.name, "Failed").await;
    assert_eq!((&run.status["machine"], &run.status["exitCode"]), (&"local".into(), &7.into()));
    assert!(run.status["startedBy"].is_string() || run.status["startedBy"].is_object(), "{run:?}");
    assert!(!format!("{run:?}").contains("private-word"));
    assert!(stack.cli(&["audit", "-o", "json"]).await.ok().contains("echo private-word"));
    assert_eq!(stack.cli(&["logs", &run.metadata.name]).await.stdout, b"");
    stack.cli(&["replay", &run.metadata.name]).await.failed(1, "has no recording");
    stack.cli(&["retry", &run.metadata.name]).await.failed(1, "ssh");

    assert!(sh(&stack, "echo 'echo unseen' | ssh -T -F $CONFIG local.outrigger").await.ok().contains("unseen"));
    assert_eq!(stack.runs("outrigger.dev/ssh=shell").await.remove(0).0.spec["input"]["recorded"], false);
    assert!(stack.cli(&["audit", "-o", "json"]).await.ok().contains("its commands and output are not recorded"));

    assert_eq!(stack.cli(&["ssh", "local", "kill -TERM $$"]).await.code, Some(143));
    assert_eq!(sh(&stack, "outrigger ssh local yes | head -n 1 || echo $?").await.ok(), "y\n141\n");
    sh(&stack, "outrigger ssh local echo lost >/dev/full").await.failed(255, "No space left");
    sh(&stack, "outrigger token create --role viewer --name lost >/dev/full").await.failed(1, "is revoked");
    let tokens = stack.client.tokens().await.unwrap();
    assert!(tokens.iter().all(|token| token.name != "lost" || token.revoked_at.is_some()));
    sh(&stack, "outrigger join-token create --cluster local --uses 77 >/dev/full").await.failed(1, "is revoked");
    assert!(stack.client.join_tokens().await.unwrap().iter().all(|token| token.uses_left != 77));
    sh(&stack, "echo data | outrigger run -- cat").await.failed(2, "outrigger ssh");
    // A client chooses no variable that changes what runs.
    let script = "ssh -F $CONFIG -o 'SetEnv=LD_PRELOAD=x BASH_ENV=x LC_PAPER=y' local.outrigger 'echo $LD_PRELOAD$BASH_ENV$LC_PAPER'";
    assert_eq!(sh(&stack, script).await.ok(), "y\n");
}

#[tokio::test]
async fn a_command_whose_client_dies_is_hung_up_on_and_never_takes_half_its_input_for_all() {
    let stack = Stack::start().await;
    let (pid, whole) = (stack.scratch("pid"), stack.scratch("whole"));
    let script = format!("echo $$ >{pid}; echo reading; cat >/dev/null && touch {whole}");
    let mut client = Process::start(stack.command(&["ssh", "local", &script]).stdin(Stdio::piped()));
    client.printed("reading").await;
    client.stop(Signal::SIGKILL).await;
    let pid = fs::read_to_string(pid).unwrap().trim().parse().unwrap();
    until("its shell has gone", async || !is_alive(pid)).await;
    let (run, _) = stack.runs("outrigger.dev/ssh").await.remove(0);
    stack.reaches(Kind::Run, &run.metadata.name, "Cancelled").await;
    assert!(!fs::exists(whole).unwrap());
}

#[tokio::test]
async fn a_machine_that_cannot_be_logged_in_to_says_why() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let (_closed, mut off, old) =
        tokio::join!(stack.agent("closed", &["--no-ssh"]), stack.agent("off", &[]), stack.agent("old", &[]));
    takes_ssh(&stack, "old").await;
    // The agent of a release with no ssh is one that never reports any.
    let (sql, _connection) = stack.sql("database-owner.url").await;
    outrigger_e2e::signal(old.pid(), Signal::SIGSTOP);
    let uid = stack.get(Kind::Machine, "old").await.metadata.uid;
    sql.batch_execute(&format!("UPDATE standing SET report = '' WHERE machine = '{uid}'")).await.unwrap();
    stack.cli(&["ssh", "old", "true"]).await.failed(255, "upgrade");
    off.stop(Signal::SIGINT).await;
    stack.reaches(Kind::Machine, "off", "Offline").await;
    let file = stack.write("file", "");
    for (machine, why) in [("closed", "--no-ssh"), ("off", "is offline"), ("none", "no machine named")] {
        stack.cli(&["ssh", machine, "true"]).await.failed(255, why);
        stack.cli(&["cp", &file, &format!("{machine}:")]).await.failed(1, why);
        sh(&stack, &format!("ssh -F $CONFIG {machine}.outrigger true")).await.failed(255, why);
    }
}

#[tokio::test]
async fn a_forward_reaches_only_what_the_machine_allows() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let serve = || Origin::serve(axum::Router::new().fallback(async || "a page"));
    let (allowed, other) = (serve().await, serve().await);
    let _agent = stack.agent("narrow", &["--allow", &allowed.url[7..]]).await;
    let address = own_address();
    let _stock = Process::start(&mut shell(
        &stack,
        &format!("exec ssh -F $CONFIG -N -L {address}:8000:{} narrow.outrigger", &allowed.url[7..]),
    ));
    let get = async |at: &str| send(http::Request::get(format!("http://{at}/")), "").await.map(|reply| reply.text());
    until("it forwards", async || get(&format!("{address}:8000")).await.is_ok_and(|text| text == "a page")).await;
    sh(&stack, &format!("ssh -F $CONFIG -W {} narrow.outrigger", &other.url[7..]))
        .await
        .failed(255, "--allow does not cover");
    let script = "ssh -F $CONFIG -o ExitOnForwardFailure=yes -R 0:127.0.0.1:9 narrow.outrigger sleep 3000";
    sh(&stack, script).await.failed(255, "remote port forwarding failed");

    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let _ours = lasting(stack.command(&["ssh", "-L", &format!("{port}:{}", &allowed.url[7..]), "narrow"])).await;
    assert_eq!(get(&format!("127.0.0.1:{port}")).await.unwrap(), "a page");
}

#[tokio::test]
async fn a_forward_whose_client_or_agent_is_killed_is_no_end_to_either_side() {
    let (stack, origin) = (Stack::start().await, TcpListener::bind("127.0.0.1:0").await.unwrap());
    takes_ssh(&stack, "local").await;
    for kills_agent in [false, true] {
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let (client, _) =
            lasting(stack.command(&["ssh", "-L", &format!("{port}:{}", origin.local_addr().unwrap()), "local"])).await;
        let mut caller = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
        let mut served = in_time("a connection", origin.accept()).await.unwrap().0;
        served.write_u8(7).await.unwrap();
        assert_eq!(in_time("a byte", caller.read_u8()).await.unwrap(), 7);
        signal(if kills_agent { stack.pid("agent") } else { client.pid() }, Signal::SIGKILL);
        for mut end in [caller, served] {
            let read = in_time("the break", end.read_u8()).await;
            assert_eq!(read.map_err(|error| error.kind()), Err(std::io::ErrorKind::ConnectionReset));
        }
    }
}

#[tokio::test]
async fn an_upgrade_waits_for_sessions_up_to_its_limit_and_an_edge_that_stops_ends_them() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let (_agent, [first, second]) = (stack.agent("till", &[]).await, ['1', '2'].map(crate::upgrades::version));
    crate::upgrades::release_agent(&stack, &first).await;
    crate::upgrades::release_agent(&stack, &second).await;

    let (script, gate) = crate::gated(&stack, "echo at work", "echo finished");
    let mut session = stack.spawn(&["ssh", "-tt", "till", &script]);
    session.printed("at work").await;
    let mut upgrade = stack.spawn(&["upgrade", "--to", &first]);
    session.printed("is to be upgraded, which ends this session within 15m").await;
    until("it says what it waits for", async || {
        stack.cli(&["get", "upgrades", "-o", "json"]).await.ok().contains("ssh sessions")
    })
    .await;
    fs::write(gate, "").unwrap();
    assert!(session.finish().await.ok().contains("finished"));
    upgrade.finish().await.ok();

    takes_ssh(&stack, "till").await;
    let (mut session, pid) = lasting(stack.command(&["ssh", "till"])).await;
    stack.cli(&["upgrade", "--to", &second, "--wait-for-sessions", "1s"]).await.ok();
    session.finish().await.failed(255, "the session was ended");
    until("its process has gone", async || !is_alive(pid)).await;

    takes_ssh(&stack, "till").await;
    let mut session = stack.spawn(&["ssh", "-tt", "till", "echo at work; exec sleep 3000"]);
    session.printed("at work").await;
    stack.restart("node-edge", Signal::SIGKILL).await;
    let ended = session.finish().await;
    ended.failed(255, "the connection to machine till broke");
    stack.reaches(Kind::Run, &run_of(&ended.stderr), "Cancelled").await;
}
