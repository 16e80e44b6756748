//! The heads of requests and replies, as a proxy passes them on (RFC 9110, 7.6).

use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode, Version,
    header::{CONNECTION, CONTENT_SECURITY_POLICY, EXPECT, HOST, LOCATION, MAX_FORWARDS, TE, UPGRADE},
    request::Parts,
};
use http_body::Body;
use outrigger_proto::v1::{RequestHead, ResponseHead};
use outrigger_tunnel::{
    Broken, TCP, WEBSOCKET,
    headers::{self, header},
};

use super::{Call, reply::Refusal};

/// What `Upgrade` says for a plain connection.
const TCP_PROTOCOL: &str = "outrigger-tcp";

/// With its port, as the caller sent it.
pub fn host(parts: &Parts) -> &str {
    let authority = parts.uri.authority().map(http::uri::Authority::as_str);
    authority.or_else(|| parts.headers.get(HOST)?.to_str().ok()).unwrap_or_default()
}

fn lists(headers: &HeaderMap, name: HeaderName, token: &str) -> bool {
    let mut items = headers.get_all(name).into_iter().flat_map(|line| line.as_bytes().split(|byte| *byte == b','));
    items.any(|item| item.trim_ascii().eq_ignore_ascii_case(token.as_bytes()))
}

/// Any other upgrade is declined, as a server may.
fn upgrade(parts: &Parts) -> &'static str {
    let is_asked = parts.version == Version::HTTP_11
        && parts.method == Method::GET
        && lists(&parts.headers, CONNECTION, "upgrade");
    let known = [(WEBSOCKET, WEBSOCKET), (TCP_PROTOCOL, TCP)];
    known
        .into_iter()
        .find(|(token, _)| is_asked && lists(&parts.headers, UPGRADE, token))
        .map_or("", |(_, upgrade)| upgrade)
}

pub fn is_for_tcp(parts: &Parts) -> bool {
    upgrade(parts) == TCP
}

/// The head to send a node, but for its provider. `prefix` is the part of the path that chose that.
pub fn request(call: &mut Call, target: String, prefix: &str, body: &impl Body) -> Result<RequestHead, Refusal> {
    let Call { caller, parts, step, .. } = call;
    if [Method::OPTIONS, Method::TRACE].contains(&parts.method)
        && let Some(hops) = parts.headers.get(MAX_FORWARDS).and_then(|hops| hops.to_str().ok()?.parse::<u64>().ok())
    {
        let status = if parts.method == Method::OPTIONS { StatusCode::OK } else { StatusCode::NOT_IMPLEMENTED };
        let left = hops.checked_sub(1).ok_or_else(|| Refusal::new(status, "Max-Forwards ends at the gateway"))?;
        parts.headers.insert(MAX_FORWARDS, left.into());
    }
    // The gateway answers this itself, when it first reads the body.
    parts.headers.remove(EXPECT);
    step.pass_on(&mut parts.headers);
    let mut headers = headers::to_wire(&parts.headers);
    // A caller could claim anything in these.
    headers
        .retain(|header| !header.name.starts_with("x-forwarded-") && !["forwarded", "host"].contains(&&*header.name));
    let host = Some(host(parts)).filter(|host| !host.is_empty());
    headers.extend(host.into_iter().flat_map(|host| [header("host", host), header("x-forwarded-host", host)]));
    headers.extend([
        header("x-forwarded-for", caller.address.ip().to_canonical().to_string()),
        header("x-forwarded-proto", if caller.secure { "https" } else { "http" }),
        header(
            "via",
            match parts.version {
                Version::HTTP_2 => "2 outrigger",
                Version::HTTP_10 => "1.0 outrigger",
                _ => "1.1 outrigger",
            },
        ),
    ]);
    headers.extend((!prefix.is_empty()).then(|| header("x-forwarded-prefix", prefix)));
    // A body would have to go before the switch, and an upgrade's head has none.
    let upgrade = if body.is_end_stream() { upgrade(parts) } else { "" };
    Ok(RequestHead {
        method: parts.method.to_string(),
        target,
        headers,
        end: upgrade.is_empty() && body.is_end_stream(),
        upgrade: upgrade.to_owned(),
        wants_trailers: lists(&parts.headers, TE, "trailers"),
        ..RequestHead::default()
    })
}

/// The head to send a caller. `is_shared` says that the host is not the provider's own.
pub fn response(head: ResponseHead, upgrade: &str, prefix: &str, is_shared: bool) -> Result<Response<()>, Broken> {
    let status = u16::try_from(head.status).ok().and_then(|status| StatusCode::from_u16(status).ok());
    let is_switch = status == Some(StatusCode::SWITCHING_PROTOCOLS) && !upgrade.is_empty();
    let mut response = Response::new(());
    *response.status_mut() = status
        .filter(|status| is_switch || !status.is_informational())
        .ok_or_else(|| Broken::new("the origin's status is not a final one"))?;
    let headers = response.headers_mut();
    *headers = headers::from_wire(head.headers)?;
    if let Some(location) =
        headers.get(LOCATION).and_then(|location| relocate(prefix, location.to_str().ok()?)?.parse().ok())
    {
        headers.insert(LOCATION, location);
    }
    if is_switch {
        headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(UPGRADE, HeaderValue::from_static(if upgrade == TCP { TCP_PROTOCOL } else { WEBSOCKET }));
    } else if is_shared {
        // Providers on one host share a browser origin, and one must not script another.
        headers.append(CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
    }
    Ok(response)
}

/// Where a redirect to one of the origin's own paths leads through the gateway. An origin that honours
/// `X-Forwarded-Prefix` has done this itself.
fn relocate(prefix: &str, location: &str) -> Option<String> {
    let has_prefix = location.strip_prefix(prefix).is_some_and(|rest| rest.starts_with('/'));
    (location.starts_with('/') && !location.starts_with("//") && !has_prefix).then(|| [prefix, location].concat())
}
