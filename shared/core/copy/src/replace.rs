//! What a file keeps of the one whose place it takes. Nobody gains access to a path by a copy.

use std::{
    fs::{File, Metadata},
    io,
    os::{
        fd::AsRawFd,
        unix::fs::{MetadataExt, fchown},
    },
};

use rustix::fs::{self, Access, AtFlags, OFlags, XattrFlags};

use crate::{Attributes, folder::Folder};

/// The most that Linux allows for a list of attributes, and for each.
const XATTR_BYTES: usize = 64 * 1024;
const ACL: &[u8] = b"system.posix_acl_access";

/// A directory's rights allow the rename, but whoever may not write to another user's file must not replace it.
pub fn check_writable(folder: &Folder, name: &[u8], old: &Metadata) -> io::Result<()> {
    if old.uid() == rustix::process::geteuid().as_raw() {
        return Ok(());
    }
    Ok(fs::accessat(&folder.0, name, Access::WRITE_OK, AtFlags::empty())?)
}

/// The source's mode, less what the group and others did not have. Whoever could read it may run it.
pub fn narrowed(source: &Attributes, old: &Metadata) -> Attributes {
    let allowed = 0o700 | old.mode() | (old.mode() & 0o044) >> 2;
    Attributes { mode: source.mode & allowed, ..*source }
}

/// A directory that is there keeps all but its owner's bits.
pub fn merged(source: &Attributes, old: &Metadata) -> Attributes {
    Attributes { mode: source.mode & 0o700 | old.mode() & 0o7077, ..*source }
}

/// Gives `new` the owner, the ACL and the labels of the file that has this name.
pub fn inherit(new: &File, folder: &Folder, name: &[u8], old: &Metadata) -> io::Result<()> {
    // By this path it need not be readable.
    let held = folder.file(name, OFlags::PATH)?;
    let path = format!("/proc/self/fd/{}", held.as_raw_fd());
    let (mut names, mut value) = (vec![0; XATTR_BYTES], vec![0; XATTR_BYTES]);
    let listed = fs::listxattr(&path, &mut names[..]).unwrap_or(0);
    // The directory may have given it one that the old file did not have.
    let _ = fs::fremovexattr(new, ACL);
    for key in names[..listed].split(|byte| *byte == 0) {
        if key == ACL || key == b"security.selinux" || key.starts_with(b"user.") {
            let copied = fs::getxattr(&path, key, &mut value[..])
                .and_then(|bytes| fs::fsetxattr(new, key, &value[..bytes], XattrFlags::empty()));
            copied.or_else(|error| if key == ACL { Err(error) } else { Ok(()) })?;
        }
    }
    // Only root can give a file away, and others only to their own groups.
    let _ = fchown(new, Some(old.uid()), Some(old.gid())).or_else(|_| fchown(new, None, Some(old.gid())));
    Ok(())
}
