//! An object as Kubernetes sends it. One that cannot be read must not fail the list or the watch that it came in.

use std::borrow::Cow;

use kube::{
    Resource,
    api::{ApiResource, DynamicObject, ObjectMeta},
    core::DynamicResourceScope,
};
use outrigger_model::mirrored::stub;
use serde::{Deserialize, Deserializer, de::Error};
use serde_json::value::RawValue;

pub const UNREADABLE: &str = "it is nested deeper than the limit of 127 levels";

#[derive(Clone, Debug)]
pub struct Object {
    pub object: DynamicObject,
    /// It has only its metadata, and a status that says so.
    pub is_stub: bool,
}

impl<'de> Deserialize<'de> for Object {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Box::<RawValue>::deserialize(deserializer)?;
        if let Ok(object) = serde_json::from_str(json.get()) {
            return Ok(Self { object, is_stub: false });
        }
        let object = stub(json.get(), UNREADABLE).and_then(|stub| serde_json::from_value(stub).ok());
        object.map(|object| Self { object, is_stub: true }).ok_or_else(|| D::Error::custom("an object has no metadata"))
    }
}

impl Resource for Object {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::kind(resource)
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::group(resource)
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::version(resource)
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::plural(resource)
    }

    fn meta(&self) -> &ObjectMeta {
        &self.object.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.object.metadata
    }
}
