//! Listing and reading the files that runs left.

use std::time::Duration;

use async_stream::try_stream;
use data_encoding::HEXLOWER;
use futures::{StreamExt, stream::BoxStream};
use outrigger_dial::Backoff;
use outrigger_proto::v1::{
    ListArtifactsRequest, ReadArtifactRequest, ReadArtifactResponse, run_service_client::RunServiceClient,
};
use ring::digest::{Context, SHA256};
use tokio::time::Instant;

use crate::{Artifact, Client, Error, Result, answer};

/// The server goes on only from a multiple of this.
const PART_BYTES: u64 = outrigger_proto::BLOB_PART_BYTES as u64;
/// A part that the server can never read must not be asked for without end.
const PATIENCE: Duration = Duration::from_secs(300);

/// What [`Client::read_artifact`] gives.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum ArtifactEvent {
    /// The first event: the file that follows.
    Begun(Artifact),
    /// Its next bytes.
    Data(Vec<u8>),
    /// The stream broke, and is being resumed. Nothing is missed, or given twice.
    Interrupted(Error),
}

/// How much of one file has come, over however many streams.
struct Download {
    artifact: Option<Artifact>,
    digest: Context,
    received: u64,
    /// Where the current stream is, which is before `received` just after a break.
    position: u64,
}

impl Download {
    fn new() -> Self {
        Self { artifact: None, digest: Context::new(&SHA256), received: 0, position: 0 }
    }

    /// Gives the offset for a new stream.
    fn resume(&mut self) -> u64 {
        self.position = self.received - self.received % PART_BYTES;
        self.position
    }

    /// Gives what is new in a message, if anything is.
    fn take(&mut self, response: ReadArtifactResponse) -> Result<Option<ArtifactEvent>> {
        if let Some(told) = response.artifact.map(Artifact::from) {
            return match &self.artifact {
                _ if told.expired => Err(Error::config(format!("the artifact {:?} has expired", told.path))),
                Some(first) if first.digest == told.digest => Ok(None),
                Some(_) => Err(Error::config(format!("the artifact {:?} changed while it was read", told.path))),
                None => {
                    self.artifact = Some(told.clone());
                    Ok(Some(ArtifactEvent::Begun(told)))
                }
            };
        }
        let known = (self.received - self.position).min(response.data.len() as u64);
        let new = &response.data[known as usize..];
        self.position += response.data.len() as u64;
        self.received += new.len() as u64;
        if self.artifact.as_ref().is_none_or(|artifact| self.received > artifact.bytes) {
            return Err(Error::config("the server sent more of an artifact than it said there is"));
        }
        self.digest.update(new);
        Ok((!new.is_empty()).then(|| ArtifactEvent::Data(new.to_vec())))
    }

    /// Whether all of it has come. It is an error if that is not what was stored.
    fn is_whole(&self) -> Result<bool> {
        match self.artifact.as_ref().filter(|artifact| artifact.bytes == self.received) {
            Some(artifact) if HEXLOWER.encode(self.digest.clone().finish().as_ref()) != artifact.digest => {
                Err(Error::config(format!("the artifact {:?} is damaged: its SHA-256 does not match", artifact.path)))
            }
            whole => Ok(whole.is_some()),
        }
    }
}

impl Client {
    /// The files that a run left, by path; with `path`, only that file or those in that folder. A workflow's run has those of
    /// its steps, and a rollout those of its children.
    pub async fn artifacts(&self, run: &str, path: Option<&str>) -> Result<Vec<Artifact>> {
        let mut request = ListArtifactsRequest {
            project: self.project.clone(),
            run: run.to_owned(),
            path: path.unwrap_or_default().to_owned(),
            page_token: String::new(),
        };
        let mut all = Vec::new();
        loop {
            let page =
                answer(RunServiceClient::new(self.control()).list_artifacts(self.request(request.clone()))).await?;
            all.extend(page.artifacts.into_iter().map(Artifact::from));
            if page.next_page_token.is_empty() {
                return Ok(all);
            }
            request.page_token = page.next_page_token;
        }
    }

    /// One of them, in constant memory. Its size and its SHA-256 are checked at the end, so trust the data only once the
    /// stream has ended with no error.
    ///
    /// Once it has begun, it resumes by itself after a break, and gives up after five minutes in which nothing came.
    pub fn read_artifact(&self, run: &str, path: &str) -> BoxStream<'static, Result<ArtifactEvent>> {
        let client = self.clone();
        let mut request = ReadArtifactRequest {
            project: self.project.clone(),
            run: run.to_owned(),
            path: path.to_owned(),
            offset: 0,
        };
        let events = try_stream! {
            let (mut backoff, mut download) = (Backoff::up_to(Duration::from_secs(2)), Download::new());
            let mut broke_at: Option<Instant> = None;
            'stream: loop {
                request.offset = download.resume();
                let opened = answer(RunServiceClient::new(client.control()).read_artifact(client.request(request.clone()))).await;
                let error: Error = match opened {
                    Err(error) => error,
                    Ok(mut responses) => loop {
                        backoff.connected();
                        let response = match responses.message().await {
                            Ok(Some(response)) => response,
                            Ok(None) => break Error::unreachable("the artifact ended early"),
                            Err(status) => break status.into(),
                        };
                        let event = download.take(response)?;
                        let is_whole = download.is_whole()?;
                        if let Some(event) = event {
                            broke_at = None;
                            yield event;
                        }
                        if is_whole {
                            break 'stream;
                        }
                    },
                };
                let is_hopeless = broke_at.is_some_and(|since| since.elapsed() > PATIENCE);
                if download.artifact.is_none() || !error.is_transient() || is_hopeless {
                    Err(error.clone())?;
                }
                if broke_at.is_none() {
                    broke_at = Some(Instant::now());
                    yield ArtifactEvent::Interrupted(error);
                }
                backoff.wait().await;
            }
        };
        events.boxed()
    }
}

#[cfg(test)]
mod tests {
    use outrigger_proto::v1;

    use super::*;

    fn head(content: &[u8]) -> ReadArtifactResponse {
        let (bytes, digest) = (content.len() as u64, outrigger_identity::sha256_hex(content));
        ReadArtifactResponse {
            artifact: Some(v1::Artifact { bytes, digest, ..Default::default() }),
            ..Default::default()
        }
    }

    fn part(data: &[u8]) -> ReadArtifactResponse {
        ReadArtifactResponse { artifact: None, data: data.to_vec().into() }
    }

    fn begun(content: &[u8], first: &[u8]) -> Download {
        let mut download = Download::new();
        download.take(head(content)).unwrap();
        download.take(part(first)).unwrap();
        download
    }

    #[test]
    fn a_break_within_a_part_gives_each_byte_once() {
        let mut download = begun(b"abcd", b"abc");
        assert!(download.resume() == 0 && download.take(head(b"abcd")).unwrap().is_none());
        assert!(download.take(part(b"ab")).unwrap().is_none() && !download.is_whole().unwrap());
        assert!(matches!(download.take(part(b"cd")), Ok(Some(ArtifactEvent::Data(data))) if data == b"d"));
        assert!(download.is_whole().unwrap());
    }

    #[test]
    fn a_file_that_is_not_the_stored_one_is_an_error() {
        assert!(begun(b"ab", b"ax").is_whole().is_err());
        assert!(begun(b"ab", b"a").take(part(b"bc")).is_err());
        assert!(begun(b"ab", b"a").take(head(b"ac")).is_err());
    }
}
