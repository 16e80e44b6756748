//! Every connection to an origin is made here.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::AsRawFd,
    sync::Arc,
};

use http::Uri;
use nix::unistd::{setfsgid, setfsuid};
use outrigger_dial::{bare, within_timeout};
use rustix::fs::{Mode, OFlags};
use tokio::net::{TcpSocket, TcpStream, UdpSocket, UnixStream, lookup_host};

use super::allow::{Allowed, allows, allows_socket};
use crate::supervisor::User;

#[derive(Clone)]
pub struct Dialler(Arc<[Allowed]>);

fn host_and_port(url: &Uri) -> (&str, u16) {
    let usual = if url.scheme_str() == Some("https") { 443 } else { 80 };
    (bare(url.host().unwrap_or_default()), url.port_u16().unwrap_or(usual))
}

impl Dialler {
    pub fn new(allowed: Vec<Allowed>) -> Self {
        Self(allowed.into())
    }

    /// The rule is applied to the addresses that are dialled, so a name cannot resolve its way past it.
    fn allowed(
        &self,
        host: &str,
        port: u16,
        addresses: impl IntoIterator<Item = SocketAddr>,
    ) -> io::Result<Vec<SocketAddr>> {
        let addresses: Vec<_> = addresses.into_iter().filter(|address| allows(&self.0, host, *address)).collect();
        if addresses.is_empty() {
            return Err(io::Error::other(format!("the agent's --allow does not cover {host}:{port}")));
        }
        Ok(addresses)
    }

    /// Fails for a URL that can never be dialled. That is known only if its host is an address.
    pub fn check(&self, url: &Uri) -> io::Result<()> {
        let (host, port) = host_and_port(url);
        host.parse::<IpAddr>().map_or(Ok(()), |ip| self.allowed(host, port, [(ip, port).into()]).map(drop))
    }

    pub async fn dial(&self, url: &Uri) -> io::Result<TcpStream> {
        let (host, port) = host_and_port(url);
        self.dial_as(None, host, port).await
    }

    /// As a user, the socket is that one's for the machine's firewall and for ident.
    pub async fn dial_as(&self, user: Option<&User>, host: &str, port: u16) -> io::Result<TcpStream> {
        within_timeout(async { connect(user, self.allowed(host, port, lookup_host((host, port)).await?)?).await }).await
    }

    pub fn check_socket(&self, path: &str) -> io::Result<()> {
        let refusal = || io::Error::other(format!("the agent's --allow does not name unix://{path}"));
        allows_socket(&self.0, path).then_some(()).ok_or_else(refusal)
    }

    /// Whoever serves the socket could put a link to another in its place, so none is followed.
    pub async fn dial_socket(&self, path: &str) -> io::Result<UnixStream> {
        self.check_socket(path)?;
        let held = std::fs::File::from(rustix::fs::open(
            path,
            OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            Mode::empty(),
        )?);
        if held.metadata()?.is_symlink() {
            return Err(io::Error::other(format!("{path} is a link; name the socket itself")));
        }
        UnixStream::connect(format!("/proc/self/fd/{}", held.as_raw_fd())).await
    }

    /// Nothing tells whether an address has the origin, so one of IPv4 goes first, as it is the likelier.
    pub async fn dial_udp(&self, url: &Uri) -> io::Result<UdpSocket> {
        let (host, port) = host_and_port(url);
        let mut addresses = self.allowed(host, port, within_timeout(lookup_host((host, port))).await?)?;
        addresses.sort_by_key(SocketAddr::is_ipv6);
        let any: IpAddr =
            if addresses[0].is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = UdpSocket::bind((any, 0)).await?;
        socket.connect(addresses[0]).await.map(|()| socket)
    }

    pub async fn loopback(&self, port: u16) -> io::Result<TcpStream> {
        let addresses = [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()];
        within_timeout(connect(None, self.allowed("localhost", port, addresses)?)).await
    }
}

/// A socket belongs to the ids for files that its thread has when it is made. Nothing else runs on the thread meanwhile.
fn socket(user: Option<&User>, address: SocketAddr) -> io::Result<TcpSocket> {
    let before = user.map(|user| (setfsgid(user.gid.into()), setfsuid(user.uid.into())));
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() };
    before.into_iter().for_each(|(gid, uid)| _ = (setfsuid(uid), setfsgid(gid)));
    socket
}

/// Gives the first address's error, since a machine without IPv6 says only that about the last.
async fn connect(user: Option<&User>, addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    let mut first = None;
    for address in addresses {
        match async { socket(user, address)?.connect(address).await }.await {
            Ok(stream) => return outrigger_dial::tune(&stream).map(|()| stream),
            Err(error) => _ = first.get_or_insert(error),
        }
    }
    Err(first.unwrap_or_else(|| io::ErrorKind::AddrNotAvailable.into()))
}
