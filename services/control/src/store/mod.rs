//! Typed reads and writes that several features share. It knows no feature. The SQL is in `outrigger-db`.

pub mod blobs;
pub mod bucket;
pub mod sweep;

mod quota;
mod secrets;
mod space;

use std::time::SystemTime;

use outrigger_db::{Db, Stored, resources::Filter};
use outrigger_model::{Kind, names::quoted, rights::Subset};
use outrigger_proto::{
    Reason,
    time::{Timestamp, from_wire},
};
pub use quota::Quota;
pub use secrets::Secrets;
pub use space::Space;
use tonic::Status;

pub fn not_found(kind: Kind, name: &str) -> Status {
    Reason::NotFound.status(format!("there is no {} named {}", kind.singular(), quoted(name)))
}

/// For a name that a filter does not find. Whether it is absent or beyond the caller's rights, the answer is the same.
pub fn missing(filter: &Filter, name: &str) -> Status {
    let absent = not_found(filter.kind, name);
    let is_by_name = |subset: &Subset| subset.labels.is_empty() && subset.has_name(name);
    let Some(allowed) = filter.allowed.as_ref().filter(|allowed| !allowed.subsets.iter().any(is_by_name)) else {
        return match filter.cluster.as_str() {
            "" => absent,
            cluster => Reason::NotFound.status(format!("{} in cluster {cluster}", absent.message())),
        };
    };
    let only = allowed.subsets.iter().take(4).map(Subset::to_string).collect::<Vec<_>>().join(", or ");
    let (only, plural): (String, _) = (only.chars().take(400).collect(), filter.kind.plural());
    if allowed.hides && allowed.subsets.iter().any(|subset| subset.has_name(name)) {
        return Reason::NotFound.status(format!(
            "{}, or it is hidden: {} {plural} but those {only}",
            absent.message(),
            allowed.refusal
        ));
    }
    Reason::Forbidden.status(format!("{} {plural}/{name}, but only those {only}", allowed.refusal))
}

/// The one resource of this name.
pub async fn find_one(db: &Db, filter: &Filter, name: &str) -> Result<Stored, Status> {
    filter.kind.check_name(name).map_err(|_| not_found(filter.kind, name))?;
    let mut found = db.find(filter, name).await?;
    if found.len() > 1 {
        let places: Vec<_> = found.iter().map(|stored| format!("{}/{}", stored.cluster, stored.namespace)).collect();
        let message = format!(
            "{} {} is in several places ({}); name one with --cluster and --namespace",
            filter.kind.singular(),
            quoted(name),
            places.join(", ")
        );
        return Err(Reason::Ambiguous.status(message));
    }
    found.pop().ok_or_else(|| missing(filter, name))
}

/// The bounds of a search of the past.
pub fn span(since: Option<Timestamp>, until: Option<Timestamp>) -> Result<[Option<SystemTime>; 2], Status> {
    let read = |time: Timestamp| {
        let sound = from_wire(Some(time)).filter(|_| (0..253_402_300_800).contains(&time.seconds));
        sound.ok_or_else(|| Reason::Invalid.status("since and until must be from 1970 to 9999"))
    };
    match [since.map(read).transpose()?, until.map(read).transpose()?] {
        [Some(since), Some(until)] if since >= until => {
            Err(Reason::Invalid.status("since must be before until; a date means the start of that day"))
        }
        span => Ok(span),
    }
}
