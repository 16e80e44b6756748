// A log's text as numbered rows. It is kept in blocks, and only the rows that are shown are ever taken apart.

const BLOCK = 65_536;
const WIDEST = 2000;
const ESCAPE = /\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|[ -/]*[0-~])?/g;
const STYLE = /\x1b\[([\d;]*)m/g;
const CONTROL = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const BASIC = ["black", "red", "green", "yellow", "blue", "magenta", "cyan", "white"];

function colour(index) {
  if (index < 16) return `var(--${BASIC[index % 8]})`;
  if (index > 231) return `rgb(${Array(3).fill((index - 232) * 10 + 8)})`;
  return `rgb(${[36, 6, 1].map((step) => Math.floor((index - 16) / step) % 6).map((level) => level && level * 40 + 55)})`;
}

function restyle(before, parameters) {
  let style = { ...before };
  for (const codes = parameters.split(";").map(Number); codes.length; ) {
    const code = codes.shift();
    const property = code % 60 >= 40 ? "background-color" : "color";
    if (code === 0) style = {};
    else if (code === 1 || code === 22) style["font-weight"] = code === 1 ? "bold" : "";
    else if (code === 3 || code === 23) style["font-style"] = code === 3 ? "italic" : "";
    else if (code === 4 || code === 24) style["text-decoration"] = code === 4 ? "underline" : "";
    else if (code === 38 || code === 48) style[property] = codes.shift() === 5 ? colour(codes.shift()) : `rgb(${codes.splice(0, 3)})`;
    else if (code === 39 || code === 49) style[property] = "";
    else if ((code >= 30 && code <= 47) || (code >= 90 && code <= 107)) style[property] = colour(code % 10);
  }
  return style;
}

function styleAfter(style, text) {
  const reset = text.lastIndexOf("\x1b[0m");
  for (const [, parameters] of text.slice(Math.max(reset, 0)).matchAll(STYLE)) style = restyle(style, parameters);
  return style;
}

/** A progress bar shows as it stood last. */
const lastDrawn = (row) => row.slice(row.replace(/\r+$/, "").lastIndexOf("\r") + 1);

const plain = (text) => text.replace(ESCAPE, "").replace(CONTROL, "");

export class Lines {
  /** Each has whole rows, but for the last, whose last row is still being written. */
  #blocks = [{ first: 0, rows: 0, text: "", style: {} }];
  #width = 0;

  get length() {
    const { first, rows } = this.#blocks.at(-1);
    return first + rows + (this.#width > 0);
  }

  append(text) {
    for (let from = 0; from < text.length; ) {
      const [block, pieces] = [this.#blocks.at(-1), []];
      let [at, start, newline] = [from, from, -1];
      while (at < text.length && (block.text.length + at - from < BLOCK || this.#width > 0)) {
        if (newline < at) newline = (text.indexOf("\n", at) + 1 || Infinity) - 1;
        const end = at + WIDEST - this.#width;
        if (Math.min(newline, end) >= text.length) {
          [this.#width, at] = [this.#width + text.length - at, text.length];
          break;
        }
        if (newline > end) pieces.push(text.slice(start, (start = end)), "\n");
        [at, this.#width] = [newline > end ? end : newline + 1, 0];
        block.rows++;
      }
      block.text += pieces.join("") + text.slice(start, (from = at));
      if (block.text.length >= BLOCK && this.#width === 0) {
        this.#blocks.push({ first: block.first + block.rows, rows: 0, text: "", style: styleAfter(block.style, block.text) });
      }
    }
  }

  /** Rows `from` up to `to`, each a list of `{text, style}`. */
  slice(from, to) {
    const found = [];
    for (const block of this.#blocks.filter(({ first, rows }) => first < to && first + rows >= from)) {
      const [rows, skipped] = [block.text.split("\n"), Math.max(from - block.first, 0)];
      if (!rows.at(-1)) rows.pop();
      let style = styleAfter(block.style, rows.slice(0, skipped).join());
      for (const row of rows.slice(skipped, to - block.first)) {
        const shown = lastDrawn(row);
        style = styleAfter(style, row.slice(0, row.length - shown.length));
        found.push(shown.split(STYLE).flatMap((part, index) => {
          if (index % 2) style = restyle(style, part);
          return index % 2 ? [] : [{ text: plain(part), style }];
        }));
      }
    }
    return found;
  }

  /** Gives the numbers of the rows that hold `needle`, which is in lower case, block by block from row `from`. */
  *find(needle, from) {
    for (const { first, rows, text } of this.#blocks) {
      if (first + rows < from) continue;
      const matches = plain(text).toLowerCase().includes(needle) ? text.split("\n") : [];
      yield matches.flatMap((row, index) => (first + index >= from && plain(lastDrawn(row)).toLowerCase().includes(needle) ? [first + index] : []));
    }
  }
}
