//! What the node may dial. The machine says so, and no server can widen it.

use std::{
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use ipnet::IpNet;
use outrigger_model::names::socket_of;

/// One `--allow`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Allowed {
    host: Host,
    /// Any, if absent.
    port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Host {
    Network(IpNet),
    /// Whatever this name resolves to. Naming it is the machine's own say.
    Name(String),
    /// The path of a unix socket. No other rule covers one, since a socket such as Docker's is as good as root.
    Socket(String),
}

impl FromStr for Allowed {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = || {
            "write it as HOST:PORT, like 10.0.0.5:8080, 10.0.0.0/24:*, [::1]:80 or db.internal:5432; or as unix:///PATH"
                .to_owned()
        };
        if text.starts_with("unix:/") {
            return Ok(Self { host: Host::Socket(socket_of(text).ok_or_else(wrong)?.into()), port: None });
        }
        let (host, port) = text.rsplit_once(':').ok_or_else(wrong)?;
        let port = if port == "*" { None } else { Some(port.parse().map_err(|_| wrong())?) };
        let bare = outrigger_dial::bare(host);
        let host = match bare.parse().or_else(|_| bare.parse::<IpAddr>().map(IpNet::from)) {
            Ok(network) => Host::Network(network),
            Err(_)
                if !host.is_empty()
                    && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte)) =>
            {
                Host::Name(host.to_owned())
            }
            Err(_) => return Err(wrong()),
        };
        Ok(Self { host, port })
    }
}

impl std::fmt::Display for Allowed {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let port = self.port.map_or("*".into(), |port| port.to_string());
        match &self.host {
            Host::Network(network) => write!(out, "{network}:{port}"),
            Host::Name(name) => write!(out, "{name}:{port}"),
            Host::Socket(path) => write!(out, "unix://{path}"),
        }
    }
}

/// Whether an address, to which `name` resolved, may be dialled. With no rule, that is loopback.
pub fn allows(rules: &[Allowed], name: &str, address: SocketAddr) -> bool {
    let ip = address.ip().to_canonical();
    let matches = |Allowed { host, port }: &Allowed| {
        port.is_none_or(|port| port == address.port())
            && match host {
                Host::Network(network) => network.contains(&ip),
                Host::Name(allowed) => allowed.eq_ignore_ascii_case(name),
                Host::Socket(_) => false,
            }
    };
    if rules.is_empty() { ip.is_loopback() } else { rules.iter().any(matches) }
}

pub fn allows_socket(rules: &[Allowed], path: &str) -> bool {
    rules.iter().any(|rule| matches!(&rule.host, Host::Socket(allowed) if allowed == path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_machine_names_is_dialled() {
        for (rules, name, address, expected) in [
            ("", "localhost", "127.0.0.1:80", true),
            ("", "localhost", "[::1]:80", true),
            ("", "localhost", "192.0.2.1:80", false),
            ("", "0.0.0.0", "0.0.0.0:80", false),
            ("192.0.2.0/24:*", "a", "192.0.2.7:1", true),
            ("192.0.2.0/24:*", "a", "[::ffff:192.0.2.7]:1", true),
            ("192.0.2.0/24:*", "localhost", "127.0.0.1:1", false),
            ("192.0.2.7:80 [2001:db8::1]:81", "a", "[2001:db8::1]:81", true),
            ("192.0.2.7:80", "a", "192.0.2.7:81", false),
            ("db.internal:5432", "DB.internal", "192.0.2.9:5432", true),
            ("unix:///run/a.sock", "localhost", "127.0.0.1:1", false),
            ("db.internal:5432", "other", "192.0.2.9:5432", false),
        ] {
            let parsed: Vec<_> = rules.split_whitespace().map(|rule| rule.parse().unwrap()).collect();
            assert_eq!(allows(&parsed, name, address.parse().unwrap()), expected, "{rules} {name} {address}");
        }
        assert!(
            ["host", ":80", "a b:80", "host:http", "*:80", "unix://a", "unix:///a/../b"]
                .iter()
                .all(|rule| rule.parse::<Allowed>().is_err())
        );
    }
}
