//! The way to a service: straight there, or through the CONNECT or SOCKS5 proxy that `HTTPS_PROXY` or `ALL_PROXY` names.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::atomic::{AtomicUsize, Ordering},
};

use http::Uri;
use hyper_util::client::{
    legacy::connect::{
        HttpConnector,
        proxy::{SocksV5, Tunnel},
    },
    proxy::matcher::{Intercept, Matcher},
};
use tokio::net::{TcpStream, lookup_host};
use tower::ServiceExt;

use crate::{bare, root_cause};

#[derive(Clone, Copy, Debug)]
pub enum Route {
    /// Between services, which a proxy for the way out cannot reach.
    Direct,
    /// As `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY` say.
    Environment,
}

pub fn is_loopback(host: &str) -> bool {
    host == "localhost"
        || host.ends_with(".localhost")
        || bare(host).parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// A proxy on another machine cannot reach this one's loopback, so a dev stack works with no `NO_PROXY`.
fn proxy_for(matcher: &Matcher, target: &Uri) -> Option<Intercept> {
    let on_loopback = |uri: &Uri| is_loopback(uri.host().unwrap_or_default());
    matcher.intercept(target).filter(|proxy| !on_loopback(target) || on_loopback(proxy.uri()))
}

/// The addresses of a name take turns, so that a replica that is stopping is not dialled again and again. Those of
/// the family that the resolver prefers stay ahead.
pub async fn addresses(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    static TURN: AtomicUsize = AtomicUsize::new(0);
    // RFC 6761 makes these names loopback, as browsers and curl know and many resolvers do not.
    let host = if host.ends_with(".localhost") { "localhost" } else { host };
    let mut found: Vec<_> = lookup_host((bare(host), port)).await?.collect();
    let preferred = found.iter().take_while(|address| address.is_ipv4() == found[0].is_ipv4()).count();
    if preferred > 1 {
        found[..preferred].rotate_left(TURN.fetch_add(1, Ordering::Relaxed) % preferred);
    }
    Ok(found)
}

impl Route {
    /// Connects to the host of an `http://` or `https://` URL.
    pub async fn connect_to(self, url: &Uri) -> io::Result<TcpStream> {
        let port = url.port_u16().unwrap_or(if url.scheme_str() == Some("https") { 443 } else { 80 });
        self.connect(url.host().unwrap_or_default(), port).await
    }

    /// The proxy that the way to this host leads through, without its password.
    pub fn proxy_to(self, host: &str) -> Option<Uri> {
        Some(self.proxy(&format!("https://{host}").parse().ok()?)?.uri().clone())
    }

    fn proxy(self, target: &Uri) -> Option<Intercept> {
        match self {
            Self::Direct => None,
            // The matcher takes `*` for any name, and for no address.
            Self::Environment
                if ["NO_PROXY", "no_proxy"]
                    .map(std::env::var)
                    .into_iter()
                    .flatten()
                    .any(|list| list.split(',').any(|entry| entry.trim() == "*")) =>
            {
                None
            }
            Self::Environment => proxy_for(&Matcher::from_env(), target),
        }
    }

    pub async fn connect(self, host: &str, port: u16) -> io::Result<TcpStream> {
        let target: Uri = format!("https://{host}:{port}").parse().map_err(io::Error::other)?;
        let stream = match self.proxy(&target) {
            None => TcpStream::connect(&*addresses(host, port).await?).await?,
            Some(proxy) => through(&proxy, target).await?,
        };
        crate::tune(&stream)?;
        Ok(stream)
    }
}

async fn through(proxy: &Intercept, target: Uri) -> io::Result<TcpStream> {
    // The matcher has taken the user and the password out of this URI.
    let failed = |why: String| io::Error::other(format!("the proxy {} failed: {why}", proxy.uri()));
    match proxy.uri().scheme_str() {
        Some("http") => {}
        Some(scheme @ ("socks5" | "socks5h")) => {
            let address =
                format!("http://{}:{}", proxy.uri().host().unwrap_or_default(), proxy.uri().port_u16().unwrap_or(1080));
            let mut socks = SocksV5::new(address.parse().map_err(io::Error::other)?, HttpConnector::new())
                .local_dns(scheme == "socks5");
            if let Some((user, password)) = proxy.raw_auth() {
                socks = socks.with_auth(user.into(), password.into());
            }
            return socks
                .oneshot(target)
                .await
                .map(|stream| stream.into_inner())
                .map_err(|error| failed(root_cause(&error)));
        }
        _ => {
            return Err(failed(
                "HTTPS_PROXY and ALL_PROXY can name only an http://, socks5:// or socks5h:// proxy".into(),
            ));
        }
    }
    let tunnel = Tunnel::new(proxy.uri().clone(), HttpConnector::new());
    let tunnel = proxy.basic_auth().cloned().into_iter().fold(tunnel, Tunnel::with_auth);
    tunnel.oneshot(target).await.map(|stream| stream.into_inner()).map_err(|error| failed(root_cause(&error)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_proxy_on_this_machine_is_used_for_loopback() {
        for (proxy, target, expected) in [
            ("http://proxy.example:3128", "https://control.example:443", true),
            ("http://proxy.example:3128", "https://inside.example:443", false),
            ("http://proxy.example:3128", "https://127.0.0.1:7400", false),
            ("http://localhost:3128", "https://[::1]:7400", true),
        ] {
            let matcher = Matcher::builder().https(proxy).no("inside.example").build();
            assert_eq!(proxy_for(&matcher, &target.parse().unwrap()).is_some(), expected, "{proxy} {target}");
        }
    }
}
