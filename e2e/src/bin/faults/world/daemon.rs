//! A process that can be killed and started again, and has one log through all of that.

use std::{
    fs::{self, File},
    path::PathBuf,
    process::{Child, Command},
};

use anyhow::{Context, ensure};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

pub struct Daemon {
    pub name: String,
    command: Command,
    log: PathBuf,
    child: Option<Child>,
}

/// Runs a shell script to its end.
pub async fn shell(script: &str) -> anyhow::Result<String> {
    let mut shell = Command::new("sh");
    shell.args(["-ec", script]);
    finish(shell).await
}

/// Gives what it printed.
pub async fn finish(command: Command) -> anyhow::Result<String> {
    let mut command = tokio::process::Command::from(command);
    let output =
        command.output().await.with_context(|| format!("cannot start {:?}", command.as_std().get_program()))?;
    ensure!(output.status.success(), "{:?} failed: {}", command.as_std(), String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

/// One that has just ended does not mind.
pub fn signal_all(pids: &[u32], signal: Signal) {
    pids.iter().for_each(|pid| _ = kill(Pid::from_raw(*pid as i32), signal));
}

impl Daemon {
    pub fn start(name: String, command: Command, logs: &std::path::Path) -> anyhow::Result<Self> {
        let mut daemon = Self { log: logs.join(format!("{name}.log")), name, command, child: None };
        daemon.start_again()?;
        Ok(daemon)
    }

    pub fn start_again(&mut self) -> anyhow::Result<()> {
        let log = File::options().create(true).append(true).open(&self.log)?;
        self.child = Some(self.command.stdout(log.try_clone()?).stderr(log).spawn().context(self.name.clone())?);
        Ok(())
    }

    pub fn pid(&self) -> Option<u32> {
        self.child.as_ref().map(Child::id)
    }

    pub fn children(&self) -> Vec<u32> {
        let threads = self.pid().and_then(|pid| fs::read_dir(format!("/proc/{pid}/task")).ok());
        let lists = threads
            .into_iter()
            .flatten()
            .flatten()
            .flat_map(|thread| fs::read_to_string(thread.path().join("children")));
        lists.flat_map(|list| list.split_whitespace().flat_map(str::parse).collect::<Vec<_>>()).collect()
    }

    pub fn signal(&self, signal: Signal) {
        signal_all(self.pid().as_slice(), signal);
    }

    pub fn kill(&mut self) -> anyhow::Result<()> {
        self.check()?;
        if let Some(mut child) = self.child.take() {
            child.kill().and_then(|()| child.wait())?;
        }
        Ok(())
    }

    /// Fails if it has ended by itself.
    pub fn check(&mut self) -> anyhow::Result<()> {
        let ended = self.child.as_mut().map(Child::try_wait).transpose()?.flatten();
        ensure!(ended.is_none(), "{} ended by itself: {ended:?}", self.name);
        Ok(())
    }

    pub fn lines_with(&self, text: &str) -> anyhow::Result<Vec<String>> {
        Ok(fs::read_to_string(&self.log)?.lines().filter(|line| line.contains(text)).map(str::to_owned).collect())
    }

    pub fn check_log(&self) -> anyhow::Result<()> {
        let panics = self.lines_with("panicked")?;
        ensure!(panics.is_empty(), "{}: {panics:?}", self.name);
        Ok(())
    }
}
