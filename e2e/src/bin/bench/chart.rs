//! One picture of every ratio that has a target.

use crate::report::{Report, Target, rounded};

const ROW: usize = 30;
const TOP: usize = 64;

/// Where a ratio stands. The scale is logarithmic, and better is to the right.
fn place(times_better: f64) -> f64 {
    640.0 + 60.0 * times_better.log2().clamp(-2.0, 5.0)
}

pub fn draw(report: &Report) -> String {
    let figures = report.figures.iter().filter_map(|figure| Some((figure, figure.peer.as_ref()?, figure.target?)));
    let (mut shapes, mut bottom) = (String::new(), TOP);
    for (figure, peer, target) in figures {
        let (bound, power) = match target {
            Target::AtLeast(bound) => (bound, 1),
            Target::AtMost(bound) => (bound, -1),
        };
        let (spread, y) = (peer.ratio.spread, bottom + ROW / 2);
        let [even, goal, median, least, most] =
            [1.0, bound, spread.median, spread.least, spread.most].map(|ratio| place(ratio.powi(power)));
        shapes += &format!(
            r##"<text x="505" y="{y}" dy="4" text-anchor="end">{} <tspan fill="#667">beside {}</tspan></text>
<path d="M{even} {y}H{median:.1}" stroke="{}" stroke-width="16"/>
<path d="M{least:.1} {y}H{most:.1}" stroke="#223"/><path d="M{goal:.1} {y}m0 -12v24" stroke="#223" stroke-width="3"/>
<text x="955" y="{y}" dy="4">{} <tspan fill="#667">{target}</tspan></text>
"##,
            figure.work,
            peer.name,
            if figure.is_met() { "#5bb98b" } else { "#f0a058" },
            rounded(spread.median),
        );
        bottom += ROW;
    }
    let grid = [(0.25, "4× worse"), (1.0, "even"), (4.0, "4× better"), (16.0, "16× better")].map(|(ratio, label)| {
        let x = place(ratio);
        format!(r##"<path d="M{x} {TOP}V{bottom}" stroke="#ccd"/><text x="{x}" y="{TOP}" dy="-8" text-anchor="middle" fill="#667">{label}</text>"##)
    });
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 1060 {}" font-family="sans-serif" font-size="13" fill="#223">
<rect width="100%" height="100%" fill="#fff"/>
<text x="16" y="26" font-size="15">Outrigger over its peer: the median as a bar, the range as a line, the target as a mark. Orange is a miss.</text>
{}
{shapes}</svg>
"##,
        bottom + 16,
        grid.join("\n")
    )
}
