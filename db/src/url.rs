//! A connection string, in either of libpq's forms. tokio-postgres reads only some of their settings, and gives none back.

use std::{collections::BTreeMap, str::FromStr};

use anyhow::{Context, anyhow, bail, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// Where Debian's and Red Hat's libpq look when no host is given.
const SOCKET_DIR: &str = "/var/run/postgresql";

/// Those that tokio-postgres applies itself.
pub(crate) const PASSED_ON: [&str; 11] = [
    "application_name",
    "channel_binding",
    "connect_timeout",
    "dbname",
    "keepalives",
    "keepalives_idle",
    "keepalives_interval",
    "options",
    "password",
    "sslnegotiation",
    "user",
];
const OWN: [&str; 12] = [
    "gssencmode",
    "host",
    "hostaddr",
    "keepalives_count",
    "load_balance_hosts",
    "port",
    "sslcert",
    "sslkey",
    "sslmode",
    "sslrootcert",
    "target_session_attrs",
    "tcp_user_timeout",
];

/// It holds a password, so it has neither `Debug` nor `Display`, and its errors quote no value.
#[derive(Clone, PartialEq, Eq)]
pub struct DatabaseUrl(BTreeMap<String, String>);

/// One of the servers that a URL names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Server {
    /// A name, an address, or the directory of a socket.
    pub host: String,
    /// What to dial in its place.
    pub address: Option<std::net::IpAddr>,
    pub port: u16,
}

impl FromStr for DatabaseUrl {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let text = text.trim();
        let rest = text.strip_prefix("postgres://").or_else(|| text.strip_prefix("postgresql://"));
        let pairs = rest.map_or_else(|| keywords(text), uri).context("it is not a PostgreSQL URL")?;
        let mut settings = BTreeMap::from_iter(pairs);
        settings.retain(|_, value| !value.is_empty());
        if let Some(key) = settings.keys().find(|key| !PASSED_ON.contains(&&***key) && !OWN.contains(&&***key)) {
            // A stray part of a password can look like a setting, so only what looks like one of libpq's is named.
            let starts = ["ssl", "gss", "krb", "pass", "service", "client_", "require", "target", "connect", "keep"];
            let is_name = starts.iter().any(|start| key.starts_with(start));
            let known = [&PASSED_ON[..], &OWN].concat().join(", ");
            bail!("{} is not supported; these are: {known}", if is_name { key } else { "one of its settings" });
        }
        let url = Self(settings);
        url.servers().map(|_| url)
    }
}

fn uri(rest: &str) -> anyhow::Result<Vec<(String, String)>> {
    let (login, rest) = match rest.find(['@', '/']) {
        Some(at) if rest[at..].starts_with('@') => (&rest[..at], &rest[at + 1..]),
        _ => ("", rest),
    };
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    ensure!(!rest.contains('@'), "write an @ or a / in its password as %40 or %2F");
    let (servers, database) = rest.split_once('/').unwrap_or((rest, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) = servers
        .split(',')
        .map(|server| match server.strip_prefix('[').and_then(|server| server.split_once(']')) {
            Some((host, port)) => (host, port.trim_start_matches(':')),
            None => server.split_once(':').unwrap_or((server, "")),
        })
        .unzip();
    let (hosts, ports) = (hosts.join(","), ports.join(","));
    let mut pairs =
        vec![("user", user), ("password", password), ("host", &hosts), ("port", &ports), ("dbname", database)];
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        pairs.push(match pair.split_once('=').context("a setting after its ? has no value")? {
            // JDBC's word, which libpq reads too.
            ("ssl", "true") => ("sslmode", "require"),
            pair => pair,
        });
    }
    let decode = |text| anyhow::Ok(percent_decode_str(text).decode_utf8()?.into_owned());
    pairs.into_iter().map(|(key, value)| Ok((decode(key)?, decode(value)?))).collect()
}

fn keywords(mut text: &str) -> anyhow::Result<Vec<(String, String)>> {
    let mut pairs = Vec::new();
    while !text.is_empty() || pairs.is_empty() {
        let pair = text.split_once('=').filter(|(key, _)| !key.contains(':'));
        let (key, rest) = pair.context("write it as postgres://USER:PASSWORD@HOST:5432/DATABASE")?;
        let (mut letters, mut value) = (rest.trim_start().chars(), String::new());
        let is_quoted = letters.as_str().starts_with('\'') && letters.next().is_some();
        loop {
            match letters.next() {
                Some('\\') => value.extend(letters.next()),
                Some('\'') if is_quoted => break,
                None if is_quoted => bail!("a quote is not closed"),
                Some(letter) if is_quoted || !letter.is_ascii_whitespace() => value.push(letter),
                _ => break,
            }
        }
        pairs.push((key.trim().to_owned(), value));
        text = letters.as_str().trim_start();
    }
    Ok(pairs)
}

impl DatabaseUrl {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    pub fn set(&mut self, key: &str, value: impl Into<String>) {
        self.0.insert(key.to_owned(), value.into());
    }

    /// The same database as another role, with nothing that proves who the first was.
    pub fn as_role(&self, role: &str, password: &str) -> Self {
        let mut url = self.clone();
        // With a password beside it, a certificate only lets a client in at the door, as Cloud SQL's does.
        if self.get("password").is_none() {
            url.0.retain(|key, _| !["sslcert", "sslkey"].contains(&&**key));
        }
        url.set("user", role);
        url.set("password", password);
        url
    }

    pub(crate) fn servers(&self) -> anyhow::Result<Vec<Server>> {
        let list = |key| self.get(key).map_or_else(Vec::new, |list| list.split(',').collect::<Vec<_>>());
        let (hosts, addresses, ports) = (list("host"), list("hostaddr"), list("port"));
        let count = hosts.len().max(addresses.len()).max(1);
        ensure!(
            [hosts.len(), addresses.len()].iter().all(|given| [0, count].contains(given))
                && [0, 1, count].contains(&ports.len()),
            "it needs as many ports and addresses as hosts"
        );
        let server = |index: usize| {
            let [host, address, port] =
                [&hosts, &addresses, &ports].map(|list| list.get(index).or(list.first()).filter(|it| !it.is_empty()));
            Ok(Server {
                host: (*host.or(address).unwrap_or(&SOCKET_DIR)).to_owned(),
                address: address.map(|it| it.parse()).transpose().map_err(|_| anyhow!("hostaddr is not an address"))?,
                port: port.map_or(Ok(5432), |it| it.parse()).map_err(|_| anyhow!("its port is not a number"))?,
            })
        };
        (0..count).map(server).collect()
    }

    /// As a URL that libpq reads too, with its password.
    pub fn expose(&self) -> String {
        let mut rest = self.0.clone();
        let encode = |text: &str| utf8_percent_encode(text, RESERVED).to_string();
        let mut take = |key| rest.remove(key).map(|value| encode(&value));
        let login = match (take("user"), take("password")) {
            (user, Some(password)) => format!("{}:{password}@", user.unwrap_or_default()),
            (user, None) => user.map(|user| user + "@").unwrap_or_default(),
        };
        let database = take("dbname").unwrap_or_default();
        let mut servers = String::new();
        if let Some(host) = self.get("host").filter(|host| encode(host) == *host) {
            take("host");
            servers = take("port").map_or(host.to_owned(), |port| format!("{host}:{port}"));
        }
        let query: Vec<_> = rest.iter().map(|(key, value)| format!("{key}={}", encode(value))).collect();
        format!("postgres://{login}{servers}/{database}{}{}", if query.is_empty() { "" } else { "?" }, query.join("&"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn read(text: &str) -> String {
        match text.parse::<DatabaseUrl>() {
            Ok(url) => url.0.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(" "),
            Err(error) => format!("{error:#}"),
        }
    }

    #[test]
    fn both_forms_are_read_as_libpq_reads_them() {
        for (text, expected) in [
            ("postgresql://u:p%40+?#@h:1/d%20b", "dbname=d b host=h password=p@+?# port=1 user=u"),
            ("postgres://a:1,[::1],c:3/d", "dbname=d host=a,::1,c port=1,,3"),
            ("postgres:///d?host=/run/pg&user=a@b", "dbname=d host=/run/pg user=a@b"),
            ("postgres://old@h/d?user=new&ssl=true", "dbname=d host=h sslmode=require user=new"),
            (r"host = h password='it\'s a b' user=a\ b dbname=''", "host=h password=it's a b user=a b"),
        ] {
            assert_eq!(read(text), expected);
        }
    }

    #[test]
    fn an_error_names_its_cause_and_no_part_of_a_password() {
        for (text, expected) in [
            ("postgres://u:hunter2@h:port/d", "port is not a number"),
            ("postgres://u:a/hunter2@h/d", "as %40 or %2F"),
            ("postgres://u:a@hunter2@h/d", "as %40 or %2F"),
            ("postgres://h/d?password=a&hunter2=b", "one of its settings is not supported"),
            ("postgres://u:hunter2@h/d?sslcrl=x", "sslcrl is not supported"),
            ("mysql://u:hunter2@h/d?a=b", "write it as postgres://"),
            ("password='hunter2", "not closed"),
            ("host=a,b,c port=1,2", "as many ports"),
        ] {
            assert!(read(text).contains(expected) && !read(text).contains("hunter2"), "{}", read(text));
        }
    }

    #[test]
    fn a_role_gets_nothing_of_the_admins() {
        let as_role = |text: &str| text.parse::<DatabaseUrl>().unwrap().as_role("r", "own").expose();
        assert_eq!(as_role("postgres://h/d?user=admin&password=hunter2"), "postgres://r:own@h/d");
        assert_eq!(as_role("postgres://admin@h/d?sslcert=c&sslkey=k"), "postgres://r:own@h/d");
        assert_eq!(as_role("postgres://admin:p@h/d?sslcert=c"), "postgres://r:own@h/d?sslcert=c");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn what_is_written_is_read_back(
            texts in prop::collection::btree_map(prop::sample::select(&PASSED_ON[..]), "[ -~é\n]{1,8}", 1..5),
            host in "[a-c/:%,]{1,6}",
        ) {
            let mut url = DatabaseUrl(texts.into_iter().map(|(key, value)| (key.to_owned(), value)).collect());
            url.set("host", host);
            prop_assert!(url.expose().parse::<DatabaseUrl>().unwrap() == url, "{}", url.expose());
        }

        #[test]
        fn no_text_panics(text in "(postgres://)?[a-c:/@?&=,%'\\\\ \\[\\]é]{0,16}") {
            read(&text);
        }
    }
}
