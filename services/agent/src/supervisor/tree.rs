//! Finding the processes of a job, whatever groups and sessions they have made.

use std::{collections::HashMap, fs, time::Duration};

use nix::{
    sys::signal::{Signal, kill},
    unistd::{Pid, getpid},
};

struct Process {
    pid: i32,
    parent: i32,
    session: i32,
    is_zombie: bool,
}

fn parse(stat: &str) -> Option<Process> {
    // The name between the brackets may hold anything.
    let (pid, mut rest) = (stat.split_once(' ')?.0.parse().ok()?, stat.rsplit_once(") ")?.1.split(' '));
    Some(Process {
        pid,
        is_zombie: rest.next()? == "Z",
        parent: rest.next()?.parse().ok()?,
        session: rest.nth(1)?.parse().ok()?,
    })
}

/// Signals the processes that `is_root` picks and their descendants, parents first. Says whether any was alive.
fn signal_from(is_root: impl Fn(&Process) -> bool, signal: Signal) -> bool {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter(|entry| entry.file_name().as_encoded_bytes().iter().all(u8::is_ascii_digit));
    let processes =
        pids.filter_map(|entry| parse(&String::from_utf8_lossy(&fs::read(entry.path().join("stat")).ok()?)));
    let (mut next, mut children, mut any) = (Vec::new(), HashMap::<_, Vec<_>>::new(), false);
    for process in processes {
        if is_root(&process) { &mut next } else { children.entry(process.parent).or_default() }.push(process);
    }
    while let Some(process) = next.pop() {
        any |= kill(Pid::from_raw(process.pid), signal).is_ok() && !process.is_zombie;
        next.extend(children.remove(&process.pid).unwrap_or_default());
    }
    any
}

pub fn signal_descendants(signal: Signal) {
    let own = getpid().as_raw();
    signal_from(|process| process.parent == own, signal);
}

/// For the job of a supervisor that has died. What had both left its session and lost its parent cannot be found.
pub async fn kill_session(session: i32) {
    for _ in 0..100 {
        if !signal_from(|process| process.session == session, Signal::SIGKILL) {
            return;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_process_cannot_hide_behind_its_name() {
        let process = super::parse("7 (a) Z 1 1 1 (b) S 5 7 3 0 -1").unwrap();
        assert_eq!((process.pid, process.parent, process.session, process.is_zombie), (7, 5, 3, false));
    }
}
