//! The one port, and the process that hands each connection on it to a service.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    os::fd::AsFd,
    path::PathBuf,
};

use anyhow::anyhow;
use clap::Args;
use outrigger_agent::users::User;
use outrigger_identity::PeerRole;
use tokio::net::TcpSocket;

use super::Settings;
use crate::stack::Stack;

const BACKLOG: u32 = 4096;

/// The server keeps the port, so a router that is started again needs no privilege and refuses no caller.
pub fn bind(address: SocketAddr) -> anyhow::Result<TcpListener> {
    let listen = || {
        let (socket, address) = match TcpSocket::new_v6() {
            Ok(socket) if address.is_ipv6() => {
                rustix::net::sockopt::set_ipv6_v6only(&socket, false)?;
                (socket, address)
            }
            // This machine has no IPv6.
            Err(_) if address.ip().is_unspecified() => {
                (TcpSocket::new_v4()?, (Ipv4Addr::UNSPECIFIED, address.port()).into())
            }
            _ => (TcpSocket::new_v4()?, address),
        };
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)?.into_std()
    };
    let port = address.port();
    listen().map_err(|error: io::Error| match error.kind() {
        io::ErrorKind::AddrInUse => {
            anyhow!("port {port} is in use; stop what listens there (`ss -ltnp` names it), or give another --listen")
        }
        io::ErrorKind::PermissionDenied => anyhow!("port {port} needs root; run this with sudo, or give --listen 8443"),
        io::ErrorKind::AddrNotAvailable => {
            anyhow!("{} is not an address of this machine; give --listen one that is, or only a port", address.ip())
        }
        _ => anyhow!("cannot listen on {address}: {error}"),
    })
}

pub fn start(stack: &Stack, settings: &Settings, port: &TcpListener, user: Option<&User>) -> anyhow::Result<()> {
    let arguments = vec!["route".into(), settings.domain.clone().into(), stack.deployment.path("sockets").into()];
    stack.children.start_own("router", arguments, user, Some(port.try_clone()?.into()))
}

/// The router's process. Its stdin is the port.
#[derive(Args)]
pub struct Route {
    domain: String,
    sockets: PathBuf,
}

/// The service and the listener of a name. A caller that gives none has dialled an address, and gets the web.
fn listener_of(name: Option<&str>, domain: &str) -> (PeerRole, &'static str) {
    let Some(name) = name.filter(|name| *name != domain) else { return (PeerRole::Control, "web") };
    let label = name.strip_suffix(domain).and_then(|rest| rest.strip_suffix('.'));
    match PeerRole::SERVICES.into_iter().find(|service| label == Some(service.as_str())) {
        Some(service) => (service, "grpc"),
        None => (PeerRole::NodeEdge, "gateway"),
    }
}

impl Route {
    pub async fn execute(self) -> anyhow::Result<()> {
        outrigger_runtime::allow_all_files()?;
        let port = tokio::net::TcpListener::from_std(io::stdin().as_fd().try_clone_to_owned()?.into())?;
        let socket_of = move |name: Option<&str>| {
            let (service, listener) = listener_of(name, &self.domain);
            self.sockets.join(service.as_str()).join(listener)
        };
        match outrigger_runtime::route(port, socket_of).await {}
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn any_name_but_the_webs_and_the_services_is_the_gateways() {
        for (name, expected) in [
            (None, "control web"),
            (Some("example.com"), "control web"),
            (Some("control.example.com"), "control grpc"),
            (Some("watch.example.com"), "watch grpc"),
            (Some("watchexample.com"), "node-edge gateway"),
            (Some("a.watch.example.com"), "node-edge gateway"),
            (Some("app--shop.example.com"), "node-edge gateway"),
        ] {
            let (service, listener) = super::listener_of(name, "example.com");
            assert_eq!(format!("{service} {listener}"), expected);
        }
    }
}
