//! Listing, pulling and pushing an architecture's state.

use outrigger_db::{
    architectures::{ArchitectureStep, Due},
    audit::NewEntry,
    resources::Filter,
    states::{NewState, StoredState},
};
use outrigger_model::kinds::{ArchitecturePhase, ArchitectureRef, ArchitectureSpec, Engine, to_json};
use outrigger_orders::{Seen, state::Version};
use outrigger_proto::{
    Reason,
    v1::{BlobPart, PullStateResponse, Reference, StateVersion},
};
use outrigger_receipts::Record;
use outrigger_runtime::{StreamLimit, grpc::Replies};
use tonic::Status;

use super::{
    custody::{Additions, Custody, Host},
    requests::{Architectures, of_architecture},
    surroundings::Surroundings,
    tick::State,
};
use crate::{
    authz::{Subject, Target, Verb, authorise},
    features::resources::resolve,
};

/// How often a push is tried on an architecture that keeps changing.
const TRIES: usize = 20;

/// Each pull holds a part or two in memory for as long as its caller does not read.
pub(super) fn pull_limit() -> StreamLimit {
    StreamLimit::new("pulls of states", 32)
}

fn refused(why: impl Into<String>) -> Status {
    Reason::Refused.status(why.into())
}

fn internal(error: impl std::fmt::Display) -> Status {
    Reason::Internal.status(error.to_string())
}

/// The number of the version that is the latest state, or why there is none.
fn latest(custody: Option<&Custody>, all: &[StoredState]) -> Result<i64, String> {
    let newest = all.first().map(|stored| &stored.state);
    let Some(custody) =
        custody.filter(|custody| custody.head.is_some() || custody.known.is_some() || custody.behind.is_some())
    else {
        return newest.map(|state| state.number).ok_or_else(|| "it has no state yet".into());
    };
    let is_current = |known: &Seen| {
        known.backend.is_empty() || known.position.as_ref() == custody.head.as_ref().map(|head| &head.version.position)
    };
    match (&custody.behind, custody.known.as_ref().filter(|known| !is_current(known)), &custody.head) {
        (Some(behind), ..) => Err(format!(
            "machine {} may have a later state than control; wait for that, or name an earlier one with --version",
            behind.host.name
        )),
        (_, Some(known), _) => {
            Err(format!("its state is in its backend {:?}; read it there with `tofu state pull`", known.backend))
        }
        (.., head) => head.as_ref().map(|head| head.number).ok_or_else(|| "it has no state yet".into()),
    }
}

/// As OpenTofu has it. `is_same` says whether the two have the same content.
fn check_follows(new: &Version, current: &Seen, is_same: bool) -> Result<(), String> {
    let Some(old) = current.position.as_ref().filter(|_| current.has_resources) else { return Ok(()) };
    let own = &new.position;
    if !old.lineage.is_empty() && own.lineage != old.lineage {
        Err(format!("the state has another lineage: {:?}, not {:?}", own.lineage, old.lineage))
    } else if own.serial < old.serial {
        Err(format!("the state is older: its serial is {}, and the present one's is {}", own.serial, old.serial))
    } else if own.serial == old.serial && !is_same {
        Err(format!("the state differs from the present one, but has the same serial, {}; raise that", own.serial))
    } else {
        Ok(())
    }
}

/// A state on its way in.
struct Push<'a> {
    subject: &'a Subject,
    version: Version,
    content: blake3::Hash,
    force: bool,
}

/// Whatever its line ends and its indentation. White space within a string counts.
fn content(mut state: Vec<u8>) -> blake3::Hash {
    let (mut is_in_string, mut is_escaped) = (false, false);
    state.retain(|byte| {
        is_in_string ^= *byte == b'"' && !is_escaped;
        is_escaped = *byte == b'\\' && !is_escaped;
        is_in_string || !byte.is_ascii_whitespace()
    });
    blake3::hash(&state)
}

impl Architectures {
    /// Also gives the custody of the architecture, unless that was deleted.
    async fn versions(
        &self,
        filter: &Filter,
        own: &ArchitectureRef,
    ) -> Result<(Vec<StoredState>, Option<Custody>), Status> {
        let place = Filter { cluster: own.cluster.clone(), namespace: own.namespace.clone(), ..filter.clone() };
        let due = match self.context.db.find(&place, &own.name).await?.pop() {
            Some(found) => self.context.db.architecture(found.uid).await?,
            None => None,
        };
        let state = due.as_ref().map(State::of).transpose().map_err(internal)?;
        Ok((self.context.db.states(&filter.project, own).await?, state.map(|state| state.custody)))
    }

    pub async fn list_versions(
        &self,
        subject: &Subject,
        reference: Option<Reference>,
    ) -> Result<Vec<StateVersion>, Status> {
        let (filter, own) = self.place(subject, reference).await?;
        let (all, custody) = self.versions(&filter, &own).await?;
        Ok(all.iter().map(|stored| shown(stored, custody.as_ref())).collect())
    }

    pub async fn pull(
        &self,
        subject: &Subject,
        reference: Option<Reference>,
        number: u64,
    ) -> Result<Replies<PullStateResponse>, Status> {
        authorise(subject, Verb::Get, Target::States.of(""))?;
        let permit = self.pulls.acquire(subject.account())?;
        let (filter, own) = &self.place(subject, reference).await?;
        let (all, custody) = self.versions(filter, own).await?;
        let is_named = number != 0;
        let number = if !is_named { latest(custody.as_ref(), &all).map_err(refused)? } else { number as i64 };
        let stored = all.iter().find(|stored| stored.state.number == number).ok_or_else(|| {
            Reason::NotFound.status(format!(
                "it has no version {number}; `outrigger state list {}` shows those that it has",
                own.name
            ))
        })?;
        if stored.state.digest.is_empty() {
            return Err(refused("control did not have that state: it is in its backend, or only on its machine"));
        }
        let version = shown(stored, custody.as_ref());
        if !is_named && !version.complete {
            return Err(refused(format!(
                "its latest state may lack resources, which a plan from it would make again; to take it all the same, give --version {number}"
            )));
        }
        let (blobs, digest) = (self.context.blobs(&filter.project).await?, stored.state.digest.clone());
        let (blob, mut version) = (blobs.find(&digest).await?, Some(version));
        self.context.audited_reads.spend(subject.account())?;
        self.audit_state(subject, &filter.project, own, "pull-state", number).await?;
        Ok(Box::pin(async_stream::try_stream! {
            let _permit = permit;
            for index in 0..blob.parts {
                yield PullStateResponse { version: version.take(), data: blobs.part(&blob, &digest, index).await? };
            }
        }))
    }

    async fn audit_state(
        &self,
        subject: &Subject,
        project: &str,
        own: &ArchitectureRef,
        action: &str,
        number: i64,
    ) -> Result<(), Status> {
        let entry = NewEntry {
            project: project.to_owned(),
            actor: subject.actor(),
            action: action.into(),
            targets: vec![format!("architecture/{own}")],
            refused: false,
            detail: format!("version {number}"),
        };
        Ok(self.context.db.audit(&[entry]).await?)
    }

    /// Takes a part of a state that is about to be pushed, and gives the offset of the part that is due next.
    pub async fn upload(&self, subject: &Subject, reference: Reference, part: BlobPart) -> Result<u64, Status> {
        let target = self.push_target(subject, reference).await?;
        self.context.blobs(&target.project).await?.put(part).await
    }

    async fn push_target(&self, subject: &Subject, reference: Reference) -> Result<Due, Status> {
        authorise(subject, Verb::Apply, Target::States.of(&reference.project))?;
        let gone = || {
            Reason::NotFound.status(
                "there is no such architecture; apply it with suspend: true, push its state, and then resume it",
            )
        };
        let resolved = resolve(&self.context.db, subject, Verb::Apply, of_architecture(Some(reference))).await;
        let (_, found) =
            resolved.map_err(|status| if Reason::of(&status) == Some(Reason::NotFound) { gone() } else { status })?;
        self.context.db.architecture(found.uid).await?.ok_or_else(gone)
    }

    /// Gives the number of the new version.
    pub async fn push(
        &self,
        subject: &Subject,
        reference: Reference,
        digest: &str,
        force: bool,
    ) -> Result<i64, Status> {
        let due = self.push_target(subject, reference.clone()).await?;
        if force {
            authorise(subject, Verb::Force, Target::States.of(""))?;
        }
        let _turn = self.pushing.lock().await;
        let state = self.context.blobs(&due.project).await?.read(digest).await?;
        let parsed =
            tokio::task::spawn_blocking(move || (Version::of(&state), content(state))).await.map_err(internal)?;
        let version = parsed.0.map_err(|error| Reason::Invalid.status(format!("{error:#}")))?;
        let push = Push { subject, version, content: parsed.1, force };
        for _ in 0..TRIES {
            let due = self.push_target(subject, reference.clone()).await?;
            let (step, number) = (self.push_step(&push, &due).await?, due.last_state + 1);
            if self.context.db.step_architectures(&due.project, &[step]).await? == 1 {
                let own = ArchitectureRef::new(&due.resource.cluster, &due.resource.namespace, &due.resource.name);
                self.audit_state(subject, &due.project, &own, "push-state", number).await?;
                return Ok(number);
            }
        }
        Err(Reason::Conflict.status("the architecture keeps changing; suspend it, and push again"))
    }

    async fn check_push(
        &self,
        push: &Push<'_>,
        due: &Due,
        State { memory, custody, .. }: &State,
    ) -> Result<(), Status> {
        let spec: ArchitectureSpec = due.resource.parse_spec()?;
        if push.version.is_embedded != (spec.engine == Engine::Embedded) {
            return Err(refused(format!("the state is not one of engine {}", spec.engine.name())));
        } else if push.version.is_embedded && push.version.machine.is_empty() && memory.owns.is_none() {
            return Err(refused(
                "the state does not say which machine it describes; approve the plan, which takes over what is there",
            ));
        } else if memory.tick.as_ref().is_some_and(|tick| tick.is_applying)
            || (memory.has_key && memory.custody.is_none())
        {
            return Err(refused("an apply is under way; push again when it has ended"));
        } else if push.force {
            return Ok(());
        } else if let Some(behind) = &custody.behind {
            let name = &behind.host.name;
            return Err(refused(format!(
                "machine {name} may have a later state than control; an owner can give that up with --force"
            )));
        }
        // The head may be later than what an engine has read. A backend checks a push itself too.
        let known = custody.known.clone().unwrap_or_default();
        let head = custody.head.as_ref().map(|head| &head.version);
        let head = head.filter(|head| known.backend.is_empty() || known.position.as_ref() == Some(&head.position));
        let is_same = match head
            .filter(|head| head.position == push.version.position && head.digest != push.version.digest)
        {
            Some(head) => content(self.context.blobs(&due.project).await?.read(&head.digest).await?) == push.content,
            None => true,
        };
        let checked = check_follows(&push.version, &head.map_or(known, Seen::of), is_same);
        checked.map_err(|why| refused(format!("{why}. Nothing has changed; an owner can push it with --force")))
    }

    async fn push_step(&self, push: &Push<'_>, due: &Due) -> Result<ArchitectureStep, Status> {
        let (mut state, Push { subject, version, .. }) = (State::of(due).map_err(internal)?, push);
        self.check_push(push, due, &state).await?;
        let (State { status, memory, custody, .. }, actor) = (&mut state, subject.actor());
        if super::decisions::may_approve(subject, &due.resource) {
            (custody.doubt, custody.is_restored) = (None, false);
        } else if memory.owns.is_some()
            && custody.head.as_ref().is_none_or(|head| head.version.digest != version.digest)
        {
            custody.doubt.get_or_insert(format!("{actor}, who may not approve, has replaced the state"));
        }
        if !version.machine.is_empty() {
            let mut around = Surroundings::new(&self.context.db, &due.project);
            let found = around.machines().await?.iter().find(|machine| machine.uid == version.machine);
            let name = found.map_or("(deleted)".into(), |machine| machine.site.name.clone());
            custody.home = Some(Host { uid: version.machine.clone(), name });
        }
        let mut additions = Additions { last: due.last_state, states: Vec::new() };
        custody.abandon();
        custody.head = Some(additions.add(version, "push", &actor, custody.doubt.is_none()));
        (custody.known, custody.is_pushed, custody.is_forced) = (Some(Seen::of(version)), true, push.force);
        memory.owns = (version.has_resources || custody.doubt.is_some()).then_some(version.is_embedded);
        // What a plan in flight finds is about the state before.
        memory.tick.iter_mut().for_each(|tick| (tick.record.generation, tick.awaited) = (0, None));
        (status.pending_plan, status.drift, status.reason) =
            (None, None, "its state was pushed, and is not planned yet".into());
        status.conditions.retain(|condition| condition.r#type != "StateForked");
        if !due.is_deleting {
            status.phase = ArchitecturePhase::Pending;
            status.set(
                "Ready",
                Some(false),
                "StatePushed",
                &status.reason.clone(),
                due.now.try_into().map_err(internal)?,
            );
        }
        let record = Record {
            generation: due.resource.generation,
            pushed_by: actor,
            outcome: "StatePushed".into(),
            reason: format!(
                "version {}, with serial {}{}",
                additions.last,
                version.position.serial,
                if push.force { ", by force" } else { "" }
            ),
            ..Record::default()
        };
        let receipt = super::receipt(&self.context.keys, due, record).map_err(internal)?;
        status.receipts = receipt.sequence as u64;
        Ok(ArchitectureStep {
            uid: due.resource.uid,
            version: due.version,
            due: due.now,
            asked: true,
            pending: None,
            uses: super::uses(&due.resource.parse_spec()?),
            status: to_json(status),
            memory: state.stored_memory(),
            moves: Vec::new(),
            order: None,
            secrets: Vec::new(),
            receipt: Some(receipt),
            notices: Vec::new(),
            dependants: Vec::new(),
            is_gone: false,
            states: additions.states,
        })
    }
}

fn shown(StoredState { state, bytes, at }: &StoredState, custody: Option<&Custody>) -> StateVersion {
    let NewState { number, lineage, serial, origin, author, is_complete, .. } = state.clone();
    let current = custody.and_then(|custody| custody.head.as_ref()).is_some_and(|head| head.number == number);
    // An approval settles the doubt about the one that is in use.
    let complete =
        custody.filter(|_| current).map_or(is_complete, |custody| custody.doubt.is_none() && custody.behind.is_none());
    StateVersion {
        number: number as u64,
        time: Some((*at).into()),
        origin,
        author,
        lineage,
        serial: serial as u64,
        bytes: *bytes as u64,
        complete,
        current,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_white_space_between_values_is_passed_over() {
        let of = |state: &str| content(state.into());
        assert_eq!(of("{\r\n  \"a\\\\\": \"b \\\" c\"\r\n}"), of(r#"{"a\\":"b \" c"}"#));
        assert_ne!(of(r#"{"a":"b c"}"#), of(r#"{"a":"bc"}"#));
        assert_ne!(of(r#"{"a":"\" c"}"#), of(r#"{"a":"\"c"}"#));
    }
}
