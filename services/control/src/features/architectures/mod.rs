//! Drives architectures: gathers the facts of each that is due, and commits the step that follows. Every replica does so.

mod admit;
mod custody;
mod decisions;
mod gate;
mod hosts;
mod kind;
mod memory;
mod order;
mod parts;
mod requests;
mod states;
mod surroundings;
mod tick;
mod upgrade;

use std::{collections::BTreeMap, time::Duration};

pub use order::OrderSealer;
use outrigger_db::{
    Hint,
    architectures::{ArchitectureStep, Dependant, Due, NewReceipt},
    owned_runs::{Begin, Move, Moves, Owner},
};
use outrigger_model::{
    Kind,
    kinds::{ArchitectureRef, ArchitectureSpec, DependencyKind, DependencySpec, Phase, RunStatus, Source, to_json},
};
use outrigger_receipts::{Link, Record, Signed, hash};
use outrigger_runtime::Pace;
pub use requests::Architectures;

use self::{
    custody::Additions,
    hosts::Hosts,
    surroundings::Surroundings,
    tick::{Facts, LastRun, News, State},
};
use crate::{
    features::{alerts, context::Context},
    keys::Keys,
};

const POLL: Duration = Duration::from_secs(1);

struct Reconciler(Context);

fn start(context: &Context) {
    let kinds = [Kind::Architecture, Kind::RemediationPolicy, Kind::Dependency, Kind::Module, Kind::Gate];
    let hints: Vec<_> = kinds.into_iter().map(Hint::Changed).chain([Hint::Turns]).collect();
    context.every("architectures", POLL, &hints, |context| Reconciler(context).round());
}

fn receipt(keys: &Keys, due: &Due, record: Record) -> anyhow::Result<NewReceipt> {
    let (sequence, previous) =
        due.receipt.as_ref().map_or((1, String::new()), |(sequence, body)| (sequence + 1, hash(body)));
    let own = &due.resource;
    let link = Link {
        architecture: format!("{}/{}/{}/{}", due.project, own.cluster, own.namespace, own.name),
        sequence: sequence as u64,
        time: due.now.try_into()?,
        previous,
    };
    let signer = keys.signer.get();
    let Signed { body, signature } = Signed::new(&signer, &link, Some(&Record { uid: own.uid.to_string(), ..record }));
    Ok(NewReceipt { sequence, body, signature, key: signer.public_keys()[0].to_vec() })
}

/// The resources whose change has it tick.
fn uses(spec: &ArchitectureSpec) -> Vec<String> {
    let named = [
        (Kind::Module, spec.source.module()),
        (Kind::Gate, spec.gate.as_deref()),
        (Kind::RemediationPolicy, spec.remediation_policy_ref.as_deref()),
    ];
    named.into_iter().filter_map(|(kind, name)| Some(format!("{kind}/{}", name?))).collect()
}

/// A hash of all that decides what is made.
fn declared(spec: &ArchitectureSpec, source: Option<&Source>) -> String {
    hash(&to_json(&(source, spec.engine, &spec.bindings, &spec.placement, &spec.env, &spec.secrets, &spec.user)))
}

impl State {
    fn of(due: &Due) -> anyhow::Result<Self> {
        let (status, memory): (_, memory::Memory) =
            (serde_json::from_str(&due.resource.status)?, serde_json::from_str(&due.memory)?);
        let mut custody = memory.custody.clone().unwrap_or_default();
        if let Some((_, last)) = due.receipt.as_ref().filter(|_| memory.custody.is_none()) {
            let last: Record = serde_json::from_str(last)?;
            custody.rejected_by = Some(last.rejected_by).filter(|by| !by.is_empty() && last.outcome == "Deleted");
        }
        Ok(Self { status, memory, custody, is_asked: due.is_asked, pending: due.pending.clone() })
    }

    fn stored_memory(&mut self) -> String {
        self.memory.custody = Some(self.custody.clone());
        to_json(&self.memory)
    }
}

impl Reconciler {
    /// A step sends the hint for the next round.
    async fn round(self) -> outrigger_db::Result<Pace> {
        let mut by_project = BTreeMap::<_, Vec<_>>::new();
        self.0
            .db
            .due_architectures()
            .await?
            .into_iter()
            .for_each(|due| by_project.entry(due.project.clone()).or_default().push(due));
        for (project, all) in by_project {
            let (mut around, mut steps) = (Surroundings::new(&self.0.db, &project), Vec::new());
            let dependencies = around
                .dependencies()
                .await
                .map(|all| all.into_iter().map(|(_, spec, doubts)| (spec, doubts)).collect::<Vec<_>>());
            for due in all {
                let (uid, name) = (due.resource.uid, due.resource.name.clone());
                let step = match &dependencies {
                    Ok(dependencies) => self.step(&mut around, dependencies, due).await,
                    Err(error) => Err(error.clone().into()),
                };
                match step {
                    Ok(step) => steps.push(step),
                    Err(error) => {
                        // That is no fault of this architecture's, so it is not put off.
                        if let Some(outage @ outrigger_db::Error::Unavailable(_)) = error.downcast_ref() {
                            return Err(outage.clone());
                        }
                        tracing::warn!(project, architecture = name, "a step failed: {error:#}");
                        self.0.db.postpone_architecture(uid).await?;
                    }
                }
            }
            if !steps.is_empty() {
                self.0.db.step_architectures(&project, &steps).await?;
            }
        }
        Ok(self.0.db.until_next_architecture().await?.map_or(Pace::Idle, Pace::Within))
    }

    async fn news(&self, due: &mut Due, is_machine_away: bool) -> outrigger_db::Result<News> {
        let Some(run) = &due.run else {
            return Ok(News::Ended { has_started: true, reason: "it was deleted".into(), reply: None });
        };
        let status: RunStatus = run.parse_status()?;
        Ok(match status.phase {
            Phase::Queued => News::Queued { is_machine_away },
            Phase::Running => News::Running,
            phase => {
                let sealed = std::mem::take(&mut due.reply);
                let mut reply =
                    order::open_reply(&self.0.secrets, &due.project, due.resource.uid, &run.name, sealed).await?;
                if let Some(named) = &reply {
                    for version in named
                        .written
                        .iter()
                        .chain(named.fork.iter().map(|fork| &fork.version))
                        .cloned()
                        .collect::<Vec<_>>()
                    {
                        let blob = self.0.db.touch_blob(&due.project, &version.digest).await?;
                        reply.take_if(|_| !blob.is_some_and(|blob| blob.is_whole && blob.bytes == version.bytes));
                    }
                }
                let reason = format!(
                    "run {} ended {phase}{}{}",
                    run.name,
                    if status.reason.is_empty() { "" } else { ": " },
                    status.reason
                );
                News::Ended { has_started: !status.attempts.is_empty(), reason, reply }
            }
        })
    }

    async fn step(
        &self,
        around: &mut Surroundings<'_>,
        dependencies: &[(DependencySpec, Vec<String>)],
        mut due: Due,
    ) -> anyhow::Result<ArchitectureStep> {
        let (stored, now) = (due.resource.clone(), due.now.try_into()?);
        let own = ArchitectureRef::new(&stored.cluster, &stored.namespace, &stored.name);
        let spec: ArchitectureSpec = stored.parse_spec()?;
        let (mut state, mut additions) = (State::of(&due)?, Additions { last: due.last_state, states: Vec::new() });
        let source = around.source(&spec).await?;
        let declared = declared(&spec, source.as_ref().ok());
        if state.memory.has_key && state.memory.custody.is_none() {
            self.take_over(&due, &mut state, around.machines().await?, &mut additions).await?;
            state.memory.declared.clone_from(&declared);
        }

        let (policy, mut doubts) = around
            .policy(&spec, &own)
            .await?
            .map_or_else(|fault| (Err(fault), Vec::new()), |(policy, doubts)| (Ok(policy), doubts));
        let mut blocked = None;
        for (dependency, own_doubts) in dependencies.iter().filter(|(dependency, _)| dependency.from == own) {
            doubts.extend(own_doubts.clone());
            blocked = if blocked.is_some() { blocked } else { around.holds(dependency).await? };
        }
        if due.is_deleting {
            blocked = None;
            for (dependency, _) in dependencies.iter().filter(|(dependency, _)| dependency.to == own) {
                blocked = if blocked.is_some() { blocked } else { around.needs(dependency).await? };
            }
        }
        let away_after = self.0.uptime.away_after();
        let hosts = Hosts::new(around.machines().await?, &spec, &stored.cluster);
        if due.is_restored {
            state.rewind();
        }
        if state.memory.tick.is_none()
            && state.custody.behind.as_ref().is_some_and(|behind| hosts.find(&behind.host).is_none())
        {
            state.lose_host();
        }
        let machine = hosts.choose(&state.custody, due.is_deleting, stored.uid.as_u128() as usize, now, away_after);
        let news = self.news(&mut due, machine.is_err()).await?;
        let rival = match (&news, &state.memory.tick) {
            (News::Ended { reply: Some(reply), .. }, Some(tick)) => around.rival(&own, &tick.host, reply).await?,
            _ => None,
        };
        // The embedded engine destroys by its state alone.
        let source = if due.is_deleting && state.memory.owns == Some(true) { Ok(Source::default()) } else { source };
        let gate =
            if due.is_deleting || state.memory.tick.is_some() { Ok(()) } else { around.pass_gate(&spec).await? };
        let facts = Facts {
            name: stored.name.clone(),
            spec,
            declared,
            is_usable: source.clone().and(gate),
            deleter: due.deleter.clone(),
            orphan: due.orphan,
            rival,
            run: due.run.as_ref().map(|run| run.name.clone()),
            apply_id: outrigger_identity::random_hex::<8>(),
            generation: stored.generation,
            now,
            is_deleting: due.is_deleting,
            verdict: due.verdict.clone(),
            news,
            blocked,
            machine,
            policy,
        };

        let seen_by_others = |state: &State| (state.status.phase, state.status.observed_generation);
        let before = seen_by_others(&state);
        let effects = tick::advance(&facts, &mut state, &mut additions);
        let receipt = effects.receipt.clone().map(|record| receipt(&self.0.keys, &due, record)).transpose()?;
        state.status.receipts = receipt
            .as_ref()
            .map(|receipt| receipt.sequence)
            .or(due.receipt.as_ref().map(|last| last.0))
            .unwrap_or_default() as u64;
        if doubts.is_empty() {
            state.status.conditions.retain(|condition| condition.r#type != "UnknownValue");
        } else {
            state.status.set("UnknownValue", Some(true), "NotUnderstood", &doubts.join("; "), now);
        }

        let mut secrets = Vec::new();
        if effects.starts && !std::mem::replace(&mut state.memory.has_key, true) {
            secrets.push(order::new_key(&self.0.secrets, &due.project, stored.uid)?);
        }
        let started = state.memory.tick.as_ref().filter(|_| effects.starts);
        let (next_run, order) = started
            .map(|tick| {
                order::run(&due.project, &stored, &facts.spec, source.unwrap_or_default(), tick, &state.custody)
            })
            .unzip();
        let mut moves = Moves::of(Owner::architecture(stored.uid));
        let of_last_run = match effects.last_run {
            LastRun::Keep => None,
            LastRun::Stop => Some(Move::Stop("its architecture no longer needs it".into())),
            LastRun::Leave => Some(Move::Forget),
            LastRun::Delete => Some(Move::Delete),
        };
        if let Some((run, what)) = due.run_id.zip(of_last_run) {
            moves.push(run, what);
        }
        if let Some(run) = next_run {
            moves.add(run, Begin::Queued);
        }

        let dependants =
            dependencies.iter().map(|(dependency, _)| dependency).filter(|dependency| dependency.to == own).filter_map(
                |dependency| {
                    let (ArchitectureRef { cluster, namespace, name, .. }, is_influenced) =
                        (dependency.from.clone(), dependency.kind == DependencyKind::Influences);
                    let is_news = if is_influenced { effects.has_applied } else { seen_by_others(&state) != before };
                    is_news.then_some(Dependant { cluster, namespace, name, is_influenced })
                },
            );
        // What it depends on may be waiting to be destroyed.
        let released = dependencies.iter().filter(|(dependency, _)| effects.is_gone && dependency.from == own).map(
            |(dependency, _)| {
                let ArchitectureRef { cluster, namespace, name, .. } = dependency.to.clone();
                Dependant { cluster, namespace, name, is_influenced: false }
            },
        );
        let dependants = dependants.chain(released).collect();
        let memory = state.stored_memory();
        let rules = if effects.events.is_empty() { &[] } else { around.list(Kind::AlertRule).await? };
        let about = alerts::AboutArchitecture {
            project: &due.project,
            architecture: &stored,
            status: &state.status,
            id: due.version,
            now,
        };
        Ok(ArchitectureStep {
            uid: stored.uid,
            version: due.version,
            due: effects.due.try_into()?,
            asked: state.is_asked,
            uses: uses(&facts.spec),
            memory,
            status: to_json(&state.status),
            moves: moves.into_rows(),
            order,
            secrets,
            receipt,
            notices: about.notices(
                rules,
                &effects.events,
                facts.spec.remediation_policy_ref.as_deref().unwrap_or_default(),
                &effects.escalations,
            )?,
            dependants,
            states: additions.states,
            is_gone: effects.is_gone,
            pending: state.pending,
        })
    }
}
