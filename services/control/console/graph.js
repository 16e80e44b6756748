// Draws what depends on what, from left to right.

import { h } from "./dom.js";

const [WIDTH, HEIGHT, ACROSS, GAP, LANE, MARGIN] = [190, 52, 246, 16, 8, 8];

const clip = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

function columnsOf(nodes, edges) {
  const column = new Map(nodes.map(({ id }) => [id, 0]));
  // Only hard edges are sure to have no cycle, so the passes are bounded.
  for (let pass = 0, moved = true; moved && pass < nodes.length; pass++) {
    moved = false;
    for (const { from, to, isSoft } of edges) {
      if (column.get(from) > column.get(to) || (isSoft && pass)) continue;
      column.set(from, column.get(to) + 1);
      moved = true;
    }
  }
  return column;
}

/** An edge gets a lane in each column that it passes, since behind a box it would seem to end there. */
function layOut(nodes, edges) {
  const [column, columns, lanes] = [columnsOf(nodes, edges), [], new Map()];
  const add = (index, height) => {
    const slot = { x: 2 + index * ACROSS, height, before: new Set() };
    (columns[index] ??= []).push(slot);
    return slot;
  };
  const boxes = new Map(nodes.map(({ id }) => [id, add(column.get(id), HEIGHT)]));
  const routes = edges.map(({ from, to, style }) => {
    const route = [boxes.get(to)];
    for (let index = column.get(to) + 1; index < column.get(from); index++) {
      const key = `${index} ${style} ${to}`;
      if (!lanes.has(key)) lanes.set(key, add(index, 0));
      route.push(lanes.get(key));
    }
    route.push(boxes.get(from));
    if (column.get(to) < column.get(from)) route.slice(1).forEach((slot, at) => slot.before.add(route[at]));
    return route;
  });
  let height = 0;
  columns.forEach((slots) => {
    // Fewer edges cross when each slot is in the order of those that lead to it.
    for (const slot of slots) slot.rank = [...slot.before].reduce((sum, { y }) => sum + y, 0) / (slot.before.size || 1);
    let top = MARGIN;
    for (const slot of slots.sort((a, b) => a.rank - b.rank)) {
      slot.y = slot.height ? top + HEIGHT / 2 : Math.max(top, slot.rank);
      top = slot.height ? top + HEIGHT + GAP : slot.y + LANE;
    }
    height = Math.max(height, top);
  });
  return { boxes, routes, size: { width: (columns.length - 1) * ACROSS + WIDTH + 6, height } };
}

/**
 * A node has an `id`, a `name`, a `detail`, a `tone` and an `href`, and may have a `mark`, `isChosen` and `onclick`.
 * An edge says that `from` needs `to`, and may have a `style`.
 */
export function graph(nodes, edges) {
  const { boxes, routes, size } = layOut(nodes, edges);
  const line = ({ isSoft, style }, index) => {
    const route = routes[index];
    const curves = route.slice(1).map(({ x, y, height }, at) => {
      const [x1, y1] = [route[at].x + WIDTH, route[at].y];
      return `${at ? "L" : "M"}${x1} ${y1}C${x1 + 30} ${y1} ${x - 32} ${y} ${height ? x - 2 : x} ${y}`;
    });
    return h("path.edge", { class: [isSoft && "soft", style], d: curves.join(""), "marker-end": "url(#arrow)" });
  };
  const box = ({ id, name, detail, tone, href, mark, isChosen, onclick }) => h("g", { key: id, transform: `translate(${boxes.get(id).x} ${boxes.get(id).y - HEIGHT / 2})` },
    h("a", { href, class: tone, onclick, "aria-current": isChosen && "true", "data-id": id },
      h("title", `${id}: ${detail}${mark ? `, ${mark}` : ""}`),
      h("rect", { width: WIDTH, height: HEIGHT, rx: 8 }),
      h("circle", { cx: 16, cy: 18, r: 4 }),
      h("text", { x: 28, y: 23 }, clip(name, 20)),
      h("text.detail", { x: 28, y: 40 }, clip(detail, 25)),
      mark && h("text.mark", { x: WIDTH - 12, y: 4 }, mark)));
  const arrow = h("marker", { id: "arrow", viewBox: "0 0 8 8", refX: 7, refY: 4, markerWidth: 6, markerHeight: 6, orient: "auto" }, h("path", { d: "M0 0L8 4L0 8z" }));
  // The keyboard goes through the boxes in the order in which they are read.
  const ordered = nodes.toSorted((a, b) => boxes.get(a.id).x - boxes.get(b.id).x || boxes.get(a.id).y - boxes.get(b.id).y);
  return h("div.graph", h("svg", size, h("defs", arrow), edges.map(line), h("g", ordered.map(box))));
}

/** Scrolls the graph, and not the page, until its chosen box is in the middle. */
export function showChosen() {
  const box = document.querySelector(".graph [aria-current]");
  if (!box) return;
  const frame = box.closest(".graph");
  const [inner, outer] = [box, frame].map((element) => element.getBoundingClientRect());
  frame.scrollBy(inner.x - outer.x - (outer.width - inner.width) / 2, inner.y - outer.y - (outer.height - inner.height) / 2);
}
