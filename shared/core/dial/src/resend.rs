//! Sending a call again that no server has taken, so that the restart of one replica fails none.

use std::{
    error::Error,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use futures::future::BoxFuture;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use outrigger_proto::Reason;
use tonic::{Status, body::Body, transport::Channel};
use tower::{BoxError, Service, ServiceExt};

use crate::Backoff;

/// Time for a load balancer to notice.
const PATIENCE: Duration = Duration::from_secs(1);

/// For calls with one request.
#[derive(Clone)]
pub struct Resending(pub Channel);

/// A call that crossed the server's GOAWAY. One that the server had taken fails otherwise, when the connection closes.
fn came_too_late(error: &h2::Error) -> bool {
    error.is_remote() && error.is_go_away() && error.reason() == Some(h2::Reason::NO_ERROR)
}

fn was_not_taken(result: &Result<Response<Body>, tonic::transport::Error>) -> bool {
    match result {
        Ok(response) => Status::from_header_map(response.headers())
            .is_some_and(|status| Reason::of(&status) == Some(Reason::Stopping)),
        Err(error) => std::iter::successors(error.source(), |cause| (*cause).source()).any(|cause| {
            cause.is::<tonic::ConnectError>()
                || cause.downcast_ref().is_some_and(hyper::Error::is_canceled)
                || cause.downcast_ref().is_some_and(came_too_late)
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

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpListener,
    };
    use tonic::transport::Endpoint;

    use super::*;

    const CALL: &[u8] = b"the call";

    /// Whether a call is answered, if the server's first connection reads it and then goes away after this stream.
    async fn is_answered(last_stream: u8) -> bool {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let channel = Endpoint::from_shared(format!("http://{}", listener.local_addr().unwrap())).unwrap();
        tokio::spawn(async move {
            let (mut first, mut read) = (listener.accept().await.unwrap().0, Vec::new());
            while !read.windows(CALL.len()).any(|bytes| bytes == CALL) {
                first.read_buf(&mut read).await.unwrap();
            }
            let settings = [0, 0, 0, 4, 0, 0, 0, 0, 0];
            let go_away = [0, 0, 8, 7, 0, 0, 0, 0, 0, 0, 0, 0, last_stream, 0, 0, 0, 0];
            first.write_all(&[&settings[..], &go_away].concat()).await.unwrap();
            first.shutdown().await.unwrap();

            let mut second = h2::server::handshake(listener.accept().await.unwrap().0).await.unwrap();
            while let Some(Ok((_, mut reply))) = second.accept().await {
                reply.send_response(Response::new(()), true).unwrap();
            }
        });
        Resending(channel.connect_lazy()).oneshot(Request::new(Body::new(Full::from(CALL)))).await.is_ok()
    }

    #[tokio::test]
    async fn a_call_that_crosses_a_goaway_is_sent_again_and_one_that_was_taken_is_not() {
        assert!(is_answered(0).await);
        assert!(!is_answered(1).await);
    }
}
