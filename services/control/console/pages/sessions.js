// ssh sessions: those that go on, and the terminals that were recorded.

import { all, get, may, mayOn, path, post } from "../api.js";
import { confirmed } from "../dialogs.js";
import { actor, isSession } from "../format.js";
import { badge, card, command, empty, heading, link, pager, table, when } from "../parts.js";
import { SSH, took } from "./runs.js";

export const endSession = (run) => mayOn("cancel", "runs", run) && confirmed("End session", `End ${run.metadata.name}?`,
  "Its processes are killed, and its client is disconnected. Whoever has the right can log in again.", () => post(path`runs/${run.metadata.name}/cancel`));

/** A right to only some job's runs would give an empty page. */
export const maySeeSessions = () => mayOn("get", "runs", { metadata: { labels: { [SSH]: "terminal" } } }) || may("get", "recordings");

const COLUMNS = {
  Session: ({ metadata }) => link("runs", metadata.name),
  Who: ({ status }) => actor(status.startedBy),
  Machine: ({ status }) => link("machines", status.machine),
  User: ({ spec }) => spec.user,
  Began: ({ metadata }) => when(metadata.createdAt),
  Lasted: ({ status }) => took(status),
};

export function sessions(query) {
  const load = () => Promise.all([
    all("runs", { labelSelector: SSH, phase: "Running" }),
    get("runs", { labelSelector: `${SSH}=terminal`, phase: "Succeeded,Failed,Cancelled,Lost", pageToken: query.pageToken, limit: 50 }),
  ]);
  const only = (runs) => runs.filter(({ spec }) => isSession(spec));
  const view = ([live, { items, nextPageToken }]) => [
    heading({ title: "Sessions" }),
    card("Live", table(only(live), { ...COLUMNS, Kind: ({ spec }) => spec.input.kind, "": endSession },
      empty("Nobody is logged in", "", may("ssh", "machines") && command("outrigger ssh MACHINE")))),
    card("Past terminals", table(only(items), { ...COLUMNS, Phase: ({ status }) => badge(status.phase) },
      empty("None yet", "What a terminal shows is recorded. Commands and copies are among the runs."))),
    pager(["sessions"], query, nextPageToken),
  ];
  return { title: "Sessions", kinds: ["Run"], every: 5000, load, view };
}
