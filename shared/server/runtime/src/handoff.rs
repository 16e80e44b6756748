//! Passing an accepted connection to another process, over a Unix socket. The service then holds the caller's own
//! connection: it sees the real address, and no process copies the bytes.

use std::{
    fs::{self, Permissions},
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::fs::PermissionsExt,
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{Mode, OFlags},
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
        recvmsg, sendmsg,
    },
};
use tokio::{
    io::Interest,
    net::{TcpStream, UnixListener, UnixStream},
};

const SPACE: usize = rustix::cmsg_space!(ScmRights(1));

/// A socket's address holds only 107 bytes, so this names it through its open directory.
fn shortened(socket: &Path) -> io::Result<(OwnedFd, PathBuf)> {
    let dir = rustix::fs::open(socket.with_file_name("."), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let path = Path::new("/proc/self/fd").join(dir.as_raw_fd().to_string());
    Ok((dir, path.join(socket.file_name().unwrap_or_default())))
}

/// Anyone may connect, as anyone may to the service's port.
pub fn listen(socket: &Path) -> io::Result<UnixListener> {
    let (_dir, path) = shortened(socket)?;
    let _ = fs::remove_file(&path);
    let listener = UnixListener::bind(&path)?;
    fs::set_permissions(&path, Permissions::from_mode(0o666))?;
    Ok(listener)
}

pub async fn send(connection: &TcpStream, socket: &Path) -> io::Result<()> {
    let (_dir, path) = shortened(socket)?;
    let channel = UnixStream::connect(path).await?;
    let send = || {
        let (mut space, descriptors) = ([MaybeUninit::uninit(); SPACE], [connection.as_fd()]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        Ok(sendmsg(&channel, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?)
    };
    channel.async_io(Interest::WRITABLE, send).await.map(drop)
}

pub async fn receive(channel: UnixStream) -> io::Result<TcpStream> {
    let receive = || {
        let mut space = [MaybeUninit::uninit(); SPACE];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        recvmsg(&channel, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let found = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        found.ok_or_else(|| io::Error::other("no connection came with it"))
    };
    let connection = std::net::TcpStream::from(channel.async_io(Interest::READABLE, receive).await?);
    connection.set_nonblocking(true)?;
    TcpStream::from_std(connection)
}
