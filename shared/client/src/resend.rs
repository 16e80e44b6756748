//! Sending a call again that no server has taken, so that the restart of one replica fails none.

use std::{
    error::Error,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use futures::future::BoxFuture;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use outrigger_dial::Backoff;
use outrigger_proto::Reason;
use tonic::{Status, body::Body, transport::Channel};
use tower::{BoxError, Service, ServiceExt};

/// Time for a load balancer to notice.
const PATIENCE: Duration = Duration::from_secs(1);

/// For calls with one request.
#[derive(Clone)]
pub struct Resending(pub Channel);

fn was_not_taken(result: &Result<Response<Body>, tonic::transport::Error>) -> bool {
    match result {
        Ok(response) => Status::from_header_map(response.headers())
            .is_some_and(|status| Reason::of(&status) == Some(Reason::Stopping)),
        Err(error) => std::iter::successors(error.source(), |cause| (*cause).source()).any(|cause| {
            cause.is::<tonic::ConnectError>() || cause.downcast_ref().is_some_and(hyper::Error::is_canceled)
        }),
    }
}

impl Service<Request<Body>> for Resending {
    type Response = Response<Body>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Response<Body>, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let (channel, (head, body)) = (self.0.clone(), request.into_parts());
        Box::pin(async move {
            let (body, began, mut backoff) =
                (body.collect().await?.to_bytes(), Instant::now(), Backoff::up_to(PATIENCE / 4));
            loop {
                let result = channel
                    .clone()
                    .oneshot(Request::from_parts(head.clone(), Body::new(Full::new(body.clone()))))
                    .await;
                if !was_not_taken(&result) || began.elapsed() > PATIENCE {
                    return Ok(result?);
                }
                backoff.wait().await;
            }
        })
    }
}
