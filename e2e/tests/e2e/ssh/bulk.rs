//! Much data.

use std::fs;

use nix::sys::signal::Signal;
use outrigger_e2e::{Process, Proxy, Stack, until};

use super::{linked_agent, sh, takes_ssh};

/// `SSH_MIB` makes it another.
fn size() -> u64 {
    std::env::var("SSH_MIB").map_or(256, |mib| mib.parse().unwrap()) << 20
}

async fn make_random(stack: &Stack) {
    sh(stack, &format!("head -c {} /dev/urandom >random", size())).await.ok();
}

#[tokio::test]
async fn a_dump_and_random_bytes_arrive_whole_each_way_and_the_database_has_none_of_them() {
    let stack = Stack::start().await;
    let url = stack.write("url", stack.lend_postgres().await);
    let fill = "CREATE TABLE sales AS SELECT n, 'sold-' || md5(n::text) AS what FROM generate_series(1, 100000) n";
    let dump = format!(
        r#"psql -Xq "$(cat {url})" -c "{fill}"
           outrigger ssh local 'pg_dump -Fc -Z0 "$(cat {url})" | tee {kept}' >dump; cmp dump {kept}
           pg_restore -f - dump | grep -c sold-"#,
        kept = stack.scratch("kept")
    );
    assert_eq!(sh(&stack, &dump).await.ok(), "100000\n");

    make_random(&stack).await;
    let (sql, _connection) = stack.sql("database-superuser.url").await;
    let written: String = sql.query_one("SELECT pg_current_wal_lsn()::text", &[]).await.unwrap().get(0);
    let both =
        "sha256sum <random; outrigger ssh local sha256sum <random; outrigger ssh local cat $PWD/random | sha256sum";
    let digests = sh(&stack, both).await.ok();
    assert_eq!(digests, digests[..68].repeat(3));
    let since = format!("SELECT (pg_current_wal_lsn() - '{written}')::bigint");
    assert!(sql.query_one(&since, &[]).await.unwrap().get::<_, i64>(0) < 2_000_000);
    let all = sh(&stack, "pg_dump \"$(cat stack/database-superuser.url)\"").await.ok();
    // The audit log has the command. The second is how `bytea` would show the rows.
    assert!(all.contains("pg_dump -Fc") && !all.contains("sold-") && !all.contains("736f6c642d"));
}

/// Waits until so many quarters are in the hidden part, and checks that the target is still the old file.
async fn has_quarters(stack: &Stack, quarters: u64) {
    let part = || {
        let entries = fs::read_dir(stack.scratch("to")).unwrap().flatten();
        entries.filter(|entry| entry.file_name() != "copy").find_map(|entry| Some(entry.metadata().ok()?.len()))
    };
    until("a part has arrived", async || part().is_some_and(|bytes| bytes >= size() * quarters / 4)).await;
    assert_eq!(fs::metadata(stack.scratch("to/copy")).unwrap().len(), 4);
}

async fn is_whole_and_was_sent_once(stack: &Stack, link: &Proxy) {
    assert_eq!(sh(stack, "cmp random to/copy; ls -A to").await.ok(), "copy\n");
    println!("{} bytes were sent for {}", link.carried(), size());
    assert!((size()..size() + (1 << 30) / 10).contains(&(link.carried() as u64)));
}

async fn cut(link: &Proxy, copy: &Process, times: usize) {
    link.cut(true);
    until("it has noticed", async || copy.stderr().matches("the copy goes on").count() >= times).await;
    link.cut(false);
}

#[tokio::test]
async fn a_copy_that_is_cut_three_times_ends_whole_and_sends_little_twice() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let (_agent, link) = linked_agent(&stack, "box").await;
    make_random(&stack).await;
    let [from, to] = ["random", "to/copy"].map(|name| stack.scratch(name));

    // The machine sends, and its link breaks.
    sh(&stack, "mkdir to; echo old >to/copy").await.ok();
    let mut copy = stack.spawn(&["cp", &format!("box:{from}"), &to]);
    for times in 1..=3 {
        has_quarters(&stack, times).await;
        cut(&link, &copy, times as usize).await;
    }
    copy.finish().await.ok();
    is_whole_and_was_sent_once(&stack, &link).await;

    // The person sends. Their link breaks, then the edge dies, and then `cp` itself.
    sh(&stack, "echo old >to/copy").await.ok();
    let link = Proxy::start();
    let start = || {
        let mut command = stack.command(&["cp", &from, &format!("box:{to}")]);
        Process::start(
            command.envs(["HTTPS_PROXY", "ALL_PROXY"].map(|name| (name, format!("http://{}", link.address)))),
        )
    };
    let mut copy = start();
    has_quarters(&stack, 1).await;
    cut(&link, &copy, 1).await;
    has_quarters(&stack, 2).await;
    outrigger_e2e::signal(stack.pid("node-edge"), Signal::SIGKILL);
    has_quarters(&stack, 3).await;
    copy.stop(Signal::SIGKILL).await;
    takes_ssh(&stack, "box").await;
    start().finish().await.ok();
    is_whole_and_was_sent_once(&stack, &link).await;
}
