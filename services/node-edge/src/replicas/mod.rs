//! The edge's other replicas: finding them, following their nodes, and asking them for slots.

mod relay;
mod service;

use std::{
    collections::{HashMap, HashSet},
    convert::Infallible,
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, bail};
use futures::future::join_all;
use outrigger_dial::Backoff;
use outrigger_identity::PeerRole;
use outrigger_proto::{
    internal::v1::{
        AskRequest, AskResponse, FollowRequest, FollowResponse, LoadRequest, ReserveRequest, ReserveResponse,
        ask_request::What, replica_service_client::ReplicaServiceClient,
    },
    v1::{Ping, ProviderLoad},
};
use outrigger_runtime::Credentials;
use outrigger_tunnel::Class;
use outrigger_tunnel::Link;
pub use service::Replicas;
use tokio::{
    net::lookup_host,
    sync::{oneshot, watch},
    task::{JoinHandle, spawn},
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Status, Streaming, transport::Channel};
use uuid::Uuid;

use crate::{
    Edge,
    node::PROBE_TIMEOUT,
    slots::{SeatId, Want},
};

const RESOLVE_EVERY: Duration = Duration::from_secs(1);
/// A replica says something each second.
const SILENCE: Duration = Duration::from_secs(5);
const MAX_MESSAGE_BYTES: usize = 64 * 1024 * 1024;

type Client = ReplicaServiceClient<Channel>;

/// Another replica, for as long as this one follows it without a break.
pub struct Replica {
    pub id: String,
    /// Requests for its nodes.
    pub link: Arc<Link>,
    /// Reservations have a connection of their own, so that neither their number nor bodies hold up anything else.
    reservations: Client,
    questions: Client,
}

impl Replica {
    /// The slot is held for as long as the stream is.
    pub async fn reserve(
        &self,
        project: &str,
        want: &Want,
        wait: bool,
    ) -> Option<(ReserveResponse, Streaming<ReserveResponse>)> {
        let Want { providers, model, cluster, caller, except, affinities } = want.clone();
        let except = except.iter().map(SeatId::to_wire).collect();
        let affinities = affinities.iter().map(|(seat, affinity)| (seat.to_wire(), *affinity)).collect();
        let request =
            ReserveRequest { project: project.to_owned(), providers, model, cluster, caller, except, wait, affinities };
        let mut held = self.reservations.clone().reserve(request).await.ok()?.into_inner();
        Some((held.message().await.ok()??, held))
    }

    async fn ask(&self, request: AskRequest) -> Result<AskResponse, Status> {
        self.questions.clone().ask(AskRequest { forwarded: true, ..request }).await.map(tonic::Response::into_inner)
    }

    /// Nothing, if it does not answer.
    async fn load(&self, project: &str) -> Vec<ProviderLoad> {
        let request = LoadRequest { project: project.to_owned(), forwarded: true };
        match timeout(Duration::from_secs(1), self.questions.clone().load(request)).await {
            Ok(Ok(load)) => load.into_inner().providers,
            _ => Vec::new(),
        }
    }

    /// Whether a machine's session there answers. If it does not, it is ended.
    pub async fn probe(&self, machine: Uuid) -> bool {
        let request =
            AskRequest { machine_uid: machine.to_string(), forwarded: true, what: Some(What::Probe(Ping {})) };
        let answer = timeout(PROBE_TIMEOUT.get() + Duration::from_millis(500), self.ask(request)).await;
        matches!(answer, Ok(Ok(answer)) if answer.error.is_empty())
    }
}

/// Follows each address that the names have. What it gives turns true when the first of them have all been tried.
pub fn discover(edge: &Arc<Edge>, credentials: Credentials, names: Vec<String>) -> watch::Receiver<bool> {
    let (all_tried, receiver) = watch::channel(names.is_empty());
    if names.is_empty() {
        return receiver;
    }
    let edge = edge.clone();
    edge.lifecycle.tasks.clone().spawn_loop("replicas", async move {
        let (listed, mut followers) = (watch::Sender::new(HashSet::new()), HashMap::new());
        let mut resolved = vec![Vec::new(); names.len()];
        loop {
            // A name that cannot be resolved for now keeps the addresses that it had.
            for (name, addresses) in names.iter().zip(&mut resolved) {
                match timeout(SILENCE, lookup_host(name)).await {
                    Ok(Ok(found)) => *addresses = found.collect(),
                    _ => tracing::debug!(name, "cannot resolve the replicas' name"),
                }
            }
            listed.send_replace(resolved.iter().flatten().copied().collect());
            followers.retain(|_, follower: &mut AbortOnDropHandle<()>| !follower.is_finished());
            let mut tries = Vec::new();
            for address in resolved.iter().flatten().copied() {
                followers.entry(address).or_insert_with(|| {
                    let (tried, awaited) = oneshot::channel();
                    tries.push(awaited);
                    let follower =
                        Follower { edge: edge.clone(), credentials: credentials.clone(), address, tried: Some(tried) };
                    AbortOnDropHandle::new(follower.start(listed.subscribe()))
                });
            }
            join_all(tries).await;
            all_tried.send_replace(true);
            sleep(RESOLVE_EVERY).await;
        }
    });
    receiver
}

struct Follower {
    edge: Arc<Edge>,
    credentials: Credentials,
    address: SocketAddr,
    /// Dropped once the first try has come to something.
    tried: Option<oneshot::Sender<Infallible>>,
}

async fn next(messages: &mut Streaming<FollowResponse>) -> anyhow::Result<FollowResponse> {
    timeout(SILENCE, messages.message()).await.context("it fell silent")??.context("it ended the stream")
}

impl Follower {
    /// A replica that has left the list may still be draining, so it is followed until it goes.
    fn start(mut self, mut listed: watch::Receiver<HashSet<SocketAddr>>) -> JoinHandle<()> {
        spawn(async move {
            let (address, mut backoff) = (self.address, Backoff::up_to(Duration::from_millis(400)));
            while listed.borrow().contains(&address) {
                let followed = self.follow(&mut backoff).await;
                self.tried = None;
                match followed {
                    Ok(()) => drop(listed.wait_for(|listed| !listed.contains(&address)).await),
                    Err(error) => tracing::debug!(%address, "cannot follow a replica: {error:#}"),
                }
                backoff.wait().await;
            }
        })
    }

    /// It ends well only if the address is this replica's own.
    async fn follow(&mut self, backoff: &mut Backoff) -> anyhow::Result<()> {
        let Self { edge, credentials, address, tried } = self;
        let dial = || {
            anyhow::Ok(
                Client::new(credentials.dial_replica(PeerRole::NodeEdge, *address)?)
                    .max_decoding_message_size(MAX_MESSAGE_BYTES),
            )
        };
        let mut questions = dial()?;
        let mut messages = timeout(SILENCE, questions.follow(FollowRequest {})).await??.into_inner();
        let first = next(&mut messages).await?;
        if first.replica == edge.id.to_string() {
            return Ok(());
        }
        let link = Link::for_edge();
        let (tunnel, outbound) = link.attach(Class::Small)?;
        let mut frames = timeout(SILENCE, dial()?.relay(outbound)).await??.into_inner();
        let replica = Arc::new(Replica { id: first.replica, link, reservations: dial()?, questions });
        if !edge.directory.meet(&replica) {
            *tried = None;
            sleep(SILENCE).await;
            bail!("it is followed at another address");
        }
        backoff.connected();
        tracing::info!(%address, "following a replica");
        edge.directory.hear(&replica, first.nodes);
        *tried = None;

        let hear = async {
            loop {
                edge.directory.hear(&replica, next(&mut messages).await?.nodes);
            }
        };
        let relay = async {
            loop {
                tunnel.receive(frames.message().await?.context("it ended the relay")?)?;
            }
        };
        let ended: anyhow::Result<()> = tokio::select! {
            biased;
            ended = relay => ended,
            ended = hear => ended,
        };
        edge.directory.part(&replica);
        // Replies that the replica sent before it went may still be on their way.
        let _ = timeout(Duration::from_secs(1), async {
            while let Ok(Some(frame)) = frames.message().await {
                drop(tunnel.receive(frame));
            }
        })
        .await;
        replica.link.close("the replica of the edge that held the node went away");
        tracing::info!(%address, "a replica went away");
        ended
    }
}
