//! The agent's SSH server. It listens nowhere: its connections come through the tunnel, and the edge cannot read them.
//!
//! It has a thread of its own, so that its ciphers and its recordings hold up no other tunnel and no lease.

mod cast;
mod client;
mod forward;
mod process;
mod records;
mod session;
pub mod sftp;
mod terminal;

use std::{
    fs::File,
    io::{self, BufReader},
    os::fd::AsFd,
    sync::Arc,
    time::Duration,
};

use outrigger_machine::Machine;
use outrigger_proto::v1::SshReport;
use russh::{
    MethodKind,
    keys::{PrivateKey, ssh_key::private::Ed25519Keypair},
    server::Config,
};
use tokio::{
    io::DuplexStream,
    sync::{Semaphore, mpsc, watch},
};

use self::records::Records;
pub use self::session::signal_of;
use crate::{commands::Accounts, node::Dialler, options::Options};

/// What one channel may have on its way. It fills 1 Gbit/s at 60 ms.
pub const WINDOW_BYTES: u32 = 8 * 1024 * 1024;
pub const PACKET_BYTES: u32 = 65_000;
/// Between the tunnel and this thread, in each direction.
const BUFFER_BYTES: usize = 512 * 1024;
/// How many clients may be connected that have not logged in yet.
const MAX_STRANGERS: usize = 128;
/// For one client, of every kind.
const MAX_CHANNELS: usize = 1024;
/// A client that answers none of three is gone.
const PING: Duration = Duration::from_secs(15);
/// For sessions to end, and for their clients and control to hear of that, when the agent leaves.
const FAREWELL: Duration = Duration::from_secs(3);

struct Server {
    machine: Machine,
    config: Arc<Config>,
    accounts: Arc<Accounts>,
    dialler: Dialler,
    /// What stands between this program and its own subcommands on a command line.
    words: Vec<String>,
    records: Arc<Records>,
    strangers: Arc<Semaphore>,
    /// Each client that has logged in holds a receiver.
    clients: watch::Sender<()>,
    /// For whoever is at a terminal.
    notices: watch::Sender<String>,
}

/// What the rest of the agent has of it.
#[derive(Clone, Default)]
pub struct Ssh {
    report: SshReport,
    running: Option<(Arc<Server>, mpsc::UnboundedSender<client::Stranger>)>,
}

impl Ssh {
    pub fn start(
        machine: &Machine,
        options: &Options,
        accounts: Arc<Accounts>,
        words: Vec<String>,
    ) -> anyhow::Result<Self> {
        let key = PrivateKey::from(Ed25519Keypair::from_seed(&machine.ssh_seed()));
        let report = match options.ssh_refusal() {
            Some(why) => SshReport { refusal: why.into(), ..SshReport::default() },
            None => {
                SshReport { host_key: key.public_key().to_openssh()?, users: accounts.names(), ..SshReport::default() }
            }
        };
        let mut config = Config::default();
        config.server_id = russh::SshId::Standard("SSH-2.0-Outrigger".into());
        (config.keys, config.methods) = (vec![key], [MethodKind::PublicKey][..].into());
        (config.window_size, config.maximum_packet_size) = (WINDOW_BYTES, PACKET_BYTES);
        config.max_channels = MAX_CHANNELS;
        (config.keepalive_interval, config.inactivity_timeout) = (Some(PING), Some(8 * PING));
        // Nothing here can be guessed, so a delay would only slow a client that offers its other keys first.
        (config.auth_rejection_time, config.max_auth_attempts) = (Duration::ZERO, 32);

        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let server = Arc::new(Server {
            machine: machine.clone(),
            config: Arc::new(config),
            accounts,
            dialler: Dialler::new(options.allow.clone()),
            words,
            records: Arc::new(Records::open(machine)),
            strangers: Arc::new(Semaphore::new(MAX_STRANGERS)),
            clients: watch::Sender::default(),
            notices: watch::Sender::default(),
        });
        let (own, (door, mut arrivals)) = (server.clone(), mpsc::unbounded_channel());
        // It runs even if it takes no sessions, since an earlier agent may have left recordings.
        std::thread::Builder::new().name("ssh".into()).spawn(move || {
            runtime.block_on(async {
                tokio::spawn(own.records.clone().keep_sending());
                while let Some(stranger) = arrivals.recv().await {
                    tokio::spawn(client::serve(own.clone(), stranger));
                }
            })
        })?;
        Ok(Self { report, running: Some((server, door)) })
    }

    pub fn report(&self) -> SshReport {
        self.report.clone()
    }

    fn server(&self) -> Option<&Server> {
        self.running.as_ref().map(|(server, _)| &**server)
    }

    /// The client's end of a new connection.
    pub fn connect(&self) -> io::Result<DuplexStream> {
        let refusal = || io::Error::other(format!("it takes no ssh: {}", self.report.refusal));
        let (server, door) = self.running.as_ref().filter(|_| self.report.refusal.is_empty()).ok_or_else(refusal)?;
        let place = server.strangers.clone().try_acquire_owned();
        let place = place.map_err(|_| io::Error::other("too many clients are logging in at once"))?;
        let (theirs, stream) = tokio::io::duplex(BUFFER_BYTES);
        door.send(client::Stranger { stream, place }).map_err(|_| io::Error::other("its SSH server has failed"))?;
        Ok(theirs)
    }

    pub fn has_clients(&self) -> bool {
        self.server().is_some_and(|server| !server.clients.is_closed())
    }

    /// Waits until nobody is logged in.
    pub async fn vacated(&self) {
        if let Some(server) = self.server() {
            server.clients.closed().await;
        }
    }

    pub fn announce(&self, notice: String) {
        self.server().into_iter().for_each(|server| _ = server.notices.send_replace(notice.clone()));
    }

    /// Ends every session, and begins no more.
    pub async fn close(&self, why: &str) {
        if let Some(server) = self.server() {
            server.records.stop_all(why);
            let _ =
                tokio::time::timeout(FAREWELL, async { tokio::join!(server.records.drained(), self.vacated()) }).await;
        }
    }
}

/// Stdin and stdout, the latter without its buffer for lines.
pub fn unbuffered() -> io::Result<(BufReader<File>, File)> {
    let (input, output) = (io::stdin().as_fd().try_clone_to_owned()?, io::stdout().as_fd().try_clone_to_owned()?);
    Ok((BufReader::new(input.into()), output.into()))
}
