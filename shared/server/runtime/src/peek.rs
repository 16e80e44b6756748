//! Looking at a connection's first bytes, and leaving them for whoever reads it next.

use std::{
    io,
    net::SocketAddr,
    task::Poll::{self, Pending, Ready},
};

use proxy_header::{Error, ParseConfig, ProxyHeader};
use rustix::net::{RecvFlags, recv};
use tokio::{
    io::{AsyncReadExt, Interest},
    net::TcpStream,
};

/// A PROXY header and a ClientHello fit in this many times over.
const MAX_BYTES: usize = 20 * 1024;

/// Gives `parse` all that has arrived, each time that more has, until it is content.
pub async fn peek<T>(stream: &TcpStream, parse: impl Fn(&[u8]) -> Poll<T>) -> io::Result<T> {
    loop {
        let is_closed = stream.ready(Interest::READABLE).await?.is_read_closed();
        let look = || {
            let mut buffer = [0; MAX_BYTES];
            let (bytes, _) = recv(stream, &mut buffer, RecvFlags::PEEK)?;
            match parse(&buffer[..bytes]) {
                Ready(found) => Ok(found),
                Pending if is_closed || bytes == 0 => Err(io::ErrorKind::UnexpectedEof.into()),
                Pending if bytes == MAX_BYTES => Err(io::Error::other("its first message is too long")),
                // This has tokio wait for more, though there is still something to read.
                Pending => Err(io::ErrorKind::WouldBlock.into()),
            }
        };
        match stream.try_io(Interest::READABLE, look) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            result => return result,
        }
    }
}

/// The length of the PROXY header that these bytes start with, which is 0 if they have none, and the caller that it names.
pub fn proxy_header(bytes: &[u8]) -> Poll<(usize, Option<SocketAddr>)> {
    let may_be = |start: &[u8]| bytes.iter().zip(start).all(|(found, wanted)| found == wanted);
    match ProxyHeader::parse(bytes, ParseConfig::default()) {
        Ok((header, length)) => Ready((length, header.proxied_address().map(|address| address.source))),
        Err(Error::BufferTooShort) if may_be(b"PROXY ") || may_be(b"\r\n\r\n\0\r\nQUIT\n") => Pending,
        Err(_) => Ready((0, None)),
    }
}

/// Reads a balancer's PROXY header, if it sends one, and gives the caller that it names.
pub async fn take_proxy_header(stream: &mut TcpStream) -> io::Result<Option<SocketAddr>> {
    let (length, caller) = peek(stream, proxy_header).await?;
    stream.read_exact(&mut vec![0; length]).await?;
    Ok(caller)
}

#[cfg(test)]
mod tests {
    use proxy_header::ProxiedAddress;

    use super::*;

    #[test]
    fn a_header_is_found_however_it_is_cut() {
        let caller = "192.0.2.7:4711".parse().unwrap();
        let header = ProxyHeader::with_address(ProxiedAddress::stream(caller, "192.0.2.1:443".parse().unwrap()));
        for encode in [ProxyHeader::encode_v1, ProxyHeader::encode_v2] {
            let mut bytes = Vec::new();
            encode(&header, &mut bytes).unwrap();
            let length = bytes.len();
            bytes.extend(b"\x16\x03\x01");
            for cut in 0..=bytes.len() {
                let expected = if cut < length { Pending } else { Ready((length, Some(caller))) };
                assert_eq!(proxy_header(&bytes[..cut]), expected, "{:?}", &bytes[..cut]);
            }
        }
        for other in [&b"\x16\x03\x01"[..], b"PO", b"PRI * HTTP/2.0", b"PROPFIND / HTTP/1.1\r\n"] {
            assert_eq!(proxy_header(other), Ready((0, None)));
        }
    }
}
