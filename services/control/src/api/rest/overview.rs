//! States and counts.

use outrigger_model::{
    Duration,
    views::{ClusterCount, Items, JobResults, ProviderLoad, RunHistory, Service, Usage},
};
use outrigger_proto::v1::{
    FleetRequest, JobResultsRequest, ProviderLoadRequest, RunHistoryRequest, StatusRequest, UsageRequest,
    overview_service_client::OverviewServiceClient, system_service_client::SystemServiceClient,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    call::Call,
    input::{Json, NoQuery},
    problem::Result,
};

#[derive(Serialize, JsonSchema)]
pub struct Services {
    services: Vec<Service>,
}

pub async fn status(call: Call, _: NoQuery, _: ()) -> Result<Json<Services>> {
    let services = SystemServiceClient::new(call.rpc).status(StatusRequest {}).await?.into_inner().services;
    Ok(Json(Services { services: services.into_iter().map(Into::into).collect() }))
}

fn since_ms(since: Option<Duration>) -> u64 {
    since.map_or(0, |since| since.millis().max(1))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct UsageQuery {
    /// What to sum by.
    #[schemars(extend("enum" = ["token", "model", "provider"]))]
    by: String,
    /// Only from the start of the hour that this long ago falls in, as in `24h`.
    #[schemars(with = "String", skip_serializing_if = "Option::is_none")]
    since: Option<Duration>,
    /// Only this one's requests.
    provider: String,
}

impl Default for UsageQuery {
    fn default() -> Self {
        Self { by: "token".into(), since: None, provider: String::new() }
    }
}

pub async fn usage(call: Call, UsageQuery { by, since, provider }: UsageQuery, _: ()) -> Result<Json<Items<Usage>>> {
    let request = UsageRequest {
        project: call.project,
        by: by.clone(),
        since_ms: since_ms(since),
        provider,
        page_token: String::new(),
    };
    let mut totals = outrigger_proto::all_pages(|page_token| {
        let (mut client, request) =
            (SystemServiceClient::new(call.rpc.clone()), UsageRequest { page_token, ..request.clone() });
        async move {
            client.usage(request).await.map(|page| page.into_inner()).map(|page| (page.totals, page.next_page_token))
        }
    })
    .await?;
    totals.sort_by_key(|total| std::cmp::Reverse(total.requests));
    Ok(Json(totals.into_iter().map(|total| Usage::new(&by, total)).collect()))
}

pub async fn fleet(call: Call, _: NoQuery, _: ()) -> Result<Json<Items<ClusterCount>>> {
    let fleet = OverviewServiceClient::new(call.rpc).fleet(FleetRequest { project: call.project }).await?;
    Ok(Json(fleet.into_inner().clusters.into_iter().collect()))
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct HistoryQuery {
    /// From `1m` to `31d`; `24h` by default.
    #[schemars(with = "String", skip_serializing_if = "Option::is_none")]
    since: Option<Duration>,
}

pub async fn runs(call: Call, query: HistoryQuery, _: ()) -> Result<Json<RunHistory>> {
    let request = RunHistoryRequest { project: call.project, since_ms: since_ms(query.since) };
    Ok(Json(OverviewServiceClient::new(call.rpc).run_history(request).await?.into_inner().into()))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct JobsQuery {
    /// Up to 100, with commas between them.
    names: String,
}

pub async fn jobs(call: Call, query: JobsQuery, _: ()) -> Result<Json<Items<JobResults>>> {
    let request = JobResultsRequest { project: call.project, jobs: query.names.split(',').map(Into::into).collect() };
    Ok(Json(OverviewServiceClient::new(call.rpc).job_results(request).await?.into_inner().jobs.into_iter().collect()))
}

pub async fn providers(call: Call, _: NoQuery, _: ()) -> Result<Json<Items<ProviderLoad>>> {
    let load =
        OverviewServiceClient::new(call.rpc).provider_load(ProviderLoadRequest { project: call.project }).await?;
    Ok(Json(load.into_inner().providers.into_iter().collect()))
}
