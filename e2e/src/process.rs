//! Running the `outrigger` program.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::Value;
use tempfile::TempDir;

use crate::eventually;

/// The program that was built with this one, with none of the caller's own Outrigger settings.
pub fn outrigger() -> Command {
    let own = std::env::current_exe().expect("a program knows its path");
    let built = own.ancestors().skip(1).take(2).map(|dir| dir.join("outrigger")).find(|path| path.is_file());
    let mut command = Command::new(built.expect("outrigger is not built; run `scripts/test`"));
    let is_setting = |name: &str| ["OUTRIGGER_", "OTEL_", "TRACEPARENT"].iter().any(|start| name.starts_with(start));
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_setting)) {
        command.env_remove(name);
    }
    for name in ["HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"] {
        command.env_remove(name).env_remove(name.to_lowercase());
    }
    // A command with no config of its own would find it.
    let installed = "/var/lib/outrigger-server/owner.token";
    assert!(
        File::open(installed).is_err(),
        "a server is installed here; run this as a user who cannot read {installed}"
    );
    command.env("XDG_CONFIG_HOME", "/nonexistent").env("XDG_DATA_HOME", "/nonexistent").stdin(Stdio::null());
    command
}

/// The flag that makes an agent run its jobs as the tests' own user, which root must say outright.
pub fn run_as_itself() -> String {
    let user = nix::unistd::User::from_uid(nix::unistd::geteuid()).expect("users can be read");
    format!("--run-as={}", user.expect("the tests' user has a name").name)
}

pub fn signal(pid: u32, signal: Signal) {
    kill(Pid::from_raw(pid as i32), signal).unwrap_or_else(|error| panic!("cannot signal {pid}: {error}"));
}

/// A zombie counts as dead.
pub fn is_alive(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// The live processes whose command line holds this text.
pub fn processes_with(text: &str) -> Vec<u32> {
    let pids = fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let holds = |pid: &u32| {
        fs::read(format!("/proc/{pid}/cmdline"))
            .is_ok_and(|line| String::from_utf8_lossy(&line).replace('\0', " ").contains(text))
    };
    pids.filter(holds).collect()
}

/// A process whose output can be read while it runs. Dropping it stops it.
pub struct Process {
    child: Child,
    output: TempDir,
    /// After SIGTERM an agent leaves its jobs to the next one.
    last_signal: Signal,
}

/// A process that has ended.
#[derive(Debug)]
pub struct Finished {
    pub code: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let output = TempDir::new().expect("a temporary directory");
        let file = |name| File::create(output.path().join(name)).expect("a file for output");
        let child = command
            .stdout(file("stdout"))
            .stderr(file("stderr"))
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        let is_agent = command.get_args().next().is_some_and(|first| first == "agent");
        Self { child, output, last_signal: if is_agent { Signal::SIGINT } else { Signal::SIGTERM } }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.output.path().join(name)
    }

    pub fn stdout(&self) -> String {
        text(&self.path("stdout"))
    }

    pub fn stderr(&self) -> String {
        text(&self.path("stderr"))
    }

    /// Its whole lines so far, each as JSON.
    pub fn json_lines(&self) -> Vec<Value> {
        self.stdout()
            .split_inclusive('\n')
            .filter(|line| line.ends_with('\n'))
            .map(|line| serde_json::from_str(line).expect("a line of JSON"))
            .collect()
    }

    /// Waits until it has printed this, on either stream.
    pub async fn printed(&mut self, wanted: &str) {
        eventually(&format!("a process prints {wanted:?}"), async || {
            let ended = self.ended();
            let found = self.stdout().contains(wanted) || self.stderr().contains(wanted);
            assert!(
                found || ended.is_none(),
                "it ended ({ended:?}) without printing {wanted:?}:\n{}{}",
                self.stdout(),
                self.stderr()
            );
            found.then_some(())
        })
        .await;
    }

    pub fn ended(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("a child can be waited for")
    }

    pub async fn finish(&mut self) -> Finished {
        let status = eventually("a process ends", async || self.ended()).await;
        Finished {
            code: status.code(),
            stdout: fs::read(self.path("stdout")).unwrap_or_default(),
            stderr: self.stderr(),
        }
    }

    pub async fn stop(&mut self, with: Signal) -> Finished {
        signal(self.pid(), with);
        self.finish().await
    }

    pub(crate) fn terminate(&mut self) {
        if self.ended().is_none() {
            signal(self.pid(), self.last_signal);
            signal(self.pid(), Signal::SIGCONT);
            let _ = self.child.wait();
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.terminate();
    }
}

fn text(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

impl Finished {
    /// Its stdout, given that it succeeded.
    #[track_caller]
    pub fn ok(&self) -> String {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        String::from_utf8_lossy(&self.stdout).into_owned()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.ok()).expect("JSON on stdout")
    }

    /// Checks that it exited with this code, and said this on stderr.
    #[track_caller]
    pub fn failed(&self, code: i32, saying: &str) {
        assert!(
            self.code == Some(code) && self.stderr.contains(saying),
            "expected exit {code} and {saying:?}, got {:?}:\n{}",
            self.code,
            self.stderr
        );
    }
}
