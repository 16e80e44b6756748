//! The shape of the code: imports point down only, and features form no circle. `CONTRIBUTING.md` has the map.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

type ModulePath = Vec<String>;

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn files_under(dir: &Path) -> Vec<PathBuf> {
    let entries = dir.read_dir().unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

/// Follows one path, or one `use` tree, from `base`. Gives how many tokens it took.
fn follow(tokens: &[TokenTree], mut base: ModulePath, found: &mut Vec<ModulePath>) -> usize {
    let mut at = 0;
    loop {
        match tokens.get(at) {
            Some(TokenTree::Ident(name)) if name == "crate" => base.clear(),
            Some(TokenTree::Ident(name)) if name == "super" => _ = base.pop(),
            Some(TokenTree::Ident(name)) if name == "self" => {}
            Some(TokenTree::Ident(name)) => base.push(name.to_string()),
            Some(TokenTree::Group(group)) if group.delimiter() == Delimiter::Brace => {
                let inner: Vec<_> = group.stream().into_iter().collect();
                for branch in inner.split(|token| token.to_string() == ",").filter(|branch| !branch.is_empty()) {
                    follow(branch, base.clone(), found);
                }
                return at + 1;
            }
            _ => break,
        }
        at += 1;
        if !is_separator(&tokens[at..]) {
            break;
        }
        at += 2;
    }
    found.push(base);
    at
}

fn is_separator(tokens: &[TokenTree]) -> bool {
    matches!(tokens, [TokenTree::Punct(one), TokenTree::Punct(two), ..] if [one.as_char(), two.as_char()] == [':'; 2])
}

/// Every path in a module that begins with `crate` or `super`, in macros too.
fn named_paths(stream: TokenStream, module: &ModulePath, found: &mut Vec<ModulePath>) {
    let tokens: Vec<_> = stream.into_iter().collect();
    let mut at = 0;
    while at < tokens.len() {
        at += match &tokens[at..] {
            [TokenTree::Ident(word), rest @ ..] if (word == "crate" || word == "super") && is_separator(rest) => {
                follow(&tokens[at..], module.clone(), found)
            }
            [TokenTree::Ident(word), TokenTree::Ident(name), TokenTree::Group(body), ..] if word == "mod" => {
                named_paths(body.stream(), &[&module[..], &[name.to_string()]].concat(), found);
                3
            }
            [TokenTree::Group(group), ..] => {
                named_paths(group.stream(), module, found);
                1
            }
            _ => 1,
        };
    }
}

/// A layer may import only those with a lower number. What is in none is in `lib.rs`, which nothing imports.
fn layer(path: &[String]) -> usize {
    match path.first().map(String::as_str) {
        Some("config") => 0,
        Some("keys") => 1,
        Some("authz" | "store") => 2,
        Some("features") => 3,
        Some("api") => 4,
        _ => 5,
    }
}

fn faults(sources: &BTreeMap<ModulePath, String>) -> BTreeSet<String> {
    let mut faults = BTreeSet::new();
    let mut uses = BTreeSet::new();
    for (module, text) in sources.iter().filter(|(module, _)| layer(module) < 5) {
        let mut paths = Vec::new();
        named_paths(text.parse().unwrap(), module, &mut paths);
        for path in paths {
            let import = format!("{} imports {}", module.join("::"), path.join("::"));
            if path.first() != module.first() && layer(&path) >= layer(module) {
                faults.insert(format!("against the arrows: {import}"));
            } else if path[0] == "features" && path.len() > 1 && path.get(..2) != module.get(..2) {
                if path.get(..3).is_some_and(|inner| sources.contains_key(inner)) {
                    faults.insert(format!("past a mod.rs: {import}"));
                }
                uses.extend(
                    module.get(1).filter(|_| module[0] == "features").map(|own| (own.clone(), path[1].clone())),
                );
            }
        }
    }
    // Once every feature that uses none, or that none uses, is taken away, only circles are left.
    loop {
        let before = uses.clone();
        uses.retain(|(user, used)| {
            before.iter().any(|(next, _)| next == used) && before.iter().any(|(_, last)| last == user)
        });
        if uses == before {
            break;
        }
    }
    faults.extend(uses.iter().map(|(user, used)| format!("in a circle: {user} uses {used}")));
    faults
}

#[test]
fn controls_imports_point_down_and_its_features_form_no_circle() {
    let dir = root().join("services/control/src");
    let module = |file: &Path| {
        let path = file.strip_prefix(&dir).unwrap().with_extension("");
        path.iter().map(|part| part.to_str().unwrap().to_owned()).filter(|part| part != "mod").collect()
    };
    let files =
        files_under(&dir).into_iter().filter(|file| file.extension().is_some_and(|extension| extension == "rs"));
    let sources: BTreeMap<ModulePath, _> =
        files.map(|file| (module(&file), fs::read_to_string(file).unwrap())).collect();
    assert_eq!(faults(&sources), BTreeSet::new());

    for (module, line, fault) in [
        ("store", "use crate::{config::Config, features::{runs::Runs}};", "against the arrows"),
        ("store::blobs", "use super::super::authz::Subject;", "against the arrows"),
        ("authz", "fn f() { stream! { crate::api::rest::document() } }", "against the arrows"),
        ("features::jobs", "use crate::start;", "against the arrows"),
        ("features::jobs", "use super::runs::logs::Followers;", "past a mod.rs"),
        ("api::grpc", "use crate::features::runs::logs::Followers;", "past a mod.rs"),
        ("features::placement::board", "use crate::features::architectures::OrderSealer;", "in a circle"),
    ] {
        let mut planted = sources.clone();
        *planted.get_mut(&module.split("::").map(String::from).collect::<Vec<_>>()).unwrap() += line;
        assert!(faults(&planted).iter().any(|found| found.starts_with(fault)), "{line}");
    }
}

/// Whether the crate in one folder may depend on the crate in another.
fn may_depend(user: &str, used: &str) -> bool {
    let is_any = |folders: &[&str]| folders.iter().any(|folder| used.starts_with(folder));
    let is_base = is_any(&["proto", "shared/core/"]);
    match user.split('/').collect::<Vec<_>>()[..] {
        ["shared", "core", _] => is_base,
        ["shared", "machine", _] => is_base || is_any(&["shared/machine/"]),
        ["shared", "sdk", _] => is_base || is_any(&["shared/sdk/", "shared/machine/machine"]),
        ["shared", "server", _] | ["db"] | ["services", "node-edge"] => is_base || is_any(&["shared/server/"]),
        ["services", "control"] => is_base || is_any(&["shared/server/", "db", "shared/machine/orders"]),
        ["services", "watch" | "worker-ingress"] => is_base || is_any(&["shared/server/", "db"]),
        ["services", "agent"] => is_base || is_any(&["shared/machine/", "shared/sdk/"]),
        ["services", "operator"] => is_base || is_any(&["shared/server/runtime", "shared/sdk/"]),
        ["services", "cli"] => true,
        _ => false,
    }
}

#[test]
fn each_crate_depends_only_on_those_below_it() {
    let manifest = |folder: &str| {
        fs::read_to_string(root().join(folder).join("Cargo.toml")).unwrap().parse::<toml::Table>().unwrap()
    };
    let workspace = manifest("");
    let all = workspace["workspace"]["dependencies"].as_table().unwrap();
    let folders: BTreeMap<_, _> =
        all.iter().filter_map(|(name, entry)| Some((name, entry.get("path")?.as_str()?))).collect();
    assert!(folders.len() > 20 && !may_depend("services/control", "shared/machine/engine"));
    for user in folders.values() {
        for (name, entry) in manifest(user)["dependencies"].as_table().unwrap() {
            assert!(entry.get("path").is_none(), "{user} must take {name} from the workspace");
            assert!(folders.get(name).is_none_or(|used| may_depend(user, used)), "{user} may not depend on {name}");
        }
    }
}
