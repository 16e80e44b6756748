//! Searching a million runs and their audit entries, beside a hundredth as many.

use std::time::Instant;

use anyhow::ensure;
use outrigger_e2e::Stack;
use serde_json::Value;

use crate::{
    growth::copy_first_run,
    paced::millis,
    report::{Report, percentile},
};

const PEER: &str = "a hundredth of the size";
const SAMPLES: usize = 9;
/// Each with whether it finds anything. To find nothing, a search must rule out all that there is.
const SEARCHES: [(&str, &str, bool); 8] = [
    ("What failed on a machine on a day", "runs?machine=m7&phase=Failed,TimedOut,Lost&since=21d&until=20d", true),
    ("A machine's runs", "runs?machine=m7", true),
    ("A machine that has none", "runs?machine=none", false),
    ("A job's runs of a day", "runs?job=j7&since=21d&until=20d", true),
    ("All runs of a day", "runs?since=21d&until=20d", true),
    ("The runs that wait", "runs?phase=Queued", false),
    ("The audit entries of one run", "audit?target=run/one", true),
    ("The audit entries of a person, on a day", "audit?actor=p7@example.com&since=21d&until=20d", true),
];

/// Over 30 days, 100 machines, 50 jobs and 20 people. About one in a hundred has failed.
async fn installation(runs: usize) -> anyhow::Result<Stack> {
    let stack = Stack::start_with(&[], &[("CONTROL__RETENTION__RUNS", "60d")]).await;
    stack.cli(&["run", "--", "/bin/true"]).await.ok();
    copy_first_run(&stack, runs).await?;
    let (sql, _connection) = stack.sql("database-superuser.url").await;
    let spread = format!(
        "UPDATE runs SET machine = 'm' || id % 100, labels = jsonb_build_object('outrigger.dev/job', 'j' || id % 50),
            created_at = now() - ({runs} - id) * interval '30d' / {runs}, started_by = 'p' || id % 20 || '@example.com',
            phase = CASE WHEN id % 10000 < 100 OR id / 100 = {runs} * 19 / 6000 THEN 'Failed' ELSE phase END;
         UPDATE resources SET created_at = now() - interval '31d' WHERE kind = 'Project';
         INSERT INTO audit (project, at, actor, action, targets, detail)
         SELECT project, created_at, started_by, 'run', ARRAY['run/' || CASE id WHEN 7 THEN 'one' ELSE name END, 'machine/' || machine],
                'as the default user: /bin/true' FROM runs ORDER BY id"
    );
    for statement in [&spread, "VACUUM FULL runs", "VACUUM ANALYZE", "CHECKPOINT"] {
        sql.batch_execute(statement).await?;
    }
    Ok(stack)
}

async fn search(stack: &Stack, route: &str, finds: bool) -> anyhow::Result<f64> {
    let mut times = Vec::new();
    for _ in 0..SAMPLES {
        let began = Instant::now();
        let page = stack.rest(&format!("GET {route}&limit=50"), Value::Null).await;
        times.push(millis(began.elapsed()));
        ensure!(page.json(200)["items"][0].is_object() == finds, "{route} gave {}", page.text());
    }
    Ok(percentile(&times, 50))
}

pub async fn measure(report: &mut Report, rounds: u32) -> anyhow::Result<()> {
    let (small, large) = (installation(10_000).await?, installation(1_000_000).await?);
    for _ in 0..rounds {
        for (work, route, finds) in SEARCHES {
            let times = [search(&small, route, finds).await?, search(&large, route, finds).await?];
            report.of(work, "ms").beside(PEER, times);
        }
    }
    Ok(())
}
