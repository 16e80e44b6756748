//! The kind Model. The edge follows these, and routes by them.

use std::collections::{HashMap, HashSet};

use outrigger_db::{Db, Stored, providers::ProviderReport, resources::Filter};
use outrigger_model::{
    Invalid, Kind, Metadata,
    kinds::{ModelSpec, ModelStatus, Models, ProviderPhase, ProviderSpec},
    names::{MAX_MODELS, spellings},
};
use outrigger_proto::Reason;
use serde_json::{Value, json};
use tonic::Status;

use crate::{
    authz::Verb,
    features::{
        context::Context,
        resources::{Behaviour, Confinement, Creation, Draft, Power, Request, invalid_at, of_kind},
    },
};

fn status(targets: Vec<String>, served: &HashSet<String>) -> ModelStatus {
    let (found, missing): (Vec<_>, Vec<_>) =
        targets.into_iter().partition(|model| spellings(model).iter().any(|name| served.contains(name)));
    let mut status = ModelStatus::default();
    if let Some(first) = found.into_iter().next() {
        (status.phase, status.serving) = (ProviderPhase::Ready, first);
    }
    if !missing.is_empty() {
        status.reason = format!("no node serves {}", missing.join(", "));
    }
    status
}

pub async fn update_statuses(db: &Db, providers: &[ProviderReport]) -> outrigger_db::Result<()> {
    for (project, models) in db.all_models().await? {
        let names = |report: &ProviderReport| match report.provider.parse_spec::<ProviderSpec>().map(|spec| spec.models)
        {
            Ok(Models::Named(names)) => names,
            _ => report.models.clone(),
        };
        let served = providers.iter().filter(|it| it.project == project && it.nodes > 0).flat_map(names).collect();
        let all: HashMap<&str, ModelSpec> =
            models.iter().filter_map(|it| Some((&*it.name, it.parse_spec().ok()?))).collect();
        let update = |model: &Stored| {
            model.status_update(&status(ModelSpec::resolve(&model.name, |name| all.get(name)).models, &served))
        };
        db.update_statuses(&project, Kind::Model, &models.iter().filter_map(update).collect::<Vec<_>>()).await?;
    }
    Ok(())
}

#[tonic::async_trait]
impl Behaviour for ModelSpec {
    const CREATION: Creation = Creation::ByApply;

    fn confinement(&self, _: &Metadata) -> Confinement {
        Confinement::Project
    }

    fn secrets(&self) -> Vec<&str> {
        Vec::new()
    }

    /// It leads the tokens that are held to its name to any model.
    fn powers(&self) -> Vec<Power> {
        vec![Power::OnAll(Verb::Call, Kind::Provider)]
    }

    fn first_status(&self) -> Value {
        json!(ModelStatus::default())
    }

    fn admit(&self, _: &Context, _: &mut Draft) -> Result<(), Invalid> {
        Ok(())
    }

    /// Two applies at once could still close a circle, so the edge follows each name only once.
    async fn admit_together(request: &Request<'_>, drafts: &mut [Draft]) -> Result<(), Status> {
        let stored = request.context.db.list_all(&Filter::all(request.project, Kind::Model)).await?;
        let mut all: HashMap<&str, Self> =
            stored.iter().filter_map(|it| Some((&*it.name, it.parse_spec().ok()?))).collect();
        let own = of_kind::<Self>(drafts, Kind::Model)?;
        all.extend(own.iter().map(|(_, draft, spec)| (&*draft.item.name, spec.clone())));
        if all.len() > MAX_MODELS {
            return Err(Reason::Invalid.status(format!("a project may have {MAX_MODELS} Models at most")));
        }
        for (index, draft, _) in &own {
            let why = match Self::resolve(&draft.item.name, |name| all.get(name)).circle {
                None => continue,
                Some(way) if way.len() == 2 => {
                    "it names itself; give the Model a name that none of its targets has".into()
                }
                Some(way) => format!("these Models form a circle: {}", way.join(" -> ")),
            };
            return Err(invalid_at(*index, Invalid::new("spec.targets", why)));
        }
        Ok(())
    }

    async fn delete(request: &Request<'_>, found: Stored) -> Result<Stored, Status> {
        request.delete(&found, None).await
    }

    async fn complete(_: &Db, _: &Filter, _: &mut [Stored]) -> outrigger_db::Result<()> {
        Ok(())
    }

    fn start(_: &Context) -> anyhow::Result<()> {
        Ok(())
    }
}
