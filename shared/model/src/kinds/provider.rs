//! Provider: a service on some machines that the gateway makes reachable.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use url::Url;

use super::{Placement, is_default};
use crate::{Invalid, Spec, names::quoted};

/// A service that the gateway reaches through the nodes that its placement matches.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct ProviderSpec {
    /// The origin, as the node sees it.
    pub url: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub placement: Placement,
    #[serde(default, skip_serializing_if = "is_default")]
    pub host_header: HostHeader,
    /// Callers need no token.
    #[serde(default, skip_serializing_if = "is_default")]
    pub public: bool,
}

/// Which `Host` the origin sees: that of `url` (`upstream`), or the caller's (`preserve`).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum HostHeader {
    #[default]
    Upstream,
    Preserve,
}

impl Spec for ProviderSpec {
    fn check(&self) -> Result<(), Invalid> {
        check_url(&self.url).map_err(Invalid::at("spec.url"))?;
        self.placement.check()
    }
}

fn check_url(text: &str) -> Result<(), String> {
    let example = "write it like http://127.0.0.1:8080";
    // These two come first, and do not quote the URL, since it may hold a password.
    if text.split('/').take(3).any(|part| part.contains('@')) {
        return Err("a URL here may not hold a user or a password".into());
    }
    if text.contains(['?', '#']) {
        return Err("a URL here may not have a query or a fragment".into());
    }
    let url = Url::parse(text).map_err(|cause| format!("{} is not a URL ({cause}); {example}", quoted(text)))?;
    if url.scheme() != "http" {
        return Err(format!("{} does not start with http://; {example}", quoted(text)));
    }
    Ok(())
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ProviderStatus {
    pub phase: ProviderPhase,
    /// How many nodes the gateway can reach it through.
    pub nodes: u32,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub enum ProviderPhase {
    #[default]
    Pending,
    Ready,
}
