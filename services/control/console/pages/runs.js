// The list of runs.

import { get, may, post } from "../api.js";
import { dialog, opens } from "../dialogs.js";
import { h } from "../dom.js";
import { duration, work } from "../format.js";
import { badge, card, command, empty, field, filters, go, heading, input, link, pager, select, table, when } from "../parts.js";

export const JOB = "outrigger.dev/job";
export const PARENT = "outrigger.dev/parent";
const PHASES = ["", "Queued", "Running", "Succeeded", "Failed", "Cancelled", "TimedOut", "Lost", "Skipped"];

export function took({ attempts, finishedAt }) {
  return attempts?.length > 0 && duration((finishedAt ? Date.parse(finishedAt) : Date.now()) - Date.parse(attempts[0].startedAt));
}

/** A rollout that skipped machines has not happened everywhere, so it is not shown as a success. */
export const outcome = ({ phase, rollout }) => (phase === "Succeeded" && rollout?.skipped > 0 ? "Partial" : phase);

export const runTable = (runs, otherwise) => table(runs, {
  Run: ({ metadata }) => link("runs", metadata.name),
  Phase: ({ status }) => badge(outcome(status)),
  What: ({ metadata, spec }) => link("jobs", metadata.labels?.[JOB]) ?? h("code.clipped", work(spec).slice(0, 200)),
  Machine: ({ status }) => (status.rollout ? `${status.rollout.total} in a rollout` : link("machines", status.machine)),
  When: ({ metadata, status }) => when(status.scheduledAt ?? metadata.createdAt),
  Took: ({ status }) => took(status),
}, otherwise);

const runScript = () => opens("button.primary", "Run a script", () => dialog({
  title: "Run a script",
  content: [
    field("Script", h("textarea", { name: "script", required: true, rows: 5, spellcheck: "false", placeholder: "uname -a" })),
    field("Machine", input("machine"), "Any, if this is left empty."),
  ],
  buttons: h("button.primary", "Run"),
  submit: async ({ script, machine }) => {
    const run = await post("runs", { spec: { script, ...(machine.trim() && { placement: { machine: machine.trim() } }) } });
    go(["runs", run.metadata.name]);
  },
}));

export function runs(query) {
  const { phase, machine, job, selector, pageToken } = query;
  const labelSelector = [job && `${JOB}=${job}`, selector].filter(Boolean).join();
  // The filters stay in sight when one of them is wrong.
  const load = () => get("runs", { phase, machine, labelSelector, pageToken, limit: 50 }).catch((error) => {
    if ([400, 422].includes(error.status)) return { items: [], refusal: error.message };
    throw error;
  });
  const view = ({ items, nextPageToken, refusal }) => [
    heading({ title: "Runs" }, may("run", "runs") && runScript()),
    filters(["runs"], query,
      field("Phase", select("phase", PHASES, phase)),
      field("Job", input("job", { value: job })),
      field("Machine", input("machine", { value: machine })),
      field("Labels", input("selector", { value: selector, placeholder: "team=web" }))),
    card("", runTable(items, Object.keys(query).length
      ? empty("No run matches", refusal ?? "Change the filters, or clear them.")
      : empty("No runs yet", "A run is one command on one of your machines.", command("outrigger run -- uname -a")))),
    pager(["runs"], query, nextPageToken),
  ];
  return { title: "Runs", kinds: ["Run"], load, view };
}
