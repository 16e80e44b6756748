//! A token is shown once, so one that could not be shown must not stay valid.

use anyhow::anyhow;
use outrigger_client::Client;

/// With its id.
pub enum Made {
    Token(String),
    JoinToken(String),
}

/// Revokes what was made, unless it was shown. A closed pipe is a failure here too.
pub async fn or_revoke(client: &Client, made: &[Made], shown: anyhow::Result<()>) -> anyhow::Result<()> {
    let Err(error) = shown else { return Ok(()) };
    let mut text = format!("cannot hand over the new token: {error:#}");
    for one in made {
        let (command, id, revoked) = match one {
            Made::Token(id) => ("token", id, client.revoke_token(id).await),
            Made::JoinToken(id) => ("join-token", id, client.revoke_join_token(id).await),
        };
        text.push_str(&match revoked {
            Ok(()) => format!("; {command}/{id} is revoked"),
            Err(why) => format!("; {command}/{id} is still valid ({why}), so run `outrigger {command} revoke {id}`"),
        });
    }
    Err(anyhow!(text))
}
