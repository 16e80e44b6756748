//! Checks what a caller wants stored, and turns it into items for the database.

use std::{collections::HashSet, sync::Arc};

use outrigger_db::{
    Json,
    rollouts::NewRun,
    writes::{Item, Mode},
};
use outrigger_model::{
    Action, Invalid, Kind, Labels, Metadata,
    kinds::{AlertRuleSpec, ArchitectureSpec, JobSpec, ProviderSpec, RemediationPolicySpec, RunSpec, Target, to_json},
    parse_spec,
};
use outrigger_proto::{Reason, v1};
use tonic::Status;
use uuid::Uuid;

use crate::{
    alerts::Sender,
    auth::Principal,
    placement::{Need, choice::Unplaced},
};

/// The most resources, or runs, in one call.
const MAX_ITEMS: usize = 10_000;
/// Errors travel in HTTP/2 trailers, which clients keep small.
const MAX_FAULTS: usize = 4;

pub struct Admitted {
    pub item: Item,
    /// What it needs of a worker, if it is a run.
    pub need: Option<Arc<Need>>,
    pub names_secrets: bool,
    /// It is a provider that takes a share of the requests for its models.
    serves_models: bool,
    pub unplaced: Option<Unplaced>,
    /// Control has given it its placement.
    pub was_pinned: bool,
    /// Where it sends alerts, each with its field.
    targets: Vec<(String, Target)>,
}

pub fn within_limit(count: usize) -> Result<(), Status> {
    if count > MAX_ITEMS {
        return Err(
            Reason::Invalid.status(format!("{count} resources in one call are more than the limit of {MAX_ITEMS}"))
        );
    }
    Ok(())
}

pub fn may_write(principal: &Principal, kind: Kind, scope: &str) -> Result<(), Status> {
    match kind {
        Kind::Project => return principal.may_manage_projects(),
        Kind::Mirrored(_) => return Err(Reason::Refused.status(kind.read_only())),
        _ => {}
    }
    principal.may(if kind.is_namespaced() { Action::WriteInCluster } else { Action::Write }, "")?;
    principal.may_change(scope)
}

pub fn resources(
    principal: &Principal,
    project: &str,
    resources: &[v1::Resource],
    mode: Mode,
    alerts: &Sender,
) -> Result<Vec<Admitted>, Status> {
    within_limit(resources.len())?;
    let (mut admitted, mut faults, mut keys) = (Vec::new(), Vec::new(), HashSet::new());
    for (index, resource) in resources.iter().enumerate() {
        if faults.len() == MAX_FAULTS {
            break;
        }
        let named = resource.metadata.as_ref().map_or("", |metadata| &metadata.project);
        principal.may(Action::WriteInCluster, named).map_err(|status| {
            Reason::Forbidden.with_fields(
                status.message(),
                [(format!("resources[{index}].metadata.project"), status.message().to_owned())],
            )
        })?;
        let checked = unchecked(project, resource, mode).and_then(|one| {
            one.targets.iter().try_for_each(|(field, target)| alerts.check(target, field))?;
            let Item { kind, cluster, namespace, name, .. } = &one.item;
            if keys.insert((*kind, cluster.clone(), namespace.clone(), name.clone())) {
                Ok(one)
            } else {
                Err(Invalid::new("metadata.name", format!("this {kind} is given twice")))
            }
        });
        match checked {
            Ok(one) => {
                if one.item.kind == Kind::Machine && mode == Mode::Create {
                    return Err(Reason::Refused.status("a machine is made by joining, with a join token"));
                }
                // A machine's cluster is not in its manifest. The database checks that of the one that it has.
                let scope = if one.item.kind == Kind::Machine { principal.cluster() } else { &one.item.scope };
                may_write(principal, one.item.kind, scope)?;
                if one.names_secrets {
                    principal.may_name_secrets()?;
                }
                if one.serves_models && !principal.cluster().is_empty() {
                    let why = "a token with a cluster may not give a provider models, whose names belong to the whole project";
                    return Err(Reason::Forbidden.status(why));
                }
                admitted.push(one);
            }
            Err(invalid) => faults.push((
                format!("resources[{index}].{}", invalid.field.chars().take(200).collect::<String>()),
                invalid.message,
            )),
        }
    }
    match faults.first() {
        None => Ok(admitted),
        Some((field, why)) => Err(Reason::Invalid.with_fields(format!("{field}: {why}"), faults.iter().cloned())),
    }
}

/// One resource as an item. Nothing is checked here but the resource itself.
pub fn unchecked(project: &str, resource: &v1::Resource, mode: Mode) -> Result<Admitted, Invalid> {
    let kind: Kind = resource.kind.parse().map_err(Invalid::at("kind"))?;
    let mut metadata = Metadata::from(resource.metadata.clone().unwrap_or_default());
    metadata.complete(kind)?;
    let Metadata { name, cluster, namespace, labels, revision, .. } = metadata;
    if kind == Kind::Run {
        let mut admitted = Template::new(project, &parse_spec(&resource.spec)?).run(mode, name, labels);
        admitted.item.revision = revision;
        return Ok(admitted);
    }
    let spec = kind.canonical_spec(&resource.spec)?;
    let job = (kind == Kind::Job).then(|| parse_spec::<JobSpec>(&spec)).transpose()?.unwrap_or_default();
    let (targets, names_own_secrets) = match kind {
        Kind::AlertRule => (parse_spec::<AlertRuleSpec>(&spec)?.targets, false),
        Kind::RemediationPolicy => (
            parse_spec::<RemediationPolicySpec>(&spec)?.escalation.tiers.into_iter().map(|tier| tier.target).collect(),
            false,
        ),
        Kind::Architecture => parse_spec::<ArchitectureSpec>(&spec)
            .map(|own| (Vec::new(), !own.secrets.is_empty() || own.source.secret_ref.is_some()))?,
        _ => Default::default(),
    };
    let field = |index| match kind {
        Kind::AlertRule => format!("spec.targets[{index}]"),
        _ => format!("spec.escalation.tiers[{index}].target"),
    };
    let targets: Vec<_> = (0..).map(field).zip(targets).collect();
    let unplaced = Unplaced::of(&job.run());
    let timing =
        job.schedule.filter(|schedule| !schedule.suspend).map(|schedule| to_json(&(schedule.cron, schedule.time_zone)));
    let provider = (kind == Kind::Provider).then(|| parse_spec::<ProviderSpec>(&spec)).transpose()?;
    if let Some(pem) = provider.as_ref().and_then(|provider| provider.ca.as_ref()) {
        outrigger_identity::tls::roots(pem).map_err(|error| Invalid::new("spec.ca", error.to_string()))?;
    }
    let serves_models = provider.as_ref().is_some_and(|it| it.models != Default::default());
    let names_secrets = names_own_secrets
        || targets.iter().any(|(_, target)| target.secret().is_some())
        || !job.secrets.is_empty()
        || provider.as_ref().is_some_and(|it| it.upstream_token_secret_ref.is_some());
    let unplaced = unplaced.or(provider.as_ref().filter(|it| it.placement.is_empty()).map(|_| Unplaced::Provider));
    let scope = match kind {
        Kind::Job => job.placement.cluster.unwrap_or_default(),
        Kind::Provider => provider.and_then(|provider| provider.placement.cluster).unwrap_or_default(),
        Kind::Cluster => name.clone(),
        _ => cluster.clone(),
    };
    Ok(Admitted {
        item: Item {
            mode,
            kind,
            cluster,
            namespace,
            name,
            labels,
            spec,
            revision,
            scope,
            lane: None,
            lost_after_ms: None,
            timing,
            applied: None,
            unplaced: false,
        },
        need: None,
        names_secrets,
        serves_models,
        unplaced,
        was_pinned: false,
        targets,
    })
}

/// A checked spec, from which any number of runs can be made.
pub struct Template {
    pub spec: String,
    pub scope: String,
    /// A rollout's parent needs no worker.
    need: Option<Arc<Need>>,
    lost_after_ms: i64,
    names_secrets: bool,
    unplaced: Option<Unplaced>,
}

impl Template {
    pub fn new(project: &str, spec: &RunSpec) -> Self {
        Self {
            spec: to_json(spec),
            scope: spec.placement.cluster.clone().unwrap_or_default(),
            need: spec.rollout.is_none().then(|| Arc::new(Need::of(project, spec))),
            lost_after_ms: spec.lost_after().millis() as i64,
            names_secrets: !spec.secrets.is_empty(),
            unplaced: Unplaced::of(spec),
        }
    }

    pub fn is_rollout(&self) -> bool {
        self.need.is_none()
    }

    pub fn lane(&self) -> Option<Uuid> {
        self.need.as_ref().map(|need| need.lane)
    }

    /// A run that control makes by itself.
    pub fn own_run(self, name: String, labels: Labels) -> NewRun {
        let Self { spec, scope, need, lost_after_ms, .. } = self;
        NewRun { name, labels: Json(labels), spec, scope, lane: need.map(|need| need.lane), lost_after_ms }
    }

    pub fn run(&self, mode: Mode, name: String, labels: Labels) -> Admitted {
        let item = Item {
            mode,
            kind: Kind::Run,
            cluster: String::new(),
            namespace: String::new(),
            name,
            labels,
            spec: self.spec.clone(),
            revision: 0,
            scope: self.scope.clone(),
            lane: self.lane(),
            lost_after_ms: Some(self.lost_after_ms),
            timing: None,
            applied: None,
            unplaced: false,
        };
        let (need, unplaced) = (self.need.clone(), self.unplaced.clone());
        Admitted {
            item,
            need,
            names_secrets: self.names_secrets,
            serves_models: false,
            unplaced,
            was_pinned: false,
            targets: Vec::new(),
        }
    }
}
