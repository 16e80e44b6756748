//! Reading the manifests that `-f` names.

use std::{
    collections::HashSet,
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use clap::Args;
use outrigger_client::{Kind, Resource};
use outrigger_manifest::{Document, MAX_FILE_BYTES};
use outrigger_model::Invalid;
use serde_json::Value;

use crate::{
    Exit, Scope, Usage,
    output::{note, plain},
};

#[derive(Args)]
pub struct Manifests {
    /// A YAML or JSON file, a directory of them, or - for stdin.
    #[arg(short = 'f', long = "filename", value_name = "FILE|DIR|-", required = true)]
    pub sources: Vec<PathBuf>,
    /// Also reads the folders within a directory, but for hidden ones.
    #[arg(short = 'R', long)]
    pub recursive: bool,
}

/// The manifests of a directory, and those of the folders within it. `seen` has the folders that are not to be entered.
fn files(source: &Path, seen: &mut HashSet<PathBuf>) -> io::Result<(Vec<PathBuf>, Vec<PathBuf>)> {
    if !source.is_dir() {
        return Ok((vec![source.to_owned()], Vec::new()));
    }
    let real = source.canonicalize()?;
    // A link to a folder above the first one would lead back to it, by way of all that is beside it.
    if seen.is_empty() {
        seen.extend(real.ancestors().map(Path::to_owned));
    }
    seen.insert(real);
    let mut paths = fs::read_dir(source)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| path.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b".")));
    paths.sort();
    let (folders, mut own): (Vec<_>, Vec<_>) = paths.into_iter().partition(|path| path.is_dir());
    own.retain(|file| {
        file.extension()
            .is_some_and(|extension| ["yaml", "yml", "json"].iter().any(|known| extension.eq_ignore_ascii_case(known)))
    });
    let mut below = Vec::new();
    for folder in &folders {
        if folder.canonicalize().is_ok_and(|real| seen.contains(&real)) {
            continue;
        }
        // One that cannot be listed stands for itself: reading it fails, and passing over it is said.
        let (own, deeper) = files(folder, seen).unwrap_or_else(|_| (vec![folder.clone()], Vec::new()));
        below.extend(own.into_iter().chain(deeper));
    }
    Ok((own, below))
}

/// A file, or stdin for `-`.
pub fn open(file: &Path) -> io::Result<Box<dyn Read>> {
    Ok(if file == Path::new("-") { Box::new(io::stdin()) } else { Box::new(fs::File::open(file)?) })
}

pub fn read_bytes(file: &Path) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open(file)?.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= MAX_FILE_BYTES, "it is larger than the limit of {} MiB", MAX_FILE_BYTES >> 20);
    Ok(bytes)
}

fn read(file: &Path) -> anyhow::Result<String> {
    Ok(outrigger_text::decode(&read_bytes(file)?)?.into_owned())
}

pub fn refuse(errors: Vec<outrigger_manifest::Error>) -> anyhow::Error {
    errors.iter().for_each(|error| note(format_args!("error: {}", plain(&error.to_string()))));
    note("Nothing was stored.");
    Exit(1).into()
}

/// A flag fills in what a manifest leaves out, and may not contradict it.
fn narrow(document: &mut Document, scope: &Scope) -> Result<(), Invalid> {
    if let Some(flag) = &scope.cluster {
        let differs =
            |field: &str, own: &str| Err(Invalid::new(field, format!("it is {own:?}, but --cluster says {flag:?}")));
        let place = |work: &mut Value, path: &str| match work["placement"]["cluster"].as_str() {
            Some(own) if own != flag => differs(&format!("{path}.placement.cluster"), own),
            _ => {
                work["placement"]["cluster"] = flag.clone().into();
                Ok(())
            }
        };
        let Resource { spec, metadata, .. } = &mut document.resource;
        match document.kind {
            Kind::Cluster if metadata.name != *flag => return differs("metadata.name", &metadata.name),
            Kind::Job | Kind::Run | Kind::Provider => place(spec, "spec")?,
            Kind::Workflow => {
                let steps = spec["steps"].as_array_mut().into_iter().flatten().enumerate();
                for (index, step) in steps.filter(|(_, step)| step["job"].is_null() && step["approval"].is_null()) {
                    place(step, &format!("spec.steps[{index}]"))?;
                }
            }
            _ => {}
        }
    }
    let metadata = &mut document.resource.metadata;
    let mut parts = vec![("project", &mut metadata.project, &scope.project)];
    if document.kind.is_namespaced() {
        parts.extend([
            ("cluster", &mut metadata.cluster, &scope.cluster),
            ("namespace", &mut metadata.namespace, &scope.namespace),
        ]);
    }
    for (name, own, flag) in parts {
        match flag {
            Some(flag) if own.is_empty() => own.clone_from(flag),
            Some(flag) if own != flag => {
                return Err(Invalid::new(
                    format!("metadata.{name}"),
                    format!("it is {own:?}, but --{name} says {flag:?}"),
                ));
            }
            _ => {}
        }
    }
    Ok(())
}

impl Manifests {
    /// `prunes` says that whatever these lack is to be deleted, so that none may be passed over.
    pub fn read(&self, scope: &Scope, prunes: bool) -> anyhow::Result<Vec<Document>> {
        let (mut documents, mut errors) = (Vec::new(), Vec::new());
        for source in &self.sources {
            let (mut own, below) = files(source, &mut HashSet::new()).with_context(|| source.display().to_string())?;
            match below.first() {
                Some(first) if !self.recursive && prunes => bail!(Usage(format!(
                    "the subfolders of {} hold manifests, such as {}, and --prune would delete what they made; give -R, or name each file",
                    source.display(),
                    first.display()
                ))),
                Some(first) if !self.recursive => note(format_args!(
                    "warning: passed over {} in the subfolders of {}, such as {}; -R applies them too",
                    if below.len() == 1 { "1 file".into() } else { format!("{} files", below.len()) },
                    source.display(),
                    first.display()
                )),
                _ => own.extend(below),
            }
            let earlier = documents.len();
            for file in own {
                let name = if file == Path::new("-") { "stdin".into() } else { file.display().to_string() };
                let text = read(&file).context(name.clone())?;
                // A redirection that failed leaves such a file.
                if prunes && file != *source && text.trim().is_empty() {
                    bail!("{name} is empty, and --prune would delete what it held; delete the file if you mean that");
                }
                match outrigger_manifest::read(&name, &text) {
                    Ok(found) => documents.extend(found),
                    Err(found) => errors.extend(found),
                }
            }
            // It is more likely a failed checkout or template than a wish to delete everything.
            if prunes && documents.len() == earlier && errors.is_empty() {
                bail!(
                    "there is no resource in {}, so nothing is pruned; `delete -f` deletes a whole set of manifests",
                    source.display()
                );
            }
        }
        errors.extend(
            documents
                .iter_mut()
                .filter_map(|document| narrow(document, scope).err().map(|invalid| document.error(&invalid))),
        );
        if !errors.is_empty() {
            return Err(refuse(errors));
        }
        if documents.is_empty() {
            bail!(
                "there is no resource in {}",
                self.sources.iter().map(|source| source.display().to_string()).collect::<Vec<_>>().join(" or ")
            );
        }
        // Beside others that take it, a kind of the whole project has no use for either flag.
        let (cluster, namespace) = (scope.cluster.is_some(), scope.namespace.is_some());
        for (cluster, namespace) in [(cluster, false), (false, namespace)] {
            let mut checks = documents.iter().map(|document| document.kind.check_scope(cluster, namespace));
            if let (false, Some(Err(why))) = (checks.clone().any(|check| check.is_ok()), checks.next()) {
                bail!(Usage(format!("{why}; leave out --{}", if cluster { "cluster" } else { "namespace" })));
            }
        }
        Ok(documents)
    }
}
