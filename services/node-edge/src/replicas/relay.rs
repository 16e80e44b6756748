//! Carrying another replica's requests to this one's nodes. That replica has reserved their slots.

use std::{pin::pin, sync::Arc, time::Duration};

use futures::FutureExt;
use outrigger_proto::v1::{Frame, RequestHead};
use outrigger_tunnel::{Accepted, Broken, Link, Receiver, Seen, Sender, Tunnel};
use tokio::{task::JoinSet, time::timeout};
use tonic::Streaming;

use crate::Edge;

/// How long the last bytes of a connection have to reach the node, once its caller has gone.
const LAST_BYTES: Duration = Duration::from_secs(5);

pub async fn run(edge: Arc<Edge>, link: Arc<Link>, tunnel: Tunnel, mut frames: Streaming<Frame>) {
    let mut requests = JoinSet::new();
    while let Ok(Some(frame)) = frames.message().await {
        let Ok(accepted) = tunnel.receive(frame) else { break };
        let Some(Accepted { head, body, mut reply }) = accepted else { continue };
        while requests.try_join_next().is_some() {}
        let edge = edge.clone();
        requests.spawn(async move {
            drop(carry(&edge, head, body, &mut reply).await.map_err(|broken| reply.cancel(broken)))
        });
    }
    link.close("the other replica went away");
}

async fn carry(edge: &Edge, mut head: RequestHead, body: Receiver, reply: &mut Sender) -> Result<(), Broken> {
    let gone = || Broken::new("the node has left that replica of the edge").seen(Seen::NotYet);
    let _permit = edge.lifecycle.admission.admit_even_if_stopping().map_err(|_| gone())?;
    let (machine, provider) = head.provider.split_once('/').ok_or_else(gone)?;
    let node = machine.parse().ok().and_then(|machine| edge.directory.node(machine)).ok_or_else(gone)?;
    head.provider = provider.to_owned();
    node.check_capable(&head)?;
    let (has_body, is_connection) = (!head.end, !head.upgrade.is_empty());
    let (mut sender, mut receiver) = node.link.request(head).await?;

    let (caller_left, node_left) = (reply.broken(), sender.broken());
    // If it fails, the other direction learns why.
    let mut upload = pin!(
        async {
            if has_body {
                drop(sender.pipe(body).await)
            }
        }
        .fuse()
    );
    let mut is_uploaded = false;
    let mut download = pin!(async {
        let head = receiver.response().await?;
        let (end, is_upgraded) = (head.end, head.status == 101);
        reply.respond(head).await?;
        if !end {
            reply.pipe(receiver).await?;
        }
        Ok::<_, Broken>(is_upgraded)
    });
    let (mut caller_left, mut last_call) = (pin!(caller_left), pin!(edge.last_call()));
    let is_half_open = loop {
        tokio::select! {
            biased;
            () = &mut upload, if !is_uploaded => is_uploaded = true,
            () = &mut caller_left => {
                if is_connection && !is_uploaded {
                    let _ = timeout(LAST_BYTES, upload).await;
                }
                return Ok(());
            }
            is_upgraded = &mut download => break is_upgraded? && !is_uploaded,
            () = &mut last_call, if is_connection => return Err(Broken::new("the edge is stopping")),
        }
    };
    if is_half_open {
        tokio::select! {
            () = upload => {}
            () = node_left => {}
            () = last_call => {}
        }
    }
    Ok(())
}
