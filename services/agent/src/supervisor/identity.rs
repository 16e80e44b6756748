//! Telling a process from any that has had its pid, in this boot or in another.

use std::{fmt, fs, sync::LazyLock};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use super::link::VERSION;

pub fn boot_id() -> &'static str {
    static ID: LazyLock<String> =
        LazyLock::new(|| fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into());
    &ID
}

/// As text, it is the name of a supervisor's socket.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    boot: String,
    pub pid: i32,
    /// In ticks since the boot.
    started: u64,
}

/// The fields of a process's `stat` from its state on.
fn stat(pid: i32) -> Option<Vec<String>> {
    let stat = String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/stat")).ok()?).into_owned();
    Some(stat.rsplit_once(") ")?.1.split(' ').map(str::to_owned).collect())
}

impl Identity {
    pub fn of(pid: i32) -> Option<Self> {
        Some(Self { boot: boot_id().into(), pid, started: stat(pid)?.get(19)?.parse().ok()? })
    }

    pub fn parse(name: &str) -> Option<Self> {
        let [VERSION, boot, pid, started] = name.split('.').collect::<Vec<_>>()[..] else { return None };
        Some(Self { boot: boot.into(), pid: pid.parse().ok().filter(|pid| *pid > 0)?, started: started.parse().ok()? })
    }

    pub fn is_of_this_boot(&self) -> bool {
        self.boot == boot_id()
    }

    /// A zombie is not.
    pub fn is_alive(&self) -> bool {
        Self::of(self.pid).as_ref() == Some(self) && stat(self.pid).is_some_and(|fields| fields[0] != "Z")
    }

    pub fn signal(&self, signal: Signal) {
        if self.is_alive() {
            let _ = kill(Pid::from_raw(self.pid), signal);
        }
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{VERSION}.{}.{}.{}", self.boot, self.pid, self.started)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pid_alone_is_not_a_process() {
        let own = Identity::parse(&Identity::of(std::process::id() as i32).unwrap().to_string()).unwrap();
        assert!(own.is_alive());
        assert!(!Identity { started: own.started + 1, ..own.clone() }.is_alive());
        assert!(!Identity { boot: "another".into(), ..own.clone() }.is_alive());
        assert_eq!(Identity::parse(&format!("9{own}")), None);
    }
}
