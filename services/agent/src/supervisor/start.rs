//! Starting a job's first process.

use std::{
    ffi::{CString, OsStr},
    io::{self, Write},
    os::unix::{ffi::OsStrExt, fs::fchown, process::CommandExt},
    path::Path,
    process::{Command, Stdio},
};

use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    unistd::{Gid, Pid, chdir, setgid, setgroups, setuid},
};
use outrigger_proto::v1::{End, end::Outcome};
use tempfile::TempPath;

use super::{Launch, User, ending};

fn write_script(text: &str, owner: Option<u32>) -> io::Result<TempPath> {
    let mut file = tempfile::Builder::new().prefix("outrigger-script-").tempfile()?;
    file.write_all(text.as_bytes())?;
    fchown(&file, owner, None)?;
    Ok(file.into_temp_path())
}

/// Has a command run as another user, in `dir`.
#[allow(unsafe_code)]
pub fn enter(command: &mut Command, User { uid, gid, groups }: User, dir: CString) {
    let groups: Vec<Gid> = groups.into_iter().map(Gid::from).collect();
    // The directory comes last, so that it is entered with the user's rights and not with root's.
    let enter = move || {
        Ok(setgroups(&groups)
            .and_then(|()| setgid(gid.into()))
            .and_then(|()| setuid(uid.into()))
            .and_then(|()| chdir(dir.as_c_str()))?)
    };
    // SAFETY: between fork and exec it makes four system calls, on values that exist already. It allocates nothing and takes no lock.
    unsafe { command.pre_exec(enter) };
}

/// Also gives the file of a script, which is deleted when it is dropped.
pub fn start(launch: &Launch) -> Result<(Pid, Option<TempPath>), End> {
    let failure = |exit_code, reason: String| ending(Outcome::Failed, Some(exit_code), reason);
    let (program, arguments) = launch.argv.split_first().ok_or_else(|| failure(127, "there is no command".into()))?;
    let script =
        launch.script.as_ref().map(|text| write_script(text, launch.user.as_ref().map(|user| user.uid))).transpose();
    let script = script.map_err(|error| failure(126, format!("cannot write its script to a file: {error}")))?;
    let dir = Path::new(OsStr::from_bytes(&launch.dir));

    let spawn = || {
        // The job before this one may have made them non-blocking.
        fcntl(io::stdout(), FcntlArg::F_SETFL(OFlag::empty()))
            .and(fcntl(io::stderr(), FcntlArg::F_SETFL(OFlag::empty())))?;
        crate::limits::lower_to(launch.open_files)?;
        let mut command = Command::new(program);
        // In a group of its own, so that `kill 0` spares its supervisor.
        command.args(arguments).args(&script).process_group(0).stdin(Stdio::null());
        command
            .env_clear()
            .envs(launch.env.iter().map(|variable| (&variable.name, OsStr::from_bytes(&variable.value))));
        match launch.user.clone() {
            Some(user) => enter(&mut command, user, CString::new(launch.dir.clone())?),
            None => _ = command.current_dir(dir),
        }
        command.spawn()
    };
    // With the exit codes that a shell gives.
    let child = spawn().map_err(|error| match error.kind() {
        _ if !dir.is_dir() => failure(126, format!("the working directory {} does not exist", dir.display())),
        io::ErrorKind::NotFound => failure(127, format!("command not found: {program}")),
        _ => failure(126, format!("cannot run {program} in {}: {error}", dir.display())),
    })?;
    Ok((Pid::from_raw(child.id() as i32), script))
}
