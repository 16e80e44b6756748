//! One try at getting an alert to a target. No error holds a URL or an answer's body, since either may be a secret.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Context;
use http::{Request, StatusCode, header};
use jiff::Timestamp;
use lettre::{
    Address, AsyncSmtpTransport, AsyncTransport, Message, Tokio1Executor,
    message::{Mailbox, header::ContentType},
    transport::smtp::{self, extension::ClientId},
};
use outrigger_dial::bare;
use outrigger_identity::tls;
use outrigger_model::{
    Invalid,
    kinds::{Target, TargetKind, target_url},
};
use rustls::ClientConfig;
use tokio::net::{TcpStream, lookup_host};

use super::{
    address,
    format::{Alert, Post},
};
use crate::{config, store::Secrets};

const POST_TIMEOUT: Duration = Duration::from_secs(10);
/// The sum of RFC 5321's for one message. A server that is given up sooner may deliver it all the same.
const MAIL_TIMEOUT: Duration = Duration::from_secs(30 * 60);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);

pub struct Sender {
    secrets: Secrets,
    allow_private: bool,
    tls: Arc<ClientConfig>,
    mail: Option<(AsyncSmtpTransport<Tokio1Executor>, Mailbox)>,
}

pub struct Failure {
    pub why: String,
    pub retry: Retry,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Retry {
    TryAgain,
    /// The target gets too many, and may have said how long to wait.
    SlowDown(Option<Duration>),
    /// It will never take this alert.
    Never,
}

fn retry_after(headers: &http::HeaderMap) -> Option<Duration> {
    let text = headers.get(header::RETRY_AFTER)?.to_str().ok()?.trim();
    let until =
        || Some(httpdate::parse_http_date(text).ok()?.duration_since(std::time::SystemTime::now()).unwrap_or_default());
    let wait = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).or_else(until)?;
    Some(wait.clamp(Duration::from_secs(1), LONGEST_PAUSE))
}

/// Only a refusal of the mailbox or of the message is final. One of our login or of our right to relay (5.7.x) can be mended.
fn is_final(error: &smtp::Error) -> bool {
    error.status().is_some_and(|code| (550..=553).contains(&u16::from(code))) && !error.to_string().contains("5.7.")
}

impl<T: ToString> From<T> for Failure {
    fn from(why: T) -> Self {
        Self { why: why.to_string(), retry: Retry::TryAgain }
    }
}

/// Refuses at `apply` what is sure to be refused later. A host's name is checked only when it is looked up.
pub fn check_target(config: &config::Alerts, target: &Target, path: &str) -> Result<(), Invalid> {
    let at = |field: &str, why: String| Invalid::new(format!("{path}.{field}"), why);
    let literal = target.url.as_ref().and_then(|url| bare(target_url(url).ok()?.host_str()?).parse().ok());
    literal.map_or(Ok(()), |ip| address::check(ip, config.allow_private)).map_err(|why| at("url", why))?;
    if target.address.as_ref().is_some_and(|address| address.parse::<Address>().is_err()) {
        return Err(at("address", "give one address, such as ops@example.com".into()));
    }
    Ok(())
}

impl Sender {
    pub fn new(config: &config::Alerts, secrets: &Secrets) -> anyhow::Result<Arc<Self>> {
        let mail = config.smtp.as_ref().map(|smtp| {
            let url =
                outrigger_runtime::config::secret("alerts.smtp.url", smtp.url.as_deref(), smtp.url_file.as_ref())?;
            let transport = AsyncSmtpTransport::<Tokio1Executor>::from_url(&url).ok();
            let transport =
                transport.context("alerts.smtp.url must be smtps://HOST, smtp://HOST?tls=required or smtp://HOST")?;
            let from: Mailbox = smtp.from.parse().context("alerts.smtp.from")?;
            // A path in the URL is lettre's way to give another name.
            let has_name = url::Url::parse(&url).is_ok_and(|url| url.path().len() > 1);
            let own_name = ClientId::Domain(from.email.domain().into());
            anyhow::Ok((if has_name { transport } else { transport.hello_name(own_name) }.build(), from))
        });
        let tls = tls::web_client(tls::system_roots())?.into();
        Ok(Arc::new(Self {
            secrets: secrets.clone(),
            allow_private: config.allow_private,
            tls,
            mail: mail.transpose()?,
        }))
    }

    pub async fn send(&self, target: &Target, alert: &Alert) -> Result<(), Failure> {
        let send = async {
            if target.kind == TargetKind::Email {
                return self.mail(target.address.as_deref().unwrap_or_default(), alert).await;
            }
            let secret = match target.secret() {
                Some(name) => Some(self.secrets.text(&alert.project, name).await??),
                None => None,
            };
            self.post(alert.post(target, secret.as_deref(), Timestamp::now())).await
        };
        let limit = if target.kind == TargetKind::Email { MAIL_TIMEOUT } else { POST_TIMEOUT };
        tokio::time::timeout(limit, send).await.map_err(|_| format!("it did not answer within {limit:?}"))?
    }

    /// It dials the very addresses that it checked, and follows no redirect.
    async fn post(&self, Post { url, headers, body }: Post) -> Result<(), Failure> {
        let url = target_url(&url).map_err(|why| format!("its secret is wrong: {why}"))?;
        let place = (bare(url.host_str().unwrap_or_default()), url.port_or_known_default().unwrap_or_default());
        let addresses: Vec<SocketAddr> = lookup_host(place).await?.collect();
        addresses.iter().try_for_each(|found| address::check(found.ip(), self.allow_private))?;

        let request = Request::post(url.as_str())
            .header(header::CONTENT_TYPE, "application/json")
            .header(header::USER_AGENT, concat!("outrigger/", env!("CARGO_PKG_VERSION")));
        let request =
            headers.into_iter().fold(request, |request, (name, value)| request.header(name, value)).body(body)?;
        let read = async |response: http::Response<_>| Ok((response.status(), retry_after(response.headers())));
        let stream = TcpStream::connect(&*addresses).await?;
        let (status, wait) = outrigger_dial::exchange(stream, request, self.tls.clone(), read).await?;
        let retry = match status {
            _ if status.is_success() => return Ok(()),
            StatusCode::BAD_REQUEST | StatusCode::PAYLOAD_TOO_LARGE | StatusCode::UNPROCESSABLE_ENTITY => Retry::Never,
            _ if status == StatusCode::TOO_MANY_REQUESTS || wait.is_some() => Retry::SlowDown(wait),
            // Any other may pass, or be mended by setting a secret anew.
            _ => Retry::TryAgain,
        };
        Err(Failure { why: format!("it answered {status}"), retry })
    }

    async fn mail(&self, to: &str, alert: &Alert) -> Result<(), Failure> {
        let (transport, from) =
            self.mail.as_ref().ok_or("control has no mail server; set alerts.smtp.url and alerts.smtp.from")?;
        let message = Message::builder()
            .from(from.clone())
            .to(to.parse::<Address>()?.into())
            .subject(&alert.summary)
            .message_id(Some(format!("<{}@{}>", alert.id, from.email.domain())))
            .header(ContentType::TEXT_PLAIN)
            .body(format!("{}\n\n{}\n", alert.summary, alert.details()))?;
        transport.send(message).await.map(drop).map_err(|error| Failure {
            why: error.to_string(),
            retry: if is_final(&error) { Retry::Never } else { Retry::TryAgain },
        })
    }
}
