//! Testing an alert rule.

use outrigger_model::Kind;
use outrigger_proto::v1::{alert_service_server::AlertService, *};
use tonic::{Request, Response, Status};

use super::Api;
use crate::{
    authz::{self, Target, Verb, authorise},
    features::alerts,
    store::find_one,
};

#[tonic::async_trait]
impl AlertService for Api {
    async fn test_alert_rule(
        &self,
        request: Request<TestAlertRuleRequest>,
    ) -> Result<Response<TestAlertRuleResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let TestAlertRuleRequest { project, rule } = request.get_ref();
        let rules = authz::filter(&subject, Verb::Apply, Kind::AlertRule, project)?;
        authorise(&subject, Verb::Apply, Target::Kind(Kind::AlertRule).within("").some())?;
        let rule = find_one(&self.context.db, &rules, rule).await?;
        Ok(Response::new(TestAlertRuleResponse {
            targets: alerts::test_rule(&self.alerts, &rules.project, &rule).await?,
        }))
    }
}
