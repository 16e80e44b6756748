//! Logging in to a machine, with a key that is made for this one connection.

use std::{
    str::FromStr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context, anyhow, ensure};
use futures::StreamExt;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use outrigger_agent::{SSH_PACKET_BYTES, SSH_WINDOW_BYTES};
use outrigger_client::{Client, SshGrant};
use outrigger_model::names;
use russh::{
    cipher,
    client::{self, DisconnectReason, Handle},
    keys::{
        Certificate, PrivateKey, PrivateKeyWithHashAlg, PublicKey, PublicKeyOrCertificate,
        ssh_key::private::Ed25519Keypair,
    },
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::{
    io::{ReaderStream, StreamReader},
    task::AbortOnDropHandle,
};

use super::handshake::IMPOSTOR;
use crate::gateway::Way;

const LOGIN_TIMEOUT: Duration = Duration::from_secs(30);
/// A machine that answers none of three is gone.
const PING: Duration = Duration::from_secs(15);
const READ_BYTES: usize = 256 * 1024;
const READS_AHEAD: usize = 4096;

/// `[USER@]MACHINE`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Login {
    /// Empty for the default.
    pub user: String,
    pub machine: String,
}

impl FromStr for Login {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (user, machine) = text.rsplit_once('@').unwrap_or(("", text));
        // A variable that is not set must not come to mean another user.
        if text.starts_with('@') {
            return Err("the user before the @ is empty".into());
        }
        let machine = machine.strip_suffix(super::config::SUFFIX).unwrap_or(machine);
        names::check_name(machine).map(|()| Self { user: user.into(), machine: machine.into() })
    }
}

pub fn new_key() -> PrivateKey {
    Ed25519Keypair::from_seed(&outrigger_identity::random()).into()
}

pub async fn dial(client: &Client, machine: &str, grant: &SshGrant) -> anyhow::Result<TokioIo<Upgraded>> {
    Way::to(client, &format!("/m/{machine}/ssh"))?.connect(&grant.gateway_token).await
}

pub struct Pinned {
    host_key: PublicKey,
    farewell: Arc<OnceLock<String>>,
}

impl client::Handler for Pinned {
    type Error = russh::Error;

    async fn check_server_key(&mut self, shown: &PublicKeyOrCertificate) -> Result<bool, Self::Error> {
        Ok(matches!(shown, PublicKeyOrCertificate::PublicKey { key, .. } if key.key_data() == self.host_key.key_data()))
    }

    async fn disconnected(&mut self, why: DisconnectReason<Self::Error>) -> Result<(), Self::Error> {
        match why {
            DisconnectReason::ReceivedDisconnect(told) => Ok(_ = self.farewell.set(told.message)),
            DisconnectReason::Error(error) => Err(error),
        }
    }
}

pub struct Connection {
    pub handle: Handle<Pinned>,
    pub machine: String,
    /// Why the machine has disconnected.
    farewell: Arc<OnceLock<String>>,
    _reader: AbortOnDropHandle<()>,
}

impl Connection {
    pub async fn open(client: &Client, Login { user, machine }: &Login) -> anyhow::Result<Self> {
        let key = new_key();
        let grant = client.grant_ssh(machine, user, &key.public_key().to_openssh()?, true).await?;
        let (reader, writer) = tokio::io::split(dial(client, machine, &grant).await?);
        // The library reads nothing while it waits to write, at either end. If both did, they would wait for ever.
        let (reads, read) = mpsc::channel(READS_AHEAD);
        let _reader = AbortOnDropHandle::new(tokio::spawn(async move {
            let mut reader = ReaderStream::with_capacity(reader, READ_BYTES);
            while let Some(bytes) = reader.next().await
                && reads.send(bytes).await.is_ok()
            {}
        }));
        let stream = tokio::io::join(StreamReader::new(ReceiverStream::new(read)), writer);

        let mut config = client::Config::default();
        (config.window_size, config.maximum_packet_size) = (SSH_WINDOW_BYTES, SSH_PACKET_BYTES);
        (config.keepalive_interval, config.inactivity_timeout) = (Some(PING), Some(8 * PING));
        config.preferred.cipher = [cipher::AES_256_GCM, cipher::CHACHA20_POLY1305][..].into();
        let farewell = Arc::<OnceLock<_>>::default();
        let pinned = Pinned { host_key: PublicKey::from_openssh(&grant.host_key)?, farewell: farewell.clone() };
        let log_in = async {
            let mut handle =
                client::connect_stream(Arc::new(config), stream, pinned).await.map_err(|error| match error {
                    russh::Error::UnknownKey => anyhow!(IMPOSTOR),
                    other => anyhow!("{other}"),
                })?;
            let (key, certificate) =
                (PrivateKeyWithHashAlg::new(Arc::new(key), None), Certificate::from_openssh(&grant.certificate)?);
            let answer = handle
                .authenticate_openssh_cert(&grant.user, key, certificate)
                .await
                .map_err(|error| anyhow!("{error}"))?;
            ensure!(answer.success(), "it has refused the certificate; its agent's log says why");
            Ok(handle)
        };
        let handle =
            tokio::time::timeout(LOGIN_TIMEOUT, log_in).await.unwrap_or_else(|_| Err(anyhow!("it does not answer")));
        let handle = handle.with_context(|| format!("cannot log in to machine {machine}"))?;
        Ok(Self { handle, machine: machine.clone(), farewell, _reader })
    }

    /// For a channel that has ended before its time.
    pub fn broke(&self) -> anyhow::Error {
        match self.farewell.get() {
            Some(why) => anyhow!("the session on machine {} was ended: {why}", self.machine),
            None => anyhow!("the connection to machine {} broke", self.machine),
        }
    }
}
