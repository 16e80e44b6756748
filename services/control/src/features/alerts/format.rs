//! An alert, and the request that each service wants for it.

use data_encoding::{BASE64, HEXLOWER};
use jiff::Timestamp;
use outrigger_db::Stored;
use outrigger_identity::{random_hex, sha256};
use outrigger_model::kinds::{Target, TargetKind, to_json};
use ring::hmac;
use serde::{Deserialize, Serialize};
use serde_json::json;

const NTFY: &str = "https://ntfy.sh";
const PAGERDUTY: &str = "https://events.pagerduty.com/v2/enqueue";
const RECOVERED: &str = "Recovered";
const SUCCEEDED: &str = "Succeeded";
const TEST: &str = "Test";
/// The reason is the only part that is not made of names. Even escaped for Slack, five bytes for one, a text then stays
/// within the 4,000 characters that Slack advises and ntfy's 4,096 bytes. A summary is far within PagerDuty's 1,024.
const REASON_BYTES: usize = 640;

/// As JSON it is a webhook's body, and so public.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Alert {
    /// The same in every try.
    pub id: String,
    pub event: String,
    pub project: String,
    pub rule: String,
    /// What a recovery shares with the trouble that it ends.
    pub subject: String,
    pub summary: String,
    pub reason: String,
    pub job: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workflow: Option<String>,
    pub run: Option<String>,
    pub machine: Option<String>,
    pub at: Timestamp,
}

pub struct Post {
    /// It may be a secret.
    pub url: String,
    pub headers: Vec<(&'static str, String)>,
    pub body: String,
}

pub fn digest(parts: &[&str]) -> String {
    HEXLOWER.encode(&sha256(parts.join("\0").as_bytes())[..16])
}

impl Alert {
    pub fn test() -> Self {
        let (id, summary) = (random_hex::<16>(), "This is a test of an alert rule".into());
        Self { subject: format!("test/{id}"), id, event: TEST.into(), summary, at: Timestamp::now(), ..Self::default() }
    }

    /// As one rule sends it.
    pub fn under(&self, project: &str, rule: &Stored) -> Self {
        Self {
            id: digest(&[&self.id, &rule.uid.to_string()]),
            project: project.into(),
            rule: rule.name.clone(),
            ..self.clone()
        }
    }

    /// All but the summary, as lines of plain text.
    pub fn details(&self) -> String {
        let reason = self.reason.replace(char::is_control, " ");
        let cut = reason.floor_char_boundary(REASON_BYTES);
        let lines = [
            (cut > 0).then(|| format!("Reason: {}{}", &reason[..cut], if cut < reason.len() { "…" } else { "" })),
            self.run.as_ref().map(|run| format!("Run: {run}")),
            Some(format!("Time: {:.0}", self.at)),
            Some(format!("Project: {}, rule: {}", self.project, self.rule)),
        ];
        lines.into_iter().flatten().collect::<Vec<_>>().join("\n")
    }

    /// For every kind but email. `secret` is the value of the one that the target names.
    pub fn post(&self, target: &Target, secret: Option<&str>, now: Timestamp) -> Post {
        let url = |usual: &str| target.url.as_deref().unwrap_or(usual).to_owned();
        let (is_trouble, mut headers) = (![RECOVERED, SUCCEEDED, TEST].contains(&&*self.event), Vec::new());
        let (url, body) = match target.kind {
            TargetKind::Ntfy => {
                headers.extend(secret.map(|token| ("authorization", format!("Bearer {token}"))));
                let (priority, tag) = if is_trouble { (4, "rotating_light") } else { (3, "white_check_mark") };
                let body = json!({"topic": target.topic, "title": self.summary, "message": self.details(), "priority": priority, "tags": [tag]});
                (url(NTFY), body.to_string())
            }
            TargetKind::Slack => {
                let text = format!("{}\n{}", self.summary, self.details())
                    .replace('&', "&amp;")
                    .replace('<', "&lt;")
                    .replace('>', "&gt;");
                (
                    secret.unwrap_or_default().into(),
                    json!({"text": text, "mrkdwn": false, "unfurl_links": false}).to_string(),
                )
            }
            TargetKind::Pagerduty => {
                let mut body = json!({"routing_key": secret, "event_action": "resolve", "dedup_key": digest(&[&self.project, &self.subject])});
                if ![RECOVERED, SUCCEEDED].contains(&&*self.event) {
                    body["event_action"] = "trigger".into();
                    body["payload"] = json!({
                        "summary": self.summary,
                        "source": self.machine.as_deref().unwrap_or("outrigger"),
                        "severity": if is_trouble { "error" } else { "info" },
                        "timestamp": self.at,
                        "custom_details": self,
                    });
                }
                (url(PAGERDUTY), body.to_string())
            }
            _ => {
                let (body, timestamp) = (to_json(self), now.as_second().to_string());
                headers
                    .extend(secret.map(|secret| ("webhook-signature", signature(secret, &self.id, &timestamp, &body))));
                headers.extend([("webhook-id", self.id.clone()), ("webhook-timestamp", timestamp)]);
                (url(""), body)
            }
        };
        Post { url, headers, body }
    }
}

/// As Standard Webhooks defines it.
fn signature(secret: &str, id: &str, timestamp: &str, body: &str) -> String {
    let decoded = secret.strip_prefix("whsec_").and_then(|key| {
        let key = key.trim_end_matches('=').replace('-', "+").replace('_', "/");
        let padded = format!("{key:=<width$}", width = key.len().next_multiple_of(4));
        data_encoding::BASE64_MIME_PERMISSIVE.decode(padded.as_bytes()).ok()
    });
    let key = hmac::Key::new(hmac::HMAC_SHA256, decoded.as_deref().unwrap_or(secret.as_bytes()));
    format!("v1,{}", BASE64.encode(hmac::sign(&key, format!("{id}.{timestamp}.{body}").as_bytes()).as_ref()))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value};

    use super::*;

    #[test]
    fn a_whsec_secret_is_decoded_with_or_without_its_padding() {
        for secret in ["whsec_a2V5cw==", "whsec_a2V5cw"] {
            assert_eq!(signature(secret, "1", "2", "3"), signature("keys", "1", "2", "3"));
        }
    }

    #[test]
    fn the_longest_and_nastiest_alert_stays_text_within_each_services_limits() {
        let name = "n".repeat(63);
        let body = |kind: &str, reason: &str| -> Value {
            let summary = format!("Machine {name} in cluster {name} is online again");
            let alert = Alert {
                summary,
                reason: reason.into(),
                project: name.clone(),
                rule: name.clone(),
                run: Some(name.clone()),
                ..Alert::default()
            };
            serde_json::from_str(
                &alert.post(&from_value(json!({"kind": kind})).unwrap(), None, Timestamp::UNIX_EPOCH).body,
            )
            .unwrap()
        };
        let text =
            |kind, field: &str, reason: &str| body(kind, reason).pointer(field).unwrap().as_str().unwrap().to_owned();
        assert!(
            text("slack", "/text", "<!channel> & <http://a|b>\nRun: x")
                .contains("&lt;!channel&gt; &amp; &lt;http://a|b&gt; Run: x\n")
        );
        for reason in ["&".repeat(5000), "€".repeat(5000)] {
            assert!(text("slack", "/text", &reason).len() <= 4000);
            assert!(text("ntfy", "/message", &reason).len() <= 4096);
            assert!(text("pagerduty", "/payload/summary", &reason).len() <= 1024);
        }
    }
}
