//! Trying an alert rule.

use outrigger_proto::v1::{TestAlertRuleRequest, alert_service_client::AlertServiceClient};

use crate::{Client, Result, TestedTarget, answer};

impl Client {
    /// Sends a test alert to each target of an AlertRule, and gives what became of each.
    pub async fn test_alert_rule(&self, rule: &str) -> Result<Vec<TestedTarget>> {
        let request = TestAlertRuleRequest { project: self.project.clone(), rule: rule.to_owned() };
        Ok(answer(AlertServiceClient::new(self.control()).test_alert_rule(self.request(request))).await?.targets)
    }
}
