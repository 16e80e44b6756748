// One run: its attempts and its log, its rollout or its steps, and what it has made.

import { all, get, may, mayOn, path, post } from "../api.js";
import { attempts } from "../attempts.js";
import { confirmed } from "../dialogs.js";
import { h } from "../dom.js";
import { isSession, pairs, placement, tally, work } from "../format.js";
import { ofRecording, ofRollout } from "../log-sources.js";
import { action, badge, card, empty, facts, heading, href, labels, link, muted, tone, when } from "../parts.js";
import { artifactList, outputList } from "../results.js";
import { askToRun, follow } from "../start.js";
import { question } from "../steps.js";
import { JOB, PARENT, isOpen, outcome, ownLabels, stateOf, took } from "./runs.js";
import { endSession } from "./sessions.js";
import { workflowRun } from "./workflow-run.js";

function rollout(progress, children) {
  const name = ({ spec, status, metadata }) => status.machine || spec.placement?.machine || metadata.name;
  const tile = (child) => h("a.tile", { key: child.metadata.uid, href: href(["runs", child.metadata.name]), class: tone(child.status.phase), title: child.status.reason },
    h("strong", name(child)), h("span", child.status.phase));
  return card("Rollout", h("div.tiles", children.toSorted((a, b) => name(a).localeCompare(name(b), "en", { numeric: true })).map(tile)),
    muted(tally(progress)));
}

export function run(query, name) {
  const route = path`runs/${name}`;
  const [log, steps, outputs, artifacts] = [attempts(), workflowRun(name, query), outputList(name), artifactList(name)];
  let latest = {};
  const load = async () => {
    const run = await get(route);
    const { spec, status } = run;
    if (spec.workflow) return { run, ofSteps: await steps.load(run) };
    const hasResults = !isSession(spec) && (status.rollout || status.attempts?.length > 0) && mayOn("logs", "runs", run);
    const [children, values, files] = await Promise.all([
      status.rollout && all("runs", { labelSelector: `${PARENT}=${name}` }),
      hasResults && spec.step ? outputs.load() : null,
      hasResults ? artifacts.load() : null,
    ]);
    return { run, children, values, files };
  };
  const retry = (label, failed, { spec }) => action("button", label, async () => {
    const start = () => post(`${route}/retry`, { failed });
    const machines = failed ? latest.children.filter(({ status }) => status.phase !== "Succeeded").map((child) => child.spec.placement.machine) : spec.rollout?.machines;
    if (spec.rollout) await askToRun(`${label}: ${name}`, { ...spec, rollout: { machines: machines?.length ? machines : undefined } }, {}, start);
    else follow(await start());
  });
  const view = ({ run, children, values, files, ofSteps }) => {
    if (ofSteps) return steps.view(run, ofSteps);
    latest = { run, children };
    const { metadata, spec, status } = run;
    const [{ [JOB]: job, [PARENT]: parent }, { step }] = [metadata.labels ?? {}, spec];
    if (isSession(spec)) {
      const isRecorded = spec.input.kind === "terminal";
      return [
        heading({ title: name, up: "Sessions", state: badge(status.phase), about: status.reason }, isOpen(run) && endSession(run)),
        card("", facts({
          Who: status.startedBy, Machine: link("machines", status.machine), User: spec.user, Kind: spec.input.kind,
          Began: when(metadata.createdAt), Lasted: took(status), "Exit code": status.exitCode,
        })),
        card("Recording", isRecorded && may("get", "recordings") ? log.follow(ofRecording(name)) : (isRecorded
          ? empty("You may not read it", "That takes an owner, or a role that may get recordings.")
          : empty("It has none", `Only what a terminal shows is recorded. ${spec.input.kind === "shell" ? "This shell had none, so its commands are not known." : "The audit log has its command."}`))),
      ];
    }
    return [
      heading({ title: name, up: "Runs", state: badge(stateOf(run)), about: status.reason }, isOpen(run)
        ? mayOn("cancel", "runs", run) && confirmed("Cancel run", `Cancel ${name}?`, step?.approval ? "Nobody can approve it after that." : "Its processes get SIGTERM, and SIGKILL ten seconds later.", () => post(`${route}/cancel`))
        : !step && may("run", "machines") && [status.rollout && outcome(status) !== "Succeeded" && retry("Retry failed", true, run), retry("Retry", false, run)]),
      card("", [
        facts({
          Workflow: link("workflows", step?.workflow), "Workflow's run": step && h("a", { href: href(["runs", step.run], { step: step.name }) }, step.run),
          Step: step && [step.name, muted(" ", step.part)],
          Job: link("jobs", job), Rollout: parent !== step?.run && link("runs", parent), Placement: !step?.approval && placement(spec), Created: when(metadata.createdAt),
          "Started by": status.startedBy, Parameters: pairs(status.parameters).map((pair) => h("div", h("code", pair))),
          Overrides: status.overrides && h("code", JSON.stringify(status.overrides)), User: spec.user,
          Due: [when(status.scheduledAt), status.late && " (late)"], Took: took(status), "Exit code": status.exitCode,
          Stdout: status.stdout !== "Whole" && status.stdout, Labels: labels(ownLabels(metadata)),
        }),
        stateOf(run) !== "Waiting" && h("pre.source", { tabindex: 0 }, work(spec)),
      ]),
      step?.approval ? isOpen(run) && question(run, step.name, step.approval)
        : children ? [rollout(status.rollout, children), mayOn("logs", "runs", run) && log.logCard("Output, as each machine ends", (times) => ofRollout(name, () => latest, times))]
          : log.view(run),
      outputs.view(values),
      artifacts.view(files),
    ];
  };
  return { title: name, kinds: ["Run"], load, view, leave: () => [log.leave(), steps.leave()] };
}
