//! Discovery, lists and gets.

use outrigger_e2e::send;
use serde_json::{Value, json};

use super::{
    ALL,
    simulated::{CONFIG_MAPS, Caller, DEPLOYMENTS, NODES, deployment, key, version, with},
};

const WEB: &str = "/apis/apps/v1/namespaces/default/deployments/berlin.web";

pub async fn discovery_has_the_kinds_that_operators_report(owner: &Caller) {
    assert!(owner.get("/version").await["gitVersion"].as_str().unwrap().starts_with('v'));
    assert_eq!(owner.get("/api").await["versions"], json!(["v1"]));
    let groups = owner.get("/apis").await;
    assert_eq!(groups["groups"].as_array().unwrap().len(), 1, "{groups}");
    for group in [&groups["groups"][0], &owner.get("/apis/apps").await] {
        let version = json!({"groupVersion": "apps/v1", "version": "v1"});
        assert_eq!(group["name"], "apps");
        assert_eq!([&group["preferredVersion"], &group["versions"]], [&version, &json!([version])]);
    }
    for (path, expected) in [
        ("/apis/apps/v1", json!([["deployments", "Deployment", true, ["deploy"]]])),
        ("/api/v1", json!([["configmaps", "ConfigMap", true, ["cm"]], ["nodes", "Node", false, ["no"]]])),
    ] {
        let list = owner.get(path).await;
        assert_eq!(list["kind"], "APIResourceList");
        let mut found = Vec::new();
        for resource in list["resources"].as_array().unwrap() {
            assert_eq!(resource["verbs"], json!(["get", "list", "watch"]));
            found.push(json!([resource["name"], resource["kind"], resource["namespaced"], resource["shortNames"]]));
        }
        found.sort_by_key(Value::to_string);
        assert_eq!(json!(found), expected);
    }
}

pub async fn pages_give_each_object_once(owner: &Caller) {
    let whole = owner.get(DEPLOYMENTS).await;
    assert_eq!([&whole["apiVersion"], &whole["kind"]], ["apps/v1", "DeploymentList"]);
    assert_eq!(owner.names(DEPLOYMENTS).await, ALL);
    for limit in 1..=ALL.len() {
        let first = format!("{DEPLOYMENTS}?limit={limit}");
        let mut pages = vec![owner.get(&first).await];
        while let Some(next) = pages[pages.len() - 1]["metadata"]["continue"].as_str().filter(|it| !it.is_empty()) {
            assert!(pages.len() <= ALL.len(), "the pages have no end");
            let page = owner.get(&with(&first, "continue", next)).await;
            assert_eq!(
                version(&page),
                version(&pages[0]),
                "a watch from the last page would miss changes to the first"
            );
            pages.push(page);
        }
        let items: Vec<_> = pages.iter().map(|page| page["items"].as_array().unwrap().clone()).collect();
        assert!(items[0].len() == limit && items.iter().all(|items| items.len() <= limit));
        assert_eq!(json!(items.concat()), whole["items"]);
    }
}

pub async fn selectors_narrow_a_list(owner: &Caller) {
    let [api, web, paris, shop, till] = ALL;
    for (parameter, selector, expected) in [
        ("labelSelector", "tier=back", vec![api, till]),
        ("labelSelector", "outrigger.dev/cluster=paris", vec![paris]),
        ("labelSelector", "outrigger.dev/cluster=nowhere", vec![]),
        ("labelSelector", "outrigger.dev/cluster!=berlin", vec![paris, till]),
        ("labelSelector", "outrigger.dev/cluster in (paris,rome)", vec![paris, till]),
        ("labelSelector", "outrigger.dev/cluster notin (paris,rome),tier=front", vec![web, shop]),
        ("labelSelector", "outrigger.dev/cluster=paris,outrigger.dev/cluster=rome", vec![]),
        ("labelSelector", "outrigger.dev/cluster", ALL.to_vec()),
        ("labelSelector", "!outrigger.dev/cluster", vec![]),
        ("fieldSelector", "metadata.name=berlin.web", vec![web, shop]),
        ("fieldSelector", "metadata.name==berlin.api.v2", vec![api]),
        ("fieldSelector", "metadata.name!=berlin.web", vec![api, paris, till]),
        ("fieldSelector", "metadata.namespace=shop", vec![shop, till]),
        ("fieldSelector", "metadata.namespace!=shop", vec![api, web, paris]),
        ("fieldSelector", "metadata.namespace!=shop,metadata.name=berlin.web", vec![web]),
    ] {
        assert_eq!(owner.names(&with(DEPLOYMENTS, parameter, selector)).await, expected, "{selector}");
    }
    let in_shop = "/apis/apps/v1/namespaces/shop/deployments";
    assert_eq!(owner.names(in_shop).await, [shop, till]);
    assert!(owner.names(&with(in_shop, "fieldSelector", "metadata.namespace=default")).await.is_empty());
}

pub async fn an_object_is_got_by_its_cluster_and_name(owner: &Caller) {
    let found = owner.get("/apis/apps/v1/namespaces/default/deployments/berlin.api.v2").await;
    let mut expected = deployment("default/berlin.api.v2", "back");
    expected["metadata"]["labels"]["outrigger.dev/cluster"] = "berlin".into();
    expected["metadata"]["resourceVersion"] = version(&found).into();
    assert_eq!(found, expected);

    assert_eq!(key(&owner.get(&format!("{NODES}/paris.n1.example")).await), "/paris.n1.example");
    let config_maps = owner.get(CONFIG_MAPS).await;
    let mut fields: Vec<_> = config_maps["items"][0].as_object().unwrap().keys().map(String::as_str).collect();
    fields.sort_unstable();
    assert_eq!(fields, ["apiVersion", "data", "kind", "metadata"]);
}

pub async fn tables_and_metadata_are_given_to_those_who_ask(owner: &Caller) {
    let get_as = async |path: &str, kind: &str| {
        let accept = format!("application/json;as={kind};v=v1;g=meta.k8s.io,application/json");
        let found = send(owner.request("GET", path).header("accept", accept), "").await.unwrap().json(200);
        assert_eq!([&found["apiVersion"], &found["kind"]], ["meta.k8s.io/v1", kind]);
        found
    };
    let table = get_as(WEB, "Table").await;
    for (index, (column, cell)) in [("Name", "berlin.web"), ("Cluster", "berlin"), ("Ready", "2/3")].iter().enumerate()
    {
        assert_eq!([&table["columnDefinitions"][index]["name"], &table["rows"][0]["cells"][index]], [*column, *cell]);
    }
    assert_eq!(get_as(DEPLOYMENTS, "Table").await["rows"].as_array().unwrap().len(), ALL.len());

    let partial = get_as(WEB, "PartialObjectMetadata").await;
    assert!(key(&partial) == "default/berlin.web" && partial["spec"].is_null(), "{partial}");
    assert_eq!(get_as(DEPLOYMENTS, "PartialObjectMetadataList").await["items"].as_array().unwrap().len(), ALL.len());
}

pub async fn every_error_is_a_status(owner: &Caller) {
    for path in [
        "/nothing",
        "/apis/batch",
        "/apis/apps/v2/deployments",
        "/api/v1/pods",
        "/apis/apps/v1/namespaces/default/deployments/rome.web",
        "/apis/apps/v1/namespaces/shop/deployments/paris.web",
    ] {
        owner.refused("GET", path, 404).await;
    }
    for query in [
        "limit=many",
        "limit=1&continue=nonsense",
        "labelSelector=tier+in+(front",
        "fieldSelector=metadata.name",
        "fieldSelector=metadata.name=web",
        "fieldSelector=metadata.namespace=berlin.shop",
        "watch=true&resourceVersion=nonsense",
        "watch=true&timeoutSeconds=soon",
    ] {
        owner.refused("GET", &format!("{DEPLOYMENTS}?{query}"), 400).await;
    }
    // Nothing says that these are not in their clusters.
    for name in ["web", "oslo.web"] {
        owner.refused("GET", &format!("/apis/apps/v1/namespaces/default/deployments/{name}"), 400).await;
    }
    let message = owner.refused("GET", &with(DEPLOYMENTS, "fieldSelector", "spec.replicas=3"), 400).await;
    assert!(message.contains("spec.replicas"), "{message}");

    for (method, subresource) in [("PUT", ""), ("PATCH", ""), ("DELETE", ""), ("GET", "/scale")] {
        let message = owner.refused(method, &format!("{WEB}{subresource}"), 405).await;
        assert!(message.contains("--context berlin"), "{message}");
    }
    for method in ["POST", "DELETE"] {
        let message = owner.refused(method, "/apis/apps/v1/namespaces/default/deployments", 405).await;
        assert!(message.contains("--context"), "{message}");
    }
}
