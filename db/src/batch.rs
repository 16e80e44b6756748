//! Gathers the calls that arrive while a commit is in flight into the next one. Nothing ever waits on a timer.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::{Db, Error, Result};

/// A queue with this much [weight](Batch::weight) takes no more.
const MAX_WAITING: usize = 32_768;

/// A write, or a read, that can be done for many callers in one statement.
pub trait Batch: Sized + Send + Sync + 'static {
    type Output: Send;

    /// How many items it has.
    fn weight(&self) -> usize {
        1
    }

    /// How many of the calls at the front of the queue go into one statement. One always does.
    fn take<'a>(waiting: impl Iterator<Item = &'a Self>) -> usize {
        waiting.take(256).count()
    }

    /// Gives one output for each call.
    fn run(db: &Db, project: &str, calls: &[Self]) -> impl Future<Output = Result<Vec<Self::Output>>> + Send;
}

type Reply<B> = oneshot::Sender<Result<<B as Batch>::Output>>;
type Queues<B> = Mutex<HashMap<String, Queue<B>>>;

struct Queue<B: Batch> {
    calls: VecDeque<(B, Reply<B>)>,
    weight: usize,
}

/// One queue for each project, since a project's writers take turns at its counter anyway.
pub struct Batcher<B: Batch> {
    db: Db,
    /// A project has an entry exactly while a task works on its queue.
    queues: Arc<Queues<B>>,
}

impl<B: Batch> Batcher<B> {
    pub fn new(db: &Db) -> Self {
        Self { db: db.clone(), queues: Arc::default() }
    }

    pub async fn call(&self, project: &str, call: B) -> Result<B::Output> {
        let ((reply, replied), weight) = (oneshot::channel(), call.weight());
        {
            let mut queues = self.queues.lock();
            match queues.get_mut(project) {
                Some(queue) if queue.weight >= MAX_WAITING => return Err(Error::Overloaded),
                Some(queue) => {
                    queue.calls.push_back((call, reply));
                    queue.weight += weight;
                }
                None => {
                    queues.insert(project.to_owned(), Queue { calls: VecDeque::from([(call, reply)]), weight });
                    self.db.0.tasks.spawn(
                        Worker {
                            db: self.db.clone(),
                            queues: self.queues.clone(),
                            project: project.to_owned(),
                            done: false,
                        }
                        .run(),
                    );
                }
            }
        }
        replied.await.unwrap_or_else(|_| Err(Error::Unavailable("the call was dropped".into())))
    }
}

struct Worker<B: Batch> {
    db: Db,
    queues: Arc<Queues<B>>,
    project: String,
    done: bool,
}

impl<B: Batch> Worker<B> {
    fn next(&mut self) -> Option<(Vec<B>, Vec<Reply<B>>)> {
        let mut queues = self.queues.lock();
        let queue = queues.get_mut(&self.project)?;
        if queue.calls.is_empty() {
            queues.remove(&self.project);
            self.done = true;
            return None;
        }
        let count = B::take(queue.calls.iter().map(|(call, _)| call)).max(1);
        Some(queue.calls.drain(..count).inspect(|(call, _)| queue.weight -= call.weight()).unzip())
    }

    async fn run(mut self) {
        while let Some((calls, replies)) = self.next() {
            match B::run(&self.db, &self.project, &calls).await {
                Ok(outputs) => replies.into_iter().zip(outputs).for_each(|(reply, output)| _ = reply.send(Ok(output))),
                // The statement rolled back, perhaps over one bad call. That one must not fail the others.
                Err(Error::Query(_) | Error::Locked(_) | Error::Taken | Error::ZeroByte) if calls.len() > 1 => {
                    for (call, reply) in calls.chunks(1).zip(replies) {
                        let _ = reply
                            .send(B::run(&self.db, &self.project, call).await.map(|mut outputs| outputs.remove(0)));
                    }
                }
                Err(error) => replies.into_iter().for_each(|reply| _ = reply.send(Err(error.clone()))),
            }
        }
    }
}

impl<B: Batch> Drop for Worker<B> {
    /// After a panic or a stop, the waiting calls fail, and the next one starts a new task.
    fn drop(&mut self) {
        if !self.done {
            self.queues.lock().remove(&self.project);
        }
    }
}
