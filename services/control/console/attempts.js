// A run's attempts, and the log of the chosen one.

import { mayOn } from "./api.js";
import { h, redraw } from "./dom.js";
import { duration } from "./format.js";
import { ofAttempt } from "./log-sources.js";
import { logView } from "./log-view.js";
import { badge, card, empty, link, muted, tone } from "./parts.js";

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

/** It holds one log at a time, which lasts from one drawing to the next, until `leave`. */
export function attempts() {
  let [log, chosen, hasTimes, hasLeft] = [null, 0, false, false];
  const follow = (source) => {
    if (log?.file !== source.file && !hasLeft) {
      log?.stop();
      log = logView(source);
    }
    return log?.element;
  };
  /** `source` is told whether times are wanted. */
  const logCard = (title, source) => card(title, follow(source(hasTimes)), h("button", { "aria-pressed": String(hasTimes), onclick: () => [(hasTimes = !hasTimes), redraw()] }, "Times"));
  const view = (run) => {
    const [attempt, waits] = [chosen || run.status.attempts?.length, ["Queued", "Running"].includes(run.status.phase)];
    if (!attempt) return card("Log", empty(waits ? "It has not started" : "It never started", waits && "Its output shows here once a machine takes it."));
    return [
      card("Attempts", timeline(run, attempt, (number) => [(chosen = number), redraw()])),
      mayOn("logs", "runs", run) && logCard("Log", (times) => ofAttempt(run.metadata.name, attempt, times)),
    ];
  };
  return { follow, logCard, view, leave: () => [(hasLeft = true), log?.stop()] };
}
