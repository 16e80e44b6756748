//! One session with one edge, and its tunnels.

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures::{Stream, StreamExt, stream};
use outrigger_dial::explain;
use outrigger_identity::PeerRole;
use outrigger_machine::VERSION;
use outrigger_proto::v1::{
    Attach, ConfigPush, ConfigResult, Frame, Heartbeat, NodeCommand, NodeCommandResult, NodeConfig, NodeMessage, Ready,
    Register, Registered, Signed, edge_message::Message as Reply, frame::Kind, node_command, node_message::Message,
    node_service_client::NodeServiceClient,
};
use outrigger_tunnel::Link;
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinSet,
    time::{Instant, sleep_until, timeout},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status, Streaming, transport::Channel};

use super::Node;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// Behind a load balancer, a new connection may reach a replica that does not hold the session.
const TUNNEL_DIALS: usize = 12;
const LONGEST_WAIT_MS: u64 = 86_400_000;

type Client = NodeServiceClient<Channel>;

pub enum Progress {
    Ready,
    ToldToMove,
}

/// Why a session ended.
pub struct Ended(pub String);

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

struct Session {
    node: Arc<Node>,
    link: Arc<Link>,
    outbox: mpsc::Sender<NodeMessage>,
    registered: Registered,
    /// The latest of this session, without its origins. The edge takes the heartbeat from the same one.
    config: NodeConfig,
}

pub async fn run(node: Arc<Node>, generation: u64, report: mpsc::Sender<Progress>) -> Ended {
    let (outbox, messages) = mpsc::channel(256);
    let mut session = Session {
        node,
        link: Link::for_node(),
        outbox,
        registered: Registered::default(),
        config: NodeConfig::default(),
    };
    let Err(ended) = session.converse(generation, messages, report).await;
    session.link.close(&ended.0);
    ended
}

impl Session {
    fn send(&self, message: Message) -> Result<(), Ended> {
        self.outbox
            .try_send(NodeMessage { message: Some(message) })
            .map_err(|_| "the edge does not read the session".into())
    }

    fn dial(&self) -> Result<Client, Ended> {
        let window = self.node.window.get().copied().filter(|bytes| *bytes > 0);
        self.node.machine.dial(PeerRole::NodeEdge, window).map(Client::new).map_err(|error| Ended(error.to_string()))
    }

    /// How often to send one, and how long to wait for the edge.
    fn heartbeat(&self) -> [Duration; 2] {
        let (config, registered) = (&self.config, &self.registered);
        [(config.heartbeat_ms, registered.heartbeat_ms), (config.heartbeat_wait_ms, registered.heartbeat_wait_ms)]
            .map(|(own, usual)| Duration::from_millis(if own > 0 { own } else { usual }.clamp(10, LONGEST_WAIT_MS)))
    }

    /// The edge only carries a config, so one that control did not sign for this machine is refused.
    fn configure(&mut self, signed: &Signed) -> Result<(), Ended> {
        let mut config: NodeConfig =
            self.node.machine.verify(signed).map_err(|error| Ended(format!("refused a config: {error}")))?;
        if config.machine_uid != self.node.machine.uid() {
            return Err("refused a config: it is for another machine".into());
        }
        self.node.providers.set(config.issued_at, std::mem::take(&mut config.origins));
        if config.issued_at >= self.config.issued_at {
            self.config = config;
        }
        Ok(())
    }

    /// A config that cannot be verified ends the session too, since a renewal may bring the key that signed it.
    fn apply(&mut self, push: ConfigPush) -> Result<ConfigResult, Ended> {
        self.configure(&push.config.unwrap_or_default())?;
        tracing::debug!(changed = ?push.changed_paths, "applied a config");
        let needs_restart = self.node.window.get() != Some(&self.config.connection_window);
        Ok(ConfigResult {
            request_id: push.request_id,
            restart_paths: needs_restart.then(|| "connectionWindow".to_owned()).into_iter().collect(),
            error: self.node.providers.faults(),
        })
    }

    async fn open_tunnel(&self, own: Client, bulk: bool) -> Result<Streaming<Frame>, Ended> {
        let attach = Attach { session: self.registered.session.clone(), bulk };
        let attach = Frame { kind: Some(Kind::Attach(attach)), ..Frame::default() };
        let mut dials = 0..TUNNEL_DIALS;
        loop {
            let is_last = dials.next().is_none();
            let mut client = if is_last { own.clone() } else { self.dial()? };
            let (attached, frames) = oneshot::channel();
            match client.tunnel(outbound(attach.clone(), frames)).await {
                Err(status) if !is_last && matches!(status.code(), Code::Aborted | Code::Unavailable) => {}
                opened => {
                    let mut inbound = opened?.into_inner();
                    inbound.message().await?.ok_or("the edge closed a tunnel")?;
                    let _ = attached.send(self.link.attach(bulk).map_err(|violation| Ended(violation.to_string()))?);
                    return Ok(inbound);
                }
            }
        }
    }

    async fn converse(
        &mut self,
        generation: u64,
        messages: mpsc::Receiver<NodeMessage>,
        report: mpsc::Sender<Progress>,
    ) -> Result<Infallible, Ended> {
        let mut tunnels = JoinSet::new();
        let connect = async {
            self.send(Message::Register(Register { version: VERSION.into(), generation }))?;
            let mut client = self.dial()?;
            let mut inbox = client.session(ReceiverStream::new(messages)).await?.into_inner();
            let Some(Reply::Registered(mut registered)) = inbox.message().await?.and_then(|message| message.message)
            else {
                return Err(Ended::from("the edge did not register the node"));
            };
            registered.config.take().iter().try_for_each(|config| self.configure(config))?;
            self.registered = registered;
            self.node.window.get_or_init(|| self.config.connection_window);
            for bulk in [false, true] {
                tunnels.spawn(carry(
                    self.open_tunnel(client.clone(), bulk).await?,
                    self.link.clone(),
                    self.node.clone(),
                ));
            }
            Ok(inbox)
        };
        let mut inbox = timeout(CONNECT_TIMEOUT, connect).await.map_err(|_| "the edge did not answer")??;
        let mut states = self.node.providers.states();
        states.mark_changed();
        let _ = report.try_send(Progress::Ready);

        let (mut heard, mut beat, mut result) = (Instant::now(), Instant::now(), None);
        loop {
            if states.has_changed().unwrap_or_default() {
                let providers = states.borrow_and_update().values().cloned().collect();
                self.send(Message::Ready(Ready { providers }))?;
            }
            result.take().map_or(Ok(()), |result| self.send(result))?;
            let [interval, wait] = self.heartbeat();
            let message = tokio::select! {
                biased;
                message = inbox.message() => message?.ok_or("the edge ended the session")?.message,
                Some(ended) = tunnels.join_next() => return ended.unwrap_or_else(|_| Err("a tunnel failed".into())),
                Ok(()) = states.changed() => {
                    states.mark_changed();
                    continue;
                }
                () = sleep_until(beat + interval) => {
                    (beat, result) = (Instant::now(), Some(Message::Heartbeat(Heartbeat {})));
                    continue;
                }
                () = sleep_until(heard + wait) => return Err("the edge fell silent".into()),
            };
            heard = Instant::now();
            match message {
                Some(Reply::Config(push)) => result = Some(Message::ConfigResult(self.apply(push)?)),
                Some(Reply::Command(command)) => result = Some(Message::CommandResult(carry_out(command))),
                Some(Reply::Move(_)) => _ = report.try_send(Progress::ToldToMove),
                _ => {}
            }
        }
    }
}

/// A tunnel carries nothing more until the edge has taken it.
fn outbound<S: Stream<Item = Frame>>(attach: Frame, frames: oneshot::Receiver<S>) -> impl Stream<Item = Frame> {
    stream::iter([attach]).chain(stream::once(frames).flat_map(stream::iter).flatten())
}

fn carry_out(NodeCommand { request_id, kind }: NodeCommand) -> NodeCommandResult {
    let error = match kind {
        Some(node_command::Kind::Ping(_)) => String::new(),
        None => format!("an agent of version {VERSION} does not know this command"),
    };
    NodeCommandResult { request_id, error }
}

/// Reads one tunnel. The requests that it began end with it.
async fn carry(mut inbound: Streaming<Frame>, link: Arc<Link>, node: Arc<Node>) -> Result<Infallible, Ended> {
    let mut requests = JoinSet::new();
    loop {
        let frame = inbound.message().await?.ok_or("the edge closed a tunnel")?;
        if let Some(request) =
            link.receive(frame).map_err(|violation| Ended(format!("the edge broke the protocol: {violation}")))?
        {
            while requests.try_join_next().is_some() {}
            let node = node.clone();
            requests.spawn(async move { node.providers.serve(request).await });
        }
    }
}
