//! One session of one node.

use std::sync::Arc;

use outrigger_identity::random;
use outrigger_proto::v1::{Register, Signed};
use outrigger_tunnel::Link;
use tokio::sync::watch;
use uuid::Uuid;

pub struct Node {
    pub machine: Uuid,
    pub generation: u64,
    pub version: String,
    /// What its tunnels name it by.
    pub session: [u8; 16],
    pub link: Arc<Link>,
    /// The latest from control.
    pub config: watch::Sender<Option<Signed>>,
    /// Why it ended.
    ended: watch::Sender<Option<String>>,
}

impl Node {
    pub fn new(machine: Uuid, register: Register) -> Arc<Self> {
        Arc::new(Self {
            machine,
            generation: register.generation,
            version: register.version.chars().filter(char::is_ascii_graphic).take(64).collect(),
            session: random(),
            link: Link::for_edge(),
            config: watch::Sender::new(None),
            ended: watch::Sender::new(None),
        })
    }

    /// Ends the session, its tunnels and its requests. The first reason stands.
    pub fn end(&self, reason: &str) {
        self.link.close(&format!("the node went away: {reason}"));
        self.ended.send_modify(|first| _ = first.get_or_insert_with(|| reason.to_owned()));
    }

    pub async fn ended(&self) -> String {
        let mut ended = self.ended.subscribe();
        ended.wait_for(Option::is_some).await.ok().and_then(|reason| reason.clone()).unwrap_or_default()
    }
}
