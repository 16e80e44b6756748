// The services that the gateway reaches.

import { all, call, get, items, may, mayEverywhere, path, session } from "../api.js";
import { confirmed } from "../dialogs.js";
import { h } from "../dom.js";
import { create, edit } from "../editor.js";
import { count, duration, placement } from "../format.js";
import { badge, card, empty, facts, go, heading, labels, link, meter, muted, table } from "../parts.js";

const EXAMPLE = `metadata:
  name: llama
spec:
  url: http://127.0.0.1:8080
  models: auto
  capacity: 4
`;

const health = ({ status }) => (status?.phase === "Ready" ? badge("Ready") : badge("Failed", "Not ready"));

const models = ({ spec, status }) => [status?.models ?? spec.models ?? []].flat().join(", ");

/** Load and usage are the whole project's. Without an edge there is no load to show, and the rest is still true. */
async function measures() {
  const [loads, used] = may("get", "usage")
    ? await Promise.all([items("overview/providers").catch(() => null), items("usage", { by: "provider", since: "24h" })]) : [];
  const of = (list, { metadata }) => list?.find(({ provider }) => provider === metadata.name);
  return {
    "Slots in use": loads && ((one) => {
      const inFlight = of(loads, one)?.inFlight ?? 0;
      return meter(inFlight, one.spec.capacity * one.status?.nodes) || count(inFlight);
    }),
    Queue: loads && ((one) => count(of(loads, one)?.queued ?? 0)),
    "Requests, 24h": used && ((one) => count(of(used, one)?.requests ?? 0)),
    Latency: used && ((one) => (of(used, one) ? duration(of(used, one).latencyMs) : muted("–"))),
  };
}

const usage = (provider) => may("get", "usage") && Promise.all(["model", "token"].map((by) => items("usage", { by, since: "24h", provider })));

const COUNTS = {
  Requests: ({ requests }) => count(requests),
  "Input tokens": ({ inputTokens }) => count(inputTokens),
  "Output tokens": ({ outputTokens }) => count(outputTokens),
  Errors: ({ errors }) => count(errors),
};

function usageCards([byModel, byToken]) {
  const named = byModel.filter(({ model }) => model);
  return [
    named.length > 0 && card("Usage by model", table(named, {
      Model: ({ model }) => model,
      ...COUNTS,
      "First token": ({ firstTokenMs }) => (firstTokenMs === undefined ? muted("–") : duration(firstTokenMs)),
    }), muted("24 hours; first token is the mean time to the first text of a stream")),
    card("Usage by token", table(byToken, {
      Token: ({ name, token }) => name || (token ? h("code", token) : muted("public")),
      ...COUNTS,
      Latency: ({ latencyMs }) => duration(latencyMs),
    }, empty("No requests yet", ["Callers reach providers at ", h("code", session.gateway), "."])), muted("24 hours; latency is the mean time to a reply's start")),
  ];
}

const modelsCard = (named) => named.length > 0 && card("Models", table(named, {
  Name: ({ metadata }) => metadata.name,
  "Targets, in order": ({ spec }) => spec.targets.map(({ model }) => model).join(", "),
  Health: (one) => [health(one), muted(" ", one.status?.reason)],
}));

function access({ public: isPublic, publicPort }) {
  if (publicPort) return `public, on port ${publicPort} of the edge`;
  return isPublic ? "public" : "with a token";
}

export function providers() {
  const load = () => Promise.all([all("providers"), measures(), usage(), may("get", "models") ? all("models") : []]);
  const view = ([providers, measures, used, named]) => [
    heading({ title: "Providers" }, mayEverywhere("apply", "providers") && create("Provider", EXAMPLE)),
    card("", table(providers, {
      Provider: ({ metadata }) => link("providers", metadata.name),
      Health: health,
      Nodes: ({ status }) => status?.nodes ?? 0,
      Models: models,
      ...measures,
    }, empty("No providers yet", ["A provider is a model, a web app or a TCP service on a machine. An agent reaches loopback, and what its ", h("code", "--allow"), " names."]))),
    modelsCard(named),
    providers.length > 0 && used && usageCards(used),
  ];
  return { title: "Providers", kinds: ["Provider", "Model"], every: 2000, load, view };
}

export function provider(_, name) {
  const route = path`providers/${name}`;
  const load = () => Promise.all([get(route), measures(), usage(name)]);
  const remove = () => call("DELETE", route).then(() => go(["providers"]));
  const address = `${session.gateway}/p/${name}${session.project === "default" ? "" : `--${session.project}`}/`;
  const view = ([provider, measures, used]) => [
    heading({ title: name, up: "Providers", state: health(provider), about: provider.status?.reason },
      mayEverywhere("apply", "providers") && [confirmed("Delete", `Delete provider ${name}?`, "Callers can no longer reach it.", remove), edit(route, provider)]),
    card("", facts({
      Origin: h("code", provider.spec.url),
      Address: h("code", /^(tcp|udp):/i.test(provider.spec.url) ? `outrigger forward ${name} PORT` : address),
      Hosts: provider.spec.hosts?.join(", "), Access: access(provider.spec),
      Daemon: link("daemons", provider.spec.daemon), Placement: !provider.spec.daemon && placement(provider.spec), Models: models(provider), Labels: labels(provider.metadata.labels),
    })),
    card("Load", facts({ Nodes: provider.status?.nodes ?? 0, ...Object.fromEntries(Object.entries(measures).map(([name, of]) => [name, of?.(provider)])) })),
    used && usageCards(used),
  ];
  return { title: name, kinds: ["Provider"], every: 2000, load, view };
}
