//! `WatchService`. It is served by hand, since the generated server would encode each event again for each watcher.

use std::{
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures::{
    StreamExt,
    future::{BoxFuture, OptionFuture},
};
use outrigger_access::{Access, Grant};
use outrigger_db::{
    Db,
    feed::Cursor,
    resources::{Allowed, Filter},
};
use outrigger_identity::PeerRole;
use outrigger_model::{
    Kind,
    names::quoted,
    rights::{Reach, Subset, Verb},
};
use outrigger_proto::{
    Reason,
    v1::{WatchRequest, watch_service_server::SERVICE_NAME},
};
use outrigger_runtime::{
    Counted, StreamLimit, StreamPermit,
    grpc::{self, Replies, unauthenticated},
};
use prometheus_client::metrics::gauge::Gauge;
use tonic::{Request, Response, Status, body::Body, server::NamedService};
use tonic_prost::ProstCodec;

use crate::{
    event::{self, Encoded},
    initial::Lister,
    recent::Changes,
    topic::Topics,
    watcher::{News, Watcher},
};

/// Each is a whole copy, which is kept until its caller has read it. client-go tries ten times, so the informers of all
/// the 64 kinds that a cluster may mirror can start together.
pub const LISTS_PER_TOKEN: u32 = 16;

pub struct Watch {
    pub db: Db,
    pub access: Access,
    pub topics: Topics,
    pub lister: Lister,
    pub watchers: Gauge,
    pub limit: StreamLimit,
    pub lists: StreamLimit,
    pub bookmark_interval: Duration,
}

fn forbidden(message: String) -> Status {
    Reason::Forbidden.status(message)
}

/// The part of a kind that a token may see, unless it may see all.
fn visible(reach: &Reach, kind: Kind) -> Result<Option<Vec<Subset>>, Status> {
    let subsets: Vec<_> = reach.subsets(Verb::Get, kind).collect();
    if subsets.is_empty() && !reach.is_built_in {
        return Err(forbidden(format!("this token may not get {0}; that takes the verb get on {0}", kind.plural())));
    }
    Ok(Some(subsets).filter(|subsets| !reach.is_built_in && !subsets.contains(&Subset::default())))
}

impl Watch {
    /// Waits until a watch must end, and gives why. One whose rights have changed must list again, or it would keep what it
    /// may no longer see, and lack what it now may.
    pub async fn end_of(&self, grant: &Grant, filter: &Filter) -> Status {
        let seen = filter.allowed.clone().map(|allowed| allowed.subsets);
        let is_same = |reach: &Reach| visible(reach, filter.kind).is_ok_and(|now| now == seen);
        let changed = tokio::select! {
            () = self.access.withdrawn(grant) => return unauthenticated(),
            changed = self.access.reach_changes(grant, is_same), if grant.follows_policy() => changed,
        };
        let again =
            || Reason::CursorExpired.status("what this token may see has changed; watch again without a cursor");
        changed.and_then(|reach| visible(&reach, filter.kind)).err().unwrap_or_else(again)
    }

    /// Narrows a filter to what a token may see.
    pub async fn confine(&self, grant: &Grant, mut filter: Filter) -> Result<Filter, Status> {
        let subsets = visible(&*self.access.reach(grant).await?, filter.kind)?;
        filter.allowed = subsets.map(|subsets| Allowed { subsets, ..Allowed::default() });
        if !grant.cluster.is_empty() {
            if !["", &grant.cluster].contains(&&*filter.cluster) {
                return Err(forbidden(format!("this token may watch only cluster {}", grant.cluster)));
            }
            filter.cluster.clone_from(&grant.cluster);
        }
        Ok(filter)
    }

    pub async fn watcher(&self, filter: &Filter) -> Result<Watcher, Status> {
        let topic = self.topics.get(&filter.project, filter.kind).await?;
        Ok(Watcher { db: self.db.clone(), topic, filter: filter.clone(), bookmark_interval: self.bookmark_interval })
    }

    /// What a caller may watch of what it asks for, and the token that it may do so by.
    async fn authorize(&self, request: &Request<WatchRequest>) -> Result<(Filter, Option<Arc<Grant>>), Status> {
        let wire = request.get_ref().filter.clone().unwrap_or_default();
        if grpc::caller(request)?.peer.is_some_and(|peer| peer.role == PeerRole::NodeEdge) {
            let filter = Filter::parse(&wire.project.clone(), wire)?;
            if !matches!(filter.kind, Kind::Provider | Kind::Model | Kind::Machine | Kind::Cluster) {
                return Err(forbidden("the edge may watch only Providers, Models, Machines and Clusters".into()));
            }
            return Ok((filter, None));
        }
        let grant = self.access.check(grpc::bearer(request)?).await?;
        grpc::attribution(request).set(&grant.project, grant.actor.clone());
        // An edge has seen such a one.
        if !grant.target.is_empty() {
            return Err(forbidden("this token is only for the fleet's Kubernetes API".into()));
        }
        if !["", &grant.project].contains(&&*wire.project) {
            return Err(forbidden(format!(
                "this token belongs to project {}, not {}",
                grant.project,
                quoted(&wire.project)
            )));
        }
        Ok((self.confine(&grant, Filter::parse(&grant.project, wire)?).await?, Some(grant)))
    }

    /// A program may well open all its watches at once, so it waits and is not refused.
    async fn turn_to_list(&self, grant: &Grant) -> StreamPermit {
        loop {
            match self.lists.acquire(grant.account()) {
                Ok(permit) => return permit,
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    }

    async fn watch(self: Arc<Self>, request: Request<WatchRequest>) -> Result<Response<Replies<Encoded>>, Status> {
        let (filter, grant) = self.authorize(&request).await?;
        let permit = grant.as_ref().map(|grant| self.limit.acquire(grant.account())).transpose()?;
        let watcher = self.watcher(&filter).await?;
        let (list, step) = match request.get_ref().since.as_str() {
            "" => {
                let turn = OptionFuture::from(grant.as_ref().map(|grant| self.turn_to_list(grant))).await;
                let encode = |resource, at| Ok(Some(event::initial(resource, &filter.project, at)));
                let (list, at) = self.lister.list(&filter, encode).await?;
                (Some((list, turn)), Changes::none_through(at))
            }
            since => (None, watcher.read_stored(Cursor::decode(since)?).await?),
        };
        let counted = Counted::on(&self.watchers);
        let events = async_stream::try_stream! {
            let _counted = counted;
            if let Some((mut list, _turn)) = list {
                while let Some(events) = list.next_some()? {
                    yield Encoded { events };
                }
                yield event::bookmark(step.through, true);
            }
            for await news in watcher.news(step, |entry, filter| Ok(entry.event_for(filter))) {
                yield match news? {
                    News::Events(events, _) => Encoded { events },
                    News::Bookmark(at) => event::bookmark(at, false),
                };
            }
        };
        let Some(grant) = grant else { return Ok(Response::new(Box::pin(events))) };
        Ok(Response::new(Box::pin(async_stream::stream! {
            let _permit = permit;
            let end = async {
                tokio::select! {
                    () = self.access.ended(&grant) => unauthenticated(),
                    why = self.end_of(&grant, &filter) => why,
                }
            };
            let mut events = Box::pin(events).take_until(Box::pin(end));
            while let Some(message) = events.next().await {
                yield message;
            }
            if let Some(status) = events.take_result() {
                yield Err(status);
            }
        })))
    }
}

#[derive(Clone)]
pub struct WatchServer(pub Arc<Watch>);

impl NamedService for WatchServer {
    const NAME: &str = SERVICE_NAME;
}

impl tower::Service<http::Request<Body>> for WatchServer {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    /// The guard lets only the one method through.
    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let watch = self.0.clone();
        let method = tower::service_fn(move |request| watch.clone().watch(request));
        Box::pin(async move {
            Ok(tonic::server::Grpc::new(ProstCodec::<Encoded, WatchRequest>::default())
                .server_streaming(method, request)
                .await)
        })
    }
}
