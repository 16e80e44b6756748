// The REST API, and who is signed in.

const STORED = "outrigger.token";

export const session = { secret: localStorage.getItem(STORED), token: null, rights: [], roles: [], projects: [], gateway: "", project: "" };

const right = (verb, on) => session.rights.find((own) => own.verb === verb && own.on === on);

/** The server has said what the token may do, to "some" or to "all" of a kind. This only chooses what to show; the server checks each request. */
export const may = (verb, on, which = "some") => Boolean(right(verb, on)) && (which === "some" || !right(verb, on).only.length);

const covers = ({ names, labels }, metadata) => (!names.length || names.includes(metadata.name))
  && Object.entries(labels).every(([key, value]) => metadata.labels?.[key] === value);

/** The same, for one resource. */
export function mayOn(verb, on, { metadata }) {
  const only = right(verb, on)?.only;
  return Boolean(only) && (!only.length || only.some((subset) => covers(subset, metadata)));
}

/** For a part of a page that shows another kind. */
export const ifReadable = (on, read, otherwise = []) => (may("get", on) ? read() : otherwise);

/** For what belongs to the whole project, which a token with a cluster cannot touch. */
export const mayEverywhere = (verb, on) => Boolean(right(verb, on)?.wholeProject);

export class Problem extends Error {
  constructor({ detail, status, code, errors }) {
    super(detail);
    Object.assign(this, { status, code, errors: errors ?? [] });
  }
}

/** Encodes each part that is put into a path. */
export const path = (texts, ...parts) => String.raw(texts, ...parts.map(encodeURIComponent));

export function queryString(query) {
  const text = String(new URLSearchParams(Object.entries(query ?? {}).filter(([, value]) => value)));
  return text && `?${text}`;
}

/** A route that does not begin with a slash is the project's. */
export async function request(method, route, { query, json, body, headers, signal } = {}) {
  const base = route.startsWith("/") ? "/api/v1" : path`/api/v1/projects/${session.project}/`;
  const type = method === "PATCH" ? "application/merge-patch+json" : "application/json";
  const response = await fetch(base + route + queryString(query), {
    method,
    signal,
    body: json ? JSON.stringify(json) : body,
    headers: { authorization: `Bearer ${session.secret}`, ...(json && { "content-type": type }), ...headers },
  }).catch(() => {
    throw new Problem({ detail: "Outrigger cannot be reached." });
  });
  if (response.ok) return response;
  const { status } = response;
  throw new Problem(await response.json().catch(() => ({ status, detail: `The server answered ${status}.` })));
}

export async function call(method, route, options) {
  const response = await request(method, route, options);
  return response.status === 204 ? null : response.json();
}

export const get = (route, query) => call("GET", route, { query });
export const items = async (route, query) => (await get(route, query)).items;
export const post = (route, json) => call("POST", route, { json });
export const patch = (route, json) => call("PATCH", route, { json });

/** Every page. */
export async function all(route, query) {
  const found = [];
  let pageToken;
  do {
    const page = await get(route, { ...query, limit: 1000, pageToken });
    found.push(...page.items);
    pageToken = page.nextPageToken;
  } while (pageToken);
  return found;
}

export async function signIn(secret) {
  session.secret = secret;
  if (!/^[!-~]+$/.test(secret)) throw new Problem({ status: 401, detail: "That is not a token." });
  await readRights();
  if (!session.token.signIn && !session.rights.some(({ verb }) => verb === "get")) {
    throw new Problem({ status: 403, detail: session.token.role === "caller" ? "A caller's token is for the gateway alone." : "This token may read nothing, so the console has nothing to show it." });
  }
  localStorage.setItem(STORED, secret);
}

/** Says whether they have changed. */
export async function readRights() {
  const [before, own] = [JSON.stringify(session.rights), await get("/whoami")];
  Object.assign(session, own, { project: own.token.project });
  return JSON.stringify(own.rights) !== before;
}

/** Where signing in begins, if the server has an identity provider. */
export const discover = () => fetch("/.well-known/outrigger.json").then((reply) => reply.json()).then(({ signIn }) => signIn, () => null);

export function signOut() {
  localStorage.removeItem(STORED);
  Object.assign(session, { secret: null, token: null, rights: [] });
}

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Until `signal`, tells which kinds changed. It tells `null` when any may have, and `false` when it is cut off. */
export async function followChanges(kinds, signal, tell) {
  for (let wait = 500; !signal.aborted; wait = Math.min(wait * 2, 5000)) {
    const attempt = new AbortController();
    let silence;
    try {
      const options = { query: { kinds: kinds.join() }, signal: AbortSignal.any([signal, attempt.signal]) };
      const reader = (await request("GET", "changes", options)).body.pipeThrough(new TextDecoderStream()).getReader();
      for (let rest = "", isFirst = true, read; !(read = await reader.read()).done; ) {
        clearTimeout(silence);
        silence = setTimeout(() => attempt.abort(), 45_000);
        const events = (rest + read.value).split("\n\n");
        rest = events.pop();
        for (const event of events.filter((event) => event.startsWith("data: "))) {
          tell(isFirst ? null : JSON.parse(event.slice(6)).kinds);
          [isFirst, wait] = [false, 500];
        }
      }
    } catch {
      // The page reads its data again, and shows why it cannot.
    }
    clearTimeout(silence);
    if (!signal.aborted) tell(false);
    await pause(wait);
  }
}
