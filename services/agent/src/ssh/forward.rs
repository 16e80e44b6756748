//! Local port forwards. All that one client forwards to one port is one session, which lasts as long as that client.

use std::{collections::HashMap, sync::Arc};

use outrigger_dial::ResetUnlessEnded;
use outrigger_proto::v1::{begin_session_request::Kind, end::Outcome};
use russh::{
    Channel, ChannelMsg, ChannelOpenFailure,
    server::{ChannelOpenHandle, Msg},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::Mutex,
};
use tokio_util::sync::CancellationToken;

use super::{client::Login, records::Record};
use crate::supervisor::ending;

/// The codes of RFC 4254, 5.1.
const PROHIBITED: u32 = 1;
const CONNECT_FAILED: u32 = 2;

#[derive(Default)]
pub struct Forwards {
    records: Mutex<HashMap<String, Arc<Record>>>,
    ended: CancellationToken,
}

impl Forwards {
    pub fn end(&self) {
        self.ended.cancel();
    }
}

async fn record_of(login: &Arc<Login>, target: String) -> Result<Arc<Record>, String> {
    let mut records = login.forwards.records.lock().await;
    if let Some(known) = records.get(&target) {
        return Ok(known.clone());
    }
    let (record, login) = (login.begin(Kind::Forward, target.clone()).await?, login.clone());
    records.insert(target, record.clone());
    let own = record.clone();
    tokio::spawn(async move {
        own.finish(tokio::select! {
            () = login.forwards.ended.cancelled() => ending(Outcome::Succeeded, None, ""),
            why = own.stopped() => {
                login.expelled.send_replace(Some(why.clone()));
                ending(Outcome::Cancelled, None, why)
            }
        });
    });
    Ok(record)
}

async fn carry(channel: Channel<Msg>, stream: ResetUnlessEnded) {
    let ((mut reader, writer), (mut from, mut to)) = (channel.split(), tokio::io::split(stream));
    let outward = async {
        loop {
            let mut data = Vec::with_capacity(32 * 1024);
            match from.read_buf(&mut data).await.ok()? {
                0 => return writer.eof().await.ok(),
                _ => writer.data_bytes(data).await.ok()?,
            }
        }
    };
    let inward = async {
        loop {
            match reader.wait().await? {
                ChannelMsg::Data { data } => to.write_all(&data).await.ok()?,
                ChannelMsg::Eof => return to.shutdown().await.ok(),
                ChannelMsg::Close => return None,
                _ => {}
            }
        }
    };
    let mut outward = std::pin::pin!(outward);
    let mut has_sent = false;
    let is_whole = {
        let mut inward = std::pin::pin!(inward);
        tokio::select! {
            sent = &mut outward => {
                has_sent = true;
                sent.is_some() && inward.await.is_some()
            }
            received = &mut inward => received.is_some(),
        }
    };
    if is_whole && !has_sent {
        // The client may close the channel while this waits for its window.
        let closed = async { while !matches!(reader.wait().await, None | Some(ChannelMsg::Close)) {} };
        tokio::select! { _ = outward => {}, () = closed => {} }
    }
    let _ = writer.close().await;
}

pub async fn run(login: Arc<Login>, channel: Channel<Msg>, reply: ChannelOpenHandle, host: String, port: u16) {
    let connect = async {
        let record = record_of(&login, format!("{host}:{port}")).await.map_err(|why| (PROHIBITED, why))?;
        let stream = login.server.dialler.dial_as(login.account().other.as_ref(), &host, port).await;
        Ok((record, stream.map_err(|error| (CONNECT_FAILED, error.to_string()))?))
    };
    match connect.await {
        Err((code, reason)) => reply.reject(ChannelOpenFailure::Other { code, reason }).await,
        Ok((record, stream)) => {
            reply.accept().await;
            tokio::select! {
                biased;
                _ = record.stopped() => {}
                () = carry(channel, stream.into()) => {}
                // What had arrived is still passed on.
                () = async { login.forwards.ended.cancelled().await; tokio::time::sleep(crate::node::LAST_BYTES).await } => {}
            }
        }
    }
}
