//! Getting a slot: at once, from another replica, or after a wait.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use outrigger_proto::{internal::v1::ReserveResponse, v1::RequestHead};
use outrigger_tunnel::{Broken, Receiver, Sender};
use tokio::time::{Instant, interval, sleep_until, timeout};
use tonic::Streaming;

use crate::{
    directory::{Directory, Place, Prospect, Ticket},
    replicas::Replica,
    slots::{SeatId, Standing, Want},
};

/// For a replica that should have a free slot.
const RESERVE_TIMEOUT: Duration = Duration::from_secs(1);
/// How often a waiting request looks for replicas at which it is not yet in line.
const LOOK_AROUND: Duration = Duration::from_millis(100);

/// Leave to send one request to one node.
pub struct Slot {
    pub seat: SeatId,
    place: Place,
    _ticket: Option<Ticket>,
    _reservation: Option<Box<Streaming<ReserveResponse>>>,
}

impl Slot {
    /// One that counts against no capacity.
    pub fn free(place: &Place, seat: SeatId) -> Self {
        Self { seat, place: place.clone(), _ticket: None, _reservation: None }
    }

    fn here(ticket: Ticket) -> Self {
        let free = Self::free(&ticket.claim.place, ticket.claim.seat.clone());
        Self { _ticket: Some(ticket), ..free }
    }

    async fn at(replica: Arc<Replica>, project: &str, want: &Want, wait: bool) -> Option<Self> {
        let (ReserveResponse { machine_uid, provider }, held) = replica.reserve(project, want, wait).await?;
        Some(Self {
            _reservation: Some(Box::new(held)),
            ..Self::free(&Place::At(replica), SeatId { machine: machine_uid.parse().ok()?, provider: provider.into() })
        })
    }

    pub fn request(&self, head: RequestHead) -> impl Future<Output = Result<(Sender, Receiver), Broken>> + use<> {
        let (link, provider, checked) = match &self.place {
            Place::Here(node) => (node.link.clone(), self.seat.provider.to_string(), node.check_capable(&head)),
            // The replica that holds the node checks its capabilities.
            Place::At(replica) => (replica.link.clone(), self.seat.to_wire(), Ok(())),
        };
        async move {
            checked?;
            link.request(RequestHead { provider, ..head }).await
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NoSlot {
    NoNode,
    QueueFull,
    TimedOut,
}

pub async fn slot(
    directory: &Arc<Directory>,
    project: &str,
    want: &Arc<Want>,
    standing: Standing,
    deadline: Instant,
) -> Result<Slot, NoSlot> {
    let ticket = directory.take(project, want, false);
    let hope = ticket.as_ref().and_then(|ticket| ticket.claim.place.replica());
    match ticket {
        Some(ticket) if hope.is_none() => Ok(Slot::here(ticket)),
        ticket => Box::pin(elsewhere_or_later(directory, project, want, standing, deadline, ticket.zip(hope))).await,
    }
}

async fn elsewhere_or_later(
    directory: &Arc<Directory>,
    project: &str,
    want: &Arc<Want>,
    standing: Standing,
    deadline: Instant,
    hope: Option<(Ticket, Arc<Replica>)>,
) -> Result<Slot, NoSlot> {
    let ask = async |replica| timeout(RESERVE_TIMEOUT, Slot::at(replica, project, want, false)).await.ok().flatten();
    if let Some((ticket, replica)) = hope
        && let Some(slot) = ask(replica).await
    {
        return Ok(Slot { _ticket: Some(ticket), ..slot });
    }
    // One that has waited for a node goes on waiting if that node goes, since it may come back.
    let mut had_node = match directory.prospect(project, want) {
        Prospect::Nodes(_) => true,
        Prospect::Moving if want.except.is_empty() => false,
        _ => return Err(NoSlot::NoNode),
    };
    let (mut waiting, mut look) = (directory.wait(project, want, standing), interval(LOOK_AROUND));
    let (mut asked, mut reservations) = (Vec::<Arc<Replica>>::new(), FuturesUnordered::new());
    loop {
        tokio::select! {
            biased;
            ticket = waiting.ticket() => match ticket {
                Some(ticket) => return Ok(Slot::here(ticket)),
                None => break,
            },
            Some((replica, slot)) = reservations.next() => match slot {
                Some(slot) => return Ok(slot),
                None => asked.retain(|own| !Arc::ptr_eq(own, &replica)),
            },
            () = sleep_until(deadline) => return Err(NoSlot::TimedOut),
            _ = look.tick() => match directory.prospect(project, want) {
                Prospect::Nodes(mut replicas) => {
                    had_node = true;
                    replicas.retain(|replica| !asked.iter().any(|own| Arc::ptr_eq(own, replica)));
                    asked.extend(replicas.clone());
                    reservations.extend(replicas.into_iter().map(|replica| async move { (replica.clone(), Slot::at(replica, project, want, true).await) }));
                }
                Prospect::None if !had_node => return Err(NoSlot::NoNode),
                _ => {}
            },
        }
    }
    // What is known of other replicas lags, and that must not turn a request away from a free slot.
    drop(reservations);
    if let Prospect::Nodes(replicas) = directory.prospect(project, want) {
        for replica in replicas {
            if let Some(slot) = ask(replica).await {
                return Ok(slot);
            }
        }
    }
    Err(if had_node { NoSlot::QueueFull } else { NoSlot::NoNode })
}
