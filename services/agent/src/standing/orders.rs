//! Which orders the machine believes, and keeping them on its disk.

use std::{collections::BTreeMap, fs, io, rc::Rc};

use bytes::Bytes;
use outrigger_identity::{files, sealing};
use outrigger_machine::Machine;
use outrigger_model::{
    cron::Rule,
    kinds::{JobSpec, Schedule},
    names::check_name,
};
use outrigger_proto::v1::{OrderedDaemon, OrderedJob, Orders, OrdersUpdate, Signed, VersionedSpec};
use prost::Message;

use super::Standing;

/// Orders that say they were issued this far ahead came from a clock that was wrong, and must not block all later ones.
const FAR_AHEAD_MS: i64 = 3_600_000;

pub struct Scheduled {
    pub name: String,
    pub wanted: VersionedSpec,
    pub schedule: Schedule,
    /// Absent for `@reboot`.
    pub rule: Option<Rule>,
    pub since_ms: i64,
}

impl Scheduled {
    fn new(OrderedJob { name, wanted, since_ms }: OrderedJob) -> Option<Self> {
        let wanted = wanted?;
        let schedule = serde_json::from_str::<JobSpec>(&wanted.spec).ok()?.schedule?;
        let rule = if schedule.is_at_boot() { None } else { Some(schedule.rule().ok()?) };
        Some(Self { name, wanted, schedule, rule, since_ms })
    }
}

/// The orders that the machine follows.
#[derive(Default)]
pub struct Held {
    /// Without their jobs.
    pub orders: Orders,
    pub jobs: BTreeMap<String, Scheduled>,
    /// The jobs whose spec this agent cannot read.
    pub unreadable: Vec<String>,
    /// Absent for orders from the disk.
    passing_secrets: Option<BTreeMap<String, Bytes>>,
    /// The serial and the jobs' versions of the orders on the disk, which a reboot would bring back.
    pub on_disk: (i64, Vec<String>),
}

impl Held {
    fn new(mut orders: Orders, passing_secrets: Option<BTreeMap<String, Bytes>>, is_worker: bool) -> Self {
        let ordered = std::mem::take(&mut orders.jobs);
        let versions = ordered.iter().flat_map(|job| &job.wanted).map(|wanted| wanted.version.clone()).collect();
        orders.daemons.retain(|_| is_worker);
        let mut held = Self { on_disk: (orders.serial, versions), orders, passing_secrets, ..Self::default() };
        for job in ordered.into_iter().filter(|_| is_worker) {
            let name = job.name.clone();
            match Scheduled::new(job) {
                Some(scheduled) => _ = held.jobs.insert(name, scheduled),
                None => held.unreadable.push(name),
            }
        }
        held
    }

    fn lasts(&self, offline_for_ms: u64, now: i64) -> bool {
        now <= (self.orders.generation / 1000).saturating_add_unsigned(offline_for_ms)
    }

    /// Unless control has been silent for its `offlineFor`.
    pub fn job(&self, name: &str, now: i64) -> Option<&Scheduled> {
        self.jobs.get(name).filter(|job| self.lasts(job.schedule.offline_for().millis(), now))
    }

    /// The same.
    pub fn daemons(&self, now: i64) -> impl Iterator<Item = &OrderedDaemon> {
        self.orders.daemons.iter().filter(move |daemon| self.lasts(daemon.offline_for_ms, now))
    }

    pub fn secret(&self, machine: &Machine, name: &str) -> Result<Vec<u8>, String> {
        let passing = self.passing_secrets.as_ref();
        let sealed =
            self.orders.sealed_secrets.get(name).or_else(|| passing?.get(name)).ok_or_else(|| match passing {
                Some(_) => format!("secret {name} has no value; set it with `outrigger secret set {name}`"),
                None => format!("control is out of reach, and secret {name} is not one with offline: true"),
            })?;
        let opened = machine.sealing_key().open(sealed, &sealing::standing_context(name));
        opened.map_err(|error| format!("secret {name} cannot be opened: {error}"))
    }
}

/// For orders whose signature is good. Their names become those of files.
fn admit(orders: &Orders, machine_uid: &str, last_generation: i64, now: i64) -> Result<(), &'static str> {
    let is_uid = |uid: &str| !uid.is_empty() && uid.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
    let mut names = orders.jobs.iter().map(|job| &job.name).chain(orders.daemons.iter().map(|daemon| &daemon.name));
    if orders.machine_uid != machine_uid {
        Err("they are for another machine")
    } else if orders.generation < last_generation && last_generation / 1000 < now + FAR_AHEAD_MS {
        Err("they are older than those that it has")
    } else if orders.expires_ms < now {
        Err("they have expired")
    } else if names.any(|name| check_name(name).is_err()) || !orders.daemons.iter().all(|daemon| is_uid(&daemon.uid)) {
        Err("they hold a name that is none")
    } else {
        Ok(())
    }
}

impl Standing {
    fn verify(&self, signed: &Signed, now: i64) -> Result<Orders, String> {
        let machine = &self.setup.machine;
        let orders: Orders = machine.verify(signed).map_err(|error| error.to_string())?;
        admit(&orders, &machine.uid(), self.held().orders.generation, now)?;
        Ok(orders)
    }

    fn say(&self, trouble: String) {
        if self.trouble.replace(trouble.clone()) != trouble {
            Some(trouble).filter(|trouble| !trouble.is_empty()).inspect(|trouble| tracing::error!("{trouble}"));
        }
        self.has_news.notify_one();
    }

    fn follow(&self, held: Held) {
        self.journal.borrow_mut().prepare(&held, self.clock.now() - super::clock::uptime_ms());
        self.orders.send_replace(Rc::new(held));
    }

    /// Those that have expired are kept, since each job and daemon minds its own time, and they show which orders are older.
    pub(super) fn load_orders(&self) {
        let signed = match fs::read(self.dir.join("orders")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return,
            read => read
                .map_err(|error| error.to_string())
                .and_then(|bytes| Signed::decode(&*bytes).map_err(|_| "they are damaged".into())),
        };
        match signed.and_then(|signed| self.verify(&signed, 0)) {
            Ok(orders) => {
                let has_work = !orders.jobs.is_empty() || !orders.daemons.is_empty();
                if has_work && orders.expires_ms < self.clock.now() {
                    self.say("the machine has refused the orders on its disk: they have expired".into());
                }
                self.follow(Held::new(orders, None, self.setup.accounts.is_some()));
            }
            Err(why) => self.say(format!("the machine has refused the orders on its disk: {why}")),
        }
    }

    /// Says whether they are on the disk. If not, they are followed all the same.
    pub(super) fn take_orders(
        &self,
        OrdersUpdate { orders, passing_secrets, stops }: OrdersUpdate,
    ) -> Result<bool, String> {
        let signed = orders.unwrap_or_default();
        let orders =
            self.verify(&signed, self.clock.now()).map_err(|why| format!("the machine has refused its orders: {why}"));
        let mut held = Held::new(
            orders.inspect_err(|why| self.say(why.clone()))?,
            Some(passing_secrets),
            self.setup.accounts.is_some(),
        );
        let saved = files::write_private(&self.dir.join("orders"), signed.encode_to_vec());
        self.say(match (&saved, held.unreadable.first()) {
            (Err(error), _) => {
                format!("the machine cannot keep its orders, and would go back to earlier ones after a reboot: {error}")
            }
            (_, Some(job)) => format!("its agent is too old to read job {job}; upgrade it"),
            _ => String::new(),
        });
        if saved.is_err() {
            held.on_disk = self.held().on_disk.clone();
        } else {
            self.journal.borrow_mut().drop_marks_beyond(&held);
        }
        self.follow(held);
        self.journal.borrow().stop(&self.setup.machine.uid(), &stops);
        Ok(saved.is_ok())
    }

    /// For a machine that has been revoked.
    pub(super) fn drop_orders(&self) {
        let _ = fs::remove_file(self.dir.join("orders"));
        self.orders.send_replace(Rc::default());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_fresh_orders_for_this_machine_are_believed() {
        let good = Orders { machine_uid: "m".into(), generation: 5000, expires_ms: 20, ..Orders::default() };
        let job = OrderedJob { name: "../../etc/passwd".into(), ..OrderedJob::default() };
        for (orders, last, expected) in [
            (good.clone(), 5000, Ok(())),
            (Orders { machine_uid: "other".into(), ..good.clone() }, 0, Err("they are for another machine")),
            (good.clone(), 5001, Err("they are older than those that it has")),
            (good.clone(), 2000 * FAR_AHEAD_MS, Ok(())),
            (Orders { expires_ms: 9, ..good.clone() }, 0, Err("they have expired")),
            (Orders { jobs: vec![job], ..good.clone() }, 0, Err("they hold a name that is none")),
        ] {
            assert_eq!(admit(&orders, "m", last, 10), expected);
        }
    }
}
