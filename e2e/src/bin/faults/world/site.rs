//! A machine: an agent with a network, a small disk and a clock of its own, behind a firewall that lets nothing in.

use std::{
    cell::RefCell,
    fs::{self, File},
    io::{ErrorKind, Write},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, ensure};
use nix::sys::signal::Signal;
use outrigger_e2e::{outrigger, until};

use super::{
    CONNECTION_TIMEOUT,
    daemon::{Daemon, finish, shell, signal_all},
    network::Network,
};

pub const SLOTS: usize = 16;

pub struct Site {
    pub name: String,
    pub agent: RefCell<Daemon>,
    pub network: Network,
    disk: PathBuf,
    clock: PathBuf,
}

/// Has a program's wall clock follow a file.
fn on_clock(command: &mut Command, clock: &Path) -> anyhow::Result<()> {
    let mut libraries = fs::read_dir("/usr/lib")?.flatten().map(|dir| dir.path().join("faketime/libfaketimeMT.so.1"));
    command.env("LD_PRELOAD", libraries.find(|path| path.exists()).context("libfaketime is not installed")?);
    command
        .env("FAKETIME_TIMESTAMP_FILE", clock)
        .envs([("FAKETIME_CACHE_DURATION", "1"), ("FAKETIME_DONT_FAKE_MONOTONIC", "1")]);
    Ok(())
}

impl Site {
    pub async fn start(dir: &Path, number: usize, join_token: &str) -> anyhow::Result<Self> {
        let name = format!("site-{number}");
        let network = Network::start(&name, format!("10.0.1.{}", number + 1)).await?;
        let (disk, clock) = (dir.join(&name), dir.join(format!("{name}.clock")));
        fs::create_dir(&disk)?;
        fs::write(&clock, "+0")?;
        shell(&format!("mount -t tmpfs -o size=32m,mode=700 disk {}", shlex::try_quote(&disk.to_string_lossy())?))
            .await?;

        let mut agent = network.command();
        agent.arg(outrigger().get_program()).args([
            "agent",
            "--run-as=root",
            "--name",
            &name,
            "--connection-timeout",
            CONNECTION_TIMEOUT,
        ]);
        agent.arg(format!("--slots={SLOTS}")).arg("--dir").arg(&disk).env("OUTRIGGER_JOIN", join_token);
        on_clock(&mut agent, &clock)?;
        let agent = Daemon::start(name.clone(), agent, &dir.join("logs"))?.into();
        Ok(Self { name, agent, network, disk, clock })
    }

    /// Those that an earlier agent started are no children of this one. The name of each one's socket holds its pid.
    pub fn supervisors(&self) -> Vec<u32> {
        let sockets = fs::read_dir(self.disk.join("supervisors")).into_iter().flatten().flatten();
        let pids = sockets.filter_map(|socket| socket.file_name().to_str()?.split('.').nth(2)?.parse().ok());
        pids.chain(self.agent.borrow().children()).collect()
    }

    /// Kills all that runs on it. They are stopped first, so that none acts on the death of another.
    pub async fn cut_power(&self) -> anyhow::Result<()> {
        signal_all(&self.network.processes(), Signal::SIGSTOP);
        self.agent.borrow_mut().kill()?;
        until("all its processes are gone", async || {
            let left = self.network.processes();
            signal_all(&left, Signal::SIGKILL);
            left.is_empty()
        })
        .await;
        Ok(())
    }

    pub fn fill_disk(&self) -> anyhow::Result<()> {
        let mut ballast = File::create(self.disk.join("ballast"))?;
        loop {
            match ballast.write_all(&[0; 64 * 1024]) {
                Err(error) if error.kind() == ErrorKind::StorageFull => return Ok(()),
                written => written?,
            }
        }
    }

    pub fn free_disk(&self) -> anyhow::Result<()> {
        Ok(fs::remove_file(self.disk.join("ballast"))?)
    }

    pub async fn set_clock(&self, hours_ahead: i64) -> anyhow::Result<()> {
        outrigger_identity::files::write_private(&self.clock, format!("{hours_ahead:+}h"))?;
        let mut date = Command::new("date");
        on_clock(date.arg("+%s"), &self.clock)?;
        let ahead = finish(date).await?.trim().parse::<i64>()? - jiff::Timestamp::now().as_second();
        ensure!((ahead - 3600 * hours_ahead).abs() < 600, "the clock of {} was not set", self.name);
        Ok(())
    }
}
