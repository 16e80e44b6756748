// Where a log comes from. `rest` gives its text from where the last call stopped, and ends with the log.

import { call, path, pause, request } from "./api.js";

export function ofAttempt(run, attempt) {
  const [route, decoder] = [path`runs/${run}/logs`, new TextDecoder()];
  let offset = 0;
  return {
    file: `${run}-${attempt}.log`,
    whole: async () => (await request("GET", route, { query: { attempt } })).blob(),
    async *rest(signal) {
      const reader = (await request("GET", route, { query: { follow: true, attempt, offset }, signal })).body.getReader();
      yield "";
      for (let read; !(read = await reader.read()).done; ) {
        offset += read.value.length;
        yield decoder.decode(read.value, { stream: true });
      }
    },
  };
}

export function ofDaemon(daemon, machine) {
  const next = ({ start, offset }, signal) => call("GET", path`daemons/${daemon}/logs`, { query: { machine, start, offset }, signal });
  let last = {};
  return {
    file: `${daemon}-${machine}.log`,
    async whole() {
      const texts = [];
      for (let part = {}; (part = await next(part)).text; ) texts.push(part.text);
      return new Blob(texts);
    },
    async *rest(signal) {
      for (;;) {
        last = await next(last, signal);
        yield last.text;
        if (!last.text) await pause(1000);
      }
    },
  };
}
