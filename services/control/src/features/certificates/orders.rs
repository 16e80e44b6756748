//! When to order: at once for a new name, after two thirds of a certificate's life, and ever more rarely after a failure.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context as _, anyhow};
use outrigger_db::{Hint, certificates::secret_of};
use outrigger_identity::{authority::KeyedCertificate, expiry, tls};
use outrigger_model::DEFAULT_PROJECT;
use outrigger_runtime::Pace;

use super::acme::Ca;
use crate::features::context::Context;

const POLL: Duration = Duration::from_secs(2);
const ORDER_TIMEOUT: Duration = Duration::from_secs(90);
/// No other replica orders the name within this time.
const LEASE: Duration = Duration::from_secs(100);

/// 15 s, 1, 4, 16 and 64 minutes, then 4 hours. Let's Encrypt allows a name five failures in an hour.
fn pause_after(earlier_failures: u32) -> Duration {
    Duration::from_secs(15 << (2 * earlier_failures.min(5))).min(Duration::from_secs(4 * 3600))
}

pub fn start(context: &Context, ca: Ca) {
    let ca = Arc::new(ca);
    context.every("certificate orders", POLL, &[Hint::Certificates], move |context| {
        let ca = ca.clone();
        async move { round(&context, &ca).await }
    });
    context.every("old certificates", Duration::from_secs(3600), &[], |context| async move {
        context.db.forget_certificates().await.map(|()| Pace::Idle)
    });
}

async fn round(context: &Context, ca: &Ca) -> outrigger_db::Result<Pace> {
    let Some(due) = context.db.claim_certificate(&ca.directory, LEASE).await? else { return Ok(Pace::Idle) };
    let (name, db) = (&due.name, &context.db);
    let order = async {
        let pem = ca.order(name, db).await?;
        tls::web_server(&KeyedCertificate::of(&pem)).context("the CA's certificate cannot be used")?;
        let expires = expiry(&tls::certificates(&pem)?[0]).context("the CA's certificate has no expiry")?;
        let life = expires.duration_since(SystemTime::now()).ok();
        let life = life.context("the CA's certificate has expired by this server's clock; set the clock")?;
        let kept = context.secrets.keep(DEFAULT_PROJECT, secret_of(name), pem.as_bytes())?;
        anyhow::Ok(db.store_certificate(name, &kept, expires, life * 2 / 3).await?)
    };
    let late = |_| Err(anyhow!("the CA did not finish within {ORDER_TIMEOUT:?}"));
    match tokio::time::timeout(ORDER_TIMEOUT, order).await.unwrap_or_else(late) {
        Ok(()) => tracing::info!(name, "got a certificate"),
        Err(error) => {
            let error: String = format!("{error:#}").replace(char::is_control, " ").chars().take(1000).collect();
            tracing::warn!(name, error, "cannot get a certificate");
            db.fail_certificate(name, &error, pause_after(due.failures)).await?;
        }
    }
    Ok(Pace::Again)
}

#[cfg(test)]
mod tests {
    #[test]
    fn failures_back_off_to_four_hours() {
        let pauses = [0, 1, 2, 3, 4, 5, u32::MAX].map(|failures| super::pause_after(failures).as_secs());
        assert_eq!(pauses, [15, 60, 240, 960, 3840, 14_400, 14_400]);
    }
}
