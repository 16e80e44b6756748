//! The fuzzer's first inputs, and each with which it has broken something.

#[path = "../../src/bin/fuzz/targets/mod.rs"]
mod targets;

use std::{fs, panic::catch_unwind, path::Path};

#[test]
fn no_kept_input_breaks_its_parser() {
    for (name, target) in targets::ALL {
        let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz").join(name);
        for file in dir.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
            assert!(catch_unwind(|| target(&fs::read(&file).unwrap())).is_ok(), "{}", file.display());
        }
    }
}
