//! UDP over a connection: each datagram comes after its length, as two bytes with the higher first.

use std::{collections::HashMap, convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{
    SinkExt, StreamExt,
    stream::{self, BoxStream},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::UdpSocket,
    sync::{Notify, mpsc},
    time::{Instant, timeout},
};
use tokio_util::{codec::LengthDelimitedCodec, task::AbortOnDropHandle};

pub const MAX_BYTES: usize = u16::MAX as usize;
/// A resolver asks each question from a new port, so the flow that has been quiet the longest makes way for the next.
const MAX_FLOWS: usize = 512;
/// More than this many that wait in one flow are dropped, as a router would drop them.
const BACKLOG: usize = 32;
const IDLE: Duration = Duration::from_secs(120);

/// Carries one flow until its connection ends, or nothing has passed either way for a while.
async fn carry(
    connection: impl AsyncRead + AsyncWrite,
    mut arrivals: BoxStream<'_, Bytes>,
    socket: &UdpSocket,
    peer: SocketAddr,
) {
    let (mut sink, mut frames) =
        LengthDelimitedCodec::builder().length_field_type::<u16>().new_framed(connection).split();
    let passed = Notify::new();
    let outward = async {
        while let Some(datagram) = arrivals.next().await
            && sink.send(datagram).await.is_ok()
        {
            passed.notify_one();
        }
    };
    let inward = async {
        while let Some(Ok(datagram)) = frames.next().await {
            passed.notify_one();
            let _ = socket.send_to(&datagram, peer).await;
        }
    };
    tokio::select! {
        () = outward => {}
        () = inward => {}
        () = async { while timeout(IDLE, passed.notified()).await.is_ok() {} } => {}
    }
}

/// An error tells of a datagram that was sent earlier, and the socket goes on.
async fn receive(socket: &UdpSocket) -> (Bytes, SocketAddr) {
    loop {
        let _ = socket.ready(tokio::io::Interest::READABLE | tokio::io::Interest::ERROR).await;
        let _ = socket.try_io(tokio::io::Interest::ERROR, || {
            socket.take_error()?;
            Err::<(), _>(std::io::ErrorKind::WouldBlock.into())
        });
        // Only now, so that a quiet flow holds no buffer.
        let mut buffer = Vec::with_capacity(MAX_BYTES);
        if let Ok((_, peer)) = socket.try_recv_buf_from(&mut buffer) {
            return (Bytes::copy_from_slice(&buffer), peer);
        }
    }
}

/// The origin's end, with a socket that is connected to it.
pub async fn relay(connection: impl AsyncRead + AsyncWrite, socket: UdpSocket) {
    let Ok(peer) = socket.peer_addr() else { return };
    let arrivals = stream::repeat(()).then(|()| receive(&socket)).map(|(datagram, _)| datagram);
    carry(connection, arrivals.boxed(), &socket, peer).await;
}

struct Flow {
    datagrams: mpsc::Sender<Bytes>,
    heard: Instant,
    _task: AbortOnDropHandle<()>,
}

/// The callers' end. Each address that sends to the socket gets a connection of its own.
pub async fn serve<F, C>(socket: UdpSocket, connect: impl Fn(SocketAddr) -> F) -> Infallible
where
    F: Future<Output = Option<C>> + Send + 'static,
    C: AsyncRead + AsyncWrite + Send,
{
    let (socket, mut flows) = (Arc::new(socket), HashMap::<SocketAddr, Flow>::new());
    loop {
        let (datagram, peer) = receive(&socket).await;
        tokio::task::consume_budget().await;
        if flows.get(&peer).is_none_or(|flow| flow.datagrams.is_closed()) {
            flows.retain(|_, flow| !flow.datagrams.is_closed());
            if flows.len() == MAX_FLOWS {
                let quietest = flows.iter().min_by_key(|(_, flow)| flow.heard).map(|(peer, _)| *peer);
                flows.retain(|peer, _| Some(*peer) != quietest);
            }
        }
        let flow = flows.entry(peer).or_insert_with(|| {
            let ((datagrams, mut waiting), socket, connecting) =
                (mpsc::channel(BACKLOG), socket.clone(), connect(peer));
            let task = tokio::spawn(async move {
                let Some(connection) = connecting.await else { return };
                carry(connection, stream::poll_fn(|context| waiting.poll_recv(context)).boxed(), &socket, peer).await;
            });
            Flow { datagrams, heard: Instant::now(), _task: AbortOnDropHandle::new(task) }
        });
        flow.heard = Instant::now();
        let _ = flow.datagrams.try_send(datagram);
    }
}
