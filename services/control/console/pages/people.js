// People, and the roles and bindings that give them rights.

import { all, call, ifReadable, items, may, mayOn, path, post } from "../api.js";
import { confirmed } from "../dialogs.js";
import { h } from "../dom.js";
import { create, edit } from "../editor.js";
import { pairs } from "../format.js";
import { card, empty, heading, muted, table, when } from "../parts.js";

const ROLE = `metadata:
  name: helpdesk
spec:
  rules:
    - {verbs: [get, start], kinds: [jobs], names: [restart-till]}
    - {verbs: [get, logs], kinds: [runs], labels: {outrigger.dev/job: restart-till}}
`;
const BINDING = `metadata:
  name: helpdesk
spec:
  role: helpdesk
  groups: [it-helpdesk]
`;

function rule({ verbs, kinds, names, labels, users }) {
  const parts = [names && `named ${names.join(", ")}`, labels && `with ${pairs(labels).join(", ")}`, users && `as ${users.join(", ")}`];
  return h("div", h("strong", verbs.join(", ")), ` ${kinds.join(", ")} `, muted(parts.filter(Boolean).join(" ")));
}

const changes = (kinds, then) => may("apply", kinds) && ((one) => {
  const [{ name }, route] = [one.metadata, path`${kinds}/${one.metadata.name}`];
  return h("div.actions", mayOn("apply", kinds, one) && edit(route, one),
    mayOn("delete", kinds, one) && confirmed("Delete", `Delete ${name}?`, then, () => call("DELETE", route)));
});

const signOut = ({ email, signIns, tokens }) => signIns + tokens > 0 && h("div.actions", confirmed("Sign them out", `Sign ${email} out?`,
  "Their sign-ins to this project end, and the tokens that act as them are revoked. They can sign in again while a binding names them.",
  () => post(path`people/${email}/sign-out`, {})));

export function people() {
  const view = ([people, bindings, roles]) => [
    heading({ title: "People", about: "A binding gives a role to people, or to their groups." },
      may("apply", "roles") && create("Role", ROLE), may("apply", "rolebindings") && create("RoleBinding", BINDING, "binding")),
    may("get", "tokens") && card("Who has signed in", table(people, {
      Person: ({ email }) => email,
      Roles: ({ roles }) => roles.join(", ") || muted("none"),
      Groups: ({ groups }) => h("span.clipped", { title: groups.join(", ") }, groups.join(", ")),
      "Sign-ins": ({ signIns }) => signIns,
      Tokens: ({ tokens }) => tokens,
      "Last seen": ({ lastSeenAt }) => when(lastSeenAt),
      "": signOut,
    }, empty("Nobody yet", "People sign in once control's config has an [oidc] section."))),
    card("Bindings", table(bindings, {
      Binding: ({ metadata }) => metadata.name,
      Role: ({ spec }) => spec.role,
      Groups: ({ spec }) => spec.groups?.join(", "),
      People: ({ spec }) => spec.users?.join(", "),
      "": changes("rolebindings", "Its people lose its role at once."),
    }, empty("No bindings yet", "Someone whom no binding names cannot sign in."))),
    may("get", "roles") && card("Roles", table(roles, {
      Role: ({ metadata, spec }) => [metadata.name, spec.description && h("div", muted(spec.description))],
      May: ({ spec }) => spec.rules.map(rule),
      "": changes("roles", "That is refused while a binding or a token has it."),
    }, empty("Only the built-in roles", "Those are viewer, approver, editor, owner, caller and operator."))),
  ];
  const load = () => Promise.all([ifReadable("tokens", () => items("people")), all("rolebindings"), ifReadable("roles", () => all("roles"))]);
  return { title: "People", kinds: ["Role", "RoleBinding"], every: 10_000, load, view };
}
