//! The agent programs. Adding one takes the release key, so only the CLI does that.

use outrigger_model::views::{Items, Release};
use outrigger_proto::v1::{DeleteReleaseRequest, ListReleasesRequest, release_service_client::ReleaseServiceClient};

use super::{
    call::Call,
    input::{Json, NoQuery},
    problem::Result,
};

pub async fn list(call: Call, _: NoQuery, _: ()) -> Result<Json<Items<Release>>> {
    let listed = ReleaseServiceClient::new(call.rpc).list_releases(ListReleasesRequest {}).await?;
    Ok(Json(listed.into_inner().releases.into_iter().collect()))
}

pub async fn delete(call: Call, _: NoQuery, _: ()) -> Result<()> {
    ReleaseServiceClient::new(call.rpc).delete_release(DeleteReleaseRequest { digest: call.name }).await?;
    Ok(())
}
