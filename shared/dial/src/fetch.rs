//! Fetching one small document from control's web listener.

use std::{io, sync::Arc};

use bytes::Bytes;
use http::{Request, Uri, header::HOST};
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::{Route, secure, within_timeout};

const MAX_BYTES: usize = 256 * 1024;

/// Gets `path` below the URL `web`. `tls` is used if that starts with `https://`.
pub async fn fetch(web: &str, path: &str, route: Route, tls: ClientConfig) -> io::Result<String> {
    let uri = format!("{}{path}", web.trim_end_matches('/')).parse::<Uri>().ok();
    let uri = uri.filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
    let uri =
        uri.ok_or_else(|| io::Error::other(format!("{web:?} is not a URL that starts with https:// or http://")))?;
    let (host, https) = (uri.host().unwrap_or_default(), uri.scheme_str() == Some("https"));
    let fetch = async {
        let stream = route.connect(host, uri.port_u16().unwrap_or(if https { 443 } else { 80 })).await?;
        if https { get(secure(stream, host, Arc::new(tls)).await?, &uri).await } else { get(stream, &uri).await }
    };
    within_timeout(fetch).await.map_err(|error| io::Error::new(error.kind(), format!("cannot fetch {uri}: {error}")))
}

async fn get(stream: impl AsyncRead + AsyncWrite + Unpin, uri: &Uri) -> io::Result<String> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
    let host = uri.authority().map_or("", |authority| authority.as_str());
    let request = Request::get(uri.path()).header(HOST, host).body(Empty::<Bytes>::new()).map_err(io::Error::other)?;
    let exchange = async move {
        let response = sender.send_request(request).await.map_err(io::Error::other)?;
        if !response.status().is_success() {
            return Err(io::Error::other(format!("the answer was {}", response.status())));
        }
        let body = Limited::new(response.into_body(), MAX_BYTES).collect().await.map_err(io::Error::other)?;
        io::read_to_string(&body.to_bytes()[..])
    };
    tokio::join!(exchange, connection).0
}
