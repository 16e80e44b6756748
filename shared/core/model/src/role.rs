//! What a token's role allows.

use std::{fmt, str::FromStr};

use crate::unknown_name;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    Viewer,
    Approver,
    Editor,
    Owner,
    Caller,
    Operator,
}

/// What a call needs leave to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Read,
    /// Change what has a cluster in its key.
    WriteInCluster,
    /// Change anything else, and start or cancel runs.
    Write,
    /// Approve and reject plans.
    Approve,
    /// Use providers.
    Call,
    /// Manage tokens and machines' membership, and read the audit log.
    Administer,
}

impl Role {
    pub const ALL: [Self; 6] = [Self::Viewer, Self::Approver, Self::Editor, Self::Owner, Self::Caller, Self::Operator];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Viewer => "viewer",
            Self::Approver => "approver",
            Self::Editor => "editor",
            Self::Owner => "owner",
            Self::Caller => "caller",
            Self::Operator => "operator",
        }
    }

    pub fn allows(self, action: Action) -> bool {
        match self {
            Self::Owner => true,
            Self::Editor => !matches!(action, Action::Administer | Action::Approve),
            Self::Viewer => action == Action::Read,
            Self::Approver => matches!(action, Action::Read | Action::Approve),
            Self::Operator => matches!(action, Action::Read | Action::WriteInCluster),
            Self::Caller => action == Action::Call,
        }
    }
}

impl FromStr for Role {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|role| role.as_str().eq_ignore_ascii_case(text));
        found.ok_or_else(|| unknown_name("role", text, &Self::ALL.map(Self::as_str)))
    }
}

impl fmt::Display for Role {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.as_str())
    }
}
