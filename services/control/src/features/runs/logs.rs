//! A run's output as a stream.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Weak},
};

use async_stream::try_stream;
use bytes::Buf;
use outrigger_db::{Db, Hint, resources::Filter};
use outrigger_model::kinds::{Phase, RunStatus};
use outrigger_proto::v1::{LogChunk, LogsRequest, LogsResponse};
use outrigger_runtime::{StreamLimit, grpc::Replies};
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::Instant};
use tonic::Status;

use super::tail::{POLL, Position, Tail, end_of};
use crate::{
    authz::{Authenticator, Subject},
    features::resources::present,
};

/// How many of the pool's connections logs may use at once.
const READS_AT_ONCE: usize = 3;

/// Values that last for as long as some stream holds them.
struct Shared<K, V>(Mutex<HashMap<K, Weak<V>>>);

impl<K: Eq + Hash, V> Shared<K, V> {
    fn get_or(&self, key: K, make: impl FnOnce() -> V) -> Arc<V> {
        let mut all = self.0.lock();
        if let Some(found) = all.get(&key).and_then(Weak::upgrade) {
            return found;
        }
        if all.len() == all.capacity() {
            all.retain(|_, value| value.strong_count() > 0);
        }
        let made = Arc::new(make());
        all.insert(key, Arc::downgrade(&made));
        made
    }
}

/// All who read logs at this replica.
pub struct Followers {
    db: Db,
    auth: Arc<Authenticator>,
    limit: StreamLimit,
    reads: Arc<Semaphore>,
    tails: Shared<i64, Tail>,
    /// Each token as it was last found, and when.
    checked: Shared<String, tokio::sync::Mutex<(Arc<Subject>, Instant)>>,
}

/// Drops what has been read already: output that was sent again may overlap what was stored.
fn advance(position: &mut Position, chunk: &mut LogChunk) -> bool {
    let end = end_of(chunk);
    if end <= *position {
        return false;
    }
    if chunk.attempt == position.0 && chunk.offset < position.1 {
        chunk.data.advance((position.1 - chunk.offset) as usize);
        chunk.offset = position.1;
    }
    *position = end;
    true
}

impl Followers {
    pub fn new(db: &Db, auth: Arc<Authenticator>, streams_per_token: u32) -> Self {
        Self {
            db: db.clone(),
            auth,
            limit: StreamLimit::new("streams of logs", streams_per_token),
            reads: Arc::new(Semaphore::new(READS_AT_ONCE)),
            tails: Shared(Mutex::default()),
            checked: Shared(Mutex::default()),
        }
    }

    /// For another stream of the subject's, which counts as one of logs, and must ask again whether it may go on.
    pub fn admit(&self, subject: &Subject) -> Result<(impl Send + use<>, Arc<Authenticator>), Status> {
        Ok((self.limit.acquire(subject.account())?, self.auth.clone()))
    }

    pub fn stream(
        &self,
        subject: Subject,
        filter: Filter,
        id: i64,
        request: LogsRequest,
    ) -> Result<Replies<LogsResponse>, Status> {
        let permit = self.limit.acquire(subject.account())?;
        let mut hint = self.db.hints().subscribe(Hint::Run(id));
        let tail = self.tails.get_or(id, || Tail::new(&self.db, self.reads.clone(), id));
        let mut subject = Arc::new(subject);
        let checked =
            self.checked.get_or(subject.token().token.id.clone(), || (subject.clone(), Instant::now()).into());
        let (db, auth) = (self.db.clone(), self.auth.clone());
        Ok(Box::pin(try_stream! {
            let (_permit, began) = (permit, Instant::now());
            let (mut position, mut told) = ((request.attempt, request.offset), String::new());
            loop {
                {
                    let mut checked = checked.lock().await;
                    if checked.1.elapsed() >= POLL / 2 {
                        *checked = (Arc::new(auth.again(&subject).await?), Instant::now());
                    }
                    // What another stream found before this one began may be older than this one's own.
                    if checked.1 >= began {
                        subject = checked.0.clone();
                    }
                }
                let (run, mut chunks) = tail.after(&filter.project, &request.run, position).await?;
                super::authorise_output(&subject, &run)?;
                chunks.retain_mut(|chunk| advance(&mut position, chunk));
                if !chunks.is_empty() {
                    yield LogsResponse { chunks, run: None };
                    continue;
                }
                let phase = run.parse_status::<RunStatus>()?.phase;
                if phase.is_final() || !request.follow {
                    // Its output may have been removed while it was read, and its status then says so.
                    let run = if phase.is_final() { tail.find(&filter.project, &request.run).await? } else { (*run).clone() };
                    yield LogsResponse { chunks: Vec::new(), run: present(&db, &filter, vec![run]).await?.pop() };
                    break;
                }
                if phase == Phase::Queued && began.elapsed() >= POLL {
                    let run = tail.explained(&filter, &run).await?;
                    if run.status != told {
                        told.clone_from(&run.status);
                        yield LogsResponse { chunks: Vec::new(), run: Some(run) };
                    }
                }
                hint.next_or(POLL).await;
            }
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_chunks_give_each_byte_once() {
        let chunk = |attempt, offset, data: &'static str| LogChunk {
            attempt,
            offset,
            stream: 1,
            data: data.into(),
            written_ms: 0,
        };
        let mut chunks = vec![chunk(1, 0, "abcd"), chunk(1, 2, "c"), chunk(1, 3, "def"), chunk(2, 0, "g")];
        let mut position = (0, 0);
        chunks.retain_mut(|chunk| advance(&mut position, chunk));
        assert_eq!(chunks, [chunk(1, 0, "abcd"), chunk(1, 4, "ef"), chunk(2, 0, "g")]);
    }
}
