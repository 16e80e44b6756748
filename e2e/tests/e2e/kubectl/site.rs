//! A cluster that nothing can dial, and a person outside it.

use std::{fs, process::Command, time::Duration};

use data_encoding::BASE64;
use outrigger_e2e::{Finished, KubeApiServer, Process, Proxy, Stack, send, until};
use serde_json::{Value, json};
use tokio::{net::TcpStream, time::timeout};

use crate::{
    kubernetes::network::{Host, Network},
    manifest,
    roles::{ANA, binding, role},
};

pub const ANA_THERE: &str = "outrigger:ana@example.com";
/// Of the two groups that her role names, operators allow one.
const HER_GROUPS: [&str; 2] = ["developers", "system:authenticated"];

/// An API server in a network namespace with only loopback, and one way out: the proxy that leads to Outrigger.
pub struct Site {
    pub name: &'static str,
    pub api: KubeApiServer,
    pub link: Proxy,
    _relays: [Process; 2],
    _host: Host,
}

impl Site {
    /// Its RBAC lets the group `developers` work in the default namespace.
    pub async fn start(name: &'static str) -> Self {
        let (host, link) = (Network::new().await.router, Proxy::start());
        let api = KubeApiServer::start_in(&host.command("env")).await;
        assert!(host.connects("127.0.0.1", api.port()).await);
        assert!(TcpStream::connect(("127.0.0.1", api.port())).await.is_err(), "{name} can be dialled from outside");

        let socket = api.kubeconfig().with_file_name("proxy.sock").display().to_string();
        let relays = [
            (Command::new("socat"), format!("UNIX-LISTEN:{socket},fork"), format!("TCP:{},nodelay", link.address)),
            (host.command("socat"), "TCP-LISTEN:3128,bind=127.0.0.1,nodelay,fork".into(), format!("UNIX:{socket}")),
        ];
        let relays = relays.map(|(mut socat, listen, to)| Process::start(socat.args([listen, to])));
        until("the relays listen", async || fs::exists(&socket).unwrap() && host.connects("127.0.0.1", 3128).await)
            .await;

        let site = Self { name, api, link, _relays: relays, _host: host };
        let resources = "configmaps,secrets,pods,pods/exec,pods/attach,pods/portforward";
        site.admin(&format!("create role developers --verb=* --resource={resources}")).await;
        site.admin("create rolebinding developers --role=developers --group=developers").await;
        site
    }

    /// The kubectl of an administrator who is on site.
    pub async fn admin(&self, line: &str) -> String {
        crate::mirror::kubectl(&self.api, line).await
    }

    /// Applies what `operator manifests --kubectl` prints.
    pub async fn join(&self, stack: &Stack) {
        let (name, api) = (self.name, &self.api);
        let cluster =
            manifest("Cluster", &format!("name: {name}"), "mirror: [{apiVersion: apps/v1, kind: Deployment}]");
        stack.apply(&cluster).await.ok();
        let manifests =
            stack.cli(&["operator", "manifests", "--cluster", name, "--kubectl", "developers,readers"]).await;
        let manifests = stack.write(&format!("{name}.yaml"), manifests.ok());
        api.kubectl(&["apply", "--validate=strict", "--warnings-as-errors", "-f", &manifests]).await.ok();

        let secret =
            api.call("GET", "/api/v1/namespaces/outrigger-system/secrets/outrigger-operator", &Value::Null).await;
        let config = BASE64.decode(secret["data"]["config.toml"].as_str().unwrap().as_bytes()).unwrap();
        fs::write(self.file("config.toml"), config).unwrap();
        let mut kubeconfig = self.admin_kubeconfig();
        let token = self.admin("-n outrigger-system create token outrigger-operator").await;
        kubeconfig["users"][0]["user"]["token"] = token.trim().into();
        fs::write(self.file("operator"), kubeconfig.to_string()).unwrap();
    }

    /// A path in the API server's directory.
    pub fn file(&self, name: &str) -> String {
        self.api.kubeconfig().with_file_name(name).display().to_string()
    }

    pub fn admin_kubeconfig(&self) -> Value {
        serde_json::from_slice(&fs::read(self.api.kubeconfig()).unwrap()).unwrap()
    }

    /// The operator's, as the manifests have it.
    pub async fn container(&self) -> Value {
        let path = "/apis/apps/v1/namespaces/outrigger-system/deployments/outrigger-operator";
        self.api.call("GET", path, &Value::Null).await["spec"]["template"]["spec"]["containers"][0].take()
    }

    /// With no arguments, and the administrator's kubeconfig.
    pub fn bare_operator(&self) -> Command {
        let mut command = self.api.command("outrigger-operator");
        command.env("OUTRIGGER_CONFIG", self.file("config.toml")).env("HTTPS_PROXY", "http://127.0.0.1:3128");
        command
    }

    /// With only what its pod would have.
    pub async fn operator(&self) -> Process {
        let (container, mut command) = (self.container().await, self.bare_operator());
        command.args(container["args"].as_array().unwrap().iter().map(|word| word.as_str().unwrap()));
        for variable in container["env"].as_array().unwrap().iter().filter(|it| it["name"] != "OUTRIGGER_CONFIG") {
            command.env(variable["name"].as_str().unwrap(), variable["value"].as_str().unwrap());
        }
        Process::start(command.env("KUBECONFIG", self.file("operator")))
    }

    /// Waits until the gateway gives an owner this status for the cluster, with this in the body.
    pub async fn answers(&self, stack: &Stack, status: u16, saying: &str) {
        let token = stack.client.token_for(&format!("cluster/{}", self.name)).await.unwrap().0;
        until(&format!("{} answers {status} and {saying:?}", self.name), async || {
            let (code, body) = version(stack, self.name, &[("authorization", &format!("Bearer {token}"))]).await;
            code == status && body.to_string().contains(saying)
        })
        .await;
    }
}

/// Asks the gateway for a cluster's version. It must not wait for a cluster that is away, and an error must be a Status.
pub async fn version(stack: &Stack, cluster: &str, headers: &[(&str, &str)]) -> (u16, Value) {
    let request = http::Request::get(format!("{}/k8s/clusters/{cluster}/version", stack.fact("/gateway")));
    let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
    let reply = timeout(Duration::from_secs(10), send(request, "")).await.expect("an answer at once").unwrap();
    let (code, body) = (reply.status.as_u16(), serde_json::from_slice::<Value>(&reply.body).unwrap_or_default());
    assert!(code == 200 || (body["kind"] == "Status" && body["code"] == code), "{code}: {}", reply.text());
    (code, body)
}

/// The user that a SelfSubjectReview shows, with its groups in order.
pub fn reviewed(review: &Value) -> Value {
    let mut user = review["status"]["userInfo"].clone();
    user["groups"].as_array_mut().unwrap().sort_by_key(Value::to_string);
    user
}

pub fn ana_there() -> Value {
    json!({"username": ANA_THERE, "groups": HER_GROUPS})
}

/// Someone with a token, and the kubeconfig that `outrigger` prints for it.
pub struct Person<'a> {
    stack: &'a Stack,
    pub token: String,
    pub token_id: String,
}

impl<'a> Person<'a> {
    pub async fn ana(stack: &'a Stack) -> Self {
        let rule = r#"{verbs: [get, kubectl], kinds: [clusters], kubernetesGroups: [developers, "system:masters"]}"#;
        stack.apply(&(role("developer", rule) + &binding("ana", "developer", &format!("users: [{ANA}]")))).await.ok();
        let made = stack.cli(&["token", "create", "--user", ANA, "-o", "json"]).await.json();
        let [token, token_id] = ["token", "id"].map(|field| made[field].as_str().unwrap().to_owned());
        let kubeconfig = stack.cli_as(&token, "kubeconfig").await.ok();
        assert!(!kubeconfig.contains(&token));
        fs::create_dir(stack.scratch("ana")).unwrap();
        stack.write("ana/kubeconfig", kubeconfig);
        Self { stack, token, token_id }
    }

    /// A command line whose words have no spaces, in her home directory.
    pub fn command(&self, line: &str) -> Command {
        let (mut words, home) = (line.split(' '), self.stack.scratch("ana"));
        let mut command = KubeApiServer::tool(words.next().unwrap());
        command.args(words).current_dir(&home).env("HOME", &home).env("KUBECONFIG", format!("{home}/kubeconfig"));
        command.env("OUTRIGGER_CONFIG", self.stack.path("cli.toml")).env("OUTRIGGER_TOKEN", &self.token);
        command
    }

    pub async fn run(&self, line: &str) -> Finished {
        Process::start(&mut self.command(line)).finish().await
    }

    pub fn kubectl_command(&self, site: &Site, line: &str) -> Command {
        self.command(&format!("kubectl --context {} {line}", site.name))
    }

    pub async fn kubectl(&self, site: &Site, line: &str) -> Finished {
        Process::start(&mut self.kubectl_command(site, line)).finish().await
    }
}
