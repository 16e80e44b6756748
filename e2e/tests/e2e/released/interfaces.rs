//! Each release's protocols, flags, settings and routes. A test in `terminal` keeps `docs/reference` true to the code.

use std::{fs, path::Path, process::Command};

use outrigger_e2e::{Finished, Process};
use serde_json::{Value, json};

use super::{lacks, releases, root};

/// The rows of a page's tables, each with its heading.
fn rows(page: &str) -> impl Iterator<Item = (&str, Vec<&str>)> {
    page.split("\n## ").skip(1).flat_map(|section| {
        let heading = section.lines().next().unwrap();
        let rows = section.lines().filter(|line| line.starts_with("| `")).map(|line| line[2..].split(" | ").collect());
        [vec![""]].into_iter().chain(rows).map(move |cells| (heading, cells))
    })
}

/// Each command and flag, whether it takes a value, and the choices, default and variable of that.
fn flags(page: &str) -> Value {
    let mut all = json!({});
    for (command, cells) in rows(page) {
        let words: Vec<_> = cells[0].split([' ', ',', '`']).filter(|word| !word.is_empty()).collect();
        let noted = |label| cells.get(1)?.split_once(label)?.1.split(']').next();
        let choices: Vec<_> = noted("[one of: ").into_iter().flat_map(|choices| choices.split(", ")).collect();
        let mut about = json!({"takesValue": words.iter().any(|word| !word.starts_with('-')), "choices": choices});
        noted("[variable: ").inspect(|variable| about["variable"] = json!(variable));
        // An image's tag is the version of its release.
        let image = noted("[default: localhost/").and_then(|image| image.split(':').next());
        image.or(noted("[default: ")).inspect(|default| about["default"] = json!(default));
        let mut names: Vec<_> =
            words.iter().filter(|word| word.starts_with('-')).map(|name| name.to_string()).collect();
        if names.is_empty() {
            let before =
                all[command].as_object().map_or(0, |known| known.keys().filter(|key| !key.starts_with('-')).count());
            names.push(format!("word {before}"));
        }
        names.into_iter().for_each(|name| all[command][name] = about.clone());
    }
    all
}

/// Sections that came after a release, and whose keys are required only of one who writes the section.
const OPTIONAL_SECTIONS: [&str; 2] = ["`oidc.", "`s3."];

/// Each service's keys, and all that it requires.
fn settings(page: &str) -> Value {
    let keys = |service| {
        rows(page).filter(move |(heading, _)| [service, "Every service"].contains(heading)).map(|(_, cells)| cells)
    };
    let of = |service| {
        let required = keys(service).filter(|cells| cells.get(1) == Some(&"required")).map(|cells| cells[0]);
        let required: Vec<_> = required.filter(|key| !OPTIONAL_SECTIONS.iter().any(|it| key.starts_with(it))).collect();
        json!({"keys": keys(service).map(|cells| cells[0]).collect::<Vec<_>>(), "required": required.join(" ")})
    };
    outrigger_e2e::SERVICES.into_iter().map(|service| (service, of(service))).collect()
}

/// The deliberate breaks, each of which has its upgrade step in `CHANGELOG.md`.
const BROKEN_IN_OPENAPI: [(&str, &str); 3] = [
    // An empty value is refused, since it passed for no limit.
    ("/components/schemas/NewToken/properties/cluster", "default"),
    ("/components/schemas/NewToken/properties/models", "default"),
    // It takes the name of any Role too.
    ("/components/schemas/NewToken/properties/role", "enum"),
];

/// Fields that a request once needed, and no longer does.
const NO_LONGER_REQUIRED: [(&str, &str); 2] = [("NewJoinToken", "cluster"), ("NewToken", "role")];

/// The schemas that no request can hold. A reply may come to have more fields.
fn only_in_replies(document: &Value) -> Vec<String> {
    let operations =
        document["paths"].as_object().unwrap().values().flat_map(|path| path.as_object().unwrap().values());
    let mut taken: String = operations.map(|operation| operation["requestBody"].to_string()).collect();
    let mut others: Vec<_> = document["components"]["schemas"].as_object().unwrap().iter().collect();
    while let Some(index) = others.iter().position(|(name, _)| taken.contains(&format!("/schemas/{name}\""))) {
        taken += &others.swap_remove(index).1.to_string();
    }
    others.into_iter().map(|(name, _)| name.clone()).collect()
}

/// Without its prose, and with what a request needs as text, which then cannot grow either.
fn routes(page: &str) -> Value {
    fn tidy(value: &mut Value) {
        if let Some(object) = value.as_object_mut() {
            object.retain(|key, value| {
                !(value.is_string() && ["description", "summary", "title", "version"].contains(&&**key))
            });
            let is_required = |one: &&Value| one["required"] == true;
            let parameters =
                object.get("parameters").and_then(Value::as_array).into_iter().flatten().filter(is_required);
            let fields = object.get("required").and_then(Value::as_array).into_iter().flatten();
            let mut required: Vec<_> = parameters.map(|one| &one["name"]).chain(fields).map(Value::to_string).collect();
            required.sort();
            if ["operationId", "type"].into_iter().any(|key| object.get(key).is_some_and(Value::is_string)) {
                object.insert("all that is required".into(), required.join(" ").into());
            }
            object.values_mut().for_each(tidy);
        }
        value.as_array_mut().into_iter().flatten().for_each(tidy);
    }
    let mut document: Value = serde_json::from_str(page).unwrap();
    for (schema, field) in NO_LONGER_REQUIRED {
        let required = &mut document["components"]["schemas"][schema]["required"];
        *required = required.as_array().into_iter().flatten().filter(|it| *it != field).cloned().collect();
    }
    tidy(&mut document);
    let replies = only_in_replies(&document)
        .into_iter()
        .map(|name| (format!("/components/schemas/{name}"), "all that is required"));
    for (place, key) in replies.chain(BROKEN_IN_OPENAPI.map(|(place, key)| (place.to_owned(), key))) {
        document.pointer_mut(&place).unwrap().as_object_mut().unwrap().remove(key);
    }
    document
}

#[test]
fn every_released_flag_setting_and_route_is_still_there_and_nothing_more_is_required() {
    type Guard = (&'static str, fn(&str) -> Value, &'static [(&'static str, &'static str)]);
    // With edits that each guard must catch.
    let guards: [Guard; 3] = [
        (
            "cli.md",
            flags,
            &[
                ("`--free-ports`", "`--any-ports`"),
                ("`--detach`", "`--detach HOW`"),
                ("zsh", "ksh"),
                ("[default: ", "[default: x"),
                ("## outrigger ping", "## outrigger pong"),
            ],
        ),
        ("config.md", settings, &[("`retention.feed`", "`retention.events`"), ("`24h`", "required")]),
        (
            "openapi.json",
            routes,
            &[("/whoami", "/me"), ("\"exitCode\"", "\"code\""), ("\"required\": [", "\"required\": [\"more\",")],
        ),
    ];
    for release in releases() {
        for (file, read, edits) in guards {
            let [old, new] =
                [&release, &root().join("docs/reference")].map(|dir| fs::read_to_string(dir.join(file)).unwrap());
            let old = read(&old);
            assert_eq!(lacks(&old, &read(&new)), None, "{file} breaks {}", release.display());
            for (from, to) in edits {
                assert!(lacks(&old, &read(&new.replace(from, to))).is_some(), "{file}: {to} is not caught");
            }
        }
    }
}

async fn buf_breaking(protos: &Path, release: &Path) -> Finished {
    let mut buf = Command::new("buf");
    buf.args(["breaking", "--against"]).arg(release.join("outrigger.v1.binpb")).current_dir(protos);
    Process::start(&mut buf).finish().await
}

#[tokio::test]
async fn buf_finds_no_break_of_a_released_protocol() {
    let copy = tempfile::tempdir().unwrap();
    Process::start(Command::new("cp").arg("-r").arg(root().join("proto/outrigger")).arg(copy.path()))
        .finish()
        .await
        .ok();
    let runs = copy.path().join("outrigger/v1/runs.proto");
    fs::write(&runs, fs::read_to_string(&runs).unwrap().replace("bool follow", "string follow")).unwrap();
    for release in releases() {
        let (real, edited) =
            (buf_breaking(&root().join("proto"), &release).await, buf_breaking(copy.path(), &release).await);
        assert_eq!((real.code, String::from_utf8_lossy(&real.stdout)), (Some(0), "".into()), "{}", real.stderr);
        assert!(edited.code == Some(100) && String::from_utf8_lossy(&edited.stdout).contains("follow"), "{edited:?}");
    }
}
