//! The names that exist, which alone are ordered.

use outrigger_db::Stored;
use outrigger_model::{
    kinds::ProviderSpec,
    names::{gateway_domain, provider_label},
};
use outrigger_proto::v1::Endpoints;

pub struct Host {
    pub name: String,
    /// That of its provider, or empty.
    pub project: String,
}

pub struct Hosts {
    web: Option<String>,
    gateway: Option<String>,
    /// The names of the web and of the services, which a provider must not take.
    taken: Vec<String>,
}

/// A CA certifies no address.
fn name_in(address: &str) -> Option<String> {
    let host = address.parse::<http::Uri>().ok()?.host()?.to_ascii_lowercase();
    outrigger_dial::bare(&host).parse::<std::net::IpAddr>().is_err().then_some(host)
}

impl Hosts {
    pub fn of(Endpoints { control, worker_ingress, node_edge, watch, web, gateway }: &Endpoints) -> Self {
        let taken = [control, worker_ingress, node_edge, watch, web, gateway].into_iter().filter_map(|it| name_in(it));
        Self { web: name_in(web), gateway: name_in(gateway), taken: taken.collect() }
    }

    pub fn web(&self) -> Option<Host> {
        Some(Host { name: self.web.clone()?, project: String::new() })
    }

    /// Whether no provider may claim it.
    pub fn is_reserved(&self, host: &str) -> bool {
        let below = self.gateway.as_deref().and_then(gateway_domain).and_then(|domain| host.strip_suffix(domain));
        self.taken.iter().any(|name| name == host)
            || host.ends_with(".localhost")
            || below.is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
    }

    /// The gateway's own, and those of each provider which speaks HTTP.
    pub fn of_gateway(&self, providers: &[(String, Stored)]) -> Vec<Host> {
        let Some(gateway) = &self.gateway else { return Vec::new() };
        let hosts = |(project, provider): &(String, Stored)| {
            let spec = provider.parse_spec::<ProviderSpec>().ok().filter(ProviderSpec::is_http)?;
            let own = provider_label(project, &provider.name).zip(gateway_domain(gateway));
            let names = own.map(|(label, domain)| format!("{label}.{domain}")).into_iter().chain(spec.hosts);
            let names = names.filter(|name| !self.taken.contains(name));
            Some(names.map(|name| Host { name, project: project.clone() }).collect::<Vec<_>>())
        };
        providers
            .iter()
            .filter_map(hosts)
            .flatten()
            .chain([Host { name: gateway.clone(), project: String::new() }])
            .collect()
    }
}
