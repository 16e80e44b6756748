//! The node protocol: sessions and their tunnels.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use outrigger_access::Access;
use outrigger_dial::explain;
use outrigger_proto::{
    Reason,
    v1::{
        Attach, EdgeMessage, Frame, Heartbeat, NodeMessage, Registered, edge_message::Message as Reply, frame::Kind,
        node_message::Message, node_service_server::NodeService,
    },
};
use outrigger_runtime::{
    Counted, Tasks,
    grpc::{self, Replies, unauthenticated},
};
use prometheus_client::metrics::gauge::Gauge;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until, timeout},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};
use uuid::Uuid;

use crate::{config, directory::Directory, node::Node};

const FIRST_MESSAGE: Duration = Duration::from_secs(10);
/// For word of a machine that has only just joined, and for its config.
const CONTROL_PATIENCE: Duration = Duration::from_secs(2);

pub struct Nodes {
    pub tasks: Tasks,
    pub access: Access,
    pub directory: Arc<Directory>,
    pub heartbeat: config::Heartbeat,
    pub sessions: Gauge,
}

type Outbox = mpsc::Sender<Result<EdgeMessage, Status>>;

impl Nodes {
    fn machine<T>(&self, request: &Request<T>) -> Result<Uuid, Status> {
        Some(grpc::peer(request)?.uid)
            .filter(|uid| !self.access.is_revoked(&uid.to_string()))
            .ok_or_else(unauthenticated)
    }
}

async fn first<T>(inbound: &mut Streaming<T>) -> Result<Option<T>, Status> {
    timeout(FIRST_MESSAGE, inbound.message()).await.unwrap_or(Ok(None))
}

#[tonic::async_trait]
impl NodeService for Nodes {
    type SessionStream = ReceiverStream<Result<EdgeMessage, Status>>;

    async fn session(&self, request: Request<Streaming<NodeMessage>>) -> Result<Response<Self::SessionStream>, Status> {
        let (machine, mut inbound) = (self.machine(&request)?, request.into_inner());
        let Some(Message::Register(register)) = first(&mut inbound).await?.and_then(|message| message.message) else {
            return Err(Reason::Invalid.status("a session starts with Register"));
        };
        let known = timeout(CONTROL_PATIENCE, self.directory.machine(machine)).await;
        let (project, name) =
            known.map_err(|_| Reason::ControlUnavailable.status("the edge has not heard of this machine yet"))?;

        let node = Node::new(machine, register);
        self.directory.connect(&node, project.clone());
        tracing::info!(machine = name, project, "a node connected");
        let (outbox, replies) = mpsc::channel(16);
        let (access, directory, heartbeat) = (self.access.clone(), self.directory.clone(), self.heartbeat);
        let counted = Counted::on(&self.sessions);
        self.tasks.spawn(async move {
            let (uid, _counted) = (machine.to_string(), counted);
            let uid = [uid.as_str()];
            let reason = tokio::select! {
                Err(reason) = converse(&node, &directory, heartbeat, inbound, &outbox) => reason,
                () = access.revoked(&uid) => "it was revoked".to_owned(),
                reason = node.ended() => reason,
            };
            tracing::info!(machine = name, project, reason, "a node disconnected");
            directory.disconnect(&node, reason.clone());
            node.end(&reason);
            let _ = outbox.try_send(Err(Reason::Superseded.status(reason)));
        });
        Ok(Response::new(ReceiverStream::new(replies)))
    }

    type TunnelStream = Replies<Frame>;

    async fn tunnel(&self, request: Request<Streaming<Frame>>) -> Result<Response<Self::TunnelStream>, Status> {
        let (machine, mut inbound) = (self.machine(&request)?, request.into_inner());
        let Some(Kind::Attach(attach)) = first(&mut inbound).await?.and_then(|frame| frame.kind) else {
            return Err(Reason::Invalid.status("a tunnel starts with Attach"));
        };
        let node = self.directory.node(machine).filter(|node| node.session[..] == attach.session);
        let node = node.ok_or_else(|| Reason::Superseded.status("that is not this machine's session"))?;
        let frames =
            node.link.attach(attach.bulk).map_err(|violation| Reason::Invalid.status(violation.to_string()))?;

        let own = node.clone();
        self.tasks.spawn(async move {
            let read = async {
                while let Some(frame) =
                    inbound.message().await.map_err(|status| format!("a tunnel broke: {}", explain(&status)))?
                {
                    own.link.receive(frame).map_err(|violation| violation.to_string())?;
                }
                Err::<std::convert::Infallible, _>("a tunnel closed".to_owned())
            };
            tokio::select! {
                Err(reason) = read => own.end(&reason),
                _ = own.ended() => {}
            }
        });
        let attached = Frame { kind: Some(Kind::Attach(Attach::default())), ..Frame::default() };
        Ok(Response::new(Box::pin(stream::iter([attached]).chain(frames).map(Ok))))
    }
}

/// Runs until the session fails, and gives the reason.
async fn converse(
    node: &Arc<Node>,
    directory: &Directory,
    heartbeat: config::Heartbeat,
    mut inbound: Streaming<NodeMessage>,
    outbox: &Outbox,
) -> Result<std::convert::Infallible, String> {
    let send = |reply| {
        outbox.try_send(Ok(EdgeMessage { message: Some(reply) })).map_err(|_| "it does not read its session".to_owned())
    };
    let mut configs = node.config.subscribe();
    let _ = timeout(CONTROL_PATIENCE, configs.wait_for(Option::is_some)).await;
    let config = configs.borrow_and_update().clone();
    let session = node.session.to_vec().into();
    send(Reply::Registered(Registered {
        session,
        config,
        heartbeat_ms: heartbeat.interval.millis(),
        heartbeat_wait_ms: heartbeat.wait.millis(),
    }))?;

    let mut heard = Instant::now();
    loop {
        let message = tokio::select! {
            biased;
            message = inbound.message() => message.map_err(|status| format!("its connection broke: {}", explain(&status)))?,
            _ = configs.changed() => {
                let config = configs.borrow_and_update().clone();
                send(Reply::Config(config.unwrap_or_default()))?;
                continue;
            }
            () = sleep_until(heard + heartbeat.wait.get()) => return Err(format!("it was silent for {}", heartbeat.wait)),
        };
        heard = Instant::now();
        match message.ok_or("it closed its session")?.message {
            Some(Message::Ready(ready)) => directory.ready(node, ready.providers),
            Some(Message::Heartbeat(_)) => send(Reply::Heartbeat(Heartbeat {}))?,
            Some(Message::Register(_)) => return Err("it registered twice".into()),
            // From a newer node.
            None => {}
        }
    }
}
