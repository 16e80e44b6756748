//! A limit on the streams that one token holds open, so that it cannot take a replica from the others.

use std::{collections::HashMap, sync::Arc, time::Duration};

use outrigger_proto::retry_later;
use parking_lot::Mutex;
use tonic::Status;

type Counts = Arc<Mutex<HashMap<String, u32>>>;

pub struct StreamLimit {
    /// What the streams are, in the plural.
    what: &'static str,
    limit: u32,
    open: Counts,
}

/// Held for as long as a stream is open.
pub struct StreamPermit {
    account: String,
    open: Counts,
}

impl StreamLimit {
    pub fn new(what: &'static str, limit: u32) -> Self {
        Self { what, limit, open: Counts::default() }
    }

    /// `account` is the token, or the one that it was traded for.
    pub fn acquire(&self, account: &str) -> Result<StreamPermit, Status> {
        let mut open = self.open.lock();
        let count = open.entry(account.to_owned()).or_default();
        if *count >= self.limit {
            let why = format!("this token is at its limit of {} {} at once", self.limit, self.what);
            return Err(retry_later(why, Duration::from_secs(5)));
        }
        *count += 1;
        Ok(StreamPermit { account: account.to_owned(), open: self.open.clone() })
    }
}

impl Drop for StreamPermit {
    fn drop(&mut self) {
        let mut open = self.open.lock();
        match open.get_mut(&self.account) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = open.remove(&self.account),
        }
    }
}
