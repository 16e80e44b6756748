//! Blobs: large values that are named by their SHA-256, and stored in parts that are compressed and encrypted.

use std::{sync::Arc, time::Duration};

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
use ring::digest::{Context, SHA256};
use tonic::Status;

use super::Secrets;

const PART: u64 = BLOB_PART_BYTES as u64;
/// The most that a call with a part may hold.
pub const MAX_CALL_BYTES: usize = BLOB_PART_BYTES + 4096;
/// For a project's blobs that nothing names, such as uploads that were given up.
const QUOTA: u64 = 4 << 30;
/// How long one of those is kept.
pub const GRACE: Duration = Duration::from_secs(6 * 3600);
/// The vault's key protects this one, so that a rotation need not rewrite any blob.
const KEY: &str = "blob/key";

/// One project's.
#[derive(Clone)]
pub struct Blobs {
    db: Db,
    project: String,
    vault: Arc<Vault>,
}

fn internal(error: impl std::fmt::Display) -> Status {
    Reason::Internal.status(format!("a blob cannot be used: {error}"))
}

impl Blobs {
    pub async fn of(db: &Db, secrets: &Secrets, project: &str) -> Result<Self, Status> {
        loop {
            if let [Some(key)] = secrets.kept(project, [KEY.into()]).await?.map_err(internal)? {
                let vault = Vault::parse(&String::from_utf8_lossy(&key)).map_err(internal)?.into();
                return Ok(Self { db: db.clone(), project: project.to_owned(), vault });
            }
            let new = secrets.keep(project, KEY.into(), random_hex::<32>().as_bytes()).map_err(internal)?;
            db.add_secret(project, &new).await?;
        }
    }

    pub async fn find(&self, digest: &str) -> Result<Blob, Status> {
        let found = self.db.touch_blob(&self.project, digest).await?.filter(|blob| blob.is_whole);
        found.ok_or_else(|| Reason::NotFound.status("there is no such blob; upload it first"))
    }

    pub async fn part(&self, blob: &Blob, digest: &str, index: u64) -> Result<Bytes, Status> {
        let bytes = self.db.blob_part(blob.id, index).await?.ok_or_else(|| internal("a part of it is missing"))?;
        let (vault, place) = (self.vault.clone(), format!("{digest}/{index}"));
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
    pub async fn put(&self, BlobPart { digest, bytes, offset, data }: BlobPart) -> Result<u64, Status> {
        if HEXLOWER.decode(digest.as_bytes()).map_or(true, |raw| raw.len() != 32) || !(1..=MAX_BYTES).contains(&bytes) {
            return Err(
                Reason::Invalid.status("a blob needs its SHA-256 in lower-case hex, and from 1 byte to 256 MiB")
            );
        }
        let found = self.db.begin_blob(&self.project, &digest, bytes, QUOTA).await?;
        let mut blob = found
            .ok_or_else(|| Reason::Refused.status("the project has 4 GiB of unused uploads; they go after 6 hours"))?;
        if blob.bytes != bytes {
            self.db.drop_blob(blob.id).await?;
            return Err(Reason::Invalid.status("that digest came with another size before"));
        }
        if !data.is_empty() && offset == blob.parts * PART && offset < bytes {
            if data.len() as u64 != PART.min(bytes - offset) {
                return Err(Reason::Invalid.status("each part of a blob but the last must have 1 MiB"));
            }
            let (vault, place) = (self.vault.clone(), format!("{digest}/{}", blob.parts));
            let sealed = tokio::task::spawn_blocking(move || vault.encrypt(&compress_to_vec(&data, 1), &place));
            self.db
                .add_blob_part(blob.id, blob.parts, &sealed.await.map_err(internal)?.map_err(internal)?.bytes)
                .await?;
            blob.parts += 1;
        }
        if blob.parts * PART >= bytes && !blob.is_whole {
            self.finish(&blob, &digest).await?;
        }
        Ok(bytes.min(blob.parts * PART))
    }

    async fn finish(&self, blob: &Blob, digest: &str) -> Result<(), Status> {
        let mut found = Context::new(&SHA256);
        for index in 0..blob.parts {
            found.update(&self.part(blob, digest, index).await?);
        }
        if HEXLOWER.encode(found.finish().as_ref()) != digest {
            self.db.drop_blob(blob.id).await?;
            return Err(Reason::Invalid.status("the blob does not match its digest"));
        }
        Ok(self.db.finish_blob(blob.id).await?)
    }
}
