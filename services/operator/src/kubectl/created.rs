//! What a request creates. Its path does not say.

use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use outrigger_model::{Labels, kubernetes::CLUSTER_LABEL, names::quoted};
use outrigger_proto::v1::RequestHead;
use outrigger_tunnel::Receiver;
use serde::Deserialize;

use super::request::is_proxied;

/// A larger body streams through unread.
const MAX_BYTES: usize = 256 * 1024;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Created {
    pub name: String,
    labels: Labels,
}

/// Whether it posts an object in JSON that is small enough to look at.
pub fn is_worth_reading(head: &RequestHead) -> bool {
    let header = |name: &str| str::from_utf8(&head.headers.iter().find(|it| it.name == name)?.value).ok();
    let path = head.target.split('?').next().unwrap_or_default();
    (head.method == "POST" && head.upgrade.is_empty() && !head.end && !is_proxied(path))
        && header("content-type").is_some_and(|kind| kind.starts_with("application/json"))
        && header("content-length").and_then(|length| length.parse().ok()).is_some_and(|it: usize| it <= MAX_BYTES)
}

/// What cannot be read as an object is the cluster's to refuse.
pub async fn read(body: Receiver) -> Result<(Bytes, Created), String> {
    #[derive(Default, Deserialize)]
    struct Object {
        metadata: Created,
    }
    let body = Limited::new(body, MAX_BYTES).collect().await.map_err(|error| error.to_string())?.to_bytes();
    let created = serde_json::from_slice::<Object>(&body).unwrap_or_default().metadata;
    match created.name.split_once('.') {
        // It would be a second object beside the one that was meant.
        Some((cluster, own)) if created.labels.get(CLUSTER_LABEL).is_some_and(|label| label == cluster) => {
            Err(format!(
                "{} is the fleet's copy of {} in cluster {cluster}; take the manifest from that cluster's own context",
                quoted(&created.name),
                quoted(own)
            ))
        }
        _ => Ok((body, created)),
    }
}
