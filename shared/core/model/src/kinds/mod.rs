//! The spec and status of each kind.
//!
//! Specs refuse unknown fields, since users write them. Statuses accept them, since a newer server writes those.

mod alert;
mod architecture;
mod architecture_status;
mod cluster;
mod daemon;
mod facts;
mod job;
mod machine;
mod model;
mod parameter;
mod placement;
mod plain;
mod provider;
mod remediation;
mod role;
mod rollout;
mod run;
mod run_status;
mod schedule;
mod step;
mod step_status;
mod upgrade;
mod workflow;

pub use alert::{AlertEvent, AlertRuleSpec, Target, TargetKind, target_url};
pub use architecture::{ArchitectureSpec, DeletionPolicy, ENGINE_HANDLERS, Engine, GateSpec, ModuleSpec, Source};
pub use architecture_status::{
    ArchitecturePhase, ArchitectureStatus, Change, ChangeAction, Class, Condition, Counts, Difference, Plan,
};
pub use cluster::{ClusterSpec, ClusterStatus, KubectlStatus, KubernetesKind, MirrorStatus, PrinterColumn, ServedKind};
pub use daemon::{DaemonHealth, DaemonPhase, DaemonSpec, DaemonStatus, DaemonUpdate};
pub use facts::{Disk, DiskUsage, Facts, Gpu, GpuUsage, Usage};
pub use machine::{
    MachinePhase, MachineSpec, MachineStatus, NodeEvent, NodeHeartbeat, NodeSpec, NodeStatus, SideState, WorkerStatus,
};
pub use model::{ModelSpec, ModelStatus, ModelTarget};
pub use parameter::{Parameter, ParameterType, ParameterValues, Parameters, scalar};
pub use placement::{OnMachine, PLACED_KINDS, Placement, Site, machines_named};
pub use plain::{ObjectSpec, ProjectSpec, SecretSpec, SecretStatus};
pub use provider::{Health, HostHeader, Models, ProviderPhase, ProviderSpec, ProviderStatus, Queue};
pub use remediation::{
    ArchitectureRef, DependencyKind, DependencySpec, Escalation, RemediationPolicySpec, Remedy, Tier, tolerate,
};
pub use role::{RoleBindingSpec, RoleSpec};
pub use rollout::{Offline, Progress, Rollout};
pub use run::{Concurrency, JobSpec, Retry, RunSpec, Step, Work, with_unix_lines};
pub use run_status::{Attempt, Phase, RunStatus, Stdout};
pub use schedule::{FiredBy, JobStatus, Missed, Overlap, Schedule};
pub use step::{Approval, MAX_ITEMS, OutputName, StepOf, When};
pub use step_status::{StepPhase, StepStatus};
pub use upgrade::{UpgradePhase, UpgradeSpec, UpgradeStatus};
pub use workflow::{Graph, UsedJob, WorkflowRun, WorkflowSpec, WorkflowStatus};

crate::kind::kinds! {
    Project(ProjectSpec),
    Cluster(ClusterSpec),
    Machine(MachineSpec),
    Job(JobSpec),
    Run(RunSpec),
    AlertRule(AlertRuleSpec),
    Provider(ProviderSpec),
    Object(ObjectSpec),
    Secret(SecretSpec),
    Architecture(ArchitectureSpec),
    RemediationPolicy(RemediationPolicySpec),
    Dependency(DependencySpec),
    Module(ModuleSpec),
    Gate(GateSpec),
    Daemon(DaemonSpec),
    Upgrade(UpgradeSpec),
    Role(RoleSpec),
    RoleBinding(RoleBindingSpec),
    Model(ModelSpec),
    Workflow(WorkflowSpec),
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A spec or a status as JSON text.
pub fn to_json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("specs and statuses have only string keys")
}
