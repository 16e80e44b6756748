//! A module's declarations, checked and put in the order of their references.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Context, anyhow, bail, ensure};
use hcl::edit::{
    expr::{Expression, FuncCall, Traversal, TraversalOperator},
    structure::{Attribute, Block},
    template::{ForTemplateExpr, HeredocTemplate},
    visit::{Visit, visit_func_call, visit_traversal},
};
use petgraph::{algo::toposort, graphmap::DiGraphMap};

use super::{functions, resource};
use crate::syntax::{File, label};

/// One attribute.
pub struct Formula {
    pub place: String,
    pub expression: hcl::Expression,
    /// Each as its declaration's address, and the name after that if there is one.
    pub references: BTreeSet<(String, Option<String>)>,
    pub functions: BTreeSet<String>,
    /// The library would indent its lines in another way than Terraform does.
    has_indented_directive: bool,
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

impl Visit for Formula {
    fn visit_traversal(&mut self, node: &Traversal) {
        let name = |index: usize| match node.operators.get(index)?.value() {
            TraversalOperator::GetAttr(name) => Some(name.as_str().to_owned()),
            _ => None,
        };
        if let (Expression::Variable(root), Some(first)) = (&node.expr, name(0))
            && (["var", "local"].contains(&root.as_str()) || resource::attributes(root.as_str()).is_some())
        {
            self.references.insert((format!("{}.{first}", root.as_str()), name(1)));
        }
        visit_traversal(self, node);
    }

    /// The library's own walk leaves out the collection.
    fn visit_for_template_expr(&mut self, node: &ForTemplateExpr) {
        self.visit_expr(&node.collection_expr);
        self.visit_template(&node.template);
    }

    fn visit_heredoc_template(&mut self, node: &HeredocTemplate) {
        self.has_indented_directive |= node.indent().is_some_and(|indent| indent > 0)
            && node.template.iter().any(|element| element.is_directive());
        self.visit_template(&node.template);
    }

    fn visit_func_call(&mut self, node: &FuncCall) {
        self.functions.insert(node.name.name.as_str().to_owned());
        visit_func_call(self, node);
    }
}

impl Formula {
    fn of(file: &File, attribute: &Attribute) -> anyhow::Result<Self> {
        let (references, functions, has_indented_directive) = Default::default();
        let mut formula = Self {
            place: file.place(attribute),
            expression: attribute.value.clone().into(),
            references,
            functions,
            has_indented_directive,
        };
        formula.visit_expr(&attribute.value);
        ensure!(
            !formula.has_indented_directive,
            "{}: the embedded engine has no %{{ }} in an indented heredoc; write << for <<-, and do not indent it",
            formula.place
        );
        Ok(formula)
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
            Self { root: root.into(), name: name.into(), place: file.place(block), formulas: BTreeMap::new() };
        let address = own.address();
        if let Some(inner) = block.body.blocks().next() {
            bail!("{}: the embedded engine has no {} block in {address}", file.place(inner), inner.ident.as_str());
        }
        for attribute in block.body.attributes() {
            let key = attribute.key.as_str();
            ensure!(
                required.contains(&key) || optional.contains(&key),
                "{}: the embedded engine has no {key} in {address}",
                file.place(attribute)
            );
            own.formulas.insert(key.to_owned(), Formula::of(file, attribute)?);
        }
        required.iter().try_for_each(|key| {
            own.formulas.get(*key).map(drop).with_context(|| format!("{}: {address} needs {key}", own.place))
        })?;
        Ok(own)
    }

    fn all_of(file: &File, block: &Block) -> anyhow::Result<Vec<Self>> {
        let (place, first) = (file.place(block), label(block, 0));
        Ok(vec![match (block.ident.as_str(), block.labels.len()) {
            ("variable", 1) => {
                Self::of(file, block, ["var", first], &[], &["type", "default", "description", "sensitive"])?
            }
            ("output", 1) => {
                Self::of(file, block, ["output", first], &["value"], &["description", "sensitive", "depends_on"])?
            }
            ("resource", 2) => {
                let (required, optional) = resource::attributes(first)
                    .with_context(|| format!("{place}: the embedded engine has no resource {first:?}, but file, directory, symlink and command; try engine: tofu"))?;
                let optional = [optional, &["for_each", "depends_on", "tags", "labels", "annotations"]].concat();
                Self::of(file, block, [first, label(block, 1)], required, &optional)?
            }
            ("locals", 0) if block.body.blocks().next().is_none() => {
                let local = |attribute: &Attribute| {
                    let formulas = [("value".into(), Formula::of(file, attribute)?)].into();
                    Ok(Self {
                        root: "local".into(),
                        name: attribute.key.as_str().into(),
                        place: file.place(attribute),
                        formulas,
                    })
                };
                return block.body.attributes().map(local).collect();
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
            if let Some(attribute) = file.body.attributes().next() {
                bail!("{}: {} is outside any block", file.place(attribute), attribute.key.as_str());
            }
            for block in file.body.blocks() {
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
            // A type looks like a call, and is none.
            for (_, formula) in own.formulas.iter().filter(|(key, _)| *key != "type") {
                if let Some(unknown) =
                    formula.functions.iter().find(|name| !functions::ALL.iter().any(|(known, _)| known == name))
                {
                    bail!("{}: the embedded engine has no function {unknown}", formula.place);
                }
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
            let is_resource = declarations[index].as_ref().is_some_and(|own| resource::attributes(&own.root).is_some());
            graph.neighbors(index).for_each(|later| {
                depths[later] = depths[later].max(depths[index] + if is_resource { 1 << 20 } else { 1 })
            });
        }
        let mut order: Vec<_> = (0..declarations.len()).collect();
        order.sort_by_key(|index| {
            match declarations[*index].as_ref().is_some_and(|own| resource::attributes(&own.root).is_some()) {
                true => depths[*index] | ((1usize << 20) - 1),
                false => depths[*index],
            }
        });
        Ok(Self(order.into_iter().filter_map(|index| declarations[index].take()).collect()))
    }
}
