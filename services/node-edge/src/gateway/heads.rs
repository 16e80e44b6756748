//! The heads of requests and replies, as a proxy passes them on (RFC 9110, 7.6).

use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode, Version,
    header::{CONNECTION, CONTENT_SECURITY_POLICY, EXPECT, HOST, MAX_FORWARDS, TE, UPGRADE},
    request::Parts,
};
use http_body::Body;
use outrigger_proto::v1::{RequestHead, ResponseHead};
use outrigger_tunnel::{
    Broken, OTHER_PROTOCOL, TCP, UDP, WEBSOCKET,
    headers::{self, header},
    protocol_of,
};

use super::{Call, mount::Mount, refusal::Refusal};

/// What `Upgrade` says for a plain connection.
const TCP_PROTOCOL: &str = "outrigger-tcp";
/// And for datagrams.
const UDP_PROTOCOL: &str = "outrigger-udp";

/// With its port, as the caller sent it.
pub fn host(parts: &Parts) -> &str {
    let authority = parts.uri.authority().map(http::uri::Authority::as_str);
    authority.or_else(|| parts.headers.get(HOST)?.to_str().ok()).unwrap_or_default()
}

fn lists(headers: &HeaderMap, name: HeaderName, token: &str) -> bool {
    let mut items = headers.get_all(name).into_iter().flat_map(|line| line.as_bytes().split(|byte| *byte == b','));
    items.any(|item| item.trim_ascii().eq_ignore_ascii_case(token.as_bytes()))
}

/// The first protocol that the caller offers. Those that carry more HTTP are declined, as a server may: their requests would
/// pass the gateway unseen.
fn upgrade(parts: &Parts) -> String {
    if parts.version != Version::HTTP_11 || !lists(&parts.headers, CONNECTION, "upgrade") {
        return String::new();
    }
    let offered =
        parts.headers.get_all(UPGRADE).into_iter().flat_map(|line| line.to_str().unwrap_or_default().split(','));
    let as_upgrade = |protocol: &str| match protocol.split('/').next()?.to_ascii_lowercase().as_str() {
        "" | "h2c" | "h2" | "http" | "tls" => None,
        WEBSOCKET => Some(WEBSOCKET.to_owned()),
        TCP_PROTOCOL => Some(TCP.to_owned()),
        UDP_PROTOCOL => Some(UDP.to_owned()),
        _ => Some([OTHER_PROTOCOL, protocol].concat()),
    };
    offered.map(str::trim).find_map(as_upgrade).unwrap_or_default()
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
    // A caller could claim anything in these. Many origins take `_` in a name for `-`.
    let is_claim = |name: &str| name.starts_with("x-forwarded-") || ["forwarded", "host", "x-real-ip"].contains(&name);
    headers.retain(|header| {
        !(is_claim(&header.name) || header.name.contains('_') && is_claim(&header.name.replace('_', "-")))
    });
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
    let upgrade = if body.is_end_stream() { upgrade(parts) } else { String::new() };
    Ok(RequestHead {
        method: parts.method.to_string(),
        target,
        headers,
        end: upgrade.is_empty() && body.is_end_stream(),
        upgrade,
        wants_trailers: lists(&parts.headers, TE, "trailers"),
        ..RequestHead::default()
    })
}

/// The head to send a caller.
pub fn response(head: ResponseHead, upgrade: &str, mount: &Mount<'_>) -> Result<Response<()>, Broken> {
    let status = u16::try_from(head.status).ok().and_then(|status| StatusCode::from_u16(status).ok());
    let is_switch = status == Some(StatusCode::SWITCHING_PROTOCOLS) && !upgrade.is_empty();
    let mut response = Response::new(());
    *response.status_mut() = status
        .filter(|status| is_switch || !status.is_informational())
        .ok_or_else(|| Broken::new("the origin's status is not a final one"))?;
    let headers = response.headers_mut();
    *headers = headers::from_wire(head.headers)?;
    mount.rewrite(headers);
    if is_switch {
        headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
        let protocol = protocol_of(upgrade).unwrap_or(if upgrade == UDP { UDP_PROTOCOL } else { TCP_PROTOCOL }).parse();
        headers.insert(UPGRADE, protocol.map_err(|_| Broken::new("the upgrade is malformed"))?);
    } else if mount.is_shared {
        // Providers on one host share a browser origin, and one must not script another.
        headers.append(CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
    }
    Ok(response)
}

/// Lets a page of any origin call the model routes. They take a bearer token and never a cookie, so a page gains nothing
/// that it does not bring.
pub fn allow_any_origin(headers: &mut HeaderMap) {
    headers.remove(http::header::ACCESS_CONTROL_ALLOW_CREDENTIALS);
    for name in [http::header::ACCESS_CONTROL_ALLOW_ORIGIN, http::header::ACCESS_CONTROL_EXPOSE_HEADERS] {
        headers.insert(name, HeaderValue::from_static("*"));
    }
}

/// The answer to a browser that asks before it sends a token.
pub fn preflight(request: &HeaderMap) -> Response<()> {
    use http::header::{
        ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_MAX_AGE,
        ACCESS_CONTROL_REQUEST_HEADERS, VARY,
    };
    let mut response = Response::new(());
    *response.status_mut() = StatusCode::NO_CONTENT;
    let usual = HeaderValue::from_static("authorization, content-type");
    response.headers_mut().extend([
        (ACCESS_CONTROL_ALLOW_HEADERS, request.get(ACCESS_CONTROL_REQUEST_HEADERS).cloned().unwrap_or(usual)),
        (ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST, DELETE")),
        (ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("7200")),
        (VARY, ACCESS_CONTROL_REQUEST_HEADERS.into()),
    ]);
    response
}
