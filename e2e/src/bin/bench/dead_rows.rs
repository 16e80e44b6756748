//! Runs at a fixed rate, while an open transaction keeps PostgreSQL from removing any dead row.

use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt, stream};

use crate::{
    paced::Arrivals,
    report::Report,
    runs::{Ours, PER_CALL},
};

const MINUTE: Duration = Duration::from_secs(60);

pub async fn measure(report: &mut Report, minutes: u32) -> anyhow::Result<()> {
    let ours = Ours::start_with(100_000_000, crate::runs::SLOTS, Duration::ZERO).await?;
    ours.round(2000, PER_CALL, 4).await?;
    let best = ours.round(30_000, PER_CALL, 4).await?;
    let calls_a_second = (best / 2.0 / PER_CALL as f64).ceil();
    let offered = calls_a_second * PER_CALL as f64;
    report.of("The best rate", "a second").is(best);

    let (other, _connection) = ours.stack.sql("database-superuser.url").await;
    other.batch_execute("SET idle_in_transaction_session_timeout = 0").await?;
    other.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM projects").await?;
    let arrivals =
        stream::unfold(Arrivals::a_second(calls_a_second as u32), async |mut all| Some((all.next().await, all)));
    let (mut submitted, before) = (0, ours.handled());
    let watch = async {
        for minute in 1..=minutes {
            let (began, handled) = (Instant::now(), ours.handled());
            tokio::time::sleep(MINUTE).await;
            let rate = (ours.handled() - handled) as f64 / began.elapsed().as_secs_f64();
            let figure = report.of(format!("Runs in minute {minute}"), "a second").beside("submitted", [offered, rate]);
            (minute == minutes).then(|| figure.at_least(0.95));
        }
    };
    let calls = arrivals.take_until(watch).inspect(|_| submitted += PER_CALL).map(|_| ours.submit(PER_CALL));
    calls.buffer_unordered(64).try_collect::<()>().await?;

    other.batch_execute("COMMIT").await?;
    let (began, backlog) = (Instant::now(), before + submitted - ours.handled());
    ours.recorded(before + submitted).await?;
    report.of("Runs that wait when the transaction ends", "runs").is(backlog as f64);
    report.of("Until they have all run", "s").is(began.elapsed().as_secs_f64());
    ours.check(before + submitted).await?;
    let size: i64 = other.query_one("SELECT pg_database_size('postgres')", &[]).await?.get(0);
    report.of("The database, for each run", "bytes").is(size as f64 / (before + submitted) as f64);
    Ok(())
}
