//! ssh and cp, beside what people do without them: an sshd on the machine, reached through `ssh -R` to a second one.

use std::{
    fs::{self, File},
    io::{self, Read},
    process::{Command, Stdio},
    time::Instant,
};

use anyhow::{Context, ensure};
use outrigger_client::Config;
use outrigger_e2e::{Process, Stack};

use crate::{
    free_port,
    paced::millis,
    report::{Report, percentile},
};

const BYTES: u64 = 1 << 30;
const LOGINS: usize = 9;
/// With no startup files, which would be the same for both and take most of the time.
const SHELL: &str = "PS1=prompt: exec sh -i";
/// OpenSSH's own first choice is ChaCha20, which is slower on a CPU that has AES.
const PEERS: [(&str, &str); 2] =
    [("OpenSSH", "chacha20-poly1305@openssh.com"), ("OpenSSH with AES", "aes128-gcm@openssh.com")];

async fn sshd(stack: &Stack, key: &str) -> anyhow::Result<(Process, u16)> {
    let port = free_port()?;
    let config = format!(
        "ListenAddress 127.0.0.1:{port}\nHostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\nPidFile none\n\
         SetEnv HOME=/nonexistent\nSubsystem sftp internal-sftp\n"
    );
    let config = stack.write(&format!("sshd-{port}"), config);
    let mut sshd = Process::start(Command::new("sh").args(["-c", "exec $(command -v sshd) -De -f $0", &config]));
    sshd.printed("listening").await;
    Ok((sshd, port))
}

/// In ms.
fn p50_to_prompt(ssh: impl Fn() -> Command) -> anyhow::Result<f64> {
    let one = |_| {
        let began = Instant::now();
        let mut child = ssh().arg(SHELL).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let mut prompt = [0; 7];
        child.stdout.as_mut().context("a pipe")?.read_exact(&mut prompt)?;
        let took = millis(began.elapsed());
        io::Write::write_all(child.stdin.as_mut().context("a pipe")?, b"exit\n")?;
        ensure!(&prompt == b"prompt:" && child.wait()?.success(), "there was no prompt");
        Ok(took)
    };
    Ok(percentile(&(0..LOGINS).map(one).collect::<anyhow::Result<Vec<_>>>()?, 50))
}

/// From the command's start to its exit. Only `cp` has the file on the disk by then.
fn megabytes_a_second(mut copy: Command, [from, to]: [&str; 2]) -> anyhow::Result<f64> {
    nix::unistd::sync();
    let began = Instant::now();
    ensure!(copy.status()?.success(), "{copy:?} failed");
    let rate = BYTES as f64 / 1e6 / began.elapsed().as_secs_f64();
    ensure!(Command::new("cmp").args([from, to]).status()?.success(), "the copy differs");
    Ok(fs::remove_file(to).map(|()| rate)?)
}

/// The gateway has TLS, as that of a real server does.
async fn stack() -> anyhow::Result<(Stack, String)> {
    let home = Stack::new_home();
    let (pem, config) = (home.path().join("stack/node-edge/tls.pem"), home.path().join("cli.toml"));
    let pem = pem.to_str().context("a path")?;
    let settings = [("NODE_EDGE__GATEWAY__CERTIFICATE", pem), ("NODE_EDGE__GATEWAY__KEY", pem)];
    let stack = Stack::start_in(home, &[], &settings).await;
    let mut own = Config::read(stack.path("cli.toml"))?;
    own.endpoints.gateway = own.endpoints.gateway.replace("http:", "https:");
    own.write(&config)?;
    Ok((stack, config.display().to_string()))
}

pub async fn measure(report: &mut Report, rounds: u32) -> anyhow::Result<()> {
    let (stack, config) = stack().await?;
    let [key, from, to] = ["key", "from", "to"].map(|name| stack.scratch(name));
    io::copy(&mut File::open("/dev/urandom")?.take(BYTES), &mut File::create(&from)?)?;
    Process::start(Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f", &key])).finish().await.ok();
    let ((_relay, relay), (_machine, machine)) = (sshd(&stack, &key).await?, sshd(&stack, &key).await?);
    let openssh = |program: &str, cipher: &str, port: u16| {
        let mut command = Command::new(program);
        command.args([
            "-F/dev/null",
            "-oStrictHostKeyChecking=no",
            "-oUserKnownHostsFile=/dev/null",
            "-oLogLevel=error",
        ]);
        command.args(["-i", &key, "-c", cipher, &format!("-oPort={port}")]).stdin(Stdio::null());
        command
    };
    let mut peers = Vec::new();
    for (name, cipher) in PEERS {
        let port = free_port()?;
        let mut tunnel = openssh("ssh", cipher, relay);
        tunnel.args(["-v", "-N", "-R", &format!("127.0.0.1:{port}:127.0.0.1:{machine}"), "127.0.0.1"]);
        let mut tunnel = Process::start(&mut tunnel);
        tunnel.printed("remote forward success").await;
        peers.push((name, cipher, port, tunnel));
    }
    let with = |mut command: Command, arguments: &[&str]| {
        command.args(arguments).env("OUTRIGGER_CONFIG", &config).env("XDG_CONFIG_HOME", stack.scratch("config"));
        command
    };
    let block = stack.write("ssh_config", with(stack.command(&[]), &["ssh-config"]).output()?.stdout);

    for _ in 0..rounds {
        let (name, cipher, port, _) = &peers[0];
        let theirs = p50_to_prompt(|| with(openssh("ssh", cipher, *port), &["-tt", "127.0.0.1"]))?;
        let ours = p50_to_prompt(|| with(stack.command(&[]), &["ssh", "-tt", "local"]))?;
        report.of("To a first prompt with outrigger ssh, p50", "ms").beside(name, [theirs, ours]);
        let ours = p50_to_prompt(|| with(Command::new("ssh"), &["-F", &block, "-tt", "local.outrigger"]))?;
        report.of("To a first prompt with ssh and ssh-config, p50", "ms").beside(name, [theirs, ours]);
        for (way, remote) in [("to", 1), ("from", 0)] {
            let copy = |command: Command, host: &str| {
                let mut places = [from.clone(), to.clone()];
                places[remote].insert_str(0, host);
                megabytes_a_second(with(command, &[&places[0], &places[1]]), [&from, &to])
            };
            let ours = copy(stack.command(&["cp"]), "local:")?;
            for (name, cipher, port, _) in &peers {
                let theirs = copy(with(openssh("scp", cipher, *port), &["-q"]), "127.0.0.1:")?;
                let work = format!("cp of 1 GiB {way} a machine, beside {name}");
                report.of(work, "MB/s").beside(name, [theirs, ours]).at_least(0.8);
            }
        }
    }
    Ok(())
}
