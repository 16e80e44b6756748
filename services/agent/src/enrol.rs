//! `agent enrol`: all that a new machine needs, which is what the pasted line runs.

use std::{
    env,
    fs::{self, File, Permissions},
    io::{self, IsTerminal},
    os::unix::{
        fs::{OpenOptionsExt, PermissionsExt},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, bail, ensure};
use clap::Args;
use outrigger_identity::files;
use outrigger_machine::Machine;

use crate::{
    doctor::Server,
    install::{Install, USUAL_DIR},
    systemd,
};

pub const JOB_USER: &str = "outrigger-job";
const PROGRAM: &str = "/usr/local/bin/outrigger-agent";
const PACKAGED_PROGRAM: &str = "/usr/bin/outrigger-agent";

#[derive(Args)]
#[command(mut_arg("dir", |dir| dir.required(false).default_value(USUAL_DIR)))]
pub struct Enrol {
    #[command(flatten)]
    pub(crate) install: Install,
}

/// Gives where this program will stay.
fn settle_program() -> anyhow::Result<PathBuf> {
    let own = env::current_exe()?;
    if own == Path::new(PACKAGED_PROGRAM) {
        return Ok(own);
    }
    let copy = || {
        let dir = Path::new(PROGRAM).with_file_name("");
        fs::create_dir_all(&dir)?;
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        io::copy(&mut File::open(&own)?, &mut file)?;
        file.as_file().set_permissions(Permissions::from_mode(0o755))?;
        file.as_file().sync_all()?;
        io::Result::Ok(file.persist(PROGRAM).map(drop)?)
    };
    copy().with_context(|| format!("cannot write {PROGRAM}"))?;
    Ok(PROGRAM.into())
}

/// Where there is no systemd, as in a container.
fn start_detached(command: &[String], dir: &Path) -> anyhow::Result<()> {
    let path = dir.join("agent.log");
    let log = File::options().create(true).append(true).mode(0o600).open(&path).map_err(files::naming(&path))?;
    let mut agent = Command::new(&command[0]);
    agent.args(&command[1..]).env_remove("OUTRIGGER_JOIN").current_dir("/").process_group(0);
    agent.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn()?;
    eprintln!(
        "The agent runs. Its log: {}\nThis machine has no systemd, so nothing starts it after a boot. Have your init run:\n  {}",
        path.display(),
        shlex::try_join(command.iter().map(String::as_str))?
    );
    Ok(())
}

impl Enrol {
    /// It must not take over an agent that is there, whose server and flags may be others.
    fn check_is_new(&self) -> anyhow::Result<()> {
        let (dir, unit) = (self.install.options.dir(), &self.install.unit);
        let shown = dir.display();
        if Machine::has_joined(dir)? {
            let start = match (Machine::is_running_in(dir), systemd::is_running() && unit.exists()) {
                (true, _) => "Its agent is running".into(),
                (false, true) => "To start its agent, run `systemctl start outrigger-agent`".into(),
                (false, false) if !systemd::is_running() => {
                    format!("To start its agent, have your init run `outrigger-agent --dir {shown} --run-as USER`")
                }
                (false, false) => {
                    format!("To start its agent, run `outrigger-agent install --dir {shown} --run-as USER`")
                }
            };
            bail!(
                "this machine has joined already, so nothing was changed and the join token is unused. {start}. To join \
                 anew, `outrigger delete machine NAME`; then stop the agent here, remove {shown}, and run this again"
            );
        }
        let is_ours = |text: String| text.contains(&format!("\"--dir={shown}\""));
        ensure!(
            fs::read_to_string(unit).map_or(true, is_ours),
            "{} runs an agent with another --dir, and was left as it is; remove it, or give another --unit",
            unit.display()
        );
        Ok(())
    }

    pub(crate) async fn execute(mut self) -> anyhow::Result<()> {
        ensure!(nix::unistd::geteuid().is_root(), "this makes a user and a service, so run it as root");
        self.check_is_new()?;
        self.install.keep_installed_flags()?;
        let options = &mut self.install.options;
        if options.join.is_none() && options.join_file.is_none() {
            ensure!(!io::stdin().is_terminal(), "give the join token on stdin, or with --join-file");
            let mut bytes = Vec::new();
            io::Read::read_to_end(&mut io::Read::take(io::stdin(), 64 * 1024), &mut bytes)?;
            options.join = Some(outrigger_text::decode(&bytes)?.to_string());
        }
        let server = Server::of_join_token(&options.joining()?.token)?;
        if options.run_as.is_empty() {
            options.run_as.push(JOB_USER.into());
        }
        if options.run_as.iter().any(|user| user == JOB_USER) {
            systemd::ensure_user(JOB_USER, Some(&format!("/var/lib/{JOB_USER}")))?;
        }
        options.accounts()?;

        let command = self.install.command(&settle_program()?, &[])?;
        let trouble = server.first_failure().await;
        trouble
            .iter()
            .for_each(|why| eprintln!("warning: {why}. The join waits for that; Ctrl-C leaves the token unused."));
        self.install.join().await?;
        let trouble = Server::of_machine(self.install.options.dir())?.first_failure().await;
        trouble.iter().for_each(|why| eprintln!("warning: it has joined, but cannot work yet: {why}"));
        if systemd::is_running() || self.install.no_start {
            self.install.put_under_systemd(&command)
        } else {
            start_detached(&command, self.install.options.dir())
        }
    }
}
