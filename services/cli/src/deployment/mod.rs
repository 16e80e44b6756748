//! A deployment's directory: the keys and the config of each service, in a folder that only it needs.

mod own_certificates;
mod site;

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use outrigger_client::{Config, Endpoints};
use outrigger_db::{DatabaseUrl, Role};
use outrigger_identity::{
    Peer, PeerRole,
    authority::{Authority, SERVICE_LIFETIME},
    files::{self, create_private_dir, read, read_or_create, write_private},
    hosts_in, random_hex,
    signing::Signer,
    tls,
    token::{FirstOwner, Peppers, Token},
};
pub use own_certificates::{OWN_FILES, OwnCertificate, OwnCertificates};
pub use site::{Ports, Site, hosts_of, parse_host};

/// Without these, the tokens, machines and secrets in the database are of no use.
pub const KEYS: [&str; 5] = [
    "control/api.pepper",
    "control/secret.key",
    "control/signing.key",
    "control/machines-ca.key",
    "worker-ingress/worker.pepper",
];
pub const PUT_IT_BACK: &str = "put it back from a backup, which `age -d FILE | tar x deployment` opens";

pub struct Deployment(pub PathBuf);

fn database_role(service: PeerRole) -> Option<Role> {
    match service {
        PeerRole::Control => Some(Role::Control),
        PeerRole::WorkerIngress => Some(Role::Ingress),
        PeerRole::Watch => Some(Role::Watch),
        PeerRole::NodeEdge | PeerRole::Machine | PeerRole::Operator => None,
    }
}

/// The names that a service's certificate has in any case.
fn usual_hosts(role: PeerRole, endpoints: &Endpoints) -> Vec<String> {
    let mut hosts = hosts_of(role, endpoints);
    hosts.extend(["localhost", "127.0.0.1", role.as_str()].map(str::to_owned));
    let providers = site::provider_domain(endpoints).filter(|_| role == PeerRole::NodeEdge);
    hosts.extend(providers.map(|domain| format!("*.{domain}")));
    hosts
}

impl Deployment {
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn of(&self, service: PeerRole, name: &str) -> PathBuf {
        self.0.join(service.as_str()).join(name)
    }

    /// `cli.toml` is written last.
    pub fn is_whole(&self) -> bool {
        self.path("cli.toml").exists()
    }

    /// The CA of the services. No service is given its key.
    pub fn authority(&self) -> anyhow::Result<Authority> {
        Authority::load(&read(&self.path("ca.pem"))?, &read(&self.path("ca.key"))?)
            .with_context(|| self.path("ca.key").display().to_string())
    }

    /// What has the CLI use this deployment, unless it would anyway.
    pub fn export_step(&self) -> anyhow::Result<Option<String>> {
        let file = self.path("cli.toml");
        let is_found = Config::find().as_ref() == Some(&file) && std::env::var_os("OUTRIGGER_CONFIG").is_none();
        Ok((!is_found).then_some(format!("export OUTRIGGER_CONFIG={}", crate::output::quoted_path(&file)?)))
    }

    /// Makes the key that signs agent programs, unless there is one, and gives control its public half. The owner may
    /// take the key itself away.
    pub fn create_release_key(&self) -> anyhow::Result<()> {
        let (key, public) = (self.path("release.key"), self.of(PeerRole::Control, "release.pub"));
        if !public.exists() {
            let signer = Signer::parse(&read_or_create(&key, || random_hex::<32>() + "\n")?)?;
            let line = |key: &bytes::Bytes| data_encoding::HEXLOWER.encode(key) + "\n";
            write_private(&public, signer.public_keys().iter().map(line).collect::<String>())?;
        }
        Ok(())
    }

    /// Makes the keys that are missing, and never replaces one. Once a deployment is whole, its tokens, machines and
    /// secrets depend on these keys, and a new one in place of a lost one would only hide the loss.
    pub fn create_keys(&self) -> anyhow::Result<()> {
        let mut needed =
            ["ca.pem", "ca.key", "control/machines-ca.pem"].iter().chain(&KEYS).map(|name| self.path(name));
        if let Some(lost) = needed.find(|file| !file.exists()).filter(|_| self.is_whole()) {
            bail!("{} is missing, so nothing was changed; {PUT_IT_BACK}", lost.display());
        }
        PeerRole::SERVICES.iter().try_for_each(|service| create_private_dir(&self.path(service.as_str())))?;
        let control = |name| self.of(PeerRole::Control, name);
        for (name, certificate, key) in [
            ("Outrigger services", self.path("ca.pem"), self.path("ca.key")),
            ("Outrigger machines", control("machines-ca.pem"), control("machines-ca.key")),
        ] {
            if !certificate.exists() {
                let ca = Authority::create(name)?;
                write_private(&key, ca.key)?;
                write_private(&certificate, ca.certificate)?;
            }
        }
        let ring = |path: PathBuf| read_or_create(&path, || random_hex::<32>() + "\n");
        ring(control("signing.key"))?;
        ring(control("secret.key"))?;
        ring(self.of(PeerRole::WorkerIngress, "worker.pepper"))?;
        ring(control("api.pepper"))?;
        self.create_release_key()?;
        if control("first-owner").exists() { Ok(()) } else { self.create_owner().map(drop) }
    }

    /// Makes an owner's token for the default project, which control accepts from its next start.
    pub fn create_owner(&self) -> anyhow::Result<FirstOwner> {
        let control = |name| self.of(PeerRole::Control, name);
        let (token, peppers) = (Token::generate(), read(&control("api.pepper"))?);
        write_private(&self.path("owner.token"), format!("{}\n", token.expose()))?;
        let owner = FirstOwner { id: token.id().to_owned(), digest: Peppers::parse(&peppers)?.digest(token.expose()) };
        write_private(&control("first-owner"), format!("{owner}\n"))?;
        Ok(owner)
    }

    /// The names that `--host` has added to the present certificates. Each has them all, so a damaged one loses none.
    pub fn added_hosts(&self, endpoints: &Endpoints) -> Vec<String> {
        let added = |role: PeerRole| {
            let chain = tls::certificates(&read(&self.of(role, "tls.pem")).ok()?).ok()?;
            let (mut hosts, usual) = (hosts_in(chain.first()?)?, usual_hosts(role, endpoints));
            hosts.retain(|host| !usual.contains(host) && !host.starts_with('*'));
            Some(hosts)
        };
        PeerRole::SERVICES.into_iter().filter_map(added).flatten().collect()
    }

    /// Gives each service both CA bundles, and a new certificate. That shares one file with its key, so that a
    /// running service never reads one without the other.
    pub fn issue_certificates(&self, endpoints: &Endpoints, more_hosts: &[String]) -> anyhow::Result<()> {
        let authority = self.authority()?;
        let (services_ca, machines_ca) =
            (read(&self.path("ca.pem"))?, read(&self.of(PeerRole::Control, "machines-ca.pem"))?);
        for role in PeerRole::SERVICES {
            let mut hosts = usual_hosts(role, endpoints);
            hosts.extend_from_slice(more_hosts);
            hosts.sort();
            hosts.dedup();
            let issued = authority.issue(Some(Peer { role, uid: uuid::Uuid::new_v4() }), &hosts, SERVICE_LIFETIME)?;
            write_private(&self.of(role, "services-ca.pem"), &services_ca)?;
            write_private(&self.of(role, "machines-ca.pem"), &machines_ca)?;
            write_private(&self.of(role, "tls.pem"), issued.certificate + &issued.key)?;
        }
        Ok(())
    }

    /// Points every role at the database that an admin's URL names.
    pub fn write_logins(&self, database: &DatabaseUrl) -> anyhow::Result<()> {
        for service in PeerRole::SERVICES {
            database_role(service)
                .map_or(Ok(()), |role| write_login(&self.of(service, "database.url"), database, role))?;
        }
        write_login(&self.path("database-owner.url"), database, Role::Owner)?;
        Ok(write_private(&self.path("database-superuser.url"), database.expose() + "\n")?)
    }

    pub fn write_configs(&self, site: &Site) -> anyhow::Result<()> {
        self.write_services(site, "config.toml", |_| String::new())?;
        self.write_cli_config(&site.endpoints())
    }

    pub fn write_cli_config(&self, endpoints: &Endpoints) -> anyhow::Result<()> {
        let text = addresses(endpoints) + "ca_file = \"ca.pem\"\ntoken_file = \"owner.token\"\n";
        Ok(write_private(&self.path("cli.toml"), text)?)
    }

    /// Writes each service's config as `file` in its folder, with `more` after it, and the config of `migrate`.
    pub fn write_services(&self, site: &Site, file: &str, more: impl Fn(PeerRole) -> String) -> anyhow::Result<()> {
        let (ports, endpoints) = (site.ports, site.endpoints());
        let listen = |port| SocketAddr::new(site.listen, port);
        let http = |name: &str, port, pem: Option<&str>| {
            let tls = pem.map(|pem| format!("certificate = \"{pem}\"\nkey = \"{pem}\"\n")).unwrap_or_default();
            format!("[{name}]\nlisten = \"{}\"\n{tls}", listen(port))
        };
        let upstream = |name: &str, port: u16| format!("[{name}]\naddress = \"127.0.0.1:{port}\"\n");
        let [control, ingress, edge, watch] = ports.grpc;
        let domain =
            site::provider_domain(&endpoints).map(|domain| format!("domain = \"{domain}\"\n")).unwrap_or_default();
        let own_sections = [
            vec![
                http("web", ports.web, site.https[0]),
                "[keys]\napi_pepper_file = \"api.pepper\"\nsigning_key_file = \"signing.key\"\nsecret_key_file = \"secret.key\"\nmachines_ca_key_file = \"machines-ca.key\"\nfirst_owner_file = \"first-owner\"\n".into(),
                format!("[advertise]\n{}", addresses(&endpoints)),
                format!("[peers]\nworker_ingress = \"127.0.0.1:{ingress}\"\nnode_edge = \"127.0.0.1:{edge}\"\nwatch = \"127.0.0.1:{watch}\"\n"),
            ],
            vec![upstream("control", control), "[keys]\nworker_pepper_file = \"worker.pepper\"\n".into()],
            vec![http("gateway", ports.gateway, site.https[1]) + &domain, upstream("control", control), upstream("watch", watch)],
            vec![upstream("control", control)],
        ];

        let mut migrate =
            "[database]\nurl_file = \"database-owner.url\"\n\n[superuser]\nurl_file = \"database-superuser.url\"\n"
                .to_owned();
        for (index, (service, own)) in PeerRole::SERVICES.into_iter().zip(own_sections).enumerate() {
            let mut sections = vec![
                format!("[grpc]\nlisten = \"{}\"\n", listen(ports.grpc[index])),
                format!("[admin]\nlisten = \"127.0.0.1:{}\"\n", ports.admin[index]),
                "[tls]\ncertificate = \"tls.pem\"\nkey = \"tls.pem\"\nservices_ca = \"services-ca.pem\"\nmachines_ca = \"machines-ca.pem\"\n".into(),
            ];
            if database_role(service).is_some() {
                sections.push("[database]\nurl_file = \"database.url\"\n".into());
                migrate += &format!("\n[roles.{service}]\nurl_file = \"{service}/database.url\"\n");
            }
            sections.extend(own);
            write_private(&self.of(service, file), sections.join("\n") + &more(service))?;
        }
        Ok(write_private(&self.path("migrate.toml"), migrate)?)
    }
}

/// The section of the edge's config.
pub fn provider_ports(range: &str, address: std::net::IpAddr) -> String {
    format!("\n[provider_ports]\nrange = \"{range}\"\naddress = \"{address}\"\n")
}

fn addresses(Endpoints { control, worker_ingress, node_edge, watch, web, gateway }: &Endpoints) -> String {
    format!(
        "control = \"{control}\"\nworker_ingress = \"{worker_ingress}\"\nnode_edge = \"{node_edge}\"\nwatch = \"{watch}\"\n\
         web = \"{web}\"\ngateway = \"{gateway}\"\n"
    )
}

pub fn read_login(file: &Path) -> anyhow::Result<DatabaseUrl> {
    files::read(file)?.parse::<DatabaseUrl>().with_context(|| file.display().to_string())
}

/// Writes the URL by which a role connects. It keeps the password that it had.
fn write_login(file: &Path, database: &DatabaseUrl, role: Role) -> anyhow::Result<()> {
    let known = read_login(file).ok().filter(|url| url.get("user") == Some(role.name()));
    let password = known.and_then(|url| url.get("password").map(str::to_owned)).unwrap_or_else(random_hex::<24>);
    Ok(write_private(file, database.as_role(role.name(), &password).expose() + "\n")?)
}

/// Reads an admin's URL, without ever quoting it.
pub fn database_url(text: &str) -> anyhow::Result<DatabaseUrl> {
    let url: DatabaseUrl = text.parse::<DatabaseUrl>().context("--database-url")?;
    ensure!(
        url.get("dbname").is_some(),
        "--database-url must name a database, as in postgres://postgres@127.0.0.1:5432/outrigger"
    );
    Ok(url)
}
