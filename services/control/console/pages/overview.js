// What needs a person, and then how the fleet is doing.

import { all, get, ifReadable, items, may } from "../api.js";
import { bars } from "../charts.js";
import { h } from "../dom.js";
import { count, duration, plural } from "../format.js";
import { badge, card, empty, heading, href, meter, muted, table, when } from "../parts.js";
import { addressOf } from "./architectures.js";
import { addMachine } from "./machines.js";
import { APPROVAL } from "./runs.js";

const SPANS = { "1h": "hour", "24h": "24 hours", "7d": "7 days" };
const MOST = 8;

function attention({ fleet, history, architectures, providers, daemons, services, approvals }) {
  const item = (state, text, address, title, detail) => h("li", { key: `${text} ${address} ${title}` }, h("a", { href: address }, badge(state, text), h("strong", title), muted(detail)));
  const of = ({ metadata }) => [href(addressOf(metadata)), metadata.name];
  const unwell = architectures.filter(({ status }) => !status.pendingPlan && ["Failed", "Drifted"].includes(status.phase));
  return [
    services.filter(({ state }) => state !== "ready").map(({ name, state, reason }) => item("Failed", "Service", null, `${name} is ${state}`, reason)),
    approvals.filter(({ spec }) => spec.step?.approval).map(({ metadata, spec: { step } }) => item("Waiting", "Approval", href(["runs", step.run], { step: step.name }),
      `${step.workflow} / ${step.name}`, [when(metadata.createdAt), step.approval.message && `, ${step.approval.message}`])),
    architectures.filter(({ status }) => status.pendingPlan).map((one) => item("Waiting", "Approval", ...of(one), `a ${one.status.pendingPlan.class} plan waits in ${one.metadata.cluster}`)),
    fleet.filter(({ offline }) => offline).map(({ cluster, offline }) => item("Offline", "Offline", href(["machines"], { cluster }), plural(offline, "machine"), `in ${cluster}`)),
    unwell.map((one) => item(one.status.phase, one.status.phase, ...of(one), one.status.reason)),
    daemons.filter(({ status }) => status.phase === "Degraded").map(({ metadata, status }) => item("Degraded", "Degraded", href(["daemons", metadata.name]), metadata.name, status.reason)),
    providers.filter(({ status }) => status?.phase !== "Ready").map(({ metadata, status }) => item("Failed", "Not ready", href(["providers", metadata.name]), metadata.name, status?.reason)),
    history.failures.map(({ run, phase, reason, createdAt }) => item(phase, phase, href(["runs", run]), run, [when(createdAt), reason && `, ${reason}`])),
  ].flat();
}

function charts({ periods }) {
  const sum = (name) => periods.reduce((sum, period) => sum + period[name], 0);
  const worst = Math.max(...periods.map(({ p95WaitMs }) => p95WaitMs ?? -1));
  const chart = (title, figure, note, options) => card(title, [h("p.figure", h("strong", figure), muted(note)), bars(periods, options)]);
  return h("div.charts", { key: "charts" },
    chart("Runs", count(sum("runs")), `${count(sum("succeeded"))} succeeded`, {
      parts: ({ runs, succeeded, failed }) => [["good", succeeded], ["bad", failed], ["plain", runs - succeeded - failed]],
      tell: ({ runs, succeeded }) => `${plural(runs, "run")}, ${count(succeeded)} succeeded`,
      format: count,
    }),
    chart("Failures", count(sum("failed")), sum("runs") > 0 && `${+((100 * sum("failed")) / sum("runs")).toFixed(1)}% of runs`, {
      parts: ({ failed }) => [["bad", failed]],
      tell: ({ failed }) => `${count(failed)} failed`,
      format: count,
    }),
    chart("Queue wait", worst < 0 ? "–" : duration(worst), "the highest p95", {
      parts: ({ medianWaitMs, p95WaitMs }) => [["busy", medianWaitMs ?? 0], ["busy faint", p95WaitMs - medianWaitMs]],
      tell: ({ medianWaitMs, p95WaitMs }) => (p95WaitMs === null ? "nothing started" : `median ${duration(medianWaitMs)}, p95 ${duration(p95WaitMs)}`),
      format: duration,
    }));
}

export function overview(query) {
  const since = Object.hasOwn(SPANS, query.since) ? query.since : "24h";
  const load = async () => {
    const [fleet, history, architectures, providers, daemons, { services }, approvals] = await Promise.all([
      ifReadable("machines", () => items("overview/fleet")),
      ifReadable("runs", () => get("overview/runs", { since }), { periods: [], failures: [] }),
      ...["architectures", "providers", "daemons"].map((kind) => ifReadable(kind, () => all(kind))),
      get("/status"),
      ifReadable("runs", () => items("runs", { labelSelector: APPROVAL, phase: "Queued", limit: 100 })),
    ]);
    return { fleet, history, architectures, providers, daemons, services, approvals };
  };
  const view = (data) => {
    const needs = attention(data);
    const span = (name) => h("a", { href: href(["overview"], { since: name }), "aria-current": name === since && "true" }, name);
    return [
      heading({ title: "Overview", about: `The last ${SPANS[since]}` }, h("nav.tabs", { "aria-label": "Period" }, Object.keys(SPANS).map(span))),
      (needs.length > 0 || data.fleet.length > 0) && card("Needs a person", needs.length
        ? h("ul.attention", needs.slice(0, MOST), needs.length > MOST && h("li.more", muted(`and ${needs.length - MOST} more`)),
          needs.length > MOST && data.approvals.length > 0 && h("li.more", h("a", { href: href(["runs"], { selector: APPROVAL, phase: "Queued" }) }, "All steps that wait")),
          data.history.failures.length > 0 && h("li.more", h("a", { href: href(["runs"], { phase: "Failed" }) }, "All failed runs")))
        : h("p.calm", badge("Ready", "All is well"), muted("No plan or step waits, no machine is away, and no run has failed."))),
      may("get", "runs") && (data.fleet.length > 0 || data.history.periods.some(({ runs }) => runs)) && charts(data.history),
      may("get", "machines") && card("Machines by cluster", table(data.fleet, {
        Cluster: ({ cluster }) => h("a", { href: href(["machines"], { cluster }) }, cluster),
        Online: ({ online }) => count(online),
        Offline: ({ offline }) => (offline ? badge("Offline", count(offline)) : muted("0")),
        "Slots in use": ({ runs, slots }) => meter(runs, slots),
      }, empty("No machines yet", "A machine runs one agent, which dials out. It needs no open port.", may("apply", "join-tokens") && addMachine()))),
    ];
  };
  return { title: "Overview", kinds: ["Run", "Machine", "Architecture", "Provider", "Daemon"], every: 30_000, load, view };
}
