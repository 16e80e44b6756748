//! A short campaign of the fault harness: one fault of each kind.

use std::process::Command;

#[test]
fn every_invariant_holds_through_one_fault_of_each_kind() {
    // The time to recover is a figure for a release build on a quiet machine. Here it only has to end.
    let arguments = "campaign --seeds 1 --faults 21 --runs 0 --rate 8 --flow-within 90".split(' ');
    let output = Command::new(env!("CARGO_BIN_EXE_faults")).args(arguments).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && said.contains("Every invariant held through 21 faults"), "{said}");
}

#[test]
fn no_resource_is_made_twice_or_forgotten_through_one_fault_of_each_kind_in_an_apply() {
    let output = Command::new(env!("CARGO_BIN_EXE_faults")).args(["applies", "--faults", "5"]).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && said.contains("unasked through 5 faults"), "{said}");
}
