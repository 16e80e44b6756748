//! How orders and replies pass the ingress, which can neither read nor make one.
//!
//! An order is sealed to its machine, within a batch that control signs. It holds a key for that one run, under which the reply comes back.

use anyhow::{Context, ensure};
use data_encoding::BASE64;
use outrigger_identity::{
    sealing::{self, SealingKey},
    vault::{Encrypted, Vault},
};
use serde::{Serialize, de::DeserializeOwned};

use crate::{Order, Reply};

/// An order travels beside others in a batch.
const MAX_PACKED_ORDER: usize = 720 * 1024;
pub const MAX_UNPACKED: usize = 32 * 1024 * 1024;
const REPLY: &str = "reply";

fn pack(value: &impl Serialize) -> anyhow::Result<Vec<u8>> {
    Ok(miniz_oxide::deflate::compress_to_vec(&serde_json::to_vec(value)?, 3))
}

/// serde's words could quote a secret.
fn unpack<T: DeserializeOwned>(packed: &[u8]) -> anyhow::Result<T> {
    let json = miniz_oxide::inflate::decompress_to_vec_with_limit(packed, MAX_UNPACKED).ok();
    json.and_then(|json| serde_json::from_slice(&json).ok())
        .context("it is too large, or from a release that this one does not understand")
}

/// `reply_key` is 32 bytes in hex.
pub fn seal_order(order: &Order, reply_key: &str, machine_key: &[u8], run: &str) -> anyhow::Result<String> {
    let packed = pack(&(order, reply_key))?;
    ensure!(packed.len() <= MAX_PACKED_ORDER, "its source and its bindings are too large together");
    Ok(BASE64.encode(&sealing::seal(machine_key, &packed, &format!("order/{run}"))?))
}

/// Also gives the key for the reply.
pub fn open_order(sealed: &str, key: &SealingKey, run: &str) -> anyhow::Result<(Order, String)> {
    unpack(&key.open(&BASE64.decode(sealed.as_bytes())?, &format!("order/{run}"))?)
}

pub fn seal_reply(reply: &Reply, reply_key: &str) -> anyhow::Result<Vec<u8>> {
    Ok(Vault::parse(reply_key)?.encrypt(&pack(reply)?, REPLY)?.bytes)
}

pub fn open_reply(sealed: Vec<u8>, reply_key: &str) -> anyhow::Result<Reply> {
    let vault = Vault::parse(reply_key)?;
    unpack(&vault.decrypt(&Encrypted { key: vault.first_key().to_owned(), bytes: sealed }, REPLY)?)
}

#[cfg(test)]
mod tests {
    use outrigger_identity::random_hex;

    use super::*;

    #[test]
    fn only_the_machine_opens_an_order_and_only_its_reply_opens() {
        let [own, other] = [(); 2].map(|()| SealingKey::parse(&random_hex::<32>()).unwrap());
        let (order, key) = (Order { salt: "salt".into(), ..Order::default() }, random_hex::<32>());
        let sealed = seal_order(&order, &key, &own.public(), "r").unwrap();
        assert_eq!(open_order(&sealed, &own, "r").unwrap(), (order, key.clone()));
        assert!(open_order(&sealed, &other, "r").is_err() && open_order(&sealed, &own, "another").is_err());

        let reply = Reply { plan_hash: "p".into(), ..Reply::default() };
        assert_eq!(open_reply(seal_reply(&reply, &key).unwrap(), &key).unwrap(), reply);
        assert!(open_reply(seal_reply(&reply, &random_hex::<32>()).unwrap(), &key).is_err());
    }
}
