//! One session with one edge.

use std::{convert::Infallible, sync::Arc, time::Duration};

use outrigger_dial::Failure;
use outrigger_proto::v1::{
    ConfigPush, ConfigResult, Heartbeat, NodeCommand, NodeCommandResult, NodeConfig, NodeMessage, Ready, Register,
    Registered, Signed, edge_message::Message as Reply, node_command, node_message::Message,
};
use outrigger_tunnel::Link;
use tokio::{
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep_until, timeout},
};
use tokio_stream::wrappers::ReceiverStream;

use super::{Host, Node, attach::Attacher, tunnels};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

const LONGEST_WAIT_MS: u64 = 86_400_000;

pub enum Progress {
    Ready,
    ToldToMove,
}

struct Session<H> {
    node: Arc<Node<H>>,
    link: Arc<Link>,
    outbox: mpsc::Sender<NodeMessage>,
    registered: Registered,
    /// The latest of this session, without its origins. The edge takes the heartbeat from the same one.
    config: NodeConfig,
}

pub async fn run<H: Host>(node: Arc<Node<H>>, generation: u64, report: mpsc::Sender<Progress>) -> Failure {
    let (outbox, messages) = mpsc::channel(256);
    let mut session = Session {
        node,
        link: Link::for_node(),
        outbox,
        registered: Registered::default(),
        config: NodeConfig::default(),
    };
    let Err(ended) = session.converse(generation, messages, report).await;
    session.link.close(&ended.reason);
    ended
}

impl<H: Host> Session<H> {
    fn send(&self, message: Message) -> Result<(), Failure> {
        self.outbox
            .try_send(NodeMessage { message: Some(message) })
            .map_err(|_| Failure::outage("the edge does not read the session"))
    }

    /// How often to send one, and how long to wait for the edge.
    fn heartbeat(&self) -> [Duration; 2] {
        let (config, registered) = (&self.config, &self.registered);
        [(config.heartbeat_ms, registered.heartbeat_ms), (config.heartbeat_wait_ms, registered.heartbeat_wait_ms)]
            .map(|(own, usual)| Duration::from_millis(if own > 0 { own } else { usual }.clamp(10, LONGEST_WAIT_MS)))
    }

    fn configure(&mut self, signed: &Signed) -> Result<(), Failure> {
        let config = self.node.host.configure(signed)?;
        if config.issued_at >= self.config.issued_at {
            self.config = config;
        }
        Ok(())
    }

    /// A config that cannot be verified ends the session too, since a renewal may bring the key that signed it.
    fn apply(&mut self, push: ConfigPush) -> Result<ConfigResult, Failure> {
        self.configure(&push.config.unwrap_or_default())?;
        tracing::debug!(changed = ?push.changed_paths, "applied a config");
        let needs_restart = self.node.window.get() != Some(&self.config.connection_window);
        Ok(ConfigResult {
            request_id: push.request_id,
            restart_paths: needs_restart.then(|| "connectionWindow".to_owned()).into_iter().collect(),
            error: self.node.host.faults(),
        })
    }

    async fn converse(
        &mut self,
        generation: u64,
        messages: mpsc::Receiver<NodeMessage>,
        report: mpsc::Sender<Progress>,
    ) -> Result<Infallible, Failure> {
        let mut tunnels = JoinSet::new();
        let connect = async {
            let capabilities = H::CAPABILITIES.iter().map(ToString::to_string).collect();
            self.send(Message::Register(Register {
                version: self.node.host.version().into(),
                generation,
                capabilities,
            }))?;
            let mut client = self.node.dial()?;
            let mut inbox = client.session(ReceiverStream::new(messages)).await?.into_inner();
            let Some(Reply::Registered(mut registered)) = inbox.message().await?.and_then(|message| message.message)
            else {
                return Err(Failure::other("the edge did not register the node"));
            };
            registered.config.take().iter().try_for_each(|config| self.configure(config))?;
            self.registered = registered;
            self.node.window.get_or_init(|| self.config.connection_window);
            let (node, link, session) = (self.node.clone(), self.link.clone(), self.registered.session.clone());
            let (can_retire, used) = (self.registered.bare_tunnels, Arc::default());
            tunnels.spawn(tunnels::open(Attacher { node, link, session, own: client, can_retire, used }).await?);
            Ok(inbox)
        };
        let mut inbox =
            timeout(CONNECT_TIMEOUT, connect).await.map_err(|_| Failure::outage("the edge did not answer"))??;
        let mut states = self.node.host.states();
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
                message = inbox.message() => message?.ok_or_else(|| Failure::outage("the edge ended the session"))?.message,
                Some(ended) = tunnels.join_next() => return ended.unwrap_or_else(|error| Err(Failure::other(error))),
                Ok(()) = states.changed() => {
                    states.mark_changed();
                    continue;
                }
                () = sleep_until(beat + interval) => {
                    (beat, result) = (Instant::now(), Some(Message::Heartbeat(Heartbeat {})));
                    continue;
                }
                () = sleep_until(heard + wait) => return Err(Failure::outage("the edge fell silent")),
            };
            heard = Instant::now();
            match message {
                Some(Reply::Config(push)) => result = Some(Message::ConfigResult(self.apply(push)?)),
                Some(Reply::Command(command)) => {
                    result = Some(Message::CommandResult(carry_out(command, self.node.host.version())))
                }
                Some(Reply::Move(_)) => _ = report.try_send(Progress::ToldToMove),
                _ => {}
            }
        }
    }
}

fn carry_out(NodeCommand { request_id, kind }: NodeCommand, version: &str) -> NodeCommandResult {
    let error = match kind {
        Some(node_command::Kind::Ping(_)) => String::new(),
        None => format!("an agent of version {version} does not know this command"),
    };
    NodeCommandResult { request_id, error }
}
