// Signs in, picks the page, and keeps its data current.
//
// A page is a function of its address that gives `title`, `load` and `view`. It is loaded again when one of its
// `kinds` changes, and `every` so many milliseconds if it shows what no watch tells of. `leave` ends it.

import { call, discover, followChanges, may, path as encoded, pause, queryString, readRights, session, signIn, signOut } from "./api.js";
import { draw, h } from "./dom.js";
import { maySearch } from "./mirror.js";
import { audit, secrets, tokens } from "./pages/access.js";
import { alerts } from "./pages/alerts.js";
import { architecture, architectures } from "./pages/architectures.js";
import { cluster, clusters } from "./pages/clusters.js";
import { daemon, daemons } from "./pages/daemons.js";
import { job, jobs } from "./pages/jobs.js";
import { mirroredObject, search } from "./pages/kubernetes.js";
import { machine } from "./pages/machine.js";
import { machines } from "./pages/machines.js";
import { overview } from "./pages/overview.js";
import { people } from "./pages/people.js";
import { provider, providers } from "./pages/providers.js";
import { run } from "./pages/run.js";
import { runs } from "./pages/runs.js";
import { maySeeSessions, sessions } from "./pages/sessions.js";
import { workflow, workflows } from "./pages/workflows.js";
import { empty, field, href, input, outcome, problem, select, values } from "./parts.js";

/** Each shows to whoever may get what it `needs`, which by default is the kind of its name. */
const SECTIONS = [
  { name: "Overview", list: overview, needs: "status" },
  { name: "Runs", list: runs, one: run },
  { name: "Jobs", list: jobs, one: job },
  { name: "Workflows", list: workflows, one: workflow },
  { name: "Daemons", list: daemons, one: daemon },
  { name: "Machines", list: machines, one: machine },
  { name: "Clusters", list: clusters, one: cluster },
  { name: "Kubernetes", list: search, one: mirroredObject, shows: maySearch },
  { name: "Sessions", list: sessions, shows: maySeeSessions },
  { name: "Providers", list: providers, one: provider },
  { name: "Architectures", list: architectures, one: architecture },
  { name: "Alerts", list: alerts, needs: "alertrules" },
  { name: "People", list: people, needs: "rolebindings" },
  { name: "Tokens", list: tokens },
  { name: "Secrets", list: secrets },
  { name: "Audit", list: audit },
];
const KINDS = ["Run", "Job", "Workflow", "Daemon", "Machine", "Upgrade", "Provider", "Model", "Architecture", "Dependency", "AlertRule", "Secret", "Role", "RoleBinding"];
const plural = (kind) => `${kind.toLowerCase().replace(/y$/, "ie")}s`;
const THEME = "outrigger.theme";

const root = document.getElementById("app");
let [shown, changes, isLive, refusal] = [null, null, true, null];
const signInUrl = await discover();

const sections = () => SECTIONS.filter(({ name, needs, shows }) => shows?.() ?? may("get", needs ?? name.toLowerCase()));
const brand = () => [h("img", { src: "/console/icon.svg", alt: "", width: 26, height: 26 }), "Outrigger"];

function signInForm() {
  const onsubmit = (event) => {
    event.preventDefault();
    enter(values(event.target).token.trim());
  };
  return h("main.sign-in", h("form.card", { onsubmit },
    h("h1.brand", brand()),
    signInUrl && h("a.button", { href: signInUrl + queryString({ next: location.hash.startsWith("#/") && location.hash }) }, "Sign in with your account"),
    field("Token", input("token", { type: "password", required: true, autofocus: !signInUrl }), ["An owner makes one with ", h("code", "outrigger token create"), "."]),
    problem(refusal),
    h("button.primary", "Sign in")));
}

function switchTheme() {
  const isDark = (document.documentElement.dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches && "dark")) === "dark";
  localStorage.setItem(THEME, (document.documentElement.dataset.theme = isDark ? "light" : "dark"));
}

/** A sign-in is for one project, so another takes a new one. */
const switchProject = () => session.projects.length > 1 && select("project", session.projects, session.project, {
  "aria-label": "Project",
  onchange: ({ target }) => location.assign(signInUrl + queryString({ project: target.value })),
});

/** A token may be in use elsewhere too, so only a sign-in is ended. */
async function end() {
  try {
    if (session.token.signIn) await call("DELETE", encoded`tokens/${session.token.id}`);
  } catch (error) {
    if (error.status !== 401) return leave(new Error(`This browser has forgotten your sign-in, but could not end it: ${error.message}`));
  }
  leave();
}

function frame({ section, page, data, error, isStale }) {
  const [{ cluster }, name, role] = [session.token, session.token.user || session.token.name, session.roles.join(", ") || "no role"];
  const entry = ({ name }) => h("a", { href: href([name.toLowerCase()]), "aria-current": name === section?.name && "page" }, name);
  const isGone = error?.status === 404;
  return [
    h("button.skip", { onclick: () => root.querySelector("h1")?.focus() }, "Skip to the page"),
    h("aside",
      h("a.brand", { href: "#/" }, brand()),
      h("nav", { "aria-label": "Sections" }, sections().map(entry)),
      h("footer",
        h("div.who", h("strong", session.project, cluster && ` / ${cluster}`), h("span.muted", name && name !== role && `${name}, `, role)),
        switchProject(),
        h("span.live", { class: isLive ? "good" : "warn", role: "status" }, isLive ? "Live" : "Reconnecting"),
        h("div.actions", h("button", { onclick: switchTheme }, "Theme"), h("button", { onclick: end }, "Sign out")))),
    h("main", { key: shown.path, "aria-busy": String(Boolean(isStale)) },
      !isGone && (outcome.error ?? error) && h("div.pinned", { key: "problem" }, problem(outcome.error ?? error)),
      isGone ? h("section.card", empty("Not found", error.message, h("a.button", { href: href([section?.name.toLowerCase() ?? ""]) }, "Go back")))
        : data && page.view(data)),
  ];
}

function show() {
  draw(root, session.token ? frame(shown) : signInForm());
}

/** One load at a time, with a rest in proportion to its cost, so that a busy project cannot be made busier. */
async function load(own = shown) {
  if (!own) return;
  own.isDue = true;
  if (own.isLoading) return;
  own.isLoading = true;
  while (own.isDue && own === shown && !document.hidden) {
    own.isDue = false;
    const [began, isFirst] = [performance.now(), !own.data];
    const result = await own.page.load().then((data) => ({ data, error: null }), (error) => ({ error }));
    if (own !== shown) return;
    if (result.error?.status === 401) return leave(result.error);
    Object.assign(own, result, { isStale: false, loadedAt: Date.now() });
    show();
    if (isFirst && document.activeElement === document.body) root.querySelector("h1")?.focus({ preventScroll: true });
    await pause(Math.min(3 * (performance.now() - began), 3000));
  }
  own.isLoading = false;
}

function navigate() {
  const [path, search] = location.hash.replace(/^#\/?/, "").split("?");
  if (path.startsWith("token=")) {
    history.replaceState(null, "", "#/");
    return enter(new URLSearchParams(path).get("token"));
  }
  if (!session.token) return show();
  const [first, ...names] = path.split("/").map((part) => new URLSearchParams(`part=${part}`).get("part"));
  const home = may("get", "status") ? "overview" : may("get", "jobs") ? "jobs" : may("get", "workflows") ? "workflows" : sections()[0]?.name.toLowerCase();
  const section = sections().find(({ name }) => name.toLowerCase() === (first || home));
  const missing = () => ({ title: "Not found", load: () => Promise.reject({ status: 404, message: sections().length ? "There is no such page, or your roles do not give it." : "Your roles give you nothing that the console shows." }) });
  const page = (section?.[names.length ? "one" : "list"] ?? missing)(Object.fromEntries(new URLSearchParams(search)), ...names);
  const isSame = shown?.path === path;
  shown?.page.leave?.();
  outcome.error = null;
  shown = { path, section, page, data: isSame && shown.data, isStale: true };
  document.title = `${page.title} · Outrigger`;
  if (!isSame) scrollTo(0, 0);
  show();
  load();
}

/** A hidden tab holds no stream, since a browser has few connections to a host. */
function follow() {
  changes?.abort();
  if (!session.token || document.hidden) return;
  changes = new AbortController();
  const readable = KINDS.filter((kind) => may("get", plural(kind)));
  if (readable.length) followChanges(readable, changes.signal, (kinds) => {
    isLive = kinds !== false;
    if (!isLive) checkRights();
    if (!kinds || kinds.some((kind) => shown.page.kinds?.includes(kind))) load();
  });
  load();
}

/** A binding may change at any time, and a watch ends when that concerns it. */
async function checkRights() {
  if (!session.token || !(await readRights().catch(() => false))) return;
  shown.data = null;
  navigate();
  follow();
}

async function enter(secret) {
  try {
    await signIn(secret);
  } catch (error) {
    if (error.status < 500) return leave(error);
    refusal = error;
    return show();
  }
  navigate();
  follow();
}

function leave(why) {
  const expired = session.token?.signIn ? "Your sign-in has ended." : "This token is wrong, has expired, or was revoked.";
  signOut();
  shown?.page.leave?.();
  document.querySelector("dialog")?.close();
  [shown, refusal] = [null, why?.status === 401 && why.code !== "HELD" ? new Error(expired) : why];
  follow();
  show();
}

if (localStorage.getItem(THEME)) document.documentElement.dataset.theme = localStorage.getItem(THEME);
addEventListener("hashchange", navigate);
addEventListener("visibilitychange", follow);
addEventListener("reload", () => load());
addEventListener("redraw", show);
setInterval(() => {
  if (!shown || document.hidden) return;
  if (Date.now() - shown.loadedAt >= (shown.error ? 5000 : shown.page.every)) load();
  show();
}, 1000);
setInterval(() => document.hidden || checkRights(), 15_000);
if (session.secret && !location.hash.startsWith("#token=")) enter(session.secret);
else navigate();
