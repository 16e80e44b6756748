//! The names of runs.

use std::time::SystemTime;

use data_encoding::BASE32_DNSSEC;
use outrigger_identity::sha256;
use outrigger_model::names::check_name;
use uuid::Uuid;

/// Leaves room for a hyphen and the suffix in a name's 63 characters.
const PREFIX_LENGTH: usize = 46;

/// `JOB-SUFFIX`, or `r-SUFFIX`. With a key the suffix is its hash, and so the uniqueness of names is all that
/// idempotency takes. Without one it starts with the time, which keeps the index of names compact.
pub fn name(job: &str, key: &str) -> String {
    // It may come from a label, which need not be a name.
    let prefix =
        if check_name(job).is_err() { "r" } else { job.get(..PREFIX_LENGTH).unwrap_or(job).trim_end_matches('-') };
    let suffix = if key.is_empty() {
        let quarter_hours = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() / 900;
        let (high, low) = Uuid::new_v4().as_u64_pair();
        [&(quarter_hours as u16).to_be_bytes()[..], &(high ^ low).to_be_bytes()].concat()
    } else {
        sha256(format!("{job}\0{key}").as_bytes())[..10].to_vec()
    };
    format!("{prefix}-{}", BASE32_DNSSEC.encode(&suffix))
}

/// Of the run that a machine fires for a due time. The machine and control work it out alike, so it is recorded once.
pub fn fired(job: &str, machine_uid: &str, due_ms: i64) -> String {
    name(job, &format!("\0{machine_uid}\0{due_ms}"))
}

#[cfg(test)]
mod tests {

    use super::*;

    #[test]
    fn only_the_same_key_gives_the_same_name() {
        assert_eq!(name("backup", "monday"), name("backup", "monday"));
        assert_ne!(name("backup", "monday"), name("backup", "tuesday"));
        assert_ne!(name("", ""), name("", ""));
    }

    #[test]
    fn a_long_jobs_runs_have_valid_names_of_their_own() {
        let long = |end: &str| format!("{}-{}{end}", "a".repeat(45), "b".repeat(16));
        assert_eq!(check_name(&name(&long("1"), "")), Ok(()));
        assert_ne!(name(&long("1"), "key"), name(&long("2"), "key"));
    }
}
