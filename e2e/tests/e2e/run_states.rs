//! The run's state machine against a model. The test stands in for placement, the ingress and a worker, by calling the
//! database's functions as they do; control is the real one.

use outrigger_client::{
    Kind, Resource,
    kinds::{Phase, RunStatus},
};
use outrigger_e2e::{Stack, until};
use outrigger_worker::Worker;
use proptest::{
    prelude::*,
    strategy::ValueTree,
    test_runner::{RngSeed, TestRunner},
};
use serde_json::json;
use tokio_postgres::SimpleQueryMessage;

/// A number is that of a lease, counted back from the latest.
#[derive(Clone, Copy, Debug)]
enum Step {
    Offer,
    Start(usize),
    Renew(usize),
    End(usize, Phase),
    Expire,
    Cancel,
    /// With or without the attempt that it held.
    Reconnect(bool),
}

fn step() -> impl Strategy<Value = Step> {
    let lease = || prop_oneof![3 => Just(0), 1 => 1..3_usize];
    let phases =
        prop::sample::select(vec![Phase::Succeeded, Phase::Failed, Phase::Failed, Phase::TimedOut, Phase::Lost]);
    prop_oneof![
        8 => Just(Step::Offer),
        10 => lease().prop_map(Step::Start),
        2 => lease().prop_map(Step::Renew),
        7 => (lease(), phases).prop_map(|(lease, phase)| Step::End(lease, phase)),
        2 => Just(Step::Expire),
        1 => Just(Step::Cancel),
        2 => any::<bool>().prop_map(Step::Reconnect),
    ]
}

#[derive(Debug, Default)]
struct Model {
    most: usize,
    on_lost: bool,
    phase: Phase,
    attempts: Vec<Phase>,
    /// Whether the latest lease holds.
    leased: bool,
    stopping: bool,
}

impl Model {
    fn end_lease(&mut self, how: Phase) {
        if std::mem::take(&mut self.leased) && self.phase == Phase::Running {
            let how = if self.stopping && how != Phase::Succeeded { Phase::Cancelled } else { how };
            let may_repeat = matches!(how, Phase::Failed | Phase::TimedOut) || (how == Phase::Lost && self.on_lost);
            *self.attempts.last_mut().unwrap() = how;
            self.phase = if may_repeat && self.attempts.len() < self.most { Phase::Queued } else { how };
        }
    }

    /// Gives whether an offer is made, or a start or a renewal accepted.
    fn take(&mut self, step: Step) -> Option<bool> {
        let (runs, waits) = (self.leased && self.phase == Phase::Running, self.phase == Phase::Queued);
        match step {
            Step::Offer => return Some(waits && !std::mem::replace(&mut self.leased, true)),
            Step::Start(0) if self.leased && waits => {
                self.phase = Phase::Running;
                self.attempts.push(Phase::Running);
                return Some(true);
            }
            Step::Start(lease) | Step::Renew(lease) => return Some(lease == 0 && runs),
            Step::End(0, how) if runs => self.end_lease(how),
            Step::Expire | Step::Reconnect(false) => self.end_lease(Phase::Lost),
            Step::Cancel if waits => (self.phase, self.leased) = (Phase::Cancelled, false),
            Step::Cancel => self.stopping = true,
            Step::End(..) | Step::Reconnect(true) => {}
        }
        None
    }
}

#[tokio::test]
async fn a_run_follows_its_model_whatever_its_worker_says_and_when() {
    let settings = [("CONTROL__RECOVERY__GRACE", "0s"), ("CONTROL__RECOVERY__REPLICA_TIMEOUT", "1h")];
    let stack = Stack::start_with(&["--no-agent"], &settings).await;
    Worker::join(stack.scratch("m"), &stack.join_token("local").await, "m").await.unwrap();
    let (sql, _connection) = stack.sql("database-owner.url").await;
    let value = async |query: &str| {
        let rows = sql.simple_query(query).await.unwrap();
        rows.iter()
            .find_map(|row| if let SimpleQueryMessage::Row(row) = row { row.get(0).map(str::to_owned) } else { None })
    };
    let connect = async |holds: bool| {
        let change = format!(
            "(SELECT ROW(uid, NULL, '', 1, true, '{{}}', ARRAY(SELECT token FROM leases WHERE {holds}), NULL, NULL, '{{}}')::session_change FROM machines)"
        );
        value(&format!("SELECT concerned FROM change_sessions('default', gen_random_uuid(), ARRAY[{change}])"))
            .await
            .unwrap()
    };

    let mut runner = TestRunner::new(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() });
    let (cases, mut session, mut ends) =
        ((1..4_usize, any::<bool>(), prop::collection::vec(step(), 16)), connect(false).await, Vec::new());
    for case in 0..80 {
        let ((most, on_lost, steps), name) = (cases.new_tree(&mut runner).unwrap().current(), format!("r{case}"));
        let spec = json!({"command": ["true"], "retry": {"attempts": most, "backoff": "0s", "onLost": on_lost}});
        stack.client.apply(&[Resource::new(Kind::Run, &name, spec)]).await.unwrap();
        let (mut model, mut fences) = (Model { most, on_lost, ..Model::default() }, vec!["0, 0, 0".to_owned(); 3]);

        // The last two steps leave nothing for the next case.
        for (index, step) in steps.iter().copied().chain([Step::Cancel, Step::Expire]).enumerate() {
            let fence = |back: usize| format!("ROW({session}, {})::fence", fences[fences.len() - 1 - back]);
            let report = async |starts: String, renewals: String, ends: String| {
                let call = format!(
                    "record_reports('default', ARRAY[{starts}]::fence[], ARRAY[{renewals}]::fence[], '{{}}', ARRAY[{ends}]::ending[])"
                );
                value(&format!("SELECT (starts || renewals)[1] FROM {call}")).await.is_some()
            };
            let none = String::new;
            let accepted = match step {
                Step::Offer => {
                    let claim =
                        format!("(SELECT ROW(lane, ARRAY[{session}], project, NULL, 0)::claim FROM runs LIMIT 1)");
                    let place = format!(
                        "SELECT concat_ws(',', run, attempt, token) FROM place_runs(ARRAY[{claim}], '{{}}', '{{}}', '{{}}', 3600000, 1)"
                    );
                    Some(value(&place).await.map(|fence| fences.push(fence)).is_some())
                }
                Step::Start(back) => Some(report(fence(back), none(), none()).await),
                Step::Renew(back) => Some(report(none(), fence(back), none()).await),
                Step::End(back, how) => {
                    (report(none(), none(), format!("ROW({}, '{how}', NULL, '', NULL)", fence(back))).await, None).1
                }
                Step::Expire => (value("UPDATE leases SET expires_at = now() - interval '1 second'").await, None).1,
                Step::Cancel => (stack.client.cancel(&name).await.unwrap(), None).1,
                Step::Reconnect(holds) => (session = connect(holds).await, None).1,
            };
            let unsettled = "SELECT pg_notify('outrigger', 'test Leases') FROM leases WHERE outcome IS NOT NULL OR expires_at < now()";
            until("control has settled the lease", async || value(unsettled).await.is_none()).await;

            let (expected, status) =
                (model.take(step), stack.get(Kind::Run, &name).await.status_as::<RunStatus>().unwrap());
            let attempts: Vec<_> = status.attempts.iter().map(|attempt| attempt.phase).collect();
            assert_eq!(
                (accepted, status.phase, &attempts),
                (expected, model.phase, &model.attempts),
                "step {index} of {steps:?}: {model:?}"
            );
            let places = value("SELECT (SELECT count(*) FROM queue) + (SELECT count(*) FROM leases)").await.unwrap();
            assert_eq!(places, if model.phase.is_final() { "0" } else { "1" }, "step {index} of {steps:?}");
        }
        ends.push((model.phase, model.attempts.len() > 1));
    }
    for phase in [Phase::Succeeded, Phase::Failed, Phase::Cancelled, Phase::TimedOut, Phase::Lost] {
        assert!(ends.iter().any(|(end, _)| *end == phase), "no case ended {phase}");
    }
    assert!(ends.iter().any(|(_, was_retried)| *was_retried));
}

#[tokio::test]
async fn each_part_of_a_report_reaches_its_own_run_in_whatever_order_they_come() {
    let stack = Stack::start_with(&["--no-agent"], &[("CONTROL__RECOVERY__REPLICA_TIMEOUT", "1h")]).await;
    Worker::join(stack.scratch("m"), &stack.join_token("local").await, "m").await.unwrap();
    let runs = (0..40).map(|index| Resource::new(Kind::Run, format!("r{index}"), json!({"command": ["true"]})));
    stack.client.apply(&runs.collect::<Vec<_>>()).await.unwrap();
    let (sql, _connection) = stack.sql("database-owner.url").await;
    sql.batch_execute(
        "SELECT change_sessions('default', gen_random_uuid(), ARRAY[
             (SELECT ROW(uid, NULL, '', 1, true, '{}', '{}', NULL, NULL, '{}')::session_change FROM machines)]);
         SELECT place_runs(ARRAY[(SELECT ROW(lane, array_fill(session, '{40}'), r.project, NULL, 0)::claim FROM runs r, machines LIMIT 1)],
                           '{}', '{}', '{}', 3600000, 1);
         CREATE TEMP TABLE held AS SELECT run, token, ROW(session, run, attempt, token)::fence AS fence FROM leases;
         SELECT record_reports('default', ARRAY(SELECT fence FROM held ORDER BY md5(run::text)), '{}', '{}', '{}');
         SELECT record_reports('default', '{}', '{}', '{}', ARRAY(
             SELECT ROW(fence, 'Succeeded', 0, run || ' ' || word, NULL)::ending FROM held, unnest('{first,second}'::text[]) word
             ORDER BY word, md5(run || word)))",
    )
    .await
    .unwrap();
    let right = "SELECT count(*) FROM runs r JOIN held h ON (h.run, h.token) = (r.id, r.token)
                 WHERE phase = 'Succeeded' AND reason = id || ' first'";
    assert_eq!(sql.query_one(right, &[]).await.unwrap().get::<_, i64>(0), 40);
}
