// A job's metrics, speed and input wait over its steps, with its resizes marked.

import { h, show } from "./dom.js";
import { duration, number, percent, whole } from "./format.js";
import { card, width } from "./parts.js";

const LABEL_WIDTH = 0.06; // of a chart
const MARKED_RESIZES = 200;

export function curveCards(job, curves) {
  const metrics = new Map(Object.entries(curves.metrics));
  const names = [...new Set([...metrics.keys()].map((name) => name.replace(/^val_/, "")))]
    .sort((one, other) => (other === "loss") - (one === "loss") || one.localeCompare(other));
  const withValidation = (name) => [name, `val_${name}`].map((label) => [label, metrics.get(label)]);
  return [
    names.map((name) => chart(job, name, withValidation(name), { format: number })),
    chart(job, "Time a step", [["", curves.stepSeconds]], { format: duration, low: 0, colour: 2 }),
    chart(job, "Input wait", [["", curves.inputWait]], { format: percent, low: 0, high: 0.1, colour: 3 }),
  ];
}

/** The axis covers `low` and `high` at least. */
function chart(job, title, labelledCurves, { format, low = Infinity, high = -Infinity, colour = 0 }) {
  const series = labelledCurves
    .map(([label, curve], index) => ({
      label,
      style: { "--colour": `var(--colour-${colour + index})` },
      points: curve?.steps.map((step, at) => [Number(step), Number(curve.values[at])]) ?? [],
    }))
    .filter((each) => each.points.length);
  if (!series.length) return null;
  const values = series.flatMap((each) => each.points.map(([, value]) => value)).filter(Number.isFinite);
  const levels = roundLevels(Math.min(low, ...values), Math.max(high, ...values));
  const lastStep = Math.max(Number(job.step), ...series.map((each) => each.points.at(-1)[0]));
  const x = (step) => step / lastStep;
  const y = (value) => 1 - (value - levels[0]) / (levels.at(-1) - levels[0]);
  const reading = (each, [, value]) => h("span.user", { style: each.style }, `${each.label} `, h("b", format(value)));

  function onpointermove({ clientX, currentTarget: plot }) {
    const box = plot.getBoundingClientRect();
    const wanted = ((clientX - box.left) / box.width) * lastStep;
    const nearest = ({ points }) =>
      points.reduce((best, point) => (Math.abs(point[0] - wanted) < Math.abs(best[0] - wanted) ? point : best));
    const [step] = nearest(series[0]);
    show(plot.lastChild, h(x(step) > 0.5 ? "div.cursor.flipped" : "div.cursor", { style: { left: width(x(step)) } },
      h("div", h("small", `step ${whole(step)}`), series.map((each) => reading(each, nearest(each))))));
  }

  const stepLabels = roundLevels(0, lastStep).filter((step) => Number.isInteger(step) && x(step) < 0.96);
  return card(title, h("div.line", series.map((each) => reading(each, each.points.at(-1)))),
    h("div.plot", { onpointermove, onpointerleave: (event) => show(event.currentTarget.lastChild) },
      levels.map((value) => h("div.level", { style: { top: width(y(value)) } }, h("small", format(value)))),
      stepLabels.map((step) => h("small.step", { style: { left: width(x(step)) } }, step ? whole(step) : "step 0")),
      resizeMarks(job.resizes, x),
      h("svg", { viewBox: "0 0 1000 1000", preserveAspectRatio: "none", role: "img", "aria-label": `${title} by step` },
        series.map((each) => h("path", { d: outline(each.points, x, y), style: each.style }))),
      h("div")));
}

/** A value that is not finite leaves a gap, and a lone point shows as a dot. */
export function outline(points, x, y) {
  return points.map(([step, value], index) => {
    if (!Number.isFinite(value)) return "";
    const place = `${(1000 * x(step)).toFixed(1)} ${(1000 * y(value)).toFixed(1)}`;
    return Number.isFinite(points[index - 1]?.[1]) ? `L${place}` : `M${place}h0`;
  }).join("");
}

/** Marks too close for a label each get one label, from the size before the first to that after the last. */
function resizeMarks(resizes, x) {
  const groups = [];
  for (const resize of resizes.slice(-MARKED_RESIZES)) {
    const group = groups.at(-1);
    if (group && Math.abs(x(resize.step) - x(group[0].step)) < LABEL_WIDTH) group.push(resize);
    else groups.push([resize]);
  }
  return groups.flatMap((group) => group.map(({ step, fromWorkers, toWorkers, pause }, index) =>
    h("div.resize", {
      title: `From ${fromWorkers} to ${toWorkers} at step ${whole(step)}, paused ${duration(parseFloat(pause))}`,
      style: { left: width(x(step)) },
    }, index === 0 && h("small", `${fromWorkers}→${group.at(-1).toWorkers}`))));
}

/** A few evenly spaced round numbers, from at or below `low` to at or above `high`. */
export function roundLevels(low, high) {
  if (!Number.isFinite(high - low)) return [0, 1];
  const extent = Math.max(high - low, Math.abs(high) / 100) || 1;
  const unit = 10 ** Math.floor(Math.log10(extent / 4));
  const gap = unit * ([1, 2, 5].find((factor) => extent / (unit * factor) <= 5) ?? 10);
  const first = Math.floor(low / gap);
  const count = Math.max(Math.ceil(high / gap) - first, 1) + 1;
  return Array.from({ length: Math.min(count, 8) }, (_, index) => (first + index) * gap);
}
