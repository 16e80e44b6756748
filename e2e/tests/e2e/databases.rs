//! PostgreSQL as people have it: managed, pooled, and named in any of libpq's ways.

use std::{fs, path::Path};

use outrigger_db::Target;
use outrigger_e2e::{Finished, Postgres, Process, Stack, outrigger, own_address};
use outrigger_identity::authority::Authority;

async fn init_and_migrate(dir: &Path, url: &str) -> Finished {
    let mut init = outrigger();
    init.args(["init", "--domain", "example.com", "--dir"]).arg(dir).env("OUTRIGGER_DATABASE_URL", url);
    Process::start(&mut init).finish().await.ok();
    migrate(dir).await
}

async fn migrate(dir: &Path) -> Finished {
    Process::start(outrigger().args(["migrate", "--config"]).arg(dir.join("migrate.toml"))).finish().await
}

#[tokio::test]
async fn it_works_with_no_superuser_behind_pgbouncer_and_under_serializable() {
    let mut postgres = Postgres::start("").await;
    postgres.run("ALTER DATABASE outrigger SET default_transaction_isolation = serializable").await;
    postgres.pool("transaction").await;
    let refused = Stack::new_home();
    init_and_migrate(refused.path(), &postgres.url()).await.failed(1, "set PgBouncer's pool_mode = session");

    postgres.pool("session").await;
    let stack = Stack::start_with(&[], &[("DATABASE_URL", &postgres.url())]).await;
    let runs = futures::future::join_all((0..12).map(|_| stack.cli(&["run", "--", "echo", "served"]))).await;
    assert!(runs.iter().all(|run| run.ok() == "served\n"));
    let grants = stack.readyz("watch").await.unwrap()["evidence"]["grants"].to_string();
    assert!(grants.contains("could not be revoked from PUBLIC") && grants.contains("lo_create"), "{grants}");
}

#[tokio::test]
async fn what_a_database_lacks_is_named_and_each_role_gets_only_its_own_password() {
    let (postgres, home) = (Postgres::start("").await, Stack::new_home());
    postgres.run("CREATE DATABASE latin OWNER admin ENCODING LATIN1 TEMPLATE template0").await;
    for (database, why) in [("latin", "has the encoding LATIN1"), ("none", "make it with: CREATE DATABASE")] {
        init_and_migrate(&home.path().join(database), &postgres.url().replace("/outrigger", &format!("/{database}")))
            .await
            .failed(1, why);
    }

    postgres.run("ALTER ROLE admin NOCREATEROLE").await;
    let (dir, address) = (home.path().join("deployment"), &postgres.address);
    let url = format!("postgres:///outrigger?host={address}&port=15432&user=admin&password=admins-own");
    init_and_migrate(&dir, &url).await.failed(1, "have its administrator run: ALTER ROLE admin CREATEROLE;");
    postgres.run("ALTER ROLE admin CREATEROLE").await;
    migrate(&dir).await.ok();
    migrate(&dir).await.ok();
    for file in ["control/database.url", "watch/database.url", "worker-ingress/database.url", "database-owner.url"] {
        let url = fs::read_to_string(dir.join(file)).unwrap();
        assert!(url.starts_with("postgres://outrigger_") && !url.contains("admin"), "{file}");
    }
}

/// psql is the judge: each way to connect must fail, or have TLS, or have none, exactly as it does for libpq.
#[tokio::test]
async fn each_way_to_connect_means_what_it_does_to_libpq() {
    let postgres = Postgres::start("hostssl all keyed all cert\nhostnossl all strict all reject").await;
    postgres.run("CREATE ROLE keyed LOGIN; CREATE ROLE strict LOGIN PASSWORD 'admins-own'").await;
    let (address, ca, dead) = (&postgres.address, postgres.path("ca.pem"), own_address());
    let other = postgres.path("other.pem");
    fs::write(&other, Authority::create("other").unwrap().certificate).unwrap();
    let (own, key) = (postgres.path("client.pem"), postgres.path("client.key"));
    let sign = format!(
        "openssl req -new -newkey rsa:2048 -nodes -keyout {key} -subj /CN=keyed -addext keyUsage=digitalSignature | \
         openssl x509 -req -copy_extensions copy -CA {ca} -CAkey {} -out {own}",
        postgres.path("ca.key")
    );
    Process::start(std::process::Command::new("sh").args(["-c", &sign])).finish().await.ok();

    let named = format!("host=db.example hostaddr={address}");
    for (settings, expected) in [
        ("sslmode=disable".into(), "f"),
        ("sslmode=allow".into(), "f"),
        ("sslmode=allow user=strict".into(), "t"),
        ("sslmode=prefer".into(), "t"),
        ("sslmode=require".into(), "t"),
        (format!("sslmode=require sslrootcert={other}"), ""),
        (format!("sslmode=verify-ca sslrootcert={ca}"), "t"),
        (format!("sslmode=verify-ca sslrootcert={other}"), ""),
        (format!("sslmode=verify-full sslrootcert={ca}"), ""),
        (format!("sslmode=verify-full sslrootcert={ca} {named}"), "t"),
        (format!("sslmode=require user=keyed sslcert={own} sslkey={key}"), "t"),
        ("sslmode=require user=keyed".into(), ""),
        (format!("sslmode=disable host={dead},{address} target_session_attrs=primary"), "f"),
        (format!("sslmode=disable host={dead},{address} target_session_attrs=standby"), ""),
    ] {
        let url = format!("host={address} port=15432 dbname=outrigger user=admin password=admins-own {settings}");
        let sql = "SELECT left(ssl::text, 1) FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
        let psql = Process::start(std::process::Command::new("psql").args([&url, "-XAtc", sql])).finish().await;
        let ours = match Target::parse(&url, None).unwrap().connect().await {
            Ok((client, _connection)) => client.query_one(sql, &[]).await.unwrap().get(0),
            Err(_) => String::new(),
        };
        assert_eq!((&*ours, String::from_utf8_lossy(&psql.stdout).trim()), (expected, expected), "{settings}");
    }
}
