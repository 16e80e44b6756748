// Where a log comes from. `rest` gives its text from where the last call stopped, and ends with the log.

import { call, path, pause, request } from "./api.js";

export function ofAttempt(run, attempt, timestamps) {
  const [route, decoder] = [path`runs/${run}/logs`, new TextDecoder()];
  let offset = 0;
  return {
    file: `${run}-${attempt}${timestamps ? "-times" : ""}.log`,
    whole: async () => (await request("GET", route, { query: { attempt, timestamps } })).blob(),
    async *rest(signal) {
      // The server's offsets count no timestamps, so with those, what has been read comes again and is dropped here.
      let known = timestamps ? offset : 0;
      const reader = (await request("GET", route, { query: { follow: true, attempt, timestamps, offset: offset - known }, signal })).body.getReader();
      yield "";
      for (let read; !(read = await reader.read()).done; ) {
        const fresh = read.value.subarray(known);
        known = Math.max(known - read.value.length, 0);
        offset += fresh.length;
        yield decoder.decode(fresh, { stream: true });
      }
    },
  };
}

const hasEnded = ({ status }) => !["Queued", "Running"].includes(status.phase);

/** Each child's whole output once it has ended, with its machine before each line. `latest` gives the page's data. */
export function ofRollout(run, latest, timestamps) {
  const shown = new Set();
  const read = async ({ metadata, spec }, signal) => {
    const text = await (await request("GET", path`runs/${metadata.name}/logs`, { query: { timestamps }, signal })).text();
    return text && text.replace(/\n$/, "").split("\n").map((line) => `${spec.placement.machine}: ${line}\n`).join("");
  };
  const begun = () => latest().children.filter(({ status }) => status.attempts.length);
  return {
    file: `${run}${timestamps ? "-times" : ""}.log`,
    async whole() {
      const texts = [];
      for (const child of begun()) texts.push(await read(child));
      return new Blob(texts);
    },
    async *rest(signal) {
      for (let isLast = false; !isLast; await pause(300)) {
        signal.throwIfAborted();
        isLast = hasEnded(latest().run);
        for (const child of begun().filter((child) => hasEnded(child) && !shown.has(child.metadata.name))) {
          const text = await read(child, signal);
          shown.add(child.metadata.name);
          yield text;
        }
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

/** Of a program that fills the screen, each line that it moves to becomes one of the text. A key that was taken back is dropped. */
function asText(shown) {
  const text = shown.replace(/\x1b\[(?:\d*(?:;\d*)?[Hf]|\d*d)/g, "\n").replace(/\x1b\[(\d{0,2})C/g, (_, by) => " ".repeat(by || 1));
  const letters = [];
  for (const letter of text.replace(/\x1b\[\??\d*[Khl]|\x07/g, "")) {
    if (letter !== "\b") letters.push(letter);
    else if (letters.at(-1) !== "\n") letters.pop();
  }
  return letters.join("");
}

/** The text of a terminal's recording, a whole line at a time. Its download is the asciicast itself. */
export function ofRecording(run) {
  const cast = ofAttempt(run, 1, false);
  let [unread, unshown] = ["", ""];
  return {
    file: `${run}.cast`,
    whole: cast.whole,
    async *rest(signal) {
      for await (const part of cast.rest(signal)) {
        const lines = (unread + part).split("\n");
        unread = lines.pop();
        unshown += lines.map((line) => JSON.parse(line)).filter((event) => event[1] === "o").map((event) => event[2]).join("");
        const whole = unshown.length > 65_536 ? unshown.length : unshown.lastIndexOf("\n") + 1;
        const text = asText(unshown.slice(0, whole));
        unshown = unshown.slice(whole);
        yield text;
      }
      yield asText(unshown);
    },
  };
}
