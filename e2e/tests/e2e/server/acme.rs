//! Certificates from Pebble, the CA that Let's Encrypt makes for tests.

use std::{collections::BTreeSet, process::Command};

use nix::sys::signal::Signal;
use outrigger_e2e::{Process, own_address, send, until};
use outrigger_identity::authority::{Authority, SERVICE_LIFETIME};
use serde_json::json;

use super::{DOMAIN, Site};

/// Certificates last this long, so they are renewed after 50 s.
const LIFE_SECONDS: u32 = 75;

struct Pebble {
    address: String,
    ca: Process,
    _dns: Process,
}

impl Pebble {
    /// Every name is at 127.0.0.1, where it checks the site's port. The site's `root.pem` gets the root that it issues under.
    async fn start(site: &Site) -> Self {
        let (address, own_ca) = (own_address(), Authority::create("of Pebble's own listeners").unwrap());
        let issuer = Authority::load(&own_ca.certificate, &own_ca.key).unwrap();
        let own = issuer.issue(None, std::slice::from_ref(&address), SERVICE_LIFETIME).unwrap();
        site.write("pebble-ca.pem", own_ca.certificate);
        let config = json!({"pebble": {
            "listenAddress": format!("{address}:14000"),
            "managementListenAddress": format!("{address}:15000"),
            "certificate": site.write("pebble.pem", own.certificate),
            "privateKey": site.write("pebble.key", own.key),
            "tlsPort": site.port,
            "certificateValidityPeriod": LIFE_SECONDS,
        }});
        let flags =
            format!("-defaultIPv6= -http01= -https01= -tlsalpn01= -dns01={address}:18053 -management={address}:18055");
        let dns = Process::start(Command::new("pebble-challtestsrv").args(flags.split(' ')));
        let mut ca = Command::new("pebble");
        ca.args(["-config", &site.write("pebble.json", config.to_string()), "-dnsserver", &format!("{address}:18053")]);
        let ca = Process::start(ca.envs([
            ("PEBBLE_VA_NOSLEEP", "1"),
            ("PEBBLE_AUTHZREUSE", "0"),
            ("PEBBLE_WFE_NONCEREJECT", "0"),
        ]));
        let root = ["-o", &site.path("root.pem"), &format!("https://{address}:15000/roots/0")];
        until("Pebble answers", async || site.curl("pebble-ca.pem", &root).await.code == Some(0)).await;
        Self { address, ca, _dns: dns }
    }

    async fn point_elsewhere(&self, name: &str) {
        let record = json!({"host": name, "addresses": [own_address()]}).to_string();
        let add =
            async || send(http::Request::post(format!("http://{}:18055/add-a", self.address)), record.clone()).await;
        until("its DNS answers", async || add().await.is_ok()).await;
    }
}

#[tokio::test]
async fn certificates_come_for_names_that_exist_and_renew_with_no_failed_request() {
    let site = Site::on(32_103);
    let mut pebble = Pebble::start(&site).await;
    pebble.point_elsewhere(&format!("astray.{DOMAIN}")).await;
    let mut command = site.server();
    command.args([
        "--acme-email",
        "ops@example.com",
        "--acme-directory",
        &format!("https://{}:14000/dir", pebble.address),
    ]);
    let mut server = Site::start(&mut command).await;
    server.printed("its own certificate is from an unknown CA").await;
    server.stop(Signal::SIGTERM).await.ok();
    site.write("server/environment", format!("SSL_CERT_FILE=\"{}\"\n", site.path("pebble-ca.pem")));
    let server = Site::start(command.env_remove("SSL_CERT_FILE")).await;

    let (_agent, origins) = (site.agent().await, [site.provider("astray").await, site.provider("app").await]);
    let spec = format!("url: '{}', public: true, hosts: [shop.example], placement: {{machine: first}}", origins[1].url);
    site.cli(&["apply", "-f", &site.write("shop.yaml", crate::manifest("Provider", "name: shop", &spec))]).await.ok();
    let own_host = format!("https://shop.example:{}/", site.port);
    let ask = ["--connect-to", "::127.0.0.1:", &own_host];
    until("a provider's own host has one", async || site.curl("root.pem", &ask).await.code == Some(0)).await;
    let urls = [site.url("", "/"), site.url("gateway.", "/p/app/"), site.url("app.", "/")];
    for url in &urls {
        until("a browser would trust it", async || site.curl("root.pem", &[url]).await.code == Some(0)).await;
    }
    // The CLI does not know Pebble's root. It gets through to the gateway all the same, but kubectl would not.
    let tunnel = format!("url: '{}', placement: {{machine: first}}", origins[1].url.replace("http:", "tcp:"));
    site.cli(&["apply", "-f", &site.write("raw.yaml", crate::manifest("Provider", "name: raw", &tunnel))]).await.ok();
    let request = site.write("request", "GET /absent HTTP/1.0\r\n\r\n");
    until("a tunnel opens", async || {
        let mut forward = site.command(&["forward", "provider/raw", "--stdio"]);
        let forwarded = super::finish(forward.stdin(std::fs::File::open(&request).unwrap())).await;
        assert!(!forwarded.stderr.contains("certificate"), "{}", forwarded.stderr);
        forwarded.code == Some(0)
    })
    .await;
    site.cli(&["kubeconfig"]).await.failed(1, "SSL_CERT_FILE");

    let refusal = format!("point astray.{DOMAIN} at this server");
    until("status names the refusal", async || site.cli(&["status"]).await.ok().contains(&refusal)).await;
    site.curl("root.pem", &[&site.url("unknown.", "/")]).await.failed(60, "certificate");
    assert!(!pebble.ca.stdout().contains("unknown."));

    // Each round is a new connection to each name, and several requests on it.
    let mut serials: [BTreeSet<String>; 3] = Default::default();
    until("each is renewed", async || {
        for (url, seen) in urls.iter().zip(&mut serials) {
            let said = site.curl("root.pem", &["-w", "%{certs}", url, url, url]).await.ok();
            seen.insert(said.split_once("Serial Number").unwrap().1.lines().next().unwrap().to_owned());
        }
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        serials.iter().all(|seen| seen.len() > 1)
    })
    .await;

    assert!(!server.stderr().contains("unknown CA"), "{}", server.stderr());

    pebble.ca.stop(Signal::SIGKILL).await;
    let edge = outrigger_e2e::processes_with(&site.path("server/node-edge/config.toml"));
    outrigger_e2e::signal(edge[0], Signal::SIGKILL);
    until("an edge that starts with no CA has them", async || site.curl("root.pem", &[&urls[2]]).await.code == Some(0))
        .await;
}
