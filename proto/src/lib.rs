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
