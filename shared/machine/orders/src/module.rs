//! A module's declarations, checked and put in the order of their references.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Context, anyhow, bail, ensure};
use outrigger_hcl::syntax::{Attribute, Block, Expression, Reference};
use petgraph::{algo::toposort, graphmap::DiGraphMap};

use crate::syntax::{File, label};

/// The attributes that a resource type needs, and those that it may have.
pub fn attributes(r#type: &str) -> Option<(&'static [&'static str], &'static [&'static str])> {
    Some(match r#type {
        "file" => (&["content", "path"], &["mode", "owner", "group"]),
        "directory" => (&["path"], &["mode", "owner", "group"]),
        "symlink" => (&["path", "target"], &["owner", "group"]),
        "command" => (&["apply"], &["check", "destroy", "working_dir", "environment"]),
        _ => return None,
    })
}

/// One attribute.
pub struct Formula {
    pub file: String,
    pub place: String,
    pub expression: Expression,
    /// Each as its declaration's address, and the name after that if there is one.
    pub references: BTreeSet<(String, Option<String>)>,
    /// It calls `sensitive`.
    pub is_marked: bool,
}

/// A variable, a local, an output or a resource.
pub struct Declaration {
    /// `var`, `local`, `output`, or a resource's type.
    pub root: String,
    pub name: String,
    pub place: String,
    pub formulas: BTreeMap<String, Formula>,
}

/// Each comes after those that it refers to.
pub struct Module(pub Vec<Declaration>);

impl Formula {
    fn of(file: &File, attribute: &Attribute, has_each: bool) -> anyhow::Result<Self> {
        let (expression, mut references) = (attribute.value.clone(), BTreeSet::new());
        // A type looks like a call or a reference, and is none.
        let (calls, used) = if attribute.name == "type" {
            Default::default()
        } else {
            (attribute.value.calls(), expression.references())
        };
        if let Some((unknown, line)) = calls.iter().find(|(name, _)| !outrigger_hcl::is_function(name)) {
            bail!("{}: the embedded engine has no function {unknown}; try engine: tofu", file.place(*line));
        }
        for Reference { names, line } in used {
            match &names.iter().map(String::as_str).collect::<Vec<_>>()[..] {
                ["path", "module" | "root", ..] => {}
                ["each", "key" | "value", ..] if has_each => {}
                [root, name, rest @ ..] if ["var", "local"].contains(root) || attributes(root).is_some() => {
                    references.insert((format!("{root}.{name}"), rest.first().map(|name| (*name).to_owned())));
                }
                other => bail!("{}: there is no {}", file.place(line), other[..other.len().min(2)].join(".")),
            }
        }
        let is_marked = calls.iter().any(|(name, _)| *name == "sensitive");
        Ok(Self { file: file.name.clone(), place: file.place(attribute.line), expression, references, is_marked })
    }
}

impl Declaration {
    pub fn address(&self) -> String {
        format!("{}.{}", self.root, self.name)
    }

    fn of(
        file: &File,
        block: &Block,
        [root, name]: [&str; 2],
        required: &[&str],
        optional: &[&str],
    ) -> anyhow::Result<Self> {
        let mut own =
            Self { root: root.into(), name: name.into(), place: file.place(block.line), formulas: BTreeMap::new() };
        let address = own.address();
        if let Some(inner) = block.body.blocks.first() {
            bail!("{}: the embedded engine has no {} block in {address}", file.place(inner.line), inner.kind);
        }
        for attribute in &block.body.attributes {
            let key = attribute.name.as_str();
            ensure!(
                required.contains(&key) || optional.contains(&key),
                "{}: the embedded engine has no {key} in {address}",
                file.place(attribute.line)
            );
            let has_each = key != "for_each" && block.body.attribute("for_each").is_some();
            own.formulas.insert(key.to_owned(), Formula::of(file, attribute, has_each)?);
        }
        required.iter().try_for_each(|key| {
            own.formulas.get(*key).map(drop).with_context(|| format!("{}: {address} needs {key}", own.place))
        })?;
        Ok(own)
    }

    fn all_of(file: &File, block: &Block) -> anyhow::Result<Vec<Self>> {
        let (place, first) = (file.place(block.line), label(block, 0));
        Ok(vec![match (block.kind.as_str(), block.labels.len()) {
            ("variable", 1) => {
                Self::of(file, block, ["var", first], &[], &["type", "default", "description", "sensitive"])?
            }
            ("output", 1) => {
                Self::of(file, block, ["output", first], &["value"], &["description", "sensitive", "depends_on"])?
            }
            ("resource", 2) => {
                let (required, optional) = attributes(first)
                    .with_context(|| format!("{place}: the embedded engine has no resource {first:?}, but file, directory, symlink and command; try engine: tofu"))?;
                let optional = [optional, &["for_each", "depends_on", "tags", "labels", "annotations"]].concat();
                Self::of(file, block, [first, label(block, 1)], required, &optional)?
            }
            ("locals", 0) if block.body.blocks.is_empty() => {
                let local = |attribute: &Attribute| {
                    let formulas = [("value".into(), Formula::of(file, attribute, false)?)].into();
                    Ok(Self {
                        root: "local".into(),
                        name: attribute.name.clone(),
                        place: file.place(attribute.line),
                        formulas,
                    })
                };
                return block.body.attributes.iter().map(local).collect();
            }
            ("terraform", 0) => {
                return Self::of(file, block, ["the", "terraform block"], &[], &["required_version"])
                    .map(|_| Vec::new());
            }
            ("variable" | "output" | "resource" | "locals", _) => {
                bail!("{place}: write it like resource \"TYPE\" \"NAME\", variable \"NAME\", output \"NAME\" or locals")
            }
            (other, _) => bail!("{place}: the embedded engine has no {other} block; try engine: tofu"),
        }])
    }
}

impl Module {
    pub fn read(files: &[File]) -> anyhow::Result<Self> {
        let (mut declarations, mut indexes, mut graph) =
            (Vec::new(), HashMap::new(), DiGraphMap::<usize, (), std::hash::RandomState>::default());
        for file in files {
            if let Some(attribute) = file.body.attributes.first() {
                bail!("{}: {} is outside any block", file.place(attribute.line), attribute.name);
            }
            for block in &file.body.blocks {
                for own in Declaration::all_of(file, block)? {
                    ensure!(
                        indexes.insert(own.address(), declarations.len()).is_none(),
                        "{}: {} is given twice",
                        own.place,
                        own.address()
                    );
                    graph.add_node(declarations.len());
                    declarations.push(Some(own));
                }
            }
        }
        for (index, own) in declarations.iter().flatten().enumerate() {
            for formula in own.formulas.values() {
                for (address, _) in &formula.references {
                    graph.add_edge(
                        *indexes.get(address).with_context(|| format!("{}: there is no {address}", formula.place))?,
                        index,
                        (),
                    );
                }
            }
        }
        let order = toposort(&graph, None).map_err(|cycle| {
            let own = declarations[cycle.node_id()].as_ref();
            anyhow!(own.map(|own| format!("{}: {} depends on itself", own.place, own.address())).unwrap_or_default())
        })?;
        // Otherwise in the order in which they are written: each goes as late as what it refers to, and no later.
        let mut depths = vec![0; declarations.len()];
        for index in order {
            let is_resource = declarations[index].as_ref().is_some_and(|own| attributes(&own.root).is_some());
            graph.neighbors(index).for_each(|later| {
                depths[later] = depths[later].max(depths[index] + if is_resource { 1 << 20 } else { 1 })
            });
        }
        let mut order: Vec<_> = (0..declarations.len()).collect();
        order.sort_by_key(|index| {
            match declarations[*index].as_ref().is_some_and(|own| attributes(&own.root).is_some()) {
                true => depths[*index] | ((1usize << 20) - 1),
                false => depths[*index],
            }
        });
        Ok(Self(order.into_iter().filter_map(|index| declarations[index].take()).collect()))
    }
}
