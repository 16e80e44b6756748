//! Tunnelled bytes, and slots.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, ensure};

use crate::{history::History, work::tunnels::CAPACITY};

/// A body that ends well is whole, in both directions, and no origin sees a request twice.
pub fn bytes(history: &History) -> anyhow::Result<()> {
    let mut unseen: HashMap<_, _> = history.exchanges.iter().map(|exchange| (exchange.id, exchange)).collect();
    for served in &history.served {
        let exchange =
            unseen.remove(&served.id).with_context(|| format!("an origin saw request {} twice", served.id))?;
        ensure!(served.received.is_none_or(|received| received == exchange.sent), "{served:?} is not {exchange:?}");
        ensure!(exchange.echoed.is_none_or(|echoed| echoed == exchange.sent), "a reply is not whole: {exchange:?}");
    }
    ensure!(unseen.values().all(|exchange| exchange.echoed.is_none()), "a request that no origin saw was answered");
    Ok(())
}

/// No origin has more requests than its capacity, and every slot comes back.
pub fn slots(history: &History) -> anyhow::Result<()> {
    // An origin may go on with a request for a moment after it was cancelled, so only the answered ones count.
    let answered: HashSet<_> = history.exchanges.iter().filter(|one| one.echoed.is_some()).map(|one| one.id).collect();
    let served = history.served.iter().filter(|served| answered.contains(&served.id));
    let mut steps: Vec<_> = served.flat_map(|one| [(one.site, one.held.0, 1), (one.site, one.held.1, -1)]).collect();
    steps.sort();
    let mut at_once = 0;
    for (site, _, step) in steps {
        at_once += step;
        ensure!(at_once <= CAPACITY as i32, "the origin of site {site} had {at_once} requests at once");
    }
    ensure!(history.slots_in_use == 0.0, "{} slots are held by no request", history.slots_in_use);
    Ok(())
}
