//! Reads HCL, and evaluates it as OpenTofu does. This crate is not public.
//!
//! An expression gives OpenTofu's value, or an error. That takes OpenTofu's types, its 512-bit numbers, and the spelling of
//! each template, none of which hcl-rs keeps. `tests/differential` holds it to the real program.

pub mod syntax;

mod convert;
mod evaluate;
mod functions;
mod json;
mod number;
mod parse;
mod set;
mod types;
mod value;

pub use evaluate::Scope;
pub use functions::is_function;
pub use number::Number;
pub use parse::{parse_body, parse_expression};
pub use types::{Constraint, Type};
pub use value::Value;

/// Its message never quotes a value, which may be sensitive.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    /// From 1; 0 until an expression has given it one.
    pub line: usize,
    pub message: String,
    /// OpenTofu may have a value here. So this error is never passed over, as one in a branch that is not taken is.
    pub is_unsupported: bool,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// OpenTofu refuses it too.
    fn invalid(message: impl Into<String>) -> Self {
        Self { line: 0, message: message.into(), is_unsupported: false }
    }

    fn unsupported(what: impl std::fmt::Display) -> Self {
        Self { line: 0, message: format!("the embedded engine has no {what}; try engine: tofu"), is_unsupported: true }
    }

    fn at(self, line: usize) -> Self {
        if self.line == 0 { Self { line, ..self } } else { self }
    }
}

impl std::fmt::Display for Error {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.line {
            0 => out.write_str(&self.message),
            line => write!(out, "line {line}: {}", self.message),
        }
    }
}

impl std::error::Error for Error {}
