//! What a machine says of itself. Facts seldom change, and enter the feed; usage does not.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct Facts {
    pub os: String,
    pub kernel: String,
    /// As `uname -m` says it.
    pub arch: String,
    pub cpus: u32,
    pub memory_bytes: u64,
    /// Those that are local and can be written to.
    pub disks: Vec<Disk>,
    /// All but the loopback and link-local ones.
    pub addresses: Vec<String>,
    /// Those that `nvidia-smi` lists.
    pub gpus: Vec<Gpu>,
    #[schemars(with = "Option<String>")]
    pub booted_at: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct Disk {
    pub mount: String,
    pub file_system: String,
    pub total_bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct Gpu {
    pub name: String,
    pub memory_bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct Usage {
    /// When control got this.
    #[schemars(with = "Option<String>")]
    pub at: Option<Timestamp>,
    /// The averages of 1, 5 and 15 minutes.
    pub load: Vec<f64>,
    /// Of all its CPUs, since its last report.
    pub cpu_percent: u32,
    pub memory_used_bytes: u64,
    pub disks: Vec<DiskUsage>,
    /// In the order of `facts.gpus`.
    pub gpus: Vec<GpuUsage>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct DiskUsage {
    pub mount: String,
    /// Without what is kept for root, so that its percentage is that of `df`.
    pub total_bytes: u64,
    /// For users other than root.
    pub available_bytes: u64,
}

impl DiskUsage {
    /// How much of it is not available.
    pub fn percent(&self) -> u32 {
        let used = u128::from(self.total_bytes.saturating_sub(self.available_bytes));
        (used * 100).checked_div(self.total_bytes.into()).unwrap_or_default() as u32
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct GpuUsage {
    pub percent: u32,
    pub memory_used_bytes: u64,
}
