// Jobs and their schedules.

import { call, get, items, may, mayEverywhere, patch, path, post } from "../api.js";
import { confirmed } from "../dialogs.js";
import { h } from "../dom.js";
import { create, edit } from "../editor.js";
import { age, dateTime, placement, work } from "../format.js";
import { action, badge, card, command, empty, facts, go, heading, href, labels, link, muted, onMachines, pager, table, tone, when } from "../parts.js";
import { JOB, runTable } from "./runs.js";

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

function actions({ metadata, spec }, selector) {
  const [route, suspend] = [path`jobs/${metadata.name}`, !spec.schedule?.suspend];
  return [
    mayEverywhere("apply", "jobs") && spec.schedule && action("button", suspend ? "Suspend" : "Resume", () => patch(route, { spec: { schedule: { suspend } } })),
    may("run", "runs") && action(selector, "Run now", async () => go(["runs", (await post(`${route}/start`, {})).metadata.name])),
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

export function jobs(query) {
  const load = async () => {
    const page = await get("jobs", { limit: 50, pageToken: query.pageToken });
    const names = page.items.map(({ metadata }) => metadata.name).join();
    return { ...page, recent: new Map((names ? await items("overview/jobs", { names }) : []).map(({ job, runs }) => [job, runs])) };
  };
  const view = ({ items, nextPageToken, recent }) => [
    heading({ title: "Jobs" }, mayEverywhere("apply", "jobs") && create("Job", EXAMPLE)),
    card("", table(items, {
      Job: ({ metadata }) => link("jobs", metadata.name),
      Schedule: ({ spec }) => schedule(spec),
      "Next due": ({ spec, status }) => suspended(spec) || when(status?.nextDueAt) || muted(status?.reason),
      "Recent results": ({ metadata }) => results(recent.get(metadata.name)),
      "": may("run", "runs") && ((job) => h("div.actions", actions(job, "button"))),
    }, empty("No jobs yet", "A job is a command with a name, and a schedule if you like. A crontab can be turned into jobs.", command("crontab -l | outrigger import crontab - --machine NAME > jobs.yaml")))),
    pager(["jobs"], query, nextPageToken),
  ];
  return { title: "Jobs", kinds: ["Job", "Run"], load, view };
}

export function job(_, name) {
  const route = path`jobs/${name}`;
  const load = () => Promise.all([get(route), items(`${route}/due-times`), items("runs", { labelSelector: `${JOB}=${name}`, limit: 10 })]);
  const remove = () => call("DELETE", route).then(() => go(["jobs"]));
  const view = ([job, due, runs]) => [
    heading({ title: name, up: "Jobs", state: suspended(job.spec), about: job.status?.reason },
      mayEverywhere("apply", "jobs") && [confirmed("Delete", `Delete job ${name}?`, "It will not be due again, and its runs that wait are cancelled. The others stay.", remove), edit(route, job)],
      actions(job, "button.primary")),
    card("", [
      facts({ Schedule: schedule(job.spec), "Fired by": job.spec.schedule?.firedBy, Placement: placement(job.spec), Timeout: job.spec.timeout, Attempts: job.spec.retry?.attempts, Labels: labels(job.metadata.labels) }),
      h("pre.source", { tabindex: 0 }, work(job.spec)),
    ]),
    due.length > 0 && card("Next due", facts(Object.fromEntries(due.slice(0, 4).map((time) => [dateTime(time), when(time)]))), muted("in your time zone")),
    job.status?.machines && card("Machines that fire it", onMachines(job.status.machines)),
    card("Recent runs", runTable(runs, empty("It has not run yet")), runs.length > 0 && h("a", { href: href(["runs"], { job: name }) }, "All of them")),
  ];
  return { title: name, kinds: ["Job", "Run"], load, view };
}
