// Jobs and their schedules.

import { get, ifReadable, items, may, path } from "../api.js";
import { h } from "../dom.js";
import { placement, work } from "../format.js";
import { card, command, empty, facts, labels, onMachines } from "../parts.js";
import { PARENT } from "./runs.js";
import { nextDue, recentRuns, schedule, storedHeading, storedList } from "./stored.js";

const EXAMPLE = `metadata:
  name: disk-report
spec:
  command: [df, -h]
  schedule:
    cron: "0 6 * * *"
    timeZone: UTC
`;

export const jobs = (query) => storedList(query, {
  kind: "Job",
  example: EXAMPLE,
  pageSize: 50,
  recent: async (names) => (await items("overview/jobs", { names: names.join() })).map(({ job, runs }) => [job, runs]),
  texts: (spec) => [work(spec), placement(spec)],
  hint: "name, description, command",
  none: () => empty("No jobs yet", "A job is a command with a name, and a schedule if you like. A crontab can be turned into jobs.", command("crontab -l | outrigger import crontab - --machine NAME > jobs.yaml")),
});

export function job(_, name) {
  const route = path`jobs/${name}`;
  const load = () => Promise.all([get(route), items(`${route}/due-times`), ifReadable("runs", () => items("runs", { job: name, labelSelector: `!${PARENT}`, limit: 10 }))]);
  const view = ([job, due, runs]) => [
    storedHeading("Job", job),
    card("", [
      facts({ Schedule: schedule(job.spec), "Fired by": job.spec.schedule?.firedBy, Placement: placement(job.spec), Timeout: job.spec.timeout, Attempts: job.spec.retry?.attempts, Labels: labels(job.metadata.labels) }),
      h("pre.source", { tabindex: 0 }, work(job.spec)),
    ]),
    nextDue(due),
    job.status?.machines && card("Machines that fire it", onMachines(job.status.machines)),
    may("get", "runs") && recentRuns(runs, { job: name }),
  ];
  return { title: name, kinds: ["Job", "Run"], load, view };
}
