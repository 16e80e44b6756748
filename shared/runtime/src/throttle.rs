//! A limit on failed authentication, for each peer.
//!
//! Past the limit, a peer's credentials are not even checked, except those that have worked before. So one bad
//! client does not lock out the others behind its address.

use std::{
    collections::{HashMap, HashSet},
    net::{IpAddr, Ipv6Addr},
    sync::Arc,
    time::{Duration, Instant},
};

use outrigger_identity::{Peer, sha256};
use parking_lot::Mutex;

use crate::Caller;

const FAILURES: u32 = 300;
const WINDOW: Duration = Duration::from_secs(60);
const MAX_ENTRIES: usize = 50_000;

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

#[derive(Default)]
struct State {
    /// When each peer's window ends, and its failures in it.
    failures: HashMap<Key, (Instant, u32)>,
    /// Hashes of credentials that worked: the recent ones, and those before them.
    good: [HashSet<[u8; 32]>; 2],
}

impl Throttle {
    /// If this credential is not to be checked now, how long its peer must wait.
    pub fn wait(&self, caller: Caller, credential: &[u8], now: Instant) -> Option<Duration> {
        let state = self.0.lock();
        let (ends, _) =
            state.failures.get(&caller.into()).filter(|(ends, failures)| *failures >= FAILURES && now < *ends)?;
        let hash = sha256(credential);
        (!state.good.iter().any(|good| good.contains(&hash))).then(|| *ends - now)
    }

    pub fn failed(&self, caller: Caller, credential: &[u8], now: Instant) {
        let (hash, mut state) = (sha256(credential), self.0.lock());
        state.good.iter_mut().for_each(|good| _ = good.remove(&hash));
        if state.failures.len() >= MAX_ENTRIES {
            state.failures.retain(|_, (ends, failures)| now < *ends && *failures >= FAILURES / 10);
        }
        let (ends, failures) = state.failures.entry(caller.into()).or_insert((now, 0));
        if now >= *ends {
            (*ends, *failures) = (now + WINDOW, 0);
        }
        *failures += 1;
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
    use super::*;

    #[test]
    fn a_peer_gets_300_failures_a_minute_and_keeps_what_worked() {
        let caller = |address: &str| Caller { address: address.parse().unwrap(), peer: None, secure: true };
        let (throttle, now, bad) = (Throttle::default(), Instant::now(), caller("[2001:db8::1]:1"));
        throttle.succeeded(b"good");
        for _ in 0..300 {
            assert_eq!(throttle.wait(bad, b"guess", now), None);
            throttle.failed(bad, b"guess", now);
        }
        assert_eq!(throttle.wait(caller("[2001:db8::2]:2"), b"guess", now), Some(WINDOW));
        assert_eq!(throttle.wait(caller("[2001:db8:1::1]:1"), b"guess", now), None);
        assert_eq!(throttle.wait(bad, b"good", now), None);
        assert_eq!(throttle.wait(bad, b"guess", now + WINDOW), None);
    }
}
