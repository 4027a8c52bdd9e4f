// Numbers, sizes and times as people read them. The API's JSON has 64-bit integers and NaN as strings.

import { now } from "./api.js";

const WHOLE = new Intl.NumberFormat("en-US");
const CLOCK = new Intl.DateTimeFormat([], { timeStyle: "short", hourCycle: "h23" });
const CLOCK_WITH_SECONDS = new Intl.DateTimeFormat([], { timeStyle: "medium", hourCycle: "h23" });
const DAY = new Intl.DateTimeFormat([], { month: "short", day: "numeric" });

export const whole = (value) => WHOLE.format(value);
export const countOf = (count, noun) => `${whole(count)} ${noun}${Number(count) === 1 ? "" : "s"}`;
export const tenths = (value) => String(Math.round(value * 10) / 10);
export const percent = (fraction) => `${Math.round(fraction * 100)}%`;
export const range = (low, high) => (low === high ? `${low}` : `${low}..${high}`);
/** "STATE_WARMING_UP" as "warming up". */
export const word = (constant) => constant.replace(/^[A-Z]+_/, "").replaceAll("_", " ").toLowerCase();

export function number(text) {
  const value = Number(text);
  const magnitude = Math.abs(value);
  if (value === 0 || !Number.isFinite(value)) return String(value);
  if (magnitude < 1e-3 || magnitude >= 1e7) return Number(value.toPrecision(3)).toExponential();
  return magnitude >= 1000 ? whole(Math.round(value)) : String(Number(value.toPrecision(4)));
}

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return `${tenths(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds) {
  if (seconds <= 0) return "0 s";
  if (seconds < 1) return `${Number((seconds * 1000).toPrecision(3))} ms`;
  if (seconds < 10) return `${tenths(seconds)} s`;
  if (seconds < 59.5) return `${Math.round(seconds)} s`;
  const [large, small, per, unit] =
    seconds < 3600 ? ["min", "s", 60, 1] : seconds < 86400 ? ["h", "min", 60, 60] : ["d", "h", 24, 3600];
  const count = Math.round(seconds / unit);
  return `${Math.floor(count / per)} ${large}${count % per ? ` ${count % per} ${small}` : ""}`;
}

/** From one timestamp to another. One that is left out means now. */
export function span(from, to) {
  const [start, end] = [from, to].map((time) => (time ? Date.parse(time) : now()));
  const seconds = (end - start) / 1000;
  return duration(from && to ? seconds : Math.round(seconds));
}

export const clock = (time, withSeconds) => (withSeconds ? CLOCK_WITH_SECONDS : CLOCK).format(new Date(time));
export const day = (time) => DAY.format(new Date(time));

/** With its day, unless that is today. */
export function moment(time) {
  const isToday = new Date(time).toDateString() === new Date(now()).toDateString();
  return isToday ? clock(time, true) : `${day(time)}, ${clock(time)}`;
}
