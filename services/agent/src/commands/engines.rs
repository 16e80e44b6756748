//! Plans and applies. Each is a job like any other, whose program is this one.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::{PermissionsExt, chown},
    path::{Path, PathBuf},
    sync::Arc,
};

use outrigger_engine::{Order, Reply, envelope};
use outrigger_identity::files::create_private_dir;
use outrigger_machine::Machine;
use outrigger_model::kinds::{Engine, to_json};
use outrigger_worker::{Context, Failure};
use parking_lot::Mutex;
use tokio::signal::unix::{SignalKind, signal};

use super::{Runner, accounts::Account, order};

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
    if let Some(user) = &account.other {
        chown(&own, Some(user.uid), Some(user.gid))?;
        // That user may pass through these, and can read nothing else in them.
        [machine.dir(), &all]
            .into_iter()
            .try_for_each(|dir| fs::set_permissions(dir, Permissions::from_mode(0o711)))?;
    }
    Ok(own)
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
        let account = self.accounts.choose(&context.assignment().user)?;
        let dir = working_directory(&machine, &order.uid, account)?;
        let mut launch = order::launch(&context, account);
        launch.argv =
            ["/proc/self/exe"].into_iter().chain(self.pool.words()).chain(["engine"]).map(str::to_owned).collect();
        (launch.script, launch.dir) = (Some(to_json(&order)), dir.clone().into_os_string().into_encoded_bytes());

        let said = Mutex::new(Vec::new());
        let keep = |data: bytes::Bytes| {
            let mut said = said.lock();
            let room = envelope::MAX_UNPACKED.saturating_sub(said.len());
            said.extend(data.into_iter().take(room));
            async {}
        };
        let ended = self.supervise(&context, account, launch, keep).await;
        let Ok(mut reply) = serde_json::from_slice::<Reply>(&said.into_inner()) else {
            return ended.and(Err(Failure::new("the engine gave no reply")));
        };
        context.tell_control(
            &envelope::seal_reply(&mut reply, &reply_key).map_err(|error| Failure::new(error.to_string()))?,
        );
        if order.destroy && order.apply.is_some() && reply.error.is_none() {
            let _ = fs::remove_dir_all(dir);
        }
        reply.error.map_or(ended, |error| Err(Failure::new(error)))
    }
}

/// The job's side. It outlasts a SIGTERM, which ends what it has started, so that it can still send the state.
pub async fn serve(order: &Path) -> anyhow::Result<()> {
    let _unheeded = signal(SignalKind::terminate())?;
    let order: Order = serde_json::from_slice(&fs::read(order)?)?;
    let reply = outrigger_engine::carry_out(&std::env::current_dir()?, &order);
    reply.error.iter().for_each(|error| eprintln!("error: {error}"));
    Ok(io::Write::write_all(&mut io::stdout(), (to_json(&reply) + "\n").as_bytes())?)
}
