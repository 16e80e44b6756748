//! libFuzzer, on the target that `FUZZ_TARGET` names. `scripts/fuzz` builds and runs it.
#![no_main]

mod targets;

use std::sync::LazyLock;

static TARGET: LazyLock<targets::Target> = LazyLock::new(|| {
    // libFuzzer's hook would also abort on a panic that the code catches.
    drop(std::panic::take_hook());
    let wanted = std::env::var("FUZZ_TARGET").unwrap_or_default();
    targets::ALL.iter().find(|(name, _)| *name == wanted).expect("FUZZ_TARGET names a folder of e2e/fuzz").1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));
