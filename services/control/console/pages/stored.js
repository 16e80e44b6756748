// What jobs and workflows have in common: a list, a schedule, and the buttons that change and start them.

import { all, call, get, may, mayEverywhere, mayOn, patch, path } from "../api.js";
import { confirmed } from "../dialogs.js";
import { h } from "../dom.js";
import { create, edit } from "../editor.js";
import { age, dateTime, words } from "../format.js";
import { action, badge, card, empty, facts, field, filters, go, heading, href, input, link, muted, pager, table, tone, when } from "../parts.js";
import { startStored } from "../start.js";
import { runTable } from "./runs.js";

const pluralOf = (kind) => `${kind.toLowerCase()}s`;

export const schedule = ({ schedule }) => (schedule ? [h("code", schedule.cron), muted(" ", schedule.timeZone)] : muted("on demand"));

const suspended = ({ schedule }) => schedule?.suspend && badge("Suspended");

const mayChange = (kinds, one) => mayEverywhere("apply", kinds) && mayOn("apply", kinds, one);

function actions(kinds, one, selector) {
  const { metadata, spec } = one;
  const [route, suspend] = [path`${kinds}/${metadata.name}`, !spec.schedule?.suspend];
  return [
    mayChange(kinds, one) && spec.schedule && action("button", suspend ? "Suspend" : "Resume", () => patch(route, { spec: { schedule: { suspend } } })),
    mayOn("start", kinds, one) && startStored(selector, kinds, one),
  ];
}

function results(runs = []) {
  const mark = ({ run, phase, partial, createdAt }) => {
    const outcome = partial ? "Partial" : phase;
    const text = `${outcome}, ${age(createdAt)}`;
    return h("a", { key: run, href: href(["runs", run]), class: tone(outcome), title: text, "aria-label": text });
  };
  return runs.length ? h("span.results", runs.toReversed().map(mark)) : muted("none yet");
}

/** `recent` gives each of some names with its latest results, and `texts` what a search finds in a spec. */
export function storedList(query, { kind, example, pageSize, recent, texts, hint, columns, none }) {
  const [kinds, title, { search, pageToken }] = [pluralOf(kind), `${kind}s`, query];
  const find = async () => {
    if (!search) return get(kinds, { limit: pageSize, pageToken });
    const text = ({ metadata, spec }) => [metadata.name, spec.description, ...texts(spec), JSON.stringify(metadata.labels)].join(" ").toLowerCase();
    const [found, from] = [(await all(kinds)).filter((one) => words(search.toLowerCase()).every((word) => text(one).includes(word))), Number(pageToken) || 0];
    return { items: found.slice(from, from + pageSize), nextPageToken: found.length > from + pageSize && String(from + pageSize) };
  };
  const load = async () => {
    const page = await find();
    const names = page.items.map(({ metadata }) => metadata.name);
    return { ...page, latest: new Map(names.length && may("get", "runs") ? await recent(names) : []) };
  };
  const view = ({ items, nextPageToken, latest }) => [
    heading({ title }, mayEverywhere("apply", kinds) && create(kind, example)),
    (items.length > 1 || search) && filters([kinds], query, field("Search", input("search", { value: search, placeholder: hint }))),
    card("", table(items, {
      [kind]: ({ metadata, spec }) => [link(kinds, metadata.name), spec.description && h("div.clipped", muted(spec.description))],
      ...columns,
      Schedule: ({ spec }) => schedule(spec),
      "Next due": ({ spec, status }) => suspended(spec) || when(status?.nextDueAt) || muted(status?.reason),
      "Recent results": may("get", "runs") && (({ metadata }) => results(latest.get(metadata.name))),
      "": may("start", kinds) && ((one) => h("div.actions", actions(kinds, one, "button"))),
    }, search ? empty(`No ${kind.toLowerCase()} matches`) : none())),
    pager([kinds], query, nextPageToken),
  ];
  return { title, kinds: [kind, "Run"], load, view };
}

export function storedHeading(kind, one) {
  const [kinds, { name }] = [pluralOf(kind), one.metadata];
  const route = path`${kinds}/${name}`;
  const remove = () => call("DELETE", route).then(() => go([kinds]));
  const then = kind === "Job" ? "It will not be due again, and its runs that wait are cancelled. The others stay." : "It will not be due again. Its past runs stay.";
  return heading({ title: name, up: `${kind}s`, state: suspended(one.spec), about: one.status?.reason ?? one.spec.description },
    mayChange(kinds, one) && [mayOn("delete", kinds, one) && confirmed("Delete", `Delete ${kind.toLowerCase()} ${name}?`, then, remove), edit(route, one)],
    actions(kinds, one, "button.primary"));
}

export const nextDue = (due) => due.length > 0 && card("Next due", facts(Object.fromEntries(due.slice(0, 4).map((time) => [dateTime(time), when(time)]))), muted("in your time zone"));

/** `filter` is what finds all of them in the list of runs. */
export const recentRuns = (runs, filter) => card("Recent runs", runTable(runs, empty("It has not run yet")), runs.length > 0 && h("a", { href: href(["runs"], filter) }, "All of them"));
