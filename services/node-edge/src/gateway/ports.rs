//! Public ports: anyone who connects to one reaches its provider, with no token.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use outrigger_dial::ResetUnlessEnded;
use outrigger_proto::v1::RequestHead;
use outrigger_runtime::Lifecycle;
use outrigger_tunnel::{TCP, UDP, bridge, datagrams};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, UdpSocket},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::{Gateway, tally::Tally, upload::Upload};
use crate::{
    config::{ProviderPorts, parse_ports},
    directory::{Port, ProviderId, Target},
};

/// On one port, so that strangers cannot use up the files of the edge or of a node.
const MAX_CONNECTIONS: usize = 1024;
/// And from one address, so that no single stranger can use up those.
const MAX_OF_AN_ADDRESS: usize = 256;
const RETRY: Duration = Duration::from_secs(1);

enum Socket {
    Tcp(TcpListener),
    Udp(UdpSocket),
}

pub struct Ports {
    config: ProviderPorts,
    /// Each that a provider has, with why it is not open, if it is not.
    states: Arc<Mutex<BTreeMap<Port, Option<String>>>>,
}

impl Ports {
    pub fn new(lifecycle: &Lifecycle, config: &ProviderPorts) -> Self {
        let ports = Self { config: config.clone(), states: Arc::default() };
        let states = ports.states.clone();
        lifecycle.witness(move |evidence| {
            let troubles = states.lock().values().flatten().take(8).cloned().collect::<Vec<_>>().join("; ");
            evidence.extend((!troubles.is_empty()).then(|| ("provider ports".into(), format!("failed: {troubles}"))));
        });
        ports
    }

    fn bind(&self, port: Port) -> Result<Socket, String> {
        let ProviderPorts { range, address } = &self.config;
        if range.is_empty() {
            return Err("the edge has no ports for providers; give `outrigger server` --provider-ports, or the edge provider_ports.range".into());
        } else if !parse_ports(range)?.iter().any(|range| range.contains(&port.number)) {
            return Err(format!("{port} is not among the edge's ports for providers, which are {range}"));
        }
        let address = SocketAddr::new(*address, port.number);
        let bind = || {
            if port.is_udp {
                let socket = std::net::UdpSocket::bind(address)?;
                socket.set_nonblocking(true).and_then(|()| UdpSocket::from_std(socket)).map(Socket::Udp)
            } else {
                let socket = std::net::TcpListener::bind(address)?;
                socket.set_nonblocking(true).and_then(|()| TcpListener::from_std(socket)).map(Socket::Tcp)
            }
        };
        bind().map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse => format!("{port} is taken, by another program on the edge's host"),
            _ => format!("the edge cannot listen on {port}: {error}"),
        })
    }

    /// Whether a provider could have it. One that is open here may be on its way from one provider to another.
    pub fn check(&self, port: Port) -> Result<(), String> {
        let states = self.states.lock();
        if states.get(&port) == Some(&None) { Ok(()) } else { self.bind(port).map(drop) }
    }
}

impl Gateway {
    async fn connect(
        self: &Arc<Self>,
        owner: &ProviderId,
        caller: IpAddr,
        upgrade: &str,
        stream: impl AsyncRead + AsyncWrite,
    ) {
        let Ok(_permit) = self.edge.lifecycle.admission.admit_even_if_stopping() else { return };
        let spec = self.edge.directory.provider(&owner.project, &owner.name).filter(|spec| spec.public_port.is_some());
        let Some(spec) = spec else { return };
        let target = Target { providers: [(owner.name.clone(), spec)].into(), model: String::new() };
        let (mut trip, mut tally) =
            (self.trip(&owner.project, None, caller, &target), Tally::new(self, &owner.project, None));
        let head = |_: &_| RequestHead {
            method: "GET".into(),
            target: "/".into(),
            upgrade: upgrade.into(),
            ..RequestHead::default()
        };
        let Ok(answered) = self.deliver(&mut trip, head, Upload::default(), &mut tally).await else { return };
        drop(tally);
        self.credit(&answered.seat, "");
        let Some(mut sender) = answered.sender.filter(|_| answered.head.status == 101) else { return };
        let _slot = answered.slot;
        tokio::select! {
            _ = bridge(stream, &mut sender, answered.body) => {}
            () = self.edge.last_call() => {}
        }
    }

    async fn serve_tcp(self: Arc<Self>, listener: TcpListener, owner: Arc<ProviderId>) {
        let (mut connections, mut callers) = (JoinSet::new(), HashMap::<IpAddr, usize>::new());
        loop {
            let Ok((stream, caller)) = listener.accept().await else {
                // Most likely the process is out of files, and accepting again at once would spin.
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            while let Some(ended) = connections.try_join_next() {
                ended.into_iter().for_each(|address| _ = callers.entry(address).and_modify(|open| *open -= 1));
                callers.retain(|_, open| *open > 0);
            }
            let address = caller.ip().to_canonical();
            if connections.len() >= MAX_CONNECTIONS
                || callers.get(&address).is_some_and(|open| *open >= MAX_OF_AN_ADDRESS)
            {
                continue;
            }
            *callers.entry(address).or_default() += 1;
            let (gateway, owner) = (self.clone(), owner.clone());
            connections.spawn(async move {
                let _ = outrigger_dial::tune(&stream);
                gateway.connect(&owner, address, TCP, ResetUnlessEnded::from(stream)).await;
                address
            });
        }
    }

    async fn serve_udp(self: Arc<Self>, socket: UdpSocket, owner: Arc<ProviderId>) {
        let connect = |caller: SocketAddr| {
            let ((ours, theirs), gateway, owner) =
                (tokio::io::duplex(datagrams::MAX_BYTES), self.clone(), owner.clone());
            self.edge
                .lifecycle
                .tasks
                .spawn(async move { gateway.connect(&owner, caller.ip().to_canonical(), UDP, theirs).await });
            std::future::ready(Some(ours))
        };
        match datagrams::serve(socket, connect).await {}
    }

    /// Keeps those ports open that providers have. When one loses its port, its connections there end.
    pub async fn serve_ports(self: Arc<Self>) {
        let (ports, mut entrances) = (&self.edge.ports, self.edge.directory.entrances.subscribe());
        let mut open = HashMap::<Port, (Arc<ProviderId>, AbortOnDropHandle<()>)>::new();
        loop {
            let wanted = entrances.borrow_and_update().ports.clone();
            for (_, (_, task)) in
                open.extract_if(|port, (owner, _)| wanted.get(port) != Some(owner)).collect::<Vec<_>>()
            {
                task.abort();
                let _ = task.await;
            }
            {
                let mut states = ports.states.lock();
                states.retain(|port, _| wanted.contains_key(port));
                for (port, owner) in wanted {
                    let std::collections::hash_map::Entry::Vacant(place) = open.entry(port) else { continue };
                    let owner = Arc::new(owner);
                    let served = ports.bind(port).map(|socket| match socket {
                        Socket::Tcp(listener) => tokio::spawn(self.clone().serve_tcp(listener, owner.clone())),
                        Socket::Udp(socket) => tokio::spawn(self.clone().serve_udp(socket, owner.clone())),
                    });
                    let trouble = served.as_ref().err().cloned();
                    if states.insert(port, trouble.clone()).flatten() != trouble && trouble.is_some() {
                        tracing::error!(
                            project = owner.project,
                            provider = owner.name,
                            trouble,
                            "a public port is not open"
                        );
                    }
                    if let Ok(task) = served {
                        place.insert((owner, AbortOnDropHandle::new(task)));
                    }
                }
            }
            let is_whole = ports.states.lock().values().all(Option::is_none);
            let _ = timeout(if is_whole { Duration::MAX } else { RETRY }, entrances.changed()).await;
        }
    }
}
