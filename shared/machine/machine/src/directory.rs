//! A machine's directory. Its private keys are made here, and never leave.

use std::{
    fs::{File, Permissions, TryLockError},
    io,
    os::unix::fs::{FileExt, PermissionsExt},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use data_encoding::HEXLOWER;
use outrigger_identity::{authority, files, random_hex, sealing::SealingKey, signing};
use outrigger_proto::v1::Membership;
use serde::{Deserialize, Serialize};

use crate::Error;

const RECORD: &str = "machine.json";
const RELEASE_KEYS: &str = "release.pub";

/// What control last said of the machine.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub uid: String,
    pub name: String,
    pub project: String,
    pub cluster: String,
    pub control: String,
    pub worker_ingress: String,
    pub node_edge: String,
    pub certificate: String,
    pub ca_bundle: String,
    /// In hex.
    signing_keys: Vec<String>,
    /// Milliseconds since 1970, on this machine's clock.
    renew_at: u64,
}

impl Record {
    pub fn read(dir: &Path) -> io::Result<Self> {
        let path = dir.join(RECORD);
        serde_json::from_str(&files::read(&path)?).map_err(|error| files::naming(&path)(error.into()))
    }

    pub fn signing_keys(&self) -> Vec<Vec<u8>> {
        self.signing_keys.iter().filter_map(|key| HEXLOWER.decode(key.as_bytes()).ok()).collect()
    }

    pub fn renew_at(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_millis(self.renew_at)
    }
}

impl From<Membership> for Record {
    fn from(membership: Membership) -> Self {
        let endpoints = membership.endpoints.unwrap_or_default();
        Self {
            uid: membership.machine_uid,
            name: membership.name,
            project: membership.project,
            cluster: membership.cluster,
            control: endpoints.control,
            worker_ingress: endpoints.worker_ingress,
            node_edge: endpoints.node_edge,
            certificate: membership.certificate,
            ca_bundle: membership.ca_bundle,
            signing_keys: membership.signing_keys.iter().map(|key| HEXLOWER.encode(key)).collect(),
            renew_at: (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64)
                .saturating_add(membership.renew_after_ms),
        }
    }
}

pub struct Directory {
    pub path: PathBuf,
    /// Holds the lock.
    _starts: File,
    pub starts: u32,
    pub key: String,
    pub sealing_key: SealingKey,
    pub credential: String,
}

impl Directory {
    pub fn has_joined(path: &Path) -> io::Result<bool> {
        path.join(RECORD).try_exists().map_err(files::naming(path))
    }

    /// The keys are written before the join, so that one whose reply was lost can be repeated.
    pub fn open(path: &Path) -> Result<Self, Error> {
        files::create_private_dir(path)?;
        let counter = path.join("starts");
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(&counter)
            .map_err(files::naming(&counter))?;
        file.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => {
                Error::Refused(format!("another agent is using {}; stop it, or give another --dir", path.display()))
            }
            TryLockError::Error(error) => error.into(),
        })?;
        file.set_permissions(Permissions::from_mode(0o600))?;
        // Written in place and at one width, so that it needs no room on a full disk.
        let starts = io::read_to_string(&file)?.trim().parse().unwrap_or(0_u32) + 1;
        file.write_all_at(format!("{starts:010}\n").as_bytes(), 0)
            .and_then(|()| file.sync_data())
            .map_err(files::naming(&counter))?;

        // Control knows the keys that the machine joined with, so a new one in place of a lost one would not work.
        let has_joined = Self::has_joined(path)?;
        let damaged = |name: &str, how: &str| {
            Error::Refused(format!(
                "{} is {how}, though this machine has joined; put it back, or join again with an empty --dir and a new join token",
                path.join(name).display()
            ))
        };
        let read = |name: &str, new: String| match path.join(name) {
            file if has_joined && !file.try_exists()? => Err(damaged(name, "missing")),
            file => Ok(files::read_or_create(&file, || new)?),
        };
        let key = read("machine.key", authority::generate_key()?)?;
        authority::certificate_request(&key).map_err(|_| damaged("machine.key", "damaged"))?;
        let sealing_key = SealingKey::parse(&read("sealing.key", random_hex::<32>() + "\n")?);
        let credential = read("worker.credential", random_hex::<32>() + "\n")?.trim().to_owned();
        if credential.is_empty() || !credential.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(damaged("worker.credential", "damaged"));
        }
        let sealing_key = sealing_key.map_err(|_| damaged("sealing.key", "damaged"))?;
        Ok(Self { path: path.to_owned(), _starts: file, starts, key, sealing_key, credential })
    }

    /// The first that control names are kept for good, so that control cannot later have a program of its own run.
    pub fn pin_release_keys(&self, keys: &[bytes::Bytes]) -> io::Result<()> {
        let path = self.path.join(RELEASE_KEYS);
        if keys.is_empty() || path.try_exists()? {
            return Ok(());
        }
        files::write_private(&path, keys.iter().map(|key| HEXLOWER.encode(key) + "\n").collect::<String>())
    }

    pub fn release_keys(&self) -> io::Result<Vec<bytes::Bytes>> {
        Ok(signing::public_keys_in(&files::read(&self.path.join(RELEASE_KEYS))?))
    }

    pub fn save(&self, record: &Record) -> io::Result<()> {
        files::write_private(&self.path.join(RECORD), serde_json::to_string_pretty(record)? + "\n")
    }
}
