//! A request that has become a connection.

use bytes::BytesMut;
use http::HeaderMap;
use http_body_util::BodyExt;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::{Broken, MAX_DATA, Receiver, Sender};

/// The values of a head's `upgrade`.
pub const WEBSOCKET: &str = "websocket";
/// What stands before any other protocol, so that a caller's `Upgrade: tcp` is not ours.
pub const OTHER_PROTOCOL: &str = "upgrade:";

/// What the origin is to be asked for, if a head's `upgrade` is one of HTTP's own.
pub fn protocol_of(upgrade: &str) -> Option<&str> {
    upgrade.strip_prefix(OTHER_PROTOCOL).or((upgrade == WEBSOCKET).then_some(WEBSOCKET))
}
pub const TCP: &str = "tcp";
pub const UDP: &str = "udp";

/// Copies both ways until each has ended on its own, or either breaks.
pub async fn bridge(
    connection: impl AsyncRead + AsyncWrite,
    sender: &mut Sender,
    mut receiver: Receiver,
) -> Result<(), Broken> {
    let (mut reader, mut writer) = tokio::io::split(connection);
    let broke = |error: std::io::Error| Broken::new(&format!("the connection broke: {error}"));
    let broken = sender.broken();
    let outward = async {
        let mut buffer = BytesMut::new();
        loop {
            // An idle connection holds little, and a busy one reads whole frames.
            let bytes = reader.read_buf(&mut buffer).await.map_err(broke)?;
            // If the tunnel has broken, the other direction says so once it has passed on what had arrived.
            if bytes == 0 {
                return Ok(_ = sender.finish(&HeaderMap::new()).await);
            } else if sender.write(buffer.split().freeze()).await.is_err() {
                return Ok(());
            }
            buffer.reserve((4 * bytes).clamp(4096, MAX_DATA));
        }
    };
    let inward = async {
        while let Some(frame) = receiver.frame().await {
            writer.write_all(&frame?.into_data().unwrap_or_default()).await.map_err(broke)?;
            writer.flush().await.map_err(broke)?;
        }
        writer.shutdown().await.map_err(broke)
    };
    let (mut outward, mut inward) = (std::pin::pin!(outward), std::pin::pin!(inward));
    tokio::select! {
        sent = &mut outward => match sent {
            Ok(()) => inward.await,
            broken => broken,
        },
        received = &mut inward => match received {
            Ok(()) => tokio::select! {
                sent = outward => sent,
                () = broken => Ok(()),
            },
            broken => broken,
        },
    }
}
