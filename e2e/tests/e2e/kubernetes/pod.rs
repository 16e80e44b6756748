//! One pod, run by bubblewrap in place of a container runtime. This machine's `/usr` stands in for the image.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use nix::{sys::signal::Signal, unistd::geteuid};
use outrigger_e2e::{Process, outrigger, signal};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    items, named,
    network::Host,
    text,
    volume::{Sources, Volume},
};

/// The `USER` of every image.
const IMAGE_USER: u64 = 65532;

pub struct Pod {
    process: Option<Process>,
    pub object: Value,
    pub host: Host,
    pub volumes: Vec<Volume>,
    pub ready: bool,
    deleted: Option<Instant>,
    signalled: bool,
    dir: TempDir,
}

/// The `ENTRYPOINT` of an image.
fn entrypoint(image: &str) -> String {
    match image.rsplit_once("outrigger/").unwrap().1.split(':').next().unwrap() {
        "cli" => "outrigger".into(),
        service => format!("outrigger-{service}"),
    }
}

/// The variables by which Kubernetes tells every pod of its API.
fn api_variables() -> Vec<(String, String)> {
    let (host, url) = ("10.96.0.1", "tcp://10.96.0.1:443");
    let service = [("SERVICE_HOST", host), ("SERVICE_PORT", "443"), ("SERVICE_PORT_HTTPS", "443"), ("PORT", url)];
    let port = [("", url), ("_PROTO", "tcp"), ("_PORT", "443"), ("_ADDR", host)];
    let service = service.map(|(name, value)| (format!("KUBERNETES_{name}"), value.to_owned()));
    [service, port.map(|(name, value)| (format!("KUBERNETES_PORT_443_TCP{name}"), value.to_owned()))].concat()
}

impl Pod {
    pub fn new(object: Value, host: Host) -> Self {
        let spec = &object["spec"];
        let is_plain = items(&spec["containers"]).len() == 1
            && spec["initContainers"].is_null()
            && spec["containers"][0]["command"].is_null()
            && spec["enableServiceLinks"] == false;
        assert!(is_plain, "this pod needs more of a kubelet than there is here: {spec}");
        let dir = TempDir::with_prefix("outrigger-pod-").unwrap();
        fs::write(dir.path().join("etc-hosts"), "").unwrap();
        fs::set_permissions(dir.path().join("etc-hosts"), Permissions::from_mode(0o644)).unwrap();
        let volume = |spec: &Value| Volume::new(dir.path().join(text(&spec["name"])), spec, &object);
        let volumes = items(&spec["volumes"]).iter().map(volume).collect();
        Self { process: None, object, host, volumes, ready: false, deleted: None, signalled: false, dir }
    }

    /// The file is written in place and never shortened, so that a running pod sees it, and never sees it empty.
    pub fn resolve_by(&self, hosts_file: &str) {
        let mut file = fs::File::options().write(true).open(self.dir.path().join("etc-hosts")).unwrap();
        std::io::Write::write_all(&mut file, format!("{hosts_file:\n<4096}").as_bytes()).unwrap();
    }

    pub fn name(&self) -> &str {
        text(&self.object["metadata"]["name"])
    }

    pub fn container(&self) -> &Value {
        &self.object["spec"]["containers"][0]
    }

    pub fn log(&self) -> String {
        self.process.as_ref().map(|process| process.stdout() + &process.stderr()).unwrap_or_default()
    }

    fn variables(&self, sources: &Sources) -> Vec<(String, String)> {
        let mut variables = api_variables();
        variables.extend([("HOSTNAME".into(), self.name().into()), ("PATH".into(), "/usr/local/bin:/usr/bin".into())]);
        for source in items(&self.container()["envFrom"]) {
            let data = &named(&sources.config_maps, text(&source["configMapRef"]["name"])).unwrap()["data"];
            variables
                .extend(data.as_object().into_iter().flatten().map(|(key, value)| (key.clone(), text(value).into())));
        }
        let own = items(&self.container()["env"]).iter();
        variables.extend(own.map(|variable| (text(&variable["name"]).into(), text(&variable["value"]).into())));
        variables
    }

    fn command(&self, sources: &Sources) -> Command {
        let (container, program) = (self.container(), entrypoint(text(&self.container()["image"])));
        let mut bwrap = self.host.command("bwrap");
        bwrap.args("--die-with-parent --unshare-pid --as-pid-1 --unshare-ipc --unshare-uts --clearenv".split(' '));
        bwrap.args(["--hostname", self.name()]);
        bwrap.args("--proc /proc --dev /dev --dir /etc --perms 1777 --dir /tmp --chdir /".split(' '));
        for dir in ["/usr", "/lib", "/lib64"] {
            bwrap.args(["--ro-bind-try", dir, dir]);
        }
        let built = Path::new(outrigger().get_program()).with_file_name(&program);
        bwrap.args(["--tmpfs", "/usr/local/bin", "--ro-bind"]).arg(built).arg(format!("/usr/local/bin/{program}"));
        bwrap.arg("--ro-bind").arg(self.dir.path().join("etc-hosts")).arg("/etc/hosts");
        // Without this, glibc gives only the first address that the file has for a name.
        bwrap.args(["--setenv", "RESOLV_MULTI", "on"]);
        for mount in items(&container["volumeMounts"]) {
            assert!(mount["subPath"].is_null(), "a subPath never gets a renewed file");
            bwrap.arg(if mount["readOnly"] == true { "--ro-bind" } else { "--bind" });
            bwrap.arg(self.dir.path().join(text(&mount["name"]))).arg(text(&mount["mountPath"]));
        }
        if container["securityContext"]["readOnlyRootFilesystem"] == true {
            bwrap.args(["--remount-ro", "/"]);
        }
        for (name, value) in self.variables(sources) {
            bwrap.args(["--setenv", &name, &value]);
        }

        let id = |name: &str| self.object["spec"]["securityContext"][name].as_u64();
        let [user, group] = ["runAsUser", "runAsGroup"].map(|name| id(name).unwrap_or(IMAGE_USER).to_string());
        if geteuid().is_root() {
            bwrap.args(["--cap-add", "ALL", "setpriv", "--reuid", &user, "--regid", &group, "--groups"]);
            bwrap.arg(id("fsGroup").map_or(group, |group| group.to_string()));
            bwrap.args("--inh-caps -all --bounding-set -all --no-new-privs --pdeathsig keep".split(' '));
        } else {
            bwrap.args(["--unshare-user", "--uid", &user, "--gid", &group, "--cap-drop", "ALL"]);
        }
        bwrap.arg(program).args(items(&container["args"]).iter().map(text));
        bwrap
    }

    /// Asks as the kubelet does: from the node, at the pod's address.
    pub async fn answers(&self, probe: &str, node: &Host) -> bool {
        let get = &self.container()[probe]["httpGet"];
        let port = items(&self.container()["ports"]).iter().find(|port| port["name"] == get["port"]);
        let port = port.map_or(&get["port"], |port| &port["containerPort"]);
        let url = format!("http://{}:{port}{}", self.host.address, text(&get["path"]));
        Process::start(node.command("curl").args(["-q", "--fail", &url])).finish().await.code == Some(0)
    }

    /// Starts it, or takes it a step further. Gives its status, if that has changed.
    pub async fn advance(&mut self, sources: &Sources, node: &Host) -> Option<Value> {
        self.volumes.iter_mut().for_each(|volume| volume.refresh(sources));
        let Some(process) = &mut self.process else {
            self.process = Some(Process::start(&mut self.command(sources)));
            return Some(self.status("Running"));
        };
        if let Some(end) = process.ended() {
            let may_end = self.signalled || self.object["spec"]["restartPolicy"] == "Never";
            assert!(may_end && end.success(), "{} ended with {end}", self.name());
            self.ready = false;
            return Some(self.status("Succeeded"));
        }
        if self.object["metadata"]["deletionTimestamp"].is_string() {
            self.stop();
        } else if !self.ready && self.container()["readinessProbe"].is_object() {
            self.ready = self.answers("readinessProbe", node).await;
            return self.ready.then(|| self.status("Running"));
        }
        None
    }

    /// The pid of what bwrap has started, while that runs.
    fn program(&self) -> Option<u32> {
        let bwrap = self.process.as_ref()?.pid();
        fs::read_to_string(format!("/proc/{bwrap}/task/{bwrap}/children")).ok()?.trim().parse().ok()
    }

    fn stop(&mut self) {
        let waited = self.deleted.get_or_insert_with(Instant::now).elapsed();
        let seconds = |value: &Value| Duration::from_secs(value.as_u64().unwrap_or(0));
        let grace = seconds(&self.object["spec"]["terminationGracePeriodSeconds"]);
        assert!(waited < grace, "{} would have been killed", self.name());
        if !self.signalled && waited >= seconds(&self.container()["lifecycle"]["preStop"]["sleep"]["seconds"]) {
            signal(self.program().unwrap(), Signal::SIGTERM);
            self.signalled = true;
        }
    }

    fn status(&self, phase: &str) -> Value {
        let ready = json!({"type": "Ready", "status": if self.ready { "True" } else { "False" }});
        json!({"phase": phase, "podIP": self.host.address, "podIPs": [{"ip": self.host.address}], "conditions": [ready]})
    }
}

impl Drop for Pod {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{} said:\n{}", self.name(), self.log());
        }
        // Once it runs as another user, it outlives bwrap.
        self.program()
            .inspect(|pid| _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(*pid as i32), Signal::SIGKILL));
    }
}
