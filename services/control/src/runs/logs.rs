//! A run's output as a stream.

use std::{sync::Arc, time::Duration};

use async_stream::try_stream;
use bytes::Buf;
use outrigger_db::{Db, Hint, resources::Filter};
use outrigger_model::{
    Kind,
    kinds::{Phase, RunStatus},
};
use outrigger_proto::v1::{LogChunk, LogsRequest, LogsResponse};
use outrigger_runtime::grpc::Replies;
use tokio::time::Instant;

use super::present;
use crate::{
    auth::{Authenticator, Principal},
    resources::not_found,
};

/// How often a follower's token is checked again, and a run that still waits is explained.
const POLL: Duration = Duration::from_secs(1);

/// Drops what has been read already: output that was sent again may overlap what was stored.
fn advance(position: &mut (u32, u64), chunk: &mut LogChunk) -> bool {
    let end = (chunk.attempt, chunk.offset + chunk.data.len() as u64);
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

pub fn stream(
    db: Db,
    auth: Arc<Authenticator>,
    principal: Principal,
    filter: Filter,
    id: i64,
    request: LogsRequest,
) -> Replies<LogsResponse> {
    Box::pin(try_stream! {
        let mut hint = db.hints().subscribe(Hint::Run(id));
        let (mut position, mut polled, mut told) = ((request.attempt, request.offset), Instant::now(), String::new());
        loop {
            // The phase is read first: all output of a run that has ended is stored by then.
            let found = db.find_run(&filter.project, &request.run).await?.filter(|(found, _)| *found == id);
            let (_, run) = found.ok_or_else(|| not_found(Kind::Run, &request.run))?;
            let phase = serde_json::from_str::<RunStatus>(&run.status).unwrap_or_default().phase;
            loop {
                let mut chunks = db.read_logs(id, position.0, position.1).await?;
                chunks.retain_mut(|chunk| advance(&mut position, chunk));
                if chunks.is_empty() {
                    break;
                }
                yield LogsResponse { chunks, run: None };
            }

            let (last, due) = (phase.is_final() || !request.follow, polled.elapsed() >= POLL);
            if due {
                auth.still_holds(&principal).await?;
                polled = Instant::now();
            }
            if last || (due && phase == Phase::Queued) {
                let run = present(&db, &filter, vec![run]).await?.remove(0);
                if last || run.status != told {
                    told.clone_from(&run.status);
                    yield LogsResponse { chunks: Vec::new(), run: Some(run) };
                }
            }
            if last {
                break;
            }
            hint.next_or(POLL).await;
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_chunks_give_each_byte_once() {
        let chunk = |attempt, offset, data: &'static str| LogChunk { attempt, offset, stream: 1, data: data.into() };
        let mut chunks = vec![chunk(1, 0, "abcd"), chunk(1, 2, "c"), chunk(1, 3, "def"), chunk(2, 0, "g")];
        let mut position = (0, 0);
        chunks.retain_mut(|chunk| advance(&mut position, chunk));
        assert_eq!(chunks, [chunk(1, 0, "abcd"), chunk(1, 4, "ef"), chunk(2, 0, "g")]);
    }
}
