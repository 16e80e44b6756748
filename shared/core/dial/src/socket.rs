//! The connection beneath TLS. rustls reads 4 KiB at a time, and a system call for each would halve a large body's speed.

use std::{
    io::{IoSlice, Result},
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, BytesMut};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};
use tokio_util::io::poll_read_buf;

const AHEAD_BYTES: usize = 128 * 1024;

/// Reads ahead while data streams in. Unlike a `BufReader`, it holds no memory while the connection is quiet.
#[derive(Debug)]
pub struct Socket {
    stream: TcpStream,
    /// Present since a read was filled, until one had to wait.
    ahead: Option<BytesMut>,
}

impl Socket {
    pub fn new(stream: TcpStream) -> Self {
        Self { stream, ahead: None }
    }

    pub fn tcp(&self) -> &TcpStream {
        &self.stream
    }
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<Result<()>> {
        let Self { stream, ahead: kept } = self.get_mut();
        let Some(mut ahead) = kept.take() else {
            ready!(Pin::new(stream).poll_read(context, buffer))?;
            *kept = (buffer.remaining() == 0).then(BytesMut::new);
            return Poll::Ready(Ok(()));
        };
        if ahead.is_empty() {
            ahead.reserve(AHEAD_BYTES);
            ready!(poll_read_buf(Pin::new(stream), context, &mut ahead))?;
        }
        let bytes = ahead.len().min(buffer.remaining());
        buffer.put_slice(&ahead[..bytes]);
        ahead.advance(bytes);
        *kept = Some(ahead);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, data)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, data)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
