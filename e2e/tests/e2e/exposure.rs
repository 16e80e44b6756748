//! Who may open a provider to the world, and whose a host or a port is.

use axum::Router;
use outrigger_client::Role;
use outrigger_e2e::{Origin, Stack, own_address, send, until};

use crate::{gateway::provide, manifest, roles::role};

const PORT: &str = "url: 'tcp://127.0.0.1:9', publicPort: 15432";

fn provider(name: &str, spec: &str) -> String {
    manifest("Provider", &format!("name: {name}"), &format!("{spec}, placement: {{anywhere: true}}"))
}

#[tokio::test]
async fn a_host_or_a_port_is_one_providers() {
    let edge = own_address();
    let settings =
        [("NODE_EDGE__PROVIDER_PORTS__ADDRESS", &*edge), ("NODE_EDGE__PROVIDER_PORTS__RANGE", "15430-15439")];
    let (stack, origin) =
        (Stack::start_with(&[], &settings).await, Origin::serve(Router::new().fallback("served")).await);
    let web = |host: &str| format!("url: '{}', hosts: [{host}]", origin.url);
    provide(&stack, "app", &origin.url, "hosts: [app.example.com]").await;
    stack.apply(&(provider("db", PORT) + &manifest("Project", "name: other", ""))).await.ok();
    let anyone = || http::Request::get(stack.fact("/gateway")).header("host", "App.Example.com:443");
    assert_eq!(send(anyone(), "").await.unwrap().status, 401);
    let reply = send(stack.request("GET", "/v1/models").header("host", "app.example.com"), "").await.unwrap();
    assert_eq!((&*reply.text(), reply.headers["outrigger-machine"].to_str().unwrap()), ("served", "local"));

    let _program = std::net::TcpListener::bind((&*edge, 15_433)).unwrap();
    for (spec, why) in [
        (&*web("app.example.com"), "host app.example.com is taken, by provider app"),
        (&web("app.localhost"), "the server's own names"),
        (&web("'*.example.com'"), "spec.hosts[0]"),
        (PORT, "TCP port 15432 is taken, by provider db"),
        (&PORT.replace("15432", "15433"), "by another program on the edge's host"),
        (&PORT.replace("15432", "5432"), "which are 15430-15439"),
        ("url: 'tcp://127.0.0.1:9', public: true", "the public has no way in"),
        ("url: 'udp://127.0.0.1:9', public: true", "the public has no way in"),
        ("url: 'http://127.0.0.1:9', publicPort: 15434", "is only for a tcp:// or udp://"),
    ] {
        stack.apply(&provider("second", spec)).await.failed(1, why);
    }
    let other = stack.token(Role::Owner, "other", "").await;
    let in_other = async |spec: &str| {
        stack.cli_as(&other, &format!("apply -f {}", stack.write("other.yaml", provider("app", spec)))).await
    };
    in_other(&web("app.example.com")).await.failed(1, "is taken, in another project");
    in_other(PORT).await.failed(1, "is taken, in another project");
    stack.cli(&["delete", "provider", "db"]).await.ok();
    in_other(PORT).await.ok();

    // One call may move a host.
    stack
        .apply(&(provider("new", &(web("app.example.com") + ", public: true")) + &provider("app", &web(""))))
        .await
        .ok();
    until("anyone reaches it", async || send(anyone(), "").await.unwrap().status == 200).await;
    assert!(!send(anyone(), "").await.unwrap().headers.contains_key("outrigger-machine"));

    let rivals =
        ["a", "b", "c", "d"].map(|name| stack.write(&format!("{name}.yaml"), provider(name, &web("one.example.com"))));
    let applied =
        futures::future::join_all(rivals.iter().map(async |file| stack.cli(&["apply", "-f", file]).await)).await;
    assert_eq!(applied.iter().filter(|apply| apply.code == Some(0)).count(), 1);
    assert_eq!(applied.iter().filter(|apply| apply.stderr.contains("is taken")).count(), 3);
}

#[tokio::test]
async fn only_an_owner_or_a_role_that_says_so_makes_something_public() {
    let stack = Stack::start_with(&[], &[("NODE_EDGE__PROVIDER_PORTS__ADDRESS", &own_address())]).await;
    let rules = "{verbs: [get, apply, expose], kinds: [providers]}, {verbs: [get, call], kinds: [machines]}";
    stack.apply(&role("publisher", rules)).await.ok();
    let (editor, publisher) =
        (stack.token(Role::Editor, "", "").await, stack.token_with(&["--role", "publisher"]).await);
    let apply = async |token: &str, name: &str, spec: &str| {
        stack.cli_as(token, &format!("apply -f {}", stack.write("provider.yaml", provider(name, spec)))).await
    };
    let (closed, public) = ("url: 'http://127.0.0.1:9'", "url: 'http://127.0.0.1:9', public: true");
    for (name, spec) in [("a", public), ("b", "url: 'http://127.0.0.1:9', hosts: [b.example.com]"), ("c", PORT)] {
        apply(&editor, name, spec).await.failed(1, "expose");
        apply(&publisher, name, spec).await.ok();
        apply(&editor, name, spec).await.ok();
    }
    // An editor may close it, but not lead the public to another origin.
    apply(&editor, "a", &public.replace(":9", ":22")).await.failed(1, "expose");
    apply(&editor, "c", &PORT.replace(":9", ":22")).await.failed(1, "expose");
    stack
        .apply(&manifest("Provider", "name: d", &format!("{public}, placement: {{labels: {{web: shop}}}}")))
        .await
        .ok();
    stack.cli_as(&editor, "label machine local web=shop").await.failed(1, "would open machine local to the public");
    stack.cli_as(&editor, "label machine local web=other").await.ok();
    apply(&editor, "a", closed).await.ok();
    apply(&editor, "a", public).await.failed(1, "expose");
}
