//! Finds the [`Behaviour`] of a kind that is known only at run time.

use std::marker::PhantomData;

use outrigger_db::{Db, Stored, resources::Filter};
use outrigger_model::{Invalid, Kind, Metadata, parse_spec};
use tonic::Status;

use super::{Behaviour, Creation, Draft, Mode, Request};
use crate::features::context::Context;

/// [`Behaviour`], without the type of the spec.
#[tonic::async_trait]
pub trait AnyBehaviour: Sync {
    fn kind(&self) -> Kind;
    fn creation(&self) -> Creation;
    fn secrets(&self, stored: &Stored) -> outrigger_db::Result<Vec<String>>;
    fn draft(&self, context: &Context, metadata: Metadata, spec: &str, mode: Mode) -> Result<Draft, Invalid>;
    async fn admit_together(&self, request: &Request<'_>, drafts: &mut [Draft]) -> Result<(), Status>;
    async fn delete(&self, request: &Request<'_>, found: Stored) -> Result<Stored, Status>;
    async fn complete(&self, db: &Db, filter: &Filter, found: &mut [Stored]) -> outrigger_db::Result<()>;
    fn start(&self, context: &Context) -> anyhow::Result<()>;
}

struct Of<S>(PhantomData<fn() -> S>);

#[tonic::async_trait]
impl<S: Behaviour> AnyBehaviour for Of<S> {
    fn kind(&self) -> Kind {
        S::KIND
    }

    fn creation(&self) -> Creation {
        S::CREATION
    }

    fn secrets(&self, stored: &Stored) -> outrigger_db::Result<Vec<String>> {
        Ok(stored.parse_spec::<S>()?.secrets().into_iter().map(str::to_owned).collect())
    }

    fn draft(&self, context: &Context, metadata: Metadata, spec: &str, mode: Mode) -> Result<Draft, Invalid> {
        let spec: S = parse_spec(spec)?;
        let mut draft = Draft::new(&spec, metadata, mode);
        spec.admit(context, &mut draft)?;
        Ok(draft)
    }

    async fn admit_together(&self, request: &Request<'_>, drafts: &mut [Draft]) -> Result<(), Status> {
        S::admit_together(request, drafts).await
    }

    async fn delete(&self, request: &Request<'_>, found: Stored) -> Result<Stored, Status> {
        S::delete(request, found).await
    }

    async fn complete(&self, db: &Db, filter: &Filter, found: &mut [Stored]) -> outrigger_db::Result<()> {
        S::complete(db, filter, found).await
    }

    fn start(&self, context: &Context) -> anyhow::Result<()> {
        S::start(context)
    }
}

macro_rules! behaviours {
    ($($spec:ty),*) => { pub const BEHAVIOURS: &[&dyn AnyBehaviour] = &[$(&Of::<$spec>(PhantomData)),*]; };
}
outrigger_model::with_every_spec!(behaviours);

/// A mirrored kind has none, and the error says that it is read-only.
pub fn behaviour_of(kind: Kind) -> Result<&'static dyn AnyBehaviour, String> {
    BEHAVIOURS.iter().copied().find(|behaviour| behaviour.kind() == kind).ok_or_else(|| kind.read_only())
}

/// The Secrets that a resource names.
pub fn secrets_of(kind: Kind, stored: &Stored) -> Result<Vec<String>, Status> {
    Ok(behaviour_of(kind).map_err(Status::internal)?.secrets(stored)?)
}
