//! What must commit together with the apply or the deletion of a resource. Each hook is a function in `functions/`.

#[derive(Clone, Debug)]
pub struct Hook {
    pub(crate) function: &'static str,
    pub(crate) argument: Option<String>,
    pub(crate) needs_new_spec: bool,
}

impl Hook {
    pub const fn new(function: &'static str) -> Self {
        Self { function, argument: None, needs_new_spec: false }
    }

    pub fn with_argument(self, argument: impl Into<Option<String>>) -> Self {
        Self { argument: argument.into(), ..self }
    }

    /// An apply that changes only labels does not call it.
    pub fn only_for_new_spec(self) -> Self {
        Self { needs_new_spec: true, ..self }
    }
}
