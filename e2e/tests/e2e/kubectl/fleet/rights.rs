//! Who sees what of the fleet.

use futures::StreamExt;
use outrigger_client::{Filter, NewToken, Reason, Role};
use outrigger_e2e::{Stack, in_time, send, until};

use super::{
    ALL,
    simulated::{CONFIG_MAPS, Caller, DEPLOYMENTS, Operator, deployment, failure, with},
};
use crate::{manifest, roles::role};

const IN_DEFAULT: &str = "/apis/apps/v1/namespaces/default/deployments";

pub async fn a_role_narrows_what_is_seen_also_during_a_watch(stack: &Stack, paris: &Operator, rome: &Operator) {
    let allow = async |tiers: &[&str]| {
        let rule = |tier: &&str| format!("{{verbs: [get], kinds: [deployments.apps], labels: {{tier: {tier}}}}}");
        stack.apply(&role("tiers", &tiers.iter().map(rule).collect::<Vec<_>>().join(", "))).await.ok();
    };
    allow(&["back", "new"]).await;
    let caller = Caller::of(stack, &stack.client_as(&stack.token_with(&["--role", "tiers"]).await)).await;
    assert_eq!(caller.names(DEPLOYMENTS).await, ["default/berlin.api.v2", "shop/rome.till"]);
    assert!(caller.names(&with(DEPLOYMENTS, "labelSelector", "tier=front")).await.is_empty());
    caller.get(&format!("{IN_DEFAULT}/berlin.api.v2")).await;
    caller.refused("GET", &format!("{IN_DEFAULT}/berlin.web"), 404).await;
    for path in [CONFIG_MAPS, "/api/v1/configmaps?watch=true", "/api/v1/namespaces/default/configmaps/berlin.settings"]
    {
        caller.refused("GET", path, 403).await;
    }

    let mut watch = caller.watch_from_now().await;
    paris.write("deployments.apps", &[deployment("default/a", "front"), deployment("default/b", "new")]).await;
    paris.delete_deployments(&["a", "b"]).await;
    watch.expect(&["ADDED default/paris.b", "DELETED default/paris.b"]).await;

    // Only a new list rids its cache of what it may no longer see.
    allow(&["new"]).await;
    watch.fails(410).await;
    assert!(caller.names(DEPLOYMENTS).await.is_empty());

    // A rule can name a cluster by its label, which no object can claim for itself.
    stack
        .apply(&role("rome", "{verbs: [get], kinds: [deployments], labels: {outrigger.dev/cluster: rome}}"))
        .await
        .ok();
    let client = stack.client_as(&stack.token_with(&["--role", "rome"]).await);
    let (caller, mut claimant) = (Caller::of(stack, &client).await, deployment("default/a", "front"));
    claimant["metadata"]["labels"]["outrigger.dev/cluster"] = "rome".into();
    let mut watch = caller.watch_from_now().await;
    paris.write("deployments.apps", &[claimant]).await;
    rome.write("deployments.apps", &[deployment("default/b", "front")]).await;
    rome.delete_deployments(&["b"]).await;
    watch.expect(&["ADDED default/rome.b", "DELETED default/rome.b"]).await;
    assert_eq!(caller.names(DEPLOYMENTS).await, ["shop/rome.till"]);
    let all = outrigger_client::Filter::new("deployments".parse().unwrap());
    assert!(client.get(&all.clone().named("a")).await.is_err());
    for (client, filter) in [(&client, all.clone()), (&stack.client, all.selector("outrigger.dev/cluster=rome"))] {
        let names: Vec<_> = client.list(&filter).await.unwrap().items.into_iter().map(|it| it.metadata.name).collect();
        assert_eq!(names, ["till"]);
    }
    paris.delete_deployments(&["a"]).await;
}

pub async fn a_token_sees_only_its_cluster_and_project(
    stack: &Stack,
    owner: &Caller,
    berlin: &Operator,
    paris: &Operator,
) {
    let confined = Caller::of(stack, &stack.client_as(&stack.token(Role::Viewer, "", "paris").await)).await;
    assert_eq!(confined.names(DEPLOYMENTS).await, ["default/paris.web"]);
    assert!(confined.names(&with(DEPLOYMENTS, "labelSelector", "outrigger.dev/cluster!=paris")).await.is_empty());
    let reply = confined.send("GET", &format!("{IN_DEFAULT}/berlin.web")).await;
    let code = reply.status.as_u16();
    assert!([403, 404].contains(&code), "{}", reply.text());
    failure(&reply.json(code), code);

    stack.apply(&manifest("Project", "name: other", "")).await.ok();
    let client = stack.client_as(&stack.token(Role::Owner, "other", "").await);
    let (namesake, other) = (Operator::join(stack, &client, "paris").await, Caller::of(stack, &client).await);
    until("its fleet has Deployments", async || other.send("GET", DEPLOYMENTS).await.status == 200).await;
    other.watch(&format!("resourceVersion={}", owner.now().await)).await.fails(410).await;

    let (mut in_paris, mut in_other) = (confined.watch_from_now().await, other.watch_from_now().await);
    berlin.write("deployments.apps", &[deployment("default/a", "new")]).await;
    berlin.delete_deployments(&["a"]).await;
    namesake.write("deployments.apps", &[deployment("default/theirs", "new")]).await;
    paris.write("deployments.apps", &[deployment("default/ours", "new")]).await;
    paris.delete_deployments(&["ours"]).await;
    in_paris.expect(&["ADDED default/paris.ours"]).await;
    in_other.expect(&["ADDED default/paris.theirs"]).await;
    assert_eq!(other.names(DEPLOYMENTS).await, ["default/paris.theirs"]);
    assert_eq!(owner.names(DEPLOYMENTS).await, ALL);
}

pub async fn a_revoked_token_loses_its_watch(stack: &Stack) {
    let (token, secret) = stack.client.create_token(NewToken::new(Role::Viewer)).await.unwrap();
    let viewer = Caller::of(stack, &stack.client_as(&secret)).await;
    let mut watch = viewer.watch_from_now().await;
    stack.client.revoke_token(&token.id).await.unwrap();
    if let Some(event) = watch.next_event().await {
        failure(&event["object"], 401);
        assert_eq!(watch.next_event().await, None);
    }
    until("it is refused", async || viewer.send("GET", DEPLOYMENTS).await.status != 200).await;
    viewer.refused("GET", DEPLOYMENTS, 401).await;
}

pub async fn only_the_fleets_token_works_there_and_it_works_nowhere_else(stack: &Stack, owner: &Caller) {
    for (token, code) in [
        (String::new(), 401),
        ("nonsense".to_owned(), 401),
        // The edge is not even told that a greater token is one.
        (stack.fact("/token"), 401),
        (stack.fact("/gatewayToken"), 403),
        (stack.client.token_for("cluster/berlin").await.unwrap().0, 403),
    ] {
        Caller::with_token(stack, token).refused("GET", DEPLOYMENTS, code).await;
    }

    let (client, all) = (stack.client_as(&owner.token), Filter::new("deployments.apps".parse().unwrap()));
    let first = in_time("watch's answer", client.watch(&all, None).next()).await.unwrap();
    assert_eq!(first.err().and_then(|error| error.reason()), Some(Reason::Forbidden));
    assert_eq!(client.list(&all).await.err().and_then(|error| error.reason()), Some(Reason::Forbidden));

    let status = async |token: &str, path: &str| {
        let request = http::Request::get(stack.fact("/gateway") + path);
        send(request.header("authorization", format!("Bearer {token}")), "").await.unwrap().status
    };
    assert_ne!(status(&stack.fact("/gatewayToken"), "/p/web/").await, 403);
    for path in ["/p/web/", "/k8s/clusters/berlin/version"] {
        assert_eq!(status(&owner.token, path).await, 403, "{path}");
    }
}
