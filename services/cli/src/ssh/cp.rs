//! `cp`.

use std::{ffi::OsString, os::unix::ffi::OsStringExt, sync::OnceLock};

use anyhow::ensure;
use clap::Args;
use futures::{StreamExt, stream};
use indicatif::{HumanBytes, MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use outrigger_agent::parse_label;
use outrigger_client::{
    Client, Kind, Labels,
    kinds::{MachinePhase, MachineStatus},
};
use outrigger_copy::{Source, Target};

use super::{
    connection::Login,
    transfer::{Tally, Transfer},
};
use crate::{
    Exit, Scope, Usage,
    commands::rights::reach_all,
    output::{listing, note, print},
};

/// Copies a file or a directory to a machine, from one, or between two. It keeps modes and times, goes on where it was cut,
/// checks each file's digest, and only then gives it its name.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  outrigger cp model.gguf gpu-1:/srv/models/\n  outrigger cp -r postgres@db-1:/etc/postgresql .\n  outrigger cp --all --on role=till prices.csv :/var/lib/till/"
)]
pub struct Cp {
    /// A path, or [USER@]MACHINE:PATH. One that is not absolute begins at that user's home. A machine expands no pattern.
    #[arg(required = true, value_name = "SOURCE")]
    sources: Vec<OsString>,
    /// The same. If it is a directory, the source goes into it. With --all, [USER@]:PATH.
    target: OsString,
    /// Copies a directory, with all that is in it. Links within it stay links.
    #[arg(short, long)]
    recursive: bool,
    /// Does nothing, since modes and times are always kept.
    #[arg(short = 'p', hide = true)]
    _preserve: bool,
    /// To every machine, or to every one that --on and --cluster choose.
    #[arg(long)]
    all: bool,
    /// Only machines that have this label.
    #[arg(long, value_name = "K=V", value_parser = parse_label, value_delimiter = ',', requires = "all")]
    on: Vec<(String, String)>,
    /// To how many machines at once [default: 8]
    #[arg(long, value_name = "N", requires = "all", value_parser = clap::value_parser!(u16).range(1..=256))]
    max_parallel: Option<u16>,
}

/// As in scp, what stands before a colon is a machine unless it has a slash. Gives that, and the path.
fn split(place: OsString) -> (Option<String>, Vec<u8>) {
    let place = place.into_vec();
    match place.iter().position(|byte| b":/".contains(byte)).filter(|at| place[*at] == b':') {
        None => (None, place),
        Some(colon) => {
            let path = match &place[colon + 1..] {
                b"" | b"~" => b".".into(),
                [b'~', b'/', below @ ..] => [b"./", below].concat(),
                path => path.into(),
            };
            (Some(String::from_utf8_lossy(&place[..colon]).into()), path)
        }
    }
}

fn login(text: &str) -> Result<Login, Usage> {
    if text.is_empty() || text.ends_with('@') {
        return Err(Usage("name the machine before the colon, or copy to all with --all".into()));
    }
    text.parse().map_err(|why| Usage(format!("{why}; for a file here that has a colon in its name, write ./NAME")))
}

fn bar(name: &str) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} {bar:30} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left");
    let bar = ProgressBar::new(0).with_style(style.expect("a sound template"));
    bar.with_prefix(name.to_owned()).with_finish(ProgressFinish::AndClear)
}

/// The rest has been copied, but a script must not take that for all.
fn whole(tally: Tally) -> anyhow::Result<Tally> {
    ensure!(tally.left_out.is_empty(), "not everything was copied:\n  {}", tally.left_out.join("\n  "));
    Ok(tally)
}

impl Cp {
    /// As for `run --all`, the token must cover every machine that could match. So a refusal tells nothing of which there are.
    async fn check_reach(&self, client: &Client, scope: &Scope) -> anyhow::Result<()> {
        let (own, labels) = (client.who_am_i().await?, self.on.iter().cloned().collect::<Labels>());
        let cluster = &own.token.cluster;
        ensure!(
            cluster.is_empty() || scope.cluster.as_ref() == Some(cluster),
            "nothing was copied: this token reaches only the machines of cluster {cluster}; give --cluster {cluster}"
        );
        for verb in ["get", "ssh"] {
            ensure!(
                reach_all(&own.rights, verb, Kind::Machine, &labels),
                "nothing was copied: --all takes the verb {verb} on every machine that could match, and this token lacks that. `outrigger whoami` shows what it has; give those labels with --on, or copy to each machine by its name"
            );
        }
        Ok(())
    }

    async fn to_all(&self, scope: &Scope, transfer: Transfer, user: &str) -> anyhow::Result<()> {
        let (client, selector) = (scope.client()?, self.on.iter().map(|(key, value)| format!("{key}={value}")));
        self.check_reach(&client, scope).await?;
        let mut machines = Vec::new();
        for machine in
            client.list(&scope.filter(Kind::Machine).selector(selector.collect::<Vec<_>>().join(","))).await?.items
        {
            let MachineStatus { phase, worker, .. } = machine.status_as()?;
            // A worker of the user's own has no agent.
            if phase != MachinePhase::Revoked && (worker.since.is_none() || worker.commands) {
                machines.push(machine.metadata.name);
            }
        }
        ensure!(!machines.is_empty(), "no machine matches, so nothing was copied");
        let (bars, first) = (MultiProgress::new(), OnceLock::new());
        let copy = async |machine: &String| {
            let transfer =
                Transfer { to: Some(Login { user: user.into(), machine: machine.clone() }), ..transfer.clone() };
            let result = transfer.run(&client, &bars.add(bar(machine))).await.and_then(whole).and_then(|mut tally| {
                let own = std::mem::take(&mut tally.versions);
                let (other, versions) = first.get_or_init(|| (machine.clone(), own.clone()));
                ensure!(*versions == own, "the source changed meanwhile, so it has got another version than {other}");
                Ok(tally)
            });
            (machine.clone(), result)
        };
        let copies = stream::iter(&machines).map(copy).buffer_unordered(self.max_parallel.unwrap_or(8).into());
        let results: std::collections::BTreeMap<_, _> = copies.collect().await;
        let row = |(machine, result): (&String, &anyhow::Result<Tally>)| match result {
            Ok(tally) => [
                machine.clone(),
                "Succeeded".into(),
                tally.files.to_string(),
                HumanBytes(tally.bytes).to_string(),
                String::new(),
            ],
            Err(why) => {
                [machine.clone(), "Failed".into(), "-".into(), "-".into(), format!("{why:#}").replace("\n ", "")]
            }
        };
        // Whoever stops reading the table must still learn of a failure.
        let printed = print(listing("machines", "MACHINE RESULT FILES SIZE REASON", results.iter().map(row)));
        let failed = results.values().filter(|result| result.is_err()).count();
        if failed > 0 {
            note(format_args!("error: the copy failed on {failed} of {} machines", results.len()));
            return Err(Exit(1).into());
        }
        Ok(printed?)
    }

    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        if self.sources.iter().chain([&self.target]).any(|place| place == "-") {
            return Err(Usage("cp copies files; for a stream, use `outrigger ssh MACHINE cat`".into()).into());
        }
        for source in &self.sources {
            self.copy(scope, source).await?;
        }
        Ok(())
    }

    async fn copy(&self, scope: &Scope, source: &OsString) -> anyhow::Result<()> {
        let ((from, source), (to, mut target)) = (split(source.clone()), split(self.target.clone()));
        // Unless it is a directory, each source would replace the one before.
        target.extend(if self.sources.len() > 1 { &b"/."[..] } else { b"" });
        let (name, is_recursive) = (outrigger_copy::name_of(&source).into(), self.recursive);
        let mut transfer = Transfer {
            from: from.as_deref().map(login).transpose()?,
            source: Source { path: source, is_recursive },
            to: None,
            // A link here, or on a second machine, may be one that the source's machine has sent before.
            target: Target { path: target, name, is_recursive, is_placed: false, follows_link: from.is_none() },
        };
        if self.all {
            let user = to.as_deref().and_then(|to| {
                if to.is_empty() { Some("") } else { to.strip_suffix('@').filter(|user| !user.is_empty()) }
            });
            let user = user.ok_or_else(|| Usage("with --all, the target is :PATH or USER@:PATH".into()))?;
            return self.to_all(scope, transfer, user).await;
        }
        transfer.to = to.as_deref().map(login).transpose()?;
        let mut client = None;
        for login in [&transfer.from, &transfer.to].into_iter().flatten() {
            client = Some(scope.client_for(Kind::Machine, &login.machine).await?);
        }
        let client = client.ok_or_else(|| Usage("neither is on a machine; write that one as MACHINE:PATH".into()))?;
        transfer.run(&client, &bar("")).await.and_then(whole).map(drop)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_colon_before_any_slash_names_a_machine() {
        for (place, machine, path) in [
            ("box:a:b", Some("box"), "a:b"),
            ("ana@box:", Some("ana@box"), "."),
            ("box:~/a", Some("box"), "./a"),
            (":/etc", Some(""), "/etc"),
            ("./a:b", None, "./a:b"),
            ("~/a", None, "~/a"),
        ] {
            assert_eq!(super::split(place.into()), (machine.map(str::to_owned), path.into()), "{place}");
        }
    }
}
