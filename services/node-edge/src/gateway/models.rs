//! The model routes, which find their provider by `model`.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use http::{
    HeaderValue, StatusCode,
    header::{ACCEPT_ENCODING, ALLOW, CONTENT_LENGTH, CONTENT_TYPE},
};
use http_body_util::Full;
use hyper::body::Incoming;
use outrigger_access::Grant;
use outrigger_model::{
    names::{is_same_model, quoted},
    rights::Reach,
};
use serde_json::{Value, json};

use super::{
    Answer, Call, Gateway, browser,
    carry::Return,
    demand::Demand,
    endpoints::{Endpoint, Work},
    failover::Inference,
    form, heads, intake,
    meter::Meter,
    prompt::Prompt,
    refusal::{Refusal, SPENT, Shape},
    reply::Reply,
    rights::Callee,
    tally::Tally,
};
use crate::{
    budgets::{Denial, Reservation},
    directory::Target,
};

const ROUTES: &str = "the gateway has /v1/chat/completions, /v1/completions, /v1/embeddings, /v1/responses, /v1/messages and \
    /v1/models, and the routes for audio, images, moderations, rerank and tokenize; a provider's other paths are under /p/NAME/";

fn may_use(grant: &Grant, model: &str) -> bool {
    grant.limits.models.is_empty() || grant.limits.models.iter().any(|name| is_same_model(name, model))
}

/// A token is not told of models that it may not use.
fn unknown(model: &str) -> Refusal {
    Refusal::new(
        StatusCode::NOT_FOUND,
        format!("this token has no model {}; GET /v1/models lists those that it has", quoted(model)),
    )
    .code("model_not_found")
}

fn invalid(why: impl Into<String>) -> Refusal {
    Refusal::new(StatusCode::BAD_REQUEST, why)
}

fn describe(shape: Shape, (model, provider): (&String, &String)) -> Value {
    match shape {
        Shape::Anthropic => {
            json!({"id": model, "type": "model", "display_name": model, "created_at": "1970-01-01T00:00:00Z"})
        }
        _ => json!({"id": model, "object": "model", "created": 0, "owned_by": provider}),
    }
}

fn list(shape: Shape, models: &BTreeMap<String, String>) -> Value {
    let (data, mut names) = (models.iter().map(|model| describe(shape, model)).collect::<Vec<_>>(), models.keys());
    match shape {
        Shape::Anthropic => {
            json!({"data": data, "has_more": false, "first_id": names.clone().next(), "last_id": names.next_back()})
        }
        _ => json!({"object": "list", "data": data}),
    }
}

/// A caller of the model routes, once its token is known.
struct Asker<'a> {
    gateway: &'a Arc<Gateway>,
    grant: Arc<Grant>,
    reach: Arc<Reach>,
}

impl Asker<'_> {
    fn reaches(&self, provider: &str) -> bool {
        Callee::provider(provider, false).is_open_to(&self.gateway.edge, &self.grant, &self.reach)
    }

    /// Each with its first provider.
    fn models(&self) -> BTreeMap<String, String> {
        let (directory, grant) = (&self.gateway.edge.directory, &self.grant);
        let mut shown = directory.provider_names(&grant.project);
        shown.retain(|name| self.reaches(name));
        let mut models = directory.models(&grant.project, &grant.cluster, |name| shown.iter().any(|it| it == name));
        models.retain(|model, _| may_use(grant, model));
        models
    }

    fn targets(&self, model: &str) -> Vec<Target> {
        let mut targets = self.gateway.edge.directory.targets(&self.grant.project, &self.grant.cluster, model);
        targets.iter_mut().for_each(|target| target.providers.retain(|name, _| self.reaches(name)));
        targets.retain(|target| !target.providers.is_empty());
        targets
    }

    fn why_not(&self, model: &str) -> Refusal {
        let (directory, project) = (&self.gateway.edge.directory, &self.grant.project);
        if may_use(&self.grant, model) && directory.is_dead_end(project, model) {
            let why = format!("no provider has any target of Model {}; see `outrigger get models`", quoted(model));
            return Refusal::unavailable(why).code("no_node");
        }
        unknown(model)
    }

    /// Narrows a search for a stored response to its seat, if this replica remembers that.
    fn narrow(&self, id: &str, targets: &mut Vec<Target>) -> Option<crate::slots::SeatId> {
        let (seat, model) = self.gateway.stored.find(&self.grant.project, id)?;
        let has_seat = |target: &Target| target.providers.contains_key(&*seat.provider);
        let own =
            targets.iter().position(|it| has_seat(it) && it.model == model).or(targets.iter().position(has_seat))?;
        *targets = vec![targets.swap_remove(own)];
        Some(seat)
    }

    async fn serve(&self, call: Call, request: Inference<'_>, mut tally: Tally, stores: bool) -> Answer {
        let names = request.targets.iter().flat_map(|target| target.providers.keys());
        let mut revocation =
            self.gateway.revocation(Some(&self.grant), names.map(|it| Callee::provider(it, false)).collect());
        let served = revocation.unless(self.gateway.infer(request, &mut tally)).await;
        let (answered, target) = served.inspect_err(|refusal| tally.answered(refusal.status))?;
        tally.stored_on = stores.then(|| answered.seat.clone());
        let provider = target.providers.get(&*answered.seat.provider).map(|spec| &**spec);
        self.gateway.carry_back(
            call,
            answered,
            Return { provider, prefix: "", is_shared: true, upgrade: "", revocation, tally },
        )
    }

    fn inference<'a>(
        &'a self,
        call: &mut Call,
        targets: &'a [Target],
        has_body: bool,
    ) -> Result<Inference<'a>, Refusal> {
        // The meter reads the reply, so it must not be compressed.
        call.parts.headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        call.parts.headers.remove(CONTENT_LENGTH);
        call.parts.headers.remove(http::header::UPGRADE);
        call.parts.headers.remove(http::header::COOKIE);
        let path = call.parts.uri.path_and_query().map(ToString::to_string).unwrap_or_default();
        let mut head = heads::request(call, path, "", &Full::<bytes::Bytes>::default())?;
        head.end = !has_body;
        let (grant, address) = (&*self.grant, call.caller.address.ip());
        Ok(Inference {
            grant,
            address,
            targets,
            head,
            body: None,
            plain: None,
            chain: None,
            is_search: false,
            only: None,
        })
    }

    async fn posted(&self, mut call: Call, work: Work, body: Incoming) -> Answer {
        let (gateway, grant) = (self.gateway, &*self.grant);
        let (body, memory) = intake::read(body, &gateway.memory, grant.account()).await?;
        let kind = call.parts.headers.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default();
        // The origin must read the body as the gateway has.
        let (prompt, kind) = match kind.to_ascii_lowercase().starts_with("multipart/form-data") {
            true if work == Work::Other => form::parse(body, kind).await.map_err(invalid)?,
            _ => (Prompt::parse(body, work == Work::Completion).map_err(invalid)?, "application/json".into()),
        };
        call.parts.headers.insert(CONTENT_TYPE, kind.parse().map_err(|_| invalid("its type is malformed"))?);
        let mut targets = self.targets(&prompt.model);
        if !targets.is_empty() && !may_use(grant, &prompt.model) {
            gateway.forbidden(&call, grant, None, "the token is held to other models");
            targets.clear();
        }
        if targets.is_empty() {
            return Err(self.why_not(&prompt.model));
        }

        let writes = matches!(work, Work::Completion | Work::Response | Work::Message);
        let mut tally = Tally::new(gateway, &grant.project, Some(grant));
        if work != Work::Counting {
            let Demand { input, output, is_background } = prompt.demand;
            let (output, is_background) = (if writes { output } else { 0 }, is_background && work == Work::Response);
            tally.reservation = gateway.reserve(grant, Demand { input, output, is_background }).await?;
            tally.meter = Some(Meter::new(prompt.plain.is_some(), input));
        }
        let previous =
            prompt.previous_response.as_deref().filter(|_| !matches!(work, Work::Completion | Work::Message));
        let only = previous.and_then(|id| self.narrow(id, &mut targets));
        let has_choice = writes && gateway.routes_by_prefix && !prompt.texts.is_empty();
        let request = Inference {
            chain: has_choice.then(|| (gateway.prefixes.chain(&prompt.texts), prompt.goes_on())),
            is_search: previous.is_some(),
            only,
            body: Some((prompt.body, Arc::new(memory))),
            plain: prompt.plain,
            ..self.inference(&mut call, &targets, true)?
        };
        self.serve(call, request, tally, work == Work::Response).await
    }

    /// The request names no model, so any provider of a model that the token has may have the response.
    async fn stored(&self, mut call: Call, id: &str) -> Answer {
        let providers =
            self.models().keys().flat_map(|model| self.targets(model)).flat_map(|target| target.providers).collect();
        let mut targets = vec![Target { providers, model: String::new() }];
        if targets[0].providers.is_empty() {
            return Err(Refusal::new(StatusCode::NOT_FOUND, "this token has no model, and so no response"));
        }
        let only = self.narrow(id, &mut targets);
        let request = Inference { is_search: true, only, ..self.inference(&mut call, &targets, false)? };
        self.serve(call, request, Tally::new(self.gateway, &self.grant.project, Some(&self.grant)), false).await
    }
}

impl Gateway {
    /// Sets aside what a request may use of its token's budget, if that has one.
    pub(super) async fn reserve(&self, grant: &Grant, demand: Demand) -> Result<Option<Reservation>, Refusal> {
        if demand.is_background && grant.limits.budget > 0 {
            return Err(invalid(
                "the tokens of a background response cannot be counted, so it needs a token that has no budget",
            ));
        }
        let tokens = u64::from(demand.input) + demand.output;
        self.edge.budgets.reserve(grant, tokens, &self.edge.records).await.map_err(|denial| {
            let period = outrigger_model::Duration::from_millis(grant.limits.budget_period_ms);
            let budget = format!("this token's budget of {} tokens in {period}", grant.limits.budget);
            match denial {
                Denial::Spent { renews_in } => {
                    let at = jiff::Timestamp::now() + renews_in + Duration::from_secs(1);
                    Refusal::too_many(format!("{budget} is spent; it renews at {at:.0}"), renews_in).code(SPENT)
                }
                Denial::Reserved => {
                    Refusal::too_many(format!("requests in flight may use the rest of {budget}"), Duration::ZERO)
                        .code("rate_limit_exceeded")
                }
                Denial::Unknown => Refusal::unavailable(format!("control cannot say what is left of {budget}")),
            }
        })
    }

    pub(super) async fn models(self: &Arc<Self>, mut call: Call, shape: Shape, body: Incoming) -> Answer {
        browser::take_session(&mut call.parts.headers, call.caller.secure);
        let (grant, uri) = (self.authenticate(&mut call, None).await?, call.parts.uri.clone());
        let (endpoint, methods) =
            Endpoint::of(uri.path()).ok_or_else(|| Refusal::new(StatusCode::NOT_FOUND, ROUTES).code("unknown_url"))?;
        if !methods.contains(&call.parts.method) {
            let methods = methods.iter().map(http::Method::as_str).collect::<Vec<_>>().join(", ");
            let mut response = Refusal::new(StatusCode::METHOD_NOT_ALLOWED, format!("this route takes {methods}"))
                .into_response(shape);
            response.headers_mut().extend(methods.parse().map(|methods| (ALLOW, methods)));
            return Ok(response);
        }
        call.count_in(&self.requests_in_progress, &grant)?;
        let asker = Asker { gateway: self, reach: self.reach(&grant).await?, grant };
        match endpoint {
            Endpoint::List => Ok(Reply::json(&list(shape, &asker.models()))),
            Endpoint::OneModel(name) => {
                let (name, models) = (percent_encoding::percent_decode_str(name).decode_utf8_lossy(), asker.models());
                let found =
                    models.get_key_value(&*name).or_else(|| models.iter().find(|(own, _)| is_same_model(own, &name)));
                Ok(Reply::json(&describe(shape, found.ok_or_else(|| unknown(&name))?)))
            }
            Endpoint::Posted(work) => {
                self.rates.spend(&asker.grant)?;
                asker.posted(call, work, body).await
            }
            Endpoint::Stored(id) => {
                self.rates.spend(&asker.grant)?;
                asker.stored(call, id).await
            }
        }
    }
}
