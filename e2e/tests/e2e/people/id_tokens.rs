//! What an honest provider never sends. This one hands out, as the ID token, whatever it is given as the code.

use std::collections::HashMap;

use axum::{
    Router,
    http::HeaderMap,
    routing::{get, post},
};
use data_encoding::BASE64URL_NOPAD;
use outrigger_e2e::{Origin, Process, Reply, Stack, outrigger, send, until};
use ring::{
    rand::SystemRandom,
    signature::{ECDSA_P256_SHA256_FIXED_SIGNING as ES256, EcdsaKeyPair, KeyPair},
};
use serde_json::{Value, json};
use url::{Url, form_urlencoded};

use super::{settings, stack_with};
use crate::roles::{ANA, helpdesk};

fn new_key() -> EcdsaKeyPair {
    let random = SystemRandom::new();
    EcdsaKeyPair::from_pkcs8(&ES256, EcdsaKeyPair::generate_pkcs8(&ES256, &random).unwrap().as_ref(), &random).unwrap()
}

fn id_token(claims: &Value, key: Option<&EcdsaKeyPair>) -> String {
    let header = json!({"alg": if key.is_some() { "ES256" } else { "none" }});
    let text = [&header, claims].map(|part| BASE64URL_NOPAD.encode(part.to_string().as_bytes())).join(".");
    let signature =
        key.map(|key| BASE64URL_NOPAD.encode(key.sign(&SystemRandom::new(), text.as_bytes()).unwrap().as_ref()));
    format!("{text}.{}", signature.unwrap_or_default())
}

async fn provider(key: &EcdsaKeyPair) -> Origin {
    let reply = |body: Value| ([("content-type", "application/json")], body.to_string());
    let [x, y] = [1, 33].map(|at| BASE64URL_NOPAD.encode(&key.public_key().as_ref()[at..at + 32]));
    let keys = json!({"keys": [{"kty": "EC", "crv": "P-256", "x": x, "y": y}]});
    let configuration = async move |headers: HeaderMap| {
        let own = format!("http://{}", headers["host"].to_str().unwrap());
        reply(json!({
            "issuer": own, "authorization_endpoint": format!("{own}/authorize"), "token_endpoint": format!("{own}/token"),
            "jwks_uri": format!("{own}/keys"), "response_types_supported": ["code"], "subject_types_supported": ["public"],
            "id_token_signing_alg_values_supported": ["ES256", "none"],
        }))
    };
    let token = async move |body: String| {
        let form: HashMap<_, _> = form_urlencoded::parse(body.as_bytes()).collect();
        assert!(form.contains_key("code_verifier"));
        reply(json!({"access_token": "none", "token_type": "bearer", "id_token": form["code"]}))
    };
    let routes = Router::new().route("/.well-known/openid-configuration", get(configuration));
    Origin::serve(routes.route("/keys", get(async move || reply(keys))).route("/token", post(token))).await
}

/// A browser that has been sent to the provider.
struct Begun {
    callback: String,
    cookie: String,
    /// Those of a token that would be taken.
    claims: Value,
}

async fn page(stack: &Stack, path: &str) -> Reply {
    send(http::Request::get(stack.fact("/web") + path), "").await.unwrap()
}

impl Begun {
    async fn new(stack: &Stack) -> Self {
        let reply = page(stack, "/auth/start").await;
        let header = |name: &str| reply.headers[name].to_str().unwrap();
        let url = Url::parse(header("location")).unwrap();
        let (query, now): (HashMap<_, _>, _) = (url.query_pairs().collect(), jiff::Timestamp::now().as_second());
        Self {
            callback: format!("{}?state={}", query["redirect_uri"], query["state"]),
            cookie: header("set-cookie").split(';').next().unwrap().to_owned(),
            claims: json!({
                "iss": url.origin().ascii_serialization(), "sub": "1", "aud": "outrigger", "iat": now, "exp": now + 3600,
                "nonce": query["nonce"], "email": ANA, "email_verified": true,
            }),
        }
    }

    /// Gives the token of the sign-in, or the page that refuses it.
    async fn finish(&self, id_token: &str) -> Result<String, String> {
        let request = http::Request::get(format!("{}&code={id_token}", self.callback)).header("cookie", &self.cookie);
        let reply = send(request, "").await.unwrap();
        match reply.text().split_once("data-token=\"") {
            Some((_, rest)) => Ok(rest.split('"').next().unwrap().to_owned()),
            None => Err(format!("{} {}", reply.status, reply.text())),
        }
    }
}

#[tokio::test]
async fn only_a_fresh_signed_token_for_this_client_and_a_verified_address_signs_in_and_only_once() {
    let key = new_key();
    let provider = provider(&key).await;
    let stack = stack_with(&provider.url, &[]).await;
    helpdesk(&stack).await;
    let refused = |outcome: Result<String, String>, saying: &str| {
        let page = outcome.unwrap_err();
        assert!(page.starts_with("403") && page.contains(saying), "{saying}: {page}");
    };
    for (claim, value, saying) in [
        ("exp", json!(jiff::Timestamp::now().as_second() - 1), "xpired"),
        ("aud", json!("another"), "audience"),
        ("aud", json!(["another", "outrigger"]), "made for another client"),
        ("azp", json!("another"), "made for another client"),
        ("iss", json!("https://example.com"), "issuer"),
        ("nonce", Value::Null, "nonce"),
        ("email_verified", json!(false), "has not verified"),
        ("email_verified", Value::Null, "does not say that it has verified"),
        ("email", Value::Null, "no email"),
        ("email", json!("<b>@example.com"), "&lt;b&gt;"),
    ] {
        let mut begun = Begun::new(&stack).await;
        begun.claims[claim] = value;
        refused(begun.finish(&id_token(&begun.claims, Some(&key))).await, saying);
    }
    let (begun, other) = (Begun::new(&stack).await, Begun::new(&stack).await);
    refused(begun.finish(&id_token(&begun.claims, None)).await, "the ID token was refused");
    refused(begun.finish(&id_token(&begun.claims, Some(&new_key()))).await, "ignature");

    let good = id_token(&begun.claims, Some(&key));
    refused(other.finish(&good).await, "nonce");
    refused(Begun { callback: begun.callback.clone(), ..other }.finish(&good).await, "did not begin this sign-in");
    let token = begun.finish(&good).await.unwrap();
    stack.cli_as(&token, "get jobs").await.ok();
    refused(begun.finish(&good).await, "used already");

    let audit = stack.cli(&["audit", "-o", "json"]).await.ok();
    let log = audit + &stack.dev.stderr() + &stack.read("logs/control.log");
    assert!(log.contains("has not verified") && [&good, &token, "hunter2"].iter().all(|secret| !log.contains(secret)));
}

#[tokio::test]
async fn a_sign_in_expires_and_no_return_address_leads_elsewhere() {
    let key = new_key();
    let provider = provider(&key).await;
    let stack = stack_with(&provider.url, &[("CONTROL__OIDC__SIGN_IN_TTL", "1s")]).await;
    helpdesk(&stack).await;
    for next in ["https://example.com", "//example.com", "/%5Cexample.com", "/%09/example.com", "javascript:alert(1)"] {
        for query in [format!("next={next}"), format!("next=%23{next}"), format!("provider=wiki&next={next}")] {
            let reply = page(&stack, &format!("/auth/start?{query}")).await;
            assert!(reply.status == 400 && reply.text().contains("leads elsewhere"), "{query}: {}", reply.text());
        }
    }
    assert_eq!(page(&stack, "/auth/start?provider=example.com%2F").await.status, 400);

    let begun = Begun::new(&stack).await;
    let token = begun.finish(&id_token(&begun.claims, Some(&key))).await.unwrap();
    until("it has expired", async || send(stack.rest_as(&token, "GET jobs"), "").await.unwrap().status == 401).await;
}

#[tokio::test]
async fn a_restore_brings_back_no_sign_in_and_no_binding_until_an_owner_confirms_it() {
    let key = new_key();
    let provider = provider(&key).await;
    let sign_in = async |stack: &Stack| {
        let begun = Begun::new(stack).await;
        begun.finish(&id_token(&begun.claims, Some(&key))).await
    };
    let old = stack_with(&provider.url, &[]).await;
    helpdesk(&old).await;
    let token = sign_in(&old).await.unwrap();
    let (file, passphrase) = (old.scratch("backup"), old.write("passphrase", "correct horse battery"));
    old.cli(&["backup", &file, "--passphrase-file", &passphrase]).await.ok();

    let (url, home, mut restore) = (old.lend_postgres().await, Stack::new_home(), outrigger());
    restore.args(["restore", &file, "--passphrase-file", &passphrase, "--database-url", &url]);
    Process::start(restore.arg("--dir").arg(home.path().join("stack"))).finish().await.ok();
    let stack = Stack::start_in(home, &["--no-agent", "--database-url", &url], &settings(&provider.url)).await;
    assert!(sign_in(&stack).await.unwrap_err().contains("held since a restore"));
    stack.cli(&["restore", "confirm"]).await.ok();
    assert!(stack.client_as(&token).who_am_i().await.is_err());
    stack.cli_as(&sign_in(&stack).await.unwrap(), "get jobs").await.ok();
}
