//! One session of one node: what is sent on it, and the answers that it owes.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Instant,
};

use outrigger_identity::random;
use outrigger_model::Capability;
use outrigger_model::Duration;
use outrigger_proto::{
    internal::v1::AskResponse,
    v1::{
        ConfigPush, EdgeMessage, NodeCommand, NodeConfig, Origin, Ping, Register, Signed, edge_message::Message,
        node_command,
    },
};
use outrigger_tunnel::Link;
use parking_lot::Mutex;
use prost::Message as _;
use tokio::sync::{mpsc, oneshot, watch};
use tonic::Status;
use uuid::Uuid;

/// How long a session has to show that it is alive, when another wants its place.
pub const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
const UNREAD: &str = "it does not read its session";

/// Why a session ended, in a word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Cause {
    Closed,
    Broken,
    Silent,
    Replaced,
    Revoked,
    Violation,
    Moved,
}

#[derive(Clone, Debug)]
pub struct End {
    pub cause: Cause,
    pub error: String,
}

impl Cause {
    pub fn with(self, error: impl AsRef<str>) -> End {
        End { cause: self, error: plain(error.as_ref()) }
    }
}

/// A node's text, as one short line.
pub fn plain(text: &str) -> String {
    text.chars().take(500).map(|letter| if letter.is_control() { ' ' } else { letter }).collect()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Registering,
    Registered,
    Ready,
}

#[derive(Default)]
struct Dialogue {
    last_id: u64,
    owed: HashMap<u64, oneshot::Sender<AskResponse>>,
    /// The latest that was sent, without its tokens.
    config: NodeConfig,
    /// The push that carried it. The node's heartbeat changes only once it has answered that.
    config_id: u64,
    heartbeat_wait_ms: u64,
}

/// Whose a node is.
#[derive(Default)]
pub struct Owner {
    pub project: String,
    pub name: String,
    /// As in [`Node`].
    pub operator: Option<String>,
}

pub struct Node {
    pub machine: Uuid,
    pub project: String,
    pub name: String,
    pub generation: u64,
    pub version: String,
    /// If it is an operator's, the id of that one's token. It is then named as its cluster, and control is not told of it.
    pub operator: Option<String>,
    carries_any_upgrade: bool,
    has_ssh: bool,
    /// What its tunnels name it by.
    pub session: [u8; 16],
    pub link: Arc<Link>,
    /// The latest from control.
    pub config: watch::Sender<Option<Signed>>,
    pub stage: watch::Sender<Stage>,
    outbox: mpsc::Sender<Result<EdgeMessage, Status>>,
    dialogue: Mutex<Dialogue>,
    ended: watch::Sender<Option<End>>,
}

impl Dialogue {
    /// Notes a config as sent, and gives the paths that it changes. One that is older changes none.
    fn advance(&mut self, signed: &Signed) -> Vec<String> {
        let mut config = NodeConfig::decode(signed.payload.clone()).unwrap_or_default();
        if config.issued_at < self.config.issued_at {
            return Vec::new();
        }
        config.origins.iter_mut().for_each(|origin| origin.sealed_token = bytes::Bytes::new());
        changed_paths(&std::mem::replace(&mut self.config, config), &self.config)
    }
}

fn changed_paths(old: &NodeConfig, new: &NodeConfig) -> Vec<String> {
    fn by_name(config: &NodeConfig) -> BTreeMap<&String, &Origin> {
        config.origins.iter().map(|origin| (&origin.provider, origin)).collect()
    }
    let (before, after) = (by_name(old), by_name(new));
    let names: BTreeSet<_> =
        before.keys().chain(after.keys()).filter(|name| before.get(*name) != after.get(*name)).collect();
    let others = [
        ((old.heartbeat_ms, old.heartbeat_wait_ms) != (new.heartbeat_ms, new.heartbeat_wait_ms), "heartbeat"),
        (old.connection_window != new.connection_window, "connectionWindow"),
    ];
    let others = others.into_iter().filter(|(differs, _)| *differs).map(|(_, path)| path.to_owned());
    names.into_iter().map(|name| format!("providers.{name}")).chain(others).collect()
}

/// What a node is asked.
pub enum Question {
    Command(NodeCommand),
    Config(Signed),
}

impl Node {
    /// Also gives what to send it.
    pub fn new(
        machine: Uuid,
        Owner { project, name, operator }: Owner,
        register: Register,
    ) -> (Arc<Self>, mpsc::Receiver<Result<EdgeMessage, Status>>) {
        let (outbox, messages) = mpsc::channel(256);
        let node = Self {
            machine,
            project,
            name,
            operator,
            generation: register.generation,
            version: register.version.chars().filter(char::is_ascii_graphic).take(64).collect(),
            carries_any_upgrade: Capability::AnyUpgrade.is_among(&register.capabilities),
            has_ssh: Capability::Ssh.is_among(&register.capabilities),
            session: random(),
            link: Link::for_edge(),
            config: watch::Sender::new(None),
            stage: watch::Sender::new(Stage::Registering),
            outbox,
            dialogue: Mutex::default(),
            ended: watch::Sender::new(None),
        };
        (Arc::new(node), messages)
    }

    /// Refuses a request that needs a capability which the node has not declared. Another node may still take it.
    pub fn check_capable(&self, head: &outrigger_proto::v1::RequestHead) -> Result<(), outrigger_tunnel::Broken> {
        let missing = match head.upgrade.starts_with(outrigger_tunnel::OTHER_PROTOCOL) {
            _ if head.ssh && !self.has_ssh => Capability::Ssh,
            true if !self.carries_any_upgrade => Capability::AnyUpgrade,
            _ => return Ok(()),
        };
        Err(outrigger_tunnel::Broken::new(&missing.missing_on(&self.name)).seen(outrigger_tunnel::Seen::Never))
    }

    pub fn send(&self, message: Message) -> Result<(), End> {
        self.outbox.try_send(Ok(EdgeMessage { message: Some(message) })).map_err(|_| Cause::Broken.with(UNREAD))
    }

    pub async fn reached(&self, stage: Stage) {
        let _ = self.stage.subscribe().wait_for(|own| *own >= stage).await;
    }

    /// Notes the config that Registered carries.
    pub fn starts_with(&self, config: &Signed) {
        let mut dialogue = self.dialogue.lock();
        dialogue.advance(config);
        dialogue.heartbeat_wait_ms = dialogue.config.heartbeat_wait_ms;
    }

    /// Its config's own, if it has one.
    pub fn heartbeat_wait(&self) -> Option<Duration> {
        Some(self.dialogue.lock().heartbeat_wait_ms).filter(|wait| *wait > 0).map(Duration::from_millis)
    }

    /// With no `answer`, a config that changes nothing is not sent.
    pub fn put(&self, question: Question, answer: Option<oneshot::Sender<AskResponse>>) -> Result<(), End> {
        let mut dialogue = self.dialogue.lock();
        let room = self.outbox.try_reserve().map_err(|_| Cause::Broken.with(UNREAD))?;
        dialogue.last_id += 1;
        let request_id = dialogue.last_id;
        let message = match question {
            Question::Command(command) => Message::Command(NodeCommand { request_id, ..command }),
            Question::Config(config) => {
                let (is_first, changed_paths) = (dialogue.config.issued_at == 0, dialogue.advance(&config));
                if changed_paths.is_empty() && answer.is_none() && !is_first {
                    return Ok(());
                }
                dialogue.config_id = request_id;
                Message::Config(ConfigPush { request_id, config: Some(config), changed_paths })
            }
        };
        dialogue.owed.retain(|_, answer| !answer.is_closed());
        dialogue.owed.extend(answer.map(|answer| (request_id, answer)));
        room.send(Ok(EdgeMessage { message: Some(message) }));
        Ok(())
    }

    pub async fn ask(&self, question: Question, patience: Duration) -> AskResponse {
        let (began, (answer, answered)) = (Instant::now(), oneshot::channel());
        let ask = async {
            self.reached(Stage::Registered).await;
            self.put(question, Some(answer))?;
            answered.await.map_err(|_| Cause::Broken.with(UNREAD))
        };
        let error = tokio::select! {
            biased;
            answer = ask => match answer {
                Ok(answer) => return AskResponse { round_trip_us: began.elapsed().as_micros() as u64, ..answer },
                Err(end) => end.error,
            },
            end = self.ended() => format!("its node went away: {}", end.error),
            () = tokio::time::sleep(patience.get()) => format!("its node did not answer within {patience}"),
        };
        AskResponse { error, ..AskResponse::default() }
    }

    /// Whether it answers, for a session that wants its place.
    pub async fn probe(&self) -> bool {
        let ping = NodeCommand { request_id: 0, kind: Some(node_command::Kind::Ping(Ping {})) };
        self.ask(Question::Command(ping), PROBE_TIMEOUT).await.error.is_empty()
    }

    /// An answer that nobody waits for any more is dropped.
    pub fn answered(&self, request_id: u64, error: &str, restart_paths: &[String]) {
        let mut dialogue = self.dialogue.lock();
        if request_id == dialogue.config_id {
            dialogue.heartbeat_wait_ms = dialogue.config.heartbeat_wait_ms;
        }
        if let Some(answer) = dialogue.owed.remove(&request_id) {
            let restart_paths = restart_paths.iter().take(64).map(|path| plain(path)).collect();
            let _ = answer.send(AskResponse { error: plain(error), restart_paths, ..AskResponse::default() });
        }
    }

    /// Ends the session, its tunnels and its requests. The first end stands.
    pub fn end(&self, end: End) {
        self.ended.send_if_modified(|first| {
            if first.is_some() {
                return false;
            }
            self.link.close(&format!("the node went away: {}", end.error));
            *first = Some(end);
            true
        });
    }

    pub async fn ended(&self) -> End {
        let mut ended = self.ended.subscribe();
        let end = ended.wait_for(Option::is_some).await.ok().and_then(|end| end.clone());
        end.unwrap_or_else(|| Cause::Closed.with(""))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_push_names_what_it_changes() {
        let config = |issued_at, origins: &[(&str, &str)], connection_window| {
            let origin = |(name, url): &(&str, &str)| Origin {
                provider: (*name).into(),
                url: (*url).into(),
                sealed_token: random::<8>().to_vec().into(),
                ..Origin::default()
            };
            let config = NodeConfig {
                issued_at,
                origins: origins.iter().map(origin).collect(),
                connection_window,
                ..NodeConfig::default()
            };
            Signed { payload: config.encode_to_vec().into(), ..Signed::default() }
        };
        let mut dialogue = Dialogue::default();
        dialogue.advance(&config(2, &[("gone", "a"), ("moved", "b"), ("same", "c")], 0));
        assert!(dialogue.advance(&config(1, &[], 0)).is_empty());
        let changed = dialogue.advance(&config(3, &[("moved", "x"), ("new", "d"), ("same", "c")], 1 << 20));
        assert_eq!(changed, ["providers.gone", "providers.moved", "providers.new", "connectionWindow"]);
    }
}
