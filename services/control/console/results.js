// What runs have made: their outputs and their artifacts, a page at a time.

import { get, may, path, request } from "./api.js";
import { dialog, opens } from "./dialogs.js";
import { h, reload, save } from "./dom.js";
import { quote, size } from "./format.js";
import { action, card, command, muted, problem, table } from "./parts.js";

/** A download passes through the page's memory, since a plain link cannot carry the token. */
const LARGEST = 256 * 1024 ** 2;

/** One of several lists on a page. Its place is not in the address, so that turning it leaves a log as it is. */
export function paged() {
  let tokens = [];
  const turn = (label, to) => h("button", { key: label, type: "button", "aria-disabled": String(!to), onclick: () => to && [(tokens = to), reload()] }, label);
  return {
    /** A list that cannot be read does not take the rest of the page with it. */
    async load(route, query) {
      const trail = tokens;
      const page = await get(route, { ...query, pageToken: trail.at(-1) }).catch((error) => ({ items: [], error: ![403, 404].includes(error.status) && error }));
      return { ...page, trail };
    },
    footer: ({ trail, nextPageToken, error }) => [
      problem(error || null),
      (nextPageToken || trail.length > 0) && h("nav.pager", { key: "pager", "aria-label": "Pages" },
        muted(`Page ${trail.length + 1}`), turn("Previous page", trail.length > 0 && trail.slice(0, -1)), turn("Next page", nextPageToken && [...trail, nextPageToken])),
    ],
  };
}

const hasAny = (page) => Boolean(page && (page.items.length || page.trail.length || page.nextPageToken || page.error));

function fetching(run, { path: file, bytes, expired }) {
  if (expired) return muted("expired");
  if (!may("get", "artifacts")) return null;
  if (bytes <= LARGEST) {
    return action("button", "Download", async () => {
      const response = await request("GET", path`runs/${run}/artifacts/content`, { query: { path: file } });
      save(await response.blob(), file.split("/").at(-1));
    });
  }
  const line = `outrigger artifacts get --to . ${run} ${file.startsWith("-") ? "-- " : ""}${quote(file)}`;
  return opens("button", "Show the command", () => dialog({
    title: `Download ${file}`,
    content: [h("p", `At ${size(bytes)}, it is too large for this page to hold. This command writes it straight to disk.`), command(line)],
  }));
}

/** With `folder`, only those in it. */
export function artifactList(run, folder) {
  const list = paged();
  return {
    load: () => list.load(path`runs/${run}/artifacts`, { path: folder }),
    view: (page, title = "Artifacts") => hasAny(page) && card(title, [
      table(page.items.map((artifact) => ({ ...artifact, id: artifact.path })), {
        File: (artifact) => h("code", artifact.path),
        Size: ({ bytes }) => size(bytes),
        "SHA-256": ({ digest }) => h("code", { title: digest }, digest.slice(0, 12)),
        "": (artifact) => h("div.actions", fetching(run, artifact)),
      }),
      list.footer(page),
    ], !may("get", "artifacts") && muted("reading one takes a role that may get artifacts")),
  };
}

/** With `step`, only that one's. */
export function outputList(run, step) {
  const list = paged();
  const view = (page) => {
    const rows = page?.items.flatMap(({ part = "", values }) => Object.entries(values).map(([name, value]) => ({ id: `${part} ${name}`, part, name, value })));
    return hasAny(page && { ...page, items: rows }) && card("Outputs", [
      table(rows, {
        Output: ({ name }) => h("code", name),
        Of: rows.some(({ part }) => part) && (({ part }) => part),
        Value: ({ value }) => h("pre.value", value),
      }),
      list.footer(page),
    ]);
  };
  return { load: () => list.load(path`runs/${run}/outputs`, { step }), view };
}
