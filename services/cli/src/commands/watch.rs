//! `watch` and `wait`.

use anyhow::{anyhow, bail};
use clap::Args;
use futures::TryStreamExt;
use outrigger_client::{Client, Event, Kind, Resource, kinds::Phase};
use outrigger_model::{Duration, unknown_name};

use super::{
    Target,
    mirrored::{Layout, Mirrors},
};
use crate::{
    Scope, Usage,
    output::{Format, Output, columns, escaped, note, plain, print, yaml},
    scope::Namespaces,
};

/// Prints the current resources, a bookmark, and then every change. It resumes by itself after a break.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  outrigger watch runs\n  outrigger watch objects --cluster berlin -l team=web -o json\n  outrigger watch deployments -n shop --since CURSOR"
)]
pub struct Watch {
    /// In any letter case, singular or plural. A mirrored Kubernetes kind is like deployments or certificates.cert-manager.io.
    kind: Kind,
    /// Only those whose labels match, like team=web,tier!=db or 'tier in (a,b)'.
    #[arg(short = 'l', long, value_parser = super::selector)]
    selector: Option<String>,
    /// Only the changes after this cursor, from an event or from `get -o json`.
    #[arg(long, value_name = "CURSOR")]
    since: Option<String>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    namespaces: Namespaces,
}

/// Lines come one at a time, so the columns have fixed widths.
fn line(cells: [&str; 6]) -> String {
    let [kind, revision, cluster, name, phase, cursor] =
        cells.map(|cell| plain(if cell.is_empty() { "-" } else { cell }));
    format!("{kind:<9} {revision:<9} {cluster:<12} {name:<28} {phase:<10} {cursor}\n")
}

pub fn headings() -> String {
    line(["EVENT", "REVISION", "CLUSTER", "NAME", "PHASE", "CURSOR"])
}

pub fn row(event: &Event) -> String {
    let name = event.object.as_ref().map_or(String::new(), |object| match object.metadata.namespace.as_str() {
        "" => object.metadata.name.clone(),
        namespace => format!("{namespace}/{}", object.metadata.name),
    });
    let (kind, revision) = (columns::text(&serde_json::json!(event.r#type)), event.revision.to_string());
    let [cluster, cursor] = [&event.cluster, &event.cursor].map(|cell| cell.as_deref().unwrap_or_default());
    line([&kind, &revision, cluster, &name, event.object.as_ref().map_or("", Resource::phase), cursor])
}

/// The table of a mirrored kind. Its columns are not known beforehand, so each widens when a cell needs that.
struct MirroredLines {
    layout: Layout,
    /// Empty until the headings are printed.
    widths: Vec<usize>,
}

impl MirroredLines {
    fn lines(&mut self, event: &Event) -> String {
        let own = self.layout.headings();
        let cells = event.object.as_ref().map_or_else(|| vec!["-".to_owned(); own.len()], |it| self.layout.row(it));
        let framed = |[kind, revision, cursor]: [&str; 3], cells: &[String]| -> Vec<String> {
            [kind, revision].into_iter().chain(cells.iter().map(String::as_str)).chain([cursor]).map(plain).collect()
        };
        let (kind, revision) = (columns::text(&serde_json::json!(event.r#type)), event.revision.to_string());
        let cursor = event.cursor.as_deref().unwrap_or("-");
        let mut rows = vec![framed([kind.as_str(), revision.as_str(), cursor], &cells)];
        if self.widths.is_empty() {
            rows.insert(0, framed(["EVENT", "REVISION", "CURSOR"], &own));
            // The event, the revision, the cluster, the namespace and the name.
            self.widths = vec![8, 8, 11, 15, 27];
            self.widths.resize(rows[0].len(), 0);
        }
        for row in &rows {
            for (width, cell) in self.widths.iter_mut().zip(row) {
                *width = cell.chars().count().max(*width);
            }
        }
        let mut text = String::new();
        for row in &rows {
            let padded: Vec<_> = row.iter().zip(&self.widths).map(|(cell, &width)| format!("{cell:<width$}")).collect();
            text += padded.join("  ").trim_end();
            text.push('\n');
        }
        text
    }
}

impl Watch {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        self.namespaces.check()?;
        let client = scope.client()?.on_watch_break(|error| match error {
            Some(error) => note(format_args!("The watch is cut off, and will resume: {error}")),
            None => note("The watch has resumed."),
        });
        let Some(mirrors) = Mirrors::find(&client, self.kind, scope.cluster.as_deref()).await else {
            return self.show(&client, scope, None).await;
        };
        mirrors.warn_of_stale();
        mirrors.note_if_unmirrored();
        let table = MirroredLines { layout: mirrors.layout(false), widths: Vec::new() };
        tokio::select! {
            shown = self.show(&client, scope, Some(table)) => shown,
            never = mirrors.keep_warning(&client) => match never {},
        }
    }

    async fn show(self, client: &Client, scope: &Scope, mut mirrored: Option<MirroredLines>) -> anyhow::Result<()> {
        let mut events =
            client.watch(&scope.filter(self.kind).selector(self.selector.unwrap_or_default()), self.since.as_deref());
        let (mut heading, mut last) = (headings(), self.since);
        while let Some(event) = events.try_next().await? {
            // A bookmark that only keeps the stream alive is not worth a line.
            let routine = event.object.is_none() && !event.initial_events_end;
            match self.output.format {
                _ if routine && event.cursor == last => {}
                Format::Table if routine => {}
                Format::Table => match &mut mirrored {
                    Some(table) => print(table.lines(&event))?,
                    None => print(std::mem::take(&mut heading) + &row(&event))?,
                },
                Format::Json => print(escaped(serde_json::to_string(&event)?) + "\n")?,
                Format::Yaml => print(format!("---\n{}", yaml(&event)?))?,
            }
            last = event.cursor;
        }
        Ok(())
    }
}

/// Waits until a resource is in a phase. It fails at once if a run ends in another.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  outrigger wait provider llama --for phase=Ready --timeout 30s\n  outrigger wait machine berlin-1 --for phase=Online"
)]
pub struct Wait {
    #[command(flatten)]
    target: Target,
    /// What to wait for.
    #[arg(long = "for", value_name = "phase=PHASE")]
    condition: String,
    /// How long to wait at most [default: no limit]
    #[arg(long, value_name = "D")]
    timeout: Option<Duration>,
}

impl Wait {
    fn phase(&self, kind: Kind) -> Result<&'static str, Usage> {
        let given = self.condition.split_once('=').filter(|(key, _)| key.eq_ignore_ascii_case("phase"));
        let (_, given) = given.ok_or_else(|| Usage("write --for as phase=PHASE".into()))?;
        match kind.phases() {
            [] => Err(Usage(format!("{} have no phase", kind.plural()))),
            known => known
                .iter()
                .copied()
                .find(|phase| phase.eq_ignore_ascii_case(given))
                .ok_or_else(|| Usage(unknown_name("phase", given, known))),
        }
    }

    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let (kind, name) = self.target.one()?;
        let (wanted, client, reference) = (self.phase(kind)?, scope.client()?, scope.filter(kind).named(name));
        let subject = format!("{} {name}", kind.singular());
        let mut existed = false;
        let spinner = crate::output::style::spinner("Waiting");
        let settled = |found: Option<&Resource>| match found {
            Some(found) => {
                existed = true;
                // A status may still be about the spec before the last.
                let is_current = kind != Kind::Architecture
                    || wanted == "Pending"
                    || found.status["observedGeneration"] == found.metadata.generation;
                (found.phase() == wanted && is_current)
                    || (kind == Kind::Run && found.phase().parse().is_ok_and(Phase::is_final))
            }
            // A machine may be about to join, but nothing makes a run of a name that is known beforehand.
            None if existed || kind == Kind::Run => true,
            None => {
                spinner.suspend(|| note(format_args!("{subject} does not exist yet; waiting for it")));
                false
            }
        };
        let state = |found: &Resource| match columns::text(&found.status["reason"]).as_str() {
            "" => format!("{}, not {wanted}", found.phase()),
            reason => format!("{}, not {wanted}: {reason}", found.phase()),
        };
        let limit = self.timeout.map_or(std::time::Duration::MAX, Duration::get);
        let found = match tokio::time::timeout(limit, client.wait(&reference, settled)).await {
            Ok(found) => found?.ok_or_else(|| anyhow!("{subject} does not exist"))?,
            Err(_) => match client.get(&reference).await? {
                found if found.phase() == wanted => found,
                found => bail!("timed out: {subject} is still {}", state(&found)),
            },
        };
        drop(spinner);
        if found.phase() != wanted {
            bail!("{subject} ended {}", state(&found));
        }
        Ok(print(format!("{}/{name} is {wanted}\n", kind.singular()))?)
    }
}
