//! The manifests in `k8s/` and their manual, on a real control plane. There is no kubelet: `node` stands in for one.

pub mod network;
mod node;
mod pod;
mod policy;
mod site;
mod volume;

use std::{collections::BTreeMap, fs};

use outrigger_e2e::{KubeApiServer, SERVICES};
use serde_json::{Value, json};

use self::{
    policy::{Peer, open_ports, selects},
    site::Site,
};
use crate::manifest;

const POLICIES: &str = "/apis/networking.k8s.io/v1/namespaces/outrigger/networkpolicies";

fn repository(path: &str) -> String {
    format!("{}/../{path}", env!("CARGO_MANIFEST_DIR"))
}

/// The API leaves out an empty list.
fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

#[track_caller]
fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn named<'a>(objects: &'a [Value], name: &str) -> Option<&'a Value> {
    objects.iter().find(|object| object["metadata"]["name"] == name)
}

/// The base and every overlay, each on a server of its own. A warning fails it.
async fn each_kustomization(check: impl AsyncFn(&KubeApiServer)) {
    let overlays = fs::read_dir(repository("k8s/overlays")).unwrap();
    let overlays = overlays.map(|entry| entry.unwrap().path().display().to_string());
    for dir in overlays.chain([repository("k8s/base")]) {
        let api = KubeApiServer::start().await;
        let applied = api.kubectl(&["apply", "--validate=strict", "--warnings-as-errors", "-k", &dir]).await;
        assert_eq!((applied.code, &*applied.stderr), (Some(0), ""), "{dir}");
        check(&api).await;
    }
}

/// The pod of each Deployment and Job, by its name.
async fn templates(api: &KubeApiServer) -> BTreeMap<String, Value> {
    let owners = [api.list("/apis/apps/v1/deployments").await, api.list("/apis/batch/v1/jobs").await].concat();
    owners.iter().map(|owner| (text(&owner["metadata"]["name"]).into(), owner["spec"]["template"].clone())).collect()
}

async fn admits_our_pods_and_no_privileged_one(api: &KubeApiServer) {
    api.kubectl(&["-n", "outrigger", "create", "serviceaccount", "default"]).await.ok();
    let create = async |template: &Value| {
        let pod = json!({"metadata": {"name": "trial"}, "spec": template["spec"]});
        api.send("POST", "/api/v1/namespaces/outrigger/pods?dryRun=All", &pod).await.unwrap()
    };
    for (name, mut template) in templates(api).await {
        let admitted = create(&template).await;
        assert!(admitted.status == 201 && !admitted.headers.contains_key("warning"), "{name}: {admitted:?}");
        template["spec"]["containers"][0]["securityContext"] = json!({"privileged": true});
        let refused = create(&template).await;
        assert!(refused.status == 403 && refused.text().contains(r#"PodSecurity \"restricted"#), "{refused:?}");
    }
    // A Deployment is only warned about, so that must be shown to fail too.
    let planted = "-n outrigger create deployment planted --image=planted --dry-run=server --warnings-as-errors";
    api.kubectl(&planted.split(' ').collect::<Vec<_>>()).await.failed(1, "would violate PodSecurity");
}

async fn gives_each_pod_only_its_own(api: &KubeApiServer) {
    assert!(api.list("/api/v1/secrets").await.is_empty());
    let (templates, budgets) = (templates(api).await, api.list("/apis/policy/v1/poddisruptionbudgets").await);
    for (name, template) in &templates {
        let (spec, container) = (&template["spec"], &template["spec"]["containers"][0]);
        let secrets = items(&spec["volumes"]).iter().filter_map(|volume| volume["secret"]["secretName"].as_str());
        assert_eq!(secrets.collect::<Vec<_>>(), [name]);
        assert_eq!(spec["automountServiceAccountToken"], false, "{name}");
        assert_eq!(container["securityContext"]["readOnlyRootFilesystem"], true, "{name}");
        for amount in ["/requests/cpu", "/requests/memory", "/limits/memory"] {
            assert!(container["resources"].pointer(amount).is_some(), "{name} has no {amount}");
        }
    }
    for service in SERVICES {
        let selector = &named(&budgets, service).unwrap()["spec"]["selector"];
        let covered = templates.iter().filter(|(_, template)| selects(selector, &template["metadata"]["labels"]));
        assert_eq!(covered.map(|(name, _)| name).collect::<Vec<_>>(), [service]);
    }
}

async fn allows_only_the_connections_of_the_trust_table(api: &KubeApiServer) {
    let policies = api.list(POLICIES).await;
    let ours: Vec<_> = templates(api).await.into_iter().map(|(name, pod)| (name, Peer::of(&pod))).collect();
    let others = [
        ("dns", Peer::other(Some("kube-system"), &[53, 443])),
        ("monitoring", Peer::other(Some("monitoring"), &[443, 4317])),
        ("neighbour", Peer::other(Some("outrigger"), &[53, 443, 4317, 7400])),
        ("outside", Peer::other(None, &[53, 443, 587, 4317, 5432, 7400])),
    ]
    .map(|(name, peer)| (name.to_owned(), peer));
    let all = [&ours[..], &others].concat();
    let row = |(name, from): &(String, Peer), targets: &[(String, Peer)]| {
        let ports = |(name, to): &(String, Peer)| {
            open_ports(&policies, from, to).iter().map(|port| format!(" {name}:{port}")).collect::<String>()
        };
        format!("{name} ->{}", targets.iter().map(ports).collect::<String>())
    };
    assert_eq!(
        ours.iter().map(|from| row(from, &all)).collect::<Vec<_>>(),
        [
            "control -> node-edge:7402 watch:7403 worker-ingress:7401 dns:53 dns:443 monitoring:443 monitoring:4317 \
             neighbour:443 outside:443 outside:587 outside:5432",
            "migrate -> dns:53 monitoring:4317 outside:5432",
            "node-edge -> control:7400 node-edge:7402 watch:7403 dns:53 monitoring:4317",
            "watch -> control:7400 dns:53 monitoring:4317 outside:5432",
            "worker-ingress -> control:7400 dns:53 monitoring:4317 outside:5432",
        ]
    );
    let public = "control:7400 control:7480 node-edge:7402 node-edge:7481 watch:7403 worker-ingress:7401";
    let with_admin = "control:7400 control:7480 control:7490 node-edge:7402 node-edge:7481 node-edge:7492 \
                      watch:7403 watch:7493 worker-ingress:7401 worker-ingress:7491";
    for from in &others {
        let expected = if from.0 == "monitoring" { with_admin } else { public };
        assert_eq!(row(from, &ours), format!("{} -> {expected}", from.0));
    }
}

/// It may hold 512 MiB of prompts, and a copy of each.
async fn gives_the_edge_more_memory_than_its_budgets(api: &KubeApiServer) {
    let edge = api.call("GET", "/apis/apps/v1/namespaces/outrigger/deployments/node-edge", &Value::Null).await;
    let limit = text(&edge["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"]["memory"]);
    assert!(limit.strip_suffix("Gi").is_some_and(|gibibytes| gibibytes.parse::<u32>().unwrap() > 1), "{limit}");
}

#[tokio::test]
async fn a_restricted_cluster_accepts_the_manifests_and_they_keep_the_trust_table() {
    each_kustomization(async |api| {
        admits_our_pods_and_no_privileged_one(api).await;
        gives_each_pod_only_its_own(api).await;
        gives_the_edge_more_memory_than_its_budgets(api).await;
        allows_only_the_connections_of_the_trust_table(api).await;
    })
    .await;
}

/// Two of each service.
const PODS: usize = 8;

const ORIGIN: &str = r#"
    temporary=$(printf '%s_temp_path .; ' client_body proxy fastcgi uwsgi scgi)
    echo "events {} http { access_log off; $temporary server { listen 127.0.0.1:8000; return 200 tunnelled; } }" > origin.conf
    exec nginx -e stderr -p . -c origin.conf -g 'daemon off; master_process off; pid origin.pid;'"#;

async fn serves_a_run_a_tunnel_and_a_watch(site: &mut Site) {
    assert_eq!(site.run("outrigger run -- echo served").await, "served\n");
    let request =
        "until curl -fsS --cacert deployment/ca.pem https://outrigger.example.com:7481/p/web/; do sleep 0.2; done";
    assert_eq!(site.run(request).await, "tunnelled");
    site.spawn("outrigger watch objects").printed("BOOKMARK").await;
}

#[tokio::test]
async fn the_manual_installs_renews_and_upgrades_a_deployment_that_works() {
    let mut site = Site::new().await;
    for section in ["Make the keys", "Store the keys", "Migrate and start"] {
        site.follow(section).await;
    }
    site.settle(PODS).await;
    site.log_in().await;

    let kept_back = ["ca.key", "owner.token", "database-owner.url", "database-superuser.url"];
    let kept_back = kept_back.map(|name| fs::read(site.path("deployment").join(name)).unwrap());
    assert_eq!(site.node.api.list("/api/v1/secrets").await.len(), SERVICES.len());
    for pod in site.node.pods.values() {
        let (name, node) = (pod.name(), &site.node);
        assert!(pod.answers("livenessProbe", &node.network.router).await, "{name}");
        assert!(!pod.volumes.iter().flat_map(|volume| volume.files.values()).any(|file| kept_back.contains(file)));
        assert_eq!(pod.host.connects(&node.database.address, 5432).await, !name.starts_with("node-edge"), "{name}");
    }

    let have_met = async |node: &node::Node| {
        node.pods.values().filter(|pod| pod.log().contains("following a replica")).count() == 2
    };
    site.node.until("the edges follow each other", have_met).await;

    // More than watch keeps of an initial list in memory.
    let padding = format!("padding: {}", "x".repeat(16 * 1024));
    let objects = (0..32).map(|index| manifest("Object", &format!("name: o{index}, cluster: berlin"), &padding));
    let provider = manifest("Provider", "name: web", "url: 'http://127.0.0.1:8000', public: true");
    fs::write(site.path("resources.yaml"), objects.collect::<String>() + &provider).unwrap();
    site.run("outrigger apply -f resources.yaml; outrigger join-token create --cluster berlin > token.txt").await;
    let _machine = [ORIGIN, "outrigger agent --dir agent --name m --join-file token.txt"].map(|it| site.spawn(it));
    serves_a_run_a_tunnel_and_a_watch(&mut site).await;

    let before: Vec<_> = site.node.pods.keys().cloned().collect();
    site.follow("Renew the certificates").await;
    site.follow("Store the keys").await;
    let reloaded = async |node: &node::Node| node.pods.values().all(|pod| pod.log().contains("reloaded tls"));
    site.node.until("every pod has its new certificate", reloaded).await;
    assert!(site.node.pods.keys().eq(&before));
    serves_a_run_a_tunnel_and_a_watch(&mut site).await;

    let overlay = site.path("k8s/overlays/production/kustomization.yaml");
    fs::write(&overlay, fs::read_to_string(&overlay).unwrap().replace("newTag: ", "newTag: after-")).unwrap();
    site.follow("Migrate and start").await;
    site.settle(PODS).await;
    assert!(before.iter().all(|name| !site.node.pods.contains_key(name)));
    site.run("outrigger status").await;
    serves_a_run_a_tunnel_and_a_watch(&mut site).await;
}
