//! One session's tunnels, and the requests on them.

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

use outrigger_proto::v1::{Frame, RequestHead, Retire, frame::Kind};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::{
    Broken, Class, Frames, Receiver, Seen, Sender, Violation,
    exchange::{self, Exchange},
    outlets::{Outlet, Outlets},
};

/// How far the windows of a session's requests may grow, all together.
const WINDOW_BUDGET: usize = 32 * 1024 * 1024;
const MAX_REQUESTS: usize = 8192;
/// The most tunnels of one class that loss asks for.
const MAX_WANTED: usize = 16;
/// More would take more than a fair share of a link that is merely full.
const TUNNELS_A_BODY: usize = 2;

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
    pub(crate) outlets: Mutex<Outlets>,
    requests: Mutex<Requests>,
    pub(crate) budget: AtomicUsize,
    /// How many large bodies this side is sending.
    pub(crate) bodies: AtomicUsize,
    /// On a node: how many tunnels of each class either side has asked for, and word that one has.
    wanted: [AtomicUsize; 2],
    wants: Notify,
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
        Arc::new(Self {
            is_edge,
            outlets: Mutex::default(),
            requests: Mutex::default(),
            budget: WINDOW_BUDGET.into(),
            bodies: 0.into(),
            wanted: Default::default(),
            wants: Notify::new(),
        })
    }

    /// Adds a tunnel, and gives the frames to send on it.
    pub fn attach(self: &Arc<Self>, class: Class) -> Result<(Tunnel, Frames), Violation> {
        let (outlet, frames) = self.outlets.lock().add(class)?;
        Ok((Tunnel { link: self.clone(), class, outlet: Arc::downgrade(&outlet), is_retired: false.into() }, frames))
    }

    /// Whether it can take no other tunnel.
    pub fn is_full(&self) -> bool {
        self.outlets.lock().is_full()
    }

    /// Waits until packets are lost. Gives how many tunnels of each class the load could use, or 0.
    pub async fn wanted(&self) -> [usize; 2] {
        self.wants.notified().await;
        self.wanted.each_ref().map(|count| count.swap(0, Relaxed))
    }

    fn want(&self, class: Class, count: usize) {
        self.wanted[class as usize].fetch_max(count.min(MAX_WANTED), Relaxed);
        self.wants.notify_one();
    }

    /// Starts a request. If that fails, nothing of it has left.
    pub async fn request(self: &Arc<Self>, head: RequestHead) -> Result<(Sender, Receiver), Broken> {
        let unseen = |broken: Broken| broken.seen(Seen::NotYet);
        let (mut sender, receiver) = self.open().map_err(unseen)?;
        sender.request(head).await.map_err(unseen)?;
        Ok((sender, receiver))
    }

    pub(crate) fn open(self: &Arc<Self>) -> Result<(Sender, Receiver), Broken> {
        self.insert(None, None)
    }

    fn insert(self: &Arc<Self>, given: Option<u64>, home: Option<Arc<Outlet>>) -> Result<(Sender, Receiver), Broken> {
        let mut requests = self.requests.lock();
        if let Some(closed) = &requests.closed {
            return Err(closed.clone());
        }
        if self.is_edge && requests.open.len() >= MAX_REQUESTS {
            return Err(Broken::new("the node has too many requests in flight"));
        }
        let id = given.unwrap_or(requests.last + 1);
        let outlet = home.or_else(|| self.outlets.lock().for_request());
        let outlet = outlet.ok_or_else(|| Broken::new("the node has no tunnel"))?;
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

    fn receive(self: &Arc<Self>, frame: Frame, tunnel: &Weak<Outlet>) -> Result<Option<Accepted>, Violation> {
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
                let Ok((reply, mut body)) = self.insert(Some(frame.request), tunnel.upgrade()) else { return Ok(None) };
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
        self.outlets.lock().close();
    }
}

/// The receiving end of one tunnel.
pub struct Tunnel {
    link: Arc<Link>,
    pub class: Class,
    outlet: Weak<Outlet>,
    is_retired: AtomicBool,
}

impl Tunnel {
    /// Takes a frame. It never waits. The reply to a request takes the tunnel that the request came on.
    pub fn receive(&self, frame: Frame) -> Result<Option<Accepted>, Violation> {
        match (&frame.kind, self.link.is_edge) {
            (Some(Kind::Retire(_)), true) => self.withdraw(),
            (Some(Kind::TunnelsWanted(count)), false) => self.link.want(self.class, *count as usize),
            (Some(Kind::Retire(_) | Kind::TunnelsWanted(_)), _) => return Err(Violation("the other side's frame")),
            _ => return self.link.receive(frame, &self.outlet),
        }
        Ok(None)
    }

    fn withdraw(&self) {
        self.is_retired.store(true, Relaxed);
        self.outlet.upgrade().inspect(|outlet| self.link.outlets.lock().retire(outlet));
    }

    pub(crate) fn signal(&self, kind: Option<Kind>) {
        self.outlet.upgrade().inspect(|outlet| outlet.signal(0, kind));
    }

    /// For a node. The tunnel ends once the requests that are on it have.
    pub fn retire(&self) {
        self.signal(Some(Kind::Retire(Retire {})));
        self.withdraw();
    }

    /// Whether it may end without its session.
    pub fn is_retired(&self) -> bool {
        self.is_retired.load(Relaxed)
    }

    /// Whether other requests may have frames for it in a moment.
    pub(crate) fn is_busy(&self) -> bool {
        self.class == Class::Small && self.link.in_flight() > 2
    }

    /// Asks for as many tunnels like this one as this side's load could use. Only the node can dial them.
    pub(crate) fn lost_packets(&self) {
        let bodies = self.link.bodies.load(Relaxed);
        let count = match self.class {
            Class::Small => self.link.in_flight().saturating_sub(bodies),
            Class::Bulk => TUNNELS_A_BODY * bodies,
        };
        match self.link.is_edge {
            _ if count < 2 => {}
            true => self.signal(Some(Kind::TunnelsWanted(count.min(MAX_WANTED) as u32))),
            false => self.link.want(self.class, count),
        }
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        self.withdraw();
        self.link.outlets.lock().ended();
    }
}
