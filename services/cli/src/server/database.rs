//! A server's database at each start: finding it, backing it up before an upgrade, and migrating it.

use std::{fs, path::PathBuf};

use anyhow::{Context, ensure};
use outrigger_agent::doctor::{Finding, Verdict};
use outrigger_db::{DatabaseUrl, SCHEMA_VERSION, Target};
use outrigger_identity::{files, random_hex, sha256_hex};

use super::Claimed;
use crate::{
    backup,
    commands::migrate,
    deployment::{self, Deployment, read_login},
    output::note,
};

/// The settings of a URL that name a file.
pub const FILE_SETTINGS: [&str; 3] = ["sslrootcert", "sslcert", "sslkey"];
const BACKUPS_KEPT: usize = 3;

/// Later starts have another working directory.
fn anchored(mut url: DatabaseUrl) -> anyhow::Result<DatabaseUrl> {
    for key in FILE_SETTINGS {
        if let Some(file) = url.get(key).filter(|file| *file != "system") {
            url.set(key, std::path::absolute(file)?.to_string_lossy());
        }
    }
    Ok(url)
}

/// It is named for the new program, so that a start which fails again and again replaces only its own.
async fn back_up(deployment: &Deployment, program: &str) -> anyhow::Result<()> {
    let dir = deployment.path("backups");
    files::create_private_dir(&dir)?;
    let passphrase = files::read_or_create(&dir.join("passphrase"), || random_hex::<16>() + "\n")?;
    ensure!(
        passphrase.trim().chars().count() >= backup::SHORTEST_PASSPHRASE,
        "{}/passphrase is too short; remove it, and a new one is made",
        dir.display()
    );
    let file = dir.join(format!("before-{}-{}.backup", env!("CARGO_PKG_VERSION"), &program[..8]));
    note(format_args!("This is another program than last time, so it first backs up to {}.", file.display()));
    backup::write(&deployment.0, &file, || Ok(passphrase.trim().into())).await?;

    let is_own = |name: &str| name.starts_with("before-") && name.ends_with(".backup");
    let own = fs::read_dir(&dir)?.flatten().filter(|entry| entry.file_name().to_str().is_some_and(is_own));
    let mut own: Vec<(_, PathBuf)> =
        own.map(|entry| (entry.metadata().and_then(|it| it.modified()).ok(), entry.path())).collect();
    own.retain(|(_, path)| *path != file);
    own.sort();
    Ok(own.iter().rev().skip(BACKUPS_KEPT - 1).try_for_each(|(_, path)| fs::remove_file(path))?)
}

impl Claimed<'_> {
    /// Gives the digest of this program, which has now migrated it.
    pub(super) async fn prepare_database(&self) -> anyhow::Result<String> {
        let deployment = &self.stack.deployment;
        // A database of the user's needs its admin only when it is named, so that one's password may change.
        let admin = match (&self.flags.database_url, self.settings.has_private_database) {
            (Some(url), _) => Some(anchored(deployment::database_url(url)?)?),
            (None, true) => Some(self.start_private().await?),
            (None, false) => None,
        };
        let login = admin.clone().map_or_else(|| read_login(&deployment.path("database-owner.url")), Ok)?;
        let schema = self.examine(&Target::parse(&login.expose(), None)?).await?;

        let earlier = read_login(&deployment.path("database-superuser.url"));
        if let Some(admin) = &admin {
            deployment.write_logins(admin)?;
        }
        let migrated = self.migrate(admin.is_some(), schema).await;
        if let (Err(_), Ok(earlier), Some(_)) = (&migrated, earlier, admin) {
            deployment.write_logins(&earlier)?;
        }
        migrated
    }

    async fn start_private(&self) -> anyhow::Result<DatabaseUrl> {
        let data = self.stack.deployment.path("postgres/data");
        ensure!(
            self.before.is_none() || data.exists(),
            "{} is missing, though this server has run; put it back, or restore a backup with `outrigger restore`",
            data.display()
        );
        self.stack.start_postgres(self.users.of("postgres")?).await
    }

    /// Refuses what would cut the fleet off, and gives the schema's version.
    async fn examine(&self, database: &Target) -> anyhow::Result<i32> {
        let clock = Finding::of_clock("the database's", database.examine().await?.1);
        if clock.result == Verdict::Failed {
            note(format_args!("warning: {}", clock.detail));
        }
        let (progress, now) = (outrigger_db::progress(database).await?, &self.settings);
        let Some(before) = &self.before else { return Ok(progress.schema) };
        ensure!(
            progress.schema > 0,
            "that database is empty, though this server has run, so nothing was changed. To move, restore a backup into it with \
             `outrigger restore`. To stay, give neither --database-url nor OUTRIGGER_DATABASE_URL"
        );
        ensure!(
            !progress.has_machines || (&before.domain, before.port()) == (&now.domain, now.port()),
            "its machines know this server as {0}:{1}, and would lose it, so nothing was changed; keep --domain {0}, and port {1} as \
             --listen or as --public-port",
            before.domain,
            before.port()
        );
        Ok(progress.schema)
    }

    async fn migrate(&self, has_admin: bool, schema: i32) -> anyhow::Result<String> {
        let deployment = &self.stack.deployment;
        let (program, file) = (sha256_hex(&fs::read("/proc/self/exe")?), deployment.path("migrate.toml"));
        if self.before.is_none() {
            deployment
                .write_services(&self.settings.site(self.stack.ports.services), "server.toml", |_| String::new())?;
        }
        let config = migrate::Config::load(Some(&file))?;
        let owner = if has_admin { config.prepare().await? } else { config.owner()? };
        let is_upgrade =
            self.before.as_ref().is_some_and(|before| before.program != program) && schema <= SCHEMA_VERSION;
        if is_upgrade && !self.flags.skip_backup {
            let advice = "cannot back up, so nothing was migrated (--skip-backup goes on without)";
            back_up(deployment, &program).await.context(advice)?;
        }
        outrigger_db::migrate(&owner).await.context("cannot migrate the database")?;
        Ok(program)
    }
}
