// Machines, and adding one.

import { get, items, may, patch, path, post } from "../api.js";
import { confirmed, dialog, opens } from "../dialogs.js";
import { h } from "../dom.js";
import { edit } from "../editor.js";
import { quote, words } from "../format.js";
import { action, badge, card, command, empty, facts, field, filters, heading, href, input, labels, link, meter, muted, pager, table, when } from "../parts.js";
import { confirmRestore } from "./access.js";
import { runTable } from "./runs.js";

function label(pair) {
  const [, key, value] = pair.match(/^([^=]+)=(.*)$/) ?? [];
  if (!key) throw new Error(`Write the label ${pair} as KEY=VALUE.`);
  return [key, value];
}

export const addMachine = () => opens("button.primary", "Add a machine", () => dialog({
  title: "Add a machine",
  content: [
    field("Cluster", input("cluster", { required: true, placeholder: "berlin" }), "Any name for a group of machines, such as their site."),
    field("Labels", input("labels", { placeholder: "role=db, gpu=true" }), "Placements choose machines by these. A machine cannot give itself others."),
    field("Jobs run as", input("user"), "A user of the machine. Leave it empty for a new one that has no privileges."),
    field("Machines that may join", input("uses", { type: "number", min: 1, value: 1, required: true })),
  ],
  buttons: h("button.primary", "Make the command"),
  submit: async ({ cluster, labels, user, uses }) => {
    const { token, command: line } = await post("join-tokens", { cluster: cluster.trim(), labels: Object.fromEntries(words(labels).map(label)), uses: Number(uses) });
    const runAs = user.trim() && ` --run-as ${quote(user.trim())}`;
    if (line) {
      return { result: [h("p", "Paste this on the machine. It installs the agent, works for an hour, and is shown only now."), command(line + runAs)] };
    }
    return {
      result: [
        h("p", "Paste this on a machine that has outrigger installed. It works for an hour, and is shown only now."),
        command(`(umask 077; cat > join.txt) <<'END'\n${token}\nEND\noutrigger agent --dir ~/outrigger-agent --join-file join.txt${runAs}`),
        h("p.muted", "To keep it running under systemd, use outrigger agent install. After outrigger release add, this is one line that installs the agent too."),
      ],
    };
  },
}));

const state = ({ spec, status }) => [badge(status.phase), spec?.drained && [" ", badge("Drained")],
  status.held && [" ", badge("Held")], status.worker?.cloneSeenAt && [" ", badge("Refused", "Clone refused")]];

const slots = ({ status: { worker } }) => worker?.state === "Online" && meter(worker.runs ?? 0, worker.slots);

function drain({ metadata, spec, status }) {
  const drained = !spec?.drained;
  return status.phase !== "Revoked" && action("button", drained ? "Drain" : "Undrain", () => patch(path`machines/${metadata.name}`, { spec: { drained } }));
}

export function machines(query) {
  const { cluster, selector, pageToken } = query;
  const load = () => get("machines", { cluster, labelSelector: selector, pageToken, limit: 100 }).catch((error) => {
    if ([400, 422].includes(error.status)) return { items: [], refusal: error.message };
    throw error;
  });
  const view = ({ items, nextPageToken, refusal }) => [
    heading({ title: "Machines" }, may("apply", "join-tokens") && addMachine()),
    filters(["machines"], query, field("Cluster", input("cluster", { value: cluster })), field("Labels", input("selector", { value: selector, placeholder: "gpu=true" }))),
    card("", table(items, {
      Machine: ({ metadata }) => link("machines", metadata.name),
      State: state,
      Cluster: ({ status }) => status.cluster,
      Labels: ({ metadata }) => labels(metadata.labels),
      "Slots in use": slots,
      Since: ({ status }) => when(status.worker?.since ?? status.node?.since),
      "": may("apply", "machines") && ((machine) => h("div.actions", drain(machine))),
    }, Object.keys(query).length
      ? empty("No machine matches", refusal ?? "Change the filters, or clear them.")
      : empty("No machines yet", "A machine runs one agent, which dials out. An owner can add one here."))),
    pager(["machines"], query, nextPageToken),
  ];
  return { title: "Machines", kinds: ["Machine", "Run"], load, view };
}

export function machine(_, name) {
  const route = path`machines/${name}`;
  const load = () => Promise.all([get(route), items("runs", { machine: name, limit: 10 })]);
  const side = ({ state = "Offline", since }) => [badge(state), " ", muted(when(since))];
  const view = ([machine, runs]) => {
    const { metadata, spec, status } = machine;
    const { worker = {}, node = {} } = status;
    const served = (node.providers ?? []).map((provider) => h("div", link("providers", provider)));
    const troubles = Object.entries(node.troubles ?? {}).map(([provider, why]) => h("div", link("providers", provider), muted(`: ${why}`)));
    return [
      heading({ title: name, up: "Machines", state: state(machine), about: status.reason ?? spec?.description },
        may("apply", "tokens") && status.held && confirmRestore(),
        may("revoke", "machines") && status.phase !== "Revoked"
          && confirmed("Revoke", `Revoke ${name}?`, "Its streams end, and it is refused from now on. This cannot be undone.", () => post(`${route}/revoke`)),
        may("apply", "machines") && [edit(route, machine), drain(machine)]),
      card("", facts({
        Cluster: h("a", { href: href(["machines"], { cluster: status.cluster }) }, status.cluster),
        Worker: side(worker), Node: side(node), "Slots in use": slots(machine), Version: status.version,
        Runs: [worker.commands && "commands", ...(worker.handlers ?? [])].filter(Boolean).join(", "),
        Providers: served, Troubles: troubles, Labels: labels(metadata.labels),
      })),
      card("Recent runs", runTable(runs, empty("It has run nothing yet", "", command(`outrigger run --machine ${name} -- uname -a`))),
        runs.length > 0 && h("a", { href: href(["runs"], { machine: name }) }, "All of them")),
      node.events?.length > 0 && card("Node events", table(node.events.toReversed(), {
        Event: ({ type }) => badge(type),
        When: ({ at }) => when(at),
        Reason: ({ reason, error }) => [reason, error].filter(Boolean).join(": "),
      })),
    ];
  };
  return { title: name, kinds: ["Machine", "Run"], load, view };
}
