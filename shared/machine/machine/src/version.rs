//! The version of this program, kept where it can be read from the file too.

/// Every agent holds this text, whole.
static MARKER: &str = concat!("<outrigger-agent-version>", env!("CARGO_PKG_VERSION"), "</>");

pub fn version() -> &'static str {
    std::hint::black_box(MARKER).split(['<', '>']).nth(2).unwrap_or_default()
}

/// What stands before the version in a program's file. A `<` follows the version.
pub fn opening() -> &'static str {
    std::hint::black_box(MARKER).split_inclusive('>').next().unwrap_or_default()
}
