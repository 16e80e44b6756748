//! A tunnel of bare TLS: each frame follows its length, in four bytes with the highest first.
//!
//! No HTTP/2 lies between, and a body's data goes to TLS as it is, without a copy into protobuf.

use std::{
    convert::Infallible,
    future::poll_fn,
    io::{self, IoSlice},
    pin::Pin,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    task::{Poll, ready},
    time::{Duration, Instant},
};

use bytes::{BufMut, Bytes};
use futures::StreamExt;
use outrigger_dial::{Path, Secured, Timeouts, root_cause, slows_on_loss};
use outrigger_proto::v1::{Frame, frame::Kind};
use parking_lot::Mutex;
use prost::{
    Message,
    encoding::{WireType, encode_key, encode_varint},
};
use tokio::{
    io::{AsyncBufRead, AsyncWrite},
    time::{sleep, timeout},
};

use crate::{Accepted, Class, Frames, MAX_FRAME_BYTES, Tunnel, Violation};

/// The number of `data` in `Frame`.
const DATA_FIELD: u32 = 6;
/// A write takes no further frame once it has this much.
const WRITE_BYTES: usize = 256 * 1024;
/// How often the kernel is asked whether packets were lost.
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// How long a path counts as lossy after a loss.
const LOSSY_FOR: Duration = Duration::from_secs(60);
/// A silence is counted in so many parts. A process that was suspended has then missed only one.
const PARTS: u32 = 6;

/// Why a tunnel ended before its time.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("{}", root_cause(.0))]
    Broken(#[from] io::Error),
    #[error("it was silent for {0:?}")]
    Silent(Duration),
    #[error(transparent)]
    Violation(#[from] Violation),
}

/// Frames, ready for one write.
#[derive(Default)]
struct Batch {
    /// All but the bodies' data.
    rest: Vec<u8>,
    /// Each with its place in `rest`.
    data: Vec<(usize, Bytes)>,
    bytes: usize,
}

impl Batch {
    fn push(&mut self, mut frame: Frame) {
        let (length, Self { rest, data, bytes }) = (frame.encoded_len(), self);
        *bytes += length;
        rest.put_u32(length as u32);
        let body = frame.kind.take_if(|kind| matches!(kind, Kind::Data(_)));
        // A vector has room for anything.
        let _ = frame.encode(rest);
        if let Some(Kind::Data(body)) = body {
            encode_key(DATA_FIELD, WireType::LengthDelimited, rest);
            encode_varint(body.len() as u64, rest);
            data.push((rest.len(), body));
        }
    }

    fn slices(&self) -> Vec<IoSlice<'_>> {
        let (mut slices, mut from) = (Vec::with_capacity(2 * self.data.len() + 1), 0);
        for (place, data) in &self.data {
            slices.extend([&self.rest[from..*place], data].map(IoSlice::new));
            from = *place;
        }
        slices.extend((from < self.rest.len()).then(|| IoSlice::new(&self.rest[from..])));
        slices
    }
}

/// tokio runs a task right after the one that woke it, so each request would have a write of its own. `yield_now` would
/// also wait for the next poll of all sockets.
async fn let_others_run() {
    let mut has_yielded = false;
    poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

/// What the kernel last said of the path.
struct Losses {
    /// With the least round trip so far. A busy machine makes loopback look long, and sends packets twice on it.
    path: Path,
    looked: Instant,
    last: Option<Instant>,
}

pub struct Bare {
    /// One task reads and writes it.
    stream: Mutex<Secured>,
    heard: AtomicBool,
    spoke: AtomicBool,
}

impl Bare {
    pub fn new(mut stream: Secured) -> Self {
        // A batch is bounded, and then leaves in one system call.
        match &mut stream {
            Secured::Client(stream) => stream.get_mut().1.set_buffer_limit(None),
            Secured::Server(stream) => stream.get_mut().1.set_buffer_limit(None),
        }
        Self { stream: Mutex::new(stream), heard: false.into(), spoke: false.into() }
    }

    /// Gives `take` the next so many bytes. Says whether they all came before the other side ended its direction.
    async fn read(&self, mut left: usize, mut take: impl FnMut(&[u8])) -> io::Result<bool> {
        poll_fn(|context| {
            let mut stream = self.stream.lock();
            while left > 0 {
                let data = ready!(Pin::new(&mut *stream).poll_fill_buf(context))?;
                let bytes = data.len().min(left);
                if bytes == 0 {
                    break;
                }
                take(&data[..bytes]);
                Pin::new(&mut *stream).consume(bytes);
                self.heard.store(true, Relaxed);
                left -= bytes;
            }
            Poll::Ready(Ok(left == 0))
        })
        .await
    }

    /// Each frame has memory of its own, so that data which waits holds no more than its credit counts.
    pub async fn receive(&self) -> Result<Option<Frame>, Fault> {
        let (mut length, mut has_begun) = (0, false);
        let count = |part: &[u8]| {
            (length, has_begun) = (part.iter().fold(length, |high, low| high << 8 | usize::from(*low)), true);
        };
        let cut = Violation("a part of a frame");
        if !self.read(4, count).await? {
            return if has_begun { Err(cut.into()) } else { Ok(None) };
        }
        if length > MAX_FRAME_BYTES {
            return Err(Violation("a frame of more than 512 KiB").into());
        }
        let mut frame = Vec::with_capacity(length);
        if !self.read(length, |part| frame.extend_from_slice(part)).await? {
            return Err(cut.into());
        }
        Ok(Some(Frame::decode(Bytes::from(frame)).map_err(|_| Violation("a frame that cannot be read"))?))
    }

    pub async fn send(&self, frames: impl IntoIterator<Item = Frame>) -> io::Result<()> {
        let (mut batch, mut frames) =
            (Batch { rest: Vec::with_capacity(2048), ..Batch::default() }, frames.into_iter());
        while batch.bytes < WRITE_BYTES
            && let Some(frame) = frames.next()
        {
            batch.push(frame);
        }
        let mut slices = batch.slices();
        let mut left = &mut slices[..];
        self.spoke.store(true, Relaxed);
        poll_fn(|context| {
            let mut stream = self.stream.lock();
            while !left.is_empty() {
                match ready!(Pin::new(&mut *stream).poll_write_vectored(context, left))? {
                    0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                    bytes => IoSlice::advance_slices(&mut left, bytes),
                }
            }
            Pin::new(&mut *stream).poll_flush(context)
        })
        .await
    }

    fn look(&self, losses: &mut Losses, tunnel: &Tunnel) {
        let stream = self.stream.lock();
        let tcp = stream.get_ref().0.tcp();
        let before = losses.path;
        losses.path = Path::of(tcp).unwrap_or(before);
        losses.path.round_trip = losses.path.round_trip.min(before.round_trip);
        losses.looked = Instant::now();
        if losses.path.resent > before.resent && losses.path.is_far() {
            losses.last = Some(losses.looked);
            // With BBR, one connection fills the link.
            if tunnel.class == Class::Small || slows_on_loss(tcp) {
                tunnel.lost_packets();
            }
        }
    }

    async fn write_all(&self, tunnel: &Tunnel, mut frames: Frames) -> Result<(), Fault> {
        let path = Path::of(self.stream.lock().get_ref().0.tcp())?;
        let mut losses = Losses { path, looked: Instant::now(), last: None };
        let mut next = frames.next().await;
        while let Some(first) = next {
            let is_empty = first.kind.is_none();
            if tunnel.is_busy() {
                let_others_run().await;
            }
            self.send([first].into_iter().chain(std::iter::from_fn(|| frames.waiting()))).await?;
            if losses.looked.elapsed() > LOOK_EVERY {
                self.look(&mut losses, tunnel);
            }
            next = if !is_empty && losses.last.is_some_and(|last| last.elapsed() < LOSSY_FOR) {
                // TCP learns of a loss from a later packet that arrives. With none, it waits for 200 ms and more.
                timeout(losses.path.round_trip / 8, frames.next()).await.unwrap_or(Some(Frame::default()))
            } else {
                frames.next().await
            };
        }
        Ok(poll_fn(|context| Pin::new(&mut *self.stream.lock()).poll_shutdown(context)).await?)
    }

    async fn read_all(&self, tunnel: &Tunnel, mut accept: impl FnMut(Accepted)) -> Result<(), Fault> {
        while let Some(frame) = self.receive().await? {
            tunnel.receive(frame)?.into_iter().for_each(&mut accept);
        }
        let closed = io::Error::new(io::ErrorKind::UnexpectedEof, "the connection closed");
        if tunnel.is_retired() { Ok(()) } else { Err(closed.into()) }
    }

    async fn silence(&self, limit: Duration) -> Fault {
        let mut missed = 0;
        while missed < PARTS - 1 {
            sleep(limit / PARTS).await;
            missed = if self.heard.swap(false, Relaxed) { 0 } else { missed + 1 };
        }
        Fault::Silent(limit)
    }

    async fn keep_alive(&self, tunnel: &Tunnel, their_limit: Duration) -> Infallible {
        loop {
            sleep(their_limit / PARTS).await;
            if !self.spoke.swap(false, Relaxed) {
                tunnel.signal(None);
            }
        }
    }

    /// Carries a tunnel until it has been retired, and both directions have ended. `their_silence_ms` is from the other side's `Attach`.
    pub async fn carry(
        &self,
        (tunnel, frames): (&Tunnel, Frames),
        (own, their_silence_ms): (Timeouts, u64),
        accept: impl FnMut(Accepted),
    ) -> Result<(), Fault> {
        let theirs = Timeouts::new(Duration::from_millis(their_silence_ms)).unwrap_or_default();
        let read = async {
            tokio::select! {
                biased;
                ended = self.read_all(tunnel, accept) => ended,
                fault = self.silence(own.get()) => Err(fault),
            }
        };
        let write = async {
            tokio::select! {
                biased;
                ended = self.write_all(tunnel, frames) => ended,
                never = self.keep_alive(tunnel, theirs.get()) => match never {},
            }
        };
        tokio::try_join!(read, write).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use bytes::Buf;
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_batch_is_its_frames_as_protobuf_has_them(given in vec((any::<u64>(), 0..300_u64, 0..3_u8, vec(any::<u8>(), 1..200)), 0..8)) {
            let frame = |(request, sequence, kind, data): (u64, u64, u8, Vec<u8>)| {
                let kind = [None, Some(Kind::Credit(data.len() as u32)), Some(Kind::Data(data.into()))][usize::from(kind)].clone();
                Frame { request, sequence, kind }
            };
            let (frames, mut batch): (Vec<_>, _) = (given.into_iter().map(frame).collect(), Batch::default());
            frames.iter().for_each(|frame| batch.push(frame.clone()));
            let mut wire: Bytes = batch.slices().iter().flat_map(|slice| slice.to_vec()).collect();
            for frame in frames {
                let length = wire.get_u32() as usize;
                prop_assert_eq!(wire.split_to(length), frame.encode_to_vec());
            }
            prop_assert!(wire.is_empty());
        }
    }
}
