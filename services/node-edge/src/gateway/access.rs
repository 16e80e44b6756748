//! Who a caller is, and what its token allows.

use std::{collections::HashMap, num::NonZeroU32, sync::Arc, time::Duration};

use governor::{DefaultDirectRateLimiter, Quota, clock::Clock};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header::AUTHORIZATION};
use outrigger_access::Grant;
use outrigger_identity::token::{Token, bearer};
use outrigger_proto::Reason;
use outrigger_runtime::{Attribution, Caller};
use parking_lot::Mutex;
use tonic::Code;

use super::{Call, Gateway, browser, heads, refusal::Refusal, rights::Callee, route::ToProvider};

const OWN_AUTHORIZATION: HeaderName = HeaderName::from_static("outrigger-authorization");
const API_KEY: HeaderName = HeaderName::from_static("x-api-key");

/// What a header gives as a credential: a key alone, a bearer's, or the password of Basic auth.
fn secret_in(name: &HeaderName, value: &HeaderValue) -> Option<String> {
    if name == API_KEY {
        return Some(value.to_str().ok()?.trim().to_owned());
    }
    bearer(value.as_bytes()).map(str::to_owned).or_else(|| {
        let (_, encoded) =
            value.to_str().ok()?.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))?;
        let pair = String::from_utf8(data_encoding::BASE64.decode(encoded.trim().as_bytes()).ok()?).ok()?;
        pair.split_once(':').map(|(user, password)| if password.is_empty() { user } else { password }.to_owned())
    })
}

/// The first of the usual headers that has one of our tokens. Whatever else they have is the origin's business.
fn usual_token(headers: &HeaderMap) -> Option<String> {
    let token_in = |name| secret_in(&name, headers.get(&name)?).filter(|secret| Token::parse(secret).is_some());
    [AUTHORIZATION, API_KEY].into_iter().find_map(token_in)
}

pub fn has_token(headers: &HeaderMap) -> bool {
    headers.contains_key(OWN_AUTHORIZATION) || usual_token(headers).is_some()
}

/// Takes the caller's token out of each header that has it. Beside a session, only our own header counts.
pub fn take_token(headers: &mut HeaderMap, has_session: bool) -> Option<String> {
    let secret = match headers.remove(OWN_AUTHORIZATION) {
        Some(own) => secret_in(&OWN_AUTHORIZATION, &own).unwrap_or_default(),
        None => usual_token(headers).filter(|_| !has_session)?,
    };
    let is_token = Token::parse(&secret).is_some();
    let has_it = |(name, value): &(&HeaderName, &HeaderValue)| {
        (is_token
            && value
                .as_bytes()
                .windows(secret.len())
                .any(|part| part[0] == secret.as_bytes()[0] && part == secret.as_bytes()))
            || (**name == AUTHORIZATION && secret_in(name, value).as_ref() == Some(&secret))
    };
    let names: Vec<_> = headers.iter().filter(has_it).map(|(name, _)| name.clone()).collect();
    names.into_iter().for_each(|name| _ = headers.remove(name));
    Some(secret)
}

/// One for each token that has a rate. A token's limits never change.
#[derive(Default)]
pub struct Rates(Mutex<HashMap<String, DefaultDirectRateLimiter>>);

impl Rates {
    /// Counts a request, unless it is one too many.
    pub fn spend(&self, grant: &Grant) -> Result<(), Refusal> {
        let Some(rate) = NonZeroU32::new(grant.limits.rate) else { return Ok(()) };
        let period = outrigger_model::Duration::from_millis(grant.limits.rate_period_ms);
        let Some(quota) = Quota::with_period(period.get() / rate.get()) else { return Ok(()) };
        let mut limiters = self.0.lock();
        let limiter = limiters
            .entry(grant.account().to_owned())
            .or_insert_with(|| DefaultDirectRateLimiter::direct(quota.allow_burst(rate)));
        limiter.check().map_err(|not_until| {
            let wait: Duration = not_until.wait_time_from(limiter.clock().now());
            Refusal::too_many(format!("this token's rate is {rate} in {period}"), wait).code("rate_limit_exceeded")
        })
    }
}

impl Gateway {
    /// Takes the caller's token out of the request, and checks it. `session` is from a browser's cookie.
    pub(super) async fn authenticate(&self, call: &mut Call, session: Option<String>) -> Result<Arc<Grant>, Refusal> {
        // A browser sends a password that it has kept along with any site's request, as it does a cookie.
        let is_password = |value: &HeaderValue| bearer(value.as_bytes()).is_none();
        let had_password = call.parts.headers.get(AUTHORIZATION).is_some_and(is_password);
        let token = take_token(&mut call.parts.headers, session.is_some());
        if (token.is_none() && session.is_some()) || (had_password && !call.parts.headers.contains_key(AUTHORIZATION)) {
            browser::check_origin(&call.parts)?;
        }
        let other = || call.parts.headers.get(AUTHORIZATION).and_then(|value| secret_in(&AUTHORIZATION, value));
        let secret = &token.or(session).or_else(other).unwrap_or_default();
        let advice = "authentication failed; send a token with the role caller, as Authorization: Bearer TOKEN, or sign a browser in with `outrigger open`";
        self.grant_of(call.caller, secret, advice).await
    }

    /// `advice` is for a caller whose secret is no good.
    pub(super) async fn grant_of(&self, caller: Caller, secret: &str, advice: &str) -> Result<Arc<Grant>, Refusal> {
        match self.edge.access.cached(secret) {
            Some(grant) => Ok(grant),
            None => Box::pin(self.ask_control(caller, secret, advice, self.edge.access.check(secret))).await,
        }
    }

    /// For a secret that is not known to be good.
    pub(super) async fn ask_control<T>(
        &self,
        caller: Caller,
        secret: &str,
        advice: &str,
        check: impl Future<Output = Result<T, tonic::Status>>,
    ) -> Result<T, Refusal> {
        let lifecycle = &self.edge.lifecycle;
        let throttled = |wait| Refusal::too_many("too many failed authentications", wait);
        lifecycle.throttle.admit(caller, secret.as_bytes()).await.map_err(throttled)?;
        check.await.map_err(|status| {
            if status.code() != Code::Unauthenticated {
                return Refusal::unavailable(status.message());
            }
            if let Some(wait) = lifecycle.throttle.failed(caller, secret.as_bytes()) {
                return throttled(wait);
            }
            lifecycle.refused(caller, &Attribution::default(), "gateway", status.message());
            let advice = if Reason::of(&status) == Some(Reason::Held) { status.message() } else { advice };
            Refusal::new(StatusCode::UNAUTHORIZED, advice).code("invalid_api_key")
        })
    }

    /// Audits a refusal.
    pub(super) fn forbidden(&self, call: &Call, grant: &Grant, callee: Option<&Callee>, why: &str) -> Refusal {
        let attribution = Attribution::default();
        callee.iter().for_each(|callee| attribution.concerns(&callee.kind.singular(), &callee.name));
        attribution.set(&grant.project, grant.actor.clone());
        self.edge.lifecycle.refused(call.caller, &attribution, "gateway", why);
        Refusal::new(StatusCode::FORBIDDEN, why)
    }

    /// Lets a request through to a provider that it names. A public one needs no token.
    pub(super) async fn admit_to(
        &self,
        call: &mut Call,
        route: &ToProvider,
        is_public: bool,
        callee: &Callee,
    ) -> Result<Option<Arc<Grant>>, Refusal> {
        let session =
            browser::take_session(&mut call.parts.headers, call.caller.secure).filter(|_| route.has_own_host());
        // A token lets `forward` do more than the public may.
        if is_public && !(has_token(&call.parts.headers) && heads::is_for_tcp(&call.parts)) {
            // It must not reach the origin.
            take_token(&mut call.parts.headers, false);
            return Ok(None);
        }
        let grant = self.authenticate(call, session).await?;
        if grant.project != route.project {
            self.forbidden(call, &grant, None, "the provider is in another project");
            return Err(route.unknown());
        }
        self.check_reaches(call, &grant, callee).await?;
        if !grant.limits.models.is_empty() {
            return Err(self.forbidden(
                call,
                &grant,
                Some(callee),
                "this token is held to some models, so it works only under /v1/",
            ));
        }
        self.rates.spend(&grant)?;
        Ok(Some(grant))
    }
}
