//! The initial list. It is read at one revision and at the database's pace, so a slow watcher holds no transaction.

use std::io::{self, Read, Seek, Write};

use outrigger_db::{Db, feed::Cursor, resources::Filter};
use outrigger_proto::Reason;
use tempfile::SpooledTempFile;
use tokio::sync::Semaphore;
use tonic::Status;

use crate::event::{self, Encoded, MESSAGE_BYTES};

/// A longer list waits in a temporary file.
const IN_MEMORY: usize = 256 * 1024;

pub struct Lister {
    db: Db,
    /// Leaves connections for reading the feed.
    turns: Semaphore,
}

/// Encoded events, each after its length.
pub struct List {
    spool: io::BufReader<SpooledTempFile>,
    left: usize,
}

fn spool_failed(error: io::Error) -> Status {
    tracing::error!(%error, "cannot keep an initial list in a temporary file");
    Reason::Internal.status("the service failed; its log has the cause")
}

impl Lister {
    pub fn new(db: &Db, pool_size: usize) -> Self {
        Self { db: db.clone(), turns: Semaphore::new(pool_size.div_ceil(4)) }
    }

    pub async fn list(&self, filter: &Filter) -> Result<(List, Cursor), Status> {
        let _turn = self.turns.acquire().await;
        let (mut spool, mut left, mut written) = (io::BufWriter::new(SpooledTempFile::new(IN_MEMORY)), 0, Ok(()));
        let write = |page: Vec<_>, at| {
            for event in page.into_iter().map(|resource| event::initial(resource, &filter.project, at)) {
                left += 1;
                if written.is_ok() {
                    written = spool.write_all(&event.len().to_ne_bytes()).and_then(|()| spool.write_all(&event));
                }
            }
        };
        let at = self.db.snapshot(filter, write).await?;
        let mut spool = written.and_then(|()| spool.into_inner().map_err(io::Error::from)).map_err(spool_failed)?;
        spool.rewind().map_err(spool_failed)?;
        Ok((List { spool: io::BufReader::new(spool), left }, at))
    }
}

impl List {
    pub fn next_message(&mut self) -> Result<Option<Encoded>, Status> {
        let (mut events, mut bytes) = (Vec::new(), 0);
        while self.left > 0 && bytes < MESSAGE_BYTES {
            let mut length = [0; size_of::<usize>()];
            self.spool.read_exact(&mut length).map_err(spool_failed)?;
            let mut event = vec![0; usize::from_ne_bytes(length)];
            self.spool.read_exact(&mut event).map_err(spool_failed)?;
            (self.left, bytes) = (self.left - 1, bytes + event.len());
            events.push(event.into());
        }
        Ok((!events.is_empty()).then_some(Encoded { events }))
    }
}
