//! The fault harness, with a fault in each apply.

use std::process::Command;

#[test]
fn no_resource_is_made_twice_or_forgotten_through_one_fault_of_each_kind_in_an_apply() {
    let output = Command::new(env!("CARGO_BIN_EXE_faults")).args(["applies", "--faults", "5"]).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && said.contains("unasked through 5 faults"), "{said}");
}
