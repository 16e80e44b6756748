//! Fetching `/ca.pem`.

use std::{io, sync::Arc};

use bytes::Bytes;
use http::{Request, Uri, header::HOST};
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::rt::TokioIo;
use outrigger_dial as dial;
use outrigger_identity::tls;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::Error;

const MAX_BYTES: usize = 256 * 1024;

/// The CA bundle that `web` serves. Nothing vouches for it: the caller must check it against a hash.
pub async fn fetch_ca(web: &str) -> Result<String, Error> {
    let uri = format!("{}/ca.pem", web.trim_end_matches('/')).parse::<Uri>().ok();
    let uri = uri.filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
    let uri =
        uri.ok_or_else(|| Error::Refused(format!("{web:?} is not a URL that starts with https:// or http://")))?;
    let (host, secure, config) =
        (uri.host().unwrap_or_default(), uri.scheme_str() == Some("https"), tls::client_for_pinned_content()?);
    let fetch = async {
        let stream = dial::tcp(host, uri.port_u16().unwrap_or(if secure { 443 } else { 80 })).await?;
        if secure {
            get(dial::secure(stream, host, Arc::new(config)).await?, &uri).await
        } else {
            get(stream, &uri).await
        }
    };
    dial::within_timeout(fetch).await.map_err(|error| Error::Unreachable(format!("cannot fetch {uri}: {error}")))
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
