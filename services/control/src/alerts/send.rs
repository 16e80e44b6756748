//! One try at getting an alert to a target. No error holds a URL or an answer's body, since either may be a secret.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Context;
use http::{Request, StatusCode, header};
use jiff::Timestamp;
use lettre::{
    Address, AsyncSmtpTransport, AsyncTransport, Message, Tokio1Executor,
    message::{Mailbox, header::ContentType},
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
use crate::{config, secrets::Secrets};

pub const TIMEOUT: Duration = Duration::from_secs(10);

pub struct Sender {
    secrets: Secrets,
    allow_private: bool,
    tls: Arc<ClientConfig>,
    mail: Option<(AsyncSmtpTransport<Tokio1Executor>, Mailbox)>,
}

pub struct Failure {
    pub why: String,
    /// The target has said that it will never take this alert.
    pub is_final: bool,
}

impl<T: ToString> From<T> for Failure {
    fn from(why: T) -> Self {
        Self { why: why.to_string(), is_final: false }
    }
}

impl Sender {
    pub fn new(config: &config::Alerts, secrets: &Secrets) -> anyhow::Result<Arc<Self>> {
        let mail = config.smtp.as_ref().map(|smtp| {
            let url =
                outrigger_runtime::config::secret("alerts.smtp.url", smtp.url.as_deref(), smtp.url_file.as_ref())?;
            let transport = AsyncSmtpTransport::<Tokio1Executor>::from_url(&url).ok();
            let transport =
                transport.context("alerts.smtp.url must be smtps://HOST, smtp://HOST?tls=required or smtp://HOST")?;
            anyhow::Ok((transport.build(), smtp.from.parse().context("alerts.smtp.from")?))
        });
        let tls = tls::web_client(tls::system_roots())?.into();
        Ok(Arc::new(Self {
            secrets: secrets.clone(),
            allow_private: config.allow_private,
            tls,
            mail: mail.transpose()?,
        }))
    }

    /// Refuses at `apply` what is sure to be refused later. A name is checked only when it is looked up.
    pub fn check(&self, target: &Target, path: &str) -> Result<(), Invalid> {
        let at = |field: &str, why: String| Invalid::new(format!("{path}.{field}"), why);
        let literal = target.url.as_ref().and_then(|url| bare(target_url(url).ok()?.host_str()?).parse().ok());
        literal.map_or(Ok(()), |ip| address::check(ip, self.allow_private)).map_err(|why| at("url", why))?;
        if target.address.as_ref().is_some_and(|address| address.parse::<Address>().is_err()) {
            return Err(at("address", "give one address, such as ops@example.com".into()));
        }
        Ok(())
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
        tokio::time::timeout(TIMEOUT, send).await.map_err(|_| format!("it did not answer within {TIMEOUT:?}"))?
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
        match outrigger_dial::status_of(TcpStream::connect(&*addresses).await?, request, self.tls.clone()).await? {
            status if status.is_success() => Ok(()),
            // Any other may pass, or be mended by setting a secret anew.
            status => Err(Failure {
                why: format!("it answered {status}"),
                is_final: [StatusCode::BAD_REQUEST, StatusCode::PAYLOAD_TOO_LARGE, StatusCode::UNPROCESSABLE_ENTITY]
                    .contains(&status),
            }),
        }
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
        transport
            .send(message)
            .await
            .map(drop)
            .map_err(|error| Failure { why: error.to_string(), is_final: error.is_permanent() })
    }
}
