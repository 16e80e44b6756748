// Architectures: what depends on what, how the last tick went, and the plan that waits.

import { all, get, ifReadable, may, path, post, request } from "../api.js";
import { h } from "../dom.js";
import { create, edit } from "../editor.js";
import { graph } from "../graph.js";
import { action, badge, card, command, empty, facts, heading, href, link, muted, table, tone, when } from "../parts.js";

const BEATS = ["Observe", "Diff", "Classify", "Decide", "Act", "Attest", "Tick"];
const SIGNS = { create: "+", update: "~", replace: "±", delete: "−", forget: "✕", import: "←", move: "↷", output: "→" };
const RECEIPTS = 20;

const EXAMPLE = `metadata:
  name: motd
  cluster: local
spec:
  source:
    inline: |
      resource "file" "motd" {
        path    = "/tmp/motd"
        content = "hello\\n"
      }
`;

export const addressOf = ({ cluster, namespace, name }) => ["architectures", cluster, namespace, name];

const state = ({ status }) => [badge(status.phase), status.pendingPlan && [" ", badge("Waiting", "Needs approval")]];

/** With `around`, only what touches that one. */
function dependencies(architectures, all, around) {
  const id = (end, own = {}) => `${end.cluster || own.cluster}/${end.namespace || own.namespace}/${end.name}`;
  const edges = all
    .map(({ metadata, spec }) => ({ from: id(spec.from, metadata), to: id(spec.to, metadata), isSoft: spec.kind === "Influences" }))
    .filter(({ from, to }) => !around || [from, to].includes(id(around)));
  const phases = new Map(architectures.map(({ metadata, status }) => [id(metadata), status.phase]));
  const nodes = [...new Set(edges.flatMap(({ from, to }) => [to, from]))].map((id) => {
    const [cluster, namespace, name] = id.split("/");
    const phase = phases.get(id) ?? "not found";
    return { id, name, detail: `${cluster}, ${phase}`, tone: tone(phase), href: href(addressOf({ cluster, namespace, name })) };
  });
  return edges.length > 0 && card("Dependencies", graph(nodes, edges), muted("an arrow points to what waits; a dashed one only influences"));
}

const beat = ({ conditions }, name) => conditions?.find(({ type }) => type === `Beat.${name}`) ?? {};

export function architectures() {
  const load = () => Promise.all([all("architectures"), ifReadable("dependencies", () => all("dependencies"))]);
  const pulse = ({ status }) => h("span.results", BEATS.map((name) => h("span", { class: tone(beat(status, name).status), title: `${name}: ${beat(status, name).reason ?? "not yet"}` })));
  const view = ([architectures, edges]) => [
    heading({ title: "Architectures" }, may("apply", "architectures") && create("Architecture", EXAMPLE)),
    dependencies(architectures, edges),
    card("", table(architectures, {
      Architecture: ({ metadata }) => h("a", { href: href(addressOf(metadata)) }, metadata.name),
      Phase: state,
      Cluster: ({ metadata }) => [metadata.cluster, muted(` / ${metadata.namespace}`)],
      Beats: pulse,
      "Last tick": ({ status }) => when(status.lastTickAt),
      "Last applied": ({ status }) => when(status.lastAppliedAt),
    }, empty("No architectures yet", "Declare files, commands or OpenTofu resources, and Outrigger keeps them true.", command("outrigger apply -f architecture.yaml")))),
  ];
  return { title: "Architectures", kinds: ["Architecture", "Dependency"], load, view };
}

function diff({ changes = [] }) {
  const lines = (kind, sign, text) => text != null && h("div", { class: kind }, h("span.sign", sign), text);
  const attribute = ({ path, before, after }) => [h("div.path", path), lines("removed", "−", before), lines("added", "+", after)];
  return h("div.diff", changes.map(({ address, action, attributes = [] }) => h("section",
    h("header", badge(action, `${SIGNS[action]} ${action}`), h("code", address)),
    attributes.map(attribute))));
}

function plan(route, status) {
  const { pendingPlan, drift } = status;
  const isRejected = status.conditions?.some(({ type, reason }) => type === "Ready" && reason === "Rejected");
  const shown = pendingPlan ?? drift;
  if (!shown) return null;
  const decide = (selector, label) => action(selector, label, () => post(`${route}/${label.toLowerCase()}`, { plan: shown.id }));
  const counts = Object.entries(shown.counts).filter(([, number]) => number).map(([what, number]) => `${number} to ${what}`);
  return card(pendingPlan ? "The plan that waits" : isRejected ? "The plan that was rejected" : "Drift", [h("p.calm", shown.class && badge(shown.class), counts.join(", "), muted("plan ", h("code", shown.id))),
    shown.caution && h("p", badge("critical", "Caution"), " ", shown.caution), diff(shown)],
    (pendingPlan || isRejected) && may("approve", "architectures") && [pendingPlan && decide("button.danger", "Reject"), decide("button.primary", "Approve")]);
}

async function receipts(route, { receipts = 0 }) {
  const response = receipts > 0 && (await request("GET", `${route}/receipts`, { query: { after: Math.max(receipts - RECEIPTS, 0) } }));
  const lines = response ? (await response.text()).trim().split("\n") : [];
  return lines.map((line) => JSON.parse(line)).filter(({ outcome }) => outcome).reverse();
}

export function architecture(_, cluster, namespace, name) {
  const route = path`clusters/${cluster}/namespaces/${namespace}/architectures/${name}`;
  const load = async () => {
    const [one, edges] = await Promise.all([get(route), ifReadable("dependencies", () => all("dependencies"))]);
    return [one, edges, await receipts(route, one.status), edges.length ? await all("architectures") : []];
  };
  const step = (status) => (name) => {
    const { status: outcome, reason, message } = beat(status, name);
    return h("li", { class: tone(outcome) }, h("strong", name), h("span", reason ?? "not yet"), h("small.muted", message));
  };
  const view = ([one, edges, receipts, others]) => {
    const { spec, status } = one;
    const outputs = Object.entries(status.outputs ?? {}).map(([name, value]) => [name, h("code", JSON.stringify(value))]);
    return [
      heading({ title: name, up: "Architectures", state: state(one), about: status.reason },
        may("apply", "architectures") && [edit(route, one), action("button", "Reconcile now", () => post(`${route}/reconcile`))]),
      plan(route, status),
      card("", facts({
        Cluster: `${cluster} / ${namespace}`, Machine: link("machines", status.machine), Engine: spec.engine ?? "embedded",
        Commit: status.commit && h("code", status.commit.slice(0, 12)), Policy: spec.remediationPolicyRef,
        "Last tick": when(status.lastTickAt), "Last applied": when(status.lastAppliedAt),
      })),
      card("The last tick", h("ol.beats", BEATS.map(step(status)))),
      dependencies(others, edges, one.metadata),
      outputs.length > 0 && card("Outputs", facts(Object.fromEntries(outputs))),
      card("Receipts", table(receipts, {
        Number: ({ sequence }) => sequence,
        When: ({ time }) => when(time),
        Outcome: ({ outcome, reason }) => [badge(outcome), muted(" ", reason)],
        Class: (receipt) => receipt.class,
        Decision: ({ decision, approvedBy, rejectedBy }) => [decision, muted(approvedBy && `, approved by ${approvedBy}`, rejectedBy && `, rejected by ${rejectedBy}`)],
        Machine: ({ machine }) => link("machines", machine),
      }, empty("No receipts yet", "A tick that finds or changes something leaves a signed one.")), status.receipts > RECEIPTS && muted(`the latest ${RECEIPTS} of ${status.receipts}`)),
    ];
  };
  return { title: name, kinds: ["Architecture", "Dependency"], load, view };
}
