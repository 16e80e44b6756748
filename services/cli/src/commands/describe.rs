//! `describe`.

use clap::Args;
use outrigger_client::{Kind, Resource, kinds::RunStatus};

use super::Target;
use crate::{
    Scope,
    output::{Output, age, columns, plain, table, yaml},
    scope::Namespaces,
};

/// Shows one resource in full, for people.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  outrigger describe machine local\n  outrigger describe deployment web -n shop --cluster berlin"
)]
pub struct Describe {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    namespaces: Namespaces,
}

fn describe(resource: &Resource) -> anyhow::Result<String> {
    let metadata = &resource.metadata;
    let facts = [
        ("Name:", metadata.name.clone()),
        ("Kind:", resource.kind.clone()),
        ("Project:", metadata.project.clone()),
        ("Cluster:", metadata.cluster.clone()),
        ("Namespace:", metadata.namespace.clone()),
        ("Labels:", columns::labels(resource)),
        ("Created:", metadata.created_at.map(|at| format!("{at:.0} ({} ago)", age(at))).unwrap_or_default()),
        ("Revision:", format!("{} (generation {})", metadata.revision, metadata.generation)),
        ("Phase:", resource.phase().to_owned()),
        ("Reason:", columns::text(&resource.status["reason"])),
    ];
    let mut text =
        table(facts.into_iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| [name.to_owned(), value]));
    let mut status = resource.status.clone();
    let steps = if resource.kind == Kind::Run.as_str() { resource.status_as::<RunStatus>()?.steps } else { Vec::new() };
    if !steps.is_empty() {
        text += "Steps:\n";
        text.extend(super::run::steps::table(&steps).lines().map(|line| format!("  {line}\n")));
    }
    if let Some(fields) = status.as_object_mut() {
        fields.retain(|key, _| key != "phase" && key != "reason" && (key != "steps" || steps.is_empty()));
    }
    for (heading, value) in
        [("Spec:\n", &resource.spec), ("Status:\n", &status), ("Kubernetes:\n", &resource.kubernetes)]
    {
        if !value.is_null() && value.as_object().is_none_or(|fields| !fields.is_empty()) {
            text += heading;
            text.extend(yaml(value)?.lines().map(|line| format!("  {}\n", plain(line))));
        }
    }
    Ok(text)
}

impl Describe {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        self.namespaces.check()?;
        let (kind, name) = self.target.one()?;
        let resource = scope.client()?.get(&scope.filter(kind).named(name)).await?;
        let text = describe(&resource)?;
        self.output.print(&resource, || text)
    }
}
