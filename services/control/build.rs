//! `rust-embed` notices a changed file of the console, but not a new one.

fn main() {
    println!("cargo::rerun-if-changed=console");
}
