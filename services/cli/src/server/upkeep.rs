//! What a server that runs for years must do by itself.

use std::{convert::Infallible, time::Duration};

use anyhow::Context;
use outrigger_identity::{PeerRole, authority::SERVICE_LIFETIME, expiry, files, tls};

use super::{Settings, users::Users};
use crate::{
    commands::prune::{self, Cutoff},
    deployment::OWN_FILES,
    output::note,
    stack::Stack,
};

const PERIOD: Duration = Duration::from_secs(1);
const PRUNE_EVERY: Duration = Duration::from_secs(6 * 3600);
const REISSUE_AFTER: Duration = Duration::from_secs(30 * 86_400);

fn round(Stack { deployment, ports, children }: &Stack, settings: &Settings) -> anyhow::Result<()> {
    children.rotate_logs();
    let leaf = tls::certificates(&files::read(&deployment.of(PeerRole::Watch, "tls.pem"))?)?.remove(0);
    let left = expiry(&leaf).and_then(|expiry| expiry.duration_since(std::time::SystemTime::now()).ok());
    // More than a whole life is left if the clock was ahead when it was issued.
    if left.is_none_or(|left| !(SERVICE_LIFETIME - REISSUE_AFTER..=SERVICE_LIFETIME + PERIOD * 3600).contains(&left)) {
        deployment.issue_certificates(&settings.site(ports.services).endpoints(), &[])?;
    }
    // As when certbot has renewed it. Whoever removes the copy wants it no more.
    for ((own, (service, file)), host) in settings.own_certificates.iter().zip(OWN_FILES).zip(settings.hosts()) {
        if let Some(own) = own.as_ref().filter(|own| own.is_newer_than(&deployment.of(service, file))) {
            own.check_is_for(&host).context("the certificate in use stays")?;
            own.copy_to(deployment, (service, file))?;
        }
    }
    Ok(())
}

pub async fn run(stack: &Stack, settings: &Settings, users: &Users) -> Infallible {
    let mut last = None;
    loop {
        let failure = round(stack, settings).err().map(|error| format!("{error:#}"));
        // It fails only for a file that has just gone.
        let _ = users.share_folders(&stack.deployment);
        if failure != last {
            failure.iter().for_each(|failure| note(format_args!("warning: {failure}")));
            last = failure;
        }
        tokio::time::sleep(PERIOD).await;
    }
}

/// Carries out --keep-audit and --keep-receipts. This process has the owner role's login, and the services do not.
pub async fn prune(stack: &Stack, settings: &Settings) -> Infallible {
    let cutoffs = settings.keep.map(|keep| keep.0.map(Cutoff::Ago));
    loop {
        if cutoffs.iter().any(Option::is_some)
            && let Err(error) = prune::prune(Some(&stack.deployment.path("migrate.toml")), cutoffs, false).await
        {
            note(format_args!("warning: cannot delete old audit entries and receipts: {error:#}"));
        }
        tokio::time::sleep(PRUNE_EVERY).await;
    }
}
