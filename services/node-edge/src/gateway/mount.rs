//! An origin speaks of its own paths. Its redirects and its cookies must hold where the gateway has put it.

use http::{
    HeaderMap, HeaderValue,
    header::{CONTENT_LOCATION, LOCATION, REFRESH, SET_COOKIE},
};
use url::{Position, Url};

/// These act on a whole host, and so on every provider that shares it.
const OF_THE_HOST: [&str; 4] = ["alt-svc", "clear-site-data", "service-worker-allowed", "strict-transport-security"];

/// Where a provider is for one request.
pub struct Mount<'a> {
    /// The provider's.
    pub url: &'a str,
    /// The gateway's, as the caller named it.
    pub host: &'a str,
    /// The part of the path that chose the provider. Empty on its own host, and under `/v1/`.
    pub prefix: &'a str,
    /// The path of the request, as the caller sent it.
    pub path: &'a str,
    /// Other providers are on this host too.
    pub is_shared: bool,
}

/// The rest of a path that is at or below `base`.
fn below<'a>(base: &str, path: &'a str) -> Option<&'a str> {
    path.strip_prefix(base).filter(|rest| rest.is_empty() || rest.starts_with(['/', '?', '#']))
}

impl Mount<'_> {
    pub fn rewrite(&self, headers: &mut HeaderMap) {
        if self.is_shared {
            OF_THE_HOST.into_iter().for_each(|name| _ = headers.remove(name));
        }
        if ![LOCATION, CONTENT_LOCATION, REFRESH, SET_COOKIE].iter().any(|name| headers.contains_key(name)) {
            return;
        }
        let Ok(url) = Url::parse(self.url) else { return };
        for name in [LOCATION, CONTENT_LOCATION] {
            // The first is the origin's own.
            let Some(first) = headers.get(&name).cloned() else { continue };
            let moved =
                str::from_utf8(first.as_bytes()).ok().and_then(|location| self.location(&url, location)?.parse().ok());
            headers.insert(name, moved.unwrap_or(first));
        }
        if let Some(moved) = headers.get(REFRESH).and_then(|refresh| self.refresh(&url, refresh.to_str().ok()?)) {
            headers.insert(REFRESH, moved);
        }
        // Every provider of a model answers on the same paths, so none can have a cookie of its own there.
        let has_place = !(self.is_shared && self.prefix.is_empty());
        let cookies = headers.get_all(SET_COOKIE).iter().filter(|_| has_place);
        let cookies: Vec<_> = cookies.filter_map(|cookie| self.cookie(&url, cookie.as_bytes())).collect();
        headers.remove(SET_COOKIE);
        headers.extend(cookies.into_iter().map(|cookie| (SET_COOKIE, cookie)));
    }

    /// One of the origin's paths, as a caller reaches it. An origin that honours `X-Forwarded-Prefix` has done this itself.
    fn path(&self, url: &Url, path: &str) -> String {
        if !self.prefix.is_empty() && below(self.prefix, path).is_some() {
            return path.to_owned();
        }
        let rest = below(url.path().trim_end_matches('/'), path).unwrap_or(path);
        // With two slashes at its start, it would name another host. A browser passes over a tab between them.
        format!("{}/{}", self.prefix, rest.trim_start_matches(['/', '\\', '\t']))
    }

    /// Nothing for one that is relative, or leads elsewhere.
    fn location(&self, url: &Url, location: &str) -> Option<String> {
        if location.starts_with('/') && !location.starts_with("//") {
            return Some(self.path(url, location));
        }
        let target = if location.starts_with("//") { url.join(location) } else { Url::parse(location) }.ok()?;
        let is_gateway = target[Position::BeforeHost..Position::AfterPort].eq_ignore_ascii_case(self.host);
        // An origin may name a neighbour at the gateway on purpose.
        let is_local = |url: &Url| outrigger_dial::is_loopback(url.host_str().unwrap_or_default());
        let is_alias =
            is_local(&target) && is_local(url) && target.port_or_known_default() == url.port_or_known_default();
        let is_own = target.origin() == url.origin()
            || is_alias
            || (is_gateway && !(self.is_shared && target.path().starts_with("/p/")));
        is_own.then(|| self.path(url, &target[Position::BeforePath..]))
    }

    fn refresh(&self, url: &Url, refresh: &str) -> Option<HeaderValue> {
        let (delay, location) = refresh.split_once('=')?;
        format!("{delay}={}", self.location(url, location.trim_matches([' ', '\'', '"']))?).parse().ok()
    }

    fn cookie(&self, url: &Url, cookie: &[u8]) -> Option<HeaderValue> {
        let mut parts = cookie.split(|byte| *byte == b';');
        let (mut kept, mut path) = (parts.next()?.to_vec(), None);
        for part in parts {
            let mut halves = part.splitn(2, |byte| *byte == b'=').map(<[u8]>::trim_ascii);
            match halves.next()?.to_ascii_lowercase().as_slice() {
                b"path" => {
                    path = halves.next().and_then(|path| str::from_utf8(path).ok()).filter(|path| path.starts_with('/'))
                }
                // It would reach the hosts of other providers.
                b"domain" => {}
                _ => kept.extend([b";", part].concat()),
            }
        }
        // With no path a browser takes the request's directory, which for /p/NAME is /p.
        let path = path.or((self.path == self.prefix).then_some("/"));
        kept.extend(path.map(|path| format!("; Path={}", self.path(url, path))).unwrap_or_default().bytes());
        HeaderValue::from_bytes(&kept).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rewritten(url: &str, prefix: &str, name: http::HeaderName, value: &str) -> String {
        let mut headers = HeaderMap::from_iter([(name.clone(), value.parse().unwrap())]);
        Mount { url, host: "gate:1", prefix, path: "/p/a", is_shared: !prefix.is_empty() }.rewrite(&mut headers);
        headers.get_all(name).iter().map(|value| value.to_str().unwrap()).collect::<Vec<_>>().join(" | ")
    }

    #[test]
    fn a_redirect_within_the_provider_leads_through_the_gateway() {
        for (url, prefix, location, expected) in [
            ("http://h:2", "/p/a", "http://h:2/login?x=1", "/p/a/login?x=1"),
            ("http://h", "/p/a", "HTTP://H:80", "/p/a/"),
            ("http://h:2/app/", "/p/a", "http://h:2/app/login", "/p/a/login"),
            ("http://h:2/app", "/p/a", "/app/login", "/p/a/login"),
            ("http://h:2/app", "/p/a", "/app?x", "/p/a/?x"),
            ("http://h:2/app", "", "/app//evil.example", "/evil.example"),
            ("http://h:2", "/p/a", "http://gate:1/login", "/p/a/login"),
            ("http://h:2", "/p/a", "/p/a/login", "/p/a/login"),
            ("http://h:2", "/p/a", "http://h:23/x", "http://h:23/x"),
            ("http://h:2", "/p/a", "next", "next"),
            ("http://127.0.0.1:2", "/p/a", "http://localhost:2/home", "/p/a/home"),
        ] {
            assert_eq!(rewritten(url, prefix, LOCATION, location), expected, "{location}");
            assert_eq!(rewritten(url, prefix, REFRESH, &format!("0; url={location}")), format!("0; url={expected}"));
        }
    }

    #[test]
    fn a_cookie_reaches_no_other_provider() {
        for (prefix, cookie, expected) in [
            ("/p/a", "s=1; Path=/; HttpOnly", "s=1; HttpOnly; Path=/p/a/"),
            ("/p/a", "s=1; path=/p/a/x; PATH = /p/b/", "s=1; Path=/p/a/p/b/"),
            ("/p/a", "s=1; Path=/app/x", "s=1; Path=/p/a/x"),
            ("/p/a", "s=1; Path=", "s=1; Path=/p/a/"),
            ("", "s=1; Domain=example.com; Path=/", "s=1; Path=/"),
        ] {
            assert_eq!(rewritten("http://h/app", prefix, SET_COOKIE, cookie), expected, "{cookie}");
        }
    }
}
