//! Starting a session's process, as its user and in a process session of its own.

use std::{
    ffi::{CString, OsStr},
    io,
    os::{
        fd::{BorrowedFd, OwnedFd},
        unix::{ffi::OsStrExt, fs::fchown, process::CommandExt},
    },
    path::PathBuf,
    process::Command,
};

use nix::sys::signal::{SigHandler, Signal, signal};
use outrigger_proto::v1::begin_session_request::Kind;
use rustix::pipe::{PipeFlags, fcntl_setpipe_size, pipe_with};
use tokio::{net::unix::pipe, process::Child};

use super::terminal::Terminal;
use crate::{
    commands::{Account, order},
    supervisor, users,
};

/// Of a pipe for bulk data. With Linux's usual 64 KiB, both ends would wait for each other four times as often.
pub const PIPE_BYTES: usize = 256 * 1024;

#[derive(Clone)]
pub enum Program {
    Shell,
    /// For the user's shell to read.
    Command(Vec<u8>),
    Sftp,
    /// With the client's words for what it copies.
    Copy(String),
}

pub struct Wish {
    pub program: Program,
    pub terminal: Option<Terminal>,
    pub env: Vec<(String, String)>,
}

pub struct Process {
    pub child: Child,
    pub stdin: pipe::Sender,
    pub stdout: pipe::Receiver,
    /// A terminal has none.
    pub stderr: Option<pipe::Receiver>,
    pub master: Option<OwnedFd>,
}

/// The users that jobs run as often may not log in by other ways. `--run-as` has let them run anything already.
fn shell_of(account: &Account) -> PathBuf {
    let own = users::find(&account.name).ok().flatten().map(|user| user.shell);
    let is_shell =
        |path: &PathBuf| path.is_file() && !["nologin", "false", "true"].iter().any(|name| path.ends_with(name));
    own.into_iter().chain(["/bin/bash".into()]).find(is_shell).unwrap_or("/bin/sh".into())
}

#[allow(unsafe_code)]
fn detach(command: &mut Command, has_terminal: bool) {
    let open_files = crate::limits::inherited();
    let detach = move || {
        rustix::process::setsid()?;
        if has_terminal {
            // SAFETY: the slave is its stdin by now.
            rustix::process::ioctl_tiocsctty(unsafe { BorrowedFd::borrow_raw(0) })?;
        }
        // An agent that was started by `nohup`, or in a shell's background, ignores these.
        for ignored in [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT] {
            // SAFETY: it installs no handler.
            unsafe { signal(ignored, SigHandler::SigDfl) }?;
        }
        // An agent that is killed cannot hang up. This comes after the change of user, which would clear it.
        nix::sys::prctl::set_pdeathsig(Signal::SIGHUP)?;
        Ok(crate::limits::lower_to(open_files)?)
    };
    // SAFETY: between fork and exec it makes only system calls. It allocates nothing and takes no lock.
    unsafe { command.pre_exec(detach) };
}

fn unblocked(end: OwnedFd) -> io::Result<OwnedFd> {
    Ok(rustix::io::ioctl_fionbio(&end, true).map(|()| end)?)
}

impl Wish {
    pub fn kind(&self) -> Kind {
        match self.program {
            _ if self.terminal.is_some() => Kind::Terminal,
            Program::Shell => Kind::Shell,
            Program::Command(_) => Kind::Command,
            Program::Sftp => Kind::Sftp,
            Program::Copy(_) => Kind::Copy,
        }
    }

    /// For the audit log.
    pub fn detail(&self) -> String {
        match &self.program {
            Program::Shell if self.terminal.is_none() => {
                "no terminal, so its commands and output are not recorded".into()
            }
            Program::Shell => "a shell".into(),
            Program::Command(command) => String::from_utf8_lossy(command).into(),
            Program::Sftp => String::new(),
            Program::Copy(words) => words.clone(),
        }
    }

    fn command(&self, account: &Account, words: &[String]) -> Command {
        let shell = shell_of(account);
        let name = shell.file_name().unwrap_or_default().to_string_lossy();
        // This is the running program even after an upgrade has replaced its file.
        let is_own = matches!(self.program, Program::Sftp | Program::Copy(_));
        let mut command = Command::new(if is_own { "/proc/self/exe".as_ref() } else { shell.as_path() });
        match &self.program {
            Program::Shell => command.arg0(format!("-{name}")),
            Program::Command(text) => command.arg0(&*name).arg("-c").arg(OsStr::from_bytes(text)),
            Program::Sftp => command.arg0("outrigger-agent").args(words).arg("sftp"),
            Program::Copy(_) => command.arg0("outrigger-agent").args(words).arg("copy"),
        };
        command.env_clear().envs(order::environment(account)).envs(self.env.iter().cloned()).env("SHELL", &shell);
        command
    }

    pub fn start(&self, account: &Account, words: &[String], own: [(&str, String); 2]) -> io::Result<Process> {
        let mut command = self.command(account, words);
        let owner = account.other.as_ref().map(|user| user.uid);
        let (ours, theirs, master) = match &self.terminal {
            Some(terminal) => {
                let (master, slave, path) = terminal.open()?;
                command.env("TERM", &terminal.name).env("SSH_TTY", path);
                (
                    (master.try_clone()?, master.try_clone()?, None),
                    [slave.try_clone()?, slave.try_clone()?, slave],
                    Some(master),
                )
            }
            None => {
                let new = || pipe_with(PipeFlags::CLOEXEC);
                let (stdin, stdout, stderr) = (new()?, new()?, new()?);
                [&stdin.0, &stdout.0].into_iter().for_each(|end| _ = fcntl_setpipe_size(end, PIPE_BYTES));
                ((stdin.1, stdout.0, Some(stderr.0)), [stdin.0, stdout.1, stderr.1], None)
            }
        };
        // So that the user can open /dev/stdout and the terminal again.
        theirs.iter().try_for_each(|end| fchown(end, owner, None))?;
        let [stdin, stdout, stderr] = theirs;
        command.envs(own).stdin(stdin).stdout(stdout).stderr(stderr);
        match account.other.clone() {
            Some(user) => supervisor::enter(&mut command, user, CString::new(account.home().as_os_str().as_bytes())?),
            None => _ = command.current_dir(account.home()),
        }
        detach(&mut command, master.is_some());
        let reader = |end| pipe::Receiver::from_owned_fd_unchecked(unblocked(end)?);
        Ok(Process {
            stdin: pipe::Sender::from_owned_fd_unchecked(unblocked(ours.0)?)?,
            stdout: reader(ours.1)?,
            stderr: ours.2.map(reader).transpose()?,
            master,
            child: tokio::process::Command::from(command).spawn()?,
        })
    }
}
