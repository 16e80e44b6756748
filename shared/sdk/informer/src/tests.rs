use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use futures::FutureExt;
use outrigger_client::{Kind, Resource};
use parking_lot::Mutex;
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use crate::{Handler, Located, Registration, View, hub::Hub};

/// A kind whose objects can move.
fn run(name: impl ToString, cluster: impl ToString, version: u8) -> Located {
    Located {
        cluster: cluster.to_string(),
        object: Arc::new(Resource::new(Kind::Run, name.to_string(), version.into())),
    }
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<String>>>);

impl Log {
    fn handler<T: 'static>(&self, handler: Handler<T>, who: &'static str, show: fn(&T) -> String) -> Handler<T> {
        let [added, updated, deleted] = [(); 3].map(|()| self.clone());
        handler
            .on_add(move |new, is_initial| {
                added.0.lock().push(format!("{who} {} {}", if is_initial { "lists" } else { "adds" }, show(new)))
            })
            .on_update(move |old, new| updated.0.lock().push(format!("{who} updates {} to {}", show(old), show(new))))
            .on_delete(move |old| deleted.0.lock().push(format!("{who} deletes {}", show(old))))
    }

    fn all(&self, who: &'static str) -> Handler<Located> {
        self.handler(Handler::all_clusters(), who, |found| {
            format!("{}{}@{}", found.object.metadata.name, found.object.spec, found.cluster)
        })
    }

    fn follow(&self, hub: &Arc<Hub>, cluster: &'static str) {
        let view = View { hub: hub.clone(), cluster: cluster.into() };
        view.register(
            self.handler(Handler::one_cluster(), cluster, |object| format!("{}{}", object.metadata.name, object.spec)),
        );
    }

    fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock())
    }
}

#[test]
fn a_move_is_one_update_for_all_clusters_and_then_a_delete_and_an_add() {
    let (hub, log) = (Arc::<Hub>::default(), Log::default());
    log.follow(&hub, "paris");
    log.follow(&hub, "berlin");
    hub.register(None, log.all("all"));
    hub.replace(vec![run("a", "berlin", 1)]);
    assert_eq!(log.take(), ["all lists a1@berlin", "berlin lists a1"]);
    hub.put(run("a", "berlin", 2), false);
    assert_eq!(log.take(), ["all updates a1@berlin to a2@berlin", "berlin updates a1 to a2"]);
    hub.put(run("a", "paris", 3), false);
    assert_eq!(log.take(), ["all updates a2@berlin to a3@paris", "berlin deletes a2", "paris adds a3"]);
    assert_eq!(hub.cache(|cache| cache.clusters()), ["paris"]);
    hub.delete(run("a", "paris", 3));
    assert_eq!(log.take(), ["all deletes a3@paris", "paris deletes a3"]);
}

#[test]
fn a_registration_syncs_at_the_bookmark_or_at_once_and_gets_a_replay_only_if_it_asks() {
    let (hub, log) = (Arc::<Hub>::default(), Log::default());
    let (early, removed) = (hub.register(None, Handler::all_clusters()), hub.register(None, log.all("removed")));
    let mut waiting = Box::pin(early.synced());
    assert!(!early.has_synced() && (&mut waiting).now_or_never().is_none());
    removed.remove();
    hub.replace(vec![run("a", "x", 1)]);
    assert_eq!([waiting.now_or_never(), removed.synced().now_or_never()], [Some(true), Some(false)]);

    let (late, asking) = (hub.register(None, log.all("late")), hub.register(None, log.all("asking").with_replay()));
    assert!(late.has_synced() && !asking.has_synced());
    hub.put(run("a", "x", 2), false);
    assert_eq!(log.take(), ["late updates a1@x to a2@x", "asking lists a1@x", "asking updates a1@x to a2@x"]);
    assert!(hub.replay_when_asked().now_or_never().is_none() && asking.has_synced());

    let doomed = Arc::<Hub>::default();
    let registration = doomed.register(None, Handler::all_clusters());
    drop(doomed.begin());
    assert_eq!(registration.synced().now_or_never(), Some(false));
}

#[test]
fn a_callback_may_remove_itself_add_another_or_panic_and_harms_no_other() {
    let (hub, log, own) = (Arc::<Hub>::default(), Log::default(), Arc::new(OnceLock::<Registration>::new()));
    hub.register(None, Handler::all_clusters().on_add(|_, _| panic!("on purpose")));
    let (inner_hub, inner_log, inner_own) = (hub.clone(), log.clone(), own.clone());
    let once = Handler::all_clusters().on_add(move |_, _| {
        inner_own.get().unwrap().remove();
        inner_hub.register(None, inner_log.all("heir"));
    });
    own.get_or_init(|| hub.register(None, once));
    hub.replace(vec![run("a", "x", 1), run("b", "x", 1)]);
    assert_eq!(log.take(), ["heir lists a1@x", "heir lists b1@x"]);
}

#[test]
fn a_second_list_delivers_only_the_difference() {
    let (hub, log) = (Arc::<Hub>::default(), Log::default());
    hub.replace(["same", "changed", "gone", "reborn"].map(|name| run(name, "x", 1)).to_vec());
    hub.register(None, log.all("it"));
    let mut reborn = run("reborn", "x", 1);
    Arc::make_mut(&mut reborn.object).metadata.uid = "another".into();
    hub.replace(vec![run("same", "x", 1), run("changed", "x", 2), reborn, run("new", "x", 1)]);
    let expected = [
        "it deletes gone1@x",
        "it deletes reborn1@x",
        "it updates changed1@x to changed2@x",
        "it adds reborn1@x",
        "it adds new1@x",
    ];
    assert_eq!(log.take(), expected);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

    #[test]
    fn what_handlers_build_from_their_calls_is_what_the_cache_and_its_index_hold(steps in vec((0..8u8, 0..4u8, 0..3u8, 0..3u8), 0..60)) {
        let (hub, mut truth, mut copies) = (Arc::<Hub>::default(), BTreeMap::new(), Vec::new());
        hub.cache(|cache| cache.add_index("version".into(), Box::new(|found| vec![found.object.spec.to_string()])));
        let mut is_listening = false;
        for (step, name, cluster, version) in steps.into_iter().chain([(0, 0, 0, 0)]) {
            let found = run(name, cluster, version);
            match step {
                0 => is_listening = (hub.replace(truth.values().cloned().collect()), true).1,
                1 => is_listening = false,
                2 => {
                    let (copy, only) = (Arc::new(Mutex::new(Vec::new())), (name > 1).then(|| cluster.to_string()));
                    let [added, updated, deleted] = [(); 3].map(|()| copy.clone());
                    let handler = Handler::all_clusters()
                        .on_add(move |new, _| added.lock().push(new.clone()))
                        .on_update(move |old, new| updated.lock().iter_mut().filter(|own| *own == old).for_each(|own| *own = new.clone()))
                        .on_delete(move |old| deleted.lock().retain(|own| own != old));
                    hub.register(only.clone(), handler.with_replay());
                    copies.push((only, copy));
                }
                3 => truth.remove(&name).into_iter().filter(|_| is_listening).for_each(|old| hub.delete(old)),
                _ => {
                    truth.insert(name, found.clone());
                    is_listening.then(|| hub.put(found, false));
                }
            }
        }
        let sorted = |mut list: Vec<Located>| (list.sort_by_key(|found| found.object.metadata.name.clone()), list).1;
        let those = |holds: &dyn Fn(&Located) -> bool| truth.values().filter(|found| holds(found)).cloned().collect::<Vec<_>>();
        prop_assert_eq!(sorted(hub.cache(|cache| cache.list(None))), those(&|_| true));
        prop_assert_eq!(sorted(hub.cache(|cache| cache.by_index("version", "1")).unwrap()), those(&|found| found.object.spec == 1));
        for (only, copy) in copies {
            prop_assert_eq!(sorted(copy.lock().clone()), those(&|found| only.as_ref().is_none_or(|only| *only == found.cluster)));
        }
    }
}
