//! What a supervisor is told to start: a job's program, its user, its environment and its directory.

use std::ffi::OsString;

use outrigger_model::artifacts::VARIABLES;
use outrigger_proto::v1::{Assignment, assignment::Work};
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

/// What every process of an account starts with. Of two with one name, the later counts.
pub fn environment<'a>(account: &Account) -> Vec<(&'a str, OsString)> {
    let mut env = vec![("PATH", DEFAULT_PATH.into())];
    env.extend(INHERITED.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
    env.extend([
        ("HOME", account.home().into()),
        ("USER", (&account.name).into()),
        ("LOGNAME", (&account.name).into()),
    ]);
    env
}

pub fn of_attempt(context: &Context, account: &Account) -> Launch {
    let own = [("OUTRIGGER_RUN", context.run().into()), ("OUTRIGGER_ATTEMPT", context.attempt().to_string())];
    launch(context.assignment(), context.traceparent(), context.secrets().collect(), &own, account)
}

/// `own` are the variables that no spec can override.
pub fn launch(
    assignment: &Assignment,
    traceparent: Option<&str>,
    secrets: Vec<(&str, &[u8])>,
    own: &[(&str, String)],
    account: &Account,
) -> Launch {
    let (argv, script) = match &assignment.work {
        Some(Work::Command(command)) => (command.argv.clone(), None),
        Some(Work::Script(text)) => (interpreter(text).into_iter().map(str::to_owned).collect(), Some(text.clone())),
        _ => (Vec::new(), None),
    };

    let mut env = environment(account);
    // With these unset, a program that expects them would write to `/`. Nothing can be made below this.
    env.extend(VARIABLES.map(|name| (name, "/dev/null/this-run-has-no-artifacts".into())));
    env.extend(traceparent.map(|parent| ("TRACEPARENT", parent.into())));
    env.extend(assignment.env.iter().map(|(name, value)| (name.as_str(), value.into())));
    let variable = |name: &str, value: &[u8], is_secret| Variable { name: name.into(), value: value.into(), is_secret };
    let env = env.iter().map(|(name, value)| variable(name, value.as_encoded_bytes(), false));
    let secrets = secrets.into_iter().map(|(name, value)| variable(name, value, true));
    let own = own.iter().map(|(name, value)| variable(name, value.as_bytes(), false));

    Launch {
        argv,
        script,
        env: env.chain(secrets).chain(own).collect(),
        dir: account.home().join(&assignment.working_dir).into_os_string().into_encoded_bytes(),
        user: account.other.clone(),
        open_files: crate::limits::inherited(),
        ..Launch::default()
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
