//! Opening one tunnel, and serving the requests that come on it.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{FutureExt, Stream, StreamExt, future::BoxFuture, stream};
use outrigger_dial::{Dialling, Failure, Route, Secured};
use outrigger_identity::tls::TUNNEL_PROTOCOL;
use outrigger_proto::v1::{Attach, Frame, frame::Kind, node_service_client::NodeServiceClient};
use outrigger_tunnel::{Accepted, Bare, Class, Fault, Link, Tunnel, Violation};
use tokio::{
    sync::{Notify, oneshot},
    task::JoinSet,
    time::timeout,
};
use tonic::{Code, transport::Channel};

use super::{Host, Node};

/// Behind a load balancer, a new connection may reach a replica that does not hold the session.
const DIALS: usize = 12;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

type Client = NodeServiceClient<Channel>;

impl<H: Host> Node<H> {
    fn window(&self) -> Option<u32> {
        self.window.get().copied().filter(|bytes| *bytes > 0)
    }

    fn dialling(&self) -> Dialling {
        let usual = Dialling::from(Route::Environment);
        Dialling { timeouts: self.host.timeouts(), window: self.window().unwrap_or(usual.window), ..usual }
    }

    /// With a connection of its own.
    pub fn dial(&self) -> Result<Client, Failure> {
        let (address, tls) = self.host.way_to_edge()?;
        let tls = Arc::new(tls);
        outrigger_dial::channel(&address, self.dialling(), move || tls.clone()).map(Client::new).map_err(Failure::other)
    }

    async fn dial_bare(&self) -> Result<Secured, Failure> {
        let (address, mut tls) = self.host.way_to_edge()?;
        tls.alpn_protocols = vec![TUNNEL_PROTOCOL.into()];
        let address = outrigger_dial::parse_address(&address).map_err(Failure::other)?;
        outrigger_dial::connect(&address, self.dialling(), tls.into()).await.map(Secured::from).map_err(Failure::other)
    }
}

pub struct Attacher<H> {
    pub node: Arc<Node<H>>,
    pub link: Arc<Link>,
    pub session: Bytes,
    /// The session's connection.
    pub own: Client,
    /// Whether the edge knows `Retire`, and takes tunnels of bare TLS.
    pub can_retire: bool,
    /// Told of each request that comes over gRPC.
    pub used: Arc<Notify>,
}

pub struct Opened {
    pub tunnel: Arc<Tunnel>,
    /// It ends well only once the tunnel is retired, and its requests are over. Dropping it ends those.
    pub carry: BoxFuture<'static, Result<(), Failure>>,
}

struct Requests<H> {
    node: Arc<Node<H>>,
    tasks: JoinSet<()>,
}

impl<H: Host> Requests<H> {
    fn serve(&mut self, request: Accepted) {
        while self.tasks.try_join_next().is_some() {}
        let node = self.node.clone();
        // Boxed, since spawning would copy all of it several times.
        self.tasks.spawn(Box::pin(async move { node.host.serve(request).await }));
    }

    async fn finish(mut self) -> Result<(), Failure> {
        while self.tasks.join_next().await.is_some() {}
        Ok(())
    }
}

pub fn closed() -> Failure {
    Failure::outage("the edge closed a tunnel")
}

fn violated(violation: Violation) -> Failure {
    Failure::other(format!("the edge broke the protocol: {violation}"))
}

fn broke(fault: Fault) -> Failure {
    match fault {
        Fault::Violation(violation) => violated(violation),
        other => Failure::outage(&format!("a tunnel broke: {other}")),
    }
}

/// A tunnel carries nothing more until the edge has taken it.
fn outbound<S: Stream<Item = Frame>>(attach: Frame, frames: oneshot::Receiver<S>) -> impl Stream<Item = Frame> {
    stream::iter([attach]).chain(stream::once(frames).flat_map(stream::iter).flatten())
}

impl<H: Host> Attacher<H> {
    fn first_frame(&self, class: Class) -> Frame {
        let silence_ms = self.node.host.timeouts().get().as_millis() as u64;
        let attach = Attach { session: self.session.clone(), bulk: class == Class::Bulk, silence_ms };
        Frame { kind: Some(Kind::Attach(attach)), ..Frame::default() }
    }

    fn requests(&self) -> Requests<H> {
        Requests { node: self.node.clone(), tasks: JoinSet::new() }
    }

    pub async fn on_session(&self) -> Result<Opened, Failure> {
        self.over_grpc(self.own.clone(), Class::Small)
            .await?
            .ok_or_else(|| Failure::outage("the edge ended the session"))
    }

    /// On a connection of its own. Only HTTP/2 has a window for a whole connection, so a machine that sets one keeps to that.
    pub async fn apart(&self, class: Class) -> Result<Opened, Failure> {
        for _ in 0..DIALS {
            let open = async {
                match self.can_retire && self.node.window().is_none() {
                    true => self.over_tls(class).await,
                    false => self.over_grpc(self.node.dial()?, class).await,
                }
            };
            let opened = timeout(ANSWER_TIMEOUT, open).await.map_err(|_| Failure::outage("the edge did not answer"))?;
            if let Some(opened) = opened? {
                return Ok(opened);
            }
        }
        Err(Failure::outage("no new connection reaches the replica of the edge that holds the session"))
    }

    /// Gives nothing if that replica does not hold the session.
    async fn over_grpc(&self, mut client: Client, class: Class) -> Result<Option<Opened>, Failure> {
        let (attached, frames) = oneshot::channel();
        let mut inbound = match client.tunnel(outbound(self.first_frame(class), frames)).await {
            Err(status) if status.code() == Code::Aborted => return Ok(None),
            opened => opened?.into_inner(),
        };
        inbound.message().await?.ok_or_else(closed)?;
        let (tunnel, frames) = self.link.attach(class).map_err(Failure::other)?;
        let _ = attached.send(frames);
        let (tunnel, mut requests, used) = (Arc::new(tunnel), self.requests(), self.used.clone());
        let own = tunnel.clone();
        let carry = async move {
            while let Some(frame) = inbound.message().await? {
                if let Some(request) = own.receive(frame).map_err(violated)? {
                    used.notify_one();
                    requests.serve(request);
                }
            }
            if own.is_retired() { requests.finish().await } else { Err(closed()) }
        };
        Ok(Some(Opened { tunnel, carry: carry.boxed() }))
    }

    /// The same.
    async fn over_tls(&self, class: Class) -> Result<Option<Opened>, Failure> {
        let bare = Bare::new(self.node.dial_bare().await?);
        bare.send([self.first_frame(class)]).await.map_err(Failure::other)?;
        let answer = match bare.receive().await.map_err(broke)?.and_then(|frame| frame.kind) {
            Some(Kind::Attach(answer)) => answer,
            Some(Kind::Refusal(refusal)) if refusal.busy => return Ok(None),
            Some(Kind::Refusal(refusal)) => return Err(Failure::other(refusal.reason)),
            _ => return Err(closed()),
        };
        let (tunnel, frames) = self.link.attach(class).map_err(Failure::other)?;
        let (tunnel, mut requests) = (Arc::new(tunnel), self.requests());
        let (own, silences) = (tunnel.clone(), (self.node.host.timeouts(), answer.silence_ms));
        let carry = async move {
            bare.carry((&own, frames), silences, |request| requests.serve(request)).await.map_err(broke)?;
            drop(bare);
            requests.finish().await
        };
        Ok(Some(Opened { tunnel, carry: carry.boxed() }))
    }
}
