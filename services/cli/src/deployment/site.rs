//! Where a deployment is: its ports, its names, and the router that lets them share a port.

use std::net::IpAddr;

use outrigger_client::Endpoints;
use outrigger_identity::PeerRole;
use serde::{Deserialize, Serialize};

/// `grpc` and `admin` are in the order of [`PeerRole::SERVICES`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Ports {
    pub grpc: [u16; 4],
    pub admin: [u16; 4],
    pub web: u16,
    pub gateway: u16,
}

impl Ports {
    pub const USUAL: Self =
        Self { grpc: [7400, 7401, 7402, 7403], admin: [7490, 7491, 7492, 7493], web: 7480, gateway: 7481 };
}

pub struct Site {
    /// How the world names it.
    pub host: String,
    /// If given, each listener has a name of its own below `host`, and a router on this port tells them apart.
    pub shared_port: Option<u16>,
    pub listen: IpAddr,
    pub ports: Ports,
    /// The file that holds the certificate and the key of the web, and that of the gateway. Without one, no TLS.
    pub https: [Option<&'static str>; 2],
}

impl Site {
    /// The name and the own port of each service, then of the web and of the gateway.
    fn listeners(&self) -> [(String, u16); 6] {
        let [control, ingress, edge, watch] = PeerRole::SERVICES.map(|role| format!("{role}."));
        let Ports { grpc, web, gateway, .. } = self.ports;
        [
            (control, grpc[0]),
            (ingress, grpc[1]),
            (edge, grpc[2]),
            (watch, grpc[3]),
            (String::new(), web),
            ("gateway.".into(), gateway),
        ]
        .map(|(prefix, port)| (if self.shared_port.is_some() { prefix + &self.host } else { self.host.clone() }, port))
    }

    pub fn endpoints(&self) -> Endpoints {
        let [control, worker_ingress, node_edge, watch, web, gateway] =
            self.listeners().map(|(host, port)| format!("{host}:{}", self.shared_port.unwrap_or(port)));
        let url = |address: String, tls: Option<_>| match tls {
            Some(_) => format!("https://{}", address.strip_suffix(":443").unwrap_or(&address)),
            None => format!("http://{address}"),
        };
        Endpoints {
            control,
            worker_ingress,
            node_edge,
            watch,
            web: url(web, self.https[0]),
            gateway: url(gateway, self.https[1]),
        }
    }

    /// A whole nginx config. It routes by the name in the handshake, and ends no TLS, since services check certificates.
    pub fn router(&self) -> Option<String> {
        // Any other name is a provider's.
        let routes: String = self
            .listeners()
            .into_iter()
            .chain([("default".into(), self.ports.gateway)])
            .map(|(host, port)| format!("        {host} 127.0.0.1:{port};\n"))
            .collect();
        Some(include_str!("router.conf").replace("ROUTES\n", &routes).replace("PORT", &self.shared_port?.to_string()))
    }
}

/// For clap.
pub fn parse_host(text: &str) -> Result<String, &'static str> {
    let host = text.trim_end_matches('.').to_ascii_lowercase();
    let is_valid = rustls::pki_types::ServerName::try_from(&*host).is_ok() && !host.contains(':');
    if is_valid {
        Ok(host)
    } else {
        Err("give a host's name alone, like outrigger.example.com, with no scheme and no port")
    }
}

/// The names by which the world reaches a service's listeners.
pub fn hosts_of(role: PeerRole, endpoints: &Endpoints) -> Vec<String> {
    let addresses = match role {
        PeerRole::Control => vec![&endpoints.control, &endpoints.web],
        PeerRole::NodeEdge => vec![&endpoints.node_edge, &endpoints.gateway],
        PeerRole::WorkerIngress => vec![&endpoints.worker_ingress],
        PeerRole::Watch | PeerRole::Machine | PeerRole::Operator => vec![&endpoints.watch],
    };
    addresses.into_iter().filter_map(|address| Some(address.parse::<http::Uri>().ok()?.host()?.to_owned())).collect()
}

/// The domain below which each provider has a host.
pub fn provider_domain(endpoints: &Endpoints) -> Option<String> {
    outrigger_model::names::gateway_domain(endpoints.gateway.parse::<http::Uri>().ok()?.host()?).map(str::to_owned)
}
