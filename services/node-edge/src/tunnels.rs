//! The tunnels of nodes' sessions: streams of gRPC, and connections of bare TLS.

use std::sync::Arc;

use futures::{StreamExt, stream};
use outrigger_dial::{Secured, explain};
use outrigger_identity::{Peer, PeerRole};
use outrigger_proto::{
    Reason,
    v1::{Attach, Frame, Refusal, frame::Kind},
};
use outrigger_runtime::grpc::{Replies, unauthenticated};
use outrigger_tunnel::{Bare, Class, Fault, Frames, Tunnel};
use tokio::time::timeout;
use tonic::{Code, Status, Streaming};
use uuid::Uuid;

use crate::{
    Edge,
    node::{Cause, End, Node},
    session::{FIRST_MESSAGE, first},
};

struct Attached {
    node: Arc<Node>,
    tunnel: Tunnel,
    frames: Frames,
    silence_ms: u64,
}

fn attach(edge: &Edge, machine: Uuid, first: Option<Frame>) -> Result<Attached, Status> {
    let Some(Kind::Attach(attach)) = first.and_then(|frame| frame.kind) else {
        return Err(Reason::Invalid.status("a tunnel starts with Attach"));
    };
    let node = edge.directory.node(machine).filter(|node| node.session[..] == attach.session);
    let node = node.ok_or_else(|| Reason::Superseded.status("that is not this machine's session"))?;
    let attached = node.link.attach(Class::of(attach.bulk));
    let (tunnel, frames) = attached.map_err(|violation| Reason::Invalid.status(violation.to_string()))?;
    Ok(Attached { node, tunnel, frames, silence_ms: attach.silence_ms })
}

fn frame(kind: Kind) -> Frame {
    Frame { kind: Some(kind), ..Frame::default() }
}

fn broke(why: impl std::fmt::Display) -> End {
    Cause::Broken.with(format!("a tunnel broke: {why}"))
}

/// A session and its tunnel end together, unless the tunnel was retired.
async fn beside_session(node: &Node, carry: impl Future<Output = Result<(), End>>) {
    tokio::select! {
        biased;
        carried = carry => carried.unwrap_or_else(|end| node.end(end)),
        _ = node.ended() => {}
    }
}

pub async fn over_grpc(edge: &Edge, machine: Uuid, mut inbound: Streaming<Frame>) -> Result<Replies<Frame>, Status> {
    let Attached { node, tunnel, frames, .. } = attach(edge, machine, first(&mut inbound).await?)?;
    edge.lifecycle.tasks.spawn(async move {
        let read = async {
            while let Some(frame) = inbound.message().await.map_err(|status| broke(explain(&status)))? {
                tunnel.receive(frame).map_err(|violation| Cause::Violation.with(violation.to_string()))?;
            }
            if tunnel.is_retired() { Ok(()) } else { Err(Cause::Closed.with("it closed a tunnel")) }
        };
        beside_session(&node, read).await;
    });
    Ok(Box::pin(stream::iter([frame(Kind::Attach(Attach::default()))]).chain(frames).map(Ok)))
}

pub async fn over_tls(edge: Arc<Edge>, peer: Peer, stream: Secured) {
    let (bare, timeouts) = (Bare::new(stream), edge.lifecycle.timeouts);
    let Ok(Ok(first)) = timeout(FIRST_MESSAGE, bare.receive()).await else { return };
    let attached = match PeerRole::NODES.contains(&peer.role) && !edge.access.is_revoked(&peer.uid.to_string()) {
        true => attach(&edge, peer.uid, first),
        false => Err(unauthenticated()),
    };
    let Attached { node, tunnel, frames, silence_ms } = match attached {
        Ok(attached) => attached,
        Err(status) => {
            let refusal = Refusal { reason: status.message().into(), busy: status.code() == Code::Aborted };
            return drop(timeout(FIRST_MESSAGE, bare.send([frame(Kind::Refusal(refusal))])).await);
        }
    };
    let carry = async {
        let answer = Attach { silence_ms: timeouts.get().as_millis() as u64, ..Attach::default() };
        bare.send([frame(Kind::Attach(answer))]).await.map_err(broke)?;
        bare.carry((&tunnel, frames), (timeouts, silence_ms), drop).await.map_err(|fault| match fault {
            Fault::Violation(violation) => Cause::Violation.with(violation.to_string()),
            other => broke(other),
        })
    };
    beside_session(&node, carry).await;
}
