//! Installing a program as a service: its users, its unit and its start. The agent and the server share this.

use std::{
    env, fs,
    path::{self, Path, PathBuf},
    process::Command,
};

use anyhow::{Context, ensure};
use outrigger_identity::files;

use crate::users;

const PACKAGED_UNITS: &str = "/lib/systemd/system";
const KEPT_VARIABLES: [&str; 8] =
    ["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy", "NO_PROXY", "no_proxy", "SSL_CERT_FILE", "SSL_CERT_DIR"];

/// One word of a unit's command, in which systemd expands nothing.
fn quoted(word: &str) -> String {
    let escaped =
        word.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n").replace('%', "%%").replace('$', "$$");
    format!("\"{escaped}\"")
}

/// A path as a unit can hold it.
pub fn text(path: &Path) -> anyhow::Result<String> {
    let text =
        path::absolute(path)?.into_os_string().into_string().ok().filter(|text| !text.contains(char::is_control));
    text.with_context(|| format!("{} cannot be written into a unit", path.display()))
}

pub fn is_running() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

/// Whether this process is a unit's main one, and systemd kills the unit's others once it has ended.
pub fn kills_all_of_own_unit() -> bool {
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let unit = groups.lines().filter_map(|line| line.rsplit('/').next()).find(|name| name.ends_with(".service"));
    let ask = |unit| Command::new("systemctl").args(["show", "--property=KillMode,MainPID", "--", unit]).output().ok();
    let said = unit.filter(|_| is_running()).and_then(ask).map(|output| output.stdout).unwrap_or_default();
    let says = |wanted: &str| String::from_utf8_lossy(&said).lines().any(|line| line == wanted);
    says(&format!("MainPID={}", std::process::id())) && !says("KillMode=process")
}

/// A package's unit, for another command and another directory. `usual_dir` is the one that the package's names.
pub fn adapted(packaged: &str, usual_dir: &str, dir: &str, command: &[String]) -> String {
    let line = |line: &str| match line.starts_with("ExecStart=") {
        true => format!("ExecStart={}\n", Vec::from_iter(command.iter().map(|word| quoted(word))).join(" ")),
        false => line.replace(usual_dir, &dir.replace('%', "%%")) + "\n",
    };
    packaged.lines().map(line).collect()
}

/// Keeps the variables that say how to reach the world in `DIR/environment`, since a proxy's URL or a collector's
/// headers may hold a password, and anyone can read a unit. One that is not set now keeps its line.
pub fn keep_environment(dir: &Path) -> std::io::Result<()> {
    let file = dir.join("environment");
    let is_kept = |name: &&str| KEPT_VARIABLES.contains(name) || name.starts_with("OTEL_");
    let is_set = |line: &&str| line.split('=').next().filter(is_kept).and_then(env::var_os).is_some();
    let before = files::read(&file).unwrap_or_default();
    let before = before.lines().filter(|line| !is_set(line)).map(|line| format!("{line}\n"));
    let now = env::vars_os().filter_map(|(name, value)| {
        let name = name.to_str().filter(is_kept)?;
        Some(format!("{name}=\"{}\"\n", value.to_str()?.replace('\\', "\\\\").replace('"', "\\\"")))
    });
    files::write_private(&file, before.chain(now).collect::<String>())
}

/// Makes a system user with a group of the same name and no login, unless there is one.
pub fn ensure_user(name: &str, home: Option<&str>) -> anyhow::Result<()> {
    if users::find(name)?.is_some() {
        return Ok(());
    }
    let (dir, shell) = (home.unwrap_or("/nonexistent"), "/usr/sbin/nologin");
    let run = |program: &str, arguments: &[&str]| {
        let path = env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin";
        Command::new(program).env("PATH", path).args(arguments).arg(name).output()
    };
    let make_home = if home.is_some() { "--create-home" } else { "--no-create-home" };
    let made = run("useradd", &["--system", "--user-group", "--home-dir", dir, make_home, "--shell", shell])
        // BusyBox has only these.
        .or_else(|_| run("addgroup", &["-S"]).and_then(|_| run("adduser", &["-S", "-h", dir, "-s", shell, "-G", name])))
        .with_context(|| format!("cannot make the user {name}, since there is no useradd; make it yourself"))?;
    ensure!(made.status.success(), "cannot make the user {name}: {}", String::from_utf8_lossy(&made.stderr).trim());
    Ok(())
}

pub struct Unit {
    /// Where it is written, unless a package has brought the same.
    pub file: PathBuf,
}

impl Unit {
    pub fn name(&self) -> String {
        self.file.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// The text of a package's unit, while that stands in for this one.
    pub fn packaged(&self) -> Option<String> {
        let packaged = fs::read_to_string(Path::new(PACKAGED_UNITS).join(self.name())).ok();
        packaged.filter(|_| self.file.starts_with("/etc") && !self.file.exists())
    }

    /// A package's own unit is left in charge where it will do, so that an upgrade of the package can change it.
    pub fn write(&self, text: &str) -> anyhow::Result<()> {
        if self.packaged().is_some_and(|packaged| packaged == text) {
            return Ok(());
        }
        fs::write(&self.file, text)
            .with_context(|| format!("cannot write {}; run this as root", self.file.display()))?;
        eprintln!("Wrote {}.", self.file.display());
        Ok(())
    }

    /// Says whether it worked.
    pub fn systemctl(&self, verb: &str) -> anyhow::Result<bool> {
        let mut command = Command::new("systemctl");
        command.args(["--quiet", verb]);
        match verb {
            "daemon-reload" => &mut command,
            // It complains of a unit that is not there yet.
            "is-enabled" => command.arg(self.name()).stderr(std::process::Stdio::null()),
            "enable" if self.file.exists() => command.arg(text(&self.file)?),
            _ => command.arg(self.name()),
        };
        Ok(command.status().context("cannot run systemctl; give --no-start where there is no systemd")?.success())
    }

    /// Has it run now, and after each boot.
    pub fn start(&self) -> anyhow::Result<()> {
        for verb in ["daemon-reload", "enable", "restart"] {
            let name = self.name();
            ensure!(
                self.systemctl(verb)?,
                "all is installed, but `systemctl {verb}` failed; see `journalctl -u {name}`"
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_users_text_stays_one_word_of_the_unit() {
        assert_eq!(super::quoted("a \"b\" 5% $HOME\\\nUser=x"), r#""a \"b\" 5%% $$HOME\\\nUser=x""#);
    }
}
