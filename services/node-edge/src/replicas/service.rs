//! What other replicas, and control, call.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, future::join_all, stream};
use outrigger_proto::{
    Reason,
    internal::v1::{
        AskRequest, AskResponse, CheckPortRequest, CheckPortResponse, FollowRequest, FollowResponse, LoadRequest,
        ReserveRequest, ReserveResponse, ask_request::What, replica_service_server::ReplicaService,
    },
    v1::{Frame, ProviderLoadResponse},
};
use outrigger_runtime::grpc::Replies;
use outrigger_tunnel::{Class, Link};
use tokio::time::{Instant, sleep, timeout};
use tonic::{Request, Response, Status, Streaming};

use super::relay;
use crate::{
    Edge,
    directory::{Place, Port},
    node::{Question, Stage},
    session::replaced,
    slots::{SeatId, Standing, Want},
};

/// How often loads are told, if they have changed.
const LOADS_EVERY: Duration = Duration::from_millis(200);
const HEARTBEAT: Duration = Duration::from_secs(1);
/// When many nodes come at once, they are told together.
const LEAST_PAUSE: Duration = Duration::from_millis(20);
const NODES_PER_MESSAGE: usize = 100;

pub struct Replicas(pub Arc<Edge>);

#[tonic::async_trait]
impl ReplicaService for Replicas {
    type FollowStream = Replies<FollowResponse>;

    async fn follow(&self, _: Request<FollowRequest>) -> Result<Response<Self::FollowStream>, Status> {
        let (directory, replica) = (self.0.directory.clone(), self.0.id.to_string());
        Ok(Response::new(Box::pin(async_stream::stream! {
            let (mut told, mut changes, mut due) = (Default::default(), directory.changes(), Instant::now());
            loop {
                let began = Instant::now();
                let mut nodes = directory.untold(&mut told);
                // That looks at every node, so it gets a fiftieth of the time at most.
                let pause = (50 * began.elapsed()).clamp(LEAST_PAUSE, LOADS_EVERY);
                while !nodes.is_empty() || due <= Instant::now() {
                    due = Instant::now() + HEARTBEAT;
                    let nodes = nodes.split_off(nodes.len().saturating_sub(NODES_PER_MESSAGE));
                    yield Ok(FollowResponse { replica: replica.clone(), nodes });
                }
                sleep(pause).await;
                let _ = timeout(LOADS_EVERY, changes.changed()).await;
            }
        })))
    }

    type ReserveStream = Replies<ReserveResponse>;

    async fn reserve(&self, request: Request<ReserveRequest>) -> Result<Response<Self::ReserveStream>, Status> {
        let ReserveRequest { project, providers, model, cluster, caller, except, wait, affinities } =
            request.into_inner();
        let except = except.iter().filter_map(|seat| SeatId::from_wire(seat)).collect();
        let affinities =
            affinities.iter().filter_map(|(seat, affinity)| Some((SeatId::from_wire(seat)?, *affinity))).collect();
        let (want, directory) =
            (Arc::new(Want { providers, model, cluster, caller, except, affinities }), &self.0.directory);
        let permit = self.0.lifecycle.admission.admit_even_if_stopping().map_err(|cause| cause.status())?;
        let take = async {
            if wait {
                directory.wait(&project, &want, Standing::Relayed).ticket().await
            } else {
                directory.take(&project, &want, true)
            }
        };
        let Some(Some(ticket)) = directory.retired.run_until_cancelled(take).await else {
            return Ok(Response::new(Box::pin(stream::empty())));
        };
        let granted = ReserveResponse {
            machine_uid: ticket.claim.seat.machine.to_string(),
            provider: ticket.claim.seat.provider.to_string(),
        };
        let held = stream::once(async move {
            let _held = (ticket, permit);
            std::future::pending().await
        });
        Ok(Response::new(Box::pin(stream::iter([Ok(granted)]).chain(held))))
    }

    type RelayStream = Replies<Frame>;

    async fn relay(&self, request: Request<Streaming<Frame>>) -> Result<Response<Self::RelayStream>, Status> {
        let link = Link::for_node();
        let (tunnel, frames) =
            link.attach(Class::Small).map_err(|violation| Reason::Internal.status(violation.to_string()))?;
        self.0.lifecycle.tasks.spawn(relay::run(self.0.clone(), link, tunnel, request.into_inner()));
        Ok(Response::new(Box::pin(frames.map(Ok))))
    }

    async fn load(&self, request: Request<LoadRequest>) -> Result<Response<ProviderLoadResponse>, Status> {
        let LoadRequest { project, forwarded } = request.into_inner();
        let (mut providers, others) = self.0.directory.load(&project);
        if !forwarded {
            providers.extend(join_all(others.iter().map(|other| other.load(&project))).await.into_iter().flatten());
        }
        providers.sort_by(|one, other| one.provider.cmp(&other.provider));
        providers.dedup_by(|more, sum| {
            let is_same = more.provider == sum.provider;
            if is_same {
                (sum.in_flight, sum.queued) = (sum.in_flight + more.in_flight, sum.queued + more.queued);
            }
            is_same
        });
        Ok(Response::new(ProviderLoadResponse { providers }))
    }

    async fn check_port(&self, request: Request<CheckPortRequest>) -> Result<Response<CheckPortResponse>, Status> {
        let CheckPortRequest { port, udp } = request.into_inner();
        let port =
            Port { number: port.try_into().map_err(|_| Reason::Invalid.status("that is no port"))?, is_udp: udp };
        Ok(Response::new(CheckPortResponse { trouble: self.0.ports.check(port).err().unwrap_or_default() }))
    }

    async fn ask(&self, request: Request<AskRequest>) -> Result<Response<AskResponse>, Status> {
        let (request, edge) = (request.into_inner(), &self.0);
        let absent = || Reason::NotFound.status("its node is not connected");
        let machine = request.machine_uid.parse().map_err(|_| absent())?;
        let question = match request.what.clone().ok_or_else(|| Reason::Invalid.status("nothing is asked"))? {
            What::Command(command) => Question::Command(command),
            What::Config(config) => Question::Config(config),
            // A session that was told to move yields to the next.
            What::Probe(_) => {
                let node = edge
                    .directory
                    .node(machine)
                    .filter(|_| !edge.lifecycle.admission.is_stopping())
                    .ok_or_else(absent)?;
                if node.probe().await {
                    return Ok(Response::new(AskResponse::default()));
                }
                node.end(replaced());
                return Err(absent());
            }
        };
        match (edge.directory.place(machine), edge.directory.node(machine)) {
            (Some(Place::At(replica)), _) if !request.forwarded => replica.ask(request).await.map(Response::new),
            (_, Some(node)) if *node.stage.borrow() == Stage::Ready => {
                let answer = node.ask(question, edge.command_timeout).await;
                Ok(Response::new(AskResponse { in_flight: edge.directory.in_flight(machine), ..answer }))
            }
            (_, Some(_)) => Err(Reason::NotFound.status("its node is not ready")),
            (_, None) => Err(absent()),
        }
    }
}
