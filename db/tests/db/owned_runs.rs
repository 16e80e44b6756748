//! The moves that every owner of runs has.

use outrigger_db::{
    Db,
    owned_runs::{Begin, Move, Moves, NewRun, Owner},
};
use outrigger_model::kinds::Phase;
use uuid::Uuid;

use crate::server::Server;

fn run(name: &str) -> NewRun {
    NewRun { name: name.into(), spec: "{}".into(), lane: Some(Uuid::nil()), ..NewRun::default() }
}

async fn commit(db: &Db, owner: &Owner, decide: impl FnOnce(&mut Moves)) {
    let mut moves = Moves::of(owner.clone());
    decide(&mut moves);
    db.move_runs("default", &moves.into_rows()).await.unwrap();
}

/// Each run's phase, and where it is.
async fn runs(server: &Server) -> Vec<String> {
    let sql = "SELECT concat_ws(' ', name, phase, (SELECT 'queued' FROM queue WHERE run = id),
                                (SELECT CASE WHEN held THEN 'held' ELSE 'owned' END FROM owned_runs WHERE run = id)) FROM runs ORDER BY id";
    server.texts(sql).await
}

#[tokio::test]
async fn an_owner_holds_releases_stops_and_awaits_its_runs() {
    let server = Server::migrated().await;
    let (db, owner) = (server.control(), Owner::architecture(Uuid::new_v4()));
    commit(&db, &owner, |moves| {
        moves.add(run("a"), Begin::Queued);
        moves.add(run("b"), Begin::Held { reason: Some("it waits".into()) });
        moves.add(run("c"), Begin::Skipped { reason: "it was late".into() });
    })
    .await;
    assert_eq!(runs(&server).await, ["a Queued queued owned", "b Queued held", "c Skipped"]);

    // Two replicas may decide the same.
    for _ in 0..2 {
        commit(&db, &owner, |moves| {
            [(1, Move::Hold), (2, Move::Release)].into_iter().for_each(|(run, what)| moves.push(run, what))
        })
        .await;
        assert_eq!(runs(&server).await, ["a Queued held", "b Queued queued owned", "c Skipped"]);
    }
    commit(&db, &Owner::named(outrigger_model::Kind::Job, "another"), |moves| moves.stop_all("not its own".into()))
        .await;
    commit(&db, &owner, |moves| moves.push(1, Move::End(Phase::Failed, "its machine is gone".into()))).await;
    commit(&db, &owner, |moves| moves.stop_all("enough".into())).await;
    assert_eq!(runs(&server).await, ["a Failed owned", "b Cancelled owned", "c Skipped"]);

    commit(&db, &owner, |moves| {
        [(1, Move::Forget), (2, Move::Delete)].into_iter().for_each(|(run, what)| moves.push(run, what))
    })
    .await;
    assert_eq!(runs(&server).await, ["a Failed", "c Skipped"]);
}

#[tokio::test]
async fn only_a_jobs_first_held_run_has_its_turn_and_only_once_the_earlier_ones_have_ended() {
    let server = Server::migrated().await;
    let db = server.control();
    let held = || Begin::Held { reason: None };
    commit(&db, &Owner::named(outrigger_model::Kind::Job, "busy"), |moves| {
        [Begin::Queued, held(), held()]
            .into_iter()
            .zip(["a", "b", "c"])
            .for_each(|(begin, name)| moves.add(run(name), begin))
    })
    .await;
    commit(&db, &Owner::named(outrigger_model::Kind::Job, "free"), |moves| {
        ["d", "e"].into_iter().for_each(|name| moves.add(run(name), held()))
    })
    .await;
    commit(&db, &Owner::parent_run(1), |moves| moves.add(run("f"), held())).await;
    let turns = async || {
        db.scheduled_turns(outrigger_model::Kind::Job).await.unwrap().iter().map(|turn| turn.run).collect::<Vec<_>>()
    };
    assert_eq!(turns().await, [4]);
    db.cancel("default", 1, "test", "enough").await.unwrap();
    assert_eq!(turns().await, [2, 4]);
}
