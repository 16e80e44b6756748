//! The stream on which an ingress asks for work.

use std::sync::atomic::{AtomicU64, Ordering};

use outrigger_proto::internal::v1::{DispatchRequest, DispatchResponse, dispatch_service_server::DispatchService};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::Api;

/// An ingress that falls this many batches behind loses its stream.
const BACKLOG: usize = 16_384;

#[tonic::async_trait]
impl DispatchService for Api {
    type DispatchStream = ReceiverStream<Result<DispatchResponse, Status>>;

    async fn dispatch(
        &self,
        request: Request<Streaming<DispatchRequest>>,
    ) -> Result<Response<Self::DispatchStream>, Status> {
        static STREAMS: AtomicU64 = AtomicU64::new(0);
        let (stream, placer, mut requests) =
            (STREAMS.fetch_add(1, Ordering::Relaxed), self.placer.clone(), request.into_inner());
        let (outlet, batches) = mpsc::channel(BACKLOG);
        placer.attach(stream, outlet);
        let admission = self.context.lifecycle.admission.clone();
        self.context.lifecycle.tasks.spawn(async move {
            let read = async {
                while let Ok(Some(request)) = requests.message().await {
                    placer.want(stream, request.wants);
                }
            };
            tokio::select! {
                () = read => {}
                _ = admission.withdrawn() => {}
            }
            placer.detach(stream);
        });
        Ok(Response::new(ReceiverStream::new(batches)))
    }
}
