//! A terminal's sign-in, after RFC 8628. Control serves it, so the identity provider need not.

use outrigger_db::{parse_stored, people::DeviceCode};
use outrigger_identity::{random, random_hex, sha256};
use outrigger_model::{kinds::to_json, names};
use outrigger_proto::{Reason, retry_later, time::millis, v1::BeginSignInResponse};
use tonic::Status;

use super::{Admitted, Arrival, People, TTL};

/// They spell no word, and none looks like a digit.
const LETTERS: &[u8; 20] = b"BCDFGHJKLMNPQRSTVWXZ";

type Outcome = Result<Admitted, String>;

fn unknown() -> Status {
    Reason::NotFound.status("this code is wrong, was used or has expired; run `outrigger login` again")
}

impl People {
    pub async fn begin_for_terminal(&self, project: String, address: String) -> Result<BeginSignInResponse, Status> {
        self.provider()?;
        if !project.is_empty() {
            names::check_name(&project).map_err(|why| Reason::Invalid.status(why))?;
        }
        let mut user_code: String =
            random::<8>().map(|byte| char::from(LETTERS[usize::from(byte) % LETTERS.len()])).iter().collect();
        user_code.insert(4, '-');
        let (device_code, new) = (random_hex::<32>(), DeviceCode { project, address });
        if !self.context.db.add_device_code(&user_code, &sha256(device_code.as_bytes()), &new, TTL).await? {
            return Err(retry_later("too many sign-ins wait for their person", TTL / 10));
        }
        let url = format!("{}/auth/device/{user_code}", self.endpoints.web);
        Ok(BeginSignInResponse { device_code, user_code, url, ttl_ms: millis(TTL) })
    }

    /// The one that waits under this code.
    pub async fn terminal(&self, user_code: &str) -> Result<DeviceCode, Status> {
        let is_code = user_code.len() == 9 && user_code.bytes().all(|byte| byte == b'-' || LETTERS.contains(&byte));
        if is_code { self.context.db.device_code(user_code).await? } else { None }.ok_or_else(unknown)
    }

    /// A refusal reaches the terminal too, so that it does not go on waiting.
    pub(super) async fn settle_terminal(
        &self,
        user_code: &str,
        admitted: Result<Admitted, Status>,
    ) -> Result<Arrival, Status> {
        let outcome = to_json(&admitted.as_ref().map_err(Status::message));
        if !self.context.db.settle_device_code(user_code, &outcome).await? {
            return Err(unknown());
        }
        admitted.map(|Admitted { email, project, .. }| Arrival::Terminal { email, project })
    }

    /// Gives the token, or nothing while its person has not signed in.
    pub async fn finish_for_terminal(&self, device_code: &str) -> Result<String, Status> {
        let outcome =
            self.context.db.take_device_outcome(&sha256(device_code.as_bytes())).await?.ok_or_else(unknown)?;
        let Some(outcome) = outcome else { return Ok(String::new()) };
        let admitted =
            parse_stored::<Outcome>(&outcome, || "a sign-in".into())?.map_err(|why| Reason::Forbidden.status(why))?;
        Ok(self.sign_in(admitted).await?.expose().to_owned())
    }
}
