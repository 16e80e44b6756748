//! Reading HCL, and what can be said of a source before any machine has seen it.

use anyhow::{Context, anyhow, bail, ensure};
use hcl::edit::{
    Span,
    structure::{Block, Body},
};
use outrigger_model::kinds::{ArchitectureSpec, Engine};

use crate::{embedded::Module, source::tidy};

/// The parser recurses, up to a depth that it limits itself.
const STACK_BYTES: usize = 64 * 1024 * 1024;

pub struct File {
    name: String,
    /// Where each line ends.
    line_ends: Vec<usize>,
    pub body: Body,
}

impl File {
    pub fn parse(name: &str, text: &str) -> anyhow::Result<Self> {
        let text = tidy(text) + "\n";
        let body = hcl::edit::parser::parse_body(&text)
            .map_err(|error| anyhow!("{name}, line {}: {}", error.location().line(), error.message()))?;
        Ok(Self { name: name.to_owned(), line_ends: text.match_indices('\n').map(|(at, _)| at).collect(), body })
    }

    /// Where something is, for an error.
    pub fn place(&self, node: &impl Span) -> String {
        let start = node.span().map_or(0, |span| span.start);
        format!("{}, line {}", self.name, self.line_ends.partition_point(|end| *end < start) + 1)
    }
}

pub fn label(block: &Block, index: usize) -> &str {
    block.labels.get(index).map_or("", |label| label.as_str())
}

/// Runs something that parses, with a stack that is deep enough.
fn with_stack<T: Send>(work: impl FnOnce() -> anyhow::Result<T> + Send) -> anyhow::Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work)?;
        thread.join().ok().context("its HCL cannot be read")?
    })
}

/// For the fuzzer: works out a module's values as the embedded engine would, and makes nothing.
pub fn evaluate(text: &str) -> anyhow::Result<()> {
    Module::read(&[File::parse("main.tf", text)?])?.evaluate(&Default::default()).map(drop)
}

/// With a spec, also whether that engine can read it and each variable has a value.
pub fn check(text: &str, spec: Option<&ArchitectureSpec>) -> anyhow::Result<()> {
    with_stack(|| {
        let file = File::parse("main.tf", text)?;
        ensure!(file.body.blocks().next().is_some(), "it is empty: it has no block");
        let Some(spec) = spec else { return Ok(()) };
        if spec.engine == Engine::Embedded {
            Module::read(std::slice::from_ref(&file))?;
        }
        for block in file.body.get_blocks("variable").filter(|block| !block.body.has_attribute("default")) {
            let (name, variable) = (label(block, 0), format!("TF_VAR_{}", label(block, 0)));
            if !(spec.bindings.contains_key(name)
                || spec.env.contains_key(&variable)
                || spec.secrets.contains_key(&variable))
            {
                bail!("{}: variable {name:?} has no binding", file.place(block));
            }
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_cannot_work_is_named_with_its_line() {
        let file = |more: &str| {
            format!("\u{feff}\r\nresource \"file\" \"a\" {{\r\n  path = \"/a\"\r\n  content = \"\"\r\n{more}\r\n}}")
        };
        for (text, saying) in [
            ("# only this\n".into(), "it is empty"),
            ("\nresource \"file\" {{".into(), "line 2: "),
            ("\n\nvariable \"dir\" {}".into(), "line 3: variable \"dir\" has no binding"),
            ("resource \"aws_vpc\" \"a\" {}".into(), "line 1: the embedded engine has no resource \"aws_vpc\""),
            ("module \"m\" {}".into(), "line 1: the embedded engine has no module block"),
            ("resource \"file\" \"a\" {}".into(), "line 1: file.a needs content"),
            (file("count = 2"), "line 5: the embedded engine has no count in file.a"),
            (file("lifecycle {}"), "line 5: the embedded engine has no lifecycle block in file.a"),
            (file("mode = timestamp()"), "line 5: the embedded engine has no function timestamp"),
            (file("mode = var.none"), "line 5: there is no var.none"),
            (file("mode = file.a.path"), "line 2: file.a depends on itself"),
            (file("") + &file("")[3..], "file.a is given twice"),
            (format!("locals {{ a = {}1 }}", "(".repeat(3000)), "line 1"),
        ] {
            let error = format!("{:#}", check(&text, Some(&ArchitectureSpec::default())).unwrap_err());
            assert!(error.contains(saying), "{error}");
        }
        check(&file(""), Some(&ArchitectureSpec::default())).unwrap();
    }
}
