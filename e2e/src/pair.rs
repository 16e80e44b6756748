//! Two replicas of each service, behind load balancers.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use nix::sys::signal::Signal;
use outrigger_client::{Client, Config, Endpoints};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use crate::{Process, SERVICES, Stack, send, signal, until};

/// The second replica of each service has the first one's ports, on this address.
const SECOND: &str = "127.0.0.2";

fn both(first: &str) -> [String; 2] {
    [first.to_owned(), first.replace("127.0.0.1", SECOND)]
}

/// Passes each connection to the next replica whose `/readyz` was last well.
pub struct Balancer {
    pub address: String,
    is_ready: Arc<[AtomicBool; 2]>,
    /// 0 or 1 for only that replica.
    pinned: Arc<AtomicUsize>,
    _tasks: JoinSet<()>,
}

impl Balancer {
    async fn start(backend: &str, admin: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("a port");
        let address = listener.local_addr().expect("its address").to_string();
        let (is_ready, pinned) = (Arc::<[AtomicBool; 2]>::default(), Arc::new(AtomicUsize::new(2)));
        let (mut tasks, backends) = (JoinSet::new(), both(backend));
        for (index, admin) in both(admin).into_iter().enumerate() {
            let is_ready = is_ready.clone();
            tasks.spawn(async move {
                loop {
                    let reply = send(http::Request::get(format!("{admin}/readyz")), "").await;
                    is_ready[index].store(reply.is_ok_and(|reply| reply.status == 200), Relaxed);
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            });
        }
        let (ready, pin) = (is_ready.clone(), pinned.clone());
        tasks.spawn(async move {
            let (mut connections, mut turn) = (JoinSet::new(), 0);
            while let Ok((mut front, _)) = listener.accept().await {
                turn = 1 - turn;
                let is_chosen = |index: &usize| ready[*index].load(Relaxed) && pin.load(Relaxed) != 1 - index;
                let Some(backend) = [turn, 1 - turn].into_iter().find(is_chosen).map(|index| backends[index].clone())
                else {
                    continue;
                };
                while connections.try_join_next().is_some() {}
                connections.spawn(async move {
                    let mut back = TcpStream::connect(backend).await?;
                    front.set_nodelay(true).and(back.set_nodelay(true))?;
                    tokio::io::copy_bidirectional(&mut front, &mut back).await
                });
            }
        });
        Self { address, is_ready, pinned, _tasks: tasks }
    }

    /// From now on, connections go only to this replica; or to both.
    pub fn pin(&self, replica: Option<usize>) {
        self.pinned.store(replica.unwrap_or(2), Relaxed);
    }
}

/// `dev` runs the first replicas, and has no agent.
pub struct Pair {
    seconds: HashMap<&'static str, Process>,
    pub stack: Stack,
    /// For each service, and for `gateway`.
    pub balancers: HashMap<&'static str, Balancer>,
    /// It goes through the balancers.
    pub client: Client,
}

impl Pair {
    pub async fn start(settings: &[(&str, &str)]) -> Self {
        // The first start only chooses the ports.
        let (mut stack, mut balancers) = (Stack::start_with(&["--no-agent"], settings).await, HashMap::new());
        let fact = |service: &str, key: &str| stack.fact(&format!("/processes/{service}/{key}"));
        let mut more = vec![("NODE_EDGE__PEERS__ADDRESS".to_owned(), both(&fact("node-edge", "grpc")).join(","))];
        for service in SERVICES {
            let balancer = Balancer::start(&fact(service, "grpc"), &fact(service, "admin")).await;
            let name = service.to_uppercase().replace('-', "_");
            let keys = match service {
                "control" => {
                    ["WORKER_INGRESS", "NODE_EDGE", "WATCH"].map(|user| format!("{user}__CONTROL__ADDRESS")).to_vec()
                }
                "watch" => vec!["CONTROL__PEERS__WATCH".into(), "NODE_EDGE__WATCH__ADDRESS".into()],
                _ => vec![format!("CONTROL__PEERS__{name}")],
            };
            more.extend(
                keys.into_iter()
                    .chain([format!("CONTROL__ADVERTISE__{name}")])
                    .map(|key| (key, balancer.address.clone())),
            );
            balancers.insert(service, balancer);
        }
        balancers.insert(
            "gateway",
            Balancer::start(&stack.fact("/gateway")["http://".len()..], &fact("node-edge", "admin")).await,
        );
        stack.dev.stop(Signal::SIGTERM).await.ok();
        stack.settings.extend(more.into_iter().map(|(key, value)| (format!("OUTRIGGER_{key}"), value)));
        stack.start_again().await;

        let [control, watch] = ["control", "watch"].map(|service| balancers[service].address.clone());
        let config = Config::new(
            Endpoints { control, watch, ..Endpoints::default() },
            stack.read("ca.pem"),
            &stack.fact("/token"),
        );
        let mut pair =
            Self { seconds: HashMap::new(), stack, balancers, client: Client::new(config).expect("a client") };
        SERVICES.into_iter().for_each(|service| pair.start_second(service));
        pair.settled().await;
        pair
    }

    fn start_second(&mut self, service: &'static str) {
        let file = self.stack.path(&format!("{service}/second.toml"));
        let config = self
            .stack
            .read(&format!("{service}/config.toml"))
            .replace("listen = \"127.0.0.1", &format!("listen = \"{SECOND}"));
        std::fs::write(&file, config).expect("a config");
        let mut command = self.stack.command(&["serve", service, "--config"]);
        self.seconds.insert(service, Process::start(command.arg(file).envs(self.stack.settings.iter().cloned())));
    }

    /// The URL of each edge's gateway.
    pub fn gateways(&self) -> [String; 2] {
        both(&self.stack.fact("/gateway"))
    }

    /// A metric of each edge.
    pub async fn edge_metric(&self, name: &str) -> [f64; 2] {
        let [first, second] = both(&self.stack.fact("/processes/node-edge/admin"));
        [crate::stack::metric(&first, name).await, crate::stack::metric(&second, name).await]
    }

    async fn settled(&self) {
        let are_ready = |balancer: &Balancer| balancer.is_ready.iter().all(|is_ready| is_ready.load(Relaxed));
        until("every replica is ready", async || self.balancers.values().all(are_ready)).await;
        until("the edges follow each other", async || self.edge_metric("edge_replicas").await == [1.0; 2]).await;
    }

    /// Ends one replica, which must stop cleanly unless it is killed, and waits until its successor takes traffic.
    pub async fn restart(&mut self, service: &'static str, replica: usize, with: Signal) {
        let is_killed = with == Signal::SIGKILL;
        if replica == 0 {
            let (old, clean_ends) = (self.stack.pid(service), format!("{service} ended (exit status: 0)"));
            let before = self.stack.dev.stderr().matches(&clean_ends).count();
            signal(old, with);
            until("dev starts it again", async || self.stack.pid(service) != old).await;
            assert_eq!(
                self.stack.dev.stderr().matches(&clean_ends).count(),
                before + usize::from(!is_killed),
                "{service} did not stop cleanly"
            );
            self.stack.ready().await;
        } else {
            let ended = self.seconds.get_mut(service).expect("a service").stop(with).await;
            assert!(is_killed || ended.code == Some(0), "{}", ended.stderr);
            self.start_second(service);
            self.seconds.get_mut(service).expect("a service").printed("admitting requests").await;
        }
        self.settled().await;
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.seconds
                .iter()
                .for_each(|(service, process)| eprintln!("The second {service} said:\n{}", process.stderr()));
        }
    }
}
