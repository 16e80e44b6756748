// Jobs and their schedules.

import { all, call, get, ifReadable, items, may, mayEverywhere, mayOn, patch, path } from "../api.js";
import { confirmed } from "../dialogs.js";
import { h } from "../dom.js";
import { create, edit } from "../editor.js";
import { age, dateTime, placement, words, work } from "../format.js";
import { action, badge, card, command, empty, facts, field, filters, go, heading, href, input, labels, link, muted, onMachines, pager, table, tone, when } from "../parts.js";
import { startJob } from "../start.js";
import { PARENT, runTable } from "./runs.js";

const EXAMPLE = `metadata:
  name: disk-report
spec:
  command: [df, -h]
  schedule:
    cron: "0 6 * * *"
    timeZone: UTC
`;

const schedule = ({ schedule }) => (schedule ? [h("code", schedule.cron), muted(" ", schedule.timeZone)] : muted("on demand"));

const suspended = ({ schedule }) => schedule?.suspend && badge("Suspended");

const mayChange = (job) => mayEverywhere("apply", "jobs") && mayOn("apply", "jobs", job);

function actions(job, selector) {
  const { metadata, spec } = job;
  const [route, suspend] = [path`jobs/${metadata.name}`, !spec.schedule?.suspend];
  return [
    mayChange(job) && spec.schedule && action("button", suspend ? "Suspend" : "Resume", () => patch(route, { spec: { schedule: { suspend } } })),
    mayOn("start", "jobs", job) && startJob(selector, job),
  ];
}

function results(runs = []) {
  const mark = ({ run, phase, partial, createdAt }) => {
    const outcome = partial ? "Partial" : phase;
    const text = `${outcome}, ${age(createdAt)}`;
    return h("a", { href: href(["runs", run]), class: tone(outcome), title: text, "aria-label": text });
  };
  return runs.length ? h("span.results", runs.toReversed().map(mark)) : muted("none yet");
}

const PAGE = 50;

async function find({ search, pageToken }) {
  if (!search) return get("jobs", { limit: PAGE, pageToken });
  const text = ({ metadata, spec }) => [metadata.name, spec.description, work(spec), placement(spec), JSON.stringify(metadata.labels)].join(" ").toLowerCase();
  const [found, from] = [(await all("jobs")).filter((job) => words(search.toLowerCase()).every((word) => text(job).includes(word))), Number(pageToken) || 0];
  return { items: found.slice(from, from + PAGE), nextPageToken: found.length > from + PAGE && String(from + PAGE) };
}

export function jobs(query) {
  const load = async () => {
    const page = await find(query);
    const names = page.items.map(({ metadata }) => metadata.name).join();
    return { ...page, recent: new Map((names && may("get", "runs") ? await items("overview/jobs", { names }) : []).map(({ job, runs }) => [job, runs])) };
  };
  const view = ({ items, nextPageToken, recent }) => [
    heading({ title: "Jobs" }, mayEverywhere("apply", "jobs") && create("Job", EXAMPLE)),
    (items.length > 1 || query.search) && filters(["jobs"], query, field("Search", input("search", { value: query.search, placeholder: "name, description, command" }))),
    card("", table(items, {
      Job: ({ metadata, spec }) => [link("jobs", metadata.name), spec.description && h("div.clipped", muted(spec.description))],
      Schedule: ({ spec }) => schedule(spec),
      "Next due": ({ spec, status }) => suspended(spec) || when(status?.nextDueAt) || muted(status?.reason),
      "Recent results": may("get", "runs") && (({ metadata }) => results(recent.get(metadata.name))),
      "": may("start", "jobs") && ((job) => h("div.actions", actions(job, "button"))),
    }, query.search ? empty("No job matches") : empty("No jobs yet", "A job is a command with a name, and a schedule if you like. A crontab can be turned into jobs.", command("crontab -l | outrigger import crontab - --machine NAME > jobs.yaml")))),
    pager(["jobs"], query, nextPageToken),
  ];
  return { title: "Jobs", kinds: ["Job", "Run"], load, view };
}

export function job(_, name) {
  const route = path`jobs/${name}`;
  const load = () => Promise.all([get(route), items(`${route}/due-times`), ifReadable("runs", () => items("runs", { job: name, labelSelector: `!${PARENT}`, limit: 10 }))]);
  const remove = () => call("DELETE", route).then(() => go(["jobs"]));
  const view = ([job, due, runs]) => [
    heading({ title: name, up: "Jobs", state: suspended(job.spec), about: job.status?.reason ?? job.spec.description },
      mayChange(job) && [mayOn("delete", "jobs", job) && confirmed("Delete", `Delete job ${name}?`, "It will not be due again, and its runs that wait are cancelled. The others stay.", remove), edit(route, job)],
      actions(job, "button.primary")),
    card("", [
      facts({ Schedule: schedule(job.spec), "Fired by": job.spec.schedule?.firedBy, Placement: placement(job.spec), Timeout: job.spec.timeout, Attempts: job.spec.retry?.attempts, Labels: labels(job.metadata.labels) }),
      h("pre.source", { tabindex: 0 }, work(job.spec)),
    ]),
    due.length > 0 && card("Next due", facts(Object.fromEntries(due.slice(0, 4).map((time) => [dateTime(time), when(time)]))), muted("in your time zone")),
    job.status?.machines && card("Machines that fire it", onMachines(job.status.machines)),
    may("get", "runs") && card("Recent runs", runTable(runs, empty("It has not run yet")), runs.length > 0 && h("a", { href: href(["runs"], { job: name }) }, "All of them")),
  ];
  return { title: name, kinds: ["Job", "Run"], load, view };
}
