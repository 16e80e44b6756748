//! A short campaign of the fault harness: one fault of each kind.
//!
//! It is a program of its own so that it runs alone. Its eighteen processes need both cores of a small machine, and beside
//! other tests their work piles up faster than it is done, fault or no fault.

use std::process::Command;

#[test]
fn every_invariant_holds_through_one_fault_of_each_kind() {
    // The time to recover is a figure for a release build on a quiet machine. Here it only has to end.
    let arguments = "campaign --seeds 1 --faults 24 --runs 0 --rate 8 --flow-within 90".split(' ');
    let output = Command::new(env!("CARGO_BIN_EXE_faults")).args(arguments).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && said.contains("Every invariant held through 24 faults"), "{said}");
}
