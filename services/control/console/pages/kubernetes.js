// Search over what the clusters mirror, and one of those objects.

import { get, ifReadable, may, path, request } from "../api.js";
import { h, save } from "../dom.js";
import { clustersByName, freshness, isMirrored, kindsOf, maySearch, whyOld } from "../mirror.js";
import { card, empty, facts, field, filters, heading, href, input, labels, link, muted, pager, select, table, when } from "../parts.js";

const PAGE = 100;
/** A search of all kinds shows a few rows of each, and goes on to further kinds on its next page. */
const [ROWS_OF_EACH, KINDS_AT_ONCE, KINDS_SHOWN, KINDS_ASKED] = [10, 4, 8, 64];
const LONGEST_CELL = 200;

const addressOf = ({ kind, metadata: { cluster, namespace, name } }) => href(["kubernetes", cluster, kind, namespace, name].filter(Boolean));

async function pageOf(kind, { name, cluster, namespace, selector }, paging) {
  const query = { nameContains: name?.trim(), cluster: cluster?.trim(), namespace: namespace?.trim(), labelSelector: selector?.trim() };
  return { kind, ...(await get(path`${kind}`, { ...query, ...paging, table: true })) };
}

/** The `pageToken` of such a search is the last kind of the page before. */
async function searchAll(kinds, query) {
  const skipped = (error) => {
    if ([403, 404].includes(error.status)) return { items: [] };
    throw error;
  };
  const left = kinds.filter((kind) => kind > (query.pageToken ?? ""));
  const found = [];
  let asked = 0;
  while (asked < Math.min(left.length, KINDS_ASKED) && found.length < KINDS_SHOWN) {
    const some = left.slice(asked, asked + KINDS_AT_ONCE);
    const pages = await Promise.all(some.map((kind) => pageOf(kind, query, { limit: ROWS_OF_EACH }).catch(skipped)));
    found.push(...pages.filter(({ items }) => items.length));
    asked += some.length;
  }
  return { found, next: asked < left.length && left[asked - 1] };
}

async function searchOne(query) {
  const page = await pageOf(query.kind, query, { limit: PAGE, pageToken: query.pageToken });
  return { found: page.items.length ? [{ ...page, nextPageToken: null }] : [], next: page.nextPageToken };
}

/** A cell may be any JSON, and an object must not pass for the description of an element. */
function cellText(cell) {
  const text = typeof cell === "string" ? cell : cell == null ? "" : JSON.stringify(cell);
  return text.length > LONGEST_CELL ? `${text.slice(0, LONGEST_CELL)}…` : text;
}

function kindCard({ kind, items, table: { columns, rows }, nextPageToken }, clusters, query) {
  const found = items.map((item, index) => ({ id: addressOf(item), item, cells: rows[index], cluster: clusters.get(item.metadata.cluster) }));
  const isOld = ({ item, cluster }) => Boolean(cluster && whyOld(cluster, item.kind));
  // The space keeps a custom column, whatever its name, apart from ours and in its place.
  const own = columns.flatMap(({ name, priority }, index) => (priority > 0 && !query.wide ? []
    : [[`${name} `, (row) => h(cellText(row.cells[index]).length > 40 ? "span.prose" : "span", { class: isOld(row) && "old" }, cellText(row.cells[index]))]]));
  return h("div.objects", { key: kind }, card(kind, table(found, {
    Name: ({ id, item }) => h("a", { href: id }, item.metadata.name),
    Cluster: ({ item, cluster }) => (cluster ? link("clusters", item.metadata.cluster) : item.metadata.cluster),
    Mirror: ({ item, cluster }) => freshness(cluster, item.kind),
    Namespace: items.some(({ metadata }) => metadata.namespace) && (({ item }) => item.metadata.namespace),
    ...Object.fromEntries(own),
    Labels: query.wide && (({ item }) => labels(item.metadata.labels)),
  }), nextPageToken && h("a.button", { href: href(["kubernetes"], { ...query, kind, pageToken: "" }) }, "More")));
}

export function search(query) {
  const load = async () => {
    const clusters = await clustersByName();
    const chosen = clusters.get(query.cluster?.trim());
    const kinds = kindsOf(chosen ? [chosen] : [...clusters.values()]);
    // The filters stay in sight when one of them is wrong.
    const result = await (query.kind ? searchOne(query) : searchAll(kinds, query)).catch((error) => {
      if ([400, 403, 404, 422].includes(error.status)) return { found: [], refusal: error.message };
      throw error;
    });
    return { clusters, kinds, ...result };
  };
  const nothing = ({ kinds, next, refusal }) => {
    if (next) return empty("Nothing matches so far", "The next page searches further kinds.");
    if (refusal || kinds.length || Object.keys(query).length) return empty("No object matches", refusal ?? "Change the filters, or clear them.");
    if (!may("get", "clusters")) return empty("Name a kind", "Your roles do not show the clusters, which say what is mirrored.");
    return empty("Nothing is mirrored yet", "A cluster's operator keeps a copy of the kinds that the cluster names.", h("a.button", { href: href(["clusters"]) }, "See the clusters"));
  };
  const kindField = (kinds) => (kinds.length
    ? select("kind", [...new Set(["", ...kinds, query.kind ?? ""])], query.kind ?? "", {}, "all")
    : input("kind", { value: query.kind, placeholder: "deployments.apps" }));
  const view = (data) => [
    heading({ title: "Kubernetes", about: "The objects that the clusters mirror." }),
    filters(["kubernetes"], query,
      field("Name", input("name", { value: query.name, placeholder: "any part of it" })),
      field("Kind", kindField(data.kinds)),
      field("Cluster", input("cluster", { value: query.cluster })),
      field("Namespace", input("namespace", { value: query.namespace })),
      field("Labels", input("selector", { value: query.selector, placeholder: "app=web" })),
      field("Columns", select("wide", ["", "wide"], query.wide ?? "", {}, "usual"))),
    data.found.length ? data.found.map((page) => kindCard(page, data.clusters, query)) : card("", nothing(data)),
    pager(["kubernetes"], query, data.next),
  ];
  return { title: "Kubernetes", every: 15_000, load, view };
}

/** The object as its cluster has it. Its numbers keep their digits, where the browser can do that. */
function original(json) {
  const exact = (_, value, context) => (typeof value === "number" && JSON.rawJSON ? JSON.rawJSON(context.source) : value);
  const { kubernetes, spec, status } = JSON.parse(json, exact);
  const parts = Object.entries({ spec, status }).filter(([, part]) => JSON.stringify(part) !== "{}");
  return JSON.stringify({ ...kubernetes, ...Object.fromEntries(parts) }, null, 2);
}

export function mirroredObject(_, clusterName, kind, ...rest) {
  const [name, namespace] = rest.toReversed();
  const route = namespace ? path`clusters/${clusterName}/namespaces/${namespace}/${kind}/${name}` : path`clusters/${clusterName}/${kind}/${name}`;
  const unseen = (error) => {
    if (![403, 404].includes(error.status)) throw error;
  };
  const load = async () => {
    if (!name || !isMirrored(kind) || !maySearch(kind)) throw { status: 404, message: "There is no such page, or your roles do not give it." };
    const [json, cluster] = await Promise.all([
      request("GET", route).then((reply) => reply.text()),
      ifReadable("clusters", () => get(path`clusters/${clusterName}`).catch(unseen), null),
    ]);
    return { object: JSON.parse(json), text: original(json), cluster };
  };
  const view = ({ object: { kind, metadata, status }, text, cluster }) => {
    const why = cluster && whyOld(cluster, kind);
    return [
      heading({ title: name, up: "Kubernetes", state: freshness(cluster, kind), about: why && `This may have changed: ${why}.` }),
      card("", facts({
        Kind: h("a", { href: href(["kubernetes"], { kind }) }, kind), Cluster: cluster ? link("clusters", clusterName) : clusterName,
        Namespace: metadata.namespace, Created: when(metadata.createdAt), Labels: labels(metadata.labels),
      })),
      card("Object", h("pre.source.whole", { tabindex: 0 }, text),
        status?.stub === true && muted("Only its metadata is mirrored."),
        h("button", { type: "button", onclick: () => save(new Blob([text]), `${name}.json`) }, "Download")),
    ];
  };
  return { title: name ?? "Not found", every: 5000, load, view };
}
