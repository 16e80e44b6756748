//! Looking at the machine.

use std::{collections::HashSet, net::IpAddr, process::Stdio, time::Duration};

use outrigger_model::kinds::{Disk, DiskUsage, Facts, Gpu, GpuUsage, Usage};
use sysinfo::{DiskRefreshKind, Disks, Networks, System};

/// Of disks, of addresses and of GPUs.
const MOST: usize = 32;
const GPU_TIMEOUT: Duration = Duration::from_secs(10);
const MIB: u64 = 1024 * 1024;

#[derive(Clone, Default)]
pub struct Sample {
    pub facts: Facts,
    pub usage: Usage,
}

/// A file system is listed once, by its shortest mount. Those of containers and of single files are left out.
fn disks(before: &[Disk]) -> Vec<(Disk, DiskUsage)> {
    let listed = Disks::new_with_refreshed_list_specifics(DiskRefreshKind::nothing().with_storage());
    let mut all = listed.map(Vec::from).unwrap_or_default();
    all.sort_by_key(|disk| (disk.mount_point().as_os_str().len(), disk.mount_point().to_owned()));
    let mut seen = HashSet::new();
    all.retain(|disk| {
        let (mount, is_of_container) =
            (disk.mount_point(), disk.file_system() == "overlay" && disk.mount_point() != "/");
        let counts =
            !disk.is_read_only() && disk.total_space() > 0 && mount.as_os_str().len() <= 200 && !is_of_container;
        counts && mount.is_dir() && seen.insert((disk.name().to_owned(), disk.total_space()))
    });
    let describe = |disk: &sysinfo::Disk| {
        let (mut fact, mut usage) = (Disk::default(), DiskUsage::default());
        (usage.mount, usage.total_bytes) = (disk.mount_point().to_string_lossy().into(), disk.total_space());
        usage.available_bytes = disk.available_space();
        (fact.mount, fact.file_system) = (usage.mount.clone(), disk.file_system().to_string_lossy().into());
        // The size of a ZFS dataset moves with its neighbours' use, and each change of a fact enters the feed.
        let is_close = |old: &&Disk| {
            old.mount == fact.mount && old.total_bytes.abs_diff(usage.total_bytes) < usage.total_bytes / 20
        };
        fact.total_bytes = before.iter().find(is_close).map_or(usage.total_bytes, |old| old.total_bytes);
        // As df counts: what is kept for root is neither used nor available.
        if let Ok(space) = nix::sys::statvfs::statvfs(disk.mount_point()) {
            let reserved = space.blocks_free().saturating_sub(space.blocks_available()) * space.fragment_size();
            usage.total_bytes = usage.total_bytes.saturating_sub(reserved);
        }
        (fact, usage)
    };
    all.iter().take(MOST).map(describe).collect()
}

fn addresses() -> Vec<String> {
    let is_local = |address: &IpAddr| match address {
        IpAddr::V4(address) => address.is_loopback() || address.is_link_local(),
        IpAddr::V6(address) => address.is_loopback() || address.is_unicast_link_local(),
    };
    let networks = Networks::new_with_refreshed_list();
    let all = networks
        .iter()
        .flat_map(|all| all.values())
        .flat_map(|network| network.ip_networks())
        .map(|network| network.addr);
    let sorted: std::collections::BTreeSet<_> = all.filter(|address| !is_local(address)).collect();
    sorted.iter().take(MOST).map(ToString::to_string).collect()
}

/// A figure that a GPU lacks is `[N/A]`, and counts as 0. A name may hold commas.
fn parse_gpu(line: &str) -> Option<(Gpu, GpuUsage)> {
    let [percent, used, total, name] = line.rsplitn(4, ',').map(str::trim).collect::<Vec<_>>()[..] else { return None };
    let (mut gpu, mut usage, bytes) =
        (Gpu::default(), GpuUsage::default(), |mib: &str| mib.parse().unwrap_or(0_u64).saturating_mul(MIB));
    (gpu.name, gpu.memory_bytes) =
        (name.chars().filter(|letter| !letter.is_control()).take(100).collect(), bytes(total));
    (usage.percent, usage.memory_used_bytes) = (percent.parse().unwrap_or(0), bytes(used));
    Some((gpu, usage))
}

async fn gpus() -> Vec<(Gpu, GpuUsage)> {
    let mut command = tokio::process::Command::new("nvidia-smi");
    command.args(["--query-gpu=name,memory.total,memory.used,utilization.gpu", "--format=csv,noheader,nounits"]);
    match tokio::time::timeout(GPU_TIMEOUT, command.stdin(Stdio::null()).kill_on_drop(true).output()).await {
        Ok(Ok(output)) if output.status.success() => {
            String::from_utf8_lossy(&output.stdout).lines().filter_map(parse_gpu).take(MOST).collect()
        }
        _ => Vec::new(),
    }
}

/// The use of the CPUs is counted from one look to the next.
#[derive(Default)]
pub struct Sampler {
    system: Option<System>,
    last: Sample,
}

impl Sampler {
    fn look(&mut self) {
        let Sample { facts, usage } = &mut self.last;
        facts.os = System::long_os_version().unwrap_or_default();
        facts.kernel = System::kernel_version().unwrap_or_default();
        facts.arch = System::cpu_arch();
        facts.addresses = addresses();
        facts.booted_at =
            facts.booted_at.or_else(|| jiff::Timestamp::from_second(System::boot_time().ok()? as i64).ok());
        (facts.disks, usage.disks) = disks(&facts.disks).into_iter().unzip();
        usage.load = System::load_average().map(|load| vec![load.one, load.five, load.fifteen]).unwrap_or_default();
        self.system = self.system.take().or_else(|| System::new().ok());
        if let Some(system) = &mut self.system {
            system.refresh_memory();
            system.refresh_cpu_usage();
            (facts.cpus, facts.memory_bytes) = (system.cpus().len() as u32, system.total_memory());
            usage.cpu_percent = system.global_cpu_usage().round() as u32;
            usage.memory_used_bytes = system.total_memory().saturating_sub(system.available_memory());
        }
    }

    /// On another thread, since a file system may hang.
    pub async fn sample(&mut self) -> Sample {
        let mut own = std::mem::take(self);
        let look = tokio::task::spawn_blocking(move || {
            own.look();
            own
        });
        *self = look.await.unwrap_or_default();
        (self.last.facts.gpus, self.last.usage.gpus) = gpus().await.into_iter().unzip();
        self.last.clone()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_gpu_is_read_with_or_without_its_figures() {
        let read = |line| super::parse_gpu(line).map(|(gpu, usage)| (gpu.name, gpu.memory_bytes >> 20, usage.percent));
        assert_eq!(read("NVIDIA A100, PCIe, 81920, 512, 97"), Some(("NVIDIA A100, PCIe".into(), 81_920, 97)));
        assert_eq!(read("NVIDIA GB10, [N/A], [N/A], [Not Supported]"), Some(("NVIDIA GB10".into(), 0, 0)));
        assert_eq!(read("No devices were found"), None);
    }
}
