//! A change, as a watch gives it.

use outrigger_proto::v1::{self, event::Type};
use schemars::JsonSchema;
use serde::Serialize;

use crate::Resource;

/// One event of a watch. As JSON it is what `outrigger watch -o json` prints.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Event {
    /// What happened.
    pub r#type: EventType,
    /// Where to resume after it. Initial events have none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cursor: Option<String>,
    /// The project's revision.
    pub revision: i64,
    /// The object's cluster, which may be empty. A bookmark has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster: Option<String>,
    /// Whether it is from the initial list.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub initial: bool,
    /// Whether it is the bookmark that ends the initial list.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub initial_events_end: bool,
    /// A bookmark has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub object: Option<Resource>,
}

/// See [`Event`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
#[non_exhaustive]
pub enum EventType {
    /// It was created, or began to match the filter.
    Added,
    /// It changed.
    Modified,
    /// It was deleted, or no longer matches the filter.
    Deleted,
    /// Every matching change up to the cursor has been given.
    Bookmark,
}

impl TryFrom<v1::Event> for Event {
    type Error = serde_json::Error;

    fn try_from(wire: v1::Event) -> serde_json::Result<Self> {
        let r#type = match wire.r#type() {
            Type::Added => EventType::Added,
            Type::Modified => EventType::Modified,
            Type::Deleted => EventType::Deleted,
            Type::Bookmark | Type::Unspecified => EventType::Bookmark,
        };
        Ok(Self {
            r#type,
            cursor: Some(wire.cursor).filter(|cursor| !cursor.is_empty()),
            revision: wire.revision,
            cluster: wire.object.is_some().then_some(wire.cluster),
            initial: wire.initial,
            initial_events_end: wire.initial_events_end,
            object: wire.object.map(Resource::try_from).transpose()?,
        })
    }
}
