//! The initial list. It is read at one revision and at the database's pace, so a slow watcher holds no transaction.

use std::io::{self, Read, Seek, Write};

use bytes::Bytes;
use outrigger_db::{Db, Stored, feed::Cursor, resources::Filter};
use outrigger_proto::Reason;
use tempfile::SpooledTempFile;
use tokio::sync::Semaphore;
use tonic::Status;

use crate::event::MESSAGE_BYTES;

/// A longer list waits in a temporary file.
const IN_MEMORY: usize = 256 * 1024;

pub struct Lister {
    db: Db,
    /// Leaves connections for reading the feed.
    turns: Semaphore,
}

/// Encoded resources, each after its length.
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

    /// It leaves out those for which `encode` gives nothing.
    pub async fn list(
        &self,
        filter: &Filter,
        mut encode: impl FnMut(Stored, Cursor) -> Result<Option<Bytes>, Status> + Send,
    ) -> Result<(List, Cursor), Status> {
        let _turn = self.turns.acquire().await;
        let (mut spool, mut left, mut written) = (io::BufWriter::new(SpooledTempFile::new(IN_MEMORY)), 0, Ok(()));
        let mut keep = |resource, at| {
            let Some(item) = encode(resource, at)? else { return Ok(()) };
            left += 1;
            spool.write_all(&item.len().to_ne_bytes()).and_then(|()| spool.write_all(&item)).map_err(spool_failed)
        };
        let write = |page: Vec<_>, at| {
            if written.is_ok() {
                written = page.into_iter().try_for_each(|resource| keep(resource, at));
            }
        };
        let at = self.db.snapshot(filter, write).await?;
        let mut spool = written.and_then(|()| spool.into_inner().map_err(|error| spool_failed(error.into())))?;
        spool.rewind().map_err(spool_failed)?;
        Ok((List { spool: io::BufReader::new(spool), left }, at))
    }
}

impl List {
    /// As many as go in one message.
    pub fn next_some(&mut self) -> Result<Option<Vec<Bytes>>, Status> {
        let (mut events, mut bytes) = (Vec::new(), 0);
        while self.left > 0 && bytes < MESSAGE_BYTES {
            let mut length = [0; size_of::<usize>()];
            self.spool.read_exact(&mut length).map_err(spool_failed)?;
            let mut event = vec![0; usize::from_ne_bytes(length)];
            self.spool.read_exact(&mut event).map_err(spool_failed)?;
            (self.left, bytes) = (self.left - 1, bytes + event.len());
            events.push(event.into());
        }
        Ok((!events.is_empty()).then_some(events))
    }
}
