//! What an agent can do beyond the first release of its protocols.

/// A worker declares these in its `Hello`, and a node in its `Register`. Work that needs one goes only to a machine that
/// has declared it, so an old agent is never sent a field that it would ignore.
///
/// The names are on the wire and in a Machine's status, so they never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Capability {
    /// The worker moves an architecture's state as a blob, and accounts for each apply.
    ArchitectureStates,
    /// The node carries HTTP upgrades other than WebSocket.
    AnyUpgrade,
    /// The agent follows standing orders: schedules, daemons and upgrades.
    StandingOrders,
    /// The node has an SSH server, or says why it has none.
    Ssh,
    /// The node reaches `h2c://`, `unix://` and `udp://` origins.
    AnyOrigin,
    /// The worker gives commands their inputs, and takes their outputs and artifacts.
    Artifacts,
}

impl Capability {
    /// The most that one side of a machine may declare.
    pub const MAX_COUNT: usize = 128;
    pub const MAX_NAME_BYTES: usize = 64;

    pub fn is_among(self, declared: &[String]) -> bool {
        declared.iter().any(|name| name == <&str>::from(self))
    }

    /// Tells a user why a machine cannot take the work.
    pub fn missing_on(self, machine: &str) -> String {
        let what = match self {
            Self::ArchitectureStates => "keep a state safe",
            Self::AnyUpgrade => "carry this protocol",
            Self::StandingOrders => "fire schedules, run daemons or upgrade itself",
            Self::Ssh => "take ssh",
            Self::AnyOrigin => "reach an h2c://, unix:// or udp:// origin",
            Self::Artifacts => "run a workflow's step or keep artifacts",
        };
        format!("the agent of machine {machine} is too old to {what}; upgrade it")
    }
}
