//! Outrigger's wire contract. [`v1`] is public and keeps working in every later release; [`internal`] is not.

mod reason;
pub mod time;

pub use reason::{Reason, field_violations, retry_after, retry_later};

/// The public API, `outrigger.v1`.
#[allow(clippy::large_enum_variant)]
pub mod v1 {
    tonic::include_proto!("outrigger.v1");
}

/// What the services say to each other. It may change in any release.
pub mod internal {
    /// `outrigger.internal.v1`.
    pub mod v1 {
        tonic::include_proto!("outrigger.internal.v1");
    }
}

/// The size of each part of a blob but the last.
pub const BLOB_PART_BYTES: usize = 1024 * 1024;

/// Sends a blob from where the server has it. `put` sends a part, and gives the offset of the next.
pub async fn put_blob<E, F>(
    digest: &str,
    blob: &prost::bytes::Bytes,
    mut put: impl FnMut(v1::BlobPart) -> F,
) -> Result<(), E>
where
    F: Future<Output = Result<u64, E>>,
{
    let part = |offset, data| v1::BlobPart { digest: digest.to_owned(), bytes: blob.len() as u64, offset, data };
    let mut stored = put(part(0, Default::default())).await?;
    while stored < blob.len() as u64 {
        let end = blob.len().min(stored as usize + BLOB_PART_BYTES);
        stored = put(part(stored, blob.slice(stored as usize..end))).await?;
    }
    Ok(())
}

/// An encoded `FileDescriptorSet` of both packages.
pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");

/// The items of every page of a list. `page` gets a page's token, and gives its items and the next one's token.
pub async fn all_pages<T, E, F>(mut page: impl FnMut(String) -> F) -> Result<Vec<T>, E>
where
    F: Future<Output = Result<(Vec<T>, String), E>>,
{
    let (mut all, mut next) = page(String::new()).await?;
    while !next.is_empty() {
        let (items, after) = page(next).await?;
        all.extend(items);
        next = after;
    }
    Ok(all)
}
