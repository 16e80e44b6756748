//! Finding the jobs that an earlier agent left.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::{fd::AsRawFd, unix::net::UnixStream},
    path::{Path, PathBuf},
    time::Duration,
};

use nix::{
    sys::{
        signal::Signal,
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::Pid,
};
use outrigger_proto::v1::Assignment;
use prost::Message;

use super::handle::{Process, Supervisor};
use crate::{
    standing::{DaemonTag, Entry},
    supervisor::{ENDED, Greeting, Identity, News, User, tree},
};

/// A supervisor that is silent for this long is stuck in the kernel.
const GREETING_TIMEOUT: Duration = Duration::from_secs(30);

/// What a job is, for the next agent, which may be of another release. One of the first three is given.
#[derive(Message)]
pub struct Tag {
    /// With neither its work nor its secrets.
    #[prost(message, optional, tag = 1)]
    pub attempt: Option<Assignment>,
    #[prost(message, optional)]
    pub fired: Option<Entry>,
    #[prost(message, optional)]
    pub daemon: Option<DaemonTag>,
    /// Beside an attempt that has folders: whose they are, unless they are the agent's own.
    #[prost(message, optional)]
    pub user: Option<User>,
}

enum Source {
    Socket(Identity, UnixStream),
    File(PathBuf, News),
}

pub struct Found {
    pub tag: Tag,
    pub greeting: Greeting,
    source: Source,
}

impl Found {
    fn new(greeting: Option<Greeting>, source: Source) -> Option<Self> {
        Some(Self { tag: Tag::decode(&*greeting.as_ref()?.tag).ok()?, greeting: greeting?, source })
    }

    /// On the runtime that is to use it.
    pub fn attach(self) -> io::Result<Supervisor> {
        match self.source {
            Source::Socket(identity, socket) => Supervisor::connected(Process::Adopted(identity), socket),
            Source::File(path, news) => Ok(Supervisor::gone(path, news)),
        }
    }
}

/// A socket's path may have only 107 bytes, so it is reached through the open directory.
fn greet(dir: &File, identity: &Identity) -> io::Result<(UnixStream, News)> {
    let mut socket = UnixStream::connect(format!("/proc/self/fd/{}/{identity}", dir.as_raw_fd()))?;
    identity.signal(Signal::SIGCONT);
    socket.set_read_timeout(Some(GREETING_TIMEOUT))?;
    let (mut length, mut message) = ([0; 4], Vec::new());
    socket.read_exact(&mut length)?;
    (&socket).take(u32::from_be_bytes(length).into()).read_to_end(&mut message)?;
    Ok((socket, News::decode(&*message)?))
}

fn names_in(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

/// What is named for another version of the link is left alone, and ends by itself.
pub fn find(dir: &Path) -> Vec<Found> {
    let (Ok(open), mut found) = (File::open(dir), Vec::new()) else { return Vec::new() };
    for identity in names_in(dir).iter().filter_map(|name| Identity::parse(name)) {
        match greet(&open, &identity) {
            Ok((socket, news)) => found.extend(Found::new(news.greeting, Source::Socket(identity, socket))),
            Err(_) => {
                // One that lives is exiting, is stuck, or belongs to the agent that this directory is a copy of.
                if identity.is_of_this_boot() && !identity.is_alive() {
                    tree::kill_old_session(identity.pid);
                }
                let _ = fs::remove_file(dir.join(identity.to_string()));
            }
        }
    }
    // These come last, since a supervisor that did not answer may have just left one.
    for path in names_in(dir)
        .iter()
        .filter(|name| name.strip_suffix(ENDED).and_then(Identity::parse).is_some())
        .map(|name| dir.join(name))
    {
        let news =
            fs::read(&path).ok().and_then(|bytes| News::decode(&*bytes).ok()).filter(|news| news.outcome.is_some());
        match news.and_then(|news| Found::new(news.greeting.clone(), Source::File(path.clone(), news))) {
            Some(left) => found.push(left),
            None => {
                tracing::error!(file = %path.display(), "the result of a job is damaged, and is lost");
                let _ = fs::remove_file(path);
            }
        }
    }
    found
}

/// An upgrade keeps the agent's pid, and so its supervisors stay its children. Nothing else would reap those.
pub async fn reap(mut children: Vec<Pid>) {
    while !children.is_empty() {
        children.retain(|child| waitpid(*child, Some(WaitPidFlag::WNOHANG)) == Ok(WaitStatus::StillAlive));
        tokio::time::sleep(Duration::from_secs(5)).await;
    }
}
