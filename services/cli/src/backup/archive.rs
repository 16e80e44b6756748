//! A backup's file: a tar archive, encrypted with age under a passphrase.
//!
//! It holds `backup.json`, the deployment's files under `deployment/`, and a dump in `pg_dump`'s custom format. tar must
//! know an entry's size beforehand, so the dump is cut into `database/00000000` and on, and never lies on a disk in the clear.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufReader, Read, Write},
    iter,
    path::{Component, Path, PathBuf},
};

use age::{DecryptError, scrypt, secrecy::SecretString};
use anyhow::{Context, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;
const PART_BYTES: u64 = 8 * 1024 * 1024;
pub const MAX_FILE_BYTES: u64 = 1024 * 1024;
/// Fixed, so that a small machine can open what a fast one wrote. It takes 256 MiB.
const WORK_FACTOR: u8 = 18;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Label {
    format: u32,
    pub release: String,
    /// The database's. A release that knows it can restore the backup.
    pub schema: i32,
    pub created_at: jiff::Timestamp,
}

/// By their paths within the deployment's directory.
pub type Files = BTreeMap<PathBuf, Vec<u8>>;

pub fn write(
    out: impl Write,
    passphrase: SecretString,
    schema: i32,
    files: &Files,
    mut dump: impl Read,
) -> anyhow::Result<()> {
    let mut recipient = scrypt::Recipient::new(passphrase);
    recipient.set_work_factor(WORK_FACTOR);
    let mut archive =
        tar::Builder::new(age::Encryptor::with_recipients(iter::once(&recipient as _))?.wrap_output(out)?);
    let label =
        Label { format: FORMAT, release: env!("CARGO_PKG_VERSION").into(), schema, created_at: jiff::Timestamp::now() };
    let mut add = |path: &Path, data: &[u8]| {
        let mut header = tar::Header::new_gnu();
        header.set_size(data.len() as u64);
        header.set_mode(0o600);
        header.set_mtime(label.created_at.as_second() as u64);
        archive.append_data(&mut header, path, data)
    };
    add("backup.json".as_ref(), &serde_json::to_vec(&label)?)?;
    files.iter().try_for_each(|(path, data)| add(&Path::new("deployment").join(path), data))?;
    let mut part = Vec::new();
    for number in 0_u32.. {
        part.clear();
        if dump.by_ref().take(PART_BYTES).read_to_end(&mut part)? == 0 {
            break;
        }
        add(format!("database/{number:08}").as_ref(), &part)?;
    }
    Ok(archive.into_inner()?.finish()?.flush()?)
}

/// Reads a file to its end, which alone shows that it is whole. The dump goes to `dump`.
pub fn read(file: &Path, passphrase: &SecretString, dump: &mut impl Write) -> anyhow::Result<(Label, Files)> {
    let mut identity = scrypt::Identity::new(passphrase.clone());
    identity.set_max_work_factor(WORK_FACTOR + 2);
    let sealed = age::Decryptor::new_buffered(BufReader::new(File::open(file)?));
    let opened = sealed.ok().context("it is not a backup of Outrigger")?.decrypt(iter::once(&identity as _));
    let mut archive = tar::Archive::new(Undamaged(opened.map_err(|error| match error {
        DecryptError::DecryptionFailed | DecryptError::KeyDecryptionFailed => anyhow!("the passphrase is wrong"),
        other => anyhow!("it cannot be opened: {other}"),
    })?));

    let (mut label, mut files) = (None, Files::new());
    for entry in archive.entries()? {
        let mut entry = entry?;
        let path = entry.path()?.into_owned();
        if label.is_none() {
            let found: Label = serde_json::from_reader(entry).context("it is not a backup of Outrigger")?;
            let known = found.format <= FORMAT && found.schema <= outrigger_db::SCHEMA_VERSION;
            ensure!(known, "Outrigger {} made it; restore it with that release or a later one", found.release);
            label = Some(found);
        } else if path.starts_with("database") {
            io::copy(&mut entry, dump)?;
        } else if let Ok(within) = path.strip_prefix("deployment")
            && within.components().all(|part| matches!(part, Component::Normal(_)))
            && entry.size() <= MAX_FILE_BYTES
        {
            entry.read_to_end(files.entry(within.to_owned()).or_default())?;
        } else {
            bail!("it holds {}, which no backup does", path.display());
        }
    }
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    Ok((label.context("it is not a backup of Outrigger")?, files))
}

/// Says what a failure to decrypt means.
struct Undamaged<R>(R);

impl<R: Read> Read for Undamaged<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| io::Error::other(format!("it is damaged or cut short ({error})")))
    }
}
