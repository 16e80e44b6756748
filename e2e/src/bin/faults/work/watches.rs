//! Writers of Objects, and watchers with several filters.

use std::cell::{Cell, RefCell};

use anyhow::{Context, ensure};
use futures::{TryStreamExt, future::try_join_all};
use jiff::Timestamp;
use outrigger_client::{Client, Filter, Kind, Reason, Resource};
use outrigger_e2e::{Watched, Write};
use rand::RngExt;
use serde_json::json;
use tokio::time::sleep;

use super::{POLL, Work, insist};

const WRITERS: usize = 2;
const CLUSTERS: [&str; 2] = ["berlin", "paris"];
const FILTERS: [(&str, &str); 4] = [("", ""), ("berlin", ""), ("", "web"), ("paris", "db")];

struct Watches<'a> {
    work: &'a Work,
    /// When each write began. Its index is the spec that it wrote.
    begun: RefCell<Vec<Timestamp>>,
    /// The revision of the last write, once there are no more.
    last: Cell<i64>,
}

/// A try that was given up may still arrive, so each names the revisions that it follows.
async fn put(client: &Client, objects: &mut [Resource]) -> anyhow::Result<()> {
    match insist(async || client.apply(objects).await).await {
        Ok(applied) => {
            objects.iter_mut().zip(applied).for_each(|(object, applied)| object.metadata.revision = applied.revision)
        }
        Err(error) if error.reason() == Some(Reason::Conflict) => {
            for object in objects {
                let own = Filter::new(Kind::Object).cluster(&object.metadata.cluster).named(&object.metadata.name);
                let stored = insist(async || client.get(&own).await).await?;
                ensure!(stored.spec == object.spec, "an acknowledged write was lost: {stored:?} is not {object:?}");
                object.metadata.revision = stored.metadata.revision;
            }
        }
        Err(error) => return Err(error).context("a write"),
    }
    Ok(())
}

impl Watches<'_> {
    async fn write(&self, writer: usize) -> anyhow::Result<()> {
        let (client, mut dice) = (self.work.world.client()?, self.work.pace.dice(("writes", writer)));
        let mut objects = CLUSTERS.map(|cluster| {
            let mut object = Resource::new(Kind::Object, format!("w{writer}"), json!(0));
            object.metadata.cluster = cluster.into();
            object
        });
        while !self.work.is_over.get() {
            let spec = self.begun.borrow().len() as u64;
            self.begun.borrow_mut().push(Timestamp::now());
            for object in &mut objects {
                object.spec = spec.into();
                object.metadata.labels.insert("team".into(), if dice.random() { "web" } else { "db" }.into());
            }
            put(&client, &mut objects).await?;
            self.work.history.borrow_mut().writes.extend(objects.iter().map(|Resource { metadata, .. }| Write {
                revision: metadata.revision,
                cluster: metadata.cluster.clone(),
                name: metadata.name.clone(),
                value: Some((metadata.labels["team"].clone(), spec)),
            }));
            sleep(self.work.pace.pause(2 * POLL)).await;
        }
        Ok(())
    }

    async fn watch(&self, (cluster, team): (&'static str, &'static str)) -> anyhow::Result<Watched> {
        let (kind, selector) = (
            format!("the watch of {cluster}/{team}"),
            if team.is_empty() { String::new() } else { format!("team={team}") },
        );
        self.work.expect(&kind);
        let mut stream =
            self.work.world.client()?.watch(&Filter::new(Kind::Object).cluster(cluster).selector(selector), None);
        let mut events = Vec::new();
        loop {
            let event = stream.try_next().await.context(kind.clone())?.context("a watch ended")?;
            if let Some(spec) = event.object.as_ref().and_then(|object| object.spec.as_u64()) {
                self.work.flowed(&kind, self.begun.borrow()[spec as usize]);
            }
            let is_last = event.object.is_none() && event.revision >= self.last.get();
            events.push(event);
            if is_last {
                return Ok(Watched { cluster, team, events });
            }
        }
    }
}

pub async fn work(work: &Work) -> anyhow::Result<()> {
    let watches = Watches { work, begun: RefCell::default(), last: Cell::new(i64::MAX) };
    let writers = async {
        try_join_all((0..WRITERS).map(|writer| watches.write(writer))).await?;
        watches.last.set(work.history.borrow().writes.iter().map(|write| write.revision).max().unwrap_or_default());
        Ok(())
    };
    let (watched, ()) = tokio::try_join!(try_join_all(FILTERS.map(|filter| watches.watch(filter))), writers)?;
    work.history.borrow_mut().watches = watched;
    Ok(())
}
