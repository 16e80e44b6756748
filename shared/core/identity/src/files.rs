//! Writing keys and state, so that a crash leaves the old file or the new one.

use std::{
    fs::{DirBuilder, File},
    io::{self, BufRead, Write},
    os::unix::fs::DirBuilderExt,
    path::Path,
};

/// Makes a directory, and any missing parents, that only the owner can enter.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(naming(path))
}

/// Replaces a file, atomically and durably, with one that only the owner can read.
pub fn write_private(path: &Path, contents: impl AsRef<[u8]>) -> io::Result<()> {
    let dir = path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let write = || {
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        file.write_all(contents.as_ref())?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        File::open(dir)?.sync_all()
    };
    write().map_err(naming(path))
}

/// As `sha256_hex`, without holding the whole file in memory.
pub fn digest(path: &Path) -> io::Result<String> {
    let mut file = io::BufReader::with_capacity(64 * 1024, File::open(path).map_err(naming(path))?);
    let mut hash = ring::digest::Context::new(&ring::digest::SHA256);
    loop {
        let part = file.fill_buf().map_err(naming(path))?;
        let length = part.len();
        if length == 0 {
            return Ok(data_encoding::HEXLOWER.encode(hash.finish().as_ref()));
        }
        hash.update(part);
        file.consume(length);
    }
}

/// Reads a text file, however it was saved. An error names it.
pub fn read(path: &Path) -> io::Result<String> {
    outrigger_text::read(path).map_err(naming(path))
}

/// Reads a file, after writing it if it is not there.
pub fn read_or_create(path: &Path, make: impl FnOnce() -> String) -> io::Result<String> {
    if !path.try_exists().map_err(naming(path))? {
        write_private(path, make())?;
    }
    read(path)
}

/// For `map_err`: puts the path into an error.
pub fn naming(path: &Path) -> impl Fn(io::Error) -> io::Error + '_ {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
