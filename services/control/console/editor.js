// Edits a manifest, which the server checks before anything is stored.

import { call, get, request, session } from "./api.js";
import { dialog, opens } from "./dialogs.js";
import { h } from "./dom.js";
import { action } from "./parts.js";

const WOULD = { created: "will be created", configured: "will be changed", unchanged: "stays as it is" };

/** `only` is `createOnly` or `updateOnly`. `prepare` may change the text that is sent. */
function open(title, text, only, prepare = (manifest) => manifest) {
  const area = Object.assign(document.createElement("textarea"), { name: "manifest", value: text, spellcheck: false, wrap: "off" });
  area.ariaLabel = "Manifest";
  const select = (line) => {
    const lines = area.value.split("\n");
    const start = lines.slice(0, line - 1).reduce((sum, text) => sum + text.length + 1, 0);
    area.focus();
    area.setSelectionRange(start, start + (lines[line - 1]?.length ?? 0));
  };
  const submit = async ({ manifest, pressed }) => {
    const options = { query: { dryRun: pressed === "check", [only]: true }, body: await prepare(manifest), headers: { "content-type": "application/yaml" } };
    const { items } = await call("POST", "apply", options).catch((error) => {
      if (error.errors[0]?.line) select(error.errors[0].line);
      throw error;
    });
    const taken = only === "createOnly" && items.find(({ outcome }) => outcome !== "created");
    if (taken) throw new Error(`${taken.kind} ${taken.name} exists already. Give the new one another name.`);
    return pressed === "check" && { note: items.map(({ kind, name, outcome }) => h("div", `${kind} ${name} ${WOULD[outcome]}.`)) };
  };
  const buttons = [h("button", { value: "check" }, "Check"), h("button.primary", { value: "apply" }, "Apply")];
  dialog({ title, content: area, buttons, submit, wide: true });
  area.setSelectionRange(0, 0);
}

export const create = (kind, rest, noun = kind.toLowerCase()) => opens("button.primary", `New ${noun}`, () => {
  open(`New ${noun} in project ${session.project}`, `apiVersion: outrigger.dev/v1\nkind: ${kind}\n${rest}`, "createOnly");
});

const authored = ({ metadata, spec }) => JSON.stringify([metadata.uid, metadata.labels, spec]);

/** The text keeps a revision, so that another person's change is never overwritten unasked. A new status is no such change. */
export const edit = (route, { kind, metadata }) => action("button", "Edit", async () => {
  let known = authored(await get(route));
  const text = await (await request("GET", route, { headers: { accept: "application/yaml" } })).text();
  const own = /^status:.*\n(?: .*\n|\n)*|(?<=^metadata:\n(?: .*\n)*)  (?:uid|generation|createdAt|project):.*\n/gm;
  open(`Edit ${kind.toLowerCase()} ${metadata.name}`, text.replace(own, ""), "updateOnly", async (manifest) => {
    const [before, now] = [known, await get(route)];
    known = authored(now);
    if (known !== before) throw new Error("Someone has changed it since you opened it. If you go on, your text replaces theirs.");
    return manifest.replace(/^  revision: \d+$/m, `  revision: ${now.metadata.revision}`);
  });
});
