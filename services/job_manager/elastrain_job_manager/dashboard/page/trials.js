// Charts of many jobs: the best so far, their curves, and the metric against each parameter.

import { call } from "./api.js";
import { outline, roundLevels } from "./curves.js";
import { h } from "./dom.js";
import { number, whole } from "./format.js";
import { card, hasEnded, width } from "./parts.js";

const SHOWN_CURVES = 32;
const NAMED_CURVES = 8;
const CHARTED_PARAMETERS = 12;
const LABELLED_CHOICES = 8;
const [GREY, BEST] = ["var(--quiet)", "var(--good)"];

/** Of those that are at work, and then of the best. */
export async function fetchCurves({ jobs, by }) {
  if (!by) return {};
  const started = jobs.filter((job) => Object.hasOwn(job.metrics, by));
  const atWork = started.filter((job) => !hasEnded(job)).slice(0, SHOWN_CURVES / 2);
  const jobIds = [...new Set([...atWork, ...started].map((job) => job.id))].slice(0, SHOWN_CURVES);
  return (await call("HistoryService/CompareCurves", { jobIds, metric: by })).curves;
}

export function trialCharts(ranking, curves) {
  const names = [...new Set(ranking.jobs.flatMap((job) => Object.keys(job.spec.parameters)))].sort();
  return ranking.by && h("div.curves",
    ranking.search && bestSoFar(ranking),
    curvesCard(ranking, curves),
    names.slice(0, CHARTED_PARAMETERS).map((name) => against(ranking, name)));
}

export function curvesCard({ jobs, by, bestJobId }, curves) {
  const shown = jobs.filter((job) => curves[job.id]);
  const isFew = shown.length <= NAMED_CURVES;
  const colour = (job, index) => {
    if (isFew) return `var(--colour-${index})`;
    return job.id === bestJobId ? BEST : job.stoppedEarly ? GREY : "var(--colour-0)";
  };
  const marks = shown.map((job, index) => ({
    colour: colour(job, index),
    points: curves[job.id].steps.map((step, at) => [Number(step), Number(curves[job.id].values[at])]),
  }));
  const key = isFew ? shown.map((job, index) => legend(`#${job.id}`, colour(job, index))) : stateKey(shown, bestJobId);
  return plot(`Curves of ${by}`, key, marks.toReversed(), linear(marks.flatMap(({ points }) => points.map(([x]) => x)), "step "));
}

function bestSoFar({ jobs, by, highestFirst, bestJobId }) {
  const trials = jobs.toSorted((one, other) => one.id - other.id);
  const line = [];
  trials.forEach((job, index) => {
    const [value, best] = [valueOf(job, by), line.at(-1)?.[1]];
    const isBetter = best === undefined || (highestFirst ? value > best : value < best);
    if (job.state !== "STATE_SUCCEEDED" || !Number.isFinite(value) || !isBetter) return;
    line.push(...(best === undefined ? [] : [[index + 1, best]]), [index + 1, value]);
  });
  if (line.length) line.push([trials.length, line.at(-1)[1]]);
  const marks = [{ colour: BEST, points: line }, ...dots(trials, by, bestJobId, (_, index) => index + 1)];
  return plot("Best so far", stateKey(trials, bestJobId), marks, linear([0, trials.length], "trial "));
}

function against({ jobs, by, bestJobId, search }, name) {
  const having = jobs.filter((job) => Object.hasOwn(job.spec.parameters, name));
  const texts = [...new Set(having.map((job) => job.spec.parameters[name]))].sort();
  const numbers = texts.map(Number);
  const isLog = search?.axes.find((axis) => axis.name === name)?.log || Math.max(...numbers) >= 100 * Math.min(...numbers);
  let axis = choices(texts);
  if (numbers.every(Number.isFinite)) axis = isLog && Math.min(...numbers) > 0 ? logarithmic(numbers) : linear(numbers);
  return plot(`${by} against ${name}`, null, dots(having, by, bestJobId, (job) => job.spec.parameters[name]), axis);
}

const valueOf = (job, metric) => (Object.hasOwn(job.metrics, metric) ? Number(job.metrics[metric]) : NaN);
const legend = (label, colour) => h("span.user", { style: { "--colour": colour } }, label);

const stateKey = (jobs, bestJobId) => [
  bestJobId && legend(`best, #${bestJobId}`, BEST),
  legend("others", "var(--colour-0)"),
  jobs.some((job) => job.stoppedEarly) && legend("stopped early", GREY),
];

/** One path for each colour, so that a thousand trials cost three elements. */
function dots(jobs, metric, bestJobId, xOf) {
  const colour = (job) => (job.id === bestJobId ? BEST : job.stoppedEarly ? GREY : "var(--colour-0)");
  const all = jobs.map((job, index) => [xOf(job, index), valueOf(job, metric), colour(job)]);
  return [GREY, "var(--colour-0)", BEST].map((each) => (
    { colour: each, areDots: true, points: all.filter((point) => point[2] === each) }));
}

// An axis has `place`, from a value to a fraction of the width, and `labels` as [value, text].

function linear(values, unit = "") {
  const [low, high] = [values.reduce((a, b) => Math.min(a, b), Infinity), values.reduce((a, b) => Math.max(a, b), -Infinity)];
  const levels = roundLevels(low, high);
  const shown = values.every(Number.isInteger) ? levels.filter(Number.isInteger) : levels;
  return {
    place: (value) => (value - levels[0]) / (levels.at(-1) - levels[0]),
    labels: shown.map((level, index) => [level, `${index ? "" : unit}${unit ? whole(level) : number(level)}`]),
  };
}

function logarithmic(values) {
  const low = Math.floor(Math.log10(Math.min(...values)));
  const powers = Math.max(Math.ceil(Math.log10(Math.max(...values))) - low, 1);
  const levels = Array.from({ length: powers + 1 }, (_, index) => 10 ** (low + index));
  return {
    place: (value) => (Math.log10(value) - low) / powers,
    labels: levels.filter((_, index) => index % Math.ceil(powers / 5) === 0).map((level) => [level, number(level)]),
  };
}

function choices(texts) {
  const indexes = new Map(texts.map((text, index) => [text, index]));
  return {
    place: (text) => (indexes.get(text) + 0.5) / texts.length,
    labels: texts.length > LABELLED_CHOICES ? [] : texts.map((text) => [text, text.length > 12 ? `${text.slice(0, 11)}…` : text]),
  };
}

function plot(title, key, marks, { place, labels }) {
  const values = marks.flatMap(({ points }) => points.map(([, value]) => value)).filter(Number.isFinite).sort((a, b) => a - b);
  if (!values.length) return null;
  // One trial that has diverged must not flatten all the others, so it runs along the edge.
  const [first, third] = [0.25, 0.75].map((share) => values[Math.floor(share * (values.length - 1))]);
  const reach = 10 * (third - first) || Infinity;
  const levels = roundLevels(Math.max(values[0], first - reach), Math.min(values.at(-1), third + reach));
  const y = (value) => Math.min(Math.max(1 - (value - levels[0]) / (levels.at(-1) - levels[0]), 0), 1);
  const path = ({ points, colour, areDots }) => h(areDots ? "path.dots" : "path", {
    d: areDots ? points.map((point) => outline([point], place, y)).join("") : outline(points, place, y),
    style: { "--colour": colour },
  });
  return card(title, h("div.line", key),
    h("div.plot.trials",
      levels.map((value) => h("div.level", { style: { top: width(y(value)) } }, h("small", number(value)))),
      labels.map(([value, text]) => h("small.step", { style: { left: width(place(value)) } }, text)),
      h("svg", { viewBox: "0 0 1000 1000", preserveAspectRatio: "none", role: "img", "aria-label": title }, marks.map(path))));
}
