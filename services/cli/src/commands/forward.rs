//! `forward`.

use std::{
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use clap::Args;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use outrigger_client::{Client, Kind};
use outrigger_model::names;
use tokio::{
    io::copy_bidirectional_with_sizes,
    net::{TcpListener, UdpSocket},
    sync::Mutex,
    time::Instant,
};

use crate::{
    Scope,
    gateway::{BUFFER, Way, stdio},
    output::{note, print},
};

/// Connects a local port, or stdin and stdout, to a provider or to a port of a machine. For a udp:// provider, the port is one of UDP.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  outrigger forward db 5432\n  ssh -o ProxyCommand='outrigger forward machine/%h:22 --stdio' berlin-1"
)]
pub struct Forward {
    /// PROVIDER, or machine/NAME:PORT for a port of that machine's loopback.
    #[arg(value_parser = target)]
    target: Target,
    /// The local port. With 0, any that is free.
    #[arg(required_unless_present = "stdio")]
    port: Option<u16>,
    /// Makes one connection, on stdin and stdout.
    #[arg(long, conflicts_with_all = ["port", "address"])]
    stdio: bool,
    /// Where to listen. Whoever can reach it needs no token.
    #[arg(long, default_value_t = Ipv4Addr::LOCALHOST.into())]
    address: IpAddr,
}

#[derive(Clone)]
enum Target {
    Provider(String),
    Port(String, u16),
}

fn target(text: &str) -> Result<Target, String> {
    let usage = "give PROVIDER, or machine/NAME:PORT";
    match text.split_once('/').map_or((Ok(Kind::Provider), text), |(kind, name)| (kind.parse(), name)) {
        (Ok(Kind::Provider), name) => names::check_name(name).map(|()| Target::Provider(name.into())),
        (Ok(Kind::Machine), rest) => {
            let (name, port) = rest.split_once(':').ok_or(usage)?;
            let port = port.parse().ok().filter(|port| *port > 0).ok_or("a port is from 1 to 65535")?;
            names::check_name(name).map(|()| Target::Port(name.into(), port))
        }
        _ => Err(usage.into()),
    }
}

struct Dialler {
    client: Client,
    /// What the token is for.
    target: String,
    way: Way,
    is_udp: bool,
    /// With when it was got, and how long it lasts.
    token: Mutex<(String, Instant, Duration)>,
}

impl Dialler {
    async fn new(client: Client, target: Target) -> anyhow::Result<Self> {
        let (target, path) = match target {
            Target::Provider(name) => {
                (format!("provider/{name}"), format!("/p/{name}--{}/", client.who_am_i().await?.token.project))
            }
            Target::Port(name, port) => (format!("machine/{name}:{port}"), format!("/m/{name}/{port}")),
        };
        let (granted, way) = (client.grant_call(&target).await?, Way::to(&client, &path)?);
        let token = Mutex::new((granted.secret, Instant::now(), Duration::from_millis(granted.ttl_ms)));
        Ok(Self {
            way: if granted.udp { way.for_datagrams() } else { way },
            is_udp: granted.udp,
            token,
            client,
            target,
        })
    }

    /// While control is away, the last token serves until it expires.
    async fn token(&self) -> anyhow::Result<String> {
        let (secret, got, ttl) = &mut *self.token.lock().await;
        if got.elapsed() > *ttl / 2 {
            match self.client.token_for(&self.target).await {
                Ok(fresh) => ((*secret, *ttl), *got) = (fresh, Instant::now()),
                Err(error) if got.elapsed() > *ttl => return Err(error.into()),
                Err(_) => {}
            }
        }
        Ok(secret.clone())
    }

    async fn connect(&self) -> anyhow::Result<TokioIo<Upgraded>> {
        self.way.connect(&self.token().await?).await
    }
}

impl Forward {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let dialler = Arc::new(Dialler::new(scope.client_of_own_project().await?, self.target).await?);
        if dialler.is_udp {
            let port =
                self.port.ok_or_else(|| crate::Usage("a udp:// provider needs a port, and not --stdio".into()))?;
            let socket = UdpSocket::bind((self.address, port))
                .await
                .with_context(|| format!("cannot listen on UDP port {port}"))?;
            print(format!("Forwarding {} (UDP) to {}\n", socket.local_addr()?, dialler.target))?;
            let connect = move |_| {
                let dialler = dialler.clone();
                async move { dialler.connect().await.inspect_err(|error| note(format_args!("error: {error:#}"))).ok() }
            };
            match outrigger_tunnel::datagrams::serve(socket, connect).await {}
        }
        let Some(port) = self.port else {
            return stdio(dialler.connect().await?).await.context("the connection broke");
        };
        let listener =
            TcpListener::bind((self.address, port)).await.with_context(|| format!("cannot listen on port {port}"))?;
        print(format!("Forwarding {} to {}\n", listener.local_addr()?, dialler.target))?;
        loop {
            let ((local, _), dialler) = (listener.accept().await?, dialler.clone());
            tokio::spawn(async move {
                let forward = async {
                    outrigger_dial::tune(&local)?;
                    let mut local = outrigger_dial::ResetUnlessEnded::from(local);
                    let mut remote = dialler.connect().await?;
                    copy_bidirectional_with_sizes(&mut local, &mut remote, BUFFER, BUFFER)
                        .await
                        .context("a connection broke")
                };
                if let Err(error) = forward.await {
                    note(format_args!("error: {error:#}"));
                }
            });
        }
    }
}
