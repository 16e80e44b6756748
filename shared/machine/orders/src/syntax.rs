//! Reading HCL, and what can be said of a source before any machine has seen it.

use anyhow::{Context, anyhow, bail, ensure};
use outrigger_hcl::{
    Value,
    syntax::{Block, Body, Form},
};
use outrigger_model::kinds::{ArchitectureSpec, Engine};

use crate::{check_bindings, exposed, module::Module};

/// The parser recurses, up to a depth that it limits itself.
const STACK_BYTES: usize = 64 * 1024 * 1024;

pub struct File {
    pub name: String,
    pub body: Body,
}

impl File {
    pub fn parse(name: &str, text: &str) -> anyhow::Result<Self> {
        Ok(Self {
            name: name.to_owned(),
            body: outrigger_hcl::parse_body(text).map_err(|error| anyhow!("{name}, {error}"))?,
        })
    }

    /// Where something is, for an error.
    pub fn place(&self, line: usize) -> String {
        format!("{}, line {line}", self.name)
    }
}

pub fn label(block: &Block, index: usize) -> &str {
    block.labels.get(index).map_or("", String::as_str)
}

/// Runs something that parses, with a stack that is deep enough.
pub fn with_stack<T: Send>(work: impl FnOnce() -> anyhow::Result<T> + Send) -> anyhow::Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work)?;
        thread.join().ok().context("the engine has crashed")?
    })
}

/// Drops the byte order mark and the carriage returns that editors save.
pub fn tidy(text: &str) -> String {
    outrigger_text::unmarked(text).replace("\r\n", "\n")
}

/// With a spec, also whether that engine can read it, and whether its variables get their values as they should.
pub fn check(text: &str, spec: Option<&ArchitectureSpec>) -> anyhow::Result<()> {
    with_stack(|| {
        let is_embedded = spec.is_some_and(|spec| spec.engine == Engine::Embedded);
        let file = match File::parse("main.tf", &tidy(text)) {
            // Another engine may read more than this parser does, and says itself what is wrong.
            Err(_) if !is_embedded => return Ok(()),
            parsed => parsed?,
        };
        ensure!(!file.body.blocks.is_empty(), "it is empty: it has no block");
        let Some(spec) = spec else { return Ok(()) };
        if is_embedded {
            Module::read(std::slice::from_ref(&file))?;
        }
        let may_have_flags = !is_embedded && spec.env.keys().any(|name| name.starts_with("TF_CLI_ARGS"));
        let variables = || file.body.blocks.iter().filter(|block| block.kind == "variable");
        for block in variables() {
            let (name, variable) = (label(block, 0), format!("TF_VAR_{}", label(block, 0)));
            let is_in_spec = spec.bindings.contains_key(name) || spec.env.contains_key(&variable);
            // Control evaluates nothing, since an expression can read files and has no bound. The machine checks the rest.
            let mark = block.body.attribute("sensitive").map(|mark| &mark.value.form);
            let is_sensitive = matches!(mark, Some(Form::Literal(Value::Bool(true))));
            ensure!(!(is_in_spec && is_sensitive), "{}: {}", file.place(block.line), exposed(name));
            if !(is_in_spec
                || may_have_flags
                || spec.secrets.contains_key(&variable)
                || block.body.attribute("default").is_some())
            {
                bail!("{}: variable {name:?} has no binding", file.place(block.line));
            }
        }
        check_bindings(&spec.bindings, |name| variables().any(|block| label(block, 0) == name))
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
            (file("mode = true ? 1 : count.index"), "line 5: there is no count.index"),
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

    #[test]
    fn a_check_tells_nothing_of_the_files_where_it_runs() {
        let mut spec = ArchitectureSpec::default();
        spec.bindings.insert("a".into(), 1.into());
        let marked = |mark: &str| check(&format!("variable \"a\" {{\nsensitive = {mark}\n}}"), Some(&spec));
        assert!(marked("true").is_err());
        marked(&format!("fileexists({:?})", std::env::current_exe().unwrap())).unwrap();
    }
}
