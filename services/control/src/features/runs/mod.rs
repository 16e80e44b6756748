//! Submitting, retrying and cancelling runs, and reading their output.

mod backlog;
mod keys;
mod logs;
pub mod naming;
mod retry;
mod submit;
mod tail;
mod waiting;

pub use backlog::Backlog;
pub use logs::Followers;
use outrigger_db::{
    resources::{Filter, Stored},
    writes::Mode,
};
use outrigger_model::{
    Action, Invalid, Kind, Labels,
    kinds::RunSpec,
    names::{self, JOB_LABEL},
    parse_spec,
};
use outrigger_proto::{
    Reason,
    v1::{
        CancelRequest, CancelResponse, LogsRequest, LogsResponse, RetryRequest, RetryResponse, SubmitRequest,
        SubmitResponse, Submitted, applied::Outcome, run_service_server::RunService,
    },
};
use outrigger_runtime::grpc::Replies;
use serde_json::Value;
use tonic::{Request, Response, Status};
pub use waiting::present;

use crate::{
    Control,
    auth::Principal,
    placement::choice::Choices,
    resources::{
        admit::{self, Template},
        not_found,
    },
};

/// Applies a JSON merge patch (RFC 7396).
pub fn merge(base: &mut Value, patch: Value) {
    match (base, patch) {
        (Value::Object(fields), Value::Object(changes)) => {
            for (key, change) in changes {
                if change.is_null() {
                    fields.shift_remove(&key);
                } else {
                    merge(fields.entry(key).or_insert_with(|| Value::Object(Default::default())), change);
                }
            }
        }
        (base, patch) => *base = patch,
    }
}

pub fn invalid(invalid: Invalid) -> Status {
    let [field, why] = [&invalid.field, &invalid.message].map(|text| text.chars().take(300).collect::<String>());
    Reason::Invalid.with_fields(format!("{field}: {why}"), [(field, why)])
}

fn runs_for(principal: &Principal, project: &str, kind: Kind) -> Filter {
    Filter { confined_to: principal.cluster().to_owned(), ..Filter::all(project, kind) }
}

impl Control {
    /// What a submission runs, and the labels that its job gives it.
    async fn template(
        &self,
        principal: &Principal,
        project: &str,
        job: &str,
        spec: &str,
    ) -> Result<(Template, Labels), Status> {
        let mut as_stored = false;
        let (spec, labels) = if job.is_empty() {
            (parse_spec(spec), Labels::new())
        } else {
            let stored = self.find_one(&runs_for(principal, project, Kind::Job), job).await?;
            let json = |text: &str| {
                serde_json::from_str(if text.is_empty() { "{}" } else { text })
                    .map_err(|error| invalid(Invalid::new("spec", error.to_string())))
            };
            let mut base = json(&stored.spec)?;
            merge(&mut base, serde_json::json!({"schedule": null}));
            let mut merged = base.clone();
            merge(&mut merged, json(spec)?);
            as_stored = merged == base;
            let mut labels = stored.labels.0;
            labels.insert(JOB_LABEL.into(), job.into());
            (parse_spec(&merged.to_string()), labels)
        };
        let spec: RunSpec = spec.map_err(invalid)?;
        let template = Template::new(project, &spec);
        principal.may_change(&template.scope)?;
        if !spec.secrets.is_empty() {
            if !as_stored {
                principal.may_name_secrets()?;
            }
            // Placement checks again. This tells the caller now.
            self.secrets.for_run(project, &spec.secrets).await?.map_err(|why| Reason::Invalid.status(why))?;
        }
        Ok((template, labels))
    }

    async fn run(&self, principal: &Principal, project: &str, name: &str) -> Result<(i64, Stored), Status> {
        let visible = |run: &Stored| ["", &run.scope, &run.location].contains(&principal.cluster());
        names::check_name(name).map_err(|_| not_found(Kind::Run, name))?;
        self.db.find_run(project, name).await?.filter(|(_, run)| visible(run)).ok_or_else(|| not_found(Kind::Run, name))
    }
}

#[tonic::async_trait]
impl RunService for Control {
    async fn submit(&self, request: Request<SubmitRequest>) -> Result<Response<SubmitResponse>, Status> {
        let principal = self.auth.of(&request).await?;
        let SubmitRequest { project, runs } = request.into_inner();
        let project = principal.may(Action::Write, &project)?;
        admit::within_limit(runs.len())?;

        Ok(Response::new(SubmitResponse { runs: self.submit_all(&principal, project, &runs).await? }))
    }

    async fn retry(&self, request: Request<RetryRequest>) -> Result<Response<RetryResponse>, Status> {
        let principal = self.auth.of(&request).await?;
        let RetryRequest { project, run, failed, idempotency_key } = request.get_ref();
        let project = principal.may(Action::Write, project)?;
        let (again, job) = self.again(project, self.run(&principal, project, run).await?.1, *failed).await?;
        let key = if idempotency_key.is_empty() { String::new() } else { format!("{run}\0{idempotency_key}") };
        let ((template, _), name) =
            (self.template(&principal, project, "", &again.spec).await?, naming::name(&job, &key));
        let mut new = template.run(Mode::Create, name.clone(), again.labels);
        Choices::new(&self.db, project).settle(&mut new, "").await?;
        let created = self.store(&principal, project, vec![new], false).await?[0].outcome() == Outcome::Created;
        Ok(Response::new(RetryResponse { run: Some(Submitted { name, created, rollout: template.is_rollout() }) }))
    }

    async fn cancel(&self, request: Request<CancelRequest>) -> Result<Response<CancelResponse>, Status> {
        let principal = self.auth.of(&request).await?;
        let CancelRequest { project, run: name } = request.get_ref();
        let project = principal.may(Action::Write, project)?;
        let (id, run) = self.run(&principal, project, name).await?;
        principal.may_change(&run.scope)?;
        self.db.cancel(project, id, &principal.actor()).await?;
        Ok(Response::new(CancelResponse { run: Some(self.run(&principal, project, name).await?.1.into_wire(project)) }))
    }

    type LogsStream = Replies<LogsResponse>;

    async fn logs(&self, request: Request<LogsRequest>) -> Result<Response<Self::LogsStream>, Status> {
        let principal = self.auth.of(&request).await?;
        let request = request.into_inner();
        let filter = runs_for(&principal, principal.may(Action::Read, &request.project)?, Kind::Run);
        let (id, _) = self.run(&principal, &filter.project, &request.run).await?;
        Ok(Response::new(self.followers.stream(principal, filter, id, request)?))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_patch_adds_replaces_and_removes() {
        let mut spec = json!({"command": ["a", "b"], "env": {"A": "1", "B": "2"}, "timeout": "5s"});
        merge(
            &mut spec,
            json!({"command": ["c"], "env": {"B": null, "C": "3"}, "placement": {"machine": "m", "cluster": null}}),
        );
        assert_eq!(
            spec,
            json!({"command": ["c"], "env": {"A": "1", "C": "3"}, "timeout": "5s", "placement": {"machine": "m"}})
        );
    }
}
