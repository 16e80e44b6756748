//! The two ends of `cp`. Each runs on the CLI's machine or, as the chosen user, on another; the CLI passes their steps on.
//! Neither trusts the other. This crate is not public.
//!
//! The sender lists what it has. The receiver says which parts it holds already, with their digests. The sender then sends
//! the rest of each file, and the digest of the whole.

mod folder;
mod receive;
mod replace;
mod send;
mod wire;

use std::{
    ffi::OsStr,
    io::{self, Read},
    os::unix::ffi::OsStrExt,
    path::Path,
};

pub use folder::Folder;
/// For the fuzzer.
pub use receive::read_list;
pub use wire::{Attributes, Begin, Entry, EntryKind, Have, MAX_STEP_BYTES, Pipes, Source, Step, Target, Wire};

/// Notes whether either end has left something out.
struct Observed<'a, W> {
    wire: &'a mut W,
    is_whole: bool,
}

impl<W: Wire> Wire for Observed<'_, W> {
    fn send(&mut self, step: Step) -> io::Result<()> {
        self.is_whole &= !matches!(step, Step::LeftOut(_));
        self.wire.send(step)
    }

    fn next(&mut self) -> io::Result<Step> {
        self.wire.next().inspect(|step| self.is_whole &= !matches!(step, Step::LeftOut(_)))
    }
}

/// Does the work of one end. Its first step says which. It fails unless all was copied.
pub fn serve(wire: &mut impl Wire) -> io::Result<()> {
    let mut wire = Observed { wire, is_whole: true };
    let result = match wire.next()? {
        Step::Send(source) => send::send(&mut wire, &source),
        Step::Receive(target) => receive::receive(&mut wire, &target),
        _ => Err(out_of_turn()),
    };
    result.inspect_err(|error| _ = wire.send(Step::Failed(error.to_string())))?;
    if wire.is_whole { Ok(()) } else { Err(io::Error::other("not everything was copied")) }
}

/// The name that a source has in a target that is a directory. It is empty for one such as `dir/.`, whose contents go there.
pub fn name_of(source: &[u8]) -> &[u8] {
    Some(folder::split(source).1).filter(|name| folder::is_name(name)).unwrap_or_default()
}

fn out_of_turn() -> io::Error {
    io::Error::other("the other end does not keep to the protocol of cp")
}

fn path_of(bytes: &[u8]) -> &Path {
    OsStr::from_bytes(bytes).as_ref()
}

fn about<E: Into<io::Error>>(path: &Path) -> impl Fn(E) -> io::Error {
    move |error| {
        let error = error.into();
        io::Error::new(error.kind(), format!("{}: {error}", path.display()))
    }
}

/// Of the next `bytes` of a file, or of as many as it has.
fn hash(file: impl Read, bytes: u64) -> io::Result<Box<blake3::Hasher>> {
    let mut hasher = Box::new(blake3::Hasher::new());
    hasher.update_reader(file.take(bytes))?;
    Ok(hasher)
}

#[cfg(test)]
mod tests;
