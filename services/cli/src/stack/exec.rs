//! The step between a stack and each of its children, for what must happen in the child before its program starts.

use std::{ffi::OsString, fs::File, os::unix::process::CommandExt, path::PathBuf, process::Command};

use anyhow::{Context, ensure};
use clap::Args;
use nix::{
    fcntl::{FcntlArg, fcntl},
    sys::{prctl, signal::Signal},
    unistd::{Gid, Uid, getppid, setgid, setgroups, setuid},
};

use outrigger_agent::users::User;

use super::children::OWN_PROGRAM;

const DESCRIPTOR: i32 = 200;
/// Where the child finds the directory of `--open`. Its user may have no way there by path, as below `/root`.
pub const OPENED: &str = "/proc/self/fd/200";

#[derive(Args)]
pub struct Exec {
    #[arg(long)]
    open: Option<PathBuf>,
    #[arg(long, requires = "gid")]
    uid: Option<u32>,
    #[arg(long)]
    gid: Option<u32>,
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// The flags that have a child run as this user.
pub fn as_user(user: Option<&User>) -> impl Iterator<Item = OsString> {
    user.into_iter().flat_map(|user| [format!("--uid={}", user.uid).into(), format!("--gid={}", user.gid).into()])
}

impl Exec {
    pub fn execute(self) -> anyhow::Result<()> {
        let parent = getppid();
        if let Some(dir) = &self.open {
            ensure!(
                fcntl(File::open(dir)?, FcntlArg::F_DUPFD(DESCRIPTOR))? == DESCRIPTOR,
                "descriptor {DESCRIPTOR} is in use"
            );
            std::env::set_current_dir("/")?;
        }
        if let Some((uid, gid)) = self.uid.zip(self.gid) {
            setgroups(&[]).and_then(|()| setgid(Gid::from_raw(gid))).and_then(|()| setuid(Uid::from_raw(uid)))?;
            prctl::set_no_new_privs()?;
        }
        // So that nothing stays behind even when the parent is killed. A change of user clears it, so it comes after.
        prctl::set_pdeathsig(Signal::SIGINT)?;
        ensure!(getppid() == parent, "its parent has ended");

        let program = &self.command[0];
        let name = if program == OWN_PROGRAM { "outrigger".into() } else { program.clone() };
        Err(Command::new(program).arg0(name).args(&self.command[1..]).exec())
            .with_context(|| format!("cannot run {}", program.display()))
    }
}
