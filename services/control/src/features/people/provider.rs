//! Control as an OpenID Connect relying party: the code flow, with PKCE.

use std::{io, pin::Pin, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use http::{HeaderValue, header::USER_AGENT};
use http_body_util::{BodyExt, Limited};
use openidconnect::{
    AdditionalClaims, AsyncHttpClient, AuthType, AuthorizationCode, ClientId, ClientSecret, CsrfToken,
    EndpointMaybeSet, EndpointNotSet, EndpointSet, HttpRequest, HttpResponse, IdToken, IssuerUrl, Nonce,
    OAuth2TokenResponse, PkceCodeChallenge, PkceCodeVerifier, RedirectUrl, RequestTokenError, Scope, TokenResponse,
    UserInfoClaims,
    core::{
        CoreAuthenticationFlow, CoreClient, CoreClientAuthMethod, CoreGenderClaim, CoreJweContentEncryptionAlgorithm,
        CoreJwsSigningAlgorithm, CoreProviderMetadata,
    },
};
use outrigger_dial::{Route, is_loopback, root_cause};
use outrigger_identity::{files, random_hex, tls};
use outrigger_model::names;
use outrigger_runtime::config;
use rustls::ClientConfig;
use secrecy::ExposeSecret;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokio::{
    sync::{Mutex, Semaphore},
    time::Instant,
};

use crate::config::Oidc;

const MAX_REPLY_BYTES: usize = 1024 * 1024;
const MAX_GROUPS: usize = 1024;
const REPLY_TIMEOUT: Duration = Duration::from_secs(15);
/// Anyone can make control ask the provider, so it asks only so much.
const REQUESTS_AT_ONCE: usize = 16;
const METADATA_LASTS: Duration = Duration::from_secs(60);

type Client =
    CoreClient<EndpointSet, EndpointNotSet, EndpointNotSet, EndpointNotSet, EndpointMaybeSet, EndpointMaybeSet>;

#[derive(Debug, Serialize, Deserialize)]
struct Rest {
    #[serde(flatten)]
    claims: Map<String, Value>,
}

impl AdditionalClaims for Rest {}

/// What ties a provider's answer to the browser that asked for it.
#[derive(Serialize, Deserialize)]
pub struct Challenge {
    pub state: String,
    pub nonce: String,
    verifier: String,
}

/// Whom the provider has vouched for.
pub struct Vouched {
    pub subject: String,
    pub email: String,
    pub groups: Vec<String>,
}

pub struct Provider {
    config: Oidc,
    issuer: IssuerUrl,
    secret: Option<ClientSecret>,
    redirect: RedirectUrl,
    http: Http,
    metadata: Mutex<Option<(CoreProviderMetadata, Instant)>>,
}

/// Dials as the rest of Outrigger does, and follows no redirect.
struct Http {
    tls: Arc<ClientConfig>,
    turns: Semaphore,
}

fn is_protected(url: &http::Uri) -> bool {
    url.scheme_str() == Some("https") || (url.scheme_str() == Some("http") && url.host().is_some_and(is_loopback))
}

impl<'c> AsyncHttpClient<'c> for Http {
    type Error = io::Error;
    type Future = Pin<Box<dyn Future<Output = io::Result<HttpResponse>> + Send + 'c>>;

    fn call(&'c self, request: HttpRequest) -> Self::Future {
        let mut request = request.map(|body| String::from_utf8_lossy(&body).into_owned());
        request
            .headers_mut()
            .insert(USER_AGENT, HeaderValue::from_static(concat!("outrigger/", env!("CARGO_PKG_VERSION"))));
        let exchange = async move {
            if !is_protected(request.uri()) {
                return Err(io::Error::other(format!("{} is not https", request.uri())));
            }
            let _turn = self.turns.acquire().await;
            let stream = Route::Environment.connect_to(request.uri()).await?;
            outrigger_dial::exchange(stream, request, self.tls.clone(), async |response| {
                let (parts, body) = response.into_parts();
                let body = Limited::new(body, MAX_REPLY_BYTES).collect().await.map_err(io::Error::other)?;
                Ok(HttpResponse::from_parts(parts, body.to_bytes().into()))
            })
            .await
        };
        Box::pin(async move { tokio::time::timeout(REPLY_TIMEOUT, exchange).await? })
    }
}

/// The claim of this name, or else the one that its dots lead to. A provider gives one group as text.
fn groups_in(claims: &Map<String, Value>, claim: &str) -> Option<Vec<String>> {
    let nested = || {
        let (first, rest) = claim.split_once('.')?;
        rest.split('.').try_fold(claims.get(first)?, |value, key| value.get(key))
    };
    let found = claims.get(claim).or_else(nested)?;
    let all = found.as_array().map_or(std::slice::from_ref(found), Vec::as_slice).iter().filter_map(Value::as_str);
    Some(all.filter(|group| names::check_group(group).is_ok()).map(str::to_owned).collect())
}

impl Provider {
    /// It asks the provider nothing, so that control starts, and tokens work, while that is away.
    pub fn new(config: &Oidc, redirect: String) -> anyhow::Result<Self> {
        let is_sound = config.issuer.parse().is_ok_and(|url| is_protected(&url));
        ensure!(is_sound, "oidc.issuer must be a URL that starts with https://");
        ensure!(!config.issuer.contains("/.well-known/"), "oidc.issuer must end before /.well-known/");
        ensure!(!config.client_id.trim().is_empty(), "oidc.client_id is empty");
        let (given, file) =
            (config.client_secret.as_ref().map(ExposeSecret::expose_secret), config.client_secret_file.as_ref());
        let secret = (given.is_some() || file.is_some()).then(|| config::secret("oidc.client_secret", given, file));
        let tls = match &config.ca_file {
            Some(file) => tls::web_client_under(&files::read(&file.relative())?).context("oidc.ca_file")?,
            None => tls::web_client(tls::system_roots())?,
        };
        Ok(Self {
            config: config.clone(),
            issuer: IssuerUrl::new(config.issuer.clone()).context("oidc.issuer")?,
            secret: secret.transpose()?.map(ClientSecret::new),
            redirect: RedirectUrl::new(redirect).context("advertise.web")?,
            http: Http { tls: Arc::new(tls), turns: Semaphore::new(REQUESTS_AT_ONCE) },
            metadata: Mutex::default(),
        })
    }

    pub fn issuer(&self) -> &str {
        &self.config.issuer
    }

    /// With the provider's endpoints and keys, which are no older than `age`.
    async fn client(&self, age: Duration) -> anyhow::Result<(Client, CoreProviderMetadata)> {
        let known = self.metadata.lock().await.clone().filter(|(_, at)| at.elapsed() < age);
        let metadata = match known {
            Some((metadata, _)) => metadata,
            None => {
                let found = CoreProviderMetadata::discover_async(self.issuer.clone(), &self.http).await;
                let found = found.map_err(|error| {
                    anyhow!(
                        "cannot read the identity provider's configuration at {}: {}",
                        self.issuer(),
                        root_cause(&error)
                    )
                })?;
                self.metadata.lock().await.insert((found, Instant::now())).0.clone()
            }
        };
        let takes_basic = metadata
            .token_endpoint_auth_methods_supported()
            .is_none_or(|all| all.contains(&CoreClientAuthMethod::ClientSecretBasic));
        let client = CoreClient::from_provider_metadata(
            metadata.clone(),
            ClientId::new(self.config.client_id.clone()),
            self.secret.clone(),
        );
        let auth = if takes_basic { AuthType::BasicAuth } else { AuthType::RequestBody };
        Ok((client.set_redirect_uri(self.redirect.clone()).set_auth_type(auth), metadata))
    }

    /// Gives where to send the browser.
    pub async fn begin(&self) -> anyhow::Result<(url::Url, Challenge)> {
        let (client, metadata) = self.client(METADATA_LASTS).await?;
        let has_groups = metadata.scopes_supported().is_some_and(|all| all.iter().any(|scope| **scope == "groups"));
        let usual =
            || ["email", "profile"].into_iter().chain(has_groups.then_some("groups")).map(str::to_owned).collect();
        let scopes = self.config.scopes.clone().unwrap_or_else(usual).into_iter().filter(|scope| scope != "openid");
        let (challenge, verifier) = PkceCodeChallenge::new_random_sha256();
        let (url, state, nonce) = client
            .authorize_url(
                CoreAuthenticationFlow::AuthorizationCode,
                || CsrfToken::new(random_hex::<16>()),
                Nonce::new_random,
            )
            .add_scopes(scopes.map(Scope::new))
            .set_pkce_challenge(challenge)
            .url();
        ensure!(
            matches!(url.scheme(), "https" | "http"),
            "the identity provider's authorization endpoint is no web address"
        );
        Ok((
            url,
            Challenge { state: state.into_secret(), nonce: nonce.secret().clone(), verifier: verifier.into_secret() },
        ))
    }

    pub async fn finish(&self, code: &str, challenge: &Challenge) -> anyhow::Result<Vouched> {
        // It may have changed its keys.
        let (client, _) = self.client(Duration::ZERO).await?;
        let request = client.exchange_code(AuthorizationCode::new(code.to_owned()))?;
        let request = request.set_pkce_verifier(PkceCodeVerifier::new(challenge.verifier.clone()));
        let tokens = request.request_async(&self.http).await.map_err(|error| match error {
            RequestTokenError::ServerResponse(refusal) => {
                anyhow!("the identity provider refused the code: {}", refusal.error())
            }
            // The cause could quote a token.
            RequestTokenError::Parse(..) => anyhow!("the identity provider's answer has no ID token that can be read"),
            other => anyhow!("cannot ask the identity provider: {}", root_cause(&other)),
        })?;
        let token: IdToken<Rest, CoreGenderClaim, CoreJweContentEncryptionAlgorithm, CoreJwsSigningAlgorithm> =
            tokens.id_token().context("the identity provider sent no ID token")?.to_string().parse()?;

        let verifier = client.id_token_verifier().set_other_audience_verifier_fn(|_| true);
        let claims = token.claims(&verifier, &Nonce::new(challenge.nonce.clone()));
        let claims = claims.map_err(|error| anyhow!("the ID token was refused: {:#}", anyhow!(error)))?;
        let is_for_us =
            claims.authorized_party().map_or(claims.audiences().len() == 1, |party| **party == self.config.client_id);
        ensure!(is_for_us, "the ID token was refused: it was made for another client");

        let claim = self.config.groups_claim.as_deref().unwrap_or("groups");
        let mut email = claims.email().map(|email| (email.to_string(), claims.email_verified()));
        let mut groups = groups_in(&claims.additional_claims().claims, claim);
        // Some providers keep their ID tokens small.
        if (groups.is_none() || email.as_ref().is_none_or(|(_, is_verified)| is_verified.is_none()))
            && let Ok(request) = client.user_info(tokens.access_token().clone(), Some(claims.subject().clone()))
        {
            let info: UserInfoClaims<Rest, CoreGenderClaim> = (request.request_async(&self.http).await)
                .map_err(|error| anyhow!("cannot read the identity provider's user info: {error}"))?;
            let told = info.email().map(|email| (email.to_string(), info.email_verified()));
            email = email.clone().filter(|(_, is_verified)| is_verified.is_some()).or(told).or(email);
            groups = groups.or_else(|| groups_in(&info.additional_claims().claims, claim));
        }

        let (email, is_verified) = email.context("the identity provider sent no email address")?;
        names::check_email(&email).map_err(|why| anyhow!(why))?;
        match is_verified {
            Some(false) => bail!("the identity provider has not verified the address {email}"),
            None if !self.config.trust_email => {
                bail!(
                    "the identity provider does not say that it has verified {email}; if its users cannot choose their address, set oidc.trust_email"
                )
            }
            _ => {}
        }
        let groups = groups.unwrap_or_default();
        ensure!(groups.len() <= MAX_GROUPS, "{} groups are more than the limit of {MAX_GROUPS}", groups.len());
        Ok(Vouched { subject: claims.subject().to_string(), email: email.to_ascii_lowercase(), groups })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn groups_are_found_where_providers_put_them() {
        let claims = serde_json::json!({"a": ["x", 1, "y"], "b": "x", "realm": {"roles": ["x"]}, "https://example.com/groups": ["x"]});
        for (claim, expected) in [
            ("a", Some("x y")),
            ("b", Some("x")),
            ("realm.roles", Some("x")),
            ("https://example.com/groups", Some("x")),
            ("realm.none", None),
        ] {
            assert_eq!(
                super::groups_in(claims.as_object().unwrap(), claim).map(|all| all.join(" ")).as_deref(),
                expected
            );
        }
    }
}
