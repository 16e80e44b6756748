//! Whom jobs run as. The machine says so, and no server can widen it.

use std::{
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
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
    dir: PathBuf,
    /// Once it has been seen it is not looked for again, since a home on the network may hang.
    has_dir: AtomicBool,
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
        Ok(Self { name: user.name, has_dir: user.dir.is_dir().into(), dir: user.dir, other })
    }

    /// `/`, until the user's own has been made.
    pub fn home(&self) -> &Path {
        if self.has_dir.load(Ordering::Relaxed) || self.dir.is_dir() {
            self.has_dir.store(true, Ordering::Relaxed);
            self.dir.as_path()
        } else {
            Path::new("/")
        }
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
            let nameless =
                || Ok(Account { name: geteuid().to_string(), dir: "/".into(), has_dir: true.into(), other: None });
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_home_that_is_made_after_the_agent_started_is_used() {
        let parent = tempfile::tempdir().unwrap();
        let (dir, gid) = (parent.path().join("ana"), nix::unistd::getegid());
        let user = User { name: "ana".into(), uid: geteuid(), gid, dir: dir.clone(), shell: PathBuf::new() };
        let account = Account::of(user).unwrap();
        assert_eq!(account.home(), Path::new("/"));
        std::fs::create_dir(&dir).unwrap();
        assert_eq!(account.home(), dir.as_path());
    }
}
