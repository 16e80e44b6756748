// The list of runs.

import { get, may } from "../api.js";
import { h } from "../dom.js";
import { actor, days, duration, pairs, plural, work } from "../format.js";
import { badge, card, command, empty, field, filters, heading, input, link, muted, pager, select, table, when } from "../parts.js";
import { runScript } from "../start.js";

export const JOB = "outrigger.dev/job";
export const PARENT = "outrigger.dev/parent";
export const WORKFLOW = "outrigger.dev/workflow";
export const STEP = "outrigger.dev/step";
export const APPROVAL = "outrigger.dev/approval";
export const SSH = "outrigger.dev/ssh";
export const FAILURES = "Failed,TimedOut,Lost";
const PHASES = ["", FAILURES, "Queued", "Running", "Succeeded", "Failed", "Cancelled", "TimedOut", "Lost", "Skipped"];

export function took({ attempts, finishedAt }) {
  return attempts?.length > 0 && duration((finishedAt ? Date.parse(finishedAt) : Date.now()) - Date.parse(attempts[0].startedAt));
}

/** A rollout that skipped machines has not happened everywhere, so it is not shown as a success. */
export const outcome = ({ phase, rollout }) =>
  ["Succeeded", "Failed"].includes(phase) && rollout?.skipped > 0 && !rollout.failed && !rollout.cancelled ? "Partial" : phase;

export const isOpen = ({ status }) => ["Queued", "Running"].includes(status.phase);

/** A run that needs a person says so, whatever its phase. */
export const stateOf = (run) => (isOpen(run) && (run.spec.step?.approval || run.status.steps?.some(({ phase }) => phase === "Waiting")) ? "Waiting" : outcome(run.status));

/** A workflow's run has no attempts, so its time counts from when it was made. */
export const lasted = ({ metadata, spec, status }) => took(spec.workflow ? { ...status, attempts: [{ startedAt: metadata.createdAt }] } : status);

/** Those that a run's page does not show as links. */
export const ownLabels = ({ labels }) => Object.fromEntries(Object.entries(labels ?? {}).filter(([key]) => ![JOB, PARENT, WORKFLOW, STEP, APPROVAL].includes(key)));

function what({ metadata, spec }) {
  if (spec.workflow) return link("workflows", spec.workflow.name);
  if (spec.step) return [link("workflows", spec.step.workflow), ` / ${spec.step.name}`, muted(" ", spec.step.part)];
  return link("jobs", metadata.labels?.[JOB]) ?? h("code.clipped", work(spec).slice(0, 200));
}

const given = ({ parameters, overrides }) => [...pairs(parameters), ...Object.keys(overrides ?? {}).map((name) => `+${name}`)].join(" ");

export const runTable = (runs, otherwise) => table(runs, {
  Run: ({ metadata }) => link("runs", metadata.name),
  Phase: (run) => badge(stateOf(run)),
  What: (run) => [what(run), h("div.clipped", muted(given(run.status)))],
  "Started by": ({ status }) => actor(status.startedBy),
  Machine: ({ spec, status }) => (spec.workflow ? plural(spec.workflow.steps.length, "step") : status.rollout ? `${status.rollout.total} in a rollout` : link("machines", status.machine)),
  When: ({ metadata, status }) => when(status.scheduledAt ?? metadata.createdAt),
  Took: lasted,
}, otherwise);

export function runs(query) {
  const { phase, machine, job, selector, from, to, pageToken } = query;
  // A rollout stands for its children and a workflow for its steps, unless one machine's runs or certain labels are asked for.
  const labelSelector = selector || (!machine && `!${PARENT}`);
  // The filters stay in sight when one of them is wrong.
  const load = () => get("runs", { phase, machine, job, labelSelector, ...days(from, to), pageToken, limit: 50 }).catch((error) => {
    if ([400, 422].includes(error.status)) return { items: [], refusal: error.message };
    throw error;
  });
  const view = ({ items, nextPageToken, refusal }) => [
    heading({ title: "Runs" }, may("run", "machines") && runScript()),
    filters(["runs"], query,
      field("Phase", select("phase", PHASES, phase)),
      field("Job", input("job", { value: job })),
      field("Machine", input("machine", { value: machine })),
      field("From", input("from", { type: "date", value: from })),
      field("To", input("to", { type: "date", value: to })),
      field("Labels", input("selector", { value: selector, placeholder: "team=web" }))),
    card("", runTable(items, Object.keys(query).length
      ? empty("No run matches", refusal ?? "Change the filters, or clear them.")
      : empty("No runs yet", "A run is one command on one of your machines.", command("outrigger run -- uname -a")))),
    pager(["runs"], query, nextPageToken),
  ];
  return { title: "Runs", kinds: ["Run"], load, view };
}
