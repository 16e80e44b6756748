//! Reading on through a restart of the server, for a command that has reached it once already.

use std::time::Duration;

use crate::output::note;

pub const PAUSE: Duration = Duration::from_millis(500);

/// Makes a call again until it is answered or refused. It must be safe to repeat.
pub async fn patiently<T, F>(mut call: impl FnMut() -> F) -> outrigger_client::Result<T>
where
    F: Future<Output = outrigger_client::Result<T>>,
{
    let mut has_told = false;
    loop {
        match call().await {
            Err(error) if error.is_transient() => {
                if error.retry_after().is_none() && !std::mem::replace(&mut has_told, true) {
                    note(format_args!("lost the connection, and will resume: {error}"));
                }
                tokio::time::sleep(error.retry_after().unwrap_or(PAUSE)).await;
            }
            answer => return answer,
        }
    }
}
