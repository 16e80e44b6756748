// Who is told of what.

import { all, call, mayEverywhere, path, post } from "../api.js";
import { confirmed, dialog, opens } from "../dialogs.js";
import { h } from "../dom.js";
import { create, edit } from "../editor.js";
import { badge, card, empty, heading, labels, muted, table } from "../parts.js";

const EXAMPLE = `metadata:
  name: on-call
spec:
  events: [Failed, Missed, Recovered, MachineOffline, DaemonDown, DiskFull, ApprovalPending]
  targets:
    - kind: slack
      webhookSecretRef: slack-webhook
`;

const target = ({ kind, address, topic, url }) => h("div", kind, muted(" ", address ?? topic ?? (url && URL.parse(url)?.host)));

const test = (name) => opens("button", "Test", () => dialog({
  title: `Test alert rule ${name}`,
  content: h("p", "Each of its targets gets a test alert now."),
  buttons: h("button.primary", "Send"),
  submit: async () => {
    const { items } = await post(path`alertrules/${name}/test`);
    return { result: items.map(({ kind, error }) => h("p", badge(error ? "Failed" : "Ready", error ? "Failed" : "Delivered"), " ", kind, muted(" ", error))) };
  },
}));

function actions(rule) {
  const { name } = rule.metadata;
  const route = path`alertrules/${name}`;
  return h("div.actions", test(name), edit(route, rule), confirmed("Delete", `Delete alert rule ${name}?`, "Its targets are no longer told.", () => call("DELETE", route)));
}

export function alerts() {
  const mayChange = mayEverywhere("apply", "alertrules");
  const view = (rules) => [
    heading({ title: "Alerts" }, mayChange && create("AlertRule", EXAMPLE, "alert rule")),
    card("", table(rules, {
      Rule: ({ metadata }) => metadata.name,
      Events: ({ spec }) => spec.events.join(", "),
      Of: ({ spec }) => (spec.selector ? labels(spec.selector) : muted("everything")),
      Targets: ({ spec }) => spec.targets.map(target),
      "": mayChange && actions,
    }, empty("No alert rules yet", "Without one, nobody is told when a job fails or a machine goes away."))),
  ];
  return { title: "Alerts", kinds: ["AlertRule"], load: () => all("alertrules"), view };
}
