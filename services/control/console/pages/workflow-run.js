// A workflow's run: its graph, the questions that wait, and one step in full.

import { get, mayOn, path, post } from "../api.js";
import { attempts } from "../attempts.js";
import { confirmed } from "../dialogs.js";
import { h, redraw, reload } from "../dom.js";
import { count, pairs, placement, tally, work } from "../format.js";
import { showChosen } from "../graph.js";
import { action, badge, card, empty, facts, heading, href, labels, link, muted, table, when } from "../parts.js";
import { artifactList, outputList, paged } from "../results.js";
import { follow } from "../start.js";
import { WHEN, choosing, question, stepGraph, stepNodes, workflowOf } from "../steps.js";
import { FAILURES, PARENT, STEP, isOpen, lasted, ownLabels, stateOf, took } from "./runs.js";

const WRONG = [...FAILURES.split(","), "Cancelled"];
/** With more steps than this, the graph may not fit, so tiles are offered too. */
const FEW = 6;

const statusOf = ({ status }, step) => status.steps?.find(({ name }) => name === step) ?? { name: step, phase: "Pending" };

/** The step that a person most likely came for. */
function mostTelling({ spec, status: { steps = [] } }) {
  const found = [["Waiting"], WRONG, ["Running", "Queued"]].map((phases) => steps.find(({ phase }) => phases.includes(phase))).find(Boolean);
  return (found ?? spec.workflow.steps[0]).name;
}

/** One step of the run `name`. */
function stepPane(name, step) {
  const [log, outputs, artifacts] = [attempts(), outputList(name, step.name), artifactList(name, step.name)];
  let [parts, onlyFailed] = [paged(), false];
  const load = async (run) => {
    const status = statusOf(run, step.name);
    const own = status.run && (await get(path`runs/${status.run}`).catch((error) => {
      if (![403, 404].includes(error.status)) throw error;
    }));
    const labelSelector = status.items ? `${PARENT}=${name},${STEP}=${step.name}` : own?.spec.rollout && `${PARENT}=${status.run}`;
    const hasResults = !step.approval && status.phase !== "Pending" && mayOn("logs", "runs", run);
    const [runs, values, files] = await Promise.all([
      labelSelector && parts.load("runs", { labelSelector, phase: onlyFailed && FAILURES, limit: 20 }),
      hasResults ? outputs.load() : null,
      hasResults ? artifacts.load() : null,
    ]);
    return { own, runs, values, files };
  };
  const narrow = () => [([parts, onlyFailed] = [paged(), !onlyFailed]), reload()];
  const runsCard = (page, earlier) => card("Its runs", [
    table(page.items, {
      Run: ({ metadata }) => link("runs", metadata.name),
      Item: step.forEach && (({ spec }) => spec.step?.part),
      Phase: ({ status }) => [badge(status.phase), muted(" ", status.reason)],
      Machine: ({ spec, status }) => link("machines", status.machine || spec.placement?.machine),
      Took: ({ status }) => took(status),
    }, empty(onlyFailed ? "None has failed" : "It has none here", earlier && ["Those that were kept belong to ", link("runs", earlier), "."])),
    parts.footer(page),
  ], h("button", { "aria-pressed": String(onlyFailed), onclick: narrow }, "Only failed"));
  const view = (run, { own, runs, values, files }) => {
    const [status, { jobs, resumes }] = [statusOf(run, step.name), run.spec.workflow];
    const [spec, progress] = [jobs?.[step.job]?.spec ?? step, status.items ?? own?.status.rollout];
    const reason = status.reason || own?.status.reason;
    return [
      card(`Step ${step.name}`, [
        h("p.calm.reason", badge(status.phase), reason && h("span.message", reason), status.kept && muted("kept from ", link("runs", resumes) ?? "an earlier run")),
        facts({
          About: step.description, Run: own ? link("runs", status.run) : status.run && [status.run, muted(" (deleted, or hidden from you)")],
          Needs: step.needs?.join(", "), When: WHEN[step.when], Job: link("jobs", step.job), "For each": step.forEach,
          Placement: !step.approval && placement(spec), [status.items ? "Items" : "Machines"]: progress && tally(progress),
          "Exit code": own?.status.exitCode,
        }),
        step.approval ? status.phase !== "Waiting" && step.approval.message && h("p.source.message", step.approval.message) : h("pre.source", { tabindex: 0 }, work(spec)),
      ]),
      runs ? runsCard(runs, status.kept && resumes) : own && !own.spec.rollout && !step.approval && log.view(own),
      outputs.view(values),
      artifacts.view(files),
    ];
  };
  return { name: step.name, load, view, leave: log.leave };
}

export function workflowRun(name, query) {
  const [route, everything] = [path`runs/${name}`, artifactList(name)];
  let [chosen, pane, isCompact, isPlaced] = [query.step, null, false, false];
  const load = async (run) => {
    const find = (wanted) => run.spec.workflow.steps.find((step) => step.name === wanted);
    // The choice then stays, so that a log is not taken away from its reader.
    if (!find(chosen)) chosen = mostTelling(run);
    const own = pane?.name === chosen ? pane : stepPane(name, find(chosen));
    const [detail, files] = await Promise.all([own.load(run), mayOn("logs", "runs", run) ? everything.load() : null]);
    if (own !== pane) pane?.leave();
    pane = own;
    return { shown: own, detail, files };
  };
  const choose = (step) => {
    chosen = step;
    history.replaceState(null, "", href(["runs", name], { step }));
    redraw();
    reload();
  };
  const retry = (selector, label, failed) => action(selector, label, async () => follow(await post(`${route}/retry`, { failed })));
  const actions = (run) => (isOpen(run)
    ? mayOn("cancel", "runs", run) && confirmed("Cancel run", `Cancel ${name}?`, "The steps that are under way are cancelled. Those with when: always still run.", () => post(`${route}/cancel`))
    : mayOn("start", "workflows", workflowOf(run)) && [retry("button", "Retry", false), WRONG.includes(run.status.phase) && retry("button.primary", "Retry from the failed step", true)]);
  const tile = ({ name, detail, tone, href, isChosen, onclick }) => h("a.tile", { key: name, href, onclick, class: tone, "aria-current": isChosen && "true" }, h("strong", name), h("span", detail));
  const view = (run, { shown, detail, files }) => {
    const { metadata, spec: { workflow, timeout }, status } = run;
    const nodes = stepNodes(workflow.steps, (step) => statusOf(run, step), (step) => ({ href: href(["runs", name], { step }), isChosen: step === chosen, onclick: choosing(() => choose(step)) }));
    const phases = [...Map.groupBy(workflow.steps, (step) => statusOf(run, step.name).phase)].map(([phase, all]) => badge(phase, `${count(all.length)} ${phase}`));
    const hasOthers = files && (files.nextPageToken || files.trail.length > 0 || files.items.some((file) => !file.path.startsWith(`${shown.name}/`)));
    if (!isPlaced && shown === pane) {
      isPlaced = true;
      queueMicrotask(showChosen);
    }
    return [
      heading({ title: name, up: "Runs", state: badge(stateOf(run)), about: status.reason }, actions(run)),
      card("", facts({
        Workflow: link("workflows", workflow.name), "Retry of": link("runs", workflow.resumes), Created: when(metadata.createdAt), "Started by": status.startedBy,
        Parameters: pairs(status.parameters).map((pair) => h("div", h("code", pair))), Due: [when(status.scheduledAt), status.late && " (late)"],
        Took: lasted(run), Timeout: timeout, Labels: labels(ownLabels(metadata)),
      })),
      card("Steps", isCompact ? h("div.tiles", nodes.map(tile)) : stepGraph(workflow.steps, nodes), phases,
        nodes.length > FEW && h("button", { key: "compact", "aria-pressed": String(isCompact), onclick: () => [(isCompact = !isCompact), redraw(), showChosen()] }, "Compact")),
      workflow.steps.filter((step) => step.approval && statusOf(run, step.name).phase === "Waiting").map((step) => question(run, step.name, step.approval)),
      // After a change of address the data is the last page's, whose log has been stopped.
      shown === pane && shown.view(run, detail),
      hasOthers && everything.view(files, "Artifacts of all steps"),
    ];
  };
  return { load, view, leave: () => pane?.leave() };
}
