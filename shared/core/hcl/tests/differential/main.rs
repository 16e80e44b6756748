//! Generated expressions give what real OpenTofu gives, or are refused.
//!
//! `HCL_EXPRESSIONS` and `HCL_SEED` set how many there are, and which.
#![allow(clippy::unwrap_used)]

mod generate;

use std::{fs, process::Command};

use outrigger_hcl::{Constraint, Scope, Value, parse_body};
use rand::{SeedableRng, rngs::StdRng};

const PER_MODULE: usize = 500;
const REFUSED: &str = "refused";

/// Its JSON, and whether it is an empty tuple or object, since an empty list or map looks the same.
fn observed(expression: &str) -> String {
    format!("[for v in [{expression}] : jsonencode([v, v == [] || v == {{}}])][0]")
}

/// What OpenTofu gives for each, in a module with these blocks.
fn by_tofu(blocks: &str, expressions: &[String]) -> Vec<String> {
    let dir = tempfile::tempdir().unwrap();
    let items: String = expressions.iter().map(|it| format!("try({}, \"{REFUSED}\"),\n", observed(it))).collect();
    fs::write(
        dir.path().join("main.tf"),
        format!("{blocks}output \"all\" {{\nsensitive = true\nvalue = [\n{items}]\n}}\n"),
    )
    .unwrap();
    let tofu = |arguments: &str| {
        let mut tofu = Command::new("tofu");
        let output = tofu
            .args(arguments.split(' '))
            .env_remove("TF_CLI_CONFIG_FILE")
            .current_dir(&dir)
            .output()
            .expect("tofu is missing; run scripts/test");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    };
    tofu("apply -auto-approve -no-color");
    serde_json::from_slice(&tofu("output -json all")).unwrap()
}

fn by_us(expression: &str, scope: &Scope<'_>) -> Result<String, outrigger_hcl::Error> {
    let body = parse_body(&format!("a = {}\n", observed(expression)))?;
    Ok(body.attributes[0].value.evaluate(scope)?.text()?.to_string())
}

/// Gives how many OpenTofu has a value for, and those of them that we refuse.
fn compare(blocks: &str, scope: &Scope<'_>, expressions: &[String]) -> (usize, Vec<String>) {
    let (mut valid, mut refused, mut differences) = (0, Vec::new(), Vec::new());
    for some in expressions.chunks(PER_MODULE) {
        for (expression, theirs) in some.iter().zip(by_tofu(blocks, some)) {
            valid += usize::from(theirs != REFUSED);
            match by_us(expression, scope) {
                Ok(ours) if ours != theirs => {
                    differences.push(format!("{expression}\n  tofu: {theirs}\n  ours: {ours}"))
                }
                Err(error) if theirs != REFUSED => refused.push(format!("{expression}\n  {error}")),
                _ => {}
            }
        }
    }
    differences.sort_by_key(String::len);
    assert!(
        differences.is_empty(),
        "{} differ:\n{}",
        differences.len(),
        differences[..differences.len().min(20)].join("\n")
    );
    refused.sort_by_key(String::len);
    (valid, refused)
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

#[test]
fn opentofu_agrees_with_each_generated_expression_that_is_not_refused() {
    let files = tempfile::tempdir().unwrap();
    let mut generator = generate::Generator::new(StdRng::seed_from_u64(setting("HCL_SEED", 1)), files.path());
    let expressions: Vec<_> = (0..setting("HCL_EXPRESSIONS", 1500)).map(|_| generator.expression()).collect();
    let (valid, refused) = compare("", &Scope::default(), &expressions);
    println!("{}", refused[..refused.len().min(25)].join("\n"));
    println!(
        "Of {} expressions OpenTofu has a value for {valid}, and we refuse {} of those.",
        expressions.len(),
        refused.len()
    );
    assert!(valid * 2 > expressions.len(), "most must be valid, or this shows little");
    assert!(refused.len() * 20 < valid, "refusing is no way to agree");
}

#[test]
fn opentofu_agrees_with_what_modules_commonly_say_and_none_is_refused() {
    let variables = [
        ("none", "object({name = string, ports = list(number)})", "null"),
        ("word", "string", "null"),
        ("names", "set(string)", r#"["b", "a", "a", 1]"#),
        ("empty", "list(object({name = string}))", "[]"),
        (
            "sites",
            "map(object({host = string, port = optional(number, 80), tls = optional(bool)}))",
            r#"{b = {host = 1}, a = {host = "x", port = "8"}}"#,
        ),
        (
            "users",
            "set(object({name = string, id = number}))",
            r#"[{name = "b", id = 10}, {name = "a", id = 9}, {name = "c", id = 10}]"#,
        ),
        ("pair", "tuple([bool, any])", r#"["true", {}]"#),
        ("loose", "map(any)", r#"{a = 1, b = "x"}"#),
    ];
    let blocks: String = variables
        .iter()
        .map(|(name, own, default)| format!("variable \"{name}\" {{\ntype = {own}\ndefault = {default}\n}}\n"))
        .collect();
    let values = parse_body(&blocks).unwrap().blocks.into_iter().map(|block| {
        let [own, default] = ["type", "default"].map(|name| &block.body.attribute(name).unwrap().value);
        (
            block.labels[0].clone(),
            Constraint::of(own).unwrap().convert(&default.evaluate(&Scope::default()).unwrap()).unwrap(),
        )
    });
    let scope = Scope::new([("var".to_owned(), Value::object(values))].into());
    let expressions = [
        "var",
        r#"var.none != null ? var.none.name : "nobody""#,
        r#"var.word == null ? "" : "-${var.word}""#,
        "var.none != null && length(var.none.ports) > 0",
        "var.none == null || var.none.name == \"\"",
        "var.none != null ? [for port in var.none.ports : port + 1] : []",
        "var.none != null ? [var.none.name] : []",
        "var.none != null ? {name = var.none.name} : {}",
        "var.word != null ? [var.word] : []",
        "length(var.names) > 0 ? var.names : []",
        "length(var.sites) > 5 ? var.sites : {}",
        "var.empty[*].name",
        "[for own in var.empty : own if contains([own.name, \"a\"], \"b\") && own.name != \"\"]",
        "var.users[*].name",
        "var.none[*].name",
        "coalesce(var.word, \"default\")",
        "coalesce(null, [1])",
        "[for key, name in var.names : \"${key}=${name}\"]",
        "{\n  for name, site in var.sites :\n  name => site.tls == true ?\n    \"https\" :\n    \"http\" # or plain\n  if site.port > 0\n}",
        "<<-EOT\n  upstream {\n  %{ for name, site in var.sites ~}\n    server ${site.host}:${site.port};\n  %{ endfor ~}\n  }\n  EOT\n",
        "<<EOT\r\na\r\n${1}\r\nEOT\r\n",
    ];
    let each = |expression: &str| match expression {
        "var" => format!("[{}]", variables.map(|(name, ..)| format!("var.{name}")).join(", ")),
        other => other.to_owned(),
    };
    assert_eq!(compare(&blocks, &scope, &expressions.map(each)), (expressions.len(), Vec::new()));
}
