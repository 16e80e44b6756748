// Clusters: how each one's mirror is doing, and how to join or reach it.

import { all, get, ifReadable, items, may, mayOn, path } from "../api.js";
import { h } from "../dom.js";
import { create, edit } from "../editor.js";
import { count, plural, quote } from "../format.js";
import { isMirrored, maySearch } from "../mirror.js";
import { badge, card, command, empty, facts, field, filters, heading, href, input, labels, link, muted, pager, select, table, when } from "../parts.js";

const PAGE = 100;
const PHASES = ["", "Pending", "Syncing", "Ready", "Degraded", "Offline"];
const EXAMPLE = `metadata:
  name: berlin
spec:
  mirror:
    - {apiVersion: apps/v1, kind: Deployment}
    - {apiVersion: v1, kind: Pod}
`;

const machineCounts = async () => new Map((await ifReadable("machines", () => items("overview/fleet"))).map((counts) => [counts.cluster, counts]));

const machinesOf = (counts) => counts && [
  h("a", { href: href(["machines"], { cluster: counts.cluster }) }, `${count(counts.online)} online`),
  counts.offline > 0 && [" ", badge("Offline", `${count(counts.offline)} offline`)],
];

/** A cluster with no operator has no phase, and no kubectl to speak of. */
const phaseOf = ({ phase }) => (phase ? badge(phase) : muted("No operator"));
const kubectlOf = ({ phase, kubectl }) => (kubectl ? kubectl.groups.map((group) => h("span.label", group)) : phase && muted("Off"));

function someKinds({ mirror = [] }) {
  const names = mirror.map(({ kind }) => kind);
  return [names.slice(0, 3).join(", "), names.length > 3 && muted(` and ${names.length - 3} more`)];
}

/** The server does not narrow by phase. */
async function find({ name, phase, selector, pageToken }) {
  const query = { nameContains: name?.trim(), labelSelector: selector?.trim() };
  if (!phase) return get("clusters", { ...query, pageToken, limit: PAGE });
  const found = (await all("clusters", query)).filter(({ status }) => status.phase === phase);
  const from = Number(pageToken) || 0;
  return { items: found.slice(from, from + PAGE), nextPageToken: found.length > from + PAGE && String(from + PAGE) };
}

// Every operator reports often, so these pages are read by the clock and not at each change.
export function clusters(query) {
  const refused = (error) => {
    if ([400, 422].includes(error.status)) return { items: [], refusal: error.message };
    throw error;
  };
  const view = ([{ items, nextPageToken, refusal }, machines]) => [
    heading({ title: "Clusters" }, may("apply", "clusters") && create("Cluster", EXAMPLE)),
    filters(["clusters"], query,
      field("Name", input("name", { value: query.name, placeholder: "any part of it" })),
      field("Phase", select("phase", PHASES, query.phase)),
      field("Labels", input("selector", { value: query.selector, placeholder: "region=eu" }))),
    card("", table(items, {
      Cluster: ({ metadata }) => h("span.clipped", link("clusters", metadata.name)),
      Phase: ({ status }) => [phaseOf(status), status.reason && h("div.clipped.muted", { title: status.reason }, status.reason)],
      Synced: ({ status }) => when(status.lastSyncedAt),
      Operator: ({ status }) => status.operatorVersion,
      Machines: may("get", "machines") && (({ metadata }) => machinesOf(machines.get(metadata.name))),
      Mirrors: ({ spec }) => someKinds(spec),
      kubectl: ({ status }) => kubectlOf(status),
    }, Object.keys(query).length
      ? empty("No cluster matches", refusal ?? "Change the filters, or clear them.")
      : empty("No clusters yet", "A cluster is a site of machines, or a Kubernetes cluster whose objects an operator mirrors."))),
    pager(["clusters"], query, nextPageToken),
  ];
  return { title: "Clusters", every: query.phase ? 30_000 : 5000, load: () => Promise.all([find(query).catch(refused), machineCounts()]), view };
}

function kindsCard({ metadata, spec, status }) {
  const reported = ({ apiVersion, kind }) => status.kinds?.find((own) => own.apiVersion === apiVersion && own.kind === kind);
  const rows = (spec.mirror ?? []).map((source) => reported(source) ?? { ...source, state: "Pending" });
  const isOld = (state) => status.phase === "Offline" && state === "Synced";
  return card("Mirrored kinds", table(rows, {
    Kind: ({ kind, name }) => (isMirrored(name) && maySearch(name) ? h("a", { href: href(["kubernetes"], { kind: name, cluster: metadata.name }) }, kind) : kind),
    "API version": ({ apiVersion }) => apiVersion,
    State: ({ state, reason }) => [badge(isOld(state) ? "Old" : state), muted(" ", reason)],
    "Refused objects": ({ refused }) => refused && h("ul.refused", refused.map((why) => h("li", why))),
  }, empty("It mirrors nothing", "Its spec.mirror names the Kubernetes kinds of which its operator keeps a copy.")));
}

function kubectlCard(cluster) {
  const name = quote(cluster.metadata.name);
  return card("kubectl", h("div.how", mayOn("kubectl", "clusters", cluster) ? [
    h("p", "This makes a kubeconfig that holds no lasting credential. The cluster's own RBAC says what you may do there."),
    command(`outrigger kubeconfig ${name} > ${name}.kubeconfig\nkubectl --kubeconfig ${name}.kubeconfig auth whoami`),
  ] : h("p.muted", "Your roles do not give kubectl on this cluster.")));
}

/** An administrator runs these, so they hold nothing that an operator has reported. */
function operatorCard({ metadata, status }) {
  const manifests = (flags) => command(`outrigger operator manifests --cluster ${quote(metadata.name)}${flags} | kubectl apply -f -`);
  return card(status.operatorVersion ? "Operator" : "Join a Kubernetes cluster", h("div.how",
    status.operatorVersion
      ? [h("p", "After a change of the mirrored kinds, let the operator read them. Run this where kubectl is that cluster's administrator."), manifests(" --rbac-only")]
      : [h("p", "This installs the operator, which dials out. Run it where kubectl is that cluster's administrator."), manifests(" --image IMAGE")],
    !status.kubectl && [h("p", "To let people use kubectl through Outrigger, name the Kubernetes groups that they may be in."), manifests(" --image IMAGE --kubectl GROUP")]));
}

export function cluster(_, name) {
  const route = path`clusters/${name}`;
  const view = ([cluster, machines]) => {
    const { metadata, spec, status } = cluster;
    return [
      heading({ title: name, up: "Clusters", state: phaseOf(status), about: status.reason || spec.description },
        status.kinds?.length > 0 && maySearch() && h("a.button", { href: href(["kubernetes"], { cluster: name }) }, "Search its objects"),
        mayOn("apply", "clusters", cluster) && edit(route, cluster)),
      card("", facts({
        Description: status.reason && spec.description, "Last synced": when(status.lastSyncedAt), Operator: status.operatorVersion,
        Machines: machinesOf(machines.get(name)), Mirrors: plural(spec.mirror?.length ?? 0, "kind"),
        [status.kubectl ? "Groups for kubectl" : "kubectl"]: kubectlOf(status), Labels: labels(metadata.labels),
      })),
      kindsCard(cluster),
      status.kubectl && kubectlCard(cluster),
      may("apply", "tokens") && operatorCard(cluster),
    ];
  };
  return { title: name, every: 3000, load: () => Promise.all([get(route), machineCounts()]), view };
}
