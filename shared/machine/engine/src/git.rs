//! Checking out a repository, and the login that git uses for it and for child modules.

use std::{collections::BTreeSet, fs, io::Write, path::Path, process::Command};

use anyhow::ensure;
use data_encoding::BASE64;
use outrigger_model::kinds::Source;
use tempfile::NamedTempFile;

use crate::{GIT_SECRET, program, syntax::tidy};

/// The variables with which git logs in.
pub struct Login {
    variables: Vec<(String, String)>,
    _key: Option<NamedTempFile>,
}

/// The server that a token is meant for: the repository's, or else the one that an inline source names itself.
fn origin(source: &Source) -> anyhow::Result<Option<String>> {
    let urls = match source.text() {
        None => source.url.iter().cloned().collect::<Vec<_>>(),
        Some(text) => {
            let url = |string: &str| match string.strip_prefix("git::") {
                None if string.starts_with("github.com/") => Some("https://github.com".into()),
                url => url.map(str::to_owned),
            };
            text.split('"').filter_map(url).collect()
        }
    };
    let parsed = urls.iter().filter_map(|url| url::Url::parse(url).ok()).filter(|url| url.scheme().starts_with("http"));
    let mut origins: BTreeSet<_> = parsed.map(|url| url.origin().ascii_serialization()).collect();
    ensure!(
        origins.len() <= 1,
        "source.secretRef has a token, which is for one git host, but the text names {}; use an ssh key, or put the text \
         into a repository on the token's host",
        Vec::from_iter(origins).join(" and ")
    );
    Ok(origins.pop_first())
}

impl Login {
    pub fn to(source: &Source) -> anyhow::Result<Self> {
        let (mut variables, mut key) = (vec![("GIT_TERMINAL_PROMPT".to_owned(), "0".to_owned())], None);
        let mut ssh = "ssh -o BatchMode=yes -o StrictHostKeyChecking=accept-new".to_owned();
        match tidy(&std::env::var(GIT_SECRET).unwrap_or_default()).trim() {
            "" => {}
            pem if pem.starts_with("-----BEGIN") => {
                let file = key.insert(NamedTempFile::new()?);
                writeln!(file, "{pem}")?;
                variables.push(("OUTRIGGER_GIT_KEY".into(), file.path().display().to_string()));
                ssh += " -o IdentitiesOnly=yes -i \"$OUTRIGGER_GIT_KEY\"";
            }
            login => {
                let login = if login.contains(':') { login.to_owned() } else { format!("x-access-token:{login}") };
                let header = format!("Authorization: Basic {}", BASE64.encode(login.as_bytes()));
                let mut count: usize = std::env::var("GIT_CONFIG_COUNT").map_or(Ok(0), |count| count.parse())?;
                if let Some(origin) = origin(source)? {
                    variables.push((format!("GIT_CONFIG_KEY_{count}"), format!("http.{origin}/.extraHeader")));
                    variables.push((format!("GIT_CONFIG_VALUE_{count}"), header));
                    count += 1;
                }
                variables.push(("GIT_CONFIG_COUNT".into(), count.to_string()));
            }
        }
        variables.push(("GIT_SSH_COMMAND".into(), std::env::var("GIT_SSH_COMMAND").unwrap_or(ssh)));
        Ok(Self { variables, _key: key })
    }

    pub fn lend_to<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.envs(self.variables.iter().cloned()).env_remove(GIT_SECRET)
    }
}

/// Only one run is here at a time, so a lock is from one that was killed.
fn remove_locks(git_dir: &Path) {
    for lock in ["index.lock", "shallow.lock", "HEAD.lock", "config.lock"] {
        let _ = fs::remove_file(git_dir.join(lock));
    }
}

/// Gives the commit.
pub fn check_out(root: &Path, source: &Source) -> anyhow::Result<String> {
    let ([url, rev], login) =
        ([&source.url, &source.rev].map(|part| part.as_deref().unwrap_or_default()), Login::to(source)?);
    let git = |arguments: &[&str], what: &str| {
        let mut git = Command::new("git");
        program::read(login.lend_to(git.current_dir(root).args(["-c", "gc.autoDetach=false"]).args(arguments)), what)
    };
    fs::create_dir_all(root)?;
    remove_locks(&root.join(".git"));
    git(&["init", "--quiet", "--initial-branch=main"], "git init")?;

    let may_be_short_id = (4..40).contains(&rev.len()) && rev.bytes().all(|byte| byte.is_ascii_hexdigit());
    let wanted = if may_be_short_id && git(&["ls-remote", "--", url, rev], "git ls-remote")?.is_empty() {
        // A server takes only whole ids, so all history is needed to find it.
        let depth = if root.join(".git/shallow").exists() { "--unshallow" } else { "--quiet" };
        git(
            &["fetch", "--quiet", depth, "--", url, "+refs/heads/*:refs/all/heads/*", "+refs/tags/*:refs/all/tags/*"],
            "git fetch",
        )?;
        rev
    } else {
        git(&["fetch", "--quiet", "--depth=1", "--no-tags", "--", url, rev], "git fetch")?;
        "FETCH_HEAD"
    };
    let commit =
        git(&["rev-parse", "--verify", &format!("{wanted}^{{commit}}")], "finding the commit")?.trim().to_owned();
    git(&["checkout", "--quiet", "--force", "--detach", &commit], "git checkout")?;

    if root.join(".gitmodules").exists() {
        // A relative URL of a submodule starts from this.
        git(&["config", "--", "remote.origin.url", url], "git config")?;
        git(&["submodule", "--quiet", "sync", "--recursive"], "git submodule")?;
        // A repository from elsewhere must not be able to read this machine's.
        let is_local = url.starts_with('/') || url.starts_with("file://");
        let files = if is_local { "protocol.file.allow=always" } else { "protocol.file.allow=never" };
        git(
            &["-c", files, "submodule", "--quiet", "update", "--init", "--recursive", "--force", "--checkout"],
            "git submodule",
        )?;
    }
    Ok(commit)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_token_goes_to_one_host_or_to_none() {
        let of = |modules: &[&str]| {
            let text: String = modules.iter().map(|url| format!("module \"m\" {{ source = \"{url}\" }}\n")).collect();
            super::origin(&serde_json::from_value(serde_json::json!({"inline": text})).unwrap())
        };
        let own = "git::https://git.test/a.git";
        let found = of(&[own, "git::https://git.test/b.git", "git::ssh://other.test/c.git", "./d"]);
        assert_eq!(found.unwrap().as_deref(), Some("https://git.test"));
        for other in ["github.com/a/b", "git::https://other.test/b.git", "git::http://git.test/b.git"] {
            assert!(of(&[own, other]).is_err(), "{other}");
        }
    }
}
