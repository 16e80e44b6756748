//! The faults: drawing them, and putting a world through one.

use std::time::Duration;

use nix::sys::signal::Signal::{SIGCONT, SIGKILL, SIGSTOP};
use outrigger_e2e::{SERVICES, eventually};
use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};
use tokio::time::sleep;

use crate::{
    history::Victim,
    work::Work,
    world::{
        CERTIFICATE_TTL, CONTROL, EDGE, INGRESS, Link, REPLICAS, SITES, WATCH,
        daemon::{shell, signal_all},
        postgres::Server,
    },
};

const LINKS: [Link; 10] = [
    Link::Outer(CONTROL),
    Link::Outer(INGRESS),
    Link::Outer(EDGE),
    Link::Outer(WATCH),
    Link::Inner(CONTROL),
    Link::Inner(WATCH),
    Link::Gateway,
    Link::Database,
    Link::Database,
    Link::Database,
];

/// A number is an index of the services, of the replicas or of the sites.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    KillService {
        service: usize,
        replicas: &'static [usize],
    },
    StopService {
        service: usize,
        replicas: &'static [usize],
    },
    /// Nothing reaches a replica, though it can still dial out.
    IsolateReplica {
        service: usize,
        replica: usize,
    },
    KillAgent(usize),
    StopAgent(usize),
    KillSupervisors(usize),
    StopSupervisors(usize),
    PartitionMachine(usize),
    /// All its processes die. It starts again while it is cut off, and stays so until it works by itself.
    PowerCut(usize),
    /// It is cut off too, so that it needs its spool.
    FillDisk(usize),
    /// The clock stays wrong until the next of these. The agent may also be started again under it.
    SetClock {
        site: usize,
        hours: i64,
        restarts: bool,
    },
    CrashPostgres(Server),
    StopPostgres(Server),
    KillBackend,
    Promote,
    PartitionLink(Link),
    /// All of a link's connections, or every other one, carry nothing ever again. New ones work.
    Silence {
        link: Link,
        every: usize,
    },
    /// Requests arrive and are committed, their replies do not, and then the connections break.
    LoseReplies(Link),
    ExpireMachineCertificates,
    ExpireServiceCertificate(usize),
    ReconnectAll,
    /// It is started again with nothing of what it knew, as Kubernetes starts a container.
    KillOperator,
    StopOperator,
    /// It still reaches its cluster.
    PartitionOperator,
}

impl Fault {
    /// One of each kind.
    pub fn deck(dice: &mut StdRng) -> Vec<Self> {
        let mut below = |bound: usize| dice.random_range(..bound);
        let [replicas, others] = [below(3), below(3)].map(|which| [&[0][..], &[1], &[0, 1]][which]);
        let [server, other] =
            [below(3), below(3)].map(|which| [Server::Primary, Server::Primary, Server::Standby][which]);
        let [a, b, c] = [(); 3].map(|()| LINKS[below(LINKS.len())]);
        let hours = (2 + below(20) as i64) * [1, -1][below(2)];
        vec![
            Self::KillService { service: below(SERVICES.len()), replicas },
            Self::StopService { service: below(SERVICES.len()), replicas: others },
            Self::IsolateReplica { service: below(SERVICES.len()), replica: below(2) },
            Self::KillAgent(below(SITES)),
            Self::StopAgent(below(SITES)),
            Self::KillSupervisors(below(SITES)),
            Self::StopSupervisors(below(SITES)),
            Self::PartitionMachine(below(SITES)),
            Self::PowerCut(below(SITES)),
            Self::FillDisk(below(SITES)),
            Self::SetClock { site: below(SITES), hours, restarts: below(2) == 0 },
            Self::CrashPostgres(server),
            Self::StopPostgres(other),
            Self::KillBackend,
            Self::Promote,
            Self::PartitionLink(a),
            Self::Silence { link: b, every: 1 + below(2) },
            Self::LoseReplies(c),
            Self::ExpireMachineCertificates,
            Self::ExpireServiceCertificate(below(SERVICES.len())),
            Self::ReconnectAll,
            Self::KillOperator,
            Self::StopOperator,
            Self::PartitionOperator,
        ]
    }

    /// Most are short. Some outlast the shortest lease.
    pub fn duration(dice: &mut StdRng) -> Duration {
        Duration::from_millis(*[100, 300, 500, 1000, 1000, 2000, 3500, 6500].choose(dice).unwrap_or(&0))
    }

    pub fn kind(self) -> String {
        format!("{self:?}").chars().take_while(char::is_ascii_alphabetic).collect()
    }

    /// Whether every process of Outrigger's lives through it.
    pub fn kills_nothing(self) -> bool {
        !matches!(
            self,
            Self::KillService { .. }
                | Self::KillAgent(_)
                | Self::KillOperator
                | Self::PowerCut(_)
                | Self::SetClock { restarts: true, .. }
        )
    }

    /// Two faults can come together if they handle different parts of the world.
    pub fn goes_with(self, other: Self) -> bool {
        let part = |fault| match fault {
            Self::KillService { .. } | Self::StopService { .. } | Self::IsolateReplica { .. } => "service",
            // A service does not start with a certificate that has expired.
            Self::ExpireServiceCertificate(_) => "service",
            Self::CrashPostgres(_) | Self::StopPostgres(_) | Self::KillBackend | Self::Promote => "database",
            Self::PartitionLink(_) | Self::Silence { .. } | Self::LoseReplies(_) => "link",
            Self::ExpireMachineCertificates | Self::ReconnectAll => "link",
            Self::KillOperator | Self::StopOperator | Self::PartitionOperator => "operator",
            _ => "site",
        };
        part(self) != part(other)
    }

    /// Returns when the fault has been lifted.
    pub async fn strike(self, work: &Work, lasts: Duration) -> anyhow::Result<()> {
        let (world, cluster) = (&work.world, &work.cluster);
        let reconnect = || [INGRESS, EDGE].into_iter().for_each(|service| world.relay(Link::Outer(service)).cut());
        // On a link with no connection, a fault would do nothing.
        let live_wires = async |link| {
            eventually("a connection", async || Some(world.relay(link).wires()).filter(|all| !all.is_empty())).await
        };
        let restart_agent = async |site: usize| {
            let site = &world.sites[site];
            work.note_kill(&site.name, Victim::Agent);
            site.agent.borrow_mut().kill()?;
            sleep(lasts).await;
            site.agent.borrow_mut().start_again()
        };
        match self {
            Self::KillService { service, replicas } => {
                let each = || replicas.iter().map(|replica| &world.services[service][*replica]);
                each().try_for_each(|daemon| daemon.borrow_mut().kill())?;
                sleep(lasts).await;
                each().try_for_each(|daemon| daemon.borrow_mut().start_again())?;
            }
            Self::StopService { service, replicas } => {
                let signal = |signal| {
                    replicas.iter().for_each(|replica| world.services[service][*replica].borrow().signal(signal))
                };
                signal(SIGSTOP);
                sleep(lasts).await;
                signal(SIGCONT);
            }
            Self::IsolateReplica { service, replica } => {
                let (host, ports) = (REPLICAS[replica], format!("{}, {}", 7400 + service, 7490 + service));
                shell(&format!(
                    "nft 'add table cut; add chain cut inward {{ type filter hook input priority 0; }}
                     add rule cut inward ip daddr {host} tcp dport {{ {ports} }} drop'"
                ))
                .await?;
                sleep(lasts).await;
                shell("nft delete table cut").await?;
            }
            Self::KillAgent(site) => restart_agent(site).await?,
            Self::StopAgent(site) => {
                world.sites[site].agent.borrow().signal(SIGSTOP);
                sleep(lasts).await;
                world.sites[site].agent.borrow().signal(SIGCONT);
            }
            Self::KillSupervisors(site) => {
                work.note_kill(&world.sites[site].name, Victim::Supervisors);
                signal_all(&world.sites[site].supervisors(), SIGKILL);
            }
            Self::StopSupervisors(site) => {
                let supervisors = world.sites[site].supervisors();
                signal_all(&supervisors, SIGSTOP);
                sleep(lasts).await;
                signal_all(&supervisors, SIGCONT);
            }
            Self::PartitionMachine(site) => {
                world.sites[site].network.cut_off(true).await?;
                sleep(lasts).await;
                world.sites[site].network.cut_off(false).await?;
            }
            Self::PowerCut(site) => {
                let site = &world.sites[site];
                site.network.cut_off(true).await?;
                work.note_kill(&site.name, Victim::Supervisors);
                site.cut_power().await?;
                sleep(lasts).await;
                site.agent.borrow_mut().start_again()?;
                work.goes_on_by_itself(&site.name).await;
                site.network.cut_off(false).await?;
            }
            Self::FillDisk(site) => {
                let (site, from) = (&world.sites[site], jiff::Timestamp::now());
                site.fill_disk()?;
                sleep(Duration::from_secs(1)).await;
                site.network.cut_off(true).await?;
                sleep(lasts + Duration::from_secs(2)).await;
                site.network.cut_off(false).await?;
                site.free_disk()?;
                work.note_full_disk(&site.name, from);
            }
            Self::SetClock { site, hours, restarts } => {
                world.sites[site].set_clock(hours).await?;
                if restarts {
                    restart_agent(site).await?;
                }
            }
            Self::CrashPostgres(server) => {
                world.postgres.kill(server).await?;
                sleep(lasts).await;
                world.postgres.start_again(server)?;
                world.postgres.settled().await;
            }
            Self::StopPostgres(server) => {
                world.postgres.signal(server, SIGSTOP);
                sleep(lasts).await;
                world.postgres.signal(server, SIGCONT);
            }
            Self::KillBackend => {
                world.postgres.kill_a_backend().await?;
                world.postgres.settled().await;
            }
            Self::Promote => {
                world.postgres.fail_over().await?;
                world.postgres.settled().await;
            }
            Self::PartitionLink(link) => {
                world.relay(link).pause(true);
                sleep(lasts).await;
                world.relay(link).pause(false);
            }
            Self::Silence { link, every } => {
                live_wires(link).await.into_iter().rev().step_by(every).for_each(|wire| wire.silence());
            }
            Self::LoseReplies(link) => {
                let wires = live_wires(link).await;
                wires.iter().for_each(|wire| wire.drop_replies());
                sleep(lasts.min(Duration::from_secs(1))).await;
                wires.iter().for_each(|wire| wire.cut());
            }
            Self::ExpireMachineCertificates => {
                world.relay(Link::Outer(CONTROL)).pause(true);
                sleep(CERTIFICATE_TTL + Duration::from_secs(1)).await;
                reconnect();
                sleep(Duration::from_millis(500)).await;
                world.relay(Link::Outer(CONTROL)).pause(false);
            }
            Self::ExpireServiceCertificate(service) => {
                world.issue_certificate(service, Duration::from_secs(3))?;
                sleep(Duration::from_secs(4)).await;
                [Link::Outer(service), Link::Inner(service)].into_iter().for_each(|link| world.relay(link).cut());
                sleep(lasts.min(Duration::from_secs(2))).await;
                world.renew_certificates().await?;
            }
            Self::ReconnectAll => reconnect(),
            Self::KillOperator => {
                cluster.operator.borrow_mut().kill()?;
                sleep(lasts).await;
                cluster.operator.borrow_mut().start_again()?;
            }
            Self::StopOperator => {
                cluster.operator.borrow().signal(SIGSTOP);
                sleep(lasts).await;
                cluster.operator.borrow().signal(SIGCONT);
            }
            Self::PartitionOperator => {
                cluster.network.cut_off(true).await?;
                sleep(lasts).await;
                cluster.network.cut_off(false).await?;
            }
        }
        Ok(())
    }
}
