//! An edge that was taken over. The test has its keys, is the gateway that clients dial, and puts frames on the node's tunnel.

use std::{fs, process::Stdio, sync::Arc};

use futures::StreamExt;
use outrigger_client::Config;
use outrigger_e2e::{Process, Stack, call, in_time, until};
use outrigger_identity::PeerRole::{Control, NodeEdge};
use outrigger_proto::{
    internal::v1::replica_service_client::ReplicaServiceClient,
    v1::{BeginSessionRequest, Frame, GrantSshRequest, RequestHead, frame::Kind},
};
use prost::Message;
use russh::keys::{
    PrivateKey, PrivateKeyWithHashAlg, PublicKeyOrCertificate,
    ssh_key::{certificate::Builder, private::Ed25519Keypair},
};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, DuplexStream},
    net::{TcpListener, TcpStream},
    sync::mpsc,
};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Code;

use super::{shell, takes_ssh};

/// A connection to the machine's SSH server, which takes no token. It is good for 64 KiB each way.
async fn reach(stack: &Stack, uid: &str) -> DuplexStream {
    let head = RequestHead {
        provider: format!("{uid}/"),
        method: "GET".into(),
        upgrade: "tcp".into(),
        ssh: true,
        ..Default::default()
    };
    let (outbox, frames) = mpsc::unbounded_channel();
    outbox.send(Kind::RequestHead(head)).unwrap();
    let frames = UnboundedReceiverStream::new(frames).enumerate();
    let frames = frames.map(|(number, kind)| Frame { request: 1, sequence: number as u64, kind: Some(kind) });
    let mut replica = ReplicaServiceClient::new(stack.dial(NodeEdge, Some(&stack.service_keys(NodeEdge))));
    let mut inbound = replica.relay(frames).await.unwrap().into_inner();
    let answer = in_time("an answer", inbound.message()).await.unwrap().unwrap().kind;
    assert!(matches!(&answer, Some(Kind::ResponseHead(head)) if head.status == 101), "{answer:?}");
    let (theirs, mut ours) = tokio::io::duplex(65_536);
    tokio::spawn(async move {
        let mut buffer = [0; 16_384];
        loop {
            tokio::select! {
                read = ours.read(&mut buffer) => match read {
                    Ok(bytes @ 1..) => outbox.send(Kind::Data(buffer[..bytes].to_vec().into())).ok()?,
                    _ => return Some(()),
                },
                frame = inbound.message() => match frame.ok()??.kind? {
                    Kind::Data(data) => ours.write_all(&data).await.ok()?,
                    Kind::Credit(_) => {}
                    _ => return None,
                },
            }
        }
    });
    theirs
}

/// Takes a client, and gives the token that it has shown.
async fn accept(gateway: &TcpListener) -> (BufReader<TcpStream>, String) {
    let (mut client, mut head) =
        (BufReader::new(in_time("a client", gateway.accept()).await.unwrap().0), String::new());
    while !head.ends_with("\r\n\r\n") {
        assert!(client.read_line(&mut head).await.unwrap() > 0);
    }
    client
        .write_all(b"HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: outrigger-tcp\r\n\r\n")
        .await
        .unwrap();
    (client, head.split("Bearer ").nth(1).unwrap().lines().next().unwrap().into())
}

/// Passes bytes on until either side ends, and keeps them. `change` may alter each piece, by what has passed before it.
async fn pass(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    seen: &parking_lot::Mutex<Vec<u8>>,
    mut change: impl FnMut(&mut Vec<u8>),
) {
    let mut buffer = [0; 16_384];
    while let Ok(bytes @ 1..) = from.read(&mut buffer).await {
        let mut piece = buffer[..bytes].to_vec();
        seen.lock().extend(&piece);
        change(&mut piece);
        if to.write_all(&piece).await.is_err() {
            break;
        }
    }
}

struct Gullible;

impl russh::client::Handler for Gullible {
    type Error = russh::Error;

    async fn check_server_key(&mut self, _: &PublicKeyOrCertificate) -> Result<bool, Self::Error> {
        Ok(true)
    }
}

impl russh::server::Handler for Gullible {
    type Error = russh::Error;

    async fn auth_none(&mut self, _: &str) -> Result<russh::server::Auth, Self::Error> {
        panic!("a client has begun to log in to the edge")
    }
}

const CLIENTS: [&str; 3] = [
    "outrigger ssh local",
    "ssh -F $CONFIG local.outrigger",
    "ssh -F $CONFIG -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null local.outrigger",
];

#[tokio::test]
async fn the_edge_can_neither_open_a_session_nor_read_or_inject_a_byte() {
    let (stack, gateway) = (Stack::start().await, TcpListener::bind("127.0.0.1:0").await.unwrap());
    takes_ssh(&stack, "local").await;
    let uid = stack.get(outrigger_client::Kind::Machine, "local").await.metadata.uid;
    let mut config = Config::read(stack.path("cli.toml")).unwrap();
    config.endpoints.gateway = format!("http://{}", gateway.local_addr().unwrap());
    config.write(stack.scratch("misled.toml")).unwrap();
    let start = |line: String| {
        Process::start(
            shell(&stack, &format!("exec {line}"))
                .env("OUTRIGGER_CONFIG", stack.scratch("misled.toml"))
                .stdin(Stdio::null()),
        )
    };
    let own = Arc::new(PrivateKey::from(Ed25519Keypair::from_seed(&outrigger_identity::random())));
    let (input, got, mut shown) =
        (stack.write("input", "plain-input\n".repeat(2000)), stack.scratch("got"), String::new());

    for line in CLIENTS {
        // It carries a session faithfully; it flips a bit; and it sends a piece twice. It does so in each direction.
        for (way, fault) in [(0, ""), (0, "flip"), (0, "repeat"), (1, "flip"), (1, "repeat")] {
            fs::write(&got, "").unwrap();
            let mut session = start(format!("{line} 'tee {got} # plain-command' <{input}"));
            let (client, token) = accept(&gateway).await;
            let (client, machine) = (tokio::io::split(client), tokio::io::split(reach(&stack, &uid).await));
            let change = |own_way: u8| {
                let mut passed = 0;
                move |piece: &mut Vec<u8>| {
                    // This is well within the data.
                    match 12_000usize.checked_sub(passed).filter(|at| *at < piece.len() && own_way == way) {
                        Some(at) if fault == "flip" => piece[at] ^= 1,
                        Some(at) if fault == "repeat" => _ = piece.splice(at..at, piece.clone()),
                        _ => {}
                    }
                    passed += piece.len();
                }
            };
            let seen = Default::default();
            tokio::select! { () = pass(client.0, machine.1, &seen, change(0)) => {}, () = pass(machine.0, client.1, &seen, change(1)) => {} }
            let (ended, input, seen) = (session.finish().await, fs::read(&input).unwrap(), seen.into_inner());
            assert_eq!(
                ended.code,
                Some(if fault.is_empty() { 0 } else { 255 }),
                "{line} {way} {fault}: {}",
                ended.stderr
            );
            assert!(input.starts_with(&ended.stdout) && input.starts_with(&fs::read(&got).unwrap()));
            assert!(!fault.is_empty() || (ended.stdout == input && seen.len() > 2 * input.len()));
            assert!(
                ["plain-", "-cert-v01@openssh.com\0\0\0\x10"].iter().all(|text| memchr::memmem::find(
                    &seen,
                    text.as_bytes()
                )
                .is_none())
            );
            shown = token;
        }

        // It answers as the machine.
        let mut session = start(format!("{line} true"));
        let mut server = russh::server::Config::default();
        server.keys = vec![(*own).clone()];
        if let Ok((_handle, talk)) =
            russh::server::start_stream(Arc::new(server), accept(&gateway).await.0, Gullible).await
        {
            let _ = in_time("the client to leave", talk).await;
        }
        session.finish().await.failed(255, "so it is not that machine");
    }

    // Neither its certificate nor the token that it was shown gets it anything from control.
    let (edge, public_key) = (stack.service_keys(NodeEdge), own.public_key().to_openssh().unwrap());
    let grant =
        GrantSshRequest { project: "default".into(), machine: "local".into(), public_key, ..Default::default() };
    for (method, request) in
        [("GrantSsh", grant.encode_to_vec()), ("BeginSession", BeginSessionRequest::default().encode_to_vec())]
    {
        for token in [None, Some(&*shown)] {
            let answer =
                call(stack.dial(Control, Some(&edge)), &format!("/outrigger.v1.SshService/{method}"), token, &request)
                    .await;
            assert!(matches!(answer.unwrap_err().code(), Code::Unauthenticated | Code::PermissionDenied), "{method}");
        }
    }
    stack.cli_as(&shown, "ssh local true").await.failed(255, "may not");

    // It logs in by every way that there is, even with a true certificate whose key it lacks.
    let user = outrigger_e2e::run_as_itself().replace("--run-as=", "");
    let mut forged = Builder::new([0; 16], own.public_key().key_data().clone(), 0, u32::MAX.into()).unwrap();
    forged.valid_principal(&user).unwrap().critical_option(outrigger_model::ssh::MACHINE_OPTION, &uid).unwrap();
    let stolen = fs::read_dir(stack.scratch(".config/outrigger/ssh")).unwrap().flatten().map(|entry| entry.path());
    let stolen =
        stolen.filter(|path| path.to_string_lossy().ends_with("-cert.pub")).map(russh::keys::load_openssh_certificate);
    let certificates: Vec<_> = stolen.map(Result::unwrap).chain([forged.sign(&*own).unwrap()]).collect();
    assert_eq!(certificates.len(), 2);
    let before = stack.runs("outrigger.dev/ssh").await.len();
    let mut machine = russh::client::connect_stream(Arc::default(), reach(&stack, &uid).await, Gullible).await.unwrap();
    let key = || PrivateKeyWithHashAlg::new(own.clone(), None);
    assert!(!machine.authenticate_none(&user).await.unwrap().success());
    assert!(!machine.authenticate_password(&user, &shown).await.unwrap().success());
    assert!(!machine.authenticate_publickey(&user, key()).await.unwrap().success());
    for certificate in certificates {
        assert!(!machine.authenticate_openssh_cert(&user, key(), certificate).await.unwrap().success());
    }
    machine.disconnect(russh::Disconnect::ByApplication, "", "").await.unwrap();
    until("it is disconnected", async || machine.is_closed()).await;
    assert_eq!(stack.runs("outrigger.dev/ssh").await.len(), before);
}
