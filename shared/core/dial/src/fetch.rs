//! Single HTTP requests, each on a connection of its own.

use std::{io, sync::Arc};

use http::{Request, Response, Uri, header::HOST};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use tokio::net::TcpStream;
use tokio_util::either::Either;

use crate::{ResetUnlessEnded, Route, secure, within_timeout};

const MAX_BYTES: usize = 256 * 1024;

/// Gets a small document: `path` below the URL `web`. `tls` is used if that starts with `https://`.
pub async fn fetch(web: &str, path: &str, route: Route, tls: ClientConfig) -> io::Result<String> {
    let uri = format!("{}{path}", web.trim_end_matches('/')).parse::<Uri>().ok();
    let uri = uri.filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
    let uri =
        uri.ok_or_else(|| io::Error::other(format!("{web:?} is not a URL that starts with https:// or http://")))?;
    let read = async |response: Response<Incoming>| {
        if !response.status().is_success() {
            return Err(io::Error::other(format!("the answer was {}", response.status())));
        }
        let body = Limited::new(response.into_body(), MAX_BYTES).collect().await.map_err(io::Error::other)?;
        io::read_to_string(&body.to_bytes()[..])
    };
    let fetch = async {
        let request = Request::get(&uri).body(String::new()).map_err(io::Error::other)?;
        exchange(route.connect_to(&uri).await?, request, Arc::new(tls), read).await
    };
    within_timeout(fetch).await.map_err(|error| io::Error::new(error.kind(), format!("cannot fetch {uri}: {error}")))
}

/// Sends a request with a whole URL on a connection that the caller has made. `read` takes the answer, which may be an upgrade.
pub async fn exchange<T, F: Future<Output = io::Result<T>>>(
    stream: TcpStream,
    mut request: Request<String>,
    tls: Arc<ClientConfig>,
    read: impl FnOnce(Response<Incoming>) -> F,
) -> io::Result<T> {
    let url = std::mem::take(request.uri_mut());
    let stream = match url.scheme_str() {
        Some("https") => Either::Left(secure(stream, url.host().unwrap_or_default(), tls).await?),
        _ => Either::Right(ResetUnlessEnded::from(stream)),
    };
    let host = url.authority().map_or("", |authority| authority.as_str());
    request.headers_mut().insert(HOST, host.parse().map_err(io::Error::other)?);
    *request.uri_mut() = url.path_and_query().cloned().map(Uri::from).unwrap_or_default();
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
    let exchange = async move { read(sender.send_request(request).await.map_err(io::Error::other)?).await };
    tokio::join!(exchange, connection.with_upgrades()).0
}
