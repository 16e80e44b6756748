//! The tokens that were looked up in the last second. Word of any revocation drops them all.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use outrigger_db::{Hint, Hints, Result, access::LiveToken};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::policy::is_fixed;

/// So long a revoked token can still be used on another replica, if the word is lost.
const KEPT_FOR: Duration = Duration::from_secs(1);

struct Entry {
    live: LiveToken,
    until: Instant,
    /// As it was before the lookup began.
    revocations: watch::Receiver<()>,
}

impl Entry {
    fn holds(&self) -> bool {
        Instant::now() < self.until && matches!(self.revocations.has_changed(), Ok(false))
    }
}

pub struct RecentTokens {
    revocations: watch::Receiver<()>,
    entries: Mutex<HashMap<String, Entry>>,
}

impl RecentTokens {
    pub fn new(hints: &Hints) -> Self {
        Self { revocations: hints.receiver(&[Hint::Revoked]), entries: Mutex::default() }
    }

    /// Only a token with a built-in role is kept, so a change of roles or bindings holds at once.
    pub async fn get_or(
        &self,
        id: &str,
        lookup: impl Future<Output = Result<Option<LiveToken>>>,
        may_keep: impl FnOnce(&LiveToken) -> bool,
    ) -> Result<Option<LiveToken>> {
        if let Some(entry) = self.entries.lock().get(id).filter(|entry| entry.holds()) {
            return Ok(Some(entry.live.clone()));
        }
        let (began, mut revocations) = (Instant::now(), self.revocations.clone());
        revocations.mark_unchanged();
        let found = lookup.await?;
        if let Some(live) = found
            .as_ref()
            .filter(|live| is_fixed(&live.holding) && live.parent.is_none() && !live.token.held && may_keep(live))
        {
            let (until, mut entries) =
                (began + live.ttl.map_or(KEPT_FOR, |ttl| ttl.min(KEPT_FOR)), self.entries.lock());
            if entries.len() == entries.capacity() {
                entries.retain(|_, entry| entry.holds());
            }
            entries.insert(id.to_owned(), Entry { live: live.clone(), until, revocations });
        }
        Ok(found)
    }
}
