//! `ssh-config`, and the helper that OpenSSH calls by it.
//!
//! OpenSSH reads its key and its certificate before its proxy has run. So it first calls the helper while it reads its config.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::{Args, ValueEnum};
use outrigger_client::Config;
use outrigger_identity::files;
use outrigger_model::{names::check_name, ssh::DEFAULT_USER};
use russh::keys::{PrivateKey, PublicKey, ssh_key::LineEnding};

use super::{
    connection::{dial, new_key},
    handshake::pinned,
};
use crate::{
    Scope,
    gateway::stdio,
    output::{lasting_program, print},
};

pub const SUFFIX: &str = ".outrigger";

/// Prints a block for ~/.ssh/config. With that, MACHINE.outrigger is a host for ssh, scp, sftp, rsync, git and Ansible.
/// It is a machine of the current context, or of the one that is given here. MACHINE.CONTEXT.outrigger names another.
#[derive(Args)]
#[command(
    after_help = "Example:\n  mkdir -p -m 700 ~/.ssh\n  outrigger ssh-config >> ~/.ssh/config\n  rsync -a site/ web-1.outrigger:site/"
)]
pub struct SshConfig {}

fn dir() -> std::io::Result<PathBuf> {
    std::path::absolute(Config::user_path().with_file_name("ssh"))
}

/// A path as it can stand in the block, in quotes of either kind.
fn as_text(path: &std::path::Path) -> anyhow::Result<String> {
    let is_plain = |text: &&str| !text.contains(|letter: char| letter.is_control() || "'\"\\$".contains(letter));
    let text = path.to_str().filter(is_plain);
    Ok(text.with_context(|| format!("OpenSSH's config cannot name {}", path.display()))?.replace('%', "%%"))
}

impl SshConfig {
    pub fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        if let Some(name) = &scope.context {
            crate::commands::context::Contexts::find().read(name)?;
        }
        let (program, dir) = (as_text(&lasting_program()?)?, as_text(&dir()?)?);
        let context = scope.context.as_ref().map(|name| format!(" --context {name}")).unwrap_or_default();
        // An editor or a cron job that runs ssh does not have this shell's variables.
        let config = std::env::var_os("OUTRIGGER_CONFIG").filter(|path| !path.is_empty() && scope.context.is_none());
        let config = config.map(|path| as_text(&std::path::absolute(path)?)).transpose()?;
        let env = config.map(|path| format!("env 'OUTRIGGER_CONFIG={path}' ")).unwrap_or_default();
        let helper = |step: &str| format!("{env}'{program}' ssh-helper{context} {step} -- '{dir}' '%h' '%r'");
        // A name with a quote in it, as a repository could give a submodule, must never reach a shell.
        let hosts = format!("Match host \"*{SUFFIX},!*'*\" user \"*,!*'*\"");
        let lines = [
            "\n# Outrigger's machines, as MACHINE.outrigger. It needs OpenSSH 8.4 or later.".to_owned(),
            hosts.clone(),
            format!("    User {DEFAULT_USER}"),
            format!("    ProxyCommand {}", helper("connect")),
            format!("    IdentityFile \"{dir}/key\""),
            format!("    CertificateFile \"{dir}/%r@%h-cert.pub\""),
            format!("    UserKnownHostsFile \"{dir}/%h.known_hosts\""),
            "    IdentitiesOnly yes\n    StrictHostKeyChecking yes\n    UpdateHostKeys no\n    CheckHostIP no"
                .to_owned(),
            "    Ciphers ^aes256-gcm@openssh.com\n    ServerAliveInterval 15".to_owned(),
            format!("{hosts} exec \"{}\"", helper("certify")),
            "Match all\n".to_owned(),
        ];
        Ok(print(lines.join("\n"))?)
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum HelperStep {
    /// Writes the certificate and the host key. It says nothing, since the next step fails for the same reason and says that.
    Certify,
    Connect,
}

/// Blocks that were printed earlier call this, so its arguments never change.
#[derive(Args)]
pub struct Helper {
    step: HelperStep,
    dir: PathBuf,
    host: String,
    user: String,
}

impl Helper {
    /// One key serves all machines. It opens none without a certificate.
    fn key(&self) -> anyhow::Result<PrivateKey> {
        let path = self.dir.join("key");
        if !path.exists() {
            files::create_private_dir(&self.dir)?;
            let file = tempfile::NamedTempFile::new_in(&self.dir)?;
            std::fs::write(&file, new_key().to_openssh(LineEnding::LF)?)?;
            file.as_file().sync_all()?;
            // Ansible starts many at once, and all must have the same.
            let _ = file.persist_noclobber(&path);
        }
        PrivateKey::from_openssh(files::read(&path)?)
            .with_context(|| format!("{} is damaged; delete it", path.display()))
    }

    /// It is good for a moment only, so it need not survive a loss of power.
    fn write(&self, name: String, line: String) -> anyhow::Result<()> {
        let write = || {
            let file = tempfile::NamedTempFile::new_in(&self.dir)?;
            std::fs::write(&file, line + "\n")?;
            std::io::Result::Ok(_ = file.persist(self.dir.join(name))?)
        };
        Ok(write().map_err(files::naming(&self.dir))?)
    }

    async fn run(&self, mut scope: Scope) -> anyhow::Result<()> {
        let Self { host, user, .. } = self;
        let name = host.strip_suffix(SUFFIX).with_context(|| format!("{host} does not end in {SUFFIX}"))?;
        let (machine, context) =
            name.split_once('.').map_or((name, None), |(machine, context)| (machine, Some(context)));
        [machine].into_iter().chain(context).try_for_each(check_name).map_err(anyhow::Error::msg)?;
        ensure!(!user.contains('/'), "there is no user {user:?}");
        scope.context = context.map(str::to_owned).or(scope.context);

        let (client, key) = (scope.client()?, self.key()?.public_key().to_openssh()?);
        let connects = matches!(self.step, HelperStep::Connect);
        let grant = client.grant_ssh(machine, if user == DEFAULT_USER { "" } else { user }, &key, connects).await?;
        self.write(format!("{user}@{host}-cert.pub"), grant.certificate.clone())?;
        // The file is for this host alone, whatever port or alias OpenSSH looks it up by.
        self.write(format!("{host}.known_hosts"), format!("* {}", grant.host_key))?;
        if !connects {
            return Ok(());
        }
        let host_key = PublicKey::from_openssh(&grant.host_key)?.to_bytes()?;
        let (reader, writer) = tokio::io::split(dial(&client, machine, &grant).await?);
        match stdio(tokio::io::join(pinned(reader, &host_key), writer)).await {
            Err(error) if error.kind() == std::io::ErrorKind::InvalidData => Err(error.into()),
            // OpenSSH says so itself if the connection breaks.
            _ => Ok(()),
        }
    }

    pub async fn execute(self, scope: Scope) -> anyhow::Result<()> {
        let result = self.run(scope).await;
        if matches!(self.step, HelperStep::Connect) { result } else { Ok(()) }
    }
}
