//! What the CLI does with no server.

use std::{fs, process::Command};

use outrigger_identity::tls;

#[test]
fn renewed_certificates_keep_the_names_that_were_added() {
    let dir = tempfile::tempdir().unwrap();
    let covered_after = |flags: &str| {
        let mut init = Command::new(env!("CARGO_BIN_EXE_outrigger"));
        init.env_clear().current_dir(dir.path()).args(["init", "--domain", "outrigger.test"]);
        let output = init.args(flags.split(' ')).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let chain = tls::certificates(&fs::read_to_string(dir.path().join("deployment/watch/tls.pem")).unwrap());
        let leaf = chain.unwrap().remove(0);
        ["inner.test", "10.0.0.7", "later.test", "control"].map(|host| tls::covers(&leaf, host))
    };
    assert_eq!(covered_after("--host inner.test --host 10.0.0.7"), [true, true, false, false]);
    fs::write(dir.path().join("deployment/watch/tls.pem"), "damaged").unwrap();
    assert_eq!(covered_after("--renew --host later.test"), [true, true, true, false]);
    assert_eq!(covered_after("--renew --forget-hosts"), [false; 4]);
}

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
        ("approve architecture/motd", 2, "--plan ID"),
        ("import crontab - --anywhere", 2, "--name"),
        ("operator manifests --cluster a --kubectl --no-kubectl", 2, "cannot be used with"),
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

#[test]
fn the_directory_of_roots_server_does_not_follow_xdg_data_home() {
    let of_root = "/var/lib/outrigger-server";
    // With no --domain it only says where it looked. A server that is there would be started.
    assert!(!fs::exists(of_root).unwrap(), "the tests need a machine with no server installed");
    let mut server = Command::new(env!("CARGO_BIN_EXE_outrigger"));
    let output = server.env_clear().env("XDG_DATA_HOME", "/nonexistent").arg("server").output().unwrap();
    let dir = if nix::unistd::geteuid().is_root() { of_root } else { "/nonexistent/outrigger/server" };
    assert!(String::from_utf8_lossy(&output.stderr).contains(&format!("no server in {dir} yet")), "{output:?}");
}
