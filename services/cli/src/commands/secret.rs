//! `secret`.

use std::io::{self, IsTerminal, Read};

use clap::Subcommand;

use crate::{Scope, output::print};

/// Enough for the server to see that a value is past its limit.
const MAX_READ: u64 = 64 * 1024;

/// Stores the values that runs get as variables. `get secrets` lists them, and `delete secret` removes one.
#[derive(Subcommand)]
#[command(after_help = "Example:\n  outrigger secret set db-password < password.txt")]
pub enum Secret {
    /// Reads a value from stdin, and stores it encrypted. It can never be read back.
    #[command(
        after_help = "Example:\n  outrigger secret set db-password < password.txt\n  outrigger run --secret PGPASSWORD=db-password -- psql -c 'SELECT 1'"
    )]
    Set {
        /// The secret's name.
        name: String,
        /// Keeps every byte. Without it, text is stored as UTF-8 with no BOM, and without the line ends around a value of one line.
        #[arg(long)]
        raw: bool,
        /// Sets spec.offline: machines whose own schedules or daemons name it may keep it on their disks, sealed.
        #[arg(long)]
        offline: bool,
    },
}

/// All of stdin or, from a terminal, one line that is not shown.
pub fn read_hidden(prompt: &str) -> io::Result<Vec<u8>> {
    if io::stdin().is_terminal() {
        return rpassword::prompt_password(prompt).map(String::into_bytes);
    }
    let mut value = Vec::new();
    io::stdin().take(MAX_READ).read_to_end(&mut value).map(|_| value)
}

/// `echo` and editors end a line, which is no part of a password. A value of several lines, such as a key, needs its ends.
fn as_meant(value: &[u8]) -> &[u8] {
    match value.split(|byte| b"\r\n".contains(byte)).filter(|line| !line.is_empty()).collect::<Vec<_>>()[..] {
        [] => &[],
        [line] => line,
        _ => value,
    }
}

impl Secret {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let (Self::Set { name, raw, offline }, client) = (self, scope.client()?);
        let value = read_hidden("Value: ")?;
        let text = outrigger_text::decode(&value);
        let meant = as_meant(text.as_ref().map_or(&value, |text| text.as_bytes()));
        let created =
            client.set_secret(&name, if raw || value.len() as u64 == MAX_READ { &value } else { meant }).await?;
        if offline {
            let secret = outrigger_client::Reference::new(outrigger_client::Kind::Secret, &name);
            super::edit::edit(&client, &secret, |secret| secret.spec["offline"] = true.into()).await?;
        }
        Ok(print(format!("secret/{name} {}\n", if created { "created" } else { "configured" }))?)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_value_as_people_save_it_is_the_same_value() {
        for (given, expected) in
            [("pw \n", "pw "), ("pw\r\n\r\n", "pw"), ("\npw", "pw"), ("a\nb\n", "a\nb\n"), ("\n", "")]
        {
            assert_eq!(super::as_meant(given.as_bytes()), expected.as_bytes());
        }
    }
}
