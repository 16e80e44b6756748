//! One etcd, and just enough of its API to write and to watch.

use std::{net::TcpListener, process::Command};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use outrigger_e2e::{Process, eventually};
use prost::Message;
use tonic::{
    Request,
    client::Grpc,
    transport::{Channel, Endpoint},
};
use tonic_prost::ProstCodec;

use crate::watch::{Deliveries, Store};

#[derive(Clone, Message)]
struct KeyAnd {
    #[prost(bytes = "bytes", tag = 1)]
    key: Bytes,
    /// A put's value, or the end of a watch's range.
    #[prost(bytes = "bytes", tag = 2)]
    second: Bytes,
}

#[derive(Clone, Message)]
struct WatchRequest {
    #[prost(message, optional, tag = 1)]
    create: Option<KeyAnd>,
}

#[derive(Clone, Message)]
struct WatchResponse {
    #[prost(bytes = "bytes", repeated, tag = 11)]
    events: Vec<Bytes>,
}

pub struct Etcd {
    _process: Process,
    /// The first is the writers'.
    channels: Vec<Channel>,
}

impl Etcd {
    pub async fn start(dir: &str, connections: usize) -> anyhow::Result<Self> {
        let [client, peer] = [TcpListener::bind("127.0.0.1:0")?, TcpListener::bind("127.0.0.1:0")?]
            .map(|listener| listener.local_addr().map(|address| format!("http://{address}")));
        let (client, peer) = (client?, peer?);
        let flags = format!(
            "--data-dir={dir} --listen-client-urls={client} --advertise-client-urls={client} --listen-peer-urls={peer}
             --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}"
        );
        let process = Process::start(Command::new("etcd").args(flags.split_whitespace()));
        let endpoint = Endpoint::from_shared(client)?
            .initial_stream_window_size(16 << 20)
            .initial_connection_window_size(32 << 20);
        let etcd = Self { _process: process, channels: (0..=connections).map(|_| endpoint.connect_lazy()).collect() };
        eventually("etcd takes writes", async || etcd.put(0, "").await.ok()).await;
        Ok(etcd)
    }

    async fn client(&self, index: usize) -> anyhow::Result<Grpc<Channel>> {
        let mut client = Grpc::new(self.channels[index].clone()).max_decoding_message_size(usize::MAX);
        client.ready().await?;
        Ok(client)
    }
}

impl Store for Etcd {
    async fn put(&self, key: usize, value: &str) -> anyhow::Result<()> {
        let put = Request::new(KeyAnd { key: format!("a/{key}").into(), second: value.to_owned().into() });
        self.client(0).await?.unary(put, "/etcdserverpb.KV/Put".parse()?, ProstCodec::<_, ()>::default()).await?;
        Ok(())
    }

    async fn watch(&self, index: usize) -> anyhow::Result<Deliveries> {
        let create = WatchRequest { create: Some(KeyAnd { key: "a/".into(), second: "a0".into() }) };
        let (mut client, requests) = (
            self.client(1 + index % (self.channels.len() - 1)).await?,
            stream::iter([create]).chain(stream::pending()),
        );
        let codec = ProstCodec::<_, WatchResponse>::default();
        let mut responses =
            client.streaming(Request::new(requests), "/etcdserverpb.Watch/Watch".parse()?, codec).await?.into_inner();
        responses.message().await?;
        Ok(responses.map_ok(|response| response.events.len()).boxed())
    }
}
