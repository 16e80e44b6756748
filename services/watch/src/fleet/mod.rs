//! The fleet: Kubernetes's own API, to read only, over all the mirrors of a project. The edge brings its requests.

mod catalogue;
mod discovery;
mod fields;
mod form;
mod objects;
mod request;
mod version;

use std::sync::Arc;

use futures::{StreamExt, stream};
use outrigger_db::resources::Filter;
use outrigger_model::{Kind, kubernetes};
use outrigger_proto::{
    Reason,
    internal::v1::{ExchangeRequest, ExchangeResponse, fleet_service_server::FleetService},
    v1::Header,
};
use outrigger_runtime::{Lifecycle, grpc::Replies};
use serde_json::{Value, json};
use tonic::{Code, Request, Response, Status};

use self::{catalogue::Catalogues, discovery::Discovery, form::Form, objects::Reading};
pub use self::{request::Asked, version::Version};
use crate::service::Watch;

const JSON: &str = "application/json";

type Body = Replies<ExchangeResponse>;

struct Reply {
    status: u16,
    content_type: &'static str,
    warnings: Vec<String>,
    body: Body,
}

pub struct Fleet {
    watch: Arc<Watch>,
    catalogues: Arc<Catalogues>,
}

fn whole(json: &Value) -> Body {
    stream::iter([Ok(ExchangeResponse { body: format!("{json}\n").into(), ..ExchangeResponse::default() })]).boxed()
}

fn http_status(status: &Status) -> u16 {
    match status.code() {
        _ if matches!(Reason::of(status), Some(Reason::CursorExpired | Reason::CursorForeign)) => 410,
        Code::InvalidArgument => 400,
        Code::Unauthenticated => 401,
        Code::PermissionDenied => 403,
        Code::NotFound => 404,
        Code::ResourceExhausted => 429,
        Code::Unavailable => 503,
        _ => 500,
    }
}

impl Reply {
    fn ok(body: Body) -> Self {
        Self { status: 200, content_type: JSON, warnings: Vec::new(), body }
    }

    fn refusal(status: u16, why: &str) -> Self {
        Self { status, ..Self::ok(whole(&kubernetes::status(status, why))) }
    }

    /// An outage stays an error, and the edge asks again.
    fn of_error(status: Status) -> Result<Self, Status> {
        if status.code() == Code::Unavailable {
            Err(status)
        } else {
            Ok(Self::refusal(http_status(&status), status.message()))
        }
    }

    /// For anything but a read of objects.
    fn elsewhere(asked: Option<&Asked>) -> Self {
        let name = if let Some(Asked::Objects(objects)) = asked { objects.name.as_deref() } else { None };
        let advice = match name.and_then(|name| name.split_once('.')) {
            Some((cluster, name)) => format!("use --context {cluster}, where its name is {name}"),
            None => "use --context CLUSTER, which `outrigger kubeconfig` gives for each cluster".into(),
        };
        Self::refusal(405, &format!("the fleet is a copy that can only be got, listed and watched; {advice}"))
    }
}

impl Fleet {
    pub fn start(lifecycle: &Lifecycle, watch: Arc<Watch>) -> Self {
        let catalogues = Arc::<Catalogues>::default();
        lifecycle.tasks.spawn_loop("catalogues", catalogues.clone().keep_up());
        Self { watch, catalogues }
    }

    async fn reply(&self, request: ExchangeRequest) -> Result<Reply, Status> {
        let grant = self.watch.access.check(&request.secret).await?;
        if grant.target != kubernetes::FLEET {
            return Err(Reason::Forbidden.status("this token is not for the fleet"));
        }
        let asked = Asked::parse(&request.target);
        let has_subresource = matches!(&asked, Ok(Asked::Objects(objects)) if objects.has_subresource);
        if has_subresource || !["GET", "HEAD"].contains(&&*request.method) {
            return Ok(Reply::elsewhere(asked.as_ref().ok()));
        }
        let catalogue = self.catalogues.of(&self.watch, &grant.project).await?;
        let discovery = Discovery { catalogue, confined_to: &grant.cluster };
        let document = |json: Value| Ok(Reply::ok(whole(&json)));
        let mut asked = match asked? {
            Asked::Version => return document(discovery::version()),
            Asked::CoreVersions => return document(discovery::core_versions()),
            Asked::Groups => return document(discovery.groups()),
            Asked::Group(name) => return document(discovery.group(&name)?),
            Asked::Resources { group, version } => return document(discovery.resources(&group, &version)?),
            Asked::OpenApiV3 => return document(json!({"paths": {}})),
            // With no bytes, it is a document of protocol buffers that has no schema.
            Asked::OpenApiV2 => {
                return Ok(Reply { content_type: "application/octet-stream", ..Reply::ok(stream::empty().boxed()) });
            }
            Asked::Objects(objects) => *objects,
        };
        if !request.resume.is_empty() {
            (asked.since, asked.sends_initial_events) = (Some(Version::parse(&request.resume)?), None);
        }
        let (kind, served, warnings) = match discovery.find(&asked) {
            // After a 404 kubectl asks for the object's namespace, and would blame that if it got another.
            Err(status) if asked.plural == "namespaces" && asked.name.is_some() => {
                return Err(Reason::Invalid.status(status.message()));
            }
            // `kubectl describe` would only say that there are none.
            Err(status) if asked.plural == "events" => {
                return Ok(Reply { warnings: vec![status.message().into()], ..Reply::of_error(status)? });
            }
            found => found?,
        };
        let mut filter = Filter::all(&grant.project, Kind::Mirrored(kind));
        asked.choice.narrow(&mut filter);
        let filter = self.watch.confine(&grant, filter).await?;
        let Some(form) = Form::new(kind, served, &request.accept, &asked.include_object) else {
            return Ok(Reply::refusal(406, "the fleet answers only in application/json"));
        };
        let body = Reading { watch: self.watch.clone(), grant: grant.clone(), filter, asked, form }.answer().await;
        // An object may be missing only because its cluster's copy is old.
        Ok(Reply { warnings, ..body.map(Reply::ok).or_else(Reply::of_error)? })
    }
}

#[tonic::async_trait]
impl FleetService for Fleet {
    type ExchangeStream = Body;

    async fn exchange(&self, request: Request<ExchangeRequest>) -> Result<Response<Body>, Status> {
        let resume = request.get_ref().resume.clone();
        let Reply { status, content_type, warnings, body } =
            self.reply(request.into_inner()).await.or_else(Reply::of_error)?;
        let header = |name: &str, value: String| Header { name: name.to_owned(), value: value.into() };
        let warnings = warnings.iter().map(|why| header("warning", kubernetes::warning(why)));
        // Kubernetes's clients try again only if they are told when.
        let retry_after = (status == 429).then(|| header("retry-after", "1".into()));
        let headers = warnings.chain([header("content-type", content_type.into())]).chain(retry_after).collect();
        let head = ExchangeResponse { status: status.into(), headers, resume, ..ExchangeResponse::default() };
        Ok(Response::new(stream::iter([Ok(head)]).chain(body).boxed()))
    }
}
