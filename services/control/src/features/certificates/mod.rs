//! Certificates by ACME. Each listener says which names it wants, control orders those, and the listener loads them.

mod acme;
mod hosts;
mod orders;

pub use hosts::Hosts;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, SystemTime},
};

use outrigger_db::{
    Hint,
    certificates::{Certificate, secret_of},
};
use outrigger_identity::tls;
use outrigger_model::{DEFAULT_PROJECT, Kind};
use outrigger_proto::{
    internal::v1::{CertificateNames, FollowCertificatesResponse},
    v1::Endpoints,
};
use outrigger_runtime::{Evidence, Pace, WebTls, grpc::Replies};
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use rustls::pki_types::CertificateDer;
use tonic::Status;

use self::hosts::Host;
use crate::features::context::Context;

/// How often a listener says what it wants, if no hint comes first.
const POLL: Duration = Duration::from_secs(10);
/// Providers' statuses change often, and each change is a hint.
const REST: Duration = Duration::from_millis(500);
const CERTIFICATES_PER_MESSAGE: usize = 100;
/// `status` shows no more failures of a project than this.
const MAX_SHOWN: usize = 20;

pub struct Certificates {
    context: Context,
    /// Absent without ACME.
    hosts: Option<Hosts>,
    /// The names that are wanted, as they were last read.
    known: Mutex<Vec<Certificate>>,
}

/// What one listener has been given: each name's expiry.
type Given = HashMap<String, SystemTime>;

impl Certificates {
    pub fn start(context: &Context, endpoints: &Endpoints, web: Option<Arc<WebTls>>) -> anyhow::Result<Arc<Self>> {
        let acme = context.config.acme.as_ref();
        let hosts = acme.map(|_| Hosts::of(endpoints));
        let certificates = Arc::new(Self { context: context.clone(), hosts, known: Mutex::default() });
        let help = "Names whose last order of a certificate failed";
        let failing = context.lifecycle.metrics.gauge("acme_failing_names", help);
        let Some(acme) = acme else {
            web.inspect(|web| web.keep_ordered(&[]));
            return Ok(certificates);
        };
        orders::start(context, acme::Ca::new(acme, &context.secrets)?);
        certificates.report(failing);
        if let Some(web) = web {
            certificates.serve(web);
        }
        Ok(certificates)
    }

    /// Keeps control's own listener supplied.
    fn serve(self: &Arc<Self>, web: Arc<WebTls>) {
        let db = self.context.db.clone();
        web.answer_challenges(move |name| {
            let db = db.clone();
            async move { db.challenge(&name).await.ok()? }
        });
        let (certificates, given) = (self.clone(), Arc::new(tokio::sync::Mutex::new(Given::new())));
        self.context.every("web certificate", POLL / 5, &[Hint::Certificates], move |_| {
            let (certificates, web, given) = (certificates.clone(), web.clone(), given.clone());
            async move {
                let (hosts, mut given) = (certificates.hosts.iter().flat_map(Hosts::web).collect(), given.lock().await);
                for (name, pem) in certificates.supply(hosts, web.own(), &mut given).await? {
                    web.set_ordered(name, &pem);
                }
                web.keep_ordered(&Vec::from_iter(given.keys().cloned()));
                Ok::<_, Status>(Pace::Idle)
            }
        });
    }

    /// Keeps an edge supplied. `own` is the user's certificate for the gateway.
    pub fn follow(self: Arc<Self>, own: Option<CertificateDer<'static>>) -> Replies<FollowCertificatesResponse> {
        Box::pin(async_stream::try_stream! {
            let mut hints = self.context.db.hints().receiver(&[Hint::Certificates, Hint::Changed(Kind::Provider)]);
            let (mut given, mut told) = (Given::new(), None);
            while let Some(hosts) = &self.hosts {
                let hosts = hosts.of_gateway(&self.context.db.all_providers().await?);
                for some in self.supply(hosts, own.clone(), &mut given).await?.chunks(CERTIFICATES_PER_MESSAGE) {
                    yield FollowCertificatesResponse { changed: some.iter().cloned().collect(), all: None };
                }
                if told.as_ref() != Some(&given) {
                    told = Some(given.clone());
                    yield all_of(&given);
                }
                tokio::time::sleep(REST).await;
                let _ = tokio::time::timeout(POLL, hints.changed()).await;
            }
            yield all_of(&given);
            std::future::pending::<()>().await;
        })
    }

    /// Has those of these hosts ordered that `own` does not cover. Gives each certificate that is new, with its key.
    async fn supply(
        &self,
        hosts: Vec<Host>,
        own: Option<CertificateDer<'static>>,
        given: &mut Given,
    ) -> Result<Vec<(String, String)>, Status> {
        let Context { db, secrets, .. } = &self.context;
        let is_covered = |host: &&Host| own.as_ref().is_some_and(|own| tls::covers(own, &host.name));
        let covered: Vec<_> = hosts.iter().filter(is_covered).map(|host| &*host.name).collect();
        let (names, projects): (Vec<_>, Vec<_>) =
            hosts.iter().filter(|host| !is_covered(host)).map(|host| (&*host.name, &*host.project)).unzip();
        db.want_certificates(&names, &projects, &covered).await?;

        let (now, mut changed) = (Given::from_iter(db.certificate_expiries(&names).await?), Vec::new());
        for name in now.keys().filter(|name| given.get(*name) != now.get(*name)) {
            match secrets.kept(DEFAULT_PROJECT, [secret_of(name)]).await? {
                Ok([pem]) => changed.extend(pem.map(|pem| (name.clone(), String::from_utf8_lossy(&pem).into_owned()))),
                Err(error) => tracing::error!("{error}"),
            }
        }
        *given = now;
        Ok(changed)
    }

    /// Keeps the evidence and the gauge up to date.
    fn report(self: &Arc<Self>, failing: Gauge) {
        let (lifecycle, certificates) = (&self.context.lifecycle, self.clone());
        lifecycle.witness(move |evidence| evidence.extend(certificates.evidence("")));
        let (certificates, retried) = (self.clone(), Arc::new(tokio::sync::OnceCell::new()));
        self.context.every("certificate states", POLL / 5, &[Hint::Certificates], move |context| {
            let (certificates, failing, retried) = (certificates.clone(), failing.clone(), retried.clone());
            async move {
                // First, so that no failure from before this start is shown.
                retried.get_or_try_init(|| context.db.retry_certificates()).await?;
                let known = context.db.wanted_certificates().await?;
                failing.set(known.iter().filter(|certificate| certificate.failures > 0).count() as i64);
                *certificates.known.lock() = known;
                Ok::<_, Status>(Pace::Idle)
            }
        });
    }

    /// The state of the web's and the gateway's names if `project` is empty, else of its providers' that fail.
    pub fn evidence(&self, project: &str) -> Evidence {
        let known = self.known.lock();
        let shown = known.iter().filter(|it| it.project == project && (project.is_empty() || !it.error.is_empty()));
        BTreeMap::from_iter(shown.take(MAX_SHOWN).map(|it| (format!("acme {}", it.name), state(it))))
    }
}

fn all_of(given: &Given) -> FollowCertificatesResponse {
    let all = Some(CertificateNames { names: given.keys().cloned().collect() });
    FollowCertificatesResponse { all, ..Default::default() }
}

fn state(certificate: &Certificate) -> String {
    let time = |time| format!("{:.0}", jiff::Timestamp::try_from(time).unwrap_or_default());
    let held = certificate.expires_at.map(|expiry| format!("expires {}", time(expiry)));
    match &*certificate.error {
        "" => held.unwrap_or("ordering".into()),
        _ => format!(
            "failed: {} (next try {}{})",
            certificate.error,
            time(certificate.due_at),
            held.map(|held| format!("; the certificate in use {held}")).unwrap_or_default()
        ),
    }
}
