// The small pieces that several views share.

import { h } from "./dom.js";
import { percent, whole, word } from "./format.js";

const COLOURS = 10; // --colour-0 to --colour-9
const colourIndexes = new Map();

export const hasEnded = (job) => ["succeeded", "failed", "cancelled"].includes(word(job.state));
export const trainingWorkers = (job) => job.workers.filter((worker) => worker.state === "STATE_RUNNING").length;
export const jobsAddress = (filters) => `#/jobs?${new URLSearchParams(filters)}`;

/** Users get colours in the order in which they are first asked for. */
export function colourOf(user) {
  if (!colourIndexes.has(user)) colourIndexes.set(user, colourIndexes.size % COLOURS);
  return `var(--colour-${colourIndexes.get(user)})`;
}

export const userLink = (user) =>
  h("a.user", { href: jobsAddress({ user }), style: { "--colour": colourOf(user) } }, user);

export const jobLink = (job) =>
  h("a.job", { href: `#/jobs/${job.id}`, title: job.spec.displayName },
    h("span.quiet", `#${job.id} `), h("bdi", job.spec.displayName));

export const sweepLink = ({ sweepId }) => sweepId && h("a.sweep", { href: jobsAddress({ sweep: sweepId }) }, sweepId);

export const stateBadge = (job) => h(`span.badge.${word(job.state)}`, word(job.state));

export const card = (title, aside, ...content) =>
  h("section.card", { "aria-label": title }, h("header", h("h2", title), aside), content);

export const nothing = (sentence) => h("p.nothing", sentence);

export const tile = (label, value, note) =>
  h("div.tile", { role: "group", "aria-label": label }, h("span.quiet", label), h("strong", value), h("small", note));

export const width = (fraction) => `${(100 * Math.min(Math.max(fraction, 0), 1) || 0).toFixed(3)}%`;

export function progress(job) {
  const [step, last] = [Number(job.step), Number(job.lastStep)];
  if (!last) return step ? `step ${whole(step)}` : "";
  return h("span.progress", { title: `Step ${whole(step)} of ${whole(last)}` },
    h("span.meter", h("i", { style: { width: width(step / last), "--colour": colourOf(job.user) } })),
    percent(Math.floor((100 * step) / last) / 100));
}

/** `columns` are [heading, what a row shows there, classes]. The class "wide" hides one on a phone. */
export function table(rows, columns) {
  const cell = (tag, classes, content) => h(classes ? `${tag}.${classes}` : tag, content);
  return h("div.scrolls", h("table",
    h("thead", h("tr", columns.map(([heading, , classes]) => cell("th", classes, heading)))),
    h("tbody", rows.map((row) => h("tr", columns.map(([, of, classes]) => cell("td", classes, of(row))))))));
}
