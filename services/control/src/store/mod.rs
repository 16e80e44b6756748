//! Typed reads and writes that several features share. It knows no feature. The SQL is in `outrigger-db`.

pub mod blobs;
pub mod sweep;

mod secrets;

use outrigger_db::{Db, Stored, resources::Filter};
use outrigger_model::{Kind, names::quoted};
use outrigger_proto::Reason;
pub use secrets::Secrets;
use tonic::Status;

pub fn not_found(kind: Kind, name: &str) -> Status {
    Reason::NotFound.status(format!("there is no {} named {}", kind.singular(), quoted(name)))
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
    found.pop().ok_or_else(|| match filter.cluster.as_str() {
        "" => not_found(filter.kind, name),
        cluster => Reason::NotFound.status(format!("{} in cluster {cluster}", not_found(filter.kind, name).message())),
    })
}
