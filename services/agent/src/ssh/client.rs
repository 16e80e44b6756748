//! One client's connection: its login, and the channels that it opens.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use outrigger_model::ssh::{COPY_SUBSYSTEM, DEFAULT_USER, MACHINE_OPTION};
use outrigger_proto::v1::{BeginSessionRequest, begin_session_request::Kind};
use russh::{
    Channel, ChannelId, Disconnect, Error, Pty, Sig,
    keys::Certificate,
    server::{Auth, ChannelOpenHandle, Handle, Handler, Msg, Session},
};
use tokio::{
    io::DuplexStream,
    sync::{OwnedSemaphorePermit, mpsc, oneshot, watch},
};

use super::{
    Server, forward,
    process::{Program, Wish},
    records::Record,
    session::{self, Event},
    terminal::{Size, Terminal},
};
use crate::commands::Account;

const LOGIN_TIMEOUT: Duration = Duration::from_secs(30);
/// For a client to read why it is disconnected, and to close its end.
const PARTING: Duration = Duration::from_secs(1);
const MAX_VARIABLES: usize = 64;

pub struct Stranger {
    pub stream: DuplexStream,
    /// Among those that have not logged in yet.
    pub place: OwnedSemaphorePermit,
}

/// A client that has logged in. Its channels share this.
pub struct Login {
    pub server: Arc<Server>,
    user: String,
    certificate: String,
    at: Instant,
    pub forwards: forward::Forwards,
    /// Why the whole connection is to end.
    pub expelled: watch::Sender<Option<String>>,
    /// Each session at work holds a receiver.
    pub busy: watch::Sender<()>,
    _counted: watch::Receiver<()>,
}

impl Login {
    pub fn account(&self) -> &Account {
        self.server.accounts.choose(&self.user).expect("it was found at the login")
    }

    /// Has control judge the client's rights again, and make a run.
    pub async fn begin(&self, kind: Kind, detail: String) -> Result<Arc<Record>, String> {
        let (certificate, connected_ms) = (self.certificate.clone(), self.at.elapsed().as_millis() as u64);
        self.server.records.begin(BeginSessionRequest { certificate, connected_ms, kind: kind.into(), detail }).await
    }
}

/// A channel for a session.
struct Open {
    /// Until it has begun.
    channel: Option<(Channel<Msg>, mpsc::Receiver<Event>)>,
    terminal: Option<Terminal>,
    env: Vec<(String, String)>,
    /// Dropping this tells the session that its client has left.
    events: mpsc::Sender<Event>,
}

struct Client {
    server: Arc<Server>,
    admitted: Option<oneshot::Sender<Arc<Login>>>,
    login: Option<Arc<Login>>,
    channels: HashMap<ChannelId, Open>,
}

/// The user that a certificate lets its holder be. The library has checked its signature and its dates, but not who signed it.
fn user_of(server: &Server, name: &str, certificate: &Certificate) -> Result<String, &'static str> {
    let signer = certificate.signature_key().ed25519();
    if !signer.is_some_and(|key| server.machine.signing_keys().iter().any(|known| known[..] == key.0)) {
        return Err(UNKNOWN_SIGNER);
    } else if !certificate.critical_options().iter().eq([(&MACHINE_OPTION.into(), &server.machine.uid())]) {
        return Err("its certificate is for another machine");
    }
    match certificate.valid_principals() {
        [user] if ![user, DEFAULT_USER].contains(&name) => Err("its certificate is for another user"),
        [user] if server.accounts.names().contains(user) => Ok(user.clone()),
        _ => Err("--run-as does not name the user of its certificate"),
    }
}

const UNKNOWN_SIGNER: &str = "control did not sign its certificate";

/// As a stock sshd, and those that git needs. Any other could change which program runs, or what it loads.
fn is_accepted(variable: &str) -> bool {
    let is_word = variable.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'_');
    is_word && (variable.starts_with("LC_") || ["LANG", "COLORTERM", "NO_COLOR", "GIT_PROTOCOL"].contains(&variable))
}

fn answer(session: &mut Session, id: ChannelId, is_granted: bool) -> Result<(), Error> {
    if is_granted { session.channel_success(id) } else { session.channel_failure(id) }
}

impl Client {
    fn unbegun(&mut self, id: ChannelId) -> Option<&mut Open> {
        self.channels.get_mut(&id).filter(|open| open.channel.is_some())
    }

    fn start(&mut self, id: ChannelId, program: Option<Program>, session: &mut Session) -> Result<(), Error> {
        let mut start = || {
            let (login, program, open) = (self.login.clone()?, program.clone()?, self.unbegun(id)?);
            let (channel, events) = open.channel.take()?;
            // A terminal would spoil a subsystem's bytes, and record them.
            let terminal = open.terminal.take().filter(|_| matches!(program, Program::Shell | Program::Command(_)));
            let wish = Wish { program, terminal, env: std::mem::take(&mut open.env) };
            Some(tokio::spawn(session::run(login, session.handle(), channel, wish, events)))
        };
        let has_started = start().is_some();
        answer(session, id, has_started)
    }

    fn tell(&self, id: ChannelId, event: Event) {
        self.channels.get(&id).into_iter().for_each(|open| _ = open.events.try_send(event));
    }
}

impl Handler for Client {
    type Error = Error;

    async fn auth_openssh_certificate(&mut self, name: &str, certificate: &Certificate) -> Result<Auth, Error> {
        let server = self.server.clone();
        if user_of(&server, name, certificate) == Err(UNKNOWN_SIGNER) {
            // Control may have a new key since the last renewal.
            server.machine.refresh().await;
        }
        let user = match user_of(&server, name, certificate) {
            Ok(user) => user,
            Err(why) => {
                tracing::warn!("refused an ssh client: {why}");
                return Ok(Auth::reject());
            }
        };
        let login = Arc::new(Login {
            user,
            certificate: certificate.to_openssh()?,
            at: Instant::now(),
            forwards: Default::default(),
            expelled: watch::Sender::default(),
            busy: watch::Sender::default(),
            _counted: server.clients.subscribe(),
            server,
        });
        self.admitted.take().into_iter().for_each(|admitted| _ = admitted.send(login.clone()));
        self.login = Some(login);
        Ok(Auth::Accept)
    }

    async fn channel_open_session(
        &mut self,
        channel: Channel<Msg>,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), Error> {
        // The library neither counts nor tells of a channel that this side closed first.
        self.channels.retain(|_, open| !open.events.is_closed());
        let (events, inbox) = mpsc::channel(1024);
        self.channels
            .insert(channel.id(), Open { channel: Some((channel, inbox)), terminal: None, env: Vec::new(), events });
        reply.accept().await;
        Ok(())
    }

    async fn channel_open_direct_tcpip(
        &mut self,
        channel: Channel<Msg>,
        host: &str,
        port: u32,
        _: &str,
        _: u32,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), Error> {
        if let (Some(login), Ok(port)) = (self.login.clone(), port.try_into()) {
            tokio::spawn(forward::run(login, channel, reply, host.to_owned(), port));
        }
        Ok(())
    }

    async fn channel_close(&mut self, id: ChannelId, _: &mut Session) -> Result<(), Error> {
        self.channels.remove(&id);
        Ok(())
    }

    async fn pty_request(
        &mut self,
        id: ChannelId,
        name: &str,
        columns: u32,
        rows: u32,
        _: u32,
        _: u32,
        modes: &[(Pty, u32)],
        session: &mut Session,
    ) -> Result<(), Error> {
        let terminal = Terminal::new(name, Size::new(columns, rows), modes);
        answer(session, id, self.unbegun(id).map(|open| open.terminal = Some(terminal)).is_some())
    }

    async fn env_request(
        &mut self,
        id: ChannelId,
        name: &str,
        value: &str,
        session: &mut Session,
    ) -> Result<(), Error> {
        let open = self
            .unbegun(id)
            .filter(|open| is_accepted(name) && !value.contains('\0') && open.env.len() < MAX_VARIABLES);
        answer(session, id, open.map(|open| open.env.push((name.into(), value.into()))).is_some())
    }

    async fn shell_request(&mut self, id: ChannelId, session: &mut Session) -> Result<(), Error> {
        self.start(id, Some(Program::Shell), session)
    }

    async fn exec_request(&mut self, id: ChannelId, command: &[u8], session: &mut Session) -> Result<(), Error> {
        self.start(id, Some(Program::Command(command.into())), session)
    }

    /// That of `cp` is followed by a space, and by words for the audit log.
    async fn subsystem_request(&mut self, id: ChannelId, name: &str, session: &mut Session) -> Result<(), Error> {
        let program = match name.split_once(' ') {
            Some((COPY_SUBSYSTEM, words)) => Some(Program::Copy(words.into())),
            _ => (name == "sftp").then_some(Program::Sftp),
        };
        self.start(id, program, session)
    }

    async fn x11_request(
        &mut self,
        id: ChannelId,
        _: bool,
        _: &str,
        _: &str,
        _: u32,
        session: &mut Session,
    ) -> Result<(), Error> {
        answer(session, id, false)
    }

    async fn window_change_request(
        &mut self,
        id: ChannelId,
        columns: u32,
        rows: u32,
        _: u32,
        _: u32,
        _: &mut Session,
    ) -> Result<(), Error> {
        self.tell(id, Event::Resize(Size::new(columns, rows)));
        Ok(())
    }

    async fn signal(&mut self, id: ChannelId, signal: Sig, _: &mut Session) -> Result<(), Error> {
        session::signal_of(&signal).into_iter().for_each(|signal| self.tell(id, Event::Signal(signal)));
        Ok(())
    }
}

/// Ends a connection once one of its sessions was stopped, or the agent leaves. It could open others for as long as it lasts.
async fn expel(login: &Login, handle: &Handle) {
    let mut expelled = login.expelled.subscribe();
    let why = tokio::select! {
        why = async { expelled.wait_for(Option::is_some).await.ok().and_then(|why| why.clone()) } => why.unwrap_or_default(),
        why = login.server.records.closed() => why,
    };
    // Its sessions first tell why, each on its own channel.
    let _ = tokio::time::timeout(PARTING, login.busy.closed()).await;
    let part = async {
        let _ = handle.disconnect(Disconnect::ByApplication, why, String::new()).await;
        std::future::pending::<()>().await
    };
    let _ = tokio::time::timeout(PARTING, part).await;
}

pub async fn serve(server: Arc<Server>, Stranger { stream, place }: Stranger) {
    let ((admitted, login), deadline) = (oneshot::channel(), tokio::time::Instant::now() + LOGIN_TIMEOUT);
    let client = Client { server: server.clone(), admitted: Some(admitted), login: None, channels: HashMap::new() };
    let started = tokio::time::timeout_at(deadline, russh::server::start_stream(server.config.clone(), stream, client));
    let Ok(Ok((handle, conversation))) = started.await else { return };
    let mut admitted = None;
    let watch = async {
        let Ok(Ok(login)) = tokio::time::timeout_at(deadline, login).await else { return };
        drop(place);
        expel(admitted.insert(login), &handle).await;
    };
    tokio::select! {
        ended = conversation => drop(ended.inspect_err(|error| tracing::debug!(%error, "an ssh connection broke"))),
        () = watch => {}
    }
    admitted.into_iter().for_each(|login| login.forwards.end());
}
