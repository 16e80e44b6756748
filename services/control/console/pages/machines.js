// Machines, and adding one.

import { all, get, ifReadable, items, may, patch, path, post } from "../api.js";
import { dialog, opens } from "../dialogs.js";
import { h } from "../dom.js";
import { plural, quote, readLabels, size, words } from "../format.js";
import { action, badge, card, command, empty, field, filters, heading, input, labels, link, meter, muted, onMachines, pager, table, when } from "../parts.js";

const PAGE = 100;

export const runAsField = () => field("Jobs run as", input("user"), "A user of the machine. Leave it empty for a new one that has no privileges.");

/** Makes a join token, and gives what to paste on the machine. */
export async function joinWith(request, user) {
  const { token, command: line } = await post("join-tokens", request);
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
}

export const addMachine = () => opens("button.primary", "Add a machine", () => dialog({
  title: "Add a machine",
  content: [
    field("Cluster", input("cluster", { required: true, placeholder: "berlin" }), "Any name for a group of machines, such as their site."),
    field("Labels", input("labels", { placeholder: "role=db, gpu=true" }), "Placements choose machines by these. A machine cannot give itself others."),
    runAsField(),
    field("Machines that may join", input("uses", { type: "number", min: 1, value: 1, required: true })),
  ],
  buttons: h("button.primary", "Make the command"),
  submit: async ({ cluster, labels, user, uses }) => joinWith({ cluster: cluster.trim(), labels: readLabels(labels), uses: Number(uses) }, user),
}));

export const state = ({ spec, status }) => [badge(status.phase), spec?.drained && [" ", badge("Drained")],
  status.held && [" ", badge("Held")], status.worker?.cloneSeenAt && [" ", badge("Refused", "Clone refused")]];

export const slots = ({ status: { worker } }) => worker?.state === "Online" && meter(worker.runs ?? 0, worker.slots);

export function drain({ metadata, spec, status }) {
  const drained = !spec?.drained;
  return status.phase !== "Revoked" && action("button", drained ? "Drain" : "Undrain", () => patch(path`machines/${metadata.name}`, { spec: { drained } }));
}

const system = ({ os, arch, cpus, memoryBytes, gpus }) => [h("div", os), muted([arch, plural(cpus, "CPU"), size(memoryBytes), gpus.length && plural(gpus.length, "GPU")].filter(Boolean).join(", "))];

function isFound(search, { metadata, spec, status: { version, facts } }) {
  const texts = [metadata.name, spec?.description, version, facts?.os, facts?.kernel, facts?.arch, facts?.addresses, facts?.gpus.map(({ name }) => name)];
  const text = texts.flat().join(" ").toLowerCase();
  return words(search.toLowerCase()).every((word) => text.includes(word));
}

async function find({ cluster, selector, search, pageToken }) {
  if (!search) return get("machines", { cluster, labelSelector: selector, pageToken, limit: PAGE });
  const found = (await all("machines", { cluster, labelSelector: selector })).filter((machine) => isFound(search, machine));
  const [from, to] = [Number(pageToken) || 0, (Number(pageToken) || 0) + PAGE];
  return { items: found.slice(from, to), nextPageToken: found.length > to && String(to) };
}

/** The latest, while it goes on or if it has failed. */
async function latestUpgrade() {
  const [last] = (await ifReadable("upgrades", () => items("upgrades"))).toSorted((a, b) => Date.parse(b.metadata.createdAt) - Date.parse(a.metadata.createdAt));
  return last && last.status.phase !== "Succeeded" && get(path`upgrades/${last.metadata.name}`);
}

function upgradeCard({ spec, status }) {
  const telling = (status.machines ?? []).filter(({ state }) => !["Upgraded", "Queued", "Skipped"].includes(state));
  return card(`Upgrade to ${spec.version}`, [
    h("p.calm", badge(status.phase), meter(status.upgraded, status.desired), muted(status.reason)),
    telling.length > 0 && onMachines(telling.slice(0, 10)),
  ]);
}

export function machines(query) {
  const { cluster, selector, search } = query;
  const refused = (error) => {
    if ([400, 422].includes(error.status)) return { items: [], refusal: error.message };
    throw error;
  };
  const view = ([{ items, nextPageToken, refusal }, upgrade]) => [
    heading({ title: "Machines" }, may("apply", "join-tokens") && addMachine()),
    upgrade && upgradeCard(upgrade),
    filters(["machines"], query,
      field("Search", input("search", { value: search, placeholder: "name, address, OS, GPU" })),
      field("Cluster", input("cluster", { value: cluster })),
      field("Labels", input("selector", { value: selector, placeholder: "gpu=true" }))),
    card("", table(items, {
      Machine: ({ metadata }) => link("machines", metadata.name),
      State: state,
      Cluster: ({ status }) => status.cluster,
      Labels: ({ metadata }) => labels(metadata.labels),
      System: ({ status }) => status.facts && system(status.facts),
      Version: ({ status }) => status.version,
      "Slots in use": slots,
      Since: ({ status }) => when(status.worker?.since ?? status.node?.since),
      "": may("apply", "machines") && ((machine) => h("div.actions", drain(machine))),
    }, Object.keys(query).length
      ? empty("No machine matches", refusal ?? "Change the filters, or clear them.")
      : empty("No machines yet", "A machine runs one agent, which dials out. An owner can add one here."))),
    pager(["machines"], query, nextPageToken),
  ];
  return { title: "Machines", kinds: ["Machine", "Run", "Upgrade"], load: () => Promise.all([find(query).catch(refused), latestUpgrade()]), view };
}
