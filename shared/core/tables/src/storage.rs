//! Volumes, and the kinds that hold configuration.

use serde_json::Value;

use crate::cells::{AGE, BuiltIn, Row, UNSET, column, commas, entries, field, items, json_column, or, text};

const STATUS: BuiltIn =
    column("Status", |it| if it.is_deleted() { "Terminating".into() } else { text(&it.status["phase"]) });
const CLASS: BuiltIn = column("StorageClass", class);
const ATTRIBUTES: BuiltIn = field("VolumeAttributesClass", "/spec/volumeAttributesClassName", UNSET);
const MODE: BuiltIn = field("VolumeMode", "/spec/volumeMode", UNSET).wide();

pub const VOLUMES: &[BuiltIn] = &[
    field("Capacity", "/spec/capacity/storage", "0"),
    column("Access Modes", |it| access_modes(it.spec)),
    field("Reclaim Policy", "/spec/persistentVolumeReclaimPolicy", ""),
    STATUS,
    column("Claim", |it| match &it.spec["claimRef"] {
        Value::Null => String::new(),
        claim => format!("{}/{}", text(&claim["namespace"]), text(&claim["name"])),
    }),
    CLASS,
    ATTRIBUTES,
    field("Reason", "/status/reason", ""),
    AGE,
    MODE,
];

pub const CLAIMS: &[BuiltIn] = &[
    STATUS,
    field("Volume", "/spec/volumeName", ""),
    column("Capacity", |it| if_bound(it, or(text(&it.status["capacity"]["storage"]), "0"))),
    column("Access Modes", |it| if_bound(it, access_modes(it.status))),
    CLASS,
    ATTRIBUTES,
    AGE,
    MODE,
];

pub const CLASSES: &[BuiltIn] = &[
    field("Provisioner", "/provisioner", ""),
    field("ReclaimPolicy", "/reclaimPolicy", "Delete"),
    field("VolumeBindingMode", "/volumeBindingMode", "Immediate"),
    json_column("AllowVolumeExpansion", |it| Value::Bool(it.object["allowVolumeExpansion"] == true)),
    AGE,
];

pub const CONFIG_MAPS: &[BuiltIn] = &[
    json_column("Data", |it| entries(&it.object["data"]).chain(entries(&it.object["binaryData"])).count().into()),
    AGE,
];

/// Without Kubernetes's Data column, since a Secret's data is not mirrored.
pub const SECRETS: &[BuiltIn] = &[field("Type", "/type", ""), AGE];

fn class(row: &Row<'_>) -> String {
    text(
        row.metadata["annotations"]
            .get("volume.beta.kubernetes.io/storage-class")
            .unwrap_or(&row.spec["storageClassName"]),
    )
}

fn if_bound(claim: &Row<'_>, cell: String) -> String {
    if text(&claim.spec["volumeName"]).is_empty() { String::new() } else { cell }
}

fn access_modes(part: &Value) -> String {
    let known =
        [("ReadWriteOnce", "RWO"), ("ReadOnlyMany", "ROX"), ("ReadWriteMany", "RWX"), ("ReadWriteOncePod", "RWOP")];
    let has = |mode: &str| items(&part["accessModes"]).iter().any(|it| it.as_str() == Some(mode));
    commas(known.into_iter().filter(|(mode, _)| has(mode)).map(|(_, short)| short.to_owned()))
}
