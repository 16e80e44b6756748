//! OpenTofu and Terraform, by their programs.

mod plan;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, ensure};
use outrigger_identity::files;
use outrigger_model::kinds::{Engine as EngineName, to_json};
use serde::Deserialize;
use serde_json::Value;

use crate::{
    Applied, Engine, GIT_SECRET, Order, Outputs, Planned, Seen, Standing, check_bindings,
    diff::{SENSITIVE, hide_values},
    exposed,
    git::Login,
    keeper::read_if_there,
    overridden, program,
    state::Version,
    workspace::Workspace,
};

/// Someone else may be applying to the same backend.
const LOCK_TIMEOUT: &str = "-lock-timeout=30s";
/// Where it puts a state that it cannot save.
const ERRORED: &str = "errored.tfstate";

pub struct Tofu<'a> {
    workspace: &'a Workspace,
    order: &'a Order,
    /// The 11 of 1.11.
    minor_version: u32,
}

#[derive(Default, Deserialize)]
struct WithOutputs {
    #[serde(default)]
    outputs: BTreeMap<String, Value>,
}

fn outputs(marked: impl IntoIterator<Item = (String, Value)>) -> Outputs {
    let shown = |mut output: Value| if output["sensitive"] == true { SENSITIVE.into() } else { output["value"].take() };
    marked.into_iter().map(|(name, output)| (name, shown(output))).collect()
}

/// Of a module as `show -json` gives it.
fn has_resources(module: &Value) -> bool {
    let each = |key| module[key].as_array().into_iter().flatten();
    each("resources").any(|resource| resource["mode"] == "managed") || each("child_modules").any(has_resources)
}

fn data_dir() -> PathBuf {
    std::env::var_os("TF_DATA_DIR").unwrap_or(".terraform".into()).into()
}

/// Its type, as `init` has noted it. Empty if there is none.
fn backend() -> String {
    let noted: Value =
        serde_json::from_slice(&fs::read(data_dir().join("terraform.tfstate")).unwrap_or_default()).unwrap_or_default();
    noted["backend"]["type"].as_str().unwrap_or_default().to_owned()
}

impl<'a> Tofu<'a> {
    pub fn new(workspace: &'a Workspace, order: &'a Order) -> anyhow::Result<Self> {
        let mut own = Self { workspace, order, minor_version: 0 };
        let said = program::read(&mut own.command(&["version"]), "asking its version")?;
        let version = said.lines().find_map(|line| line.split_once(" v1.")?.1.split('.').next()?.parse().ok());
        own.minor_version = version.unwrap_or(u32::MAX);
        Ok(own)
    }

    fn variables(&self) -> PathBuf {
        self.workspace.path("bindings.tfvars.json")
    }

    /// A state that an apply could not put into the backend.
    fn unsent(&self) -> PathBuf {
        self.workspace.path("unsent.tfstate")
    }

    /// With the bindings, if this version takes them there. A backend, an encryption block and an ephemeral variable need them.
    fn command(&self, words: &[&str]) -> Command {
        let mut command = Command::new(self.order.engine.name());
        command
            .envs([("TF_IN_AUTOMATION", "1"), ("TF_INPUT", "0"), ("CHECKPOINT_DISABLE", "1")])
            .env_remove(GIT_SECRET);
        let since = match (words[0], self.order.engine) {
            ("plan", _) => Some(0),
            ("apply", EngineName::Tofu) => Some(11),
            ("apply", _) => Some(10),
            ("init" | "show" | "state", EngineName::Tofu) => Some(8),
            _ => None,
        };
        let takes_variables = since.is_some_and(|since| self.minor_version >= since);
        command.args(words).args(takes_variables.then(|| format!("-var-file={}", self.variables().display())));
        command
    }

    /// For `plan` and `apply`.
    fn on_state(&self, action: &str) -> Command {
        let mut command = self.command(&[action, "-no-color", "-input=false", LOCK_TIMEOUT]);
        command.args(self.keeps_state_here().then(|| format!("-state={}", self.workspace.state().display())));
        command
    }

    /// As in a new checkout: a child module's branch may have moved, and the backend may be another.
    fn init(&self) -> anyhow::Result<()> {
        let _ = (fs::remove_dir_all(data_dir().join("modules")), fs::remove_file(data_dir().join("terraform.tfstate")));
        let login = Login::to(&self.order.source)?;
        let init = |more: &[&str]| {
            program::read(
                login.lend_to(self.command(&["init", "-no-color", "-input=false", "-reconfigure"]).args(more)),
                "init",
            )
            .map(drop)
        };
        // The lock file may be from an earlier commit, which allowed other versions of a provider.
        init(&[]).or_else(|error| if error.to_string().contains("-upgrade") { init(&["-upgrade"]) } else { Err(error) })
    }

    /// Into the backend. Unless it is forced, the program refuses one of another lineage, and an older one.
    fn push(&self, state: &Path, is_forced: bool) -> anyhow::Result<()> {
        let mut command = self.command(&["state", "push", "-no-color", LOCK_TIMEOUT]);
        program::run(command.args(is_forced.then_some("-force")).arg(state), "putting the state into the backend")
    }

    /// Once for each push, since a backend that was empty gives it another lineage.
    fn pass_on_push(&self) -> anyhow::Result<()> {
        let mark = self.workspace.path("pushed");
        let Some(number) = self.order.pushed.filter(|_| !self.keeps_state_here()).map(|number| number.to_string())
        else {
            // After a restore, the same number can come again.
            let _ = fs::remove_file(mark);
            return Ok(());
        };
        if fs::read_to_string(&mark).ok().as_ref() != Some(&number) {
            let _ = fs::remove_file(self.unsent());
            let way = "its backend has not taken the state that was pushed; push that with --force, or push the backend's own";
            self.push(&self.workspace.state(), self.order.is_forced).context(way)?;
            fs::write(mark, number)?;
        }
        Ok(())
    }

    /// It holds what is shown in place of each value, while any may be made from a Secret.
    fn placeholder(&self) -> PathBuf {
        self.workspace.path("placeholder")
    }

    /// What only the program can read, such as an encrypted state.
    fn shown_state(&self) -> anyhow::Result<(Outputs, bool)> {
        let shown = program::read(self.command(&["show", "-json"]).arg(self.workspace.state()), "reading the state")?;
        let mut shown: Value = serde_json::from_str(&shown).ok().context("the state, as it is shown, is not JSON")?;
        let marked = shown["values"]["outputs"].as_object_mut().map(std::mem::take).unwrap_or_default();
        Ok((outputs(marked), has_resources(&shown["values"]["root_module"])))
    }

    fn read_state(&self) -> anyhow::Result<Option<Vec<u8>>> {
        if self.keeps_state_here() {
            return Ok(read_if_there(&self.workspace.state())?);
        }
        let pulled = program::read(&mut self.command(&["state", "pull"]), "reading the state")?;
        // Some backends make up a state, with a new lineage each time, while they have none.
        let is_blank = |state: Value| state["serial"] == 0 && state["resources"].as_array().is_none_or(Vec::is_empty);
        let is_none =
            pulled.trim().is_empty() || (pulled.len() < 1024 && serde_json::from_str(&pulled).is_ok_and(is_blank));
        Ok((!is_none).then(|| pulled.into_bytes()))
    }

    fn run_apply(&self) -> anyhow::Result<Applied> {
        let _ = fs::rename(ERRORED, self.workspace.path("errored.earlier.tfstate"));
        let ended = program::run_interruptibly(self.on_state("apply").arg(self.workspace.plan()))?;
        let _ = fs::remove_file(self.workspace.plan());
        let (result, errored) = (ended.check("the apply"), fs::read(ERRORED).ok());
        let could_not_save = errored.is_some() || ended.heard.state.is_some();
        let mut rescued = errored.into_iter().chain(ended.heard.state).find(|state| Version::of(state).is_ok());
        let is_recorded = matches!(ended.status.code(), Some(0 | 1))
            && !ended.heard.has_lost_provider
            && could_not_save == rescued.is_some();
        let _ = fs::rename(ERRORED, self.workspace.path("errored.earlier.tfstate"));
        if let Some(state) = rescued.as_ref().filter(|_| !self.keeps_state_here())
            && files::write_private(&self.unsent(), state).is_ok()
            && self.send_unsent().is_ok()
        {
            rescued = None;
        }
        Ok(Applied { result, is_recorded, rescued })
    }

    /// `variables` has those that the module declares, each with whether it is sensitive.
    fn check_variables(&self, shown: &plan::Shown<'_>, variables: &BTreeMap<String, bool>) -> anyhow::Result<()> {
        check_bindings(&self.order.bindings, |name| variables.contains_key(name))?;
        for (name, _) in variables.iter().filter(|(_, is_sensitive)| **is_sensitive) {
            ensure!(!self.order.exposes(name), exposed(name));
        }
        let has_files =
            fs::read_dir(".")?.flatten().any(|entry| entry.file_name().to_string_lossy().contains(".tfvars"));
        for name in self.order.secret_variables() {
            let differs = shown.text_of(name).is_some_and(|text| std::env::var(format!("TF_VAR_{name}")) != Ok(text));
            ensure!(!(self.order.bindings.contains_key(name) || (has_files && differs)), overridden(name));
        }
        Ok(())
    }

    fn send_unsent(&self) -> anyhow::Result<()> {
        if self.unsent().exists() && !self.keeps_state_here() {
            self.push(&self.unsent(), false).with_context(|| {
                format!("an apply could not save its state, which is in {}", self.unsent().display())
            })?;
            fs::remove_file(self.unsent())?;
        }
        Ok(())
    }
}

impl Engine for Tofu<'_> {
    fn plan(&self) -> anyhow::Result<Planned> {
        files::write_private(&self.variables(), to_json(&self.order.bindings))?;
        self.init()?;
        self.pass_on_push()?;
        self.send_unsent()?;
        let (mut command, saved) = (self.on_state("plan"), self.workspace.plan());
        command.arg(format!("-out={}", saved.display())).args(self.order.destroy.then_some("-destroy"));
        // What it prints may have a Secret's earlier value, or one that is made from a Secret.
        let is_logged = self.order.secrets_in_state.is_empty();
        match is_logged {
            true => program::run(&mut command, "the plan")?,
            false => _ = program::read(&mut command, "the plan")?,
        }
        let json = program::read(self.command(&["show", "-json"]).arg(saved), "showing the plan")?;
        let shown = plan::Shown::parse(&json)?;
        let (variables, mut planned) = (shown.declared_variables(), shown.planned()?);
        if !self.order.destroy {
            ensure!(!shown.has_no_module(), "the source is empty: it has no resource, module, variable or output");
            self.check_variables(&shown, &variables)?;
        }
        // OpenTofu follows only a marked value, so any other may be made from that Secret.
        let is_unmarked = |name: &&str| variables.get(*name) == Some(&false);
        if let Some(name) = self.order.secret_variables().find(is_unmarked) {
            let placeholder = format!("(hidden until variable {name} is marked sensitive)");
            hide_values(&mut planned.changes, &placeholder, |_| true);
            files::write_private(&self.placeholder(), placeholder)?;
        } else {
            let _ = fs::remove_file(self.placeholder());
        }
        if self.order.secrets_in_state.iter().any(|name| !self.order.secret_variables().any(|own| own == name)) {
            let differences = planned.changes.iter_mut().flat_map(|change| &mut change.attributes);
            differences.filter_map(|difference| difference.before.as_mut()).for_each(|old| *old = SENSITIVE.into());
        }
        let is_all_gone = self.order.destroy && planned.changes.is_empty() && !shown.found_resources();
        Ok(Planned { is_all_gone, is_logged, ..planned })
    }

    fn apply(&self) -> Applied {
        // An error here is from before the program began.
        self.run_apply().unwrap_or_else(|error| Applied { result: Err(error), is_recorded: true, rescued: None })
    }

    fn standing(&self) -> anyhow::Result<Standing> {
        let mut standing = Standing { seen: Seen { backend: backend(), ..Seen::default() }, ..Standing::default() };
        if let Some(state) = self.read_state()? {
            let version = Version::of(&state)?;
            (standing.outputs, standing.seen.has_resources) = match version.is_encrypted {
                true => self.shown_state()?,
                false => {
                    let marked: WithOutputs =
                        serde_json::from_slice(&state).ok().context("the state's outputs do not parse")?;
                    (outputs(marked.outputs), version.has_resources)
                }
            };
            if let Ok(placeholder) = fs::read_to_string(self.placeholder()) {
                standing.outputs.values_mut().for_each(|value| *value = placeholder.clone().into());
            }
            standing.seen.position = Some(version.position);
            standing.copy = (standing.seen.backend == "local").then_some(state);
        }
        let workspace = std::env::var("TF_WORKSPACE").ok().filter(|name| !name.is_empty()).unwrap_or("default".into());
        let stray = match &*workspace {
            "default" => "terraform.tfstate".into(),
            other => format!("terraform.tfstate.d/{other}/terraform.tfstate"),
        };
        standing.seen.workspace = Some(workspace).filter(|_| self.keeps_state_here());
        let stray = fs::read(stray).ok().and_then(|state| Version::of(&state).ok());
        let is_other =
            |stray: &Version| standing.seen.position.as_ref().is_none_or(|own| own.lineage != stray.position.lineage);
        standing.seen.has_stray_file = stray.is_some_and(|stray| stray.has_resources && is_other(&stray));
        Ok(standing)
    }

    fn keeps_state_here(&self) -> bool {
        backend().is_empty()
    }
}
