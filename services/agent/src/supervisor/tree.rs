//! Finding the processes of a job, whatever groups and sessions they have made.

use std::{
    collections::{HashMap, HashSet},
    fs,
    time::Duration,
};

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

fn processes() -> Vec<Process> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter(|entry| entry.file_name().as_encoded_bytes().iter().all(u8::is_ascii_digit));
    pids.filter_map(|entry| parse(&String::from_utf8_lossy(&fs::read(entry.path().join("stat")).ok()?))).collect()
}

/// Those that `is_picked` picks and their descendants, parents first.
fn family(all: Vec<Process>, is_picked: impl Fn(&Process) -> bool) -> Vec<Process> {
    let picked: HashSet<_> = all.iter().filter(|process| is_picked(process)).map(|process| process.pid).collect();
    let (mut next, mut children, mut found) = (Vec::new(), HashMap::<_, Vec<_>>::new(), Vec::new());
    for process in all {
        let is_root = picked.contains(&process.pid) && !picked.contains(&process.parent);
        if is_root { &mut next } else { children.entry(process.parent).or_default() }.push(process);
    }
    while let Some(process) = next.pop() {
        next.extend(children.remove(&process.pid).unwrap_or_default());
        found.push(process);
    }
    found
}

fn descendants() -> Vec<Process> {
    let own = getpid().as_raw();
    family(processes(), |process| process.parent == own)
}

/// Says whether any was alive.
fn signal_all<'a>(all: impl IntoIterator<Item = &'a Process>, signal: Signal) -> bool {
    all.into_iter().filter(|process| kill(Pid::from_raw(process.pid), signal).is_ok() && !process.is_zombie).count() > 0
}

/// All are stopped before any dies, so that no shell goes on to its next command and no pipe's reader takes the
/// end of its input for a whole one. Children die first, since the kernel wakes a stopped group that loses its parent.
fn kill_at_once(family: &[Process]) -> bool {
    signal_all(family, Signal::SIGSTOP);
    signal_all(family.iter().rev(), Signal::SIGKILL)
}

/// The first few that live, by name and pid. Their arguments may hold secrets.
fn names(all: &[Process]) -> String {
    const SHOWN: usize = 5;
    let name = |Process { pid, .. }: &Process| {
        let name = fs::read(format!("/proc/{pid}/comm")).ok()?;
        Some(format!("{} (pid {pid})", String::from_utf8_lossy(&name).replace(char::is_control, "")))
    };
    let mut names: Vec<_> = all.iter().filter(|process| !process.is_zombie).filter_map(name).collect();
    if names.len() > SHOWN {
        let more = names.split_off(SHOWN).len();
        names.push(format!("and {more} more"));
    }
    names.join(", ")
}

/// Gives their names.
pub fn terminate_descendants() -> String {
    let all = descendants();
    let names = names(&all);
    // One that is stopped would never see SIGTERM.
    for signal in [Signal::SIGTERM, Signal::SIGCONT] {
        signal_all(&all, signal);
    }
    names
}

pub fn kill_descendants() {
    kill_at_once(&descendants());
}

/// For the job of a supervisor that has died. What had both left its session and lost its parent cannot be found.
pub async fn kill_session(session: i32) {
    for _ in 0..100 {
        if !kill_at_once(&family(processes(), |process| process.session == session)) {
            return;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// The same, where the supervisor may have died long ago. Its number may be another session's by now, so only a process
/// that has the variables of a job counts.
pub fn kill_old_session(session: i32) {
    let is_of_a_job = |pid: i32| {
        let variables = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        variables
            .split(|byte| *byte == 0)
            .any(|it| it.starts_with(b"OUTRIGGER_RUN=") || it.starts_with(b"OUTRIGGER_DAEMON="))
    };
    kill_at_once(&family(processes(), |process| process.session == session && is_of_a_job(process.pid)));
}

/// The children that this process has now.
pub fn children() -> Vec<Pid> {
    let own = getpid().as_raw();
    processes().into_iter().filter(|process| process.parent == own).map(|process| Pid::from_raw(process.pid)).collect()
}

#[cfg(test)]
mod tests {
    use super::{Process, family};

    #[test]
    fn a_parent_comes_before_its_children_whatever_their_numbers_and_sessions() {
        let process = |(pid, parent, session)| Process { pid, parent, session, is_zombie: false };
        let mut all = [(1, 0, 1), (3, 9, 5), (4, 3, 4), (7, 1, 5), (8, 1, 8), (9, 7, 5)];
        for _ in 0..all.len() {
            let found = family(all.map(process).into(), |process| process.session == 5);
            assert_eq!(found.iter().map(|process| process.pid).collect::<Vec<_>>(), [7, 9, 3, 4]);
            all.rotate_left(1);
        }
    }
    #[test]
    fn a_process_cannot_hide_behind_its_name() {
        let process = super::parse("7 (a) Z 1 1 1 (b) S 5 7 3 0 -1").unwrap();
        assert_eq!((process.pid, process.parent, process.session, process.is_zombie), (7, 5, 3, false));
    }
}
