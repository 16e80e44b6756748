// One run: its attempts and its log, or its rollout.

import { all, get, may, mayOn, path, post } from "../api.js";
import { confirmed } from "../dialogs.js";
import { h, redraw } from "../dom.js";
import { count, duration, isSession, pairs, placement, work } from "../format.js";
import { ofAttempt, ofRecording, ofRollout } from "../log-sources.js";
import { logView } from "../log-view.js";
import { action, badge, card, empty, facts, heading, href, labels, link, muted, tone, when } from "../parts.js";
import { askToRun, follow } from "../start.js";
import { JOB, PARENT, outcome, took } from "./runs.js";
import { endSession } from "./sessions.js";

function timeline({ metadata, status }, chosen, choose) {
  const at = (time) => (time ? Date.parse(time) : Date.now());
  const [start, end] = [at(metadata.createdAt), at(status.finishedAt)];
  const share = (ms) => `${Math.min((100 * ms) / Math.max(end - start, 1), 100)}%`;
  return h("ol.timeline", status.attempts.map(({ number, machine, phase, reason, exitCode, startedAt, finishedAt }) => h("li",
    h("button", { "aria-pressed": String(number === chosen), title: "Show its log", onclick: () => choose(number) }, `Attempt ${number}`),
    badge(phase),
    h("span.track", h("span", { class: tone(phase), style: { left: share(at(startedAt) - start), width: share(at(finishedAt) - at(startedAt)) } })),
    h("span.about", duration(at(finishedAt) - at(startedAt)), " on ", link("machines", machine), muted(reason ? `, ${reason}` : exitCode > 0 && `, exit code ${exitCode}`)))));
}

function rollout({ total, ...ended }, children) {
  const name = ({ spec, status, metadata }) => status.machine || spec.placement?.machine || metadata.name;
  const tile = (child) => h("a.tile", { key: child.metadata.uid, href: href(["runs", child.metadata.name]), class: tone(child.status.phase), title: child.status.reason },
    h("strong", name(child)), h("span", child.status.phase));
  const tally = Object.entries(ended).filter(([, number]) => number).map(([how, number]) => `${count(number)} ${how}`);
  return card("Rollout", h("div.tiles", children.toSorted((a, b) => name(a).localeCompare(name(b), "en", { numeric: true })).map(tile)),
    muted([`${count(total)} in all`, ...tally].join(", ")));
}

export function run(_, name) {
  const route = path`runs/${name}`;
  let [log, chosen, hasTimes, latest] = [null, 0, false, {}];
  const load = async () => {
    const run = await get(route);
    return { run, children: run.status.rollout && (await all("runs", { labelSelector: `${PARENT}=${name}` })) };
  };
  const retry = (label, failed, { spec }) => action("button", label, async () => {
    const start = () => post(`${route}/retry`, { failed });
    const machines = failed ? latest.children.filter(({ status }) => status.phase !== "Succeeded").map((child) => child.spec.placement.machine) : spec.rollout?.machines;
    if (spec.rollout) await askToRun(`${label}: ${name}`, { ...spec, rollout: { machines: machines?.length ? machines : undefined } }, {}, start);
    else follow(await start());
  });
  const times = () => h("button", { "aria-pressed": String(hasTimes), onclick: () => [(hasTimes = !hasTimes), redraw()] }, "Times");
  const view = ({ run, children }) => {
    latest = { run, children };
    const { metadata, spec, status } = run;
    const { [JOB]: job, [PARENT]: parent, ...own } = metadata.labels ?? {};
    const attempt = chosen || status.attempts?.length;
    const isRecorded = isSession(spec) && spec.input.kind === "terminal";
    const source = isSession(spec) ? isRecorded && may("get", "recordings") && ofRecording(name)
      : mayOn("logs", "runs", run) && (children ? ofRollout(name, () => latest, hasTimes) : attempt && ofAttempt(name, attempt, hasTimes));
    if (source && log?.file !== source.file) {
      log?.stop();
      log = logView(source);
    }
    const isOpen = ["Queued", "Running"].includes(status.phase);
    if (isSession(spec)) {
      return [
        heading({ title: name, up: "Sessions", state: badge(status.phase), about: status.reason }, isOpen && endSession(run)),
        card("", facts({
          Who: status.startedBy, Machine: link("machines", status.machine), User: spec.user, Kind: spec.input.kind,
          Began: when(metadata.createdAt), Lasted: took(status), "Exit code": status.exitCode,
        })),
        card("Recording", log?.element ?? (isRecorded
          ? empty("You may not read it", "That takes an owner, or a role that may get recordings.")
          : empty("It has none", "Only what a terminal shows is recorded. The audit log has its command."))),
      ];
    }
    return [
      heading({ title: name, up: "Runs", state: badge(outcome(status)), about: status.reason }, isOpen
        ? mayOn("cancel", "runs", run) && confirmed("Cancel run", `Cancel ${name}?`, "Its processes get SIGTERM, and SIGKILL ten seconds later.", () => post(`${route}/cancel`))
        : may("run", "machines") && [status.rollout && outcome(status) !== "Succeeded" && retry("Retry failed", true, run), retry("Retry", false, run)]),
      card("", [
        facts({
          Job: link("jobs", job), Rollout: link("runs", parent), Placement: placement(spec), Created: when(metadata.createdAt),
          "Started by": status.startedBy, Parameters: pairs(status.parameters).map((pair) => h("div", h("code", pair))),
          Overrides: status.overrides && h("code", JSON.stringify(status.overrides)), User: spec.user,
          Due: [when(status.scheduledAt), status.late && " (late)"], Took: took(status), "Exit code": status.exitCode,
          Stdout: status.stdout !== "Whole" && status.stdout, Labels: labels(own),
        }),
        h("pre.source", { tabindex: 0 }, work(spec)),
      ]),
      children ? rollout(status.rollout, children) : attempt > 0 && card("Attempts", timeline(run, attempt, (number) => [(chosen = number), redraw()])),
      log ? card(children ? "Output, as each machine ends" : "Log", log.element, times())
        : !children && !attempt && card("Log", empty(isOpen ? "It has not started" : "It never started", isOpen && "Its output shows here once a machine takes it.")),
    ];
  };
  return { title: name, kinds: ["Run"], load, view, leave: () => log?.stop() };
}
