// A workflow's steps as a graph, and the question that an approval asks.

import { mayOn, path, post } from "./api.js";
import { dialog, opens } from "./dialogs.js";
import { h } from "./dom.js";
import { count, placement } from "./format.js";
import { graph } from "./graph.js";
import { card, field, muted, tone } from "./parts.js";

export const WHEN = { failure: "on failure", always: "always" };

export function nature(step) {
  if (step.approval) return "approval";
  if (step.forEach) return `for each ${step.forEach}`;
  return step.job ? `job ${step.job}` : placement(step);
}

function progress({ phase, items, kept }) {
  if (!items) return kept ? `${phase}, kept` : phase;
  const hasFailed = phase === "Failed" && items.failed > 0;
  return `${phase} ${count(hasFailed ? items.failed : items.succeeded)}/${count(items.total)}${kept ? ", kept" : ""}`;
}

/** `statusOf` gives a step's status, and `more` what else its box has. Without a status, a box says what the step is. */
export const stepNodes = (steps, statusOf, more) => steps.map((step) => {
  const status = statusOf(step.name);
  return { id: step.name, name: step.name, detail: status ? progress(status) : nature(step), tone: tone(status?.phase), mark: WHEN[step.when], ...more(step.name) };
});

export const stepGraph = (steps, nodes) => graph(nodes, steps.flatMap(({ name, needs = [], when }) => needs.map((to) => ({ from: name, to, style: WHEN[when] && when }))));

/** A plain click chooses in place, which keeps the page's scroll. The address is for a new tab. */
export const choosing = (choose) => (event) => {
  if (event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  choose();
};

/** A right on a workflow holds for a run by the name and the labels that the workflow had then. */
export const workflowOf = ({ spec }) => ({ metadata: spec.workflow ?? { name: spec.step.workflow } });

/** `run` is the workflow's run, or the approval's own. */
export function question(run, step, { message, timeout }) {
  const answer = (selector, label) => opens(selector, label, () => dialog({
    title: `${label} step ${step}?`,
    content: [message && h("p.message", message), field("Comment", h("textarea", { name: "comment", rows: 2 }), "It is kept with the run, beside your name. It may be left empty.")],
    buttons: h(selector, label),
    submit: ({ comment }) => post(path`runs/${run.metadata.name}/${label.toLowerCase()}`, { step: run.spec.workflow && step, comment: comment.trim() }),
  }));
  const mayAnswer = mayOn("approve", "runs", run) || mayOn("approve", "workflows", workflowOf(run));
  const notes = [timeout && `It waits for ${timeout} at most.`, !mayAnswer && "Your roles do not let you answer."].filter(Boolean).join(" ");
  return card(`Step ${step} waits for a person`, h("div.question.warn", h("p.message", message || "May the workflow go on?"), notes && muted(notes)),
    mayAnswer && [answer("button.danger", "Reject"), answer("button.primary", "Approve")]);
}
