//! A CONNECT and SOCKS5 proxy for loopback, whose uplink can be slow, or cut.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpSocket, TcpStream},
    sync::{Mutex, watch},
    task::JoinSet,
};
use tokio_util::{io::InspectReader, task::AbortOnDropHandle};

const SOCKS: u8 = 5;

pub struct Proxy {
    pub address: SocketAddr,
    uplink: Arc<Uplink>,
    _server: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct Uplink {
    /// 0 is no limit.
    bytes_a_second: AtomicUsize,
    carried: AtomicUsize,
    brought: AtomicUsize,
    turn: Mutex<()>,
    is_cut: watch::Sender<bool>,
}

impl Proxy {
    pub fn start() -> Self {
        let socket = TcpSocket::new_v4().expect("a socket");
        // As on a slow link, where little can wait on the far side.
        socket.set_recv_buffer_size(16 * 1024).expect("a small buffer");
        socket.bind((Ipv4Addr::LOCALHOST, 0).into()).expect("a port");
        let (listener, uplink) = (socket.listen(128).expect("a listener"), Arc::new(Uplink::default()));
        let (address, shared) = (listener.local_addr().expect("its address"), uplink.clone());
        let server = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                connections.spawn(carry(BufReader::new(stream), shared.clone()));
            }
        });
        Self { address, uplink, _server: AbortOnDropHandle::new(server) }
    }

    /// For all connections together. 0 is no limit.
    pub fn limit_uplink(&self, bytes_a_second: usize) {
        self.uplink.bytes_a_second.store(bytes_a_second, Relaxed);
    }

    /// While it is cut, it closes every connection.
    pub fn cut(&self, is_cut: bool) {
        self.uplink.is_cut.send_replace(is_cut);
    }

    /// How many bytes its clients have sent through it.
    pub fn carried(&self) -> usize {
        self.uplink.carried.load(Relaxed)
    }

    /// How many they have received.
    pub fn brought(&self) -> usize {
        self.uplink.brought.load(Relaxed)
    }
}

/// Reads which port a client asks for, and gives what tells it to go on.
async fn handshake(client: &mut BufReader<TcpStream>) -> io::Result<(u16, &'static [u8])> {
    if client.fill_buf().await?.first() == Some(&SOCKS) {
        let (mut greeting, mut request) = ([0; 3], [0; 8]);
        client.read_exact(&mut greeting).await?;
        client.write_all(&[SOCKS, 0]).await?;
        client.read_exact(&mut request).await?;
        return Ok((client.read_u16().await?, &[SOCKS, 0, 0, 1, 0, 0, 0, 0, 0, 0]));
    }
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") && client.read_line(&mut head).await? > 0 {}
    let port = head.split(' ').nth(1).and_then(|target| target.rsplit(':').next()?.parse().ok());
    Ok((port.ok_or(io::ErrorKind::InvalidData)?, b"HTTP/1.1 200 OK\r\n\r\n"))
}

async fn carry(mut client: BufReader<TcpStream>, uplink: Arc<Uplink>) -> io::Result<()> {
    let (port, go_on) = handshake(&mut client).await?;
    let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
    client.write_all(go_on).await?;
    let ((mut from_client, mut to_client), (from_server, mut to_server)) = (tokio::io::split(client), server.split());
    let mut from_server = InspectReader::new(from_server, |data| _ = uplink.brought.fetch_add(data.len(), Relaxed));
    let up = async {
        let mut buffer = [0; 8192];
        while let bytes @ 1.. = from_client.read(&mut buffer).await? {
            if let rate @ 1.. = uplink.bytes_a_second.load(Relaxed) {
                let _turn = uplink.turn.lock().await;
                tokio::time::sleep(Duration::from_secs_f64(bytes as f64 / rate as f64)).await;
            }
            uplink.carried.fetch_add(bytes, Relaxed);
            to_server.write_all(&buffer[..bytes]).await?;
        }
        Ok(())
    };
    let mut is_cut = uplink.is_cut.subscribe();
    tokio::select! {
        biased;
        _ = is_cut.wait_for(|is_cut| *is_cut) => Ok(()),
        ended = up => ended,
        ended = tokio::io::copy(&mut from_server, &mut to_client) => ended.map(drop),
    }
}
