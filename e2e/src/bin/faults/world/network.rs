//! A network namespace that can dial the server, behind a firewall that lets nothing in.

use std::{
    fs::{self, File},
    path::PathBuf,
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, ensure};
use nix::sched::{CloneFlags, setns};
use outrigger_e2e::{Process, processes_with};
use tokio::net::{TcpListener, TcpStream};

use super::{
    FRONT,
    daemon::{finish, shell},
};

const FIREWALL: &str = "add table inet site
add chain inet site wall { type filter hook input priority 0; policy drop; }
add rule inet site wall iif lo accept
add rule inet site wall ct state established accept";

pub struct Network {
    /// The namespace lasts as long as this does.
    holder: Process,
    address: String,
}

fn namespace_of(pid: u32) -> PathBuf {
    format!("/proc/{pid}/ns/net").into()
}

impl Network {
    /// `name` is that of its link, as the server sees it.
    pub async fn start(name: &str, address: String) -> anyhow::Result<Self> {
        let mut holder =
            Process::start(Command::new("unshare").args(["--net", "sh", "-c", "echo holding; exec sleep infinity"]));
        holder.printed("holding").await;
        let pid = holder.pid();
        shell(&format!(
            "ip link add {name} type veth peer name eth0 netns {pid}; ip address add {FRONT} dev {name}
             ip link set {name} up; ip route add {address} dev {name}
             nsenter --net=/proc/{pid}/ns/net sh -ec \"ip link set lo up; ip address add {address} dev eth0
             ip link set eth0 up; ip route add default via {FRONT} dev eth0 onlink; nft '{FIREWALL}'\""
        ))
        .await?;
        Ok(Self { holder, address })
    }

    /// Runs its arguments in this network, with no variable but `PATH`.
    pub fn command(&self) -> Command {
        let mut command = Command::new("nsenter");
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path))).stdin(Stdio::null());
        command.arg(format!("--net={}", namespace_of(self.holder.pid()).display()));
        command
    }

    /// Listens on all of its addresses, and shows that the firewall keeps others from that.
    pub async fn listen(&self, port: u16) -> anyhow::Result<TcpListener> {
        let namespace = File::open(namespace_of(self.holder.pid()))?;
        let bind = std::thread::spawn(move || {
            setns(namespace, CloneFlags::CLONE_NEWNET)?;
            std::net::TcpListener::bind(("0.0.0.0", port))
        });
        let listener = bind.join().ok().context("cannot enter a namespace")??;
        listener.set_nonblocking(true)?;
        let dialled =
            tokio::time::timeout(Duration::from_millis(200), TcpStream::connect((&*self.address, port))).await;
        ensure!(dialled.is_err(), "the firewall of {} answered: {dialled:?}", self.address);
        Ok(TcpListener::from_std(listener)?)
    }

    /// Its loopback goes on working.
    pub async fn cut_off(&self, is_cut_off: bool) -> anyhow::Result<()> {
        let rules = "add table inet cut
            add chain inet cut inward { type filter hook input priority -1; }
            add chain inet cut outward { type filter hook postrouting priority -1; }
            add rule inet cut inward iif eth0 drop
            add rule inet cut outward oif eth0 drop";
        let mut nft = self.command();
        nft.args(["nft", if is_cut_off { rules } else { "delete table inet cut" }]);
        finish(nft).await.map(drop)
    }

    /// All that run in it, but for its holder.
    pub fn processes(&self) -> Vec<u32> {
        let network = |pid: u32| fs::read_link(namespace_of(pid)).ok();
        let own = network(self.holder.pid());
        processes_with("").into_iter().filter(|pid| *pid != self.holder.pid() && network(*pid) == own).collect()
    }
}
