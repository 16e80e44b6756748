//! A connection that gathers the small frames of many HTTP/2 streams into few writes.
//!
//! Left alone, each frame costs a TLS record and a system call: tokio runs the connection right after the stream that
//! woke it, and h2 writes a frame of 256 bytes by itself if it can use vectored writes. So a write here first lets the
//! other streams run, and is not vectored, which makes h2 copy frames of up to 1 KiB together.

use std::{
    io::{IoSlice, Result},
    pin::Pin,
    task::{Context, Poll},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

pub struct Gathering<S> {
    stream: S,
    is_on: bool,
    /// Since the last flush.
    has_yielded: bool,
}

impl<S> Gathering<S> {
    pub fn new(stream: S, is_on: bool) -> Self {
        Self { stream, is_on, has_yielded: false }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Gathering<S> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Gathering<S> {
    fn is_write_vectored(&self) -> bool {
        !self.is_on && self.stream.is_write_vectored()
    }

    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<Result<usize>> {
        if self.is_on && !std::mem::replace(&mut self.has_yielded, true) {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        Pin::new(&mut self.stream).poll_write(context, data)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.has_yielded = false;
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
