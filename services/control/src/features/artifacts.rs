//! Artifacts, for the machines that make and need them. An attempt writes only its own, and reads only its inputs.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use bytes::Bytes;
use outrigger_db::{
    artifacts::{Choice, HeldAttempt, NewArtifact, StoredArtifact},
    parse_stored,
};
use outrigger_identity::sha256_hex;
use outrigger_model::{
    Invalid,
    artifacts::{MAX_FILES, check_own_path, check_path},
    kinds::RunSpec,
    names::quoted,
};
use outrigger_proto::{
    BLOB_PART_BYTES, Reason,
    v1::{Artifact, Fence, GetInputRequest, ListArtifactsResponse, ListInputsRequest, PutArtifactRequest},
};
use outrigger_runtime::Pace;
use parking_lot::Mutex;
use tonic::Status;
use uuid::Uuid;

use crate::{features::context::Context, store::blobs};

const POLL: Duration = Duration::from_secs(30);
/// How long a replica goes by its own count of a project's bytes.
const COUNT_LASTS: Duration = Duration::from_secs(5);

pub struct Artifacts {
    context: Context,
    /// By project, with when they were counted.
    bytes: Mutex<HashMap<String, (u64, Instant)>>,
}

pub fn check_readable(StoredArtifact { artifact, .. }: &StoredArtifact, offset: u64) -> Result<(), Status> {
    if artifact.expired {
        Err(Reason::Refused
            .status(format!("the artifact {} has expired, as its artifacts.keep said", quoted(&artifact.path))))
    } else if !offset.is_multiple_of(BLOB_PART_BYTES as u64) || offset > artifact.bytes {
        Err(Invalid::new("offset", "no part of the artifact begins there").into())
    } else {
        Ok(())
    }
}

async fn collect(context: Context) -> Result<Pace, Status> {
    let found = context.db.expire_artifacts().await? | context.stores.collect(&context.db).await?;
    Ok(Pace::again_if(found))
}

impl Artifacts {
    pub fn start(context: &Context) -> Self {
        let period = POLL.min(context.config.retention.runs.get() / 2).max(Duration::from_millis(500));
        context.every("artifacts", period, &[], collect);
        Self { context: context.clone(), bytes: Mutex::default() }
    }

    async fn attempt(&self, machine: Uuid, fence: Option<Fence>) -> Result<(HeldAttempt, RunSpec), Status> {
        let held = self.context.db.held_attempt(machine, fence.unwrap_or_default()).await?;
        let held = held.ok_or_else(|| Reason::NotFound.status("this machine does not hold that attempt"))?;
        let spec = parse_stored(&held.spec, || "a run's spec".into())?;
        Ok((held, spec))
    }

    /// Counts a new file against its attempt and its project.
    async fn admit(&self, project: &str, maker: i64, bytes: u64) -> Result<(), Status> {
        let Context { db, config, .. } = &self.context;
        let (of_attempt, of_project) = (config.limits.artifact_bytes, config.limits.project_artifact_bytes);
        let refuse = |why: String| Err(Reason::Refused.status(why));
        let (files, made) = db.artifacts_made(maker).await?;
        if files >= MAX_FILES {
            return refuse(format!("it has more than the limit of {MAX_FILES} artifacts; pack them with tar"));
        } else if made.saturating_add(bytes) > of_attempt {
            return refuse(format!("its artifacts are more than limits.artifact_bytes, which is {of_attempt}"));
        }
        let fits = |used: u64| used + bytes <= of_project;
        if self.bytes.lock().get(project).is_none_or(|(used, at)| at.elapsed() > COUNT_LASTS || !fits(*used)) {
            let used = db.artifact_bytes(project).await?;
            self.bytes.lock().insert(project.to_owned(), (used, Instant::now()));
        }
        match self.bytes.lock().get_mut(project).filter(|(used, _)| fits(*used)) {
            Some((used, _)) => *used += bytes,
            None => {
                return refuse(format!(
                    "the project's artifacts would be more than limits.project_artifact_bytes, which is {of_project}; delete old runs, or give artifacts.keep"
                ));
            }
        }
        Ok(())
    }

    /// Gives the offset of the part that is due next.
    pub async fn put(&self, machine: Uuid, request: PutArtifactRequest) -> Result<u64, Status> {
        let (db, PutArtifactRequest { fence, path, executable, part }) = (&self.context.db, request);
        let ((held, spec), fence, sent) =
            (self.attempt(machine, fence).await?, fence.unwrap_or_default(), part.unwrap_or_default());
        check_own_path(&path).map_err(Invalid::at("path"))?;
        if !blobs::is_digest(&sent.digest) {
            return Err(Invalid::new("digest", "give its SHA-256 in lower-case hex").into());
        }
        let (step, part) = match &spec.step {
            Some(of) => (of.name.as_str(), of.part.as_str()),
            None => ("", held.machine_in_rollout.as_deref().unwrap_or_default()),
        };
        let path = [step, part, &path].into_iter().filter(|name| !name.is_empty()).collect::<Vec<_>>().join("/");
        let artifact = Artifact { path, bytes: sent.bytes, digest: sent.digest.clone(), executable, expired: false };

        let mut found = db.artifact(held.holder, &artifact.path).await?;
        if found.is_none() {
            self.admit(&held.project, fence.run, artifact.bytes).await?;
            let keep_ms = spec.artifacts.as_ref().and_then(|it| it.keep).map(|keep| keep.millis() as i64);
            let blob_name = &format!(
                "artifact/{}",
                sha256_hex(format!("{}/{}/{}", fence.run, fence.token, artifact.path).as_bytes())
            );
            let place = self.context.stores.new_place();
            db.declare_artifact(
                &held,
                fence,
                NewArtifact { artifact: &artifact, step, part, keep_ms, blob_name, place },
            )
            .await?;
            found = db.artifact(held.holder, &artifact.path).await?;
        }
        match found {
            None => Err(Reason::NotFound.status("that attempt has ended, or its run was deleted")),
            Some(found) if found.artifact != artifact => {
                Err(Reason::Refused.status("the file has changed since its upload began"))
            }
            Some(StoredArtifact { blob: None, .. }) => Ok(0),
            Some(StoredArtifact { blob: Some((blob, name)), .. }) => {
                self.context.blobs(&held.project).await?.append(blob, &name, sent).await
            }
        }
    }

    pub async fn inputs(&self, machine: Uuid, request: ListInputsRequest) -> Result<ListArtifactsResponse, Status> {
        let (held, spec) = self.attempt(machine, request.fence).await?;
        let choice = Choice { steps: Some(spec.step.as_ref().map_or(&[], |of| &of.inputs)), ..Choice::default() };
        let (artifacts, next_page_token) = self.context.db.artifacts(held.holder, choice, &request.page_token).await?;
        Ok(ListArtifactsResponse { artifacts, next_page_token })
    }

    pub async fn input(
        &self,
        machine: Uuid,
        GetInputRequest { fence, path, offset }: GetInputRequest,
    ) -> Result<Bytes, Status> {
        let (held, spec) = self.attempt(machine, fence).await?;
        check_path(&path).map_err(Invalid::at("path"))?;
        let is_input = |found: &StoredArtifact| spec.step.as_ref().is_some_and(|of| of.inputs.contains(&found.step));
        let found = self.context.db.artifact(held.holder, &path).await?.filter(is_input);
        let found = found.ok_or_else(|| Reason::NotFound.status("that attempt has no such input"))?;
        check_readable(&found, offset)?;
        match found.blob.filter(|(blob, _)| blob.is_whole && offset < blob.bytes) {
            Some((blob, name)) => {
                self.context.blobs(&held.project).await?.part(&blob, &name, offset / BLOB_PART_BYTES as u64).await
            }
            None => Err(Invalid::new("offset", "no part of the artifact begins there").into()),
        }
    }
}
