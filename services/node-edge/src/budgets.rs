//! Tokens' budgets. Control has the sum over all replicas; each replica adds what it has served since it last asked.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use outrigger_access::Grant;
use outrigger_proto::internal::v1::{GetSpendingRequest, edge_service_client::EdgeServiceClient};
use parking_lot::Mutex;
use tonic::transport::Channel;

use crate::records::Records;

/// A request waits for control's sum if the last one is older than this.
const FRESH_FOR: Duration = Duration::from_secs(1);
const ASK_TIMEOUT: Duration = Duration::from_secs(2);
/// While control is away, a replica goes by its own count, and asks this seldom.
const RETRY_AFTER: Duration = Duration::from_secs(10);
const KEEP_FOR: Duration = Duration::from_secs(24 * 3600);

pub enum Denial {
    Spent {
        renews_in: Duration,
    },
    /// Requests in flight may use what is left.
    Reserved,
    /// Control has never said what is spent.
    Unknown,
}

#[derive(Default)]
struct Balance {
    spent: u64,
    reserved: u64,
    /// All that this replica has counted, in any period.
    counted: u64,
    /// Absent until control has answered.
    renews_at: Option<Instant>,
}

impl Balance {
    /// A request is let in while anything is left, since nobody knows yet what it will use.
    fn reserve(&mut self, limit: u64, period: Duration, tokens: u64, now: Instant) -> Result<(), Denial> {
        let renews_at = self.renews_at.as_mut().ok_or(Denial::Unknown)?;
        while *renews_at <= now {
            (self.spent, *renews_at) = (0, *renews_at + period);
        }
        if self.spent >= limit {
            return Err(Denial::Spent { renews_in: *renews_at - now });
        } else if self.spent + self.reserved >= limit {
            return Err(Denial::Reserved);
        }
        self.reserved += tokens;
        Ok(())
    }
}

struct Ledger {
    balance: Mutex<Balance>,
    /// When control is to be asked next. Whoever asks holds this.
    due: tokio::sync::Mutex<Instant>,
}

/// A request's claim on a budget, which ends when this is dropped.
pub struct Reservation {
    ledger: Arc<Ledger>,
    reserved: u64,
    pub used: u64,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut balance = self.ledger.balance.lock();
        balance.reserved -= self.reserved;
        balance.spent += self.used;
        balance.counted += self.used;
    }
}

pub struct Budgets {
    control: EdgeServiceClient<Channel>,
    ledgers: Mutex<HashMap<String, Arc<Ledger>>>,
}

impl Budgets {
    pub fn new(control: Channel) -> Self {
        Self { control: EdgeServiceClient::new(control), ledgers: Mutex::default() }
    }

    fn ledger(&self, token: &str) -> Arc<Ledger> {
        let mut ledgers = self.ledgers.lock();
        ledgers.get(token).cloned().unwrap_or_else(|| {
            let is_idle = |ledger: &Arc<Ledger>| ledger.due.try_lock().is_ok_and(|due| due.elapsed() > KEEP_FOR);
            ledgers.retain(|_, ledger| Arc::strong_count(ledger) > 1 || !is_idle(ledger));
            let ledger = Arc::new(Ledger { balance: Mutex::default(), due: Instant::now().into() });
            ledgers.insert(token.to_owned(), ledger.clone());
            ledger
        })
    }

    /// A batch that control stores just then is counted twice, until the next time. None is ever missed.
    async fn refresh(&self, ledger: &Ledger, token: &str, records: &Records) {
        let mut due = ledger.due.lock().await;
        if Instant::now() < *due {
            return;
        }
        let counted = ledger.balance.lock().counted;
        let (unrecorded, mut control) = (records.unrecorded(token), self.control.clone());
        let asked = control.get_spending(GetSpendingRequest { token: token.to_owned() });
        let answer = tokio::time::timeout(ASK_TIMEOUT, asked).await;
        let (mut balance, now) = (ledger.balance.lock(), Instant::now());
        *due = now + if balance.renews_at.is_some() { RETRY_AFTER } else { FRESH_FOR };
        if let Ok(Ok(answer)) = answer {
            balance.spent = answer.get_ref().tokens + unrecorded + (balance.counted - counted);
            balance.renews_at = Some(now + Duration::from_millis(answer.get_ref().renews_in_ms));
            *due = now + FRESH_FOR;
        }
    }

    /// `tokens` is what the request may come to. Gives nothing for a token with no budget.
    pub async fn reserve(&self, grant: &Grant, tokens: u64, records: &Records) -> Result<Option<Reservation>, Denial> {
        let (limit, period) = (grant.limits.budget, Duration::from_millis(grant.limits.budget_period_ms.max(1000)));
        if limit == 0 {
            return Ok(None);
        }
        let ledger = self.ledger(grant.account());
        Box::pin(self.refresh(&ledger, grant.account(), records)).await;
        ledger.balance.lock().reserve(limit, period, tokens, Instant::now())?;
        Ok(Some(Reservation { ledger, reserved: tokens, used: 0 }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_in_flight_count_and_a_budget_renews_with_no_word_from_control() {
        let (now, hour) = (Instant::now(), Duration::from_secs(3600));
        assert!(matches!(Balance::default().reserve(100, hour, 1, now), Err(Denial::Unknown)));
        let mut balance = Balance { spent: 60, renews_at: Some(now + hour), ..Balance::default() };
        assert!(balance.reserve(100, hour, 30, now).is_ok() && balance.reserve(100, hour, 30, now).is_ok());
        assert!(matches!(balance.reserve(100, hour, 1, now), Err(Denial::Reserved)));
        (balance.spent, balance.reserved) = (100, 0);
        assert!(matches!(balance.reserve(100, hour, 1, now), Err(Denial::Spent { renews_in }) if renews_in == hour));
        assert!(balance.reserve(100, hour, 1, now + 3 * hour).is_ok());
        assert_eq!((balance.spent, balance.renews_at), (0, Some(now + 4 * hour)));
    }
}
