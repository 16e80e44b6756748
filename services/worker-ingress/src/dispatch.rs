//! The one stream on which this replica asks control for work.

use std::{sync::Arc, time::Duration};

use outrigger_dial::{Backoff, explain};
use outrigger_proto::internal::v1::{DispatchRequest, dispatch_service_client::DispatchServiceClient};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, transport::Channel};

use crate::registry::Registry;

pub async fn run(control: Channel, registry: Arc<Registry>) {
    let mut backoff = Backoff::up_to(Duration::from_secs(1));
    loop {
        if let Err(status) = dispatch(control.clone(), &registry, &mut backoff).await {
            tracing::debug!("no stream to control: {}", explain(&status));
        }
        registry.set_linked(false);
        backoff.wait().await;
    }
}

async fn dispatch(control: Channel, registry: &Registry, backoff: &mut Backoff) -> Result<(), Status> {
    let (requests, stream) = mpsc::channel(1);
    let mut batches = DispatchServiceClient::new(control).dispatch(ReceiverStream::new(stream)).await?.into_inner();
    backoff.connected();
    registry.set_linked(true);
    let ask = async {
        while let Ok(room) = requests.reserve().await {
            room.send(DispatchRequest { wants: registry.wants().await });
        }
    };
    let deliver = async {
        while let Some(batch) = batches.message().await? {
            registry.deliver(batch);
        }
        Ok(())
    };
    tokio::select! {
        () = ask => Ok(()),
        result = deliver => result,
    }
}
