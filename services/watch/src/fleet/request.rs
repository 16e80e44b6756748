//! What a request asks of the fleet, by its path, its query and what it accepts.

use std::{collections::HashMap, time::Duration};

use outrigger_db::{Stored, resources::Filter};
use outrigger_model::{
    Labels, Selector,
    kubernetes::CLUSTER_LABEL,
    names::{check_name, check_namespace, check_object_name, quoted},
};
use outrigger_proto::Reason;
use percent_encoding::percent_decode_str;
use tonic::Status;

use super::{
    fields::{self, Field, NAME, NAMESPACE},
    version::Version,
};

const MAX_TARGET_BYTES: usize = 16 * 1024;
const LONGEST_TIMEOUT: u64 = 365 * 86_400;

#[derive(Debug)]
pub enum Asked {
    Version,
    CoreVersions,
    Groups,
    Group(String),
    Resources {
        group: String,
        version: String,
    },
    /// kubectl reads these before it writes, and would never get to hear why it cannot.
    OpenApiV2,
    OpenApiV3,
    Objects(Box<Objects>),
}

#[derive(Debug, Default)]
pub struct Objects {
    pub group: String,
    pub version: String,
    pub plural: String,
    pub namespace: Option<String>,
    /// As `CLUSTER.NAME`.
    pub name: Option<String>,
    pub has_subresource: bool,
    pub choice: Choice,
    pub limit: usize,
    pub continue_: String,
    /// Absent for the latest.
    pub since: Option<Version>,
    pub is_exact: bool,
    pub is_watch: bool,
    pub takes_bookmarks: bool,
    pub sends_initial_events: Option<bool>,
    pub timeout: Option<Duration>,
    /// What of each object goes into a table's row.
    pub include_object: String,
}

/// The selectors of a request.
#[derive(Clone, Debug, Default)]
pub struct Choice {
    labels: Selector,
    /// What of that is about the cluster.
    clusters: Selector,
    fields: Vec<Field>,
}

fn bad(why: String) -> Status {
    Reason::Invalid.status(why)
}

impl Choice {
    fn wanted(&self, path: &str) -> Option<&str> {
        self.fields.iter().find(|field| field.is_equal && field.path == path).map(|field| &*field.value)
    }

    /// That of the one object that it is for.
    pub fn name(&self) -> Option<&str> {
        self.wanted(NAME)
    }

    /// The cluster and the name of the one object that it is for.
    fn named(&self) -> Option<(&str, &str)> {
        let (cluster, name) = self.name()?.split_once('.')?;
        check_name(cluster).and(check_object_name(name)).ok().map(|()| (cluster, name))
    }

    /// The sets of clusters that its labels ask for.
    fn sets(&self) -> impl Iterator<Item = &Vec<String>> {
        self.clusters.requirements().iter().filter(|it| !it.negated).filter_map(|it| it.values.as_ref())
    }

    /// Those that it names.
    pub fn clusters(&self) -> impl Iterator<Item = &str> {
        self.named().map(|(cluster, _)| cluster).into_iter().chain(self.sets().flatten().map(String::as_str))
    }

    /// The one cluster that it is for.
    fn cluster(&self) -> Option<&str> {
        self.named().map(|(cluster, _)| cluster).or_else(|| Some(&self.sets().find(|all| all.len() == 1)?[0]))
    }

    pub fn has_cluster(&self, cluster: &str) -> bool {
        self.cluster().is_none_or(|own| own == cluster)
            && (self.clusters.requirements().is_empty()
                || self.clusters.matches(&Labels::from([(CLUSTER_LABEL.to_owned(), cluster.to_owned())])))
    }

    /// Gives the database all that it can judge. What it finds must still pass [`Self::has`].
    pub fn narrow(&self, filter: &mut Filter) {
        filter.selector = self.labels.clone();
        filter.cluster = self.cluster().unwrap_or_default().to_owned();
        filter.namespace =
            self.wanted(NAMESPACE).filter(|it| check_namespace(it).is_ok()).unwrap_or_default().to_owned();
        filter.names = self.name().map(|_| self.named().into_iter().map(|(_, name)| name.to_owned()).collect());
    }

    /// By all but its own labels.
    pub fn has(&self, object: &Stored) -> bool {
        self.has_cluster(&object.cluster) && fields::hold(&self.fields, object)
    }
}

impl Objects {
    fn with_query(mut self, query: &str) -> Result<Self, Status> {
        let mut query: HashMap<String, String> =
            serde_urlencoded::from_str(query).map_err(|error| bad(format!("the query cannot be read: {error}")))?;
        let mut flag = |name| query.remove(name).map(|value| value != "0" && !value.eq_ignore_ascii_case("false"));
        self.is_watch = flag("watch").unwrap_or_default();
        self.takes_bookmarks = flag("allowWatchBookmarks").unwrap_or_default();
        self.sends_initial_events = flag("sendInitialEvents");
        let mut text = |name| query.remove(name).unwrap_or_default();
        let mut number = |name| match text(name) {
            text if text.is_empty() => Ok(0),
            text => {
                text.parse::<u64>().map_err(|_| bad(format!("{name} must be a whole number, not {}", quoted(&text))))
            }
        };
        self.limit = number("limit")?.try_into().unwrap_or(usize::MAX);
        self.timeout =
            Some(number("timeoutSeconds")?.min(LONGEST_TIMEOUT)).filter(|it| *it > 0).map(Duration::from_secs);
        (self.continue_, self.include_object) = (text("continue"), text("includeObject"));
        self.is_exact = text("resourceVersionMatch") == "Exact";
        let since = Some(text("resourceVersion")).filter(|it| !["", "0"].contains(&&**it));
        self.since = since.as_deref().map(Version::parse).transpose()?;

        let labels: Selector = text("labelSelector").parse().map_err(bad)?;
        let in_path = [(NAME, &self.name), (NAMESPACE, &self.namespace)].into_iter();
        let in_path =
            in_path.filter_map(|(path, value)| Some(Ok(Field { path, value: value.clone()?, is_equal: true })));
        let (terms, kind) = (text("fieldSelector"), if self.group.is_empty() { &*self.plural } else { "" });
        let terms =
            terms.split(',').filter(|term| !term.is_empty()).map(|term| Field::parse(term, kind, self.is_watch));
        let fields = in_path.chain(terms).collect::<Result<_, _>>()?;
        self.choice = Choice { clusters: labels.about(CLUSTER_LABEL), labels, fields };
        if let Some(wrong) = self.choice.wanted(NAMESPACE).filter(|namespace| namespace.contains('.')) {
            let why = "give its own name, and choose the cluster with -l outrigger.dev/cluster=CLUSTER";
            return Err(bad(format!("{} is no namespace; {why}", quoted(wrong))));
        }
        Ok(self)
    }
}

impl Asked {
    /// `target` is a path and a query.
    pub fn parse(target: &str) -> Result<Self, Status> {
        if target.len() > MAX_TARGET_BYTES {
            return Err(bad(format!("the path and the query are longer than the limit of {MAX_TARGET_BYTES} bytes")));
        }
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let parts: Vec<_> =
            path.trim_matches('/').split('/').map(|it| percent_decode_str(it).decode_utf8_lossy()).collect();
        let parts: Vec<_> = parts.iter().map(|part| &**part).collect();
        let (group, version, rest) = match parts[..] {
            ["version"] => return Ok(Self::Version),
            ["api"] => return Ok(Self::CoreVersions),
            ["apis"] => return Ok(Self::Groups),
            ["apis", group] => return Ok(Self::Group(group.to_owned())),
            ["openapi", "v2"] => return Ok(Self::OpenApiV2),
            ["openapi", "v3"] => return Ok(Self::OpenApiV3),
            ["api", version, ref rest @ ..] => (String::new(), version.to_owned(), rest),
            ["apis", group, version, ref rest @ ..] => (group.to_owned(), version.to_owned(), rest),
            _ => return Err(Reason::NotFound.status(format!("the fleet has nothing at {}", quoted(path)))),
        };
        let (namespace, plural, rest) = match rest {
            [] => return Ok(Self::Resources { group, version }),
            ["namespaces", namespace, plural, rest @ ..] => (Some((*namespace).to_owned()), plural, rest),
            [plural, rest @ ..] => (None, plural, rest),
        };
        let (plural, name) = ((*plural).to_owned(), rest.first().map(|name| (*name).to_owned()));
        let objects =
            Objects { group, version, plural, namespace, name, has_subresource: rest.len() > 1, ..Objects::default() };
        Ok(Self::Objects(objects.with_query(query)?.into()))
    }
}

#[cfg(test)]
mod tests {
    use outrigger_model::Kind;
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    const QUERY: &str = "(labelSelector=(outrigger.dev/cluster(=a|!=a|=|\\+in\\+\\(a,b\\)),|%00)?x&)?\
        (fieldSelector=(metadata.name(space)?(=|!=)(a.web|b.web|web|a.%00|n|),){0,3})?";

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(29), cases: 1024, ..ProptestConfig::default() })]

        #[test]
        fn the_database_is_never_told_to_leave_out_what_was_chosen(
            path in "/api/v1(/namespaces/(n|m|%00))?/pods(/a.web|/web|/a.)?",
            query in QUERY,
        ) {
            let Ok(Asked::Objects(objects)) = Asked::parse(&format!("{path}?{query}")) else { return Ok(()) };
            let mut filter = Filter::all("p", Kind::Object);
            objects.choice.narrow(&mut filter);
            let shown = format!("{filter:?}");
            prop_assert!(!shown.contains("\\0"));
            for (cluster, namespace) in [("a", "n"), ("a", "m"), ("b", "n"), ("a", "")] {
                let object = serde_json::json!({
                    "kind": "", "cluster": cluster, "namespace": namespace, "name": "web", "uid": "0".repeat(32), "labels": {},
                    "generation": 0, "revision": 1, "created_at": std::time::UNIX_EPOCH, "spec": "", "status": "", "location": "", "scope": "",
                });
                if objects.choice.has(&serde_json::from_value(object).unwrap()) {
                    prop_assert!(["", cluster].contains(&&*filter.cluster) && ["", namespace].contains(&&*filter.namespace));
                    prop_assert!(filter.names.as_ref().is_none_or(|names| names == &["web"]));
                }
            }
        }
    }
}
