//! One session's tunnels, and the requests on them.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::AtomicUsize},
};

use futures::{Stream, stream::poll_fn};
use outrigger_proto::v1::{Frame, RequestHead, frame::Kind};
use parking_lot::{Mutex, RwLock};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::{
    Broken, Receiver, Seen, Sender, Violation,
    exchange::{self, Exchange},
};

pub const MAX_TUNNELS: usize = 8;
/// How far the windows of a session's requests may grow, all together.
const WINDOW_BUDGET: usize = 32 * 1024 * 1024;
/// How much may wait for one tunnel. Credit alone does not bound that, since the other side gives it.
const OUTLET_BYTES: usize = 1024 * 1024;
const MAX_REQUESTS: usize = 8192;

#[derive(Clone)]
pub(crate) struct Outlet {
    pub frames: mpsc::UnboundedSender<(Frame, Option<OwnedSemaphorePermit>)>,
    pub room: Arc<Semaphore>,
}

#[derive(Default)]
struct Requests {
    open: HashMap<u64, Arc<Exchange>>,
    /// The last that this side opened. It stays 0 on a node.
    last: u64,
    closed: Option<Broken>,
}

pub struct Link {
    /// Whether this side opens the requests.
    is_edge: bool,
    /// For small requests, and for large bodies.
    outlets: RwLock<[Vec<Outlet>; 2]>,
    requests: Mutex<Requests>,
    pub(crate) budget: AtomicUsize,
}

/// A request that has reached a node.
pub struct Accepted {
    pub head: RequestHead,
    pub body: Receiver,
    pub reply: Sender,
}

impl Link {
    pub fn for_edge() -> Arc<Self> {
        Self::new(true)
    }

    pub fn for_node() -> Arc<Self> {
        Self::new(false)
    }

    fn new(is_edge: bool) -> Arc<Self> {
        Arc::new(Self { is_edge, outlets: RwLock::default(), requests: Mutex::default(), budget: WINDOW_BUDGET.into() })
    }

    /// Adds a tunnel, and gives the frames to send on it.
    pub fn attach(&self, bulk: bool) -> Result<impl Stream<Item = Frame> + use<>, Violation> {
        let mut outlets = self.outlets.write();
        if outlets.iter().flatten().count() >= MAX_TUNNELS {
            return Err(Violation("more than 8 tunnels"));
        }
        let (frames, mut queue) = mpsc::unbounded_channel();
        outlets[usize::from(bulk)].push(Outlet { frames, room: Arc::new(Semaphore::new(OUTLET_BYTES)) });
        Ok(poll_fn(move |context| queue.poll_recv(context).map(|queued| queued.map(|(frame, _room)| frame))))
    }

    pub(crate) fn outlet(&self, request: u64, bulk: bool) -> Option<Outlet> {
        let choice = &self.outlets.read()[usize::from(bulk)];
        Some(choice[(request as usize).checked_rem(choice.len())?].clone())
    }

    /// Starts a request. If that fails, nothing of it has left.
    pub async fn request(self: &Arc<Self>, head: RequestHead) -> Result<(Sender, Receiver), Broken> {
        let unseen = |broken: Broken| broken.seen(Seen::NotYet);
        let (mut sender, receiver) = self.open().map_err(unseen)?;
        sender.request(head).await.map_err(unseen)?;
        Ok((sender, receiver))
    }

    pub(crate) fn open(self: &Arc<Self>) -> Result<(Sender, Receiver), Broken> {
        self.insert(None)
    }

    fn insert(self: &Arc<Self>, given: Option<u64>) -> Result<(Sender, Receiver), Broken> {
        let mut requests = self.requests.lock();
        if let Some(closed) = &requests.closed {
            return Err(closed.clone());
        }
        if self.is_edge && requests.open.len() >= MAX_REQUESTS {
            return Err(Broken::new("the node has too many requests in flight"));
        }
        let id = given.unwrap_or(requests.last + 1);
        let outlet = self
            .outlet(id, false)
            .or_else(|| self.outlet(id, true))
            .ok_or_else(|| Broken::new("the node has no tunnel"))?;
        requests.last += u64::from(given.is_none());
        let exchange = Arc::new(Exchange::default());
        requests.open.insert(id, exchange.clone());
        Ok(exchange::halves(self.clone(), id, exchange, outlet))
    }

    pub(crate) fn forget(&self, request: u64) {
        self.requests.lock().open.remove(&request);
    }

    pub fn in_flight(&self) -> usize {
        self.requests.lock().open.len()
    }

    /// Takes a frame from any tunnel. It never waits.
    pub fn receive(self: &Arc<Self>, frame: Frame) -> Result<Option<Accepted>, Violation> {
        let (exchange, last) = {
            let requests = self.requests.lock();
            (requests.open.get(&frame.request).cloned(), requests.last)
        };
        match (frame.kind, exchange) {
            // From a newer peer.
            (None, _) => Ok(None),
            (Some(Kind::Attach(_)), _) => Err(Violation("Attach twice")),
            (Some(Kind::RequestHead(_)), _) if self.is_edge => Err(Violation("a request")),
            (Some(Kind::RequestHead(head)), None) => {
                let Ok((reply, mut body)) = self.insert(Some(frame.request)) else { return Ok(None) };
                body.begin(head.end);
                Ok(Some(Accepted { head, body, reply }))
            }
            (Some(kind), Some(exchange)) => exchange.receive(frame.sequence, kind).map(|()| None),
            (Some(_), None) if self.is_edge && !(1..=last).contains(&frame.request) => {
                Err(Violation("a frame for a request that it was never given"))
            }
            // The request has ended, and this was on its way.
            (Some(_), None) => Ok(None),
        }
    }

    /// Breaks every request, now and later.
    pub fn close(&self, reason: &str) {
        let (broken, open) = {
            let mut requests = self.requests.lock();
            (requests.closed.get_or_insert_with(|| Broken::new(reason)).clone(), std::mem::take(&mut requests.open))
        };
        open.values().for_each(|exchange| exchange.break_off(&broken));
        for outlet in std::mem::take(&mut *self.outlets.write()).iter().flatten() {
            outlet.room.close();
        }
    }
}
