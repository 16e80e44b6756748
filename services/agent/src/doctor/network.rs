//! The way to a server, step by step. Each step looks only at what passed the one before, so one cause gives one finding.

use std::{
    collections::BTreeSet,
    io,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures::future::join_all;
use http::{Request, Uri, header::DATE};
use outrigger_dial::{Route, advised, secure};
use outrigger_identity::{PeerRole, authority::EARLIEST, expiry, join, tls};
use rustls::ClientConfig;

use super::{
    Finding,
    Verdict::{self, Failed, Warning},
};

const TIMEOUT: Duration = Duration::from_secs(6);
/// Schedules and logs' times are wrong by as much as the clock is.
const MAX_SKEW: Duration = Duration::from_secs(30);
const RENEW_BEFORE: Duration = Duration::from_secs(21 * 86_400);

pub(super) enum Ca {
    Bundle(String),
    /// By its SHA-256. The web serves it.
    Pinned(String),
}

pub struct Server {
    pub(super) ca: Ca,
    /// Each with its `HOST:PORT`.
    pub(super) services: Vec<(PeerRole, String)>,
    /// The URLs that browsers open, the web's first.
    pub(super) sites: Vec<String>,
}

impl Server {
    pub fn new(ca: String, services: Vec<(PeerRole, String)>, sites: Vec<String>) -> Self {
        Self { ca: Ca::Bundle(ca), services, sites }
    }
}

struct Listener {
    url: Uri,
    /// Absent for a site.
    role: Option<PeerRole>,
}

impl Listener {
    fn host(&self) -> &str {
        self.url.host().unwrap_or_default()
    }

    fn address(&self) -> String {
        format!("{}:{}", self.host(), self.url.port_u16().unwrap_or(if self.is_secure() { 443 } else { 80 }))
    }

    fn is_secure(&self) -> bool {
        self.url.scheme_str() == Some("https")
    }

    /// Gives when its certificate expires.
    async fn handshake(&self, tls: Result<ClientConfig, outrigger_identity::Error>) -> io::Result<Option<SystemTime>> {
        let tls = Arc::new(tls.map_err(io::Error::other)?);
        let stream =
            soon(async { secure(Route::Environment.connect_to(&self.url).await?, self.host(), tls).await }).await?;
        Ok(stream.get_ref().1.peer_certificates().and_then(|chain| expiry(chain.first()?)))
    }
}

async fn soon<T>(work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    tokio::time::timeout(TIMEOUT, work).await.map_err(|_| io::Error::from(io::ErrorKind::TimedOut))?
}

fn listed(texts: impl IntoIterator<Item = impl Into<String>>) -> String {
    Vec::from_iter(BTreeSet::from_iter(texts.into_iter().map(Into::into))).join(", ")
}

/// Tries each listener, and leaves only those that pass. Gives what those gave, and the others with the first error.
async fn sift<T>(
    listeners: &mut Vec<Listener>,
    check: impl AsyncFn(&Listener) -> io::Result<T>,
) -> (Vec<T>, Option<(Vec<Listener>, io::Error)>) {
    let results = join_all(listeners.iter().map(|listener| check(listener))).await;
    let (mut found, mut failed) = (Vec::new(), None);
    for (listener, result) in std::mem::take(listeners).into_iter().zip(results) {
        match result {
            Err(error) => failed.get_or_insert((Vec::new(), error)).0.push(listener),
            Ok(value) => {
                found.push(value);
                listeners.push(listener);
            }
        }
    }
    (found, failed)
}

async fn dns(listeners: &mut Vec<Listener>) -> Option<Finding> {
    let resolve = async |listener: &Listener| match Route::Environment.proxy_to(listener.host()) {
        Some(_) => Ok(Vec::new()),
        None => soon(outrigger_dial::addresses(listener.host(), 0)).await,
    };
    let (found, failed) = sift(listeners, resolve).await;
    let found = listed(found.iter().flatten().map(|address| address.ip().to_string()));
    match failed {
        None => (!found.is_empty()).then(|| Verdict::Ok.of("dns", format!("the server's names are at {found}"))),
        Some((failed, _)) => Some(Failed.of(
            "dns",
            format!(
                "no address for {}; point the server's domain, and every name below it (*.DOMAIN), at the server",
                listed(failed.iter().map(Listener::host))
            ),
        )),
    }
}

async fn ports(listeners: &mut Vec<Listener>, proxy: Option<&Uri>) -> Option<Finding> {
    match (sift(listeners, async |it| soon(Route::Environment.connect_to(&it.url)).await).await.1, proxy) {
        (None, _) => (!listeners.is_empty())
            .then(|| Verdict::Ok.of("ports", format!("{} answer", listed(listeners.iter().map(Listener::address))))),
        (Some((failed, error)), proxy) => {
            let failed = format!("cannot connect to {} ({error})", listed(failed.iter().map(Listener::address)));
            Some(match proxy {
                Some(_) => Failed.of("proxy", format!("{failed}; mend HTTPS_PROXY, or have the proxy allow it")),
                None => Failed.of(
                    "ports",
                    format!("{failed}; see that the server runs, that the name points at it, and that no firewall is in the way"),
                ),
            })
        }
    }
}

/// Compares this machine's clock with the `Date` of an answer from `url`. That only informs, so any certificate will do.
pub async fn clock_of(whose: &str, url: &Uri) -> io::Result<Finding> {
    let tls = Arc::new(tls::client_for_pinned_content().map_err(io::Error::other)?);
    let request = Request::head(url).body(String::new()).map_err(io::Error::other)?;
    let date = async |response: http::Response<_>| {
        let date = response.headers().get(DATE).and_then(|date| httpdate::parse_http_date(date.to_str().ok()?).ok());
        date.ok_or_else(|| io::Error::other("it does not say the time"))
    };
    let ask = async { outrigger_dial::exchange(Route::Environment.connect_to(url).await?, request, tls, date).await };
    soon(ask).await.map(|theirs| Finding::of_clock(whose, theirs))
}

impl Finding {
    pub fn of_clock(whose: &str, theirs: SystemTime) -> Self {
        let (skew, how) = match SystemTime::now().duration_since(theirs) {
            Ok(skew) => (skew, "ahead of"),
            Err(behind) => (behind.duration(), "behind"),
        };
        let advice = "set the one that is wrong, as with `timedatectl set-ntp true`";
        match skew.as_secs() {
            seconds if skew > MAX_SKEW => {
                Failed.of("clock", format!("this clock is {seconds} s {how} {whose}; {advice}"))
            }
            _ => Verdict::Ok.of("clock", format!("it agrees with {whose}")),
        }
    }

    /// For a clock that is wrong whatever others say.
    pub fn of_early_clock() -> Option<Self> {
        let (now, advice) = (SystemTime::now(), "set it, as with `timedatectl set-ntp true`");
        let shown = httpdate::fmt_http_date(now.max(SystemTime::UNIX_EPOCH));
        (now < SystemTime::UNIX_EPOCH + EARLIEST)
            .then(|| Failed.of("clock", format!("this machine's clock says {shown}; {advice}")))
    }
}

async fn services(mut listeners: Vec<Listener>, ca: &str) -> Option<Finding> {
    let check = async |it: &Listener| it.handshake(tls::client(ca, it.role.unwrap_or(PeerRole::Control), None)).await;
    let (expiries, failed) = sift(&mut listeners, check).await;
    if let Some((failed, error)) = failed {
        let why = match error.to_string() {
            text if text.contains("expired") || text.contains("not valid yet") => advised(&error),
            text => format!(
                "what answers there is not this server's service ({text}); point the name at the server, and let no proxy end its TLS"
            ),
        };
        return Some(Failed.of("certificates", format!("{}: {why}", listed(failed.iter().map(Listener::address)))));
    }
    let left = expiries.into_iter().flatten().min()?.duration_since(SystemTime::now()).unwrap_or_default();
    let state = format!("those of the services are this server's, and last {} more days", left.as_secs() / 86_400);
    Some(match left < RENEW_BEFORE {
        true => Warning.of("certificates", state + "; `outrigger init --renew` reissues them"),
        false => Verdict::Ok.of("certificates", state),
    })
}

async fn site(listener: &Listener, ca: &str) -> Finding {
    let address = listener.address();
    let Err(error) = listener.handshake(tls::foreign_client(tls::Trust::System, None)).await else {
        return Verdict::Ok.of("certificates", format!("this machine's CAs trust that of {address}"));
    };
    let advice =
        "unless `outrigger status` shows an order by ACME, give the server --acme-email or a certificate of your own";
    match listener.handshake(tls::web_client_under(ca)).await {
        Ok(_) => Warning.of("certificates", format!("browsers will warn of {address}, whose certificate is from the server's own CA; {advice}")),
        Err(_) => Warning.of("certificates", format!("this machine's CAs do not trust that of {address} ({error}); if that is from a private CA, add its root here, and else see that the name points at the server")),
    }
}

pub async fn examine(server: &Server) -> Vec<Finding> {
    let urls = server.services.iter().map(|(role, address)| (format!("https://{address}"), Some(*role)));
    let urls = urls.chain(server.sites.iter().map(|url| (url.clone(), None)));
    let mut listeners: Vec<_> =
        urls.filter_map(|(url, role)| Some(Listener { url: url.parse().ok()?, role })).collect();
    let proxy = listeners.iter().find_map(|listener| Route::Environment.proxy_to(listener.host()));

    let mut findings = Vec::from_iter(dns(&mut listeners).await);
    findings.extend(ports(&mut listeners, proxy.as_ref()).await);
    if findings.iter().all(|finding| finding.check != "proxy") {
        findings.insert(
            0,
            Verdict::Ok.of("proxy", proxy.map_or("none is in the way".into(), |proxy| format!("through {proxy}"))),
        );
    }
    let clock = match (Finding::of_early_clock(), listeners.first()) {
        (None, Some(listener)) => clock_of("the server's", &listener.url).await.ok(),
        (early, _) => early,
    };
    findings.extend(clock);

    let (sites, of_services): (Vec<_>, Vec<_>) = listeners.into_iter().partition(|listener| listener.role.is_none());
    let ca = match (&server.ca, sites.first()) {
        (Ca::Bundle(bundle), _) => bundle.clone(),
        (Ca::Pinned(_), None) => return findings,
        (Ca::Pinned(hash), Some(web)) => {
            let fetch = async {
                let (url, tls) = (web.url.to_string(), tls::client_for_pinned_content()?);
                anyhow::Ok(join::pinned(&outrigger_dial::fetch(&url, "/ca.pem", Route::Environment, tls).await?, hash)?)
            };
            match fetch.await {
                Ok(ca) => ca,
                Err(error) => {
                    findings.push(
                        Failed.of("certificates", format!("{error}; see that {} points at the server", web.host())),
                    );
                    return findings;
                }
            }
        }
    };
    let of_services = services(of_services, &ca).await;
    let is_another_server = of_services.as_ref().is_some_and(|finding| finding.result == Failed);
    findings.extend(of_services);
    let sites = sites.iter().filter(|site| site.is_secure() && !is_another_server);
    findings.extend(join_all(sites.map(|listener| site(listener, &ca))).await);
    findings
}
