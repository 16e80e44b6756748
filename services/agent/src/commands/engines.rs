//! Plans and applies. Each is a job whose program is this one. Its reply holds a state, and so it ends with the agent.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt, chown},
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use nix::sys::resource::{UsageWho, getrusage};
use nix::unistd::geteuid;
use outrigger_engine::Outcome;
use outrigger_identity::files::{create_private_dir, write_private};
use outrigger_machine::Machine;
use outrigger_model::kinds::{Engine, to_json};
use outrigger_orders::{
    Order, Reply, Task, envelope,
    state::{self, Version},
};
use outrigger_worker::{Context, Failure};
use parking_lot::Mutex;
use tokio::signal::unix::{SignalKind, signal};

use super::{
    Runner,
    accounts::{Account, refusal},
    order,
};

/// From SIGINT to SIGKILL: time for providers to finish what they have begun, so that it enters the state.
const APPLY_GRACE: Duration = Duration::from_secs(300);
const SENDING_GRACE: Duration = Duration::from_secs(15);
const MAX_PLAN_KIB: std::ffi::c_long = 1024 * 1024;
/// A reply, and the two states that it can name.
const MAX_SAID_BYTES: usize = envelope::MAX_UNPACKED + 2 * state::MAX_BYTES as usize;

/// The embedded one, and those whose programs are on the agent's `PATH`.
pub fn installed() -> impl Iterator<Item = Engine> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let has = move |engine: &Engine| std::env::split_paths(&path).any(|dir| dir.join(engine.name()).is_file());
    [Engine::Tofu, Engine::Terraform].into_iter().filter(has).chain([Engine::Embedded])
}

/// Makes an architecture's working directory, for the user who works in it alone.
fn working_directory(machine: &Machine, uid: &str, account: &Account) -> io::Result<PathBuf> {
    let all = std::path::absolute(machine.dir())?.join("architectures");
    let own = all.join(uid);
    create_private_dir(&own)?;
    let (before, owner) = (own.metadata()?.uid(), account.other.as_ref().map_or(geteuid().as_raw(), |user| user.uid));
    if before != owner {
        // Its `user` has changed. Only the earlier user's own files go over, and no link is followed.
        let handed = Command::new("chown")
            .arg("-hR")
            .args([format!("--from=+{before}"), format!("+{owner}")])
            .arg(&own)
            .status()?;
        if !handed.success() {
            return Err(io::Error::other(format!("cannot give {} to user {}", own.display(), account.name)));
        }
    }
    if let Some(user) = &account.other {
        chown(&own, Some(user.uid), Some(user.gid))?;
        // That user may pass through these, and can read nothing else in them.
        [machine.dir(), &all]
            .into_iter()
            .try_for_each(|dir| fs::set_permissions(dir, Permissions::from_mode(0o711)))?;
    }
    Ok(own)
}

/// The file that says which working directory last had resources under an architecture's name. It outlasts a restore of
/// control, after which that name gets a new uid.
struct Holder {
    path: PathBuf,
    own: String,
}

impl Holder {
    /// `dir` is the order's working directory.
    fn of(dir: &Path, order: &Order) -> Self {
        let path = dir.with_file_name(format!("{}.holder", state::digest(order.name.as_bytes())));
        Self { path, own: order.uid.clone() }
    }

    fn other(&self) -> Option<String> {
        fs::read_to_string(&self.path).ok().filter(|uid| *uid != self.own && self.path.with_file_name(uid).is_dir())
    }

    /// A failure stops no work, and the next plan tries again.
    fn note(&self, has_resources: bool) {
        let noted = match (has_resources, fs::read_to_string(&self.path).is_ok_and(|uid| uid == self.own)) {
            (true, false) => write_private(&self.path, &self.own),
            (false, true) => fs::remove_file(&self.path),
            _ => Ok(()),
        };
        if let Err(error) = noted {
            tracing::warn!("cannot note whether architecture {} has resources: {error}", self.own);
        }
    }
}

/// The file through which an engine gets control's copy of its state. It stays, so that each version travels once.
#[derive(Clone)]
struct Copy {
    path: PathBuf,
    reader: Option<u32>,
}

impl Copy {
    async fn write(&self, state: Bytes) -> io::Result<()> {
        let Self { path, reader } = self.clone();
        tokio::task::spawn_blocking(move || write_private(&path, state).and_then(|()| chown(&path, reader, None)))
            .await?
    }

    async fn fetch(&self, machine: &Machine, context: &Context, wanted: &Version) -> anyhow::Result<()> {
        let (Self { path, reader }, bytes) = (self.clone(), wanted.bytes);
        let digest = move || {
            chown(&path, reader, None).ok().filter(|()| path.metadata().is_ok_and(|found| found.len() == bytes))?;
            Some(state::digest(&fs::read(path).ok()?))
        };
        if tokio::task::spawn_blocking(digest).await?.as_ref() != Some(&wanted.digest) {
            self.write(machine.get_blob(context.assignment().fence, &wanted.digest, bytes).await?.into()).await?;
        }
        Ok(())
    }
}

/// Reads what [`serve`] writes: the reply, its state and its fork.
fn parse(mut said: Bytes) -> Option<(Reply, Bytes, Bytes)> {
    let reply: Reply = serde_json::from_slice(&said.split_to(said.iter().position(|byte| *byte == b'\n')? + 1)).ok()?;
    let bytes = reply.written.as_ref().map_or(0, |version| version.bytes as usize);
    let written = (bytes <= said.len()).then(|| said.split_to(bytes))?;
    Some((reply, written, said))
}

/// Sends the states that a reply names. What control does not get is taken out of the reply, so that control asks again.
async fn send_states(machine: &Machine, context: &Context, reply: &mut Reply, written: &Bytes, fork: &Bytes) {
    let versions = [reply.written.clone(), reply.fork.clone().map(|fork| fork.version)];
    for (version, state) in versions.into_iter().zip([written, fork]) {
        let Some(version) = version else { continue };
        if let Err(error) = machine.put_blob(context.assignment().fence, &version.digest, state).await {
            reply.error = Some(format!("its state could not be sent to control: {error}"));
            return (reply.written, reply.fork, reply.is_complete) = (None, None, None);
        }
    }
}

impl Runner {
    pub async fn reconcile(self: Arc<Self>, machine: Machine, context: Context) -> Result<(), Failure> {
        let opened =
            envelope::open_order(context.input().as_str().unwrap_or_default(), machine.sealing_key(), context.run());
        let (order, reply_key) =
            opened.map_err(|error| Failure::new(format!("its order cannot be opened: {error}")))?;
        if order.uid.is_empty() || !order.uid.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-') {
            return Err(Failure::new("its order names no architecture"));
        }
        let account = self.accounts.choose(&context.assignment().user).map_err(refusal)?;
        let dir = working_directory(&machine, &order.uid, account)?;
        let copy = Copy { path: dir.with_extension("state"), reader: account.other.as_ref().map(|user| user.uid) };
        let is_apply = matches!(order.task, Task::Apply(_));
        let holder = Holder::of(&dir, &order);
        if is_apply {
            // One that is cut off gives no reply.
            holder.note(true);
        }
        let grace = if is_apply && order.engine != Engine::Embedded { APPLY_GRACE } else { Duration::ZERO };
        context.extend_grace(grace + SENDING_GRACE);
        if let Some(wanted) = order.state.as_ref().filter(|_| !is_apply) {
            // The engine may not need it, and says so if it does.
            let fetched = tokio::select! {
                fetched = copy.fetch(&machine, &context, wanted) => fetched,
                _ = context.stopped() => Ok(()),
            };
            if let Err(error) = fetched {
                context.stderr(format!("Cannot fetch control's copy of the state: {error:#}\n")).await;
            }
        }
        let mut launch = order::of_attempt(&context, account);
        let words =
            ["/proc/self/exe"].into_iter().chain(self.pool.terms.words.iter().map(String::as_str)).chain(["engine"]);
        launch.argv = words.map(str::to_owned).chain([copy.path.display().to_string()]).collect();
        (launch.script, launch.dir) = (Some(to_json(&order)), dir.clone().into_os_string().into_encoded_bytes());
        launch.grace_ms = grace.as_millis() as u64;

        let said = Mutex::new(BytesMut::new());
        let keep = |data: Bytes| {
            let mut said = said.lock();
            if said.len() < MAX_SAID_BYTES {
                said.extend_from_slice(&data);
            }
        };
        let ended = self.supervise(&context, &account.name, launch, keep).await;
        let Some((mut reply, written, fork)) = parse(said.into_inner().freeze()) else {
            return ended.and(Err(Failure::new("the engine gave no reply")));
        };
        if let Some(seen) = &reply.seen {
            holder.note(seen.has_resources);
        }
        reply.namesake = holder.other();
        send_states(&machine, &context, &mut reply, &written, &fork).await;
        context
            .tell_control(&envelope::seal_reply(&reply, &reply_key).map_err(|error| Failure::new(error.to_string()))?);
        if order.destroy && is_apply && reply.error.is_none() {
            let _ = (fs::remove_dir_all(dir), fs::remove_file(copy.path));
        } else if reply.written.is_some() {
            let _ = copy.write(written).await;
        }
        reply.error.map_or(ended, |error| Err(Failure::new(error)))
    }
}

/// The job's side. It outlasts a SIGTERM, so that it can still send the state.
pub async fn serve(copy: PathBuf, order: &Path) -> anyhow::Result<()> {
    let mut terminations = signal(SignalKind::terminate())?;
    let (order, dir): (Order, _) = (serde_json::from_slice(&fs::read(order)?)?, std::env::current_dir()?);
    tokio::spawn(async move { terminations.recv().await.map(|()| outrigger_engine::interrupt()) });
    let is_evaluated_here = order.engine == Engine::Embedded && matches!(order.task, Task::Plan) && !order.destroy;
    tokio::select! {
        outcome = tokio::task::spawn_blocking(move || outrigger_engine::carry_out(&dir, &order, &copy)) => say(outcome?),
        () = too_much_memory(), if is_evaluated_here => {
            let error = format!("working out its values takes more than the limit of {} MiB of memory", MAX_PLAN_KIB >> 10);
            eprintln!("error: {error}");
            say(Outcome { reply: Reply { error: Some(error), ..Reply::default() }, ..Outcome::default() })?;
            // Nothing else stops the thread that is at work.
            std::process::exit(0)
        }
    }
}

/// A few lines of HCL can ask for any amount, which would take the machine from its other work.
async fn too_much_memory() {
    while getrusage(UsageWho::RUSAGE_SELF).is_ok_and(|usage| usage.max_rss() <= MAX_PLAN_KIB) {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

fn say(Outcome { reply, written, fork }: Outcome) -> anyhow::Result<()> {
    let parts = [(to_json(&reply) + "\n").into_bytes(), written, fork];
    let mut stdout = io::stdout();
    Ok(parts.iter().try_for_each(|part| io::Write::write_all(&mut stdout, part)).and(io::Write::flush(&mut stdout))?)
}
