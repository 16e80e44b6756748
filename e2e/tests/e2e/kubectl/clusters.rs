//! One cluster's whole API, as the person who calls it.

use std::fs;

use nix::sys::signal::Signal;
use outrigger_client::{Kind, Reason, Role};
use outrigger_e2e::{Process, Stack, until};
use outrigger_identity::random_hex;
use serde_json::json;

use super::{
    site::{ANA_THERE, Person, Site, ana_there, reviewed, version},
    upgrades::{Upgrade, kubelet},
};
use crate::roles::ANA;

const MAPS: &str = "/api/v1/namespaces/default/configmaps";

#[tokio::test]
async fn kubectl_and_helm_act_as_the_person_in_two_clusters_that_let_nothing_in() {
    let (stack, berlin, paris) =
        tokio::join!(Stack::start_with(&["--no-agent"], &[]), Site::start("berlin"), Site::start("paris"));
    berlin.join(&stack).await;
    paris.join(&stack).await;
    let (_operator, operator, _kubelet) = tokio::join!(berlin.operator(), paris.operator(), kubelet(&berlin));
    let ana = Person::ana(&stack).await;

    for site in [&berlin, &paris] {
        site.answers(&stack, 200, "gitVersion").await;
        she_has_only_what_the_cluster_gives_her_groups(&ana, site).await;
        she_applies_diffs_and_watches(&stack, &ana, site).await;
        a_list_of_several_megabytes_comes_whole(&ana, site).await;
    }
    helm_installs_and_lists_a_chart(&stack, &ana, &berlin, &paris).await;
    for upgrade in Upgrade::BOTH {
        upgrade.reaches_the_kubelet(&stack, &ana, &berlin).await;
    }
    both_audit_logs_name_her(&stack, &berlin).await;
    stack.cli(&["operator", "manifests", "--cluster", "berlin"]).await.failed(1, "--no-kubectl");
    stack.cli(&["operator", "manifests", "--cluster", "berlin", "--no-kubectl"]).await.ok();
    a_copy_from_the_fleet_is_not_created_beside_its_original(&stack, &ana, &berlin).await;
    kubectl_proxy_reaches_the_cluster(&ana, &paris).await;
    no_other_credential_and_no_impersonation_passes(&stack, &ana, &berlin).await;
    a_cluster_is_away_until_its_operator_is_back_with_the_flag(&stack, &ana, &paris, operator).await;
    her_streams_end_with_her_binding(&stack, &ana, &berlin).await;
}

async fn she_has_only_what_the_cluster_gives_her_groups(ana: &Person<'_>, site: &Site) {
    let whoami = ana.kubectl(site, "auth whoami -o json").await;
    assert_eq!(reviewed(&whoami.json()), ana_there());
    assert!(whoami.stderr.contains("Warning") && whoami.stderr.contains("system:masters"), "{}", whoami.stderr);
    ana.kubectl(site, "get nodes").await.failed(1, &format!("User \"{ANA_THERE}\" cannot list"));
    ana.kubectl(site, "-n kube-system create configmap x").await.failed(1, &format!("\"{ANA_THERE}\" cannot create"));

    // The cluster itself holds the operator to the groups of `--kubectl`.
    let as_master = ["--as", ANA_THERE, "--as-group", "system:masters", "get", "--raw", "/api/v1/nodes"];
    let mut kubectl = site.api.command("kubectl");
    kubectl.env("KUBECONFIG", site.file("operator")).args(as_master);
    Process::start(&mut kubectl).finish().await.failed(1, "cannot impersonate resource \"groups\"");
}

async fn she_applies_diffs_and_watches(stack: &Stack, ana: &Person<'_>, site: &Site) {
    let write = |city: &str| {
        let map =
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "site"}, "data": {"city": city}});
        stack.write("ana/site.json", map.to_string());
    };
    write(site.name);
    assert_eq!(ana.kubectl(site, "apply -f site.json").await.ok(), "configmap/site created\n");
    write("rome");
    let diff = ana.kubectl(site, "diff -f site.json").await;
    let change = format!("-  city: {}\n+  city: rome\n", site.name);
    assert!(diff.code == Some(1) && String::from_utf8_lossy(&diff.stdout).contains(&change), "{diff:?}");
    let get = "get configmap site -o jsonpath={.data.city}";
    assert_eq!([ana.kubectl(site, get).await.ok(), site.admin(get).await], [site.name; 2]);

    let mut watch = Process::start(&mut ana.kubectl_command(site, "get configmaps --watch -o name"));
    watch.printed("configmap/site").await;
    site.api.call("POST", MAPS, &json!({"metadata": {"name": "later"}})).await;
    watch.printed("configmap/later").await;
}

/// They are random, since the API server compresses a large reply.
async fn a_list_of_several_megabytes_comes_whole(ana: &Person<'_>, site: &Site) {
    let mut all = String::new();
    for number in 0..6 {
        let text: String = (0..400).map(|_| random_hex::<1000>()).collect();
        let metadata = json!({"name": format!("large-{number}"), "labels": {"size": "large"}});
        site.api.call("POST", MAPS, &json!({"metadata": metadata, "data": {"text": text}})).await;
        all += &text;
    }
    let listed = ana.kubectl(site, "get configmaps -l size=large -o jsonpath={.items[*].data.text}").await.ok();
    assert!(listed.replace(' ', "") == all, "{} bytes came of {}", listed.len(), all.len());
}

async fn helm_installs_and_lists_a_chart(stack: &Stack, ana: &Person<'_>, berlin: &Site, paris: &Site) {
    fs::create_dir_all(stack.scratch("ana/chart/templates")).unwrap();
    stack.write("ana/chart/Chart.yaml", "apiVersion: v2\nname: greeter\nversion: 1.0.0\n");
    let map = r#"apiVersion: v1
kind: ConfigMap
metadata: {name: "{{ .Release.Name }}"}
data: {greeting: "{{ .Values.greeting }}"}
"#;
    stack.write("ana/chart/templates/map.yaml", map);
    ana.run("helm --kube-context berlin install hello ./chart --set greeting=moin").await.ok();
    assert_eq!(berlin.admin("get configmap hello -o jsonpath={.data.greeting}").await, "moin");
    let releases = async |site: &Site| ana.run(&format!("helm --kube-context {} list -o json", site.name)).await.json();
    let listed = releases(berlin).await;
    assert_eq!([&listed[0]["name"], &listed[0]["chart"], &listed[0]["status"]], ["hello", "greeter-1.0.0", "deployed"]);
    assert_eq!(releases(paris).await, json!([]));
}

async fn a_copy_from_the_fleet_is_not_created_beside_its_original(stack: &Stack, ana: &Person<'_>, site: &Site) {
    let metadata = json!({"name": "berlin.site", "labels": {"outrigger.dev/cluster": "berlin"}});
    stack.write("ana/copy.json", json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}).to_string());
    ana.kubectl(site, "apply -f copy.json").await.failed(1, "the fleet's copy");
}

async fn kubectl_proxy_reaches_the_cluster(ana: &Person<'_>, site: &Site) {
    let mut proxy = Process::start(&mut ana.kubectl_command(site, "proxy --port=0"));
    proxy.printed("Starting to serve on").await;
    let url = format!("http://{}{MAPS}/site", proxy.stdout().split_whitespace().last().unwrap());
    assert_eq!(outrigger_e2e::send(http::Request::get(url), "").await.unwrap().json(200)["data"]["city"], site.name);
}

async fn both_audit_logs_name_her(stack: &Stack, site: &Site) {
    until("the cluster's audit log has her write", async || {
        site.api.audit_log().iter().any(|event| {
            event["verb"] == "create"
                && event["objectRef"]["name"] == "site"
                && event["impersonatedUser"]["username"] == ANA_THERE
        })
    })
    .await;

    let (mut entries, target) = (stack.client.audit(None, 1000).await.unwrap(), format!("cluster/{}", site.name));
    entries.retain(|entry| entry.action == "kubectl" && entry.actor.contains(ANA) && entry.targets.contains(&target));
    let details: Vec<_> = entries.iter().map(|entry| entry.detail.as_str()).collect();
    let pod = "/api/v1/namespaces/default/pods/web";
    for (start, part) in [
        (format!("POST {MAPS}"), " site"),
        (format!("PATCH {MAPS}/site"), " (dry run)"),
        (format!("GET {pod}/exec"), "command=exit"),
        (format!("POST {pod}/exec"), "command=exit"),
        (format!("GET {pod}/attach"), ""),
        (format!("POST {pod}/portforward"), ""),
    ] {
        assert!(details.iter().any(|it| it.starts_with(&start) && it.contains(part)), "no {start}{part}: {details:#?}");
    }
    let is_read = |detail: &&str| detail.starts_with("GET ") && !detail.starts_with(&format!("GET {pod}/"));
    assert!(!details.iter().any(is_read), "{details:#?}");
}

async fn no_other_credential_and_no_impersonation_passes(stack: &Stack, ana: &Person<'_>, site: &Site) {
    let editor = stack.token(Role::Editor, "", "").await;
    let refusal = stack.client_as(&editor).token_for("cluster/berlin").await.unwrap_err();
    assert_eq!(refusal.reason(), Some(Reason::Forbidden));

    let hers = stack.client_as(&ana.token);
    let (own, fleet) = (hers.token_for("cluster/berlin").await.unwrap().0, hers.token_for("fleet").await.unwrap().0);
    let status = async |cluster: &str, token: &str| {
        version(stack, cluster, &[("authorization", &format!("Bearer {token}"))]).await.0
    };
    assert_eq!(status("berlin", &own).await, 200);
    assert_eq!(status("paris", &own).await, 403);
    assert_eq!(status("berlin", &fleet).await, 403);
    assert_eq!(status("berlin", &stack.fact("/gatewayToken")).await, 403);
    assert!(matches!(status("berlin", &editor).await, 401 | 403));
    assert!(matches!(status("nowhere", &own).await, 403 | 404));
    assert_eq!(version(stack, "berlin", &[]).await.0, 401);

    // The operator could act as these, so it is not the cluster that refuses.
    let as_other = "--as outrigger:bob@example.com --as-group developers get configmap site";
    ana.kubectl(site, as_other).await.failed(1, "(Forbidden)");
    let bearer = format!("Bearer {own}");
    for name in ["impersonate-user", "impersonate-group", "impersonate-uid", "impersonate-extra-scopes"] {
        assert_eq!(version(stack, "berlin", &[("authorization", &bearer), (name, "readers")]).await.0, 403, "{name}");
    }
    assert!(site.api.audit_log().iter().all(|event| !event.to_string().contains("bob@example.com")));
}

async fn a_cluster_is_away_until_its_operator_is_back_with_the_flag(
    stack: &Stack,
    ana: &Person<'_>,
    site: &Site,
    mut operator: Process,
) {
    operator.stop(Signal::SIGKILL).await;
    site.answers(stack, 503, "is not connected").await;
    ana.kubectl(site, "get configmap site").await.failed(1, "(ServiceUnavailable)");

    let container = site.container().await;
    let probe = async |name: &str| {
        let url = format!("http://127.0.0.1:7494{}", container[name]["httpGet"]["path"].as_str().unwrap());
        let mut curl = site.api.command("curl");
        let ended = Process::start(curl.args(["-so", "/dev/null", "-w", "%{http_code}", &url])).finish().await;
        String::from_utf8(ended.stdout).unwrap()
    };
    site.link.cut(true);
    let mut operator = site.operator().await;
    until("it is alive", async || probe("livenessProbe").await == "200").await;
    assert_eq!(probe("readinessProbe").await, "503");
    site.link.cut(false);
    until("it is ready", async || probe("readinessProbe").await == "200").await;
    site.answers(stack, 200, "gitVersion").await;
    ana.kubectl(site, "get configmap site").await.ok();

    operator.stop(Signal::SIGTERM).await;
    let _operator = Process::start(&mut site.bare_operator());
    site.answers(stack, 503, "kubectl is off").await;
    assert!(stack.get(Kind::Cluster, site.name).await.status["kubectl"].is_null());
    ana.kubectl(site, "get configmap site").await.failed(1, "kubectl is off");
}

async fn her_streams_end_with_her_binding(stack: &Stack, ana: &Person<'_>, site: &Site) {
    let mut watch = Process::start(&mut ana.kubectl_command(site, "get pods --watch -o name"));
    watch.printed("pod/web").await;
    let mut streams = vec![watch];
    for upgrade in Upgrade::BOTH {
        streams.push(upgrade.endless_exec(ana, site).await);
    }
    let held = stack.client_as(&ana.token).token_for("cluster/berlin").await.unwrap().0;
    assert!(streams.iter_mut().all(|stream| stream.ended().is_none()));

    stack.cli(&["delete", "rolebinding", "ana"]).await.ok();
    for stream in &mut streams {
        stream.finish().await;
    }
    let bearer = format!("Bearer {held}");
    assert!(matches!(version(stack, site.name, &[("authorization", &bearer)]).await.0, 401 | 403));
    site.answers(stack, 200, "gitVersion").await;
}
