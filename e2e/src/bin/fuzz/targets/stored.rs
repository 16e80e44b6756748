//! What is kept in files, and read again.

use bytes::Bytes;
use outrigger_agent::parsers::Log;
use outrigger_identity::{Peer, authority::ProvenKey};
use outrigger_orders::state::Version;
use outrigger_proto::v1::Output;
use prost::Message;
use serde_json::Value;

pub fn certificate(input: &[u8]) {
    drop((Peer::claimed_by(input), ProvenKey::from_request(input)));
}

/// The first line has the keys.
pub fn receipts(input: &[u8]) {
    let (first, export) = input.split_at(input.iter().position(|byte| *byte == b'\n').unwrap_or_default());
    drop(outrigger_receipts::verify(
        export,
        &outrigger_receipts::keys(&String::from_utf8_lossy(first)).unwrap_or_default(),
    ));
}

/// One that is accepted has the place in its history that any reader of JSON finds, and no part of it passes for one.
pub fn state(input: &[u8]) {
    let Ok(version) = Version::of(input) else { return };
    if let Ok(state @ Value::Object(_)) = serde_json::from_slice::<Value>(input) {
        assert_eq!(state["serial"].as_u64(), Some(version.position.serial));
        assert_eq!(state["lineage"].as_str().unwrap_or_default(), version.position.lineage);
    }
    let length = input.trim_ascii_end().len();
    assert!((0..length).rev().step_by(1 + length / 16).all(|cut| Version::of(&input[..cut]).is_err()));
}

/// Whatever a crash left in the file, the worker's reports of it come to an end, and each fits in a message.
pub fn spool(input: &[u8]) {
    let dir = tempfile::tempdir().expect("a directory");
    std::fs::write(dir.path().join("1-1"), input).expect("a file");
    let reports = outrigger_worker::spooled(dir.path(), 1024).take(input.len() + 2);
    assert!(reports.inspect(|report| assert!(report.encoded_len() <= 1024)).count() <= input.len() + 1);
}

/// Whatever a crash left in the file, the agent keeps a start of it, comes to an end of sending that, and can add to it.
pub fn log(input: &[u8]) {
    let dir = tempfile::tempdir().expect("a directory");
    let path = dir.path().join("log");
    std::fs::write(&path, input).expect("a file");
    let mut log = Log::open(path.clone());
    assert_eq!(std::fs::read(&path).expect("a file"), &input[..log.bytes as usize]);
    while log.has_unsent() {
        let (_, through) = log.unsent(64);
        assert!(through > log.sent);
        log.note_sent(through);
    }
    log.append(i64::MAX, vec![Output { data: Bytes::from_static(b"more"), ..Output::default() }]);
    let again = Log::open(path);
    assert_eq!((again.end, again.bytes), (log.end, log.bytes));
}
