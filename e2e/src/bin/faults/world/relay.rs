//! A load balancer that can be told to misbehave.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use outrigger_e2e::send;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::watch,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

/// A silent connection is kept for longer than any recovery may take.
const SILENCE: Duration = Duration::from_secs(150);

#[derive(Clone)]
pub struct Relay(Arc<Shared>);

struct Shared {
    /// Those that take new connections now.
    backends: Mutex<Vec<String>>,
    wires: Mutex<Vec<Weak<Wire>>>,
    is_paused: watch::Sender<bool>,
}

/// One connection.
#[derive(Default)]
pub struct Wire {
    drops_requests: AtomicBool,
    drops_replies: AtomicBool,
    cut: CancellationToken,
}

impl Wire {
    /// From now on it carries nothing, not even its end.
    pub fn silence(self: Arc<Self>) {
        self.drops_requests.store(true, Relaxed);
        self.drop_replies();
        tokio::spawn(async move {
            sleep(SILENCE).await;
            self.cut();
        });
    }

    pub fn drop_replies(&self) {
        self.drops_replies.store(true, Relaxed);
    }

    pub fn cut(&self) {
        self.cut.cancel();
    }
}

impl Relay {
    pub async fn start(address: &str) -> anyhow::Result<Self> {
        Ok(Self::on(TcpListener::bind(address).await?))
    }

    pub fn on(listener: TcpListener) -> Self {
        let shared = Shared { backends: Mutex::default(), wires: Mutex::default(), is_paused: Default::default() };
        let relay = Self(Arc::new(shared));
        tokio::spawn(relay.clone().accept(listener));
        relay
    }

    pub fn point_at(&self, backends: Vec<String>) {
        *self.0.backends.lock() = backends;
    }

    /// Keeps some relays pointed at the hosts whose `/readyz` is well. Each relay comes with its port on them.
    pub async fn follow(relays: Vec<(Self, u16)>, hosts: [&str; 2], admin: u16) {
        loop {
            let probe = async |host| {
                let reply = send(http::Request::get(format!("http://{host}:{admin}/readyz")), "");
                matches!(timeout(Duration::from_secs(1), reply).await, Ok(Ok(reply)) if reply.status == 200)
                    .then_some(host)
            };
            let ready = futures::future::join_all(hosts.map(probe)).await;
            for (relay, port) in &relays {
                relay.point_at(ready.iter().flatten().map(|host| format!("{host}:{port}")).collect());
            }
            sleep(Duration::from_millis(250)).await;
        }
    }

    pub fn backends(&self) -> usize {
        self.0.backends.lock().len()
    }

    /// While it is paused it holds all bytes back, and loses none.
    pub fn pause(&self, is_paused: bool) {
        self.0.is_paused.send_replace(is_paused);
    }

    /// Those that still carry something.
    pub fn wires(&self) -> Vec<Arc<Wire>> {
        self.0.wires.lock().iter().filter_map(Weak::upgrade).filter(|wire| !wire.drops_requests.load(Relaxed)).collect()
    }

    pub fn cut(&self) {
        self.wires().iter().for_each(|wire| wire.cut());
    }

    async fn accept(self, listener: TcpListener) {
        for turn in 0.. {
            let Ok((front, _)) = listener.accept().await else { continue };
            let backends = self.0.backends.lock();
            let Some(backend) = backends.get(turn % backends.len().max(1)).cloned() else { continue };
            let (wire, relay, mut wires) = (Arc::<Wire>::default(), self.clone(), self.0.wires.lock());
            wires.retain(|wire| wire.strong_count() > 0);
            wires.push(Arc::downgrade(&wire));
            tokio::spawn(async move { wire.cut.run_until_cancelled(relay.carry(front, &backend, &wire)).await });
        }
    }

    async fn carry(&self, mut front: TcpStream, backend: &str, wire: &Wire) -> std::io::Result<()> {
        let mut back = timeout(Duration::from_secs(1), TcpStream::connect(backend)).await??;
        front.set_nodelay(true).and(back.set_nodelay(true))?;
        let ((requests, to_front), (replies, to_back)) = (front.split(), back.split());
        tokio::try_join!(
            self.pump(requests, to_back, &wire.drops_requests),
            self.pump(replies, to_front, &wire.drops_replies)
        )
        .map(drop)
    }

    async fn pump(
        &self,
        mut from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
        drops: &AtomicBool,
    ) -> std::io::Result<()> {
        let (mut buffer, mut is_paused) = (vec![0; 32 * 1024], self.0.is_paused.subscribe());
        loop {
            let read = from.read(&mut buffer).await;
            let _ = is_paused.wait_for(|is_paused| !is_paused).await;
            match (read, drops.load(Relaxed)) {
                (Ok(1..), true) => {}
                (_, true) => return std::future::pending().await,
                (Ok(0), false) => return to.shutdown().await,
                (read, false) => to.write_all(&buffer[..read?]).await?,
            }
        }
    }
}
