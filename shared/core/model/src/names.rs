//! The rules for names and labels.

use std::collections::BTreeMap;

use crate::Invalid;

pub type Labels = BTreeMap<String, String>;

/// The label that a job's runs carry.
pub const JOB_LABEL: &str = "outrigger.dev/job";
/// The label that a workflow's runs carry, and the runs of their steps.
pub const WORKFLOW_LABEL: &str = "outrigger.dev/workflow";
/// On the runs of a step, with its name.
pub const STEP_LABEL: &str = "outrigger.dev/step";
/// On the run of a step that waits for a person.
pub const APPROVAL_LABEL: &str = "outrigger.dev/approval";
/// The label that a rollout's children and a workflow's steps carry, with their parent's name.
pub const PARENT_LABEL: &str = "outrigger.dev/parent";
/// The label that an architecture's plans and applies carry.
pub const ARCHITECTURE_LABEL: &str = "outrigger.dev/architecture";
/// On a run that a machine fired, with that machine's name.
pub const FIRED_BY_LABEL: &str = "outrigger.dev/fired-by";
/// What the selector of an AlertRule sees of a daemon, with its name.
pub const DAEMON_LABEL: &str = "outrigger.dev/daemon";
pub const MAX_LABELS: usize = 64;
/// What was given is not quoted, since it may be the value itself, given by mistake.
pub(crate) const NAME_A_SECRET: &str = "give the name of a Secret, in lower-case letters, digits and hyphens";

fn is_word(text: &str, limit: usize, allowed: impl Fn(u8) -> bool) -> bool {
    let edges = [text.bytes().next(), text.bytes().last()];
    text.len() <= limit
        && text.bytes().all(allowed)
        && edges.iter().all(|b| b.is_some_and(|b| b.is_ascii_alphanumeric()))
}

pub(crate) fn is_dns_label(text: &str) -> bool {
    is_word(text, 63, |b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-')
}

fn is_label_word(text: &str) -> bool {
    is_word(text, 63, |b| b.is_ascii_alphanumeric() || b"-_.".contains(&b))
}

/// Quotes text for an error, short enough to read.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{:?}…", &text[..end]),
        None => format!("{text:?}"),
    }
}

fn require(holds: bool, text: &str, rule: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(format!("{} {rule}", quoted(text))) }
}

/// A DNS label without `--`, which the gateway puts between a provider and its project.
pub fn check_name(name: &str) -> Result<(), String> {
    let rule =
        "is not a valid name: use 1 to 63 lower-case letters, digits and single hyphens, with no hyphen at either end";
    require(is_dns_label(name) && !name.contains("--"), name, rule)
}

pub fn check_namespace(name: &str) -> Result<(), String> {
    require(is_dns_label(name), name, "is not a valid namespace: use 1 to 63 lower-case letters, digits and hyphens")
}

/// Any name that Kubernetes allows for some kind.
pub fn check_object_name(name: &str) -> Result<(), String> {
    let fits = (1..=253).contains(&name.len()) && name != "." && name != "..";
    let plain = !name.contains(|c: char| c == '/' || c == '%' || c.is_control());
    require(fits && plain, name, "is not a valid name: use 1 to 253 bytes without \"/\", \"%\" or control characters")
}

/// An address as a person has it. What else the audit log names, such as `token/ID`, cannot pass for one.
pub fn check_email(email: &str) -> Result<(), String> {
    let is_plain =
        email.len() <= 254 && !email.contains(|c: char| c.is_control() || c.is_whitespace() || "/(),*<>".contains(c));
    let has_parts =
        email.split_once('@').is_some_and(|(user, host)| !user.is_empty() && !host.is_empty() && !host.contains('@'));
    require(is_plain && has_parts, email, "is not one email address")
}

pub fn check_group(group: &str) -> Result<(), String> {
    let is_valid = (1..=512).contains(&group.len()) && !group.contains(char::is_control) && group.trim() == group;
    require(
        is_valid,
        group,
        "is not a group's name: use 1 to 512 bytes, with no control character and no space at an end",
    )
}

/// Whether a browser that is sent to it stays on its host. To a browser `\` is `/`, and a tab or a line break is nothing.
pub fn is_local_path(path: &str) -> bool {
    path.len() <= 2048
        && path.starts_with('/')
        && !path[1..].starts_with(['/', '\\'])
        && path.bytes().all(|byte| byte.is_ascii_graphic())
}

pub const MAX_MODELS: usize = 1024;
pub const MAX_PROVIDERS_OF_A_NODE: usize = 1024;

pub fn is_model(name: &str) -> bool {
    (1..=256).contains(&name.len()) && !name.contains(char::is_control)
}

pub fn check_models(names: &[String]) -> Result<(), String> {
    if names.len() > MAX_MODELS {
        return Err(format!("{} models are more than the limit of {MAX_MODELS}", names.len()));
    }
    names.iter().try_for_each(|name| {
        require(is_model(name), name, "is not a model's name: use 1 to 256 bytes, and no control character")
    })
}

/// The name of a Model, which may be one that clients have built in, such as `gpt-4.1`.
pub fn check_model_alias(name: &str) -> Result<(), String> {
    let rule = "is not a valid name: use 1 to 128 letters, digits, \"-\", \"_\", \".\" and \":\", with a letter or digit at each end";
    require(is_word(name, 128, |b| b.is_ascii_alphanumeric() || b"-_.:".contains(&b)), name, rule)
}

/// A further host of a provider.
pub fn check_host(host: &str) -> Result<(), String> {
    let has_domain =
        host.rsplit_once('.').is_some_and(|(_, last)| last.starts_with(|first: char| first.is_alphabetic()));
    let rule = "is not a host's name: write it like api.example.com, in lower case, with no scheme, port or *";
    require(host.len() <= 253 && has_domain && host.split('.').all(is_dns_label), host, rule)
}

/// Reads `machine/NAME:PORT`, and gives the name.
pub fn machine_of_port(target: &str) -> Option<&str> {
    let (name, port) = target.strip_prefix("machine/")?.split_once(':')?;
    let is_port = port.parse::<std::num::NonZeroU16>().is_ok_and(|number| number.to_string() == port);
    (is_port && check_name(name).is_ok()).then_some(name)
}

/// What a caller's token may name: providers, and ports of machines.
pub fn check_providers(names: &[String]) -> Result<(), String> {
    if names.len() > MAX_PROVIDERS_OF_A_NODE {
        return Err(format!("{} providers are more than the limit of {MAX_PROVIDERS_OF_A_NODE}", names.len()));
    }
    names.iter().try_for_each(|name| {
        let is_valid = check_name(name).is_ok() || machine_of_port(name).is_some();
        require(is_valid, name, "is neither a provider's name nor machine/NAME:PORT")
    })
}

/// The path in `unix:///PATH`.
pub fn socket_of(url: &str) -> Option<&str> {
    let (scheme, path) = url.split_once("://")?;
    let is_plain = path.strip_prefix('/')?.split('/').all(|name| !["", ".", ".."].contains(&name));
    (scheme.eq_ignore_ascii_case("unix") && is_plain).then_some(path)
}

/// Whether a provider's URL ends in the version of its API, such as `/v1` or `/v3`, as the URLs that OpenAI's clients take do.
pub fn ends_in_api_version(url: &str) -> bool {
    let last = url.trim_end_matches('/').splitn(4, '/').nth(3).and_then(|path| path.rsplit('/').next());
    last.filter(|_| socket_of(url).is_none())
        .and_then(|last| last.strip_prefix('v'))
        .is_some_and(|number| number.starts_with(|first: char| first.is_ascii_digit()))
}

/// The domain under which each provider has a host of its own, for a gateway on `host`.
pub fn gateway_domain(host: &str) -> Option<&str> {
    match host.trim_matches(['[', ']']).parse::<std::net::IpAddr>() {
        Ok(address) => address.is_loopback().then_some("localhost"),
        Err(_) => Some(host.strip_prefix("gateway.").unwrap_or(host)),
    }
}

/// The label of a provider's own host. It has none if that would be too long, or is the gateway's.
pub fn provider_label(project: &str, provider: &str) -> Option<String> {
    let label = if project == crate::DEFAULT_PROJECT { provider.to_owned() } else { format!("{provider}--{project}") };
    (label.len() <= 63 && label != "gateway").then_some(label)
}

/// Where a one-time link leads, on a provider's own host.
pub const OPEN_PATH: &str = "/.outrigger/open";

/// The link for a provider, but for its query. `gateway` is the gateway's URL.
pub fn open_url(mut gateway: url::Url, project: &str, provider: &str) -> Result<url::Url, String> {
    let host = gateway.host_str().unwrap_or_default().to_owned();
    let domain = gateway_domain(&host)
        .ok_or("a browser needs a host for each provider, and the gateway has only an IP address")?;
    // Where all share one port, the services have names below the domain too.
    let is_taken =
        |label: &String| host != domain && ["control", "worker-ingress", "node-edge", "watch"].contains(&&**label);
    let label = provider_label(project, provider).filter(|label| !is_taken(label));
    let unfit = || format!("{provider} cannot be a host of its own; give the provider another name");
    gateway.set_host(Some(&format!("{}.{domain}", label.ok_or_else(unfit)?))).map_err(|_| unfit())?;
    gateway.set_path(OPEN_PATH);
    Ok(gateway)
}

pub fn check_label_key(key: &str) -> Result<(), String> {
    let valid = match key.split_once('/') {
        Some((prefix, name)) => prefix.len() <= 253 && prefix.split('.').all(is_dns_label) && is_label_word(name),
        None => is_label_word(key),
    };
    require(
        valid,
        key,
        "is not a valid label key: use up to 63 letters, digits, \"-\", \"_\" and \".\", after an optional DOMAIN/",
    )
}

pub fn check_label_value(value: &str) -> Result<(), String> {
    let rule = "is not a valid label value: use up to 63 letters, digits, \"-\", \"_\" and \".\", with a letter or digit at each end";
    require(value.is_empty() || is_label_word(value), value, rule)
}

pub fn check_labels(field: &str, labels: &Labels) -> Result<(), Invalid> {
    let added = [JOB_LABEL, PARENT_LABEL, WORKFLOW_LABEL, STEP_LABEL, APPROVAL_LABEL];
    let count = labels.keys().filter(|key| !added.contains(&key.as_str())).count();
    if count > MAX_LABELS {
        return Err(Invalid::new(field, format!("{count} labels are more than the limit of {MAX_LABELS}")));
    }
    for (key, value) in labels {
        check_label_key(key).map_err(Invalid::at(field))?;
        check_label_value(value).map_err(|message| Invalid::new(format!("{field}.{key}"), message))?;
    }
    Ok(())
}

/// The tag that Ollama gives a model which was pulled with none.
const LATEST: &str = ":latest";

pub fn is_same_model(one: &str, other: &str) -> bool {
    one.strip_suffix(LATEST).unwrap_or(one) == other.strip_suffix(LATEST).unwrap_or(other)
}

/// A model's name as it is, and then with the tag or without it.
pub fn spellings(model: &str) -> [String; 2] {
    [model.to_owned(), model.strip_suffix(LATEST).map_or_else(|| [model, LATEST].concat(), str::to_owned)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_dns_labels_without_a_double_hyphen() {
        for name in ["a", "0", "web-1", &"a".repeat(63)] {
            assert_eq!(check_name(name), Ok(()), "{name}");
        }
        for name in ["", "Web", "-a", "a-", "a--b", "a.b", "a_b", "é", &"a".repeat(64)] {
            assert!(check_name(name).is_err(), "{name}");
        }
    }

    #[test]
    fn objects_take_the_names_of_kubernetes() {
        for name in ["system:node", "kube-root-ca.crt", "a--b", "Upper"] {
            assert_eq!(check_object_name(name), Ok(()), "{name}");
        }
        for name in ["", "..", "a/b", "a%2f", "a\0", &"a".repeat(254)] {
            assert!(check_object_name(name).is_err(), "{name}");
        }
    }

    #[test]
    fn a_label_key_may_have_a_domain() {
        assert_eq!(check_label_key(JOB_LABEL), Ok(()));
        for key in ["", "/a", "a/", "a/b/c", "a b", "Example.com/a"] {
            assert!(check_label_key(key).is_err(), "{key}");
        }
    }
}
