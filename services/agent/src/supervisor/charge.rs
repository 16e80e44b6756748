//! The job that a supervisor is in charge of, from its order until its end is safe.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::{self, Read},
    os::{fd::AsFd, unix::ffi::OsStrExt},
    path::Path,
    time::Duration,
};

use outrigger_identity::files;
use outrigger_model::artifacts::{MAX_ENTRIES, MAX_OUTPUT_BYTES, OUTPUT};
use outrigger_proto::v1::{End, Stream, end};
use outrigger_worker::{Secrets, clock};
use prost::Message;
use rustix::fs::{Mode, OFlags};
use tempfile::TempPath;
use tokio::net::unix::pipe::Receiver;

use super::{
    ENDED, Greeting, Identity, Launch, News, Order, Outcome, Stop, ending,
    job::{CUT_OFF, Processes, Progress, TICK, spoil, stopped},
    output::Held,
    start,
};

/// The most that a pipe can hold, and so the most that a command can have left in one.
const PIPE_BYTES: usize = 1024 * 1024;

enum Stage {
    /// For its inputs; with when its lease runs out.
    Waiting(Duration),
    /// With its script's file.
    Running(Processes, #[expect(dead_code, reason = "dropping it deletes the file")] Option<TempPath>),
    Ended,
}

pub struct Job {
    stage: Stage,
    /// It loses its variables once it has started.
    launch: Launch,
    pub output: Held,
    pub outcome: Option<Outcome>,
    began: Duration,
}

fn read_outputs(path: &[u8]) -> io::Result<String> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let (file, mut bytes) = (File::from(rustix::fs::open(OsStr::from_bytes(path), flags, Mode::empty())?), Vec::new());
    if file.take(MAX_OUTPUT_BYTES as u64 + 1).read_to_end(&mut bytes)? > MAX_OUTPUT_BYTES {
        return Err(io::Error::other("it is larger than the limit of 1 MiB; use an artifact"));
    }
    Ok(outrigger_text::decode(&bytes)?.into_owned())
}

impl Job {
    pub fn start(launch: Launch, deadline: Duration) -> Self {
        let secrets = launch.env.iter().filter(|variable| variable.is_secret && !launch.tag.is_empty());
        let secrets: std::collections::BTreeMap<_, _> =
            secrets.map(|it| (it.name.clone(), it.value.clone().into())).collect();
        let secrets = if secrets.is_empty() { Ok(Secrets::default()) } else { Secrets::new(secrets) };
        let fault = secrets.as_ref().err().map(|why| format!("its secrets cannot be masked: {why}"));
        let output = Held::new(secrets.unwrap_or_default(), launch.output_limit);
        let mut job = Self { stage: Stage::Waiting(deadline), launch, output, outcome: None, began: clock::now() };
        match fault {
            Some(why) => job.end_unstarted(ending(end::Outcome::Failed, None, why)),
            None if job.launch.waits => {}
            None => job.begin(deadline),
        }
        job
    }

    fn begin(&mut self, deadline: Duration) {
        let now = clock::now();
        match if now < deadline { start::start(&self.launch) } else { Err(ending(end::Outcome::Lost, None, CUT_OFF)) } {
            Ok((first, script)) => {
                self.stage = Stage::Running(Processes::new(first, &self.launch, now, deadline), script)
            }
            Err(end) => self.end_unstarted(end),
        }
        self.launch.env.clear();
    }

    pub fn is_running(&self) -> bool {
        matches!(self.stage, Stage::Running(..))
    }

    fn end_unstarted(&mut self, mut end: End) {
        self.output.finish(&mut end, None);
        self.finish(end, true, true);
    }

    fn finish(&mut self, end: End, left_nothing: bool, ended_unasked: bool) {
        let ran_for_ms = clock::now().saturating_sub(self.began).as_millis() as u64;
        (self.stage, self.outcome) =
            (Stage::Ended, Some(Outcome { end, left_nothing, ended_unasked, ran_for_ms, withholds_artifacts: false }));
    }

    /// Later steps would go wrong without its outputs, so a fault in those fails it.
    fn take_outputs(&mut self, end: &mut End) {
        let text = read_outputs(&self.launch.output_file).map_err(|error| error.to_string());
        if let Err(why) = text.and_then(|text| self.output.add_outputs(&text)) {
            spoil(end, end::Outcome::Failed, &format!("${OUTPUT} cannot be used: {why}"));
        }
    }

    /// More people may list artifacts than read them. Only this process has the secrets, once its agent has been replaced.
    fn has_secret_in_a_name(&self) -> bool {
        if self.launch.artifacts.is_empty() || !self.output.has_secrets() {
            return false;
        }
        let (top, mut left) = (Path::new(OsStr::from_bytes(&self.launch.artifacts)), MAX_ENTRIES);
        let mut unseen = vec![top.to_owned()];
        while let Some(folder) = unseen.pop() {
            for entry in fs::read_dir(folder).into_iter().flatten().flatten().take(left) {
                if self.output.names_secret(&entry.path().as_os_str().as_bytes()[self.launch.artifacts.len()..]) {
                    return true;
                }
                unseen.extend(entry.file_type().is_ok_and(|it| it.is_dir()).then(|| entry.path()));
                left -= 1;
            }
        }
        false
    }

    /// Gives how soon to look again, if it has not ended.
    pub fn advance(&mut self, pipes: &[(Stream, Receiver); 2], buffer: &mut [u8]) -> Option<Duration> {
        let (processes, left_nothing) = match &mut self.stage {
            Stage::Ended => return None,
            Stage::Waiting(deadline) if clock::now() < *deadline => return Some(TICK),
            Stage::Waiting(_) => {
                self.end_unstarted(ending(end::Outcome::Lost, None, CUT_OFF));
                return None;
            }
            Stage::Running(processes, _) => match processes.advance(clock::now()) {
                Progress::Running(pause) => return Some(pause),
                Progress::Ended { left_nothing } => (processes, left_nothing),
            },
        };
        // The pipes do not block. They are read directly, since tokio may not have heard yet that they are readable.
        for (stream, pipe) in pipes {
            let mut left = PIPE_BYTES;
            while left > 0
                && let Ok(bytes @ 1..) = nix::unistd::read(pipe.as_fd(), buffer)
            {
                left = left.saturating_sub(bytes);
                self.output.write(*stream, &buffer[..bytes], false);
            }
        }
        let (mut end, ended_unasked) = (processes.end(left_nothing), processes.ended_unasked());
        self.output.finish(&mut end, processes.remark());
        if !self.launch.output_file.is_empty() {
            self.take_outputs(&mut end);
        }
        let withholds = self.has_secret_in_a_name();
        if withholds {
            spoil(
                &mut end,
                end::Outcome::Failed,
                "its artifacts cannot be stored: the name of one holds a secret's value",
            );
        }
        self.finish(end, left_nothing, ended_unasked);
        self.outcome.iter_mut().for_each(|outcome| outcome.withholds_artifacts = withholds);
        None
    }

    fn renew(&mut self, deadline: Duration) {
        match &mut self.stage {
            Stage::Waiting(own) => *own = deadline,
            Stage::Running(processes, _) => processes.renew(deadline),
            Stage::Ended => {}
        }
    }

    fn stop(&mut self, why: Stop) {
        match &mut self.stage {
            Stage::Waiting(_) => self.end_unstarted(stopped(why, None, Duration::from_millis(self.launch.timeout_ms))),
            Stage::Running(processes, _) => processes.stop(why, clock::now()),
            Stage::Ended => {}
        }
    }

    pub fn obey(&mut self, order: &Order) {
        self.output.forget_before(order.safe_through);
        if order.deadline_ms != 0 {
            self.renew(Duration::from_millis(order.deadline_ms));
        }
        if order.stop() != Stop::None {
            self.stop(order.stop());
        }
        let Stage::Waiting(deadline) = self.stage else { return };
        self.output.write(Stream::Stderr, order.remark.as_bytes(), false);
        match order.prepared.as_deref() {
            Some("") => self.begin(deadline),
            Some(why) => self.end_unstarted(ending(end::Outcome::Failed, None, why)),
            None => {}
        }
    }

    pub fn greeting(&self) -> Greeting {
        let deadline = match &self.stage {
            Stage::Waiting(deadline) => *deadline,
            Stage::Running(processes, _) => processes.deadline,
            Stage::Ended => Duration::ZERO,
        };
        Greeting {
            tag: self.launch.tag.clone(),
            deadline_ms: deadline.as_millis() as u64,
            age_ms: clock::now().saturating_sub(self.began).as_millis() as u64,
            has_ended: self.outcome.is_some(),
            is_waiting: matches!(self.stage, Stage::Waiting(_)),
        }
    }

    /// Leaves what an agent would have been told in a file.
    fn save(&mut self, path: &str) -> io::Result<()> {
        if !self.launch.artifacts.is_empty() {
            rustix::fs::syncfs(File::open(".")?)?;
        }
        self.output.rewind();
        let output = std::iter::repeat_with(|| self.output.unsent()).take_while(|chunks| !chunks.is_empty()).flatten();
        let news = News { output: output.collect(), greeting: Some(self.greeting()), outcome: self.outcome.clone() };
        files::write_private(Path::new(path), news.encode_to_vec())
    }

    /// What it does with no agent, since `alone_since`. Says whether the supervisor has nothing left to do.
    pub fn fend(&mut self, name: &str, is_dismissed: bool, alone_since: &mut Duration) -> bool {
        let can_be_found = !is_dismissed && !self.launch.tag.is_empty() && Path::new(name).exists();
        if self.outcome.is_some() {
            // On a full disk it waits for an agent, and goes on trying.
            return !can_be_found || self.save(&format!("{name}{ENDED}")).is_ok();
        }
        let now = clock::now();
        if !can_be_found || Identity::parse(&self.launch.ends_with).is_some_and(|owner| !owner.is_alive()) {
            self.renew(Duration::ZERO);
        } else if File::open(".").is_ok_and(|dir| dir.try_lock_shared().is_err()) {
            // An upgrade holds the lock, and some agent will come.
            *alone_since = now;
        } else if now >= *alone_since + Duration::from_millis(self.launch.orphan_timeout_ms) {
            self.stop(Stop::Orphaned);
        }
        false
    }
}
