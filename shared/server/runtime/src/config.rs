//! Settings: defaults, then a TOML file, then variables such as `OUTRIGGER_CONTROL__DATABASE__URL`.

use std::{net::SocketAddr, path::Path};

use anyhow::{anyhow, bail};

use figment::{
    Figment,
    error::Kind,
    providers::{Env, Format, Toml},
    value::magic::RelativePathBuf,
};
use outrigger_identity::files;
pub use outrigger_model::Duration;
use outrigger_model::unknown_name;
pub use outrigger_telemetry::Log;
use schemars::JsonSchema;
use serde::{Deserialize, de::DeserializeOwned};

// Not a doc comment, which the reference would repeat for each key: a path that is relative to the file that gives it.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct File(#[schemars(with = "String")] RelativePathBuf);

impl File {
    pub fn relative(&self) -> std::path::PathBuf {
        self.0.relative()
    }
}

/// figment would read the file itself, and only as UTF-8.
struct TomlFile<'a> {
    path: &'a Path,
    text: String,
}

/// The key by which a file names another, whose settings it then overrides.
const INCLUDE: &str = "include";

impl<'a> TomlFile<'a> {
    fn read(path: &'a Path) -> std::io::Result<Self> {
        Ok(Self { path, text: files::read(path)? })
    }

    fn included(&self) -> Option<std::path::PathBuf> {
        let name: String = Figment::from(Toml::string(&self.text)).extract_inner(INCLUDE).ok()?;
        Some(self.path.with_file_name("").join(name))
    }
}

impl figment::Provider for TomlFile<'_> {
    fn metadata(&self) -> figment::Metadata {
        Toml::file_exact(self.path).metadata()
    }

    fn data(&self) -> figment::Result<figment::value::Map<figment::Profile, figment::value::Dict>> {
        let mut data = Toml::string(&self.text).data()?;
        data.values_mut().for_each(|settings| settings.retain(|key, value| key != INCLUDE || value.as_str().is_none()));
        Ok(data)
    }
}

/// Whether a variable has a program's name, but not the `__` after it that would make it a setting.
fn is_misspelt(variable: &str, prefix: &str) -> bool {
    let variable = variable.to_uppercase();
    let Some(rest) = variable.strip_prefix(prefix.trim_end_matches('_')) else { return false };
    // Kubernetes makes these for each Service, whose name may go on after the program's.
    let is_of_service = rest.ends_with("_SERVICE_HOST") || rest.split('_').any(|word| word == "PORT");
    // With one word, as in `OUTRIGGER_CONTROL_URL`, it names no section and key, and is some script's own.
    rest.strip_prefix('_').is_some_and(|words| !words.starts_with('_') && words.contains('_')) && !is_of_service
}

/// Reads the settings of the program called `name`. `defaults` is TOML.
pub fn load<C: DeserializeOwned>(name: &str, defaults: &str, file: Option<&Path>) -> anyhow::Result<C> {
    let mut figment = Figment::from(Toml::string(defaults));
    if let Some(file) = file {
        let file = TomlFile::read(file)?;
        if let Some(included) = file.included() {
            figment = figment.merge(TomlFile::read(&included)?);
        }
        figment = figment.merge(file);
    }
    let prefix = format!("OUTRIGGER_{}__", name.to_uppercase().replace('-', "_"));
    let mut variables = std::env::vars_os().filter_map(|(variable, _)| variable.into_string().ok());
    if let Some(variable) = variables.find(|variable| is_misspelt(variable, &prefix)) {
        bail!(
            "{variable}: unknown setting; write it as {prefix}SECTION__KEY, with two underscores each time, or unset it"
        );
    }
    figment.merge(Env::prefixed(&prefix).split("__")).extract().map_err(|error| {
        let (key, mut source) = (error.path.join("."), String::new());
        match error.metadata.as_ref().map(|metadata| (metadata.source.as_ref(), &metadata.name)) {
            Some((Some(figment::Source::File(path)), _)) => source = format!("{}: ", path.display()),
            Some((_, origin)) if origin.contains("environment") => {
                source = format!("{prefix}{}: ", error.path.join("__").to_uppercase())
            }
            _ => {}
        }
        match error.kind {
            Kind::UnknownField(field, known) => anyhow!("{source}{key}: {}", unknown_name("setting", &field, known)),
            Kind::MissingField(field) => {
                let key = if key.is_empty() { field.into_owned() } else { format!("{key}.{field}") };
                anyhow!(
                    "the setting {key} is missing; give it with --config FILE or as {prefix}{}",
                    key.replace('.', "__").to_uppercase()
                )
            }
            // A syntax error quotes its line, which may hold a secret.
            other => {
                let text = other.to_string();
                let lines: Vec<_> = text.lines().filter(|line| !line.contains(" |")).collect();
                anyhow!("{source}{key}{}{}", if key.is_empty() { "" } else { ": " }, lines.join(": "))
            }
        }
    })
}

/// A secret setting, which is given either as `KEY` or as `KEY_file`. The file wins only if the key is not set.
pub fn secret(key: &str, value: Option<&str>, file: Option<&File>) -> anyhow::Result<String> {
    match (value, file) {
        (Some(value), _) => Ok(value.to_owned()),
        (None, Some(file)) => Ok(files::read(&file.relative())?.trim().to_owned()),
        (None, None) => bail!("the setting {key} is missing; give it, or {key}_file"),
    }
}

/// The defaults of the sections that every service has, for one whose ports end in `digit`.
pub fn service_defaults(digit: u8) -> String {
    format!("grpc.listen = '0.0.0.0:740{digit}'\nadmin.listen = '127.0.0.1:749{digit}'\n")
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Listen {
    pub listen: SocketAddr,
}

/// A listener for HTTP, which speaks TLS if it is given a certificate.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WebListen {
    pub listen: SocketAddr,
    /// With this and the key, it speaks TLS.
    pub certificate: Option<File>,
    pub key: Option<File>,
}

/// A service's certificate, and whom it trusts. All four files reload while it runs.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    /// Its own. It and the key may be one file.
    pub certificate: File,
    pub key: File,
    /// The CA bundle of the services.
    pub services_ca: File,
    /// The CA bundle of the machines.
    pub machines_ca: File,
}

/// Another service.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Upstream {
    /// `HOST:PORT`.
    pub address: String,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Stop {
    /// How long calls in flight have to finish.
    pub drain_timeout: Duration,
}

impl Default for Stop {
    fn default() -> Self {
        Self { drain_timeout: Duration::from_secs(20) }
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Connections {
    /// One that has answered nothing for this long counts as dead: 1s to 1h. It is pinged after half of that.
    pub timeout: Duration,
    /// The most that it holds at once. It also keeps 256 of its open files for itself.
    pub limit: usize,
    /// The addresses or networks of the load balancers that name each caller by the PROXY protocol, version 1 or 2.
    pub proxies: Vec<Network>,
    /// Where the listeners also take connections from the router of `outrigger server`, which sets this.
    pub handoff_dir: Option<File>,
}

impl Default for Connections {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(outrigger_dial::Timeouts::USUAL.as_secs()),
            limit: 65_536,
            proxies: Vec::new(),
            handoff_dir: None,
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub struct Network(pub ipnet::IpNet);

impl TryFrom<String> for Network {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.parse().or_else(|_| text.parse::<std::net::IpAddr>().map(ipnet::IpNet::from)) {
            Ok(network) if network.prefix_len() > 0 => Ok(Self(network)),
            Ok(_) => Err(format!("{text} would let anyone say whom they call for; name the balancers alone")),
            Err(_) => Err(format!("{text:?} is not an address, or a network such as 10.0.0.0/24")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Settings {
        grpc: Listen,
        admin: Listen,
    }

    fn read(text: &str) -> Result<Settings, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        load("example", &service_defaults(1), Some(file.path())).map_err(|error| error.to_string())
    }

    #[test]
    fn a_file_overrides_the_defaults() {
        let settings = read("\u{feff}[grpc]\r\n\r\nlisten = '127.0.0.1:9'\r\n").unwrap();
        assert_eq!((settings.grpc.listen.port(), settings.admin.listen.port()), (9, 7491));
    }

    #[test]
    fn a_file_overrides_the_one_that_it_includes() {
        let included = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&included, "grpc.listen = '127.0.0.1:1'\nadmin.listen = '127.0.0.1:2'").unwrap();
        let name = included.path().file_name().unwrap();
        let settings = read(&format!("include = {name:?}\ngrpc.listen = '127.0.0.1:3'")).unwrap();
        assert_eq!((settings.grpc.listen.port(), settings.admin.listen.port()), (3, 2));
    }

    #[test]
    fn an_unknown_key_is_named() {
        let error = read("[grpc]\nlisen = 'x'").unwrap_err();
        assert!(error.ends_with("grpc.lisen: unknown setting \"lisen\"; did you mean \"listen\"?"), "{error}");
    }

    #[test]
    fn a_variable_with_single_underscores_is_misspelt_unless_kubernetes_makes_it() {
        let check = |rest: &str| is_misspelt(&format!("OUTRIGGER_NODE_EDGE{rest}"), "OUTRIGGER_NODE_EDGE__");
        for rest in ["_LOG_LEVEL", "_LOG__LEVEL", "_PROVIDER_PORTS_RANGE"] {
            assert!(check(rest), "{rest}");
        }
        let of_services =
            ["_PORT", "_PORT_7402_TCP_ADDR", "_SERVICE_HOST", "_SERVICE_PORT_GRPC", "_PEERS_SERVICE_HOST"];
        for rest in ["", "S_X", "_URL", "__LOG__LEVEL"].into_iter().chain(of_services) {
            assert!(!check(rest), "{rest}");
        }
    }

    #[test]
    fn a_syntax_error_does_not_quote_its_line() {
        let error = read("url = 'postgres://u:hunter2@h").unwrap_err();
        assert!(error.contains("line 1") && !error.contains("hunter2"), "{error}");
    }
}
