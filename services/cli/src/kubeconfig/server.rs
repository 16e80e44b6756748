//! How Kubernetes's clients reach the gateway, and what they trust there.

use std::sync::Arc;

use anyhow::Context;
use outrigger_client::{Client, Config};
use outrigger_dial::{Route, bare, secure, within_timeout};
use outrigger_identity::tls;
use serde_json::{Value, json};
use url::Url;

/// The gateway, always over TLS: kubectl sends no token without that.
pub struct Server {
    host: String,
    port: u16,
    prefix: String,
    /// A client trusts either this or its system's CAs, and never both.
    ca: Option<String>,
    tls_name: Option<String>,
}

impl Server {
    pub async fn find(client: &Client) -> anyhow::Result<Self> {
        let (gateway, config) = (crate::commands::gateway(client)?, client.config());
        let mut server = Self::under_own_ca(&gateway, config)?;
        if gateway.scheme() == "https" && server.handshake(tls::roots(&config.ca)?).await.is_err() {
            server.handshake(tls::system_roots()).await.with_context(|| {
                format!("cannot connect to the gateway at {gateway}, under Outrigger's CA or under this system's")
            })?;
            server.ca = None;
        }
        Ok(server)
    }

    fn under_own_ca(gateway: &Url, config: &Config) -> anyhow::Result<Self> {
        let address = gateway.host_str().zip(gateway.port_or_known_default());
        let (host, port) = address.with_context(|| format!("the gateway's URL {gateway} has no host and port"))?;
        // A plain gateway takes TLS on the same port, with the edge's own certificate.
        let edge = config.endpoints.node_edge.parse::<http::Uri>().ok();
        let tls_name = edge.as_ref().and_then(http::Uri::host);
        let tls_name = tls_name.filter(|name| gateway.scheme() == "http" && *name != host);
        Ok(Self {
            host: host.to_owned(),
            port,
            prefix: gateway.path().trim_end_matches('/').to_owned(),
            ca: Some(config.ca.clone()),
            tls_name: tls_name.map(|name| bare(name).to_owned()),
        })
    }

    async fn handshake(&self, roots: Arc<rustls::RootCertStore>) -> anyhow::Result<()> {
        let url: http::Uri = format!("https://{}", self.address()).parse()?;
        let tls = Arc::new(tls::web_client(roots)?);
        let connect = async { secure(Route::Environment.connect_to(&url).await?, &self.host, tls).await };
        within_timeout(connect).await.map_err(crate::gateway::advised)?;
        Ok(())
    }

    pub fn address(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    /// A kubeconfig's `cluster`, for the API below this path.
    pub fn entry(&self, path: &str) -> Value {
        let mut entry = json!({"server": format!("https://{}{}{path}", self.address(), self.prefix)});
        if let Some(ca) = &self.ca {
            let pem = outrigger_text::unmarked(ca);
            entry["certificate-authority-data"] = data_encoding::BASE64.encode(pem.as_bytes()).into();
        }
        if let Some(name) = &self.tls_name {
            entry["tls-server-name"] = name.as_str().into();
        }
        entry
    }
}

#[cfg(test)]
mod tests {
    use outrigger_client::Endpoints;

    use super::*;

    #[test]
    fn a_plain_gateway_is_reached_over_tls_on_its_own_port_by_the_name_of_the_edge() {
        for (gateway, edge, server, tls_name) in [
            ("http://127.0.0.1:7481", "127.0.0.1:7472", "https://127.0.0.1:7481/k8s/fleet", None),
            ("http://gateway.test/", "edge.test:443", "https://gateway.test:80/k8s/fleet", Some("edge.test")),
            ("http://localhost:1", "[::1]:2", "https://localhost:1/k8s/fleet", Some("::1")),
            ("https://gateway.test", "edge.test:443", "https://gateway.test:443/k8s/fleet", None),
        ] {
            let config = Config::new(Endpoints { node_edge: edge.into(), ..Endpoints::default() }, "ca", "token");
            let entry = Server::under_own_ca(&gateway.parse().unwrap(), &config).unwrap().entry("/k8s/fleet");
            assert_eq!((entry["server"].as_str(), entry["tls-server-name"].as_str()), (Some(server), tls_name));
            assert_eq!(entry["certificate-authority-data"], "Y2E=");
        }
    }
}
