//! Pinning the host key on OpenSSH's behalf. Many people, and most who use Ansible, turn its own check off.
//!
//! A server's side begins in the clear: its version, its algorithms, its key with a signature, and the change to new keys.
//! OpenSSH always checks that signature, so it is enough that it is shown no other key.

use std::io;

use bytes::Bytes;
use futures::stream;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio_util::io::StreamReader;

use crate::gateway::BUFFER;

pub const IMPOSTOR: &str = "what answers does not have the host key that control knows, so it is not that machine";
/// As RFC 4253 numbers them.
const ALGORITHMS: u8 = 20;
const KEY_REPLY: u8 = 31;
const NEW_KEYS: u8 = 21;
const MAX_LINE_BYTES: u64 = 255;
const MAX_PACKET_BYTES: u32 = 35_000;

fn ensure(holds: bool) -> io::Result<()> {
    holds.then_some(()).ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, IMPOSTOR))
}

async fn packet(reader: &mut (impl AsyncRead + Unpin), beginning: &[u8]) -> io::Result<Vec<u8>> {
    let length = reader.read_u32().await?;
    ensure((2..=MAX_PACKET_BYTES).contains(&length))?;
    let mut rest = vec![0; length as usize];
    reader.read_exact(&mut rest).await?;
    // The first byte is the length of the padding.
    ensure(rest[1..].starts_with(beginning)).map(|()| [&length.to_be_bytes(), &rest[..]].concat())
}

async fn part(reader: &mut (impl AsyncBufRead + Unpin), number: u8, key: &[u8]) -> io::Result<Vec<u8>> {
    let mut data = Vec::new();
    match number {
        0 => {
            reader.take(MAX_LINE_BYTES).read_until(b'\n', &mut data).await?;
            ensure(data.is_empty() || (data.starts_with(b"SSH-2.0-") && data.ends_with(b"\n"))).map(|()| data)
        }
        1 => packet(reader, &[ALGORITHMS]).await,
        2 => packet(reader, &[&[KEY_REPLY], &(key.len() as u32).to_be_bytes()[..], key].concat()).await,
        3 => packet(reader, &[NEW_KEYS]).await,
        _ => {
            data.reserve(BUFFER);
            reader.read_buf(&mut data).await.map(|_| data)
        }
    }
}

/// What a server sends. It fails with `InvalidData` before it would pass on any key but this one, in SSH's encoding.
pub fn pinned(server: impl AsyncRead + Unpin, key: &[u8]) -> impl AsyncRead + Unpin {
    let parts = stream::try_unfold((BufReader::new(server), 0), async |(mut reader, number): (_, u8)| {
        let data = Bytes::from(part(&mut reader, number, key).await?);
        io::Result::Ok((!data.is_empty()).then_some((data, (reader, number.saturating_add(1)))))
    });
    StreamReader::new(Box::pin(parts))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn framed(payload: &[u8]) -> Vec<u8> {
        [&(payload.len() as u32 + 5).to_be_bytes(), &[4][..], payload, &[0; 4]].concat()
    }

    #[tokio::test]
    async fn nothing_is_passed_on_from_where_a_server_strays() {
        let (ours, theirs) = (framed(b"\x1f\0\0\0\x04ours+"), framed(b"\x1f\0\0\0\x04evil+"));
        let parts = [b"SSH-2.0-x\r\n".to_vec(), framed(&[ALGORITHMS, 7]), ours, framed(&[NEW_KEYS]), vec![9; 100_000]];
        let mut passed = Vec::new();
        pinned(&parts.concat()[..], b"ours").read_to_end(&mut passed).await.unwrap();
        assert!(passed == parts.concat());
        for at in 0..4 {
            for stray in [&theirs, &framed(&[2]), &framed(&[]), &b"a banner\n".to_vec(), &vec![0xff; 300]] {
                let sent = [&parts[..at].concat()[..], stray, &parts[at..].concat()].concat();
                passed.clear();
                let error = pinned(&sent[..], b"ours").read_to_end(&mut passed).await.unwrap_err();
                assert_eq!((error.to_string(), &passed), (IMPOSTOR.into(), &parts[..at].concat()));
            }
        }
    }
}
