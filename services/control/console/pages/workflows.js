// Workflows: their steps, their schedules and their runs.

import { get, ifReadable, items, may, path } from "../api.js";
import { h, redraw } from "../dom.js";
import { placement, work } from "../format.js";
import { card, empty, facts, href, labels, link } from "../parts.js";
import { WHEN, choosing, stepGraph, stepNodes } from "../steps.js";
import { PARENT, WORKFLOW, stateOf } from "./runs.js";
import { nextDue, recentRuns, schedule, storedHeading, storedList } from "./stored.js";

const EXAMPLE = `metadata:
  name: report
spec:
  steps:
    - name: measure
      script: df -h > "$OUTRIGGER_ARTIFACTS/disks.txt"
    - name: check
      needs: [measure]
      approval: {message: Print the report?, timeout: 24h}
    - name: print
      needs: [measure, check]
      script: cat "$OUTRIGGER_INPUTS/measure/disks.txt"
`;

const selector = (name) => `${WORKFLOW}=${name},!${PARENT}`;

const runsOf = (name) => items("runs", { labelSelector: selector(name), limit: 10 });

const result = (run) => ({ run: run.metadata.name, phase: stateOf(run), createdAt: run.metadata.createdAt });

export const workflows = (query) => storedList(query, {
  kind: "Workflow",
  example: EXAMPLE,
  // Each row's results take a request, so a page is shorter than one of jobs.
  pageSize: 20,
  recent: (names) => Promise.all(names.map(async (name) => [name, (await runsOf(name)).map(result)])),
  texts: ({ steps }) => steps.map(({ name, job }) => `${name} ${job ?? ""}`),
  hint: "name, description, step",
  columns: { Steps: ({ spec }) => spec.steps.length },
  none: () => empty("No workflows yet", "A workflow runs steps on several machines, each after those that it needs. It passes files between them, and can wait for a person."),
});

const stepCard = (step) => card(`Step ${step.name}`, [
  facts({
    About: step.description, Needs: step.needs?.join(", "), When: WHEN[step.when], Job: link("jobs", step.job), With: labels(step.with),
    "For each": step.forEach, "From outputs": labels(step.envFrom), Placement: !step.approval && !step.job && placement(step),
    Approval: step.approval && (step.approval.message || "It waits for a person."), Timeout: step.timeout ?? step.approval?.timeout, Attempts: step.retry?.attempts,
  }),
  !step.approval && !step.job && h("pre.source", { tabindex: 0 }, work(step)),
]);

export function workflow(query, name) {
  const route = path`workflows/${name}`;
  let chosen = query.step;
  const load = () => Promise.all([get(route), items(`${route}/due-times`), ifReadable("runs", () => runsOf(name))]);
  const view = ([one, due, runs]) => {
    const { metadata, spec } = one;
    const shown = spec.steps.find((step) => step.name === chosen) ?? spec.steps[0];
    const more = (step) => ({ href: href(["workflows", name], { step }), isChosen: step === shown.name, onclick: choosing(() => [(chosen = step), redraw()]) });
    return [
      storedHeading("Workflow", one),
      card("", facts({
        Schedule: schedule(spec), Parameters: Object.keys(spec.parameters ?? {}).join(", "), Timeout: spec.timeout, Concurrency: spec.concurrency?.key, Labels: labels(metadata.labels),
      })),
      card("Steps", stepGraph(spec.steps, stepNodes(spec.steps, () => null, more))),
      stepCard(shown),
      nextDue(due),
      may("get", "runs") && recentRuns(runs, { selector: selector(name) }),
    ];
  };
  return { title: name, kinds: ["Workflow", "Run"], load, view };
}
