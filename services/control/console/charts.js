// Bars over time.

import { h } from "./dom.js";

/** `parts` gives a period's bar from the bottom up, as pairs of a tone and a size. `tell` says the same in words. */
export function bars(periods, { parts, tell, format }) {
  const size = (period) => parts(period).reduce((sum, [, size]) => sum + size, 0);
  const top = Math.max(...periods.map(size));
  const spansDays = Date.now() - Date.parse(periods[0].start) > 2 * 86_400_000;
  const start = ({ start }) => new Date(start).toLocaleString([], spansDays ? { weekday: "short", hour: "numeric" } : { timeStyle: "short" });
  const bar = (period) => {
    const text = `${start(period)}: ${tell(period)}`;
    const shown = parts(period).filter(([, size]) => size > 0);
    return h("div", { role: "img", title: text, "aria-label": text },
      shown.map(([tone, size]) => h("span", { class: tone, style: { height: `${(100 * size) / top}%` } })));
  };
  return h("div.chart",
    h("div.scale", top > 0 ? format(top) : "none"),
    h("div.bars", periods.map(bar)),
    h("div.axis", h("span", start(periods[0])), h("span", start(periods[periods.length / 2])), h("span", "now")));
}
