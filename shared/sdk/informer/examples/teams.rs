//! Prints each change of a kind in any cluster, and how many objects its team has in all of them.
//!
//! `cargo run -p outrigger-informer --example teams -- objects`

use outrigger_client::{Client, Filter};
use outrigger_informer::{Handler, Informer, Located};

fn team(found: &Located) -> String {
    found.object.metadata.labels.get("team").cloned().unwrap_or_else(|| "none".into())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let kind = std::env::args().nth(1).unwrap_or_else(|| "objects".into()).parse()?;
    let informer = Informer::new(Client::from_env()?, Filter::new(kind));
    informer.add_index("team", |found| vec![team(found)]);

    let cache = informer.clone();
    let show = move |what: &str, found: &Located| {
        let (team, name) = (team(found), &found.object.metadata.name);
        let count = cache.by_index("team", &team).unwrap_or_default().len();
        println!("{what} {name} in {}; team {team} has {count}", found.cluster);
    };
    let (added, updated) = (show.clone(), show.clone());
    let registration = informer.register(
        Handler::all_clusters()
            .on_add(move |found, is_initial| added(if is_initial { "found" } else { "added" }, found))
            .on_update(move |_old, new| updated("updated", new))
            .on_delete(move |found| show("deleted", found)),
    );

    let running = tokio::spawn(informer.run());
    if registration.synced().await {
        println!("synced: {} objects in {} clusters", informer.list().len(), informer.clusters().len());
    }
    Err(running.await?.into())
}
