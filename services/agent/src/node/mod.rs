//! The node: its session with the edge, and its tunnels.

mod allow;
mod origin;

use std::{convert::Infallible, sync::Arc, time::Duration};

pub use allow::Allowed;
use futures::{StreamExt, stream};
use outrigger_dial::{Backoff, explain};
use outrigger_identity::PeerRole;
use outrigger_machine::{Machine, VERSION};
use outrigger_proto::v1::{
    Attach, Frame, Heartbeat, NodeConfig, NodeMessage, Ready, Register, Signed, edge_message::Message as Reply,
    frame::Kind, node_message::Message, node_service_client::NodeServiceClient,
};
use outrigger_tunnel::Link;
use tokio::{
    sync::mpsc,
    task::JoinSet,
    time::{Instant, interval, sleep_until, timeout},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming, transport::Channel};

use self::origin::Origins;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

struct Node {
    machine: Machine,
    origins: Arc<Origins>,
    /// When the config in use was issued.
    issued_at: i64,
}

/// Why a session ended.
struct Ended(String);

impl From<Status> for Ended {
    fn from(status: Status) -> Self {
        Self(explain(&status))
    }
}

impl From<&str> for Ended {
    fn from(reason: &str) -> Self {
        Self(reason.to_owned())
    }
}

pub async fn run(machine: Machine, allowed: Vec<Allowed>) {
    let mut node = Node { machine, origins: Arc::new(Origins::new(allowed)), issued_at: 0 };
    let (mut backoff, mut told) = (Backoff::up_to(Duration::from_secs(5)), String::new());
    for generation in u64::from(node.machine.starts()) << 32.. {
        let link = Link::for_node();
        let Err(Ended(reason)) = node.session(generation, &link, &mut told).await;
        link.close(&reason);
        if reason != told {
            tracing::warn!("the node is not connected, and keeps trying: {reason}");
        }
        told = reason;
        tokio::join!(backoff.wait(), node.machine.refresh());
    }
}

impl Node {
    fn client(&self) -> Result<NodeServiceClient<Channel>, Ended> {
        self.machine.dial(PeerRole::NodeEdge).map(NodeServiceClient::new).map_err(|error| Ended(error.to_string()))
    }

    /// The edge only carries a config, so one that control did not sign for this machine is refused.
    fn configure(&mut self, signed: &Signed) -> Result<(), Ended> {
        let config: NodeConfig =
            self.machine.verify(signed).map_err(|error| Ended(format!("refused a config: {error}")))?;
        if config.machine_uid != self.machine.uid() {
            return Err("refused a config: it is for another machine".into());
        }
        if config.issued_at >= self.issued_at {
            self.issued_at = config.issued_at;
            self.origins.set(config.origins);
        }
        Ok(())
    }

    async fn session(&mut self, generation: u64, link: &Arc<Link>, told: &mut String) -> Result<Infallible, Ended> {
        let (outbox, messages) = mpsc::channel(16);
        let send = |message| {
            outbox
                .try_send(NodeMessage { message: Some(message) })
                .map_err(|_| Ended::from("the edge does not read the session"))
        };
        let mut tunnels = JoinSet::new();
        let connect = async {
            send(Message::Register(Register { version: VERSION.into(), generation }))?;
            let mut inbox = self.client()?.session(ReceiverStream::new(messages)).await?.into_inner();
            let Some(Reply::Registered(registered)) = inbox.message().await?.and_then(|message| message.message) else {
                return Err(Ended::from("the edge did not register the node"));
            };
            registered.config.iter().try_for_each(|config| self.configure(config))?;
            for bulk in [false, true] {
                let attach = Frame {
                    kind: Some(Kind::Attach(Attach { session: registered.session.clone(), bulk })),
                    ..Frame::default()
                };
                let frames = link.attach(bulk).map_err(|violation| Ended(violation.to_string()))?;
                let mut inbound = self.client()?.tunnel(stream::iter([attach]).chain(frames)).await?.into_inner();
                inbound.message().await?.ok_or("the edge closed a tunnel")?;
                tunnels.spawn(carry(inbound, link.clone(), self.origins.clone()));
            }
            Ok((inbox, registered))
        };
        let (mut inbox, registered) =
            timeout(CONNECT_TIMEOUT, connect).await.map_err(|_| "the edge did not answer")??;
        send(Message::Ready(Ready { providers: self.origins.names() }))?;
        tracing::info!("the node is connected");
        told.clear();

        let mut heartbeat = interval(Duration::from_millis(registered.heartbeat_ms.max(10)));
        heartbeat.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let (wait, mut heard) = (Duration::from_millis(registered.heartbeat_wait_ms.min(86_400_000)), Instant::now());
        loop {
            tokio::select! {
                biased;
                message = inbox.message() => {
                    heard = Instant::now();
                    if let Some(Reply::Config(config)) = message?.ok_or("the edge ended the session")?.message {
                        self.configure(&config)?;
                        send(Message::Ready(Ready { providers: self.origins.names() }))?;
                    }
                }
                Some(ended) = tunnels.join_next() => return ended.unwrap_or_else(|_| Err("a tunnel failed".into())),
                _ = heartbeat.tick() => send(Message::Heartbeat(Heartbeat {}))?,
                () = sleep_until(heard + wait) => return Err("the edge fell silent".into()),
            }
        }
    }
}

/// Reads one tunnel. The requests that it began end with it.
async fn carry(mut inbound: Streaming<Frame>, link: Arc<Link>, origins: Arc<Origins>) -> Result<Infallible, Ended> {
    let mut requests = JoinSet::new();
    loop {
        let frame = inbound.message().await?.ok_or("the edge closed a tunnel")?;
        if let Some(request) =
            link.receive(frame).map_err(|violation| Ended(format!("the edge broke the protocol: {violation}")))?
        {
            while requests.try_join_next().is_some() {}
            requests.spawn(origins.clone().serve(request));
        }
    }
}
