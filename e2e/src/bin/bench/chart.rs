//! One picture of every figure that has a peer or a target.

use crate::report::{Report, Target, rounded};

const ROW: usize = 22;
const TOP: usize = 64;

/// Where a ratio stands. The scale is logarithmic, and better is to the right.
fn place(times_better: f64) -> f64 {
    640.0 + 60.0 * times_better.log2().clamp(-2.0, 5.0)
}

pub fn draw(report: &Report) -> String {
    let (mut shapes, mut bottom) = (String::new(), TOP);
    for figure in &report.figures {
        let bound = figure.target.map(|(Target::AtLeast(bound) | Target::AtMost(bound))| bound);
        let (beside, spread, whole) = match (&figure.peer, bound) {
            (Some(peer), _) => (format!("beside {}", peer.name), peer.ratio.spread, 1.0),
            (None, Some(bound)) => (format!("in {}", figure.unit), figure.outrigger.spread, bound),
            (None, None) => continue,
        };
        let less_is_better = matches!(figure.target, Some(Target::AtMost(_))) || figure.unit == "ms";
        let x = |value: f64| place(if less_is_better { whole / value } else { value / whole });
        let ([median, least, most], even, y) =
            ([spread.median, spread.least, spread.most].map(x), place(1.0), bottom + ROW / 2);
        let mark = |bound| format!(r##"<path d="M{:.1} {y}m0 -9v18" stroke="#223" stroke-width="3"/>"##, x(bound));
        let (mark, target) = bound.map(mark).zip(figure.target.map(|it| it.to_string())).unwrap_or_default();
        let colour = figure.target.map_or("#aab", |_| if figure.is_met() { "#5bb98b" } else { "#f0a058" });
        shapes += &format!(
            r##"<text x="505" y="{y}" dy="4" text-anchor="end">{} <tspan fill="#667">{beside}</tspan></text>
<path d="M{even} {y}H{median:.1}" stroke="{colour}" stroke-width="12"/>
<path d="M{least:.1} {y}H{most:.1}" stroke="#223"/>{mark}
<text x="955" y="{y}" dy="4">{} <tspan fill="#667">{target}</tspan></text>
"##,
            figure.work,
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
<text x="16" y="26" font-size="15">Outrigger beside its peer or its limit: the median as a bar, the range as a line, the target as a mark. Orange is a miss.</text>
{}
{shapes}</svg>
"##,
        bottom + 16,
        grid.join("\n")
    )
}
