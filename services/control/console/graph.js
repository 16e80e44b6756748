// Draws what depends on what, from left to right.

import { h } from "./dom.js";

const [WIDTH, HEIGHT, ACROSS, DOWN] = [190, 52, 260, 68];

const clip = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

/** A node has an `id`, a `name`, a `detail`, a `tone` and an `href`. An edge says that `from` needs `to`. */
export function graph(nodes, edges) {
  const column = new Map(nodes.map(({ id }) => [id, 0]));
  // Only hard edges are sure to have no cycle, so the passes are bounded.
  for (let pass = 0, moved = true; moved && pass < nodes.length; pass++) {
    moved = false;
    for (const { from, to } of edges.filter(({ from, to, isSoft }) => column.get(from) <= column.get(to) && !(isSoft && pass))) {
      column.set(from, column.get(to) + 1);
      moved = true;
    }
  }
  const filled = [];
  const at = new Map(nodes.map(({ id }) => {
    const index = column.get(id);
    filled[index] = (filled[index] ?? 0) + 1;
    return [id, { x: 2 + index * ACROSS, y: 2 + (filled[index] - 1) * DOWN }];
  }));
  const line = ({ from, to, isSoft }) => {
    const [x1, y1, x2, y2] = [at.get(to).x + WIDTH, at.get(to).y + HEIGHT / 2, at.get(from).x - 2, at.get(from).y + HEIGHT / 2];
    return h("path.edge", { class: isSoft && "soft", d: `M${x1} ${y1}C${x1 + 36} ${y1} ${x2 - 36} ${y2} ${x2} ${y2}`, "marker-end": "url(#arrow)" });
  };
  const box = ({ id, name, detail, tone, href }) => h("a", { href, class: tone, transform: `translate(${at.get(id).x} ${at.get(id).y})` },
    h("title", `${id}: ${detail}`),
    h("rect", { width: WIDTH, height: HEIGHT, rx: 8 }),
    h("circle", { cx: 16, cy: 18, r: 4 }),
    h("text", { x: 28, y: 23 }, clip(name, 20)),
    h("text.detail", { x: 28, y: 40 }, clip(detail, 25)));
  const size = { width: (filled.length - 1) * ACROSS + WIDTH + 4, height: (Math.max(...filled.filter(Boolean)) - 1) * DOWN + HEIGHT + 4 };
  const arrow = h("marker", { id: "arrow", viewBox: "0 0 8 8", refX: 7, refY: 4, markerWidth: 6, markerHeight: 6, orient: "auto" }, h("path", { d: "M0 0L8 4L0 8z" }));
  return h("div.graph", h("svg", size, h("defs", arrow), edges.map(line), h("g", nodes.map((node) => h("g", box(node))))));
}
