//! The ports of a stack, on loopback.

use std::{
    net::{Ipv4Addr, TcpListener},
    ops::Range,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
    path::Path,
};

use anyhow::Context;
use outrigger_identity::files;

use crate::deployment::Ports;

/// Below those that the kernel hands to outgoing connections, which could take one while its service restarts.
const FREE: Range<u16> = 10_000..32_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PortChoice {
    /// 7400 and up, or an error.
    Usual,
    Free,
    /// The same, but the probes have their usual ports if those are free, so that Prometheus finds them.
    FreeButProbes,
}

pub struct Reserved {
    pub services: Ports,
    pub postgres: u16,
    _claims: Vec<UnixDatagram>,
}

/// Keeps other stacks off a port, also while nothing listens on it.
fn claim(port: u16) -> Option<UnixDatagram> {
    let claim =
        UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!("outrigger-port-{port}")).ok()?).ok()?;
    TcpListener::bind((Ipv4Addr::LOCALHOST, port)).ok().map(|_| claim)
}

impl Reserved {
    /// Free ports are those of the last start where they can be, since joined agents remember them.
    pub fn take(file: &Path, choice: PortChoice) -> anyhow::Result<Self> {
        let free = choice != PortChoice::Usual;
        let last = files::read(file).ok().and_then(|text| serde_json::from_str::<(Ports, u16)>(&text).ok());
        let (mut services, mut postgres) = last.unwrap_or((Ports::USUAL, 0));
        if !free {
            services = Ports::USUAL;
        }
        let usual: &[u16] = if choice == PortChoice::FreeButProbes { &Ports::USUAL.admin } else { &[] };
        let own = services.grpc.iter_mut().chain(&mut services.admin).chain([&mut services.web, &mut services.gateway]);
        let mut claims = Vec::new();
        for (port, any_will_do) in own.map(|port| (port, free)).chain([(&mut postgres, true)]) {
            let claimed = if any_will_do {
                let candidates = [*port]
                    .into_iter()
                    .filter(|port| FREE.contains(port) || usual.contains(port))
                    .chain((0..1000).map(|_| rand::random_range(FREE)));
                candidates.into_iter().find_map(|port| Some((port, claim(port)?))).context("there is no free port")?
            } else {
                (
                    *port,
                    claim(*port).with_context(|| {
                        format!("port {port} is in use; stop what listens there, or run `outrigger dev --free-ports`")
                    })?,
                )
            };
            *port = claimed.0;
            claims.push(claimed.1);
        }
        files::write_private(file, serde_json::to_string(&(services, postgres))?)?;
        Ok(Self { services, postgres, _claims: claims })
    }
}
