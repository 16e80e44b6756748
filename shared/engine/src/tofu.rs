//! OpenTofu and Terraform, by their programs.

use std::{fs, process::Command};

use anyhow::{Context, ensure};
use outrigger_identity::files;
use outrigger_model::kinds::{Change, ChangeAction, to_json};
use serde_json::{Value, json};

use crate::{
    Engine, GIT_SECRET, Order, Outputs, Planned, Standing,
    diff::{SENSITIVE, Side, differences},
    program,
    workspace::Workspace,
};

/// Someone else may be applying to the same backend.
const LOCK_TIMEOUT: &str = "-lock-timeout=30s";

pub struct Tofu<'a> {
    pub program: String,
    pub workspace: &'a Workspace,
}

fn json_in(path: impl AsRef<std::path::Path>) -> Value {
    fs::read(path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default()
}

fn outputs(marked: &Value) -> Outputs {
    let shown = |output: &Value| if output["sensitive"] == true { SENSITIVE.into() } else { output["value"].clone() };
    marked.as_object().into_iter().flatten().map(|(name, output)| (name.clone(), shown(output))).collect()
}

fn has_resources(state: &Value) -> bool {
    state["resources"].as_array().into_iter().flatten().any(|resource| resource["mode"] == "managed")
}

fn change(address: &str, action: ChangeAction, change: &Value) -> Change {
    let mut attributes = Vec::new();
    if action != ChangeAction::Delete {
        let before = Side { value: &change["before"], sensitive: &change["before_sensitive"], unknown: &Value::Null };
        let after =
            Side { value: &change["after"], sensitive: &change["after_sensitive"], unknown: &change["after_unknown"] };
        differences("", before, after, &mut attributes);
    }
    Change::new(address, action, attributes)
}

/// What is planned counts, and not what has drifted: an edited file is a drift of kind delete, and a plan to create.
fn changes(plan: &Value) -> (Vec<Change>, Vec<&Value>) {
    let of_resources = plan["resource_changes"].as_array().into_iter().flatten().filter_map(|resource| {
        let actions: Vec<_> = resource["change"]["actions"].as_array()?.iter().filter_map(Value::as_str).collect();
        let action = match actions[..] {
            ["no-op"] if resource["previous_address"].is_null() && resource["change"]["importing"].is_null() => {
                return None;
            }
            ["read"] => return None,
            ["create"] => ChangeAction::Create,
            ["delete"] => ChangeAction::Delete,
            _ if actions.contains(&"delete") => ChangeAction::Replace,
            _ => ChangeAction::Update,
        };
        Some((change(resource["address"].as_str()?, action, &resource["change"]), resource))
    });
    let of_outputs = plan["output_changes"]
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(_, output)| output["actions"] != json!(["no-op"]));
    of_resources
        .chain(
            of_outputs.map(|(name, output)| (change(&format!("output.{name}"), ChangeAction::Output, output), output)),
        )
        .unzip()
}

impl Tofu<'_> {
    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.program);
        command
            .envs([("TF_IN_AUTOMATION", "1"), ("TF_INPUT", "0"), ("CHECKPOINT_DISABLE", "1")])
            .env_remove(GIT_SECRET);
        command.args(arguments);
        command
    }

    /// As `init` has noted it.
    fn has_backend(&self) -> bool {
        json_in(format!("{}/terraform.tfstate", std::env::var("TF_DATA_DIR").unwrap_or(".terraform".into())))["backend"]
            .is_object()
    }

    /// For `plan` and `apply`.
    fn on_state(&self, action: &str) -> Command {
        let mut command = self.command(&[action, "-no-color", "-input=false", LOCK_TIMEOUT]);
        command.args((!self.has_backend()).then(|| format!("-state={}", self.workspace.state().display())));
        command
    }

    fn state(&self) -> anyhow::Result<Value> {
        if !self.has_backend() {
            return Ok(json_in(self.workspace.state()));
        }
        Ok(serde_json::from_str(&program::read(&mut self.command(&["state", "pull"]), "reading the state")?)
            .unwrap_or_default())
    }

    fn init(&self) -> anyhow::Result<()> {
        let init = |more: &[&str]| {
            program::read(self.command(&["init", "-no-color", "-input=false"]).args(more), "init").map(drop)
        };
        // The lock file may be from an earlier commit, which allowed other versions of a provider.
        init(&[]).or_else(|error| if error.to_string().contains("-upgrade") { init(&["-upgrade"]) } else { Err(error) })
    }
}

impl Engine for Tofu<'_> {
    fn plan(&self, order: &Order) -> anyhow::Result<(Planned, Standing)> {
        self.init()?;
        let (variables, saved) = (self.workspace.path("bindings.tfvars.json"), self.workspace.plan());
        files::write_private(&variables, to_json(&order.bindings))?;
        let mut plan = self.on_state("plan");
        plan.arg(format!("-var-file={}", variables.display())).arg(format!("-out={}", saved.display()));
        program::run(plan.args(order.destroy.then_some("-destroy")), "the plan")?;
        let plan = program::read(self.command(&["show", "-json"]).arg(saved), "showing the plan")?;
        let plan: Value = serde_json::from_str(&plan).ok().context("the plan is not JSON")?;
        let is_empty = plan["configuration"]["root_module"].as_object().is_none_or(serde_json::Map::is_empty);
        ensure!(order.destroy || !is_empty, "the source is empty: it has no resource, module, variable or output");

        let state = self.state()?;
        ensure!(
            !self.has_backend() || has_resources(&state) || !has_resources(&json_in(self.workspace.state())),
            "the module has gained a backend, which is empty; push {} into it with `{} state push`",
            self.workspace.state().display(),
            self.program
        );
        let (changes, exact) = changes(&plan);
        let standing = Standing { outputs: outputs(&state["outputs"]), has_resources: has_resources(&state) };
        Ok((Planned { changes, exact: json!([state["lineage"], state["serial"], exact]) }, standing))
    }

    fn apply(&self) -> anyhow::Result<Standing> {
        let applied = program::run(self.on_state("apply").arg(self.workspace.plan()), "the apply");
        fs::remove_file(self.workspace.plan())?;
        applied?;
        self.state().map(|state| Standing { outputs: outputs(&state["outputs"]), has_resources: has_resources(&state) })
    }
}
