//! Workflows. A run of one owns a run for each step, and `decide` says what comes next.

mod decide;
mod drive;
mod kind;
mod outputs;
mod start;
mod step_runs;

pub use decide::{doubt, kept_by_retry, undone};
pub use drive::start as drive;
pub use outputs::values_of;
pub use start::{own_labels, powers, run_of};
