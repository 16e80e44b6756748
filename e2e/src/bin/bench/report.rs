//! What was measured: each round's value, their median and range, and whether a target is met.

use std::{fmt, fs, path::Path};

use serde::{Deserialize, Serialize};

/// For the ratio to the peer or, if there is none, for the value.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Spread {
    pub median: f64,
    pub least: f64,
    pub most: f64,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Rounds {
    values: Vec<f64>,
    #[serde(flatten)]
    pub spread: Spread,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Figure {
    pub work: String,
    pub unit: String,
    pub outrigger: Rounds,
    pub peer: Option<Peer>,
    pub target: Option<Target>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Peer {
    pub name: String,
    own: Rounds,
    /// Outrigger's value over the peer's, each of one round.
    pub ratio: Rounds,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Report {
    pub figures: Vec<Figure>,
}

pub fn percentile(values: &[f64], percent: usize) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() * percent / 100).min(sorted.len() - 1)]
}

/// With three digits that count, or as a whole number.
pub fn rounded(value: f64) -> String {
    let decimals = (2.0 - value.abs().log10().floor()).clamp(0.0, 3.0);
    format!("{value:.*}", decimals as usize)
}

impl Rounds {
    fn add(&mut self, value: f64) {
        self.values.push(value);
        let mut sorted = self.values.clone();
        sorted.sort_by(f64::total_cmp);
        let last = sorted.len() - 1;
        let (least, median, most) = (sorted[0], sorted[last / 2].midpoint(sorted[last.div_ceil(2)]), sorted[last]);
        self.spread = Spread { median, least, most };
    }
}

impl Figure {
    /// Adds a round.
    pub fn is(&mut self, value: f64) -> &mut Self {
        eprintln!("{}: {} {}", self.work, rounded(value), self.unit);
        self.outrigger.add(value);
        self
    }

    /// Adds a round in which the peer took its turn too.
    pub fn beside(&mut self, name: &str, [theirs, ours]: [f64; 2]) -> &mut Self {
        let peer = self.peer.get_or_insert_with(|| Peer { name: name.into(), ..Peer::default() });
        peer.own.add(theirs);
        peer.ratio.add(ours / theirs);
        eprint!("[{name}: {}] ", rounded(theirs));
        self.is(ours)
    }

    pub fn at_least(&mut self, bound: f64) {
        self.target = Some(Target::AtLeast(bound));
    }

    pub fn at_most(&mut self, bound: f64) {
        self.target = Some(Target::AtMost(bound));
    }

    pub fn is_met(&self) -> bool {
        let value = self.peer.as_ref().map_or(&self.outrigger, |peer| &peer.ratio).spread.median;
        self.target.is_none_or(|target| match target {
            Target::AtLeast(bound) => value >= bound,
            Target::AtMost(bound) => value <= bound,
        })
    }
}

impl Report {
    /// The same work gives the same figure.
    pub fn of(&mut self, work: impl Into<String>, unit: &str) -> &mut Figure {
        let work = work.into();
        let index = self.figures.iter().position(|figure| figure.work == work).unwrap_or_else(|| {
            self.figures.push(Figure { work, unit: unit.into(), ..Figure::default() });
            self.figures.len() - 1
        });
        &mut self.figures[index]
    }

    pub fn save(&self, dir: &Path, name: &str) -> anyhow::Result<()> {
        fs::create_dir_all(dir)?;
        Ok(fs::write(dir.join(format!("{name}.json")), serde_json::to_string_pretty(self)? + "\n")?)
    }

    pub fn all_in(dir: &Path) -> anyhow::Result<Self> {
        let mut paths = fs::read_dir(dir)?.map(|entry| Ok(entry?.path())).collect::<anyhow::Result<Vec<_>>>()?;
        paths.sort();
        let mut all = Self::default();
        for path in paths.iter().filter(|path| path.extension().is_some_and(|ending| ending == "json")) {
            all.figures.extend(serde_json::from_slice::<Self>(&fs::read(path)?)?.figures);
        }
        Ok(all)
    }
}

impl fmt::Display for Rounds {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [median, least, most] = [self.spread.median, self.spread.least, self.spread.most].map(rounded);
        if least == most { write!(out, "{median}") } else { write!(out, "{median} ({least} to {most})") }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtLeast(bound) => write!(out, "≥ {bound}"),
            Self::AtMost(bound) => write!(out, "≤ {bound}"),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "| Work | Outrigger (range) | Peer | Times the peer (range) | Target |\n|---|---|---|---|---|")?;
        for figure @ Figure { work, unit, outrigger, peer, target } in &self.figures {
            let peer = peer.as_ref().map_or(" | ".into(), |Peer { name, own, ratio }| {
                format!("{name}: {} | {ratio}", rounded(own.spread.median))
            });
            let verdict = if figure.is_met() { "met" } else { "**missed**" };
            let target = target.map(|target| format!("{target}, {verdict}")).unwrap_or_default();
            writeln!(out, "| {work}, {unit} | {outrigger} | {peer} | {target} |")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_is_of_one_round_and_its_median_meets_the_target_or_not() {
        let mut report = Report::default();
        for round in [[10.0, 30.0], [100.0, 50.0], [20.0, 18.0]] {
            report.of("Work", "a second").beside("Peer", round).at_least(1.0);
        }
        report.of("Size", "MB").is(1000.0).is(1469.2).at_most(2000.0);
        let table = report.to_string();
        assert!(
            table.contains("| 30.0 (18.0 to 50.0) | Peer: 20.0 | 0.900 (0.500 to 3.00) | ≥ 1, **missed** |"),
            "{table}"
        );
        assert!(table.contains("| Size, MB | 1235 (1000 to 1469) |  |  | ≤ 2000, met |"), "{table}");
    }
}
