//! Headers on their way through a proxy.

use http::{
    HeaderMap, HeaderName, HeaderValue,
    header::{CONNECTION, PROXY_AUTHENTICATE, PROXY_AUTHORIZATION, TE, TRANSFER_ENCODING, UPGRADE},
};
use outrigger_proto::v1::Header;

use crate::Broken;

const MAX_HEADERS: usize = 1024;

fn is_hop_by_hop(name: &HeaderName) -> bool {
    [CONNECTION, TE, TRANSFER_ENCODING, UPGRADE, PROXY_AUTHENTICATE, PROXY_AUTHORIZATION].contains(name)
        || ["keep-alive", "proxy-connection"].contains(&name.as_str())
}

pub fn header(name: &str, value: impl AsRef<[u8]>) -> Header {
    Header { name: name.to_owned(), value: bytes::Bytes::copy_from_slice(value.as_ref()) }
}

/// Leaves out what is meant for one connection only (RFC 9110, 7.6.1). Lines of one name keep their order.
pub fn to_wire(headers: &HeaderMap) -> Vec<Header> {
    let named = |name: &HeaderName| {
        let options =
            headers.get_all(CONNECTION).into_iter().flat_map(|value| value.as_bytes().split(|byte| *byte == b','));
        options.into_iter().any(|option| option.trim_ascii().eq_ignore_ascii_case(name.as_ref()))
    };
    headers
        .iter()
        .filter(|(name, _)| !is_hop_by_hop(name) && !named(name))
        .map(|(name, value)| header(name.as_str(), value))
        .collect()
}

/// The other side is not trusted to have left those out.
pub fn from_wire(wire: Vec<Header>) -> Result<HeaderMap, Broken> {
    let malformed = || Broken::new("a header is malformed, or there are too many");
    if wire.len() > MAX_HEADERS {
        return Err(malformed());
    }
    let mut headers = HeaderMap::with_capacity(wire.len() + 2);
    for Header { name, value } in wire {
        let name = HeaderName::try_from(name).map_err(|_| malformed())?;
        if !is_hop_by_hop(&name) {
            headers.append(name, HeaderValue::from_maybe_shared(value).map_err(|_| malformed())?);
        }
    }
    Ok(headers)
}
