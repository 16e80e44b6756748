// Starting work: the parameters of a job or a workflow as a form, and a question before anything goes to many machines.

import { all, get, may, path, post } from "./api.js";
import { dialog, opens } from "./dialogs.js";
import { h } from "./dom.js";
import { pairs, placement, plural, readLabels } from "./format.js";
import { action, field, go, input, select } from "./parts.js";

/** How many machines a rollout would reach now, as far as this person can see. */
async function reach(spec) {
  const { machine, cluster, labels } = spec.placement ?? {};
  if (!may("get", "machines")) return `This runs on every machine that matches: ${placement(spec)}.`;
  const takes = ({ metadata: { name }, status }) => status.phase !== "Revoked" && (!machine || name === machine) && (spec.rollout.machines?.includes(name) ?? true)
    && (spec.handler ? status.worker?.handlers?.includes(spec.handler) : status.worker?.commands);
  const found = (await all("machines", { cluster, labelSelector: pairs(labels).join() })).filter(takes);
  const names = found.slice(0, 5).map(({ metadata }) => metadata.name).join(", ") + (found.length > 5 ? ", …" : "");
  const away = found.filter(({ spec, status }) => spec?.drained || status.worker?.state !== "Online").length;
  const hidden = may("get", "machines", "all") ? "" : " It also runs on any that match and that you cannot see.";
  return `This runs on ${plural(found.length, "machine")}${names && `: ${names}`}.${away ? ` ${away} of them cannot take it now.` : ""}${hidden}`;
}

/** The same for each step of a workflow that is a rollout, as far as this person can see the jobs that it names. */
async function reachOfSteps({ steps = [] }) {
  const texts = await Promise.all(steps.map(async (step) => {
    const spec = step.job ? may("get", "jobs") && (await get(path`jobs/${step.job}`).catch(() => null))?.spec : step;
    return spec?.rollout && h("p", h("strong", `Step ${step.name}: `), await reach(spec));
  }));
  return texts.filter(Boolean);
}

/** Goes to the new run, if this person may see it. */
export function follow({ metadata: { name, uid } }) {
  if (uid) return void go(["runs", name]);
  return { result: h("p", `Run ${name} was started. Your roles do not let you see it.`) };
}

/** For a dialog's `submit`. A rollout takes a second press, after its machines are shown; any change asks anew. */
function confirming() {
  let asked = null;
  return async (spec, start) => {
    const text = spec.rollout && (await reach(spec));
    const question = JSON.stringify([spec, text]);
    if (!text || question === asked) return follow(await start());
    asked = question;
    return { note: `${text} Press Run again to go on.` };
  };
}

function control(name, { type, choices, pattern, default: usual }) {
  const [options, value] = [choices?.map(String) ?? (type === "boolean" && ["false", "true"]), usual === undefined ? undefined : String(usual)];
  if (!options) return input(name, { value, placeholder: pattern, required: value !== "", type: type === "integer" && "number" });
  // Without a default, nothing is chosen for the person.
  return select(name, value === undefined ? ["", ...options] : options, value, { required: value === undefined }, "choose");
}

/** `start` is given the values of the parameters. `notes` are shown below them. */
export async function askToRun(title, spec, parameters, start, notes) {
  const mustFirst = ([, a], [, b]) => ("default" in a) - ("default" in b);
  const fields = Object.entries(parameters ?? {}).sort(mustFirst).map(([name, parameter]) => field(name, control(`parameter:${name}`, parameter), parameter.description));
  const values = (given) => Object.fromEntries(Object.keys(parameters ?? {}).map((name) => [name, given[`parameter:${name}`]]));
  dialog({
    title,
    content: [spec.description && h("p", spec.description), fields, spec.rollout && h("p", h("strong", await reach(spec))), notes],
    buttons: h("button.primary", "Run"),
    submit: async (given) => follow(await start(values(given))),
  });
}

export const startStored = (selector, kinds, { metadata: { name }, spec }) => action(selector, "Run now", async () => {
  const start = (parameters) => post(path`${kinds}/${name}/start`, { parameters });
  const notes = await reachOfSteps(spec);
  if (spec.parameters || spec.rollout || notes.length || !may("get", "runs", "all")) await askToRun(`Run ${name}`, spec, spec.parameters, start, notes);
  else follow(await start({}));
});

const WHERE = ["one machine", "every machine that matches"];

export const runScript = () => opens("button.primary", "Run a script", () => {
  const confirm = confirming();
  dialog({
    title: "Run a script",
    content: [
      field("Script", h("textarea", { name: "script", required: true, rows: 5, spellcheck: "false", placeholder: "uname -a" })),
      field("On", select("where", WHERE)),
      field("Machine", input("machine"), "Any, if this is left empty."),
      field("Labels", input("labels", { placeholder: "role=till" }), "Only machines that have all of these."),
      field("User", input("user"), "By default the first that the agent's --run-as names."),
    ],
    buttons: h("button.primary", "Run"),
    submit: async ({ script, where, machine, labels, user }) => {
      const spec = { script, user: user.trim() || undefined, placement: { machine: machine.trim() || undefined, labels: readLabels(labels) }, rollout: where === WHERE[1] ? {} : undefined };
      return confirm(spec, () => post("runs", { spec }));
    },
  });
});
