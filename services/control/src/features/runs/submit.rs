//! Turns submissions into runs: all of them, or none.

use std::collections::{HashMap, hash_map::Entry};

use outrigger_db::{resources::Stored, writes::Mode};
use outrigger_model::names;
use outrigger_proto::{
    Reason,
    v1::{Submission, Submitted, applied::Outcome},
};
use tonic::Status;

use super::{invalid, keys, naming};
use crate::{Control, auth::Principal, placement::choice::Choices};

impl Control {
    async fn earlier_runs(&self, project: &str, names: &[&str]) -> Result<HashMap<String, Stored>, Status> {
        let found = if names.is_empty() { Vec::new() } else { self.db.find_runs(project, names).await? };
        Ok(found.into_iter().map(|run| (run.name.clone(), run)).collect())
    }

    pub(super) async fn submit_all(
        &self,
        principal: &Principal,
        project: &str,
        runs: &[Submission],
    ) -> Result<Vec<Submitted>, Status> {
        let names: Vec<_> = runs.iter().map(|run| naming::name(&run.job, &run.idempotency_key)).collect();
        let keyed = runs.iter().zip(&names).filter(|(run, _)| !run.idempotency_key.is_empty());
        let earlier = self.earlier_runs(project, &keyed.map(|(_, name)| name.as_str()).collect::<Vec<_>>()).await?;

        let (mut templates, mut choices) = (HashMap::new(), Choices::new(&self.db, project));
        let (mut admitted, mut new, mut submitted) = (Vec::new(), Vec::new(), Vec::new());
        let (mut seen, mut bytes) = (HashMap::new(), 0);
        for (run, name) in runs.iter().zip(&names) {
            names::check_labels("labels", &run.labels).map_err(invalid)?;
            // It would count as that job's, for its overlap and its alerts.
            if run.labels.get(names::JOB_LABEL).is_some_and(|job| *job != run.job) {
                return Err(
                    Reason::Invalid.status(format!("the label {} is only for that job's runs", names::JOB_LABEL))
                );
            }
            if let Some(earlier) = earlier.get(name) {
                principal.may_change(&earlier.scope)?;
                let rollout = keys::check_same(run, earlier)?.rollout.is_some();
                submitted.push(Submitted { name: name.clone(), created: false, rollout });
                continue;
            }
            let (template, job_labels) = match templates.entry((&run.job, &run.spec)) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(self.template(principal, project, &run.job, &run.spec).await?),
            };
            if let Some(lane) = template.lane().filter(|_| admitted.is_empty()) {
                self.backlog.refuse_early(lane)?;
            }
            // A few bytes can name a large job.
            bytes += template.spec.len() + job_labels.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>();
            if bytes > crate::MAX_REQUEST_BYTES {
                let why = "the specs of these runs are more than the limit of 16 MiB for one call";
                return Err(Reason::Invalid.status(why));
            }
            // One key may come twice in one call, and is one run then too.
            match seen.insert(name, &run.spec) {
                Some(spec) if *spec != run.spec => return Err(keys::reused(name)),
                Some(_) => {}
                None => {
                    let labels = run.labels.clone().into_iter().chain(job_labels.clone()).collect();
                    let mut one = template.run(Mode::Create, name.clone(), labels);
                    choices.settle(&mut one, "").await?;
                    admitted.push(one);
                    new.push(submitted.len());
                }
            }
            submitted.push(Submitted { name: name.clone(), created: false, rollout: template.is_rollout() });
        }
        if admitted.is_empty() {
            return Ok(submitted);
        }
        for (index, result) in new.into_iter().zip(self.store(principal, project, admitted, false).await?) {
            submitted[index].created = result.outcome() == Outcome::Created;
            // Another call with the same key has come in between.
            if !submitted[index].created
                && let Some((_, earlier)) = self.db.find_run(project, &names[index]).await?
            {
                keys::check_same(&runs[index], &earlier)?;
            }
        }
        Ok(submitted)
    }
}
