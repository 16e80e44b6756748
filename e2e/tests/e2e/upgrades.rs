//! Upgrading agents.

use std::{fs, path::Path, process::Command};

use nix::sys::signal::Signal;
use outrigger_client::{Kind, kinds::UpgradeStatus};
use outrigger_e2e::{Finished, Process, Stack, outrigger, until};

use crate::{gated, lines_of, manifest};

const OPENING: &str = "<outrigger-agent-version>";

/// One that is as long as this program's, and later.
pub fn version(last: char) -> String {
    format!(
        "{}{last}",
        env!("CARGO_PKG_VERSION").replace(char::is_numeric, "9").split_at(env!("CARGO_PKG_VERSION").len() - 1).0
    )
}

async fn release(stack: &Stack, file: &str) {
    stack.cli(&["release", "add", file, "--key", &stack.path("release.key").to_string_lossy()]).await.ok();
}

/// Releases the agent that was just built, under another version.
pub async fn release_agent(stack: &Stack, version: &str) {
    let (built, file) = (Path::new(outrigger().get_program()).with_file_name("outrigger-agent"), stack.scratch("next"));
    Process::start(Command::new("strip").args(["-o", &file]).arg(built)).finish().await.ok();
    let mut program = fs::read(&file).unwrap();
    let at = memchr::memmem::find(&program, OPENING.as_bytes()).unwrap() + OPENING.len();
    program[at..at + version.len()].copy_from_slice(version.as_bytes());
    release(stack, &stack.write("next", program)).await;
}

/// Gives the file of a program that only says that it is an agent.
async fn compile(stack: &Stack, version: &str, does: &str) -> String {
    let source = format!(
        "#include <stdlib.h>\n#include <unistd.h>\nchar marker[] = \"{OPENING}{version}</>\"; int main() {{ {does} }}"
    );
    let (source, file) = (stack.write("program.c", source), stack.scratch("program"));
    Process::start(Command::new("cc").args([&source, "-o", &file])).finish().await.ok();
    file
}

pub async fn release_other(stack: &Stack, version: &str, does: &str) {
    release(stack, &compile(stack, version, does).await).await;
}

/// Releases a version for the other architecture only, so that an agent which has that version is left as it is.
pub async fn release_foreign(stack: &Stack, version: &str) {
    let mut program = fs::read(compile(stack, version, "").await).unwrap();
    program[18] = if cfg!(target_arch = "x86_64") { 183 } else { 62 };
    release(stack, &stack.write("foreign", program)).await;
}

async fn upgrade(stack: &Stack, flags: &[&str]) -> (Finished, Vec<String>) {
    let finished = stack.cli(&[&["upgrade", "-o", "json", "--to"], flags].concat()).await;
    let upgrade: serde_json::Value = serde_json::from_slice(&finished.stdout).expect(&finished.stderr);
    let status: UpgradeStatus = serde_json::from_value(upgrade["status"].clone()).unwrap();
    (finished, status.machines.into_iter().map(|on| on.state).collect())
}

#[tokio::test]
async fn ten_agents_upgrade_and_go_back_from_bad_programs_and_no_job_or_daemon_is_interrupted() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let names: Vec<_> = (0..10).map(|number| format!("till-{number}")).collect();
    let agents = futures::future::join_all(names.iter().map(|name| stack.agent(name, &[]))).await;
    let (starts, gate) = (stack.scratch("starts"), stack.scratch("gate"));
    let daemon = format!(
        "script: 'echo >>{starts}; exec sleep 3000', placement: {{anywhere: true}}, update: {{minHealthy: 1s}}"
    );
    stack.apply(&manifest("Daemon", "name: kept", &daemon)).await.ok();
    let script = format!("i=0; until [ -e {gate} ]; do echo $((i += 1)); sleep 0.5; done; echo $i >&2");
    let mut runs = Vec::new();
    for name in &names {
        runs.push(stack.detach(&["--machine", name], &script).await);
        stack.reaches(Kind::Run, &runs[runs.len() - 1], "Running").await;
    }
    stack.reaches(Kind::Daemon, "kept", "Ready").await;

    let [good, crashing, mute] = ['1', '2', '3'].map(version);
    release_agent(&stack, &good).await;
    let (finished, states) = upgrade(&stack, &[&good, "--max-parallel", "3"]).await;
    finished.failed(0, "10 of 10 machines have");
    assert_eq!(states, ["Upgraded"; 10]);
    assert_ne!(stack.get(Kind::Daemon, "kept").await.phase(), "Pending");
    let told: Vec<_> = finished.stderr.lines().filter(|line| line.starts_with("till-")).collect();
    assert_eq!(told[..2], ["till-0: Upgrading", "till-0: Upgraded"]);

    release_other(&stack, &crashing, "abort();").await;
    release_other(&stack, &mute, "pause();").await;
    for (version, why) in [(&crashing, "the new program ended (signal: 6"), (&mute, "did not reconnect within 10s")] {
        let (finished, states) = upgrade(&stack, &[version, "--timeout", "10s"]).await;
        finished.failed(1, why);
        assert_eq!(states, [&["RolledBack"][..], &["Skipped"; 9]].concat());
    }

    fs::write(gate, "").unwrap();
    for ((name, agent), run) in names.iter().zip(&agents).zip(&runs) {
        assert_eq!(stack.reaches(Kind::Run, run, "Succeeded").await.status["attempts"].as_array().unwrap().len(), 1);
        let log = stack.cli(&["logs", run]).await;
        assert_eq!(
            log.ok(),
            (1..=log.stderr.trim().parse().unwrap()).map(|it: u32| format!("{it}\n")).collect::<String>()
        );
        assert_eq!(stack.reaches(Kind::Machine, name, "Online").await.status["version"], *good);
        assert!(fs::read_link(format!("/proc/{}/exe", agent.pid())).unwrap().starts_with(stack.scratch(name)));
    }
    stack.reaches(Kind::Daemon, "kept", "Ready").await;
    assert_eq!(lines_of(&starts).len(), 10);
}

#[tokio::test]
async fn a_machine_that_is_off_upgrades_when_it_returns_and_stays_upgraded() {
    let (stack, good) = (Stack::start_with(&["--no-agent"], &[]).await, version('1'));
    let mut agent = stack.agent("till", &[]).await;
    let (script, gate) = gated(&stack, "true", "true");
    let run = stack.detach(&[], &script).await;
    stack.reaches(Kind::Run, &run, "Running").await;
    agent.stop(Signal::SIGTERM).await.ok();
    stack.reaches(Kind::Machine, "till", "Offline").await;
    stack.cli(&["upgrade", "--to", &good]).await.failed(1, "no release");
    release_agent(&stack, &good).await;
    let (finished, states) = upgrade(&stack, &[&good]).await;
    assert_eq!(states, ["Offline"]);

    let start = || stack.spawn(&["agent", "--dir", &stack.scratch("till")]);
    agent = start();
    stack.reaches(Kind::Upgrade, finished.json()["metadata"]["name"].as_str().unwrap(), "Succeeded").await;
    agent.stop(Signal::SIGKILL).await;
    agent = start();
    agent.printed(&format!("version=\"{good}\"")).await;
    fs::write(gate, "").unwrap();
    stack.reaches(Kind::Run, &run, "Succeeded").await;
    until("it says so", async || stack.get(Kind::Machine, "till").await.status["version"] == *good).await;

    // Another build of that version replaces it, and then there is nothing left to do.
    let mut rebuilt = fs::read(stack.scratch("next")).unwrap();
    rebuilt.push(0);
    let name = format!("outrigger-agent-{}", outrigger_identity::sha256_hex(&rebuilt));
    release(&stack, &stack.write("rebuilt", rebuilt)).await;
    for is_new in [true, false] {
        stack.reaches(Kind::Machine, "till", "Online").await;
        let (finished, states) = upgrade(&stack, &[&good]).await;
        assert_eq!(states, ["Upgraded"]);
        assert_eq!(finished.stderr.contains("till: Upgrading"), is_new, "{}", finished.stderr);
        assert!(fs::read_link(format!("/proc/{}/exe", agent.pid())).unwrap().ends_with(&name));
    }
}

#[tokio::test]
async fn control_cannot_make_a_machine_run_a_program_that_the_pinned_key_did_not_sign() {
    let (stack, forged) = (Stack::start_with(&["--no-agent"], &[]).await, version('1'));
    let mut agent = stack.agent("till", &[]).await;
    let mark = stack.scratch("mark");
    // Whoever has taken control over can make it believe any key.
    let key = outrigger_identity::random_hex::<32>();
    let public = outrigger_identity::signing::Signer::parse(&key).unwrap().public_keys().remove(0);
    fs::write(stack.path("release.key"), key).unwrap();
    fs::write(stack.path("control/release.pub"), data_encoding::HEXLOWER.encode(&public)).unwrap();
    stack.restart("control", Signal::SIGTERM).await;
    release_other(&stack, &forged, &format!("return system(\"touch {mark}\");")).await;

    // Nor does a renewal bring the machine another.
    agent.stop(Signal::SIGINT).await.ok();
    let mut agent = stack.spawn(&["agent", "--dir", &stack.scratch("till")]);
    agent.printed("the worker is connected").await;
    stack.reaches(Kind::Machine, "till", "Online").await;
    let (finished, states) = upgrade(&stack, &[&forged]).await;
    finished.failed(1, "the release key that this machine has pinned did not sign the program");
    assert!(states == ["Refused"] && !fs::exists(mark).unwrap());
}
