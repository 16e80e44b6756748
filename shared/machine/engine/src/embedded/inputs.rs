//! The files of a module's folder. Each that OpenTofu would read is read, or refused.

use std::{collections::HashMap, fs};

use anyhow::{Context, anyhow, bail, ensure};
use outrigger_hcl::{Scope, Value};

use crate::syntax::File;

/// What the `.tfvars` files give.
pub type Variables = HashMap<String, Value>;

fn names() -> anyhow::Result<Vec<String>> {
    let mut names = fs::read_dir(".")?
        .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
        .collect::<anyhow::Result<Vec<_>>>()?;
    names.retain(|name| !std::path::Path::new(name).is_dir());
    names.sort();
    Ok(names)
}

/// Byte for byte, since a heredoc keeps its line ends.
fn read(name: &str) -> anyhow::Result<String> {
    fs::read_to_string(name).with_context(|| name.to_owned())
}

pub fn sources() -> anyhow::Result<Vec<File>> {
    let (names, mut files) = (names()?, Vec::new());
    for name in names.iter().filter(|name| !name.starts_with('.')) {
        if name.ends_with(".tf.json") || name.ends_with(".tofu.json") {
            bail!("{name}: the embedded engine has no JSON syntax; try engine: tofu");
        }
        // A .tofu file stands in for the .tf file of its name.
        let stem = name
            .strip_suffix(".tofu")
            .or(name.strip_suffix(".tf").filter(|stem| !names.contains(&format!("{stem}.tofu"))));
        let Some(stem) = stem else { continue };
        ensure!(
            stem != "override" && !stem.ends_with("_override"),
            "{name}: the embedded engine has no override files; try engine: tofu"
        );
        files.push(File::parse(name, &read(name)?)?);
    }
    ensure!(
        files.iter().any(|file| !file.body.blocks.is_empty()),
        "the source is empty: it has no .tf file with a block"
    );
    Ok(files)
}

pub fn variables() -> anyhow::Result<Variables> {
    if let Some(name) =
        ["TF_CLI_ARGS", "TF_CLI_ARGS_plan", "TF_CLI_ARGS_apply"].iter().find(|name| std::env::var_os(name).is_some())
    {
        bail!("the embedded engine has no {name}; try engine: tofu");
    }
    let (names, mut variables) = (names()?, Variables::new());
    let first = names.iter().filter(|name| ["terraform.tfvars", "terraform.tfvars.json"].contains(&name.as_str()));
    for name in first.chain(names.iter().filter(|name| name.trim_end_matches(".json").ends_with(".auto.tfvars"))) {
        if name.ends_with(".json") {
            let given = Value::from_json(&outrigger_text::unmarked(&read(name)?)).with_context(|| name.clone())?;
            variables.extend(given.fields().with_context(|| format!("{name}: it must be an object"))?.clone());
            continue;
        }
        let file = File::parse(name, &read(name)?)?;
        if let Some(block) = file.body.blocks.first() {
            bail!("{}: a file of variables has no blocks", file.place(block.line));
        }
        for attribute in file.body.attributes {
            variables.insert(
                attribute.name,
                attribute.value.evaluate(&Scope::default()).map_err(|error| anyhow!("{name}, {error}"))?,
            );
        }
    }
    Ok(variables)
}
