//! A browser's session with one provider, on that provider's own host.

use http::{
    HeaderMap, HeaderValue, Method, Response, StatusCode,
    header::{ACCEPT, AUTHORIZATION, CACHE_CONTROL, COOKIE, LOCATION, ORIGIN, REFERRER_POLICY, SET_COOKIE},
    request::Parts,
};
use outrigger_model::names::is_local_path;
use url::form_urlencoded;

use super::{Answer, Call, Gateway, heads, refusal::Refusal, reply::Reply, route::ToProvider};

/// With this prefix, a provider on a sibling host cannot set it. Browsers take that only over TLS.
fn cookie_name(is_secure: bool) -> &'static str {
    if is_secure { "__Host-outrigger_session" } else { "outrigger_session" }
}

/// Takes the gateway's own cookie out, and leaves the others on one line, as HTTP/1.1 wants them.
pub fn take_session(headers: &mut HeaderMap, is_secure: bool) -> Option<String> {
    let prefix = headers.contains_key(COOKIE).then(|| format!("{}=", cookie_name(is_secure)))?;
    let cookies = headers
        .get_all(COOKIE)
        .iter()
        .flat_map(|line| line.as_bytes().split(|byte| *byte == b';'))
        .map(<[u8]>::trim_ascii);
    let (own, others): (Vec<_>, Vec<_>) = cookies.partition(|cookie| cookie.starts_with(prefix.as_bytes()));
    let session = own.first().map(|cookie| String::from_utf8_lossy(&cookie[prefix.len()..]).into_owned());
    let rest = HeaderValue::from_bytes(&others.join(&b"; "[..])).ok().filter(|rest| !rest.is_empty());
    headers.remove(COOKIE);
    headers.extend(rest.map(|rest| (COOKIE, rest)));
    session
}

/// Providers' hosts are one site to a browser, so `SameSite` does not keep one from acting on another.
pub fn check_origin(parts: &Parts) -> Result<(), Refusal> {
    let is_own = |origin: &HeaderValue| {
        let authority = origin.to_str().ok().and_then(|origin| origin.split_once("://"));
        authority.is_some_and(|(_, authority)| authority.eq_ignore_ascii_case(heads::host(parts)))
    };
    if parts.headers.get(ORIGIN).is_none_or(is_own) {
        return Ok(());
    }
    Err(Refusal::new(StatusCode::FORBIDDEN, "a browser's session or password works only for the provider's own pages"))
}

/// Whether a person is opening a page, and no program has sent a token of ours. A page's own requests cannot follow to a sign-in.
pub fn is_navigation(parts: &Parts) -> bool {
    let text = |name| parts.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let has_token =
        text(AUTHORIZATION).to_ascii_lowercase().starts_with("bearer") || super::access::has_token(&parts.headers);
    parts.method == Method::GET && text(ACCEPT).contains("text/html") && !has_token
}

impl Gateway {
    /// Gives nothing if control has no identity provider.
    pub(super) fn send_to_sign_in(&self, route: &ToProvider) -> Option<Response<Reply>> {
        let next = if is_local_path(&route.target) { &route.target } else { "/" };
        let pairs = [("project", &*route.project), ("provider", &route.provider), ("next", next)];
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(pairs)
            .extend_pairs(route.host.iter().map(|host| ("host", host)))
            .finish();
        let response = Response::builder().status(StatusCode::SEE_OTHER).header(CACHE_CONTROL, "no-store");
        response.header(LOCATION, format!("{}?{query}", self.edge.access.sign_in_url()?)).body(Reply::own("")).ok()
    }

    pub(super) async fn sign_in(&self, call: &Call, route: &ToProvider) -> Answer {
        let query = call.parts.uri.query().unwrap_or_default();
        let part =
            |name: &str| form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == name).map(|(_, value)| value);
        let (code, next) = (&*part("code").unwrap_or_default(), part("next").unwrap_or("/".into()));
        if !is_local_path(&next) {
            return Err(Refusal::new(StatusCode::BAD_REQUEST, "the return address leads elsewhere"));
        }
        let redeem = self.edge.access.redeem(code, &route.project, &route.provider);
        let advice = "this link was used already, or has expired; `outrigger open` makes a new one";
        let (secret, ttl) = self.ask_control(call.caller, code, advice, redeem).await?;
        let (name, secure) = (cookie_name(call.caller.secure), if call.caller.secure { "; Secure" } else { "" });
        let response = Response::builder()
            .status(StatusCode::SEE_OTHER)
            .header(
                SET_COOKIE,
                format!("{name}={secret}; Path=/; Max-Age={}; HttpOnly; SameSite=Lax{secure}", ttl.as_secs()),
            )
            .header(LOCATION, &*next)
            .header(CACHE_CONTROL, "no-store")
            .header(REFERRER_POLICY, "no-referrer");
        response.body(Reply::own("")).map_err(|_| Refusal::unavailable("control's answer cannot be a cookie"))
    }
}
