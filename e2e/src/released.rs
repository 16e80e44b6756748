//! What is recorded of a release's data, and compared after a later version has opened it.

use serde_json::{Map, Value, json};

use crate::Stack;

/// Of the stored backups.
pub const PASSPHRASE: &str = "a released backup";

/// What the CLI shows, less what moves by itself. The keys are for people.
pub async fn stored(stack: &Stack) -> Value {
    let mut all = Map::new();
    for kind in outrigger_client::Kind::ALL {
        let mut page = stack.cli(&["get", kind.plural(), "-o", "json"]).await.json();
        for item in page["items"].as_array_mut().into_iter().flatten() {
            let name = item["metadata"]["name"].as_str().unwrap_or_default().to_owned();
            if item["status"]["finishedAt"].is_string() {
                let logs = stack.cli(&["logs", &name]).await;
                // A rollout's ends with a table that has ages in it.
                let stderr = item["status"]["rollout"].is_null().then_some(&logs.stderr);
                item["logs"] = json!({"stdout": String::from_utf8_lossy(&logs.stdout), "stderr": stderr});
            } else if !["Object", "Secret", "Architecture"].contains(&kind.as_str()) {
                (item["status"], item["metadata"]["revision"]) = (json!({}), Value::Null);
            }
            all.insert(format!("{kind}/{name}"), item.take());
        }
    }
    let audit = stack.client.audit(None, 1000).await.expect("the audit log");
    all.extend(audit.into_iter().map(|row| {
        (format!("audit/{}", row.id), json!({"actor": row.actor, "action": row.action, "targets": row.targets}))
    }));
    all.into()
}
