//! What the gateway reads of requests and replies.

use bytes::Bytes;
use futures::FutureExt;
use http::{
    HeaderMap, HeaderName, HeaderValue,
    header::{LOCATION, REFRESH, SET_COOKIE},
};
use outrigger_node_edge::parsers::{Meter, Mount, Prompt, Route, parse_form};
use serde_json::Value;
use url::Url;

/// A host, a space and a URI. No request leaves the path of its provider's URL.
pub fn route(text: &str) {
    let Some((host, Ok(uri))) = text.split_once(' ').map(|(host, uri)| (host, uri.parse())) else { return };
    let Some(Route::Provider(to)) = Route::of(host, Some(".example.com"), |_| None, &uri) else { return };
    if let Ok(target) = outrigger_agent::parsers::target("http://127.0.0.1:1/base", &to.target) {
        let resolved = url::Url::parse(&target.to_string()).expect("a URL");
        assert!(resolved.as_str().starts_with("http://127.0.0.1:1/base/"), "{resolved}");
    }
}

/// The origin reads the model that the token was checked for.
pub fn prompt(input: &[u8]) {
    let Ok(prompt) = Prompt::parse(Bytes::copy_from_slice(input), true) else { return };
    if let Ok(sent) = serde_json::from_slice::<Value>(&prompt.body.with(&prompt.model).concat()) {
        assert_eq!(sent["model"], prompt.model);
        assert!(sent["stream"] != true || sent["stream_options"]["include_usage"] == true);
    }
}

/// With `b` as its boundary. What is sent on is a form again, whose one model is the one that was put in.
pub fn form(input: &[u8]) {
    let parse = |body: Vec<u8>, kind: &str| parse_form(body.into(), kind).now_or_never().expect("it does not wait");
    let Ok((prompt, kind)) = parse(input.to_vec(), "multipart/form-data; boundary=b") else { return };
    for model in [prompt.model.as_str(), "other"] {
        let (again, _) = parse(prompt.body.with(model).concat(), &kind).expect("it reads again");
        assert_eq!(again.model, model);
    }
}

/// How a reply is cut up changes neither its count nor what the caller gets.
pub fn meter(input: &[u8]) {
    for kind in ["application/json", "text/event-stream"] {
        let read = |size: usize| {
            let mut meter = Meter::new(true, 0);
            meter.begin(kind);
            let mut passed: Vec<u8> =
                input.chunks(size).flat_map(|chunk| meter.pass(Bytes::copy_from_slice(chunk))).collect();
            passed.extend(meter.rest());
            (passed, meter.tokens())
        };
        assert_eq!(read(3), read(usize::MAX));
    }
}

/// What a caller gets of one header of a reply. A provider with no prefix has a host of its own.
fn rewritten(prefix: &str, name: &HeaderName, value: &[u8]) -> Option<String> {
    let mut headers: HeaderMap = [(name.clone(), HeaderValue::from_bytes(value).ok()?)].into_iter().collect();
    let (url, is_shared) = ("http://origin.example:2/app", !prefix.is_empty());
    Mount { url, host: "gate.example", prefix, path: "/p/a", is_shared }.rewrite(&mut headers);
    headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned())
}

fn is_below(prefix: &str, path: &str) -> bool {
    path.strip_prefix(prefix).is_some_and(|rest| rest.is_empty() || rest.starts_with(['/', '?', '#']))
}

/// A redirect that is changed begins with its provider's prefix, and keeps a browser on the gateway's host.
pub fn location(input: &[u8]) {
    let (given, gateway) = (String::from_utf8_lossy(input), Url::parse("https://gate.example/").expect("a URL"));
    for (prefix, name) in [("/p/a", LOCATION), ("", LOCATION), ("/p/a", REFRESH), ("", REFRESH)] {
        let Some(sent) = rewritten(prefix, &name, input).filter(|sent| *sent != given) else { continue };
        let moved = if name == REFRESH { sent.split_once('=').expect("a location").1 } else { sent.as_str() };
        assert!(is_below(prefix, moved), "{moved}");
        assert_eq!(gateway.join(moved).map(|url| url.origin()), Ok(gateway.origin()), "{moved}");
    }
}

/// A cookie keeps its name and its value, and reaches no other provider.
pub fn cookie(input: &[u8]) {
    for prefix in ["/p/a", ""] {
        let Some(sent) = rewritten(prefix, &SET_COOKIE, input) else { continue };
        let (mut parts, mut has_path) = (sent.split(';'), false);
        assert_eq!(parts.next(), String::from_utf8_lossy(input).split(';').next());
        for (name, value) in parts.map(|part| part.split_once('=').unwrap_or((part, ""))) {
            let name = name.trim_ascii().to_ascii_lowercase();
            assert!(name != "domain" && (name != "path" || is_below(prefix, value)), "{sent}");
            has_path |= name == "path";
        }
        assert!(has_path || prefix.is_empty(), "{sent}");
    }
}
