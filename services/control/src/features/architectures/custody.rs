//! Who has an architecture's state, and when a plan that starts from it cannot be trusted. It does no I/O.
//! It is stored, so later releases must read it.

use std::collections::BTreeSet;

use outrigger_db::states::NewState;
use outrigger_orders::{Reply, Seen, state::Version};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// A machine has one state, so only its latest apply can have forked.
const MAX_ABANDONED: usize = 16;

/// A name can be given again; a uid cannot.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    pub uid: String,
    pub name: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Head {
    pub number: i64,
    pub version: Version,
}

/// A machine may have a later state than control.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Behind {
    pub host: Host,
    /// The id of the apply that may have written it. Empty if that is not known.
    pub apply: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Custody {
    /// Control's copy.
    pub head: Option<Head>,
    /// Where it was last planned or applied.
    pub home: Option<Host>,
    pub behind: Option<Behind>,
    /// Why something may exist that no state has. Only a person clears it.
    pub doubt: Option<String>,
    /// The last state that was trusted, wherever it is kept.
    pub known: Option<Seen>,
    /// The applies that control has stopped waiting for.
    pub abandoned: Vec<String>,
    /// No machine has used the head since it was pushed.
    pub is_pushed: bool,
    /// That push was by force.
    pub is_forced: bool,
    /// The module's variables whose Secrets' values may be in the state.
    pub secrets_in_state: BTreeSet<String>,
    /// It came from a backup, and no plan has matched it since.
    pub is_restored: bool,
    /// Who rejected the last plan of an earlier architecture of this name.
    pub rejected_by: Option<String>,
}

/// The versions that one step adds.
#[derive(Default)]
pub struct Additions {
    pub last: i64,
    pub states: Vec<NewState>,
}

impl Additions {
    pub fn add(&mut self, version: &Version, origin: &str, author: &str, is_complete: bool) -> Head {
        self.last += 1;
        self.states.push(NewState {
            number: self.last,
            digest: version.digest.clone(),
            lineage: version.position.lineage.clone(),
            serial: version.position.serial as i64,
            origin: origin.into(),
            author: author.into(),
            is_complete,
        });
        Head { number: self.last, version: version.clone() }
    }
}

/// A plan, as far as its state is concerned.
pub struct Sighting<'a> {
    /// The architecture's.
    pub name: &'a str,
    pub seen: &'a Seen,
    pub host: &'a Host,
    pub is_move: bool,
    pub has_changes: bool,
    /// The version that an earlier architecture of this name has left.
    pub orphan: Option<i64>,
    /// An earlier architecture of this name whose resources the machine knows of, as control may not after a restore.
    pub namesake: Option<Uuid>,
    /// Another architecture that manages a path which this plan takes or removes.
    pub rival: Option<&'a str>,
}

fn place(seen: &Seen) -> String {
    if seen.backend.is_empty() { "no backend".into() } else { format!("backend {:?}", seen.backend) }
}

impl Custody {
    /// The apply that the next order asks its machine to account for.
    pub fn awaited(&self) -> Option<String> {
        self.behind.as_ref().map(|behind| behind.apply.clone()).or(self.is_restored.then(String::new))
    }

    /// Control's copy, if what an engine has read has come from it.
    pub fn head_of(&self, seen: &Seen) -> Option<&Head> {
        self.head.as_ref().filter(|head| seen.position.as_ref().is_some_and(|own| own.follows(&head.version.position)))
    }

    /// Goes on without the state that a machine may have.
    pub fn abandon(&mut self) -> Option<Host> {
        let Behind { host, apply } = self.behind.take()?;
        self.abandoned.extend(Some(apply).filter(|apply| !apply.is_empty()));
        self.abandoned.drain(..self.abandoned.len().saturating_sub(MAX_ABANDONED));
        Some(host)
    }

    /// Takes a machine's account of the awaited apply, if it gives one.
    pub fn settle(&mut self, reply: &Reply, host: &Host, additions: &mut Additions) {
        let Some(is_complete) = reply.is_complete else { return };
        if !is_complete {
            self.doubt = Some(format!(
                "an apply on machine {} was cut off, and what it made may be missing from the state",
                host.name
            ));
        }
        if let Some(version) = &reply.written {
            self.head = Some(additions.add(version, "apply", &host.name, self.doubt.is_none()));
        }
        self.behind = None;
    }

    /// Takes what an engine has read for the state to go on from.
    pub fn trust(&mut self, seen: &Seen, host: &Host) {
        if seen.position.is_some() || self.known.is_some() {
            self.known = Some(seen.clone());
        }
        (self.home, self.is_restored) = (Some(host.clone()), false);
    }

    /// The same, on a person's word.
    pub fn accept(&mut self, seen: &Seen, host: &Host) {
        (self.head, self.known, self.doubt) = (self.head_of(seen).cloned(), Some(seen.clone()), None);
        self.rejected_by = None;
        self.trust(seen, host);
    }

    /// How the state differs from the last that was trusted, if it has lost something of that.
    fn loss(&self, Sighting { name, seen, host, .. }: &Sighting<'_>) -> Option<String> {
        let known = self.known.as_ref().filter(|known| known.has_resources)?;
        let earlier = known.position.as_ref()?;
        let what = match &seen.position {
            Some(own) if own.follows(earlier) => return None,
            Some(own) if own.lineage == earlier.lineage => {
                format!("an older state (serial {}, not {})", own.serial, earlier.serial)
            }
            Some(_) => "a state of another lineage".into(),
            None => "no state".into(),
        };
        let cause = match self.home.as_ref().filter(|home| home.uid != host.uid) {
            _ if known.backend != seen.backend => {
                format!("its module has changed from {} to {}, which has", place(known), place(seen))
            }
            Some(home) => {
                format!("it has moved from machine {} to {}, where {} has", home.name, host.name, place(seen))
            }
            None => format!("its backend has changed or lost its state: {} now has", place(seen)),
        };
        let source = match self.head_of(known) {
            Some(head) => format!("`outrigger state pull {name} --version {} > FILE`", head.number),
            None => "`tofu state pull > FILE` from the earlier backend".into(),
        };
        Some(format!("{cause} {what}. To bring the state along, run {source} and `outrigger state push {name} FILE`"))
    }

    /// Why a person must look at this plan, whatever the policy.
    pub fn caution(&self, sighting: &Sighting<'_>) -> Option<String> {
        let Sighting { name, seen, host, .. } = sighting;
        let push = format!("`outrigger state push {name} FILE`");
        let moved = self.home.as_ref().filter(|_| sighting.is_move).map(|home| {
            format!(
                "it moves from machine {} to another, {}, and starts there from no state; what it has made stays",
                home.name, host.name
            )
        });
        let is_new_stray = seen.has_stray_file && !self.known.as_ref().is_some_and(|known| known.has_stray_file);
        let is_new = self.known.is_none() && seen.position.is_none();
        let orphan = sighting.orphan.filter(|_| is_new);
        let namesake = sighting.namesake.filter(|_| is_new && orphan.is_none() && sighting.has_changes);
        let earlier =
            self.known.as_ref().filter(|known| known.has_resources).and_then(|known| known.workspace.as_ref());
        let workspaces = earlier.zip(seen.workspace.as_ref()).filter(|(earlier, own)| earlier != own);
        let all = [
            workspaces.map(|(earlier, own)| {
                format!("its state is that of workspace {earlier:?}, and would now serve {own:?}; give each workspace an architecture of its own")
            }),
            sighting.rival.map(|rival| format!("architecture {rival} manages one of these paths on this machine too; to hand a path over, delete its present architecture with deletionPolicy: Orphan")),
            self.rejected_by.as_ref().map(|rejecter| format!("{rejecter} rejected a plan of an earlier architecture of this name")),
            self.doubt.as_ref().map(|doubt| format!("{doubt}. Look at what exists; then approve, or mend the state with {push}")),
            moved.or_else(|| self.loss(sighting)),
            is_new_stray.then(|| format!("its source has a terraform.tfstate, which is not used. To take those resources in, run {push}")),
            orphan.map(|number| {
                format!("an earlier architecture of this name left resources behind. To take them in, run `outrigger state pull {name} --version {number} > FILE` and {push}")
            }),
            namesake.map(|uid| {
                format!("an earlier architecture of this name had resources, which may still exist. To take them in, fetch architectures/{uid}/state.json from the agent's directory on machine {}, and run {push}", host.name)
            }),
            (self.is_restored && sighting.has_changes)
                .then(|| "the database was restored from a backup, so the spec and the state may be older than what exists".into()),
        ];
        Some(all.into_iter().flatten().collect::<Vec<String>>().join("; also, ")).filter(|all| !all.is_empty())
    }
}
