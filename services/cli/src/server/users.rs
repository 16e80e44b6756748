//! A user for each service. Root owns every folder, and a service can only read its own.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt, lchown},
    path::Path,
};

use anyhow::{Context, bail, ensure};
use outrigger_agent::{
    systemd,
    users::{self, User},
};
use outrigger_identity::{PeerRole, files};

use super::database::FILE_SETTINGS;
use crate::deployment::{Deployment, read_login};

/// The group of each service. There are none if all run as whoever started the server.
pub struct Users(Vec<(PeerRole, u32)>);

fn user_of(process: &str) -> anyhow::Result<User> {
    let name = format!("outrigger-{process}");
    systemd::ensure_user(&name, None)?;
    users::find(&name)?.with_context(|| format!("there is no user {name}"))
}

/// Lets a group read all that is in a folder. A link may lead anywhere, so it is left alone.
fn share(path: &Path, group: u32) -> io::Result<()> {
    let found = path.symlink_metadata()?;
    let mode = if found.is_dir() { 0o750 } else { 0o640 };
    if !found.is_symlink() && (found.uid(), found.gid(), found.mode() & 0o777) != (0, group, mode) {
        lchown(path, Some(0), Some(group))?;
        fs::set_permissions(path, Permissions::from_mode(mode))?;
    }
    if found.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| share(&entry?.path(), group))?;
    }
    Ok(())
}

/// The files that the database's URL names may be root's alone, so a service gets copies.
fn copy_database_files(deployment: &Deployment, service: PeerRole) -> anyhow::Result<()> {
    let file = deployment.of(service, "database.url");
    if !file.exists() {
        return Ok(());
    }
    let (mut url, owners) = (read_login(&file)?, read_login(&deployment.path("database-owner.url"))?);
    for key in FILE_SETTINGS {
        if let Some(source) = owners.get(key).filter(|source| *source != "system") {
            let copy = deployment.of(service, &format!("database-{key}.pem"));
            files::write_private(&copy, files::read(source.as_ref())?)?;
            url.set(key, copy.to_string_lossy());
        }
    }
    Ok(files::write_private(&file, url.expose() + "\n")?)
}

impl Users {
    pub fn new(deployment: &Deployment, are_wanted: bool) -> anyhow::Result<Self> {
        if !are_wanted {
            return Ok(Self(Vec::new()));
        }
        ensure!(nix::unistd::geteuid().is_root(), "this server gives each service its own user, so run it as root");
        let dir = deployment.0.canonicalize()?;
        if let Some(closed) = dir.ancestors().skip(1).find(|dir| dir.metadata().is_ok_and(|it| it.mode() & 0o001 == 0))
        {
            bail!("the services' users cannot enter {}; give a --dir that is not below it", closed.display());
        }
        user_of("router")?;
        let group = |service: PeerRole| Ok((service, user_of(service.as_str())?.gid.as_raw()));
        PeerRole::SERVICES.into_iter().map(group).collect::<anyhow::Result<_>>().map(Self)
    }

    /// Whom a service, the router or PostgreSQL runs as.
    pub fn of(&self, process: &str) -> anyhow::Result<Option<User>> {
        (!self.0.is_empty()).then(|| user_of(process)).transpose()
    }

    /// Makes the folders of the services' sockets, and gives each service what is its own.
    pub fn make_folders(&self, deployment: &Deployment) -> anyhow::Result<()> {
        let sockets = deployment.path("sockets");
        let open = |dir: &Path, owner: u32| {
            lchown(dir, Some(owner), None).and_then(|()| fs::set_permissions(dir, Permissions::from_mode(0o711)))
        };
        for service in PeerRole::SERVICES {
            let own = sockets.join(service.as_str());
            files::create_private_dir(&own)?;
            if let Some(user) = self.of(service.as_str())? {
                [(&deployment.0, 0), (&sockets, 0), (&own, user.uid.as_raw())]
                    .into_iter()
                    .try_for_each(|(dir, owner)| open(dir, owner).map_err(files::naming(dir)))?;
                copy_database_files(deployment, service)?;
            }
        }
        Ok(self.share_folders(deployment)?)
    }

    /// It is repeated while the server runs, since a key or a certificate that root puts there is root's alone.
    pub fn share_folders(&self, deployment: &Deployment) -> io::Result<()> {
        self.0.iter().try_for_each(|(service, group)| share(&deployment.path(service.as_str()), *group))
    }
}
