//! Answering a workflow's approvals, and reading the outputs of its steps.

use outrigger_proto::v1::{DecideRequest, ListOutputsRequest, run_service_client::RunServiceClient};

use crate::{Client, Outputs, Result, answer};

impl Client {
    /// Lets a step that waits for a person succeed, and gives its name. The first answer stands. `step` may be left out if
    /// the workflow has only one approval, and `comment` may be empty.
    pub async fn approve_step(&self, run: &str, step: Option<&str>, comment: &str) -> Result<String> {
        self.decide_step(run, step, true, comment).await
    }

    /// The same, but the step does not succeed.
    pub async fn reject_step(&self, run: &str, step: Option<&str>, comment: &str) -> Result<String> {
        self.decide_step(run, step, false, comment).await
    }

    async fn decide_step(&self, run: &str, step: Option<&str>, approved: bool, comment: &str) -> Result<String> {
        let request = DecideRequest {
            project: self.project.clone(),
            run: run.to_owned(),
            step: step.unwrap_or_default().to_owned(),
            approved,
            comment: comment.to_owned(),
        };
        Ok(answer(RunServiceClient::new(self.control()).decide(self.request(request))).await?.step)
    }

    /// What the steps of a workflow's run that have ended wrote to `$OUTRIGGER_OUTPUT`, or what one of them did.
    pub async fn outputs(&self, run: &str, step: Option<&str>) -> Result<Vec<Outputs>> {
        let mut request = ListOutputsRequest {
            project: self.project.clone(),
            run: run.to_owned(),
            step: step.unwrap_or_default().to_owned(),
            page_token: String::new(),
        };
        let mut all = Vec::new();
        loop {
            let page =
                answer(RunServiceClient::new(self.control()).list_outputs(self.request(request.clone()))).await?;
            all.extend(page.outputs.into_iter().map(Outputs::from));
            if page.next_page_token.is_empty() {
                return Ok(all);
            }
            request.page_token = page.next_page_token;
        }
    }
}
