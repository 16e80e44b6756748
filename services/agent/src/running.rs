//! The agent itself: it takes over the jobs that it finds, starts its parts, and ends them in order.

use std::sync::Arc;

use futures::StreamExt;
use outrigger_identity::files;
use outrigger_machine::Machine;
use outrigger_model::Capability;
use outrigger_worker::{Departure, Failure, Worker, clock};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_stream::wrappers::WatchStream;
use tokio_util::sync::CancellationToken;

use crate::{
    commands::{
        self, PlacedRuns, Pool, Runner,
        adoption::{self, Found},
        engines,
        folders::{self, Folders},
    },
    departure::Signals,
    limits,
    node::{self, HealthyDaemons},
    options::{Options, Role},
    ssh::Ssh,
    standing::{self, Setup},
    supervisor::tree,
    upgrade::{self, Upgrades},
};

fn adopt(worker: Worker, runner: &Arc<Runner>, mut found: Found) -> Worker {
    let (assignment, greeting) = (found.tag.attempt.take().unwrap_or_default(), found.greeting.clone());
    // A job that has ended needs a lease only for its report, and may be from another boot.
    let deadline_ms = if greeting.has_ended {
        clock::now().as_millis() as u64 + assignment.lost_after_ms
    } else {
        greeting.deadline_ms
    };
    let folders = assignment.folders.map(|_| Folders::of(&runner.attempts, &assignment, found.tag.user.take()));
    let (runner, held) = (runner.clone(), Mutex::new(found.attach().ok().map(|supervisor| (supervisor, folders))));
    worker.adopt(assignment, std::time::Duration::from_millis(deadline_ms), move |context| {
        let (runner, held) = (runner.clone(), held.lock().take());
        async move {
            let (supervisor, folders) = held.ok_or(Failure::lost("its supervisor cannot be reached"))?;
            runner.attend(context, supervisor, String::new(), folders, greeting.is_waiting).await
        }
    })
}

fn worker(machine: &Machine, slots: u32, runner: &Arc<Runner>, found: Vec<Found>) -> Worker {
    let own = runner.clone();
    let worker = Worker::on(machine.clone()).slots(slots).commands(move |context| own.clone().run(context));
    let worker = worker
        .capability(Capability::ArchitectureStates)
        .capability(Capability::StandingOrders)
        .capability(Capability::Artifacts);
    let worker = engines::installed().fold(worker, |worker, engine| {
        let (runner, machine) = (runner.clone(), machine.clone());
        worker.handler(&engine.handler(), move |context| runner.clone().reconcile(machine.clone(), context))
    });
    found.into_iter().fold(worker, |worker, found| adopt(worker, runner, found))
}

pub async fn run(options: Options, words: &[&str], mut signals: Signals) -> anyhow::Result<()> {
    let (accounts, is_worker) = (Arc::new(options.accounts()?), options.roles.contains(&Role::Worker));
    let connections = limits::for_tunnels(options.slots());
    let machine = tokio::select! {
        machine = Machine::open(options.dir(), options.reach(), || options.joining()) => machine?,
        _ = signals.next() => return Ok(()),
    };
    tracing::info!(name = machine.name(), version = outrigger_machine::version(), "the agent is starting");
    if is_worker {
        accounts.check_apart_from(options.dir())?;
    }

    let terms = options.terms(words)?;
    files::create_private_dir(&terms.dir)
        .unwrap_or_else(|error| tracing::error!(%error, "jobs will not outlive the agent"));
    tokio::spawn(adoption::reap(tree::children()));
    tokio::spawn(upgrade::tell_when_connected(machine.clone()));
    let (attempts, own): (Vec<_>, _) =
        adoption::find(&terms.dir).into_iter().partition(|found| found.tag.attempt.is_some());

    let (placed, healthy, upgrades) =
        (PlacedRuns::default(), HealthyDaemons::default(), Arc::new(Upgrades::open(options.dir())));
    let runner = Arc::new(Runner {
        accounts: accounts.clone(),
        pool: Pool::new(terms.clone()),
        placed: placed.clone(),
        machine: machine.clone(),
        attempts: std::path::absolute(machine.dir())?.join("attempts"),
    });
    folders::sweep(&runner.attempts, attempts.iter().filter_map(|found| found.tag.attempt.as_ref()));
    let worker = is_worker.then(|| worker(&machine, options.slots(), &runner, attempts));
    let [stop, leave, standing_ended] = [(); 3].map(|()| CancellationToken::new());
    let ssh = Ssh::start(&machine, &options, accounts.clone(), terms.words.clone())?;
    let setup = Setup {
        ssh: ssh.clone(),
        machine: machine.clone(),
        accounts: is_worker.then_some(accounts),
        terms,
        placed,
        healthy: healthy.clone(),
        upgrades: upgrades.clone(),
        stop: stop.clone(),
        leave: leave.clone(),
    };
    let standing = standing::start(setup, own, standing_ended.clone())?;

    let departure = watch::Sender::new(None);
    let departures = || WatchStream::new(departure.subscribe()).filter_map(std::future::ready);
    let listen = async {
        let mut next = tokio::select! {
            told = signals.departure() => told,
            () = upgrades.is_due.cancelled() => Departure::Upgrade,
            () = standing_ended.cancelled() => Departure::Restart,
        };
        loop {
            departure.send_replace(Some(next));
            if next == Departure::Stop {
                stop.cancel();
                std::future::pending::<()>().await;
            }
            next = signals.departure().await;
        }
    };
    let work = async {
        match worker {
            Some(worker) => worker.run_until(departures()).await,
            None => tokio::select! {
                _ = async { departures().next().await } => {}
                never = machine.keep_renewed() => match never {},
            },
        }
        // The attempts that the worker has left are dropped at the next wait.
        commands::leave_jobs();
        if !stop.is_cancelled() {
            leave.cancel();
        }
        standing_ended.cancelled().await;
        let is_upgrade = *departure.borrow() == Some(Departure::Upgrade);
        ssh.close(if is_upgrade { "its machine's agent was upgraded" } else { "its machine's agent was stopped" })
            .await;
    };
    let carry = async {
        if options.roles.contains(&Role::Node) {
            // An upgrade may have to wait for an apply, and the node serves meanwhile.
            let mut departure = departure.subscribe();
            let told = async {
                drop(departure.wait_for(|departure| departure.is_some_and(|it| it != Departure::Upgrade)).await);
                ssh.close("its machine's agent was stopped").await;
            };
            tokio::select! {
                () = node::run(machine.clone(), options.allow.clone(), connections, healthy, ssh.clone()) => {}
                () = told => {}
            }
        }
        std::future::pending().await
    };
    tokio::select! {
        () = work => {}
        () = listen => {}
        () = carry => {}
        never = runner.pool.dismiss_idle() => match never {},
    }
    runner.pool.dismiss_all();
    anyhow::ensure!(standing.join().is_ok(), "the agent's schedules and daemons have failed");
    if *departure.borrow() == Some(Departure::Upgrade) && upgrades.is_due.is_cancelled() {
        return Err(upgrades.begin_trial(&machine).into());
    }
    Ok(())
}
