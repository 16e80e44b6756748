//! A job has no stdin. Data that is piped to `run` would be dropped, and the job would take that for an empty input.

use std::{
    fs::File,
    io::{self, IsTerminal},
    os::{fd::AsFd, unix::fs::FileTypeExt},
    time::Duration,
};

use rustix::event::{PollFd, PollFlags, poll};

/// Whether stdin holds data, which is not read. A pipe's writer gets `patience` to write or to close it.
pub fn has_data(patience: Duration) -> bool {
    let stdin = io::stdin();
    let file = stdin.as_fd().try_clone_to_owned().map(File::from).and_then(|file| file.metadata());
    if stdin.is_terminal() || file.is_ok_and(|file| file.is_dir() || file.file_type().is_char_device()) {
        return false;
    }
    let _ = poll(&mut [PollFd::new(&stdin, PollFlags::IN)], patience.try_into().ok().as_ref());
    rustix::io::ioctl_fionread(&stdin).is_ok_and(|bytes| bytes != 0)
}
