//! A limit on failed authentication, for each peer.
//!
//! Many clients can share one address, so a peer that is past its limit is slowed and not shut out. A credential that has
//! worked passes at once, one that has just failed is refused unchecked, and any other is checked after a pause.

use std::{
    collections::{HashMap, HashSet},
    net::{IpAddr, Ipv6Addr},
    sync::Arc,
    time::Duration,
};

use outrigger_identity::{Peer, sha256};
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::Instant};

use crate::Caller;

const FAILURES: u32 = 300;
const WINDOW: Duration = Duration::from_secs(60);
const MAX_ENTRIES: usize = 50_000;
/// Together these bound a guesser to 1,024 checks a second.
const PAUSE: Duration = Duration::from_millis(250);
const PAUSED_AT_ONCE: usize = 256;
/// How long a failure is believed. A held token, for one, comes to work again.
const FAILURE_LASTS: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key {
    Certificate(Peer),
    Address(IpAddr),
}

impl From<Caller> for Key {
    fn from(caller: Caller) -> Self {
        match (caller.peer, caller.address.ip().to_canonical()) {
            (Some(peer), _) => Self::Certificate(peer),
            // One site has a whole /64 to choose from.
            (None, IpAddr::V6(address)) => Self::Address(Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into()),
            (None, address) => Self::Address(address),
        }
    }
}

#[derive(Clone, Default)]
pub struct Throttle(Arc<Mutex<State>>);

struct Failures {
    window_ends: Instant,
    count: u32,
    paused: Arc<Semaphore>,
}

#[derive(Default)]
struct State {
    failures: HashMap<Key, Failures>,
    /// Hashes of credentials that worked: the recent ones, and those before them.
    good: [HashSet<[u8; 32]>; 2],
    /// Hashes of those that failed past the limit, each with when.
    bad: HashMap<[u8; 32], Instant>,
}

impl Throttle {
    /// Waits until this credential may be checked, or says how long its peer must wait.
    pub async fn admit(&self, caller: Caller, credential: &[u8]) -> Result<(), Duration> {
        let _turn = {
            let (state, now) = (self.0.lock(), Instant::now());
            let is_past = |failures: &&Failures| failures.count >= FAILURES && now < failures.window_ends;
            let Some(failures) = state.failures.get(&caller.into()).filter(is_past) else { return Ok(()) };
            let (hash, wait) = (sha256(credential), failures.window_ends - now);
            if state.good.iter().any(|good| good.contains(&hash)) {
                return Ok(());
            }
            if state.bad.get(&hash).is_some_and(|failed| now < *failed + FAILURE_LASTS) {
                return Err(wait);
            }
            failures.paused.clone().try_acquire_owned().map_err(|_| wait)?
        };
        tokio::time::sleep(PAUSE).await;
        Ok(())
    }

    /// Counts a failure. Past the limit, gives how long its peer must wait.
    pub fn failed(&self, caller: Caller, credential: &[u8]) -> Option<Duration> {
        let (hash, now) = (sha256(credential), Instant::now());
        let State { failures, good, bad } = &mut *self.0.lock();
        good.iter_mut().for_each(|good| _ = good.remove(&hash));
        if failures.len() >= MAX_ENTRIES {
            failures.retain(|_, failures| now < failures.window_ends && failures.count >= FAILURES / 10);
        }
        let none = || Failures { window_ends: now, count: 0, paused: Arc::new(Semaphore::new(PAUSED_AT_ONCE)) };
        let failures = failures.entry(caller.into()).or_insert_with(none);
        if now >= failures.window_ends {
            (failures.window_ends, failures.count) = (now + WINDOW, 0);
        }
        failures.count += 1;
        if failures.count <= FAILURES {
            return None;
        }
        if bad.len() >= MAX_ENTRIES {
            bad.clear();
        }
        // Joins and renewals all have an empty one, since their proof is in their message.
        if !credential.is_empty() {
            bad.insert(hash, now);
        }
        Some(failures.window_ends - now)
    }

    pub fn succeeded(&self, credential: &[u8]) {
        let (hash, mut state) = (sha256(credential), self.0.lock());
        if !credential.is_empty() && state.good[0].insert(hash) && state.good[0].len() >= MAX_ENTRIES {
            state.good = [HashSet::new(), std::mem::take(&mut state.good[0])];
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, future::join_all};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_peer_past_300_failures_a_minute_is_slowed_but_its_good_credentials_are_still_checked() {
        let caller =
            |address: &str| Caller { address: address.parse().unwrap(), peer: None, secure: true, is_routed: false };
        let (throttle, bad) = (Throttle::default(), caller("[2001:db8::1]:1"));
        let at_once = |caller, credential| throttle.admit(caller, credential).now_or_never();
        throttle.succeeded(b"known");
        for _ in 0..300 {
            assert_eq!((at_once(bad, b"revoked"), throttle.failed(bad, b"revoked")), (Some(Ok(())), None));
        }
        assert_eq!(throttle.failed(bad, b"revoked"), Some(WINDOW));
        assert_eq!(at_once(caller("[2001:db8::2]:2"), b"revoked"), Some(Err(WINDOW)));
        assert_eq!(at_once(caller("[2001:db8:1::1]:1"), b"revoked"), Some(Ok(())));
        assert_eq!((at_once(bad, b"known"), at_once(bad, b"new")), (Some(Ok(())), None));
        let checked = join_all((0..1000).map(|_| throttle.admit(bad, b"new"))).await;
        assert_eq!(checked.iter().filter(|admitted| admitted.is_ok()).count(), PAUSED_AT_ONCE);
        tokio::time::advance(WINDOW).await;
        assert_eq!(at_once(bad, b"revoked"), Some(Ok(())));
    }
}
