//! Who may log in, as whom, and for how long.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use outrigger_e2e::{Stack, is_alive, until};
use outrigger_identity::signing::Signer;
use russh::keys::{
    Certificate, PrivateKey,
    ssh_key::{certificate::Builder, private::Ed25519Keypair},
};

use super::{lasting, sh, shell};
use crate::roles::{ANA, binding, role};

#[tokio::test]
async fn a_session_ends_when_its_token_its_person_its_right_or_its_machine_goes() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let (_till, _other) = tokio::join!(stack.agent("till", &["--label", "role=till"]), stack.agent("other", &[]));
    let rights = role("desk", "{verbs: [ssh], kinds: [machines], labels: {role: till}}")
        + &binding("desk", "desk", &format!("users: [{ANA}]"));
    stack.apply(&rights).await.ok();
    for role in ["viewer", "approver", "caller"] {
        stack.cli_as(&stack.token_with(&["--role", role]).await, "ssh till true").await.failed(255, "may not");
    }
    for end in [
        "token revoke {id}",
        "people sign-out ana@example.com",
        "delete rolebinding desk",
        "label machine till role-",
        "revoke till",
    ] {
        stack.apply(&rights).await.ok();
        stack.cli(&["label", "machine", "till", "role=till"]).await.ok();
        let token = stack.cli(&["token", "create", "--user", ANA, "-o", "json"]).await.json();
        let as_ana = |mut command: Command| {
            command.env("OUTRIGGER_TOKEN", token["token"].as_str().unwrap());
            command
        };
        stack.cli_as(token["token"].as_str().unwrap(), "ssh other true").await.failed(255, "only those with role=till");
        let ours = lasting(as_ana(stack.command(&["ssh", "-tt", "till"]))).await;
        let stock = lasting(as_ana(shell(&stack, "exec ssh -F $CONFIG till.outrigger \"$0\""))).await;
        stack.cli(&end.replace("{id}", token["id"].as_str().unwrap()).split(' ').collect::<Vec<_>>()).await.ok();
        let began = std::time::Instant::now();
        for (mut client, pid) in [ours, stock] {
            assert_eq!(client.finish().await.code, Some(255), "{end}");
            until(&format!("its process has gone after `{end}`"), async || !is_alive(pid)).await;
        }
        println!("`{end}` took {:?}", began.elapsed());
        assert_ne!(stack.cli_as(token["token"].as_str().unwrap(), "ssh till true").await.code, Some(0));
    }
}

#[tokio::test]
async fn all_of_a_session_acts_as_its_user_and_never_as_the_agent() {
    if !nix::unistd::geteuid().is_root() {
        return assert!(std::env::var_os("CI").is_none(), "CI must run as root, to test --run-as");
    }
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    fs::set_permissions(stack.scratch(""), fs::Permissions::from_mode(0o755)).unwrap();
    let _agent = stack.agent("box", &["--run-as", "nobody", "--run-as", "daemon"]).await;
    let script = r#"
        mkdir -m 777 open; echo text >file
        outrigger ssh box 'id -un; id -G | grep -cw 0 || true'; outrigger ssh -tt -l daemon box 'stat -c %U $(tty)' | tr -d '\r'
        outrigger cp file daemon@box:$PWD/open/by-cp; scp -F $CONFIG file box.outrigger:$PWD/open/by-sftp; stat -c %U open/*"#;
    assert_eq!(sh(&stack, script).await.ok(), "nobody\n0\ndaemon\ndaemon\nnobody\n");
    for script in [
        "outrigger cp file box:$PWD/open/by-cp",
        "ln -s by-sftp open/link; chown -h daemon open/link; outrigger cp file box:$PWD/open/link",
        "outrigger ssh box cat $PWD/box/machine.key",
        "outrigger cp box:$PWD/box/machine.key .",
        "outrigger cp file box:$PWD/box/",
        "scp -F $CONFIG box.outrigger:$PWD/box/machine.key .",
        "scp -F $CONFIG file box.outrigger:$PWD/theirs",
    ] {
        let refused = sh(&stack, script).await;
        assert!(refused.code == Some(1) && !fs::exists(stack.scratch("machine.key")).unwrap(), "{script}: {refused:?}");
    }
    stack.cli(&["ssh", "root@box", "id"]).await.failed(255, "--run-as names nobody, daemon");

    stack.apply(&role("narrow", "{verbs: [ssh], kinds: [machines], users: [daemon]}")).await.ok();
    let token = stack.token_with(&["--role", "narrow"]).await;
    assert_eq!(stack.cli_as(&token, "ssh box id -un").await.ok(), "daemon\n");
    stack.cli_as(&token, "ssh nobody@box id").await.failed(255, "may not");
}

#[tokio::test]
async fn a_certificate_that_has_expired_or_is_for_another_machine_or_user_is_refused() {
    let stack = Stack::start().await;
    let (mut agent, user) = (stack.agent("box", &[]).await, outrigger_e2e::run_as_itself().replace("--run-as=", ""));
    sh(&stack, "ssh-keygen -q -t ed25519 -N '' -f key").await.ok();
    let key = fs::read_to_string(stack.scratch("key.pub")).unwrap();
    let granted = async |machine| stack.client.grant_ssh(machine, "", &key, false).await.unwrap().certificate;
    let (good, misdirected) = (granted("box").await, granted("local").await);

    // Each is as control made it, but for one thing.
    let remade = |seed: &[u8; 32], user: &str, age: u64, life: u64| {
        let real = Certificate::from_openssh(&good).unwrap();
        let made_at = real.serial() - age;
        let mut new = Builder::new([0; 16], real.public_key().clone(), 0, made_at + life).unwrap();
        new.serial(made_at).unwrap().key_id(real.key_id()).unwrap().valid_principal(user).unwrap();
        real.critical_options().iter().for_each(|(name, value)| _ = new.critical_option(name, value).unwrap());
        new.sign(&PrivateKey::from(Ed25519Keypair::from_seed(seed))).unwrap().to_openssh().unwrap()
    };
    let signer = Signer::parse(&stack.read("control/signing.key")).unwrap();
    let seed = signer.ssh_seed();
    let log_in = async |certificate: &str, name: &str| {
        stack.write("certificate", certificate);
        let proxy = "ProxyCommand=outrigger ssh-helper connect $PWD/helper box.outrigger outrigger.default";
        let options = "-F none -i key -o CertificateFile=certificate -o IdentitiesOnly=yes -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null";
        sh(&stack, &format!("ssh {options} -o \"{proxy}\" {name}@box echo in")).await
    };
    assert_eq!(log_in(&remade(seed, &user, 0, 300), &user).await.ok(), "in\n");
    for (certificate, name, why) in [
        (&misdirected, &*user, "is for another machine"),
        (&good, "daemon", "is for another user"),
        (&remade(seed, "daemon", 0, 300), "daemon", "--run-as does not name"),
        (&remade(&[7; 32], &user, 0, 300), &user, "control did not sign"),
        (&remade(seed, &user, 400, 300), &user, ""),
    ] {
        log_in(certificate, name).await.failed(255, "Permission denied");
        agent.printed(why).await;
    }
    // As on a machine whose clock is an hour behind.
    log_in(&remade(seed, &user, 400, 3900), &user).await.failed(255, "the certificate has expired");
}
