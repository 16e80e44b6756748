//! What a request is for, by its host and its path.

use http::{StatusCode, Uri};
use outrigger_model::{DEFAULT_PROJECT, kubernetes::FLEET, names::quoted};

use super::{endpoints::is_for_models, refusal::Refusal};

#[derive(Debug, PartialEq, Eq)]
pub enum Route {
    Provider(ToProvider),
    /// Those that name a model.
    Models,
    Port {
        machine: String,
        /// Absent for the agent's own SSH server.
        port: Option<u16>,
    },
    Kubernetes(ToKubernetes),
}

/// Each has the rest of the path, and the query, as they were sent.
#[derive(Debug, PartialEq, Eq)]
pub enum ToKubernetes {
    Cluster {
        name: String,
        target: String,
    },
    Fleet {
        target: String,
    },
    /// From a client that leaves out its server's path, as `kubectl proxy` does. Its token is for only one.
    AsToken {
        target: String,
    },
    Unknown,
}

#[derive(Debug, PartialEq, Eq)]
pub struct ToProvider {
    pub project: String,
    pub provider: String,
    /// One of its further hosts, if the request came to that.
    pub host: Option<String>,
    /// The part of the path that chose it. Empty if the host did.
    pub prefix: String,
    /// The rest of the path, and the query, as they were sent.
    pub target: String,
}

impl Route {
    /// On a provider's own host, every path is that provider's. `domain` starts with a dot. `claimant` gives the project and the
    /// provider that have a further host.
    pub fn of(
        host: &str,
        domain: Option<&str>,
        claimant: impl Fn(&str) -> Option<(String, String)>,
        uri: &Uri,
    ) -> Option<Self> {
        let whole = uri.path_and_query().map(|whole| whole.as_str()).filter(|whole| whole.starts_with('/'))?;
        let host = host.split(':').next().unwrap_or_default().trim_end_matches('.').to_ascii_lowercase();
        let label = domain.and_then(|domain| host.strip_suffix(domain));
        if let Some(name) = label.filter(|label| !label.contains('.') && *label != "gateway") {
            return Some(ToProvider::named(name, "", whole));
        } else if let Some((project, provider)) = claimant(&host).filter(|_| label.is_none()) {
            return Some(Self::Provider(ToProvider {
                project,
                provider,
                host: Some(host),
                prefix: String::new(),
                target: whole.into(),
            }));
        } else if is_for_models(uri.path()) {
            return Some(Self::Models);
        } else if ["api", "apis", "openapi", "version"].contains(&uri.path()[1..].split('/').next()?) {
            return Some(Self::Kubernetes(ToKubernetes::AsToken { target: whole.into() }));
        }
        let (first, rest) = uri.path()[1..].split_once('/')?;
        match (first, rest.split('/').next()?) {
            ("p", name) if !name.is_empty() => {
                let (prefix, rest) = whole.split_at("/p/".len() + name.len());
                Some(ToProvider::named(name, prefix, rest))
            }
            ("m", machine) => {
                let port = Some(rest.split_once('/')?.1).filter(|port| *port != "ssh").map(str::parse);
                Some(Self::Port { machine: machine.to_owned(), port: port.transpose().ok()? })
            }
            ("k8s", _) => Some(Self::Kubernetes(match rest.split('/').collect::<Vec<_>>()[..] {
                ["clusters", name, ..] if !name.is_empty() => ToKubernetes::Cluster {
                    name: name.to_owned(),
                    target: as_target(&whole["/k8s/clusters/".len() + name.len()..]),
                },
                [FLEET, ..] => ToKubernetes::Fleet { target: as_target(&whole["/k8s/".len() + FLEET.len()..]) },
                _ => ToKubernetes::Unknown,
            })),
            _ => None,
        }
    }
}

fn as_target(rest: &str) -> String {
    if rest.starts_with('/') { rest.to_owned() } else { format!("/{rest}") }
}

impl ToProvider {
    /// Reads `NAME`, or `NAME--PROJECT`.
    fn named(name: &str, prefix: &str, rest: &str) -> Route {
        let (provider, project) = name.split_once("--").unwrap_or((name, DEFAULT_PROJECT));
        Route::Provider(Self {
            project: project.to_owned(),
            provider: provider.to_owned(),
            host: None,
            prefix: prefix.to_owned(),
            target: as_target(rest),
        })
    }

    pub fn has_own_host(&self) -> bool {
        self.prefix.is_empty()
    }

    pub fn unknown(&self) -> Refusal {
        Refusal::new(
            StatusCode::NOT_FOUND,
            format!("this token has no provider {} in project {}", quoted(&self.provider), quoted(&self.project)),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_host_goes_first_and_the_rest_of_the_path_passes_as_it_was_sent() {
        for (host, uri, expected) in [
            ("example.com", "/p/web/a%2Fb//c?x=1&y=%20", "default web /a%2Fb//c?x=1&y=%20"),
            ("gateway.example.com", "/p/web--shop", "shop web /"),
            ("a.b.example.com", "/p/web?x=/", "default web /?x=/"),
            ("Web--Shop.EXAMPLE.com.:443", "/p/other/?a", "shop web /p/other/?a"),
            ("web.example.com", "/v1/models", "default web /v1/models"),
            ("webexample.com", "/v1/models/a/b?x", "models"),
            ("API.example.org.:443", "/v1/models?x", "shop api /v1/models?x"),
            ("[::1]:7481", "/m/box/22", "box:Some(22)"),
            ("", "/m/box/ssh", "box:None"),
            ("", "/k8s/clusters/berlin/api/v1/a%2Fb?watch=1", "berlin /api/v1/a%2Fb?watch=1"),
            ("", "/k8s/clusters/fleet?x=/", "fleet /?x=/"),
            ("", "/k8s/fleet/apis", "the fleet /apis"),
            ("", "/k8s/fleets/apis", "unknown"),
            ("", "/apis?x", "its token's /apis?x"),
            ("", "/m/box/70000", ""),
            ("", "/p/", ""),
            ("", "/web/", ""),
            ("web.example.com", "*", ""),
        ] {
            let claimant = |host: &str| (host == "api.example.org").then(|| ("shop".into(), "api".into()));
            let found = match Route::of(host, Some(".example.com"), claimant, &uri.parse().unwrap()) {
                Some(Route::Provider(route)) => format!("{} {} {}", route.project, route.provider, route.target),
                Some(Route::Models) => "models".into(),
                Some(Route::Port { machine, port }) => format!("{machine}:{port:?}"),
                Some(Route::Kubernetes(ToKubernetes::Cluster { name, target })) => format!("{name} {target}"),
                Some(Route::Kubernetes(ToKubernetes::Fleet { target })) => format!("the fleet {target}"),
                Some(Route::Kubernetes(ToKubernetes::AsToken { target })) => format!("its token's {target}"),
                Some(Route::Kubernetes(ToKubernetes::Unknown)) => "unknown".into(),
                None => String::new(),
            };
            assert_eq!(found, expected, "{host} {uri}");
        }
    }
}
