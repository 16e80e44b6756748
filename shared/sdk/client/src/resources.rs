//! Applying, reading and deleting resources.

use std::time::SystemTime;

use outrigger_model::kinds::Phase;
pub use outrigger_model::views::Outcome;
use outrigger_proto::v1::{
    self, ApplyRequest, DeleteRequest, GetRequest, ListRequest, resource_service_client::ResourceServiceClient,
};

use crate::{Client, Kind, Resource, Result, answer};

/// Chooses resources of one kind.
#[derive(Clone, Debug)]
pub struct Filter(pub(crate) v1::Filter);

impl Filter {
    /// All of a kind, in all clusters.
    pub fn new(kind: Kind) -> Self {
        Self(v1::Filter { kind: kind.to_string(), ..v1::Filter::default() })
    }

    /// Only those of a cluster. Empty is all.
    pub fn cluster(self, cluster: impl Into<String>) -> Self {
        Self(v1::Filter { cluster: cluster.into(), ..self.0 })
    }

    /// Only those of a namespace. Empty is all.
    pub fn namespace(self, namespace: impl Into<String>) -> Self {
        Self(v1::Filter { namespace: namespace.into(), ..self.0 })
    }

    /// Only those whose labels match, as in `team=web,tier in (a,b)`.
    pub fn selector(self, selector: impl Into<String>) -> Self {
        Self(v1::Filter { label_selector: selector.into(), ..self.0 })
    }

    /// The one of these that has a name. The selector is dropped.
    pub fn named(self, name: impl Into<String>) -> Reference {
        Reference { filter: self.selector(""), name: name.into() }
    }
}

/// Narrows a list of runs beyond its [`Filter`]. A part that is empty does not.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct RunSearch {
    /// Any of these.
    pub phases: Vec<Phase>,
    /// The machine that it is on or ended on, or else the one that its placement names.
    pub machine: String,
    /// The job that it is of.
    pub job: String,
    /// Those that were due, or else asked for, from this time.
    pub since: Option<SystemTime>,
    /// The same, before this time.
    pub until: Option<SystemTime>,
}

/// Names one resource.
#[derive(Clone, Debug)]
pub struct Reference {
    pub(crate) filter: Filter,
    pub(crate) name: String,
}

impl Reference {
    /// In whichever cluster it is. To name the cluster too, use [`Filter::named`].
    pub fn new(kind: Kind, name: impl Into<String>) -> Self {
        Filter::new(kind).named(name)
    }
}

/// One page of a list.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Page {
    /// Runs come newest first; other kinds by cluster, namespace and name.
    pub items: Vec<Resource>,
    /// What to ask for the next page with, if there is one.
    pub next: Option<String>,
    /// A watch from here misses no change that came after the first page.
    pub cursor: String,
}

/// What `apply` did with one resource.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Applied {
    /// Whether it was new, different or the same.
    pub outcome: Outcome,
    /// The revision that it has now.
    pub revision: i64,
}

impl Client {
    pub(crate) fn resources(&self) -> ResourceServiceClient<outrigger_dial::Resending> {
        ResourceServiceClient::new(self.control())
    }

    pub(crate) fn filter(&self, filter: &Filter) -> Option<v1::Filter> {
        Some(v1::Filter { project: self.project.clone(), ..filter.0.clone() })
    }

    pub(crate) fn reference(&self, reference: &Reference) -> Option<v1::Reference> {
        let v1::Filter { project, kind, cluster, namespace, .. } = self.filter(&reference.filter)?;
        Some(v1::Reference { project, kind, name: reference.name.clone(), cluster, namespace })
    }

    /// Creates or updates resources: all of them, or none. A field or a label that an edit has set is kept, unless this apply
    /// or the last one names it. A resource that has its revision is taken whole.
    pub async fn apply(&self, resources: &[Resource]) -> Result<Vec<Applied>> {
        self.write(resources, ApplyRequest::default()).await
    }

    /// What [`Client::apply`] would do.
    pub async fn dry_run(&self, resources: &[Resource]) -> Result<Vec<Applied>> {
        self.write(resources, ApplyRequest { dry_run: true, ..ApplyRequest::default() }).await
    }

    /// Stores resources whole, as an edit that later applies keep. It is for those that were read and changed.
    pub async fn replace(&self, resources: &[Resource]) -> Result<Vec<Applied>> {
        self.write(resources, ApplyRequest { replace: true, ..ApplyRequest::default() }).await
    }

    async fn write(&self, resources: &[Resource], how: ApplyRequest) -> Result<Vec<Applied>> {
        let request = ApplyRequest {
            project: self.project.clone(),
            resources: resources.iter().map(Into::into).collect(),
            ..how
        };
        let results = answer(self.resources().apply(self.request(request))).await?.results;
        let applied =
            results.iter().map(|result| Applied { outcome: result.outcome().into(), revision: result.revision });
        Ok(applied.collect())
    }

    /// One resource. A name that matches in several clusters is an error.
    pub async fn get(&self, reference: &Reference) -> Result<Resource> {
        let response =
            answer(self.resources().get(self.request(GetRequest { reference: self.reference(reference) }))).await?;
        Ok(response.resource.unwrap_or_default().try_into()?)
    }

    /// Up to `size` resources, after the page whose `next` is `after`.
    pub async fn page(&self, filter: &Filter, size: u32, after: Option<&str>) -> Result<Page> {
        self.search(filter, &RunSearch::default(), size, after).await
    }

    /// The same, of the runs that match.
    pub async fn search(&self, filter: &Filter, search: &RunSearch, size: u32, after: Option<&str>) -> Result<Page> {
        let request = ListRequest {
            filter: self.filter(filter),
            page_size: size,
            phase: search.phases.iter().map(|phase| phase.as_str()).collect::<Vec<_>>().join(","),
            machine: search.machine.clone(),
            job: search.job.clone(),
            since: search.since.map(Into::into),
            until: search.until.map(Into::into),
            page_token: after.unwrap_or_default().to_owned(),
            name_contains: String::new(),
        };
        let response = answer(self.resources().list(self.request(request))).await?;
        let items = response.resources.into_iter().map(Resource::try_from).collect::<Result<_, _>>()?;
        Ok(Page {
            items,
            next: Some(response.next_page_token).filter(|next| !next.is_empty()),
            cursor: response.cursor,
        })
    }

    /// Every page, as one.
    pub async fn list(&self, filter: &Filter) -> Result<Page> {
        let mut all = self.page(filter, 1000, None).await?;
        while let Some(after) = all.next {
            let page = self.page(filter, 1000, Some(&after)).await?;
            all.items.extend(page.items);
            all.next = page.next;
        }
        Ok(all)
    }

    /// Deletes a resource, and gives it as it was last.
    pub async fn delete(&self, reference: &Reference) -> Result<Resource> {
        let response =
            answer(self.resources().delete(self.request(DeleteRequest { reference: self.reference(reference) })))
                .await?;
        Ok(response.resource.unwrap_or_default().try_into()?)
    }
}
