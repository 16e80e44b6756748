//! Machines that fire their own jobs, with and without a server.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    process::Command,
};

use nix::sys::signal::Signal;
use outrigger_client::{
    Kind,
    kinds::{JobStatus, Phase},
};
use outrigger_e2e::{Process, Proxy, Stack, is_alive, outrigger, run_as_itself, until};

use crate::{
    alerts::{ALLOW, Inbox},
    architectures::architecture,
    grows, lines_of, manifest,
};

pub fn job(name: &str, machine: &str, script: &str, schedule: &str, more: &str) -> String {
    let spec =
        format!("script: {script:?}, placement: {{machine: {machine}}}, schedule: {{firedBy: machine, {schedule}}}");
    manifest("Job", &format!("name: {name}"), &format!("{spec}, {more}"))
}

pub const EACH_SECOND: &str = "cron: '* * * * * *'";

/// Waits until the first machine of a job is in a state, and gives the job's reason.
pub async fn stands(stack: &Stack, job: &str, state: &str) -> String {
    let reason = async || {
        let status: JobStatus = stack.get(Kind::Job, job).await.status_as().unwrap();
        status.machines.first().is_some_and(|on| on.state == state).then_some(status.reason)
    };
    outrigger_e2e::eventually(&format!("job {job} is {state}"), reason).await
}

/// Starts the agent of a machine, which joins if it has not.
async fn behind(stack: &Stack, link: &Proxy, name: &str) -> Process {
    let mut command = stack.command(&["agent", "--name", name, "--dir", &stack.scratch(name)]);
    command.env("OUTRIGGER_JOIN", stack.join_token("berlin").await);
    let mut agent = Process::start(command.env("HTTPS_PROXY", format!("http://{}", link.address)));
    agent.printed("the agent is starting").await;
    agent
}

/// A machine with processes, a boot id and a clock of its own. Killing it ends all of those at once, as a power cut does.
struct Site<'a> {
    stack: &'a Stack,
    link: Proxy,
    token: String,
    boots: u32,
}

impl<'a> Site<'a> {
    async fn new(stack: &'a Stack) -> Self {
        Self { stack, link: Proxy::start(), token: stack.join_token("local").await, boots: 0 }
    }

    /// `clock` is as faketime takes it.
    async fn boot(&mut self, clock: &str) -> Process {
        self.boots += 1;
        let id = self.stack.write(&format!("boot-{}", self.boots), format!("{:032}\n", self.boots));
        let mut command = Command::new("bwrap");
        command.env_clear().env("PATH", "/usr/bin:/bin").env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
        command
            .args("--dev-bind / / --unshare-pid --proc /proc --tmpfs /dev/shm --die-with-parent --ro-bind".split(' '));
        command.args([&id, "/proc/sys/kernel/random/boot_id", "faketime", "-m", "-f", clock]);
        command.arg(outrigger().get_program()).args(["agent", "--name=till", &run_as_itself(), "--dir"]);
        command.arg(self.stack.scratch("till"));
        command.env("HTTPS_PROXY", format!("http://{}", self.link.address));
        let mut machine = Process::start(command.env("OUTRIGGER_JOIN", &self.token));
        machine.printed("the agent is starting").await;
        machine
    }
}

/// The first process of a namespace ends last.
async fn cut_power(mut machine: Process) {
    let first = fs::read_to_string(format!("/proc/{0}/task/{0}/children", machine.pid())).unwrap();
    machine.stop(Signal::SIGKILL).await;
    until("nothing of it runs", async || !is_alive(first.trim().parse().unwrap())).await;
}

#[tokio::test]
async fn after_power_cuts_with_no_link_its_daemon_and_its_job_go_on_and_each_due_time_gets_one_run() {
    let (stack, inbox) = (Stack::start_with(&["--no-agent"], &[ALLOW]).await, Inbox::start().await);
    let mut site = Site::new(&stack).await;
    let mut machine = site.boot("+0").await;
    let [ticks, starts, boots, fails] = ["ticks", "starts", "boots", "fails"].map(|name| stack.scratch(name));
    let tick = format!("echo $OUTRIGGER_RUN >>{ticks}; echo out $OUTRIGGER_RUN; echo err >&2");
    let fail_once = format!("if mv {fails} {fails}.seen; then exit 3; fi");
    let daemon = format!("script: 'echo up | tee -a {starts}; exec sleep 600', placement: {{machine: till}}");
    let manifests = [
        job("tick", "till", &tick, EACH_SECOND, ""),
        job("boot", "till", &format!("echo up >>{boots}"), "cron: '@reboot'", ""),
        job("frail", "till", &fail_once, EACH_SECOND, "retry: {attempts: 1}")
            .replace("frail}", "frail, labels: {a: b}}"),
        manifest("Daemon", "name: kept", &daemon),
        inbox.rule("rule", "selector: {a: b}, events: [Failed]"),
    ];
    stack.apply(&manifests.concat()).await.ok();
    for name in ["tick", "boot", "frail"] {
        stands(&stack, name, "Current").await;
    }
    until("its daemon runs", async || lines_of(&starts).len() == 1).await;
    grows(&ticks, 2).await;

    site.link.cut(true);
    stack.reaches(Kind::Machine, "till", "Offline").await;
    fs::write(&fails, "").unwrap();
    until("a job has failed", async || !fs::exists(&fails).unwrap()).await;
    grows(&ticks, 2).await;
    for (clock, boot) in [("+0", 1), ("-1h", 2)] {
        cut_power(machine).await;
        machine = site.boot(clock).await;
        grows(&ticks, 3).await;
        until("its daemon is back", async || (lines_of(&starts).len(), lines_of(&boots).len()) == (boot + 1, boot))
            .await;
    }
    assert_eq!((stack.get(Kind::Machine, "till").await.phase(), inbox.so_far("/rule").len()), ("Offline", 0));

    site.link.cut(false);
    let back = jiff::Timestamp::now();
    let history = async || {
        let mut runs = stack.runs("outrigger.dev/job=tick").await;
        let last =
            runs.iter().find(|(_, it)| it.phase == Phase::Succeeded && it.scheduled_at > Some(back))?.1.scheduled_at;
        runs.retain(|(_, it)| it.scheduled_at <= last);
        runs.iter().all(|(_, it)| it.phase.is_final()).then_some(runs)
    };
    let runs = outrigger_e2e::eventually("its history has filled in", history).await;
    let mut due: Vec<_> = runs.iter().map(|(_, status)| status.scheduled_at.unwrap().as_second()).collect();
    due.sort();
    assert_eq!(due, Vec::from_iter(due[0]..=due[due.len() - 1]));
    let mut ran = BTreeMap::<_, usize>::new();
    lines_of(&ticks).into_iter().for_each(|run| *ran.entry(run).or_default() += 1);
    assert!(ran.values().all(|times| *times == 1), "{ran:?}");
    let mut succeeded = 0;
    for (run, status) in &runs {
        let name = &run.metadata.name;
        match status.phase {
            Phase::Succeeded => {
                let log = stack.cli(&["logs", name]).await;
                assert_eq!((log.ok(), &*log.stderr, ran.get(name)), (format!("out {name}\n"), "err\n", Some(&1)));
                assert!(status.attempts[0].started_at >= status.scheduled_at.unwrap(), "{status:?}");
                succeeded += 1;
            }
            Phase::Skipped => assert!(!ran.contains_key(name) && !status.reason.is_empty(), "{status:?}"),
            // The power went while it ran.
            phase => assert_eq!(phase, Phase::Lost, "{status:?}"),
        }
    }
    assert!(succeeded >= 8, "{runs:?}");
    let last = runs
        .iter()
        .map(|(run, _)| &run.metadata.name)
        .filter_map(|run| lines_of(&ticks).iter().position(|it| it == run));
    let known = |run: &String| runs.iter().any(|(it, _)| it.metadata.name == *run);
    assert!(lines_of(&ticks)[..last.max().unwrap()].iter().all(known), "a run is off the record");

    stack.reaches(Kind::Daemon, "kept", "Ready").await;
    until("its log is whole", async || stack.cli(&["logs", "daemon/kept"]).await.ok() == "up\n".repeat(3)).await;
    until("both boots are recorded", async || stack.runs("outrigger.dev/job=boot").await.len() == 2).await;
    let (failed, _) = stack.runs("a=b").await.into_iter().find(|(_, it)| it.exit_code == Some(3)).unwrap();
    let is_of_it = |alert: &crate::alerts::Received| alert.json.to_string().contains(&failed.metadata.name);
    until("it is told", async || inbox.so_far("/rule").iter().any(is_of_it)).await;
    grows(&ticks, 2).await;
    assert_eq!(inbox.so_far("/rule").iter().filter(|alert| is_of_it(alert)).count(), 1);
}

#[tokio::test]
async fn a_machine_whose_clock_is_behind_sends_its_state_though_its_certificate_expired_meanwhile() {
    let stack = Stack::start_with(&["--no-agent"], &[("CONTROL__MACHINES__CERTIFICATE_TTL", "5s")]).await;
    let mut site = Site::new(&stack).await;
    let _machine = site.boot("-1h").await;
    stack.reaches(Kind::Machine, "till", "Online").await;
    stack.apply(&architecture("slow", "resource \"command\" \"nap\" { apply = \"sleep 6\" }", "")).await.ok();
    let ended = async || {
        let architecture = stack.get(Kind::Architecture, "slow").await;
        ["Applied", "Failed"].contains(&architecture.phase()).then_some(architecture)
    };
    let architecture = outrigger_e2e::eventually("its tick has ended", ended).await;
    assert_eq!(architecture.phase(), "Applied", "{}", architecture.status["reason"]);
}

#[tokio::test]
async fn a_machine_minds_overlap_retries_timeouts_and_cancels_as_the_server_does() {
    let stack = Stack::start().await;
    let retry = "retry: {attempts: 2, backoff: 0s}";
    let manifests = [
        job("slow", "local", "sleep 600", EACH_SECOND, ""),
        job("again", "local", "echo $OUTRIGGER_ATTEMPT; test $OUTRIGGER_ATTEMPT = 2", EACH_SECOND, retry),
        job("bounded", "local", "sleep 600", EACH_SECOND, "timeout: 1s"),
        job("newest", "local", "sleep 600", &format!("{EACH_SECOND}, overlap: replace"), ""),
    ];
    stack.apply(&manifests.concat()).await.ok();
    let first = async |job: &str, phase: Phase| {
        let runs = async || stack.runs(&format!("outrigger.dev/job={job}")).await;
        let found = async || runs().await.into_iter().find(|(_, status)| status.phase == phase);
        let (run, status) = outrigger_e2e::eventually(&format!("a run of {job} is {phase}"), found).await;
        (run.metadata.name, status)
    };
    let (slow, _) = first("slow", Phase::Running).await;
    assert!(first("slow", Phase::Skipped).await.1.reason.contains(&slow));
    let (again, status) = first("again", Phase::Succeeded).await;
    assert_eq!(status.attempts.iter().map(|it| it.phase).collect::<Vec<_>>(), [Phase::Failed, Phase::Succeeded]);
    assert!(stack.cli(&["logs", &again]).await.ok().ends_with("2\n"));
    first("bounded", Phase::TimedOut).await;
    assert!(first("newest", Phase::Cancelled).await.1.reason.starts_with("replaced by run newest-"));
    stack.cli(&["cancel", &slow]).await.ok();
    stack.reaches(Kind::Run, &slow, "Cancelled").await;
    assert_ne!(first("slow", Phase::Running).await.0, slow);
}

#[tokio::test]
async fn what_cannot_hold_offline_is_refused_and_only_an_offline_secret_reaches_the_disk() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let (link, seen) = (Proxy::start(), stack.scratch("seen"));
    let mut agent = behind(&stack, &link, "till").await;
    stack.apply(&job("keyed", "till", "true", EACH_SECOND, "concurrency: {key: db}")).await.failed(1, "concurrency");
    stack.set_secret("word", "hush-hush").await;
    let secretive = job("told", "till", &format!("echo $WORD | tee -a {seen}"), EACH_SECOND, "secrets: {WORD: word}");
    stack.apply(&secretive).await.failed(1, "offline");
    stack.apply(&(manifest("Secret", "name: word", "offline: true") + &secretive)).await.ok();
    grows(&seen, 1).await;
    // The job may fire before control has heard that the machine holds it.
    stands(&stack, "told", "Current").await;

    link.cut(true);
    agent.stop(Signal::SIGINT).await.ok();
    let _agent = behind(&stack, &link, "till").await;
    grows(&seen, 2).await;
    assert!(lines_of(&seen).iter().all(|line| line == "hush-hush"));
    let found = Process::start(Command::new("grep").args(["-rlsD", "skip", "hush-hush", &stack.scratch("till")]))
        .finish()
        .await;
    assert_eq!(String::from_utf8_lossy(&found.stdout), "");

    // An edit cannot reach it now, and the job says so.
    stack.apply(&secretive.replace("echo", "printf")).await.ok();
    assert!(stands(&stack, "told", "Outdated").await.contains("till"));
    link.cut(false);
    assert_eq!(stands(&stack, "told", "Current").await, "");
}

#[tokio::test]
async fn orders_that_are_altered_anothers_or_expired_are_not_followed_and_the_machine_says_so() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let (link, ticks) = (Proxy::start(), stack.scratch("ticks"));
    for name in ["till", "other"] {
        let mut agent = behind(&stack, &link, name).await;
        stack
            .apply(&job(name, name, &format!("echo real >>{ticks}"), &format!("{EACH_SECOND}, offlineFor: 10s"), ""))
            .await
            .ok();
        stands(&stack, name, "Current").await;
        agent.stop(Signal::SIGINT).await.ok();
    }
    link.cut(true);
    let path = stack.scratch("till/standing/orders");
    let (own, mut altered) = (fs::read(&path).unwrap(), fs::read(&path).unwrap());
    let at = altered.windows(4).position(|word| word == b"real").unwrap();
    altered[at..at + 4].copy_from_slice(b"fake");
    let expiry = std::time::Instant::now() + std::time::Duration::from_secs(11);
    let before = lines_of(&ticks);
    for (orders, why) in [
        (altered, "control did not sign it"),
        (fs::read(stack.scratch("other/standing/orders")).unwrap(), "they are for another machine"),
        (own, "they have expired"),
    ] {
        until("they have had their time", async || !why.contains("expired") || std::time::Instant::now() > expiry)
            .await;
        fs::write(&path, orders).unwrap();
        let mut agent = behind(&stack, &link, "till").await;
        agent.printed(&format!("refused the orders on its disk: {why}")).await;
        agent.stop(Signal::SIGINT).await.ok();
    }
    assert_eq!(lines_of(&ticks), before);
}

/// A small disk, which only commands from here can see. It outlasts each of them.
pub struct Disk(Process, pub String);

impl Disk {
    pub async fn new(stack: &Stack) -> Self {
        let dir = stack.scratch("disk");
        let script = "mkdir $0; mount -t tmpfs -o size=4m,mode=700 disk $0; echo mounted; exec sleep 3000";
        let mut holder = Process::start(Command::new("unshare").args(["-rm", "sh", "-ec", script, &dir]));
        holder.printed("mounted").await;
        Self(holder, dir)
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new("nsenter");
        command.env_clear().env("PATH", "/usr/bin:/bin");
        command.args(["--user", "--mount", "--preserve-credentials", &format!("--target={}", self.0.pid())]);
        command
    }

    pub async fn shell(&self, script: &str) {
        Process::start(self.command().args(["sh", "-c", script, &self.1])).finish().await;
    }
}

#[tokio::test]
async fn a_full_disk_with_no_link_and_a_restart_fires_no_time_twice_and_leaves_none_unrecorded() {
    let (stack, link) = (Stack::start_with(&["--no-agent"], &[]).await, Proxy::start());
    let (disk, token, ticks) = (Disk::new(&stack).await, stack.join_token("berlin").await, stack.scratch("ticks"));
    let start = || {
        let mut command = disk.command();
        command.arg(outrigger().get_program()).args(["agent", "--name=till", "--run-as=root", "--dir", &disk.1]);
        Process::start(command.env("OUTRIGGER_JOIN", &token).env("HTTPS_PROXY", format!("http://{}", link.address)))
    };
    let mut agent = start();
    // One job arrives before the disk fills, and one after.
    for name in ["before", "after"] {
        stack.apply(&job(name, "till", &format!("echo $OUTRIGGER_RUN >>{ticks}"), EACH_SECOND, "")).await.ok();
        until("it fires", async || lines_of(&ticks).iter().any(|run| run.starts_with(name))).await;
        disk.shell("cat /dev/zero >>$0/ballast").await;
    }
    link.cut(true);
    stack.reaches(Kind::Machine, "till", "Offline").await;
    disk.shell("cat /dev/zero >>$0/ballast").await;
    grows(&ticks, 6).await;
    agent.stop(Signal::SIGKILL).await;

    disk.shell("rm $0/ballast").await;
    link.cut(false);
    let (back, mut agent) = (jiff::Timestamp::now(), start());
    for name in ["before", "after"] {
        let is_whole = async || {
            let runs = stack.runs(&format!("outrigger.dev/job={name}")).await;
            let ended = runs.iter().filter(|(_, it)| it.phase.is_final()).filter_map(|(_, it)| it.scheduled_at);
            let ended: BTreeSet<_> = ended.map(|due| due.as_second()).collect();
            ended.first().is_some_and(|first| (*first..=back.as_second() + 1).all(|due| ended.contains(&due)))
        };
        until("each due time has a run that has ended", is_whole).await;
    }
    agent.stop(Signal::SIGINT).await.ok();
    let (ran, runs) = (lines_of(&ticks), stack.runs("").await);
    assert_eq!(BTreeSet::from_iter(&ran).len(), ran.len(), "{ran:?}");
    assert!(runs.iter().any(|(_, status)| status.phase == Phase::Lost && status.reason.contains("disk was full")));
    for (run, status) in runs.iter().filter(|(run, _)| ran.contains(&run.metadata.name)) {
        assert!(matches!(status.phase, Phase::Succeeded | Phase::Lost | Phase::Running), "{run:?}");
    }
}

#[tokio::test]
async fn a_job_that_nobody_fires_alerts_and_one_that_goes_to_the_server_minds_the_run_of_its_machine() {
    let (stack, inbox) = (Stack::start_with(&[], &[ALLOW]).await, Inbox::start().await);
    stack.apply(&inbox.rule("rule", "events: [Missed]")).await.ok();
    stack
        .apply(&job("slow", "mistyped", "sleep 600", EACH_SECOND, ""))
        .await
        .failed(0, "no machine named mistyped has joined");
    assert_eq!(inbox.at("/rule", 1).await[0].json["reason"], "no machine matches its placement");
    assert!(stack.cli(&["get", "jobs"]).await.ok().contains("no machine matches"));

    stack.apply(&job("foreign", "local", "true", "cron: '@yearly'", "user: stranger")).await.ok();
    assert!(stands(&stack, "foreign", "Unable").await.contains("--run-as does not name the user stranger"));
    let again = stack.apply(&job("foreign", "local", "true", "cron: '@yearly'", "user: stranger")).await;
    again.failed(0, "warning: machine local cannot run job/foreign");

    let slow = job("slow", "local", "sleep 600", EACH_SECOND, "");
    stack.apply(&slow).await.ok();
    until("it runs", async || stack.runs("").await.iter().any(|(_, it)| it.phase == Phase::Running)).await;
    stack.apply(&slow.replace("firedBy: machine", "firedBy: server")).await.ok();
    let of_server = async || stack.runs("!outrigger.dev/fired-by").await.into_iter().next();
    assert_eq!(outrigger_e2e::eventually("the server fires it", of_server).await.1.phase, Phase::Skipped);
}
