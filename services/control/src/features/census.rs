//! The gauges of the whole installation. Every replica gives the same values.

use outrigger_db::Db;
use outrigger_runtime::Metrics;
use prometheus_client::metrics::{family::Family, gauge::Gauge};

pub fn register(metrics: &Metrics, db: &Db) {
    let machines = metrics.register("machines", "Machines that are not revoked", Family::<_, Gauge>::default());
    let gauges = [
        metrics.gauge("runs_queued", "Runs that wait for a worker"),
        metrics.gauge("queue_oldest_age_seconds", "How long the run that has been due the longest has waited"),
        metrics.gauge("worker_slots_used", "Runs that are on a machine"),
        machines.get_or_create_owned(&[("phase", "Online")]),
        machines.get_or_create_owned(&[("phase", "Offline")]),
        metrics.gauge("worker_slots", "Slots of the workers that are online"),
    ];
    let db = db.clone();
    metrics.on_scrape(move || {
        let (db, gauges) = (db.clone(), gauges.clone());
        async move {
            let Ok(now) = db.census().await else { return };
            let values = [now.queued, now.oldest_seconds, now.leased, now.online, now.offline, now.slots];
            gauges.iter().zip(values).for_each(|(gauge, value)| _ = gauge.set(value));
        }
    });
}
