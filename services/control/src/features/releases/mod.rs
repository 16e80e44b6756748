//! The agent programs that the server hands out. The release key signs them, and no service holds that.

mod command;

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
    sync::{Arc, Weak},
};

use bytes::Bytes;
use outrigger_identity::signing;
use outrigger_model::DEFAULT_PROJECT;
use outrigger_proto::{
    Reason,
    v1::{BlobPart, Program, Release, Signed},
};
use prost::Message;
use semver::Version;
use tonic::Status;

use crate::features::context::Context;

pub struct Releases {
    context: Context,
    /// The programs that are being downloaded. Anyone may ask for one, so each is in memory once, and one is read at a time.
    in_use: tokio::sync::Mutex<HashMap<String, Weak<[u8]>>>,
}

/// Marks what a new machine of each architecture gets: the highest version that is not newer than the server's, since
/// an agent may be older than its server and not newer. Of two such, the first, which was added later.
fn mark_handed_out(releases: &mut [Release], server: &Version) {
    let mut best = BTreeMap::new();
    for (index, program) in releases.iter().enumerate().filter_map(|(index, it)| Some((index, it.program.clone()?))) {
        if let Some(version) = Version::parse(&program.version).ok().filter(|version| version <= server) {
            let best = best.entry(program.arch).or_insert((version.clone(), index));
            if version > best.0 {
                *best = (version, index);
            }
        }
    }
    best.into_values().for_each(|(_, index)| releases[index].is_handed_out = true);
}

impl Releases {
    pub fn new(context: &Context) -> Arc<Self> {
        Arc::new(Self { context: context.clone(), in_use: Default::default() })
    }

    pub async fn upload(&self, part: BlobPart) -> Result<u64, Status> {
        self.context.blobs(DEFAULT_PROJECT).await?.put(part).await
    }

    fn verify(&self, signed: &Signed) -> Result<Program, Status> {
        let keys = self.context.keys.release_keys().map_err(|_| {
            Reason::Refused
                .status("control has no release.pub; `outrigger init --renew` writes it into control's folder")
        })?;
        let program: Program = signing::verify(signed, &keys)
            .map_err(|_| Reason::Invalid.status("this server's release key did not sign it; give its release.key"))?;
        if Version::parse(&program.version).is_err() || !command::ARCHITECTURES.contains(&&*program.arch) {
            return Err(Reason::Invalid.status("a program needs a version such as 1.2.3, and is for x86_64 or aarch64"));
        }
        Ok(program)
    }

    /// For a program that has been uploaded. Says whether it is new.
    pub async fn add(&self, signed: &Signed, actor: &str) -> Result<bool, Status> {
        let program = self.verify(signed)?;
        let blob = self.context.blobs(DEFAULT_PROJECT).await?.find(&program.digest).await?;
        if blob.bytes != program.bytes {
            return Err(Reason::Invalid.status("the program does not have the size that was signed"));
        }
        Ok(self.context.db.add_release(&program, &signed.encode_to_vec(), blob.id, actor).await?)
    }

    /// Adds those of `releases.bundled_dir`, where each `DIGEST` has a `DIGEST.signed` beside it.
    pub async fn add_bundled(&self) {
        let Some(dir) = &self.context.config.releases.bundled_dir else { return };
        let files = std::fs::read_dir(dir.relative()).into_iter().flatten().flatten().map(|entry| entry.path());
        for file in files.filter(|file| file.extension().is_some_and(|it| it == "signed")) {
            if let Err(error) = self.add_file(&file).await {
                tracing::error!("cannot add the agent of {}: {error:#}", file.display());
            }
        }
    }

    async fn add_file(&self, file: &Path) -> anyhow::Result<()> {
        let signed = Signed::decode(&*tokio::fs::read(file).await?)?;
        let digest = self.verify(&signed)?.digest;
        if !self.has(&digest).await? {
            let program = tokio::fs::read(file.with_extension("")).await?.into();
            outrigger_proto::put_blob(&digest, &program, |part| self.upload(part)).await?;
            self.add(&signed, "server").await?;
        }
        Ok(())
    }

    async fn has(&self, digest: &str) -> Result<bool, Status> {
        Ok(self.context.db.releases().await?.iter().flat_map(|it| &it.program).any(|program| program.digest == digest))
    }

    pub async fn list(&self) -> Result<Vec<Release>, Status> {
        let mut releases = self.context.db.releases().await?;
        mark_handed_out(&mut releases, &Version::parse(env!("CARGO_PKG_VERSION")).expect("cargo checks the version"));
        Ok(releases)
    }

    pub async fn delete(&self, digest: &str, actor: &str) -> Result<(), Status> {
        let is_gone = !digest.contains('\0') && self.context.db.delete_release(digest, actor).await?;
        is_gone.then_some(()).ok_or_else(unknown)
    }

    /// Other blobs are states, and hold secrets.
    pub async fn program(&self, digest: &str) -> Result<Bytes, Status> {
        if !self.has(digest).await? {
            return Err(unknown());
        }
        let mut in_use = self.in_use.lock().await;
        in_use.retain(|_, program| program.strong_count() > 0);
        let program = match in_use.get(digest).and_then(Weak::upgrade) {
            Some(program) => program,
            None => Arc::from(self.context.blobs(DEFAULT_PROJECT).await?.read(digest).await?),
        };
        in_use.insert(digest.to_owned(), Arc::downgrade(&program));
        Ok(Bytes::from_owner(program))
    }

    /// The programs that new machines get.
    pub async fn handed_out(&self) -> Result<HandedOut, Status> {
        Ok(HandedOut(self.list().await?.into_iter().filter(|it| it.is_handed_out).flat_map(|it| it.program).collect()))
    }
}

pub struct HandedOut(Vec<Program>);

impl HandedOut {
    /// The line to paste on a new machine. It is empty if there is nothing to hand out.
    pub fn command(&self, web: &str, join_token: &str) -> String {
        if self.0.is_empty() { String::new() } else { command::line(&self.0, web, join_token) }
    }
}

fn unknown() -> Status {
    Reason::NotFound.status("there is no agent program with that digest; `outrigger release list` shows them")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_machine_gets_the_highest_version_that_is_not_newer_than_the_server() {
        let latest_first =
            [("0.11.0", "a"), ("0.9.0", "a"), ("0.10.0", "a"), ("0.10.0", "a"), ("0.1.0", "b"), ("1.0.0", "c")];
        let mut releases = latest_first.map(|(version, arch)| Release {
            program: Some(Program { version: version.into(), arch: arch.into(), ..Program::default() }),
            ..Release::default()
        });
        mark_handed_out(&mut releases, &Version::new(0, 10, 0));
        assert_eq!(releases.map(|release| release.is_handed_out), [false, false, true, false, true, false]);
    }
}
