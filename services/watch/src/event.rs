//! Changes as events: what each watcher sees of one, encoded once however many do.

use std::{borrow::Cow, sync::OnceLock};

use bytes::Bytes;
use outrigger_db::{
    Stored,
    feed::{Change, Cursor},
    resources::Filter,
};
use outrigger_model::Labels;
use outrigger_proto::v1::{Event, event::Type};
use prost::Message;

/// A `WatchResponse` whose events are encoded already. The two are the same on the wire.
#[derive(Message)]
pub struct Encoded {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    pub events: Vec<Bytes>,
}

/// A message is sent once it has passed this. With the largest object, that stays under a client's 4 MiB.
pub const MESSAGE_BYTES: usize = 512 * 1024;

pub struct Entry {
    /// Just after it.
    pub cursor: Cursor,
    change: Change,
    /// As ADDED, MODIFIED and DELETED.
    encoded: [OnceLock<Bytes>; 3],
}

impl Entry {
    pub fn new((cursor, change): (Cursor, Change)) -> Self {
        Self { cursor, change, encoded: Default::default() }
    }

    /// About what it holds in memory, once it is encoded.
    pub fn size(&self) -> usize {
        2 * (self.change.resource.spec.len() + self.change.resource.status.len()) + 1024
    }

    /// The cluster that it is in, or else the one that it is placed in.
    fn location(&self) -> &str {
        let resource = &self.change.resource;
        if resource.location.is_empty() { &resource.scope } else { &resource.location }
    }

    fn previous_location(&self) -> &str {
        match self.change.previous_location.as_deref() {
            // A run that was on no machine was where it is placed, which never changes.
            Some("") if self.change.resource.kind == "Run" => &self.change.resource.scope,
            before => before.unwrap_or(self.location()),
        }
    }

    /// The clusters whose watchers it may concern.
    pub fn clusters(&self) -> impl Iterator<Item = &str> {
        let now = self.location();
        [Some(now), Some(self.previous_location()).filter(|before| *before != now)].into_iter().flatten()
    }

    /// To a watcher, entering its filter is being added, and leaving it is being deleted.
    fn type_for(&self, filter: &Filter) -> Option<Type> {
        let Change { op, resource, previous_labels, .. } = &self.change;
        let is_open = filter.allowed.is_none() && filter.selector.requirements().is_empty();
        let matches = |labels: &Labels, location: &str| {
            ["", location].contains(&&*filter.cluster)
                && ["", &resource.namespace].contains(&&*filter.namespace)
                && (is_open || {
                    let labels = resource.judged_labels(labels);
                    filter.selector.matches(&labels) && filter.allows(&resource.name, &labels)
                })
        };
        let before =
            op != "ADDED" && matches(&previous_labels.as_ref().unwrap_or(&resource.labels).0, self.previous_location());
        let after = op != "DELETED" && matches(&resource.labels.0, self.location());
        match (before, after) {
            (false, false) => None,
            (false, true) => Some(Type::Added),
            (true, true) => Some(Type::Modified),
            (true, false) => Some(Type::Deleted),
        }
    }

    /// How a watcher sees it. What has left the watcher's rights by this change is not shown as it is now.
    pub fn seen_by(&self, filter: &Filter) -> Option<(Type, Cow<'_, Stored>)> {
        let (r#type, resource) = (self.type_for(filter)?, &self.change.resource);
        if filter.allowed.is_none() || filter.allows(&resource.name, &resource.judged_labels(&resource.labels.0)) {
            return Some((r#type, Cow::Borrowed(resource)));
        }
        let labels = self.change.previous_labels.clone()?;
        Some((r#type, Cow::Owned(Stored { labels, spec: "{}".into(), status: "{}".into(), ..resource.clone() })))
    }

    pub fn event_for(&self, filter: &Filter) -> Option<Bytes> {
        let (r#type, resource) = self.seen_by(filter)?;
        let event = |resource| {
            let about = about(resource, &filter.project, self.cursor);
            encode(Event { r#type: r#type.into(), cursor: self.cursor.encode(), ..about })
        };
        Some(match resource {
            Cow::Borrowed(whole) => self.encoded[r#type as usize - 1].get_or_init(|| event(whole.clone())).clone(),
            Cow::Owned(bare) => event(bare),
        })
    }
}

fn about(resource: Stored, project: &str, at: Cursor) -> Event {
    Event {
        revision: at.revision,
        cluster: resource.location.clone(),
        object: Some(resource.into_wire(project)),
        ..Event::default()
    }
}

fn encode(event: Event) -> Bytes {
    event.encode_to_vec().into()
}

pub fn initial(resource: Stored, project: &str, at: Cursor) -> Bytes {
    encode(Event { r#type: Type::Added.into(), initial: true, ..about(resource, project, at) })
}

pub fn bookmark(at: Cursor, initial_events_end: bool) -> Encoded {
    let event = Event {
        r#type: Type::Bookmark.into(),
        cursor: at.encode(),
        revision: at.revision,
        initial_events_end,
        ..Event::default()
    };
    Encoded { events: vec![encode(event)] }
}
