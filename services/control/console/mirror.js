// What the clusters mirror, and how current their copies are.

import { all, ifReadable, may, session } from "./api.js";
import { h } from "./dom.js";
import { badge, muted, when } from "./parts.js";

/** As in `deployments.apps`. An operator reports these names, and they go into paths. */
export const isMirrored = (kind) => /^[a-z0-9-]+(\.[a-z0-9-]+)+$/.test(kind ?? "");

const namedByRoles = () => session.rights.filter(({ verb, on }) => verb === "get" && isMirrored(on)).map(({ on }) => on);

/** A right to every kind is listed only for Outrigger's own kinds, so one of those stands for it. */
const mayGetEveryKind = () => may("get", "objects");

export const maySearch = (kind) => mayGetEveryKind() || (kind ? may("get", kind) : namedByRoles().length > 0);

let known = null;

/** Every cluster that may be read, by name. Many take long to read, so they are kept: 1,000 for half a minute. */
export async function clustersByName() {
  const owner = JSON.stringify([session.token.id, session.rights]);
  if (known?.owner !== owner || Date.now() >= known.until) {
    const found = await ifReadable("clusters", () => all("clusters"));
    const keptMs = found.length > 100 ? Math.min(30 * found.length, 30_000) : 0;
    known = { owner, until: Date.now() + keptMs, clusters: new Map(found.map((one) => [one.metadata.name, one])) };
  }
  return known.clusters;
}

/** The kinds to search in these clusters, in order. */
export function kindsOf(clusters) {
  const reported = clusters.flatMap(({ status }) => status.kinds ?? []).map(({ name }) => name);
  return [...new Set([...reported, ...namedByRoles()])].filter((kind) => isMirrored(kind) && maySearch(kind)).sort();
}

const NOT_SYNCED = {
  Syncing: "its operator is still reading this kind",
  Forbidden: "its operator may not read this kind",
  NotServed: "the cluster does not serve this kind",
  Failed: "its operator fails to read this kind",
};

/** Why a cluster's copy of a kind may be out of date, or nothing if it is current. */
export function whyOld({ status }, kind) {
  if (status.phase === "Offline") return "the cluster is offline";
  const state = status.kinds?.find(({ name }) => name === kind)?.state;
  return state === "Synced" ? "" : NOT_SYNCED[state] ?? "its operator does not report this kind";
}

/** `cluster` is absent if it may not be read, and then its copy must not pass for current. */
export function freshness(cluster, kind) {
  if (!cluster) return h("span", { title: "Your roles do not show whether this cluster is in sync." }, badge("Unknown"));
  const why = whyOld(cluster, kind);
  if (!why) return badge("Current");
  const { phase, lastSyncedAt } = cluster.status;
  return h("span", { title: `This may have changed: ${why}.` }, badge("Old"), phase === "Offline" && lastSyncedAt && muted(" ", when(lastSyncedAt)));
}
