//! What the CLI does with no server.

use std::process::Command;

#[test]
fn a_wrong_call_exits_2_and_no_server_says_what_to_do() {
    for (arguments, code, saying) in [
        ("get runs", 1, "start one with `outrigger dev`"),
        ("run -- true", 1, "start one with `outrigger dev`"),
        ("get rnus", 2, "did you mean \"Run\"?"),
        ("get runs -l a=(", 2, "selector"),
        ("get deploy -n shop -A", 2, "not both"),
        ("--namespace shop watch po -A", 2, "not both"),
        ("kubeconfig Not_A_Name", 2, "Not_A_Name"),
        ("kubectl-credential --control a --gateway b --token-from-env fleet", 1, "OUTRIGGER_TOKEN, which is not set"),
        ("operator manifests --cluster a --kubectl devs,*", 2, "not a Kubernetes group"),
        ("operator manifests --cluster a --kubectl --rbac-only", 2, "cannot be used with"),
        ("run uname", 2, "a command after \"--\""),
        ("run --timeout soon -- true", 2, "not a duration"),
        ("wait run a --for phase=Suceeded", 2, "did you mean \"Succeeded\"?"),
        ("run workflow/backup --machine a", 2, "takes no --machine"),
        ("approve run/a --plan b", 2, "--plan is only for an architecture"),
        ("reject motd --plan b --comment no", 2, "only for a workflow's run"),
        ("approve motd", 2, "--plan ID"),
        ("artifacts get a", 2, "--to DIR"),
        ("artifacts get a ../b", 2, "not a path within its folder"),
        ("logs a -o json", 2, "--outputs"),
        ("join-token create", 2, "--cluster"),
        ("apply -f /no/such.yaml", 1, "/no/such.yaml: No such file"),
        ("serve control", 1, "the setting tls is missing"),
    ] {
        let output = Command::new(env!("CARGO_BIN_EXE_outrigger"))
            .env_clear()
            .env("HOME", "/nonexistent")
            .args(arguments.split(' '))
            .output()
            .unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(code) && stderr.contains(saying) && output.stdout.is_empty(),
            "{arguments}: {:?} {stderr}",
            output.status
        );
    }
}
