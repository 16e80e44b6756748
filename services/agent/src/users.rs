//! The machine's users. The agent that is handed out has its C library built in, and so cannot load the machine's own
//! modules for LDAP and the like. It asks the machine's programs instead.

use std::{ffi::CString, path::PathBuf, process::Command};

use nix::unistd::{self, Gid, Uid};

const IS_STATIC: bool = cfg!(all(target_env = "gnu", target_feature = "crt-static"));

pub struct User {
    pub name: String,
    pub uid: Uid,
    pub gid: Gid,
    pub dir: PathBuf,
    pub shell: PathBuf,
}

/// Keeps a built-in glibc from loading the machine's modules, which were made for another glibc and would crash it.
#[allow(unsafe_code)]
pub fn load_no_modules() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    for (database, sources) in
        [(c"passwd", c"files"), (c"group", c"files"), (c"initgroups", c"files"), (c"hosts", c"files dns")]
    {
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const std::ffi::c_char, sources: *const std::ffi::c_char) -> i32;
        }
        // SAFETY: both are C strings that live for ever, and no other thread looks anything up yet.
        unsafe { __nss_configure_lookup(database.as_ptr(), sources.as_ptr()) };
    }
}

fn ask(program: &str, arguments: &[&str]) -> Option<String> {
    let output = IS_STATIC.then(|| Command::new(program).args(arguments).output())?.ok()?;
    String::from_utf8(output.stdout).ok().filter(|_| output.status.success())
}

fn or_asked(found: Option<unistd::User>, key: &str) -> Option<User> {
    found.map(|user| User { name: user.name, uid: user.uid, gid: user.gid, dir: user.dir, shell: user.shell }).or_else(
        || {
            let line = ask("getent", &["passwd", "--", key])?;
            let [name, _, uid, gid, _, dir, shell] = line.trim_end().split(':').collect::<Vec<_>>()[..] else {
                return None;
            };
            let (uid, gid) = (Uid::from_raw(uid.parse().ok()?), Gid::from_raw(gid.parse().ok()?));
            Some(User { name: name.into(), uid, gid, dir: dir.into(), shell: shell.into() })
        },
    )
}

pub fn find(name: &str) -> nix::Result<Option<User>> {
    Ok(or_asked(unistd::User::from_name(name)?, name))
}

pub fn own() -> nix::Result<Option<User>> {
    Ok(or_asked(unistd::User::from_uid(unistd::geteuid())?, &unistd::geteuid().to_string()))
}

impl User {
    pub fn groups(&self) -> anyhow::Result<Vec<u32>> {
        match ask("id", &["-G", "--", &self.name]) {
            Some(groups) => Ok(groups.split_whitespace().map(str::parse).collect::<Result<_, _>>()?),
            None => {
                Ok(unistd::getgrouplist(&CString::new(&*self.name)?, self.gid)?.into_iter().map(Into::into).collect())
            }
        }
    }
}
