// Programs that machines keep running.

import { all, call, get, may, patch, path } from "../api.js";
import { confirmed } from "../dialogs.js";
import { h, redraw } from "../dom.js";
import { create, edit } from "../editor.js";
import { placement, quote, work } from "../format.js";
import { ofDaemon } from "../log-sources.js";
import { logView } from "../log-view.js";
import { badge, card, empty, facts, go, heading, labels, link, meter, muted, onMachines, select, table } from "../parts.js";

const EXAMPLE = `metadata:
  name: files
spec:
  command: [python3, -m, http.server, --bind, 127.0.0.1, "8080"]
  placement:
    labels: {role: web}
  health:
    url: http://127.0.0.1:8080/
`;

export function daemons() {
  const view = (daemons) => [
    heading({ title: "Daemons" }, may("apply", "daemons") && create("Daemon", EXAMPLE)),
    card("", table(daemons, {
      Daemon: ({ metadata }) => link("daemons", metadata.name),
      Phase: ({ status }) => [badge(status.phase), muted(" ", status.reason)],
      Ready: ({ status }) => meter(status.ready, status.desired),
      Placement: ({ spec }) => placement(spec),
    }, empty("No daemons yet", "A daemon is a program that its machines keep running, also with no server in reach."))),
  ];
  return { title: "Daemons", kinds: ["Daemon"], load: () => all("daemons"), view };
}

export function daemon(_, name) {
  const route = path`daemons/${name}`;
  let [log, chosen] = [null, null];
  const remove = () => call("DELETE", route).then(() => go(["daemons"]));
  const restart = () => patch(route, { spec: { restartedAt: new Date().toISOString() } });
  const choose = ({ target }) => [(chosen = target.value), redraw()];
  const view = (daemon) => {
    const { metadata, spec, status } = daemon;
    const names = (status.machines ?? []).map(({ name }) => name);
    const machine = names.includes(chosen) ? chosen : names[0];
    const source = machine && ofDaemon(name, machine);
    if (log?.file !== source?.file) {
      log?.stop();
      log = source && logView(source);
    }
    return [
      heading({ title: name, up: "Daemons", state: badge(status.phase), about: status.reason }, may("apply", "daemons") && [
        confirmed("Delete", `Delete daemon ${name}?`, "Each machine stops it when it hears of that, and its logs are removed.", remove),
        confirmed("Restart", `Restart daemon ${name}?`, "Its machines take turns, as in an update.", restart),
        edit(route, daemon),
      ]),
      card("", [
        facts({
          Ready: meter(status.ready, status.desired), Placement: placement(spec),
          Health: spec.health && h("code", spec.health.url ?? spec.health.command.map(quote).join(" ")), Labels: labels(metadata.labels),
        }),
        h("pre.source", { tabindex: 0 }, work(spec)),
      ]),
      card("Machines", onMachines(status.machines, { Restarts: ({ restarts = 0 }) => restarts })),
      log && card("Log", log.element, select("machine", names, machine, { "aria-label": "Machine", onchange: choose })),
    ];
  };
  return { title: name, kinds: ["Daemon"], every: 5000, load: () => get(route), view, leave: () => log?.stop() };
}
