// One machine: what it is, how loaded it is, and what it has run.

import { call, get, ifReadable, items, may, path, post } from "../api.js";
import { confirmed, dialog, opens } from "../dialogs.js";
import { h } from "../dom.js";
import { edit } from "../editor.js";
import { size } from "../format.js";
import { badge, card, command, empty, facts, field, go, heading, href, input, labels, link, meter, muted, table, when } from "../parts.js";
import { confirmRestore } from "./access.js";
import { drain, joinWith, runAsField, slots, state } from "./machines.js";
import { FAILURES, runTable } from "./runs.js";

const rename = (name) => opens("button", "Rename", () => dialog({
  title: `Rename ${name}`,
  content: field("New name", input("name", { required: true, value: name })),
  buttons: h("button.primary", "Rename"),
  submit: async (given) => {
    await post(path`machines/${name}/rename`, { name: given.name.trim() });
    go(["machines", given.name.trim()]);
  },
}));

const replace = (name) => opens("button", "Re-image", () => dialog({
  title: `Re-image ${name}`,
  content: [h("p", "The agent that joins with this command takes this machine's name and labels. The old one is refused from then on."), runAsField()],
  buttons: h("button.primary", "Make the command"),
  submit: ({ user }) => joinWith({ replaces: name }, user),
}));

function actions(machine) {
  const { metadata: { name }, status } = machine;
  const [route, isRevoked] = [path`machines/${name}`, status.phase === "Revoked"];
  const remove = () => call("DELETE", route).then(() => go(["machines"]));
  return [
    may("apply", "tokens") && status.held && confirmRestore(),
    may("revoke", "machines") && (isRevoked
      ? confirmed("Delete", `Delete ${name}?`, "Its name is free again. Its runs stay.", remove)
      : [confirmed("Revoke", `Revoke ${name}?`, "Its streams end, and it is refused from now on. This cannot be undone.", () => post(`${route}/revoke`)), rename(name)]),
    may("apply", "join-tokens") && replace(name),
    may("apply", "machines") && [edit(route, machine), drain(machine)],
  ];
}

const room = (used, of) => meter(used, of, `${size(used)} of ${size(of)}`);

const percent = (number) => meter(number, 100, `${number}%`);

const system = ({ os, kernel, arch, cpus, memoryBytes, addresses, bootedAt }) => card("System", facts({
  OS: os, Kernel: kernel, Architecture: arch, CPUs: cpus, Memory: size(memoryBytes), Addresses: addresses.map((address) => h("div", address)), Booted: when(bootedAt),
}));

function load({ facts: own, usage }) {
  const gpus = own.gpus.map((gpu, index) => ({ ...gpu, ...usage.gpus[index], id: String(index) }));
  return card("Load", [
    facts({ CPU: percent(usage.cpuPercent), "Load average": usage.load.map((load) => load.toFixed(2)).join(", "), Memory: room(usage.memoryUsedBytes, own.memoryBytes) }),
    table(usage.disks, { Disk: ({ mount }) => h("code", mount), Used: ({ totalBytes, availableBytes }) => room(totalBytes - availableBytes, totalBytes) }),
    table(gpus, { GPU: ({ name }) => name, Busy: (gpu) => percent(gpu.percent ?? 0), Memory: ({ memoryUsedBytes = 0, memoryBytes }) => room(memoryUsedBytes, memoryBytes) }),
  ], muted("reported ", when(usage.at)));
}

export function machine(_, name) {
  const side = ({ state = "Offline", since }) => [badge(state), " ", muted(when(since))];
  const view = ([machine, runs]) => {
    const { metadata, spec, status } = machine;
    const { worker = {}, node = {} } = status;
    const served = (node.providers ?? []).map((provider) => h("div", link("providers", provider)));
    const troubles = Object.entries(node.troubles ?? {}).map(([provider, why]) => h("div", link("providers", provider), muted(`: ${why}`)));
    return [
      heading({ title: name, up: "Machines", state: state(machine), about: status.reason ?? spec?.description }, actions(machine)),
      card("", facts({
        Cluster: h("a", { href: href(["machines"], { cluster: status.cluster }) }, status.cluster),
        Worker: side(worker), Node: side(node), "Slots in use": slots(machine), Version: status.version,
        Runs: [worker.commands && "commands", ...(worker.handlers ?? [])].filter(Boolean).join(", "),
        Providers: served, Troubles: troubles, Labels: labels(metadata.labels),
      })),
      status.facts && [status.usage && load(status), system(status.facts)],
      may("get", "runs") && card("Recent runs", runTable(runs, empty("It has run nothing yet", "", command(`outrigger run --machine ${name} -- uname -a`))),
        runs.length > 0 && [h("a", { href: href(["runs"], { machine: name, phase: FAILURES }) }, "What failed"), h("a", { href: href(["runs"], { machine: name }) }, "All of them")]),
      node.events?.length > 0 && card("Node events", table(node.events.toReversed(), {
        Event: ({ type }) => badge(type),
        When: ({ at }) => when(at),
        Reason: ({ reason, error }) => [reason, error].filter(Boolean).join(": "),
      })),
    ];
  };
  const read = () => Promise.all([get(path`machines/${name}`), ifReadable("runs", () => items("runs", { machine: name, limit: 10 }))]);
  return { title: name, kinds: ["Machine", "Run"], every: 5000, load: read, view };
}
