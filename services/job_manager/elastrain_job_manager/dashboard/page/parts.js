// The small pieces that several views share.

import { h } from "./dom.js";
import { moment, percent, whole, word } from "./format.js";

const COLOURS = 10; // --colour-0 to --colour-9
const EXACT_PLACES = 49; // the scheduler keeps later ones within a tenth
const colourIndexes = new Map();

export const hasEnded = (job) => ["succeeded", "failed", "cancelled"].includes(word(job.state));
export const jobsAddress = (filters) => `#/jobs?${new URLSearchParams(filters)}`;
export const expectedStart = (job) => job.expectedStartTime && `should start at ${moment(job.expectedStartTime)}`;
export const queuePlace = ({ queuePlace: place }) =>
  place > 0 && `${place > EXACT_PLACES ? "about " : ""}${whole(place)}`;

/** Changes `filters`, and the address with them, without adding a step to the history. An empty value is left out. */
export function keepInAddress(filters, changes) {
  for (const [name, value] of Object.entries(changes)) {
    if (value) filters.set(name, value);
    else filters.delete(name);
  }
  history.replaceState(null, "", `${location.hash.split("?")[0]}?${filters}`);
}

/** From [value, label] pairs. */
export const options = (pairs, chosen) =>
  pairs.map(([value, label]) => h("option", { value, key: value, selected: value === (chosen ?? "") }, label));

export const checkbox = (name) => h("input", { type: "checkbox", name });

/** How many workers work, and what the others do: ["1 of 2", "1 warming up"]. */
export function workerCounts({ workers }) {
  const { running = [], ...others } = Object.groupBy(workers, (worker) => word(worker.state));
  const standby = Object.entries(others).map(([state, { length }]) => `${length} ${state}`).join(", ");
  return [standby ? `${running.length} of ${workers.length}` : `${running.length}`, standby];
}

/** Users get colours in the order in which they are first asked for. */
export function colourOf(user) {
  if (!colourIndexes.has(user)) colourIndexes.set(user, colourIndexes.size % COLOURS);
  return `var(--colour-${colourIndexes.get(user)})`;
}

export const userLink = (user) =>
  h("a.user", { href: jobsAddress({ user }), style: { "--colour": colourOf(user) } }, user);

export const jobLink = (job) =>
  h("a.job", { href: `#/jobs/${job.id}`, title: job.spec.displayName, key: job.id },
    h("span.quiet", `#${job.id} `), h("bdi", job.spec.displayName));

export const sweepLink = ({ sweepId }) => sweepId && h("a.sweep", { href: jobsAddress({ sweep: sweepId }) }, sweepId);

export const stateOf = (job) => (job.stoppedEarly ? "stopped early" : word(job.state));
export const stateBadge = (job) =>
  h(`span.badge.${word(job.state)}`, job.held ? "paused, held" : stateOf(job), job.frozenWorkers?.length > 0 && ", frozen");
export const tagLinks = ({ spec }) => spec.tags.map((tag) => [h("a.sweep", { href: jobsAddress({ tag }) }, `#${tag}`), " "]);

/** A link to a job or to a sweep, as `after` names them. */
export const idLink = (id) =>
  (id.startsWith("sweep-") ? sweepLink({ sweepId: id }) : h("a", { href: `#/jobs/${id}` }, `#${id} `));

export const menu = (label, pairs, chosen, choose) =>
  h("select", { "aria-label": label, onchange: (event) => choose(event.target.value) }, options(pairs, chosen));

/** The rows of [label, value] that have a value. */
export const facts = (rows) => h("dl", Object.entries(rows).filter(([, value]) => value || value === 0)
  .map(([label, value]) => [h("dt", label), h("dd", value)]));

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

/** `columns` are [heading, what a row shows there, classes, order]. The class "wide" hides one on a phone. */
export function table(rows, columns) {
  const cell = (tag, classes, ...content) => h(classes ? `${tag}.${classes}` : tag, ...content);
  const headingCell = ([heading, , classes, order]) => cell("th", classes, { "aria-sort": order || null }, heading);
  return h("div.scrolls", h("table",
    h("thead", h("tr", columns.map(headingCell))),
    h("tbody", rows.map((row) => h("tr", columns.map(([, of, classes]) => cell("td", classes, of(row))))))));
}
