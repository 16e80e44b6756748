// Follows a log. Only the rows in sight are elements, so its size does not matter.

import { pause } from "./api.js";
import { draw, h, save } from "./dom.js";
import { count, plural } from "./format.js";
import { Lines } from "./log-lines.js";
import { input, problem } from "./parts.js";

const ROW = 20;
/** Browsers have a limit on an element's height. Past this one, a pixel of scrolling moves more than a pixel of text. */
const TALLEST = 8_000_000;

function marked(text, needle) {
  const at = needle ? text.toLowerCase().indexOf(needle) : -1;
  if (at < 0) return [text];
  return [text.slice(0, at), h("mark", text.slice(at, at + needle.length)), ...marked(text.slice(at + needle.length), needle)];
}

/** The sixteen colours are light, to be read on the dark screen. As a background, one needs dark text. */
const legible = (style) => (style["background-color"]?.startsWith("var") ? { ...style, color: "#10151a" } : style);

/** `source` is one of `log-sources.js`. */
export function logView(source) {
  const [element, lines, stopped] = [document.createElement("div"), new Lines(), new AbortController()];
  let [top, follows, isWhole, error, isDue, placed] = [0, true, false, null, false, 0];
  let search = { needle: "", rows: [], index: -1, upTo: 0 };

  const screen = () => element.querySelector(".screen");
  const inSight = () => Math.floor((screen()?.clientHeight || 400) / ROW);
  const lastTop = () => Math.max(lines.length - inSight(), 0);
  const range = () => screen().scrollHeight - screen().clientHeight;

  function onscroll({ target }) {
    if (target.scrollTop === placed) return;
    top = Math.round((lastTop() * target.scrollTop) / Math.max(range(), 1));
    [follows, placed] = [top >= lastTop(), target.scrollTop];
    show();
  }

  function place(row) {
    top = Math.min(Math.max(row, 0), lastTop());
    show();
    screen().scrollTop = (range() * top) / Math.max(lastTop(), 1);
    placed = screen().scrollTop;
  }

  function step(by) {
    if (!search.rows.length) return show();
    search.index = (Math.max(search.index, by < 0 ? 0 : -1) + by + search.rows.length) % search.rows.length;
    follows = false;
    place(search.rows[search.index] - (inSight() >> 1));
  }

  /** Goes on from where it was, and lets the page breathe meanwhile. */
  async function find() {
    const own = search;
    if (!own.needle || own.isBusy) return;
    own.isBusy = true;
    let rested = performance.now();
    for (const rows of lines.find(own.needle, own.upTo)) {
      for (const row of rows) if (row !== own.rows.at(-1)) own.rows.push(row);
      if (performance.now() - rested < 25) continue;
      await pause(0);
      if (own !== search) return;
      rested = performance.now();
    }
    Object.assign(own, { isBusy: false, upTo: Math.max(lines.length - 1, own.rows.at(-1) ?? 0) });
    if (own.index < 0) step(1);
    else show();
  }

  function oninput({ target }) {
    search = { needle: target.value.toLowerCase(), rows: [], index: -1, upTo: 0 };
    find();
    show();
  }

  const download = async () => save(await source.whole(), source.file);

  function show() {
    const { needle, rows, index, isBusy } = search;
    const found = isBusy ? "searching" : rows.length ? `${count(index + 1)} of ${count(rows.length)}` : "no match";
    const span = ({ text, style }) => text && h("span", { key: JSON.stringify(style), style: legible(style) }, marked(text, needle));
    const row = (spans, offset) => h("div.row", { class: rows[index] === top + offset && "current", "data-number": top + offset + 1 }, spans.map(span));
    const jump = (event) => event.key === "Enter" && step(event.shiftKey ? -1 : 1);
    draw(element, [
      h("div.log-tools", { key: "tools" },
        input("search", { type: "search", placeholder: "Search the log", "aria-label": "Search the log", oninput, onkeydown: (event) => void jump(event) }),
        h("button", { onclick: () => step(-1), "aria-label": "Previous match", hidden: !needle }, "↑"),
        h("button", { onclick: () => step(1), "aria-label": "Next match", hidden: !needle }, "↓"),
        h("span.found.muted", { role: "status" }, needle && found),
        h("span.size.muted", plural(lines.length, "line"), !isWhole && ", live"),
        h("button", { hidden: follows, onclick: () => [(follows = true), place(Infinity)] }, "To the end"),
        h("button", { onclick: () => download().catch((cause) => [(error = cause), show()]) }, "Download")),
      problem(error),
      h("div.screen", { key: "screen", tabindex: 0, role: "log", "aria-label": "Output", "aria-live": "off", onscroll },
        h("div.height", { style: { height: `${Math.min((lines.length + 1) * ROW, TALLEST)}px` } },
          h("div.sight", { style: { "--digits": String(lines.length).length } },
            lines.length ? lines.slice(top, top + inSight()).map(row) : h("div.row.silent", isWhole ? "It printed nothing." : "No output yet.")))),
    ]);
  }

  function showSoon() {
    if (isDue) return;
    isDue = true;
    setTimeout(() => {
      isDue = false;
      place(follows ? Infinity : top);
      find();
    }, 50);
  }

  async function read() {
    for (; !isWhole && !stopped.signal.aborted; showSoon()) {
      // A hidden tab holds no stream, since a browser has few connections to a host.
      while (document.hidden) await new Promise((resolve) => addEventListener("visibilitychange", resolve, { once: true }));
      const hidden = new AbortController();
      const signal = AbortSignal.any([stopped.signal, hidden.signal]);
      addEventListener("visibilitychange", () => hidden.abort(), { signal });
      try {
        for await (const text of source.rest(signal)) {
          if (text || error) showSoon();
          error = null;
          lines.append(text);
        }
        isWhole = true;
      } catch (cause) {
        if (signal.aborted) continue;
        error = cause.status ? cause : new Error("The log was cut off. It goes on when Outrigger can be reached.");
        showSoon();
        await pause(1000);
      }
    }
  }

  show();
  read();
  return { element, file: source.file, stop: () => stopped.abort() };
}
