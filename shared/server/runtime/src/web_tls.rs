//! Which certificate an HTTP listener shows: the user's own if that covers the name, else one that control has ordered
//! by ACME, else the one in its config. The CLI asks for that last one, since it may trust the CA of neither other.

use std::{
    collections::HashMap,
    io,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, bail};
use futures::{FutureExt, future::BoxFuture};
use outrigger_identity::{
    authority::{KeyedCertificate, answer_challenge},
    files, tls,
};
use parking_lot::RwLock;
use rustls::{ServerConfig, pki_types::CertificateDer};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::{Lifecycle, Reloading, config};

/// After a start, handshakes wait this long for the ordered certificates, rather than show one that browsers refuse.
const FIRST_LOAD: Duration = Duration::from_secs(8);

type Challenges = Box<dyn Fn(String) -> BoxFuture<'static, Option<Vec<u8>>> + Send + Sync>;

struct Files {
    configured: Arc<ServerConfig>,
    configured_leaf: CertificateDer<'static>,
    own: Option<(CertificateDer<'static>, Arc<ServerConfig>)>,
    /// Why the user's own is not shown, if it was bad from the start.
    trouble: Option<String>,
}

pub struct WebTls {
    files: Reloading<Files>,
    ordered: RwLock<HashMap<String, Arc<ServerConfig>>>,
    loaded: CancellationToken,
    started: Instant,
    challenges: OnceLock<Challenges>,
}

impl WebTls {
    /// The TLS of the listener of section `name`, if that gives it any. The user's own certificate is `NAME.pem` beside
    /// the configured one, and may come and go.
    pub fn load(
        lifecycle: &Lifecycle,
        name: &'static str,
        config: &config::WebListen,
    ) -> anyhow::Result<Option<Arc<Self>>> {
        let (certificate, key) = match (&config.certificate, &config.key) {
            (Some(certificate), Some(key)) => (certificate.relative(), key.relative()),
            (None, None) => return Ok(None),
            _ => bail!("give both {name}.certificate and {name}.key, or neither"),
        };
        let own_file = Some(certificate.with_file_name(format!("{name}.pem"))).filter(|own| *own != certificate);
        let read = move || {
            let own = match own_file.as_deref().map(files::read) {
                Some(Err(error)) if error.kind() == io::ErrorKind::NotFound => None,
                found => found.transpose()?,
            };
            Ok((files::read(&certificate)?, files::read(&key)?, own))
        };
        let (metrics, is_first) = (lifecycle.metrics.clone(), AtomicBool::new(true));
        let files = Reloading::of(lifecycle, name, read, move |(certificate, key, own)| {
            let configured = tls::web_server(&KeyedCertificate { certificate: certificate.clone(), key: key.clone() })?;
            let parse = |pem| {
                anyhow::Ok((tls::certificates(pem)?.remove(0), tls::web_server(&KeyedCertificate::of(pem))?.into()))
            };
            let parsed = own.as_deref().map(parse).transpose().with_context(|| format!("{name}.pem"));
            // Machines do not need it, so it must not keep the service from starting. Later, an error keeps the last one.
            let (parsed, trouble) = match (parsed, is_first.swap(false, Ordering::Relaxed)) {
                (Err(error), true) => (None, Some(format!("failed: {error:#}; mend or remove that file"))),
                (parsed, _) => (parsed?, None),
            };
            trouble.iter().for_each(|trouble| tracing::error!("your own certificate {trouble}"));
            metrics.record_expiry(name, parsed.as_ref().and(own.as_ref()).unwrap_or(certificate));
            let configured_leaf = tls::certificates(certificate)?.remove(0);
            Ok(Files { configured: configured.into(), configured_leaf, own: parsed, trouble })
        });
        let files = files.context(name)?;
        let watched = files.clone();
        lifecycle.witness(move |evidence| {
            evidence.extend(watched.get().trouble.clone().map(|trouble| ("own certificate".into(), trouble)));
        });
        Ok(Some(Arc::new(Self {
            files,
            ordered: RwLock::default(),
            loaded: CancellationToken::new(),
            started: Instant::now(),
            challenges: OnceLock::new(),
        })))
    }

    /// The user's own certificate.
    pub fn own(&self) -> Option<CertificateDer<'static>> {
        self.files.get().own.as_ref().map(|(leaf, _)| leaf.clone())
    }

    /// Waits until a file changes, from now on.
    pub fn files_changed(&self) -> impl Future<Output = ()> + use<> {
        let mut files = self.files.at_present();
        async move { files.changed().await }
    }

    /// `pem` holds a chain and its key. A bad one leaves what the name had.
    pub fn set_ordered(&self, name: String, pem: &str) {
        match tls::web_server(&KeyedCertificate::of(pem)) {
            Ok(config) => _ = self.ordered.write().insert(name, config.into()),
            Err(error) => tracing::error!(name, %error, "an ordered certificate cannot be used"),
        }
    }

    /// Says that these are all the ordered certificates that there are.
    pub fn keep_ordered(&self, names: &[String]) {
        let names = std::collections::HashSet::<_>::from_iter(names);
        self.ordered.write().retain(|name, _| names.contains(name));
        self.loaded.cancel();
    }

    /// `digest_of` gives the answer to a CA's challenge of a name, if there is one.
    pub fn answer_challenges<F: Future<Output = Option<Vec<u8>>> + Send + 'static>(
        &self,
        digest_of: impl Fn(String) -> F + Send + Sync + 'static,
    ) {
        self.challenges.get_or_init(|| Box::new(move |name| digest_of(name).boxed()));
    }

    pub(crate) async fn choose(&self, name: Option<&str>, wants_own_ca: bool) -> Arc<ServerConfig> {
        let files = self.files.get();
        if wants_own_ca && name.is_some_and(|name| tls::covers(&files.configured_leaf, name)) {
            return files.configured.clone();
        }
        if let Some((leaf, own)) = &files.own
            && name.is_none_or(|name| tls::covers(leaf, name))
        {
            return own.clone();
        }
        let Some(name) = name else { return files.configured.clone() };
        let _ = tokio::time::timeout_at(self.started + FIRST_LOAD, self.loaded.cancelled()).await;
        self.ordered.read().get(name).unwrap_or(&files.configured).clone()
    }

    pub(crate) async fn challenge(&self, name: &str) -> Option<Arc<ServerConfig>> {
        let digest = self.challenges.get()?(name.to_owned()).await?.try_into().ok()?;
        answer_challenge(name, &digest).and_then(|answer| tls::challenge_server(&answer)).ok().map(Arc::new)
    }
}
