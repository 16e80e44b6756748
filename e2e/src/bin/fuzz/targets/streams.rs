//! What comes over a connection.

use std::{
    ffi::OsStr,
    fmt::Debug,
    io,
    os::unix::ffi::OsStrExt,
    path::{Component, Path},
    task::Poll,
};

use futures::FutureExt;
use http_body_util::BodyExt;
use outrigger_agent::parsers::Fields;
use outrigger_copy::{EntryKind, Pipes, Step, Wire};
use outrigger_proto::v1::Frame;
use outrigger_runtime::parsers;
use outrigger_tunnel::Link;
use prost::Message;
use tokio::io::AsyncReadExt;

fn assert_same_when_cut<T: PartialEq + Debug>(input: &[u8], parse: fn(&[u8]) -> Poll<T>) {
    let whole = parse(input);
    for cut in (0..input.len()).step_by(1 + input.len() / 256) {
        let early = parse(&input[..cut]);
        assert!(early.is_pending() || early == whole, "{early:?} after {cut} bytes, and then {whole:?}");
    }
}

/// How a connection's first bytes are cut up changes neither its caller nor its listener.
pub fn opening(input: &[u8]) {
    if let Poll::Ready((length @ 1.., _)) = parsers::proxy_header(input) {
        assert!(length <= input.len());
        // If it comes whole, the library also takes a line that is too long, or has no space after its first word.
        if input[0] == b'P' && (length > 107 || input[5] != b' ') {
            return;
        }
    }
    assert_same_when_cut(input, parsers::proxy_header);
    assert_same_when_cut(input, parsers::opening);
}

/// Frames, each after its length, to a node and to an edge that has a request open.
pub fn frames(input: &[u8]) {
    for (link, is_edge) in [(Link::for_edge(), true), (Link::for_node(), false)] {
        let (tunnel, _frames) = link.attach(outrigger_tunnel::Class::Small).expect("a first tunnel");
        let (mut rest, mut open) = (input, Vec::new());
        open.extend(is_edge.then(|| link.request(Default::default()).now_or_never()?.ok()).flatten());
        while let Ok(Ok(accepted)) = Frame::decode_length_delimited(&mut rest).map(|frame| tunnel.receive(frame)) {
            if let Some(outrigger_tunnel::Accepted { head, body, reply }) = accepted {
                drop(outrigger_tunnel::headers::from_wire(head.headers));
                open.push((reply, body));
            }
            open.iter_mut().for_each(|(_, body)| drop(body.frame().now_or_never()));
        }
        drop(open);
        assert_eq!(link.in_flight(), 0);
    }
}

/// OpenSSH gets what the server sent or the start of it, in whole packets, and no key but the pinned one.
pub fn handshake(input: &[u8]) {
    let mut passed = Vec::new();
    let ended = outrigger::pinned(input, b"ours").read_to_end(&mut passed).now_or_never().expect("it does not wait");
    assert!(input.starts_with(&passed) && (ended.is_err() || passed == input));
    let mut packets = Fields(passed.splitn(2, |byte| *byte == b'\n').nth(1).unwrap_or_default());
    let beginnings: [&[u8]; 3] = [b"\x14", b"\x1f\0\0\0\x04ours", b"\x15"];
    for beginning in beginnings {
        assert!(packets.0.is_empty() || packets.bytes().expect("a whole packet")[1..].starts_with(beginning));
    }
}

/// Reads one field, and writes it anew.
fn sftp_field(kind: u8, fields: &mut Fields<'_>) -> io::Result<Vec<u8>> {
    let string = |bytes: &[u8]| [&(bytes.len() as u32).to_be_bytes()[..], bytes].concat();
    let pair = |(one, other): (u32, u32)| [one.to_be_bytes(), other.to_be_bytes()].concat();
    let before = fields.0;
    Ok(match kind % 6 {
        0 => fields.u32()?.to_be_bytes().to_vec(),
        1 => fields.u64()?.to_be_bytes().to_vec(),
        2 => string(fields.bytes()?),
        3 => string(&fields.handle()?.to_be_bytes()),
        4 => match fields.path()?.as_os_str().as_bytes() {
            b"." if before.starts_with(&[0; 4]) => string(b""),
            path => string(path),
        },
        _ => {
            let (read, mut written) = (fields.attributes()?, before[..4].to_vec());
            let given = [read.size.is_some(), read.owner.is_some(), read.mode.is_some(), read.times.is_some()];
            assert_eq!(given, [1, 2, 4, 8].map(|flag: u8| before[3] & flag != 0));
            written.extend(read.size.into_iter().flat_map(u64::to_be_bytes));
            written.extend(read.owner.into_iter().flat_map(pair));
            if let Some(mode) = read.mode {
                // The file's type is dropped.
                let sent = Fields(&before[written.len()..]).u32().expect("a mode");
                assert_eq!(mode, sent & 0o7777);
                written.extend(sent.to_be_bytes());
            }
            written.extend(read.times.into_iter().flat_map(pair));
            written
        }
    })
}

/// A request's fields, each after a byte that says how to read it. Each takes its own bytes, and no others.
pub fn sftp(mut input: &[u8]) {
    while let Some((kind, rest)) = input.split_first() {
        let mut fields = Fields(rest);
        let Ok(written) = sftp_field(*kind, &mut fields) else { return };
        assert_eq!(rest.strip_prefix(&written[..]), Some(fields.0));
        input = fields.0;
    }
}

/// A sender's steps. Each can be passed on as it is, and a list that is accepted names nothing outside the target.
pub fn copy(input: &[u8]) {
    let mut wire = Pipes(input, io::sink());
    while let Ok(step) = wire.next() {
        assert!(Step::parse(step.clone().framed().slice(4..)).is_ok_and(|again| again == step));
    }
    for is_recursive in [false, true] {
        let target = outrigger_copy::Target { is_recursive, ..Default::default() };
        let Ok(entries) = outrigger_copy::read_list(&mut Pipes(input, io::sink()), &target) else { continue };
        let (root, below) = entries.split_first().expect("the source itself");
        let is_tree = is_recursive && root.kind() == EntryKind::Directory;
        assert!(root.path.is_empty() && (is_tree || (root.kind() == EntryKind::File && below.is_empty())));
        for entry in below {
            let parts: Vec<_> = Path::new(OsStr::from_bytes(&entry.path)).components().collect();
            assert!(parts.iter().all(|part| matches!(part, Component::Normal(_))) && !entry.path.contains(&0));
            assert_eq!(parts.len(), entry.path.split(|byte| *byte == b'/').count());
        }
    }
}
