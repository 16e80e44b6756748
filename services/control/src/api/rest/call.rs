//! One request: what its path names, and its way to the gRPC methods.

use std::sync::Arc;

use axum::{
    extract::{FromRequestParts, RawPathParams},
    http::{HeaderMap, request::Parts},
};
use outrigger_model::{Kind, Resource};
use outrigger_proto::{
    Reason,
    v1::{
        self, GetRequest, Reference, access_service_client::AccessServiceClient,
        resource_service_client::ResourceServiceClient,
    },
};
use outrigger_runtime::{Caller, grpc::CallerChannel};

use super::{
    Api,
    problem::{Problem, Result},
};

#[derive(Clone)]
pub struct Call {
    pub api: Arc<Api>,
    pub rpc: CallerChannel,
    pub headers: HeaderMap,
    /// Each of these is empty if the path has none.
    pub project: String,
    pub kind: String,
    pub cluster: String,
    pub namespace: String,
    /// Or an id.
    pub name: String,
}

impl Call {
    pub async fn new(api: Arc<Api>, kind: Option<Kind>, parts: &mut Parts) -> Result<Self> {
        let params = RawPathParams::from_request_parts(parts, &()).await.ok();
        let params = params.filter(|params| !params.iter().any(|(_, value)| value.contains('\0')));
        let params = params.ok_or_else(|| Problem::malformed("the path is not text"))?;
        let part = |names: &[&str]| {
            params.iter().find(|(name, _)| names.contains(name)).map(|(_, value)| value.to_owned()).unwrap_or_default()
        };
        let kind = match (kind, part(&["kind"])) {
            (Some(kind), _) => kind.to_string(),
            (None, named) if named.is_empty() => named,
            (None, named) => named.parse::<Kind>().map_err(|why| Reason::NotFound.status(why))?.to_string(),
        };
        if !parts.method.is_safe() && ["if-match", "if-none-match"].iter().any(|name| parts.headers.contains_key(*name))
        {
            return Err(Problem::malformed("there are no ETags; give metadata.revision, or create with POST"));
        }
        let caller: Caller = *parts.extensions.get().ok_or_else(outrigger_runtime::grpc::unauthenticated)?;
        Ok(Self {
            rpc: api.local.for_caller(caller, &parts.headers),
            api,
            headers: std::mem::take(&mut parts.headers),
            project: part(&["project"]),
            kind,
            cluster: part(&["cluster"]),
            namespace: part(&["namespace"]),
            name: part(&["name", "id"]),
        })
    }

    /// Empty if there is none.
    pub fn header(&self, name: &str) -> Result<&str> {
        let value = self.headers.get(name).map_or(Ok(""), |value| value.to_str());
        value.map_err(|_| Problem::malformed(format!("the header {name} is not ASCII")))
    }

    pub fn access(&self) -> AccessServiceClient<CallerChannel> {
        AccessServiceClient::new(self.rpc.clone()).max_decoding_message_size(usize::MAX)
    }

    pub fn resources(&self) -> ResourceServiceClient<CallerChannel> {
        ResourceServiceClient::new(self.rpc.clone())
    }

    pub fn reference(&self) -> Option<Reference> {
        let Self { project, kind, name, cluster, namespace, .. } = self.clone();
        Some(Reference { project, kind, name, cluster, namespace })
    }

    /// The resource that it names.
    pub async fn get(&self) -> Result<Resource> {
        decode(self.resources().get(GetRequest { reference: self.reference() }).await?.into_inner().resource)
    }

    /// The same after a write, which has happened even if the caller may not read what came of it.
    pub async fn get_or(&self, known: Resource) -> Result<Resource> {
        match self.get().await {
            Err(problem) if [Reason::Forbidden, Reason::NotFound].iter().any(|it| problem.code == it.as_str()) => {
                Ok(known)
            }
            found => found,
        }
    }
}

pub fn decode(wire: Option<v1::Resource>) -> Result<Resource> {
    Ok(wire.unwrap_or_default().try_into()?)
}
