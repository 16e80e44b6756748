//! A relay that makes loopback a long way. It has no window of its own, so only those of its two ends show.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{Arc, OnceLock, mpsc},
    thread,
    time::{Duration, Instant},
};

const ONE_WAY: Duration = Duration::from_millis(25);
const CHUNK: usize = 256 * 1024;
const CHUNKS_UNDER_WAY: usize = 1024;

pub struct Relay {
    pub port: u16,
    /// Until this is set, connections wait.
    pub target: Arc<OnceLock<String>>,
}

impl Relay {
    pub fn start() -> io::Result<Self> {
        let (listener, target) = (TcpListener::bind("127.0.0.1:0")?, Arc::new(OnceLock::<String>::new()));
        let relay = Self { port: listener.local_addr()?.port(), target: target.clone() };
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let _ = TcpStream::connect(target.wait()).and_then(|far| delay(&near, &far).and(delay(&far, &near)));
            }
        });
        Ok(relay)
    }
}

fn delay(from: &TcpStream, to: &TcpStream) -> io::Result<()> {
    let (mut from, mut to) = (from.try_clone()?, to.try_clone()?);
    to.set_nodelay(true)?;
    let (send, under_way) = mpsc::sync_channel(CHUNKS_UNDER_WAY);
    thread::spawn(move || {
        let mut buffer = vec![0; CHUNK];
        while let Ok(bytes @ 1..) = from.read(&mut buffer)
            && send.send((Instant::now() + ONE_WAY, buffer[..bytes].to_vec())).is_ok()
        {}
    });
    thread::spawn(move || {
        for (due, data) in under_way {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&data)?;
        }
        to.shutdown(Shutdown::Write)
    });
    Ok(())
}
