// What the pages are made of.

import { queryString } from "./api.js";
import { h, redraw, reload } from "./dom.js";
import { age, dateTime, pairs } from "./format.js";

const TONES = {
  good: "Succeeded Online Ready Applied True Active Connected Current Upgraded Synced create",
  bad: "Failed TimedOut Lost Offline False Unavailable Refused Degraded Down RolledBack TooOld Unable Forbidden NotServed critical delete replace forget",
  busy: "Running Reconverging Synthesized Finalizing Updating Starting Upgrading Syncing",
  warn: "Drifted Planned Drained Suspended Waiting Partial Held Restarting Outdated Leaving Old functional update import move",
};

export const tone = (state) => Object.keys(TONES).find((name) => TONES[name].split(" ").includes(state)) ?? "plain";

export const badge = (state, text = state) => h("span.badge", { class: tone(state) }, text);

/** The address of a page, such as `href(["runs", name])`. */
export const href = (parts, query) => `#/${parts.map(encodeURIComponent).join("/")}${queryString(query)}`;

export const link = (kind, name) => name && h("a", { href: href([kind, name]) }, name);

export const go = (parts, query) => location.assign(href(parts, query));

export const muted = (...text) => h("span.muted", ...text);

export const when = (time) => time && h("time", { datetime: time, title: dateTime(time) }, age(time));

export const labels = (of) => pairs(of).map((pair) => h("span.label", pair));

/** `up` is the list that the page belongs to. */
export function heading({ title, up, state, about }, ...actions) {
  return h("header.heading", { key: "heading" },
    h("div",
      up && h("a.up", { href: href([up.toLowerCase()]) }, up),
      h("div.title", h("h1", { tabindex: -1 }, title), state),
      about && h("p.muted", about)),
    h("div.actions", actions));
}

export function card(title, content, ...tools) {
  return h("section.card", { key: title }, title && h("header", h("h2", title), h("div.actions", tools)), content);
}

export const command = (text) => h("div.command", h("pre", text), navigator.clipboard && h("button", {
  type: "button",
  onclick: async ({ target }) => {
    await navigator.clipboard.writeText(text);
    target.textContent = "Copied";
  },
}, "Copy"));

export const empty = (title, text, ...how) => h("div.empty", h("strong", title), text && h("p", text), how);

/** `columns` maps each heading to its cell. On a phone a row becomes a block, with the headings beside the cells. */
export function table(rows, columns, otherwise) {
  if (!rows.length) return otherwise;
  const cells = Object.entries(columns).filter(([, cell]) => cell);
  return h("div.rows", h("table",
    h("thead", h("tr", cells.map(([name]) => h("th", { scope: "col" }, name || h("span.unseen", "Actions"))))),
    h("tbody", rows.map((row) => h("tr", { key: row.metadata?.uid ?? row.id },
      cells.map(([name, cell]) => h("td", { "data-name": name }, [cell(row)])))))));
}

export function facts(all) {
  const given = Object.entries(all).filter(([, value]) => [value].flat().some((part) => part || part === 0));
  return h("dl.facts", given.map(([name, value]) => h("div", h("dt", name), h("dd", [value]))));
}

/** How a job, a daemon or an upgrade stands on each machine. */
export const onMachines = (machines = [], more = {}) => table(machines, {
  Machine: ({ name }) => link("machines", name),
  State: ({ state, reason }) => [badge(state), muted(" ", reason)],
  Version: ({ version }) => version && h("code", version.slice(0, 12)),
  ...more,
}, empty("No machine matches its placement"));

export function meter(used, of, text = `${used} of ${of}`) {
  const bar = h("span.meter", { "aria-hidden": "true" }, h("span", { style: { width: `${Math.min(100, (100 * used) / of)}%` } }));
  return of > 0 && h("span.measure", bar, text);
}

export function pager(parts, query, next, name = "pageToken") {
  return (next || query[name]) && h("nav.pager", { "aria-label": "Pages" },
    query[name] && h("a.button", { href: href(parts, { ...query, [name]: "" }) }, "First page"),
    next && h("a.button", { href: href(parts, { ...query, [name]: next }) }, "Next page"));
}

export const field = (label, control, hint) => h("label.field", h("span", label), control, hint && h("small", hint));

export const input = (name, props) => h("input", { name, autocomplete: "off", spellcheck: "false", ...props });

/** `blank` is what an empty option reads. */
export function select(name, options, chosen, props, blank = "any") {
  return h("select", { name, ...props }, options.map((value) => h("option", { value, selected: value === chosen }, value || blank)));
}

export const values = (form) => Object.fromEntries(new FormData(form));

export function filters(parts, query, ...fields) {
  const apply = (event) => {
    event.preventDefault();
    go(parts, values(event.currentTarget));
  };
  const isNarrowed = Object.keys(query).some((name) => name !== "pageToken");
  return h("form.filters", { key: "filters", role: "search", onsubmit: apply, onchange: apply }, fields,
    h("button", "Filter"),
    isNarrowed && h("a.button", { href: href(parts), onclick: ({ target }) => target.parentNode.reset() }, "Clear"));
}

export function problem(error) {
  const faults = (error?.errors ?? []).map(({ line, field, message }) => h("li", line && `Line ${line}: `, field && [h("code", field), " "], message));
  return error && h("div.problem", { role: "alert" }, faults.length ? h("ul", faults) : error.message);
}

/** Why the last action on this page failed. */
export const outcome = { error: null };

/** A button that does something, and cannot be pressed twice meanwhile. */
export function action(selector, label, perform) {
  const onclick = async ({ currentTarget: button }) => {
    if (button.ariaBusy) return;
    [button.ariaBusy, outcome.error] = ["true", null];
    try {
      await perform();
    } catch (error) {
      outcome.error = error;
    }
    button.ariaBusy = null;
    redraw();
    reload();
  };
  return h(selector, { key: label, type: "button", onclick }, label);
}
