//! A browser's way to the identity provider and back. Until it is back only the browser holds anything, sealed in a cookie.

use std::time::Duration;

use data_encoding::BASE64URL_NOPAD;
use jiff::Timestamp;
use outrigger_identity::{token::Token, vault::Encrypted};
use outrigger_model::{DEFAULT_PROJECT, Role, kinds::to_json, names};
use outrigger_proto::Reason;
use outrigger_runtime::Attribution;
use serde::{Deserialize, Serialize};
use tonic::Status;

use super::{Admitted, People, provider::Challenge};
use crate::features::access;

pub const CALLBACK: &str = "/auth/callback";
/// How long a person has for it.
pub const TTL: Duration = Duration::from_secs(10 * 60);
const SEALED_AS: &str = "sign-in";

/// A return address names no host but one that the provider has.
#[derive(Serialize, Deserialize)]
pub enum Purpose {
    /// With the fragment of a page.
    Console {
        next: String,
    },
    /// With a path on its own host.
    Provider {
        name: String,
        /// One of its further hosts.
        host: Option<String>,
        next: String,
    },
    Terminal {
        user_code: String,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Pending {
    challenge: Challenge,
    purpose: Purpose,
    /// Empty for any.
    project: String,
    until: Timestamp,
}

/// Where a sign-in has led.
pub enum Arrival {
    Console { token: Token, next: String },
    Provider(url::Url),
    Terminal { email: String, project: String },
}

impl People {
    /// Gives the provider's address, the state that comes back from there, and the value of the cookie.
    pub async fn begin(&self, purpose: Purpose, project: String) -> Result<(url::Url, String, String), Status> {
        let invalid = |why| Reason::Invalid.status(why);
        let stays = match &purpose {
            Purpose::Console { next } => next.strip_prefix('#').is_some_and(names::is_local_path),
            Purpose::Provider { name, host, next } => {
                host.iter().try_for_each(|host| names::check_host(host)).map_err(invalid)?;
                names::check_name(name).map(|()| names::is_local_path(next)).map_err(invalid)?
            }
            Purpose::Terminal { .. } => true,
        };
        if !stays {
            return Err(invalid("the return address leads elsewhere".into()));
        } else if !project.is_empty() {
            names::check_name(&project).map_err(invalid)?;
        }
        let begun = self.provider()?.begin().await;
        let (url, challenge) = begun.map_err(|error| Reason::ServiceUnavailable.status(format!("{error:#}")))?;
        let (state, pending) =
            (challenge.state.clone(), Pending { challenge, purpose, project, until: Timestamp::now() + TTL });
        let sealed = self.context.keys.vault.get().encrypt(to_json(&pending).as_bytes(), SEALED_AS);
        let Encrypted { key, bytes } = sealed.map_err(|error| Reason::Internal.status(error.to_string()))?;
        Ok((url, state, format!("{key}.{}", BASE64URL_NOPAD.encode(&bytes))))
    }

    /// Gives nothing unless this browser began the sign-in with this state, and lately.
    pub fn resume(&self, state: &str, cookie: &str) -> Option<Pending> {
        let (key, bytes) = cookie.split_once('.')?;
        let sealed = Encrypted { key: key.to_owned(), bytes: BASE64URL_NOPAD.decode(bytes.as_bytes()).ok()? };
        let pending: Pending =
            serde_json::from_slice(&self.context.keys.vault.get().decrypt(&sealed, SEALED_AS).ok()?).ok()?;
        (pending.challenge.state == state && Timestamp::now() < pending.until).then_some(pending)
    }

    /// `answer` is the provider's code, or its error.
    async fn admit_by(
        &self,
        pending: &Pending,
        answer: Result<&str, &str>,
        attribution: &Attribution,
    ) -> Result<Admitted, Status> {
        let refused = |why| Reason::Forbidden.status(why);
        let code = answer.map_err(|error| refused(format!("the identity provider said {}", names::quoted(error))))?;
        let person = self.provider()?.finish(code, &pending.challenge).await;
        let (person, project) = (person.map_err(|error| refused(format!("{error:#}")))?, &*pending.project);
        let is_known = self.context.db.projects().await?.iter().any(|known| known == project);
        attribution.set(if is_known { project } else { DEFAULT_PROJECT }, person.email.clone());
        match &pending.purpose {
            Purpose::Provider { name, .. } => attribution.concerns("provider", name),
            _ => attribution.concerns("person", &person.email),
        }
        self.admit(person, project, &pending.challenge.nonce).await
    }

    pub async fn finish(
        &self,
        pending: Pending,
        answer: Result<&str, &str>,
        attribution: &Attribution,
    ) -> Result<Arrival, Status> {
        let admitted = self.admit_by(&pending, answer, attribution).await;
        match pending.purpose {
            Purpose::Console { next } => Ok(Arrival::Console { token: self.sign_in(admitted?).await?, next }),
            Purpose::Terminal { user_code } => self.settle_terminal(&user_code, admitted).await,
            // Nobody gets this sign-in's own token, but only a link that it has made.
            Purpose::Provider { name, host, next } => {
                let token = self.sign_in(admitted?).await?;
                let subject = self.auth.check(&token).await?.ok_or_else(outrigger_runtime::grpc::unauthenticated)?;
                let link =
                    access::exchange(&self.context, &subject, Role::Caller.as_str(), &format!("link/{name}")).await;
                if link.is_err() {
                    self.context.db.revoke_token(subject.project(), token.id(), &subject.actor()).await?;
                }
                let link = link.map_err(|status| {
                    Reason::of(&status)
                        .unwrap_or(Reason::Internal)
                        .status(format!("{name} is not open to you: {}", status.message()))
                })?;
                let gateway = self
                    .endpoints
                    .gateway
                    .parse()
                    .map_err(|_| Reason::Internal.status("advertise.gateway is no URL"))?;
                let mut url =
                    names::open_url(gateway, subject.project(), &name).map_err(|why| Reason::Refused.status(why))?;
                if let Some(host) = host {
                    let is_own =
                        access::provider(&self.context.db, subject.project(), &name).await?.hosts.contains(&host);
                    if !is_own || url.set_host(Some(&host)).is_err() {
                        return Err(Reason::Invalid.status("the return address leads elsewhere"));
                    }
                }
                url.query_pairs_mut().append_pair("code", &link.secret).append_pair("next", &next);
                Ok(Arrival::Provider(url))
            }
        }
    }
}
