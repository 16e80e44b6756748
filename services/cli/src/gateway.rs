//! Connections through the gateway.

use std::{
    fs::File,
    io::{self, IsTerminal},
    net::Shutdown,
    os::{fd::AsFd, unix::net::UnixStream},
    sync::Arc,
};

use anyhow::{Context, anyhow, bail};
use http::{
    Request, StatusCode,
    header::{AUTHORIZATION, CONNECTION, UPGRADE},
};
use http_body_util::{BodyExt, Limited};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use outrigger_client::Client;
use outrigger_dial::{Route, within_timeout};
use outrigger_identity::tls;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader, copy_buf};

pub const BUFFER: usize = 64 * 1024;

/// A failure to connect to the gateway, with what to do about it.
pub fn advised(error: io::Error) -> anyhow::Error {
    match error.get_ref().and_then(|cause| cause.downcast_ref::<rustls::Error>()) {
        Some(rustls::Error::InvalidCertificate(rustls::CertificateError::UnknownIssuer)) => anyhow!(
            "its certificate is from a CA that this machine does not trust; add that CA's root to the system's, or name it in SSL_CERT_FILE"
        ),
        Some(_) => anyhow!(outrigger_dial::advised(&error)),
        None => error.into(),
    }
}

/// One path of the gateway.
pub struct Way {
    url: http::Uri,
    tls: Arc<rustls::ClientConfig>,
    protocol: &'static str,
}

impl Way {
    pub fn to(client: &Client, path: &str) -> anyhow::Result<Self> {
        let url: http::Uri =
            format!("{}{path}", crate::commands::gateway(client)?.as_str().trim_end_matches('/')).parse()?;
        let mut roots = Arc::unwrap_or_clone(tls::system_roots());
        roots.add_parsable_certificates(tls::certificates(&client.config().ca)?);
        let mut config = tls::web_client(Arc::new(roots))?;
        config.alpn_protocols = vec![b"http/1.1".to_vec(), tls::OWN_CA_PROTOCOL.to_vec()];
        Ok(Self { url, tls: Arc::new(config), protocol: "outrigger-tcp" })
    }

    pub fn for_datagrams(self) -> Self {
        Self { protocol: "outrigger-udp", ..self }
    }

    pub async fn connect(&self, token: &str) -> anyhow::Result<TokioIo<Upgraded>> {
        let request = Request::get(&self.url).header(CONNECTION, "upgrade").header(UPGRADE, self.protocol);
        let request = request.header(AUTHORIZATION, format!("Bearer {token}")).body(String::new())?;
        let read = async |response: http::Response<hyper::body::Incoming>| {
            if response.status() == StatusCode::SWITCHING_PROTOCOLS {
                return hyper::upgrade::on(response).await.map(Ok).map_err(io::Error::other);
            }
            let why = Limited::new(response.into_body(), BUFFER).collect().await.map_err(io::Error::other)?;
            Ok(Err(why.to_bytes()))
        };
        let exchange = async {
            let stream = within_timeout(Route::Environment.connect_to(&self.url)).await?;
            outrigger_dial::exchange(stream, request, self.tls.clone(), read).await
        };
        match exchange.await.map_err(advised).with_context(|| {
            format!("cannot reach the gateway at {}", self.url.authority().map_or("", |it| it.as_str()))
        })? {
            Ok(upgraded) => Ok(TokioIo::new(upgraded)),
            Err(why) => bail!("{}", String::from_utf8_lossy(&why).trim()),
        }
    }
}

/// Each direction ends on its own. At a terminal, the other side's end is enough.
pub async fn stdio(connection: impl AsyncRead + AsyncWrite) -> io::Result<()> {
    let (reader, mut writer) = tokio::io::split(connection);
    let mut outward = std::pin::pin!(async {
        copy_buf(&mut BufReader::with_capacity(BUFFER, tokio::io::stdin()), &mut writer).await?;
        writer.shutdown().await
    });
    let mut inward = std::pin::pin!(async {
        copy_buf(&mut BufReader::with_capacity(BUFFER, reader), &mut tokio::io::stdout()).await?;
        // If stdout is a socket, stdin may be the same one, and would keep it open.
        let _ = UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?).shutdown(Shutdown::Write);
        io::Result::Ok(nix::unistd::dup2_stdout(File::options().write(true).open("/dev/null")?)?)
    });
    tokio::select! {
        sent = &mut outward => inward.await.and(sent),
        received = &mut inward => if received.is_err() || io::stdin().is_terminal() { received } else { outward.await },
    }
}
