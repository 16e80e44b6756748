//! Starting runs, cancelling them and reading their output.

use std::time::Duration;

use async_stream::try_stream;
use futures::{StreamExt, stream::BoxStream};
use outrigger_dial::Backoff;
use outrigger_model::{
    kinds::{RunSpec, RunStatus, to_json},
    stamps::Stamps,
};
use outrigger_proto::v1::{
    CancelRequest, LogChunk, LogsRequest, RetryRequest, Stream, Submission, SubmitRequest,
    run_service_client::RunServiceClient,
};

use crate::{Client, Error, Labels, Resource, Result, Submitted, answer};

/// A run to submit.
#[derive(Clone, Debug)]
pub struct NewRun(Submission);

impl NewRun {
    /// One with a spec of its own.
    pub fn new(spec: &RunSpec) -> Self {
        Self(Submission { spec: to_json(spec), ..Submission::default() })
    }

    /// One of a stored job, with a JSON merge patch for its spec. `{}` changes nothing.
    pub fn of_job(job: impl Into<String>, patch: &serde_json::Value) -> Self {
        Self(Submission { job: job.into(), spec: patch.to_string(), ..Submission::default() })
    }

    /// One of a stored workflow. Its steps have runs of their own, which hold the output.
    pub fn of_workflow(workflow: impl Into<String>) -> Self {
        Self(Submission { workflow: workflow.into(), ..Submission::default() })
    }

    /// Gives the run labels.
    pub fn labels(self, labels: Labels) -> Self {
        Self(Submission { labels, ..self.0 })
    }

    /// Gives the parameters of its job or workflow values.
    pub fn parameters(self, parameters: outrigger_model::kinds::ParameterValues) -> Self {
        Self(Submission { parameters, ..self.0 })
    }

    /// If `followed`, it does not start unless the client may read it and its output.
    pub fn followed(self, followed: bool) -> Self {
        Self(Submission { followed, ..self.0 })
    }

    /// The same key gives the same run, which makes it safe to submit again after an error. With another spec it is refused.
    pub fn key(self, key: impl Into<String>) -> Self {
        Self(Submission { idempotency_key: key.into(), ..self.0 })
    }
}

/// What [`Client::logs`] gives.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum LogEvent {
    /// Output, byte for byte.
    Stdout(Vec<u8>),
    /// The same, on the other stream.
    Stderr(Vec<u8>),
    /// What a handler returned.
    Result(serde_json::Value),
    /// What follows is from this attempt. It is not given for the first.
    Attempt(u32),
    /// The run is queued, for this reason.
    Waiting(String),
    /// The stream broke, and is being resumed. Nothing is missed.
    Interrupted(Error),
    /// The last event: the run as it is now.
    Ended(Box<Resource>),
}

impl Client {
    /// Queues a run. Once this has returned, the run is never lost.
    pub async fn submit(&self, run: NewRun) -> Result<Submitted> {
        Ok(self.submit_all(vec![run]).await?.pop().unwrap_or_default())
    }

    /// Queues runs: all of them, or none.
    pub async fn submit_all(&self, runs: Vec<NewRun>) -> Result<Vec<Submitted>> {
        let request =
            SubmitRequest { project: self.project.clone(), runs: runs.into_iter().map(|run| run.0).collect() };
        Ok(answer(RunServiceClient::new(self.control()).submit(self.request(request))).await?.runs)
    }

    /// Ends a queued run, or asks a running one to stop. Gives the run as it is then.
    pub async fn cancel(&self, run: &str) -> Result<Resource> {
        let request = CancelRequest { project: self.project.clone(), run: run.to_owned() };
        Ok(answer(RunServiceClient::new(self.control()).cancel(self.request(request)))
            .await?
            .run
            .unwrap_or_default()
            .try_into()?)
    }

    /// Starts a new run with the spec and labels of one that has ended. With `failed`, a rollout runs only on the
    /// machines where it did not succeed, and a workflow keeps the steps that did.
    pub async fn retry(&self, run: &str, failed: bool) -> Result<Submitted> {
        let request =
            RetryRequest { project: self.project.clone(), run: run.to_owned(), failed, idempotency_key: String::new() };
        Ok(answer(RunServiceClient::new(self.control()).retry(self.request(request))).await?.run.unwrap_or_default())
    }

    /// A run's output so far or, with `follow`, until the run has ended.
    pub fn logs(&self, run: &str, follow: bool) -> BoxStream<'static, Result<LogEvent>> {
        self.read_logs(run, follow, false)
    }

    /// The same, with the time at which it was written before each line.
    pub fn logs_with_times(&self, run: &str, follow: bool) -> BoxStream<'static, Result<LogEvent>> {
        self.read_logs(run, follow, true)
    }

    fn read_logs(&self, run: &str, follow: bool, has_times: bool) -> BoxStream<'static, Result<LogEvent>> {
        let (client, mut stamps) = (self.clone(), <[Stamps; 2]>::default());
        let text = move |stamps: &mut Stamps, chunk: LogChunk| match has_times {
            true => stamps.add(chunk.written_ms, &chunk.data),
            false => chunk.data.into(),
        };
        let mut request =
            LogsRequest { project: self.project.clone(), run: run.to_owned(), follow, attempt: 1, offset: 0 };
        let events = try_stream! {
            let (mut backoff, mut resumable, mut interrupted) = (Backoff::up_to(Duration::from_secs(2)), false, false);
            let mut result = Vec::new();
            'stream: loop {
                let error = match answer(RunServiceClient::new(client.control()).logs(client.request(request.clone()))).await {
                    Err(error) => error,
                    Ok(mut responses) => loop {
                        backoff.connected();
                        (resumable, interrupted) = (follow, false);
                        let response = match responses.message().await {
                            Ok(Some(response)) => response,
                            Ok(None) => break Error::unreachable("the stream ended early"),
                            Err(status) => break status.into(),
                        };
                        for chunk in response.chunks {
                            if chunk.attempt != request.attempt {
                                result.clear();
                                stamps = Default::default();
                                yield LogEvent::Attempt(chunk.attempt);
                            }
                            (request.attempt, request.offset) = (chunk.attempt, chunk.offset + chunk.data.len() as u64);
                            match chunk.stream() {
                                Stream::Stdout => yield LogEvent::Stdout(text(&mut stamps[0], chunk)),
                                Stream::Stderr => yield LogEvent::Stderr(text(&mut stamps[1], chunk)),
                                Stream::Result => result.extend_from_slice(&chunk.data),
                                _ => {}
                            }
                        }
                        if let Some(run) = response.run {
                            let run = Resource::try_from(run)?;
                            let status: RunStatus = run.status_as()?;
                            if !follow || status.phase.is_final() {
                                if let Ok(value) = serde_json::from_slice(&result) {
                                    yield LogEvent::Result(value);
                                }
                                yield LogEvent::Ended(Box::new(run));
                                break 'stream;
                            }
                            yield LogEvent::Waiting(status.reason);
                        }
                    },
                };
                // A token with too many streams open waits its turn.
                resumable |= follow && error.retry_after().is_some();
                if !resumable || !error.is_transient() {
                    Err(error.clone())?;
                }
                if !std::mem::replace(&mut interrupted, true) {
                    yield LogEvent::Interrupted(error);
                }
                backoff.wait().await;
            }
        };
        events.boxed()
    }
}
