//! Putting a source into the working directory. Files that it does not have are left alone.

use std::{fs, io::Write, path::PathBuf, process::Command};

use data_encoding::BASE64;
use outrigger_model::kinds::Source;

use crate::{GIT_SECRET, program, workspace::Workspace};

pub struct Fetched {
    pub folder: PathBuf,
    pub hash: String,
    pub commit: String,
}

impl Fetched {
    pub fn nothing(workspace: &Workspace) -> Self {
        Self { folder: workspace.path(""), hash: blake3::hash(b"").to_string(), commit: String::new() }
    }
}

/// As editors save it.
pub fn tidy(text: &str) -> String {
    outrigger_text::unmarked(text).replace("\r\n", "\n")
}

pub fn fetch(workspace: &Workspace, source: &Source) -> anyhow::Result<Fetched> {
    let Some(text) = source.text().map(tidy) else { return from_git(workspace, source) };
    let folder = workspace.path("inline");
    fs::create_dir_all(&folder)?;
    if fs::read_to_string(folder.join("main.tf")).ok().as_ref() != Some(&text) {
        fs::write(folder.join("main.tf"), &text)?;
    }
    Ok(Fetched { folder, hash: blake3::hash(text.as_bytes()).to_string(), commit: String::new() })
}

fn from_git(workspace: &Workspace, source: &Source) -> anyhow::Result<Fetched> {
    let [url, rev, path] = [&source.url, &source.rev, &source.path].map(|part| part.as_deref().unwrap_or_default());
    let root = workspace.path("git");
    fs::create_dir_all(&root)?;
    let git = |arguments: &[&str]| {
        let mut git = Command::new("git");
        git.current_dir(&root)
            .env("GIT_TERMINAL_PROMPT", "0")
            .env_remove(GIT_SECRET)
            .args(["-c", "gc.autoDetach=false"])
            .args(arguments);
        git
    };
    // Only one run is here at a time, so a lock is from one that was killed.
    ["index.lock", "shallow.lock", "HEAD.lock", "config.lock"]
        .iter()
        .for_each(|lock| drop(fs::remove_file(root.join(".git").join(lock))));
    program::run(&mut git(&["init", "--quiet", "--initial-branch=main"]), "git init")?;

    let mut fetch = git(&["fetch", "--quiet", "--depth=1", "--no-tags", "--", url, rev]);
    let (secret, mut key) = (tidy(&std::env::var(GIT_SECRET).unwrap_or_default()), tempfile::NamedTempFile::new()?);
    let mut ssh = "ssh -o BatchMode=yes -o StrictHostKeyChecking=accept-new".to_owned();
    match secret.trim() {
        "" => {}
        pem if pem.starts_with("-----BEGIN") => {
            writeln!(key, "{pem}")?;
            fetch.env("OUTRIGGER_GIT_KEY", key.path());
            ssh += " -o IdentitiesOnly=yes -i \"$OUTRIGGER_GIT_KEY\"";
        }
        login => {
            let login = if login.contains(':') { login.to_owned() } else { format!("x-access-token:{login}") };
            let header = format!("Authorization: Basic {}", BASE64.encode(login.as_bytes()));
            fetch.envs([
                ("GIT_CONFIG_COUNT", "1"),
                ("GIT_CONFIG_KEY_0", "http.extraHeader"),
                ("GIT_CONFIG_VALUE_0", &header),
            ]);
        }
    }
    program::run(fetch.env("GIT_SSH_COMMAND", std::env::var("GIT_SSH_COMMAND").unwrap_or(ssh)), "git fetch")?;
    let commit = program::read(&mut git(&["rev-parse", "FETCH_HEAD^{commit}"]), "git rev-parse")?.trim().to_owned();
    program::run(&mut git(&["checkout", "--quiet", "--force", "--detach", &commit]), "git checkout")?;
    Ok(Fetched {
        folder: root.join(path),
        hash: blake3::hash(format!("{commit}\n{path}").as_bytes()).to_string(),
        commit,
    })
}
