//! Following manifests that are kept elsewhere: previews, sets, and deleting what the manifests have dropped.

use outrigger_proto::v1::{self, ApplyRequest, WithdrawRequest};
use serde_json::Value;

use crate::{Applied, Client, Error, Kind, Outcome, Reference, Resource, Result, answer};

/// A preview has up to 64 MiB of specs, and their labels beside.
const MAX_REPORT_BYTES: usize = 128 * 1024 * 1024;

/// How [`Client::apply_with`] applies. The default is as [`Client::apply`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ApplyOptions {
    /// Checks everything, but stores nothing.
    pub dry_run: bool,
    /// What the apply creates joins this set. A member of another set is refused.
    pub set: Option<String>,
    /// Moves those to this set instead.
    pub take_over: bool,
    /// Fills [`ApplyReport::absent`]. Nothing is stored unless the caller may get and delete all of those.
    pub find_absent: bool,
    /// Fills [`ApplyReport::previews`]. It needs `dry_run`, and the right to get what would change.
    pub preview: bool,
}

/// What [`Client::apply_with`] did, or would do.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ApplyReport {
    /// One for each resource, in their order.
    pub results: Vec<Applied>,
    /// One for each resource that would be created or updated.
    pub previews: Vec<Preview>,
    /// The members of the set that the apply did not name. Each has only its kind and its key.
    pub absent: Vec<Resource>,
    /// For people to read: what cannot run as things are, such as a job for a machine that has not joined.
    pub warnings: Vec<String>,
}

/// One resource that an apply would change. Neither side has a status.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Preview {
    /// As it is, if it exists.
    pub before: Option<Resource>,
    /// With the labels and the spec that would be stored.
    pub after: Resource,
}

fn member(reference: v1::Reference) -> Result<Resource> {
    let kind: Kind = reference.kind.parse().map_err(|why: String| Error::config(why))?;
    let mut member = Resource::new(kind, reference.name, Value::Null);
    member.metadata.cluster = reference.cluster;
    member.metadata.namespace = reference.namespace;
    Ok(member)
}

impl Client {
    /// [`Client::apply`], as a set or as a preview.
    pub async fn apply_with(&self, resources: &[Resource], options: &ApplyOptions) -> Result<ApplyReport> {
        let set = options.set.clone().unwrap_or_default();
        let request = ApplyRequest {
            project: self.project.clone(),
            resources: resources.iter().map(Into::into).collect(),
            dry_run: options.dry_run,
            set: set.clone(),
            find_absent: options.find_absent,
            preview: options.preview,
            take_over: options.take_over,
            ..ApplyRequest::default()
        };
        let mut service = self.resources().max_decoding_message_size(MAX_REPORT_BYTES);
        let response = answer(service.apply(self.request(request))).await?;
        if response.set != set {
            return Err(Error::config("the server knows no sets, and took this as a plain apply; upgrade it"));
        }
        let (mut results, mut previews) = (Vec::new(), Vec::new());
        for result in response.results {
            let outcome: Outcome = result.outcome().into();
            results.push(Applied { outcome, revision: result.revision });
            if options.preview && outcome != Outcome::Unchanged {
                let after = result.after.ok_or_else(|| Error::config("the server gives no previews; upgrade it"))?;
                let before = result.before.map(Resource::try_from).transpose()?;
                previews.push(Preview { before, after: Resource::try_from(after)? });
            }
        }
        let absent = response.absent.into_iter().map(member).collect::<Result<_>>()?;
        Ok(ApplyReport { results, previews, absent, warnings: response.warnings })
    }

    /// As [`Client::delete`], but it never approves destroying an architecture. With a set, it deletes only a member of that.
    pub async fn withdraw(&self, reference: &Reference, set: Option<&str>) -> Result<Resource> {
        let request = WithdrawRequest { reference: self.reference(reference), set: set.unwrap_or_default().to_owned() };
        let response = answer(self.resources().withdraw(self.request(request))).await?;
        Ok(response.resource.unwrap_or_default().try_into()?)
    }
}
