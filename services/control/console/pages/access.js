// Tokens, secrets and the audit log.

import { all, call, items, mayEverywhere, path, post, session } from "../api.js";
import { confirmed, dialog, opens } from "../dialogs.js";
import { h } from "../dom.js";
import { actor, days, pairs, words } from "../format.js";
import { badge, card, command, empty, field, filters, heading, input, muted, pager, select, table, when } from "../parts.js";

const ROLES = ["viewer", "approver", "editor", "owner", "caller", "operator"];
const AUDIT_PAGE = 100;

const newToken = (roles) => opens("button.primary", "New token", () => dialog({
  title: "New token",
  content: [
    field("Name", input("name", { required: true }), "Who or what uses it. The audit log shows this."),
    field("Role", select("role", [...ROLES, ...roles.map(({ metadata }) => metadata.name)]), "A caller uses the gateway alone. An operator needs a cluster."),
    field("Person", input("user", { type: "email" }), "If given, what it does is recorded under this address."),
    field("Cluster", input("cluster"), "If given, it sees and changes only this one."),
    field("Providers", input("providers"), "For a caller: the only ones that it may use. Without any, it may use all but tcp:// ones."),
    field("Lasts", input("ttl", { placeholder: "30d" }), "Until it is revoked, if this is left empty."),
  ],
  buttons: h("button.primary", "Create"),
  submit: async ({ name, role, user, cluster, providers, ttl }) => {
    const named = words(providers);
    const { token } = await post("tokens", { name, role, user: user.trim() || undefined, cluster: cluster.trim() || undefined, providers: named.length ? named : undefined, ttl: ttl.trim() || undefined });
    return { result: [h("p", "Copy it now. It is not shown again."), command(token)] };
  },
}));

const revoke = (route, what, then) => h("div.actions", confirmed("Revoke", `Revoke ${what}?`, then, () => call("DELETE", route)));

export const confirmRestore = () => confirmed("Confirm the restore", "Confirm the restore?",
  "The tokens and machines that it has held work again. First revoke those that were revoked after the backup.", () => post("/restore/confirm"));

function standing({ revokedAt, expiresAt, held }) {
  if (revokedAt) return "Revoked";
  if (Date.parse(expiresAt) < Date.now()) return "Expired";
  return held ? "Held" : "Active";
}

export function tokens() {
  const view = ([tokens, joinTokens, roles]) => [
    heading({ title: "Tokens" }, [...tokens, ...joinTokens].some((token) => standing(token) === "Held") && confirmRestore(), newToken(roles)),
    card("", table(tokens, {
      Name: ({ id, name }) => [name || h("code", id), id === session.token.id && muted(" (yours)")],
      Role: ({ role }) => role || muted("its person's"),
      Person: ({ user }) => user,
      Limits: ({ cluster, models, providers, rate }) => [cluster && `cluster ${cluster}`, ...models, ...providers, rate].filter(Boolean).join(", "),
      State: (token) => badge(standing(token)),
      Created: ({ createdAt }) => when(createdAt),
      "Last used": ({ lastUsedAt }) => when(lastUsedAt) ?? muted("never"),
      Expires: ({ expiresAt }) => when(expiresAt) ?? muted("never"),
      "": (token) => ["Active", "Held"].includes(standing(token)) && revoke(path`tokens/${token.id}`, token.name || token.id, "Whatever uses it is refused from now on."),
    })),
    card("Join tokens", table(joinTokens, {
      Id: ({ id }) => h("code", id),
      Cluster: ({ cluster }) => cluster,
      Labels: ({ labels, allowedLabels }) => [...pairs(labels), ...allowedLabels.map((key) => `${key}=*`)].join(", "),
      State: (token) => badge(standing(token)),
      "Uses left": ({ usesLeft }) => usesLeft,
      Expires: ({ expiresAt }) => when(expiresAt),
      "": ({ id }) => revoke(path`join-tokens/${id}`, "this join token", "Machines that have joined with it stay."),
    }, empty("None can be used now", "Adding a machine makes one."))),
  ];
  return { title: "Tokens", every: 10_000, load: () => Promise.all([items("tokens"), items("join-tokens"), all("roles")]), view };
}

const setSecret = (selector, label, known) => opens(selector, label, () => dialog({
  title: known ? `Replace ${known}` : "New secret",
  content: [
    !known && field("Name", input("name", { required: true })),
    field("Value", h("textarea.secret", { name: "value", required: true, rows: 3, spellcheck: "false", autocomplete: "off" }), "It can be replaced, but never read back."),
  ],
  buttons: h("button.primary", "Store"),
  submit: ({ name = known, value }) => call("PUT", path`secrets/${name.trim()}/value`, { body: value, headers: { "content-type": "application/octet-stream" } }),
}));

export function secrets() {
  const remove = (name) => confirmed("Delete", `Delete secret ${name}?`, "What names it cannot start until it is set again.", () => call("DELETE", path`secrets/${name}`));
  const view = (secrets) => [
    heading({ title: "Secrets", about: "Only their names are shown." }, mayEverywhere("apply", "secrets") && setSecret("button.primary", "New secret")),
    card("", table(secrets, {
      Secret: ({ metadata }) => metadata.name,
      Created: ({ metadata }) => when(metadata.createdAt),
      "Last set": ({ status }) => when(status?.updatedAt) ?? muted("it has no value"),
      "": mayEverywhere("apply", "secrets") && (({ metadata: { name } }) => h("div.actions", setSecret("button", "Replace", name), remove(name))),
    }, empty("No secrets yet", "Jobs get them as environment variables, and providers as their origin's token.", command("outrigger secret set db-password < password.txt")))),
  ];
  return { title: "Secrets", kinds: ["Secret"], load: () => all("secrets"), view };
}

export function audit(query) {
  const { who, target, from, to, before } = query;
  // The filters stay in sight when one of them is wrong.
  const load = () => items("audit", { actor: who, target, ...days(from, to), before, limit: AUDIT_PAGE }).then((entries) => ({ entries }), (error) => {
    if ([400, 422].includes(error.status)) return { entries: [], refusal: error.message };
    throw error;
  });
  const view = ({ entries, refusal }) => [
    heading({ title: "Audit log", about: "Every change, every run, and every refusal." }),
    filters(["audit"], query,
      field("Who", input("who", { value: who, placeholder: "ana@example.com" })),
      field("What", input("target", { value: target, placeholder: "job/backup" })),
      field("From", input("from", { type: "date", value: from })),
      field("To", input("to", { type: "date", value: to }))),
    card("", table(entries, {
      When: ({ at }) => when(at),
      Who: (entry) => h("span", { title: entry.actor }, actor(entry.actor)),
      Action: ({ action, refused }) => [action, refused && [" ", badge("Refused")]],
      What: ({ targets }) => targets.slice(0, 3).join(", ") + (targets.length > 3 ? ` and ${targets.length - 3} more` : ""),
      Detail: ({ detail }) => (detail.length > 200 ? h("details", h("summary", muted(`${detail.slice(0, 120)}…`)), h("pre.source", detail)) : muted(detail)),
    }, empty("No entry matches", refusal))),
    pager(["audit"], query, entries.length === AUDIT_PAGE && entries.at(-1).id, "before"),
  ];
  return { title: "Audit log", every: 5000, load, view };
}
