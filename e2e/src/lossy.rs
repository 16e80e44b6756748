//! A link of 100 Mbit/s with a round trip of 50 ms, which drops one packet in a hundred each way. TCP runs over it
//! from end to end: it is two TUN devices in two namespaces, and threads that pass packets between them.

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, Read, Write},
    os::fd::AsRawFd,
    process::{Command, Stdio},
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use nix::unistd::geteuid;
use rand::{RngExt, SeedableRng, rngs::StdRng};

use crate::Process;

const ONE_WAY: Duration = Duration::from_millis(25);
const A_BYTE: Duration = Duration::from_nanos(80);
/// How long a packet may wait for the link: one round trip.
const QUEUE: Duration = Duration::from_millis(50);
const INSIDE: &str = "E2E_HAS_OWN_NETWORK";

/// This program again, with these arguments, in a network namespace that has only loopback. Absent if this is that one.
pub fn in_own_network(arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Option<Command> {
    let mut command = Command::new("unshare");
    if !geteuid().is_root() {
        command.args(["--map-current-user", "--keep-caps"]);
    }
    command.env(INSIDE, "1").env("PATH", std::env::var("PATH").expect("a PATH") + ":/usr/sbin");
    command.args(["--net", "sh", "-c", r#"ip link set lo up && exec "$@""#, "sh"]);
    command.arg(std::env::current_exe().expect("this program")).args(arguments);
    std::env::var_os(INSIDE).is_none().then_some(command)
}

#[allow(unsafe_code)]
fn device(name: &str) -> io::Result<File> {
    let file = File::options().read(true).write(true).open("/dev/net/tun")?;
    let mut ifr_name = [0; libc::IFNAMSIZ];
    ifr_name.iter_mut().zip(name.bytes()).for_each(|(place, letter)| *place = letter as libc::c_char);
    // SAFETY: zeroes are a valid `ifreq`, which is what TUNSETIFF takes, and it outlives the call.
    let result = unsafe {
        let mut request = libc::ifreq { ifr_name, ..std::mem::zeroed() };
        request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as libc::c_short;
        libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &raw mut request)
    };
    if result == 0 { Ok(file) } else { Err(io::Error::last_os_error()) }
}

fn pass(from: Arc<File>, to: Arc<File>, lost_percent: Arc<AtomicU32>, seed: u64) {
    let (send, under_way) = mpsc::channel::<(Instant, Vec<u8>)>();
    thread::spawn(move || {
        let (mut packet, mut free_at, mut random) = ([0; 2048], Instant::now(), StdRng::seed_from_u64(seed));
        while let Ok(bytes) = (&*from).read(&mut packet) {
            let now = Instant::now();
            if free_at <= now + QUEUE && !random.random_ratio(lost_percent.load(Relaxed), 100) {
                free_at = free_at.max(now) + A_BYTE * bytes as u32;
                let _ = send.send((free_at + ONE_WAY, packet[..bytes].to_vec()));
            }
        }
    });
    thread::spawn(move || {
        for (due, packet) in under_way {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            let _ = (&*to).write(&packet);
        }
    });
}

/// From this process's network to a far one. There, 127.0.0.1 is this side's, and 127.0.0.2 is its own.
pub struct LossyLink {
    holder: Process,
    lost_percent: Arc<AtomicU32>,
}

impl LossyLink {
    pub const FAR_LOOPBACK: &str = "127.0.0.2";

    /// Only under [`in_own_network`].
    pub async fn start() -> Self {
        assert!(std::env::var_os(INSIDE).is_some(), "this would change the machine's own network");
        // cat ends with its pipe, so also when this process is killed.
        let hold = ["--net", "sh", "-c", "echo holding; exec cat"];
        let mut holder = Process::start(Command::new("unshare").args(hold).stdin(Stdio::piped()));
        holder.printed("holding").await;
        let [near, far] = ["near", "far"].map(|name| Arc::new(device(name).expect("a TUN device")));
        let link = Self { holder, lost_percent: Arc::new(1.into()) };
        let up = |name: &str, address: &str| {
            format!(
                "ip link set lo up; ip address add {address} dev {name}; ip link set {name} txqueuelen 10000 up
                 echo 1 >/proc/sys/net/ipv4/conf/all/route_localnet; nft add table link"
            )
        };
        let near_rules =
            "nft 'add chain link in { type nat hook prerouting priority -100; iif near dnat to 127.0.0.1; }'";
        let far_rules =
            "nft 'add chain link out { type nat hook output priority -100; ip daddr 127.0.0.1 dnat to 10.77.0.1; }
                              add chain link away { type nat hook postrouting priority 100; oif far masquerade; }'";
        let pid = link.holder.pid();
        link.configure([
            format!("ip link set far netns {pid}; {}; {near_rules}", up("near", "10.77.0.1")),
            format!("{}; {far_rules}", up("far", "10.77.0.2")),
        ])
        .await;
        link.allow_bbr(true).await;
        pass(near.clone(), far.clone(), link.lost_percent.clone(), 1);
        pass(far, near, link.lost_percent.clone(), 2);
        link
    }

    async fn configure(&self, [near, far]: [String; 2]) {
        Process::start(Command::new("sh").args(["-ec", &near])).finish().await.ok();
        Process::start(&mut self.far(Command::new("sh").args(["-ec", &far]))).finish().await.ok();
    }

    /// CUBIC is the default on both sides. This says whether a new connection may choose another.
    pub async fn allow_bbr(&self, is_allowed: bool) {
        let cubic = if is_allowed { "congctl cubic" } else { "congctl lock cubic" };
        let routes = |(name, other)| {
            format!(
                "ip route replace {other} dev {name} {cubic}
                 ip route replace table local local 127.0.0.1 dev lo {cubic}"
            )
        };
        self.configure([("near", "10.77.0.2"), ("far", "10.77.0.1")].map(routes)).await;
    }

    pub fn lose(&self, percent: u32) {
        self.lost_percent.store(percent, Relaxed);
    }

    /// The same command, on the far side.
    pub fn far(&self, command: &Command) -> Command {
        let mut far = Command::new("nsenter");
        far.env_clear().env("PATH", std::env::var_os("PATH").unwrap_or_default()).stdin(Stdio::null());
        far.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        far.args(["--target", &self.holder.pid().to_string(), "--net"])
            .arg(command.get_program())
            .args(command.get_args());
        far
    }
}
