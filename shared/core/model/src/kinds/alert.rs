//! AlertRule: who is told of what.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use url::Url;

use super::is_default;
use crate::{Invalid, Labels, Scope, Spec, columns::*, names};

const MAX_TARGETS: usize = 16;
const MAX_URL_BYTES: usize = 2048;

/// Sends some events of some runs and machines to some targets.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[non_exhaustive]
pub struct AlertRuleSpec {
    /// Labels that the run, the daemon or the machine must have. With none, all match.
    #[serde(skip_serializing_if = "is_default")]
    pub selector: Labels,
    pub events: Vec<AlertEvent>,
    pub targets: Vec<Target>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema, strum::Display)]
#[non_exhaustive]
pub enum AlertEvent {
    Failed,
    Missed,
    Recovered,
    MachineOffline,
    Drifted,
    PlanPending,
    Succeeded,
    DaemonDown,
    DiskFull,
    ApprovalPending,
}

/// Where an alert goes. Each kind takes some of the other fields.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct Target {
    pub kind: TargetKind,
    /// A webhook's address. For ntfy and pagerduty, a server other than the public one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub url: Option<String>,
    /// For ntfy.
    #[serde(default, skip_serializing_if = "is_default")]
    pub topic: Option<String>,
    /// For ntfy, optionally: a Secret with an access token.
    #[serde(default, skip_serializing_if = "is_default")]
    pub token_secret_ref: Option<String>,
    /// For slack: a Secret with the URL of an incoming webhook.
    #[serde(default, skip_serializing_if = "is_default")]
    pub webhook_secret_ref: Option<String>,
    /// For pagerduty: a Secret with an Events API v2 integration key.
    #[serde(default, skip_serializing_if = "is_default")]
    pub service_key_secret_ref: Option<String>,
    /// For email.
    #[serde(default, skip_serializing_if = "is_default")]
    pub address: Option<String>,
    /// For a webhook, optionally: a Secret to sign it with.
    #[serde(default, skip_serializing_if = "is_default")]
    pub secret_ref: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum TargetKind {
    Ntfy,
    Slack,
    Pagerduty,
    Email,
    Webhook,
}

/// The text is never quoted, since it may be a secret.
#[doc(hidden)]
pub fn target_url(text: &str) -> Result<Url, String> {
    let url =
        Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https") && text.len() <= MAX_URL_BYTES);
    let url = url.ok_or(format!("give a URL of up to {MAX_URL_BYTES} bytes that starts with https:// or http://"))?;
    if !url.username().is_empty() || url.password().is_some() {
        return Err("a URL may not hold a user or a password".into());
    }
    Ok(url)
}

fn check_value(field: &str, value: &str) -> Result<(), String> {
    let is_topic =
        (1..=64).contains(&value.len()) && value.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b));
    match field {
        "url" => target_url(value).map(drop),
        "topic" if !is_topic => Err("a topic has 1 to 64 letters, digits, \"-\" and \"_\"".into()),
        _ if field.ends_with("Ref") => names::check_name(value).map_err(|_| names::NAME_A_SECRET.into()),
        _ => Ok(()),
    }
}

impl Target {
    /// The one Secret that it names, if any.
    pub fn secret(&self) -> Option<&str> {
        let refs = [&self.token_secret_ref, &self.webhook_secret_ref, &self.service_key_secret_ref, &self.secret_ref];
        refs.into_iter().find_map(Option::as_deref)
    }

    pub(crate) fn check(&self, path: &str) -> Result<(), Invalid> {
        let (required, optional): (_, &[_]) = match self.kind {
            TargetKind::Ntfy => ("topic", &["url", "tokenSecretRef"]),
            TargetKind::Slack => ("webhookSecretRef", &[]),
            TargetKind::Pagerduty => ("serviceKeySecretRef", &["url"]),
            TargetKind::Email => ("address", &[]),
            TargetKind::Webhook => ("url", &["secretRef"]),
        };
        let fields = [
            ("url", &self.url),
            ("topic", &self.topic),
            ("tokenSecretRef", &self.token_secret_ref),
            ("webhookSecretRef", &self.webhook_secret_ref),
            ("serviceKeySecretRef", &self.service_key_secret_ref),
            ("address", &self.address),
            ("secretRef", &self.secret_ref),
        ];
        fields.into_iter().try_for_each(|(field, value)| {
            let checked = match value {
                None if field == required => Err(format!("is required for {}", self.kind)),
                None => Ok(()),
                Some(value) if field == required || optional.contains(&field) => check_value(field, value),
                Some(_) => Err(format!("is not for {}, which needs {required}", self.kind)),
            };
            checked.map_err(Invalid::at(&format!("{path}.{field}")))
        })
    }
}

impl Spec for AlertRuleSpec {
    type Status = serde_json::Value;

    const PLURAL: &str = "alertrules";
    const SCOPE: Scope = Scope::Project;
    const IS_FREE_FORM: bool = false;
    const PHASES: &[&str] = &[];
    const COLUMNS: &[Column] = &[
        NAME,
        Column::new("EVENTS", |it| joined(&it.spec["events"], |event| event)),
        Column::new("TARGETS", |it| joined(&it.spec["targets"], |target| &target["kind"])),
        AGE,
    ];

    fn check(&self) -> Result<(), Invalid> {
        names::check_labels("spec.selector", &self.selector)?;
        if self.events.is_empty() {
            return Err(Invalid::new("spec.events", "give one at least, as in [Failed, Missed, Recovered]"));
        }
        if !(1..=MAX_TARGETS).contains(&self.targets.len()) {
            return Err(Invalid::new("spec.targets", format!("give 1 to {MAX_TARGETS} targets")));
        }
        self.targets.iter().enumerate().try_for_each(|(index, target)| target.check(&format!("spec.targets[{index}]")))
    }
}
