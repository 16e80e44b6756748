//! Keeps a break from passing for an end. The kernel ends a connection cleanly when its socket is closed, even by a process
//! that was killed, and the other side would take half of a stream for all of it.

use std::{
    io::Result,
    pin::Pin,
    task::{Context, Poll},
};

use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};

/// Its peer reads an end only after `shutdown`. Closed without that, the connection is reset.
#[derive(Debug)]
pub struct ResetUnlessEnded(TcpStream);

impl From<TcpStream> for ResetUnlessEnded {
    fn from(stream: TcpStream) -> Self {
        // It fails only on a connection that has broken already.
        let _ = stream.set_zero_linger();
        Self(stream)
    }
}

impl AsyncRead for ResetUnlessEnded {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl AsyncWrite for ResetUnlessEnded {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        SockRef::from(&self.0).set_linger(None)?;
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
