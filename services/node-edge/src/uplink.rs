//! The edge's stream to control.

use std::{sync::Arc, time::Duration};

use outrigger_dial::{Backoff, explain};
use outrigger_proto::internal::v1::{LinkRequest, edge_service_client::EdgeServiceClient, link_response::Message};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, transport::Channel};

use crate::directory::Directory;

pub async fn run(control: Channel, directory: Arc<Directory>, projects: watch::Sender<Option<Vec<String>>>) {
    let mut backoff = Backoff::up_to(Duration::from_secs(1));
    loop {
        if let Err(status) = link(control.clone(), &directory, &projects, &mut backoff).await {
            tracing::debug!("no stream to control: {}", explain(&status));
        }
        backoff.wait().await;
    }
}

async fn link(
    control: Channel,
    directory: &Directory,
    projects: &watch::Sender<Option<Vec<String>>>,
    backoff: &mut Backoff,
) -> Result<(), Status> {
    let (requests, stream) = mpsc::channel(1);
    let mut responses = EdgeServiceClient::new(control).link(ReceiverStream::new(stream)).await?.into_inner();
    backoff.connected();
    directory.retell();
    let tell = async {
        while let Ok(room) = requests.reserve().await {
            room.send(LinkRequest { nodes: directory.news().await });
        }
    };
    let hear = async {
        while let Some(response) = responses.message().await? {
            match response.message {
                Some(Message::Projects(listed)) => _ = projects.send_replace(Some(listed.names)),
                Some(Message::Config(config)) => {
                    if let Some(node) = config.machine_uid.parse().ok().and_then(|machine| directory.node(machine)) {
                        node.config.send_replace(config.config);
                    }
                }
                None => {}
            }
        }
        Ok(())
    };
    tokio::select! {
        () = tell => Ok(()),
        result = hear => result,
    }
}
