//! What a supervisor is told to start: a job's program, its user, its environment and its directory.

use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
};

use outrigger_proto::v1::assignment::Work;
use outrigger_worker::Context;

use super::accounts::Account;
use crate::supervisor::{Launch, Variable};

/// All that a job inherits of the agent's environment.
const INHERITED: [&str; 4] = ["PATH", "LANG", "LC_ALL", "TZ"];
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The interpreter of a script, and the one argument that its `#!` line may give.
fn interpreter(script: &str) -> Vec<&str> {
    let line =
        script.strip_prefix("#!").and_then(|rest| rest.lines().next()).map(str::trim).filter(|line| !line.is_empty());
    line.map_or(vec!["/bin/sh"], |line| line.splitn(2, [' ', '\t']).map(str::trim).collect())
}

pub fn launch(context: &Context, account: &Account) -> Launch {
    let assignment = context.assignment();
    let (argv, script) = match &assignment.work {
        Some(Work::Command(command)) => (command.argv.clone(), None),
        Some(Work::Script(text)) => (interpreter(text).into_iter().map(str::to_owned).collect(), Some(text.clone())),
        _ => (Vec::new(), None),
    };

    // Of two with one name, the later counts.
    let mut env: Vec<(&str, OsString)> = vec![("PATH", DEFAULT_PATH.into())];
    env.extend(INHERITED.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
    env.extend([
        ("HOME", (&account.home).into()),
        ("USER", (&account.name).into()),
        ("LOGNAME", (&account.name).into()),
    ]);
    env.extend(context.traceparent().map(|parent| ("TRACEPARENT", parent.into())));
    env.extend(assignment.env.iter().map(|(name, value)| (name.as_str(), value.into())));
    env.extend(context.secrets().map(|(name, value)| (name, OsStr::from_bytes(value).into())));
    env.extend([("OUTRIGGER_RUN", context.run().into()), ("OUTRIGGER_ATTEMPT", context.attempt().to_string().into())]);

    Launch {
        argv,
        script,
        env: env
            .into_iter()
            .map(|(name, value)| Variable { name: name.into(), value: value.into_encoded_bytes() })
            .collect(),
        dir: account.home.join(&assignment.working_dir).into_os_string().into_encoded_bytes(),
        user: account.other.clone(),
        open_files: crate::limits::inherited(),
        grace_ms: 0,
    }
}

#[cfg(test)]
mod tests {
    use super::interpreter;

    #[test]
    fn a_scripts_first_line_is_read_as_the_kernel_reads_it() {
        assert_eq!(interpreter("echo hi"), ["/bin/sh"]);
        assert_eq!(interpreter("#! /bin/bash\r\necho hi"), ["/bin/bash"]);
        assert_eq!(interpreter("#!/usr/bin/env  -S python3 -u\n"), ["/usr/bin/env", "-S python3 -u"]);
    }
}
