//! One order at a CA, proven by the TLS-ALPN-01 challenge, which needs no port but the one that is open anyway.

use std::{io, pin::Pin, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use bytes::Bytes;
use http::{HeaderValue, Request, header::USER_AGENT};
use http_body_util::{BodyExt, Full, Limited};
use instant_acme::{
    Account, AuthorizationStatus, BodyWrapper, BytesResponse, ChallengeType, Error, HttpClient, Identifier, NewAccount,
    NewOrder, Order, OrderStatus, RetryPolicy,
};
use outrigger_db::Db;
use outrigger_dial::Route;
use outrigger_identity::{authority::request_for_host, files, sha256_hex, tls};
use outrigger_model::DEFAULT_PROJECT;
use rustls::ClientConfig;

use crate::{config, store::Secrets};

const MAX_REPLY_BYTES: usize = 256 * 1024;
const POLLING: RetryPolicy = RetryPolicy::new().backoff(1.5).timeout(Duration::from_secs(60));

pub struct Ca {
    pub directory: String,
    contact: Option<String>,
    http: Http,
    secrets: Secrets,
}

/// Dials as the rest of Outrigger does, through the environment's proxy.
#[derive(Clone)]
struct Http(Arc<ClientConfig>);

impl HttpClient for Http {
    fn request(
        &self,
        request: Request<BodyWrapper<Bytes>>,
    ) -> Pin<Box<dyn Future<Output = Result<BytesResponse, Error>> + Send>> {
        let (tls, (mut parts, body)) = (self.0.clone(), request.into_parts());
        parts.headers.insert(USER_AGENT, HeaderValue::from_static(concat!("outrigger/", env!("CARGO_PKG_VERSION"))));
        let host = parts.uri.authority().map(ToString::to_string).unwrap_or_default();
        let exchange = async move {
            let Ok(body) = body.collect().await;
            let stream = outrigger_dial::within_timeout(Route::Environment.connect_to(&parts.uri)).await?;
            let request = Request::from_parts(parts, String::from_utf8_lossy(&body.to_bytes()).into_owned());
            outrigger_dial::exchange(stream, request, tls, async |response| {
                let (parts, body) = response.into_parts();
                let body = Limited::new(body, MAX_REPLY_BYTES).collect().await.map_err(io::Error::other)?;
                Ok(http::Response::from_parts(parts, Full::new(body.to_bytes())).into())
            })
            .await
        };
        Box::pin(async move { exchange.await.map_err(|error| Error::Other(unreachable(&host, &error).into())) })
    }
}

fn unreachable(host: &str, error: &io::Error) -> String {
    let why = match error.to_string() {
        text if text.contains("UnknownIssuer") => {
            "its own certificate is from an unknown CA; add that to the system's CAs, or give it as acme.ca_file".into()
        }
        _ => outrigger_dial::advised(error),
    };
    format!("cannot reach the CA at {host}: {why}")
}

/// The kind of a CA's refusal, such as `rateLimited`.
fn kind_of(error: &Error) -> Option<&str> {
    let Error::Api(problem) = error else { return None };
    problem.r#type.as_deref()?.rsplit(':').next()
}

/// A CA's refusal, with what to do about it.
fn advised(error: Error, name: &str) -> anyhow::Error {
    let advice = match kind_of(&error) {
        Some("dns" | "connection" | "unauthorized" | "tls" | "incorrectResponse") => {
            format!("point {name} at this server in public DNS, and let port 443 through to it with its TLS untouched")
        }
        Some("rateLimited") => "wait, or give a certificate of your own".into(),
        Some("invalidContact" | "unsupportedContact") => "give another --acme-email".into(),
        _ => "use another CA or another name, or give a certificate of your own".into(),
    };
    match error {
        Error::Api(problem) => {
            anyhow!("the CA refused: {}; {advice}", problem.detail.or(problem.r#type).unwrap_or_default())
        }
        Error::Json(_) => anyhow!("the CA's answer is not ACME; check the URL of its directory"),
        other => anyhow!("{other}"),
    }
}

impl Ca {
    pub fn new(config: &config::Acme, secrets: &Secrets) -> anyhow::Result<Self> {
        let directory = config.directory.clone().unwrap_or(config::LETS_ENCRYPT.into());
        ensure!(directory.starts_with("https://"), "acme.directory must start with https://");
        let tls = match &config.ca_file {
            Some(file) => tls::web_client_under(&files::read(&file.relative())?).context("acme.ca_file")?,
            None => tls::foreign_client(tls::Trust::System, None)?,
        };
        let contact = config.email.as_ref().map(|email| format!("mailto:{email}"));
        Ok(Self { directory, contact, http: Http(tls.into()), secrets: secrets.clone() })
    }

    /// Replicas share one account for each CA and address.
    fn account_secret(&self) -> String {
        let whose = [&*self.directory, self.contact.as_deref().unwrap_or_default()].join(" ");
        format!("acme/account/{}", sha256_hex(whose.as_bytes()))
    }

    async fn account(&self, name: &str, db: &Db) -> anyhow::Result<Account> {
        let builder = Account::builder_with_http(Box::new(self.http.clone()));
        if let [Some(kept)] = self.secrets.kept(DEFAULT_PROJECT, [self.account_secret()]).await?? {
            let credentials = serde_json::from_slice(&kept).ok().context("the stored account cannot be read")?;
            return builder.from_credentials(credentials).await.map_err(|error| advised(error, name));
        }
        let contact = Vec::from_iter(self.contact.as_deref());
        let new = NewAccount { contact: &contact, terms_of_service_agreed: true, only_return_existing: false };
        let made = builder.create(&new, self.directory.clone(), None).await;
        let (account, credentials) = made.map_err(|error| advised(error, name))?;
        let kept = self.secrets.keep(DEFAULT_PROJECT, self.account_secret(), &serde_json::to_vec(&credentials)?)?;
        db.add_secret(DEFAULT_PROJECT, &kept).await?;
        Ok(account)
    }

    async fn begin(&self, name: &str, db: &Db) -> anyhow::Result<Order> {
        let identifiers = [Identifier::Dns(name.to_owned())];
        let mut begun = self.account(name, db).await?.new_order(&NewOrder::new(&identifiers)).await;
        // A private CA that was set up anew has forgotten its accounts.
        if begun.as_ref().is_err_and(|error| kind_of(error) == Some("accountDoesNotExist")) {
            db.forget_account(&self.account_secret()).await?;
            begun = self.account(name, db).await?.new_order(&NewOrder::new(&identifiers)).await;
        }
        begun.map_err(|error| advised(error, name))
    }

    /// Gives a chain and its new key, in PEM.
    pub async fn order(&self, name: &str, db: &Db) -> anyhow::Result<String> {
        let (mut order, advised) = (self.begin(name, db).await?, |error| advised(error, name));
        let mut authorisations = order.authorizations();
        while let Some(authorisation) = authorisations.next().await {
            let mut authorisation = authorisation.map_err(advised)?;
            if authorisation.status == AuthorizationStatus::Pending {
                let challenge = authorisation.challenge(ChallengeType::TlsAlpn01);
                let mut challenge = challenge.context("the CA does not offer the challenge tls-alpn-01")?;
                let digest = challenge.key_authorization().digest().as_ref().to_vec();
                db.set_challenge(name, &digest).await?;
                challenge.set_ready().await.map_err(advised)?;
            }
        }
        if order.poll_ready(&POLLING).await.map_err(advised)? != OrderStatus::Ready {
            // Only the challenge says why.
            let mut authorisations = order.authorizations();
            while let Some(Ok(mut authorisation)) = authorisations.next().await {
                let state = authorisation.refresh().await.map_err(advised)?;
                if let Some(problem) = state.challenges.iter().find_map(|challenge| challenge.error.clone()) {
                    return Err(advised(problem.into()));
                }
            }
            bail!("the CA refused, and did not say why");
        }
        let (key, request) = request_for_host(name)?;
        order.finalize_csr(&request).await.map_err(advised)?;
        Ok(order.poll_certificate(&POLLING).await.map_err(advised)? + "\n" + &key)
    }
}
