//! Moving files to and from control, a part at a time. Each goes on where an earlier try broke off.

use std::{fs::File, io, os::unix::fs::FileExt, sync::Arc};

use bytes::Bytes;
use data_encoding::HEXLOWER;
use outrigger_proto::{
    BLOB_PART_BYTES,
    v1::{Artifact, BlobPart, Fence, GetInputRequest, ListInputsRequest, PutArtifactRequest},
};
use ring::digest::{Context, SHA256};

use crate::{Error, Transfer};

const PART: u64 = BLOB_PART_BYTES as u64;

async fn on_file<T: Send + 'static>(
    file: &Arc<File>,
    work: impl FnOnce(&File) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let file = file.clone();
    tokio::task::spawn_blocking(move || work(&file)).await?
}

fn part(file: &File, offset: u64, bytes: u64) -> io::Result<Bytes> {
    let mut data = vec![0; bytes.saturating_sub(offset).min(PART) as usize];
    file.read_exact_at(&mut data, offset).map(|()| data.into())
}

/// A part at a time, so that it can be given up.
async fn digest(file: &Arc<File>, bytes: u64) -> io::Result<String> {
    let mut hash = Context::new(&SHA256);
    for offset in (0..bytes).step_by(BLOB_PART_BYTES) {
        hash =
            on_file(file, move |file| part(file, offset, bytes).map(|data| hash.update(&data)).map(|()| hash)).await?;
    }
    Ok(HEXLOWER.encode(hash.finish().as_ref()))
}

impl Transfer<'_> {
    pub async fn put_artifact(
        &self,
        fence: Option<Fence>,
        path: &str,
        file: File,
        executable: bool,
    ) -> Result<(), Error> {
        let (bytes, file) = (file.metadata()?.len(), Arc::new(file));
        let (digest, mut offset) = (digest(&file, bytes).await?, 0);
        loop {
            let data = on_file(&file, move |file| part(file, offset, bytes)).await?;
            let part = Some(BlobPart { digest: digest.clone(), bytes, offset, data });
            let request = &PutArtifactRequest { fence, path: path.to_owned(), executable, part };
            offset = self.call(|mut client| async move { client.put_artifact(request.clone()).await }).await?.stored;
            if offset >= bytes {
                return Ok(());
            }
        }
    }

    /// A page of them, and the token of the next.
    pub async fn inputs(&self, fence: Option<Fence>, page_token: String) -> Result<(Vec<Artifact>, String), Error> {
        let request = &ListInputsRequest { fence, page_token };
        let page = self.call(|mut client| async move { client.list_inputs(request.clone()).await }).await?;
        Ok((page.artifacts, page.next_page_token))
    }

    /// Completes a file, and checks all of it.
    pub async fn get_input(&self, fence: Option<Fence>, input: &Artifact, file: File) -> Result<(), Error> {
        let (had, file) = (file.metadata()?.len(), Arc::new(file));
        let first = if had == input.bytes { had } else { had / PART * PART };
        for offset in (first..input.bytes).step_by(BLOB_PART_BYTES) {
            let request = &GetInputRequest { fence, path: input.path.clone(), offset };
            let data = self.call(|mut client| async move { client.get_input(request.clone()).await }).await?.data;
            on_file(&file, move |file| file.write_all_at(&data, offset)).await?;
        }
        if digest(&file, input.bytes).await? != input.digest {
            return Err(Error::Refused("it does not match its digest".into()));
        }
        Ok(())
    }
}
