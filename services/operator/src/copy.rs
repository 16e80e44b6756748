//! Control's copy of one kind: what of an object goes there, and writing it in batches.

use std::collections::{BTreeMap, HashMap};

use kube::api::{ApiResource, DynamicObject, TypeMeta};
use outrigger_client::{Client, Result};
use outrigger_identity::{random, sha256};
use outrigger_model::mirrored::{MAX_OBJECT_BYTES, stub, too_large};
use outrigger_proto::v1::{ObjectChange, WriteRequest};
use serde_json::Value;

use crate::object::{Object, UNREADABLE};

const BATCH_CHANGES: usize = 250;
const BATCH_BYTES: usize = 1024 * 1024;
const REFUSALS_TOLD: usize = 10;

/// A namespace and a name.
pub type Key = (String, String);

pub struct Change {
    pub key: Key,
    /// Empty if it is gone.
    json: String,
    /// Why it is only a stub, if it is.
    stubbed: Option<String>,
}

impl Change {
    pub fn away(object: &DynamicObject) -> Self {
        let [namespace, name] =
            [&object.metadata.namespace, &object.metadata.name].map(|part| part.clone().unwrap_or_default());
        Self { key: (namespace, name), json: String::new(), stubbed: None }
    }

    pub fn to(Object { mut object, is_stub }: Object, resource: &ApiResource) -> Self {
        // A list leaves these out, and a watch does not.
        object.types = Some(TypeMeta { api_version: resource.api_version.clone(), kind: resource.kind.clone() });
        object.metadata.managed_fields = None;
        if (resource.group.as_str(), resource.kind.as_str()) == ("", "Secret") && !is_stub {
            // kubectl and other tools keep a whole manifest in an annotation.
            object.metadata.annotations = None;
            object
                .data
                .as_object_mut()
                .into_iter()
                .for_each(|fields| fields.retain(|key, _| key == "type" || key == "immutable"));
        }
        let mut json = serde_json::to_value(&object).unwrap_or(Value::Null);
        json.sort_all_objects();
        let (mut json, mut stubbed) = (json.to_string(), is_stub.then(|| UNREADABLE.to_owned()));
        // Control would do the same, but only after it had crossed the network.
        if json.len() > MAX_OBJECT_BYTES {
            let why = stubbed.insert(too_large(json.len()));
            json = stub(&json, why).map(|stub| stub.to_string()).unwrap_or_default();
        }
        Self { json, stubbed, ..Self::away(&object) }
    }

    pub fn digest(&self) -> Vec<u8> {
        sha256(self.json.as_bytes()).to_vec()
    }
}

pub struct Copy {
    control: Client,
    kind: String,
    fence: i64,
    refused: BTreeMap<Key, String>,
}

impl Copy {
    pub fn new(control: &Client, kind: String) -> Self {
        let fence = i64::from_le_bytes(random()) | 1;
        Self { control: control.clone(), kind, fence, refused: BTreeMap::new() }
    }

    /// The digest of each object that control has. From then on, control takes writes only from this copy.
    pub async fn stored(&self) -> Result<HashMap<Key, Vec<u8>>> {
        let digests = self.control.mirror_digests(&self.kind, self.fence).await?;
        Ok(digests.into_iter().map(|object| ((object.namespace, object.name), object.sha256.to_vec())).collect())
    }

    pub fn refused(&self) -> Vec<String> {
        let named = |((namespace, name), why): (&Key, &String)| {
            format!("{} is not mirrored: {why}", format!("{namespace}/{name}").trim_start_matches('/'))
        };
        self.refused.iter().take(REFUSALS_TOLD).map(named).collect()
    }

    pub fn note_stub(&mut self, change: &Change) {
        self.refused.remove(&change.key);
        self.refused.extend(change.stubbed.clone().map(|why| (change.key.clone(), why)));
    }

    /// Fails if another has written the kind since. A quiet one would otherwise never find out.
    pub async fn check_fence(&self) -> Result<()> {
        let nothing = WriteRequest { kind: self.kind.clone(), changes: Vec::new(), fence: self.fence };
        self.control.write_mirror(nothing).await.map(drop)
    }

    pub async fn delete(&mut self, keys: impl Iterator<Item = Key>) -> Result<()> {
        self.write(keys.map(|key| Change { key, json: String::new(), stubbed: None }).collect()).await
    }

    pub async fn write(&mut self, changes: Vec<Change>) -> Result<()> {
        let mut changes = changes.into_iter().peekable();
        while changes.peek().is_some() {
            let (mut batch, mut keys, mut bytes) = (Vec::new(), Vec::new(), 0);
            while let Some(Change { key, json, stubbed }) =
                changes.next_if(|_| batch.len() < BATCH_CHANGES && bytes < BATCH_BYTES)
            {
                bytes += json.len();
                keys.push((key.clone(), stubbed, json.is_empty()));
                batch.push(ObjectChange { namespace: key.0, name: key.1, json });
            }
            let refusals = self
                .control
                .write_mirror(WriteRequest { kind: self.kind.clone(), changes: batch, fence: self.fence })
                .await?;
            for ((key, stubbed, is_gone), refusal) in keys.into_iter().zip(refusals) {
                self.refused.remove(&key);
                self.refused
                    .extend(stubbed.or(Some(refusal).filter(|why| !why.is_empty() && !is_gone)).map(|why| (key, why)));
            }
        }
        Ok(())
    }
}
