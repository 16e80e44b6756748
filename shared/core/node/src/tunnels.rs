//! The tunnels of one session: how many it has. A machine that only runs jobs costs the edge one connection.

use std::{convert::Infallible, sync::Arc, time::Duration};

use outrigger_dial::{Backoff, Failure};
use outrigger_tunnel::{Class, Tunnel};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until},
};

use super::{
    Host,
    attach::{Attacher, Opened},
};

/// Tunnels that loss has not asked for in this time are retired.
const SPARE_FOR: Duration = Duration::from_secs(60);

/// The tunnels of one class that have a connection of their own.
#[derive(Default)]
struct Pool {
    open: Vec<Arc<Tunnel>>,
    dialling: usize,
    wanted: usize,
    /// The most that were wanted in this period.
    peak: usize,
}

impl Pool {
    fn want(&mut self, count: usize) {
        (self.wanted, self.peak) = (self.wanted.max(count), self.peak.max(count));
    }

    fn shrink(&mut self) {
        self.wanted = std::mem::take(&mut self.peak).max(1);
        self.open.drain(self.wanted.min(self.open.len())..).for_each(|tunnel| tunnel.retire());
    }
}

/// Opens the first tunnel, on the session's connection, and gives what carries them all until one fails.
pub async fn open<H: Host>(
    attacher: Attacher<H>,
) -> Result<impl Future<Output = Result<Infallible, Failure>>, Failure> {
    let first = attacher.on_session().await?;
    Ok(keep(Arc::new(attacher), first))
}

async fn keep<H: Host>(attacher: Arc<Attacher<H>>, first: Opened) -> Result<Infallible, Failure> {
    let (mut carried, mut dials) = (JoinSet::new(), JoinSet::new());
    // An edge that cannot retire it goes on using it.
    let mut shared = attacher.can_retire.then(|| first.tunnel.clone());
    carried.spawn(first.carry);
    let failed = |error| Err(Failure::other(error));
    tokio::select! {
        Some(ended) = carried.join_next() => return ended.unwrap_or_else(failed).and(Err(super::attach::closed())),
        () = attacher.used.notified() => {}
    }

    let mut pools = Class::ALL.map(|_| Pool { wanted: 1, ..Pool::default() });
    let new_backoff = || Backoff::up_to(SPARE_FOR);
    let (mut backoff, mut resume, mut review) = (new_backoff(), None, Instant::now() + SPARE_FOR);
    loop {
        for (class, pool) in Class::ALL.into_iter().zip(&mut pools) {
            while resume.is_none() && pool.open.len() + pool.dialling < pool.wanted && !attacher.link.is_full() {
                pool.dialling += 1;
                let attacher = attacher.clone();
                dials.spawn(async move { (class, attacher.apart(class).await) });
            }
        }
        tokio::select! {
            Some(ended) = carried.join_next() => ended.unwrap_or_else(failed)?,
            Some(dialled) = dials.join_next() => {
                let (class, opened) = dialled.map_err(Failure::other)?;
                let pool = &mut pools[class as usize];
                pool.dialling -= 1;
                match opened {
                    Ok(Opened { tunnel, carry }) => {
                        pool.open.push(tunnel);
                        carried.spawn(carry);
                        shared.take_if(|_| class == Class::Small).inspect(|shared| shared.retire());
                        backoff = new_backoff();
                    }
                    // The session goes on with those that it has.
                    Err(Failure { reason, .. }) if resume.is_none() => {
                        tracing::warn!(reason, "cannot open another tunnel yet");
                        resume = Some(Instant::now() + backoff.next_wait());
                    }
                    Err(_) => {}
                }
            }
            wanted = attacher.link.wanted() => pools.iter_mut().zip(wanted).for_each(|(pool, count)| pool.want(count)),
            () = sleep_until(resume.unwrap_or(review)), if resume.is_some() => resume = None,
            () = sleep_until(review) => {
                pools.iter_mut().for_each(Pool::shrink);
                review = Instant::now() + SPARE_FOR;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tunnels_stay_for_a_whole_period_after_they_were_last_wanted() {
        let link = outrigger_tunnel::Link::for_node();
        let all: Vec<_> = (0..6).map(|_| Arc::new(link.attach(Class::Small).unwrap().0)).collect();
        let mut pool = Pool { open: all.clone(), ..Pool::default() };
        let left = [6, 3, 0, 0].map(|wanted| {
            pool.want(wanted);
            pool.shrink();
            all.iter().filter(|tunnel| !tunnel.is_retired()).count()
        });
        assert_eq!(left, [6, 3, 1, 1]);
    }
}
