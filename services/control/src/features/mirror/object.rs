//! A Kubernetes object, as it is stored.

use outrigger_db::{Json, mirror::Mirrored};
use outrigger_identity::sha256;
use outrigger_model::{
    Labels, kubernetes,
    mirrored::{MAX_OBJECT_BYTES, stub, too_large},
    names,
};
use outrigger_proto::v1::ObjectChange;
use serde::Deserialize;
use serde_json::{Map, Value};
use uuid::Uuid;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    uid: Option<Uuid>,
    labels: Option<Labels>,
    generation: Option<i64>,
    creation_timestamp: Option<jiff::Timestamp>,
}

/// What to store, and why it was refused if it was. A stub then takes its copy's place, or with no metadata, nothing does.
pub fn admit(ObjectChange { namespace, name, json }: ObjectChange) -> (Option<Mirrored>, String) {
    let has_place = if namespace.is_empty() { Ok(()) } else { names::check_namespace(&namespace) };
    if let Err(why) = has_place.and(names::check_object_name(&name)) {
        return (None, why);
    }
    let (object, refusal) = if json.is_empty() { Ok(Mirrored::default()) } else { read(&json) }.map_or_else(
        |why| (stub(&json, &why).and_then(|stub| read(&stub.to_string()).ok()).unwrap_or_default(), why),
        |object| (object, String::new()),
    );
    (Some(Mirrored { namespace, name, ..object }), refusal)
}

fn read(json: &str) -> Result<Mirrored, String> {
    if json.len() > MAX_OBJECT_BYTES {
        return Err(too_large(json.len()));
    }
    // serde's own words could quote it.
    let mut rest: Map<String, Value> =
        serde_json::from_str(json).map_err(|_| "it is not a JSON object, or is nested too deeply")?;
    let metadata = rest
        .get("metadata")
        .and_then(|metadata| Metadata::deserialize(metadata).ok())
        .ok_or("its metadata cannot be read")?;
    let labels = metadata.labels.unwrap_or_default();
    if labels.iter().any(|(key, value)| key.contains(char::is_control) || value.contains(char::is_control)) {
        return Err("a label has a control character in it".into());
    }
    // One that is empty stays, which tells it from one that the object lacks.
    let mut take =
        |key| rest.get(key).is_some_and(|part| !kubernetes::is_empty(part)).then(|| rest.shift_remove(key))?;
    let [spec, status] = ["spec", "status"].map(|key| take(key).unwrap_or_else(|| Map::new().into()));
    let (spec, status) = (format!("{spec}\n{}", Value::Object(rest)), status.to_string());
    // Written anew, a number can be longer than it was.
    if spec.len() + status.len() > MAX_OBJECT_BYTES {
        return Err(too_large(spec.len() + status.len()));
    }
    Ok(Mirrored {
        digest: Some(sha256(json.as_bytes()).to_vec()),
        uid: metadata.uid.unwrap_or_default(),
        labels: Json(labels),
        generation: metadata.generation.unwrap_or_default(),
        created_at: metadata.creation_timestamp.filter(|at| at.as_second() >= 0).and_then(|at| at.try_into().ok()),
        spec,
        status,
        ..Mirrored::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_that_cannot_be_stored_is_refused_and_leaves_a_stub_if_it_has_metadata() {
        let admit = |name: &str, json: &str| {
            admit(ObjectChange { namespace: String::new(), name: name.into(), json: json.into() })
        };
        let stored = admit("system:a", r#"{"kind":"K","metadata":{},"spec":{"a":"x\ny"},"data":1}"#).0.unwrap();
        assert_eq!(stored.spec, "{\"a\":\"x\\ny\"}\n{\"kind\":\"K\",\"metadata\":{},\"data\":1}");
        let large = format!(r#"{{"metadata":{{}},"data":"{}"}}"#, "x".repeat(MAX_OBJECT_BYTES));
        let deep = format!(r#"{{"metadata":{{}},"spec":{}{}}}"#, "[".repeat(130), "]".repeat(130));
        for json in [large, deep] {
            let (copy, why) = admit("a", &json);
            assert!(!why.is_empty() && copy.unwrap().status.contains(&why));
        }
        for json in ["[]", r#"{"metadata":{"labels":{"a":"\u0000"}}}"#, r#"{"metadata":{"uid":7}}"#] {
            let (copy, why) = admit("a", json);
            assert!(copy.unwrap().digest.is_none() && !why.is_empty());
        }
        assert!(admit("a\0", "").0.is_none());
    }
}
