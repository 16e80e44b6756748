//! Ties a resource that needs a placement, and has none, to the only machine that could take it.

use std::{sync::Arc, time::Duration};

use outrigger_db::{
    Batcher, Hint, Stored,
    apply::{Apply, Before, Mode, Note},
};
use outrigger_model::{Invalid, Kind, Metadata};
use outrigger_proto::Reason;
use outrigger_runtime::Pace;
use serde_json::{Value, json};
use tonic::Status;

use super::{Draft, kinds::behaviour_of};
use crate::features::{
    context::Context,
    placement::{Choices, Unplaced},
};

const POLL: Duration = Duration::from_secs(5);

impl Draft {
    /// A provider that was stored before one needed a placement is served from any machine, and a change leaves it so.
    pub fn keep_roaming(&mut self, before: &Before) {
        let names_no_place = |spec: Value| spec.get("placement").or(spec.get("daemon")).is_none();
        if matches!(self.unplaced, Some(Unplaced::Provider))
            && !before.unplaced
            && serde_json::from_str(&before.stored.spec).is_ok_and(names_no_place)
        {
            self.unplaced = None;
        }
    }

    /// Ties it to its only machine, or refuses it if there are several. Says whether it has given it a placement.
    /// `prefix` stands before the field that an error names.
    pub async fn pin(&mut self, context: &Context, choices: &mut Choices<'_>, prefix: &str) -> Result<bool, Status> {
        let Some(unplaced) = &self.unplaced else { return Ok(false) };
        match choices.only_machine(unplaced).await? {
            Ok(Some(machine)) => {
                self.place_on(context, &machine)?;
                Ok(true)
            }
            Ok(None) => {
                self.item.unplaced = true;
                Ok(false)
            }
            Err(why) => {
                let field = format!("{prefix}spec.placement");
                Err(Reason::Invalid.with_fields(format!("{field}: {why}"), [(field, why)]))
            }
        }
    }

    fn place_on(&mut self, context: &Context, machine: &str) -> Result<(), Invalid> {
        let item = &self.item;
        let mut spec: Value = outrigger_model::parse_json(&item.spec, "spec")?;
        spec["placement"] = json!({"machine": machine});
        let mut metadata = Metadata::default();
        metadata.project.clone_from(&self.project);
        metadata.cluster.clone_from(&item.cluster);
        metadata.namespace.clone_from(&item.namespace);
        metadata.name.clone_from(&item.name);
        metadata.labels.clone_from(&item.labels);
        metadata.revision = item.revision;
        let mut placed = behaviour_of(item.kind).map_err(Invalid::at("kind"))?.draft(
            context,
            metadata,
            &spec.to_string(),
            item.mode,
        )?;
        placed.item.applied = self.item.applied.take();
        placed.item.seen = self.item.seen.take();
        placed.old_labels = self.old_labels.take();
        // A run keeps what is said of how it came to be.
        let placed_on = Some(machine.to_owned());
        placed.item.note = self.item.note.take().map(|note| Arc::new(Note { placed_on, ..Note::clone(&note) }));
        *self = placed;
        Ok(())
    }
}

/// What was applied before any machine could take it goes to the first that can.
pub fn start(context: &Context) {
    let writer = Arc::new(Batcher::new(&context.db));
    context.every("first placements", POLL, &[Hint::Changed(Kind::Machine)], move |context| {
        round(context, writer.clone())
    });
}

async fn round(context: Context, writer: Arc<Batcher<Apply>>) -> outrigger_db::Result<Pace> {
    for (project, stored) in context.db.unplaced().await? {
        let name = stored.name.clone();
        if let Err(error) = pin_stored(&context, &writer, &project, stored).await {
            tracing::warn!(project, name, %error, "a resource could not be given its first placement");
        }
    }
    Ok(Pace::Idle)
}

async fn pin_stored(context: &Context, writer: &Batcher<Apply>, project: &str, stored: Stored) -> anyhow::Result<()> {
    let mut draft = Draft::parse(context, project, &stored.into_wire(project), Mode::Update)?;
    let Some(unplaced) = &draft.unplaced else { return Ok(()) };
    if let Ok(Some(machine)) = Choices::new(&context.db, project).only_machine(unplaced).await? {
        draft.place_on(context, &machine)?;
        let call = Apply {
            actor: "control".into(),
            confined_to: String::new(),
            traceparent: String::new(),
            items: vec![draft.item],
        };
        writer.call(project, call).await?;
    }
    Ok(())
}
