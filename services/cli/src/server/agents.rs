//! The agent programs that came with the server. They are signed here, and control adds them when it starts.

use std::{collections::BTreeSet, ffi::OsString, fs, path::PathBuf};

use outrigger_identity::{PeerRole, files};
use prost::Message;

use crate::{
    commands::release::{describe, read_key},
    deployment::Deployment,
    output::note,
};

/// Those of the package, then the one that cargo built beside this program. Last comes this program, which is an
/// agent too when it is called `outrigger-agent`.
fn candidates() -> std::io::Result<Vec<PathBuf>> {
    let own = std::env::current_exe()?;
    let packaged = fs::read_dir(own.with_file_name("../lib/outrigger/agents")).into_iter().flatten().flatten();
    Ok(packaged.map(|entry| entry.path()).chain([own.with_file_name("outrigger-agent"), own]).collect())
}

pub fn bundle(deployment: &Deployment) -> anyhow::Result<()> {
    let (dir, key) = (deployment.of(PeerRole::Control, "agents"), deployment.path("release.key"));
    if !key.exists() {
        note(format_args!("There is no {}, so add this version's agents with `outrigger release add`.", key.display()));
        return Ok(());
    }
    files::create_private_dir(&dir)?;
    let (signer, mut architectures, mut names) = (read_key(&key)?, BTreeSet::new(), BTreeSet::<OsString>::new());
    for file in candidates()? {
        if file.ends_with("outrigger") && architectures.contains(std::env::consts::ARCH) {
            continue;
        }
        let Ok(bytes) = fs::read(&file) else { continue };
        let Ok(program) = describe(&bytes) else { continue };
        if program.version == env!("CARGO_PKG_VERSION") && architectures.insert(program.arch.clone()) {
            let signed = format!("{}.signed", program.digest);
            if !dir.join(&program.digest).exists() {
                files::write_private(&dir.join(&program.digest), bytes)?;
            }
            files::write_private(&dir.join(&signed), signer.sign(&program).encode_to_vec())?;
            names.extend([program.digest.into(), signed.into()]);
        }
    }
    let mut old = fs::read_dir(&dir)?.flatten().filter(|entry| !names.contains(&entry.file_name()));
    Ok(old.try_for_each(|entry| fs::remove_file(entry.path()))?)
}
