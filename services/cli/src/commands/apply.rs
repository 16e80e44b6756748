//! `apply`.

use std::{
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use clap::Args;
use outrigger_client::{Filter, Kind, Reason, Resource};

use outrigger_manifest::{Document, MAX_FILE_BYTES, locate_in};
use outrigger_model::{
    Invalid,
    views::{Applied, Items},
};

use crate::{
    Exit, Scope, Usage,
    output::{Output, note, plain},
};

/// Creates or updates resources from manifests. All are checked before any is stored. What `label`, `drain` or the console has set is kept, unless a manifest names it.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  outrigger apply -f examples/\n  outrigger get job hello -o yaml | outrigger apply -f - --dry-run"
)]
pub struct Apply {
    /// A YAML or JSON file, a directory of them, or - for stdin.
    #[arg(short = 'f', long = "filename", value_name = "FILE|DIR|-", required = true)]
    sources: Vec<PathBuf>,
    /// Also reads the folders within a directory.
    #[arg(short = 'R', long)]
    recursive: bool,
    /// Also deletes the jobs that an earlier import of the same crontab made, and that these manifests no longer have.
    #[arg(long)]
    prune: bool,
    /// Checks everything and says what would happen, but stores nothing.
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    output: Output,
}

/// The manifests of a directory, and those of the folders within it. A link to a folder is followed only at the top.
fn files(source: &Path, is_top: bool) -> io::Result<(Vec<PathBuf>, Vec<PathBuf>)> {
    if !source.is_dir() {
        return Ok((vec![source.to_owned()], Vec::new()));
    }
    let mut paths = fs::read_dir(source)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| path.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b".")));
    paths.sort();
    let (folders, mut own): (Vec<_>, Vec<_>) = paths.into_iter().partition(|path| path.is_dir());
    own.retain(|file| {
        file.extension()
            .is_some_and(|extension| ["yaml", "yml", "json"].iter().any(|known| extension.eq_ignore_ascii_case(known)))
    });
    let mut below = Vec::new();
    for folder in folders.iter().filter(|folder| is_top || !folder.is_symlink()) {
        // One that cannot be listed stands for itself: reading it fails, and passing over it is said.
        let (own, deeper) = files(folder, false).unwrap_or_else(|_| (vec![folder.clone()], Vec::new()));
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

fn refuse(errors: Vec<outrigger_manifest::Error>) -> anyhow::Error {
    errors.iter().for_each(|error| note(format_args!("error: {}", plain(&error.to_string()))));
    note("Nothing was stored.");
    Exit(1).into()
}

/// The names of these kinds are the whole project's, so `--cluster` must not take one from another cluster.
async fn check_none_is_elsewhere(
    client: &outrigger_client::Client,
    documents: &[Document],
    cluster: &str,
) -> anyhow::Result<()> {
    for Document { kind, resource, .. } in documents {
        let name = &resource.metadata.name;
        match kind {
            Kind::Machine => _ = client.get(&Filter::new(*kind).cluster(cluster).named(name)).await?,
            Kind::Job | Kind::Provider => {
                let stored = match client.get(&Filter::new(*kind).named(name)).await {
                    Err(error) if error.reason() == Some(Reason::NotFound) => continue,
                    stored => stored?,
                };
                if let Some(other) = stored.spec["placement"]["cluster"].as_str().filter(|own| *own != cluster) {
                    bail!(
                        "{} {name} is in cluster {other}; give this one another name, or move it by its placement",
                        kind.singular()
                    );
                }
            }
            _ => {}
        }
    }
    Ok(())
}

/// A flag fills in what a manifest leaves out, and may not contradict it.
fn narrow(document: &mut Document, scope: &Scope) -> Result<(), Invalid> {
    if let Some(flag) = &scope.cluster {
        let differs =
            |field, own: &str| Err(Invalid::new(field, format!("it is {own:?}, but --cluster says {flag:?}")));
        let Resource { spec, metadata, .. } = &mut document.resource;
        match (document.kind, spec["placement"]["cluster"].as_str()) {
            (Kind::Cluster, _) if metadata.name != *flag => return differs("metadata.name", &metadata.name),
            (Kind::Job | Kind::Run | Kind::Provider, None) => spec["placement"]["cluster"] = flag.clone().into(),
            (Kind::Job | Kind::Run | Kind::Provider, Some(own)) if own != flag => {
                return differs("spec.placement.cluster", own);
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

impl Apply {
    fn documents(&self, scope: &Scope) -> anyhow::Result<Vec<Document>> {
        let (mut documents, mut errors) = (Vec::new(), Vec::new());
        for source in &self.sources {
            let (mut own, below) = files(source, true).with_context(|| source.display().to_string())?;
            match below.first() {
                Some(first) if !self.recursive => note(format_args!(
                    "warning: passed over {} in the subfolders of {}, such as {}; -R applies them too",
                    if below.len() == 1 { "1 file".into() } else { format!("{} files", below.len()) },
                    source.display(),
                    first.display()
                )),
                _ => own.extend(below),
            }
            for file in own {
                let name = if file == Path::new("-") { "stdin".into() } else { file.display().to_string() };
                match outrigger_manifest::read(&name, &read(&file).context(name.clone())?) {
                    Ok(found) => documents.extend(found),
                    Err(found) => errors.extend(found),
                }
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

    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let (documents, client) = (self.documents(scope)?, scope.client()?);
        if let Some(cluster) = &scope.cluster {
            check_none_is_elsewhere(&client, &documents, cluster).await?;
        }
        let resources: Vec<_> = documents.iter().map(|document| document.resource.clone()).collect();
        let leftovers = super::leftovers::find(&client, &resources).await?;
        if !self.prune {
            super::leftovers::check(&client, &resources, &leftovers).await?;
        }
        let applied = if self.dry_run { client.dry_run(&resources).await } else { client.apply(&resources).await };
        let applied = applied.map_err(|error| {
            match error.fields().iter().filter_map(|(field, why)| locate_in(&documents, field, why)).collect::<Vec<_>>()
            {
                located if located.is_empty() => error.into(),
                located => refuse(located),
            }
        })?;

        for Resource { kind, metadata, .. } in leftovers.into_iter().filter(|_| self.prune) {
            if !self.dry_run {
                client.delete(&Filter::new(Kind::Job).named(&metadata.name)).await?;
            }
            note(format_args!(
                "{}/{} pruned{}",
                kind.to_lowercase(),
                metadata.name,
                if self.dry_run { " (dry run)" } else { "" }
            ));
        }

        let results: Items<Applied> = documents
            .iter()
            .zip(applied)
            .map(|(Document { resource, .. }, applied)| Applied {
                kind: resource.kind.clone(),
                name: resource.metadata.name.clone(),
                outcome: applied.outcome,
                revision: applied.revision,
            })
            .collect();
        let suffix = if self.dry_run { " (dry run)" } else { "" };
        let line = |Applied { kind, name, outcome, .. }: &Applied| {
            format!("{}/{name} {outcome}{suffix}\n", kind.to_lowercase())
        };
        self.output.print(&results, || results.items.iter().map(line).collect())
    }
}
