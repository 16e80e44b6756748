//! One connection to the ingress.

use std::time::Duration;

use bytes::BytesMut;
use outrigger_dial::Failure;
use outrigger_identity::PeerRole;
use outrigger_machine::Machine;
use outrigger_proto::v1::{
    Assignment, Batch, Demand, EnrolRequest, Hello, IngressMessage, Offer, Signed, WorkerMessage,
    ingress_message::Message as Reply, worker_message::Message, worker_service_client::WorkerServiceClient,
};
use prost::Message as _;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Status, Streaming};

use crate::offers::Offers;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_BATCH_BYTES: usize = 8 * 1024 * 1024;

pub struct Session {
    /// It holds a hello, a few reports, and one demand for each change.
    outbox: mpsc::UnboundedSender<WorkerMessage>,
    pub inbox: Streaming<IngressMessage>,
    pub message_limit: usize,
    offers: Offers,
    parts: BytesMut,
    /// How many assignments it has had.
    received: u64,
    demanded: Demand,
}

impl Session {
    pub async fn open(machine: &Machine) -> Result<Self, Failure> {
        let mut client = WorkerServiceClient::new(machine.dial(PeerRole::WorkerIngress, None).map_err(Failure::other)?);
        let open = async {
            // Doing so again is harmless, and a restored database may have forgotten it.
            client.enrol(EnrolRequest { credential: machine.worker_credential().to_owned() }).await?;
            Self::try_open(client, machine).await
        };
        let opened = tokio::time::timeout(CONNECT_TIMEOUT, open).await;
        Ok(opened.map_err(|_| Failure::outage("the ingress did not answer"))??)
    }

    async fn try_open(
        mut client: WorkerServiceClient<tonic::transport::Channel>,
        machine: &Machine,
    ) -> Result<Self, Status> {
        let (outbox, messages) = mpsc::unbounded_channel();
        let mut request = Request::new(UnboundedReceiverStream::new(messages));
        let credential = format!("Bearer {}", machine.worker_credential()).parse();
        request
            .metadata_mut()
            .insert("authorization", credential.map_err(|_| Status::internal("the worker's credential is damaged"))?);
        let mut inbox = client.session(request).await?.into_inner();
        let Some(Reply::Welcome(welcome)) = inbox.message().await?.and_then(|message| message.message) else {
            return Err(Status::internal("the ingress sent no Welcome"));
        };
        let message_limit = (welcome.message_limit as usize).max(1024);
        Ok(Self {
            outbox,
            inbox,
            message_limit,
            offers: Offers::new(machine.uid()),
            parts: BytesMut::new(),
            received: 0,
            demanded: Demand::default(),
        })
    }

    /// A failure shows on the inbox.
    pub fn send(&self, message: Message) {
        let _ = self.outbox.send(WorkerMessage { message: Some(message) });
    }

    /// In as many parts as the message limit asks for.
    pub fn hello(&self, mut whole: Hello) {
        let (mut handlers, mut held) = (std::mem::take(&mut whole.handlers), std::mem::take(&mut whole.held));
        let mut part = whole;
        loop {
            // Each part ends with room for the longest handler's name.
            let mut bytes = part.encoded_len() + 400;
            while bytes < self.message_limit && (!handlers.is_empty() || !held.is_empty()) {
                if let Some(name) = handlers.pop() {
                    bytes += name.len() + 4;
                    part.handlers.push(name);
                } else {
                    bytes += 40;
                    part.held.extend(held.pop());
                }
            }
            part.more = !handlers.is_empty() || !held.is_empty();
            let more = part.more;
            self.send(Message::Hello(std::mem::take(&mut part)));
            if !more {
                return;
            }
        }
    }

    /// Tells the ingress of free slots and of a new challenge, if either is news.
    pub fn demand(&mut self, free: u64, now: Duration) {
        let demand =
            Demand { limit: self.demanded.limit.max(self.received + free), challenge: self.offers.challenge(now) };
        if demand != self.demanded {
            self.demanded = demand.clone();
            self.send(Message::Demand(demand));
        }
    }

    /// Shows that the worker lives, with a message that changes nothing.
    pub fn answer(&self) {
        self.send(Message::Demand(self.demanded.clone()));
    }

    /// The assignments of a batch, once it is whole and can be believed.
    pub fn offer(&mut self, machine: &Machine, offer: Offer, now: Duration) -> Result<Vec<Assignment>, String> {
        let refused = |why: &dyn std::fmt::Display| format!("refused a batch of work: {why}");
        if self.parts.len() + offer.part.len() > MAX_BATCH_BYTES {
            return Err(refused(&"it is too large"));
        }
        self.parts.extend_from_slice(&offer.part);
        if offer.signature.is_empty() {
            return Ok(Vec::new());
        }
        let signed = Signed { payload: std::mem::take(&mut self.parts).freeze(), signature: offer.signature };
        let batch: Batch = machine.verify(&signed).map_err(|error| refused(&error))?;
        self.offers.admit(&batch, now).map_err(|why| refused(&why))?;
        self.received += batch.assignments.len() as u64;
        if self.received > self.demanded.limit {
            return Err(refused(&"it holds more than was asked for"));
        }
        Ok(batch.assignments)
    }
}
