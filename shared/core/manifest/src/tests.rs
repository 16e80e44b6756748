use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::json;

use super::*;

const CLEAN: &str = "\
apiVersion: outrigger.dev/v1
kind: Job
metadata:
  name: backup
  labels: {gpu: \"true\"}
spec:
  script: |
    echo one
    echo two
  env: {VERSION: \"1.10\", MODE: \"0755\"}
---
apiVersion: outrigger.dev/v1
kind: Provider
metadata: {name: web}
spec:
  url: http://127.0.0.1:8080
  hostHeader: preserve
";

fn resources(text: &str) -> Vec<Resource> {
    read("m.yaml", text).unwrap().into_iter().map(|document| document.resource).collect()
}

fn faults(text: &str) -> Vec<String> {
    read("m.yaml", text).unwrap_err().iter().map(Error::to_string).collect()
}

#[test]
fn a_file_as_people_save_it_gives_the_same_result() {
    let clean = resources(CLEAN);
    assert_eq!(clean[0].spec, json!({"script": "echo one\necho two\n", "env": {"VERSION": "1.10", "MODE": "0755"}}));
    for variant in [
        CLEAN.replace('\n', "\r\n"),
        format!("\n\n---\n# nothing\n---\n{CLEAN}\n---\n\n"),
        CLEAN.replace("kind: Job", "Kind: JOB").replace("hostHeader: preserve", "HostHeader: Preserve"),
        format!("# é\n{}", CLEAN.replace('"', "")),
        serde_json::to_string_pretty(&json!({"items": clean, "cursor": "c"})).unwrap().replace("  ", "\t"),
        serde_json::to_string(&clean).unwrap(),
    ] {
        assert_eq!(resources(&variant), clean, "{variant}");
    }
}

#[test]
fn a_fault_names_its_file_line_and_field() {
    for (from, to, expected) in [
        ("  env:", "  evn:", "m.yaml:10: spec.evn: unknown field \"evn\"; did you mean \"env\"?"),
        ("  env:", "  timeout: soon\n  env:", "m.yaml:10: spec.timeout: \"soon\" is not a duration"),
        ("  env:", "  command: ls -l\n  env:", "m.yaml:10: spec.command: expected a list, as in [a, b]"),
        (
            "  env:",
            "  placement: {machine: }\n  env:",
            "m.yaml:10: spec.placement.machine: expected text, but found nothing",
        ),
        ("name: backup", "name: Backup", "m.yaml:4: metadata.name: \"Backup\" is not a valid name"),
        ("  name: backup\n", "", "m.yaml:3: metadata.name: is required"),
        ("gpu: \"true\"", "a.b/c: \"x y\"", "m.yaml:5: metadata.labels.a.b/c: \"x y\" is not a valid label value"),
        ("kind: Provider", "kind: Provder", "m.yaml:13: kind: unknown kind \"Provder\"; did you mean \"Provider\"?"),
        ("preserve", "preserv", "m.yaml:17: spec.hostHeader: unknown value \"preserv\"; did you mean \"preserve\"?"),
        ("  hostHeader", "  url: http://a\n  hostHeader", "m.yaml:17: "),
        ("{name: web}", "{name: web", "m.yaml:1"),
    ] {
        let found = faults(&CLEAN.replace(from, to));
        assert!(found.len() == 1 && found[0].starts_with(expected), "{found:?} should be {expected}");
    }
}

#[test]
fn every_wrong_document_is_reported() {
    assert_eq!(faults(&CLEAN.replace("spec:", "spek:")).len(), 2);
}

#[test]
fn an_objects_json_is_left_as_written() {
    let text = "{apiVersion: outrigger.dev/v1, kind: Object, metadata: {name: a}, spec: {On: no, n: 5, z: null, 1: [1.5], zip: 01234}}";
    assert_eq!(resources(text)[0].spec, json!({"On": "no", "n": 5, "z": null, "1": [1.5], "zip": "01234"}));
}

#[test]
fn aliases_that_multiply_are_refused() {
    let mut text = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n".to_owned();
    for level in 1..12 {
        text += &format!("a{level}: &a{level} [{}]\n", vec![format!("*a{}", level - 1); 9].join(", "));
    }
    assert!(tree::parse(&text).is_err());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_file_is_read_or_refused_at_one_of_its_lines(at in 0..CLEAN.len(), cut in 0..8usize, put in "[\\[\\]{}:&*#!|\\-\"\n\té a0]{0,4}") {
        let text = format!("{}{put}{}", &CLEAN[..at], &CLEAN[(at + cut).min(CLEAN.len())..]);
        for error in read("m.yaml", &text).err().unwrap_or_default() {
            prop_assert!((1..=text.lines().count() as u64 + 1).contains(&error.line), "{error}");
        }
    }
}

#[test]
fn a_switch_or_a_number_is_read_however_yaml_spells_it() {
    let job = |priority: &str, suspend: &str| {
        let spec = format!("{{script: no, priority: {priority}, schedule: {{cron: '@daily', suspend: {suspend}}}}}");
        read("f", &format!("{{apiVersion: outrigger.dev/v1, kind: Job, metadata: {{name: a}}, spec: {spec}}}"))
            .map(|mut documents| documents.remove(0).resource.spec)
    };
    for (priority, suspend) in [("'1200'", "yes"), ("01200", "'True'"), ("1200.0", "On")] {
        assert_eq!(job(priority, suspend), job("1200", "true"));
    }
    assert_eq!(job("1", "no").unwrap()["script"], "no");
    assert!(job("'1,200'", "no").unwrap_err()[0].message.contains("spec.priority: expected a whole number"));
    assert!(job("1", "maybe").unwrap_err()[0].message.contains("expected true or false"));
}

#[test]
fn a_no_break_space_is_named_where_it_breaks_a_manifest_and_kept_where_it_is_text() {
    let job = "apiVersion: outrigger.dev/v1\nkind: Job\nmetadata:\n  name: a\nspec:\n  script: echo a\u{a0}b\n  env:\n    A: b\n    B: c\n";
    assert_eq!(read("f", job).unwrap()[0].resource.spec["script"], "echo a\u{a0}b");
    for (clean, pasted, line) in [
        ("kind: ", "kind:\u{a0}", 2),
        ("name: ", "name:\u{a0}", 4),
        ("name: ", "name\u{a0}: ", 4),
        ("spec:\n", "spec:\u{a0}\n", 5),
        ("  env", "\u{a0}\u{a0}env", 7),
        ("A: ", "A\u{a0}: ", 8),
    ] {
        let error = read("f", &job.replace(clean, pasted)).unwrap_err().remove(0);
        assert!(error.line == line && error.message.contains("U+00A0"), "{pasted:?}: {error}");
    }
}
