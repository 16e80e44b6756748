//! Putting a source into the working directory. Files that it does not have are left alone.

use std::{fs, path::PathBuf};

use outrigger_model::kinds::Source;

use crate::{git, workspace::Workspace};

pub struct Fetched {
    pub folder: PathBuf,
    pub hash: String,
    pub commit: String,
}

impl Fetched {
    /// A command's `destroy` runs where its `apply` did.
    pub fn nothing(workspace: &Workspace) -> Self {
        let folder =
            fs::read_to_string(workspace.applied_in()).ok().map(PathBuf::from).filter(|folder| folder.is_dir());
        Self {
            folder: folder.unwrap_or_else(|| workspace.path("")),
            hash: blake3::hash(b"").to_string(),
            commit: String::new(),
        }
    }
}

use crate::syntax::tidy;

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
    let (root, path) = (workspace.path("git"), source.path.as_deref().unwrap_or_default());
    let commit = git::check_out(&root, source)?;
    Ok(Fetched {
        folder: root.join(path),
        hash: blake3::hash(format!("{commit}\n{path}").as_bytes()).to_string(),
        commit,
    })
}
