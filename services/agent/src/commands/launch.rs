//! Starting a job's process: its program, its user, its environment and its directory.

use std::{
    ffi::{OsStr, OsString},
    io::{self, Write},
    os::unix::{ffi::OsStrExt, fs::fchown},
    path::Path,
    process::Stdio,
};

use outrigger_proto::v1::assignment::Work;
use outrigger_worker::{Context, Failure};
use tempfile::TempPath;
use tokio::process::{Child, Command};

use super::accounts::{Account, Accounts};

/// All that a job inherits of the agent's environment.
const INHERITED: [&str; 4] = ["PATH", "LANG", "LC_ALL", "TZ"];
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Runner {
    accounts: Accounts,
    inherited: Vec<(&'static str, OsString)>,
}

/// The interpreter of a script, and the one argument that its `#!` line may give.
fn interpreter(script: &str) -> Vec<&str> {
    let line =
        script.strip_prefix("#!").and_then(|rest| rest.lines().next()).map(str::trim).filter(|line| !line.is_empty());
    line.map_or(vec!["/bin/sh"], |line| line.splitn(2, [' ', '\t']).map(str::trim).collect())
}

fn write_script(text: &str, account: &Account) -> io::Result<TempPath> {
    let mut file = tempfile::Builder::new().prefix("outrigger-script-").tempfile()?;
    file.write_all(text.as_bytes())?;
    fchown(&file, account.other.as_ref().map(|(uid, ..)| uid.as_raw()), None)?;
    Ok(file.into_temp_path())
}

impl Runner {
    pub fn new(accounts: Accounts) -> Self {
        Self {
            accounts,
            inherited: INHERITED.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?))).collect(),
        }
    }

    /// Also gives the file of a script, which is deleted when it is dropped.
    pub(super) fn launch(&self, context: &Context) -> Result<(Child, Option<TempPath>), Failure> {
        let assignment = context.assignment();
        let account = self.accounts.choose(&assignment.user)?;
        let (argv, script): (Vec<&str>, _) = match &assignment.work {
            Some(Work::Command(command)) => (command.argv.iter().map(String::as_str).collect(), None),
            Some(Work::Script(text)) => (interpreter(text), Some(write_script(text, account)?)),
            _ => (Vec::new(), None),
        };
        let (program, arguments) = argv.split_first().ok_or_else(|| Failure::new("there is no command"))?;
        let dir = account.home.join(&assignment.working_dir);

        let mut command = Command::new(program);
        command.args(arguments).args(&script).process_group(0);
        command.env_clear().env("PATH", DEFAULT_PATH).envs(self.inherited.iter().cloned());
        command.env("HOME", &account.home).env("USER", &account.name).env("LOGNAME", &account.name);
        command.envs(context.traceparent().map(|parent| ("TRACEPARENT", parent)));
        command.envs(&assignment.env).envs(context.secrets().map(|(name, value)| (name, OsStr::from_bytes(value))));
        command.env("OUTRIGGER_RUN", context.run()).env("OUTRIGGER_ATTEMPT", context.attempt().to_string());
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        account.enter(&mut command, &dir)?;
        Ok((command.spawn().map_err(|error| not_started(program, &dir, &error))?, script))
    }
}

/// With the exit codes that a shell gives.
fn not_started(program: &str, dir: &Path, error: &io::Error) -> Failure {
    if !dir.is_dir() {
        Failure::new(format!("the working directory {} does not exist", dir.display())).with_exit_code(126)
    } else if error.kind() == io::ErrorKind::NotFound {
        Failure::new(format!("command not found: {program}")).with_exit_code(127)
    } else {
        Failure::new(format!("cannot run {program} in {}: {error}", dir.display())).with_exit_code(126)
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
