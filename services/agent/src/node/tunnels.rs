//! The tunnels of one session.

use std::{convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use outrigger_dial::{Backoff, Failure};
use outrigger_identity::PeerRole;
use outrigger_proto::v1::{Attach, Frame, frame::Kind, node_service_client::NodeServiceClient};
use outrigger_tunnel::Link;
use tokio::{sync::oneshot, task::JoinSet};
use tonic::{Code, Streaming, transport::Channel};

use super::Node;

/// Behind a load balancer, a new connection may reach a replica that does not hold the session.
const DIALS: usize = 12;

type Client = NodeServiceClient<Channel>;

pub fn dial(node: &Node) -> Result<Client, Failure> {
    let window = node.window.get().copied().filter(|bytes| *bytes > 0);
    node.machine.dial(PeerRole::NodeEdge, window).map(Client::new).map_err(Failure::other)
}

#[derive(Clone)]
pub struct Tunnels {
    pub node: Arc<Node>,
    pub link: Arc<Link>,
    pub session: Bytes,
    /// The session's connection, which a tunnel shares if no other reaches the same replica.
    pub own: Client,
}

impl Tunnels {
    /// Opens the first tunnel, and gives what carries them all until one fails. The bulk tunnel waits for the first
    /// request, so that a machine that only runs jobs spares the edge a connection.
    pub async fn open(self) -> Result<impl Future<Output = Result<Infallible, Failure>>, Failure> {
        let (first, (used, is_used)) = (self.attach(false).await?, oneshot::channel());
        Ok(async move {
            let mut both = JoinSet::new();
            both.spawn(self.clone().carry(first, Some(used)));
            both.spawn(async move {
                if is_used.await.is_err() {
                    // The first tunnel has failed, and says why.
                    return std::future::pending().await;
                }
                let mut backoff = Backoff::up_to(Duration::from_secs(60));
                loop {
                    match self.attach(true).await {
                        Ok(bulk) => return self.carry(bulk, None).await,
                        // The session goes on: an edge that stops takes no new tunnel, but finishes its requests.
                        Err(Failure { reason, .. }) => tracing::warn!(reason, "cannot open the bulk tunnel yet"),
                    }
                    backoff.wait().await;
                }
            });
            both.join_next().await.and_then(Result::ok).unwrap_or_else(|| Err(Failure::other("a tunnel failed")))
        })
    }

    async fn attach(&self, bulk: bool) -> Result<Streaming<Frame>, Failure> {
        let attach = Attach { session: self.session.clone(), bulk };
        let attach = Frame { kind: Some(Kind::Attach(attach)), ..Frame::default() };
        let mut dials = 0..DIALS;
        loop {
            let is_last = dials.next().is_none();
            let mut client = if is_last { self.own.clone() } else { dial(&self.node)? };
            let (attached, frames) = oneshot::channel();
            match client.tunnel(outbound(attach.clone(), frames)).await {
                Err(status) if !is_last && matches!(status.code(), Code::Aborted | Code::Unavailable) => {}
                opened => {
                    let mut inbound = opened?.into_inner();
                    inbound.message().await?.ok_or_else(closed)?;
                    let _ = attached.send(self.link.attach(bulk).map_err(Failure::other)?);
                    return Ok(inbound);
                }
            }
        }
    }

    /// Reads one tunnel. The requests that it began end with it.
    async fn carry(
        self,
        mut inbound: Streaming<Frame>,
        mut used: Option<oneshot::Sender<()>>,
    ) -> Result<Infallible, Failure> {
        let mut requests = JoinSet::new();
        loop {
            let frame = inbound.message().await?.ok_or_else(closed)?;
            let broke = |violation| Failure::other(format!("the edge broke the protocol: {violation}"));
            if let Some(request) = self.link.receive(frame).map_err(broke)? {
                used.take().map(|used| used.send(()));
                while requests.try_join_next().is_some() {}
                let node = self.node.clone();
                requests.spawn(async move { node.providers.serve(request).await });
            }
        }
    }
}

fn closed() -> Failure {
    Failure::outage("the edge closed a tunnel")
}

/// A tunnel carries nothing more until the edge has taken it.
fn outbound<S: Stream<Item = Frame>>(attach: Frame, frames: oneshot::Receiver<S>) -> impl Stream<Item = Frame> {
    stream::iter([attach]).chain(stream::once(frames).flat_map(stream::iter).flatten())
}
