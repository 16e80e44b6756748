//! TCP and WebSockets.

use std::{
    fs,
    io::ErrorKind,
    process::{Command, Stdio},
};

use nix::sys::signal::Signal;
use outrigger_client::Role;
use outrigger_e2e::{Process, Stack, in_time, outrigger, pattern, send, sha256_hex, signal, until};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use crate::{gateway::provide, kubernetes::network::Network};

const WEBSOCKET_SERVER: &str = "
from websockets.sync.server import serve
def echo(socket):
    for message in socket:
        socket.send(message)
with serve(echo, '127.0.0.1', 8000, subprotocols=['echo']) as server:
    print('listening', flush=True)
    server.serve_forever()";

const WEBSOCKET_CLIENT: &str = "
import os
from websockets.sync.client import connect
headers = {'Authorization': 'Bearer ' + os.environ['TOKEN']}
with connect(os.environ['URL'], additional_headers=headers, subprotocols=['echo'], proxy=None) as socket:
    for message in ['hello', os.urandom(500_000)]:
        socket.send(message)
        assert socket.recv() == message
print(socket.subprotocol, socket.close_code)";

/// Gives it with its port.
async fn forward(mut command: Command) -> (Process, u16) {
    let mut process = Process::start(&mut command);
    process.printed(" to provider/").await;
    let port = process.stdout().split([':', ' ']).nth(2).unwrap().parse().unwrap();
    (process, port)
}

#[tokio::test]
async fn ssh_psql_and_a_websocket_reach_a_machine_that_lets_nothing_in() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    // It has no interface but loopback. Its only ways out are Unix sockets that it dials.
    let (machine, mut processes) = (Network::new().await.router, Vec::new());
    let database: http::Uri = stack.read("database-superuser.url").trim().parse().unwrap();
    let port = |pointer: &str| stack.fact(pointer).rsplit(':').next().unwrap().parse().unwrap();
    let ways =
        ["/web", "/processes/control/grpc", "/processes/node-edge/grpc"].map(|pointer| (port(pointer), port(pointer)));
    // The stack's own PostgreSQL also stands in for the machine's.
    for (inner, outer) in ways.into_iter().chain([(5432, database.port_u16().unwrap())]) {
        let socket = stack.scratch(&format!("{inner}.sock"));
        let ends = [format!("UNIX-LISTEN:{socket},fork"), format!("TCP:127.0.0.1:{outer}")];
        processes.push(Process::start(Command::new("socat").arg("-dd").args(ends)));
        let ends = [format!("TCP-LISTEN:{inner},bind=127.0.0.1,fork"), format!("UNIX:{socket}")];
        processes.push(Process::start(machine.command("socat").arg("-dd").args(ends)));
    }
    let python = std::env::var("WORKER_PYTHON").expect("scripts/test sets WORKER_PYTHON");
    processes.push(Process::start(machine.command(&python).args(["-c", WEBSOCKET_SERVER])));

    let (key, passwd) = (stack.scratch("key"), stack.write("passwd", "guest:x:1000:1000::/:/bin/sh\n"));
    Process::start(Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f", &key])).finish().await.ok();
    let config = format!(
        "ListenAddress 127.0.0.1:2222\nHostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\nPidFile none\n"
    );
    let mut sshd = machine.command("bwrap");
    sshd.args("--die-with-parent --dev-bind / / --unshare-user --uid 1000 --gid 1000 --ro-bind".split(' '))
        .args([&passwd, "/etc/passwd"]);
    processes.push(Process::start(sshd.args([
        "sh",
        "-c",
        "exec $(command -v sshd) -De -f $0",
        &stack.write("sshd_config", config),
    ])));
    for process in &mut processes {
        process.printed("listening").await;
    }
    let mut agent = machine.command(outrigger().get_program().to_str().unwrap());
    agent.args(["agent", "--dir", &stack.scratch("box"), "--name", "box", "--roles", "node"]);
    let _agent = Process::start(agent.env("OUTRIGGER_JOIN", stack.join_token("berlin").await));
    provide(&stack, "db", "tcp://127.0.0.1:5432", "").await;
    provide(&stack, "chat", "http://127.0.0.1:8000", "").await;

    let mut ssh = Command::new("ssh");
    let known = stack.write("known_hosts", format!("box {}", fs::read_to_string(format!("{key}.pub")).unwrap()));
    let proxy = format!("ProxyCommand={} forward machine/%h:2222 --stdio", outrigger().get_program().display());
    ssh.args([
        "-F",
        "none",
        "-i",
        &key,
        "-o",
        "BatchMode=yes",
        "-o",
        &format!("UserKnownHostsFile={known}"),
        "-o",
        &proxy,
    ]);
    ssh.args(["guest@box", "id -un; sha256sum; tail -n +3 /proc/net/dev | grep -c eth || true"])
        .env("OUTRIGGER_CONFIG", stack.path("cli.toml"));
    let upload = pattern(3_000_000);
    let said = Process::start(ssh.stdin(fs::File::open(stack.write("upload", &upload)).unwrap())).finish().await.ok();
    assert_eq!(said, format!("guest\n{}  -\n0\n", sha256_hex(&upload)));

    let (_forward, port) = forward(stack.command(&["forward", "db", "0"])).await;
    let url = database.to_string().replace(&format!(":{}/", database.port().unwrap()), &format!(":{port}/"));
    assert_eq!(
        Process::start(Command::new("psql").args(["-XAt", "-c", "SELECT 6 * 7", &url])).finish().await.ok(),
        "42\n"
    );

    let mut client = Command::new(python);
    client.args(["-c", WEBSOCKET_CLIENT]).env("TOKEN", stack.fact("/gatewayToken"));
    let echoed =
        Process::start(client.env("URL", stack.fact("/gateway").replace("http", "ws") + "/p/chat/")).finish().await;
    assert_eq!(echoed.ok(), "echo 1000\n");
}

#[tokio::test]
async fn each_direction_closes_on_its_own_and_a_revoked_token_closes_both() {
    let (stack, origin) = (Stack::start().await, TcpListener::bind("127.0.0.1:0").await.unwrap());
    provide(&stack, "raw", &format!("tcp://{}", origin.local_addr().unwrap()), "capacity: 1").await;
    let token = stack.cli(&["token", "create", "--role", "caller", "--provider", "raw", "-o", "json"]).await.json();
    let as_caller = |arguments: &[&str]| {
        let mut command = stack.command(arguments);
        command.env("OUTRIGGER_TOKEN", token["token"].as_str().unwrap());
        command
    };
    let (_forward, port) = forward(as_caller(&["forward", "raw", "0"])).await;
    let connect = async || {
        [
            TcpStream::connect(("127.0.0.1", port)).await.unwrap(),
            in_time("a connection", origin.accept()).await.unwrap().0,
        ]
    };
    let message = pattern(1_000_000);
    let pass = async |from: &mut TcpStream, to: &mut TcpStream| {
        let mut got = Vec::new();
        let say = async { from.write_all(&message).await.and(from.shutdown().await) };
        in_time("the end", async { tokio::try_join!(say, to.read_to_end(&mut got)) }).await.unwrap();
        assert!(got == message);
    };
    for origin_first in [false, true] {
        let mut ends = connect().await;
        ends.rotate_left(origin_first.into());
        let [first, second] = &mut ends;
        pass(first, second).await;
        pass(second, first).await;
    }

    let mut stdio = Process::start(
        as_caller(&["forward", "raw", "--stdio"]).stdin(fs::File::open(stack.write("question", "why?")).unwrap()),
    );
    let (mut served, mut question) = (in_time("a connection", origin.accept()).await.unwrap().0, String::new());
    served.read_to_string(&mut question).await.unwrap();
    served.write_all(format!("{question} because").as_bytes()).await.unwrap();
    drop(served);
    assert_eq!(stdio.finish().await.ok(), "why? because");

    let port = format!("machine/local:{}", origin.local_addr().unwrap().port());
    Process::start(as_caller(&["forward", &port, "--stdio"]).stdin(Stdio::null()))
        .finish()
        .await
        .failed(1, "it takes an editor or an owner");
    stack.cli(&["forward", "machine/local:1", "--stdio"]).await.failed(1, "Connection refused");
    stack.cli(&["forward", "none", "0"]).await.failed(1, "there is no provider");
    let named = format!("Bearer {}", token["token"].as_str().unwrap());
    let request = http::Request::get(stack.fact("/gateway") + "/p/raw/").header("authorization", named);
    assert_eq!(send(request, "").await.unwrap().status, 400);
    let editor = stack.client_as(&stack.token(Role::Editor, "", "").await);
    let (for_one_port, plain) = (editor.token_for("machine/local:1").await.unwrap().0, stack.fact("/gatewayToken"));
    for (token, path) in [(&plain, "/m/local/1"), (&for_one_port, "/m/local/2"), (&for_one_port, "/p/raw/")] {
        let request =
            http::Request::get(stack.fact("/gateway") + path).header("authorization", format!("Bearer {token}"));
        assert_eq!(
            send(request.header("connection", "upgrade").header("upgrade", "outrigger-tcp"), "").await.unwrap().status,
            403,
            "{path}"
        );
    }

    let ends = connect().await;
    stack.cli(&["token", "revoke", token["id"].as_str().unwrap()]).await.ok();
    for mut end in ends {
        assert_eq!(in_time("the close", end.read(&mut [0])).await.unwrap_or_default(), 0);
    }
    until("its slot is free", async || stack.metric("node-edge", "gateway_slots_in_use").await == 0.0).await;
}

#[tokio::test]
async fn a_break_anywhere_on_the_way_is_no_end_to_either_side() {
    let (stack, origin) = (Stack::start().await, TcpListener::bind("127.0.0.1:0").await.unwrap());
    provide(&stack, "raw", &format!("tcp://{}", origin.local_addr().unwrap()), "").await;
    let accept = async || in_time("a connection", origin.accept()).await.unwrap().0;
    let is_reset = async |mut end: TcpStream| {
        let read = in_time("the break", end.read_to_end(&mut Vec::new())).await;
        assert_eq!(read.map_err(|error| error.kind()), Err(ErrorKind::ConnectionReset));
    };
    let mut stdio = Process::start(stack.command(&["forward", "raw", "--stdio"]).stdin(Stdio::null()));
    let mut served = accept().await;
    served.read_to_end(&mut Vec::new()).await.unwrap();
    served.set_zero_linger().unwrap();
    drop(served);
    stdio.finish().await.failed(1, "the connection broke");

    let (_forward, port) = forward(stack.command(&["forward", "raw", "0"])).await;
    let connect = async || {
        let (mut caller, mut served) = (TcpStream::connect(("127.0.0.1", port)).await.unwrap(), accept().await);
        served.write_u8(7).await.unwrap();
        assert_eq!(in_time("a byte", caller.read_u8()).await.unwrap(), 7);
        [caller, served]
    };
    for broken in [0, 1] {
        let mut ends = Vec::from(connect().await);
        ends.remove(broken).set_zero_linger().unwrap();
        is_reset(ends.remove(0)).await;
    }
    let [caller, served] = connect().await;
    signal(stack.pid("node-edge"), Signal::SIGKILL);
    tokio::join!(is_reset(caller), is_reset(served));
}
