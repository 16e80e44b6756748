//! Whom jobs run as. The machine says so, and no server can widen it.

use std::{
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use nix::unistd::geteuid;
use outrigger_worker::Failure;

use crate::{
    supervisor,
    users::{self, User},
};

pub struct Account {
    pub name: String,
    pub home: PathBuf,
    /// Absent for the agent's own user.
    pub other: Option<supervisor::User>,
}

/// The first is the default.
pub struct Accounts(Vec<Account>);

impl Account {
    fn of(user: User) -> anyhow::Result<Self> {
        let mut other = None;
        if user.uid != geteuid() {
            ensure!(
                geteuid().is_root(),
                "--run-as {}: only an agent that runs as root can run jobs as another user",
                user.name
            );
            other = Some(supervisor::User { uid: user.uid.into(), gid: user.gid.into(), groups: user.groups()? });
        }
        Ok(Self { name: user.name, home: if user.dir.is_dir() { user.dir } else { "/".into() }, other })
    }
}

impl Accounts {
    pub fn new(run_as: &[String]) -> anyhow::Result<Self> {
        let find = |name: &String| {
            users::find(name)?.with_context(|| format!("--run-as {name}: there is no such user")).and_then(Account::of)
        };
        let mut accounts = run_as.iter().map(find).collect::<anyhow::Result<Vec<_>>>()?;
        if accounts.is_empty() {
            // In a container, a uid may have no name.
            let nameless = || Ok(Account { name: geteuid().to_string(), home: "/".into(), other: None });
            accounts.push(users::own()?.map_or_else(nameless, Account::of)?);
        }
        Ok(Self(accounts))
    }

    /// Refuses a directory whose keys a job's user could get at, and says so if jobs run as the agent itself.
    pub fn check_apart_from(&self, dir: &Path) -> anyhow::Result<()> {
        if let Some(own) = self.0.iter().find(|account| account.other.is_none()) {
            tracing::warn!(
                "jobs are trusted as the agent is: they run as its own user, {}, and can read its keys",
                own.name
            );
        }
        let files = std::fs::read_dir(dir)?.map(|entry| Ok((entry?.path(), 0o077))).collect::<io::Result<Vec<_>>>()?;
        for (path, too_open) in files.into_iter().filter(|(path, _)| path.is_file()).chain([(dir.to_owned(), 0o022)]) {
            let metadata = path.metadata()?;
            let is_exposed = |user: &supervisor::User| metadata.uid() == user.uid || metadata.mode() & too_open != 0;
            if let Some(account) = self.0.iter().find(|account| account.other.as_ref().is_some_and(is_exposed)) {
                bail!(
                    "{} is open to {}, whom jobs run as; run `chown -R root: {2} && chmod -R go= {2}`",
                    path.display(),
                    account.name,
                    dir.display()
                );
            }
        }
        Ok(())
    }

    pub fn names(&self) -> Vec<String> {
        self.0.iter().map(|account| account.name.clone()).collect()
    }

    /// The account for a run's `user`.
    pub fn choose(&self, user: &str) -> Result<&Account, String> {
        let found = self.0.iter().find(|account| user.is_empty() || account.name == user);
        found.ok_or_else(|| {
            format!("this machine does not run jobs as {user}: its agent's --run-as does not name that user")
        })
    }
}

/// With the code that a shell gives for a command that it may not run.
pub fn refusal(why: String) -> Failure {
    Failure::new(why).with_exit_code(126)
}
