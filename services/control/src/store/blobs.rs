//! Blobs: large values that are named by their SHA-256, and stored in parts that are compressed and encrypted.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::Bytes;
use data_encoding::HEXLOWER;
use miniz_oxide::{deflate::compress_to_vec, inflate::decompress_to_vec_with_limit};
use outrigger_db::{Db, blobs::Blob};
use outrigger_identity::{
    random_hex,
    vault::{Encrypted, Vault},
};
use outrigger_orders::state::MAX_BYTES;
use outrigger_proto::{BLOB_PART_BYTES, Reason, v1::BlobPart};
use parking_lot::Mutex;
use ring::digest::{Context, SHA256};
use tonic::Status;

use super::{Secrets, bucket::Bucket};

const PART: u64 = BLOB_PART_BYTES as u64;
/// The most that a call with a part may hold.
pub const MAX_CALL_BYTES: usize = BLOB_PART_BYTES + 4096;
/// For a project's blobs that nothing names, such as uploads that were given up.
const QUOTA: u64 = 4 << 30;
/// How long one of those is kept.
pub const GRACE: Duration = Duration::from_secs(6 * 3600);
/// The vault's key protects this one, so that a rotation need not rewrite any blob.
const KEY: &str = "blob/key";

/// How much of a part is tried, to see whether compressing it is worth the time.
const SAMPLE_BYTES: usize = 16 * 1024;
const MAX_UPLOADS: usize = 4096;

/// What the blobs of all projects share.
pub struct Stores {
    bucket: Option<Bucket>,
    /// For each blob on its way in, how many of its parts have been hashed, and their hash so far. Without it, they are read back.
    hashes: Mutex<HashMap<i64, (u64, Context)>>,
}

impl Stores {
    pub fn new(bucket: Option<Bucket>) -> Self {
        Self { bucket, hashes: Mutex::default() }
    }

    /// A folder for an artifact's blob, if there is a bucket. An id would not do, since a restored database gives it again.
    pub fn new_place(&self) -> Option<String> {
        self.bucket.as_ref().map(|_| random_hex::<16>())
    }

    fn bucket(&self) -> Result<&Bucket, Status> {
        self.bucket
            .as_ref()
            .ok_or_else(|| Reason::Refused.status("the artifact is in a bucket, and control has no setting s3"))
    }

    /// Deletes some blobs that no artifact has any more. Says whether it found any.
    pub async fn collect(&self, db: &Db) -> Result<bool, Status> {
        let unused = db.unused_artifact_blobs(self.bucket.is_some()).await?;
        for blob in &unused {
            if let Some(place) = &blob.place {
                self.bucket()?.clear(place).await?;
            }
            db.delete_artifact_blob(blob).await?;
        }
        Ok(!unused.is_empty())
    }

    fn hashed(&self, blob: &Blob) -> (u64, Context) {
        self.hashes.lock().get(&blob.id).cloned().unwrap_or_else(|| (0, Context::new(&SHA256)))
    }

    fn note_hashed(&self, blob: &Blob, parts: u64, hash: Context) {
        let mut hashes = self.hashes.lock();
        if hashes.len() >= MAX_UPLOADS {
            hashes.clear();
        }
        hashes.insert(blob.id, (parts, hash));
    }
}

/// One project's.
#[derive(Clone)]
pub struct Blobs {
    db: Db,
    project: String,
    vault: Arc<Vault>,
    stores: Arc<Stores>,
}

fn internal(error: impl std::fmt::Display) -> Status {
    Reason::Internal.status(format!("a blob cannot be used: {error}"))
}

pub fn is_digest(text: &str) -> bool {
    HEXLOWER.decode(text.as_bytes()).is_ok_and(|raw| raw.len() == 32)
}

/// Most large files are packed already.
fn pack(data: &[u8]) -> Vec<u8> {
    let sample = &data[data.len().saturating_sub(SAMPLE_BYTES)..];
    compress_to_vec(data, u8::from(compress_to_vec(sample, 1).len() < sample.len() / 10 * 9))
}

impl Blobs {
    pub async fn of(db: &Db, secrets: &Secrets, stores: &Arc<Stores>, project: &str) -> Result<Self, Status> {
        loop {
            if let [Some(key)] = secrets.kept(project, [KEY.into()]).await?.map_err(internal)? {
                let vault = Vault::parse(&String::from_utf8_lossy(&key)).map_err(internal)?.into();
                return Ok(Self { db: db.clone(), project: project.to_owned(), vault, stores: stores.clone() });
            }
            let new = secrets.keep(project, KEY.into(), random_hex::<32>().as_bytes()).map_err(internal)?;
            db.add_secret(project, &new).await?;
        }
    }

    pub async fn find(&self, digest: &str) -> Result<Blob, Status> {
        let found = self.db.touch_blob(&self.project, digest).await?.filter(|blob| blob.is_whole);
        found.ok_or_else(|| Reason::NotFound.status("there is no such blob; upload it first"))
    }

    /// Its name is its digest, unless it is an artifact's.
    pub async fn part(&self, blob: &Blob, name: &str, index: u64) -> Result<Bytes, Status> {
        let mut bytes = self.db.blob_part(blob.id, index).await?.ok_or_else(|| internal("a part of it is missing"))?;
        if let Some(place) = &blob.place {
            bytes = self.stores.bucket()?.get(place, &String::from_utf8_lossy(&bytes)).await?;
        }
        let (vault, place) = (self.vault.clone(), format!("{name}/{index}"));
        let open = move || {
            let packed =
                vault.decrypt(&Encrypted { key: vault.first_key().to_owned(), bytes }, &place).map_err(internal)?;
            decompress_to_vec_with_limit(&packed, 2 * BLOB_PART_BYTES).map(Bytes::from).map_err(internal)
        };
        tokio::task::spawn_blocking(open).await.map_err(internal)?
    }

    /// The part that begins at an offset which a caller gave.
    pub async fn part_at(&self, digest: &str, offset: u64) -> Result<Bytes, Status> {
        let blob = self.find(digest).await?;
        if !offset.is_multiple_of(PART) || offset >= blob.bytes {
            return Err(Reason::Invalid.status("no part of the blob begins at that offset"));
        }
        self.part(&blob, digest, offset / PART).await
    }

    pub async fn read(&self, digest: &str) -> Result<Vec<u8>, Status> {
        let blob = self.find(digest).await?;
        let mut whole = Vec::with_capacity(blob.bytes as usize);
        for index in 0..blob.parts {
            whole.extend_from_slice(&self.part(&blob, digest, index).await?);
        }
        Ok(whole)
    }

    /// Gives the offset of the part that is due next.
    pub async fn put(&self, part: BlobPart) -> Result<u64, Status> {
        if !is_digest(&part.digest) || !(1..=MAX_BYTES).contains(&part.bytes) {
            return Err(
                Reason::Invalid.status("a blob needs its SHA-256 in lower-case hex, and from 1 byte to 256 MiB")
            );
        }
        let found = self.db.begin_blob(&self.project, &part.digest, part.bytes, QUOTA).await?;
        let blob = found.ok_or_else(|| {
            Reason::Refused.status(
                "the project has 4 GiB of unused uploads, each counted as 64 KiB at least; they go after 6 hours",
            )
        })?;
        if blob.bytes != part.bytes {
            self.db.drop_blob(blob.id).await?;
            return Err(Reason::Invalid.status("that digest came with another size before"));
        }
        self.append(blob, &part.digest.clone(), part).await
    }

    /// The same, for a blob that has been begun with the part's size.
    pub async fn append(
        &self,
        mut blob: Blob,
        name: &str,
        BlobPart { digest, bytes, offset, data }: BlobPart,
    ) -> Result<u64, Status> {
        if !data.is_empty() && offset == blob.parts * PART && offset < bytes {
            if data.len() as u64 != PART.min(bytes - offset) {
                return Err(Reason::Invalid.status("each part of a blob but the last must have 1 MiB"));
            }
            self.add(&blob, name, data).await?;
            blob.parts += 1;
        }
        if blob.parts * PART >= bytes && !blob.is_whole {
            self.finish(&blob, name, &digest).await?;
        }
        Ok(bytes.min(blob.parts * PART))
    }

    async fn add(&self, blob: &Blob, name: &str, data: Bytes) -> Result<(), Status> {
        let (vault, place) = (self.vault.clone(), format!("{name}/{}", blob.parts));
        let mut hash = Some(self.stores.hashed(blob)).filter(|(parts, _)| *parts == blob.parts).map(|(_, hash)| hash);
        let seal = move || {
            hash.iter_mut().for_each(|hash| hash.update(&data));
            vault.encrypt(&pack(&data), &place).map(|sealed| (sealed.bytes, hash))
        };
        let (mut stored, hash) = tokio::task::spawn_blocking(seal).await.map_err(internal)?.map_err(internal)?;
        if let Some(place) = &blob.place {
            // Each try has a name of its own, so that none can replace a part which has been checked.
            let object = format!("{}-{}", blob.parts, random_hex::<8>());
            self.stores.bucket()?.put(place, &object, stored).await?;
            stored = object.into_bytes();
        }
        if let (true, Some(hash)) = (self.db.add_blob_part(blob.id, blob.parts, &stored).await?, hash) {
            self.stores.note_hashed(blob, blob.parts + 1, hash);
        }
        Ok(())
    }

    /// A call that gives up loses none of its work, so the next can go on.
    async fn finish(&self, blob: &Blob, name: &str, digest: &str) -> Result<(), Status> {
        let (hashed, mut found) = self.stores.hashed(blob);
        for index in hashed..blob.parts {
            found.update(&self.part(blob, name, index).await?);
            self.stores.note_hashed(blob, index + 1, found.clone());
        }
        self.stores.hashes.lock().remove(&blob.id);
        if HEXLOWER.encode(found.finish().as_ref()) != digest {
            self.db.drop_blob(blob.id).await?;
            return Err(Reason::Invalid.status("the blob does not match its digest"));
        }
        Ok(self.db.finish_blob(blob.id).await?)
    }
}
