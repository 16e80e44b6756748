//! Where the services will listen, once the user's own settings have gone on top of a stack's.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::ensure;
use outrigger_identity::PeerRole;
use outrigger_runtime::config::{self, Connections, Listen, WebListen};
use serde::Deserialize;

use crate::deployment::{Deployment, Ports, Site};

#[derive(Deserialize)]
struct Listeners {
    grpc: Listen,
    admin: Listen,
    web: Option<WebListen>,
    gateway: Option<WebListen>,
    #[serde(default)]
    connections: Connections,
}

/// Nothing if they cannot be read. The service then fails to start, and says why.
fn in_effect(deployment: &Deployment, index: usize) -> Option<Listeners> {
    let service = PeerRole::SERVICES[index];
    let file = deployment.of(service, "config.toml");
    config::load(service.as_str(), &config::service_defaults(index as u8), Some(&file)).ok()
}

/// Where each service has its probes, in the order of [`PeerRole::SERVICES`].
pub fn probe_addresses(deployment: &Deployment, ports: Ports) -> [SocketAddr; 4] {
    std::array::from_fn(|index| match in_effect(deployment, index) {
        Some(listeners) => listeners.admin.listen,
        None => SocketAddr::from((Ipv4Addr::LOCALHOST, ports.admin[index])),
    })
}

/// Refuses a setting that takes a listener from where the other processes look for it.
pub fn check_listeners(deployment: &Deployment, site: &Site) -> anyhow::Result<()> {
    let is_routed = site.shared_port.is_some();
    for (index, service) in PeerRole::SERVICES.into_iter().enumerate() {
        let Some(Listeners { grpc, admin, web, gateway, connections }) = in_effect(deployment, index) else { continue };
        let remove = |key: &str| {
            let variable = format!("{service}__{key}").replace('-', "_").replace('.', "__").to_uppercase();
            let file = if is_routed { format!("it from {service}/config.toml, or ") } else { String::new() };
            format!("remove {file}the variable OUTRIGGER_{variable}")
        };
        ensure!(admin.listen.port() != 0, "admin.listen of {service} has port 0, which cannot be probed; name a port");
        let mut dialled = vec![("grpc.listen", grpc.listen, site.ports.grpc[index])];
        if is_routed {
            let handoff_dir = connections.handoff_dir.and_then(|dir| dir.relative().canonicalize().ok());
            ensure!(
                handoff_dir == deployment.path("sockets").join(service.as_str()).canonicalize().ok(),
                "connections.handoff_dir of {service} is not where the router looks; {}",
                remove("connections.handoff_dir")
            );
        } else {
            dialled.extend(web.map(|web| ("web.listen", web.listen, site.ports.web)));
            dialled.extend(gateway.map(|gateway| ("gateway.listen", gateway.listen, site.ports.gateway)));
        }
        for (key, address, port) in dialled {
            ensure!(
                address.port() == port && (address.ip().is_unspecified() || address.ip() == Ipv4Addr::LOCALHOST),
                "{key} of {service} is {address}, but the other processes look for it at 127.0.0.1:{port}; {}",
                remove(key)
            );
        }
    }
    Ok(())
}
