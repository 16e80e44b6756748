//! Carrying requests for the fleet to watch, which answers them.

use std::{sync::Arc, time::Duration};

use http::{Response, StatusCode, header::ACCEPT};
use outrigger_dial::{Backoff, explain, is_transient};
use outrigger_identity::PeerRole;
use outrigger_proto::internal::v1::{ExchangeRequest, ExchangeResponse, fleet_service_client::FleetServiceClient};
use outrigger_runtime::Credentials;
use outrigger_tunnel::{Broken, headers};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use tonic::{Status, Streaming, transport::Channel};

use super::{Answer, Call, Gateway, refusal::Refusal, reply::Reply};

/// For watch to come back.
const PATIENCE: Duration = Duration::from_secs(15);
/// For the head of a reply, which waits for a whole list.
const HEAD_TIMEOUT: Duration = Duration::from_secs(120);
const WINDOW: u32 = 1024 * 1024;
const MAX_MESSAGE_BYTES: usize = 16 * 1024 * 1024;
const MAX_IDLE: usize = 16;

/// Connections to watch. Each carries one request at a time, so that a caller who stalls holds up no other.
pub struct Watches {
    credentials: Credentials,
    address: String,
    idle: Mutex<Vec<Channel>>,
}

struct Exchange {
    first: ExchangeResponse,
    rest: Streaming<ExchangeResponse>,
    channel: Channel,
}

impl Watches {
    pub fn new(credentials: &Credentials, address: &str) -> Self {
        Self { credentials: credentials.clone(), address: address.to_owned(), idle: Mutex::default() }
    }

    async fn attempt(&self, request: ExchangeRequest) -> Result<Exchange, Status> {
        let idle = self.idle.lock().pop();
        let channel = idle.map_or_else(|| self.credentials.dial_narrow(PeerRole::Watch, &self.address, WINDOW), Ok);
        let channel = channel.map_err(|error| Status::internal(error.to_string()))?;
        let mut client = FleetServiceClient::new(channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let mut rest = client.exchange(request).await?.into_inner();
        let first = rest.message().await?.ok_or_else(|| Status::unavailable("it gave no answer"))?;
        Ok(Exchange { first, rest, channel })
    }

    /// The fleet is only read, so a request can be sent again.
    async fn ask(&self, request: &ExchangeRequest) -> Result<Exchange, Status> {
        let (deadline, mut backoff) = (Instant::now() + PATIENCE, Backoff::up_to(Duration::from_millis(500)));
        loop {
            let answer = timeout(HEAD_TIMEOUT, self.attempt(request.clone())).await;
            match answer.unwrap_or_else(|_| Err(Status::unavailable("it did not answer in time"))) {
                Err(status) if is_transient(&status) && Instant::now() < deadline => backoff.wait().await,
                answer => return answer,
            }
        }
    }

    fn give_back(&self, channel: Channel) {
        let mut idle = self.idle.lock();
        if idle.len() < MAX_IDLE {
            idle.push(channel);
        }
    }
}

impl Gateway {
    pub(super) async fn fleet(self: &Arc<Self>, call: Call, secret: String, target: String) -> Answer {
        let accept = call.parts.headers.get(ACCEPT).and_then(|accept| accept.to_str().ok()).unwrap_or_default().into();
        let mut request =
            ExchangeRequest { secret, method: call.parts.method.to_string(), target, accept, resume: String::new() };
        let mut exchange = (self.watches.ask(&request).await)
            .map_err(|status| Refusal::unavailable(format!("the fleet cannot be read now: {}", explain(&status))))?;
        let mut response = Response::new(());
        let (status, headers) = (exchange.first.status, std::mem::take(&mut exchange.first.headers));
        *response.status_mut() = StatusCode::from_u16(status as u16).unwrap_or(StatusCode::BAD_GATEWAY);
        *response.headers_mut() = headers::from_wire(headers).unwrap_or_default();

        let (watches, edge, held) = (self.watches.clone(), self.edge.clone(), (call.permit, call.share));
        let body = async_stream::stream! {
            let _held = held;
            let mut message = std::mem::take(&mut exchange.first);
            loop {
                request.resume = message.resume;
                if !message.body.is_empty() {
                    yield Ok(message.body);
                }
                // A watch that ends between two events is no error: its client goes on from the last.
                let can_end = !request.resume.is_empty();
                let next = tokio::select! {
                    next = exchange.rest.message() => next,
                    _ = edge.lifecycle.admission.withdrawn(), if can_end => return,
                };
                message = match next {
                    Ok(Some(message)) => message,
                    Ok(None) => return watches.give_back(exchange.channel),
                    Err(_) if can_end => match watches.ask(&request).await {
                        Ok(again) if again.first.status == status => {
                            exchange = again;
                            std::mem::take(&mut exchange.first)
                        }
                        _ => return,
                    },
                    Err(status) => {
                        yield Err(Broken::new(&explain(&status)));
                        return;
                    }
                };
            }
        };
        Ok(response.map(|()| Reply::Streamed(Box::pin(body))))
    }
}
