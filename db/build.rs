//! Lists the files of `migrations/` and `functions/` for `migrate`, and fails the build if `grants.rs` forgets one's object.

use std::{env, fs, io, path::Path};

/// Writes a Rust list of a folder's SQL files, and gives the name and the text of each.
fn list(folder: &str) -> io::Result<Vec<(String, String)>> {
    println!("cargo::rerun-if-changed={folder}");
    let mut paths = fs::read_dir(folder)?.map(|file| file?.path().canonicalize()).collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "sql"));
    paths.sort_by_key(|path| path.with_extension(""));
    let name = |path: &Path| path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    let entries: Vec<_> = paths.iter().map(|path| format!("({:?}, include_str!({path:?}))", name(path))).collect();
    let out = env::var_os("OUT_DIR").ok_or(io::ErrorKind::NotFound)?;
    fs::write(Path::new(&out).join(format!("{folder}.rs")), format!("&[{}]", entries.join(",")))?;
    paths.iter().map(|path| Ok((name(path), fs::read_to_string(path)?))).collect()
}

/// The tables that the migrations leave.
fn tables(migrations: &[(String, String)]) -> Vec<&str> {
    let mut tables = Vec::new();
    for line in migrations.iter().flat_map(|(_, sql)| sql.lines()) {
        if let Some(rest) = line.strip_prefix("CREATE TABLE ") {
            tables.extend(rest.trim_start_matches("IF NOT EXISTS ").split([' ', '(']).next());
        } else if let Some(rest) = line.strip_prefix("DROP TABLE ") {
            tables.retain(|table| !rest.split([' ', ',', ';']).any(|dropped| dropped == *table));
        }
    }
    tables
}

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=src/grants.rs");
    let grants = fs::read_to_string("src/grants.rs")?;
    let migrations = list("migrations")?;
    for (version, (name, _)) in (1..).zip(&migrations) {
        if !name.starts_with(&format!("{version:04}_")) {
            println!("cargo::error=migration {name} must be number {version:04}");
        }
    }
    for table in tables(&migrations).into_iter().filter(|table| !grants.contains(&format!("(\"{table}\","))) {
        println!("cargo::error=db/src/grants.rs does not say who may use the table {table}");
    }
    for (function, _) in list("functions")?.iter().filter(|(name, _)| !grants.contains(&format!("\"{name}("))) {
        println!("cargo::error=db/src/grants.rs does not say who may call the function {function}");
    }
    Ok(())
}
