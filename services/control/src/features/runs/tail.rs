//! What the followers of one run share: its status, and the end of its output. However many they are, the database is asked
//! once for each piece of news.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use outrigger_db::{Db, Hint, Stored, Subscription, resources::Filter};
use outrigger_model::Kind;
use outrigger_proto::v1::{self, LogChunk};
use tokio::{
    sync::{Mutex, Semaphore},
    time::Instant,
};
use tonic::Status;

use crate::{features::resources::present, store::not_found};

/// In case a hint was lost.
pub const POLL: Duration = Duration::from_secs(1);
/// How much output is kept for the followers that are a little behind, beside the latest read.
const KEPT_BYTES: usize = 256 * 1024;

/// An attempt, and an offset in its output.
pub type Position = (u32, u64);

pub fn end_of(chunk: &LogChunk) -> Position {
    (chunk.attempt, chunk.offset + chunk.data.len() as u64)
}

pub struct Tail {
    db: Db,
    /// Shared by all tails, so that logs never take all of the pool.
    reads: Arc<Semaphore>,
    id: i64,
    state: Mutex<State>,
}

struct State {
    hint: Subscription,
    /// With when it was read.
    run: Option<(Arc<Stored>, Instant)>,
    /// That run as it is shown to the tokens of one cluster, or of none.
    presented: Option<(String, v1::Resource)>,
    /// All the output from `start` on, as far as it has been read.
    chunks: VecDeque<LogChunk>,
    start: Position,
    /// Nothing followed this when `run` was read.
    end: Option<Position>,
}

impl Tail {
    pub fn new(db: &Db, reads: Arc<Semaphore>, id: i64) -> Self {
        let hint = db.hints().subscribe(Hint::Run(id));
        let state = State { hint, run: None, presented: None, chunks: VecDeque::new(), start: (0, 0), end: None };
        Self { db: db.clone(), reads, id, state: Mutex::new(state) }
    }

    /// The run as it is now.
    pub async fn find(&self, project: &str, name: &str) -> Result<Stored, Status> {
        let _turn = self.reads.acquire().await;
        let found = self.db.find_run(project, name).await?.filter(|(id, _)| *id == self.id);
        Ok(found.ok_or_else(|| not_found(Kind::Run, name))?.1)
    }

    async fn read(&self, (attempt, offset): Position) -> Result<Vec<LogChunk>, Status> {
        let _turn = self.reads.acquire().await;
        Ok(self.db.read_logs(self.id, attempt, offset).await?)
    }

    /// The run, and the next chunks after a position. The run is read first: all output of one that has ended is stored.
    pub async fn after(&self, project: &str, name: &str, at: Position) -> Result<(Arc<Stored>, Vec<LogChunk>), Status> {
        let mut state = self.state.lock().await;
        let has_news = state.hint.take();
        // Taken out meanwhile, so that a follower who leaves in the middle leaves nothing stale.
        let (run, read_at) = match state.run.take().filter(|(_, read_at)| !has_news && read_at.elapsed() < POLL) {
            Some(fresh) => fresh,
            None => {
                if !has_news && state.end.is_some() {
                    state.start = state.chunks.back().map_or(state.start, end_of);
                    state.chunks.clear();
                }
                (state.end, state.presented) = (None, None);
                (Arc::new(self.find(project, name).await?), Instant::now())
            }
        };
        state.run = Some((run.clone(), read_at));

        let kept_end = state.chunks.back().map_or(state.start, end_of);
        if state.end.is_some_and(|end| at >= end) {
            return Ok((run, Vec::new()));
        }
        if at < state.start {
            drop(state);
            return Ok((run, self.read(at).await?));
        }
        if at < kept_end {
            return Ok((run, state.chunks.iter().filter(|chunk| end_of(chunk) > at).cloned().collect()));
        }
        let chunks = self.read(at).await?;
        if chunks.is_empty() {
            state.end = Some(at);
            return Ok((run, chunks));
        }
        if at > kept_end {
            state.start = at;
            state.chunks.clear();
        }
        let mut bytes: usize = state.chunks.iter().map(|chunk| chunk.data.len() + 64).sum();
        while bytes > KEPT_BYTES
            && let Some(oldest) = state.chunks.pop_front()
        {
            (state.start, bytes) = (end_of(&oldest), bytes - oldest.data.len() - 64);
        }
        state.chunks.extend(chunks.iter().cloned());
        Ok((run, chunks))
    }

    /// A queued run, with why it waits. That can take a read of every machine.
    pub async fn explained(&self, filter: &Filter, run: &Stored) -> Result<v1::Resource, Status> {
        let mut state = self.state.lock().await;
        if let Some((_, known)) = state.presented.as_ref().filter(|(cluster, _)| *cluster == filter.confined_to) {
            return Ok(known.clone());
        }
        let _turn = self.reads.acquire().await;
        let presented = present(&self.db, filter, vec![run.clone()]).await?.remove(0);
        state.presented = Some((filter.confined_to.clone(), presented.clone()));
        Ok(presented)
    }
}
