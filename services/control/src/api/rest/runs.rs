//! Starting, cancelling and retrying runs, and reading their output.

use async_stream::try_stream;
use outrigger_model::{
    Invalid, Kind, Labels, Resource,
    kinds::{RunSpec, RunStatus, Schedule, scalar},
    stamps::Stamps,
    views::{Items, Time},
};
use outrigger_proto::v1::{
    CancelRequest, LogsRequest, RetryRequest, Stream, Submission, SubmitRequest, Submitted,
    run_service_client::RunServiceClient,
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{
    call::{Call, decode},
    input::{Json, Keyed, Manifest, NoQuery},
    output::{Made, Run, Text},
    problem::{Problem, Result},
    resources,
};

async fn started(call: Call, run: Option<Submitted>) -> Result<Made<Run>> {
    let Submitted { name, created, .. } = run.unwrap_or_default();
    let named = Resource::new(Kind::Run, &name, Value::Object(Map::new()));
    Ok(Made { is_new: created, output: Run(Call { kind: Kind::Run.to_string(), name, ..call }.get_or(named).await?) })
}

async fn submit(call: Call, submission: Submission) -> Result<Made<Run>> {
    let request = SubmitRequest { project: call.project.clone(), runs: vec![submission] };
    let run = RunServiceClient::new(call.rpc.clone()).submit(request).await?.into_inner().runs.pop();
    started(call, run).await
}

pub async fn create(call: Call, query: NoQuery, input: Keyed<Manifest>) -> Result<Made<Run>> {
    if !input.1.0["metadata"]["name"].is_null() {
        let Made { is_new, output } = resources::create(call, query, input).await?;
        return Ok(Made { is_new, output: Run(output) });
    }
    let Keyed(idempotency_key, Manifest(manifest)) = input;
    let wanted = resources::complete(&Call { name: "unnamed".into(), ..call.clone() }, manifest)?;
    let (spec, labels) = (wanted.spec.to_string(), wanted.metadata.labels.clone());
    submit(call, Submission { spec, labels, idempotency_key, ..Submission::default() }).await
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Start {
    /// A JSON merge patch for the job's spec, for this run alone. A workflow takes none.
    spec: Map<String, Value>,
    labels: Labels,
    /// Values for its parameters: text, whole numbers, true or false.
    parameters: Map<String, Value>,
}

pub async fn start(
    call: Call,
    _: NoQuery,
    Keyed(idempotency_key, Json(start)): Keyed<Json<Start>>,
) -> Result<Made<Run>> {
    let (spec, name) = (Value::from(start.spec).to_string(), call.name.clone());
    let (job, workflow) =
        if call.kind == Kind::Workflow.as_str() { (String::new(), name) } else { (name, String::new()) };
    let as_text = |(name, value): (String, Value)| match scalar(&value) {
        Ok(text) => Ok((name, text)),
        Err(why) => Err(Invalid::new(format!("parameters.{name}"), why)),
    };
    let parameters = start.parameters.into_iter().map(as_text).collect::<Result<_, _>>()?;
    submit(call, Submission { spec, job, workflow, labels: start.labels, idempotency_key, parameters, followed: false })
        .await
}

pub async fn cancel(call: Call, _: NoQuery, _: ()) -> Result<Resource> {
    let request = CancelRequest { project: call.project, run: call.name };
    decode(RunServiceClient::new(call.rpc).cancel(request).await?.into_inner().run)
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct RetryOptions {
    /// Only what did not succeed: of a rollout, only those machines; of a workflow, only those steps and the ones after them.
    failed: bool,
}

pub async fn retry(call: Call, _: NoQuery, Keyed(key, Json(options)): Keyed<Json<RetryOptions>>) -> Result<Made<Run>> {
    let request = RetryRequest {
        project: call.project.clone(),
        run: call.name.clone(),
        failed: options.failed,
        idempotency_key: key,
    };
    let run = RunServiceClient::new(call.rpc.clone()).retry(request).await?.into_inner().run;
    started(call, run).await
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct LogsQuery {
    /// Goes on until the run has ended.
    follow: bool,
    /// Only this attempt, counted from 1. All by default.
    attempt: u32,
    /// With `attempt` and all streams: leaves out so many bytes, which have been read already.
    offset: u64,
    stream: Streams,
    /// Begins each line with the time at which it was written.
    timestamps: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
enum Streams {
    #[default]
    All,
    Stdout,
    Stderr,
    Result,
}

/// How many attempts a run has made, and how many it may come to.
fn attempts(run: &Resource) -> Result<(u32, u32)> {
    let (spec, status): (RunSpec, RunStatus) = (serde_json::from_value(run.spec.clone())?, run.status_as()?);
    let made = status.attempts.len() as u32;
    Ok((made, if status.phase.is_final() || spec.rollout.is_some() { made } else { spec.retry.attempts }))
}

fn no_attempt(run: &str, attempt: u32, made: u32) -> tonic::Status {
    outrigger_proto::Reason::NotFound.status(format!("run {run} has no attempt {attempt}: it has made {made}"))
}

pub async fn logs(
    call: Call,
    LogsQuery { follow, attempt, offset, stream, timestamps }: LogsQuery,
    _: (),
) -> Result<Text> {
    if offset > 0 && (attempt == 0 || stream != Streams::All) {
        return Err(Problem::malformed("offset needs an attempt, and all streams"));
    }
    if offset > 0 && timestamps {
        return Err(Problem::malformed("offset counts bytes without timestamps, so give only one of them"));
    }
    let (run, mut stamps) = (call.get().await?, timestamps.then(Stamps::default));
    if let Some(what) = ["rollout", "workflow"].into_iter().find(|what| !run.spec[what].is_null()) {
        let label = outrigger_model::names::PARENT_LABEL;
        let why = format!("the output of a {what} is its children's, which have the label {label}={}", call.name);
        return Err(outrigger_proto::Reason::Refused.status(why).into());
    }
    if attempt > 0 {
        let (made, possible) = attempts(&run)?;
        if attempt > if follow { possible } else { made } {
            return Err(no_attempt(&call.name, attempt, made).into());
        }
    }
    let name = call.name.clone();
    let request = LogsRequest { project: call.project, run: call.name, follow, attempt, offset };
    let mut responses = RunServiceClient::new(call.rpc).logs(request).await?.into_inner();
    let is_wanted = move |of| {
        matches!(
            (stream, of),
            (Streams::All | Streams::Stdout, Stream::Stdout)
                | (Streams::All | Streams::Stderr, Stream::Stderr)
                | (Streams::All | Streams::Result, Stream::Result)
        )
    };
    Ok(Text(Box::pin(try_stream! {
        while let Some(response) = responses.message().await? {
            let status = response.run.map(|run| outrigger_db::parse_stored::<RunStatus>(&run.status, || format!("the status of run {name}")));
            let status = status.transpose().map_err(tonic::Status::from)?;
            let made = status.filter(|it| it.phase.is_final()).map(|it| it.attempts.len() as u32);
            if let Some(made) = made.filter(|made| *made < attempt) {
                Err(no_attempt(&name, attempt, made))?;
            }
            for chunk in response.chunks {
                if attempt > 0 && chunk.attempt > attempt {
                    return;
                }
                if is_wanted(chunk.stream()) {
                    yield stamps.as_mut().map_or(chunk.data.clone(), |stamps| stamps.add(chunk.written_ms, &chunk.data).into());
                }
            }
        }
    })))
}

pub async fn due_times(call: Call, _: NoQuery, _: ()) -> Result<Json<Items<Time>>> {
    let schedule: Option<Schedule> = serde_json::from_value(call.get().await?.spec["schedule"].take())?;
    let rule = schedule
        .filter(|schedule| !schedule.suspend && !schedule.is_at_boot())
        .map(|schedule| schedule.rule())
        .transpose();

    Ok(Json(rule?.iter().flat_map(|rule| rule.after(jiff::Timestamp::now())).take(10).map(Time).collect()))
}
