//! Checks what a caller wants stored, and turns it into drafts.

use std::{collections::HashSet, sync::Arc};

use outrigger_db::apply::{Item, Mode, Note, RunItem};
use outrigger_model::{Invalid, Kind, Labels, Metadata, kinds::to_json};
use outrigger_proto::{Reason, v1};
use tonic::Status;

use super::{Behaviour, Confinement, Creation, Power, Request, authorise_secrets, kinds::behaviour_of};
use crate::{
    authz::{Target, Verb, authorise},
    features::{
        context::Context,
        placement::{Need, Template, Unplaced},
    },
};

/// The most resources, or runs, in one call.
const MAX_ITEMS: usize = 10_000;
/// Errors travel in HTTP/2 trailers, which clients keep small.
const MAX_FAULTS: usize = 4;

/// A resource on its way into the database.
pub struct Draft {
    pub project: String,
    pub item: Item,
    /// The rights that it takes beside `apply` on its kind.
    pub rights: Vec<(Verb, Target)>,
    pub secrets: Vec<String>,
    pub powers: Vec<Power>,
    /// The labels that it has now, if it is stored and is not free-form. This is known by `admit_together`.
    pub old_labels: Option<Labels>,
    /// What it needs of a worker, if it is a run.
    pub need: Option<Arc<Need>>,
    /// It needs a placement, and has none.
    pub unplaced: Option<Unplaced>,
}

impl Draft {
    pub(super) fn new<S: Behaviour>(spec: &S, metadata: Metadata, mode: Mode) -> Self {
        let scope = match spec.confinement(&metadata) {
            Confinement::Project => Some(String::new()),
            Confinement::Cluster(cluster) => Some(cluster),
            Confinement::AsStored => None,
        };
        let Metadata { project, name, cluster, namespace, labels, revision, .. } = metadata;
        let item = Item {
            cluster,
            namespace,
            revision,
            scope,
            must_exist: matches!(S::CREATION, Creation::Elsewhere { .. }),
            first_status: spec.first_status().to_string(),
            ..Item::new(mode, S::KIND, name, labels, to_json(spec))
        };
        let secrets = spec.secrets().into_iter().map(str::to_owned).collect();
        Self { secrets, powers: spec.powers(), ..Self::of(project, item) }
    }

    fn of(project: String, item: Item) -> Self {
        let (rights, secrets, powers) = Default::default();
        Self { project, item, rights, secrets, powers, old_labels: None, need: None, unplaced: None }
    }

    /// A new run of a spec that has been checked, and whose rights have been.
    pub fn of_run(template: &Template, name: String, labels: Labels, note: Arc<Note>) -> Self {
        let item = Item {
            note: Some(note),
            scope: Some(template.scope.clone()),
            ..Item::new(Mode::Create, Kind::Run, name, labels, template.spec.clone())
        };
        let mut draft = Self::of(template.project.clone(), item);
        draft.queue_as(template);
        draft
    }

    /// Makes it a run.
    pub fn queue_as(&mut self, template: &Template) {
        self.item.run = Some(RunItem { lane: template.lane(), lost_after_ms: template.lost_after_ms });
        self.need.clone_from(&template.need);
        self.unplaced.clone_from(&template.unplaced);
    }

    /// Checks nothing but the resource itself.
    pub(super) fn parse(
        context: &Context,
        project: &str,
        resource: &v1::Resource,
        mode: Mode,
    ) -> Result<Self, Invalid> {
        let kind: Kind = resource.kind.parse().map_err(Invalid::at("kind"))?;
        let mut metadata = Metadata::from(resource.metadata.clone().unwrap_or_default());
        metadata.complete(kind)?;
        project.clone_into(&mut metadata.project);
        behaviour_of(kind).map_err(Invalid::at("kind"))?.draft(context, metadata, &resource.spec, mode)
    }

    fn authorise(&self, Request { subject, .. }: &Request<'_>) -> Result<(), Status> {
        if let Ok(Creation::Elsewhere { refusal, .. }) = behaviour_of(self.item.kind).map(|kind| kind.creation())
            && self.item.mode == Mode::Create
        {
            return Err(Reason::Refused.status(refusal));
        }
        // The database compares the cluster of the stored one, whether this has one or not.
        let cluster = self.item.scope.as_deref().unwrap_or(subject.cluster());
        authorise(
            subject,
            Verb::Apply,
            Target::Kind(self.item.kind).within(cluster).one(&self.item.name, &self.item.labels),
        )?;
        authorise_secrets(subject, &self.secrets)?;
        self.rights.iter().try_for_each(|(verb, target)| authorise(subject, *verb, target.of("")).map(drop))
    }
}

/// The drafts of one kind, each with its index and its spec.
pub fn of_kind<S: serde::de::DeserializeOwned>(
    drafts: &[Draft],
    kind: Kind,
) -> outrigger_db::Result<Vec<(usize, &Draft, S)>> {
    let own = drafts.iter().enumerate().filter(|(_, draft)| draft.item.kind == kind);
    own.map(|(index, draft)| Ok((index, draft, outrigger_db::parse_stored(&draft.item.spec, || "a draft".into())?)))
        .collect()
}

pub fn within_limit(count: usize) -> Result<(), Status> {
    if count > MAX_ITEMS {
        return Err(
            Reason::Invalid.status(format!("{count} resources in one call are more than the limit of {MAX_ITEMS}"))
        );
    }
    Ok(())
}

/// The refusal for a fault in the draft with this index. A client finds the line of the manifest by it.
pub fn invalid_at(index: usize, Invalid { field, message, .. }: Invalid) -> Status {
    let field = format!("resources[{index}].{field}");
    let message: String = message.chars().take(1200).collect();
    Reason::Invalid.with_fields(format!("{field}: {message}"), [(field, message)])
}

/// Checks each resource by itself, and the subject's right to apply it.
pub(super) fn drafts(request: &Request<'_>, resources: &[v1::Resource], mode: Mode) -> Result<Vec<Draft>, Status> {
    within_limit(resources.len())?;
    let mut drafts = Vec::new();
    let mut faults = Vec::new();
    let mut keys = HashSet::new();
    for (index, resource) in resources.iter().enumerate() {
        if faults.len() == MAX_FAULTS {
            break;
        }
        let named = resource.metadata.as_ref().map_or("", |metadata| &metadata.project);
        authorise(request.subject, Verb::Apply, Target::AnyKind.of(named).some()).map_err(|status| {
            let field = format!("resources[{index}].metadata.project");
            Reason::Forbidden.with_fields(status.message(), [(field, status.message().to_owned())])
        })?;
        let checked = Draft::parse(request.context, request.project, resource, mode).and_then(|draft| {
            let Item { kind, cluster, namespace, name, .. } = &draft.item;
            if keys.insert((*kind, cluster.clone(), namespace.clone(), name.clone())) {
                Ok(draft)
            } else {
                Err(Invalid::new("metadata.name", format!("this {kind} is given twice")))
            }
        });
        match checked {
            Ok(draft) => {
                draft.authorise(request)?;
                drafts.push(draft);
            }
            Err(invalid) => faults.push((
                format!("resources[{index}].{}", invalid.field.chars().take(200).collect::<String>()),
                invalid.message,
            )),
        }
    }
    match faults.first() {
        None => Ok(drafts),
        Some((field, why)) => Err(Reason::Invalid.with_fields(format!("{field}: {why}"), faults.iter().cloned())),
    }
}
