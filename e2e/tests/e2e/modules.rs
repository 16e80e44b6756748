//! A module means what it means to OpenTofu, and its sensitive values stay hidden.

use std::{fs, os::unix::fs::PermissionsExt};

use axum::{
    Router,
    http::{HeaderMap, StatusCode, Uri},
    response::IntoResponse,
};
use outrigger_e2e::{Origin, Stack};
use serde_json::json;

use crate::{
    architectures::{architecture, cautioned, fails, file, in_the_open, settles, tick},
    manifest,
    states::pull,
    tofu::{commit_files, ledger, noted, shell},
};

fn from_git(name: &str, repo: &str, rev: &str, fields: &str) -> String {
    manifest(
        "Architecture",
        &format!("name: {name}"),
        &format!("source: {{url: '{repo}', rev: '{rev}', path: .}}, {fields}"),
    )
}

#[tokio::test]
async fn a_sensitive_variable_takes_a_secret_and_no_binding_and_its_file_is_private() {
    let stack = Stack::start().await;
    let (variable, repo) = ("variable \"key\" { sensitive = true }\n", stack.scratch("repo"));
    commit_files(&repo, &[("main.tf", variable)]).await;
    for engine in ["embedded", "tofu"] {
        for given in ["bindings: {key: hunter2}", "env: {TF_VAR_key: hunter2}"] {
            stack
                .apply(&architecture("it", variable, &format!("engine: {engine}, {given}")))
                .await
                .failed(1, "secrets: {TF_VAR_key");
        }
        stack.apply(&from_git(engine, &repo, "main", &format!("engine: {engine}, bindings: {{key: x}}"))).await.ok();
        fails(&stack, engine, "secrets: {TF_VAR_key").await;
    }
    stack.set_secret("key", "hunter2").await;
    let [private, plain] = ["private", "plain"].map(|name| stack.scratch(name));
    let hcl =
        "variable \"key\" {}\n".to_owned() + &file("a", &private, "key=${upper(var.key)}") + &file("b", &plain, "x");
    stack.apply(&architecture("it", &hcl, "secrets: {TF_VAR_key: key}")).await.ok();
    settles(&stack, "it", "Applied").await;
    assert_eq!([private, plain].map(|path| fs::metadata(path).unwrap().permissions().mode() & 0o777), [0o600, 0o644]);
    assert!(!in_the_open(&stack, "it").await.to_lowercase().contains("hunter2"));
}

#[tokio::test]
async fn both_engines_give_a_module_the_same_values_from_the_same_inputs() {
    let stack = Stack::start().await;
    let module = r#"
        variable "port" { default = 80 }
        variable "hosts" { type = map(string) }
        variable "name" {}
        output "all" {
          value = {
            for key, host in var.hosts :
            key => var.port > 80 ?
            "${var.name}@${host}:${var.port}" :
            "plain"
          }
        }
        output "lines" { value = "%{ for key, host in var.hosts }${key}=${host}\n%{ endfor }" }"#;
    let files = [
        ("main.tf", module),
        ("terraform.tfvars", "port = 443\nname = \"file\"\nhosts = {}\n"),
        ("a.auto.tfvars.json", r#"{"hosts": {"b": "y", "a": "x"}}"#),
    ];
    let repo = stack.scratch("repo");
    commit_files(&repo, &files).await;
    for engine in ["embedded", "tofu"] {
        stack
            .apply(&from_git(engine, &repo, "main", &format!("engine: {engine}, bindings: {{name: bound}}")))
            .await
            .ok();
        let outputs = settles(&stack, engine, "Applied").await.outputs;
        assert_eq!(
            json!(outputs),
            json!({"all": {"a": "bound@x:443", "b": "bound@y:443"}, "lines": "a=x\nb=y\n"}),
            "{engine}"
        );
    }
    stack.apply(&architecture("inline", module, "engine: tofu, bindings: {name: n, hosts: {}}")).await.ok();
    settles(&stack, "inline", "Applied").await;

    let path = stack.scratch("conf");
    let hcl = "variable \"port\" { default = null }\n".to_owned() + &file("f", &path, "listen ${var.port};");
    stack.apply(&architecture("null", &hcl, "").replace("name: null", "name: conf")).await.ok();
    assert!(fails(&stack, "conf", "line 4").await.reason.contains("null") && !fs::exists(path).unwrap());
}

#[tokio::test]
async fn a_submodule_and_a_short_commit_id_work() {
    let stack = Stack::start().await;
    let [repo, inner] = ["repo", "inner"].map(|name| stack.scratch(name));
    commit_files(&inner, &[("main.tf", "output \"a\" { value = 1 }")]).await;
    commit_files(&repo, &[("main.tf", "module \"m\" { source = \"./inner\" }\noutput \"m\" { value = module.m }")])
        .await;
    shell(&repo, "git -c protocol.file.allow=always submodule --quiet add ../inner inner").await;
    let commit = commit_files(&repo, &[]).await;
    commit_files(&repo, &[("main.tf", "output \"m\" { value = 2 }")]).await;
    stack.apply(&from_git("it", &repo, &commit[..8], "engine: tofu")).await.ok();
    let status = settles(&stack, "it", "Applied").await;
    assert_eq!((&status.outputs["m"], status.commit), (&json!({"a": 1}), commit));
}

#[tokio::test]
async fn a_private_child_module_is_fetched_with_the_secret_and_follows_its_branch() {
    let stack = Stack::start().await;
    let child = stack.scratch("child");
    commit_files(&child, &[("main.tf", "output \"a\" { value = 1 }")]).await;
    let root = format!("{child}/.git");
    let serve = async move |headers: HeaderMap, uri: Uri| {
        // The login is user:hunter2.
        if headers.get("authorization").is_none_or(|login| login != "Basic dXNlcjpodW50ZXIy") {
            return (StatusCode::UNAUTHORIZED, [("www-authenticate", "Basic")]).into_response();
        }
        fs::read(uri.path().replace("/child.git", &root)).map_err(|_| StatusCode::NOT_FOUND).into_response()
    };
    let origin = Origin::serve(Router::new().fallback(serve)).await;
    stack.set_secret("git", "user:hunter2").await;
    let hcl = format!(
        "module \"m\" {{ source = \"git::{}/child.git?ref=main\" }}\noutput \"a\" {{ value = module.m.a }}",
        origin.url
    );
    let spec = format!("engine: tofu, source: {{secretRef: git, inline: {}}}", json!(hcl));
    stack.apply(&manifest("Architecture", "name: it", &spec)).await.ok();
    assert_eq!(settles(&stack, "it", "Applied").await.outputs["a"], 1);
    commit_files(&child, &[("main.tf", "output \"a\" { value = 2 }")]).await;
    tick(&stack, "it").await;
    assert_eq!(tick(&stack, "it").await.outputs["a"], 2);
}

#[tokio::test]
async fn bindings_reach_the_backend_and_the_apply_and_a_changed_backend_is_held() {
    let stack = Stack::start().await;
    let hcl = "variable \"path\" {}\nvariable \"word\" { ephemeral = true }\nterraform {\n backend \"local\" { path = var.path }\n}\n".to_owned()
        + &noted(&stack, "a", "");
    let with = |name| {
        architecture("it", &hcl, &format!("engine: tofu, bindings: {{word: w, path: '{}'}}", stack.scratch(name)))
    };
    stack.apply(&with("first.tfstate")).await.ok();
    settles(&stack, "it", "Applied").await;
    stack.apply(&with("second.tfstate")).await.ok();
    cautioned(&stack, "it", "`outrigger state pull it --version 1 > FILE` and `outrigger state push it FILE`").await;
    stack.cli(&["state", "push", "it", &stack.write("state", pull(&stack, &["--version", "1"]).await)]).await.ok();
    settles(&stack, "it", "Applied").await;
    assert!(
        ledger(&stack) == "a"
            && fs::read_to_string(stack.scratch("second.tfstate")).unwrap().contains("terraform_data")
    );
}

#[tokio::test]
async fn tofu_shows_no_earlier_value_of_a_secret_and_none_that_is_made_from_one() {
    let stack = Stack::start().await;
    stack.set_secret("key", "hunter2-old").await;
    let resource = "resource \"terraform_data\" \"a\" { input = [\"key=${var.key}\", upper(var.key)] }\n";
    let fields = "engine: tofu, secrets: {TF_VAR_key: key}";
    let all = [
        architecture("marked", &format!("variable \"key\" {{ sensitive = true }}\n{resource}"), fields),
        architecture(
            "plain",
            &format!("variable \"key\" {{}}\n{resource}output \"o\" {{ value = upper(var.key) }}"),
            fields,
        ),
    ];
    stack.apply(&all.concat()).await.ok();
    for name in ["marked", "plain"] {
        settles(&stack, name, "Applied").await;
    }
    let ask = manifest("RemediationPolicy", "name: ask", "functional: RequireApproval");
    stack.apply(&(ask + &all.concat().replace("engine: tofu", "remediationPolicyRef: ask, engine: tofu"))).await.ok();
    stack.set_secret("key", "hunter2-new").await;
    for name in ["marked", "plain"] {
        assert!(tick(&stack, name).await.pending_plan.is_some());
        let seen = in_the_open(&stack, name).await;
        assert!(seen.contains("~ terraform_data.a (update)") && !seen.to_lowercase().contains("hunter2"), "{seen}");
        let without = "resource \"terraform_data\" \"a\" { input = [1, 2] }";
        stack.apply(&architecture(name, without, "engine: tofu")).await.ok();
        settles(&stack, name, "Applied").await;
        assert!(!in_the_open(&stack, name).await.to_lowercase().contains("hunter2"));
    }
}

#[tokio::test]
async fn a_binding_or_a_secret_that_would_not_count_is_refused() {
    let stack = Stack::start().await;
    stack.set_secret("key", "hunter2").await;
    let (module, repo) = ("variable \"key\" { default = \"dev\" }\n", stack.scratch("repo"));
    commit_files(&repo, &[("main.tf", module), ("terraform.tfvars", "key = \"changeme\"\n")]).await;
    for engine in ["embedded", "tofu"] {
        let mistyped = format!("engine: {engine}, bindings: {{kye: x}}");
        stack.apply(&architecture(engine, module, &mistyped)).await.failed(1, "no such variable");
        stack.apply(&from_git(engine, &repo, "main", &mistyped)).await.ok();
        fails(&stack, engine, "no such variable").await;
        stack
            .apply(&from_git(engine, &repo, "main", &format!("engine: {engine}, secrets: {{TF_VAR_key: key}}")))
            .await
            .ok();
        fails(&stack, engine, "would win over that").await;
    }
}

#[tokio::test]
async fn a_workspace_never_takes_the_state_of_another_or_passes_over_its_own() {
    let stack = Stack::start().await;
    let (repo, module) = (stack.scratch("repo"), "resource \"terraform_data\" \"a\" { input = terraform.workspace }");
    commit_files(&repo, &[("main.tf", module)]).await;
    shell(&repo, "tofu workspace new prod && tofu apply -auto-approve && rm -r .terraform").await;
    commit_files(&repo, &[]).await;
    let within =
        |name, workspace| from_git(name, &repo, "main", &format!("engine: tofu, env: {{TF_WORKSPACE: {workspace}}}"));
    stack.apply(&(within("stray", "prod") + &within("it", "staging"))).await.ok();
    cautioned(&stack, "stray", "terraform.tfstate").await;
    settles(&stack, "it", "Applied").await;
    stack.apply(&within("it", "test")).await.ok();
    cautioned(&stack, "it", "workspace \"staging\"").await;
}

#[tokio::test]
async fn an_apply_that_fails_shows_no_output_with_an_earlier_value_of_a_secret() {
    let stack = Stack::start().await;
    stack.set_secret("key", "hunter2-old").await;
    let hcl = "variable \"key\" {}\nresource \"terraform_data\" \"a\" { input = var.key }\n\
               output \"o\" { value = terraform_data.a.output }\n";
    stack.apply(&architecture("it", hcl, "engine: tofu, secrets: {TF_VAR_key: key}")).await.ok();
    settles(&stack, "it", "Applied").await;
    let failing = hcl.replace("input = var.key", "input = terraform_data.b.id") + &noted(&stack, "b", "false");
    stack.apply(&architecture("it", &failing, "engine: tofu, bindings: {key: none}")).await.ok();
    fails(&stack, "it", "the apply failed").await;
    assert!(!in_the_open(&stack, "it").await.contains("hunter2"));
}
