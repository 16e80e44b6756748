//! Lists the files of `functions/` for `migrate`.

use std::{env, fs, io, path::Path};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=functions");
    let mut entries = Vec::new();
    for file in fs::read_dir("functions")? {
        let path = file?.path().canonicalize()?;
        if path.extension().is_some_and(|extension| extension == "sql") {
            entries.push(format!("({:?}, include_str!({path:?}))", path.file_stem().unwrap_or_default()));
        }
    }
    entries.sort();
    let out = env::var_os("OUT_DIR").ok_or(io::ErrorKind::NotFound)?;
    fs::write(Path::new(&out).join("functions.rs"), format!("&[{}]", entries.join(",")))
}
