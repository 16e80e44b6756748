//! The routes that model clients use.

use http::Method;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// A model writes. Its stream reports usage only if `stream_options` asks for that.
    Completion,
    /// The same, but it reports usage by itself, and its origin may store it.
    Response,
    /// The same, in Anthropic's API.
    Message,
    /// A model reads, or makes something other than text.
    Other,
    /// Tokens are only counted, which uses none.
    Counting,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Endpoint<'a> {
    List,
    /// With the name, as the path has it.
    OneModel(&'a str),
    /// Its body names a model.
    Posted(Work),
    /// With the id of a response.
    Stored(&'a str),
}

/// vLLM and llama.cpp have these at their root, and not below `/v1`.
const AT_ROOT: [&str; 4] = ["/tokenize", "/detokenize", "/pooling", "/classify"];

/// Whether a path of the gateway's own host is one of the model routes, or could be meant as one.
pub fn is_for_models(path: &str) -> bool {
    path.starts_with("/v1/") || AT_ROOT.contains(&path) || ["/rerank", "/v2/rerank", "/score"].contains(&path)
}

fn unversioned(path: &str) -> &str {
    ["/v1/", "/v2/"].iter().find(|version| path.starts_with(**version)).map_or(path, |_| &path["/v1".len()..])
}

/// The path below a provider's URL, which may end in a version of its own.
pub fn path_at_origin(path: &str, has_version: bool) -> &str {
    if has_version || AT_ROOT.contains(&unversioned(path)) { unversioned(path) } else { path }
}

fn is_id(id: &str) -> bool {
    (1..=256).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-=".contains(&byte))
}

impl<'a> Endpoint<'a> {
    /// With the methods that it takes.
    pub fn of(path: &'a str) -> Option<(Self, &'static [Method])> {
        const GET: &[Method] = &[Method::GET, Method::HEAD];
        const POST: &[Method] = &[Method::POST];
        const STORED: &[Method] = &[Method::GET, Method::DELETE];
        let work = match unversioned(path).strip_prefix('/')? {
            "chat/completions" | "completions" => Work::Completion,
            "responses" | "responses/compact" => Work::Response,
            "messages" => Work::Message,
            "tokenize" | "detokenize" | "messages/count_tokens" | "responses/input_tokens" => Work::Counting,
            "embeddings" | "moderations" | "rerank" | "reranking" | "score" | "pooling" | "classify" => Work::Other,
            "audio/speech" | "audio/transcriptions" | "audio/translations" => Work::Other,
            "images/generations" | "images/edits" | "images/variations" => Work::Other,
            "models" => return Some((Self::List, GET)),
            other => {
                return match other.split_once('/')? {
                    ("models", name) => Some((Self::OneModel(name), GET)),
                    ("responses", rest) => match rest.split_once('/') {
                        None if is_id(rest) => Some((Self::Stored(rest), STORED)),
                        Some((id, "input_items")) if is_id(id) => Some((Self::Stored(id), &GET[..1])),
                        Some((id, "cancel")) if is_id(id) => Some((Self::Stored(id), POST)),
                        _ => None,
                    },
                    _ => None,
                };
            }
        };
        Some((Self::Posted(work), POST))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_reaches_only_a_route_that_names_a_model_or_a_response() {
        for (path, plain, versioned) in [
            ("/v1/chat/completions", "/v1/chat/completions", "/chat/completions"),
            ("/v1/tokenize", "/tokenize", "/tokenize"),
            ("/v2/rerank", "/v2/rerank", "/rerank"),
            ("/score", "/score", "/score"),
        ] {
            assert!(is_for_models(path) && matches!(Endpoint::of(path), Some((Endpoint::Posted(_), _))), "{path}");
            assert_eq!([false, true].map(|has_version| path_at_origin(path, has_version)), [plain, versioned]);
        }
        assert_eq!(Endpoint::of("/v1/responses/resp_1/cancel").unwrap().0, Endpoint::Stored("resp_1"));
        for path in ["/v1/responses/..", "/v1/responses/%2e%2e/cancel", "/v1/responses/a/b", "/v1/files", "/v1/"] {
            assert_eq!(Endpoint::of(path), None, "{path}");
        }
    }
}
