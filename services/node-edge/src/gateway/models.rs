//! OpenAI's routes, which find their provider by `model`.

use http::{
    HeaderValue, Method, StatusCode,
    header::{ACCEPT_ENCODING, ALLOW, CONTENT_LENGTH},
};
use http_body_util::Full;
use hyper::body::Incoming;
use outrigger_access::Grant;
use outrigger_model::names::quoted;
use serde_json::{Value, json};

use super::{
    Answer, Call, Gateway, browser,
    carry::{Destination, Journey},
    heads,
    meter::Meter,
    prompt::{self, Prompt},
    reply::{Refusal, Reply},
    rights::Callee,
    upload::Upload,
};

fn may_use(grant: &Grant, model: &str) -> bool {
    grant.limits.models.is_empty() || grant.limits.models.iter().any(|name| name == model)
}

/// A token is not told of models that it may not use.
fn unknown(model: &str) -> Refusal {
    Refusal::new(
        StatusCode::NOT_FOUND,
        format!("this token has no model {}; GET /v1/models lists those that it has", quoted(model)),
    )
    .code("model_not_found")
}

impl Gateway {
    pub(super) async fn models(&self, mut call: Call, path: String, body: Incoming) -> Answer {
        browser::take_session(&mut call.parts.headers, call.caller.secure);
        let grant = self.authenticate(&mut call, None).await?;
        let (method, one) = match path.as_str() {
            "chat/completions" | "completions" | "embeddings" | "responses" => (Method::POST, None),
            "models" => (Method::GET, None),
            _ => {
                let known = "the gateway has /v1/chat/completions, /v1/completions, /v1/embeddings, /v1/responses and /v1/models; a provider's other paths are under /p/NAME/";
                (
                    Method::GET,
                    Some(
                        path.strip_prefix("models/")
                            .ok_or_else(|| Refusal::new(StatusCode::NOT_FOUND, known).code("unknown_url"))?,
                    ),
                )
            }
        };
        if call.parts.method != method && (&call.parts.method, &method) != (&Method::HEAD, &Method::GET) {
            let mut response =
                Refusal::new(StatusCode::METHOD_NOT_ALLOWED, format!("this route takes {method}")).into_response(true);
            response
                .headers_mut()
                .insert(ALLOW, HeaderValue::from_static(if method == Method::GET { "GET, HEAD" } else { "POST" }));
            return Ok(response);
        }
        let reach = self.reach(&grant).await?;
        let reaches = |name: &str| Callee::provider(name, false).is_open_to(&self.edge, &grant, &reach);
        if method == Method::GET {
            let mut shown = self.edge.directory.provider_names(&grant.project);
            shown.retain(|name| reaches(name));
            return self.list(&grant, &shown, one).map(|list| Reply::json(&list));
        }

        self.rates.spend(&grant)?;
        let (body, memory) = prompt::read(body, &self.memory, grant.account()).await?;
        let Prompt { model, body, plain } = Prompt::parse(body, path.ends_with("completions"))
            .map_err(|why| Refusal::new(StatusCode::BAD_REQUEST, why))?;
        let mut all = self.edge.directory.providers_of(&grant.project, &grant.cluster, &model);
        all.retain(|name, _| reaches(name));
        if !all.is_empty() && !may_use(&grant, &model) {
            self.forbidden(&call, &grant, None, "the token is held to other models");
            all.clear();
        }
        if all.is_empty() {
            return Err(unknown(&model));
        }
        // The meter reads the reply, so it must not be compressed.
        call.parts.headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        call.parts.headers.insert(CONTENT_LENGTH, body.len().into());
        let target = call.parts.uri.path_and_query().map(ToString::to_string).unwrap_or_default();
        let memory = std::sync::Arc::new(memory);
        let journey = Journey {
            project: grant.project.clone(),
            callees: all.keys().map(|name| Callee::provider(name, false)).collect(),
            grant: Some(grant),
            destination: Destination::Providers { all, model },
            head: heads::request(&mut call, target, "", &Full::new(body.clone()))?,
            meter: Some(Meter::new(plain.is_some()).of_prompt(body.len())),
            upload: Upload::whole(body, memory.clone()),
            plain: plain.map(|plain| (plain.len(), Upload::whole(plain, memory))),
            prefix: String::new(),
        };
        self.carry(call, journey).await
    }

    fn list(&self, grant: &Grant, shown: &[String], one: Option<&str>) -> Result<Value, Refusal> {
        let mut models =
            self.edge.directory.models(&grant.project, &grant.cluster, |name| shown.iter().any(|it| it == name));
        models.retain(|model, _| may_use(grant, model));
        let describe = |(model, provider)| json!({"id": model, "object": "model", "created": 0, "owned_by": provider});
        let Some(one) = one else {
            return Ok(json!({"object": "list", "data": models.into_iter().map(describe).collect::<Vec<_>>()}));
        };
        let name = percent_encoding::percent_decode_str(one).decode_utf8_lossy();
        models.remove_entry(&*name).map(describe).ok_or_else(|| unknown(&name))
    }
}
