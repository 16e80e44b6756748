//! What the fuzzer gives its input to. Each target panics if one of our parsers does, or breaks a property.
//! None opens a socket, or touches a path outside a temporary folder.

mod gateway;
mod stored;
mod streams;
mod texts;

pub type Target = fn(&[u8]);

/// Each has a folder of inputs in `e2e/fuzz`.
pub const ALL: &[(&str, Target)] = &[
    ("manifest", |input| as_text(input, texts::manifest)),
    ("spec", |input| as_text(input, texts::spec)),
    ("workflow", |input| as_text(input, texts::workflow)),
    ("outputs", |input| as_text(input, texts::outputs)),
    ("path", |input| as_text(input, texts::artifact_path)),
    ("cron", |input| as_text(input, texts::cron_rule)),
    ("words", |input| as_text(input, texts::words)),
    ("crontab", |input| as_text(input, texts::crontab)),
    ("hcl", |input| as_text(input, texts::hcl)),
    ("json", |input| as_text(input, texts::json)),
    ("columns", |input| as_text(input, texts::columns)),
    ("route", |input| as_text(input, gateway::route)),
    ("fleet", |input| as_text(input, |target| drop(outrigger_watch::Asked::parse(target)))),
    ("prompt", gateway::prompt),
    ("form", gateway::form),
    ("meter", gateway::meter),
    ("location", gateway::location),
    ("cookie", gateway::cookie),
    ("opening", streams::opening),
    ("frames", streams::frames),
    ("handshake", streams::handshake),
    ("sftp", streams::sftp),
    ("copy", streams::copy),
    ("certificate", stored::certificate),
    ("receipts", stored::receipts),
    ("state", stored::state),
    ("spool", stored::spool),
    ("log", stored::log),
];

fn as_text(input: &[u8], target: fn(&str)) {
    target(&String::from_utf8_lossy(input));
}
