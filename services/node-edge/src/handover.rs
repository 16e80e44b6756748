//! How a replica stops without failing a request.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use outrigger_proto::v1::{Move, edge_message::Message};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::{
    Edge,
    node::{Cause, Stage},
};

const TIME_TO_MOVE: Duration = Duration::from_secs(5);

/// Runs once `/readyz` fails, and before the drain. The nodes' sessions here serve until that has ended.
pub async fn run(edge: Arc<Edge>, linger: Duration, gateway: CancellationToken) {
    let nodes = edge.directory.begin_to_stop();
    let tell = join_all(nodes.iter().map(async |node| {
        edge.records.event(node, Some(&Cause::Moved.with("its edge is stopping")));
        node.reached(Stage::Registered).await;
        drop(node.send(Message::Move(Move {})));
    }));
    let wait = async {
        sleep(linger).await;
        gateway.cancel();
        drop(timeout(TIME_TO_MOVE, edge.directory.vacated()).await);
    };
    tokio::select! {
        biased;
        () = async { drop(tell.await); std::future::pending().await } => {}
        () = wait => {}
    }
    edge.directory.retired.cancel();
}
