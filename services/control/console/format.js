// Numbers, times and commands as people read them.

export const count = (number) => number.toLocaleString("en");

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** How the machines of a rollout, or the items of a step, have ended. */
export const tally = ({ total, ...ended }) => [`${count(total)} in all`, ...Object.entries(ended).filter(([, number]) => number).map(([how, number]) => `${count(number)} ${how}`)].join(", ");

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(ms) {
  if (ms < 1000) return `${ms < 10 ? +Math.max(ms, 0).toFixed(1) : Math.round(ms)} ms`;
  if (ms < 59_950) return `${+(ms / 1000).toFixed(1)} s`;
  const seconds = Math.round(ms / 1000);
  const [big, bigName, small, smallName] = seconds < 3600 ? [60, "m", 1, "s"] : seconds < 86_400 ? [3600, "h", 60, "m"] : [86_400, "d", 3600, "h"];
  return `${Math.floor(seconds / big)}${bigName} ${Math.floor((seconds % big) / small)}${smallName}`;
}

export function age(time) {
  const seconds = (Date.parse(time) - Date.now()) / 1000;
  const units = [[86_400, "d"], [3600, "h"], [60, "m"], [1, "s"]];
  const [size, unit] = units.find(([size]) => Math.abs(seconds) >= Math.max(size, 5)) ?? [];
  if (!size) return "now";
  const span = Math.floor(Math.abs(seconds) / size) + unit;
  return seconds < 0 ? `${span} ago` : `in ${span}`;
}

export const dateTime = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

export const quote = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

/** What a job or a run does. */
export const isSession = (spec) => spec.handler === "outrigger.dev/ssh";

export const work = (spec) => (isSession(spec) ? `ssh ${spec.input.kind} as ${spec.user}` : null) ?? spec.command?.map(quote).join(" ") ?? spec.script
  ?? (spec.step?.approval && (spec.step.approval.message || "an approval")) ?? `handler ${spec.handler}`;

export const pairs = (labels) => Object.entries(labels ?? {}).map(([key, value]) => `${key}=${value}`);

/** What was typed into one field, with commas or spaces between. */
export const words = (text) => text.split(/[\s,]+/).filter(Boolean);

/** What was typed as `role=db, gpu=true`. */
export const readLabels = (text) => Object.fromEntries(words(text).map((pair) => {
  const [, key, value] = pair.match(/^([^=]+)=(.*)$/) ?? [];
  if (!key) throw new Error(`Write the label ${pair} as KEY=VALUE.`);
  return [key, value];
}));

/** A token shows as its name, if it has one. */
export const actor = (text) => text?.match(/^token\/\w+ \((.+)\)$/s)?.[1] ?? text;

/** The bounds of the days from one date field to another, in this browser's zone. */
export function days(from, to) {
  const start = (date, later) => {
    const time = new Date(`${date}T00:00`);
    time.setDate(time.getDate() + later);
    return date && (isNaN(time) ? date : time.toISOString());
  };
  return { since: start(from, 0), until: start(to, 1) };
}

export function placement({ placement = {}, rollout }) {
  const { machine, cluster, labels } = placement;
  return [machine, cluster && `cluster ${cluster}`, ...pairs(labels)].filter(Boolean).join(", ") || (rollout ? "every machine" : "any machine");
}
