//! The state of the installation, and its audit log.

use std::time::Duration;

use outrigger_db::audit::Search;
use outrigger_model::{Kind, names};
use outrigger_proto::{
    Reason,
    v1::{system_service_server::SystemService, *},
};
use tonic::{Request, Response, Status};

use super::Api;
use crate::{
    authz::{Target, Verb, allows, authorise},
    store::span,
};

const AUDIT_PAGE: u32 = 1000;

/// Reads KIND/NAME, and gives the kind as the audit log spells it.
fn audit_target(text: &str) -> Result<(String, String), String> {
    let (kind, name) = text.split_once('/').ok_or("write the target as KIND/NAME, as in job/backup")?;
    let kind = kind.to_ascii_lowercase();
    match kind.trim_end_matches('s') {
        "person" | "people" | "user" => Ok(("person".into(), name.to_ascii_lowercase())),
        other @ ("token" | "join-token" | "release") => Ok((other.into(), name.into())),
        _ => Ok((kind.parse::<Kind>()?.singular(), name.into())),
    }
}

#[tonic::async_trait]
impl SystemService for Api {
    async fn audit(&self, request: Request<AuditRequest>) -> Result<Response<AuditResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let AuditRequest { project, before, page_size, actor, target, since, until } = request.into_inner();
        let project = authorise(&subject, Verb::Get, Target::Audit.of(&project))?;
        let [since, until] = span(since, until)?;
        let target = (!target.is_empty())
            .then(|| audit_target(&target))
            .transpose()
            .map_err(|why| Reason::Invalid.status(why))?;
        let search = Search { before: if before == 0 { i64::MAX } else { before }, actor, target, since, until };
        let size = if page_size == 0 { AUDIT_PAGE } else { page_size.min(AUDIT_PAGE) };
        Ok(Response::new(AuditResponse { entries: self.context.db.audit_page(project, &search, size).await? }))
    }

    async fn usage(&self, request: Request<UsageRequest>) -> Result<Response<UsageResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let UsageRequest { project, by, since_ms, provider, page_token } = request.get_ref();
        let project = authorise(&subject, Verb::Get, Target::Usage.of(project))?;
        if !provider.is_empty() {
            names::check_name(provider).map_err(|why| Reason::Invalid.status(format!("provider {why}")))?;
        }
        if !["token", "model", "provider"].contains(&by.as_str()) {
            return Err(Reason::Invalid.status("usage is by token, model or provider"));
        }
        let since = Some(Duration::from_millis(*since_ms)).filter(|since| !since.is_zero());
        let mut totals = self.context.db.usage(project, by, since, provider, page_token.strip_prefix('>')).await?;
        let next = totals.get(outrigger_db::usage::TOTALS_PER_PAGE - 1).map(|last| format!(">{}", last.key));
        totals.sort_by_key(|total| std::cmp::Reverse(total.requests));
        Ok(Response::new(UsageResponse { totals, next_page_token: next.unwrap_or_default() }))
    }

    async fn status(&self, request: Request<StatusRequest>) -> Result<Response<StatusResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let project = authorise(&subject, Verb::Get, Target::Status.of(""))?;
        let mut services = vec![self.context.lifecycle.status()];
        // Those name providers, of which a token with a cluster sees only some.
        if subject.cluster().is_empty() && !services[0].evidence.is_empty() {
            services[0].evidence.extend(self.certificates.evidence(project));
            let sees_all = allows(&subject, Verb::Apply, Target::Kind(Kind::Project).of(""));
            let mut held = self.context.db.held_projects().await?;
            held.retain(|name| sees_all || name.as_str() == project);
            if !held.is_empty() {
                let advice = format!(
                    "tokens, machines or role bindings are held in project {}, until an owner runs `outrigger restore confirm`",
                    held.join(", ")
                );
                services[0].evidence.insert("restore".into(), advice);
            }
        }
        services.extend(self.services.statuses().await);
        Ok(Response::new(StatusResponse { services }))
    }
}
