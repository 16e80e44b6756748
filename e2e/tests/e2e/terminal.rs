//! The CLI as a terminal and a pipe see it, and the references that it writes.

use std::{fs, path::Path, process::Command};

use outrigger_e2e::{Process, Stack, outrigger};

#[tokio::test]
async fn the_references_are_current() {
    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/reference");
    for file in ["cli.md", "config.md", "kinds.md", "openapi.json", "schema.json"] {
        let now = Process::start(outrigger().args(["reference", file.split('.').next().unwrap()])).finish().await.ok();
        assert!(
            fs::read_to_string(docs.join(file)).unwrap() == now,
            "docs/reference/{file} is out of date; run scripts/docs"
        );
    }
}

#[tokio::test]
async fn colour_is_for_terminals_unless_refused_and_a_closed_pipe_is_no_error() {
    let stack = Stack::start().await;
    let run = stack.detach(&[], "seq 500000").await;
    let shell = async |script: &str| {
        let mut bash = Command::new("bash");
        bash.args(["-c", script]).env_clear().envs([("PATH", "/usr/bin:/bin"), ("TERM", "xterm")]);
        bash.env("O", outrigger().get_program()).env("OUTRIGGER_CONFIG", stack.path("cli.toml"));
        Process::start(bash.stdin(std::process::Stdio::null())).finish().await
    };
    assert!(shell("script -qec '$O get machines' /dev/null").await.ok().contains("\u{1b}["));
    for script in ["NO_COLOR=1 script -qec '$O get machines' /dev/null", "$O get machines"] {
        let table = shell(script).await.ok();
        assert!(table.contains("Online") && !table.contains('\u{1b}'), "{table}");
    }
    let loud = stack.detach(&[], r"printf '\033[1;31mré\033[0m\033]0;title\007\033[2J\033[6n\302\233d\n'").await;
    assert_eq!(shell(&format!("script -qec '$O logs -f {loud}' /dev/null")).await.ok(), "\u{1b}[1;31mré\u{1b}[0md\r\n");
    assert!(shell(&format!("$O logs {loud}")).await.ok().contains("\u{1b}]0;title\u{7}"));
    let cut = shell(&format!("$O logs -f {run} | head -1")).await;
    assert_eq!((cut.ok().as_str(), cut.stderr.as_str()), ("1\n", ""));
    let complete = "source <($O completions bash); COMP_WORDS=(outrigger join) COMP_CWORD=1; _outrigger outrigger join outrigger; echo $COMPREPLY";
    assert_eq!(shell(complete).await.ok(), "join-token\n");
}
