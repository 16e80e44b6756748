//! A request's body, whose start is kept so that it can be sent to another node.

use std::time::Duration;

use super::intake::Held;
use bytes::Bytes;
use http::HeaderMap;
use http_body::Body;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use outrigger_tunnel::{Broken, Sender};

/// A node that refuses a request has given it no credit, so far less than this has been read by then.
const MAX_KEPT: usize = 1024 * 1024;
const SMALL: usize = 64 * 1024;

#[derive(Default)]
pub struct Upload {
    kept: Vec<Bytes>,
    /// How much of a streamed body has been read.
    read: usize,
    rest: Option<Incoming>,
    trailers: HeaderMap,
    has_failed: bool,
    /// How long its caller may send nothing.
    patience: Option<Duration>,
    _memory: Option<std::sync::Arc<Held>>,
}

impl Upload {
    pub fn streamed(body: Incoming) -> Self {
        Self { rest: Some(body), ..Self::default() }
    }

    /// A body with no length may be a conversation, as in gRPC, so it may pause for any time.
    pub fn ended_by_silence(self, patience: Option<Duration>) -> Self {
        let has_length = self.rest.as_ref().is_some_and(|rest| rest.size_hint().exact().is_some());
        Self { patience: patience.filter(|_| has_length), ..self }
    }

    pub fn whole(body: [Bytes; 3], memory: std::sync::Arc<Held>) -> Self {
        // One frame costs less than three.
        let is_small = body.iter().map(Bytes::len).sum::<usize>() <= SMALL;
        Self {
            kept: if is_small { vec![body.concat().into()] } else { body.into() },
            _memory: Some(memory),
            ..Self::default()
        }
    }

    /// Sends it from its start, until it ends or the request breaks. It comes back if it can be sent again.
    pub async fn send(mut self, mut sender: Sender) -> Option<Self> {
        let broken = sender.broken();
        tokio::select! {
            biased;
            _ = self.pipe(&mut sender) => {}
            () = broken => {}
        }
        (self.read <= MAX_KEPT && !self.has_failed).then_some(self)
    }

    /// Over HTTP/1.1 a caller's leaving is seen only once its body has been read, so a request that waits reads on a little.
    /// It ends only if the body breaks off.
    pub async fn read_ahead(&mut self) -> Broken {
        while self.rest.is_some() && self.read < MAX_KEPT / 4 {
            if let Err(broken) = self.read_more().await {
                return broken;
            }
        }
        std::future::pending().await
    }

    async fn read_more(&mut self) -> Result<Bytes, Broken> {
        let Some(rest) = &mut self.rest else { return Ok(Bytes::new()) };
        let frame = match self.patience {
            None => rest.frame().await,
            Some(patience) => tokio::time::timeout(patience, rest.frame()).await.map_err(|_| {
                self.has_failed = true;
                Broken::new(&format!("no more of the request's body came for {patience:?}"))
            })?,
        };
        match frame.map(|frame| frame.map(hyper::body::Frame::into_data)) {
            Some(Ok(Ok(data))) => {
                self.read += data.len();
                if self.read <= MAX_KEPT {
                    self.kept.push(data.clone())
                } else {
                    self.kept.clear()
                }
                return Ok(data);
            }
            Some(Ok(Err(last))) => self.trailers = last.into_trailers().unwrap_or_default(),
            Some(Err(error)) => {
                self.has_failed = true;
                return Err(Broken::new(&format!("the request's body broke off: {error}")));
            }
            None => {}
        }
        self.rest = None;
        Ok(Bytes::new())
    }

    async fn pipe(&mut self, sender: &mut Sender) -> Result<(), Broken> {
        for data in self.kept.clone() {
            sender.write(data).await?;
        }
        while self.rest.is_some() {
            let data = self.read_more().await.map_err(|broken| sender.cancel(broken))?;
            sender.write(data).await?;
        }
        sender.finish(&self.trailers).await
    }
}
