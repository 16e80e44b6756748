//! Answering a workflow's approvals, and reading outputs and artifacts.

use futures::TryStreamExt;
use outrigger_model::views::{Artifact, Outputs};
use outrigger_proto::v1::{
    DecideRequest, ListArtifactsRequest, ListOutputsRequest, ReadArtifactRequest, run_service_client::RunServiceClient,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    call::Call,
    input::{Json, NoQuery},
    output::File,
    problem::Result,
};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Answer {
    /// It may be left out if the workflow has only one approval.
    step: String,
    comment: String,
}

async fn decide(call: Call, Answer { step, comment }: Answer, approved: bool) -> Result<()> {
    RunServiceClient::new(call.rpc)
        .decide(DecideRequest { project: call.project, run: call.name, step, approved, comment })
        .await?;
    Ok(())
}

pub async fn approve(call: Call, _: NoQuery, Json(answer): Json<Answer>) -> Result<()> {
    decide(call, answer, true).await
}

pub async fn reject(call: Call, _: NoQuery, Json(answer): Json<Answer>) -> Result<()> {
    decide(call, answer, false).await
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "{T}Page")]
pub struct Paged<T> {
    items: Vec<T>,
    /// Absent on the last page.
    #[serde(skip_serializing_if = "String::is_empty")]
    next_page_token: String,
}

fn paged<T: From<W>, W>(items: Vec<W>, next_page_token: String) -> Json<Paged<T>> {
    Json(Paged { items: items.into_iter().map(T::from).collect(), next_page_token })
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct OutputsQuery {
    /// Only this step's.
    step: String,
    page_token: String,
}

pub async fn outputs(
    call: Call,
    OutputsQuery { step, page_token }: OutputsQuery,
    _: (),
) -> Result<Json<Paged<Outputs>>> {
    let request = ListOutputsRequest { project: call.project, run: call.name, step, page_token };
    let page = RunServiceClient::new(call.rpc).list_outputs(request).await?.into_inner();
    Ok(paged(page.outputs, page.next_page_token))
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct ArtifactsQuery {
    /// Only this file, or those in this folder.
    path: String,
    page_token: String,
}

pub async fn artifacts(
    call: Call,
    ArtifactsQuery { path, page_token }: ArtifactsQuery,
    _: (),
) -> Result<Json<Paged<Artifact>>> {
    let request = ListArtifactsRequest { project: call.project, run: call.name, path, page_token };
    let page = RunServiceClient::new(call.rpc).list_artifacts(request).await?.into_inner();
    Ok(paged(page.artifacts, page.next_page_token))
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct ContentQuery {
    /// As it is listed. It must be given.
    path: String,
}

pub async fn content(call: Call, ContentQuery { path }: ContentQuery, _: ()) -> Result<File> {
    let request = ReadArtifactRequest { project: call.project, run: call.name, path, offset: 0 };
    let mut parts = RunServiceClient::new(call.rpc).read_artifact(request).await?.into_inner();
    let bytes = parts.message().await?.and_then(|first| first.artifact).unwrap_or_default().bytes;
    Ok(File { bytes, parts: Box::pin(parts.map_ok(|part| part.data)) })
}
