//! What the kernel knows of a connection's path, and the settings that follow from it.

use std::{io, os::fd::AsRawFd, time::Duration};

use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;

/// Load balancers and NATs forget a flow that is quiet for a minute or more.
const KEEPALIVE: Duration = Duration::from_secs(30);
/// A shorter round trip is within one site, where a lost packet costs little.
const FAR: Duration = Duration::from_millis(3);
/// `tcpi_state` once the other end has closed its side, or reset the connection.
const LEFT: [u8; 2] = [7, 8];

#[derive(Clone, Copy, Debug)]
pub struct Path {
    pub round_trip: Duration,
    /// How many packets this end has sent again.
    pub resent: u32,
    pub has_peer_left: bool,
}

impl Path {
    #[allow(unsafe_code)]
    pub fn of(stream: &TcpStream) -> io::Result<Self> {
        let mut length = size_of::<libc::tcp_info>() as libc::socklen_t;
        // SAFETY: the struct is integers alone, so zeroes are valid, and the kernel writes no more than `length` of it.
        let (result, info) = unsafe {
            let mut info: libc::tcp_info = std::mem::zeroed();
            let place = (&raw mut info).cast();
            (libc::getsockopt(stream.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, place, &mut length), info)
        };
        if result != 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(Self {
            round_trip: Duration::from_micros(info.tcpi_rtt.into()),
            resent: info.tcpi_total_retrans,
            has_peer_left: LEFT.contains(&info.tcpi_state),
        })
    }

    pub fn is_far(&self) -> bool {
        self.round_trip >= FAR
    }
}

/// Whether its congestion control takes every lost packet for a full link, as Linux's default does.
pub fn slows_on_loss(stream: &TcpStream) -> bool {
    let name = SockRef::from(stream).tcp_congestion().unwrap_or_default();
    matches!(name.split(|byte| *byte == 0).next(), Some(b"cubic" | b"reno"))
}

/// For every connection, dialled or accepted.
pub fn tune(stream: &TcpStream) -> io::Result<()> {
    let socket = SockRef::from(stream);
    if Path::of(stream).is_ok_and(|path| path.is_far()) && slows_on_loss(stream) {
        // The kernel may lack it, or the owner may have locked the route to another.
        let _ = socket.set_tcp_congestion(b"bbr");
    }
    stream.set_nodelay(true)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE))
}
