//! What a user brings to the manual: a checkout, a shell, a PostgreSQL with TLS, and a machine.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use outrigger_e2e::{Process, outrigger};
use outrigger_identity::{authority::Authority, files::write_private};
use tempfile::TempDir;

use super::{
    network::{BALANCER, Host},
    node::Node,
    repository,
};

const POSTGRES: &str = r#"
    PATH=$PATH:$(ls -dv /usr/lib/postgresql/*/bin | tail -1)
    initdb --pgdata=postgres --username=postgres --auth=scram-sha-256 --pwfile=<(echo PASSWORD) --locale=C -E UTF8 --no-sync
    echo 'CREATE DATABASE outrigger' | postgres --single -D postgres postgres
    echo 'hostssl all all all scram-sha-256' > postgres/pg_hba.conf
    exec postgres -D postgres -h 0.0.0.0 -k '' -c max_connections=300 \
        -c ssl=on -c ssl_cert_file=../database.pem -c ssl_key_file=../database.pem"#;

pub struct Site {
    _postgres: Process,
    pub node: Node,
    dir: TempDir,
}

/// Bash on a host, as someone other than root, whom PostgreSQL refuses. All that it starts ends with it.
fn shell(host: &Host, dir: &Path, script: &str) -> Command {
    let built = PathBuf::from(outrigger().get_program());
    let path = format!("{}:{}:/usr/sbin", built.parent().unwrap().display(), std::env::var("PATH").unwrap());
    let mut bwrap = host.command("bwrap");
    bwrap.args("--die-with-parent --unshare-user --uid 65534 --gid 65534 --unshare-pid --unshare-ipc".split(' '));
    bwrap.args("--bind / / --dev /dev --proc /proc --ro-bind".split(' ')).arg(dir.join("hosts")).arg("/etc/hosts");
    bwrap.args(["bash", "-eo", "pipefail", "-c", script]).current_dir(dir).env("HOME", dir).env("PATH", path);
    bwrap
}

/// The first block of commands under a heading of the manual.
fn manual(heading: &str) -> String {
    let manual = fs::read_to_string(repository("docs/kubernetes.md")).unwrap();
    let section = manual.split_once(&format!("# {heading}\n")).unwrap().1;
    section.split_once("```sh\n").unwrap().1.split_once("```").unwrap().0.to_owned()
}

impl Site {
    pub async fn new() -> Self {
        let (node, dir) = (Node::start().await, TempDir::with_prefix("outrigger-site-").unwrap());
        let ca = Authority::create("database").unwrap();
        let (authority, day) = (Authority::load(&ca.certificate, &ca.key).unwrap(), Duration::from_secs(86_400));
        let issued = authority.issue(None, &["db.example.com".into()], day).unwrap();
        for (name, contents) in [
            ("database-ca.pem", ca.certificate),
            ("database.pem", issued.certificate + &issued.key),
            ("hosts", format!("127.0.0.1 localhost\n{BALANCER} outrigger.example.com\n")),
        ] {
            write_private(&dir.path().join(name), contents).unwrap();
        }
        Process::start(Command::new("cp").arg("-r").arg(repository("k8s")).arg(dir.path())).finish().await.ok();
        let mut postgres = Process::start(&mut shell(&node.database, dir.path(), POSTGRES));
        postgres.printed("ready to accept connections").await;
        Self { _postgres: postgres, node, dir }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Runs a section of the manual where kubectl works.
    pub async fn follow(&mut self, heading: &str) {
        let mut bash = self.node.api.command("bwrap");
        // So that a kubectl that still waits ends with a failed test.
        bash.args("--die-with-parent --unshare-pid --dev-bind / / --proc /proc bash".split(' '));
        bash.current_dir(self.dir.path()).args(["-eo", "pipefail", "-c", &manual(heading)]);
        let finished = self.node.finish(Process::start(&mut bash)).await;
        finished.ok();
        assert!(!finished.stderr.contains("Warning"), "{heading}: {}", finished.stderr);
    }

    /// Starts a script outside the cluster, where only the load balancer leads in.
    pub fn spawn(&self, script: &str) -> Process {
        Process::start(&mut shell(&self.node.outside, self.dir.path(), script))
    }

    pub async fn run(&mut self, script: &str) -> String {
        let process = self.spawn(script);
        self.node.finish(process).await.ok()
    }

    pub async fn log_in(&mut self) {
        self.run(&manual("Log in")).await;
    }

    /// Waits until these are all the pods that run, and each is ready.
    pub async fn settle(&mut self, pods: usize) {
        let settled = async |node: &Node| node.pods.len() == pods && node.pods.values().all(|pod| pod.ready);
        self.node.until("the pods have settled", settled).await;
    }
}
