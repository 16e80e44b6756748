//! A machine: an agent with a network, a small disk and a clock of its own, behind a firewall that lets nothing in.

use std::{
    cell::RefCell,
    fs::{self, File},
    io::{ErrorKind, Write},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, ensure};
use nix::{
    sched::{CloneFlags, setns},
    sys::signal::Signal,
};
use outrigger_e2e::{Process, outrigger, processes_with, until};
use tokio::net::{TcpListener, TcpStream};

use super::{
    CONNECTION_TIMEOUT, FRONT,
    daemon::{Daemon, finish, shell, signal_all},
};

pub const SLOTS: usize = 16;
const FIREWALL: &str = "add table inet site
add chain inet site wall { type filter hook input priority 0; policy drop; }
add rule inet site wall iif lo accept
add rule inet site wall ct state established accept";

pub struct Site {
    pub name: String,
    pub agent: RefCell<Daemon>,
    /// The namespace lasts as long as this does.
    holder: Process,
    address: String,
    disk: PathBuf,
    clock: PathBuf,
}

fn within(holder: &Process) -> Command {
    let mut command = Command::new("nsenter");
    command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path))).stdin(Stdio::null());
    command.arg(format!("--net=/proc/{}/ns/net", holder.pid()));
    command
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
        let mut holder =
            Process::start(Command::new("unshare").args(["--net", "sh", "-c", "echo holding; exec sleep infinity"]));
        holder.printed("holding").await;
        let (name, address, pid) = (format!("site-{number}"), format!("10.0.1.{}", number + 1), holder.pid());
        let (disk, clock) = (dir.join(&name), dir.join(format!("{name}.clock")));
        fs::create_dir(&disk)?;
        fs::write(&clock, "+0")?;
        shell(&format!(
            "ip link add {name} type veth peer name eth0 netns {pid}; ip address add {FRONT} dev {name}
             ip link set {name} up; ip route add {address} dev {name}
             nsenter --net=/proc/{pid}/ns/net sh -ec \"ip link set lo up; ip address add {address} dev eth0
             ip link set eth0 up; ip route add default via {FRONT} dev eth0 onlink; nft '{FIREWALL}'\"
             mount -t tmpfs -o size=32m,mode=700 disk {}",
            shlex::try_quote(&disk.to_string_lossy())?
        ))
        .await?;

        let mut agent = within(&holder);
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
        Ok(Self { name, agent, holder, address, disk, clock })
    }

    /// Listens on all of the machine's addresses, and shows that the firewall keeps others from that.
    pub async fn listen(&self, port: u16) -> anyhow::Result<TcpListener> {
        let namespace = File::open(format!("/proc/{}/ns/net", self.holder.pid()))?;
        let bind = std::thread::spawn(move || {
            setns(namespace, CloneFlags::CLONE_NEWNET)?;
            std::net::TcpListener::bind(("0.0.0.0", port))
        });
        let listener = bind.join().ok().context("cannot enter a namespace")??;
        listener.set_nonblocking(true)?;
        let dialled =
            tokio::time::timeout(Duration::from_millis(200), TcpStream::connect((&*self.address, port))).await;
        ensure!(dialled.is_err(), "the firewall of {} answered: {dialled:?}", self.name);
        Ok(TcpListener::from_std(listener)?)
    }

    pub async fn cut_off(&self, is_cut_off: bool) -> anyhow::Result<()> {
        let rules = "add table inet cut
            add chain inet cut inward { type filter hook input priority -1; }
            add chain inet cut outward { type filter hook postrouting priority -1; }
            add rule inet cut inward iif eth0 drop
            add rule inet cut outward oif eth0 drop";
        let mut nft = within(&self.holder);
        nft.args(["nft", if is_cut_off { rules } else { "delete table inet cut" }]);
        finish(nft).await.map(drop)
    }

    /// Those that an earlier agent started are no children of this one. The name of each one's socket holds its pid.
    pub fn supervisors(&self) -> Vec<u32> {
        let sockets = fs::read_dir(self.disk.join("supervisors")).into_iter().flatten().flatten();
        let pids = sockets.filter_map(|socket| socket.file_name().to_str()?.split('.').nth(2)?.parse().ok());
        pids.chain(self.agent.borrow().children()).collect()
    }

    /// Kills all that runs on it. They are stopped first, so that none acts on the death of another.
    pub async fn cut_power(&self) -> anyhow::Result<()> {
        let network = |pid: u32| fs::read_link(format!("/proc/{pid}/ns/net")).ok();
        let own = network(self.holder.pid());
        let all = || -> Vec<_> {
            processes_with("").into_iter().filter(|pid| *pid != self.holder.pid() && network(*pid) == own).collect()
        };
        signal_all(&all(), Signal::SIGSTOP);
        self.agent.borrow_mut().kill()?;
        until("all its processes are gone", async || {
            let left = all();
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
