//! Starting, stopping, and what readiness depends on.

use std::{
    cell::Cell,
    fs,
    net::TcpListener,
    time::{Duration, Instant},
};

use axum::{Router, routing::get};
use futures::{FutureExt, StreamExt};
use nix::sys::signal::Signal;
use outrigger_client::{Filter, Kind, NewRun, Reason, Resource, Role, kinds::RunSpec};
use outrigger_db::{DatabaseReadiness, Db};
use outrigger_e2e::{
    Origin, Process, SERVICES, Stack, call, eventually, in_time, outrigger, pattern, send, signal, until,
};
use outrigger_identity::PeerRole::{self, Control, NodeEdge, Watch, WorkerIngress};
use outrigger_proto::v1::{self, EnrolRequest, WatchRequest};
use outrigger_runtime::{Lifecycle, Readiness, config::Stop};
use prost::Message;
use serde_json::json;

use crate::gateway::provide;

async fn not_ready(stack: &Stack, service: &str, saying: &str) {
    let says = async || {
        stack
            .readyz(service)
            .await
            .is_some_and(|answer| answer["ready"] == false && answer["message"].as_str().unwrap().contains(saying))
    };
    until(&format!("{service} says {saying:?}"), says).await;
}

#[tokio::test]
async fn one_grant_too_many_or_too_few_fails_readiness_by_name() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let (sql, _connection) = stack.sql("database-superuser.url").await;
    sql.batch_execute(
        "GRANT UPDATE ON audit TO outrigger_control; GRANT SELECT (digest) ON tokens TO outrigger_watch;
         REVOKE EXECUTE ON FUNCTION worker_credential FROM outrigger_ingress",
    )
    .await
    .unwrap();
    not_ready(&stack, "control", "role outrigger_control must not have UPDATE ON TABLE audit;").await;
    not_ready(&stack, "watch", "must not have SELECT (digest) ON TABLE tokens;").await;
    not_ready(&stack, "worker-ingress", "lacks EXECUTE ON FUNCTION worker_credential(uuid);").await;
    let status = stack.cli(&["status"]).await;
    let table = String::from_utf8_lossy(&status.stdout);
    assert!(
        status.code == Some(1)
            && table.matches("unavailable").count() == 3
            && table.contains("UPDATE ON TABLE audit")
            && table.contains("ready"),
        "{table}"
    );
    stack.cli(&["migrate"]).await.ok();
    stack.ready().await;
    assert!(
        stack
            .cli(&["audit"])
            .await
            .ok()
            .lines()
            .any(|line| line.contains(" failed ") && line.contains("UPDATE ON TABLE audit"))
    );

    sql.batch_execute("GRANT pg_read_all_data TO outrigger_watch; ALTER ROLE outrigger_ingress CREATEDB; GRANT EXECUTE ON FUNCTION lo_create TO outrigger_control").await.unwrap();
    not_ready(&stack, "watch", "MEMBER OF pg_read_all_data").await;
    not_ready(&stack, "worker-ingress", "must not have CREATEDB").await;
    not_ready(&stack, "control", "lo_create").await;
}

#[tokio::test]
async fn running_services_go_on_through_a_newer_releases_additive_migration() {
    let stack = Stack::start().await;
    assert_eq!(stack.cli(&["run", "--", "echo", "before"]).await.ok(), "before\n");
    let (sql, _connection) = stack.sql("database-owner.url").await;
    // What the next release's `migrate` would do.
    let migration = "
        ALTER TABLE tokens ADD person text; ALTER TABLE resources ADD note text; ALTER TABLE runs ADD remark text;
        CREATE TABLE widgets (name text); GRANT SELECT ON widgets TO outrigger_control;
        INSERT INTO migrations SELECT version + 1, 'future', now(), version, jsonb_insert(grants, '{outrigger_control,0}', '\"SELECT ON TABLE widgets\"')
        FROM migrations ORDER BY version DESC LIMIT 1";
    sql.batch_execute(migration).await.unwrap();
    assert_eq!(stack.cli(&["run", "--", "echo", "after"]).await.ok(), "after\n");
    stack.apply(&crate::manifest("Job", "name: later", "command: ['true']")).await.ok();

    stack.restart("control", Signal::SIGTERM).await;
    let newer = format!("version {}", outrigger_db::SCHEMA_VERSION + 1);
    assert_eq!(stack.readyz("control").await.unwrap()["evidence"]["schema"], newer);
    // A grant that no migration made is still refused.
    sql.batch_execute("GRANT DELETE ON widgets TO outrigger_control").await.unwrap();
    not_ready(&stack, "control", "must not have DELETE ON TABLE widgets").await;
}

#[tokio::test]
async fn a_schema_that_is_too_new_or_too_old_fails_readiness_and_two_migrations_at_once_are_safe() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let (sql, _connection) = stack.sql("database-owner.url").await;
    sql.batch_execute("INSERT INTO migrations VALUES (999, 'future')").await.unwrap();
    not_ready(&stack, "watch", "the schema is too new: it has version 999").await;
    stack.cli(&["migrate"]).await.failed(1, "the schema is too new");
    sql.batch_execute("DELETE FROM migrations WHERE version > 1").await.unwrap();
    not_ready(&stack, "control", "the schema is too old: it has version 1").await;
    sql.batch_execute("DROP SCHEMA outrigger CASCADE").await.unwrap();
    not_ready(&stack, "worker-ingress", "the schema is missing").await;

    let results = futures::future::join_all((0..4).map(|_| stack.cli(&["migrate"]))).await;
    assert_eq!(
        results.iter().filter(|result| !result.ok().is_empty() && result.stderr.contains("applied 0001")).count(),
        1
    );
    stack.ready().await;
    stack.cli(&["get", "projects"]).await.ok();
}

#[tokio::test]
async fn when_postgres_goes_callers_are_told_within_two_seconds_and_are_admitted_when_it_is_back() {
    let stack = Stack::start().await;
    let origin = Origin::serve(Router::new().fallback(get("hello"))).await;
    provide(&stack, "web", &origin.url, "").await;
    let gateway = async || send(stack.request("GET", "/p/web/"), "").await.unwrap().text();
    assert_eq!(gateway().await, "hello");
    let (pids, viewer) = (SERVICES.map(|service| stack.pid(service)), stack.token(Role::Viewer, "", "").await);
    let (ingress, watch) =
        (stack.dial(WorkerIngress, Some(&Stack::machine_keys(stack.path("agent")))), stack.dial(Watch, None));
    let enrol = EnrolRequest { credential: stack.read("agent/worker.credential").trim().into() }.encode_to_vec();
    let list = WatchRequest {
        filter: Some(v1::Filter { kind: "Machine".into(), ..Default::default() }),
        since: String::new(),
    }
    .encode_to_vec();
    let acknowledged = Cell::new(0);
    let ask = async |service| match service {
        Control => stack
            .client
            .submit(NewRun::new(&RunSpec::command(["true"])))
            .await
            .map(|_| acknowledged.set(acknowledged.get() + 1))
            .map_err(|error| error.reason()),
        WorkerIngress => call(ingress.clone(), "/outrigger.v1.WorkerService/Enrol", None, &enrol)
            .await
            .map(drop)
            .map_err(|status| Reason::of(&status)),
        _ => call(watch.clone(), "/outrigger.v1.WatchService/Watch", Some(&viewer), &list)
            .await
            .map(drop)
            .map_err(|status| Reason::of(&status)),
    };

    // Without its config, dev cannot start it again.
    let (config, aside, stopped) =
        (stack.path("postgres/data/postgresql.conf"), stack.path("postgres/aside"), Cell::new(None));
    let load = async |service| {
        let reason = in_time(
            "a refusal",
            std::pin::pin!(futures::stream::repeat(service).then(ask).filter_map(async |answer| answer.err())).next(),
        )
        .await
        .unwrap();
        (reason, stopped.get().map(|at: Instant| at.elapsed() < Duration::from_secs(2)))
    };
    let stop = async {
        until("there is load", async || acknowledged.get() > 20).await;
        fs::rename(&config, &aside).unwrap();
        stopped.set(Some(Instant::now()));
        signal(stack.pid("postgres"), Signal::SIGINT);
    };
    let (answers, ()) = tokio::join!(futures::future::join_all([Control, WorkerIngress, Watch].map(load)), stop);
    assert_eq!(answers, [(Some(Reason::DatabaseUnavailable), Some(true)); 3]);
    for service in ["control", "worker-ingress", "watch"] {
        not_ready(&stack, service, "the database is unavailable").await;
    }
    stack.cli(&["get", "runs"]).await.failed(1, "DATABASE_UNAVAILABLE");
    assert_eq!((gateway().await.as_str(), &stack.readyz("node-edge").await.unwrap()["ready"]), ("hello", &json!(true)));

    fs::rename(&aside, &config).unwrap();
    stack.ready().await;
    assert_eq!(futures::future::join_all([Control, WorkerIngress, Watch].map(ask)).await, [Ok(()); 3]);
    assert_eq!(SERVICES.map(|service| stack.pid(service)), pids);
    until("no acknowledged run was lost", async || {
        let runs = stack.client.list(&Filter::new(Kind::Run)).await.unwrap().items;
        runs.len() >= acknowledged.get() && runs.iter().all(|run| run.phase() == "Succeeded")
    })
    .await;
}

#[tokio::test]
async fn a_database_that_falls_silent_counts_as_gone() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let group = nix::unistd::Pid::from_raw(stack.pid("postgres") as i32);
    let backends = stack
        .sql("database-superuser.url")
        .await
        .0
        .query("SELECT pid FROM pg_stat_activity WHERE usename LIKE 'outrigger%'", &[])
        .await
        .unwrap();
    let freeze = |signal| {
        backends
            .iter()
            .map(|row| nix::unistd::Pid::from_raw(row.get(0)))
            .chain([group])
            .for_each(|pid| _ = nix::sys::signal::kill(pid, signal))
    };
    freeze(Signal::SIGSTOP);
    let answer = stack.client.who_am_i().await;
    // One that starts now answers its probes, though the database never has.
    let old = stack.pid("watch");
    signal(old, Signal::SIGKILL);
    until("watch listens again", async || stack.pid("watch") != old && stack.readyz("watch").await.is_some()).await;
    let livez = http::Request::get(stack.fact("/processes/watch/admin") + "/livez");
    let probes = (stack.readyz("watch").await, send(livez, "").await.unwrap());
    freeze(Signal::SIGCONT);
    assert_eq!(answer.unwrap_err().reason(), Some(Reason::DatabaseUnavailable));
    assert_eq!((probes.0.map(|answer| answer["ready"].clone()), probes.1.status.as_u16()), (Some(json!(false)), 200));
    stack.ready().await;
    stack.client.who_am_i().await.unwrap();
}

#[tokio::test]
async fn control_answers_probes_but_admits_nothing_until_it_has_recovered() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let (sql, _connection) = stack.sql("database-owner.url").await;
    sql.batch_execute("BEGIN; LOCK leases").await.unwrap();
    let old = stack.pid("control");
    signal(old, Signal::SIGKILL);
    until("dev starts it again", async || stack.pid("control") != old).await;
    until("it has its evidence", async || {
        let (sql, _connection) = stack.sql("database-owner.url").await;
        sql.query("SELECT FROM audit WHERE action = 'schema-ready'", &[]).await.unwrap().len() == 2
    })
    .await;
    not_ready(&stack, "control", "starting").await;
    assert_eq!(
        send(http::Request::get(stack.fact("/processes/control/admin") + "/livez"), "").await.unwrap().status,
        200
    );
    stack.cli(&["get", "projects"]).await.failed(1, "STARTING");
    sql.batch_execute("COMMIT").await.unwrap();
    stack.ready().await;
}

#[tokio::test]
async fn sigterm_finishes_the_calls_in_flight_and_takes_no_new_one() {
    let stack = Stack::start().await;
    let (arrived, release) =
        (std::sync::Arc::new(tokio::sync::Semaphore::new(0)), tokio_util::sync::CancellationToken::new());
    let (count, wait) = (arrived.clone(), release.clone());
    let slow = get(async move || {
        count.add_permits(1);
        wait.cancelled().map(|()| "finished").await
    });
    let origin = Origin::serve(Router::new().fallback(slow)).await;
    provide(&stack, "web", &origin.url, "").await;
    let (sql, _connection) = stack.sql("database-superuser.url").await;
    let viewer = stack.token(Role::Viewer, "", "").await;
    let list =
        WatchRequest { filter: Some(v1::Filter { kind: "Run".into(), ..Default::default() }), since: String::new() }
            .encode_to_vec();
    let watch = async || call(stack.dial(Watch, None), "/outrigger.v1.WatchService/Watch", Some(&viewer), &list).await;
    // From now on watch knows the token, and does not need control.
    watch().await.unwrap();
    let (ingress, credential) = (
        stack.dial(WorkerIngress, Some(&Stack::machine_keys(stack.path("agent")))),
        stack.read("agent/worker.credential"),
    );
    let enrol = EnrolRequest { credential: credential.trim().into() }.encode_to_vec();
    sql.batch_execute("BEGIN; SELECT FROM projects FOR UPDATE; LOCK machines, runs").await.unwrap();

    let writes =
        futures::future::join_all((0..20).map(async |number| {
            stack.client.apply(&[Resource::new(Kind::Object, format!("n{number}"), json!(1))]).await
        }));
    let requests = futures::future::join_all((0..20).map(|_| send(stack.request("GET", "/p/web/"), "")));
    let stop = async {
        until("the requests are at the origin", async || arrived.available_permits() == 20).await;
        // One of the ingress's is the agent's session.
        for (service, calls) in [("control", 20.0), ("worker-ingress", 2.0), ("watch", 1.0)] {
            until("the calls are in flight", async || stack.metric(service, "calls_in_flight").await >= calls).await;
        }
        for service in SERVICES {
            signal(stack.pid(service), Signal::SIGTERM);
            not_ready(&stack, service, "stopping").await;
        }
        assert_eq!(stack.client.who_am_i().await.unwrap_err().reason(), Some(Reason::Stopping));
        until("the gateway is closed", async || {
            tokio::net::TcpStream::connect(&stack.fact("/gateway")[7..]).await.is_err()
        })
        .await;
        assert_eq!(String::from_utf8_lossy(&stack.cli(&["status"]).await.stdout).matches(" stopped ").count(), 4);
        sql.batch_execute("COMMIT").await.unwrap();
        release.cancel();
    };
    let (writes, requests, watched, enrolled, ()) =
        tokio::join!(writes, requests, watch(), call(ingress, "/outrigger.v1.WorkerService/Enrol", None, &enrol), stop);
    assert!(watched.is_ok() && enrolled.is_ok(), "{watched:?} {enrolled:?}");
    assert!(writes.iter().all(Result::is_ok), "{writes:?}");
    assert!(requests.into_iter().all(|reply| reply.unwrap().text() == "finished"));
    until("all have exited cleanly", async || {
        SERVICES.iter().all(|name| stack.dev.stderr().contains(&format!("{name} ended (exit status: 0)")))
    })
    .await;
}

/// In this process, since the exit of one of its own would close everything whatever the service did.
async fn start_here(service: PeerRole, file: &str) -> (Lifecycle, anyhow::Result<()>) {
    let (lifecycle, file) =
        (Lifecycle::new(service, &Stop::default(), &Default::default()).unwrap(), Some(std::path::Path::new(file)));
    let start = async |lifecycle: &Lifecycle| match service {
        Control => outrigger_control::start(&outrigger_control::Config::load(file)?, lifecycle).await,
        WorkerIngress => {
            outrigger_worker_ingress::start(&outrigger_worker_ingress::Config::load(file)?, lifecycle).await
        }
        NodeEdge => outrigger_node_edge::start(&outrigger_node_edge::Config::load(file)?, lifecycle).await,
        _ => outrigger_watch::start(&outrigger_watch::Config::load(file)?, lifecycle).await,
    };
    let result =
        in_time("the stop", outrigger_runtime::run(lifecycle.clone(), start, lifecycle.admission.working())).await;
    (lifecycle, result)
}

/// A child that another test is starting holds a copy of each of this process's sockets until it has begun its program.
/// The probe does not listen, so a copy of it is in nobody's way.
async fn until_free(address: &str) {
    until(&format!("nothing listens on {address}"), async || {
        let probe = tokio::net::TcpSocket::new_v4().unwrap();
        probe.set_reuseaddr(true).unwrap();
        probe.bind(address.parse().unwrap()).is_ok()
    })
    .await;
}

#[tokio::test]
async fn a_start_that_fails_at_any_step_leaves_nothing_open() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let (sql, _connection) = stack.sql("database-superuser.url").await;
    fs::write(stack.path("short"), "abcd").unwrap();
    let tasks = tokio::runtime::Handle::current().metrics();
    for service in PeerRole::SERVICES {
        // The same ports as the stack's own, on another address of the loopback network.

        let config =
            stack.read(&format!("{service}/config.toml")).replace("listen = \"127.0.0.1", "listen = \"127.0.0.2");
        let addresses: Vec<_> =
            config.lines().filter_map(|line| line.strip_prefix("listen = \"")?.strip_suffix('"')).collect();
        let mut steps = vec![
            (format!("unknown = 1\n{config}"), None, "unknown setting"),
            (config.replace("\"tls.pem\"", "\"missing.pem\""), None, "missing.pem"),
            (
                config.replace("api.pepper", "../short").replace("worker.pepper", "../short"),
                None,
                "line 1 is not 32 bytes",
            ),
            (config.replace("api.pepper", "missing").replace("worker.pepper", "missing"), None, "pepper"),
            (config.replace("database.url", "../short"), None, "database.url"),
        ];
        steps.retain(|(changed, ..)| *changed != config);
        steps.extend(addresses.iter().map(|address| (config.clone(), Some(*address), "is in use")));
        // And last, a start that works and is stopped.
        steps.push((config.clone(), None, ""));

        for (config, taken, saying) in steps {
            let (file, before) =
                (stack.path(&format!("{service}/test.toml")).display().to_string(), tasks.num_alive_tasks());
            fs::write(&file, config).unwrap();
            let holder = taken.map(|address| TcpListener::bind(address).unwrap());
            // Control gives up on the record of a failure if its database is slow, as it can be beside other tests.
            let (lifecycle, result) = eventually("control has recorded its failure", async || {
                for address in addresses.iter().filter(|address| taken != Some(**address)) {
                    until_free(address).await;
                }
                let started = start_here(service, &file).await;
                let recorded = "SELECT FROM audit WHERE action = 'failed' AND starts_with(detail, $1 || ' is in use')";
                let is_awaited = service == Control && taken.is_some();
                (!is_awaited || !sql.query(recorded, &[&taken]).await.unwrap().is_empty()).then_some(started)
            })
            .await;
            let error = result.err().map(|error| error.to_string()).unwrap_or_default();
            assert!(
                error.contains(saying) && error.is_empty() == saying.is_empty(),
                "{service}: {error:?} should say {saying:?}"
            );
            assert_eq!(
                lifecycle.stop(Some("later".into())).await.err().map(|error| error.to_string()).unwrap_or_default(),
                error
            );
            drop((holder, lifecycle));
            for address in &addresses {
                until_free(address).await;
            }
            // Every connection, to the database or to a service, has a task.
            until(&format!("{service} has no task left after {saying:?}"), async || tasks.num_alive_tasks() <= before)
                .await;
        }
    }
}

#[tokio::test]
async fn a_busy_service_does_not_take_its_own_delay_for_an_outage() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let config =
        outrigger_db::Config { url: Some(stack.read("watch/database.url").trim().into()), ..Default::default() };
    let lifecycle = Lifecycle::new(Watch, &Stop::default(), &Default::default()).unwrap();
    let mut gate = DatabaseReadiness::new(&Db::open(&lifecycle, outrigger_db::Role::Watch, &config).unwrap());
    gate.gather().await.unwrap();
    let mut lost = std::pin::pin!(gate.lost());
    for _ in 0..4 {
        assert_eq!(futures::poll!(&mut lost), std::task::Poll::Pending);
        // Stands for other tasks, which keep this runtime's one thread.
        std::thread::sleep(config.probe_timeout.get());
        tokio::task::yield_now().await;
    }

    let (sql, _connection) = stack.sql("database-superuser.url").await;
    let end = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'outrigger_watch'";
    sql.batch_execute(end).await.unwrap();
    assert_eq!(in_time("the loss", lost).await.reason, Reason::DatabaseUnavailable);
}

#[tokio::test]
async fn an_offer_does_not_expire_while_its_start_waits_in_a_full_ingress() {
    let settings = [("WORKER_INGRESS__LIMITS__CALLS_IN_PROGRESS", "1"), ("CONTROL__RECOVERY__OFFER_TIMEOUT", "2s")];
    let stack = Stack::start_with(&[], &settings).await;
    let (_agent, go) = (stack.agent("a", &[]).await, stack.scratch("go"));
    let script = format!("until [ -e {go} ]; do sleep 0.05; done; echo output; sleep 600");
    let loud = stack.detach(&["--machine", "a"], &script).await;
    stack.reaches(Kind::Run, &loud, "Running").await;
    let ((lock, _locking), (sql, _connection)) =
        (stack.sql("database-owner.url").await, stack.sql("database-owner.url").await);
    let number = async |query: &str| sql.query_opt(query, &[]).await.unwrap().map(|row| row.get::<_, i64>(0));
    lock.batch_execute("BEGIN; LOCK logs").await.unwrap();
    stack.write("go", "");
    until("the ingress is behind", async || number("SELECT max(lag_ms) FROM replicas").await > Some(6000)).await;

    let run = stack.detach(&["--machine", "local"], "true").await;
    let token = eventually("it is offered", async || number("SELECT token FROM leases WHERE NOT started").await).await;
    let fresh = format!("SELECT token FROM leases WHERE token = {token} AND now() < expires_at + interval '3 s'");
    until("the offer is long overdue", async || number(&fresh).await.is_none()).await;
    lock.batch_execute("COMMIT").await.unwrap();
    stack.reaches(Kind::Run, &run, "Succeeded").await;
    assert_eq!(number(&format!("SELECT token FROM runs WHERE name = '{run}'")).await, Some(token));
    until("the ingress has caught up", async || number("SELECT max(lag_ms) FROM replicas").await == Some(0)).await;
}

#[tokio::test]
async fn a_small_and_full_ingress_slows_its_streams_and_drops_none() {
    let limits =
        [("WORKER_INGRESS__LIMITS__MESSAGE_BYTES", "1024"), ("WORKER_INGRESS__LIMITS__CALLS_IN_PROGRESS", "1")];
    let stack = Stack::start_with(&[], &limits).await;
    let agents = [stack.agent("a", &[]).await, stack.agent("b", &[]).await];
    let (contents, file) = (pattern(200_000), stack.write("data", pattern(200_000)));
    // While the table is locked, the one call that writes output stays in progress, and the others must wait.
    let (sql, _connection) = stack.sql("database-owner.url").await;
    let script = format!("until [ -e {file}.go ]; do sleep 0.05; done; cat {file}");
    let mut runs = Vec::new();
    for machine in ["local", "a", "b"] {
        runs.push(stack.detach(&["--machine", machine], &script).await);
        stack.reaches(Kind::Run, runs.last().unwrap(), "Running").await;
    }
    sql.batch_execute("BEGIN; LOCK logs").await.unwrap();
    stack.write("data.go", "");
    until("two streams wait", async || stack.metric("worker-ingress", "ingress_calls_waiting").await == 2.0).await;
    sql.batch_execute("COMMIT").await.unwrap();
    for run in runs {
        assert!(stack.cli(&["logs", "-f", &run]).await.stdout == contents);
    }
    assert!(agents.iter().all(|agent| !agent.stderr().contains("not connected")));

    let ingress = stack.dial(WorkerIngress, Some(&Stack::machine_keys(stack.path("agent"))));
    let large = call(
        ingress,
        "/outrigger.v1.WorkerService/Enrol",
        None,
        &EnrolRequest { credential: "x".repeat(1024) }.encode_to_vec(),
    )
    .await;
    assert_eq!(large.unwrap_err().code(), tonic::Code::OutOfRange);
    for (setting, value) in [
        ("MESSAGE_BYTES", "1023"),
        ("MESSAGE_BYTES", "65537"),
        ("CALLS_IN_PROGRESS", "0"),
        ("CALLS_IN_PROGRESS", "257"),
    ] {
        let mut command = outrigger();
        command
            .args(["serve", "worker-ingress", "--config"])
            .arg(stack.path("worker-ingress/config.toml"))
            .env(format!("OUTRIGGER_WORKER_INGRESS__LIMITS__{setting}"), value);
        Process::start(&mut command)
            .finish()
            .await
            .failed(1, &format!("limits.{} must be from", setting.to_lowercase()));
    }
}
