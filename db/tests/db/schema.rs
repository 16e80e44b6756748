//! Migrating, and the rules that the functions keep.

use std::{fs, path::Path};

use outrigger_db::SCHEMA_VERSION;
use outrigger_model::Kind;

use crate::server::Server;

/// Brings an empty database to an earlier version.
async fn migrate_to(server: &Server, version: usize) {
    let mut files: Vec<_> = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("migrations")
        .read_dir()
        .unwrap()
        .map(|file| file.unwrap().path())
        .collect();
    files.sort();
    let (sql, _connection) = server.sql().await;
    let start = "CREATE SCHEMA outrigger;
                 CREATE TABLE migrations (version integer PRIMARY KEY, name text NOT NULL, applied_at timestamptz NOT NULL DEFAULT now())";
    sql.batch_execute(start).await.unwrap();
    for (number, file) in (1..).zip(&files[..version]) {
        let text = fs::read_to_string(file).unwrap();
        sql.batch_execute(&format!("{text}; INSERT INTO migrations VALUES ({number}, '')")).await.unwrap();
    }
}

#[tokio::test]
async fn the_runs_that_0_1_0_had_under_way_keep_their_owners() {
    let server = Server::empty().await;
    migrate_to(&server, 11).await;
    let under_way = "
        INSERT INTO runs (uid, revision, created_at, due, lost_after_ms, project, name, labels, spec, scope)
        SELECT gen_random_uuid(), 1, now(), now(), 1, 'default', 'r' || n, '{}', '{}', '' FROM generate_series(1, 4) n;
        INSERT INTO scheduled_runs VALUES (1, 'default', 'nightly', false, now()), (2, 'default', 'nightly', true, NULL);
        INSERT INTO children VALUES (1, 3, gen_random_uuid(), true);
        INSERT INTO architectures (uid, project, cluster, namespace, name, run, \"order\")
        VALUES (gen_random_uuid(), 'default', 'c', 'n', 'planning', 4, 'its order'), (gen_random_uuid(), 'default', 'c', 'n', 'idle', NULL, NULL)";
    let (sql, _connection) = server.sql().await;
    sql.batch_execute(under_way).await.unwrap();
    outrigger_db::migrate(&server.owner()).await.unwrap();

    let owned =
        "SELECT concat_ws(' ', run, owner_kind, CASE WHEN owner_kind <> 'Architecture' THEN owner END, held, awaited,
                                  machine IS NOT NULL, check_at IS NOT NULL) FROM owned_runs ORDER BY run";
    assert_eq!(
        server.texts(owned).await,
        ["1 Job nightly f f f t", "2 Job nightly t f f f", "3 Run 1 t t t f", "4 Architecture f t f f"]
    );
    assert_eq!(server.control().order_of(4).await.unwrap().unwrap(), "its order");
}

#[tokio::test]
async fn a_migration_that_must_wait_for_a_table_lets_others_use_it_meanwhile() {
    let server = Server::empty().await;
    migrate_to(&server, 11).await;
    let (backup, _connection) = server.sql().await;
    backup.batch_execute("BEGIN; SELECT FROM resources").await.unwrap();
    let owner = server.owner();
    let others = async {
        while server.texts("SELECT mode FROM pg_locks WHERE NOT granted").await.is_empty() {}
        // Behind a migration that kept waiting, this would wait for ever.
        server.texts("SELECT name FROM resources").await;
        backup.batch_execute("COMMIT").await.unwrap();
    };
    let both = async { tokio::join!(outrigger_db::migrate(&owner), others).0 };
    let applied = tokio::time::timeout(std::time::Duration::from_secs(90), both).await.unwrap().unwrap();
    assert_eq!(applied.len() as i32, SCHEMA_VERSION - 11);
}

#[tokio::test]
async fn no_function_reads_json_as_text_and_the_general_ones_name_no_kind() {
    let server = Server::migrated().await;
    let own = "SELECT proname::text FROM pg_proc WHERE pronamespace = 'outrigger'::regnamespace AND";
    let as_text =
        server.texts(&format!(r"{own} pg_get_functiondef(oid) ~ '\mI?LIKE\M|regexp_|SIMILAR TO|strpos| !?~'")).await;
    assert_eq!(as_text, [""; 0]);

    let kinds: Vec<_> = Kind::ALL.iter().map(Kind::as_str).collect();
    let with_kind = server.texts(&format!("{own} pg_get_functiondef(oid) ~ '''({})'''", kinds.join("|"))).await;
    assert!(with_kind.contains(&"join_machine".into()));
    for general in ["apply_resources", "plan_resources", "write_resources", "delete_resource", "update_statuses"] {
        assert!(!with_kind.contains(&general.into()), "{general} names a kind");
    }
}

#[tokio::test]
async fn only_the_ingresss_functions_have_sentences_for_users() {
    let server = Server::migrated().await;
    let sql = r"SELECT DISTINCT proname::text FROM pg_proc, regexp_matches(regexp_replace(pg_get_functiondef(oid), '--[^\n]*', '', 'g'), '''([^'']*)''', 'g') text
                WHERE pronamespace = 'outrigger'::regnamespace AND prokind = 'f' AND text[1] ~ '[a-z]+ [a-z%]+ [a-z]+' ORDER BY 1";
    assert_eq!(server.texts(sql).await, ["change_sessions", "machine_status"]);
}
