//! Not public: the names that control, the agent and the CLI share for ssh.

/// The handler in the spec of a session's run. No other run may have it.
pub const HANDLER: &str = "outrigger.dev/ssh";
/// On such a run, with its kind.
pub const LABEL: &str = "outrigger.dev/ssh";
/// A certificate's critical option, with the uid of its machine. Any other SSH server refuses it for that.
pub const MACHINE_OPTION: &str = "machine@outrigger.dev";
/// A client that logs in by this name becomes the user of its certificate.
pub const DEFAULT_USER: &str = "outrigger.default";
pub const COPY_SUBSYSTEM: &str = "copy@outrigger.dev";

/// What a gateway token is held to, if it is for a machine's SSH server.
pub fn target(machine: &str) -> String {
    format!("ssh/{machine}")
}
