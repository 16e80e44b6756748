//! The sending ends of a session's tunnels, and the choice among them.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use futures::Stream;
use outrigger_proto::v1::{Frame, frame::Kind};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::Violation;

/// Those that are retired count until they have ended.
const MAX_TUNNELS: usize = 48;
/// How much may wait for one tunnel. Credit alone does not bound that, since the other side gives it.
const OUTLET_BYTES: usize = 1024 * 1024;

/// What a tunnel is kept for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Small,
    /// Large bodies, so that small requests do not wait behind them.
    Bulk,
}

impl Class {
    pub const ALL: [Self; 2] = [Self::Small, Self::Bulk];

    pub fn of(is_bulk: bool) -> Self {
        if is_bulk { Self::Bulk } else { Self::Small }
    }
}

type Queued = (Frame, Option<OwnedSemaphorePermit>);

/// Each request holds the one that its head took. A tunnel's frames end once nothing holds its outlet.
pub struct Outlet {
    pub frames: mpsc::UnboundedSender<Queued>,
    pub room: Arc<Semaphore>,
}

impl Outlet {
    /// For a frame that has no number, and does not wait for room.
    pub fn signal(&self, request: u64, kind: Option<Kind>) {
        let _ = self.frames.send((Frame { request, sequence: 0, kind }, None));
    }
}

/// What to send on one tunnel.
pub struct Frames(mpsc::UnboundedReceiver<Queued>);

impl Frames {
    pub(crate) fn waiting(&mut self) -> Option<Frame> {
        self.0.try_recv().ok().map(|(frame, _room)| frame)
    }
}

impl Stream for Frames {
    type Item = Frame;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Frame>> {
        self.0.poll_recv(context).map(|queued| queued.map(|(frame, _room)| frame))
    }
}

#[derive(Default)]
pub struct Outlets {
    in_use: [Vec<Arc<Outlet>>; 2],
    /// Those that are retired too.
    open: usize,
    turn: usize,
}

impl Outlets {
    pub fn add(&mut self, class: Class) -> Result<(Arc<Outlet>, Frames), Violation> {
        if self.is_full() {
            return Err(Violation("more than 48 tunnels"));
        }
        let (frames, queue) = mpsc::unbounded_channel();
        let outlet = Arc::new(Outlet { frames, room: Arc::new(Semaphore::new(OUTLET_BYTES)) });
        self.in_use[class as usize].push(outlet.clone());
        self.open += 1;
        Ok((outlet, Frames(queue)))
    }

    pub fn retire(&mut self, outlet: &Arc<Outlet>) {
        self.in_use.iter_mut().for_each(|all| all.retain(|other| !Arc::ptr_eq(other, outlet)));
    }

    pub fn ended(&mut self) {
        self.open -= 1;
    }

    pub fn is_full(&self) -> bool {
        self.open >= MAX_TUNNELS
    }

    /// Equals take turns, so that none goes cold.
    fn least_by(&mut self, class: Class, load: impl Fn(&Arc<Outlet>) -> usize) -> Option<Arc<Outlet>> {
        let all = &self.in_use[class as usize];
        let (later, first) = all.split_at(self.turn.checked_rem(all.len())?);
        self.turn = self.turn.wrapping_add(1);
        first.iter().chain(later).min_by_key(|outlet| load(outlet)).cloned()
    }

    /// The one with the fewest requests, since a lost packet holds up all that are behind it.
    pub fn for_request(&mut self) -> Option<Arc<Outlet>> {
        self.least_by(Class::Small, Arc::strong_count).or_else(|| self.least_by(Class::Bulk, Arc::strong_count))
    }

    /// The one for which the least waits. So one body can have the speed of several connections.
    pub fn for_bulk(&mut self) -> Option<Arc<Outlet>> {
        self.least_by(Class::Bulk, |outlet| OUTLET_BYTES - outlet.room.available_permits())
    }

    pub fn close(&mut self) {
        std::mem::take(&mut self.in_use).iter().flatten().for_each(|outlet| outlet.room.close());
    }
}
