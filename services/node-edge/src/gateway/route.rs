//! Which provider a request is for.

use http::{StatusCode, Uri};
use outrigger_model::{DEFAULT_PROJECT, names::quoted};

use super::reply::Refusal;

#[derive(Debug, PartialEq, Eq)]
pub struct Route<'a> {
    pub project: &'a str,
    pub provider: &'a str,
    /// The part of the path that chose it.
    pub prefix: &'a str,
    /// The rest of the path, and the query, as they were sent.
    pub target: String,
}

impl<'a> Route<'a> {
    /// Reads `/p/NAME/…`, or `/p/NAME--PROJECT/…`.
    pub fn of(uri: &'a Uri) -> Option<Self> {
        let whole = uri.path_and_query()?.as_str();
        let name = whole.strip_prefix("/p/")?.split(['/', '?']).next().filter(|name| !name.is_empty())?;
        let (prefix, rest) = whole.split_at("/p/".len() + name.len());
        let (provider, project) = name.split_once("--").unwrap_or((name, DEFAULT_PROJECT));
        Some(Self {
            project,
            provider,
            prefix,
            target: if rest.starts_with('/') { rest.to_owned() } else { format!("/{rest}") },
        })
    }

    /// Where a redirect to one of the origin's own paths leads through the gateway. An origin that honours
    /// `X-Forwarded-Prefix` has done this itself.
    pub fn relocate(&self, location: &str) -> Option<String> {
        let has_prefix = location.strip_prefix(self.prefix).is_some_and(|rest| rest.starts_with('/'));
        (location.starts_with('/') && !location.starts_with("//") && !has_prefix)
            .then(|| [self.prefix, location].concat())
    }

    pub fn unknown(&self) -> Refusal {
        Refusal::new(
            StatusCode::NOT_FOUND,
            format!("this token has no provider {} in project {}", quoted(self.provider), quoted(self.project)),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rest_of_the_path_passes_as_it_was_sent() {
        for (uri, expected) in [
            ("/p/web/a%2Fb//c?x=1&y=%20", Some(("default", "web", "/a%2Fb//c?x=1&y=%20"))),
            ("/p/web--shop", Some(("shop", "web", "/"))),
            ("/p/web?x=/", Some(("default", "web", "/?x=/"))),
            ("/p/", None),
            ("/web/", None),
        ] {
            let uri = uri.parse().unwrap();
            assert_eq!(Route::of(&uri).as_ref().map(|route| (route.project, route.provider, &*route.target)), expected);
        }
    }
}
