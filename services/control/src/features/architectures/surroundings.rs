//! The other resources that architectures go by. Each is read once for all that are stepped or applied together.

use std::collections::HashMap;

use outrigger_db::{Db, Result, Stored, resources::Filter};
use outrigger_model::{
    Kind,
    kinds::{
        ArchitectureRef, ArchitectureSpec, ArchitectureStatus, DependencyKind, DependencySpec, GateSpec, ModuleSpec,
        RemediationPolicySpec, Source, tolerate,
    },
};
use outrigger_orders::Reply;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{custody::Host, hosts::Machine, memory::Memory, tick::Fault};

/// A kind, a cluster, a namespace and a name.
pub type Key = (Kind, String, String, String);

pub struct Surroundings<'a> {
    db: &'a Db,
    pub project: &'a str,
    /// The spec of each that has been asked for, or that is being applied.
    pub specs: HashMap<Key, Option<String>>,
    lists: HashMap<Kind, Vec<Stored>>,
    gates: HashMap<String, Result<jsonschema::Validator, String>>,
    machines: Option<Vec<Machine>>,
    /// By cluster.
    memories: HashMap<String, Vec<(ArchitectureRef, Memory)>>,
}

/// Also gives what in it was not understood.
fn tolerated<S: DeserializeOwned>(kind: Kind, name: &str, spec: &str) -> Option<(S, Vec<String>)> {
    let mut spec: Value = serde_json::from_str(spec).ok()?;
    let doubts =
        tolerate(kind, &mut spec).into_iter().map(|doubt| format!("{} {name}: {doubt}", kind.singular())).collect();
    Some((serde_json::from_value(spec).ok()?, doubts))
}

impl<'a> Surroundings<'a> {
    pub fn new(db: &'a Db, project: &'a str) -> Self {
        Self {
            db,
            project,
            specs: HashMap::new(),
            lists: HashMap::new(),
            gates: HashMap::new(),
            machines: None,
            memories: HashMap::new(),
        }
    }

    pub async fn find(&self, kind: Kind, cluster: &str, namespace: &str, name: &str) -> Result<Option<Stored>> {
        Ok(self
            .db
            .find(
                &Filter { cluster: cluster.into(), namespace: namespace.into(), ..Filter::all(self.project, kind) },
                name,
            )
            .await?
            .pop())
    }

    async fn spec<S: DeserializeOwned>(
        &mut self,
        kind: Kind,
        [cluster, namespace]: [&str; 2],
        name: &str,
    ) -> Result<Result<(S, Vec<String>), String>> {
        let key = (kind, cluster.to_owned(), namespace.to_owned(), name.to_owned());
        if !self.specs.contains_key(&key) {
            let found = self.find(kind, cluster, namespace, name).await?;
            self.specs.insert(key.clone(), found.map(|found| found.spec));
        }
        let place = if cluster.is_empty() { String::new() } else { format!(" in {cluster}/{namespace}") };
        let spec = self.specs[&key].as_ref().ok_or_else(|| format!("there is no {kind} {name}{place}"));
        Ok(spec.and_then(|spec| {
            tolerated(kind, name, spec).ok_or_else(|| format!("this release cannot read {kind} {name}"))
        }))
    }

    pub async fn list(&mut self, kind: Kind) -> Result<&[Stored]> {
        if !self.lists.contains_key(&kind) {
            self.lists.insert(kind, self.db.list_all(&Filter::all(self.project, kind)).await?);
        }
        Ok(&self.lists[&kind])
    }

    pub async fn source(&mut self, spec: &ArchitectureSpec) -> Result<Result<Source, Fault>> {
        let Some(name) = spec.source.module() else { return Ok(Ok(spec.source.clone())) };
        Ok(self
            .spec::<ModuleSpec>(Kind::Module, [""; 2], name)
            .await?
            .map(|(module, _)| module.source)
            .map_err(|why| ("ModuleMissing", why)))
    }

    /// No error quotes a binding, since the module may have marked it as sensitive.
    pub async fn pass_gate(&mut self, spec: &ArchitectureSpec) -> Result<Result<(), Fault>> {
        let Some(name) = &spec.gate else { return Ok(Ok(())) };
        if !self.gates.contains_key(name) {
            let gate = self.spec::<GateSpec>(Kind::Gate, [""; 2], name).await?;
            self.gates.insert(name.clone(), gate.and_then(|(gate, _)| super::gate::validator(&gate)));
        }
        Ok(self.gates[name].as_ref().map_err(|why| ("GateMissing", why.clone())).and_then(|validator| {
            let refusal = |error: jsonschema::ValidationError<'_>| {
                format!(
                    "gate {name} refuses bindings{}: {}",
                    error.instance_path().to_string().replace('/', "."),
                    error.masked()
                )
            };
            validator.validate(&json!(spec.bindings)).map_err(|error| ("GateRefused", refusal(error)))
        }))
    }

    pub async fn policy(
        &mut self,
        spec: &ArchitectureSpec,
        own: &ArchitectureRef,
    ) -> Result<Result<(RemediationPolicySpec, Vec<String>), Fault>> {
        let Some(name) = &spec.remediation_policy_ref else { return Ok(Ok(Default::default())) };
        Ok(self
            .spec(Kind::RemediationPolicy, [&own.cluster, &own.namespace], name)
            .await?
            .map_err(|why| ("PolicyMissing", why)))
    }

    /// The stored dependencies that are not being applied, each with its key and with what in it was not understood.
    pub async fn dependencies(&mut self) -> Result<Vec<(Key, DependencySpec, Vec<String>)>> {
        let mut all = Vec::new();
        for Stored { cluster, namespace, name, spec, .. } in self.list(Kind::Dependency).await?.to_vec() {
            let key = (Kind::Dependency, cluster.clone(), namespace.clone(), name.clone());
            if self.specs.contains_key(&key) {
                continue;
            }
            // Passing over it would let an architecture go ahead of what it depends on.
            let (spec, doubts): (DependencySpec, _) = tolerated(Kind::Dependency, &name, &spec)
                .ok_or_else(|| outrigger_db::Error::Unreadable(format!("the spec of dependency {name}")))?;
            all.push((key, spec.completed(&cluster, &namespace), doubts));
        }
        Ok(all)
    }

    /// What it waits for, if this holds it.
    pub async fn holds(
        &self,
        DependencySpec { to, kind, require_phase, .. }: &DependencySpec,
    ) -> Result<Option<String>> {
        if *kind == DependencyKind::Influences {
            return Ok(None);
        }
        let mut state = None;
        if let Some(other) = self.find(Kind::Architecture, &to.cluster, &to.namespace, &to.name).await? {
            let status: ArchitectureStatus = other.parse_status()?;
            let is_current = status.observed_generation == other.generation;
            state = Some(
                if is_current { status.phase } else { outrigger_model::kinds::ArchitecturePhase::Pending }.to_string(),
            );
        }
        let state = state.map_or(Some("does not exist".into()), |phase| {
            (!phase.eq_ignore_ascii_case(require_phase)).then(|| format!("is {phase}"))
        });
        Ok(state.map(|state| format!("it waits for architecture {to} to be {require_phase}; that {state}")))
    }

    /// Why an architecture cannot be destroyed yet, if this is what keeps it.
    pub async fn needs(&self, DependencySpec { from, kind, .. }: &DependencySpec) -> Result<Option<String>> {
        let is_needed = *kind == DependencyKind::BlocksOn
            && self.find(Kind::Architecture, &from.cluster, &from.namespace, &from.name).await?.is_some();
        Ok(is_needed
            .then(|| format!("it waits for architecture {from}, which depends on it; delete that, or its Dependency")))
    }

    /// Another architecture on the same machine that manages a path which this plan takes or removes.
    pub async fn rival(&mut self, own: &ArchitectureRef, host: &Host, plan: &Reply) -> Result<Option<String>> {
        if plan.contested.is_empty() {
            return Ok(None);
        }
        if !self.memories.contains_key(&own.cluster) {
            let all = self.db.memories(self.project, &own.cluster).await?.into_iter();
            let parsed = all.map(|(other, memory)| {
                let memory = outrigger_db::parse_stored(&memory, || format!("the memory of architecture {other}"))?;
                Ok((other, memory))
            });
            self.memories.insert(own.cluster.clone(), parsed.collect::<Result<_>>()?);
        }
        let is_rival = |(other, memory): &&(ArchitectureRef, Memory)| {
            let home = memory.custody.as_ref().and_then(|custody| custody.home.as_ref());
            other != own && home == Some(host) && !plan.contested.is_disjoint(&memory.claims)
        };
        Ok(self.memories[&own.cluster].iter().find(is_rival).map(|(other, _)| other.to_string()))
    }

    pub async fn machines(&mut self) -> Result<&[Machine]> {
        if self.machines.is_none() {
            let read = |stored: &Stored| {
                let (site, status) = stored.clone().into_machine()?;
                Ok(Machine { uid: stored.uid.to_string(), site, status })
            };
            self.machines = Some(self.list(Kind::Machine).await?.iter().map(read).collect::<Result<_>>()?);
        }
        Ok(self.machines.as_deref().unwrap_or_default())
    }
}
