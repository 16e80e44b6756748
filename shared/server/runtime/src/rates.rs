//! A limit on how often one caller may do something.

use std::num::NonZeroU32;

use governor::{DefaultKeyedRateLimiter, Quota, clock::Clock};
use outrigger_proto::retry_later;
use tonic::Status;

/// With more callers than this, those that have all their allowance again are forgotten.
const MANY_CALLERS: usize = 10_000;

pub struct RateLimit {
    /// What is counted, in the plural.
    what: &'static str,
    limit: NonZeroU32,
    callers: DefaultKeyedRateLimiter<String>,
}

impl RateLimit {
    /// An hour's allowance may be used at once.
    pub fn per_hour(what: &'static str, limit: NonZeroU32) -> Self {
        Self { what, limit, callers: DefaultKeyedRateLimiter::keyed(Quota::per_hour(limit)) }
    }

    pub fn spend(&self, caller: &str) -> Result<(), Status> {
        let known = self.callers.len();
        let spent = self.callers.check_key(&caller.to_owned());
        if self.callers.len() > known && (known + 1).is_multiple_of(MANY_CALLERS) {
            self.callers.retain_recent();
        }
        spent.map_err(|not_until| {
            let why = format!("this token is at its limit of {} {} in an hour", self.limit, self.what);
            retry_later(why, not_until.wait_time_from(self.callers.clock().now()))
        })
    }
}
