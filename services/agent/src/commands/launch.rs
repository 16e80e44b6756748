//! Starting a job's process: its program, its environment and its directory.

use std::{
    ffi::OsString,
    io::{self, Write},
    path::{Path, PathBuf},
    process::Stdio,
};

use nix::unistd::{User, geteuid};
use outrigger_proto::v1::assignment::Work;
use outrigger_worker::{Context, Failure};
use tempfile::TempPath;
use tokio::process::{Child, Command};

/// All that a job inherits of the agent's environment.
const INHERITED: [&str; 4] = ["PATH", "LANG", "LC_ALL", "TZ"];
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Runner {
    environment: Vec<(&'static str, OsString)>,
    home: PathBuf,
}

/// The interpreter of a script, and the one argument that its `#!` line may give.
fn interpreter(script: &str) -> Vec<&str> {
    let line =
        script.strip_prefix("#!").and_then(|rest| rest.lines().next()).map(str::trim).filter(|line| !line.is_empty());
    line.map_or(vec!["/bin/sh"], |line| line.splitn(2, [' ', '\t']).map(str::trim).collect())
}

impl Runner {
    pub fn new() -> io::Result<Self> {
        let mut environment = vec![("PATH", DEFAULT_PATH.into())];
        environment.extend(INHERITED.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
        let mut home = PathBuf::from("/");
        if let Some(user) = User::from_uid(geteuid())? {
            environment.extend([("USER", user.name.clone().into()), ("LOGNAME", user.name.into())]);
            home = if user.dir.is_dir() { user.dir } else { home };
        }
        environment.push(("HOME", home.clone().into()));
        Ok(Self { environment, home })
    }

    /// Also gives the file of a script, which is deleted when it is dropped.
    pub(super) fn launch(&self, context: &Context) -> Result<(Child, Option<TempPath>), Failure> {
        let assignment = context.assignment();
        let (argv, script): (Vec<&str>, _) = match &assignment.work {
            Some(Work::Command(command)) => (command.argv.iter().map(String::as_str).collect(), None),
            Some(Work::Script(text)) => {
                let mut file = tempfile::Builder::new().prefix("outrigger-script-").tempfile()?;
                file.write_all(text.as_bytes())?;
                (interpreter(text), Some(file.into_temp_path()))
            }
            _ => (Vec::new(), None),
        };
        let (program, arguments) = argv.split_first().ok_or_else(|| Failure::new("there is no command"))?;
        let dir = self.home.join(&assignment.working_dir);

        let mut command = Command::new(program);
        command.args(arguments).args(&script).current_dir(&dir).process_group(0);
        command.env_clear().envs(self.environment.iter().cloned()).envs(&assignment.env);
        command.env("OUTRIGGER_RUN", context.run()).env("OUTRIGGER_ATTEMPT", context.attempt().to_string());
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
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
        Failure::new(format!("cannot run {program}: {error}")).with_exit_code(126)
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
