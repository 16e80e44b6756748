//! `cp`. The tests of `outrigger-copy` have an end that lies.

use nix::sys::signal::Signal;
use outrigger_client::Kind;
use outrigger_e2e::{Process, Stack, outrigger, pattern, until};

use super::{sh, takes_ssh};
use crate::{offline::Disk, roles::role};

#[tokio::test]
async fn a_tree_keeps_its_modes_times_and_links_and_all_gives_a_line_for_each_machine() {
    let stack = Stack::start().await;
    let till = ["--label", "role=till"];
    let (_on, mut off) = tokio::join!(stack.agent("till-1", &till), stack.agent("till-2", &till));
    let script = r#"
        mkdir -p tree/empty tree/bin; echo a >tree/bin/tool; echo b >tree/$'caf\xe9\n: x'; ln -s /etc tree/link
        chmod 750 tree/bin/tool; chmod 700 tree/empty; touch -d '2020-02-02 03:04:05.678' tree/bin/tool tree/empty
        list() { (cd $1; find . -printf '%p %y %m %T@ %l\n' | sort); }
        outrigger cp -r tree local:$PWD/there; outrigger cp -r local:$PWD/there till-1:$PWD/between; outrigger cp -r till-1:$PWD/between back
        diff <(list tree) <(list back); diff -r --no-dereference tree back"#;
    sh(&stack, script).await.ok();
    sh(&stack, "outrigger cp tree local:$PWD/other").await.failed(1, "-r");
    sh(&stack, "outrigger cp local:$PWD/none .").await.failed(1, "No such file");
    sh(&stack, "outrigger cp tree/bin/tool local:$PWD/typo/").await.failed(1, "no such directory");
    // A machine could have planted it with an earlier copy.
    sh(&stack, "echo mine >mine; ln -s ../mine back/planted; outrigger cp local:$PWD/tree/bin/tool back/planted")
        .await
        .failed(1, "is a link");
    sh(&stack, "outrigger cp local:$PWD/mine -").await.failed(2, "for a stream");
    sh(&stack, "outrigger cp mine tree/bin/tool local:$PWD/mine").await.failed(1, "Not a directory");
    let several = "mkdir both; outrigger cp -p mine tree/bin/tool local.outrigger:$PWD/both; cat both/*";
    assert_eq!(sh(&stack, several).await.ok(), "mine\na\n");
    let failed = ["get", "runs", "-l", "outrigger.dev/ssh", "--phase", "Failed", "-o", "json"];
    let failed = async || stack.cli(&failed).await.json()["items"].as_array().unwrap().len();
    until("a copy that failed is a run that failed", async || failed().await >= 3).await;

    off.stop(Signal::SIGINT).await;
    stack.reaches(Kind::Machine, "till-2", "Offline").await;
    let all = sh(&stack, "outrigger cp --all --on role=till mine :$PWD/spread").await;
    all.failed(1, "failed on 1 of 2 machines");
    let table = String::from_utf8(all.stdout).unwrap();
    let rows: Vec<_> =
        table.lines().skip(1).map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    assert_eq!(rows, ["till-1 Succeeded 1 5 B", "till-2 Failed - - machine till-2 is offline"]);
    assert_eq!(sh(&stack, "cat spread").await.ok(), "mine\n");
    sh(&stack, "outrigger cp --all --on role=tlil mine :$PWD/spread").await.failed(1, "no machine matches");

    stack.apply(&role("one", "{verbs: [get, ssh], kinds: [machines], names: [till-1]}")).await.ok();
    let (token, narrow) = (stack.token_with(&["--role", "one"]).await, stack.scratch("narrow"));
    let refused = stack.cli_as(&token, &format!("cp --all --on role=till {} :{narrow}", stack.scratch("mine"))).await;
    refused.failed(1, "every machine that could match");
    assert!(!refused.stderr.contains("till-2") && !std::fs::exists(&narrow).unwrap(), "{}", refused.stderr);
}

#[tokio::test]
async fn a_full_disk_leaves_the_old_file_and_one_can_still_log_in_to_mend_it() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let disk = Disk::new(&stack).await;
    let mut agent = disk.command();
    agent.arg(outrigger().get_program()).args(["agent", "--name=till", "--run-as=root", "--dir", &disk.1]);
    let _agent = Process::start(agent.env("OUTRIGGER_JOIN", stack.join_token("berlin").await));
    takes_ssh(&stack, "till").await;
    disk.shell("mkdir $0/data; echo old >$0/data/prices").await;
    stack.write("prices", pattern(5_000_000));
    sh(&stack, "outrigger cp prices till:$PWD/disk/data/").await.failed(1, "its disk has");

    disk.shell("cat /dev/zero >>$0/ballast").await;
    // The agent shares the disk, and frees a page or two whenever control has stored the record of a session.
    stack.write("prices", pattern(1_000_000));
    sh(&stack, "outrigger cp prices till:$PWD/disk/data/").await.failed(1, "its disk has");
    sh(&stack, "scp -F $CONFIG prices till.outrigger:$PWD/disk/other").await.failed(1, "ailure");
    let shown = sh(&stack, "outrigger ssh -tt till \"cd $PWD/disk/data; ls -A; cat prices\"").await;
    assert_eq!(shown.ok(), "prices\r\nold\r\n");
    let run = super::run_of(&shown.stderr);
    stack.reaches(Kind::Run, &run, "Succeeded").await;
    assert_eq!(stack.cli(&["replay", &run]).await.ok(), "prices\nold\n");
}
