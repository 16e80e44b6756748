//! Reading what a run has made: its outputs and its artifacts.

use async_stream::try_stream;
use outrigger_db::{Stored, artifacts::Choice, audit::NewEntry, resources::Filter};
use outrigger_model::{Invalid, Kind, artifacts::check_path, kinds::RunSpec, names::quoted, unknown_name};
use outrigger_proto::{BLOB_PART_BYTES, Reason, v1::*};
use outrigger_runtime::grpc::Replies;
use tonic::Status;

use super::Runs;
use crate::{
    authz::{self, Subject, Target, Verb, authorise},
    features::{artifacts, workflows},
};

fn text<'a>(field: &str, text: &'a str) -> Result<&'a str, Invalid> {
    if text.contains('\0') { Err(Invalid::new(field, "it has a zero byte")) } else { Ok(text) }
}

impl Runs {
    /// A run whose logs the subject may read, with the id of the run that holds its results; and its own id, if that is another.
    async fn holder(
        &self,
        subject: &Subject,
        project: &str,
        run: &str,
    ) -> Result<(Filter, Stored, i64, Option<i64>), Status> {
        let filter = authz::filter(subject, Verb::Logs, Kind::Run, project)?;
        let (id, run) = self.find(&filter, run).await?;
        let holder = self.context.db.holder_of(id).await?;
        Ok((filter, run, holder, (holder != id).then_some(id)))
    }

    pub async fn outputs(&self, subject: &Subject, request: ListOutputsRequest) -> Result<ListOutputsResponse, Status> {
        let (_, run, holder, _) = self.holder(subject, &request.project, &request.run).await?;
        let (spec, asked) = (run.parse_spec::<RunSpec>()?, Some(request.step).filter(|step| !step.is_empty()));
        let known: Vec<_> = match (&spec.workflow, &spec.step) {
            (Some(workflow), _) => workflow.steps.iter().map(|step| step.name.as_str()).collect(),
            (_, Some(of)) => vec![&of.name],
            _ => {
                return Err(Reason::Refused
                    .status(format!("only a workflow's steps have outputs, and run {} is none", run.name)));
            }
        };
        if let Some(step) = asked.as_ref().filter(|step| !known.contains(&step.as_str())) {
            return Err(Invalid::new("step", unknown_name("step", step, &known)).into());
        }
        let step = spec.step.as_ref().map(|of| of.name.as_str()).or(asked.as_deref());
        let page =
            self.context.db.step_results(holder, step, text("pageToken", &request.page_token)?.split_once('/')).await?;
        let mut next_page_token = String::new();
        if let Some(last) = page.last()
            && !self.context.db.step_results(holder, step, Some((&last.step, &last.part))).await?.is_empty()
        {
            next_page_token = format!("{}/{}", last.step, last.part);
        }
        let only_part = spec.step.as_ref().map(|of| &of.part).filter(|part| !part.is_empty());
        let outputs = page.into_iter().filter(|result| only_part.is_none_or(|part| *part == result.part));
        let outputs =
            outputs.map(|it| Outputs { values: workflows::values_of(&it.outputs), step: it.step, part: it.part });
        Ok(ListOutputsResponse { outputs: outputs.filter(|it| !it.values.is_empty()).collect(), next_page_token })
    }

    pub async fn artifacts(
        &self,
        subject: &Subject,
        request: ListArtifactsRequest,
    ) -> Result<ListArtifactsResponse, Status> {
        let (_, _, holder, maker) = self.holder(subject, &request.project, &request.run).await?;
        let path = Some(request.path.trim_end_matches('/')).filter(|_| !request.path.is_empty());
        path.map_or(Ok(()), check_path).map_err(Invalid::at("path"))?;
        let (choice, after) = (Choice { maker, path, steps: None }, text("pageToken", &request.page_token)?);
        let (artifacts, next_page_token) = self.context.db.artifacts(holder, choice, after).await?;
        Ok(ListArtifactsResponse { artifacts, next_page_token })
    }

    pub async fn read_artifact(
        &self,
        subject: Subject,
        request: ReadArtifactRequest,
    ) -> Result<Replies<ReadArtifactResponse>, Status> {
        let ReadArtifactRequest { project, run, path, offset } = request;
        authorise(&subject, Verb::Get, Target::Artifacts.of(&project))?;
        let (filter, run, holder, maker) = self.holder(&subject, &project, &run).await?;
        check_path(&path).map_err(Invalid::at("path"))?;
        let db = &self.context.db;
        let (listed, _) = db.artifacts(holder, Choice { maker, path: Some(&path), steps: None }, "").await?;
        let found =
            db.artifact(holder, &path).await?.filter(|_| listed.first().is_some_and(|first| first.path == path));
        let found = found
            .ok_or_else(|| Reason::NotFound.status(format!("run {} has no artifact {}", run.name, quoted(&path))))?;
        artifacts::check_readable(&found, offset)?;
        // It may hold all of a database.
        self.context.audited_reads.spend(subject.account())?;
        let (actor, targets) = (subject.actor(), vec![format!("run/{}", run.name)]);
        let detail = if offset == 0 { path } else { format!("{path}, from byte {offset}") };
        db.audit(&[NewEntry {
            project: filter.project.clone(),
            actor,
            action: "read-artifact".into(),
            targets,
            refused: false,
            detail,
        }])
        .await?;
        let (blobs, mut checked) = (self.context.blobs(&filter.project).await?, std::time::Instant::now());
        let (permit, auth) = self.followers.admit(&subject)?;
        Ok(Box::pin(try_stream! {
            let _permit = permit;
            yield ReadArtifactResponse { artifact: Some(found.artifact), ..ReadArtifactResponse::default() };
            let Some((blob, name)) = found.blob else { return };
            for index in offset / BLOB_PART_BYTES as u64..blob.parts {
                // A large file takes long, and its reader may lose the right meanwhile.
                if checked.elapsed().as_secs() >= 1 {
                    authorise(&auth.again(&subject).await?, Verb::Get, Target::Artifacts.of(""))?;
                    checked = std::time::Instant::now();
                }
                yield ReadArtifactResponse { artifact: None, data: blobs.part(&blob, &name, index).await? };
            }
        }))
    }
}
