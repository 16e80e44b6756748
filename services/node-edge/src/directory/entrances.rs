//! The further hosts and the public ports of all projects' providers. Control gives each to one provider only.

use std::{collections::HashMap, fmt};

use super::Provider;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProviderId {
    pub project: String,
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Port {
    pub number: u16,
    pub is_udp: bool,
}

impl fmt::Display for Port {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} port {}", if self.is_udp { "UDP" } else { "TCP" }, self.number)
    }
}

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Entrances {
    pub hosts: HashMap<String, ProviderId>,
    pub ports: HashMap<Port, ProviderId>,
}

impl Entrances {
    /// Gives a project those of these providers, and no others. Says whether that changes anything.
    pub(super) fn set(&mut self, project: &str, providers: &HashMap<String, Provider>) -> bool {
        let before = self.clone();
        self.hosts.retain(|_, owner| owner.project != project);
        self.ports.retain(|_, owner| owner.project != project);
        for (name, Provider { spec, .. }) in providers {
            let owner = || ProviderId { project: project.to_owned(), name: name.clone() };
            self.hosts.extend(spec.hosts.iter().map(|host| (host.clone(), owner())));
            self.ports.extend(spec.public_port.map(|number| (Port { number, is_udp: spec.is_udp() }, owner())));
        }
        *self != before
    }
}
