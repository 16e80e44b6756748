//! Asking nodes, and reading what callers have used through them.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use outrigger_proto::{
    time::millis,
    v1::{
        PingNodeRequest, RefreshRequest, UsageRequest, machine_service_client::MachineServiceClient,
        system_service_client::SystemServiceClient,
    },
};

use crate::{Client, Refreshed, Result, UsageTotal, answer};

impl Client {
    /// The time from the edge to a machine's node and back.
    pub async fn ping(&self, machine: &str) -> Result<Duration> {
        Ok(Duration::from_micros(self.ping_node(machine).await?.round_trip_us))
    }

    /// The requests and connections that a machine's node carries to providers.
    pub async fn in_flight(&self, machine: &str) -> Result<u32> {
        Ok(self.ping_node(machine).await?.in_flight)
    }

    async fn ping_node(&self, machine: &str) -> Result<outrigger_proto::v1::PingNodeResponse> {
        let request = PingNodeRequest { project: self.project.clone(), machine: machine.to_owned() };
        answer(MachineServiceClient::new(self.control()).ping_node(self.request(request))).await
    }

    /// Sends nodes their configs anew, and gives each one's result as it comes. An empty machine or cluster is all.
    pub async fn refresh(&self, machine: &str, cluster: &str) -> Result<BoxStream<'static, Result<Refreshed>>> {
        let request =
            RefreshRequest { project: self.project.clone(), machine: machine.to_owned(), cluster: cluster.to_owned() };
        Ok(answer(MachineServiceClient::new(self.control()).refresh(self.request(request))).await?.err_into().boxed())
    }

    /// Totals by `token`, `model` or `provider`: of all that is kept, or from the hour that `since` ago falls in.
    pub async fn usage(&self, by: &str, since: Option<Duration>) -> Result<Vec<UsageTotal>> {
        let request = UsageRequest {
            project: self.project.clone(),
            by: by.to_owned(),
            since_ms: since.map_or(0, |since| millis(since).max(1)),
            ..UsageRequest::default()
        };
        let request = &request;
        let mut totals = outrigger_proto::all_pages(async |page_token| {
            let request = self.request(UsageRequest { page_token, ..request.clone() });
            let page = answer(SystemServiceClient::new(self.control()).usage(request)).await;
            page.map(|page| (page.totals, page.next_page_token))
        })
        .await?;
        totals.sort_by_key(|total| std::cmp::Reverse(total.requests));
        Ok(totals)
    }
}
