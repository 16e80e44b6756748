//! `ssh -L`.

use std::{convert::Infallible, net::Ipv4Addr, str::FromStr, sync::Arc};

use anyhow::{Context, bail};
use outrigger_dial::ResetUnlessEnded;
use russh::ChannelMsg;
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
};

use super::connection::Connection;
use crate::output::note;

/// `PORT:HOST:PORT`.
#[derive(Clone)]
pub struct Forward {
    local: u16,
    host: String,
    port: u16,
}

impl FromStr for Forward {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = ["127.0.0.1:", "localhost:"].iter().find_map(|own| text.strip_prefix(own)).unwrap_or(text);
        let read = || {
            let ((local, rest), port) =
                (text.split_once(':')?, |text: &str| text.parse().ok().filter(|port| *port > 0));
            let (host, remote) = rest.rsplit_once(':').filter(|(host, _)| !host.is_empty())?;
            Some(Self { local: port(local)?, host: outrigger_dial::bare(host).into(), port: port(remote)? })
        };
        read().ok_or("write it like 8080:localhost:80")
    }
}

impl Forward {
    pub async fn listen(&self) -> anyhow::Result<TcpListener> {
        TcpListener::bind((Ipv4Addr::LOCALHOST, self.local))
            .await
            .with_context(|| format!("cannot listen on port {}", self.local))
    }

    async fn carry(&self, connection: &Connection, local: TcpStream) -> anyhow::Result<()> {
        outrigger_dial::tune(&local)?;
        let (from, mut to) = tokio::io::split(ResetUnlessEnded::from(local));
        let channel = connection.handle.channel_open_direct_tcpip(&self.host, self.port.into(), "127.0.0.1", 0).await;
        let (mut reader, writer) = match channel {
            Err(russh::Error::ChannelOpenFailure(why)) => bail!("{}", why.description()),
            opened => opened?.split(),
        };
        let outward = async {
            writer.data(from).await?;
            writer.eof().await?;
            std::future::pending().await
        };
        let inward = async {
            let mut has_ended = false;
            loop {
                match reader.wait().await {
                    Some(ChannelMsg::Data { data }) => to.write_all(&data).await?,
                    Some(ChannelMsg::Eof) => has_ended = to.shutdown().await.is_ok(),
                    None | Some(ChannelMsg::Close) if has_ended => return Ok(()),
                    None | Some(ChannelMsg::Close) => bail!("the connection broke"),
                    Some(_) => {}
                }
            }
        };
        let carried = tokio::select! { carried = inward => carried, failed = outward => failed };
        let _ = writer.close().await;
        carried
    }

    pub async fn serve(self, listener: TcpListener, connection: Arc<Connection>) -> std::io::Result<Infallible> {
        loop {
            let ((local, _), own, connection) = (listener.accept().await?, self.clone(), connection.clone());
            tokio::spawn(async move {
                if let Err(error) = own.carry(&connection, local).await {
                    note(format_args!(
                        "error: {}:{} from machine {}: {error:#}",
                        own.host, own.port, connection.machine
                    ));
                }
            });
        }
    }
}
