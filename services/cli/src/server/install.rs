//! `server install`.

use std::{
    os::unix::net::UnixDatagram,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use clap::Args;
use outrigger_agent::systemd::{self, Unit};
use outrigger_identity::files;

use super::{Claimed, Settings, report::Report, settings::Flags};
use crate::{deployment::Ports, output::note};

/// The one of the package, which others are made from.
const UNIT: &str = include_str!("outrigger-server.service");
const USUAL_DIR: &str = "/var/lib/outrigger-server";

/// The same under systemd, with a user for each service. Run it again to change a flag.
#[derive(Args)]
#[command(
    after_help = "Example:\n  sudo outrigger server install --domain outrigger.example.com --acme-email ops@example.com"
)]
pub struct Install {
    #[command(flatten)]
    pub(super) flags: Flags,
    /// The unit's file.
    #[arg(long, value_name = "FILE", default_value = "/etc/systemd/system/outrigger-server.service")]
    unit: PathBuf,
    /// Sets all up and writes the unit, and does not call systemctl.
    #[arg(long)]
    no_start: bool,
}

pub fn tell_systemd_it_is_ready() {
    if let Some(socket) = std::env::var_os("NOTIFY_SOCKET") {
        let _ = UnixDatagram::unbound().and_then(|own| own.send_to(b"READY=1", socket));
    }
}

fn unit_text(program: &Path, dir: &Path) -> anyhow::Result<String> {
    let dir = systemd::text(dir)?;
    Ok(systemd::adapted(UNIT, USUAL_DIR, &dir, &[systemd::text(program)?, "server".into(), format!("--dir={dir}")]))
}

impl Install {
    /// Here rather than under systemd, so that its errors are seen.
    async fn set_up(&self) -> anyhow::Result<(Settings, Ports)> {
        let server = Claimed::new(&self.flags, true)?;
        server.stack.run(server.prepare()).await?.context("it was interrupted; run it again")?;
        systemd::keep_environment(&server.stack.deployment.0)?;
        Ok((server.settings, server.stack.ports.services))
    }

    pub async fn execute(self) -> anyhow::Result<()> {
        ensure!(nix::unistd::geteuid().is_root(), "this makes users and a service, so run it as root");
        ensure!(
            self.no_start || systemd::is_running(),
            "systemd does not run here; run `outrigger server` under your own init, after this with --no-start"
        );
        let (deployment, unit) = (self.flags.deployment()?, Unit { file: self.unit.clone() });
        let text = unit_text(&std::env::current_exe()?, &deployment.0)?;
        // A slip in a flag or in --dir must not stop, or replace, the server that runs.
        super::check_is_ours(&deployment)?;
        self.flags.over(Settings::read(&deployment)?)?;
        let condition = text.lines().find(|line| line.starts_with("Condition")).unwrap_or_default();
        let is_others = match files::read(&self.unit) {
            Ok(present) => !present.contains(condition),
            Err(_) => UNIT.lines().all(|line| line != condition) && !self.no_start && unit.systemctl("is-enabled")?,
        };
        ensure!(!is_others, "{} runs a server with another --dir; give that one, or another --unit", unit.name());

        let was_running = !self.no_start && unit.systemctl("is-active")?;
        if !self.no_start && unit.systemctl("is-enabled")? {
            unit.systemctl("stop")?;
        }
        let set_up = self.set_up().await;
        if set_up.is_err() && was_running && unit.systemctl("start")? {
            note("The server runs again, as it was.");
        }
        let (settings, ports) = set_up?;
        unit.write(&text)?;
        if self.no_start {
            return Ok(());
        }
        unit.start()?;
        Report::new(&deployment, &settings, ports).first().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_packages_unit_is_what_install_would_write() {
        assert_eq!(unit_text("/usr/bin/outrigger".as_ref(), USUAL_DIR.as_ref()).unwrap(), UNIT);
    }
}
